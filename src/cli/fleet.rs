//! `gpus`, `nodes`, `node`, `events` and `status`.

use std::path::Path;

use serde_json::json;

use super::args::Global;
use super::failure::{Failure, Outcome, UNREACHABLE};
use super::output::{self, or_blank};
use super::{doctor, json};
use crate::input::{Source, parse_nodes};
use crate::model::{Mib, MilliCpus, count};
use crate::wire::api;

const NO_NODES: &str = "none yet; add some with `gpulease agent`, `gpulease node import FILE` or `gpulease up --simulate 8xH100`";

fn model(node: &api::Node, gpu: &api::Gpu) -> String {
    format!("{}{}", gpu.model, if node.simulated { " (simulated)" } else { "" })
}

pub async fn gpus(global: &Global) -> Outcome {
    let nodes = global.client()?.nodes().await?;
    let gpus: Vec<_> = nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu))).collect();
    let header = ["GPU", "MODEL", "MEMORY", "FREE", "USE", "UUID", "LEASES"];
    global.list(
        &gpus,
        |(node, gpu)| json::gpu(node, gpu),
        (header, NO_NODES),
        |(node, gpu)| {
            [
                format!("{}/{}", node.name, gpu.index),
                model(node, gpu),
                Mib(gpu.memory_mib).to_string(),
                gpu.fault.clone().unwrap_or(Mib(gpu.free_mib).to_string()),
                [
                    gpu.utilization.map(|part| format!("{:.0}%", part * 100.0)),
                    gpu.used_mib.map(|it| Mib(it).to_string()),
                ]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(", "),
                gpu.uuid.clone(),
                gpu.leases.iter().map(u64::to_string).collect::<Vec<_>>().join(","),
            ]
        },
    )
}

pub async fn nodes(global: &Global) -> Outcome {
    let nodes = global.client()?.nodes().await?;
    let shown = 7 + usize::from(nodes.iter().any(|node| !node.labels.is_empty()));
    let header = ["NODE", "MODEL", "FREE GPUS", "FREE CPUS", "FREE MEMORY", "LEASES", "STATE", "LABELS"];
    if global.json || nodes.is_empty() {
        return global.list(&nodes, json::node, (header, NO_NODES), node_row);
    }
    let rows = [header.map(Into::into)].into_iter().chain(nodes.iter().map(node_row));
    Ok(output::table(rows.map(|row| row.into_iter().take(shown)))?)
}

fn node_row(node: &api::Node) -> [String; 8] {
    let mut models: Vec<_> = node.gpus.iter().map(|gpu| model(node, gpu)).collect();
    models.sort();
    models.dedup();
    [
        node.name.clone(),
        models.join(", "),
        format!("{}/{}", json::idle_gpus(node), node.gpus.len()),
        format!("{}/{}", MilliCpus(node.free_cpu_milli), MilliCpus(node.cpu_milli)),
        format!("{}/{}", Mib(node.free_memory_mib), Mib(node.memory_mib)),
        node.leases.to_string(),
        match (&node.host, doctor::troubles(node).join("; ")) {
            (None, _) => "no agent".into(),
            (_, troubles) if troubles.is_empty() => node.state.clone(),
            (_, troubles) if node.state == "up" => format!("up; {troubles}"),
            (_, troubles) => troubles,
        },
        node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","),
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
        let header = ["ID", "ADDRESS", "ROLE", "TERM", "APPLIED", "DIGEST"].map(Into::into);
        output::table([header].into_iter().chain(status.coordinators.iter().map(|it| {
            let (term, applied) = (or_blank(it.term), or_blank(it.applied_index));
            [it.id.to_string(), it.address.clone(), it.role.clone(), term, applied, it.digest().into()]
        })))
    })?;
    if status.leader.is_none() {
        output::note("gpulease: there is no leader: a majority of the coordinators must be up and in touch");
        return Err(Failure::silent(UNREACHABLE));
    }
    Ok(())
}
