//! What agents and the cluster say to each other.

pub(super) mod activity;

use prost::Message;

use self::activity::{activity_from, monitoring_to};
use super::fleet::{hardware_from, identifier};
use super::jobs::on_lost_to;
use super::leases::slice_to;
use super::maintenance::{findings_from, treatments_to};
use super::{api, as_float, names_to, term, within};
use crate::model::{
    Agent, AttemptIdentity, Cause, Ending, EndingKind, Heard, Invalid, Job, Killed, Lease, Node, NodeName,
    OnLost, Recalled, Report, Session, Span, Text, UserName, Want, limits,
};

/// Below the range from which Linux picks ports for outgoing connections.
const JOB_PORTS: std::ops::Range<u64> = 20_000..32_000;
/// What an agent that cannot hold a node for steps runs in place of the job's command.
const TOO_OLD: &str = "echo 'gpulease: a job with steps needs a newer agent on this node' >&2; exit 1";

pub fn report_from(call: &api::ReportRequest) -> Result<Report, Invalid> {
    // A node may have a full set of stale attempts beside those that are wanted.
    within("the number of attempts", call.attempts.len(), 0, 2 * limits::JOBS_PER_NODE)?;
    let name: NodeName = identifier("node name", &call.node)?;
    let node = call.hardware.as_ref().map(hardware_from).transpose()?;
    if node.as_ref().is_some_and(|node| node.name != name) {
        return Err(Invalid::new("hardware", "is that of another node"));
    }
    let (mut running, mut ended) = (Vec::new(), Vec::new());
    for attempt in &call.attempts {
        match &attempt.ending {
            None => running.push((attempt.token, attempt.checkpoints)),
            Some(ending) => ended.push((attempt.token, attempt.checkpoints, ending_from(ending)?)),
        }
    }
    let agent = Agent { id: call.agent, run: call.run, ttl: term("ttl", call.ttl_ms)?, boot: call.boot };
    let problem = call.problem.as_deref().map(Text::clip);
    let findings = call.findings.as_ref().map(|sent| findings_from(&name, sent)).transpose()?;
    let idle =
        call.attempts.iter().filter(|it| it.idle_ms > 0).map(|it| (it.token, Span::millis(it.idle_ms)));
    let xids = call.attempts.iter().filter_map(|it| Some((it.token, it.xid?))).collect();
    within("the number of recalled attempts", call.recalled.len(), 0, limits::KEPT_ATTEMPTS)?;
    let recalled = call.recalled.iter().map(|it| {
        let ending = ending_from(&api::Ending { code: Some(it.code), ..api::Ending::default() })?;
        Ok(Recalled { lease: it.id, token: it.token, ending })
    });
    let identities =
        call.attempts.iter().filter_map(|it| Some((it.token, identity_from(it.identity.as_ref()?))));
    let activity = call.attempts.iter().filter_map(|attempt| {
        Some(activity_from(attempt.activity.as_ref()?).map(|activity| (attempt.token, activity)))
    });
    Ok(Report {
        identities: identities.collect(),
        killed: call.attempts.iter().filter(|it| it.is_killed).map(|it| it.token).collect(),
        is_shutting_down: call.is_shutting_down,
        recalled: recalled.collect::<Result<_, Invalid>>()?,
        name,
        agent,
        node,
        stamp: call.stamp,
        running,
        ended,
        problem,
        findings,
        idle: idle.collect(),
        activity: activity.collect::<Result<_, Invalid>>()?,
        xids,
    })
}

pub fn identity_from(identity: &api::AttemptIdentity) -> AttemptIdentity {
    AttemptIdentity {
        job: identity.id,
        run_as: UserName::clip_to(&identity.run_as, limits::NAME_BYTES),
        attempt: Some(identity.attempt).filter(|&attempt| attempt > 0),
        submitted_unix_ms: Some(identity.submitted_unix_ms).filter(|&time| time > 0),
    }
}

pub fn identity_to(identity: &AttemptIdentity) -> api::AttemptIdentity {
    api::AttemptIdentity {
        id: identity.job,
        run_as: identity.run_as.to_string(),
        attempt: identity.attempt.unwrap_or(0),
        submitted_unix_ms: identity.submitted_unix_ms.unwrap_or(0),
    }
}

pub fn identity_of_launch(launch: &api::Launch) -> AttemptIdentity {
    let api::Launch { id, attempt, submitted_unix_ms, .. } = *launch;
    identity_from(&api::AttemptIdentity { id, run_as: launch.run_as.clone(), attempt, submitted_unix_ms })
}

fn ending_from(ending: &api::Ending) -> Result<Ending, Invalid> {
    let code = ending.code.map(|code| within("code", code, 0, 255)).transpose()?.map(|code| code as u8);
    let kind = match ending.kind() {
        api::ending::Kind::Exited if code == Some(0) => EndingKind::Succeeded,
        api::ending::Kind::Exited => EndingKind::Failed,
        api::ending::Kind::NotStarted => EndingKind::NotStarted,
        api::ending::Kind::Lost => EndingKind::Lost,
        api::ending::Kind::OverLease => EndingKind::OverLease,
    };
    Ok(Ending {
        kind,
        code,
        message: ending.message.as_deref().map(Text::clip),
        was_noticed: ending.was_noticed,
        killed: ending
            .was_out_of_memory
            .then_some(Killed::OutOfMemory)
            .or(ending.was_killed.then_some(Killed::Signal)),
        ran: ending.ran_ms.map(Span::millis),
        used: ending.used.as_ref().map(|used| Box::new(super::jobs::used_from(used))),
    })
}

