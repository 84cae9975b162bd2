//! Who may use a spare node: the gang that it is kept for, and meanwhile the jobs that borrow it.

use super::Candidate;
use super::backfill::reservation::is_owed;
use crate::ledger::{Ledger, NodeState};
use crate::model::planted::Bug;
use crate::model::{Lease, NodeName, Resources, Spare, SpareOwner};

/// Whether the spares of `owner` are there to replace the nodes of `gang`.
pub fn serves(ledger: &Ledger, owner: &SpareOwner, gang: &Lease) -> bool {
    match owner {
        SpareOwner::Job(id) => *id == gang.id,
        SpareOwner::Pool(name) => ledger.policy().recovery().pools.get(name).is_some_and(|pool| {
            pool.queue.as_ref().is_none_or(|queue| ledger.rules().queue_node_of(gang).path.contains(queue))
        }),
    }
}

/// Whether the candidate is a job that could be sent away quickly, and would run again.
fn may_borrow(candidate: &Candidate<'_>) -> bool {
    let is_attached =
        candidate.lease.and_then(|lease| lease.job.as_ref()).is_some_and(|it| it.spec.is_attached);
    let has_short_grace = candidate.grace <= candidate.ledger.policy().recovery().spare_grace;
    candidate.shape.run_as.is_some()
        && !is_attached
        && candidate.can_yield()
        && (has_short_grace || Bug::LendSparesToAll.is_planted())
}

/// Whether `holder` has got its part of `spare` only as a loan.
pub fn has_borrowed(ledger: &Ledger, holder: &Lease, spare: &Spare) -> bool {
    holder.held().is_some_and(|grant| grant.at >= spare.since) && may_borrow(&Candidate::of(ledger, holder))
}

pub fn is_open_to(candidate: &Candidate<'_>, owner: &SpareOwner) -> bool {
    let ledger = candidate.ledger;
    if candidate.is_replacing && candidate.lease.is_some_and(|gang| serves(ledger, owner, gang)) {
        return true;
    }
    // A job's spares give way to whatever could take the job's own nodes. A pool is the admin's will.
    let job = if let SpareOwner::Job(id) = owner { ledger.lease(*id) } else { None };
    let outranks = |job: &Lease| {
        ledger.rules().is_preemptible(&job.request)
            && candidate.effective_priority > ledger.rules().effective_priority_of(job)
    };
    match is_owed(candidate) {
        // A guarantee would shield it from being sent away, so it cannot merely borrow.
        true => job.is_some_and(|job| {
            outranks(job) || ledger.rules().queue_node_of(job).name != candidate.queue_node.name
        }),
        false => may_borrow(candidate) || job.is_some_and(|job| outranks(job)),
    }
}

/// The jobs that hold part of the node, and have not merely borrowed `spare`.
pub fn staying<'a>(
    ledger: &'a Ledger,
    state: &'a NodeState,
    spare: Option<&'a Spare>,
) -> impl Iterator<Item = &'a Lease> {
    let holders = ledger.holders(state).map(|holder| &**holder);
    holders.filter(move |holder| spare.is_none_or(|spare| !has_borrowed(ledger, holder, spare)))
}

/// What is left of the node once the borrowers of `spare` have gone.
pub fn recallable(ledger: &Ledger, state: &NodeState, spare: Option<&Spare>) -> Resources {
    let mut room = Resources::of(&state.node);
    let slices = staying(ledger, state, spare).filter_map(|holder| holder.slice_on(&state.node.name));
    slices.for_each(|slice| room.take(&state.node, slice));
    room
}

/// Whether `spare` is in service, and idle or only borrowed.
pub fn is_ready(ledger: &Ledger, spare: &Spare) -> bool {
    let state = ledger.node(&spare.slice.node).filter(|state| state.is_open());
    state.is_some_and(|it| recallable(ledger, it, Some(spare)).holds(&it.node, &spare.slice))
}

/// Each spare node of `owner`, and whether it is ready.
pub fn readiness<'a>(
    ledger: &'a Ledger,
    owner: &SpareOwner,
) -> impl Iterator<Item = (NodeName, bool)> + use<'a> {
    ledger.spares_of(owner).iter().map(|spare| (spare.slice.node.clone(), is_ready(ledger, spare)))
}
