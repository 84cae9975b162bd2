//! The one list of filters, which decides whether a node can take its part of a request, and says why not.
//!
//! Placement, preemption and backfill all ask this list. `ls`, `show`, `why` and the dashboard print the
//! [`Rejection`] that it returned. To add a filter, write a function below, give it a variant of
//! [`Rejection`], put it in [`FILTERS`], and word it in `explain/wording.rs`.

use std::sync::Arc;

use super::capacity::mended;
use crate::ledger::NodeState;
use crate::model::{GpuNeed, Lease, LeaseId, Mib, MilliCpus, Name, Resources, Shape, SpareOwner, limits};
use crate::schedule::backfill::reservation::Way;
use crate::schedule::quota::reserved;
use crate::schedule::{Candidate, Obstacle};

/// Why a node cannot take its part of a request now. The variants are in the order of [`FILTERS`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rejection {
    /// This queue has a list of nodes, which lacks it.
    OutsideQueue(Name),
    /// The request would not fit even if the node were idle.
    Unsuitable,
    OutOfService,
    /// The request would fit if other work ended.
    Busy,
    TooManyJobs,
    Spread,
    Reserved(Name),
    Excluded,
    /// This pending job has a backfill reservation for the free resources.
    ReservedForJob(LeaseId),
    Spare(SpareOwner),
    KeptForGpus,
}

