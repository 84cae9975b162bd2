//! What `--json` prints and webhooks send. Scripts depend on these fields: add to them, and never change one.

mod recovery;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::model::GpuStatus;
use crate::wire::api;

pub fn seconds(ms: Option<u64>) -> Option<f64> {
    ms.map(|ms| ms as f64 / 1e3)
}

pub fn cpus(milli: u64) -> f64 {
    milli as f64 / 1e3
}

pub fn time(unix_ms: u64) -> String {
    jiff::Timestamp::from_millisecond(unix_ms as i64).unwrap_or_default().to_string()
}

pub fn lease(lease: &api::Lease) -> Value {
    let request = lease.request.clone().unwrap_or_default();
    let devices = lease.devices().map(|(node, it)| device(node, it));
    let slices = lease.slices.iter();
    let slices =
        slices.map(|it| json!({"node": it.node, "cpus": cpus(it.cpu_milli), "memory_mib": it.memory_mib}));
    let (job, leased_mib) =
        (lease.job.clone().unwrap_or_default(), lease.devices().map(|(_, it)| it.memory_mib).sum::<u64>());
    let memory_usage =
        job.gpu_memory_used_mib.and_then(|used| (used * 100 + leased_mib / 2).checked_div(leased_mib));
    let mut value = json!({
        "id": lease.id, "job_id": lease.id, "name": request.name, "user": lease.user, "queue": lease.queue(),
        "priority": request.signed_priority(), "status": lease.status().word(), "outcome": lease.outcome().word(),
        "reason": lease.reason, "attempt": lease.attempt, "token": lease.token,
        "devices": devices.collect::<Value>(), "slices": slices.collect::<Value>(),
        "queue_latency": lease.queue_latency_us.map(|us| us as f64 / 1e6),
        "gpu_utilization": job.gpu_utilization, "memory_usage": memory_usage, "exit_code": job.exit_code,
        "error_message": job.error_message, "job": lease.job.as_ref().map(details),
        "ttl": seconds(request.ttl_ms), "grace": seconds(request.grace_ms), "rely_for": seconds(lease.rely_for_ms),
        "expires_in": seconds(lease.expires_in_ms), "evicted_in": seconds(lease.evicted_in_ms),
        "run_seconds": seconds(lease.run_ms), "class": request.class, "effective_priority": lease.effective_priority,
        "simulated": lease.simulated, "submitted": time(lease.submitted_unix_ms),
        "request": asked(&request), "idle": lease.idle, "ended": lease.ended_unix_ms.map(time),
        "gpu_hours": lease.gpu_hours, "started": lease.started_unix_ms.map(time), "time_left": seconds(lease.time_left_ms),
        "used": job.used.as_ref().map(used), "project": request.project,
    });
    value["goodput"] = lease.goodput.into();
    value["lost_seconds"] = job.timeline.as_ref().map(recovery::lost_seconds).into();
    value["quiet"] = lease.quiet.into();
    value
}

pub fn used(used: &api::Used) -> Value {
    json!({
        "max_memory_mib": used.max_memory_mib, "cpu_seconds": used.cpu_seconds,
        "max_gpu_memory_mib": used.max_gpu_memory_mib, "mean_gpu_utilization": used.mean_gpu_utilization,
    })
}

/// Only a share under MPS has `mps`, and only a MIG instance has `mig`.
fn device(node: &str, device: &api::Device) -> Value {
    let mut value = json!({"node": node, "uuid": device.uuid, "index": device.index,
                           "memory_mib": device.memory_mib, "fraction": device.fraction});
    if device.mps {
        value["mps"] = true.into();
    }
    if let Some(it) = &device.mig {
        value["mig"] = instance(it);
    }
    value
}

fn instance(it: &api::MigInstance) -> Value {
    json!({"profile": it.profile, "uuid": it.uuid, "memory_mib": it.memory_mib, "start": it.start, "size": it.size})
}

fn mig(mig: &api::Mig) -> Value {
    let instances = mig.instances.iter().map(|it| {
        let mut value = instance(it);
        (value["lease"], value["busy"]) = (it.lease.into(), it.busy.into());
        value
    });
    let profiles = mig.profiles.iter();
    let profiles = profiles.map(
        |it| json!({"name": it.name, "memory_mib": it.memory_mib, "size": it.size, "starts": it.starts}),
    );
    json!({"slices": mig.slices, "instances": instances.collect::<Value>(), "profiles": profiles.collect::<Value>()})
}

