//! A machine: an agent with the real reconciler, and shims that go on without it.

use std::collections::BTreeMap;

use gpulease::ledger::Ledger;
use gpulease::model::{
    Agent, Ending, EndingKind, FencingToken, GpuPart, GpuUuid, OnLost, Reconciler, Report, Span, Step, Time,
    Want,
};
use gpulease::wire;

use super::check::{Process, Records};
use super::hardware::Hardware;
use super::trainer::Trainer;
use super::{MS, Message, STEP};
use crate::check::{Fact, Way};
use crate::{Rng, witness};

const SESSION_TTL: Span = Span::secs(2);
/// A killed process dies within this long, which is inside the margin of the shortest TTL.
const TIME_TO_DIE: u64 = 100 * MS;
/// Longer than the ledger waits for a job that is overdue.
const STUCK: u64 = 14_000 * MS;

#[derive(Clone)]
pub struct Launch {
    want: Want,
    grace: Span,
    process: Process,
    parts: Vec<GpuPart>,
    trainer: Option<Trainer>,
}

struct Shim {
    launch: Launch,
    /// In the driver of a sick GPU, where no signal reaches it.
    is_stuck: bool,
    /// When the shim kills it, at the end of its grace or because it was given up.
    killed_at: Option<u64>,
    fence: Option<Time>,
    is_frozen: bool,
    was_noticed: bool,
    /// When it is gone, and how.
    fate: (u64, EndingKind),
}

pub struct Machine {
    pub cut_until: u64,
    hardware: Hardware,
    agent: Agent,
    /// How fast its clock runs, in thousandths.
    rate: u64,
    /// The agent is dead or paused until then.
    away_until: u64,
    reconciler: Reconciler,
    inbox: Vec<Message>,
    launches: BTreeMap<FencingToken, Launch>,
    reported: Time,
    is_dirty: bool,
    /// These two are on its disk.
    shims: BTreeMap<FencingToken, Shim>,
    endings: BTreeMap<FencingToken, Ending>,
    /// Of those endings, as they were at the end.
    trainers: BTreeMap<FencingToken, Trainer>,
}

impl Shim {
    fn is_on(&self, uuid: &GpuUuid) -> bool {
        self.launch.parts.iter().any(|part| part.uuid == *uuid)
    }

    fn is_killed(&self, now: u64) -> bool {
        self.killed_at.is_some_and(|time| time <= now)
    }

    /// What it does by itself in one step, whatever has become of its agent.
    fn watch(&mut self, now: u64, clock: Time, rng: &mut Rng, records: &mut Records) {
        let overdue = self.fence.filter(|&fence| clock >= fence).map(|fence| (clock - fence).0);
        if self.is_killed(now) {
            // Only of one that is stuck or frozen is it certain that it does nothing until it is gone.
            if self.is_stuck {
                records.halted(&self.launch.process);
            }
            if self.is_stuck || self.is_frozen {
                return;
            }
        }
        match (overdue, self.launch.want.on_lost, self.is_frozen) {
            (None, _, false) => {}
            (None, _, true) => {
                self.is_frozen = false;
                records.thawed(&self.launch.process);
            }
            // Its work and its grace stand still.
            (Some(_), _, true) => {
                self.fate.0 += STEP;
                self.killed_at = self.killed_at.map(|time| time + STEP);
            }
            (Some(late), OnLost::Freeze, false) => {
                if late + STEP >= TIME_TO_DIE || rng.percent(30) {
                    self.is_frozen = true;
                    self.fate.0 += STEP;
                    records.halted(&self.launch.process);
                }
            }
            (Some(_), ..) => self.end_by(now + rng.within(0..TIME_TO_DIE), EndingKind::Lost),
        }
    }

    fn end_by(&mut self, time: u64, kind: EndingKind) {
        if !self.is_stuck {
            self.fate = self.fate.min((time, kind));
        }
    }
}

