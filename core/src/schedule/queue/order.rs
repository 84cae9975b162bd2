//! Who is tried first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::own_order::OwnOrder;
use super::pending::{PendingJobs, waits_from};
use crate::ledger::Ledger;
use crate::model::{
    AccountOwner, EffectivePriority, GpuNeed, LeaseId, Name, PREDICTION_FORMAT, Ppm, Shape, Span, Time,
    UserName,
};
use crate::schedule::Candidate;
use crate::schedule::quota::caps;
use crate::schedule::quota::guarantee::{self, Owed};

/// Under `favor_short`, a job's size counts until the job has waited this many times its expected run time.
const PATIENCE: u64 = 4;
/// A job is short if it is expected to run for less than this.
pub(super) const SHORT: Span = Span::secs(3_600);
/// Added to the load of a user who has more than an equal share. It is above any load with any size.
const OVER_SHARE: u64 = 1 << 62;

/// Compared field by field; less is sooner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuePosition {
    owed: Reverse<(bool, Owed)>,
    /// Its effective priority, and what waiting has added.
    rank: Reverse<EffectivePriority>,
    /// Use by weight, from its top queue down to its user, as far as the policy counts it.
    loads: Vec<u64>,
    /// Its own id, or that of a pending job which its user has put ahead of it.
    turn: LeaseId,
    own_priority: Reverse<EffectivePriority>,
    pub id: LeaseId,
    aged: u32,
    /// The part of the last load that is the request's own, under `favor_short`.
    size: u64,
    /// Whose use is the last load.
    pub account: AccountOwner,
}

/// A [`QueuePosition`] without the loads, which are the same for all that have one account.
pub type PlaceOfUser =
    (Reverse<(bool, Owed)>, Reverse<EffectivePriority>, u64, LeaseId, Reverse<EffectivePriority>, LeaseId);

impl QueuePosition {
    pub fn rank(&self) -> EffectivePriority {
        self.rank.0
    }

    pub fn among_own(&self) -> PlaceOfUser {
        (self.owed, self.rank, self.size, self.turn, self.own_priority, self.id)
    }

    pub fn effective_priority(&self) -> EffectivePriority {
        self.rank.0 - EffectivePriority::from(self.aged)
    }

    /// The position of another job of the same family and account, by the loads that this position has.
    pub(super) fn of_relative(&self, id: LeaseId, size: u64, aged: u32) -> QueuePosition {
        let (mut loads, aged) = (self.loads.clone(), aged.min(self.aged));
        if let Some(last) = loads.last_mut() {
            *last = (*last - self.size).saturating_add(size);
        }
        let rank = Reverse(self.effective_priority() + EffectivePriority::from(aged));
        QueuePosition { rank, loads, turn: id, id, aged, size, account: self.account.clone(), ..*self }
    }

    /// Moved back, if need be, to just behind a job that its user has put ahead of it.
    pub(super) fn after(self, preferred: Option<QueuePosition>) -> QueuePosition {
        let Some(preferred) = preferred else { return self };
        let behind =
            QueuePosition { owed: self.owed, own_priority: self.own_priority, id: self.id, ..preferred };
        self.max(behind)
    }

    /// Whether a pending job of the same line as this one, with the id `id`, is ahead of `other`.
    pub fn is_ahead_with(&self, id: LeaseId, other: &QueuePosition) -> bool {
        (self.owed, self.rank, &self.loads, self.turn.max(id), self.own_priority, id)
            < (other.owed, other.rank, &other.loads, other.turn, other.own_priority, other.id)
    }
}

/// Past use changes slowly, so it is worked out once for each party and pass.
#[derive(Default)]
pub struct QueueOrder {
    recent: BTreeMap<AccountOwner, Ppm>,
    own: OwnOrder,
    /// The loads of the last account of each kind that was asked for. A pass ranks one user's requests together.
    latest: [Option<(AccountOwner, Vec<u64>)>; 2],
    /// When the pass first asked. Sizes shrink with time, and the order must hold still during a pass.
    now: Option<Time>,
    /// How many users have pending jobs in each queue.
    waiting_users: Option<BTreeMap<Name, u64>>,
}

