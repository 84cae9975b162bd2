//! What `--json` prints. Scripts depend on these fields: add to them, and never change one.

use serde_json::{Value, json};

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
    let devices = lease.devices().map(|(node, device)| {
        json!({"node": node, "uuid": device.uuid, "index": device.index,
               "memory_mib": device.memory_mib, "fraction": device.fraction})
    });
    let slices = lease.slices.iter();
    let slices =
        slices.map(|it| json!({"node": it.node, "cpus": cpus(it.cpu_milli), "memory_mib": it.memory_mib}));
    let (job, leased_mib) =
        (lease.job.clone().unwrap_or_default(), lease.devices().map(|(_, it)| it.memory_mib).sum::<u64>());
    let memory_usage =
        job.gpu_memory_used_mib.and_then(|used| (used * 100 + leased_mib / 2).checked_div(leased_mib));
    json!({
        "id": lease.id, "job_id": lease.id, "name": request.name, "user": lease.user, "queue": lease.queue(),
        "priority": request.priority, "status": lease.status().word(), "outcome": lease.outcome().word(),
        "reason": lease.reason, "attempt": lease.attempt, "token": lease.token,
        "devices": devices.collect::<Value>(), "slices": slices.collect::<Value>(),
        "queue_latency": lease.queue_latency_us.map(|us| us as f64 / 1e6),
        "gpu_utilization": job.gpu_utilization, "memory_usage": memory_usage, "exit_code": job.exit_code,
        "error_message": job.error_message, "job": lease.job.as_ref().map(details),
        "ttl": seconds(request.ttl_ms), "grace": seconds(request.grace_ms), "rely_for": seconds(lease.rely_for_ms),
        "expires_in": seconds(lease.expires_in_ms), "evicted_in": seconds(lease.evicted_in_ms),
        "run_seconds": seconds(lease.run_ms), "class": request.class, "effective_priority": lease.effective_priority,
        "simulated": lease.simulated, "submitted": time(lease.submitted_unix_ms),
        "request": asked(&request),
    })
}

fn asked(request: &api::Request) -> Value {
    json!({
        "gpus": request.gpus, "gpu_memory_mib": request.gpu_memory_mib, "nodes": request.nodes,
        "node": request.node, "cpus": request.cpu_milli.map(cpus), "memory_mib": request.memory_mib,
        "models": request.models, "min_gpu_memory_mib": request.min_gpu_memory_mib,
        "min_capability": request.min_capability, "max_capability": request.max_capability,
        "time": seconds(request.time_limit_ms), "spread": request.spread, "queue": request.queue,
        "within": request.within,
    })
}

fn details(job: &api::Job) -> Value {
    let past = job.past.iter().map(|it| {
        json!({"attempt": it.number, "token": it.token, "nodes": it.nodes, "exit_code": it.exit_code, "reason": it.reason})
    });
    json!({
        "command": job.command, "run_as": job.run_as, "on_lost": job.on_lost().word(), "retries": job.retries,
        "retries_used": job.retries_used, "array": job.array, "array_index": job.array_index,
        "array_size": job.array_size, "checkpointed": job.checkpointed_unix_ms.map(time),
        "preemptions": job.preemptions, "gpu_memory_used_mib": job.gpu_memory_used_mib,
        "past": past.collect::<Value>(),
    })
}

pub fn gpu(node: &api::Node, gpu: &api::Gpu) -> Value {
    json!({
        "node": node.name, "index": gpu.index, "uuid": gpu.uuid, "minor": gpu.minor, "model": gpu.model,
        "memory_mib": gpu.memory_mib, "free_mib": gpu.free_mib, "capability": gpu.capability,
        // No command takes a GPU out of service.
        "offline": false, "healthy": gpu.fault.is_none(), "fault": gpu.fault, "simulated": node.simulated,
        "leases": gpu.leases, "bus": gpu.bus, "numa_node": gpu.numa_node, "utilization": gpu.utilization,
        "used_mib": gpu.used_mib,
        "links": gpu.links.iter().map(|link| json!({"index": link.index, "kind": link.kind})).collect::<Value>(),
    })
}

pub fn idle_gpus(node: &api::Node) -> usize {
    node.gpus.iter().filter(|gpu| gpu.free_mib == gpu.memory_mib).count()
}

pub fn node(node: &api::Node) -> Value {
    json!({
        "name": node.name, "gpus": node.gpus.len(), "free_gpus": idle_gpus(node),
        "cpus": cpus(node.cpu_milli), "free_cpus": cpus(node.free_cpu_milli), "memory_mib": node.memory_mib,
        "free_memory_mib": node.free_memory_mib, "leases": node.leases, "simulated": node.simulated,
        "state": node.state, "problem": node.problem, "agent": node.host.is_some(),
        "address": node.host.as_ref().map(|host| &host.address), "labels": node.labels,
        "gaps": node.host.iter().flat_map(|host| host.gaps.clone()).collect::<Value>(),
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
               "address": it.address, "term": it.term, "snapshot_index": it.snapshot_index})
    });
    json!({
        "leader": status.leader, "coordinators": coordinators.collect::<Value>(), "cluster_id": status.cluster_id,
        "nodes": status.nodes, "gpus": status.gpus, "held": status.held, "queued": status.queued,
    })
}

pub fn token(token: &api::TokenInfo) -> Value {
    json!({
        "id": token.id, "user": token.user, "role": token.role, "created": time(token.created_unix_ms),
        "revoked": token.revoked,
    })
}
