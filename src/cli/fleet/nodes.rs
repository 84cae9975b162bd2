//! `gpus`, `nodes`, `node import`, `node remove`, `events` and `status`.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::json;

use super::concerns::Unit;
use crate::cli::args::Global;
use crate::cli::failure::{FAILED, Failure, Outcome, UNREACHABLE};
use crate::cli::output::{self, joined, or_blank};
use crate::cli::{doctor, json};
use crate::input::{Source, parse_nodes};
use crate::model::{GpuStatus, Mib, MilliCpus, Span, count};
use crate::wire::api;

const NO_NODES: &str = "none yet; add some with `gpulease agent`, `gpulease node import FILE` or `gpulease up --simulate 8xH100`";

/// The states that a count of leases and of marks does not explain, in words.
const UNUSED_AND_NOT_FREE: [(GpuStatus, &str); 4] = [
    (GpuStatus::NoAgent, "no agent"),
    (GpuStatus::Reserved, "reserved"),
    (GpuStatus::Kept, "kept for a pending job"),
    (GpuStatus::Stranded, "stranded"),
];

fn model(node: &api::Node, gpu: &api::Gpu) -> String {
    format!("{}{}", gpu.model, if node.simulated { " (simulated)" } else { "" })
}

fn mode(gpu: &api::Gpu) -> String {
    format!("{}{}", gpu.mode, or_blank(gpu.max_jobs.map(|most| format!(" (max {most})"))))
}

/// What the GPUs of a node have, once each.
fn distinct(node: &api::Node, of: impl Fn(&api::Gpu) -> String) -> String {
    joined(node.gpus.iter().map(of).collect::<BTreeSet<_>>(), ", ")
}

/// "3g.40gb (lease 7), 1g.10gb".
fn instances(mig: &api::Mig) -> String {
    let each = mig.instances.iter().map(|it| match it.lease {
        Some(id) => format!("{} (lease {id})", it.profile),
        None if it.busy => format!("{} (used outside)", it.profile),
        None => it.profile.clone(),
    });
    if mig.instances.is_empty() { "no instances".into() } else { joined(each, ", ") }
}

/// "a spare of pool warm".
fn spare(node: &api::Node) -> Option<String> {
    let spare = node.spare.as_ref()?;
    let owner = spare.job.map_or_else(|| format!("pool {}", spare.pool()), |id| format!("job {id}"));
    Some(format!("a spare of {owner}{}", if spare.is_ready { "" } else { " (not ready)" }))
}

fn outside(mib: u64) -> String {
    or_blank((mib > 0).then_some(Mib(mib)))
}

pub async fn gpus(global: &Global) -> Outcome {
    let nodes = global.client()?.nodes().await?;
    let gpus: Vec<_> = nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu))).collect();
    let header =
        ["GPU", "MODEL", "MEMORY", "FREE", "USE", "UUID", "LEASES", "MODE", "OUTSIDE", "MIG", "STATE"];
    global.list_sparse(&gpus, |(node, gpu)| json::gpu(node, gpu), (header, 7, NO_NODES), gpu_row)
}

fn gpu_row(&(node, gpu): &(&api::Node, &api::Gpu)) -> [String; 11] {
    let unit = Unit { node, gpu: Some(gpu) };
    let used = [
        gpu.utilization.map(|part| format!("{:.0}%", part * 100.0)),
        gpu.used_mib.map(|it| Mib(it).to_string()),
    ];
    let of_node =
        Unit { node, gpu: None }.concerns().into_iter().map(|it| format!("its node is {}", it.state));
    let state = joined(unit.concerns().iter().map(ToString::to_string).chain(of_node), "; ");
    [
        unit.to_string(),
        model(node, gpu),
        Mib(gpu.memory_mib).to_string(),
        Mib(gpu.free_mib).to_string(),
        joined(used.into_iter().flatten(), ", "),
        gpu.uuid.clone(),
        joined(&gpu.leases, ","),
        mode(gpu),
        outside(gpu.outside_mib),
        or_blank(gpu.mig.as_ref().map(instances)),
        match UNUSED_AND_NOT_FREE.iter().find(|(status, _)| status.as_str() == gpu.state) {
            _ if !state.is_empty() => state,
            Some((GpuStatus::Kept, _)) if let Some(spare) = spare(node) => spare,
            Some((_, words)) => words.to_string(),
            None => gpu.out_of_service().into(),
        },
    ]
}

pub async fn nodes(global: &Global) -> Outcome {
    let header = [
        "NODE",
        "MODEL",
        "FREE GPUS",
        "FREE CPUS",
        "FREE MEMORY",
        "LEASES",
        "MODE",
        "OUTSIDE",
        "MIG",
        "STATE",
        "LABELS",
    ];
    global.list_sparse(&global.client()?.nodes().await?, json::node, (header, 6, NO_NODES), node_row)
}

