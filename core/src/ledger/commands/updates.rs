//! The commands that change what a job asks for, and that run it again.

use std::sync::Arc;

use super::leases::require;
use crate::ledger::ranges::request_in_range;
use crate::ledger::{Effects, Ledger, Violation};
use crate::model::{
    Cause, EventKind, GpuTime, Job, JobSpec, JobUpdate, Lease, LeaseId, Leases, Pause, Progress, Request,
    Revival, Shared, Span, State, Time, UserName,
};

fn check_list(jobs: &[LeaseId], request: &Request) -> Result<(), Violation> {
    let first = jobs.first().copied().unwrap_or_default();
    require(!jobs.is_empty() && jobs.is_sorted_by(|a, b| a < b), first, "is in a list that is out of order")?;
    require(request_in_range(request), first, "asks for an amount out of range")
}

fn array_of(lease: &Lease) -> Option<Leases> {
    lease.job.as_ref()?.array.map(|(array, _)| array)
}

/// The jobs of an array go on sharing one spec, which is the `last` that was made.
fn set_throttle(job: &mut Job, throttle: Option<u32>, last: &mut Option<Shared<JobSpec>>) {
    if job.spec.throttle != throttle {
        let spec = JobSpec { throttle, ..JobSpec::clone(&job.spec) };
        job.spec = last.take().filter(|last| **last == spec).unwrap_or_else(|| Shared::new(spec));
        *last = Some(job.spec.clone());
    }
}

/// Whether resources that were set aside for `before` are still rightly so for `after`.
fn keeps_claim(before: &Lease, after: &Lease) -> bool {
    let (old, new) = (&before.request, &after.request);
    let is_longer = new.is_longer_than(old);
    let is_lower =
        new.priority < old.priority || new.nice > old.nice || new.is_unprivileged > old.is_unprivileged;
    // A firm claim may lie within another job's backfill reservation, on the strength of its time limit.
    after.wants_resources()
        && (&old.shape, &old.queue) == (&new.shape, &new.queue)
        && !is_lower
        && !(is_longer && before.claim().is_some())
}

impl Ledger {
    pub(crate) fn update_jobs(&mut self, update: &JobUpdate, effects: &mut Effects) -> Result<(), Violation> {
        check_list(&update.jobs, &update.request)?;
        let checked = update.jobs.iter().map(|&id| {
            let lease = self.live_lease(id)?;
            let shape = &lease.request.shape;
            require(
                lease.job.is_some() && shape.run_as == update.request.shape.run_as,
                id,
                "is not that job",
            )?;
            let stays = *shape == update.request.shape && update.begin_unix_ms.is_none();
            require(lease.is_queued() || stays, id, "cannot change what it holds").map(|()| lease)
        });
        let leases = checked.collect::<Result<Vec<_>, _>>()?;

        let request = Shared::new(update.request.clone());
        let mut last_spec: Option<Shared<JobSpec>> = None;
        for before in leases {
            let mut after = Lease::clone(&before);
            let new_queue = self.rules.queue_of(&before.user, request.queue.as_ref());
            let moves = before.held().is_some() && new_queue.name != self.rules.queue_node_of(&before).name;
            if moves {
                self.record_use_so_far(&mut after, &self.rules, effects);
            }
            after.request = request.clone();
            if moves {
                [&*before, &after].into_iter().for_each(|lease| self.read_meters_of(lease));
            }
            let job = after.job.as_mut().expect("checked to be a job");
            set_throttle(job, update.throttle, &mut last_spec);
            job.change_key = Some(update.key);
            if std::mem::replace(&mut job.begin_unix_ms, update.begin_unix_ms).is_some() {
                job.queued = self.now();
            }
            if !keeps_claim(&before, &after)
                && let State::Queued { claim, .. } = &mut after.state
            {
                *claim = None;
            }
            self.store(Some(before), after, Some(EventKind::Updated), effects);
        }
        Ok(())
    }

