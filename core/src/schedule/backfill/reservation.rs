//! Room that a pending job keeps as its holders end, so that smaller work cannot pass it for ever.
//!
//! Nobody gets notice for it, so the target can move to nodes that will be free sooner.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::ledger::{Ledger, NodeState};
use crate::model::{Claim, EffectivePriority, Lease, LeaseId, Name, NodeName, Ppm, Resources, Slice, Time};
use crate::schedule::Candidate;
use crate::schedule::place::filter;
use crate::schedule::preempt::rules::{Ground, Preemptor};
use crate::schedule::quota::{caps, guarantee};

/// How many nodes are compared, beyond those needed, when a pending job starts to gather.
pub const SPARE_NODES: usize = 512;

/// How other work gets into backfill reservation, from the most harmless up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// Its time limit and grace end before the room is due.
    InTime,
    /// It is stronger, or within a guarantee.
    ByRight,
    /// It is preempted when the rest of the room is free.
    OnLoan,
}

#[derive(Clone)]
pub struct BackfillReservation {
    pub id: LeaseId,
    lease: Arc<Lease>,
    effective_priority: EffectivePriority,
    own_priority: EffectivePriority,
    /// With what waiting has added.
    pub rank: EffectivePriority,
    pub is_owed: bool,
    due: Time,
    /// Where each node's slice is in the claim.
    slices: BTreeMap<NodeName, usize>,
}

impl BackfillReservation {
    pub fn new(ledger: &Ledger, lease: &Arc<Lease>, aged: u32) -> Option<BackfillReservation> {
        let (claim, candidate) = (lease.backfill_reservation()?, Candidate::of(ledger, lease));
        Some(BackfillReservation {
            id: lease.id,
            lease: lease.clone(),
            effective_priority: candidate.effective_priority,
            own_priority: candidate.own_priority,
            rank: candidate.rank() + EffectivePriority::from(aged),
            is_owed: is_owed(&candidate),
            due: claim.due,
            slices: claim.slices.iter().enumerate().map(|(at, slice)| (slice.node.clone(), at)).collect(),
        })
    }

    pub fn due(&self) -> Time {
        self.due
    }

    pub fn slice_on(&self, node: &NodeName) -> Option<&Slice> {
        Some(&self.lease.backfill_reservation()?.slices[*self.slices.get(node)?])
    }

    /// To a candidate of `rank`.
    pub fn yields_to(&self, candidate: &Candidate<'_>, rank: EffectivePriority) -> bool {
        match (self.is_owed, is_owed(candidate)) {
            (ours, theirs) if ours != theirs => theirs,
            // One guarantee does not give way to another's priority.
            (true, _)
                if candidate.ledger.rules().queue_node_of(&self.lease).name != candidate.queue_node.name =>
            {
                false
            }
            _ if self.own_order(candidate).is_ne() => self.own_order(candidate).is_lt(),
            _ => rank > self.rank || (rank == self.rank && self.is_behind(candidate)),
        }
    }

    /// How its user has ranked it against `candidate`. Work of another user, queue or effective priority is its equal.
    pub fn own_order(&self, candidate: &Candidate<'_>) -> Ordering {
        let is_peer =
            self.effective_priority == candidate.effective_priority && self.has_account_of(candidate);
        if is_peer { self.own_priority.cmp(&candidate.own_priority) } else { Ordering::Equal }
    }

    /// Unless use or size orders equals, the older is ahead. Use does not tell one user's pending jobs apart.
    fn is_behind(&self, candidate: &Candidate<'_>) -> bool {
        let has_same_load = !candidate.ledger.rules().is_fair || self.has_account_of(candidate);
        has_same_load
            && !candidate.ledger.policy().sharing.favor_short
            && candidate.id().is_some_and(|id| id < self.id)
    }

    fn has_account_of(&self, candidate: &Candidate<'_>) -> bool {
        self.lease.user == *candidate.user
            && candidate.ledger.rules().queue_node_of(&self.lease).name == candidate.queue_node.name
    }

