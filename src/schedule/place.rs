//! Finds room that is free now.

use super::pack::Free;
use super::{Obstacle, Seeker, share};
use crate::ledger::{Ledger, NodeState};
use crate::model::{Name, Slice};

/// The tightest free slices for `seeker`.
pub fn place(ledger: &Ledger, free: &Free, seeker: &Seeker<'_>) -> Result<Vec<Slice>, Obstacle> {
    let shape = &seeker.request.shape;
    let claimed = seeker.claimant.map_or(&[][..], |lease| lease.slices());
    let is_ready = |slice: &Slice| {
        let state = ledger.node(&slice.node);
        state.is_some_and(|state| ledger.free(state, seeker.claimant_id()).holds(&state.node, slice))
    };
    // Victims have stopped for this claim, so it is met even if the policy has changed since.
    if !claimed.is_empty() && claimed.iter().all(is_ready) {
        return Ok(claimed.to_vec());
    }
    share::check(ledger, seeker, shape.least_gpus())?;

    let mut obstacle = Obstacle::NoRoom;
    let room_on = |state: &NodeState| {
        if seeker.would_crowd(ledger, state) {
            return None;
        }
        let room = ledger.free(state, seeker.claimant_id());
        if seeker.avoids(ledger, state) {
            if room.can_fit(&state.node, shape) {
                obstacle = Obstacle::Spread;
            }
            return None;
        }
        Some(room)
    };
    let levels = ["block", "rack", "zone"].map(Name::from);
    let first: Vec<_> = claimed.iter().map(|slice| &slice.node).collect();
    let slices = free.choose(ledger, shape, &levels, &first, room_on).ok_or(obstacle)?;
    share::check(ledger, seeker, Slice::total_gpus(&slices))?;
    Ok(slices)
}
