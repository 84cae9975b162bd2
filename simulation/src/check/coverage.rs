//! Counts what the policy has brought about, so that a run in which it did nothing cannot pass for one.

use super::books::{Books, Phase};
use super::{Fact, Resource, Totals};

/// Before the books take the fact in.
pub(super) fn count(books: &Books, fact: &Fact, totals: &mut Totals) {
    let rules = &books.rules;
    match fact {
        Fact::Gathers { lease, .. } => totals.gathers += u64::from(books.live[lease].phase == Phase::Waiting),
        Fact::Granted { lease, parts, .. } => {
            let (entry, gpus) = (&books.live[lease], || parts.iter().map(|part| part.0));
            let is_ours = |gpu| matches!(gpu, Resource::Gpu { .. }) && gpus().any(|ours| ours == gpu);
            let is_backfill = books.live.iter().any(|(id, other)| {
                (id != lease && other.phase == Phase::Gathering && !entry.is_staying())
                    && rules.strength(&other.terms) >= rules.strength(&entry.terms)
                    && other.parts.iter().any(|part| part.1 == 1_000_000 && is_ours(part.0))
            });
            totals.backfills += u64::from(is_backfill);
            let fills = rules
                .path(&entry.terms)
                .any(|(name, it)| it.limit == Some(books.staying_in(name) + entry.gpus()));
            totals.limits_reached += u64::from(fills && !entry.is_staying());
        }
        Fact::Policy(new) => {
            let mut removed = rules.queues.keys().filter(|name| !new.queues.contains_key(*name));
            totals.busy_queues_removed += u64::from(removed.any(|name| books.staying_in(name) > 0));
        }
        Fact::Wall(wall) => totals.windows_closed += u64::from(books.closes_window(*wall)),
        Fact::Cleared { .. } => totals.evictions_for_reservations += 1,
        _ => {}
    }
}
