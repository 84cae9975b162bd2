//! The planner, which makes the leader's decisions on the leader's own copy of the ledger.
//!
//! Each decision is applied to the copy at once, so the next one sees it, and is kept as a command for the log.
//! The planner's indexes exist only on the leader, and can change between versions without splitting replicas.
//! The files in this folder add the planner's methods. `pass.rs` is the main loop.

mod changes;
mod disabled;
mod estimate;
mod extension;
mod health;
mod pass;
pub mod preview;
mod recovery;
mod reserve;
mod skipping;
pub mod standby;
mod timers;
mod why;
mod why_idle;

use std::cell::Cell;
use std::collections::BTreeSet;

use health::exclusions::Running;
use health::failure_records::FailureRecords;
use pass::{Pass, Stage};
use standby::Standby;
use timers::Dates;

use super::backfill::reservation::BackfillReservation;
use super::index::tiers::TierIndex;
use super::place::capacity::Capacity;
use super::place::pack::Free;
use super::preempt::cycles;
use super::queue::order::QueueOrder;
use super::queue::pending::PendingJobs;
use super::quota::caps;
use super::{Candidate, Stale};
use crate::calendar::Calendar;
use crate::ledger::{Effects, Ledger, Violation};
use crate::model::{Batch, Command, Lease, LeaseId, NodeName, Refusal, Request, Span, Time, Unit, UserName};

/// The most work for one stage of a batch, in command weights and tries, so that renewals never wait long.
const BATCH_BUDGET: usize = 2_048;

#[derive(Default)]
pub struct Planner {
    ledger: Ledger,
    calendar: Calendar,
    commands: Vec<Command>,
    spent: usize,
    capacity: Capacity,
    free: Free,
    tiers: TierIndex,
    pending_jobs: PendingJobs,
    order: QueueOrder,
    pass: Pass,
    /// Replaces [`pass::FEW_LINES`].
    few_lines: Option<usize>,
    takeovers: cycles::Takeovers,
    backfills: Vec<BackfillReservation>,
    /// The nodes that have changed since the jobs with a backfill reservation last looked.
    changed: Stale,
    /// When the jobs with a backfill reservation next look at the nodes that have not changed.
    wide_review_due: Time,
    /// When a pending job may get what it could not get in the last pass.
    alarm: Cell<Time>,
    dates: Dates,
    /// When to look next at each node whose drain has a deadline.
    drains: BTreeSet<(Time, NodeName)>,
    /// While disabled users have work left: the last lease that has been looked at for it.
    disabled_work_after: Option<LeaseId>,
    running: Running,
    failure_records: FailureRecords,
    watches: recovery::hangs::Watches,
    spare_review: recovery::spares::Review,
    gang_facts: recovery::spares::KnownGangs,
    mistakes: Vec<Violation>,
}

