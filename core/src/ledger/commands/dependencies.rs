//! Jobs that wait for others to start or to end.
//!
//! One job's end can concern any number of others. So the end only notes which dependencies it has
//! decided, and the leader then updates the jobs that have them, a batch's worth at a time.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use super::leases::require;
use crate::ledger::footprints::shift;
use crate::ledger::{Effects, Ledger, Violation};
use crate::model::{
    Cause, Condition, Dependency, Job, JobSpec, Lease, LeaseId, Leases, Name, PER_USER_FORMAT,
    REQUEUE_FORMAT, Refusal, RefusalKind, Standing, Submission, Target, UserName,
};

/// The jobs of one array that are live or remembered, so that a dependency need not read them all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ArrayCounts {
    known: u32,
    failed: u32,
    /// Those of `failed` that were not needed: see [`was_not_needed`].
    not_needed: u32,
}

fn has_failed(lease: &Lease) -> bool {
    lease.outcome().is_some_and(|outcome| !outcome.is_ok())
}

/// Whether it was to run after a failure, and was cancelled because there was none.
fn was_not_needed(lease: &Lease) -> bool {
    let cause = lease.job.as_ref().and_then(|job| job.pending_termination.as_ref());
    has_failed(lease) && matches!(cause, Some(Cause::Unmet(Dependency { condition: Condition::NotOk, .. })))
}

fn awaited_by(lease: Option<&Lease>) -> &[Dependency] {
    let job = lease.filter(|lease| lease.outcome().is_none()).and_then(|lease| lease.job.as_ref());
    job.map_or(&[], |job| &job.awaits)
}

/// The conditions that a job can await.
const AWAITED: [Condition; 5] =
    [Condition::Ok, Condition::Any, Condition::NotOk, Condition::Started, Condition::Singleton];

/// A job's array, or else the job alone.
fn submission_of(lease: &Lease) -> Leases {
    lease.job.as_ref().and_then(|job| job.array).map_or(Leases::one(lease.id), |(array, _)| array)
}

fn has_started(lease: &Lease) -> bool {
    lease.held().is_some() || lease.job.as_ref().is_some_and(|job| !job.past.is_empty())
}

/// Replaces one of the job's dependencies with what is left of it. If it can never be met, a job that `may_be_requeued`
/// keeps its other dependencies for that.
fn update(job: &mut Job, dependency: Dependency, standing: &Standing, may_be_requeued: bool) {
    let needs_one = job.spec.needs_one_dependency.is_some();
    job.awaits.retain(|other| *other != dependency);
    match *standing {
        Standing::Met if needs_one => job.awaits.clear(),
        Standing::Met => {}
        Standing::Open(rest) => job.awaits.push(rest),
        Standing::Never if needs_one && !job.awaits.is_empty() => {}
        Standing::Never => {
            job.awaits.retain(|_| may_be_requeued);
            job.pending_termination = Some(Cause::Unmet(dependency));
        }
    }
}

/// What is left of a job's dependencies as it enters the queue.
#[derive(Default)]
pub(crate) struct Awaited {
    pub open: Vec<Dependency>,
    /// Its pending termination, if they can never be met.
    pub unmet: Option<Cause>,
    /// The end of the delay after a start that it has awaited.
    pub begin_unix_ms: Option<u64>,
}

/// The job whose dependencies are weighed.
struct Dependent<'a> {
    user: &'a UserName,
    name: Option<&'a Name>,
    submission: Leases,
    spec: &'a JobSpec,
}

impl<'a> Dependent<'a> {
    fn of(lease: &'a Lease, job: &'a Job) -> Dependent<'a> {
        let name = lease.request.name.as_ref();
        Dependent { user: &lease.user, name, submission: submission_of(lease), spec: &job.spec }
    }
}

impl Ledger {
    /// The leases that a call means.
    pub fn resolve(&self, target: Target, if_forgotten: RefusalKind) -> Result<Leases, Refusal> {
        // The first job of an array may be forgotten while later ones are known.
        let next = self.leases(target.id.saturating_sub(1), true).next();
        let array = next.and_then(|lease| lease.job.as_ref()?.array).map(|(array, _)| array);
        match array.filter(|array| target.with_array && array.first == target.id) {
            Some(array) => Ok(array),
            None => self.find(target.id, if_forgotten).map(|_| Leases::one(target.id)),
        }
    }

