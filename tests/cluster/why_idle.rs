//! `why` without an id. docs/idle-fleet.md has the case of a backfill reservation.

use serde_json::{Value, json};

use crate::harness::{Cluster, eventually, until};

fn ids(blockers: &Value) -> Vec<u64> {
    blockers.as_array().unwrap().iter().map(|blocker| blocker["id"].as_u64().unwrap()).collect()
}

#[test]
fn a_user_learns_why_the_fleet_is_idle_and_nothing_private() {
    let cluster = Cluster::single("4xT4");
    cluster.json("token create --user ada --write-config ada.toml");
    let why = |holds: &dyn Fn(&Value) -> bool| {
        eventually("the answer is current", || Some(cluster.json("why --config ada.toml")).filter(holds))
    };
    cluster.run("why --config ada.toml").says("4 of 4 GPUs not leased: 4 free").says("no job is pending");

    cluster.set_policy("[queues.lab]\nlimit = 1");
    let array = cluster.submit("--queue lab --array 1-4", "sleep 600 # secret");
    cluster.submit(&format!("--after ok:{array}"), "true");
    let limited = why(&|why| why["waiting"] == 4 && why["not_ready"] == 1);
    let [group] = &limited["groups"].as_array().unwrap()[..] else { panic!("{limited}") };
    assert_eq!([&limited["free"], &group["jobs"], &group["gpus"]].map(Value::as_f64), [Some(3.0); 3]);
    assert_eq!(
        (ids(&group["in_the_way"]), &group["remedies"]),
        (vec![array], &json!(["raise `queues.lab.limit`"]))
    );
    assert!(!limited.to_string().contains("secret"));

    cluster.json("node drain sim-1");
    cluster.set_policy("[queues.lab]\nlimit = 4");
    let drained = why(&|why| why["groups"][0]["ruled_out"].to_string().contains("out of service"));
    assert!(drained["groups"][0]["remedies"][0].as_str().unwrap().contains("`gpulease health`"));
    cluster.json("node resume sim-1");
    until("the array runs", || cluster.run("why").stdout.contains("0 of 4 GPUs not leased"));
}
