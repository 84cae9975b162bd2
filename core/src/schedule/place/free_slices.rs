//! Finds room that is free now.

use super::filter;
use super::pack::Free;
use crate::ledger::NodeState;
use crate::model::{LeaseId, Resources, Slice};
use crate::schedule::backfill::reservation::Way;
use crate::schedule::candidate::Caution;
use crate::schedule::quota::caps;
use crate::schedule::{Candidate, Obstacle};

pub struct Placement {
    pub slices: Vec<Slice>,
    /// The jobs with a backfill reservation whose room it borrows.
    pub lenders: Vec<LeaseId>,
}

pub fn place(free: &Free, candidate: &Candidate<'_>) -> Result<Placement, Obstacle> {
    let (ledger, claimed) = (candidate.ledger, candidate.claimed());
    let is_ready = |slice: &Slice| {
        let state = ledger.node(&slice.node);
        state.is_some_and(|state| ledger.free(state, candidate.id()).holds(&state.node, slice))
    };
    // Victims have stopped for this claim, so it is met even if the policy has changed since.
    if !claimed.is_empty() && claimed.iter().all(is_ready) && !caps::awaits_leavers(candidate) {
        return Ok(Placement { slices: claimed.to_vec(), lenders: Vec::new() });
    }
    let wary =
        [Caution::Node, Caution::Gpus].map(|caution| move || Candidate { caution, ..candidate.clone() });
    if candidate.lease.is_some_and(|lease| lease.job.as_ref().is_some_and(|job| job.avoid.is_some()))
        && let Some(placement) = wary.iter().find_map(|wary| place_by_model(free, &wary()).ok())
    {
        return Ok(placement);
    }
    place_by_model(free, candidate)
}

fn place_by_model(free: &Free, candidate: &Candidate<'_>) -> Result<Placement, Obstacle> {
    if !candidate.ledger.rules().counts_models {
        return place_as(free, candidate);
    }
    let mut obstacles = Vec::new();
    for way in candidate.by_model() {
        match place_as(free, &way) {
            Err(obstacle) => obstacles.push(obstacle),
            placed => return placed,
        }
    }
    Err(most_telling(obstacles))
}

/// Of the obstacles on each model.
fn most_telling(obstacles: Vec<Obstacle>) -> Obstacle {
    let first = obstacles.into_iter().min_by_key(|it| (!it.is_about_resources(), *it == Obstacle::NoRoom));
    first.unwrap_or(Obstacle::NoRoom)
}

/// An obstacle that also holds for any request for more CPUs, memory or time. Without one, those may fit or not.
pub fn certain_obstacle(free: &Free, candidate: &Candidate<'_>) -> Option<Obstacle> {
    let obstacle = |way: &Candidate<'_>| {
        let has_room =
            || free.has_room(way.ledger, &way.shape, |state| usable_resources(way, state, Way::OnLoan));
        caps::check(way, &way.gpus()).err().or_else(|| (!has_room()).then_some(Obstacle::NoRoom))
    };
    if !candidate.ledger.rules().counts_models {
        return obstacle(candidate);
    }
    candidate.by_model().iter().map(obstacle).collect::<Option<_>>().map(most_telling)
}

fn place_as(free: &Free, candidate: &Candidate<'_>) -> Result<Placement, Obstacle> {
    let ledger = candidate.ledger;
    caps::check(candidate, &candidate.gpus())?;
    let own: Vec<_> = candidate.claimed().iter().map(|slice| &slice.node).collect();
    let mut refused = None;
    let mut choose = |way: Way| {
        free.choose(ledger, &candidate.shape, &ledger.policy().sharing.topology, &own, |state| {
            let room = usable_resources(candidate, state, way);
            if refused.is_none()
                && !room.as_ref().is_some_and(|room| room.can_fit(&state.node, &candidate.shape))
            {
                refused = filter::obstacle_on(candidate, state);
            }
            room
        })
    };
    // The boldest way first, so that a request that fits nowhere is searched for once.
    let Some(mut slices) = choose(Way::OnLoan) else {
        return Err(refused.unwrap_or(Obstacle::NoRoom));
    };
    let needs = |slice: &Slice, way: Way| {
        let state = ledger.node(&slice.node).filter(|state| state.has_backfill_reservations());
        state.is_some_and(|state| {
            !usable_resources(candidate, state, way).is_some_and(|room| room.holds(&state.node, slice))
        })
    };
    for way in [Way::ByRight, Way::InTime] {
        if slices.iter().any(|slice| needs(slice, way)) {
            let Some(milder) = choose(way) else { break };
            slices = milder;
        }
    }
    caps::check(candidate, &ledger.gpus_in(&slices))?;

    let borrowed: Vec<_> = slices.iter().filter(|slice| needs(slice, Way::ByRight)).collect();
    let lenders = candidate.backfills.iter().filter(|backfill| {
        borrowed.iter().any(|slice| backfill.slice_on(&slice.node).is_some())
            && backfill.way_for(candidate) == Some(Way::OnLoan)
    });
    Ok(Placement { lenders: lenders.map(|backfill| backfill.id).collect(), slices })
}

pub fn usable_resources(candidate: &Candidate<'_>, state: &NodeState, way: Way) -> Option<Resources> {
    filter::admits(candidate, state)
        .then(|| candidate.bounds(state, way).within(candidate.ledger.free(state, candidate.id())))
}
