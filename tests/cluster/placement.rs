//! Labels on a live cluster, and `sim pack`.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Cluster, Ran, Run, gpulease};

#[test]
fn labels_come_from_agents_and_lists_and_keep_a_gang_together() {
    let cluster = Cluster::bare();
    cluster.write("plain.csv", "name,gpus,model\nc,1,T4\n");
    cluster.run("node import plain.csv").exits(0);
    assert!(!cluster.run("nodes").exits(0).stdout.contains("LABELS"));

    drop(cluster.agent("a", "--simulate 1xT4"));
    let _agent = cluster.agent("a", "--simulate 1xT4 --label Rack=r1 --label power=left");
    cluster.write("nodes.csv", "name,gpus,model,rack,labels\nb,1,T4,r2,\nd,1,T4,r1,power=right|row=3\n");
    cluster.run("node import nodes.csv").exits(0);
    let labels: Value =
        cluster.json("nodes").as_array().unwrap().iter().map(|it| it["labels"].clone()).collect();
    let of_d = json!({"power": "right", "rack": "r1", "row": "3"});
    assert_eq!(labels, json!([{"power": "left", "rack": "r1"}, {"rack": "r2"}, {}, of_d]));
    assert!(cluster.run("nodes").stdout.contains("power=left,rack=r1"));

    cluster.run("acquire --nodes 3 --within rack").exits(1).says("the largest rack, r1, has only 2 nodes");
    let lease = cluster.json("acquire --nodes 2 --within RACK --ttl 10m");
    let mut nodes = [0, 1].map(|at| lease["slices"][at]["node"].as_str().unwrap());
    nodes.sort();
    assert_eq!((nodes, &lease["request"]["within"]), (["a", "d"], &json!("rack")));
    cluster.run("acquire --nodes 2 --within rack --no-wait").exits(3);

    cluster.run("acquire --within rack=r1").exits(2).says("must be a label's key");
    cluster.agent_command("e", "--label rack").run().exits(2).says("write it like rack=r1");
}

fn pack(dir: &Path, requests: &str, flags: &str) -> Ran {
    std::fs::write(dir.join("nodes.csv"), "name,gpus,model,cpus\nn1,2,T4,8\nn2,2,A10,8\n").unwrap();
    std::fs::write(dir.join("requests.csv"), requests).unwrap();
    gpulease(&format!("sim pack --nodes nodes.csv --requests requests.csv {flags}")).current_dir(dir).run()
}

#[test]
fn sim_pack_takes_a_list_in_its_order_and_says_where_each_went() {
    let dir = tempfile::tempdir().unwrap();
    let list = "name,gpus,model\npair,2,T4\n=1+1,0.5,\nlate,1,T4\n,1,\nlast,0.5,\n";
    let figures = pack(dir.path(), list, "--json --placements out.csv").exits(0).json();
    let fields = ["allocated_percent", "first_refusal_percent", "final_allocated_percent", "refused"];
    assert_eq!(json!(fields.map(|field| &figures[field])), json!([87.5, 62.5, 100.0, 1]));
    assert_eq!(
        std::fs::read_to_string(dir.path().join("out.csv")).unwrap(),
        "name,node,gpus\npair,n1,0|1\n'=1+1,n2,0\nlate,,\nrequest-4,n2,1\nlast,n2,0\n"
    );
    assert!(pack(dir.path(), list, "").exits(0).stdout.contains("112.50%  87.50%"));
}

#[test]
fn sim_pack_inflates_and_thins_a_list_by_its_seed() {
    let dir = tempfile::tempdir().unwrap();
    let list: String = (0..10).map(|n| format!("r{n},0.2\n")).collect();
    let run = |flags: &str| {
        let flags = format!("--json --placements out.csv {flags}");
        let figures = pack(dir.path(), &format!("name,gpus\n{list}"), &flags).exits(0).json();
        let figures = json!([figures["requests"], figures["allocated_percent"]]);
        (figures, std::fs::read_to_string(dir.path().join("out.csv")).unwrap())
    };
    let first = run("--inflate 1.3");
    assert_eq!(first.0, json!([26, 100.0]));
    assert_eq!(first, run("--inflate 1.3 --seed 42"));
    assert_ne!(first, run("--inflate 1.3 --seed 43"));
    assert_eq!(run("--inflate 0.25").0, json!([5, 25.0]));
}

#[test]
fn sim_pack_names_what_is_wrong() {
    let dir = tempfile::tempdir().unwrap();
    let cases = [
        ("gpus\n1\n", "--inflate 130", "must be from 0.01 to 10"),
        ("gpus\n1\n", "--inflate nan", "must be from 0.01 to 10"),
        ("gpus\n1\n", "--seed -1", "seed"),
        ("gpus\n1\nmany\n", "", "requests.csv:3"),
        ("gpus,cpus\n0,1\n", "--inflate 1.3", "some request asks for a GPU"),
        ("gpus\n0.000001\n", "--inflate 1.3", "more than 1000000 requests"),
        ("gpus\n1\n", "--placements nodes.csv", "would be overwritten"),
    ];
    for (list, flags, expected) in cases {
        pack(dir.path(), list, flags).exits(2).says(expected);
    }
}
