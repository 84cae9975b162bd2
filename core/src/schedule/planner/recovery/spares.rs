//! Chooses the spare nodes of jobs and pools.
//!
//! On a busy fleet no whole node is free, so a spare may still have other work on it. It then gets no more but what
//! borrows it, and it is ready once that work has ended. Until then it moves to any node that will be ready sooner.

use std::collections::{BTreeMap, BTreeSet};

use super::restart::{neighbourhoods, only_model};
use crate::ledger::{Ledger, NodeState};
use crate::model::{
    Command, GpuNeed, Gpus, Lease, LeaseId, Name, Node, NodeName, Ppm, Resources, Shape, Slice, Span, Spare,
    SpareOwner, SparePool, Time,
};
use crate::schedule::place::filter;
use crate::schedule::quota::{caps, reserved};
use crate::schedule::{Candidate, Planner, spares};

/// The least time between two reviews, each of which may look at the whole fleet.
const REVIEW: Span = Span::secs(1);
/// Idle spares are charged at least this often.
const CHARGE: Span = Span::secs(600);

/// The work of one review, in command weights. The owners that it does not reach come first in the next.
const REVIEW_BUDGET: usize = 1_024;

#[derive(Default)]
pub struct Review {
    pub due: Time,
    next_owner: Option<SpareOwner>,
}

/// When a spare will be ready at the latest, and the GPUs of the jobs that must end before that.
type Wait = (Time, Ppm);

/// What follows from the nodes that a gang with spares holds. Every review needs it, and deriving it reads all
/// the gang's GPUs, so it is remembered until the gang, the hardware or the policy changes.
pub struct GangFacts {
    gpus: Gpus,
    model: Option<Name>,
    neighbourhoods: Vec<Option<BTreeSet<NodeName>>>,
}

pub type KnownGangs = BTreeMap<LeaseId, GangFacts>;

/// What one owner wants of each node.
trait Wish {
    fn count(&self) -> usize;
    /// What a spare on this node would be, or `None` if the node will not do.
    fn shape_on(&self, state: &NodeState) -> Option<Shape>;
    /// Less is better.
    fn distance(&self, _: &Node) -> usize {
        0
    }
}

struct OfPool<'a>(&'a Ledger, &'a SparePool);

struct OfJob<'a> {
    candidate: Candidate<'a>,
    count: usize,
    shape: Shape,
    neighbourhoods: &'a [Option<BTreeSet<NodeName>>],
}

impl Wish for OfPool<'_> {
    fn count(&self) -> usize {
        self.1.size as usize
    }

    fn shape_on(&self, state: &NodeState) -> Option<Shape> {
        let (OfPool(ledger, pool), node) = (self, &state.node);
        let queue = pool.queue.as_ref().and_then(|name| ledger.rules().queue(name));
        let is_listed =
            if pool.nodes.is_empty() { !node.gpus.is_empty() } else { node.is_among(&pool.nodes) };
        let is_suitable = is_listed
            && node.host.is_some()
            && queue.is_none_or(|queue| ledger.rules().queue_barring(queue, node).is_none())
            && !reserved::pending(ledger).any(|(_, it, starts_in)| starts_in.0 == 0 && it.covers(node));
        let gpus = if node.gpus.is_empty() { GpuNeed::None } else { GpuNeed::Whole(node.gpus.len() as u32) };
        is_suitable.then(|| Shape {
            nodes: 1,
            gpus,
            cpus: node.cpus,
            memory: node.memory,
            ..Shape::default()
        })
    }
}

impl Wish for OfJob<'_> {
    fn count(&self) -> usize {
        self.count
    }

    fn shape_on(&self, state: &NodeState) -> Option<Shape> {
        let is_suitable = !self.candidate.id().is_some_and(|id| state.is_used_by(id))
            && self.distance(&state.node) < self.neighbourhoods.len()
            && filter::admits(&self.candidate, state)
            && self.candidate.excluded_slots(&state.node).is_empty();
        is_suitable.then(|| self.shape.clone())
    }

    fn distance(&self, node: &Node) -> usize {
        let is_outside =
            |nodes: &&Option<BTreeSet<_>>| nodes.as_ref().is_some_and(|it| !it.contains(&node.name));
        self.neighbourhoods.iter().take_while(is_outside).count()
    }
}

