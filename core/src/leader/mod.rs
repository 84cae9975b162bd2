//! One epoch of leadership: turns calls and the passing of time into batches for the log, and holds
//! every answer back until its batch has committed.
//!
//! Each stage of a batch has a budget of work, and within a stage the users take turns by the work
//! that their calls bring. So one user's backlog, however large, delays another's call by about a batch.
//!
//! Time is an argument and nothing here blocks, so tests drive it as the server does. After a
//! doubtful write the driver retires the `Leader` and opens a new epoch from the applied ledger.

mod acquire;
mod agents;
mod audit_entries;
mod bounds;
mod calls;
mod fair_queue;
mod findings;
mod halt;
mod invitations;
mod jobs;
mod maintenance;
mod requeue;
mod silence;
mod tokens;
mod update;
mod users;

use std::collections::VecDeque;

pub use calls::{Answer, Call, Imported, JOBS_PER_CALL, Reply, SignInStep, Urgency, answer};
use silence::ReturnWindow;
pub use silence::time_to_return;

use fair_queue::{FairQueue, Served};

use crate::ledger::{Ledger, Violation};
use crate::model::{Batch, Caller, Command, Dependency, Role, Span, Time, limits};
use crate::schedule::{Planner, Standby};

/// While any deadline is pending, cluster time is committed this often. It bounds how much time a
/// leader can take with it when it dies.
pub const TICK: Span = Span::millis(100);
/// The same while only agents' sessions are, which is always in a fleet that runs jobs.
const SESSION_TICK: Span = Span::millis(500);
/// The most cluster time that may be proposed and not yet committed. Time beyond it is dropped, so
/// a leader that was stalled or cut off expires nobody for time in which they could not renew.
pub const MAX_AHEAD: Span = Span::secs(1);
/// Batches in flight. While they are, calls gather into the next one.
const PIPELINE: usize = 2;
/// The most changes, and the most requests, in one batch. A renewal waits for the batches before it.
const CALLS_PER_STAGE: usize = 256;
/// In command weights. A batch with more than this beside its renewals, as with a large array, is slow to apply.
const HEAVY_BATCH: usize = 4_096;
/// In command weights: more than a full backlog of plain renewals.
const RENEWAL_BUDGET: usize = limits::RENEWAL_BACKLOG + 1;
/// The most renewals of one user in a batch. Those of admins, and the reports of agents, are not counted.
const RENEWALS_PER_USER: u64 = 1_024;

/// `T` is whatever the driver needs to deliver an answer.
pub struct Leader<T> {
    planner: Planner,
    /// The leader's own clock at the last batch.
    stamped: Time,
    renewals: FairQueue<Pending<T>>,
    changes: FairQueue<Pending<T>>,
    acquires: FairQueue<Pending<T>>,
    in_flight: VecDeque<Flight<T>>,
    /// A heavy batch has committed, and no batch has been made since.
    follows_heavy_batch: bool,
    /// The dependency that had the last turn to have one of its jobs updated.
    last_dependency: Option<Dependency>,
    return_window: ReturnWindow,
}

struct Pending<T> {
    caller: Caller,
    call: Call,
    ticket: T,
    /// How many parts of it are in earlier batches. A call on a large array takes several.
    parts_done: usize,
}

struct Flight<T> {
    proposed: Time,
    elapsed: Span,
    is_heavy: bool,
    answers: Vec<Answered<T>>,
}

struct Answered<T> {
    ticket: T,
    answer: Answer,
    has_earlier_parts: bool,
}

impl<T> Leader<T> {
    /// `ledger` is the applied state just after this leader's `Open`, and `now` its own clock.
    pub fn new(ledger: Ledger, now: Time) -> Leader<T> {
        Leader::from_standby(Standby::default(), ledger, now)
    }

    /// The same, and quicker the less `ledger` differs from the one that `standby` has last followed.
    pub fn from_standby(standby: Standby, ledger: Ledger, now: Time) -> Leader<T> {
        Leader {
            return_window: ReturnWindow::opening(&ledger),
            planner: standby.take_over(ledger),
            stamped: now,
            renewals: FairQueue::default(),
            changes: FairQueue::default(),
            acquires: FairQueue::default(),
            in_flight: VecDeque::new(),
            follows_heavy_batch: false,
            last_dependency: None,
        }
    }

    /// Calls that are still in flight get no answer.
    pub fn retire(self) -> Standby {
        self.planner.into()
    }

