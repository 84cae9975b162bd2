//! The cheapest way to make room on one node.

use std::cmp::Reverse;

use super::rules::Preemptor;
use crate::ledger::{Ledger, NodeState, WhatIf};
use crate::model::{EffectivePriority, Lease, LeaseId, Ppm, Resources, Slice, Span, Time};
use crate::schedule::backfill::reservation::Way;
use crate::schedule::candidate::Bounds;
use crate::schedule::place::filter;
use crate::schedule::quota::reserved;

/// Sets of victims to try on a node before settling for the best so far. This covers every set on a
/// node with up to ten candidates.
const MAX_SETS: usize = 1_024;

/// The work that preempting `lease` would lose: its GPUs, in millionths, times the whole seconds
/// since its last checkpoint or its start.
pub fn work_at_risk(ledger: &Ledger, lease: &Lease) -> u128 {
    let Some(grant) = lease.held() else { return 0 };
    let saved = lease.job.as_ref().and_then(|job| job.saved_unix_ms());
    let since_saved =
        saved.map_or(Span(u64::MAX), |saved| Span::millis(ledger.unix_ms().saturating_sub(saved)));
    let seconds = (ledger.now() - grant.at).min(since_saved).0 / Span::secs(1).0;
    u128::from(Slice::total_gpus(&grant.slices).0.max(1)) * u128::from(seconds)
}

/// Compared field by field; less is better.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Harm {
    /// From the highest-priority victims down: the work that they lose, and how many they are in millionths.
    levels: Vec<(EffectivePriority, u128, u64)>,
    gpus: Ppm,
    /// Recent grants have done the least work.
    tokens: Reverse<u64>,
}

impl Harm {
    /// For a lease that still lacks `missing` nodes. A victim that is on several may clear them all,
    /// so it counts whole, shared among the nodes that it can supply.
    fn of(victims: &[Preemptible<'_>], missing: u32) -> Harm {
        let mut harm = Harm::default();
        for victim in victims {
            let nodes = victim.lease.request.shape.nodes.min(missing);
            let at = harm.levels.partition_point(|level| level.0 > victim.effective_priority);
            if harm.levels.get(at).is_none_or(|level| level.0 != victim.effective_priority) {
                harm.levels.insert(at, (victim.effective_priority, 0, 0));
            }
            harm.levels[at].1 += victim.at_risk / u128::from(nodes);
            harm.levels[at].2 += Ppm::WHOLE.0 / u64::from(nodes);
            harm.gpus.0 += victim.gpus.0;
            harm.tokens.0 += victim.lease.held().map_or(0, |grant| grant.token);
        }
        harm
    }
}

#[derive(Clone, Copy)]
struct Preemptible<'a> {
    lease: &'a Lease,
    slice: &'a Slice,
    effective_priority: EffectivePriority,
    at_risk: u128,
    gpus: Ppm,
}

/// What it takes to fit one slice on one node.
pub struct Opening<'a> {
    victims: Vec<Preemptible<'a>>,
    pub displaced: Vec<LeaseId>,
    due: Time,
}

impl Opening<'_> {
    pub fn victims(&self) -> impl Iterator<Item = LeaseId> {
        self.victims.iter().map(|victim| victim.lease.id)
    }

    pub fn highest_victim_priority(&self) -> Option<EffectivePriority> {
        self.victims.iter().map(|victim| victim.effective_priority).max()
    }

    pub fn cost(&self, missing: u32) -> (Harm, usize, Time) {
        (Harm::of(&self.victims, missing), self.displaced.len(), self.due)
    }
}

