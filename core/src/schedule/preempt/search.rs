//! Plans a claim: on which nodes, from whom, and by when.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use super::rules::{Ground, Preemptor, grounds};
use super::victims::{Opening, earliest, may_open, opening, work_at_risk};
use super::{cycles, defragment};
use crate::ledger::{Ledger, WhatIf};
use crate::model::{Claim, Lease, LeaseId, NodeName, Right, Slice, Time};
use crate::schedule::index::tiers::TierIndex;
use crate::schedule::place::pack::Free;
use crate::schedule::quota::{caps, guarantee, reserved};
use crate::schedule::{Candidate, Obstacle};

/// How many nodes are compared, beyond those needed, from each source of candidates.
const SPARE_CANDIDATES: usize = 16;
/// How many of the lowest-priority leases under its top queue are looked at for those that fill a limit.
const LIMIT_CANDIDATES: usize = 4_096;

pub struct Plan {
    pub claim: Claim,
    pub victims: Vec<LeaseId>,
    pub displaced: Vec<LeaseId>,
    pub right: Option<Right>,
}

impl Plan {
    /// For `slices` that are free now.
    pub fn without_victims(slices: Vec<Slice>) -> Plan {
        let claim = Claim { slices, due: Time(0), is_backfill_reservation: false, bound: None, kept: None };
        Plan { claim, victims: Vec::new(), displaced: Vec::new(), right: None }
    }
}

type Openings<'a> = BTreeMap<NodeName, Opening<'a>>;

/// A claim that will fit, or `None`: then nobody is disturbed.
pub fn plan(free: &Free, tiers: &TierIndex, candidate: &Candidate<'_>, alarm: &Cell<Time>) -> Option<Plan> {
    candidate.by_model().iter().find_map(|candidate| {
        grounds(candidate, free).find_map(|ground| {
            let preemptor = Preemptor::new(candidate, ground, alarm);
            let attempt = || {
                let first = within_limits(&preemptor, tiers)?;
                recall(&preemptor, &first).or_else(|| search(&preemptor, free, tiers, &first))
            };
            attempt().or_else(|| preemptor.is_wary.get().then(attempt)?)
        })
    })
}

/// Whether [`plan`] is certain to find nothing for any job of the group that `candidate` stands for.
pub fn is_hopeless(free: &Free, tiers: &TierIndex, candidate: &Candidate<'_>, alarm: &Cell<Time>) -> bool {
    let lacks_nodes = |preemptor: &Preemptor<'_>| {
        let (ledger, shape) = (preemptor.candidate.ledger, &*preemptor.candidate.shape);
        let opens = |name: &NodeName| may_open(preemptor, ledger.node(name)?).then(|| name.clone());
        let found = tiers
            .open_to(preemptor.reach())
            .flat_map(|(_, index)| index.search(shape, shape.nodes as usize, opens));
        found.collect::<BTreeSet<_>>().len() < shape.nodes as usize
    };
    candidate.by_model().iter().all(|candidate| {
        grounds(candidate, free).all(|ground| {
            let preemptor = Preemptor::new(candidate, ground, alarm);
            match caps::check_without(candidate, &candidate.gpus(), Some(&[])) {
                Ok(()) => lacks_nodes(&preemptor),
                Err(Obstacle::Limit { .. }) if matches!(ground, Ground::Usual) => tiers
                    .lower_priority_under(&candidate.queue_node.path[0], preemptor.reach())
                    .next()
                    .is_none(),
                Err(_) => true,
            }
        })
    })
}

/// Like [`plan`], on the nodes that the request names. It also finds victims that the index of priorities lacks.
pub fn plan_on_named_nodes(candidate: &Candidate<'_>, alarm: &Cell<Time>) -> Option<Plan> {
    let preemptor = Preemptor::new(candidate, Ground::Usual, alarm);
    plan_among(&preemptor, open_each(&preemptor, candidate.shape.named_nodes(), &[]), &[])
}

