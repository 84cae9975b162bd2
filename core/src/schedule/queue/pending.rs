//! The queue, in lines of equal requests, so that a million of them are tried once.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::families::Families;
use super::group::Group;
use crate::ledger::Ledger;
use crate::model::{
    Avoid, DEFAULT_QUEUE, GpuNeed, GpuUuid, Lease, LeaseId, Mib, MilliCpus, Name, NodeName, Priority,
    Request, Rules, Span, Time, UserName,
};
use crate::schedule::prediction::Prediction;

/// Jobs or whole arrays of one program, in search of the next of another.
const MOST_SKIPPED: usize = 1_024;
/// How many of a user's latest grants are remembered for the ages of their other pending jobs.
const MOST_STARTS: usize = 16;

/// Pending jobs that all fit or all do not.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Kind {
    user: UserName,
    /// Without what does not bear on that.
    request: Request,
    grace: Span,
    throttled_array: Option<LeaseId>,
    is_attached: bool,
    preemptions: u32,
    was_interrupted: bool,
    was_taken_as_idle: bool,
    /// The place that it avoids. Within a line, an older job is mostly let back there sooner.
    avoids: Option<(NodeName, Vec<GpuUuid>)>,
    /// The nodes that are kept from it for its hangs and crashes.
    suspects: Vec<NodeName>,
    /// Only the first of a line is tried, so jobs that are known to differ much in length get lines of their own.
    length_class: Option<u8>,
}

impl Kind {
    /// Says only which amounts are asked for, since one that is not has a default.
    pub(super) fn without_amounts(lease: &Lease) -> Kind {
        let mut kind = kind_of(lease);
        let Request { shape, time_limit, .. } = &mut kind.request;
        shape.cpus = MilliCpus(shape.cpus.0.min(1));
        shape.memory = Mib(shape.memory.0.min(1));
        if let GpuNeed::Memory(amount) = &mut shape.gpus {
            *amount = Mib(0);
        }
        *time_limit = time_limit.map(|_| Span(0));
        kind
    }
}

#[derive(Debug, Default)]
struct Line {
    plain: BTreeMap<LeaseId, Arc<Lease>>,
    /// Each of these has room of its own, so each is tried.
    claimants: BTreeMap<LeaseId, Arc<Lease>>,
    /// None of them ages from before this. Each grant takes its expected run time off their age, so that a
    /// long backlog that keeps moving does not come to outrank everyone. Another leader does not know it.
    moved: Time,
}

impl Line {
    /// Makes a change, and keeps the line's entry in `families` up with it.
    fn change(&mut self, families: &mut Families, change: impl FnOnce(&mut Line)) {
        let entry = |line: &Line| line.plain.values().next().map(|head| (head.clone(), line.moved));
        let before = entry(self);
        change(self);
        let after = entry(self);
        if before.as_ref().zip(after.as_ref()).is_none_or(|(a, b)| !Arc::ptr_eq(&a.0, &b.0) || a.1 != b.1) {
            before.iter().for_each(|(head, _)| families.remove(head));
            after.iter().for_each(|(head, moved)| families.insert(head, waits_from(head).max(*moved)));
        }
    }
}

/// A priority that was asked for, with the class and the queue that may add to it.
type Asked = (Priority, Option<Name>, Option<Name>);

/// What all the pending jobs of one user have in common.
#[derive(Debug, Default)]
struct Backlog {
    pending_jobs: usize,
    /// Like [`Line::moved`], for the pending jobs that came after each of these granted leases, whatever they
    /// ask for. Otherwise a flood of unequal requests would outrank everyone after one day.
    starts: BTreeMap<LeaseId, Time>,
    /// The pending jobs that may have a priority among their user's own.
    by_priority: BTreeMap<Asked, BTreeMap<LeaseId, Arc<Lease>>>,
}

#[derive(Debug, Default)]
pub struct PendingJobs {
    lines: BTreeMap<Kind, Line>,
    backlogs: BTreeMap<UserName, Backlog>,
    /// The first job without a claim of each line.
    families: Families,
    /// The jobs with a claim of all lines.
    claimants: BTreeMap<LeaseId, Arc<Lease>>,
}

/// A pending job, and the time from which it ages.
pub type Waiter<'a> = (&'a Arc<Lease>, Time);

fn kind_of(lease: &Lease) -> Kind {
    let job = lease.job.as_deref();
    Kind {
        user: lease.user.clone(),
        request: Request { name: None, project: None, ttl: Span(0), grace: None, ..(*lease.request).clone() },
        grace: lease.grace,
        throttled_array: lease.throttled_array(),
        is_attached: job.is_some_and(|job| job.spec.is_attached),
        length_class: job.and_then(|job| job.length_class),
        preemptions: job.map_or(0, |job| job.preemptions),
        was_interrupted: job.is_some_and(|job| job.was_interrupted()),
        was_taken_as_idle: job.is_some_and(|job| job.was_taken_as_idle()),
        suspects: job
            .iter()
            .flat_map(|job| &job.restarts)
            .flat_map(|it| &it.avoided)
            .map(|it| it.node.clone())
            .collect(),
        avoids: job
            .and_then(|job| job.avoid.as_deref())
            .map(|Avoid { node, gpus, .. }| (node.clone(), gpus.clone())),
    }
}

