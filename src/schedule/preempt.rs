//! Plans a claim: on which nodes, from whom, and by when.

use std::collections::{BTreeMap, BTreeSet};

use super::tiers::TierIndex;
use super::victims::{Opening, earliest, opening};
use super::{Seeker, share};
use crate::ledger::{Ledger, WhatIf};
use crate::model::{Claim, Command, Lease, LeaseId, Name, Slice};

/// How many nodes are compared, beyond those needed, from each source of candidates.
const SPARE_CANDIDATES: usize = 16;

/// A claim for `lease` that will fit, or `None`: then nobody is disturbed.
pub fn plan(ledger: &Ledger, tiers: &TierIndex, lease: &Lease) -> Option<Command> {
    let seeker = Seeker::of(ledger, lease);
    let open = |name: &Name, agreed: WhatIf<'_>| {
        let state = ledger
            .node(name)
            .filter(|state| !seeker.avoids(ledger, state) && !seeker.would_crowd(ledger, state))?;
        Some((name.clone(), opening(ledger, state, lease, agreed)?))
    };
    let mut openings = candidates(tiers, lease, |name| open(name, WhatIf::default()))?;

    let shape = &lease.request.shape;
    let (mut nodes, mut victims, mut displaced) = (BTreeSet::new(), Vec::new(), Vec::new());
    for missing in (1..=shape.nodes).rev() {
        let cheapest = openings.iter().min_by_key(|(_, opening)| opening.cost(missing))?.0.clone();
        let chosen = openings.remove(&cheapest)?;
        nodes.insert(cheapest);
        victims.extend(&chosen.victims);
        displaced.extend(&chosen.displaced);
        // A lease on several nodes goes whole, which makes its other nodes cheaper.
        for node in nodes_of(ledger, chosen.victims.iter().chain(&chosen.displaced)) {
            if missing > 1 && !nodes.contains(node) {
                openings.extend(open(node, WhatIf { victims: &victims, displaced: &displaced }));
            }
        }
    }

    // It can also make needless what was agreed for an earlier node.
    let fit = |name: &Name, what_if: WhatIf<'_>| earliest(ledger, ledger.node(name)?, shape, what_if);
    let fits_beside = |spared: &LeaseId, what_if: WhatIf<'_>| {
        nodes_of(ledger, [spared])
            .filter(|node| nodes.contains(*node))
            .all(|node| fit(node, what_if).is_some())
    };
    if nodes.len() > 1 {
        spare(ledger, &mut victims, |id, victims| fits_beside(id, WhatIf { victims, displaced: &displaced }));
        spare(ledger, &mut displaced, |id, displaced| {
            fits_beside(id, WhatIf { victims: &victims, displaced })
        });
    }

    let mut claim = Claim { slices: Vec::new(), due: ledger.now(), is_gathering: false };
    for node in &nodes {
        let (due, slice) = fit(node, WhatIf { victims: &victims, displaced: &displaced })?;
        claim.slices.push(slice);
        claim.due = claim.due.max(due);
    }
    share::check(ledger, &seeker, Slice::total_gpus(&claim.slices)).ok()?;
    Some(Command::Claim { lease: lease.id, claim, victims, displaced, right: None })
}

fn nodes_of<'a>(ledger: &Ledger, ids: impl IntoIterator<Item = &'a LeaseId>) -> impl Iterator<Item = &Name> {
    ids.into_iter()
        .filter_map(|&id| ledger.lease(id))
        .flat_map(|lease| lease.slices())
        .map(|slice| &slice.node)
}

/// Takes out of `ids`, the strongest first, each for which the rest are `enough`.
fn spare(ledger: &Ledger, ids: &mut Vec<LeaseId>, enough: impl Fn(&LeaseId, &[LeaseId]) -> bool) {
    ids.sort_by_key(|&id| ledger.lease(id).map(|lease| lease.request.priority));
    for at in (0..ids.len()).rev() {
        let id = ids.remove(at);
        if !enough(&id, ids) {
            ids.insert(at, id);
        }
    }
}

/// Enough nodes for `lease`, from no stronger victims than it takes to find them.
fn candidates(
    tiers: &TierIndex,
    lease: &Lease,
    open: impl Fn(&Name) -> Option<(Name, Opening)>,
) -> Option<BTreeMap<Name, Opening>> {
    let shape = &lease.request.shape;
    let needed = shape.nodes as usize;
    let mut found = BTreeMap::new();
    let mut reached = None;
    for (victims, index) in tiers.open_to(lease.request.priority) {
        if found.len() >= needed && victims > reached {
            break;
        }
        reached = victims;
        // The index counts GPUs of every kind, so on a mixed node it can promise too much.
        let as_promised = |(_, opening): &(Name, Opening)| opening.strongest_victim() <= victims;
        let unseen =
            |name: &Name| if found.contains_key(name) { None } else { open(name).filter(as_promised) };
        found.extend(index.search(shape, needed + SPARE_CANDIDATES, unseen));
    }
    if found.len() < needed {
        return None;
    }
    if let Some(priority) = reached {
        for name in tiers.nodes_near(priority, shape.gpus_per_node(), SPARE_CANDIDATES) {
            if !found.contains_key(name) {
                found.extend(open(name));
            }
        }
    }
    Some(found)
}