    /// The job ages in the queue only from now on.
    pub(crate) fn begin(&mut self, id: LeaseId, effects: &mut Effects) -> Result<(), Violation> {
        let (lease, now) = (self.live_lease(id)?, self.now());
        let begin = lease.job.as_ref().and_then(|job| job.begin_unix_ms);
        require(begin.is_some_and(|begin| begin <= self.unix_ms()), id, "has no begin time that has come")?;
        self.rewrite(lease, |job| (job.begin_unix_ms, job.queued) = (None, now), effects);
        Ok(())
    }

    /// The job that waits for the earliest wall time, and that time.
    pub fn next_begin(&self) -> Option<(u64, LeaseId)> {
        self.index.begins.get_min().copied()
    }

    pub(crate) fn requeue(
        &mut self,
        id: LeaseId,
        by: &UserName,
        key: u64,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let lease = self.live_lease(id)?;
        require(lease.job.is_some() && lease.is_running(), id, "is not a job that runs")?;
        let lease = self.rewrite(lease, |job| job.change_key = Some(key), effects);
        self.give_notice(lease, Cause::RequeuedBy(by.clone()), effects);
        Ok(())
    }

    /// The history has what each job has used so far, so its next row there starts from nothing.
    pub(crate) fn requeue_ended(
        &mut self,
        revival: &Revival,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let Revival { update: JobUpdate { jobs, request, throttle, begin_unix_ms, key }, by, is_held } =
            revival;
        check_list(jobs, request)?;
        let (mut ended, mut renewed) = (Vec::<Arc<Lease>>::new(), Vec::new());
        for &id in jobs {
            let lease = self.ended.get(&id).ok_or(Violation::Lease(id, "has not ended"))?;
            let job = lease.job.as_deref().filter(|job| job.requeue_until_unix_ms.is_some());
            let job = job.ok_or(Violation::Lease(id, "has no program that is kept"))?;
            let is_alike = ended
                .first()
                .is_none_or(|first| first.user == lease.user && array_of(first) == array_of(lease));
            require(is_alike && lease.request.shape.run_as == request.shape.run_as, id, "is not that job")?;
            require(!self.has_dependents_to_update(lease), id, "has dependents that have yet to be updated")?;
            let gpu_times =
                job.charges.iter().flatten().map(|charge| charge.gpu_time).chain(job.earlier_gpu_time);
            renewed.push(Job {
                awaits: self.dependencies_to_requeue(lease, job)?,
                pending_termination: None,
                retries_used: 0,
                queued: self.now(),
                waited: Span(0),
                progress: Progress::default(),
                pause: is_held.then(|| Pause::By(by.clone())),
                faults: 0,
                charges: None,
                is_last_attempt: job.spec.runs_once,
                used: None,
                continuations_used: None,
                requeue_until_unix_ms: None,
                change_key: Some(*key),
                begin_unix_ms: *begin_unix_ms,
                avoid: None,
                restarts: None,
                timeline: None,
                earlier_gpu_time: Some(GpuTime(gpu_times.map(|time| time.0).sum())),
                ..job.clone()
            });
            ended.push(lease.clone());
        }

        // The live jobs take over the programs before the ended ones let go of them.
        renewed.iter().for_each(|job| self.count_blobs(&ended[0].user, &job.spec, 1));
        self.forget_ended(&ended);
        let request = Shared::new(request.clone());
        let event = EventKind::Requeued(Cause::RequeuedBy(by.clone()).to_string().as_str().into());
        let mut last_spec = None;
        for (lease, mut job) in ended.iter().zip(renewed) {
            set_throttle(&mut job, *throttle, &mut last_spec);
            let state = State::Queued { expires: Time::NEVER, claim: None };
            let lease = Lease {
                request: request.clone(),
                job: Some(Box::new(job)),
                ran: None,
                ..lease.with_state(state)
            };
            self.store(None, lease, Some(event.clone()), effects);
        }
        self.recount_array_report(&ended[0]);
        Ok(())
    }
}