/// The levels that waiting has added. The wider a request, the rarer its chances, and the faster it ages.
pub fn aged(ledger: &Ledger, shape: &Shape, since: Time) -> u32 {
    let waited = (ledger.now() - since).0.saturating_mul(shape.nodes.into());
    u32::try_from(waited / ledger.policy().sharing.ageing.0.max(1)).unwrap_or(u32::MAX)
}

/// The GPU-hours that count against a request, in millionths. Each weighs as much as one GPU that is held.
///
/// They are its GPUs times what it has yet to wait of [`PATIENCE`] times its expected run time. So short jobs
/// pass a long one only for a while, and a user's backlog gets the same share whatever the size of its jobs.
fn size(candidate: &Candidate<'_>, now: Time) -> u64 {
    // An interrupted job has had its turn, and keeps its place.
    let was_interrupted =
        candidate.lease.and_then(|lease| lease.job.as_ref()).is_some_and(|job| job.was_interrupted());
    if was_interrupted || candidate.shape.gpus == GpuNeed::None {
        return 0;
    }
    let waited = candidate.lease.map_or(Span(0), |lease| now - waits_from(lease));
    size_with(&candidate.shape, candidate.prediction().mean, waited)
}

/// The [`size`] of a request that is expected to run for `mean`.
pub(super) fn size_with(shape: &Shape, mean: Span, waited: Span) -> u64 {
    let gpus = match shape.gpus {
        GpuNeed::Memory(_) | GpuNeed::Mig(_) => Ppm::of_gpus(shape.nodes.into()),
        GpuNeed::None | GpuNeed::Whole(_) | GpuNeed::Fraction(_) => shape.least_gpus(),
    };
    let left = mean.0.saturating_mul(PATIENCE).saturating_sub(waited.0);
    let size = u128::from(gpus.0) * u128::from(left) / u128::from(Span::secs(3_600).0);
    size.min(u128::from(OVER_SHARE / 2)) as u64
}

/// Whether `newcomer` goes before the pending job for being smaller, if their users have the same load.
pub fn passes_by_size(newcomer: &Candidate<'_>, pending: &Candidate<'_>) -> bool {
    let (ledger, now) = (pending.ledger, pending.ledger.now());
    let aged = aged(ledger, &pending.shape, pending.lease.map_or(now, waits_from));
    ledger.policy().sharing.favor_short
        && pending.rank() + EffectivePriority::from(aged) == newcomer.rank()
        && guarantee::owed(pending) == 0
        && size(newcomer, now) < size(pending, now)
}

/// Whether only its user's other short jobs count as its load. So a user with much long work can still run tests,
/// and one who makes all work look short has all of it counted.
pub fn is_short(candidate: &Candidate<'_>) -> bool {
    can_be_short(candidate) && candidate.prediction().mean < SHORT
}

pub(super) fn can_be_short(candidate: &Candidate<'_>) -> bool {
    let ledger = candidate.ledger;
    ledger.format() >= PREDICTION_FORMAT
        && ledger.policy().sharing.favor_short
        && candidate.shape.run_as.is_some()
        && candidate.shape.gpus != GpuNeed::None
}

impl QueueOrder {
    pub fn forget(&mut self) {
        *self = QueueOrder::default();
    }

    /// The ledger has changed.
    pub fn forget_loads(&mut self) {
        self.latest = Default::default();
    }

    /// A lease of `user` has changed.
    pub fn forget_user(&mut self, user: &UserName) {
        self.own.forget(user);
    }

    /// `since` is the time from which it ages. One that is no lease yet is the newest.
    pub fn place_of(
        &mut self,
        pending_jobs: &PendingJobs,
        candidate: &Candidate<'_>,
        since: Time,
    ) -> QueuePosition {
        let place = self.place_among_users(pending_jobs, candidate, since);
        place.after(self.place_of_preferred(pending_jobs, candidate))
    }

    /// The position of the pending job that the user of `candidate` has put ahead of it.
    pub(super) fn place_of_preferred(
        &mut self,
        pending_jobs: &PendingJobs,
        candidate: &Candidate<'_>,
    ) -> Option<QueuePosition> {
        let (preferred, since) = self.own.ahead_of(pending_jobs, candidate)?;
        let preferred = preferred.clone();
        Some(self.place_among_users(pending_jobs, &Candidate::of(candidate.ledger, &preferred), since))
    }

