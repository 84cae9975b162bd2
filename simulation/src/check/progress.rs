//! `progress`: a waiter that could have room gets it, claims do not go in circles, and after the last fault all goes quiet.

use super::books::{Books, Entry, Phase};
use super::{Fact, Moment, Part, Report, Resource};

/// The steady time for which a waiter may be overlooked.
const PATIENCE: u64 = 100_000;
/// Far more claims than can follow from one lease's coming or going.
const MOST_CLAIMS: u32 = 60;

#[derive(Default)]
pub struct Progress {
    /// A waiter that should be moving, and since when.
    overlooked: Option<(u64, Moment)>,
    /// Since a lease last came or went for good, or the policy or a mark changed.
    claims: u32,
}

impl Progress {
    pub(super) fn observe(&mut self, at: Moment, books: &Books, fact: &Fact, report: &mut impl Report) {
        if let Some((lease, since)) = self.overlooked
            && at.steady - since.steady > PATIENCE * (1 + at.interruptions - since.interruptions)
        {
            report("progress", format!("lease {lease} still waits, though it could have room"));
        }
        match fact {
            Fact::Settled => {
                // While a lease is under notice, room may rightly be kept idle for a claim.
                let is_calm = books.live.values().all(|entry| entry.phase != Phase::Leaving);
                let able =
                    books.live.iter().find(|(id, it)| is_calm && !it.is_held() && could_fit(books, **id));
                let since = |lease| self.overlooked.filter(|known| known.0 == lease).unwrap_or((lease, at));
                self.overlooked = able.map(|(&lease, _)| since(lease));
            }
            Fact::Submitted { .. }
            | Fact::Updated { .. }
            | Fact::Ended { .. }
            | Fact::Policy(_)
            | Fact::Marked { .. } => self.claims = 0,
            Fact::Claimed { lease, .. } => {
                self.claims += 1;
                if self.claims > MOST_CLAIMS {
                    report(
                        "progress",
                        format!("lease {lease} and others take room from each other in circles"),
                    );
                }
            }
            Fact::Stalled { ready } => {
                for lease in ready.iter().filter(|id| !books.is_held_back(&books.live[id], |_| false)) {
                    report("progress", format!("lease {lease} waits in an idle cluster"));
                }
            }
            Fact::Finished { is_quiet } if !is_quiet || !books.live.is_empty() => {
                let left: Vec<_> = books.live.keys().collect();
                report("progress", format!("the cluster has not gone quiet; leases {left:?} are left"));
            }
            _ => {}
        }
    }
}

/// Whether the waiter would fit once all who must yield to it had, beside the room that others may gather.
fn could_fit(books: &Books, lease: u64) -> bool {
    let (rules, waiter) = (&books.rules, &books.live[&lease]);
    if books.is_held_back(waiter, Entry::is_staying) || is_behind_a_quota(books, lease) {
        return false;
    }
    let waiters = || books.live.iter().filter(|(_, entry)| !entry.is_held());
    // Without a policy the order is plain, and nobody's gathering keeps out the first or the stronger.
    let strength = |entry: &Entry| rules.strength(&entry.terms);
    let is_first = rules.is_by_age
        && !books.has_stepped_back(waiter)
        && waiters().all(|(id, other)| (strength(other), lease) <= (strength(waiter), *id));
    let is_in_the_way = |other: &Entry| match other.phase {
        Phase::Gathering => !rules.is_plain() || !is_first && strength(other) >= strength(waiter),
        _ => !must_yield(books, other, waiter),
    };
    let others = books.live.iter().filter(|(id, other)| **id != lease && is_in_the_way(other));
    let taken: Vec<_> = others.flat_map(|(_, other)| &other.parts).collect();

    let need = waiter.terms.need;
    let has_left = |&(resource, capacity): &Part, wanted: u64| {
        let used = taken.iter().filter(|part| part.0 == resource).map(|part| part.1).sum();
        !books.is_out(resource) && capacity.saturating_sub(used) >= wanted
    };
    let usable_gpus = |at: usize| {
        let here =
            books.fleet.iter().filter(|part| matches!(part.0, Resource::Gpu { node, .. } if node == at));
        here.filter(|gpu| has_left(gpu, need.of_each_gpu)).count()
    };
    let able = books.fleet.iter().filter(|part| {
        matches!(part.0, Resource::Cpu { node } if has_left(part, need.cpu) && usable_gpus(node) >= need.gpus)
            && rules.closed_to(&waiter.terms, part.0.node()).is_none()
    });
    able.count() >= need.nodes
}

/// Where that is certain. A minimum run time, ageing, a reserve or a guarantee leaves it in doubt.
fn must_yield(books: &Books, holder: &Entry, waiter: &Entry) -> bool {
    let rules = &books.rules;
    (rules.min_run == 0 && !rules.ages && !holder.may_have_aged)
        && (books.can_yield(holder) && rules.class(&holder.terms).reserve == 0)
        && rules.path(&holder.terms).all(|(_, queue)| queue.guarantee == 0)
        && rules.strength(&holder.terms) < rules.strength(&waiter.terms)
}

/// Whether it would leave another waiter too little of a limit that they share, or of what reserves
/// leave. That one may then have it first.
fn is_behind_a_quota(books: &Books, lease: u64) -> bool {
    let (rules, waiter) = (&books.rules, &books.live[&lease]);
    let reserved: u64 = rules.classes.values().map(|class| class.reserve).sum();
    let pool: u64 = books.fleet.iter().filter(|it| matches!(it.0, Resource::Gpu { .. })).map(|it| it.1).sum();
    let withholds = |entry: &Entry| {
        rules.classes.values().any(|class| class.reserve > 0 && !(class.lends && books.can_yield(entry)))
    };
    books.live.iter().filter(|(id, it)| **id != lease && !it.is_held()).any(|(_, other)| {
        let both = waiter.gpus() + other.gpus();
        let mut shared = rules.path(&waiter.terms).filter(|(name, _)| rules.is_in(&other.terms, name));
        shared.any(|(name, queue)| {
            queue.limit.is_some_and(|limit| other.gpus() <= limit && books.staying_in(name) + both > limit)
        }) || withholds(waiter)
            && withholds(other)
            && books.gpus_of(Entry::is_staying) + both + reserved > pool
    })
}
