//! Requests for leases.

use ring::digest::{SHA256, digest};

use super::fleet::label_key;
use super::{api, as_float, class_name, cpus, exact_name, fraction, gpu_memory, memory, term, within};
use crate::model::{
    Ask, Capability, Constraint, GpuNeed, Invalid, Name, NodeName, NodeSet, Profile, Request, RequestKey,
    Shape, Shared, Span, host_list, limits,
};

pub(super) fn time_limit(field: &str, ms: u64) -> Result<Span, Invalid> {
    within(field, Span::millis(ms), Span::millis(1), limits::MAX_TERM)
}

pub(super) fn node_set(field: &str, list: &str) -> Result<NodeSet, Invalid> {
    let names = host_list::name_or_list(field, list, limits::LISTED_NODES)?;
    names.iter().map(|name| NodeName::parse(field, name)).collect::<Result<_, _>>().map(Shared::new)
}

/// A shape's `node` and `among`.
pub(super) fn named_nodes(list: Option<&str>) -> Result<(Option<NodeName>, Option<NodeSet>), Invalid> {
    Ok(match list.map(|list| node_set("node", list)).transpose()? {
        Some(nodes) if nodes.len() == 1 => (nodes.first().cloned(), None),
        nodes => (None, nodes),
    })
}

pub(super) fn models<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> Result<Vec<Name>, Invalid> {
    within("the number of models", names.len(), 0, limits::MODELS_PER_REQUEST)?;
    names.map(|model| Name::parse("model", model.trim())).collect()
}

fn list_to(nodes: &NodeSet) -> String {
    host_list::compress(nodes.iter().map(|name| &**name))
}

pub fn request_from(request: &api::Request) -> Result<Request, Invalid> {
    Ok(Request {
        shape: shape_from(request)?,
        priority: within("priority", request.priority, 0, limits::PRIORITY)?,
        ttl: request.ttl_ms.map_or(Ok(limits::DEFAULT_TTL), |ms| term("ttl", ms))?,
        spread: request.spread,
        name: request.name.as_deref().map(|name| Name::parse("name", name)).transpose()?,
        grace: request.grace_ms.map(|ms| term("grace", ms)).transpose()?,
        time_limit: request.time_limit_ms.map(|ms| time_limit("time", ms)).transpose()?,
        queue: request.queue.as_deref().map(|name| exact_name("queue", name)).transpose()?,
        class: request.class.as_deref().map(|name| class_name("class", name)).transpose()?,
        is_unprivileged: None,
        project: request.project.as_deref().map(|name| Name::parse("project", name)).transpose()?,
        nice: Some(within("nice", request.nice, 0, limits::PRIORITY)?).filter(|&nice| nice > 0),
    })
}

fn shape_from(request: &api::Request) -> Result<Shape, Invalid> {
    let (node, among) = named_nodes(request.node.as_deref())?;
    let capability =
        |field, text: &Option<String>| text.as_deref().map(|text| Capability::parse(field, text)).transpose();
    let constraint = request.constraint.as_deref().map(|text| Constraint::parse("constraint", text));
    let shape = Shape {
        nodes: within("nodes", request.nodes.unwrap_or(1), 1, limits::NODES_PER_LEASE)?,
        gpus: need_from(request)?,
        cpus: request.cpu_milli.map(|milli| cpus(milli, 1)).transpose()?.unwrap_or_default(),
        memory: request.memory_mib.map(|mib| memory(mib, 1)).transpose()?.unwrap_or_default(),
        models: models(request.models.iter().map(String::as_str))?,
        node,
        among,
        excluded: request.exclude.as_deref().map(|list| node_set("exclude", list)).transpose()?,
        min_gpu_memory: request
            .min_gpu_memory_mib
            .map(|mib| gpu_memory("min-gpu-memory", mib))
            .transpose()?,
        min_capability: capability("min-capability", &request.min_capability)?,
        max_capability: capability("max-capability", &request.max_capability)?,
        run_as: None,
        within: request.within.as_deref().map(|key| label_key("within", key)).transpose()?,
        takes_defaults: None,
        constraint: constraint.transpose()?.map(Shared::new),
        is_exclusive: request.exclusive.then_some(true),
    };
    shape.check_nodes()?;
    if shape.min_capability.zip(shape.max_capability).is_some_and(|(least, most)| least > most) {
        return Err(Invalid::new("min-capability", "is above max-capability"));
    }
    shape.check_size().map(|()| shape)
}

/// What a job is to ask for once it is resumed, if that changes.
pub fn resumed_need(call: &api::ResumeRequest) -> Result<Option<GpuNeed>, Invalid> {
    let request = api::Request { gpus: call.gpus, gpu_memory_mib: call.gpu_memory_mib, ..Default::default() };
    (request != api::Request::default()).then(|| need_from(&request)).transpose()
}