/// The opening on a node, given what is `agreed` for the lease's other nodes.
pub fn opening<'a>(
    preemptor: &Preemptor<'a>,
    state: &'a NodeState,
    agreed: WhatIf<'_>,
) -> Option<Opening<'a>> {
    let (candidate, ledger) = (preemptor.candidate, preemptor.candidate.ledger);
    if !filter::admits(candidate, state) {
        return None;
    }
    let preemptibles = |leases: &mut dyn Iterator<Item = &'a Lease>, taken: &[LeaseId]| {
        let yielding = leases.filter(|other| !taken.contains(&other.id) && preemptor.right(other).is_some());
        let preemptible = |lease: &'a Lease| {
            let (slice, gpus) = (lease.slice_on(&state.node.name)?, Slice::total_gpus(lease.slices()));
            Some(Preemptible {
                lease,
                slice,
                gpus,
                effective_priority: ledger.rules().rank_as_victim(lease),
                at_risk: work_at_risk(ledger, lease),
            })
        };
        let mut found: Vec<_> = yielding.filter_map(preemptible).collect();
        found.sort_by_key(|it| {
            (it.effective_priority, it.at_risk, Reverse((Slice::total_gpus([it.slice]), it.lease.id)))
        });
        found
    };
    let running =
        preemptibles(&mut ledger.holders(state).filter(|it| it.is_running()).map(|it| &**it), agreed.victims);
    let claims = preemptibles(&mut ledger.claimants(state).map(|it| &**it), agreed.displaced);

    // Weaker claims are inherited before any new victim is made, but only those that are in the way.
    let already = [agreed.victims, agreed.displaced].concat();
    let search = Search { preemptor, bounds: candidate.bounds(state, Way::ByRight), already: &already };
    let settled = ledger.availability_profile(state, agreed).settled();
    let (victims, displaced) =
        [&claims[..], &[]].into_iter().take(1 + claims.len().min(1)).find_map(|claims| {
            let victims = search.cheapest(&search.without(&settled, claims), &running)?;
            let displaced = search.spare(&search.without(&settled, &victims), claims);
            search.may_take(&[&victims[..], &displaced].concat()).then_some((victims, displaced))
        })?;

    let mut opening =
        Opening { victims, displaced: displaced.iter().map(|it| it.lease.id).collect(), due: Time(0) };
    let victims: Vec<_> = agreed.victims.iter().copied().chain(opening.victims()).collect();
    let displaced = [agreed.displaced, &opening.displaced].concat();
    (opening.due, _) = earliest(preemptor, state, WhatIf { victims: &victims, displaced: &displaced })?;
    reserved::barring_after(candidate, &state.node, opening.due - ledger.now()).is_none().then_some(opening)
}

/// Whether there may be an [`opening`] for some job of the group that the preemptor stands for.
pub fn may_open(preemptor: &Preemptor<'_>, state: &NodeState) -> bool {
    let (candidate, ledger, node) = (preemptor.candidate, preemptor.candidate.ledger, &state.node);
    if !filter::admits(candidate, state) {
        return false;
    }
    let mut room = ledger.availability_profile(state, WhatIf::default()).settled();
    let others = ledger.holders(state).filter(|it| it.is_running()).chain(ledger.claimants(state));
    let mut has_victims = false;
    for slice in others.filter(|it| preemptor.group_may_take(it)).filter_map(|it| it.slice_on(&node.name)) {
        room.give(node, slice);
        has_victims = true;
    }
    // For CPU-only work fewer victims may be enough where all are not, since a freed GPU keeps CPUs.
    match has_victims && candidate.shape.gpus.devices() == 0 {
        true => room.can_fit(node, &candidate.shape),
        false => candidate.bounds(state, Way::ByRight).fits(&room),
    }
}

/// The first time from which the node has a slice for the preemptor, and that slice.
pub fn earliest(preemptor: &Preemptor<'_>, state: &NodeState, what_if: WhatIf<'_>) -> Option<(Time, Slice)> {
    let (now, bounds) = (preemptor.candidate.ledger.now(), preemptor.candidate.bounds(state, Way::ByRight));
    let availability_profile = preemptor.candidate.ledger.availability_profile(state, what_if);
    let mut times: Vec<_> = availability_profile.evictions().chain([now]).map(|time| time.max(now)).collect();
    times.sort();
    times.dedup();
    times.into_iter().find_map(|time| Some((time, bounds.fit(availability_profile.from(time))?)))
}

