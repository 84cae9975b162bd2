//! What lets a job restart in place: the nodes that it keeps between two attempts, and the leader's notes on it.
//!
//! The kept nodes are a claim that is due at once, so the rule that no node is over-committed keeps others off them.
//! Under notice such a job is not on the timeline as leaving, so nobody can claim its resources beforehand.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::leases::require;
use crate::ledger::{Effects, Ledger, Violation};
use crate::model::planted::Bug;
use crate::model::{
    Avoid, Cause, Claim, EndingKind, EventKind, Grant, Hang, Job, Kept, Lease, LeaseId, NodeName,
    Observation, RESTART_FORMAT, Shared, Slice, Span, State, Text, Time, limits,
};

/// The nodes of the job's last attempt.
pub(crate) fn former_nodes(lease: &Lease) -> BTreeSet<&NodeName> {
    lease.job.iter().flat_map(|job| job.past.last()).flat_map(|attempt| &attempt.nodes).collect()
}

fn to_seconds(span: Span) -> Span {
    Span::secs(span.as_millis().div_ceil(1_000))
}

impl Ledger {
    pub fn watches_jobs(&self) -> bool {
        self.format() >= RESTART_FORMAT
    }

    /// The jobs that keep nodes between two attempts.
    pub fn keeping_nodes(&self) -> impl Iterator<Item = LeaseId> {
        self.index.keeping.iter().copied()
    }

    /// Whether a running job that is stopped for `cause`, or ends without a notice, may keep its nodes.
    pub fn may_restart_in_place(&self, lease: &Lease, cause: Option<&Cause>) -> bool {
        let (Some(job), Some(grant)) = (&lease.job, lease.held()) else { return false };
        let has_borrowed = grant.origin.as_ref().is_some_and(|origin| !origin.lenders.is_empty())
            || job.restarts.as_ref().is_some_and(|restarts| restarts.has_backfilled);
        // Otherwise failing just before the time limit would keep the nodes from the queue for ever.
        let held = job.restarts.as_ref().map_or(0, |it| it.held.0).saturating_add((self.now() - grant.at).0);
        self.watches_jobs()
            && self.policy.recovery().hold.0 > 0
            && (grant.slices.len() > 1 || matches!(cause, Some(Cause::Hung(_))))
            && cause.is_none_or(Cause::allows_restart_in_place)
            && job.is_ready()
            && job.is_last_attempt.is_none()
            && !has_borrowed
            && lease.request.time_limit.is_none_or(|limit| held < limit.0)
    }

    /// What a job keeps of the attempt that is over on every node, if it is to run again.
    pub(super) fn nodes_to_keep(&self, lease: &Lease) -> Option<Claim> {
        let (job, grant) = (lease.job.as_ref()?, lease.held()?);
        let keeps = match lease.notice() {
            Some(notice) => notice.keeps_resources.is_some() && job.is_ready(),
            None => self.may_restart_in_place(lease, None),
        };
        let was_lost = job.progress.ending.as_ref().is_some_and(|ending| ending.kind == EndingKind::Lost);
        let lost_on = job.avoid.as_ref().filter(|_| was_lost).map(|avoid| &avoid.node);
        let is_sound = |slice: &&Slice| {
            let state =
                self.node(&slice.node).filter(|state| state.is_open() && lost_on != Some(&slice.node));
            state.is_some_and(|state| slice.can_run(&state.node, &lease.request.shape))
        };
        let slices: Vec<_> = grant.slices.iter().filter(is_sound).cloned().collect();
        let hold = self.policy.recovery().hold;
        let until = if Bug::KeepNodesForEver.is_planted() { Time(u64::MAX - 1) } else { self.now() + hold };
        let kept = Some(Kept { until, charged: self.now() });
        (keeps && !slices.is_empty() && !Bug::LetWaiterIn.is_planted()).then_some(Claim {
            slices,
            due: Time(0),
            is_backfill_reservation: false,
            bound: None,
            kept,
        })
    }

    /// Before the verdict on a watched job's attempt.
    pub(super) fn count_short_attempt(&self, job: &mut Job, grant: &Grant, has_failed: bool) {
        let restarts = job.restarts.get_or_insert_default();
        let is_short = self.now() - grant.at < limits::SHORT_ATTEMPT;
        restarts.short_attempts =
            if is_short { restarts.short_attempts.saturating_add(has_failed.into()) } else { 0 };
    }

    /// After the verdict: progress gives the job its retries back.
    pub(super) fn carry_over(&self, job: &mut Job, grant: &Grant, was_free: bool) {
        let (has_advanced, observed) = (job.has_advanced(), job.observed().cloned().unwrap_or_default());
        let pause = job.repeated_pause();
        let Some(restarts) = &mut job.restarts else { return };
        restarts.free += u32::from(was_free);
        restarts.is_excused = !has_advanced && (restarts.is_excused || observed.is_excused);
        restarts.longest_pause = restarts.longest_pause.max(pause.unwrap_or_default());
        restarts.best_step = restarts.best_step.max(observed.step);
        restarts.held = Span(restarts.held.0.saturating_add((self.now() - grant.at).0));
        if has_advanced && restarts.free < limits::FREE_RESTARTS {
            job.retries_used = 0;
        }
    }

    /// As `lease` is granted `slices`.
    pub(super) fn count_restart(&self, lease: &Lease, job: &mut Job, slices: &[Slice]) {
        if lease.kept().is_none() {
            if lease.is_watched() && self.watches_jobs() {
                let restarts = job.restarts.get_or_insert_default();
                (restarts.held, restarts.has_backfilled) = (Span(0), self.is_backfill(lease, slices));
            }
            return;
        }
        let restarts = job.restarts.get_or_insert_default();
        let former = former_nodes(lease);
        let replaced = slices.iter().filter(|slice| !former.contains(&slice.node)).count();
        restarts.in_place = restarts.in_place.saturating_add(1);
        restarts.replaced_nodes = restarts.replaced_nodes.saturating_add(replaced as u32);
    }

