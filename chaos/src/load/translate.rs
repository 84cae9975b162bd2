//! Between the API's messages and the history's plain data.

use gpulease::api;

use crate::history::{
    Change, Event, GPU_MIB, GPUS_PER_NODE, GREEDY, Gpu, Lease, MODEST, MS, Micros, NODES_PER_POOL, Outcome,
    POOLS, Part, Phase, Queue, SHARED_POOL, Service, Switch, Want,
};

/// The reason of an order that evicts, by which its event is told from that of one that does not.
const URGENT: &str = "urgent";

/// Fills in a message. They are not exhaustive, so a struct expression cannot.
#[macro_export]
macro_rules! message {
    ($name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        let mut message = gpulease::api::$name::default();
        $(message.$field = $crate::message!(@value $field $($value)?);)*
        message
    }};
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
}

/// A pool is the nodes of one GPU model.
pub fn fleet() -> Vec<api::Node> {
    (0..POOLS * NODES_PER_POOL).map(node).collect()
}

pub fn node(number: u32) -> api::Node {
    let (model, memory_mib) = (format!("pool{}", number / NODES_PER_POOL), GPU_MIB);
    let gpu = |index| {
        message!(Gpu { uuid: format!("GPU-{number}-{index}"), index, model: model.clone(), memory_mib })
    };
    message!(Node {
        name: format!("node{number}"),
        gpus: (0..GPUS_PER_NODE).map(gpu).collect(),
        simulated: true
    })
}

/// Whether `user` is one of the two in the contested pool.
pub fn is_rival(user: &str) -> bool {
    [GREEDY, MODEST].contains(&user)
}

/// Without fair share, so that the order of waiters stays plain in the other pools.
pub fn policy() -> api::Policy {
    let quota = |gpus: u64| message!(Quota { gpus: [(format!("pool{SHARED_POOL}"), gpus as f64)].into() });
    let queues = Queue::ALL.map(|it| {
        let queue = message!(Queue { guarantee: Some(quota(it.guarantee())), limit: it.limit().map(quota) });
        (it.name().to_owned(), queue)
    });
    let sharing = message!(Sharing { queues: queues.into(), fair_share: Some(false) });
    // Only for the user whose clients preempt each other. Any other has the default rights.
    let users = vec![message!(UserLimits { user: "worker".into(), priority_over_others: Some(true) })];
    message!(Policy { sharing: Some(sharing), users: users })
}

pub fn acquire(name: &str, want: Want, wait: bool) -> api::AcquireRequest {
    let ms = |micros| (micros / MS) as u64;
    // Small shares go by memory, and large ones by fraction.
    let gpu_memory_mib = Some(want.mib).filter(|&mib| mib < GPU_MIB / 2);
    let request = message!(Request {
        name: Some(name.into()),
        models: vec![format!("pool{}", want.pool)],
        nodes: Some(want.nodes),
        gpus: gpu_memory_mib.is_none().then(|| want.mib as f64 / GPU_MIB as f64),
        gpu_memory_mib,
        priority: want.priority,
        ttl_ms: Some(ms(want.ttl)),
        grace_ms: Some(ms(want.grace)),
        time_limit_ms: want.time_limit.map(ms),
        queue: want.queue.map(|queue| queue.name().into()),
    });
    message!(AcquireRequest { request: Some(request), wait, request_id: Some(name.into()) })
}

pub fn order(Switch { gpu: (node, index), to }: Switch) -> api::SetGpuOfflineRequest {
    let (offline, evict) = (to != Service::Online, to == Service::Evicting);
    let reason = Some(if evict { URGENT } else { "a new fan" }.into());
    message!(SetGpuOfflineRequest { gpu: format!("node{node}/{index}"), offline, evict, reason })
}

fn node_number(name: &str) -> Option<u32> {
    name.strip_prefix("node")?.parse().ok()
}

pub fn offline(nodes: &[api::Node]) -> Option<Vec<Gpu>> {
    let gpus = nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu)));
    gpus.filter(|(_, gpu)| gpu.offline.is_some())
        .map(|(node, gpu)| Some((node_number(&node.name)?, gpu.index)))
        .collect()
}

/// `None` if it is malformed, or nothing that the harness can have asked for.
pub fn lease(lease: &api::Lease) -> Option<Lease> {
    let (request, micros) = (lease.request.as_ref()?, |ms| ms as Micros * MS);
    let want = Want {
        pool: request.models.first()?.strip_prefix("pool")?.parse().ok()?,
        nodes: request.nodes?,
        mib: request.gpu_memory_mib.or(request.gpus.map(|gpus| (gpus * GPU_MIB as f64) as u64))?,
        priority: request.priority,
        ttl: micros(request.ttl_ms?),
        grace: micros(request.grace_ms?),
        time_limit: request.time_limit_ms.map(micros),
        queue: Queue::ALL.into_iter().find(|queue| queue.name() == lease.queue),
    };
    let phase = match lease.status() {
        api::LeaseStatus::Queued => Phase::Queued,
        api::LeaseStatus::Running => Phase::Running,
        api::LeaseStatus::Stopping => Phase::Stopping,
        _ => Phase::Ended(outcome(&lease.outcome().word()?)?),
    };
    let parts = lease.devices().map(|(node, device)| {
        Some(Part { node: node_number(node)?, gpu: device.index, mib: device.memory_mib })
    });
    let (name, parts) = (request.name.clone()?, parts.collect::<Option<_>>()?);
    Some(Lease {
        id: lease.id,
        name,
        want,
        phase,
        token: lease.token,
        parts,
        rely_for: lease.rely_for_ms.map(micros),
    })
}

pub fn event(event: &api::Event) -> Event {
    let change = match event.kind.as_str() {
        "submitted" => Some(Change::Submitted),
        "gathering" => Some(Change::Gathering),
        "claimed" => Some(Change::Claimed),
        "displaced" | "claim_lost" => Some(Change::Displaced),
        "granted" => event.token.map(Change::Granted),
        "notice" | "hung" => Some(Change::Notice),
        other => outcome(other).map(Change::Ended),
    };
    let is_reclaim = change == Some(Change::Notice) && event.detail.contains("guarantee");
    Event { index: event.index, change: event.lease.zip(change), is_reclaim, switch: switch(event) }
}

/// Its detail is like "GPU node3/1: a new fan".
fn switch(event: &api::Event) -> Option<Switch> {
    let to = match event.kind.as_str() {
        "gpu_online" => Service::Online,
        "gpu_offline" if event.detail.ends_with(URGENT) => Service::Evicting,
        "gpu_offline" => Service::Offline,
        _ => return None,
    };
    let (node, index) = event.detail.strip_prefix("GPU ")?.split(':').next()?.split_once('/')?;
    Some(Switch { gpu: (node_number(node)?, index.parse().ok()?), to })
}

fn outcome(word: &str) -> Option<Outcome> {
    match word {
        "released" => Some(Outcome::Released),
        "cancelled" => Some(Outcome::Cancelled),
        "expired" => Some(Outcome::Expired),
        "preempted" => Some(Outcome::Preempted),
        "timed_out" => Some(Outcome::TimedOut),
        _ => None,
    }
}