    pub fn live_among(&self, leases: Leases) -> impl Iterator<Item = &Arc<Lease>> {
        self.live.range(leases.ids()).map(|(_, lease)| lease)
    }

    fn standing_of(&self, dependency: Dependency, has_failure: bool) -> Standing {
        let mut live = self.live.range(dependency.on.ids());
        let is_over = match dependency.condition {
            // The last of an array is the likeliest not to have started.
            Condition::Started => live.rev().all(|(_, lease)| has_started(lease)),
            _ => live.next().is_none(),
        };
        dependency.standing(has_failure, is_over)
    }

    /// As [`Ledger::standing_of`], but a singleton goes on to the next earlier job of its name.
    fn standing_for(&self, job: &Dependent<'_>, dependency: Dependency, has_failure: bool) -> Standing {
        if dependency.condition != Condition::Singleton {
            return self.standing_of(dependency, has_failure);
        }
        let latest = job.name.and_then(|name| {
            let key = |leases| (job.user.clone(), name.clone(), leases);
            self.index.namesakes.range(key(Leases::one(0))..key(job.submission)).next_back()
        });
        latest.map_or(Standing::Met, |(&(.., on), _)| Standing::Open(Dependency { on, ..dependency }))
    }

    /// When the delay after a dependency that is met ends, if that is still to come.
    fn end_of_delay(&self, spec: &JobSpec, dependency: Dependency) -> Option<u64> {
        let delays = spec.start_delays.as_ref().filter(|_| dependency.condition == Condition::Started)?;
        let last = self.lease(dependency.on.ids().end - 1).and_then(|lease| lease.last_grant());
        let since_start = last.map_or(0, |grant| (self.now() - grant.at).as_millis());
        let left = delays.get(&dependency.on.first)?.as_millis().saturating_sub(since_start);
        (left > 0).then(|| self.unix_ms().saturating_add(left))
    }

    /// Whether a job that was not needed is no failure for `condition`. Otherwise the third job of a chain of
    /// retries would run after the first had succeeded.
    fn excuses_unneeded(&self, condition: Condition) -> bool {
        condition == Condition::NotOk && self.format() >= PER_USER_FORMAT
    }

    fn fails(&self, lease: &Lease, condition: Condition) -> bool {
        has_failed(lease) && !(self.excuses_unneeded(condition) && was_not_needed(lease))
    }

    /// Whether any of its leases has ended badly. It is refused if one of them has been forgotten.
    fn has_failure(&self, Dependency { on, condition }: Dependency) -> Result<bool, Refusal> {
        if on.count == 1 {
            return Ok(self.fails(self.find(on.first, RefusalKind::NotFound)?, condition));
        }
        match self.index.arrays.get(&on) {
            Some(counts) if counts.known == on.count => {
                Ok(counts.failed > if self.excuses_unneeded(condition) { counts.not_needed } else { 0 })
            }
            _ => Err(Refusal::forgotten_array(on.first)),
        }
    }

    fn weigh_dependencies(&self, job: &Dependent<'_>, after: &[Dependency]) -> Result<Awaited, Refusal> {
        let (mut awaited, needs_one) = (Awaited::default(), job.spec.needs_one_dependency.is_some());
        for &dependency in after {
            let has_failure = dependency.condition != Condition::Singleton && self.has_failure(dependency)?;
            match self.standing_for(job, dependency, has_failure) {
                Standing::Met if needs_one => {
                    let begin_unix_ms = self.end_of_delay(job.spec, dependency);
                    return Ok(Awaited { begin_unix_ms, ..Awaited::default() });
                }
                Standing::Met => {
                    awaited.begin_unix_ms =
                        awaited.begin_unix_ms.max(self.end_of_delay(job.spec, dependency));
                }
                Standing::Never if needs_one => awaited.unmet = Some(Cause::Unmet(dependency)),
                Standing::Never => {
                    let keeps =
                        |other: &&Dependency| **other != dependency && self.format() >= REQUEUE_FORMAT;
                    let open = after.iter().filter(keeps).copied().collect();
                    return Ok(Awaited { open, unmet: Some(Cause::Unmet(dependency)), begin_unix_ms: None });
                }
                Standing::Open(rest) => awaited.open.push(rest),
            }
        }
        awaited.unmet.take_if(|_| !awaited.open.is_empty());
        Ok(awaited)
    }