/// The lower-priority leases of its own queues that must go to keep those within their limits.
fn within_limits(preemptor: &Preemptor<'_>, tiers: &TierIndex) -> Option<Vec<LeaseId>> {
    let (candidate, ledger, gpus) =
        (preemptor.candidate, preemptor.candidate.ledger, preemptor.candidate.gpus());
    let check = |gone: &[&Lease]| caps::check_without(candidate, &gpus, Some(gone));
    let mut gone: Vec<&Lease> = Vec::new();
    match check(&gone) {
        Ok(()) => return Some(Vec::new()),
        Err(Obstacle::Limit { .. }) if matches!(preemptor.ground, Ground::Usual) => {}
        Err(_) => return None,
    }
    let ids: BTreeSet<_> = tiers
        .lower_priority_under(&candidate.queue_node.path[0], preemptor.reach())
        .take(LIMIT_CANDIDATES)
        .collect();
    let mut lower_priority: Vec<&Lease> =
        ids.into_iter().filter_map(|id| ledger.lease(id)).map(|it| &**it).collect();
    lower_priority.retain(|other| preemptor.right(other).is_some());
    lower_priority.sort_by_cached_key(|other| {
        (ledger.rules().rank_as_victim(other), work_at_risk(ledger, other), u64::MAX - other.id)
    });
    for other in lower_priority {
        let before = check(&gone);
        if before.is_ok() {
            break;
        }
        gone.push(other);
        if check(&gone) == before || !preemptor.may_take(gone.iter().copied()) {
            gone.pop();
        }
    }
    check(&gone).ok()?;
    let mut ids: Vec<_> = gone.iter().map(|lease| lease.id).collect();
    spare(ledger, &mut ids, |_, rest| {
        check(&gone.iter().copied().filter(|it| rest.contains(&it.id)).collect::<Vec<_>>()).is_ok()
    });
    Some(ids)
}

fn open_each<'a, 'n>(
    preemptor: &Preemptor<'a>,
    names: impl Iterator<Item = &'n NodeName>,
    first: &[LeaseId],
) -> Openings<'a> {
    names.filter_map(|name| open(preemptor, name, WhatIf { victims: first, displaced: &[] })).collect()
}

fn open<'a>(
    preemptor: &Preemptor<'a>,
    name: &NodeName,
    agreed: WhatIf<'_>,
) -> Option<(NodeName, Opening<'a>)> {
    Some((name.clone(), opening(preemptor, preemptor.candidate.ledger.node(name)?, agreed)?))
}

/// Takes back the room that it has gathered, once only those who must yield are left in it.
fn recall(preemptor: &Preemptor<'_>, first: &[LeaseId]) -> Option<Plan> {
    let claim = preemptor
        .candidate
        .lease?
        .backfill_reservation()
        .filter(|claim| claim.due <= preemptor.candidate.ledger.now())?;
    let openings = open_each(preemptor, claim.slices.iter().map(|slice| &slice.node), first);
    // Without borrowers, the whole fleet is searched for the lowest-priority victims.
    plan_among(preemptor, openings, first).filter(|plan| plan.right == Some(Right::Loan))
}

fn search(preemptor: &Preemptor<'_>, free: &Free, tiers: &TierIndex, first: &[LeaseId]) -> Option<Plan> {
    let ledger = preemptor.candidate.ledger;
    let openings = candidates(preemptor, tiers, first)?;
    if let Some(label) = &preemptor.candidate.shape.within {
        let plans = free
            .domains(label)
            .filter_map(|(_, nodes)| plan_among(preemptor, open_each(preemptor, nodes.iter(), first), first));
        return plans.min_by_key(|plan| {
            let victims = || plan.victims.iter().filter_map(|&id| ledger.lease(id));
            let highest_priority = victims().map(|it| ledger.rules().rank_as_victim(it)).max();
            (highest_priority, victims().map(|it| work_at_risk(ledger, it)).sum::<u128>(), plan.victims.len())
        });
    }
    // The nearest candidates can all be of one queue, which has only so much above its guarantee.
    let may_run_out = ledger.rules().has_guarantees && preemptor.candidate.shape.nodes > 1;
    let everywhere = || open_each(preemptor, ledger.nodes("").map(|state| &state.node.name), first);
    plan_among(preemptor, openings, first)
        .or_else(|| may_run_out.then(|| plan_among(preemptor, everywhere(), first))?)
}

