//! Leases and events on their way out.

use super::jobs::job_to;
use super::jobs::recovery::{recovery_to, timeline_to};
use super::mig::instance_to;
use super::request::request_to;
use super::{api, as_float};
use crate::access;
use crate::model::{
    Caller, Cause, Event, EventKind, Isolation, Lease, LeaseView, Outcome, Slice, Span, State, Victim, Why,
    count,
};

pub fn status_of(lease: &Lease) -> api::LeaseStatus {
    match lease.state {
        _ if lease.is_paused() => api::LeaseStatus::Paused,
        State::Queued { .. } => api::LeaseStatus::Queued,
        State::Running { .. } => api::LeaseStatus::Running,
        State::Stopping { .. } => api::LeaseStatus::Stopping,
        State::Ended { .. } => api::LeaseStatus::Ended,
    }
}

pub fn outcome_of(lease: &Lease) -> api::Outcome {
    match lease.outcome() {
        None => api::Outcome::Unspecified,
        Some(Outcome::Released) => api::Outcome::Released,
        Some(Outcome::Cancelled) => api::Outcome::Cancelled,
        Some(Outcome::Expired) => api::Outcome::Expired,
        Some(Outcome::Preempted) => api::Outcome::Preempted,
        Some(Outcome::TimedOut) => api::Outcome::TimedOut,
        Some(Outcome::Succeeded) => api::Outcome::Succeeded,
        Some(Outcome::Failed) => api::Outcome::Failed,
    }
}

/// A lease's message with its private parts. The message can be had only by saying who will read it.
#[derive(Clone)]
pub struct LeaseMessage {
    whole: api::Lease,
    public_reason: Option<String>,
}

impl LeaseMessage {
    /// Of a job that has ended, from the ledger or the history.
    pub fn of_ended(whole: api::Lease) -> LeaseMessage {
        let has_run = whole.job.as_ref().is_some_and(|job| !job.past.is_empty());
        LeaseMessage { public_reason: whole.reason.clone().filter(|_| !has_run), whole }
    }

    pub fn without_slices(mut self) -> LeaseMessage {
        self.whole.slices = Vec::new();
        self
    }

    pub fn for_reader(self, reader: &Caller) -> api::Lease {
        let mut lease = self.whole;
        if let Some(job) = lease.job.as_mut().filter(|_| !access::is_owner_or_admin(reader, &lease.user)) {
            (job.command, job.directory, job.error_message) = (None, None, None);
            job.notify_to.clear();
            job.annotations.clear();
            job.past.iter_mut().for_each(|attempt| attempt.reason.clear());
            let hang = job.recovery.as_mut().and_then(|recovery| recovery.last_hang.as_mut());
            hang.into_iter().flat_map(|hang| &mut hang.ranks).for_each(|rank| rank.frame = None);
            lease.reason = self.public_reason;
        }
        lease
    }
}

pub fn lease_to(
    LeaseView {
        lease,
        now,
        reason,
        is_simulated,
        queue,
        effective_priority,
        open_charge,
        unix_ms,
        spares,
        ..
    }: LeaseView,
) -> LeaseMessage {
    let public_reason = reason.as_ref().map(|reason| reason.public.clone());
    let obstacle = reason.as_ref().and_then(|reason| reason.obstacle);
    let reason = reason.map(|reason| reason.to_string());
    let (grant, job) = (lease.last_grant(), lease.job.as_deref());
    let (timeline, recovery) = (lease.timeline(unix_ms), recovery_to(&lease, &spares, now));
    let mut shown = api::Lease {
        id: lease.id,
        user: lease.user.to_string(),
        request: Some(request_to(&lease.request, lease.grace)),
        status: status_of(&lease).into(),
        outcome: outcome_of(&lease).into(),
        // A job that has only just started has lost nothing.
        goodput: timeline.as_ref().map(|timeline| timeline.goodput().map_or(1.0, as_float)),
        quiet: recovery.as_ref().is_some_and(|recovery| recovery.quiet_since_unix_ms.is_some()),
        job: job.map(|job| api::Job {
            timeline: timeline.as_ref().map(timeline_to),
            recovery: recovery.map(Box::new),
            ..job_to(&lease, job, reason.as_ref(), obstacle, open_charge.as_ref())
        }),
        reason,
        attempt: grant.map_or(job.map_or(0, |job| job.attempts_over()), |grant| grant.attempt),
        token: grant.map(|grant| grant.token),
        slices: grant.iter().flat_map(|grant| &grant.slices).map(slice_to).collect(),
        simulated: is_simulated,
        queue: queue.to_string(),
        effective_priority,
        idle: lease.is_idle(),
        rely_for_ms: None,
        started_unix_ms: grant.and_then(|grant| grant.unix_ms).map(Into::into),
        ended_unix_ms: if let State::Ended { unix_ms, .. } = lease.state { unix_ms } else { None },
        time_left_ms: grant
            .zip(lease.request.time_limit)
            .filter(|_| lease.is_running())
            .map(|(grant, limit)| (grant.at + limit - now).as_millis()),
        expires_in_ms: lease.expires().map(|expires| (expires - now).as_millis()),
        evicted_in_ms: lease.notice().map(|notice| notice.left(now).as_millis()),
        queue_latency_us: match job {
            Some(job) => (grant.is_some() || !job.past.is_empty()).then_some(job.waited.0),
            None => grant.map(|grant| (grant.at - lease.submitted).0),
        },
        run_ms: lease.run_time(now).map(Span::as_millis),
        submitted_unix_ms: lease.submitted_unix_ms,
        gpu_hours: None,
        notice_cause: lease.notice().map(|notice| notice.cause.to_string()),
    };
    shown.sum_gpu_hours();
    match lease.outcome() {
        Some(_) => LeaseMessage::of_ended(shown),
        None => LeaseMessage { whole: shown, public_reason },
    }
}

