//! What keeps jobs from preempting each other for ever.
//!
//! Each right raises a measure of its own. A preemption by priority raises the sorted list of the priorities
//! that run. A reclaim raises the number of GPUs that run within a guarantee or a reserve, because a job
//! reclaims only if all of it is within, and takes only from jobs that are not. Neither can rise for ever.
//! But no single measure serves both: a reclaim may take from a higher priority, and a higher priority may
//! take a queue out of its guarantee. So a cycle needs both kinds, or a grant that was made out of turn.
//! Five guards close those cases:
//!
//! | Cycle | Guard |
//! |---|---|
//! | Priority takes a queue out of its guarantee, an outsider preempts that job, and the first victim reclaims | [`would_expose`] refuses the first step |
//! | The same through several queues, which no local test can see | [`Guard::ReclaimedOften`]: every such cycle has a reclaim in it |
//! | Ageing starts a job before a higher priority, which preempts it, and it ages past again | [`Guard::AgedPast`] |
//! | Two jobs that start slowly each find the other idle | [`Guard::WasIdleItself`] |
//! | Any of these among claims, where no job starts and so no count rises | [`Takeovers`] |

use std::collections::BTreeMap;

use crate::model::{AccountOwner, EffectivePriority, Gpus, Lease, LeaseId, QueueNode, Quota, Right};
use crate::schedule::Candidate;
use crate::schedule::quota::guarantee::{is_within, left_to};

const MOST_RECLAIMS: u32 = 3;
const MOST_TAKEOVERS: u8 = 3;

pub enum Guard {
    /// The victim has had to reclaim [`MOST_RECLAIMS`] times.
    ReclaimedOften,
    /// Ageing started the victim while the preemptor was pending.
    AgedPast,
    /// The preemptor has been preempted for being idle.
    WasIdleItself,
}

/// The guard that cancels this `right` against `victim`, if any.
pub fn guard(candidate: &Candidate<'_>, victim: &Lease, right: Right) -> Option<Guard> {
    let has_reclaimed_often = victim.job.as_ref().is_some_and(|job| job.reclaims >= MOST_RECLAIMS);
    match right {
        Right::Priority | Right::Loan | Right::Defragment if has_reclaimed_often => {
            Some(Guard::ReclaimedOften)
        }
        Right::Priority => has_aged_past(candidate, victim).then_some(Guard::AgedPast),
        Right::Idle => candidate.lease?.job.as_ref()?.was_taken_as_idle().then_some(Guard::WasIdleItself),
        Right::Loan | Right::Defragment | Right::Guarantee | Right::Reserve | Right::Spare => None,
    }
}

fn has_aged_past(candidate: &Candidate<'_>, victim: &Lease) -> bool {
    let (Some(grant), Some(pending)) = (victim.held(), candidate.lease) else { return false };
    grant.origin.as_deref().is_some_and(|origin| {
        let aged_priority =
            candidate.ledger.rules().effective_priority_of(victim) + EffectivePriority::from(origin.aged);
        pending.queued_at() <= grant.at && candidate.effective_priority <= aged_priority
    })
}

/// Whether the candidate would take a queue of its own past its guarantee, by ousting a lease that the
/// guarantee holds and that has got its room while the candidate waited. An outsider could then preempt
/// the candidate, the ousted lease would reclaim from the outsider, and so on for ever. The same goes for
/// the reserve of its class.
pub fn would_expose(candidate: &Candidate<'_>, more: &Gpus, gone: &[&Lease]) -> bool {
    let (ledger, rules) = (candidate.ledger, candidate.ledger.rules());
    let has_passed = |other: &Lease| {
        other.held().zip(candidate.lease).is_none_or(|(grant, own)| own.queued_at() <= grant.at)
    };
    let is_exposed = |account_owner: AccountOwner, quota: &Quota, is_ours: &dyn Fn(&Lease) -> bool| {
        let ours = gone.iter().filter(|other| is_ours(other));
        let lost: Vec<_> = ours.clone().map(|other| ledger.gpus_in(other.slices())).collect();
        let left = left_to(ledger, &account_owner, &lost);
        let holds = |gpus: &Gpus| is_within(quota, &left, gpus);
        !holds(more) && ours.zip(&lost).any(|(other, gpus)| has_passed(other) && holds(gpus))
    };
    let mut guaranteed =
        rules.along(candidate.queue_node).filter(|queue_node| !queue_node.queue.guarantee.is_empty());
    let class = &candidate.request.class;
    guaranteed.any(|QueueNode { name, queue, .. }| {
        is_exposed(AccountOwner::Queue(name.clone()), &queue.guarantee, &|it| {
            rules.queue_node_of(it).path.contains(name)
        })
    }) || rules.reserves().filter(|(name, _)| class.as_ref() == Some(name)).any(|(name, own)| {
        is_exposed(AccountOwner::Class(name.clone()), &own.reserve, &|it| it.request.class == *class)
    })
}

/// How often each pending job has taken over the claims of others since anything else happened to a lease.
#[derive(Default)]
pub struct Takeovers(BTreeMap<LeaseId, u8>);

impl Takeovers {
    pub fn allows(&self, id: LeaseId) -> bool {
        self.0.get(&id) < Some(&MOST_TAKEOVERS)
    }

    pub fn count(&mut self, id: LeaseId) {
        *self.0.entry(id).or_default() += 1;
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