pub fn heard_to(heard: Heard) -> api::ReportResponse {
    api::ReportResponse {
        treatments: treatments_to(&heard.chores),
        reboot: heard.chores.reboot,
        enable_mig: names_to(&heard.chores.enable_mig),
        idle_utilization: heard.idle_utilization.map(as_float),
        stamp: heard.stamp,
        renewed: heard.renewed,
        objection: heard.objection,
        is_closed: heard.is_closed,
        ..Default::default()
    }
}

/// Only what the reconciler needs.
pub fn heard_from(heard: api::ReportResponse) -> Heard {
    Heard {
        stamp: heard.stamp,
        renewed: heard.renewed,
        objection: heard.objection,
        is_closed: heard.is_closed,
        ..Heard::default()
    }
}

pub fn wanted_to(lease: &Lease, job: &Job, token: u64) -> api::Wanted {
    let freezes = job.spec.on_lost == OnLost::Freeze;
    api::Wanted {
        identity: lease.held().map(|grant| identity_to(&AttemptIdentity::of(lease, grant.attempt))),
        freezes,
        token,
        ttl_ms: lease.request.ttl.as_millis(),
        on_lost: on_lost_to(if freezes { OnLost::Fence } else { job.spec.on_lost }).into(),
        notice: lease.notice().map(|notice| notice.cause.to_string()),
        is_warned: job.progress.is_warned.is_some(),
        is_timed_out: lease.notice().is_some_and(|notice| notice.cause == Cause::TimeLimit),
        is_hung: lease.notice().is_some_and(|notice| matches!(notice.cause, Cause::Hung(_))),
        kill: job.is_killed(),
        is_released: lease.is_command_over(),
        launch: None,
    }
}

pub fn want_from(wanted: &api::Wanted) -> Want {
    let on_lost = match wanted.on_lost() {
        api::OnLost::Unspecified | api::OnLost::Requeue => OnLost::Requeue,
        api::OnLost::Wait => OnLost::Wait,
        api::OnLost::Fence if !wanted.freezes => OnLost::Fence,
        api::OnLost::Fence | api::OnLost::Freeze => OnLost::Freeze,
    };
    Want {
        ttl: Span::millis(wanted.ttl_ms),
        on_lost,
        has_notice: wanted.notice.is_some(),
        is_killed: wanted.kill,
    }
}

/// `first` is the job's first node, and `blobs` are its program and environment.
pub fn launch_to(
    lease: &Lease,
    node: &NodeName,
    first: (&Node, &Session),
    blobs: [&[u8]; 2],
) -> Option<api::Launch> {
    let (job, grant) = (lease.job.as_ref()?, lease.held()?);
    let rank = grant.slices.iter().position(|slice| slice.node == *node)?;
    // Two ports for each token, from a start that differs between agents on one machine.
    let pair = first.1.agent.id.wrapping_add(grant.token) % ((JOB_PORTS.end - JOB_PORTS.start) / 2);
    // Every agent that knows snapshots knows steps too.
    let held_program = (lease.only_holds(node) && job.spec.snapshot.is_none()).then(|| blobs[0].to_vec());
    let too_old =
        || api::Program { command: ["/bin/sh", "-c", TOO_OLD].map(Into::into).into(), ..Default::default() };
    Some(api::Launch {
        id: lease.id,
        attempt: grant.attempt,
        submitted_unix_ms: lease.submitted_unix_ms,
        token: grant.token,
        array: job.array.map(|(array, _)| array.first),
        array_index: job.array.map(|(_, index)| index),
        run_as: lease.request.shape.run_as.as_ref()?.to_string(),
        is_by_admin: job.spec.is_by_admin,
        is_attached: job.spec.is_attached,
        grace_ms: lease.grace.as_millis(),
        program: if held_program.is_some() { too_old().encode_to_vec() } else { blobs[0].into() },
        held_program,
        scratch_key: (lease.command_node().is_some() && grant.slices.len() > 1)
            .then(|| super::hash_secret(&format!("{} {}", first.1.agent.id, grant.token)).id()),
        environment: blobs[1].into(),
        slice: Some(slice_to(&grant.slices[rank])),
        has_default_cpus: lease.request.shape.has_default_cpus(),
        snapshot: None,
        monitoring: lease.is_watched().then(|| monitoring_to(job)),
        rank: rank as u32,
        nodes: grant.slices.iter().map(|slice| slice.node.to_string()).collect(),
        queue: String::new(),
        first_address: first.0.host.as_ref()?.address.to_string(),
        first_port: (JOB_PORTS.start + 2 * pair) as u32,
    })
}
