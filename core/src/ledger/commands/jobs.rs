//! The commands that change a job. Its room stays charged until each of its nodes has said that its
//! processes are gone, or has been given up.

use std::sync::Arc;

use super::leases::require;
use super::restarts::with_diagnosis;
use crate::ledger::footprints::shift;
use crate::ledger::{Effects, Ledger, Violation};
use crate::model::{
    Attempt, Blob, BlobId, Cause, Ending, EndingKind, EventKind, Job, JobSpec, Lease, LeaseId, Leases,
    Notice, Outcome, Part, Pause, Progress, Shared, Span, State, Submission, Time, Timeline, UserName,
    limits,
};

impl Ledger {
    pub(crate) fn submit_jobs(&mut self, new: &Submission, effects: &mut Effects) -> Result<(), Violation> {
        let all = Leases { first: self.last_lease + 1, count: new.indexes.len().max(1) as u32 };
        let is_known = |id: &BlobId| self.blob(id).is_some() || new.blobs.iter().any(|blob| blob.id == *id);
        require(blobs_of(&new.spec).iter().all(is_known), all.first, "lacks its program")?;
        require(new.request.shape.run_as.is_some(), all.first, "has no account to run as")?;
        require(new.indexes.len() <= limits::ARRAY_JOBS, all.first, "is too large an array")?;
        let mut awaited = self.first_dependencies(new, all)?.into_iter();
        let mut job = Job {
            spec: Shared::new(new.spec.clone()),
            array: None,
            awaits: Vec::new(),
            pending_termination: None,
            retries_used: 0,
            queued: self.now(),
            waited: Span(0),
            progress: Progress::default(),
            checkpointed_unix_ms: None,
            past: Vec::new(),
            preemptions: 0,
            reclaims: 0,
            pause: new.is_held.map(|_| Pause::By(new.user.clone())),
            avoid: None,
            faults: 0,
            charges: None,
            is_last_attempt: new.spec.runs_once,
            used: None,
            continuations_used: None,
            begin_unix_ms: new.begin_unix_ms,
            requeue_until_unix_ms: None,
            change_key: None,
            earlier_gpu_time: None,
            length_class: self.length_class_of(new),
            restarts: None,
            timeline: None,
        };
        let request = Shared::new(new.request.clone());
        for at in 0..all.count as usize {
            if let Some(own) = awaited.next() {
                (job.awaits, job.pending_termination) = (own.open, own.unmet);
                job.begin_unix_ms = new.begin_unix_ms.max(own.begin_unix_ms);
            }
            let job = Job { array: new.indexes.get(at).map(|&index| (all, index)), ..job.clone() };
            // Only the first can be refused, and then nothing has changed.
            self.submit(&new.user, request.clone(), new.key.filter(|_| at == 0), Some(job), effects)?;
        }
        for blob in new.blobs.iter().filter(|blob| blobs_of(&new.spec).contains(&blob.id)) {
            self.insert_blob(blob.clone());
        }
        self.count_blobs(&new.user, &new.spec, all.count);
        Ok(())
    }

    pub(crate) fn insert_blob(&mut self, blob: Shared<Blob>) {
        if !self.blobs.contains_key(&blob.id) {
            self.index.blob_bytes += blob.bytes.len();
            self.blobs.insert(blob.id, blob);
        }
    }

    pub(crate) fn count_blobs(&mut self, user: &UserName, spec: &JobSpec, jobs: u32) {
        blobs_of(spec).into_iter().for_each(|id| self.charge_blob(user, id, jobs as i32));
        self.count_blob_users(spec, jobs as i32);
    }

    pub(crate) fn drop_blobs(&mut self, user: &UserName, spec: &JobSpec) {
        blobs_of(spec).into_iter().for_each(|id| self.charge_blob(user, id, -1));
        self.count_blob_users(spec, -1);
    }

    /// A blob leaves the ledger with the last job that needs it.
    pub(crate) fn count_blob_users(&mut self, spec: &JobSpec, jobs: i32) {
        for id in blobs_of(spec) {
            if shift(&mut self.index.blob_users, id, jobs) == 0 {
                self.index.blob_bytes -= self.blobs.remove(&id).map_or(0, |blob| blob.bytes.len());
            }
        }
    }

    /// Makes the job end for `cause`, once it has had its grace.
    pub(crate) fn pending_termination(&mut self, lease: Arc<Lease>, cause: Cause, effects: &mut Effects) {
        let lease = self.rewrite(lease, |job| job.pending_termination = Some(cause.clone()), effects);
        match lease.state {
            State::Queued { .. } => self.end(lease, cause.outcome(), effects),
            State::Running { .. } => self.give_notice(lease, cause, effects),
            _ => {}
        }
    }