fn withdrawal(it: &api::Withdrawal) -> Value {
    json!({"by": it.by, "since": time(it.unix_ms), "reason": it.reason})
}

fn drain(it: &api::Withdrawal) -> Value {
    let mut value = withdrawal(it);
    (value["deadline_in"], value["then"]) = (seconds(it.deadline_in_ms).into(), it.then.clone().into());
    value
}

fn verdict(it: &api::Verdict) -> Value {
    json!({
        "reason": it.reason, "since": time(it.unix_ms), "remedy": it.remedy, "out": it.is_out,
        "back_in": seconds(it.back_in_ms), "relapses": it.relapses, "suspicion": it.is_suspicion,
    })
}

pub fn is_healthy(node: &api::Node, gpu: &api::Gpu) -> bool {
    gpu.fault.is_none() && gpu.verdict.is_none() && node.verdict.is_none()
}

fn asked(request: &api::Request) -> Value {
    json!({
        "gpus": request.gpus, "gpu_memory_mib": request.gpu_memory_mib, "nodes": request.nodes,
        "node": request.node, "cpus": request.cpu_milli.map(cpus), "memory_mib": request.memory_mib,
        "models": request.models, "min_gpu_memory_mib": request.min_gpu_memory_mib,
        "min_capability": request.min_capability, "max_capability": request.max_capability,
        "time": seconds(request.time_limit_ms), "spread": request.spread, "queue": request.queue,
        "within": request.within, "mig": request.mig, "exclude": request.exclude,
        "constraint": request.constraint, "exclusive": request.exclusive,
    })
}

fn details(job: &api::Job) -> Value {
    let past = job.past.iter().map(|it| {
        json!({"attempt": it.number, "token": it.token, "nodes": it.nodes, "exit_code": it.exit_code, "reason": it.reason})
    });
    json!({
        "command": job.command, "directory": job.directory,
        "notify": job.notify, "notify_to": job.notify_to,
        "reason_code": job.reason_code, "reason_user": job.reason_user,
        "annotations": job.annotations, "no_requeue": job.no_requeue,
        "earlier_gpu_hours": job.earlier_gpu_hours, "array_throttle": job.array_throttle, "begin": job.begin_unix_ms.map(time), "requeue_until": job.requeue_until_unix_ms.map(time),
        "continuations": job.continuations, "continuations_used": job.continuations_used,
        "run_as": job.run_as, "on_lost": job.on_lost().word(), "retries": job.retries,
        "retries_used": job.retries_used, "array": job.array, "array_index": job.array_index,
        "array_size": job.array_size, "checkpointed": job.checkpointed_unix_ms.map(time),
        "preemptions": job.preemptions, "pulling_image": job.is_pulling_image, "gpu_memory_used_mib": job.gpu_memory_used_mib,
        "stall": job.stall.as_ref().map(recovery::stall), "recovery": job.recovery.as_deref().map(recovery::recovery),
        "timeline": job.timeline.as_ref().map(recovery::stretches),
        "past": past.collect::<Value>(), "charges": job.charges.iter().map(charge).collect::<Value>(),
    })
}

pub fn charge(it: &api::Charge) -> Value {
    json!({
        "attempt": it.attempt, "queue": it.queues.last(), "began": time(it.began_unix_ms),
        "run_seconds": seconds(Some(it.run_ms)), "gpus": it.gpus, "gpu_hours": it.gpu_hours,
    })
}

pub fn gpu(node: &api::Node, gpu: &api::Gpu) -> Value {
    json!({
        "node": node.name, "index": gpu.index, "uuid": gpu.uuid, "minor": gpu.minor, "model": gpu.model,
        "memory_mib": gpu.memory_mib, "free_mib": gpu.free_mib, "capability": gpu.capability,
        "offline": gpu.offline.is_some(), "healthy": is_healthy(node, gpu), "fault": gpu.fault, "simulated": node.simulated,
        "leases": gpu.leases, "bus": gpu.bus, "numa_node": gpu.numa_node, "utilization": gpu.utilization,
        "used_mib": gpu.used_mib, "outside_mib": gpu.outside_mib, "mode": gpu.mode, "max_jobs": gpu.max_jobs,
        "mig": gpu.mig.as_ref().map(mig), "offline_mark": gpu.offline.as_ref().map(withdrawal),
        "verdict": gpu.verdict.as_ref().map(verdict), "node_drain": node.drain.as_ref().map(drain),
        "node_verdict": node.verdict.as_ref().map(verdict), "out_of_service": gpu.out_of_service,
        "state": gpu.state, "leased_mib": gpu.leased_mib,
        "links": gpu.links.iter().map(|link| json!({"index": link.index, "kind": link.kind})).collect::<Value>(),
    })
}