/// `first` go in any case.
fn plan_among<'a>(preemptor: &Preemptor<'a>, mut openings: Openings<'a>, first: &[LeaseId]) -> Option<Plan> {
    let (candidate, ledger) = (preemptor.candidate, preemptor.candidate.ledger);
    let in_domain: Option<BTreeSet<_>> =
        candidate.shape.within.as_ref().map(|_| openings.keys().cloned().collect());
    let (mut nodes, mut victims, mut displaced) = (BTreeSet::new(), first.to_vec(), Vec::new());
    while let missing @ 1.. = candidate.shape.nodes - nodes.len() as u32 {
        (openings.len() >= missing as usize).then_some(())?;
        let cheapest = openings.iter().min_by_key(|(_, opening)| opening.cost(missing))?.0.clone();
        let chosen = openings.remove(&cheapest)?;
        let new: Vec<_> = chosen.victims().chain(chosen.displaced.iter().copied()).collect();
        let all = victims.iter().chain(&displaced).chain(&new).filter_map(|&id| ledger.lease(id));
        if !preemptor.may_take(all.map(|lease| &**lease)) {
            openings.extend(open(preemptor, &cheapest, WhatIf { victims: &victims, displaced: &displaced }));
            continue;
        }
        nodes.insert(cheapest);
        victims.extend(chosen.victims());
        displaced.extend(&chosen.displaced);
        // A lease on several nodes goes whole, which makes its other nodes cheaper.
        for node in
            nodes_of(ledger, &new).filter(|node| in_domain.as_ref().is_none_or(|it| it.contains(*node)))
        {
            if missing > 1 && !nodes.contains(node) {
                openings.remove(node);
                openings.extend(open(preemptor, node, WhatIf { victims: &victims, displaced: &displaced }));
            }
        }
    }

    // It can also make needless what was agreed for an earlier node.
    let fit = |name: &NodeName, what_if: WhatIf<'_>| earliest(preemptor, ledger.node(name)?, what_if);
    let fits_beside = |spared: &LeaseId, what_if: WhatIf<'_>| {
        !first.contains(spared)
            && nodes_of(ledger, [spared])
                .filter(|node| nodes.contains(*node))
                .all(|node| fit(node, what_if).is_some())
    };
    if nodes.len() > 1 {
        spare(ledger, &mut victims, |id, victims| fits_beside(id, WhatIf { victims, displaced: &displaced }));
        spare(ledger, &mut displaced, |id, displaced| {
            fits_beside(id, WhatIf { victims: &victims, displaced })
        });
    }

    let graces = first.iter().filter_map(|&id| ledger.lease(id)).map(|lease| ledger.now() + lease.grace);
    let mut claim = Claim {
        slices: Vec::new(),
        due: graces.fold(ledger.now(), Time::max),
        is_backfill_reservation: false,
        bound: None,
        kept: None,
    };
    for node in &nodes {
        let (due, slice) = fit(node, WhatIf { victims: &victims, displaced: &displaced })?;
        claim.slices.push(slice);
        claim.due = claim.due.max(due);
    }
    justify(preemptor, Plan { claim, victims, displaced, right: None })
}