    /// Has the agents kill a job now. Its room stays charged until they have done so.
    pub(crate) fn kill(
        &mut self,
        id: LeaseId,
        by: &UserName,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let before = self.live_lease(id)?;
        let (mut after, cause) = (Lease::clone(&before), Cause::KilledBy(by.clone()));
        let job = after.job.as_mut().ok_or(Violation::Lease(id, "is not a job"))?;
        job.pending_termination = Some(cause.clone());
        after.state = match after.state {
            State::Running { expires, grant } => State::Stopping {
                expires,
                grant,
                notice: Notice { cause: cause.clone(), evict_at: self.now(), keeps_resources: None },
            },
            State::Stopping { expires, grant, mut notice } => {
                // One that is overdue stays written off.
                if notice.evict_at != Time::NEVER {
                    notice.evict_at = notice.evict_at.min(self.now());
                }
                State::Stopping { expires, grant, notice }
            }
            State::Queued { .. } | State::Ended { .. } => return Err(Violation::Lease(id, "holds nothing")),
        };
        self.store(Some(before), after, Some(EventKind::Notice { cause, grace: Span(0) }), effects);
        Ok(())
    }

    /// Stops counting on the room of a job that should long have gone, so that its claimants look elsewhere.
    pub(crate) fn write_off(&mut self, before: Arc<Lease>, effects: &mut Effects) {
        before.slices().iter().for_each(|slice| self.drop_claims(&slice.node, effects));
        let mut after = Lease::clone(&before);
        if let State::Stopping { notice, .. } = &mut after.state {
            notice.evict_at = Time::NEVER;
        }
        self.store(Some(before), after, None, effects);
    }

    /// Changes a job without an event.
    pub(crate) fn rewrite(
        &mut self,
        before: Arc<Lease>,
        edit: impl FnOnce(&mut Job),
        effects: &mut Effects,
    ) -> Arc<Lease> {
        let mut after = Lease::clone(&before);
        if let Some(job) = &mut after.job {
            edit(job);
        }
        self.store(Some(before), after, None, effects)
    }

    /// For what no index of leases depends on, so that the cost does not grow with the job's nodes.
    fn progress_of(&mut self, part: &Part) -> Result<&mut Job, Violation> {
        let is_at_work = |lease: &Arc<Lease>| lease.token_on(&part.node) == Some(part.token);
        require(self.live.get(&part.lease).is_some_and(is_at_work), part.lease, "is not at work there")?;
        let lease = Arc::make_mut(self.live.get_mut(&part.lease).expect("just found"));
        Ok(lease.job.as_deref_mut().expect("only a job is at work"))
    }

    pub(crate) fn checkpointed(&mut self, part: &Part, count: u64) -> Result<(), Violation> {
        let unix_ms = self.clock.unix_ms;
        let job = self.progress_of(part)?;
        (job.progress.checkpoints, job.checkpointed_unix_ms) = (count, Some(unix_ms));
        Ok(())
    }

    pub(crate) fn finish(
        &mut self,
        part: &Part,
        ending: &Ending,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let grant =
            self.live.get(&part.lease).and_then(|lease| lease.held()).filter(|_| self.keeps_charges());
        let ran = grant.map(|grant| ending.ran.unwrap_or(self.now() - grant.at));
        let before = self.live.get(&part.lease);
        let is_command = before.is_some_and(|lease| lease.command_node() == Some(&part.node));
        // A node that is only held matters only if it fails while the command runs.
        let is_irrelevant = before.is_some_and(|lease| {
            lease.only_holds(&part.node) && (lease.is_command_over() || ending.kind == EndingKind::Succeeded)
        });
        // A job that requeues itself may exit before the notice reaches it, and must still run again.
        let is_requeued = before
            .and_then(|lease| lease.notice())
            .is_some_and(|notice| matches!(notice.cause, Cause::RequeuedBy(_)));
        // The work on a node that was lost has ended when the node was last heard.
        let lost_unix_ms = grant
            .filter(|_| ending.kind == EndingKind::Lost && before.is_some_and(|lease| lease.is_running()))
            .and_then(|grant| Some(grant.unix_ms?.get().saturating_add(ending.ran?.as_millis())));
        let job = self.progress_of(part)?;
        if lost_unix_ms.is_some() && !is_irrelevant {
            job.progress.observed.get_or_insert_default().stalled_unix_ms = lost_unix_ms;
        }
        if let Some(used) = &ending.used {
            job.used = Some(Box::new(used.with(job.used.as_deref().copied().unwrap_or_default())));
        }
        let progress = &mut job.progress;
        progress.ran = progress.ran.max(ran);
        progress.gone.insert(part.node.clone());
        progress.was_noticed |= is_requeued || (ending.was_noticed && !is_irrelevant);
        if !is_irrelevant && progress.ending.as_ref().is_none_or(|first| first.kind < ending.kind) {
            progress.ending = Some(Ending { used: None, ..ending.clone() });
        }
        let gone = progress.gone.len();
        self.restamp(&part.node, effects);

        let lease = self.live[&part.lease].clone();
        if gone == lease.slices().len() {
            self.conclude(lease, effects);
            return Ok(());
        }
        if is_command {
            lease.slices()[1..].iter().for_each(|slice| self.restamp(&slice.node, effects));
        }
        let is_own_end = is_command && ending.kind < EndingKind::Lost;
        if ending.kind != EndingKind::Succeeded && !is_own_end && !is_irrelevant && lease.is_running() {
            self.give_notice(lease, Cause::FailedOn(part.node.clone()), effects);
        }
        Ok(())
    }

