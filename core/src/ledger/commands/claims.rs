//! The commands that set room aside for a pending job, and take it from holders.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::leases::require;
use crate::ledger::{Effects, Ledger, Violation, WhatIf};
use crate::model::{
    Cause, Claim, EventKind, JOB_PREEMPTOR_FORMAT, Lease, LeaseId, Name, NodeName, Resources, Right, State,
};

impl Ledger {
    pub(crate) fn claim(
        &mut self,
        id: LeaseId,
        claim: &Claim,
        what_if: WhatIf<'_>,
        right: Option<Right>,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let lease = match claim.kept {
            Some(_) => self.live_lease(id)?,
            None => self.pending_without_claim(id)?,
        };
        require(claim.kept.is_some() == lease.kept().is_some(), id, "keeps no nodes")?;
        if claim.kept.is_some() && claim.slices.is_empty() {
            self.set_claim(lease, None, None, effects);
            return Ok(());
        }
        require(!claim.is_backfill_reservation, id, "cannot preempt for a backfill reservation")?;
        let mut seen = BTreeSet::from([id]);
        let mut yielding = |ids: &[LeaseId], in_state: fn(&Lease) -> bool| -> Result<Vec<_>, Violation> {
            let checked = ids.iter().map(|&other| {
                let other = self.live_lease(other)?;
                require(seen.insert(other.id) && in_state(&other), other.id, "has nothing to give up")?;
                let has_lower_priority = other.request.priority < lease.request.priority;
                require(has_lower_priority || right.is_some(), other.id, "does not have a lower priority")?;
                Ok(other)
            });
            checked.collect()
        };
        let victims = yielding(what_if.victims, Lease::is_running)?;
        let displaced = yielding(what_if.displaced, |other| other.claim().is_some())?;
        let with_own_claim = [what_if.displaced, &[id]].concat();
        self.check_slices(&lease, &claim.slices, claim.kept.is_none(), |node| {
            self.availability_profile(node, WhatIf { displaced: &with_own_claim, ..what_if }).from(claim.due)
        })?;

        let taken: BTreeSet<_> = claim.slices.iter().map(|slice| &slice.node).collect();
        for other in displaced {
            let rest = kept_without(&other, |node| taken.contains(node));
            self.set_claim(other, rest, Some(EventKind::Displaced { by: id }), effects);
        }
        let cause = match right {
            _ if lease.job.is_some() && self.format() >= JOB_PREEMPTOR_FORMAT => {
                Cause::RightOfJob(id, right.unwrap_or(Right::Priority))
            }
            None | Some(Right::Priority) => Cause::ClaimOf(id),
            Some(right) => Cause::RightOf(id, right),
        };
        for victim in victims {
            self.give_notice(victim, cause.clone(), effects);
        }
        let event = EventKind::Claimed { due_in: claim.due - self.now() };
        let mut after = with_claim(&lease, Some(claim.clone()));
        if let (Some(job), Some(Right::Guarantee | Right::Reserve)) = (&mut after.job, right) {
            job.reclaims = job.reclaims.saturating_add(1);
        }
        self.store(Some(lease), after, Some(event), effects);
        Ok(())
    }

    pub(crate) fn gather(
        &mut self,
        id: LeaseId,
        claim: Option<&Claim>,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let lease = self.pending_without_claim(id)?;
        if let Some(claim) = claim {
            require(
                claim.is_backfill_reservation && claim.kept.is_none(),
                id,
                "cannot be promised room that nobody gives up",
            )?;
            self.check_slices(&lease, &claim.slices, true, |state| Resources::of(&state.node))?;
        }
        let first = claim.filter(|_| lease.backfill_reservation().is_none());
        let event = first.map(|claim| EventKind::Gathering(claim.slices.len() as u32));
        self.set_claim(lease, claim.cloned(), event, effects);
        Ok(())
    }

    pub(crate) fn evict(
        &mut self,
        id: LeaseId,
        reservation: &Name,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let lease = self.live_lease(id)?;
        require(lease.is_running(), id, "is not running")?;
        self.give_notice(lease, Cause::Reserved(reservation.clone()), effects);
        Ok(())
    }

    pub(crate) fn drop_claims(&mut self, name: &NodeName, effects: &mut Effects) {
        let Some(state) = self.node(name) else { return };
        for lease in self.claimants(state).chain(self.backfills(state)).cloned().collect::<Vec<_>>() {
            self.drop_claim(lease, name, effects);
        }
    }

    /// Because `node` can no longer meet it. A job that keeps nodes between two attempts loses only that one.
    pub(crate) fn drop_claim(&mut self, lease: Arc<Lease>, node: &NodeName, effects: &mut Effects) {
        let rest = kept_without(&lease, |other| other == node);
        self.set_claim(lease, rest, Some(EventKind::ClaimLost(node.clone())), effects);
    }

    fn pending_without_claim(&self, id: LeaseId) -> Result<Arc<Lease>, Violation> {
        let lease = self.live_lease(id)?;
        require(lease.wants_resources() && lease.claim().is_none(), id, "is not a waiter without a claim")?;
        Ok(lease)
    }

    fn set_claim(
        &mut self,
        lease: Arc<Lease>,
        claim: Option<Claim>,
        event: Option<EventKind>,
        effects: &mut Effects,
    ) {
        let after = with_claim(&lease, claim);
        self.store(Some(lease), after, event, effects);
    }
}

/// What is left to a job that keeps nodes once it has lost some. Any other claim is lost whole.
fn kept_without(lease: &Lease, is_lost: impl Fn(&NodeName) -> bool) -> Option<Claim> {
    let mut rest = lease.claim().filter(|claim| claim.kept.is_some())?.clone();
    rest.slices.retain(|slice| !is_lost(&slice.node));
    (!rest.slices.is_empty()).then_some(rest)
}

fn with_claim(lease: &Lease, claim: Option<Claim>) -> Lease {
    let State::Queued { expires, .. } = lease.state else { unreachable!("checked to be queued") };
    lease.with_state(State::Queued { expires, claim })
}