    /// What each job of a submission waits for, or one answer if that is the same for all.
    pub(crate) fn first_dependencies(&self, new: &Submission, all: Leases) -> Result<Vec<Awaited>, Refusal> {
        let job =
            Dependent { user: &new.user, name: new.request.name.as_ref(), submission: all, spec: &new.spec };
        let is_by_index = |dependency: &&Dependency| dependency.condition == Condition::SameIndex;
        let mut members = BTreeMap::new();
        for array in new.after.iter().filter(is_by_index).map(|dependency| dependency.on) {
            self.has_failure(Dependency { on: array, condition: Condition::Ok })?;
            for lease in array.ids().filter_map(|id| self.lease(id)) {
                let index = lease.job.as_ref().and_then(|job| job.array).map(|(_, index)| index);
                members.extend(index.map(|index| ((array, index), Leases::one(lease.id))));
            }
        }
        // As in Slurm, a job without a counterpart waits for the whole array.
        let weigh = |index: Option<u32>| {
            let own = new.after.iter().map(|dependency| match is_by_index(&dependency) {
                true => {
                    let member = index.and_then(|index| members.get(&(dependency.on, index)));
                    Dependency { on: *member.unwrap_or(&dependency.on), condition: Condition::Ok }
                }
                false => *dependency,
            });
            self.weigh_dependencies(&job, &own.collect::<Vec<_>>())
        };
        match members.is_empty() || new.indexes.is_empty() {
            true => Ok(vec![weigh(None)?]),
            false => new.indexes.iter().map(|&index| weigh(Some(index))).collect(),
        }
    }

    /// What an ended job must wait for if it is requeued. It is refused if that can never be met.
    pub fn dependencies_to_requeue(&self, lease: &Lease, job: &Job) -> Result<Vec<Dependency>, Refusal> {
        let unmet = match job.pending_termination {
            Some(Cause::Unmet(dependency)) => Some(dependency),
            _ => None,
        };
        let (id, after) = (lease.id, [unmet.as_slice(), &job.awaits].concat());
        match self.weigh_dependencies(&Dependent::of(lease, job), &after)? {
            Awaited { unmet: Some(cause), .. } => Err(Refusal::new(
                RefusalKind::Conflict,
                format!("job {id} cannot be requeued, since {cause}; requeue that one first"),
            )),
            awaited => Ok(awaited.open),
        }
    }

    /// Whether some job has yet to be updated for the end of `lease`.
    pub fn has_dependents_to_update(&self, lease: &Lease) -> bool {
        let array = lease.job.as_ref().and_then(|job| job.array).map(|(array, _)| array);
        array.into_iter().chain([Leases::one(lease.id)]).any(|on| {
            AWAITED.into_iter().any(|condition| self.decided.contains_key(&Dependency { on, condition }))
        })
    }

    /// Whether every job of `leases` is live or remembered.
    pub fn knows_all_of(&self, leases: Leases) -> bool {
        self.has_failure(Dependency { on: leases, condition: Condition::Ok }).is_ok()
    }

    /// The jobs that wait for `dependency`, oldest first.
    fn dependents(&self, dependency: Dependency) -> impl Iterator<Item = LeaseId> {
        self.index.dependents.range((dependency, 0)..=(dependency, LeaseId::MAX)).map(|&(_, id)| id)
    }

    /// Notes the dependencies that the end of `ended` has decided.
    pub(crate) fn tell_dependents(&mut self, ended: &Lease, effects: &mut Effects) {
        if self.index.dependents.is_empty() {
            return;
        }
        let array = ended.job.as_ref().and_then(|job| job.array).map(|(array, _)| array);
        for on in array.into_iter().chain([Leases::one(ended.id)]) {
            for condition in AWAITED {
                let dependency = Dependency { on, condition };
                if self.dependents(dependency).next().is_none() {
                    continue;
                }
                let has_failure = self.fails(ended, condition);
                match self.standing_of(dependency, has_failure) {
                    Standing::Open(rest) if rest == dependency => {}
                    _ if self.format() >= PER_USER_FORMAT => {
                        *self.decided.entry(dependency).or_default() |= has_failure;
                    }
                    // The logs of earlier formats have no command that updates a dependent.
                    standing => {
                        for id in self.dependents(dependency).collect::<Vec<_>>() {
                            let edit = |job: &mut Job| update(job, dependency, &standing, false);
                            self.rewrite(self.live[&id].clone(), edit, effects);
                        }
                    }
                }
            }
        }
    }