    /// Ends or requeues a job whose attempt is over on every node.
    fn conclude(&mut self, before: Arc<Lease>, effects: &mut Effects) {
        let (Some(mut job), Some(grant)) = (before.job.clone(), before.held()) else { return };
        let Some(ending) = job.progress.ending.clone() else { return };
        let cause = before.notice().map(|notice| notice.cause.clone());
        let is_short = self.now() - grant.at < limits::SHORT_ATTEMPT;
        job.faults = if job.progress.fault.is_some() && is_short { job.faults.saturating_add(1) } else { 0 };
        let has_failed = ending.kind == EndingKind::Failed || matches!(cause, Some(Cause::Hung(_)));
        if before.is_watched() && self.watches_jobs() {
            self.count_short_attempt(&mut job, grant, has_failed);
        }
        let (outcome, uses_retry) = job.verdict(&ending, cause.as_ref());
        if let Some(granted) = grant.unix_ms.filter(|_| self.watches_jobs()) {
            job.timeline =
                Timeline::after_attempt(&job, granted.get(), self.unix_ms(), outcome).map(Box::new);
        }
        let cause = cause.map(|cause| with_diagnosis(cause, &job, grant.attempt));
        let cause = cause.filter(|cause| job.progress.was_noticed || matches!(cause, Cause::FailedOn(_)));
        if outcome.is_none() && cause == Some(Cause::TimeLimit) {
            *job.continuations_used.get_or_insert(0) += 1;
        }
        let fault = job.progress.fault.clone().filter(|_| outcome.is_none_or(|it| it == Outcome::Failed));
        let cause = fault.map(Cause::Fault).or(cause);
        if ending.kind == EndingKind::OverLease {
            job.pause.get_or_insert(Pause::OverLease);
        }
        // Not before the first calendar state, so that an old log and an old snapshot give one ledger.
        let was_preempted = cause.as_ref().is_some_and(Cause::is_preemption);
        job.preemptions =
            job.preemptions.saturating_add(u32::from(was_preempted && self.calendar_state.is_some()));
        let nodes = grant.slices.iter().map(|slice| slice.node.clone()).collect();
        let attempt = Attempt { number: grant.attempt, token: grant.token, nodes, ending, cause };
        let why = attempt.to_string().as_str().into();
        let event = if job.pause.is_some() { EventKind::Paused(why) } else { EventKind::Requeued(why) };
        let kept = (limits::PAST_NODES / grant.slices.len()).clamp(1, limits::PAST_ATTEMPTS);
        job.past.push(attempt);
        job.past.drain(..job.past.len().saturating_sub(kept));
        job.retries_used += u32::from(uses_retry);
        if outcome.is_none() {
            let was_free = has_failed && job.fails_for_free();
            self.carry_over(&mut job, grant, was_free);
        }
        let claim = self.nodes_to_keep(&before).filter(|_| job.is_ready() && job.is_last_attempt.is_none());
        (job.progress, job.queued) = (Progress::default(), self.now());

        let after = Lease { job: Some(job), ..Lease::clone(&before) };
        match outcome {
            Some(outcome) => self.end_as(before, after, outcome, effects),
            None => {
                let expires = before.expires().unwrap_or(Time::NEVER);
                let after = Lease { state: State::Queued { expires, claim }, ..after };
                self.store(Some(before), after, Some(event), effects);
            }
        }
    }

    /// How many jobs of a throttled array hold or claim room.
    pub fn active_in(&self, array: LeaseId) -> u32 {
        self.index.active.get(&array).copied().unwrap_or(0)
    }

    pub fn blob(&self, id: &BlobId) -> Option<&[u8]> {
        self.blobs.get(id).map(|blob| blob.bytes.as_slice())
    }

    /// The program and the environment of `spec`, as far as the ledger has them.
    pub fn blobs_for(&self, spec: &JobSpec) -> Vec<Shared<Blob>> {
        blobs_of(spec).iter().filter_map(|id| self.blobs.get(id).cloned()).collect()
    }

    /// Without what is kept for ended jobs, which has a bound of its own and must not keep out new jobs.
    pub fn blob_bytes(&self) -> usize {
        self.index.blob_bytes.saturating_sub(self.index.kept_programs.bytes)
    }
}

pub(crate) fn blobs_of(spec: &JobSpec) -> Vec<BlobId> {
    [spec.program, spec.environment].into_iter().chain(spec.snapshot).collect()
}
