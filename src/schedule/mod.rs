//! Decides where leases go and whom they preempt.
//!
//! The planner works on the leader's own copy of the ledger. Each decision is applied to the copy
//! at once, so the next one sees it, and is kept as a command for the log. Its indexes exist only
//! on the leader and can change between versions without splitting replicas.
//!
//! Left out: fair share, ageing and backfill. Small requests can keep passing a large one of the
//! same priority.

mod capacity;
mod explain;
mod pack;
mod place;
mod preempt;
mod room_index;
mod share;
mod tiers;
mod victims;
mod waiters;

use std::collections::BTreeSet;
use std::sync::Arc;

use capacity::Capacity;
pub use explain::{Obstacle, view};
use pack::Free;
use tiers::TierIndex;
use waiters::Waiters;

use crate::ledger::{Effects, Ledger, NodeState, QueuePlace, Violation};
use crate::model::planted::Bug;
use crate::model::{Batch, Command, Lease, LeaseId, Name, Refusal, Request, Slice, Span, limits};

/// The most work for one stage of a batch, in command weights and tries, so that renewals never wait long.
const BATCH_BUDGET: usize = 2_048;

pub struct Planner {
    ledger: Ledger,
    commands: Vec<Command>,
    spent: usize,
    capacity: Capacity,
    free: Free,
    tiers: TierIndex,
    waiters: Waiters,
    pass: Pass,
    /// Another pass is due, in the batch after this one ends, so that other calls get their turn.
    again: bool,
    mistakes: Vec<Violation>,
}

/// How far the walk down the queue has come.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Done,
    Due,
    After(QueuePlace),
}

