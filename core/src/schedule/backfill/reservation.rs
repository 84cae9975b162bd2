//! Room that a pending job keeps as its holders end, so that smaller work cannot pass it for ever.
//!
//! Nobody gets notice for it, so the target can move to nodes that will be free sooner.
//!
//! Time limits say when the room is **due**, and predictions say when it is **expected**. Predictions choose the
//! nodes, and let in jobs that will probably be gone in time. [`DelayBound`] limits what a wrong one can cost.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::ledger::{Ledger, NodeState};
use crate::model::{
    Claim, DelayBound, EffectivePriority, Grant, Lease, LeaseId, Name, NodeName, PREDICTION_FORMAT, Ppm,
    Resources, Slice, Span, Time,
};
use crate::schedule::Candidate;
use crate::schedule::place::filter;
use crate::schedule::prediction::Basis;
use crate::schedule::preempt::rules::{Ground, Preemptor};
use crate::schedule::quota::{caps, guarantee};

/// How many nodes are compared, beyond those needed, when a pending job starts to gather.
pub const SPARE_NODES: usize = 512;

/// How other work gets into backfill reservation, from the most harmless up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// Its time limit and grace end before the room is due, or it is predicted to end before the room is expected.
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
    /// A job may backfill if it is predicted to end by the first time, and its limit ends by the second.
    opening: Option<(Time, Time)>,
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
            opening: claim
                .bound
                .and_then(|bound| Some((open_until(&candidate, claim, bound)?, bound.latest))),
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
            // A new request must first join the queue, where other users' jobs may be ahead of it.
            _ if self.own_order(candidate).is_ne() => {
                self.own_order(candidate).is_lt() && candidate.lease.is_some()
            }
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
        // A loan can be called in, so it is safer for the reservation than a prediction.
        if may_borrow && can_leave() {
            return Some(Way::OnLoan);
        }
        self.admits_by_prediction(candidate).then_some(Way::InTime)
    }

    fn admits_by_prediction(&self, candidate: &Candidate<'_>) -> bool {
        let end_after = |span: Option<Span>| span.map_or(Time::NEVER, |span| candidate.ledger.now() + span);
        self.opening.is_some_and(|(expected, latest)| {
            end_after(candidate.longest()) <= latest && end_after(candidate.likely_longest()) <= expected
        })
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

/// A lease that holds or claims part of a node.
struct Occupant<'a> {
    lease: &'a Lease,
    slice: &'a Slice,
    /// It is gone by then, or must yield.
    cost: Cost,
}

impl Occupant<'_> {
    fn end(&self, ledger: &Ledger, basis: Basis) -> Time {
        let from = self.lease.claim().map_or(ledger.now(), |claim| claim.due);
        basis.end_of(ledger, self.lease, from, self.cost.0)
    }
}

struct Occupants<'a> {
    state: &'a NodeState,
    /// With all of them there.
    room: Resources,
    all: Vec<Occupant<'a>>,
}

impl<'a> Occupants<'a> {
    fn of(preemptor: &Preemptor<'a>, state: &'a NodeState, pledged: &[BackfillReservation]) -> Occupants<'a> {
        let (ledger, node) = (preemptor.candidate.ledger, &state.node);
        let (mut room, mut all) = (Resources::of(node), Vec::new());
        let others = pledged.iter().filter(|it| Some(it.id) != preemptor.candidate.id());
        others.filter_map(|it| it.slice_on(&node.name)).for_each(|slice| room.take(node, slice));
        for lease in ledger.holders(state).chain(ledger.claimants(state)) {
            let Some(slice) = lease.slice_on(&node.name) else { continue };
            room.take(node, slice);
            let ends = match lease.claim().zip(lease.request.time_limit) {
                Some((claim, limit)) => claim.due + limit + lease.grace,
                None => lease.ends_by(),
            };
            let cost = match preemptor.may_take_from(lease).filter(|_| lease.notice().is_none()) {
                Some(from) => (from.min(ends), Ppm(0)),
                // A service may never end, and room that waited for it would be idle for ever.
                None if ends == Time::NEVER && !ledger.rules().is_preemptible(&lease.request) => continue,
                None => (ends, Ppm(Slice::total_gpus([slice]).0.max(1))),
            };
            all.push(Occupant { lease, slice, cost });
        }
        Occupants { state, room, all }
    }

    /// Lets them go in the order of their ends until `is_enough`. Returns the cost of that, and the room then.
    /// One for which `end_of` gives nothing stays.
    fn wait_until(
        &self,
        end_of: impl Fn(&Occupant<'_>) -> Option<Time>,
        is_enough: impl Fn(&Resources) -> bool,
    ) -> Option<(Cost, Resources)> {
        let leaving = self.all.iter().filter_map(|it| Some(((end_of(it)?, it.cost.1), it.slice)));
        let mut soonest_first: Vec<_> = leaving.collect();
        soonest_first.sort_by_key(|(cost, _)| *cost);
        let (mut room, mut cost, mut rest) = (self.room.clone(), Cost::default(), soonest_first.into_iter());
        while !is_enough(&room) {
            let ((time, gpus), slice) = rest.next()?;
            room.give(&self.state.node, slice);
            cost = (time, Ppm(cost.1.0 + gpus.0));
        }
        Some((cost, room))
    }
}

