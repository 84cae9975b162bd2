//! A coordinator, which drives the real [`Leader`] as the server does.

use std::collections::VecDeque;
use std::rc::Rc;

use gpulease::leader::{Answer, Call, Leader, MAX_AHEAD};
use gpulease::ledger::Violation;
use gpulease::model::{Caller, Proposal};
use gpulease::schedule::Standby;

use super::client::{self, Ticket};
use super::clock::Clock;
use super::log::{Entry, Log, OPEN};
use super::replica::Replica;
use super::stage::{Event, LATENCY, Stage};
use crate::{Rng, witness};

/// A write that has taken longer than this has met a fault.
const PROMPT: u64 = 4 * LATENCY.end;
/// From one coordinator to the next, so that an election can set the calendar back.
const WALL_SKEW_MS: u64 = 300;
/// A follower brings its standby up to date after so many entries.
const FOLLOW_EVERY: usize = 16;

#[derive(Clone)]
pub enum Input {
    Call(Rc<(Caller, Call)>, Ticket),
    Elected {
        term: u64,
    },
    /// This many entries have committed.
    Committed(usize),
    /// The write may or may not commit.
    Doubt {
        entry: u64,
    },
    Timer,
}

enum Role {
    Follower,
    Opening { entry: u64 },
    Leading { epoch: u64, leader: Box<Leader<Ticket>>, writes: VecDeque<u64> },
}

impl Role {
    fn awaits(&self, id: u64) -> bool {
        match self {
            Role::Follower => false,
            Role::Opening { entry } => *entry == id,
            Role::Leading { writes, .. } => writes.contains(&id),
        }
    }
}

pub struct Coordinator {
    id: usize,
    clock: Clock,
    pub replica: Replica,
    role: Role,
    standby: Standby,
    /// The last that it has heard of.
    term: u64,
    timer: u64,
    /// When its last write reaches the log. Writes keep their order unless they meet a fault.
    last_write: u64,
    pub down_until: u64,
    pub paused_until: u64,
    /// From the other coordinators. Clients still reach it.
    pub cut_off_until: u64,
}

impl Coordinator {
    pub fn new(id: usize, rng: &mut Rng) -> Coordinator {
        Coordinator {
            id,
            clock: Clock::random(rng),
            replica: Replica::default(),
            role: Role::Follower,
            standby: Standby::default(),
            term: 0,
            timer: 0,
            last_write: 0,
            down_until: 0,
            paused_until: 0,
            cut_off_until: 0,
        }
    }

    pub fn reachable_at(&self) -> u64 {
        self.down_until.max(self.paused_until).max(self.cut_off_until)
    }

    pub fn is_follower(&self) -> bool {
        matches!(self.role, Role::Follower)
    }

    /// Whether it leads the `current` epoch with no write overdue.
    pub fn commits_promptly(&self, current: u64, at: u64) -> bool {
        matches!(&self.role, Role::Leading { epoch, leader, .. }
            if *epoch == current && leader.waiting_since().is_none_or(|since| at <= self.clock.when(since) + PROMPT))
    }

    pub fn crash(&mut self, until: u64, stage: &mut Stage) {
        self.audit(stage);
        (self.role, self.down_until) = (Role::Follower, self.down_until.max(until));
        (self.clock, self.standby) = (Clock::random(&mut stage.rng), Standby::default());
        if stage.rng.percent(50) {
            self.replica.save(stage);
        }
        self.replica.restore(stage);
    }

    pub fn handle(&mut self, input: Input, log: &Log, stage: &mut Stage) {
        let hears_at = if let Input::Committed(_) = input { self.reachable_at() } else { self.paused_until };
        if stage.now() < hears_at {
            return stage.at(hears_at, Event::Coordinator(self.id, input));
        }
        match (input, &mut self.role) {
            _ if stage.now() < self.down_until => {}
            (Input::Call(call, ticket), Role::Leading { leader, .. }) => {
                let (caller, call) = Rc::unwrap_or_clone(call);
                witness::order_in(&call).into_iter().for_each(|order| stage.tell(order));
                leader.submit(caller, call, ticket);
            }
            (Input::Call(_, ticket), _) => answer(ticket, None, stage),
            (Input::Elected { term }, _) => {
                self.term = term;
                self.open(stage);
            }
            (Input::Committed(count), _) => {
                for entry in log.entries.get(self.replica.applied..count).unwrap_or_default() {
                    let (result, _) = self.replica.apply(entry, log.snapshot_every, stage);
                    self.applied(entry, result, stage);
                }
            }
            (Input::Doubt { entry }, role) if role.awaits(entry) => {
                stage.totals.doubtful_writes += 1;
                self.open(stage);
            }
            (Input::Doubt { .. } | Input::Timer, _) => {}
        }
        self.drive(stage);
    }

