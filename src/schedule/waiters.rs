//! The queue, in lines of equal requests, so that a million of them are tried once.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::{Avoid, Grant, Lease, LeaseId, Name, Request, Span, Time};

/// Jobs or whole arrays of one program, in search of the next of another.
const MOST_SKIPPED: usize = 1_024;

/// Waiters that all fit or all do not.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    user: Name,
    /// Without what does not bear on that.
    request: Request,
    grace: Span,
    throttled_array: Option<LeaseId>,
    is_attached: bool,
    preemptions: u32,
    was_taken_as_idle: bool,
    /// The place that it avoids. Within a line, an older job is mostly let back there sooner.
    avoids: Option<(Name, Vec<Name>)>,
}

#[derive(Debug, Default)]
struct Line {
    plain: BTreeMap<LeaseId, Arc<Lease>>,
    /// Each of these has room of its own, so each is tried.
    claimants: BTreeMap<LeaseId, Arc<Lease>>,
    /// None of them ages from before this. Each grant takes its time limit off their age, so that a
    /// long backlog that keeps moving does not come to outrank everyone. Another leader does not know it.
    moved: Time,
}

#[derive(Debug, Default)]
pub struct Waiters {
    lines: BTreeMap<Kind, Line>,
}

/// A waiter, and the time from which it ages.
pub type Waiter<'a> = (&'a Arc<Lease>, Time);

fn kind_of(lease: &Lease) -> Kind {
    let job = lease.job.as_deref();
    Kind {
        user: lease.user.clone(),
        request: Request { name: None, ttl: Span(0), grace: None, ..(*lease.request).clone() },
        grace: lease.grace,
        throttled_array: job.and_then(|job| job.throttle()).map(|(array, _)| array),
        is_attached: job.is_some_and(|job| job.spec.is_attached),
        preemptions: job.map_or(0, |job| job.preemptions),
        was_taken_as_idle: job.is_some_and(|job| job.was_taken_as_idle()),
        avoids: job
            .and_then(|job| job.avoid.as_deref())
            .map(|Avoid { node, gpus, .. }| (node.clone(), gpus.clone())),
    }
}

/// As if all its waiting had been in one stretch.
fn waits_from(lease: &Lease) -> Time {
    Time(lease.queued_at().0.saturating_sub(lease.job.as_ref().map_or(0, |job| job.waited.0)))
}

impl Line {
    fn waiter<'a>(&self, lease: &'a Arc<Lease>) -> Waiter<'a> {
        (lease, waits_from(lease).max(self.moved))
    }
}

impl Waiters {
    /// Takes `lease` out of its line, and returns when that has last moved.
    pub fn remove(&mut self, lease: &Lease, grant: Option<&Grant>) -> Option<Time> {
        let Entry::Occupied(mut entry) = self.lines.entry(lease.wants_room().then(|| kind_of(lease))?) else {
            return None;
        };
        let line = entry.get_mut();
        line.plain.remove(&lease.id).or_else(|| line.claimants.remove(&lease.id));
        if let Some(grant) = grant {
            let since = line.moved.max(waits_from(lease));
            line.moved = lease.request.time_limit.map_or(grant.at, |limit| grant.at.min(since + limit));
        }
        let moved = line.moved;
        if line.plain.is_empty() && line.claimants.is_empty() {
            entry.remove();
        }
        Some(moved)
    }

    /// Follows one lease's change.
    pub fn replace(&mut self, before: Option<&Lease>, after: &Arc<Lease>) {
        let moved = before.and_then(|before| self.remove(before, after.held())).unwrap_or_default();
        if after.wants_room() {
            let line = self.lines.entry(kind_of(after)).or_insert_with(|| Line { moved, ..Line::default() });
            let has_claim = after.any_claim().is_some();
            if has_claim { &mut line.claimants } else { &mut line.plain }.insert(after.id, after.clone());
        }
    }

    /// Those that are worth trying.
    pub fn heads(&self) -> impl Iterator<Item = Waiter<'_>> {
        self.lines.values().flat_map(|line| {
            line.claimants.values().chain(line.plain.values().next()).map(|it| line.waiter(it))
        })
    }

    /// Each line: its first without a claim, and all without one.
    pub fn lines(&self) -> impl Iterator<Item = (Waiter<'_>, impl ExactSizeIterator<Item = &Arc<Lease>>)> {
        self.lines
            .values()
            .filter_map(|line| Some((line.waiter(line.plain.values().next()?), line.plain.values())))
    }

    /// The first without a claim in the line that `lease` is in, or was in.
    pub fn first_like(&self, lease: &Lease) -> Option<Waiter<'_>> {
        let line = self.lines.get(&kind_of(lease))?;
        Some(line.waiter(line.plain.values().next()?))
    }

    /// The next without a claim in the line of `lease` that runs another program, if one is near.
    pub fn next_unlike(&self, lease: &Lease) -> Option<Waiter<'_>> {
        let (line, mut at) = (self.lines.get(&kind_of(lease))?, lease);
        for _ in 0..MOST_SKIPPED {
            let after = at.job.as_ref()?.array.map_or(at.id + 1, |(array, _)| array.ids().end);
            let next = line.plain.range(after..).next()?.1;
            if next.program() != lease.program() {
                return Some(line.waiter(next));
            }
            at = next;
        }
        None
    }

    pub fn ages_from(&self, lease: &Arc<Lease>) -> Time {
        self.lines.get(&kind_of(lease)).map_or(waits_from(lease), |line| line.waiter(lease).1)
    }

    /// Compares what a recount must give.
    pub fn same_as(&self, other: &Waiters) -> bool {
        let ids = |line: &Line| {
            [&line.plain, &line.claimants].map(|it| it.keys().copied().collect::<BTreeSet<_>>())
        };
        self.lines.keys().eq(other.lines.keys())
            && self.lines.values().map(ids).eq(other.lines.values().map(ids))
    }
}