/// A lease whose TTL this very call has started. No other answer may say how long to rely on it.
pub fn renewed_to(view: LeaseView, reader: &Caller) -> api::Lease {
    api::Lease { rely_for_ms: view.rely_for().map(Span::as_millis), ..lease_to(view).for_reader(reader) }
}

pub fn why_to(why: Why, reader: &Caller) -> api::Explanation {
    let ruled_out = why.ruled_out.into_iter().map(|(constraint, nodes)| api::RuledOut { constraint, nodes });
    api::Explanation {
        lease: Some(lease_to(why.view).for_reader(reader)),
        start_in_ms: why.start_in.map(Span::as_millis),
        start_unix_ms: why.start_in.map(|span| why.unix_ms.saturating_add(span.as_millis())),
        ruled_out: ruled_out.collect(),
        nodes_left: why.nodes_left,
        ahead: why.ahead,
        first_ahead: why.first_ahead,
        changes: why.changes,
    }
}

pub fn victim_to(victim: &Victim) -> api::Preemption {
    api::Preemption {
        id: victim.lease,
        user: victim.user.to_string(),
        queue: victim.queue.to_string(),
        reason: victim.cause.to_string(),
        after_ms: victim.after.as_millis(),
    }
}

pub(super) fn slice_to(slice: &Slice) -> api::Slice {
    let devices = slice.gpus.iter().map(|part| api::Device {
        uuid: part.uuid.to_string(),
        index: part.index,
        memory_mib: part.memory().0,
        fraction: as_float(part.fraction()),
        mps: matches!(part.isolation.as_deref(), Some(Isolation::Mps(_))),
        mig: part.instance().map(instance_to),
    });
    api::Slice {
        node: slice.node.to_string(),
        cpu_milli: slice.cpus.0,
        memory_mib: slice.memory.0,
        devices: devices.collect(),
    }
}

/// All that [`event_kind`] gives.
pub const EVENT_KINDS: &str = "submitted granted claimed gathering displaced claim_lost notice requeued paused resumed \
    updated quiet slow_node hung idle released cancelled expired preempted timed_out succeeded failed nodes_imported node_up node_down \
    node_removed gpu_offline gpu_online node_drained node_resumed node_rebooted sick well policy_set \
    token_created token_revoked invited upgraded halted recovered";

pub fn event_kind(kind: &EventKind) -> &'static str {
    match kind {
        EventKind::Submitted => "submitted",
        EventKind::Granted { .. } => "granted",
        EventKind::Claimed { .. } => "claimed",
        EventKind::Gathering(_) => "gathering",
        EventKind::Displaced { .. } => "displaced",
        EventKind::Notice { cause: Cause::Hung(_), .. } => "hung",
        EventKind::Notice { .. } => "notice",
        EventKind::Ended(outcome) => outcome.as_str(),
        EventKind::NodesImported(_) => "nodes_imported",
        EventKind::PolicySet => "policy_set",
        EventKind::TokenCreated => "token_created",
        EventKind::TokenRevoked => "token_revoked",
        EventKind::Requeued(_) => "requeued",
        EventKind::ClaimLost(_) => "claim_lost",
        EventKind::NodeUp(_) => "node_up",
        EventKind::NodeDown { .. } => "node_down",
        EventKind::NodeRemoved(_) => "node_removed",
        EventKind::Paused(_) => "paused",
        EventKind::Invited(_) => "invited",
        EventKind::Upgraded(_) => "upgraded",
        EventKind::Halted(_) => "halted",
        EventKind::Recovered => "recovered",
        EventKind::Updated => "updated",
        EventKind::Quiet(_) => "quiet",
        EventKind::SlowNode(_) => "slow_node",
        EventKind::Resumed => "resumed",
        EventKind::Idle(_) => "idle",
        EventKind::Upkeep(kind, _) => kind.as_str(),
    }
}

