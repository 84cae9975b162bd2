//! The calls that change or requeue a job.

use super::request::{hash, models, named_nodes, need_from, node_set, time_limit};
use super::{api, cpus, exact_name, memory, within};
use crate::model::{Invalid, JobChange, Name, Requeue, RequeueOnly, Target, TimeChange, Update, limits};

/// The end of the year 8999, beyond which dates cannot be shown.
pub(super) const LAST_UNIX_MS: u64 = 221_845_392_000_000;

pub(super) fn begin_from(unix_ms: u64) -> Result<u64, Invalid> {
    if unix_ms < LAST_UNIX_MS {
        Ok(unix_ms)
    } else {
        Err(Invalid::new("begin", "must be before the year 9000"))
    }
}

/// Empty text removes a setting.
fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.trim().is_empty())
}

fn change_from(call: &api::UpdateJobRequest) -> Result<JobChange, Invalid> {
    let gpus = api::Request {
        gpus: call.gpus,
        gpu_memory_mib: call.gpu_memory_mib,
        mig: call.mig.clone(),
        ..Default::default()
    };
    let priority = |signed: i32| {
        within("priority", signed, -(limits::PRIORITY as i32), limits::PRIORITY as i32)?;
        Ok::<_, Invalid>((signed.max(0) as u32, (signed < 0).then_some(signed.unsigned_abs())))
    };
    let listed_models =
        |list| models(unless_empty(list).iter().flat_map(|it| it.split(',')).collect::<Vec<_>>().into_iter());
    let excluded = |list| unless_empty(list).map(|list| node_set("exclude", list)).transpose();
    Ok(JobChange {
        name: call.name.as_deref().map(|name| Name::parse("name", name)).transpose()?,
        priority: call.priority.map(priority).transpose()?,
        time: match (call.time_limit_ms, call.add_time_ms) {
            (None, None) => None,
            (Some(0), None) => Some(TimeChange::Remove),
            (Some(ms), None) => Some(TimeChange::To(time_limit("time", ms)?)),
            (None, Some(ms)) => Some(TimeChange::Add(time_limit("time", ms)?)),
            (Some(_), Some(_)) => return Err(Invalid::new("add_time_ms", "cannot go with time_limit_ms")),
        },
        project: call.project.as_deref().map(|name| Name::parse("project", name)).transpose()?,
        queue: call.queue.as_deref().map(|name| exact_name("queue", name)).transpose()?,
        throttle: call.array_throttle.map(|most| (most > 0).then_some(most)),
        begin_unix_ms: call
            .begin_unix_ms
            .map(begin_from)
            .transpose()?
            .map(|begin| (begin > 0).then_some(begin)),
        gpus: (gpus != api::Request::default()).then(|| need_from(&gpus)).transpose()?,
        nodes: call.nodes.map(|nodes| within("nodes", nodes, 1, limits::NODES_PER_LEASE)).transpose()?,
        cpus: call.cpu_milli.map(|milli| cpus(milli, 1)).transpose()?,
        memory: call.memory_mib.map(|mib| memory(mib, 1)).transpose()?,
        models: call.models.as_deref().map(listed_models).transpose()?,
        named_nodes: call.node.as_deref().map(|list| named_nodes(unless_empty(list))).transpose()?,
        excluded: call.exclude.as_deref().map(excluded).transpose()?,
    })
}

/// A call without an id of its own is never taken for a retry.
fn key_from(request_id: Option<&str>, fresh_id: &str) -> Result<u64, Invalid> {
    Ok(hash(&Name::parse("request-id", request_id.unwrap_or(fresh_id))?).0)
}

pub fn update_from(call: &api::UpdateJobRequest, fresh_id: &str) -> Result<Update, Invalid> {
    let change = change_from(call)?;
    if change == JobChange::default() {
        return Err(Invalid::new(
            "the update",
            "changes nothing; give a new time, priority, name, queue or the like",
        ));
    }
    let key = key_from(call.request_id.as_deref(), fresh_id)?;
    Ok(Update { target: Target { id: call.id, with_array: call.with_array }, change, key })
}

pub fn requeue_from(call: &api::RequeueRequest, fresh_id: &str) -> Result<Requeue, Invalid> {
    Ok(Requeue {
        target: Target { id: call.id, with_array: call.with_array },
        only: match (call.only_failed, call.only_running) {
            (true, true) => return Err(Invalid::new("only_running", "cannot go with only_failed")),
            (true, false) => Some(RequeueOnly::Failed),
            (false, only_running) => only_running.then_some(RequeueOnly::Running),
        },
        is_held: call.hold,
        change: call.changes.as_ref().map(change_from).transpose()?.unwrap_or_default(),
        key: key_from(call.request_id.as_deref(), fresh_id)?,
    })
}