    /// The time at which sizes are taken in this pass.
    pub(super) fn now(&mut self, ledger: &Ledger) -> Time {
        *self.now.get_or_insert(ledger.now())
    }

    fn place_among_users(
        &mut self,
        pending_jobs: &PendingJobs,
        candidate: &Candidate<'_>,
        since: Time,
    ) -> QueuePosition {
        let ledger = candidate.ledger;
        let size = if ledger.policy().sharing.favor_short { size(candidate, self.now(ledger)) } else { 0 };
        self.place_with_size(pending_jobs, candidate, since, is_short(candidate), size)
    }

    /// The position among users, given what follows from the prediction.
    pub(super) fn place_with_size(
        &mut self,
        pending_jobs: &PendingJobs,
        candidate: &Candidate<'_>,
        since: Time,
        is_short: bool,
        size: u64,
    ) -> QueuePosition {
        self.waiting_users.get_or_insert_with(|| pending_jobs.users_by_queue(candidate.ledger.rules()));
        let id = candidate.id().unwrap_or(LeaseId::MAX);
        let aged = aged(candidate.ledger, &candidate.shape, since);
        let owner = if is_short { AccountOwner::ShortJobs } else { AccountOwner::User };
        let account = owner(candidate.queue_node.name.clone(), candidate.user.clone());
        let mut loads = match &self.latest[usize::from(is_short)] {
            Some((latest, loads)) if *latest == account => loads.clone(),
            _ => {
                let loads = self.loads_without_size(candidate, &account);
                self.latest[usize::from(is_short)] = Some((account.clone(), loads.clone()));
                loads
            }
        };
        if let Some(last) = loads.last_mut() {
            *last = last.saturating_add(size);
        }
        let in_reserve =
            candidate.request.class.is_some() && caps::is_within_reserve(candidate, &candidate.gpus());
        QueuePosition {
            owed: Reverse((in_reserve, guarantee::owed(candidate))),
            rank: Reverse(candidate.rank() + EffectivePriority::from(aged)),
            loads,
            turn: id,
            own_priority: Reverse(candidate.own_priority),
            id,
            aged,
            size,
            account,
        }
    }

    /// A request's size is to be added to the last.
    fn loads_without_size(&mut self, candidate: &Candidate<'_>, account: &AccountOwner) -> Vec<u64> {
        let (ledger, rules) = (candidate.ledger, candidate.ledger.rules());
        let mut loads = Vec::new();
        if rules.is_fair {
            // With one queue, its load tells nobody apart.
            let has_queues = !ledger.policy().sharing.queues.is_empty();
            for queue_node in rules.along(candidate.queue_node).filter(|_| has_queues) {
                let load = self.load(ledger, AccountOwner::Queue(queue_node.name.clone()));
                loads.push(load / u64::from(queue_node.queue.weight.max(1)));
            }
            loads.push(self.load(ledger, account.clone()));
        }
        if ledger.policy().sharing.favor_short {
            match loads.pop().unwrap_or(0) {
                of_user if self.is_over_share(candidate, of_user) => {
                    loads.extend([OVER_SHARE.saturating_add(of_user), 0])
                }
                of_user => loads.push(of_user),
            }
        }
        loads
    }

    /// Whether a user with this `load` has more of their queue's load than an equal share among those who wait there.
    /// Such a user goes behind the others, so that no stream of short jobs, true or feigned, gets more than that.
    fn is_over_share(&mut self, candidate: &Candidate<'_>, load: u64) -> bool {
        let queue = &candidate.queue_node.name;
        let users = self.waiting_users.as_ref().and_then(|users| users.get(queue).copied()).unwrap_or(0);
        users > 1 && load > self.load(candidate.ledger, AccountOwner::Queue(queue.clone())) / users
    }

    /// What it has now, and as much again of what it has had lately.
    fn load(&mut self, ledger: &Ledger, account_owner: AccountOwner) -> u64 {
        let staying = ledger.tally(&account_owner).staying.total();
        staying.0
            + self
                .recent
                .entry(account_owner)
                .or_insert_with_key(|account_owner| ledger.meter(account_owner).recent())
                .0
    }
}
