//! Squares a ledger with the changes that it lacks: one from a backup, or one that has halted.

use super::leases::require;
use crate::ledger::{Effects, Ledger, Violation};
use crate::model::{
    Attempt, Caller, EndingKind, EventKind, FORMAT, Halt, Lease, NodeName, Outcome, Pause, Recalled, Refusal,
    Restore, SecretHash, Span, State, Time, limits,
};

/// 2026-01-01. A counter that starts at the microseconds since then is above any that has counted
/// less than a million a second, whatever backups it has come through.
const COUNTING_SINCE_UNIX_MS: u64 = 1_767_225_600_000;
const LEASE_IDS_SKIPPED: u64 = 1_000_000;
/// For agents to find the cluster.
const LEAST_WAIT: Span = Span::secs(120);

/// Where the counters of a ledger start that is restored at `unix_ms`.
pub fn counter_floor(unix_ms: u64) -> u64 {
    unix_ms.saturating_sub(COUNTING_SINCE_UNIX_MS).saturating_mul(1_000)
}

impl Ledger {
    /// For the one coordinator `id`, which has `admin` as a new token. Nothing is granted for `wait`.
    pub fn revive(&mut self, unix_ms: u64, wait: Span, id: u64, admin: SecretHash) -> Result<(), Refusal> {
        let effects = &mut Effects::default();
        self.begin_recovery(unix_ms, wait, effects)?;
        (self.format, self.last_coordinator) = (Some(FORMAT), id);
        self.regroup_ended();
        self.abandon_rotation();
        self.add_credential(admin, &Caller::admin(), None, effects)
    }

    /// No holder that is cut off relies on its lease for longer than its grace.
    pub fn safe_recovery_wait(&self) -> Span {
        self.policy.max_grace.max(LEAST_WAIT)
    }

    /// Moves every counter past all that the lost changes can have given, and grants nothing for `wait`.
    pub(crate) fn begin_recovery(
        &mut self,
        unix_ms: u64,
        wait: Span,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let floor = counter_floor(unix_ms);
        let (at_fork, heard, heard_generation) = match &self.halt {
            Some(halt) => (halt.at_fork, halt.heard, halt.heard_generation),
            None => (self.counters(), self.counters(), 0),
        };
        let is_behind = unix_ms < self.unix_ms() || unix_ms <= self.generation().max(heard_generation);
        if is_behind || floor <= self.last_token.max(self.last_stamp).max(heard.token) {
            return Refusal::conflict(
                "this machine's clock is behind the cluster's data, and fencing tokens count on it; set it",
            );
        }
        self.revoke_grants_after(at_fork.token, effects);
        // A cluster that was still recovering knows no more than it did when that began.
        let earlier = self.restore.filter(|earlier| earlier.recovers_at.is_some());
        let last_token = earlier.map_or(at_fork.token, |it| it.last_token.min(at_fork.token));
        let until = self.now() + wait;
        self.restore =
            Some(Restore { unix_ms, last_token, last_lease: at_fork.lease, recovers_at: Some(until) });
        (self.clock.unix_ms, self.last_token, self.last_stamp) = (unix_ms, floor, floor);
        self.last_lease = (self.last_lease.max(heard.lease) / LEASE_IDS_SKIPPED + 2) * LEASE_IDS_SKIPPED;
        (self.halt, self.invitations, self.deliveries) = Default::default();
        for name in self.nodes.clone().keys() {
            // Its jobs are not given up before its agent has had the time to find this cluster.
            self.node_mut(name).session.iter_mut().for_each(|session| session.heard = until);
            self.close(name, effects);
            self.retune(name, effects);
        }
        Ok(())
    }

    /// When its last recovery began, or zero.
    pub fn generation(&self) -> u64 {
        self.restore.map_or(0, |restore| restore.unix_ms)
    }

    /// The last token of the backup that it was restored from.
    pub fn backup_token(&self) -> Option<u64> {
        self.restore.map(|restore| restore.last_token)
    }

    /// While it recovers: until when at least.
    pub fn recovery(&self) -> Option<Time> {
        self.restore?.recovers_at
    }

    /// Why no node is given work, if none is. It follows "the node is".
    pub fn held_back(&self) -> Option<&'static str> {
        self.halt().map(|_| Halt::HELD_BACK).or(self.recovery().map(|_| Restore::HELD_BACK))
    }

    /// Whether the wait is over, and every agent that is in touch has stopped what the ledger does not know.
    pub fn has_recovered(&self) -> bool {
        let is_clear = || {
            self.nodes("")
                .filter_map(|state| state.session.as_ref())
                .all(|it| it.closed.is_none() || it.is_silent)
        };
        self.recovery().is_some_and(|until| {
            self.now() >= until + limits::RECOVERY_PATIENCE || (self.now() >= until && is_clear())
        })
    }

    pub(crate) fn end_recovery(&mut self, effects: &mut Effects) -> Result<(), Refusal> {
        if self.restore.as_mut().and_then(|restore| restore.recovers_at.take()).is_none() {
            return Refusal::conflict("there is no recovery");
        }
        for name in self.nodes.clone().keys() {
            self.restamp(name, effects);
            self.retune(name, effects);
        }
        self.announce(EventKind::Recovered, None, effects);
        Ok(())
    }

    /// Whether `attempt` would change its job. A report repeats them all.
    pub fn is_news(&self, attempt: &Recalled) -> bool {
        let is_lost = self.restore.is_some_and(|it| {
            it.recovers_at.is_some() && attempt.token > it.last_token && attempt.lease <= it.last_lease
        });
        let is_open = |lease: &Lease| {
            lease.job.as_ref().is_some_and(|job| {
                job.pending_termination.is_none() && (job.pause.is_none() || settles(lease, attempt))
            })
        };
        is_lost && self.live.get(&attempt.lease).is_some_and(|lease| is_open(lease))
    }

    pub(crate) fn recall(
        &mut self,
        node: &NodeName,
        attempt: &Recalled,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        require(self.is_news(attempt), attempt.lease, "has nothing to learn from this attempt")?;
        let before = self.live_lease(attempt.lease)?;
        let mut after = Lease::clone(&before);
        let job = after.job.as_mut().expect("only a job has news");
        if settles(&before, attempt) {
            let (number, token, ending) = (job.attempts_over() + 1, attempt.token, attempt.ending.clone());
            job.past.push(Attempt { number, token, nodes: vec![node.clone()], ending, cause: None });
            (job.pause, job.awaits) = (None, Vec::new());
            self.end_as(before, after, Outcome::Succeeded, effects);
            return Ok(());
        }
        job.pause = Some(Pause::InDoubt);
        if let State::Queued { claim, .. } = &mut after.state {
            *claim = None;
        }
        let event = before.is_queued().then(|| EventKind::Paused("it has run since the backup".into()));
        self.store(Some(before), after, event, effects);
        Ok(())
    }
}

/// Of a job on several nodes, one says too little. A failure may have been retried.
fn settles(lease: &Lease, attempt: &Recalled) -> bool {
    attempt.ending.kind == EndingKind::Succeeded && lease.request.shape.nodes == 1 && lease.is_queued()
}
