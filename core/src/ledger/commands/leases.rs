//! The commands that change a lease. Each checks everything, then mutates.

use std::num::NonZeroU64;
use std::sync::Arc;

use crate::ledger::ranges::request_in_range;
use crate::ledger::{Effects, Ledger, NodeState, Remembered, Violation};
use crate::model::planted::Bug;
use crate::model::{
    Cause, Event, EventKind, Grant, GrantOrigin, Job, Lease, LeaseId, Notice, Outcome, Request, RequestKey,
    Resources, Shared, Slice, Span, State, Time, UserName,
};

pub(crate) fn require(holds: bool, id: LeaseId, otherwise: &'static str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation::Lease(id, otherwise)) }
}

impl Ledger {
    pub(crate) fn submit(
        &mut self,
        user: &UserName,
        request: Shared<Request>,
        key: Option<RequestKey>,
        job: Option<Job>,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let id = self.last_lease + 1;
        require(request_in_range(&request), id, "asks for an amount out of range")?;
        if let Some(key) = key {
            self.remember(key, Remembered::Lease(id))?;
        }
        self.last_lease = id;
        let mut lease = Lease {
            id,
            user: user.clone(),
            grace: self.grace_for(&request),
            request,
            submitted: self.now(),
            submitted_unix_ms: self.clock.unix_ms,
            state: State::Queued { expires: Time::NEVER, claim: None },
            key,
            job: job.map(Box::new),
            ran: None,
            slice_index: Default::default(),
        };
        lease.state = State::Queued { expires: lease.expiry_from(self.now()), claim: None };
        self.store(None, lease, Some(EventKind::Submitted), effects);
        Ok(())
    }

    /// The request's own, or its class's, or the policy's.
    pub fn grace_for(&self, request: &Request) -> Span {
        request.grace.or_else(|| self.rules.class_of(request)?.grace).unwrap_or(self.policy.default_grace)
    }

    fn remember(&mut self, key: RequestKey, answer: Remembered) -> Result<(), Violation> {
        if self.index.requests.contains_key(&key.id) {
            return Err(Violation::RequestIdTaken);
        }
        self.index.requests.insert(key.id, answer);
        Ok(())
    }

    pub(crate) fn grant(
        &mut self,
        id: LeaseId,
        slices: &[Slice],
        origin: Option<Box<GrantOrigin>>,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let lease = self.live_lease(id)?;
        require(lease.wants_resources(), id, "is not queued")?;
        self.check_slices(&lease, slices, true, |node| self.free(node, Some(id)))?;

        self.last_token += 1;
        let attempt = lease.job.as_ref().map_or(0, |job| job.attempts_over()).saturating_add(1);
        let granted_slices = slices;
        let (token, slices, idle) = (self.last_token, slices.to_vec(), Default::default());
        let former = lease.job.as_ref().and_then(|job| job.past.last()).filter(|_| lease.kept().is_some());
        let token =
            former.filter(|_| Bug::RestartKeepsToken.is_planted()).map_or(token, |former| former.token);
        let first_node = slices[0].node.clone();
        let unix_ms = NonZeroU64::new(self.unix_ms()).filter(|_| self.keeps_charges());
        let grant = Grant { attempt, token, at: self.now(), slices, origin, idle, unix_ms };
        let event = EventKind::Granted { token, first_node };
        let state = State::Running { expires: lease.expiry_from(self.now()), grant };
        let mut after = lease.with_state(state);
        if let Some(job) = &mut after.job {
            job.waited = Span(job.waited.0.saturating_add((self.now() - job.queued).0));
            job.avoid = None;
            self.count_restart(&lease, job, granted_slices);
        }
        let granted = self.store(Some(lease), after, Some(event), effects);
        self.tell_dependents_of_start(&granted);
        Ok(())
    }