pub(super) fn need_from(request: &api::Request) -> Result<GpuNeed, Invalid> {
    if let Some(profile) = &request.mig {
        return match request.gpus.unwrap_or(1.0) == 1.0 && request.gpu_memory_mib.is_none() {
            true => Profile::parse("mig", profile).map(GpuNeed::Mig),
            false => {
                Err(Invalid::new("mig", "is one instance, of its profile's size; drop gpus and gpu-memory"))
            }
        };
    }
    match (request.gpus.unwrap_or(1.0), request.gpu_memory_mib) {
        (1.0, Some(mib)) => gpu_memory("gpu-memory", mib).map(GpuNeed::Memory),
        (_, Some(_)) => {
            Err(Invalid::new("gpu-memory", "is a share of one GPU; drop gpus, or use min-gpu-memory"))
        }
        (0.0, None) => Ok(GpuNeed::None),
        (gpus, None) if gpus > 0.0 && gpus < 1.0 => fraction("gpus", gpus).map(GpuNeed::Fraction),
        (gpus, None) if gpus.fract() == 0.0 && (1.0..=limits::GPUS_PER_LEASE.into()).contains(&gpus) => {
            Ok(GpuNeed::Whole(gpus as u32))
        }
        (gpus, None) => {
            let most = limits::GPUS_PER_LEASE;
            Err(Invalid::new(
                "gpus",
                format!("must be a fraction of one GPU or a whole number up to {most}, not {gpus:?}"),
            ))
        }
    }
}

pub(super) fn request_to(request: &Request, grace: Span) -> api::Request {
    let shape = &request.shape;
    let (gpus, gpu_memory_mib) = match shape.gpus {
        GpuNeed::Memory(amount) => (None, Some(amount.0)),
        GpuNeed::Mig(_) => (None, None),
        _ => (Some(as_float(shape.gpus_per_node())), None),
    };
    api::Request {
        gpus,
        gpu_memory_mib,
        mig: if let GpuNeed::Mig(profile) = shape.gpus { Some(profile.to_string()) } else { None },
        nodes: Some(shape.nodes),
        node: shape.node.as_ref().map(ToString::to_string).or(shape.among.as_ref().map(list_to)),
        exclude: shape.excluded.as_ref().map(list_to),
        constraint: shape.constraint.as_deref().map(ToString::to_string),
        exclusive: shape.is_exclusive.is_some(),
        nice: request.nice.unwrap_or(0),
        cpu_milli: Some(shape.cpus.0).filter(|&milli| milli > 0),
        memory_mib: Some(shape.memory.0).filter(|&mib| mib > 0),
        models: shape.models.iter().map(ToString::to_string).collect(),
        min_gpu_memory_mib: shape.min_gpu_memory.map(|least| least.0),
        min_capability: shape.min_capability.map(|least| least.to_string()),
        max_capability: shape.max_capability.map(|most| most.to_string()),
        priority: request.priority,
        ttl_ms: Some(request.ttl.as_millis()),
        grace_ms: Some(grace.as_millis()),
        time_limit_ms: request.time_limit.map(Span::as_millis),
        within: shape.within.as_ref().map(ToString::to_string),
        spread: request.spread,
        name: request.name.as_ref().map(ToString::to_string),
        queue: request.queue.as_ref().map(ToString::to_string),
        class: request.class.as_ref().map(ToString::to_string),
        project: request.project.as_ref().map(ToString::to_string),
    }
}

pub fn ask_from(user: &str, call: &api::AcquireRequest) -> Result<Ask, Invalid> {
    let request = request_from(call.request.as_ref().unwrap_or(&api::Request::default()))?;
    if request.shape.is_exclusive.is_some() {
        return Err(Invalid::new("exclusive", "is only for a job; a lease asks for all of a node's GPUs"));
    }
    Ok(Ask {
        key: key_from(user, call.request_id.as_deref(), &(&request, call.wait))?,
        request,
        wait: call.wait,
    })
}

pub(super) fn key_from(
    user: &str,
    id: Option<&str>,
    asked: &impl minicbor::Encode<()>,
) -> Result<Option<RequestKey>, Invalid> {
    let key = |id| {
        Name::parse("request-id", id)
            .map(|_| RequestKey { id: hash(&(user, id)), fingerprint: hash(asked).0 })
    };
    id.map(key).transpose()
}

/// The ledger stores these, so what goes into them is part of the format.
pub(super) fn hash(value: &impl minicbor::Encode<()>) -> (u64, u64) {
    let sum = digest(&SHA256, &minicbor::to_vec(value).expect("a Vec takes any write"));
    let (words, _) = sum.as_ref().as_chunks();
    (u64::from_be_bytes(words[0]), u64::from_be_bytes(words[1]))
}

impl api::Request {
    /// The priority as people write it, which is below 0 for a request with `nice`.
    pub fn signed_priority(&self) -> i64 {
        i64::from(self.priority) - i64::from(self.nice)
    }
}
