//! Names the jobs behind an obstacle or a rejection: those that have, or are owed, what a pending job waits for.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::reason::rounded;
use crate::ledger::{Ledger, NodeState};
use crate::model::{Blocker, Lease, LeaseId, Slice, Time, count};
use crate::schedule::Obstacle;
use crate::schedule::quota::caps::Ceiling;

/// The most running leases that are looked at for one obstacle.
const MOST_HOLDERS: usize = 10_000;

pub fn of_obstacle(ledger: &Ledger, lease: &Lease, obstacle: &Obstacle) -> Vec<LeaseId> {
    let largest_first = |counts: &dyn Fn(&Lease) -> bool| {
        let mut holders: Vec<_> =
            ledger.all_holders().take(MOST_HOLDERS).filter(|other| counts(other)).collect();
        holders.sort_by_cached_key(|other| (Reverse(Slice::total_gpus(other.slices())), other.id));
        holders.into_iter().map(|other| other.id).collect::<Vec<_>>()
    };
    let in_queue = |queue| largest_first(&|other| ledger.rules().queue_node_of(other).path.contains(queue));
    match obstacle {
        Obstacle::ReservedForJob(holder) => of_backfill_reservation(ledger, *holder),
        Obstacle::Share { .. } | Obstacle::Spread => largest_first(&|other| other.user == lease.user),
        Obstacle::Limit { queue, .. } => in_queue(queue),
        Obstacle::Behind { ceiling: Ceiling::Limit(queue), lease } => {
            [vec![*lease], in_queue(queue)].concat()
        }
        Obstacle::Behind { lease, .. } => vec![*lease],
        _ => Vec::new(),
    }
}

/// The pending job that has the reservation, and then the running jobs that it waits for.
pub fn of_backfill_reservation(ledger: &Ledger, holder: LeaseId) -> Vec<LeaseId> {
    let awaited = ledger.lease(holder).map(|holder| on_claim_of(ledger, holder)).unwrap_or_default();
    [vec![holder], awaited].concat()
}

/// The running jobs on what `lease` has claimed or has a backfill reservation for, the last to end first.
pub fn on_claim_of(ledger: &Ledger, lease: &Lease) -> Vec<LeaseId> {
    let mut found = BTreeSet::new();
    for wanted in lease.any_claim().into_iter().flat_map(|claim| &claim.slices) {
        let Some(state) = ledger.node(&wanted.node) else { continue };
        let has_wanted_gpu = |other: &&Arc<Lease>| {
            let held = other.slice_on(&wanted.node);
            wanted.gpus.iter().any(|part| held.is_some_and(|held| held.part_of(&part.uuid).is_some()))
        };
        // If the GPUs are free, any job on the node may have the CPUs or the memory.
        let lacks_gpus = ledger.holders(state).any(|other| has_wanted_gpu(&other));
        let is_free = ledger.free(state, Some(lease.id)).holds(&state.node, wanted);
        let in_the_way =
            ledger.holders(state).filter(|other| !is_free && (!lacks_gpus || has_wanted_gpu(other)));
        found.extend(in_the_way.map(|other| (Reverse(other.ends_by()), other.id)));
        if found.len() >= MOST_HOLDERS {
            break;
        }
    }
    found.into_iter().map(|(_, id)| id).collect()
}

pub fn on_node(ledger: &Ledger, state: &NodeState) -> Vec<LeaseId> {
    ledger.holders(state).map(|other| other.id).collect()
}

pub fn describe(ledger: &Ledger, lease: &Lease) -> Blocker {
    let place = |slices: &[Slice]| match slices {
        [only] => only.node.to_string(),
        all => count(all.len(), "node"),
    };
    let detail = if lease.held().is_some() {
        let end = match lease.ends_by() {
            Time::NEVER => "with no time limit".into(),
            end => format!("for {} at most", rounded(end - ledger.now())),
        };
        format!("has {} on {}, {end}", count(Slice::total_gpus(lease.slices()), "GPU"), place(lease.slices()))
    } else if let Some(claim) = lease.backfill_reservation() {
        format!("waits, with a backfill reservation on {}", place(&claim.slices))
    } else {
        format!("waits for {}", lease.request.shape)
    };
    Blocker { id: lease.id, user: lease.user.clone(), name: lease.request.name.clone(), detail }
}