pub fn event_to(index: u64, event: &Event) -> api::Event {
    let detail = match &event.kind {
        EventKind::Granted { token, first_node } => format!("on {first_node}, token {token}"),
        EventKind::Claimed { due_in } => format!("resources due in {due_in}"),
        EventKind::Gathering(nodes) => format!("a backfill reservation on {}", count(nodes, "node")),
        EventKind::Displaced { by } => format!("lease {by} took over its claim"),
        EventKind::Notice { cause, grace } => format!("{cause}; evicted in {grace}"),
        EventKind::NodesImported(nodes) => count(nodes, "node"),
        EventKind::ClaimLost(node) => format!("node {node} cannot meet it"),
        EventKind::NodeDown { node, why } => format!("{node}: {why}"),
        EventKind::Upgraded(format) => format!("to format {format}"),
        EventKind::Halted(witness) => format!("{witness} has seen changes that the ledger lacks"),
        EventKind::Recovered => "grants resume".into(),
        EventKind::Quiet(span) => format!("it has made no progress for {span}"),
        EventKind::SlowNode(node) => format!("its steps take longer on {node} than on its other nodes"),
        EventKind::Idle(span) => format!("for {span}, so it is the first to be preempted"),
        EventKind::Requeued(text)
        | EventKind::Paused(text)
        | EventKind::Invited(text)
        | EventKind::Upkeep(_, text) => text.to_string(),
        EventKind::NodeUp(node) | EventKind::NodeRemoved(node) => node.to_string(),
        EventKind::Submitted | EventKind::Ended(_) | EventKind::Resumed | EventKind::Updated => String::new(),
        EventKind::PolicySet | EventKind::TokenCreated | EventKind::TokenRevoked => String::new(),
    };
    api::Event {
        index,
        unix_ms: event.unix_ms,
        kind: event_kind(&event.kind).into(),
        lease: event.lease,
        user: event.user.as_ref().map(ToString::to_string),
        token: if let EventKind::Granted { token, .. } = event.kind { Some(token) } else { None },
        detail,
    }
}

impl api::LeaseStatus {
    /// `queued`, `running`, `stopping`, `paused` or `ended`.
    pub fn word(self) -> String {
        self.as_str_name().trim_start_matches("LEASE_STATUS_").to_lowercase()
    }
}

impl api::Outcome {
    /// Such as `released` or `timed_out`; `None` until the lease has ended.
    pub fn word(self) -> Option<String> {
        (self != api::Outcome::Unspecified)
            .then(|| self.as_str_name().trim_start_matches("OUTCOME_").to_lowercase())
    }
}

impl api::Lease {
    /// The queue that it counts in.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// Every leased GPU, with the name of its node.
    pub fn devices(&self) -> impl Iterator<Item = (&str, &api::Device)> {
        self.slices.iter().flat_map(|slice| slice.devices.iter().map(|device| (slice.node.as_str(), device)))
    }
}

#[test]
fn the_stack_frames_of_a_hang_are_only_for_its_owner_and_admins() {
    let rank = api::HungRank { frame: Some("secret.py:1".into()), step: Some(7), ..Default::default() };
    let last_hang = Some(api::Hang { ranks: vec![rank], ..Default::default() });
    let recovery = Some(Box::new(api::Recovery { last_hang, ..Default::default() }));
    let job = Some(api::Job { recovery, ..Default::default() });
    let message = LeaseMessage::of_ended(api::Lease { user: "ada".into(), job, ..Default::default() });
    let seen_by = |user: &str, role| {
        let lease = message.clone().for_reader(&Caller { user: user.into(), role, ..Caller::admin() });
        let rank = lease.job.unwrap().recovery.unwrap().last_hang.unwrap().ranks.remove(0);
        (rank.frame.is_some(), rank.step)
    };
    use crate::model::Role::{Admin, User};
    assert_eq!([seen_by("ada", User), seen_by("root", Admin)], [(true, Some(7)); 2]);
    assert_eq!(seen_by("bob", User), (false, Some(7)));
}
