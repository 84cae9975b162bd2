//! Who is tried first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::own_order::OwnOrder;
use super::pending::PendingJobs;
use crate::ledger::Ledger;
use crate::model::{AccountOwner, EffectivePriority, LeaseId, Name, Ppm, Shape, Span, Time, UserName};
use crate::schedule::Candidate;
use crate::schedule::quota::caps;
use crate::schedule::quota::guarantee::{self, Owed};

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
    /// Its queue and its user.
    pub account: (Name, UserName),
}

/// A [`QueuePosition`] without the loads, which are the same for all that one user has in one queue.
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
}

/// The levels that waiting has added. The wider a request, the rarer its chances, and the faster it ages.
pub fn aged(ledger: &Ledger, shape: &Shape, since: Time) -> u32 {
    let waited = (ledger.now() - since).0.saturating_mul(shape.nodes.into());
    u32::try_from(waited / ledger.policy().sharing.ageing.0.max(1)).unwrap_or(u32::MAX)
}

/// The GPU-hours that it asks for, in millionths. Each weighs as much as one GPU that is held.
fn size(candidate: &Candidate<'_>) -> u64 {
    const WITHOUT_A_LIMIT: Span = Span::secs(7 * 86_400);
    let minutes = candidate.request.time_limit.unwrap_or(WITHOUT_A_LIMIT).0.div_ceil(Span::secs(60).0);
    candidate.shape.least_gpus().0.saturating_mul(minutes) / 60
}

impl QueueOrder {
    pub fn forget(&mut self) {
        *self = QueueOrder::default();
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
        let place = self.place_among_users(candidate, since);
        let Some((preferred, since)) = self.own.ahead_of(pending_jobs, candidate) else { return place };
        let preferred = preferred.clone();
        let behind = QueuePosition {
            owed: place.owed,
            own_priority: place.own_priority,
            id: place.id,
            ..self.place_among_users(&Candidate::of(candidate.ledger, &preferred), since)
        };
        place.max(behind)
    }

    fn place_among_users(&mut self, candidate: &Candidate<'_>, since: Time) -> QueuePosition {
        let id = candidate.id().unwrap_or(LeaseId::MAX);
        let (ledger, rules, aged) =
            (candidate.ledger, candidate.ledger.rules(), aged(candidate.ledger, &candidate.shape, since));
        let mut loads = Vec::new();
        if rules.is_fair {
            let user =
                (AccountOwner::User(candidate.queue_node.name.clone(), UserName::clone(candidate.user)), 1);
            // With one queue, its load tells nobody apart.
            let has_queues = !ledger.policy().sharing.queues.is_empty();
            let queues = rules.along(candidate.queue_node).filter(|_| has_queues);
            let queues = queues
                .map(|queue_node| (AccountOwner::Queue(queue_node.name.clone()), queue_node.queue.weight));
            loads.extend(
                queues.chain([user]).map(|(account_owner, weight)| {
                    self.load(ledger, account_owner) / u64::from(weight.max(1))
                }),
            );
        }
        let size = ledger.policy().sharing.favor_short.then(|| size(candidate));
        if let Some(size) = size {
            let of_user = loads.pop().unwrap_or(0);
            loads.push(of_user.saturating_add(size));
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
            size: size.unwrap_or(0),
            account: (candidate.queue_node.name.clone(), candidate.user.clone()),
        }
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