impl Machine {
    pub fn new(number: u64, with_mig: bool, rng: &mut Rng) -> Machine {
        Machine {
            cut_until: 0,
            hardware: Hardware::new(number, with_mig, rng),
            agent: Agent { id: number, run: 1, ttl: SESSION_TTL, boot: Some(0) },
            rate: rng.within(990..1_011),
            away_until: 0,
            reconciler: Reconciler::default(),
            inbox: Vec::new(),
            launches: BTreeMap::new(),
            reported: Time(0),
            is_dirty: true,
            shims: BTreeMap::new(),
            endings: BTreeMap::new(),
            trainers: BTreeMap::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.shims.is_empty() && self.endings.is_empty() && self.hardware.is_well()
    }

    pub fn receive(&mut self, message: Message) {
        self.inbox.push(message);
    }

    /// The answer to its poll, if there is one.
    pub fn poll(&self, ledger: &Ledger) -> Option<Message> {
        let state = ledger.node(&self.hardware.node.name)?;
        let stamp =
            state.session.as_ref().map(|it| it.stamp).filter(|&it| Some(it) > self.reconciler.seen())?;
        let launches = ledger.at_work(state).filter_map(|(part, lease)| {
            let want = wire::want_from(&wire::wanted_to(lease, lease.job.as_ref()?, part.token));
            let slice = lease.slice_on(&part.node)?;
            let seats = witness::seats_of(lease, [slice]);
            let process = Process { job: lease.id, token: part.token, node: self.agent.id, seats };
            let trainer = Trainer::of(lease, part.token, lease.slices().iter().position(|it| it == slice)?);
            Some((
                part.token,
                Launch { want, grace: lease.grace, process, parts: slice.gpus.clone(), trainer },
            ))
        });
        Some(Message::Desired(stamp, launches.collect()))
    }

    pub fn suffer(&mut self, now: u64, rng: &mut Rng, records: &mut Records) {
        let (until, fault) = (now + rng.within(100 * MS..5_000 * MS), rng.within(0..7));
        match fault {
            0..3 => self.cut_until = until,
            _ => self.away_until = until,
        }
        match fault {
            5 => self.restart_agent(rng),
            6 => self.reboot(rng, records),
            _ => {}
        }
    }

    pub fn sicken(&mut self, now: u64, rng: &mut Rng, records: &mut Records) {
        let is_idle = |uuid: &GpuUuid| !self.shims.values().any(|shim| shim.is_on(uuid));
        if let Some(uuid) = self.hardware.suffer(now, is_idle, rng, records) {
            let crashed = self.shims.values_mut().filter(|shim| shim.is_on(&uuid) && rng.percent(50));
            crashed.for_each(|shim| shim.end_by(now, EndingKind::Failed));
        }
        self.is_dirty = true;
    }

    fn reboot(&mut self, rng: &mut Rng, records: &mut Records) {
        for (token, shim) in std::mem::take(&mut self.shims) {
            records.stopped(&shim.launch.process, false);
            self.endings.insert(token, Ending::lost("its node was restarted"));
        }
        self.agent.boot = self.agent.boot.map(|boot| boot + 1);
        self.hardware.heal(u64::MAX, records);
        records.tell(Fact::Booted { node: self.agent.id as usize });
        self.restart_agent(rng);
    }

    fn restart_agent(&mut self, rng: &mut Rng) {
        (self.reconciler, self.is_dirty, self.agent.run) = (Reconciler::default(), true, self.agent.run + 1);
        self.shims.keys().for_each(|&token| self.reconciler.adopt(token));
        self.endings.keys().for_each(|&token| self.reconciler.ended(token));
        self.hardware.rediscover(rng);
    }

    /// Returns a report, if one is due.
    pub fn step(&mut self, now: u64, rng: &mut Rng, records: &mut Records) -> Option<Message> {
        self.hardware.heal(now, records);
        let clock = Time(now * self.rate / 1_000);
        self.shims.values_mut().for_each(|shim| shim.watch(now, clock, rng, records));
        for (&token, shim) in self.shims.iter_mut().filter(|(_, shim)| !shim.is_frozen) {
            let Some(trainer) = &mut shim.launch.trainer else { continue };
            let before = (trainer.checkpoints(), trainer.activity(false).is_stalled);
            trainer.run();
            self.is_dirty |= before != (trainer.checkpoints(), trainer.activity(false).is_stalled);
            records.recovery.process_is(token, self.agent.id, trainer.shows_progress());
        }
        for (token, shim) in self.shims.extract_if(.., |_, shim| shim.fate.0 <= now).collect::<Vec<_>>() {
            let (kind, was_noticed) = (shim.fate.1, shim.was_noticed);
            records.stopped(&shim.launch.process, kind == EndingKind::Succeeded && !was_noticed);
            self.trainers.extend(shim.launch.trainer.map(|trainer| (token, trainer)));
            self.end(
                token,
                Ending {
                    kind,
                    code: None,
                    message: (kind == EndingKind::Lost).then(|| "fenced".into()),
                    was_noticed,
                    ran: None,
                    used: None,
                    killed: None,
                },
            );
        }
        if now < self.away_until {
            return None;
        }
        for message in std::mem::take(&mut self.inbox) {
            match message {
                Message::Heard { run, sent, heard } if run == self.agent.run => {
                    self.reconciler.heard(sent, &heard);
                    let is_idle = |uuid: &GpuUuid| !self.shims.values().any(|shim| shim.is_on(uuid));
                    self.hardware.obey(sent, &heard.chores, is_idle, rng, records);
                    if heard.chores.reboot && self.shims.is_empty() {
                        self.reboot(rng, records);
                        self.away_until = now + rng.within(100 * MS..3_000 * MS);
                        return None;
                    }
                }
                Message::Desired(stamp, launches) => {
                    let wanted = launches.iter().map(|(&token, it)| (token, it.want)).collect();
                    let is_news = self.reconciler.desire(stamp, wanted);
                    if is_news {
                        self.launches = launches;
                    }
                }
                _ => {}
            }
        }
        for (token, step) in self.reconciler.steps(clock) {
            self.take(token, step, now, rng, records);
        }
        (std::mem::take(&mut self.is_dirty) || clock >= self.reported + self.reconciler.interval(SESSION_TTL))
            .then(|| self.report(now, clock))
    }

    fn end(&mut self, token: FencingToken, ending: Ending) {
        self.endings.insert(token, ending);
        self.reconciler.ended(token);
        self.is_dirty = true;
    }

    fn take(&mut self, token: FencingToken, step: Step, now: u64, rng: &mut Rng, records: &mut Records) {
        match (step, self.shims.get_mut(&token)) {
            (Step::Start { fence, .. }, _) => {
                self.start(self.launches[&token].clone(), fence, now, rng, records)
            }
            (Step::Skip, _) => self.end(
                token,
                Ending {
                    kind: EndingKind::Failed,
                    code: None,
                    message: None,
                    was_noticed: true,
                    ran: None,
                    used: None,
                    killed: None,
                },
            ),
            (Step::Retire, _) => drop((self.endings.remove(&token), self.trainers.remove(&token))),
            (Step::Notice, Some(shim)) => {
                let Launch { want, grace, parts, .. } = &shim.launch;
                // One that is fenced is assumed to die when it is killed.
                let can_stick = matches!(want.on_lost, OnLost::Requeue | OnLost::Freeze)
                    && parts.iter().any(|it| self.hardware.has_symptom(it));
                let stops = now + rng.within(0..grace.0 + 500 * MS);
                if can_stick && rng.percent(70) {
                    (shim.is_stuck, shim.fate) = (true, (stops + STUCK, EndingKind::Failed));
                    shim.killed_at = Some(stops);
                }
                // It may exit with zero, which must not count as done.
                shim.end_by(stops, rng.pick(&[EndingKind::Succeeded, EndingKind::Failed]));
                shim.was_noticed = true;
                records.tell(Fact::Warned { token });
            }
            (Step::Fence(time), Some(shim)) => shim.fence = shim.fence.max(Some(time)),
            (Step::Kill, Some(shim)) => {
                records.killed_frozen += u64::from(shim.is_frozen);
                shim.killed_at = Some(now);
                shim.end_by(now + rng.within(0..1_000 * MS), EndingKind::Lost);
                records.tell(Fact::Killed { token, node: self.agent.id as usize });
            }
            (_, None) => {}
        }
    }

    fn start(&mut self, launch: Launch, fence: Option<Time>, now: u64, rng: &mut Rng, records: &mut Records) {
        let Launch { process, parts, .. } = &launch;
        if !parts.iter().all(|part| self.hardware.prepare(part)) {
            return self.end(process.token, Ending::lost("its GPU has changed"));
        }
        records.started(process);
        let is_share = process.seats.iter().any(|seat| matches!(seat.way, Way::TimeSliced | Way::Mps(_)));
        let (longest, kind) = match rng.index(20) {
            _ if parts.iter().any(|part| self.hardware.fails_at_once(part)) => (100, EndingKind::Failed),
            0..3 => (5_000, EndingKind::Failed),
            3 if is_share => (1_000, EndingKind::OverLease),
            _ => (5_000, EndingKind::Succeeded),
        };
        let mut fate = (now + rng.within(0..longest * MS), kind);
        if let Some(trainer) = launch.trainer.as_ref().filter(|_| longest > 100) {
            fate =
                trainer.end().map_or((u64::MAX / 2, EndingKind::Failed), |(after, kind)| (now + after, kind));
        }
        let (token, is_stuck, is_frozen, was_noticed) = (process.token, false, false, false);
        self.shims
            .insert(token, Shim { launch, is_stuck, killed_at: None, fence, is_frozen, was_noticed, fate });
    }

    fn report(&mut self, now: u64, sent: Time) -> Message {
        self.reported = sent;
        let running = self
            .shims
            .iter()
            .filter_map(|(&token, it)| Some((token, (it.launch.trainer.as_ref()?, it.was_noticed))));
        let ended = self.trainers.iter().map(|(&token, trainer)| (token, (trainer, true)));
        let trainers: BTreeMap<_, _> = running.chain(ended).collect();
        let saves = |token| trainers.get(&token).map_or(0, |(trainer, _)| trainer.checkpoints());
        let report = Report {
            activity: trainers
                .iter()
                .map(|(&token, (trainer, has_notice))| (token, trainer.activity(*has_notice)))
                .collect(),
            node: Some(self.hardware.node.clone()),
            findings: Some(self.hardware.findings(sent)),
            running: self.shims.keys().map(|&token| (token, saves(token))).collect(),
            killed: self
                .shims
                .iter()
                .filter(|(_, it)| it.is_stuck && it.is_killed(now))
                .map(|it| *it.0)
                .collect(),
            ended: self
                .endings
                .iter()
                .map(|(&token, ending)| (token, saves(token), ending.clone()))
                .collect(),
            ..Report::of(self.hardware.node.name.clone(), self.agent, self.reconciler.stamp())
        };
        Message::Report { sent, report: Box::new(report) }
    }
}