    /// Whether a job that `lease` does not outrank counts on having some of `slices` back at its time limit.
    fn is_backfill(&self, lease: &Lease, slices: &[Slice]) -> bool {
        let priority = self.rules.effective_priority_of(lease);
        let nodes = slices.iter().filter_map(|slice| self.node(&slice.node));
        let mut waiters = nodes.flat_map(|state| self.backfills(state)).filter(|other| other.id != lease.id);
        lease.request.time_limit.is_some()
            && waiters.any(|other| {
                other.backfill_reservation().is_some_and(|claim| claim.due != Time::NEVER)
                    && self.rules.effective_priority_of(other) >= priority
            })
    }

    /// The job has waited for a replacement for long enough, and queues.
    pub(super) fn let_go(&mut self, lease: Arc<Lease>, effects: &mut Effects) {
        let expires = lease.expires().unwrap_or(Time::NEVER);
        let why = format!("it got no replacement in time, and has let go of {}", {
            crate::model::count(lease.slices().len(), "node")
        });
        let after = lease.with_state(State::Queued { expires, claim: None });
        self.store(Some(lease), after, Some(EventKind::Requeued(why.as_str().into())), effects);
    }

    pub(crate) fn observe(
        &mut self,
        id: LeaseId,
        observation: &Observation,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let before = self.live_lease(id)?;
        let grant = before.held().filter(|_| before.is_watched());
        let attempt = grant.ok_or(Violation::Lease(id, "is not a watched job at work"))?.attempt;
        match observation {
            Observation::Hung(_) => {
                let has_limit = before.job.as_ref().is_some_and(|job| job.spec.stall.is_some());
                require(before.is_running() && has_limit, id, "is not running under a stall limit")?;
            }
            Observation::Evidence(node, ranks) => {
                let fits = before.slice_on(node).is_some() && ranks.len() <= limits::RANKS_PER_NODE;
                require(fits, id, "has no such ranks")?;
            }
            _ => {}
        }
        let (now, unix_ms) = (self.now(), self.unix_ms());
        let ago = |span: Span| unix_ms.saturating_sub(span.as_millis());
        let note = |job: &mut Job| {
            let observed = job.progress.observed.get_or_insert_default();
            let restarts = job.restarts.get_or_insert_default();
            match observation.clone() {
                Observation::Startup(span) => observed.startup = Some(span),
                Observation::Steps { last, longest_pause } => {
                    observed.step = observed.step.max(Some(last));
                    restarts.longest_pause = restarts.longest_pause.max(longest_pause);
                }
                Observation::Quiet(span) => observed.quiet_since_unix_ms = span.map(ago),
                Observation::Slow(slow_node) => observed.slow_node = slow_node,
                Observation::Hung(span) => {
                    observed.stalled_unix_ms = Some(ago(span));
                    restarts.hangs = restarts.hangs.saturating_add(1);
                }
                Observation::Evidence(node, ranks) => _ = observed.evidence.insert(node, ranks),
                Observation::Diagnosis(diagnosis) => {
                    let evidence = std::mem::take(&mut observed.evidence);
                    restarts.last_hang = Some(Shared::new(Hang::new(attempt, diagnosis, &evidence)));
                }
                Observation::Blame { node, avoid_until } => {
                    restarts.avoided.retain(|avoid| avoid.until > now);
                    if let Some(until) = avoid_until {
                        observed.is_excused = !restarts.is_excused;
                        restarts.avoided.push(Avoid { node: node.clone(), gpus: Vec::new(), until });
                    }
                    restarts.blamed.push((node, now));
                    restarts.blamed.drain(..restarts.blamed.len().saturating_sub(limits::BLAMED_NODES));
                    restarts.avoided.drain(..restarts.avoided.len().saturating_sub(limits::EXCLUDED_NODES));
                }
            }
        };
        let event = match observation {
            Observation::Quiet(Some(span)) => Some(EventKind::Quiet(to_seconds(*span))),
            Observation::Slow(Some(slow)) => Some(EventKind::SlowNode(slow.node.clone())),
            Observation::Quiet(None) | Observation::Slow(None) | Observation::Blame { .. } => None,
            Observation::Hung(span) => {
                let lease = self.rewrite(before, note, effects);
                let why = format!("it made no progress for {}", to_seconds(*span));
                self.give_notice(lease, Cause::Hung(why.as_str().into()), effects);
                return Ok(());
            }
            // No index and no node depends on these, and storing a gang costs as much as it is wide.
            Observation::Startup(_)
            | Observation::Steps { .. }
            | Observation::Evidence(..)
            | Observation::Diagnosis(_) => {
                drop(before);
                self.live.get_mut(&id).and_then(|it| Arc::make_mut(it).job.as_deref_mut()).map(note);
                return Ok(());
            }
        };
        let mut after = Lease::clone(&before);
        after.job.as_deref_mut().map(note);
        self.store(Some(before), after, event, effects);
        Ok(())
    }
}

/// Adds to the cause of a hang what its evidence has shown.
pub(super) fn with_diagnosis(cause: Cause, job: &Job, attempt: u32) -> Cause {
    match (cause, job.diagnosis_of(attempt)) {
        (Cause::Hung(why), Some(diagnosis)) => {
            Cause::Hung(Text::clip(&format!("{why}; {}", diagnosis.summary)))
        }
        (cause, _) => cause,
    }
}