    /// Notes the dependencies that the start of `started` has met.
    pub(crate) fn tell_dependents_of_start(&mut self, started: &Lease) {
        for on in [submission_of(started), Leases::one(started.id)] {
            let dependency = Dependency { on, condition: Condition::Started };
            if self.dependents(dependency).next().is_some()
                && matches!(self.standing_of(dependency, false), Standing::Met)
            {
                self.decided.entry(dependency).or_default();
            }
        }
    }

    /// A decided dependency, and a job that has yet to be updated for it. The dependencies take turns:
    /// this is the next after `last`, or else the first.
    pub fn next_dependent(&self, last: Option<Dependency>) -> Option<(Dependency, LeaseId)> {
        let mut later =
            self.decided.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let dependency =
            later.next().map(|(next, _)| *next).or(self.decided.get_min().map(|first| first.0))?;
        Some((dependency, self.dependents(dependency).next()?))
    }

    pub(crate) fn update_dependent(&mut self, id: LeaseId, effects: &mut Effects) -> Result<(), Violation> {
        let lease = self.live_lease(id)?;
        let dependent =
            Dependent::of(&lease, lease.job.as_ref().ok_or(Violation::Lease(id, "is not a job"))?);
        let standings = awaited_by(Some(&lease)).iter().filter_map(|&dependency| {
            let standing = self.standing_for(&dependent, dependency, *self.decided.get(&dependency)?);
            Some((dependency, standing, self.end_of_delay(dependent.spec, dependency)))
        });
        let standings: Vec<_> = standings.collect();
        require(!standings.is_empty(), id, "has no dependency that is decided")?;
        let edit = |job: &mut Job| {
            for (dependency, standing, end_of_delay) in &standings {
                update(job, *dependency, standing, true);
                job.begin_unix_ms = job.begin_unix_ms.max(*end_of_delay);
                if job.pending_termination.is_some() || job.awaits.is_empty() {
                    break;
                }
            }
        };
        let lease = self.rewrite(lease, edit, effects);
        if let Some(cause) =
            lease.job.as_ref().and_then(|job| job.pending_termination.clone()).filter(|_| lease.is_queued())
        {
            self.end(lease, cause.outcome(), effects);
        }
        Ok(())
    }

    /// Follows one lease's change. `after` is `None` when the lease is forgotten.
    pub(crate) fn index_dependencies(&mut self, before: Option<&Lease>, after: Option<&Lease>) {
        let Some(lease) = before.or(after) else { return };
        let (old, new) = (awaited_by(before), awaited_by(after));
        if old != new {
            self.index.dependents.extend(new.iter().map(|&dependency| (dependency, lease.id)));
            for &dependency in old.iter().filter(|dependency| !new.contains(dependency)) {
                self.index.dependents.remove(&(dependency, lease.id));
                if self.decided.contains_key(&dependency) && self.dependents(dependency).next().is_none() {
                    self.decided.remove(&dependency);
                }
            }
        }
        let [old, new] = [before, after].map(|lease| {
            lease.filter(|lease| lease.job.is_some() && lease.outcome().is_none())?.request.name.as_ref()
        });
        for (name, change) in [(old, -1), (new, 1)].into_iter().filter(|_| old != new) {
            if let Some(name) = name {
                shift(
                    &mut self.index.namesakes,
                    (lease.user.clone(), name.clone(), submission_of(lease)),
                    change,
                );
            }
        }
        let [old, new] = [before, after].map(|lease| lease.map(has_failed));
        if let Some((array, _)) = lease.job.as_ref().and_then(|job| job.array).filter(|_| old != new) {
            let counts = self.index.arrays.entry(array).or_default();
            counts.known = counts.known + u32::from(new.is_some()) - u32::from(old.is_some());
            counts.failed = counts.failed + u32::from(new == Some(true)) - u32::from(old == Some(true));
            let [was, is] = [before, after].map(|lease| u32::from(lease.is_some_and(was_not_needed)));
            counts.not_needed = counts.not_needed + is - was;
            if counts.known == 0 {
                self.index.arrays.remove(&array);
            }
        }
    }

    /// Whether some job waits for each decided dependency. The leader would never get past one without.
    pub(crate) fn has_dependents_for_all_decided(&self) -> bool {
        self.decided.keys().all(|&dependency| self.dependents(dependency).next().is_some())
    }
}
