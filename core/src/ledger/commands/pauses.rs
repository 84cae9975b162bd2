//! The commands that keep a job from running, or from running in some place, and that flag a lease.

use std::sync::Arc;

use super::leases::require;
use crate::ledger::ranges::request_in_range;
use crate::ledger::{Effects, Ledger, Violation};
use crate::model::{
    Avoid, Cause, EventKind, GpuNeed, Lease, LeaseId, NodeName, Pause, Span, State, UserName,
};

impl Ledger {
    pub(crate) fn pause(
        &mut self,
        id: LeaseId,
        by: &UserName,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let before = self.live_lease(id)?;
        let (mut after, cause) = (Lease::clone(&before), Cause::PausedBy(by.clone()));
        let job = after.job.as_mut().filter(|job| job.pending_termination.is_none());
        let job = job.ok_or(Violation::Lease(id, "is not a job that can be paused"))?;
        job.pause = Some(Pause::By(by.clone()));
        let mut event = None;
        if let State::Queued { claim, .. } = &mut after.state {
            *claim = None;
            let is_set_aside = before.is_paused() || job.begin_unix_ms.is_some();
            let waited = if is_set_aside { Span(0) } else { self.now() - job.queued };
            job.waited = Span(job.waited.0.saturating_add(waited.0));
            event = Some(EventKind::Paused(cause.to_string().as_str().into()));
        }
        let after = self.store(Some(before), after, event, effects);
        if after.is_running() {
            self.give_notice(after, cause, effects);
        }
        Ok(())
    }

    pub(crate) fn resume(
        &mut self,
        id: LeaseId,
        gpus: Option<GpuNeed>,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let before = self.live_lease(id)?;
        require(gpus.is_none() || before.is_paused(), id, "cannot change what it holds")?;
        let mut after = Lease::clone(&before);
        gpus.into_iter().for_each(|gpus| Arc::make_mut(&mut after.request.0).shape.gpus = gpus);
        require(request_in_range(&after.request), id, "asks for an amount out of range")?;
        let job = after.job.as_mut().filter(|job| job.pause.is_some());
        let job = job.ok_or(Violation::Lease(id, "is not paused"))?;
        job.pause = None;
        if before.is_queued() {
            job.queued = self.now();
        }
        self.store(Some(before), after, Some(EventKind::Resumed), effects);
        Ok(())
    }

    pub(crate) fn forbid_restart(&mut self, id: LeaseId, effects: &mut Effects) -> Result<(), Violation> {
        let lease = self.live_lease(id)?;
        require(lease.job.is_some() && lease.held().is_some(), id, "is not a job that runs")?;
        self.rewrite(lease, |job| job.is_last_attempt = Some(true), effects);
        Ok(())
    }

    pub(crate) fn avoid(
        &mut self,
        id: LeaseId,
        avoid: &Avoid,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let lease = self.live_lease(id)?;
        require(lease.job.is_some(), id, "is not a job")?;
        self.rewrite(lease, |job| job.avoid = Some(Box::new(avoid.clone())), effects);
        Ok(())
    }

    pub(crate) fn expel(
        &mut self,
        id: LeaseId,
        cause: &Cause,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let mut lease = self.live_lease(id)?;
        require(lease.held().is_some(), id, "holds nothing")?;
        require(matches!(cause, Cause::Fault(_) | Cause::Maintenance(_)), id, "is not expelled for that")?;
        if let (Cause::Fault(why), Some(_)) = (cause, &lease.job) {
            lease = self.rewrite(lease, |job| _ = job.progress.fault.get_or_insert(why.clone()), effects);
        }
        if lease.is_running() {
            self.give_notice(lease, cause.clone(), effects);
        }
        Ok(())
    }

    pub(crate) fn flag_idle(
        &mut self,
        id: LeaseId,
        node: &NodeName,
        is_idle: bool,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let flag = |lease: &mut Lease| {
            if let State::Running { grant, .. } = &mut lease.state {
                if is_idle {
                    grant.idle.insert(node.clone())
                } else {
                    grant.idle.remove(node)
                };
            }
        };
        let before = self.live_lease(id)?;
        require(before.is_running() && before.slice_on(node).is_some(), id, "is not running there")?;
        let others =
            before.held().map_or(0, |grant| grant.idle.len() - usize::from(grant.idle.contains(node)));
        // No index depends on the flag of one node, and storing a gang costs as much as it is wide.
        if others + 1 < before.slices().len() {
            drop(before);
            self.live.get_mut(&id).map(Arc::make_mut).into_iter().for_each(flag);
            return Ok(());
        }
        let mut after = Lease::clone(&before);
        flag(&mut after);
        let span = self.policy.devices.idle_after.filter(|_| after.is_idle() && !before.is_idle());
        self.store(Some(before), after, span.map(EventKind::Idle), effects);
        Ok(())
    }
}