    /// The most harmless way in which `candidate` may use this room, if any.
    pub fn way_for(&self, candidate: &Candidate<'_>) -> Option<Way> {
        let now = candidate.ledger.now();
        let is_in_time =
            self.due != Time::NEVER && candidate.longest().is_some_and(|span| now + span <= self.due);
        if is_in_time || Some(self.id) == candidate.id() {
            return Some(Way::InTime);
        }
        // A claim for certain was made with this one in view, and no GPU stands idle for CPU-only work.
        let is_for_cpus = self.lease.request.shape.gpus.devices() == 0 && candidate.shape.gpus.devices() > 0;
        if is_for_cpus || !candidate.claimed().is_empty() || self.yields_to(candidate, candidate.rank()) {
            return Some(Way::ByRight);
        }
        let is_restartable = candidate.shape.run_as.is_some()
            && candidate.lease.is_none_or(|it| it.job.as_ref().is_some_and(|job| !job.spec.is_attached));
        let may_borrow = candidate.effective_priority < self.effective_priority
            || (is_restartable && candidate.ledger.policy().sharing.lend_gathered);
        let can_leave =
            || candidate.shortest().is_some_and(|span| now + span <= self.due) && !is_owed(candidate);
        (may_borrow && can_leave()).then_some(Way::OnLoan)
    }

    pub fn pledge_on(&self, ledger: &Ledger, state: &NodeState) -> Option<Slice> {
        self.slice_on(&state.node.name).map(|slice| pledge_of(ledger, state, slice))
    }
}

/// What `slice` needs of the node's free room. The holders of its GPUs supply the rest as they end.
pub fn pledge_of(ledger: &Ledger, state: &NodeState, slice: &Slice) -> Slice {
    let mut pledge = slice.clone();
    if pledge.cpus.0 + pledge.memory.0 > 0 {
        for held in ledger.holders(state).filter_map(|lease| lease.slice_on(&state.node.name)) {
            if held.gpus.iter().any(|part| pledge.gpus.iter().any(|ours| ours.uuid == part.uuid)) {
                pledge.cpus.0 = pledge.cpus.0.saturating_sub(held.cpus.0);
                pledge.memory.0 = pledge.memory.0.saturating_sub(held.memory.0);
            }
        }
    }
    pledge
}

/// Whether a guarantee or a reserve holds it.
pub fn is_owed(candidate: &Candidate<'_>) -> bool {
    guarantee::owed(candidate) != 0
        || (candidate.request.class.is_some() && caps::is_within_reserve(candidate, &candidate.gpus()))
}

/// When a slice will be free, and the GPUs of those who must end by themselves before that.
type Cost = (Time, Ppm);

/// Those who hold or claim part of a node, each with the time by which it is gone or must yield.
struct Occupants<'a> {
    state: &'a NodeState,
    /// With all of them there.
    room: Resources,
    soonest_first: Vec<(Cost, &'a Slice)>,
}

impl<'a> Occupants<'a> {
    fn of(preemptor: &Preemptor<'a>, state: &'a NodeState, pledged: &[BackfillReservation]) -> Occupants<'a> {
        let (ledger, node) = (preemptor.candidate.ledger, &state.node);
        let (mut room, mut soonest_first) = (Resources::of(node), Vec::new());
        let others = pledged.iter().filter(|it| Some(it.id) != preemptor.candidate.id());
        others.filter_map(|it| it.slice_on(&node.name)).for_each(|slice| room.take(node, slice));
        for lease in ledger.holders(state).chain(ledger.claimants(state)) {
            let Some(slice) = lease.slice_on(&node.name) else { continue };
            room.take(node, slice);
            let ends = match lease.claim().zip(lease.request.time_limit) {
                Some((claim, limit)) => claim.due + limit + lease.grace,
                None => lease.ends_by(),
            };
            match preemptor.may_take_from(lease).filter(|_| lease.notice().is_none()) {
                Some(from) => soonest_first.push(((from.min(ends), Ppm(0)), slice)),
                // A service may never end, and room that waited for it would be idle for ever.
                None if ends == Time::NEVER && !ledger.rules().is_preemptible(&lease.request) => {}
                None => soonest_first.push(((ends, Ppm(Slice::total_gpus([slice]).0.max(1))), slice)),
            }
        }
        soonest_first.sort_by_key(|(cost, _)| *cost);
        Occupants { state, room, soonest_first }
    }

    /// Lets them go in turn until `is_enough`. Returns the cost of that, and the room then.
    fn wait_until(&self, is_enough: impl Fn(&Resources) -> bool) -> Option<(Cost, Resources)> {
        let (mut room, mut cost, mut rest) = (self.room.clone(), Cost::default(), self.soonest_first.iter());
        while !is_enough(&room) {
            let ((time, gpus), slice) = rest.next()?;
            room.give(&self.state.node, slice);
            cost = (*time, Ppm(cost.1.0 + gpus.0));
        }
        Some((cost, room))
    }
}

