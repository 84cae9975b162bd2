//! Jobs that wait for others to end.
//!
//! One job's end can concern any number of others. So the end only notes which dependencies it has
//! decided, and the leader then updates the jobs that have them, a batch's worth at a time.

use std::ops::Bound;
use std::sync::Arc;

use super::leases::require;
use crate::ledger::{Effects, Ledger, Violation};
use crate::model::{
    Cause, Condition, Dependency, Job, Lease, LeaseId, Leases, PER_USER_FORMAT, REQUEUE_FORMAT, Refusal,
    RefusalKind, Standing, Target,
};

/// The jobs of one array that are live or remembered, so that a dependency need not read them all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ArrayCounts {
    known: u32,
    failed: u32,
}

fn has_failed(lease: &Lease) -> bool {
    lease.outcome().is_some_and(|outcome| !outcome.is_ok())
}

fn awaited_by(lease: Option<&Lease>) -> &[Dependency] {
    let job = lease.filter(|lease| lease.outcome().is_none()).and_then(|lease| lease.job.as_ref());
    job.map_or(&[], |job| &job.awaits)
}

/// Replaces one of the job's dependencies with what is left of it. If it can never be met, a job that `may_be_requeued`
/// keeps its other dependencies for that.
fn update(job: &mut Job, dependency: Dependency, standing: &Standing, may_be_requeued: bool) {
    job.awaits.retain(|other| *other != dependency);
    match *standing {
        Standing::Met => {}
        Standing::Open(rest) => job.awaits.push(rest),
        Standing::Never => {
            job.awaits.retain(|_| may_be_requeued);
            job.pending_termination = Some(Cause::Unmet(dependency));
        }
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
        dependency.standing(has_failure, self.live_among(dependency.on).next().is_none())
    }

    /// Whether any of `leases` has ended badly. It is refused if one of them has been forgotten.
    fn has_failure(&self, leases: Leases) -> Result<bool, Refusal> {
        if leases.count == 1 {
            return Ok(has_failed(self.find(leases.first, RefusalKind::NotFound)?));
        }
        match self.index.arrays.get(&leases) {
            Some(counts) if counts.known == leases.count => Ok(counts.failed > 0),
            _ => Err(Refusal::forgotten_array(leases.first)),
        }
    }

    /// Those of a new job's dependencies that are still open, and its pending termination if one never can be met.
    pub(crate) fn weigh_dependencies(
        &self,
        after: &[Dependency],
    ) -> Result<(Vec<Dependency>, Option<Cause>), Refusal> {
        let mut open = Vec::new();
        for &dependency in after {
            match self.standing_of(dependency, self.has_failure(dependency.on)?) {
                Standing::Met => {}
                Standing::Never => {
                    let keeps =
                        |other: &&Dependency| **other != dependency && self.format() >= REQUEUE_FORMAT;
                    return Ok((
                        after.iter().filter(keeps).copied().collect(),
                        Some(Cause::Unmet(dependency)),
                    ));
                }
                Standing::Open(rest) => open.push(rest),
            }
        }
        Ok((open, None))
    }

    /// What an ended job must wait for if it is requeued. It is refused if that can never be met.
    pub fn dependencies_to_requeue(&self, id: LeaseId, job: &Job) -> Result<Vec<Dependency>, Refusal> {
        let unmet = match job.pending_termination {
            Some(Cause::Unmet(dependency)) => Some(dependency),
            _ => None,
        };
        match self.weigh_dependencies(&[unmet.as_slice(), &job.awaits].concat())? {
            (_, Some(cause)) => Err(Refusal::new(
                RefusalKind::Conflict,
                format!("job {id} cannot be requeued, since {cause}; requeue that one first"),
            )),
            (open, None) => Ok(open),
        }
    }

    /// Whether some job has yet to be updated for the end of `lease`.
    pub fn has_dependents_to_update(&self, lease: &Lease) -> bool {
        let array = lease.job.as_ref().and_then(|job| job.array).map(|(array, _)| array);
        array.into_iter().chain([Leases::one(lease.id)]).any(|on| {
            let conditions = [Condition::Ok, Condition::Any, Condition::NotOk];
            conditions.into_iter().any(|condition| self.decided.contains_key(&Dependency { on, condition }))
        })
    }

    /// Whether every job of `leases` is live or remembered.
    pub fn knows_all_of(&self, leases: Leases) -> bool {
        self.has_failure(leases).is_ok()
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
        let has_failure = has_failed(ended);
        let array = ended.job.as_ref().and_then(|job| job.array).map(|(array, _)| array);
        for on in array.into_iter().chain([Leases::one(ended.id)]) {
            for condition in [Condition::Ok, Condition::Any, Condition::NotOk] {
                let dependency = Dependency { on, condition };
                if self.dependents(dependency).next().is_none() {
                    continue;
                }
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
        let standings = awaited_by(Some(&lease)).iter().filter_map(|&dependency| {
            Some((dependency, self.standing_of(dependency, *self.decided.get(&dependency)?)))
        });
        let standings: Vec<_> = standings.collect();
        require(!standings.is_empty(), id, "has no dependency that is decided")?;
        let edit = |job: &mut Job| {
            for (dependency, standing) in &standings {
                update(job, *dependency, standing, true);
                if job.pending_termination.is_some() {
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
        let [old, new] = [before, after].map(|lease| lease.map(has_failed));
        if let Some((array, _)) = lease.job.as_ref().and_then(|job| job.array).filter(|_| old != new) {
            let counts = self.index.arrays.entry(array).or_default();
            counts.known = counts.known + u32::from(new.is_some()) - u32::from(old.is_some());
            counts.failed = counts.failed + u32::from(new == Some(true)) - u32::from(old == Some(true));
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