impl Planner {
    pub fn new(ledger: Ledger) -> Planner {
        Standby::default().take_over(ledger)
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Starts a batch; `plan` fills it by calling the other methods.
    pub fn batch(&mut self, elapsed: Span, unix_ms: u64, plan: impl FnOnce(&mut Planner)) -> Batch {
        let header = self.ledger.begin_batch(elapsed, unix_ms);
        self.refill_budget();
        self.follow_time();
        self.refill_budget();
        plan(self);
        Batch { commands: std::mem::take(&mut self.commands), ..header }
    }

    /// Starts a new stage of the batch, so that a flood in one stage cannot starve the next.
    pub fn refill_budget(&mut self) {
        self.spent = 0;
    }

    /// How many commands the batch has so far.
    pub fn decisions(&self) -> usize {
        self.commands.len()
    }

    pub fn spent(&self) -> usize {
        self.spent
    }

    /// Counts work that is in no command against this stage of the batch.
    pub fn spend(&mut self, work: usize) {
        self.spent += work;
    }

    /// Whether this stage of the batch can take more.
    pub fn has_budget(&self) -> bool {
        self.spent < BATCH_BUDGET
    }

    /// Applies `command` to the copy and adds it to the batch.
    pub fn apply(&mut self, command: Command) -> Result<(), Violation> {
        let mut effects = Effects::default();
        self.ledger.execute(&command, &mut effects)?;
        self.follow(&command, &effects);
        if self.may_unblock_others(&command, &effects) {
            // Reports come in the middle of a pass too. Starting over for each would starve its tail.
            match self.pass.stage {
                Stage::UnderWay if is_from_agent(&command) => self.pass.again = true,
                _ => self.pass.stage = Stage::Due,
            }
        }
        if !effects.leases.is_empty() && !matches!(command, Command::Claim { .. } | Command::Gather { .. }) {
            self.takeovers.clear();
        }
        if matches!(command, Command::Grant { .. } | Command::Claim { .. }) {
            self.pass.again |= effects.leases.last().is_some_and(|(_, lease)| self.may_unshield(lease));
        }
        if self.is_mid_pass()
            && matches!(command, Command::Claim { .. } | Command::Gather { claim: None, .. })
        {
            self.pass.skipped.need_retry = true;
        }
        let may_change_calendar_state = matches!(command, Command::SetPolicy(_) | Command::Upgrade(_));
        if let Command::Withdraw { unit: Unit::Node(name), .. } = &command {
            self.drains.insert((Time(0), name.clone()));
        }
        // A node that comes back must be considered as a spare before the queue gets it.
        if matches!(
            command,
            Command::Open(_) | Command::Withdraw { .. } | Command::SetHealth { .. } | Command::SetPolicy(_)
        ) {
            self.spare_review.due = Time(0);
        }
        self.spent += command.weight().max(work_of(&effects));
        self.commands.push(command);
        if may_change_calendar_state {
            self.dates = Dates::default();
            self.follow_time();
        }
        Ok(())
    }

    /// Keeps the indexes up with what `command` has done.
    fn follow(&mut self, command: &Command, effects: &Effects) {
        self.order.forget_loads();
        for (before, after) in &effects.leases {
            for slice in before.iter().chain([after]).flat_map(|lease| lease.slices()) {
                self.touch(&slice.node);
            }
            self.pending_jobs.replace(&self.ledger, before.as_deref(), after);
            self.order.forget_user(&after.user);
            before.as_deref().and_then(health::exclusions::entry_of).map(|entry| self.running.remove(&entry));
            self.running.extend(health::exclusions::entry_of(after));
            if before.iter().chain([after]).any(|lease| lease.backfill_reservation().is_some()) {
                self.note_backfill_reservation(after);
            }
            self.watch_reservations(after);
            self.gang_facts.remove(&after.id);
            if after.held().is_none() {
                self.watches.remove(&after.id);
            }
        }
        for name in &effects.nodes {
            self.touch(name);
            if matches!(
                command,
                Command::PutNodes(_) | Command::Join { .. } | Command::RemoveNode(_) | Command::SetPolicy(_)
            ) {
                self.capacity.put(name, self.ledger.node(name).map(|state| &state.node));
            }
        }
        if matches!(command, Command::PutNodes(_) | Command::Join { .. } | Command::SetPolicy(_)) {
            self.gang_facts.clear();
        }
        let ledger = &self.ledger;
        match command {
            // Priorities may have changed, and who can be preempted.
            Command::SetPolicy(_) | Command::SetCalendar(_) => {
                ledger.nodes("").for_each(|it| self.tiers.touch(&it.node.name))
            }
            Command::Checkpointed { part, .. } => {
                let slices = ledger.lease(part.lease).into_iter().flat_map(|lease| lease.slices());
                slices.for_each(|slice| self.tiers.touch(&slice.node));
            }
            _ => {}
        }
    }

    /// Whether `lease` may have taken its queue or class beyond what shields their other leases from pending jobs.
    fn may_unshield(&self, lease: &Lease) -> bool {
        let rules = self.ledger.rules();
        let has_guarantee =
            || rules.along(rules.queue_node_of(lease)).any(|it| !it.queue.guarantee.is_empty());
        let has_reserve = rules.class_of(&lease.request).is_some_and(|class| !class.reserve.is_empty());
        self.ledger.queue().len() > 0 && (has_reserve || (rules.has_guarantees && has_guarantee()))
    }

    fn may_unblock_others(&self, command: &Command, effects: &Effects) -> bool {
        let before = || effects.leases.iter().filter_map(|(before, _)| before.as_ref());
        match command {
            Command::Release(_)
            | Command::Cancel { .. }
            | Command::Timeout(_)
            | Command::EvictForReservation { .. } => true,
            Command::PutNodes(_) | Command::SetPolicy(_) | Command::SetCalendar(_) => true,
            Command::UpdateDependent(_) | Command::Kill { .. } | Command::Enable(_) => true,
            Command::UpdateJobs(_)
            | Command::Begin(_)
            | Command::Requeue { .. }
            | Command::RequeueEnded(_) => true,
            Command::Evict { .. } | Command::GiveUp(_) | Command::Pause { .. } | Command::Resume { .. } => {
                true
            }
            Command::Avoid { .. }
            | Command::ExcludeProgram { .. }
            | Command::Recovered
            | Command::Recall { .. } => true,
            Command::SetSpares { .. } => self.pass.stage == Stage::Done,
            Command::Idle { .. } => effects.leases.iter().any(|(_, lease)| lease.is_idle()),
            Command::Join { .. } | Command::Open(_) => !effects.nodes.is_empty(),
            Command::Withdraw { .. } | Command::SetHealth { .. } | Command::Outside { .. } => {
                !effects.nodes.is_empty()
            }
            Command::Finish { .. } | Command::Blame { .. } | Command::Silence(_) | Command::RemoveNode(_) => {
                !effects.leases.is_empty()
            }
            Command::SubmitJobs(new) => !new.indexes.is_empty(),
            // Its backfill reservation is free for others, and another may gather in its place.
            Command::Grant { .. } | Command::Claim { .. }
                if before().any(|it| it.backfill_reservation().is_some()) =>
            {
                true
            }
            // A dropped claim no longer counts against its user's share or spread, at any priority.
            Command::Claim { displaced, .. } if !displaced.is_empty() => true,
            // What its victims leave over helps only those that a pass under way has yet to reach.
            Command::Claim { .. } => self.pass.stage == Stage::Done,
            // A claimant that is granted elsewhere leaves its claim to others.
            Command::Grant { slices, .. } => {
                before().any(|it| it.claim().is_some_and(|claim| claim.slices != *slices))
            }
            // A newcomer is tried by itself. The rest free nothing, or are followed by commands that do.
            Command::Submit { .. }
            | Command::Refuse { .. }
            | Command::Renew(_)
            | Command::Gather { .. }
            | Command::Checkpointed { .. }
            | Command::Observe { .. }
            | Command::ForbidRestart(_)
            | Command::DropProgram(_)
            | Command::Heartbeat(_)
            | Command::AddCredential { .. }
            | Command::Issue { .. }
            | Command::Revoke(_)
            | Command::IssueCode { .. }
            | Command::RedeemCode { .. }
            | Command::Disable { .. }
            | Command::Invite(_)
            | Command::Uninvite(_)
            | Command::UseInvitation(_)
            | Command::RevokeInvitation(_)
            | Command::ChangeCa(_)
            | Command::Upgrade(_)
            | Command::Note(_)
            | Command::Notified { .. }
            | Command::Delivered { .. }
            | Command::Halt(_)
            | Command::Recover { .. } => false,
        }
    }

    /// Like [`Planner::apply`], for a command that only a bug could make the ledger refuse. The
    /// rest of the queue must move even then.
    pub fn decide(&mut self, command: Command) -> bool {
        self.apply(command).map_err(|violation| self.mistakes.push(violation)).is_ok()
    }

    /// The planner's own decisions that the ledger has refused since the last call.
    pub fn take_mistakes(&mut self) -> Vec<Violation> {
        std::mem::take(&mut self.mistakes)
    }

    fn touch(&mut self, node: &NodeName) {
        self.free.touch(node);
        self.tiers.touch(node);
        if !self.backfills.is_empty() {
            self.changed.insert(node.clone());
        }
    }

    /// Refuses a request that could not be granted even if nobody else held anything.
    pub fn check_possible(&self, user: &UserName, request: &Request) -> Result<(), Refusal> {
        self.capacity.check(&request.shape)?;
        let candidate = Candidate::new(&self.ledger, user, request, None);
        if self.ledger.rules().has_queues_with_nodes {
            self.capacity.check_queue(&request.shape, |node| candidate.queue_barring(node))?;
        }
        caps::check_possible(&candidate)
    }

    /// Refuses a request that lists a node which the cluster does not have.
    pub fn check_node_names(&self, request: &Request) -> Result<(), Refusal> {
        self.capacity.check_names(&request.shape)
    }

    /// Whether every pending job has been tried against the present state.
    pub fn is_quiet(&self) -> bool {
        self.pass.stage == Stage::Done && !self.pass.again && self.disabled_work_after.is_none()
    }

    /// Whether the queue must be walked before a newcomer is tried.
    pub fn is_pass_due(&self) -> bool {
        self.pass.stage != Stage::Done
    }

    /// Whether a walk down the queue was cut short by the end of a batch.
    pub fn is_mid_pass(&self) -> bool {
        self.pass.stage == Stage::UnderWay
    }

    /// Lets a test compare the two ways of walking the queue, which otherwise depend on its number of lines.
    pub fn use_groups_above(&mut self, lines: usize) {
        self.few_lines = Some(lines);
    }

    /// How many index entries the searches have looked at so far.
    pub fn probes(&self) -> u64 {
        self.free.probes() + self.tiers.probes()
    }

    /// Recounts every index, the ledger's too.
    pub fn audit(&mut self) -> Result<(), String> {
        self.ledger.audit()?;
        let mut recount = Planner::new(self.ledger.clone());
        for planner in [&mut *self, &mut recount] {
            planner.free.refresh(&planner.ledger);
            planner.tiers.refresh(&planner.ledger);
        }
        let backfills =
            |planner: &Planner| planner.backfills.iter().map(|it| (it.id, it.due())).collect::<BTreeSet<_>>();
        let comparisons = [
            ("node shapes", self.capacity == recount.capacity),
            ("free room", self.free.same_as(&recount.free)),
            ("room by priority", self.tiers == recount.tiers),
            ("waiters", self.pending_jobs.same_as(&recount.pending_jobs)),
            ("running jobs", self.running == recount.running),
            ("gatherers", backfills(self) == backfills(&recount)),
        ];
        match comparisons.iter().find(|(_, same)| !same) {
            Some((what, _)) => Err(format!("a recount of {what} gives another result")),
            None => {
                // The copy takes the side effects of the tries.
                std::mem::swap(&mut recount.pending_jobs, &mut self.pending_jobs);
                let audited = recount.audit_groups();
                self.pending_jobs = recount.pending_jobs;
                audited
            }
        }
    }
}

/// What it took to change the leases in `effects`, in command weights. A small command can change a
/// lease that has thousands of nodes.
fn work_of(effects: &Effects) -> usize {
    let size = |lease: &Lease| lease.slices().len() + lease.job.as_ref().map_or(0, |job| job.awaits.len());
    effects.leases.iter().map(|(before, _)| 1 + before.as_deref().map_or(0, size) / 2).sum()
}

fn is_from_agent(command: &Command) -> bool {
    matches!(
        command,
        Command::Finish { .. }
            | Command::Join { .. }
            | Command::Open(_)
            | Command::Blame { .. }
            | Command::Evict { .. }
            | Command::SetHealth { .. }
            | Command::Outside { .. }
            | Command::Idle { .. }
            | Command::Avoid { .. }
            | Command::ExcludeProgram { .. }
            | Command::GiveUp(_)
    )
}