    pub fn submit(&mut self, caller: Caller, call: Call, ticket: T) {
        let queue = match call.urgency() {
            Urgency::Renewal => &mut self.renewals,
            Urgency::Change => &mut self.changes,
            Urgency::Request => &mut self.acquires,
        };
        queue.push(caller.user.clone(), Pending { caller, call, ticket, parts_done: 0 });
    }

    /// Calls that are not in a batch yet.
    pub fn backlog(&self) -> usize {
        self.renewals.len() + self.changes.len() + self.acquires.len()
    }

    fn has_heavy_batch_in_flight(&self) -> bool {
        self.in_flight.iter().any(|flight| flight.is_heavy)
    }

    /// When [`Leader::step`] will next have a batch, unless a call or a commit comes first.
    pub fn wake_at(&self) -> Option<Time> {
        if self.in_flight.len() >= PIPELINE {
            return None;
        }
        if self.has_heavy_batch_in_flight() {
            return (self.renewals.len() > 0).then_some(self.stamped);
        }
        let ledger = self.planner.ledger();
        if self.backlog() > 0 || !self.planner.is_quiet() || ledger.next_dependent(None).is_some() {
            return Some(self.stamped);
        }
        if ledger.halt().is_some() {
            return None;
        }
        let lease = ledger.next_deadline().map(|(deadline, _)| TICK.min(deadline - ledger.now()));
        let node =
            self.return_window.next_silence(ledger).map(|(due, _)| SESSION_TICK.min(due - ledger.now()));
        lease
            .into_iter()
            .chain(node)
            .chain(
                self.planner
                    .next_job_date()
                    .map(|(date, _)| Span::millis(date.saturating_sub(ledger.unix_ms()))),
            )
            .chain(ledger.recovery().map(|_| TICK))
            .min()
            .map(|pause| self.stamped + pause)
    }

    /// The next batch to propose, if one is due. `now` must be read after the last `submit`: a TTL
    /// stamped earlier than its renewal was sent would end before the holder expects.
    pub fn step(&mut self, now: Time, unix_ms: u64) -> Option<Batch> {
        self.wake_at().filter(|&due| due <= now)?;
        let ahead: u64 = self.in_flight.iter().map(|flight| flight.elapsed.0).sum();
        // A halted cluster hears no agent, so its time stands still as it does without a leader.
        let most = if self.planner.ledger().halt().is_some() { 0 } else { MAX_AHEAD.0 - ahead };
        let elapsed = (now - self.stamped).min(Span(most));
        self.stamped = now;

        // Renewals that have waited for one heavy batch get a batch to themselves, and so never wait for two.
        let has_waited = std::mem::take(&mut self.follows_heavy_batch) || self.has_heavy_batch_in_flight();
        let is_for_renewals = has_waited && self.renewals.len() > 0;
        let (mut answers, mut renewal_commands) = (Vec::new(), usize::MAX);
        let batch = self.planner.batch(elapsed, unix_ms, |planner| {
            // A renewal costs a few bytes, so they go first and only a flood of reports is put off.
            let users_end = self.renewals.next_start().map(|start| start + RENEWALS_PER_USER);
            while self.renewals.next_start().is_some_and(|start| Some(start) < users_end) {
                if planner.spent() >= RENEWAL_BUDGET {
                    return;
                }
                answer_next(planner, &mut self.renewals, &mut answers);
            }
            if is_for_renewals {
                return;
            }
            renewal_commands = planner.decisions();
            planner.refill_budget();
            // Room freed in the middle of a pass would restart it, and the queue's tail would starve.
            let is_mid_pass = planner.is_mid_pass();
            if !is_mid_pass {
                if planner.ledger().has_recovered() {
                    planner.decide(Command::Recovered);
                }
                while planner.has_budget()
                    && !may_be_renewed(planner.ledger(), &self.renewals)
                    && (time_out_lease(planner) || self.return_window.give_up_silent_node(planner))
                {
                }
                planner.refill_budget();
                for_a_stage(|| planner.has_budget() && answer_next(planner, &mut self.changes, &mut answers));
                planner.refill_budget();
                update_dependents(planner, &mut self.last_dependency);
                planner.refill_budget();
            }
            if !planner.serve_queue() {
                return;
            }
            planner.refill_budget();
            // A batch that has put off the deadlines and the changes starts no new pass, so the next has them.
            for_a_stage(|| {
                let is_served = if is_mid_pass { !planner.is_pass_due() } else { planner.serve_queue() };
                is_served && planner.has_budget() && answer_next(planner, &mut self.acquires, &mut answers)
            });
        });
        let is_heavy =
            batch.commands.iter().skip(renewal_commands).map(Command::weight).sum::<usize>() > HEAVY_BATCH;
        self.in_flight.push_back(Flight { proposed: now, elapsed, is_heavy, answers });
        Some(batch)
    }