enum Filter {
    /// Rules the node out however much of it is free, and so also for a job that could preempt.
    Node(fn(&Candidate<'_>, &NodeState) -> Option<Rejection>),
    /// Looks at the resources that are free now.
    Resources(fn(&Candidate<'_>, &NodeState, &Resources) -> Option<Rejection>),
}

const FILTERS: [Filter; 10] = [
    Filter::Node(nodes_of_queue),
    Filter::Resources(hardware),
    Filter::Node(in_service),
    Filter::Resources(free_resources),
    Filter::Node(job_count),
    Filter::Node(spread),
    Filter::Node(reservation),
    Filter::Node(excluded_node),
    Filter::Resources(excluded_gpus),
    Filter::Resources(resources_set_aside),
];

/// The first filter's reason why the node cannot take its part now, or `None` if the node can.
pub fn rejection(candidate: &Candidate<'_>, state: &NodeState) -> Option<Rejection> {
    let free = candidate.ledger.free(state, candidate.id());
    FILTERS.iter().find_map(|filter| match filter {
        Filter::Node(check) => check(candidate, state),
        Filter::Resources(check) => check(candidate, state, &free),
    })
}

/// Whether the request may be on the node at all, given enough resources there.
pub fn admits(candidate: &Candidate<'_>, state: &NodeState) -> bool {
    FILTERS.iter().all(|filter| match filter {
        Filter::Node(check) => check(candidate, state).is_none(),
        Filter::Resources(_) => true,
    })
}

/// The obstacle to the whole request that this node shows: the node has the resources, and a rule withholds them.
pub fn obstacle_on(candidate: &Candidate<'_>, state: &NodeState) -> Option<Obstacle> {
    match rejection(candidate, state)? {
        Rejection::OutsideQueue(_)
        | Rejection::Unsuitable
        | Rejection::OutOfService
        | Rejection::Busy
        | Rejection::TooManyJobs => None,
        Rejection::Spread => Some(Obstacle::Spread),
        // One such node says little about a gang, which may lack many.
        _ if candidate.shape.nodes > 1 => None,
        Rejection::Reserved(name) => Some(Obstacle::Reserved(name)),
        Rejection::Excluded => Some(Obstacle::Excluded(state.node.name.clone())),
        Rejection::ReservedForJob(id) => Some(Obstacle::ReservedForJob(id)),
        Rejection::Spare(owner) => Some(Obstacle::Spare(owner)),
        Rejection::KeptForGpus => Some(Obstacle::KeptCpus),
    }
}

fn nodes_of_queue(candidate: &Candidate<'_>, state: &NodeState) -> Option<Rejection> {
    candidate.queue_barring(&state.node).cloned().map(Rejection::OutsideQueue)
}

fn hardware(candidate: &Candidate<'_>, state: &NodeState, free: &Resources) -> Option<Rejection> {
    let fits = |room: &Resources| room.can_fit(&state.node, &candidate.shape);
    (!fits(free) && !fits(&Resources::of(&state.node))).then_some(Rejection::Unsuitable)
}

fn in_service(_: &Candidate<'_>, state: &NodeState) -> Option<Rejection> {
    (!state.is_open()).then_some(Rejection::OutOfService)
}

fn free_resources(candidate: &Candidate<'_>, state: &NodeState, free: &Resources) -> Option<Rejection> {
    (!free.can_fit(&state.node, &candidate.shape)).then_some(Rejection::Busy)
}

/// The leases, other than the one being placed, that hold or have claimed part of the node.
fn neighbours<'a>(
    candidate: &'a Candidate<'_>,
    state: &'a NodeState,
) -> impl Iterator<Item = &'a Arc<Lease>> {
    let all = candidate.ledger.holders(state).chain(candidate.ledger.claimants(state));
    all.filter(|other| Some(other.id) != candidate.id())
}

/// A user leaves a quarter of the job slots that other users do not use, so that tiny jobs cannot close a node.
fn job_count(candidate: &Candidate<'_>, state: &NodeState) -> Option<Rejection> {
    if candidate.shape.run_as.is_none() || 4 * state.lease_count() < 3 * limits::JOBS_PER_NODE {
        return None;
    }
    let jobs = neighbours(candidate, state).filter(|other| other.job.is_some());
    let (all, own) =
        jobs.fold((0, 0), |(all, own), job| (all + 1, own + usize::from(job.user == *candidate.user)));
    (own >= 3 * limits::JOBS_PER_NODE.saturating_sub(all)).then_some(Rejection::TooManyJobs)
}

fn spread(candidate: &Candidate<'_>, state: &NodeState) -> Option<Rejection> {
    (candidate.spread && neighbours(candidate, state).any(|other| other.user == *candidate.user))
        .then_some(Rejection::Spread)
}

fn reservation(candidate: &Candidate<'_>, state: &NodeState) -> Option<Rejection> {
    reserved::barring(candidate, &state.node).cloned().map(Rejection::Reserved)
}

fn excluded_node(candidate: &Candidate<'_>, state: &NodeState) -> Option<Rejection> {
    candidate.excludes_all_of(&state.node).then_some(Rejection::Excluded)
}

fn excluded_gpus(candidate: &Candidate<'_>, state: &NodeState, free: &Resources) -> Option<Rejection> {
    let mut left = free.clone();
    candidate.excluded_slots(&state.node).into_iter().for_each(|slot| left.gpu_units[slot] = 0);
    (!left.can_fit(&state.node, &candidate.shape)).then_some(Rejection::Excluded)
}

/// Backfill reservations, spares, and the CPUs and memory that free GPUs need.
fn resources_set_aside(candidate: &Candidate<'_>, state: &NodeState, free: &Resources) -> Option<Rejection> {
    if candidate.bounds(state, Way::OnLoan).fits(free) {
        return None;
    }
    let mut on_node =
        candidate.backfills.iter().filter(|backfill| backfill.slice_on(&state.node.name).is_some());
    let in_the_way = on_node.find(|backfill| backfill.way_for(candidate).is_none());
    let spare = || candidate.barring_spare(state).map(|(owner, _)| Rejection::Spare(owner.clone()));
    in_the_way
        .map(|backfill| Rejection::ReservedForJob(backfill.id))
        .or_else(spare)
        .or(Some(Rejection::KeptForGpus))
}

/// What a node that is [`Rejection::Unsuitable`] or [`Rejection::Busy`] lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortage {
    ExcludedNode,
    OtherNode,
    Agent,
    Label,
    GpuKind,
    GpuMode,
    Gpus,
    GpusInService,
    GpusWithoutOutsiders,
    Cpus,
    Memory,
}

/// Names what `rejection` is about, by testing ever larger parts of the request. It decides nothing.
pub fn shortage(candidate: &Candidate<'_>, state: &NodeState, rejection: &Rejection) -> Option<Shortage> {
    let (node, shape) = (&state.node, &*candidate.shape);
    let room = match rejection {
        Rejection::Unsuitable => Resources::of(node),
        Rejection::Busy => candidate.ledger.free(state, candidate.id()),
        _ => return None,
    };
    let cpus = shape.least_on(node).cpus;
    let gpus_and_cpus = Shape {
        run_as: None,
        cpus,
        memory: Mib(0),
        takes_defaults: None,
        is_exclusive: None,
        ..shape.anywhere()
    };
    let gpus = Shape { cpus: MilliCpus(0), ..gpus_and_cpus.clone() };
    let has_kind = node.gpus.iter().any(|gpu| shape.accepts(&gpu.kind));
    let lacks_gpus = !room.can_fit(node, &gpus);
    let is_gpu_out = node.gpus.iter().any(|gpu| !gpu.is_in_service());
    let causes = [
        (Shortage::ExcludedNode, shape.excluded.as_ref().is_some_and(|listed| listed.contains(&node.name))),
        (Shortage::OtherNode, !shape.selects(node)),
        (Shortage::Agent, !node.hosting().serves(shape.run_as.as_ref())),
        (Shortage::Label, shape.within.as_ref().is_some_and(|key| !node.labels.contains_key(key))),
        (Shortage::GpuKind, shape.gpus != GpuNeed::None && !has_kind),
        (
            Shortage::GpuMode,
            has_kind && lacks_gpus && !node.gpus.iter().any(|gpu| gpu.terms.mode.serves(shape)),
        ),
        (
            Shortage::Gpus,
            lacks_gpus && (*rejection == Rejection::Busy || !room.can_fit(&mended(node), &gpus)),
        ),
        (Shortage::GpusInService, lacks_gpus && is_gpu_out),
        (Shortage::GpusWithoutOutsiders, lacks_gpus),
        (Shortage::Cpus, !room.can_fit(node, &gpus_and_cpus)),
    ];
    Some(
        causes
            .into_iter()
            .find_map(|(shortage, holds)| holds.then_some(shortage))
            .unwrap_or(Shortage::Memory),
    )
}