/// The soonest room for a candidate on one node.
struct Prospect<'a> {
    cost: Cost,
    occupants: Occupants<'a>,
    room: Resources,
}

impl Prospect<'_> {
    /// On the GPUs that are free already, as far as they go.
    fn slice(mut self, candidate: &Candidate<'_>) -> Option<Slice> {
        let bounds = candidate.clone().among(&[]);
        let bounds = bounds.bounds(self.occupants.state, Way::InTime);
        for (slot, &now) in self.occupants.room.gpu_units.iter().enumerate().rev() {
            let later = std::mem::replace(&mut self.room.gpu_units[slot], now);
            if later != now && !bounds.fits(&self.room) {
                self.room.gpu_units[slot] = later;
            }
        }
        bounds.fit(self.room)
    }
}

/// The room among `nodes` that will be free the soonest, apart from what is `pledged` to others.
pub fn plan<'a>(
    candidate: &Candidate<'a>,
    nodes: &[&'a NodeState],
    pledged: &[BackfillReservation],
) -> Option<Claim> {
    let (ways, alarm) = (candidate.by_model(), Cell::new(Time::NEVER));
    let allowed = ways.iter().filter(|way| caps::check(way, &way.gpus()).is_ok());
    let plans =
        allowed.filter_map(|way| plan_as(&Preemptor::new(way, Ground::Usual, &alarm), nodes, pledged));
    plans.min_by_key(|(cost, _)| *cost).map(|(_, claim)| claim)
}

fn plan_as<'a>(
    preemptor: &Preemptor<'a>,
    nodes: &[&'a NodeState],
    pledged: &[BackfillReservation],
) -> Option<(Cost, Claim)> {
    let (candidate, needed) = (preemptor.candidate, preemptor.candidate.shape.nodes as usize);
    let (alone, own) =
        (candidate.clone().among(&[]), candidate.backfills.iter().find(|it| Some(it.id) == candidate.id()));
    let mut domains: BTreeMap<Option<&Name>, Vec<Prospect<'_>>> = BTreeMap::new();
    for state in nodes.iter().filter(|state| filter::admits(candidate, state)) {
        let domain = candidate.shape.within.as_ref().map(|label| state.node.labels.get(label));
        let (occupants, bounds) =
            (Occupants::of(preemptor, state, pledged), alone.bounds(state, Way::InTime));
        if let Some((cost, room)) =
            occupants.wait_until(|room| bounds.fits(room)).filter(|_| domain != Some(None))
        {
            domains.entry(domain.flatten()).or_default().push(Prospect { cost, occupants, room });
        }
    }
    let held_on =
        |prospect: &Prospect<'_>| own.and_then(|own| own.slice_on(&prospect.occupants.state.node.name));
    let total = |all: &[Prospect<'_>]| {
        all.iter().fold(Cost::default(), |sum, it| (sum.0.max(it.cost.0), Ppm(sum.1.0 + it.cost.1.0)))
    };
    let large_enough =
        domains.into_values().filter(|prospects| prospects.len() >= needed).map(|mut prospects| {
            // Times in the past are all alike, and then it stays where it is.
            let now = candidate.ledger.now();
            prospects.sort_by_key(|it| (it.cost.0.max(now), it.cost.1, held_on(it).is_none()));
            prospects.truncate(needed);
            prospects
        });
    let best = large_enough.min_by_key(|prospects| (total(prospects), held_on(&prospects[0]).is_none()))?;
    let cost = total(&best);
    let slice = |prospect: Prospect<'_>| {
        let node = &prospect.occupants.state.node;
        let still_holds =
            |slice: &&Slice| slice.satisfies(node, &candidate.shape) && prospect.room.has(node, slice);
        held_on(&prospect).filter(still_holds).cloned().or_else(|| prospect.slice(candidate))
    };
    let mut slices = best.into_iter().map(slice).collect::<Option<Vec<_>>>()?;
    slices.sort_by(|a, b| a.node.cmp(&b.node));
    Some((cost, Claim { slices, due: cost.0, is_backfill_reservation: true, kept: None }))
}