/// What `owner` could have as a spare on the node, and how long it would wait for that.
fn prospect(
    ledger: &Ledger,
    owner: &SpareOwner,
    wish: &dyn Wish,
    state: &NodeState,
) -> Option<(Wait, Spare)> {
    let shape = wish.shape_on(state).filter(|_| state.is_open())?;
    let (node, present) = (&state.node, ledger.spare_on(&state.node.name));
    // A node is the spare of one owner, so a small spare must not keep a pool or a larger one from it.
    let is_spoken_for = match (present, owner) {
        (Some((other, _)), _) if other == owner => false,
        (Some((SpareOwner::Pool(_), _)), _) => true,
        (Some((_, spare)), SpareOwner::Job(_))
            if Slice::total_gpus([&spare.slice]) >= shape.gpus_per_node() =>
        {
            true
        }
        _ => state.has_backfill_reservations() || ledger.claimants(state).next().is_some(),
    };
    if is_spoken_for {
        return None;
    }
    let present = present.filter(|(other, _)| *other == owner).map(|(_, spare)| spare);
    let room = spares::recallable(ledger, state, present);
    let since = present.map_or(ledger.now(), |spare| spare.since);
    let own =
        present.map(|spare| &spare.slice).filter(|it| it.satisfies(node, &shape) && it.can_run(node, &shape));
    if let Some(slice) =
        own.filter(|slice| room.holds(node, slice)).cloned().or_else(|| room.fit(node, &shape))
    {
        return Some((Wait::default(), Spare { slice, since }));
    }
    let slice = own.cloned().or_else(|| Resources::of(node).fit(node, &shape))?;
    let staying = || spares::staying(ledger, state, present);
    let gpus = staying().map(|holder| Slice::total_gpus(holder.slices()).0.max(1)).sum();
    let ready = staying().map(Lease::ends_by).max()?;
    Some(((ready, Ppm(gpus)), Spare { slice, since }))
}

impl Planner {
    /// At the start of a pass, so that a node which comes back from repair takes the place of a spare that was used.
    pub(crate) fn review_spares(&mut self) {
        let (ledger, now) = (&self.ledger, self.ledger.now());
        let pools = ledger.policy().recovery().pools.keys().cloned().map(SpareOwner::Pool);
        let present = ledger.all_spares().map(|(owner, _)| owner.clone());
        let owners: BTreeSet<_> =
            ledger.wanting_spares().map(SpareOwner::Job).chain(pools).chain(present).collect();
        if owners.is_empty() {
            return;
        }
        let mut next = self.spare_review.due;
        if now >= self.spare_review.due {
            let (spent, first) = (self.spent, self.spare_review.next_owner.take());
            let mut rest = owners.into_iter().filter(|owner| Some(owner) >= first.as_ref());
            while self.spent - spent < REVIEW_BUDGET
                && let Some(owner) = rest.next()
            {
                self.choose_spares(&owner);
            }
            self.spare_review = Review { due: now + REVIEW, next_owner: rest.next() };
            next = now + if self.spare_review.next_owner.is_some() { REVIEW } else { CHARGE };
        }
        self.alarm.set(self.alarm.get().min(next));
    }

    pub(crate) fn choose_spares(&mut self, owner: &SpareOwner) {
        self.free.refresh(&self.ledger);
        if let SpareOwner::Job(id) = owner {
            self.note_gang_facts(*id);
        }
        let ledger = &self.ledger;
        let (chosen, looked_at) = match owner {
            SpareOwner::Pool(name) => match ledger.policy().recovery().pools.get(name) {
                Some(pool) => choose(ledger, owner, &OfPool(ledger, pool)),
                None => (Vec::new(), 0),
            },
            SpareOwner::Job(id) => {
                let Some(wish) = ledger.lease(*id).and_then(|gang| self.wish_of(gang)) else { return };
                choose(ledger, owner, &wish)
            }
        };
        self.spent += 1 + (looked_at + ledger.all_spares().size_hint().0) / 16;
        let is_due = ledger.spares_charged(owner).is_some_and(|time| ledger.now() >= time + CHARGE);
        if chosen == ledger.spares_of(owner) && !is_due {
            return;
        }
        let taken: BTreeSet<_> = chosen.iter().map(|spare| spare.slice.node.clone()).collect();
        let losers: BTreeSet<_> =
            taken.iter().filter_map(|node| Some(ledger.spare_on(node)?.0.clone())).collect();
        for loser in losers.into_iter().filter(|loser| loser != owner) {
            let left =
                self.ledger.spares_of(&loser).iter().filter(|spare| !taken.contains(&spare.slice.node));
            self.decide(Command::SetSpares { spares: left.cloned().collect(), owner: loser });
        }
        self.decide(Command::SetSpares { owner: owner.clone(), spares: chosen });
    }

