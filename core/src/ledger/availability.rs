//! A node's room from now until every lease under notice has gone.
//!
//! Leases under notice give their room back when they are evicted, and claims take theirs when they
//! are due. The ledger keeps one rule: at no point on that timeline is the node over-committed. So
//! a claim is always met by its due time, several claims can share one large victim, and room that
//! no claim needs stays free for others meanwhile.

use super::{Ledger, NodeState};
use crate::model::planted::Bug;
use crate::model::{LeaseId, Node, Resources, Slice, Time};

/// Changes to suppose before they are made.
#[derive(Clone, Copy, Debug, Default)]
pub struct WhatIf<'a> {
    /// Running leases that get notice now.
    pub victims: &'a [LeaseId],
    /// Pending jobs whose claims are dropped.
    pub displaced: &'a [LeaseId],
}

pub struct AvailabilityProfile<'a> {
    node: &'a Node,
    unheld: &'a Resources,
    leaving: Vec<(Time, &'a Slice)>,
    arriving: Vec<(Time, &'a Slice)>,
}

impl AvailabilityProfile<'_> {
    fn at(&self, time: Time) -> Resources {
        let mut room = self.unheld.clone();
        for (_, slice) in self.leaving.iter().filter(|(evicted, _)| *evicted <= time) {
            room.give(self.node, slice);
        }
        for (_, slice) in self.arriving.iter().filter(|(due, _)| *due <= time) {
            room.take(self.node, slice);
        }
        room
    }

    fn sparing_claims(&self, mut room: Resources, from: Time) -> Resources {
        for (due, _) in self.arriving.iter().filter(|(due, _)| *due >= from) {
            room.narrow(&self.at(*due));
        }
        room
    }

    /// What can be granted now. A lease counts until it is evicted, even if that is overdue.
    pub fn free(&self) -> Resources {
        self.sparing_claims(self.unheld.clone(), Time(0))
    }

    /// What is there at `time` and stays there.
    pub fn from(&self, time: Time) -> Resources {
        self.sparing_claims(self.at(time), time)
    }

    /// What is left once all have gone and all claims are met.
    pub fn settled(&self) -> Resources {
        self.at(Time::NEVER)
    }

    /// The times at which room comes back.
    pub fn evictions(&self) -> impl Iterator<Item = Time> {
        self.leaving.iter().map(|(time, _)| *time)
    }
}

impl Ledger {
    pub fn availability_profile<'a>(
        &'a self,
        state: &'a NodeState,
        what_if: WhatIf<'_>,
    ) -> AvailabilityProfile<'a> {
        let name = &state.node.name;
        let leaving = self.holders(state).filter_map(|lease| {
            let supposed = || what_if.victims.contains(&lease.id).then(|| self.now() + lease.grace);
            Some((
                lease.notice_to_leave().map(|notice| notice.evict_at).or_else(supposed)?,
                lease.slice_on(name)?,
            ))
        });
        let claimants = self.claimants(state).filter(|lease| !what_if.displaced.contains(&lease.id));
        let arriving = claimants.filter_map(|lease| Some((lease.claim()?.due, lease.slice_on(name)?)));
        AvailabilityProfile {
            node: &state.node,
            unheld: &state.unheld,
            leaving: leaving.filter(|(time, _)| *time != Time::NEVER).collect(),
            arriving: arriving.collect(),
        }
    }

    /// What can be granted on the node now: to `claimant`, whose own claim is no obstacle, or to anyone.
    pub fn free(&self, state: &NodeState, claimant: Option<LeaseId>) -> Resources {
        if !state.is_open() {
            return Resources::none_of(&state.node);
        }
        if state.claimants.is_empty() {
            return state.unheld.clone();
        }
        let availability_profile =
            self.availability_profile(state, WhatIf { victims: &[], displaced: claimant.as_slice() });
        if Bug::DoubleGrant.is_planted() {
            availability_profile.settled()
        } else {
            availability_profile.free()
        }
    }
}