fn node_row(node: &api::Node) -> [String; 11] {
    let marks = Unit::all(node).flat_map(Unit::marks).map(|it| match it.unit.gpu {
        Some(gpu) => format!("GPU {} is {it}", gpu.index),
        None => it.to_string(),
    });
    let state = match node.host {
        None => vec!["no agent".into()],
        Some(_) => {
            (node.state == "up").then(|| "up".into()).into_iter().chain(doctor::troubles(node)).collect()
        }
    };
    let not_free = UNUSED_AND_NOT_FREE.iter().filter_map(|&(status, words)| {
        let gpus = json::gpus_that_are(status, node);
        let is_said = status == GpuStatus::NoAgent || (status == GpuStatus::Kept && node.spare.is_some());
        (gpus > 0 && !is_said).then(|| format!("{} {words}", count(gpus, "GPU")))
    });
    [
        node.name.clone(),
        distinct(node, |gpu| model(node, gpu)),
        format!("{}/{}", json::gpus_that_are(GpuStatus::Free, node), node.gpus.len()),
        format!("{}/{}", MilliCpus(node.free_cpu_milli), MilliCpus(node.cpu_milli)),
        format!("{}/{}", Mib(node.free_memory_mib), Mib(node.memory_mib)),
        node.leases.to_string(),
        distinct(node, mode),
        outside(json::outside_mib(node)),
        or_blank(Some(json::mig_instances(node)).filter(|&all| all > 0).map(|all| count(all, "instance"))),
        joined(state.into_iter().chain(marks).chain(spare(node)).chain(not_free), "; "),
        joined(node.labels.iter().map(|(key, value)| format!("{key}={value}")), ","),
    ]
}

pub async fn import(global: &Global, file: &Path, dry_run: bool) -> Outcome {
    let nodes = parse_nodes(&Source::read(file)?)?;
    let api::ImportNodesResponse { added, changed, unchanged } =
        global.client()?.import_nodes(&nodes, dry_run).await?;
    let gpus: usize = nodes.iter().map(|node| node.gpus.len()).sum();
    let value = json!({"nodes": nodes.len(), "gpus": gpus, "added": added, "changed": changed,
                       "unchanged": unchanged, "dry_run": dry_run});
    global.print(value, || {
        let (nodes, gpus) = (count(nodes.len(), "node"), count(gpus, "GPU"));
        let counts = format!("{added} added, {changed} changed, {unchanged} unchanged");
        output::line(format!("{nodes} with {gpus}: {counts}{}", if dry_run { " (dry run)" } else { "" }))
    })
}

pub async fn remove(global: &Global, name: &str) -> Outcome {
    let client = global.client()?;
    if !client.remove_node(name).await? {
        output::note("waiting for its jobs to stop on their other nodes");
        while !client.remove_node(name).await? {
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
    }
    global.print(json!({"name": name, "removed": true}), || output::line(format!("removed node {name}")))
}

pub async fn events(global: &Global, after: Option<u64>, follow: bool) -> Outcome {
    let mut watch = global.client()?.watch(after, follow);
    while let Some(event) = watch.next().await? {
        global.print(json::event(&event), || {
            let about = [
                event.lease.map(|id| format!("lease {id}")),
                event.user.as_ref().map(|user| format!("({user})")),
            ];
            let text =
                about.into_iter().flatten().chain([event.detail.clone()]).collect::<Vec<_>>().join(" ");
            let when = output::when(event.unix_ms);
            output::line(format!("{:>6}  {when}  {:14}  {text}", event.index, event.kind).trim_end())
        })?;
    }
    Ok(())
}

pub async fn status(global: &Global) -> Outcome {
    let status = global.client()?.status().await?;
    global.print(json::status(&status), || {
        let (nodes, gpus) = (count(status.nodes, "node"), count(status.gpus, "GPU"));
        let (id, held, queued) = (&status.cluster_id, count(status.held, "lease"), status.queued);
        output::line(format!("cluster {id}: {nodes}, {gpus}, {held} held, {queued} queued"))?;
        let header =
            ["ID", "ADDRESS", "ROLE", "TERM", "APPLIED", "DIGEST", "VERSION", "FORMAT"].map(Into::into);
        output::table([header].into_iter().chain(status.coordinators.iter().map(|it| {
            let (term, applied) = (or_blank(it.term), or_blank(it.applied_index));
            let role = match it.is_learner && it.role != "learner" {
                true => format!("{} (learner)", it.role),
                false => it.role.clone(),
            };
            [
                it.id.to_string(),
                it.address.clone(),
                role,
                term,
                applied,
                it.digest().into(),
                it.version().into(),
                or_blank(it.format),
            ]
        })))
    })?;
    if status.format > 0 && status.coordinators.iter().any(|it| it.format > Some(status.format)) {
        output::note(format!(
            "the cluster stays in format {} until every coordinator is up with a later one and the agents are upgraded; \
             the leader's log names the nodes that it waits for",
            status.format
        ));
    }
    if let Some(ms) = status.recovering_ms {
        let left = Span::secs(ms.div_ceil(1_000));
        output::note(format!(
            "it is recovering from lost changes, and grants nothing for {left} and until its agents have cleared their nodes"
        ));
    }
    if status.is_rotating_ca {
        output::note("the CA is being rotated; `gpulease cluster ca` shows how far that is");
    } else if !status.removed_with_ca_key.is_empty() {
        output::note(crate::cli::admin::ca::why_rotation_is_due(&status.removed_with_ca_key));
    }
    let faults: Vec<_> =
        status.coordinators.iter().flat_map(|it| &it.divergence).chain(&status.halt).collect();
    faults.iter().for_each(|fault| output::note(format!("gpulease: {fault}")));
    if status.leader.is_none() {
        output::note("gpulease: there is no leader: a majority of the coordinators must be up and in touch");
        return Err(Failure::silent(UNREACHABLE));
    }
    if faults.is_empty() { Ok(()) } else { Err(Failure::silent(FAILED)) }
}
