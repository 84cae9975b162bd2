//! Nodes that are set aside between two dates.

use crate::ledger::Ledger;
use crate::model::{Lease, LeaseId, Name, Node, Reservation, Span};
use crate::schedule::Candidate;

/// Those that set nodes aside and are not over, each with the time until it starts.
pub fn pending(ledger: &Ledger) -> impl Iterator<Item = (&Name, &Reservation, Span)> {
    let (all, now) = (ledger.policy().sharing.reservations.iter(), ledger.unix_ms());
    all.filter(move |(_, it)| !it.nodes.is_empty() && it.end_unix_ms > now)
        .map(move |(name, it)| (name, it, Span::millis(it.start_unix_ms.saturating_sub(now))))
}

/// A reservation of the node that the candidate is no part of and could not be gone before.
pub fn barring<'a>(candidate: &Candidate<'a>, node: &Node) -> Option<&'a Name> {
    barring_after(candidate, node, Span(0))
}

/// The same, if it starts only after `delay`.
pub fn barring_after<'a>(candidate: &Candidate<'a>, node: &Node, delay: Span) -> Option<&'a Name> {
    let found = pending(candidate.ledger).find(|&(_, reservation, starts_in)| {
        let left = Span(starts_in.0.saturating_sub(delay.0));
        let is_gone = candidate.longest().is_some_and(|it| it <= left)
            || candidate.shortest().is_some_and(|it| it < left);
        !is_gone
            && !reservation.admits(
                &candidate.ledger.policy().sharing,
                candidate.user,
                &candidate.queue_node.path,
            )
            && reservation.covers(node)
    });
    found.map(|(name, ..)| name)
}

/// When `lease` must get notice to be gone before a reservation starts, and which.
pub fn notice_in<'a>(ledger: &'a Ledger, lease: &Lease) -> Option<(Span, &'a Name)> {
    let nodes = || lease.slices().iter().filter_map(|slice| ledger.node(&slice.node));
    let in_the_way = pending(ledger).filter(|&(_, reservation, starts_in)| {
        lease.is_running()
            && ledger.rules().is_preemptible(&lease.request)
            && lease.ends_by() > ledger.now() + starts_in
            && !reservation.admits(
                &ledger.policy().sharing,
                &lease.user,
                &ledger.rules().queue_node_of(lease).path,
            )
            && nodes().any(|state| reservation.covers(&state.node))
    });
    in_the_way.map(|(name, _, starts_in)| (Span(starts_in.0.saturating_sub(lease.grace.0)), name)).min()
}

/// [`notice_in`] for all that run, the soonest first.
pub fn notices(ledger: &Ledger) -> Vec<(Span, LeaseId, Name)> {
    if pending(ledger).next().is_none() {
        return Vec::new();
    }
    let mut notices: Vec<_> = ledger
        .all_holders()
        .filter_map(|lease| notice_in(ledger, lease).map(|(span, name)| (span, lease.id, name.clone())))
        .collect();
    notices.sort();
    notices
}