    pub(crate) fn renew(&mut self, id: LeaseId) -> Result<(), Violation> {
        let now = self.now();
        let lease = Arc::make_mut(self.live.get_mut(&id).ok_or(Violation::Lease(id, "is not live"))?);
        let (before, renewed) = (lease.deadline(), lease.expiry_from(now));
        if let State::Queued { expires, .. }
        | State::Running { expires, .. }
        | State::Stopping { expires, .. } = &mut lease.state
        {
            *expires = renewed;
        }
        if let (Some(before), Some(after)) = (before, lease.deadline()) {
            self.index.deadlines.remove(&(before, id));
            self.index.deadlines.insert((after, id));
        }
        Ok(())
    }

    pub(crate) fn release(&mut self, id: LeaseId, effects: &mut Effects) -> Result<(), Violation> {
        let lease = self.live_lease(id)?;
        require(lease.job.is_none(), id, "is a job, whose end only its agents can vouch for")?;
        let outcome = if lease.is_queued() { Outcome::Cancelled } else { Outcome::Released };
        self.end(lease, outcome, effects);
        Ok(())
    }

    pub(crate) fn cancel(
        &mut self,
        id: LeaseId,
        by: &UserName,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let lease = self.live_lease(id)?;
        let cause = Cause::CancelledBy(by.clone());
        if let Some(job) = &lease.job {
            require(job.pending_termination.is_none(), id, "is ending already")?;
            self.pending_termination(lease, cause, effects);
        } else {
            require(lease.is_running(), id, "is not running")?;
            self.give_notice(lease, cause, effects);
        }
        Ok(())
    }

    pub(crate) fn timeout(&mut self, id: LeaseId, effects: &mut Effects) -> Result<(), Violation> {
        let lease = self.live_lease(id)?;
        let deadline = lease.deadline();
        require(deadline.is_some_and(|deadline| deadline <= self.now()), id, "is not past a deadline")?;
        let pending_termination = lease.job.as_ref().map(|job| job.pending_termination.clone());
        match lease.notice() {
            None if let Some(Some(cause)) = pending_termination => self.end(lease, cause.outcome(), effects),
            _ if pending_termination == Some(None) && deadline == lease.expires() => {
                self.pending_termination(lease, Cause::Abandoned, effects)
            }
            Some(_) if pending_termination.is_some() => self.write_off(lease, effects),
            Some(notice) if deadline == Some(notice.evict_at) => {
                let outcome = notice.cause.outcome();
                self.end(lease, outcome, effects);
            }
            _ if deadline == lease.expires() => self.end(lease, Outcome::Expired, effects),
            None if lease.kept().is_some() => self.let_go(lease, effects),
            _ if deadline == lease.warning_time() => {
                self.rewrite(lease, |job| job.progress.is_warned = Some(true), effects);
            }
            _ => self.give_notice(lease, Cause::TimeLimit, effects),
        }
        Ok(())
    }

    pub(crate) fn live_lease(&self, id: LeaseId) -> Result<Arc<Lease>, Violation> {
        self.live.get(&id).cloned().ok_or(Violation::Lease(id, "is not live"))
    }

    /// The check behind "a GPU is never given twice".
    pub(crate) fn check_slices(
        &self,
        lease: &Lease,
        slices: &[Slice],
        is_complete: bool,
        room: impl Fn(&NodeState) -> Resources,
    ) -> Result<(), Violation> {
        let (id, shape) = (lease.id, &lease.request.shape);
        require(Slice::are_spread(slices, shape, is_complete), id, "needs one slice on each of its nodes")?;
        slices.iter().try_for_each(|slice| {
            let state = self.node(&slice.node).ok_or(Violation::Lease(id, "is placed on an unknown node"))?;
            require(slice.satisfies(&state.node, shape), id, "is given something else than it asked for")?;
            require(
                state.is_open() && slice.can_run(&state.node, shape),
                id,
                "is placed where it cannot run",
            )?;
            require(room(state).holds(&state.node, slice), id, "does not fit")
        })
    }