    /// Has the planner, if it leads, recount its indexes as its successor will.
    pub fn audit(&mut self, stage: &mut Stage) {
        if let Role::Leading { leader, .. } = &mut self.role
            && let Err(complaint) = leader.planner().audit()
        {
            stage.alarm("audit", complaint);
        }
    }

    /// The answers that a `Leader` holds are never given.
    fn retire(&mut self, stage: &mut Stage) {
        self.audit(stage);
        if let Role::Leading { leader, .. } = std::mem::replace(&mut self.role, Role::Follower) {
            self.standby = leader.retire();
        }
    }

    fn open(&mut self, stage: &mut Stage) {
        self.retire(stage);
        self.role = Role::Opening { entry: self.propose(&OPEN, stage) };
    }

    fn applied(&mut self, entry: &Entry, result: Result<u64, Violation>, stage: &mut Stage) {
        if entry.term > self.term {
            self.retire(stage);
            self.term = entry.term;
        }
        let (is_ours, ledger) = (self.role.awaits(entry.id), &self.replica.ledger);
        match (&mut self.role, result) {
            (Role::Opening { .. }, Ok(epoch)) if is_ours => {
                let (standby, now) = (std::mem::take(&mut self.standby), self.clock.read(stage.now()));
                let leader = Box::new(Leader::from_standby(standby, ledger.clone(), now));
                self.role = Role::Leading { epoch, leader, writes: VecDeque::new() };
            }
            (Role::Leading { leader, writes, .. }, Ok(_)) if writes.front() == Some(&entry.id) => {
                writes.pop_front();
                leader.committed().into_iter().for_each(|(ticket, given)| answer(ticket, Some(given), stage));
            }
            (Role::Leading { epoch, .. }, _) if is_ours || *epoch != ledger.epoch() => self.open(stage),
            (Role::Follower, _) if self.replica.applied.is_multiple_of(FOLLOW_EVERY) => {
                self.standby.follow(ledger.clone())
            }
            _ => {}
        }
    }

    fn drive(&mut self, stage: &mut Stage) {
        let now = self.clock.read(stage.now());
        while let Role::Leading { leader, .. } = &mut self.role {
            if leader.waiting_since().is_some_and(|since| now - since > MAX_AHEAD) {
                leader.shed().into_iter().for_each(|ticket| answer(ticket, None, stage));
            }
            let wall = match stage.weather.is_wall_wild {
                true => Rng::new(stage.now() >> 20).within(0..1 << 41),
                false => stage.admin.wall(stage.now()) + self.id as u64 * WALL_SKEW_MS,
            };
            let Some(batch) = leader.step(now, wall) else {
                if let Some(due) = leader.wake_at() {
                    let timer = Event::Coordinator(self.id, Input::Timer);
                    stage.set_timer(&mut self.timer, self.clock.when(due), timer);
                }
                return;
            };
            for mistake in leader.take_mistakes() {
                stage.alarm("audit", format!("the ledger refused a decision of the planner: {mistake}"));
            }
            let entry = self.propose(&Proposal::Batch(batch), stage);
            if let Role::Leading { writes, .. } = &mut self.role {
                writes.push_back(entry);
            }
        }
    }

    fn propose(&mut self, proposal: &Proposal, stage: &mut Stage) -> u64 {
        let mut bytes = Vec::with_capacity(256);
        minicbor::encode(proposal, &mut bytes).expect("a Vec takes any write");
        let (id, proposal) = (stage.serial(), minicbor::decode(&bytes).expect("a proposal decodes"));
        let entry = Entry { id, proposer: self.id, term: self.term, decided: stage.now(), proposal };
        self.last_write = self.last_write.max(stage.now() + stage.rng.within(LATENCY));
        stage.at(self.last_write, Event::Append(Rc::new(entry)));
        id
    }
}

fn answer(ticket: Ticket, answer: Option<Answer>, stage: &mut Stage) {
    stage.send(Event::Client(ticket.client, client::Input::Answer(ticket, Box::new(answer))));
}
