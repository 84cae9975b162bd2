//! Node lists, and the specs of simulated nodes.

use std::collections::BTreeMap;

use ring::digest::{SHA256, digest};

use super::table::{self, CPUS, Column, GPU_MEMORY, GPUS, MEMORY, Row};
use super::{FileError, Source, amounts, models};
use crate::model::{Invalid, Mib, host_list, limits};
use crate::wire::{self, api};

const NAME: Column =
    &["name", "node", "sn", "host", "hostname", "node_name", "nodename", "nodelist", "hostnames"];
const MODEL: Column = &["model", "gpu_model", "gpu_type"];
const CAPABILITY: Column = &["capability", "compute_capability"];
const UUIDS: Column = &["uuids", "uuid", "gpu_uuids"];
const LABELS: Column = &["labels", "label"];
/// Labels that may have a column of their own.
const PLACES: [Column; 3] = [&["block"], &["rack"], &["zone"]];

/// What a simulated node has beside each GPU.
pub const SIMULATED_CPU_MILLI: u64 = 16_000;
pub const SIMULATED_MEMORY_MIB: u64 = 128 << 10;

/// Reads and checks a whole node list.
pub fn parse_nodes(source: &Source) -> Result<Vec<api::Node>, FileError> {
    let (mut names, mut uuids) = (BTreeMap::new(), BTreeMap::new());
    let known = [&[MODEL, GPU_MEMORY, CPUS, MEMORY, CAPABILITY, UUIDS], &PLACES[..], &[LABELS]].concat();
    let rows = table::read(source, &[NAME, GPUS], &known, |row| {
        let nodes = nodes_in(row, limits::NODES - names.len())?;
        let once = |seen: &mut BTreeMap<String, u64>, field, name: &String| match seen
            .insert(name.clone(), row.line)
        {
            Some(first) => Err(Invalid::value(field, name, format!("is already on line {first}"))),
            None => Ok(()),
        };
        for node in &nodes {
            wire::node_from(node)?;
            once(&mut names, "node", &node.name)?;
            node.gpus.iter().try_for_each(|gpu| once(&mut uuids, "uuid", &gpu.uuid))?;
        }
        Ok(nodes)
    });
    Ok(rows?.into_iter().flatten().collect())
}

/// One for each name of the row's host list, up to `most`. Each has the row's amounts.
fn nodes_in(row: &Row<'_>, most: usize) -> Result<Vec<api::Node>, Invalid> {
    let names = host_list::expand("node", row.text(NAME).unwrap_or_default(), most)?;
    let mut nodes = names.iter().map(|name| node_in(row, name)).collect::<Result<Vec<_>, _>>()?;
    if let Some(uuids) = row.text(UUIDS).map(table::list) {
        let gpus: Vec<_> = nodes.iter_mut().flat_map(|node| &mut node.gpus).collect();
        if uuids.len() != gpus.len() {
            return Err(Invalid::new("uuids", format!("lists {} for {} GPUs", uuids.len(), gpus.len())));
        }
        gpus.into_iter().zip(uuids).for_each(|(gpu, uuid)| gpu.uuid = uuid);
    }
    Ok(nodes)
}

fn node_in(row: &Row<'_>, name: &str) -> Result<api::Node, Invalid> {
    let count = row
        .parse(GPUS, amounts::whole)?
        .ok_or(Invalid::new("gpus", "is empty; write 0 for a node without any"))?;
    let mut gpus = gpus_of(name, count, row.text(MODEL), row.size(GPU_MEMORY)?)?;
    if let Some(capability) = row.text(CAPABILITY) {
        gpus.iter_mut().for_each(|gpu| gpu.capability = Some(table::with_point(capability)));
    }
    let mut labels = row.text(LABELS).map(table::list).unwrap_or_default();
    labels.extend(PLACES.iter().filter_map(|it| row.get(it)).map(|(key, value)| format!("{key}={value}")));
    Ok(api::Node {
        name: name.into(),
        labels: parse_labels(&labels)?,
        cpu_milli: row.cpus()?.unwrap_or_default().0,
        memory_mib: row.size(MEMORY)?.unwrap_or_default().0,
        gpus,
        ..api::Node::default()
    })
}