    fn note_gang_facts(&mut self, id: LeaseId) {
        let Some(gang) = self.ledger.lease(id).filter(|_| !self.gang_facts.contains_key(&id)) else { return };
        let (ledger, own) = (&self.ledger, gang.slices());
        let facts = GangFacts {
            gpus: ledger.gpus_in(own),
            model: only_model(ledger, own),
            neighbourhoods: neighbourhoods(self, gang, own),
        };
        self.gang_facts.insert(id, facts);
    }

    fn wish_of<'a>(&'a self, gang: &'a Lease) -> Option<OfJob<'a>> {
        let (ledger, own, facts) = (&self.ledger, gang.slices(), self.gang_facts.get(&gang.id)?);
        let asked = gang.job.as_ref()?.spec.spares?;
        let most = asked.min(ledger.policy().recovery().most_spares(gang.request.shape.nodes));
        let candidate = Candidate::of(ledger, gang);
        // Spares count against the quotas as further nodes would, and so do those of the jobs under the same quotas.
        let rules = ledger.rules();
        let limited = rules.along(candidate.queue_node).find(|above| !above.queue.limit.is_empty());
        let shares_a_quota = |other: &Lease| {
            other.user == gang.user
                || limited.is_some_and(|above| rules.queue_node_of(other).path.contains(&above.name))
        };
        let mut beside = facts.gpus.clone();
        for id in ledger
            .wanting_spares()
            .filter(|&id| id != gang.id && ledger.lease(id).is_some_and(|it| shares_a_quota(it)))
        {
            for spare in ledger.spares_of(&SpareOwner::Job(id)) {
                beside.shift_all(&ledger.gpus_in(std::slice::from_ref(&spare.slice)), 1);
            }
        }
        let is_within_quotas = |count: &u32| {
            let mut gpus = beside.clone();
            gpus.shift_all(&ledger.gpus_in(&own[..own.len().min(*count as usize)]), 1);
            caps::check(&candidate, &gpus).is_ok()
        };
        let count = std::iter::successors(Some(most), |&count| (count > 1).then_some(count / 2))
            .find(is_within_quotas);
        Some(OfJob {
            count: count.unwrap_or(0) as usize,
            shape: gang.request.shape.narrowed_to(facts.model.as_ref()),
            neighbourhoods: &facts.neighbourhoods,
            candidate,
        })
    }
}

/// The best spares in the order of their nodes' names, and how many nodes were looked at.
fn choose(ledger: &Ledger, owner: &SpareOwner, wish: &dyn Wish) -> (Vec<Spare>, usize) {
    let rate = |state: &NodeState| {
        let (wait, spare) = prospect(ledger, owner, wish, state)?;
        // Among equals it stays where it is, and takes another's spare last.
        let change =
            ledger.spare_on(&state.node.name).map_or(1, |(other, _)| if other == owner { 0 } else { 2 });
        Some(((wait, change, wish.distance(&state.node)), spare))
    };
    let present = ledger.spares_of(owner).iter().filter_map(|spare| ledger.node(&spare.slice.node));
    let mut rated: Vec<_> = present.filter_map(rate).collect();
    let mut looked_at = rated.len();
    if rated.iter().filter(|((wait, ..), _)| *wait == Wait::default()).count() < wish.count() {
        (rated, looked_at) = (ledger.nodes("").filter_map(rate).collect(), ledger.node_count());
    }
    rated.sort_by_key(|(rating, _)| *rating);
    let mut chosen: Vec<_> = rated.into_iter().take(wish.count()).map(|(_, spare)| spare).collect();
    chosen.sort_by(|a, b| a.slice.node.cmp(&b.slice.node));
    (chosen, looked_at)
}