    pub(crate) fn give_notice(&mut self, lease: Arc<Lease>, cause: Cause, effects: &mut Effects) {
        let State::Running { expires, grant } = lease.state.clone() else {
            unreachable!("checked to be running")
        };
        let grace = if Bug::EarlyEviction.is_planted() { Span(lease.grace.0 / 4) } else { lease.grace };
        let keeps_resources = self.may_restart_in_place(&lease, Some(&cause)).then_some(true);
        let notice = Notice { cause: cause.clone(), evict_at: self.now() + grace, keeps_resources };
        let event = EventKind::Notice { cause, grace: lease.grace };
        let mut after = lease.with_state(State::Stopping { expires, grant, notice });
        if let Some(job) = after.job.as_mut().filter(|_| self.watches_jobs()) {
            let observed = job.progress.observed.get_or_insert_default();
            observed.noticed_unix_ms = Some(self.unix_ms());
            observed.had_saved = job.progress.checkpoints > 0;
        }
        self.store(Some(lease), after, Some(event), effects);
    }

    pub(crate) fn end(&mut self, lease: Arc<Lease>, outcome: Outcome, effects: &mut Effects) {
        let after = Lease::clone(&lease);
        self.end_as(lease, after, outcome, effects);
    }

    /// `after` is the lease as it is to be remembered, but for its state.
    pub(crate) fn end_as(
        &mut self,
        before: Arc<Lease>,
        mut after: Lease,
        outcome: Outcome,
        effects: &mut Effects,
    ) {
        self.live.remove(&before.id);
        let queue = self.keeps_charges().then(|| self.rules.queue_node_of(&before).name.clone());
        let (grant, notice) = match after.state {
            State::Running { grant, .. } => (Some(grant), None),
            State::Stopping { grant, notice, .. } => (Some(grant), Some(notice)),
            _ => (None, None),
        };
        after.state = State::Ended {
            outcome,
            grant,
            notice,
            queue,
            unix_ms: self.keeps_charges().then(|| self.unix_ms()),
        };
        if let Some(job) = &mut after.job {
            job.requeue_until_unix_ms = self.requeue_deadline(&job.spec, outcome);
        }
        self.count_kept_program(&after, 1);
        after.job.iter().for_each(|job| self.drop_blobs(&after.user, &job.spec));
        let ended = self.store(Some(before), after, Some(EventKind::Ended(outcome)), effects);
        self.record_run_time(&ended);
        self.tell_dependents(&ended, effects);
        self.retain_ended(&ended);
    }

    /// Puts `lease` in the place of `before`, in the tables and in the indexes.
    pub(crate) fn store(
        &mut self,
        before: Option<Arc<Lease>>,
        mut lease: Lease,
        event: Option<EventKind>,
        effects: &mut Effects,
    ) -> Arc<Lease> {
        // It may have been read before its slices were changed.
        lease.slice_index = Default::default();
        // Not before the first calendar state, so that an old log and an old snapshot give one ledger.
        if lease.held().is_none() && self.calendar_state.is_some() {
            lease.ran = before.as_ref().and_then(|before| before.run_time(self.now()));
        }
        if before.as_ref().is_some_and(|before| before.held().is_some()) != lease.held().is_some() {
            self.read_meters_of(before.as_deref().filter(|before| before.held().is_some()).unwrap_or(&lease));
            before.iter().for_each(|before| self.close_charge(before, &mut lease, effects));
        }
        if let Some(before) = &before {
            self.charge_kept_nodes(before, &mut lease, effects);
            self.follow_spares(before, &lease, effects);
            self.unindex_lease(before);
        }
        self.index_lease(&lease);
        self.index_dependencies(before.as_deref(), Some(&lease));
        self.index_footprint(before.as_deref(), &lease);
        let lease = Arc::new(lease);
        let table = if lease.outcome().is_some() { &mut self.ended } else { &mut self.live };
        table.insert(lease.id, lease.clone());
        before.iter().for_each(|before| self.notify_owner(before, &lease));
        for slice in lease.held().filter(|_| lease.job.is_some()).iter().flat_map(|grant| &grant.slices) {
            self.restamp(&slice.node, effects);
        }
        let (unix_ms, user) = (self.clock.unix_ms, Some(lease.user.clone()));
        effects.events.extend(event.map(|kind| Event { unix_ms, kind, lease: Some(lease.id), user }));
        effects.leases.push((before, lease.clone()));
        lease
    }
}