/// Reads and checks labels such as `rack=r1`.
pub fn parse_labels(labels: &[String]) -> Result<BTreeMap<String, String>, Invalid> {
    let pairs = labels.iter().map(|text| {
        text.split_once('=')
            .ok_or_else(|| Invalid::value("label", text, "has no value; write it like rack=r1"))
    });
    let labels = wire::labels_from(pairs.collect::<Result<Vec<_>, _>>()?)?;
    Ok(labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect())
}

fn gpus_of(
    node: &str,
    count: u64,
    model: Option<&str>,
    memory: Option<Mib>,
) -> Result<Vec<api::Gpu>, Invalid> {
    wire::within("gpus", count, 0, limits::GPUS_PER_NODE.into())?;
    let (usual_memory, capability) = model.map_or((None, None), models::look_up);
    let gpu = |index| {
        let memory = memory.or(usual_memory).ok_or_else(|| {
            let problem = format!("has no known size; give gpu_memory, or use one of {}", models::names());
            Invalid::value("model", model.unwrap_or_default(), problem)
        })?;
        Ok(api::Gpu {
            uuid: stand_in_uuid(&format!("{node}/{index}")),
            index,
            model: model.unwrap_or("GPU").into(),
            memory_mib: memory.0,
            capability: capability.map(Into::into),
            ..api::Gpu::default()
        })
    };
    (0..count as u32).map(gpu).collect()
}

/// The same for the same key, so that importing a list again changes nothing.
pub fn stand_in_uuid(key: &str) -> String {
    let sum = digest(&SHA256, key.as_bytes());
    let hex = hex::encode(&sum.as_ref()[..16]);
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// How many nodes `80x8xV100` or `8xV100` is, and the spec of each.
pub fn simulated_nodes(spec: &str) -> Result<(usize, &str), Invalid> {
    let is_spec =
        |text: &str| text.split_once(['x', 'X']).is_some_and(|(n, _)| n.trim().parse::<u64>().is_ok());
    let Some((copies, each)) = spec.split_once(['x', 'X']).filter(|(_, each)| is_spec(each)) else {
        return Ok((1, spec));
    };
    let copies = amounts::whole("simulate", copies)?;
    Ok((wire::within("the number of nodes", copies, 1, limits::NODES as u64)? as usize, each))
}

/// A node from a spec such as `8xH100` or `2x12GiB`.
pub fn simulated_node(name: &str, spec: &str) -> Result<api::Node, Invalid> {
    let bad = |problem: &str| Invalid::value("simulate", spec, problem);
    let (count, kind) = spec
        .split_once(['x', 'X'])
        .and_then(|(count, kind)| {
            Some((count.trim().parse::<u64>().ok().filter(|&count| count > 0)?, kind.trim()))
        })
        .ok_or_else(|| bad("is not a spec; write it like 8xH100 or 2x12GiB"))?;
    let (model, memory) = match kind.starts_with(|c: char| c.is_ascii_digit() || c == '-') {
        true => (None, Some(amounts::size("simulate", kind)?)),
        false if models::look_up(kind).0.is_some() => (Some(kind), None),
        false => {
            return Err(bad(&format!(
                "has an unknown model; give a size, as in 2x12GiB, or one of {}",
                models::names()
            )));
        }
    };
    let node = api::Node {
        name: name.into(),
        gpus: gpus_of(name, count, model, memory)?,
        cpu_milli: count * SIMULATED_CPU_MILLI,
        memory_mib: count * SIMULATED_MEMORY_MIB,
        simulated: true,
        ..api::Node::default()
    };
    wire::node_from(&node).map(|_| node)
}