/// When all of `slices` are free for the candidate, if each occupant goes at `end_of`.
fn free_at(
    candidate: &Candidate<'_>,
    slices: &[Slice],
    end_of: impl Fn(&Occupant<'_>) -> Time,
) -> Option<Time> {
    let alarm = Cell::new(Time::NEVER);
    let preemptor = Preemptor::new(candidate, Ground::Usual, &alarm);
    slices.iter().try_fold(Time(0), |latest, slice| {
        let state = candidate.ledger.node(&slice.node)?;
        let occupants = Occupants::of(&preemptor, state, &[]);
        let ((time, _), _) =
            occupants.wait_until(|it| Some(end_of(it)), |room| room.has(&state.node, slice))?;
        Some(latest.max(time))
    })
}

/// When the candidate can start on `claim`, which is a backfill reservation.
pub fn start_on(candidate: &Candidate<'_>, claim: &Claim, basis: Basis) -> Time {
    let start = free_at(candidate, &claim.slices, |occupant| occupant.end(candidate.ledger, basis));
    start.map_or(claim.due, |start| start.min(claim.due))
}

/// The time by which a job must be predicted to end, to backfill into `claim`.
///
/// Where no limit bounds the delay, jobs that were let in do not count, or each that overran would let in more.
/// One that has run for the whole slack counts again, so that the other resources do not stand idle behind it.
fn open_until(candidate: &Candidate<'_>, claim: &Claim, bound: DelayBound) -> Option<Time> {
    let (ledger, now) = (candidate.ledger, candidate.ledger.now());
    let was_let_in =
        |grant: &Grant| grant.at > bound.since && now - grant.at < ledger.policy().sharing.slack();
    free_at(candidate, &claim.slices, |occupant| {
        let is_ignored = bound.latest == Time::NEVER && occupant.lease.held().is_some_and(was_let_in);
        if is_ignored { now } else { occupant.end(ledger, Basis::BestGuess) }
    })
}

/// The soonest room for a candidate on one node.
struct Prospect<'a> {
    cost: Cost,
    occupants: &'a Occupants<'a>,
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

/// The room among `nodes` that is expected to be free the soonest, apart from what is `pledged` to others.
pub fn plan<'a>(
    candidate: &Candidate<'a>,
    nodes: &[&'a NodeState],
    pledged: &[BackfillReservation],
) -> Option<Claim> {
    let predicts = candidate.ledger.format() >= PREDICTION_FORMAT;
    plan_by(if predicts { Basis::BestGuess } else { Basis::Limits }, candidate, nodes, pledged)
}

pub fn plan_by<'a>(
    basis: Basis,
    candidate: &Candidate<'a>,
    nodes: &[&'a NodeState],
    pledged: &[BackfillReservation],
) -> Option<Claim> {
    let (ledger, ways, alarm) = (candidate.ledger, candidate.by_model(), Cell::new(Time::NEVER));
    let allowed = ways.iter().filter(|way| caps::check(way, &way.gpus()).is_ok());
    let options: Vec<(_, Vec<_>)> = allowed
        .map(|way| {
            let preemptor = Preemptor::new(way, Ground::Usual, &alarm);
            let admitted = nodes.iter().filter(|state| filter::admits(way, state));
            (way, admitted.map(|state| Occupants::of(&preemptor, state, pledged)).collect())
        })
        .collect();
    let soonest_by = |end_of: &dyn Fn(&Occupant<'_>) -> Option<Time>| {
        options.iter().filter_map(|(way, nodes)| soonest(way, nodes, end_of)).min_by_key(|(cost, _)| *cost)
    };
    let ((due, _), slices) = soonest_by(&|occupant| Some(occupant.cost.0))?;
    let by_limits = Claim { slices, due, is_backfill_reservation: true, kept: None, bound: None };
    if basis == Basis::Limits {
        return Some(by_limits);
    }

    let (now, earlier) =
        (ledger.now(), candidate.lease.and_then(|lease| lease.backfill_reservation()?.bound));
    let latest = due.max(now) + ledger.policy().sharing.slack();
    let bound = earlier.map_or(DelayBound { since: now, latest }, |bound| DelayBound {
        latest: latest.min(bound.latest),
        ..bound
    });
    // Work of a higher priority may have put `due` beyond the bound. Predictions then add nothing to that.
    let is_within_bound = |occupant: &Occupant<'_>| occupant.cost.0 <= bound.latest.max(due);
    let predicted = soonest_by(&|occupant| is_within_bound(occupant).then(|| occupant.end(ledger, basis)));
    let (slices, due) = predicted
        .filter(|(_, slices)| *slices != by_limits.slices)
        .and_then(|(_, slices)| {
            free_at(candidate, &slices, |occupant| occupant.cost.0).map(|due| (slices, due))
        })
        .unwrap_or((by_limits.slices, due));
    Some(Claim { slices, due, bound: Some(bound), ..by_limits })
}

/// The slices that will be free the soonest, if each occupant goes at `end_of`.
fn soonest(
    candidate: &Candidate<'_>,
    nodes: &[Occupants<'_>],
    end_of: &dyn Fn(&Occupant<'_>) -> Option<Time>,
) -> Option<(Cost, Vec<Slice>)> {
    let needed = candidate.shape.nodes as usize;
    let (alone, own) =
        (candidate.clone().among(&[]), candidate.backfills.iter().find(|it| Some(it.id) == candidate.id()));
    let mut domains: BTreeMap<Option<&Name>, Vec<Prospect<'_>>> = BTreeMap::new();
    for occupants in nodes {
        let domain = candidate.shape.within.as_ref().map(|label| occupants.state.node.labels.get(label));
        let bounds = alone.bounds(occupants.state, Way::InTime);
        if let Some((cost, room)) =
            occupants.wait_until(end_of, |room| bounds.fits(room)).filter(|_| domain != Some(None))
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
    Some((cost, slices))
}