impl Planner {
    pub fn new(ledger: Ledger) -> Planner {
        let mut planner = Planner {
            commands: Vec::new(),
            spent: 0,
            capacity: Capacity::default(),
            free: Free::default(),
            tiers: TierIndex::default(),
            waiters: Waiters::default(),
            pass: Pass::Due,
            again: false,
            mistakes: Vec::new(),
            ledger: ledger.clone(),
        };
        for state in ledger.nodes("") {
            planner.capacity.put(&state.node.name, Some(&state.node));
            planner.touch(&state.node.name);
        }
        ledger
            .queue()
            .filter(|_| !Bug::ForgetWaiters.is_planted())
            .for_each(|lease| planner.waiters.insert(lease));
        planner
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Starts a batch; `plan` fills it by calling the other methods.
    pub fn batch(&mut self, elapsed: Span, unix_ms: u64, plan: impl FnOnce(&mut Planner)) -> Batch {
        let header = self.ledger.begin_batch(elapsed, unix_ms);
        if self.pass == Pass::Done && std::mem::take(&mut self.again) {
            self.pass = Pass::Due;
        }
        self.refill_budget();
        plan(self);
        Batch { commands: std::mem::take(&mut self.commands), ..header }
    }

    /// Starts a new stage of the batch, so that a flood in one stage cannot starve the next.
    pub fn refill_budget(&mut self) {
        self.spent = 0;
    }

    pub fn spent(&self) -> usize {
        self.spent
    }

    /// Whether this stage of the batch can take more.
    pub fn has_budget(&self) -> bool {
        self.spent < BATCH_BUDGET
    }

    /// Applies `command` to the copy and adds it to the batch.
    pub fn apply(&mut self, command: Command) -> Result<(), Violation> {
        let mut effects = Effects::default();
        self.ledger.execute(&command, &mut effects)?;
        for (before, after) in &effects.leases {
            for slice in before.iter().chain([after]).flat_map(|lease| lease.slices()) {
                self.touch(&slice.node);
            }
            before.iter().for_each(|before| self.waiters.remove(before));
            self.waiters.insert(after);
        }
        for name in &effects.nodes {
            self.touch(name);
            if matches!(command, Command::PutNodes(_) | Command::Join { .. } | Command::RemoveNode(_)) {
                self.capacity.put(name, self.ledger.node(name).map(|state| &state.node));
            }
        }
        if self.may_unblock_others(&command, &effects) {
            // Reports come in the middle of a pass too. Starting over for each would starve its tail.
            match self.pass {
                Pass::After(_) if is_from_agent(&command) => self.again = true,
                _ => self.pass = Pass::Due,
            }
        }
        self.spent += command.weight();
        self.commands.push(command);
        Ok(())
    }

    fn may_unblock_others(&self, command: &Command, effects: &Effects) -> bool {
        match command {
            Command::Release(_) | Command::Cancel { .. } | Command::Timeout(_) => true,
            Command::PutNodes(_) | Command::SetPolicy(_) => true,
            Command::Join { .. } | Command::Open(_) => !effects.nodes.is_empty(),
            Command::Finish { .. } | Command::Blame { .. } | Command::Silence(_) | Command::RemoveNode(_) => {
                !effects.leases.is_empty()
            }
            Command::SubmitJobs(new) => !new.indexes.is_empty(),
            // A dropped claim no longer counts against its user's share or spread, at any priority.
            Command::Claim { displaced, .. } if !displaced.is_empty() => true,
            // What its victims leave over helps only those that a pass under way has yet to reach.
            Command::Claim { .. } => self.pass == Pass::Done,
            // A claimant that is granted elsewhere leaves its claim to others.
            Command::Grant { slices, .. } => effects.leases.iter().any(|(before, _)| {
                before.as_ref().and_then(|lease| lease.claim()).is_some_and(|claim| claim.slices != *slices)
            }),
            _ => false,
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

    fn touch(&mut self, node: &Name) {
        self.free.touch(node);
        self.tiers.touch(node);
    }

    /// Free slices for a new request.
    pub fn place(&mut self, user: &Name, request: &Request) -> Result<Vec<Slice>, Obstacle> {
        self.spent += 1;
        self.free.observe(&request.shape);
        self.free.refresh(&self.ledger);
        place::place(&self.ledger, &self.free, &Seeker::new(&self.ledger, user, request, None))
    }

    /// Refuses a request that could not be granted even if nobody else held anything.
    pub fn check_possible(&self, user: &Name, request: &Request) -> Result<(), Refusal> {
        self.capacity.check(&self.ledger, &request.shape)?;
        share::check_possible(&self.ledger, user, &request.shape)
    }

    /// Grants a waiter if it fits, or else claims room for it if it can have any.
    pub fn advance(&mut self, id: LeaseId) {
        let Some(lease) = self.ledger.lease(id).filter(|it| it.wants_room()).cloned() else { return };
        match self.try_grant(&lease) {
            Err(Obstacle::NoRoom | Obstacle::Spread) if lease.claim().is_none() => {}
            _ => return,
        }
        self.tiers.refresh(&self.ledger);
        let Some(claim) = preempt::plan(&self.ledger, &self.tiers, &lease) else { return };
        if self.decide(claim)
            && let Some(claimant) = self.ledger.lease(id).cloned()
        {
            // A claim that displaced another may be complete already.
            let _still_waiting = self.try_grant(&claimant);
        }
    }

    fn try_grant(&mut self, lease: &Lease) -> Result<(), Obstacle> {
        self.spent += 1;
        share::check_throttle(&self.ledger, lease)?;
        self.free.refresh(&self.ledger);
        let slices = place::place(&self.ledger, &self.free, &Seeker::of(&self.ledger, lease))?;
        self.decide(Command::grant(lease.id, slices));
        Ok(())
    }

    /// Walks the queue, if anything has changed for it, until it is done or the batch is full.
    /// Returns whether it is done: until then a newcomer could take room owed to a waiter.
    pub fn serve_queue(&mut self) -> bool {
        while self.pass != Pass::Done && self.has_budget() {
            let after = if let Pass::After(place) = self.pass { Some(place) } else { None };
            match self.waiters.next(after) {
                Some(place) => {
                    self.pass = Pass::After(place);
                    self.advance(place.1);
                }
                None => self.pass = Pass::Done,
            }
        }
        self.pass == Pass::Done
    }

    /// Whether every waiter has been tried against the present state.
    pub fn is_quiet(&self) -> bool {
        self.pass == Pass::Done && !self.again
    }

    /// Whether a walk down the queue was cut short by the end of a batch.
    pub fn is_mid_pass(&self) -> bool {
        matches!(self.pass, Pass::After(_))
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
        let comparisons = [
            ("node shapes", self.capacity == recount.capacity),
            ("free room", self.free.same_as(&recount.free)),
            ("room by priority", self.tiers == recount.tiers),
            ("waiters", self.waiters == recount.waiters),
        ];
        match comparisons.iter().find(|(_, same)| !same) {
            Some((what, _)) => Err(format!("a recount of {what} gives another result")),
            None => Ok(()),
        }
    }
}

fn is_from_agent(command: &Command) -> bool {
    matches!(
        command,
        Command::Finish { .. } | Command::Join { .. } | Command::Open(_) | Command::Blame { .. }
    )
}

/// A request in search of room, whether or not it is a lease yet.
struct Seeker<'a> {
    user: &'a Name,
    request: &'a Request,
    /// The lease, if it has a claim.
    claimant: Option<&'a Lease>,
    spread: bool,
}

impl<'a> Seeker<'a> {
    fn new(ledger: &Ledger, user: &'a Name, request: &'a Request, claimant: Option<&'a Lease>) -> Seeker<'a> {
        Seeker { user, request, claimant, spread: request.spread || ledger.policy().spreads(user) }
    }

    fn of(ledger: &Ledger, lease: &'a Lease) -> Seeker<'a> {
        Seeker::new(ledger, &lease.user, &lease.request, lease.claim().map(|_| lease))
    }

    fn claimant_id(&self) -> Option<LeaseId> {
        self.claimant.map(|lease| lease.id)
    }

    /// Whether this is a job, and the node has all that it may.
    fn would_crowd(&self, ledger: &Ledger, node: &NodeState) -> bool {
        let is_other_job = |other: &&Arc<Lease>| other.job.is_some() && Some(other.id) != self.claimant_id();
        self.request.shape.run_as.is_some()
            && node.lease_count() >= limits::JOBS_PER_NODE
            && ledger.holders(node).chain(ledger.claimants(node)).filter(is_other_job).count()
                >= limits::JOBS_PER_NODE
    }

    /// Whether spreading rules the node out.
    fn avoids(&self, ledger: &Ledger, node: &NodeState) -> bool {
        let is_sibling =
            |other: &Arc<Lease>| other.user == *self.user && Some(other.id) != self.claimant_id();
        self.spread && ledger.holders(node).chain(ledger.claimants(node)).any(is_sibling)
    }
}

/// Nodes whose index entries are out of date.
type Stale = BTreeSet<Name>;
