//! `gpulease bench` on a cluster that is in use.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, Process, Run, until};

#[test]
fn bench_counts_real_cycles_and_leaves_nothing_held() {
    let cluster = Cluster::single("2xT4");
    let figures = cluster.json("bench --clients 5 --connections 1 --duration 200ms");
    assert!(figures["cycles_per_second"].as_f64() > Some(0.0));
    assert!(figures["p99_ms"].as_f64() >= figures["p50_ms"].as_f64());
    // One more to warm the connection up.
    assert_eq!(
        cluster.json("ls --all").as_array().unwrap().len() as u64,
        figures["cycles"].as_u64().unwrap() + 1
    );
    assert_eq!(cluster.json("ls"), json!([]));
}

fn names(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn simulated_agents_run_and_preempt_their_own_jobs_and_leave_nothing() {
    let cluster = Cluster::single("2xT4");
    let own = cluster.submit("", "sleep 600");
    cluster.await_status(own, "running");
    let figures = cluster.json("bench --agents 3 --jobs 40 --clients 4 --duration 10m");
    assert_eq!([&figures["grants"]["cycles"], &figures["preemptions"]["cycles"]], [40, 24]);
    assert_eq!(figures["lost_sessions"], 0);
    assert_eq!(names(&cluster.json("nodes"), "name"), ["sim-1"]);
    assert_eq!(names(&cluster.json("ls"), "id"), [own]);
    assert_eq!(cluster.json(&format!("show {own}"))["attempt"], 1);
    assert_eq!(cluster.json("history"), json!([]));

    cluster.json("token create --user ada --write-config ada.toml");
    cluster.run("bench --agents 1 --config ada.toml").exits(1).says("an admin's token");
}

#[test]
fn simulated_jobs_stay_out_of_a_queue_whose_real_work_they_would_harm() {
    let cluster = Cluster::single("1xT4");
    for setting in ["guarantee = 1", "limit = 100", "budget = 1000"] {
        cluster.set_policy(&format!(
            "[queues.lab]\n{setting}\n[queues.staff]\nparent = 'lab'\nmembers = ['admin']\n[queues.spare]"
        ));
        cluster.run("bench --agents 1").exits(1).says("of queue \"lab\"; give --queue");
    }
    cluster.run("bench --agents 1 --queue spar").exits(1).says("there is no queue");
    assert_eq!(cluster.json("ls --all"), json!([]));
    cluster.json("bench --agents 1 --jobs 2 --queue spare");
    assert!(names(&cluster.json("ls --all"), "queue").iter().eq([&json!("spare"); 18]));
}

/// One that cannot end by itself, since the policy lets none of its jobs start.
fn stuck_bench(cluster: &Cluster) -> Process {
    cluster.set_policy("[users.admin]\nmax_share = 0.06");
    let bench = cluster.command("bench --agents 2 --jobs 5").start();
    until("its jobs wait", || cluster.json("status")["queued"].as_u64() >= Some(20));
    bench
}

#[test]
fn no_lease_of_a_client_lands_on_a_simulated_agent_and_an_interrupt_removes_them() {
    let cluster = Cluster::single("1xT4");
    let bench = stuck_bench(&cluster);
    cluster.json("token create --user ada --write-config ada.toml");
    assert_eq!(cluster.json("acquire --config ada.toml")["devices"][0]["node"], "sim-1");
    cluster.run("acquire --no-wait --config ada.toml").exits(3);
    bench.signal(Signal::SIGINT);
    bench.wait().exits(130);
    assert_eq!(names(&cluster.json("nodes"), "name"), ["sim-1"]);
    assert_eq!(names(&cluster.json("ls"), "user"), ["ada"]);
}

#[test]
fn what_a_killed_run_has_left_can_be_removed() {
    let cluster = Cluster::single("1xT4");
    drop(stuck_bench(&cluster));
    // Its agents count as in touch for 20 s more.
    assert_eq!(cluster.json("bench --clean"), json!({"nodes": 2, "jobs": 21}));
    assert_eq!(
        (names(&cluster.json("nodes"), "name"), cluster.json("ls")),
        (vec![json!("sim-1")], json!([]))
    );
}
