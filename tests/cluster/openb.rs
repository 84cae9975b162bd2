//! Alibaba's openb trace through a live cluster and `sim pack`. `docs/benchmarks.md` says where to get it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::{Cluster, Run, gpulease, skip};

fn rows(file: &Path) -> BTreeMap<String, BTreeMap<String, String>> {
    let mut reader = csv::Reader::from_path(file).unwrap();
    let rows = reader.deserialize::<BTreeMap<String, String>>().map(Result::unwrap);
    rows.map(|row| (row.get("sn").or(row.get("name")).unwrap().clone(), row)).collect()
}

/// The node list and the default list of requests.
fn files() -> Option<(PathBuf, PathBuf)> {
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/traces/openb");
    let dir = std::env::var_os("OPENB_DIR").map_or(beside, PathBuf::from);
    let pod_file = dir.join("openb_pod_list_default.csv");
    if !pod_file.exists() {
        skip(&format!("no openb trace in {}; set OPENB_DIR", dir.display()));
        return None;
    }
    Some((dir.join("openb_node_list_gpu_node.csv"), pod_file))
}

#[test]
fn placement_allocates_more_than_fgd_does() {
    let Some((node_file, pod_file)) = files() else { return };
    // What arrives after 100% does not change the figure.
    let mut pack = gpulease("sim pack --json --inflate 1 --nodes");
    let figures = pack.arg(node_file).arg("--requests").arg(pod_file).run().exits(0).json();
    assert!(figures["allocated_percent"].as_f64().unwrap() > 95.23, "{figures}");
}

#[tokio::test]
async fn the_trace_overcommits_nothing_and_loses_nothing_when_the_leader_is_killed() {
    let Some((node_file, pod_file)) = files() else { return };
    let cluster = Cluster::new("");
    let imported = cluster.command("node import --json --timeout 60s").arg(&node_file).run().exits(0).json();
    assert_eq!([&imported["nodes"], &imported["gpus"]], [1_213, 6_212]);

    let (leader, mut events) = (cluster.leader(), cluster.client().watch(None, true));
    let mut replay = cluster.command("replay --json --timeout 60s").arg(&pod_file).start();
    while events.next().await.unwrap().unwrap().lease.is_none() {}
    // Paused, so that the kill is sure to fall in the middle.
    replay.signal(Signal::SIGSTOP);
    cluster.signal(leader, Signal::SIGKILL);
    assert!(replay.is_running());
    replay.signal(Signal::SIGCONT);
    let replayed = replay.wait().exits(0).json();
    let leases = cluster.json("ls --all").as_array().unwrap().clone();
    assert_eq!([&replayed["requests"], &replayed["granted"]], [8_152, leases.len()]);
    assert!(leases.len() > 7_000, "only {} were granted", leases.len());

    // Counted from the two files and the leases' places alone.
    let (nodes, mut pods, mut used) = (rows(&node_file), rows(&pod_file), BTreeMap::<_, u64>::new());
    let number = |row: &BTreeMap<String, String>, column: &str| row[column].parse::<u64>().unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_string();
    for lease in &leases {
        let pod = pods.remove(&text(&lease["name"])).expect("each request is granted once");
        let (node, devices) = (text(&lease["slices"][0]["node"]), lease["devices"].as_array().unwrap());
        assert_eq!(
            (text(&lease["status"]).as_str(), devices.len() as u64),
            ("running", number(&pod, "num_gpu"))
        );
        let mut charge = |what: String, amount, most| {
            let total = used.entry((node.clone(), what.clone())).or_default();
            *total += amount;
            assert!(*total <= most, "{what} of {node} is over-committed");
        };
        for column in ["cpu_milli", "memory_mib"] {
            charge(column.into(), number(&pod, column), number(&nodes[&node], column));
        }
        for device in devices {
            assert!(device["index"].as_u64().unwrap() < number(&nodes[&node], "gpu"));
            charge(format!("GPU {}", device["index"]), number(&pod, "gpu_milli"), 1_000);
        }
    }
    cluster.await_agreement();
}
