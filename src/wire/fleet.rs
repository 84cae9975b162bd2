//! Nodes and their GPUs.

use std::collections::BTreeMap;

use super::maintenance::marks_to;
use super::mig::{mig_from, mig_to};
use super::{api, cpus, gpu_memory, memory, within};
use crate::model::{
    Abilities, Availability, Capability, Gpu, GpuKind, GpuPart, GpuStatus, Host, Invalid, Lease, Marks, Name,
    Node, NodeStatus, Ppm, Session, Text, Time, Unit, UserName, Wiring, limits,
};

const MOST_GAPS: usize = 16;

/// A name that can stand in a list in an environment variable, and before the `/` of `NODE/INDEX`.
pub fn identifier<'a, T: From<&'a str>>(field: &str, text: &'a str) -> Result<T, Invalid> {
    Name::parse(field, text)?;
    match text.contains([',', '/']) {
        true => Err(Invalid::value(field, text, "must have no comma or slash")),
        false => Ok(text.into()),
    }
}

/// The key of a node label. Letter case does not count.
pub(super) fn label_key(field: &str, text: &str) -> Result<Name, Invalid> {
    let key = text.trim().to_ascii_lowercase();
    Name::parse(field, &key)?;
    within(&format!("the length of {field}"), key.len(), 1, limits::LABEL_BYTES)?;
    match key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)) {
        true => Ok(key.as_str().into()),
        false => {
            Err(Invalid::value(field, text, "must be a label's key, such as rack: letters, digits and -_./"))
        }
    }
}

pub fn labels_from<'a>(
    sent: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<BTreeMap<Name, Name>, Invalid> {
    let mut labels = BTreeMap::new();
    for (key, value) in sent {
        let key = label_key("label", key)?;
        let field = format!("label {key}");
        let value = Name::parse(&field, value.trim())?;
        within(&format!("the length of {field}"), value.len(), 1, limits::LABEL_BYTES)?;
        if labels.insert(key, value).is_some() {
            return Err(Invalid::new(&field, "is given twice; keep one"));
        }
    }
    within("the number of labels", labels.len(), 0, limits::LABELS_PER_NODE)?;
    Ok(labels)
}

pub fn node_from(node: &api::Node) -> Result<Node, Invalid> {
    let name = identifier("node name", &node.name)?;
    within("gpus", node.gpus.len(), 0, limits::GPUS_PER_NODE as usize)?;
    let mut gpus = node.gpus.iter().map(gpu_from).collect::<Result<Vec<_>, _>>()?;
    gpus.sort_by_key(|gpu| gpu.index);
    if let Some(pair) = gpus.windows(2).find(|pair| pair[0].index == pair[1].index) {
        return Err(Invalid::new("GPU index", format!("{} is on node {name} twice", pair[0].index)));
    }
    Ok(Node {
        name,
        cpus: cpus(node.cpu_milli, 0)?,
        memory: memory(node.memory_mib, 0)?,
        gpus,
        simulated: node.simulated,
        host: None,
        labels: labels_from(node.labels.iter().map(|(key, value)| (key.as_str(), value.as_str())))?,
    })
}

impl api::Machine {
    pub(crate) fn identity(&self) -> Name {
        Name::clip_to(&format!("{}/{}", self.boot_id.trim(), self.host_name), limits::NAME_BYTES)
    }
}

/// A node as its agent describes it.
pub fn hardware_from(sent: &api::Node) -> Result<Node, Invalid> {
    let mut node = node_from(sent)?;
    let host = sent.host.as_ref().ok_or(Invalid::new("host", "is missing"))?;
    within("the number of gaps", host.gaps.len(), 0, MOST_GAPS)?;
    node.host = Some(Host {
        address: Name::parse("address", &host.address)?,
        only_account: host
            .only_account
            .as_deref()
            .map(|name| UserName::parse("account", name))
            .transpose()?,
        gaps: host.gaps.iter().map(|gap| Text::clip(gap)).collect(),
        can: Abilities {
            mps: host.can_mps,
            partition: host.can_partition,
            reboot: host.can_reboot,
            diagnose: host.can_diagnose.then_some(true),
        },
        machine: host.machine.as_ref().map(api::Machine::identity),
    });
    for sent in &sent.gpus {
        within("the number of links", sent.links.len(), 0, limits::GPUS_PER_NODE as usize)?;
        let wiring = Wiring {
            minor: sent.minor,
            bus: sent.bus.as_deref().map(|bus| Name::clip_to(bus, 32)),
            numa: sent.numa_node,
            links: sent.links.iter().map(|link| (link.index, Name::clip_to(&link.kind, 8))).collect(),
        };
        if let Some(gpu) = node.gpus.iter_mut().find(|gpu| gpu.index == sent.index) {
            gpu.wiring = Some(Box::new(wiring));
            gpu.fault = sent.fault.as_deref().map(|fault| Text::clip_to(fault, limits::NAME_BYTES));
            gpu.mig = sent.mig.as_ref().map(mig_from).transpose()?.map(Box::new);
        }
    }
    Ok(node)
}