struct Search<'s, 'a> {
    preemptor: &'s Preemptor<'a>,
    bounds: Bounds<'s>,
    /// Those who give way on other nodes.
    already: &'s [LeaseId],
}

/// The state of a search through the sets of victims.
struct Sets<'a> {
    room: Resources,
    chosen: Vec<Preemptible<'a>>,
    best: Option<(Harm, Vec<Preemptible<'a>>)>,
    tries: usize,
}

impl<'a> Search<'_, 'a> {
    fn without(&self, room: &Resources, gone: &[Preemptible<'_>]) -> Resources {
        let mut room = room.clone();
        gone.iter().for_each(|it| room.give(self.bounds.node, it.slice));
        room
    }

    fn may_take(&self, set: &[Preemptible<'_>]) -> bool {
        let already = self.already.iter().filter_map(|&id| self.preemptor.candidate.ledger.lease(id));
        self.preemptor.may_take(already.map(|lease| &**lease).chain(set.iter().map(|it| it.lease)))
    }

    /// The least harmful set of `preemptibles`, which are sorted lowest-priority first, that makes room.
    fn cheapest(&self, room: &Resources, preemptibles: &[Preemptible<'a>]) -> Option<Vec<Preemptible<'a>>> {
        if self.bounds.fits(room) {
            return Some(Vec::new());
        }
        let mut reach = 0;
        preemptibles.chunk_by(|a, b| a.effective_priority == b.effective_priority).find_map(|level| {
            reach += level.len();
            let preemptibles = &preemptibles[..reach];
            if !self.without(room, preemptibles).can_fit(self.bounds.node, &self.preemptor.candidate.shape) {
                return None;
            }
            // All but those that guarantees shield. Taking more can also cost CPUs, which a freed GPU keeps.
            let mut takeable = Vec::new();
            for &preemptible in preemptibles {
                takeable.push(preemptible);
                if !self.may_take(&takeable) {
                    takeable.pop();
                }
            }
            let first = self.bounds.fits(&self.without(room, &takeable)).then(|| self.spare(room, &takeable));
            let best = first.map(|set| (Harm::of(&set, 1), set));
            let mut sets = Sets { room: room.clone(), chosen: Vec::new(), best, tries: MAX_SETS };
            self.try_sets(preemptibles, &mut sets);
            sets.best.map(|(_, set)| set)
        })
    }

    /// What remains of `preemptibles`, which together make room, once each that can be spared is,
    /// the dearest first.
    fn spare(&self, room: &Resources, preemptibles: &[Preemptible<'a>]) -> Vec<Preemptible<'a>> {
        let mut room = self.without(room, preemptibles);
        let needed = preemptibles.iter().rev().filter(|it| {
            room.take(self.bounds.node, it.slice);
            let needed = room.is_overdrawn() || !self.bounds.fits(&room);
            if needed {
                room.give(self.bounds.node, it.slice);
            }
            needed
        });
        needed.copied().collect()
    }

    /// Adds each of `rest` in turn to what is chosen, for as long as that can still beat the best.
    fn try_sets(&self, rest: &[Preemptible<'a>], sets: &mut Sets<'a>) {
        for (at, &preemptible) in rest.iter().enumerate() {
            let Some(tries) = sets.tries.checked_sub(1) else { return };
            sets.tries = tries;
            sets.room.give(self.bounds.node, preemptible.slice);
            sets.chosen.push(preemptible);
            let harm = Harm::of(&sets.chosen, 1);
            if sets.best.as_ref().is_none_or(|(least, _)| harm < *least) && self.may_take(&sets.chosen) {
                match self.bounds.fits(&sets.room) {
                    true => sets.best = Some((harm, sets.chosen.clone())),
                    false => self.try_sets(&rest[at + 1..], sets),
                }
            }
            sets.chosen.pop();
            sets.room.take(self.bounds.node, preemptible.slice);
        }
    }
}