    /// The oldest batch in flight has been applied whole; its answers may now leave.
    pub fn committed(&mut self) -> Vec<(T, Answer)> {
        self.follows_heavy_batch |= self.in_flight.front().is_some_and(|flight| flight.is_heavy);
        let answers = self.in_flight.pop_front().into_iter().flat_map(|flight| flight.answers);
        answers.map(|answered| (answered.ticket, answered.answer)).collect()
    }

    /// No batch in flight will ever be applied. Returns those of their calls that have had no effect,
    /// and drops the rest.
    pub fn abandon(&mut self) -> Vec<T> {
        let answers = self.in_flight.drain(..).flat_map(|flight| flight.answers);
        answers.filter(|answered| !answered.has_earlier_parts).map(|answered| answered.ticket).collect()
    }

    /// When the oldest batch in flight was proposed.
    pub fn waiting_since(&self) -> Option<Time> {
        self.in_flight.front().map(|flight| flight.proposed)
    }

    /// Gives up the calls that wait for a batch. Returns those that have had no effect, and drops the rest.
    pub fn shed(&mut self) -> Vec<T> {
        let queues = [&mut self.renewals, &mut self.changes, &mut self.acquires];
        let calls = queues.into_iter().flat_map(FairQueue::drain);
        calls.filter(|pending| pending.parts_done == 0).map(|pending| pending.ticket).collect()
    }

    /// Decisions that the ledger refused since the last call; each is a bug in the planner.
    pub fn take_mistakes(&mut self) -> Vec<Violation> {
        self.planner.take_mistakes()
    }

    pub fn planner(&mut self) -> &mut Planner {
        &mut self.planner
    }
}

/// Carries out the next call of `queue`, or the next part of it, and says whether there was one.
fn answer_next<T>(
    planner: &mut Planner,
    queue: &mut FairQueue<Pending<T>>,
    answers: &mut Vec<Answered<T>>,
) -> bool {
    queue.serve_next(|Pending { caller, call, ticket, parts_done }| {
        let is_free = call.urgency() == Urgency::Renewal && matches!(caller.role, Role::Admin | Role::Agent);
        let (again, spent) = (call.target().map(|_| call.clone()), planner.spent());
        let rest = match (calls::answer_part(planner, &caller, call, parts_done), again) {
            (Ok(Reply::Unfinished), Some(call)) => {
                Some(Pending { caller, call, ticket, parts_done: parts_done + 1 })
            }
            (answer, _) => {
                answers.push(Answered { ticket, answer, has_earlier_parts: parts_done > 0 });
                None
            }
        };
        Served { work: if is_free { 0 } else { planner.spent().saturating_sub(spent).max(1) }, rest }
    })
}

/// Whether the earliest deadline is that of a user some of whose renewals have been put off.
fn may_be_renewed<T>(ledger: &Ledger, renewals: &FairQueue<T>) -> bool {
    let lease = ledger.next_deadline().and_then(|(_, id)| ledger.lease(id));
    lease.is_some_and(|lease| renewals.has_calls_of(&lease.user))
}

/// Updates as many jobs for their decided dependencies as the stage has a budget for.
fn update_dependents(planner: &mut Planner, last: &mut Option<Dependency>) {
    while planner.has_budget()
        && let Some((dependency, job)) = planner.ledger().next_dependent(*last)
        && planner.decide(Command::UpdateDependent(job))
    {
        *last = Some(dependency);
    }
}

/// Until `answer` has no more, or [`CALLS_PER_STAGE`] times.
fn for_a_stage(mut answer: impl FnMut() -> bool) {
    (0..CALLS_PER_STAGE).all(|_| answer());
}

/// Acts on the earliest deadline of a lease, and says whether one had passed.
pub fn time_out_lease(planner: &mut Planner) -> bool {
    let ledger = planner.ledger();
    let passed = ledger.next_deadline().filter(|(due, _)| *due <= ledger.now());
    passed.is_some_and(|(_, lease)| planner.decide(Command::Timeout(lease)))
}