pub fn gpus_that_are(status: GpuStatus, node: &api::Node) -> usize {
    node.gpus.iter().filter(|gpu| gpu.state == status.as_str()).count()
}

pub fn outside_mib(node: &api::Node) -> u64 {
    node.gpus.iter().map(|gpu| gpu.outside_mib).sum()
}

pub fn mig_instances(node: &api::Node) -> usize {
    node.gpus.iter().flat_map(|gpu| &gpu.mig).map(|mig| mig.instances.len()).sum()
}

pub fn node(node: &api::Node) -> Value {
    let indexes = |is_it: &dyn Fn(&api::Gpu) -> bool| {
        node.gpus.iter().filter(|gpu| is_it(gpu)).map(|gpu| gpu.index).collect::<Vec<_>>()
    };
    let (host, modes) = (node.host.clone().unwrap_or_default(), node.gpus.iter().map(|gpu| &gpu.mode));
    json!({
        "name": node.name, "gpus": node.gpus.len(), "free_gpus": gpus_that_are(GpuStatus::Free, node),
        "gpus_by_state": GpuStatus::ALL.into_iter().map(|it| (it.as_str(), gpus_that_are(it, node))).collect::<Value>(),
        "drain_state": node.drain_state,
        "cpus": cpus(node.cpu_milli), "free_cpus": cpus(node.free_cpu_milli), "memory_mib": node.memory_mib,
        "free_memory_mib": node.free_memory_mib, "leases": node.leases, "simulated": node.simulated,
        "state": node.state, "problem": node.problem, "agent": node.host.is_some(),
        "address": node.host.as_ref().map(|host| &host.address), "labels": node.labels,
        "gaps": host.gaps, "can_mps": host.can_mps, "can_partition": host.can_partition,
        "can_reboot": host.can_reboot, "drain": node.drain.as_ref().map(drain),
        "verdict": node.verdict.as_ref().map(verdict), "offline_gpus": indexes(&|gpu| gpu.offline.is_some()),
        "unhealthy_gpus": indexes(&|gpu| !is_healthy(node, gpu)), "modes": modes.collect::<BTreeSet<_>>(),
        "outside_mib": outside_mib(node), "mig_instances": mig_instances(node),
        "spare": node.spare.as_ref().map(recovery::spare),
    })
}

pub fn event(event: &api::Event) -> Value {
    json!({
        "index": event.index, "time": time(event.unix_ms), "kind": event.kind, "lease": event.lease,
        "user": event.user, "token": event.token, "detail": event.detail,
    })
}

pub fn status(status: &api::StatusResponse) -> Value {
    let coordinators = status.coordinators.iter().map(|it| {
        json!({"id": it.id, "role": it.role, "applied_index": it.applied_index, "digest": it.digest,
               "address": it.address, "term": it.term, "snapshot_index": it.snapshot_index,
               "learner": it.is_learner, "version": it.version, "format": it.format, "divergence": it.divergence,
               "dashboard": it.dashboard_origin})
    });
    json!({
        "leader": status.leader, "coordinators": coordinators.collect::<Value>(), "cluster_id": status.cluster_id,
        "nodes": status.nodes, "gpus": status.gpus, "held": status.held, "queued": status.queued,
        "format": status.format, "recovering_for": seconds(status.recovering_ms), "halt": status.halt,
        "rotating_ca": status.is_rotating_ca, "removed_with_ca_key": status.removed_with_ca_key,
    })
}

pub fn token(token: &api::TokenInfo) -> Value {
    json!({
        "id": token.id, "user": token.user, "role": token.role, "created": time(token.created_unix_ms),
        "revoked": token.revoked, "expires": token.expires_unix_ms.map(time), "session_of": token.session_of,
    })
}

pub fn audit_entry(it: &api::AuditEntry) -> Value {
    json!({"time": time(it.unix_ms), "user": it.user, "role": it.role, "action": it.action, "detail": it.detail})
}