fn gpu_from(gpu: &api::Gpu) -> Result<Gpu, Invalid> {
    within("the length of a GPU's uuid", gpu.uuid.len(), 1, limits::UUID_BYTES)?;
    let kind = GpuKind {
        model: Name::parse("model", &gpu.model)?,
        memory: gpu_memory("gpu_memory", gpu.memory_mib)?,
        capability: gpu
            .capability
            .as_deref()
            .map(|text| Capability::parse("capability", text))
            .transpose()?,
    };
    Ok(Gpu::new(identifier("uuid", &gpu.uuid)?, gpu.index, kind))
}

/// `parts` are the leases on it, each with its part.
fn gpu_to(
    gpu: &Gpu,
    (status, free_units): (GpuStatus, i64),
    parts: &[(&GpuPart, u64)],
    marks: Option<&Marks>,
    now: Time,
) -> api::Gpu {
    let (offline, verdict) = marks_to(marks, now);
    let instances: Vec<_> =
        parts.iter().filter_map(|(part, lease)| Some((part.instance()?, *lease))).collect();
    let free_units = (free_units - gpu.outside_units()).max(0);
    let leased_units: u64 = parts.iter().map(|(part, _)| part.units).sum();
    let links = gpu.wiring.iter().flat_map(|wiring| &wiring.links);
    api::Gpu {
        uuid: gpu.uuid.to_string(),
        index: gpu.index,
        model: gpu.kind.model.to_string(),
        memory_mib: gpu.kind.memory.0,
        capability: gpu.kind.capability.map(|capability| capability.to_string()),
        free_mib: free_units as u64 / Ppm::WHOLE.0,
        leased_mib: leased_units / Ppm::WHOLE.0,
        state: status.as_str().into(),
        leases: parts.iter().map(|(_, lease)| *lease).collect(),
        minor: gpu.wiring.as_ref().and_then(|wiring| wiring.minor),
        bus: gpu.wiring.as_ref().and_then(|wiring| Some(wiring.bus.as_ref()?.to_string())),
        numa_node: gpu.wiring.as_ref().and_then(|wiring| wiring.numa),
        links: links.map(|(index, kind)| api::Link { index: *index, kind: kind.to_string() }).collect(),
        fault: gpu.fault.as_ref().map(ToString::to_string),
        utilization: None,
        used_mib: None,
        mig: gpu.mig.as_ref().map(|mig| mig_to(mig, &instances)),
        mode: gpu.terms.mode.as_str().into(),
        max_jobs: gpu.terms.max_jobs,
        outside_mib: gpu.terms.outside.0,
        offline,
        verdict,
        out_of_service: gpu.why_out().map(ToString::to_string),
    }
}

pub fn node_to<'a>(
    node: &Node,
    session: Option<&Session>,
    Availability { status, gpus: statuses, free }: &Availability,
    holders: &[&Lease],
    marks: impl Fn(&Unit) -> Option<&'a Marks>,
    now: Time,
) -> api::Node {
    let own = marks(&Unit::Node(node.name.clone()));
    let drain_state = if holders.is_empty() { "drained" } else { "draining" };
    let is_out_of_touch = !matches!(status, NodeStatus::Up | NodeStatus::NoAgent);
    let out = own.and_then(|it| it.why_out(drain_state)).map(|why| why.to_string());
    let out = out.or(is_out_of_touch.then(|| status.as_str().into())).map(|why| format!("its node is {why}"));
    let gpus = node.gpus.iter().zip(statuses.iter().copied().zip(free.gpu_units.iter().copied())).map(
        |(gpu, units)| {
            let parts =
                holders.iter().filter_map(|it| Some((it.slice_on(&node.name)?.part_of(&gpu.uuid)?, it.id)));
            let gpu =
                gpu_to(gpu, units, &parts.collect::<Vec<_>>(), marks(&Unit::Gpu(gpu.uuid.clone())), now);
            api::Gpu { out_of_service: gpu.out_of_service.or(out.clone()), ..gpu }
        },
    );
    let (drain, verdict) = marks_to(own, now);
    api::Node {
        state: status.as_str().into(),
        drain_state: drain.as_ref().map(|_| drain_state.into()),
        problem: session.and_then(|session| session.problem.as_ref()).map(ToString::to_string),
        host: node.host.as_ref().map(|host| api::Host {
            address: host.address.to_string(),
            only_account: host.only_account.as_ref().map(ToString::to_string),
            gaps: host.gaps.iter().map(ToString::to_string).collect(),
            can_mps: host.can.mps,
            can_partition: host.can.partition,
            can_reboot: host.can.reboot,
            can_diagnose: host.can.diagnose.is_some(),
            machine: None,
        }),
        name: node.name.to_string(),
        cpu_milli: node.cpus.0,
        memory_mib: node.memory.0,
        gpus: gpus.collect(),
        simulated: node.simulated,
        free_cpu_milli: free.cpu_milli as u64,
        free_memory_mib: free.memory_mib as u64,
        leases: holders.len() as u64,
        drain,
        verdict,
        spare: None,
        labels: node.labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
    }
}