/// As if all its waiting had been in one stretch.
pub fn waits_from(lease: &Lease) -> Time {
    Time(lease.queued_at().0.saturating_sub(lease.job.as_ref().map_or(0, |job| job.waited.0)))
}

/// The grant of a pending job.
#[derive(Clone, Copy)]
struct Start {
    at: Time,
    /// How long the job is expected to run, if anything tells.
    run_time: Option<Span>,
}

impl Start {
    fn of(ledger: &Ledger, lease: &Lease) -> Option<Start> {
        let (at, prediction) = (lease.held()?.at, Prediction::of(ledger, lease));
        Some(Start {
            at,
            run_time: prediction.is_learned.then_some(prediction.mean).or(lease.request.time_limit),
        })
    }

    /// The time from which the jobs behind it age, if it has aged from `since`.
    fn moves(self, since: Time) -> Time {
        self.run_time.map_or(self.at, |run_time| self.at.min(since + run_time))
    }
}

fn asked_by(lease: &Lease) -> Option<Asked> {
    let request = &lease.request;
    (request.is_unprivileged.is_some() && (request.priority > 0 || request.class.is_some()))
        .then(|| (request.priority, request.class.clone(), request.queue.clone()))
}

impl Backlog {
    fn moved_before(&self, id: LeaseId) -> Time {
        self.starts.range(..id).next_back().map_or(Time(0), |(_, &moved)| moved)
    }

    fn ages_from(&self, lease: &Lease) -> Time {
        waits_from(lease).max(self.moved_before(lease.id))
    }

    fn insert(&mut self, lease: &Arc<Lease>) {
        self.pending_jobs += 1;
        if let Some(asked) = asked_by(lease) {
            self.by_priority.entry(asked).or_default().insert(lease.id, lease.clone());
        }
    }

    fn remove(&mut self, lease: &Lease, start: Option<Start>) {
        self.pending_jobs -= 1;
        if let Some(Entry::Occupied(mut alike)) = asked_by(lease).map(|asked| self.by_priority.entry(asked)) {
            alike.get_mut().remove(&lease.id);
            if alike.get().is_empty() {
                alike.remove();
            }
        }
        if let Some(start) = start.filter(|_| self.pending_jobs > 0) {
            let moved = start.moves(self.ages_from(lease));
            self.starts.retain(|&id, &mut time| id < lease.id || time > moved);
            self.starts.insert(lease.id, moved);
            if self.starts.len() > MOST_STARTS {
                self.starts.pop_first();
            }
        }
    }
}