/// Checks a plan against what it would really hold, and names its right.
fn justify(preemptor: &Preemptor<'_>, plan: Plan) -> Option<Plan> {
    let (candidate, ledger) = (preemptor.candidate, preemptor.candidate.ledger);
    let gpus = ledger.gpus_in(&plan.claim.slices);
    let ids = plan.victims.iter().chain(&plan.displaced);
    let gone: Vec<&Lease> = ids.filter_map(|&id| ledger.lease(id)).map(|it| &**it).collect();
    caps::check_without(candidate, &gpus, Some(&gone)).ok()?;
    let mut nodes = plan.claim.slices.iter().filter_map(|slice| ledger.node(&slice.node));
    nodes
        .all(|it| reserved::barring_after(candidate, &it.node, plan.claim.due - ledger.now()).is_none())
        .then_some(())?;
    let holds = match preemptor.ground {
        Ground::Usual if cycles::would_expose(candidate, &gpus, &gone) => {
            preemptor.is_wary.set(true);
            return None;
        }
        Ground::Usual => true,
        Ground::Reserve { .. } => caps::is_within_reserve(candidate, &gpus),
        Ground::Defragment(free) => defragment::all_fit_elsewhere(free, candidate, &gone, &plan.claim.slices),
    };
    let preemptor = Preemptor { owed: guarantee::owed_with(candidate, &gpus), ..preemptor.clone() };
    let rights =
        gone.iter().map(|other| preemptor.right(other).filter(|_| holds)).collect::<Option<Vec<_>>>()?;
    let is_plain = gone.iter().all(|other| other.request.priority < candidate.request.priority);
    let right = rights
        .into_iter()
        .max_by_key(|&right| (right != Right::Idle, right as u8))
        .filter(|&right| right != Right::Priority || !is_plain);
    Some(Plan { right, ..plan })
}

fn nodes_of<'a>(
    ledger: &Ledger,
    ids: impl IntoIterator<Item = &'a LeaseId>,
) -> impl Iterator<Item = &NodeName> {
    ids.into_iter()
        .filter_map(|&id| ledger.lease(id))
        .flat_map(|lease| lease.slices())
        .map(|slice| &slice.node)
}

/// Takes out of `ids`, the dearest first, each for which the rest are `enough`.
fn spare(ledger: &Ledger, ids: &mut Vec<LeaseId>, enough: impl Fn(&LeaseId, &[LeaseId]) -> bool) {
    ids.sort_by_cached_key(|&id| {
        ledger.lease(id).map(|it| (ledger.rules().rank_as_victim(it), work_at_risk(ledger, it)))
    });
    for at in (0..ids.len()).rev() {
        let id = ids.remove(at);
        if !enough(&id, ids) {
            ids.insert(at, id);
        }
    }
}

/// Enough nodes for the preemptor, from no stronger victims than it takes to find them.
fn candidates<'a>(preemptor: &Preemptor<'a>, tiers: &TierIndex, first: &[LeaseId]) -> Option<Openings<'a>> {
    let (shape, agreed) = (&*preemptor.candidate.shape, WhatIf { victims: first, displaced: &[] });
    let needed = shape.nodes as usize;
    let mut found = open_each(preemptor, nodes_of(preemptor.candidate.ledger, first), first);
    let mut reached = None;
    for (victims, index) in tiers.open_to(preemptor.reach()) {
        if found.len() >= needed && victims > reached {
            break;
        }
        reached = victims;
        // The index counts GPUs of every kind, and leases that are shielded, so it can promise too much.
        let as_promised =
            |(_, opening): &(NodeName, Opening<'_>)| opening.highest_victim_priority() <= victims;
        let unseen = |name: &NodeName| {
            if found.contains_key(name) { None } else { open(preemptor, name, agreed).filter(as_promised) }
        };
        found.extend(index.search(shape, needed + SPARE_CANDIDATES, unseen));
    }
    if found.len() < needed {
        return None;
    }
    for name in reached.into_iter().flat_map(|effective_priority| {
        tiers.nodes_near(effective_priority, shape.gpus_per_node(), SPARE_CANDIDATES)
    }) {
        if !found.contains_key(name) {
            found.extend(open(preemptor, name, agreed));
        }
    }
    Some(found)
}