impl PendingJobs {
    fn pending_job<'a>(&self, line: &Line, lease: &'a Arc<Lease>) -> Waiter<'a> {
        let since = self.backlogs.get(&lease.user).map_or(waits_from(lease), |it| it.ages_from(lease));
        (lease, since.max(line.moved))
    }

    /// Takes `lease` out of its line, and returns when that has last moved.
    fn take(&mut self, lease: &Lease, start: Option<Start>) -> Option<Time> {
        let Entry::Occupied(mut entry) = self.lines.entry(lease.wants_resources().then(|| kind_of(lease))?)
        else {
            return None;
        };
        let line = entry.get_mut();
        self.claimants.remove(&lease.id);
        line.change(&mut self.families, |line| {
            if line.plain.remove(&lease.id).or_else(|| line.claimants.remove(&lease.id)).is_some() {
                self.backlogs.get_mut(&lease.user).expect("each waiter is in a backlog").remove(lease, start);
            }
            if let Some(start) = start {
                line.moved = start.moves(line.moved.max(waits_from(lease)));
            }
        });
        let moved = line.moved;
        if line.plain.is_empty() && line.claimants.is_empty() {
            entry.remove();
        }
        Some(moved)
    }

    fn forget_if_empty(&mut self, user: &UserName) {
        if self.backlogs.get(user).is_some_and(|backlog| backlog.pending_jobs == 0) {
            self.backlogs.remove(user);
            self.families.forget(user);
        }
    }

    pub fn remove(&mut self, lease: &Lease) {
        self.take(lease, None);
        self.forget_if_empty(&lease.user);
    }

    /// Follows one lease's change.
    pub fn replace(&mut self, ledger: &Ledger, before: Option<&Lease>, after: &Arc<Lease>) {
        let before = before.filter(|before| before.wants_resources());
        let moved = before.and_then(|before| self.take(before, Start::of(ledger, after))).unwrap_or_default();
        if after.wants_resources() {
            let line = self.lines.entry(kind_of(after)).or_insert_with(|| Line { moved, ..Line::default() });
            if after.any_claim().is_some() {
                line.claimants.insert(after.id, after.clone());
                self.claimants.insert(after.id, after.clone());
            } else {
                self.families.learn_of(ledger, &after.user);
                line.change(&mut self.families, |line| drop(line.plain.insert(after.id, after.clone())));
            }
            self.backlogs.entry(after.user.clone()).or_default().insert(after);
        }
        self.forget_if_empty(&after.user);
    }

    /// Of the pending jobs of `user` that ask for a priority or a class, the newest for each such choice.
    pub fn newest_of_each_priority(&self, user: &UserName) -> impl Iterator<Item = &Arc<Lease>> {
        let choices = self.backlogs.get(user).into_iter().flat_map(|backlog| backlog.by_priority.values());
        choices.filter_map(|alike| alike.values().next_back())
    }

    /// How many users have pending jobs in each queue.
    pub fn users_by_queue(&self, rules: &Rules) -> BTreeMap<Name, u64> {
        if rules.queues().nth(1).is_none() {
            return [(DEFAULT_QUEUE.into(), self.backlogs.len() as u64)].into();
        }
        let samples = self.families().map(|family| &family.oldest).chain(self.claimants.values());
        let accounts = samples.map(|lease| (&rules.queue_node_of(lease).name, &lease.user));
        let mut users = BTreeMap::new();
        for (queue, _) in accounts.collect::<BTreeSet<_>>() {
            *users.entry(queue.clone()).or_default() += 1;
        }
        users
    }

    /// The pending jobs of all lines.
    pub fn count(&self) -> usize {
        self.backlogs.values().map(|backlog| backlog.pending_jobs).sum()
    }

    pub fn line_count(&self) -> usize {
        self.lines.len()
    }

    /// The jobs with a claim or a backfill reservation.
    pub fn claimants(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.claimants.values()
    }

    /// Sorts the lines into families by the jobs that have ended since the last call. Returns how many have moved.
    pub fn learn(&mut self, ledger: &Ledger) -> usize {
        self.families.learn(ledger)
    }

    /// Together they have the first job without a claim of each line.
    pub fn families(&self) -> impl Iterator<Item = &Arc<Group>> {
        self.families.all()
    }

    /// A time before which none of the group's jobs ages. For a single line it is exact.
    pub fn group_ages_from(&self, group: &Group) -> Time {
        let moved =
            self.backlogs.get(&group.oldest.user).map(|backlog| backlog.moved_before(group.oldest.id));
        group.ages_from.max(moved.unwrap_or_default())
    }

    /// Each line: its first without a claim, and all without one.
    pub fn lines(&self) -> impl Iterator<Item = (Waiter<'_>, impl ExactSizeIterator<Item = &Arc<Lease>>)> {
        self.lines.values().filter_map(|line| {
            Some((self.pending_job(line, line.plain.values().next()?), line.plain.values()))
        })
    }

    /// The first without a claim in the line that `lease` is in, or was in.
    pub fn first_like(&self, lease: &Lease) -> Option<Waiter<'_>> {
        let line = self.lines.get(&kind_of(lease))?;
        Some(self.pending_job(line, line.plain.values().next()?))
    }

    /// The next without a claim in the line of `lease` that runs another program, if one is near.
    pub fn next_unlike(&self, lease: &Lease) -> Option<Waiter<'_>> {
        let (line, mut at) = (self.lines.get(&kind_of(lease))?, lease);
        for _ in 0..MOST_SKIPPED {
            let after = at.job.as_ref()?.array.map_or(at.id + 1, |(array, _)| array.ids().end);
            let next = line.plain.range(after..).next()?.1;
            if next.program() != lease.program() {
                return Some(self.pending_job(line, next));
            }
            at = next;
        }
        None
    }

    pub fn ages_from(&self, lease: &Arc<Lease>) -> Time {
        self.lines.get(&kind_of(lease)).map_or(waits_from(lease), |line| self.pending_job(line, lease).1)
    }

    /// Compares what a recount must give.
    pub fn same_as(&self, other: &PendingJobs) -> bool {
        let ids = |line: &Line| {
            [&line.plain, &line.claimants].map(|it| it.keys().copied().collect::<BTreeSet<_>>())
        };
        let counts = |(user, backlog): (&UserName, &Backlog)| {
            (
                user.clone(),
                backlog.pending_jobs,
                backlog.by_priority.values().map(BTreeMap::len).collect::<Vec<_>>(),
            )
        };
        let heads = || self.lines.values().filter_map(|line| line.plain.values().next());
        let in_families = self.families().flat_map(Group::heads);
        let pointers = |leases: &mut dyn Iterator<Item = &Arc<Lease>>| {
            let mut all: Vec<_> = leases.map(Arc::as_ptr).collect();
            all.sort();
            all
        };
        self.lines.keys().eq(other.lines.keys())
            && self.claimants.keys().eq(other.claimants.keys())
            && pointers(&mut heads()) == pointers(&mut { in_families })
            && self.backlogs.iter().map(counts).eq(other.backlogs.iter().map(counts))
            && self.lines.values().map(ids).eq(other.lines.values().map(ids))
    }
}
