//! Gangs that restart in place, their spares and their goodput, with real agents and processes.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, Run, eventually, until};
use crate::raw;

fn fleet(nodes: usize) -> Cluster {
    Cluster::new(&format!("--coordinators 1{}", " --simulate 1xT4".repeat(nodes)))
}

fn nodes_of(job: &Value) -> Vec<String> {
    job["slices"].as_array().unwrap().iter().map(|slice| slice["node"].as_str().unwrap().into()).collect()
}

fn metric(cluster: &Cluster, series: &str) -> f64 {
    let config = cluster.config();
    let text = raw::get(&config, 0, "/metrics", Some(&config.token)).1;
    let value = text.lines().find_map(|line| line.strip_prefix(&format!("gpulease_{series} ")));
    value.unwrap_or_else(|| panic!("{series} is not in\n{text}")).parse().unwrap()
}

fn row<'a>(rows: &'a Value, key: &str, value: &str) -> Option<&'a Value> {
    rows.as_array().unwrap().iter().find(|row| row[key] == value)
}

#[test]
fn a_failed_gang_restarts_on_its_own_gpus_ahead_of_the_queue_and_shows_what_that_cost() {
    let cluster = fleet(2);
    let script = r#"
        echo >> "$GPULEASE_CHECKPOINT_FILE"
        until [ -e go-$GPULEASE_ATTEMPT ]; do sleep 0.05; done
        [ $GPULEASE_ATTEMPT = 2 ] || { [ $GPULEASE_NODE_RANK = 0 ] && exec sleep 600; exit 7; }"#;
    let gang = cluster.submit("--nodes 2", script);
    let first = cluster.await_lease(gang, |job| job["job"]["checkpointed"].is_string());
    assert_eq!(
        first["lost_seconds"],
        json!({"detection": 0.0, "waiting": 0.0, "restart": 0.0, "redone": 0.0})
    );
    let waiter = cluster.submit("", "true");

    cluster.write("go-1", "");
    let second = cluster.await_attempt(gang, 2);
    assert_eq!(second["devices"], first["devices"]);
    assert!(second["token"].as_u64() > first["token"].as_u64());
    let recovery = &second["job"]["recovery"];
    assert_eq!([&recovery["restarts_in_place"], &recovery["replaced_nodes"]], [1, 0]);
    assert_eq!(cluster.json(&format!("show {waiter}"))["attempt"], 0);
    assert_eq!(metric(&cluster, "restarts_in_place_total"), 1.0);

    cluster.write("go-2", "");
    let ended = cluster.json(&format!("wait {gang}"));
    let stretches = ended["job"]["timeline"].as_array().unwrap();
    let seconds = |is_it: &dyn Fn(&Value) -> bool| -> f64 {
        stretches.iter().filter(|it| is_it(&it["phase"])).map(|it| it["seconds"].as_f64().unwrap()).sum()
    };
    let goodput = ended["goodput"].as_f64().unwrap();
    assert!(0.0 < goodput && goodput < 1.0, "{ended}");
    assert!((goodput - seconds(&|phase| phase == "kept") / seconds(&|_| true)).abs() < 1e-5, "{ended}");
    for phase in ["kept", "redone", "detection", "waiting", "restart"] {
        let series = format!(r#"queue_job_gpu_seconds_total{{parent="",phase="{phase}",queue="default"}}"#);
        let (counted, own) = (metric(&cluster, &series), seconds(&|it| it == phase));
        // The waiter may have added to the kept work by now.
        let is_right = (counted - 2.0 * own).abs() < 1e-6 || (phase == "kept" && counted > 2.0 * own);
        assert!(is_right, "{phase} is {counted} for {ended}");
        assert!(phase == "kept" || (ended["lost_seconds"][phase].as_f64().unwrap() - own).abs() < 1e-6);
    }

    let kept = eventually("the history has it", || cluster.json(&format!("history {gang}")).get(0).cloned());
    assert_eq!((&kept["goodput"], &kept["job"]["timeline"]), (&ended["goodput"], &ended["job"]["timeline"]));
    cluster
        .run(&format!("history {gang} --csv"))
        .says("goodput,lost_detection_seconds")
        .says(&goodput.to_string());
    cluster.run(&format!("show {gang}")).says("restarted in place").says("lost time").says("kept work");
}

#[test]
fn a_lost_node_is_replaced_by_a_borrowed_spare_and_the_bill_shows_who_paid() {
    let cluster = Cluster::bare();
    let agents = ["a", "b", "c"].map(|name| cluster.agent(name, "--simulate 1xT4 --ttl 3s"));
    cluster.set_policy("[queues.lab]\n[spares.warm]\nsize = 1\nnodes = ['c']\nqueue = 'lab'");
    let spare = || row(&cluster.json("nodes"), "name", "c").unwrap().clone();
    until("c is a spare", || {
        spare()["spare"] == json!({"node": "c", "job": null, "pool": "warm", "ready": true})
    });
    assert_eq!(spare()["gpus_by_state"]["kept"], 1);
    cluster.run("nodes").says("a spare of pool warm");
    assert_eq!(metric(&cluster, r#"spare_nodes{pool="warm",state="ready"}"#), 1.0);

    let gang = cluster.submit("--nodes 2 --queue lab --ttl 3s --grace 1s", "exec sleep 600");
    assert_eq!(nodes_of(&cluster.await_attempt(gang, 1)), ["a", "b"]);
    let slow_to_leave = cluster.submit("--grace 1m", "exec sleep 600");
    let borrower = cluster.submit("--grace 1s", "exec sleep 600");
    assert_eq!(nodes_of(&cluster.await_attempt(borrower, 1)), ["c"]);

    agents[1].signal(Signal::SIGKILL);
    let restarted = cluster.await_attempt(gang, 2);
    assert_eq!(nodes_of(&restarted), ["a", "c"]);
    assert_eq!(restarted["job"]["recovery"]["replaced_nodes"], 1);
    assert!(restarted["lost_seconds"]["detection"].as_f64() > Some(1.0), "{restarted}");
    assert_eq!(cluster.json(&format!("show {slow_to_leave}"))["attempt"], 0);
    cluster.run(&format!("show {borrower}")).says("needs the spare node that it had borrowed");

    let bill = cluster.run("usage --json --since 1h --by user,queue,class").json();
    let paid = row(&bill, "class", "spare").unwrap_or_else(|| panic!("{bill}"));
    assert_eq!([&paid["user"], &paid["queue"]], ["pool warm", "lab"]);
    for (by, name) in [("user", "pool warm"), ("class", "spare")] {
        let meters = cluster.json(&format!("usage --by {by}"));
        let metered = row(&meters, by, name).unwrap_or_else(|| panic!("{meters}"))["gpu_hours"].as_f64();
        let gpu_ms = [metered, paid["gpu_hours"].as_f64()].map(|hours| hours.unwrap() * 3.6e6);
        assert!(gpu_ms[0] > 0.0 && (gpu_ms[0] - gpu_ms[1]).abs() < 20.0, "{meters} against {bill}");
    }
}

#[test]
fn a_drain_moves_a_node_after_the_next_checkpoint_and_a_gang_without_a_replacement_keeps_the_rest() {
    let cluster = fleet(3);
    let script = r#"
        until [ -e save-$GPULEASE_ATTEMPT ]; do sleep 0.05; done
        echo >> "$GPULEASE_CHECKPOINT_FILE"; exec sleep 600"#;
    let gang = cluster.submit("--nodes 2 --spares 1", script);
    let first = cluster.await_lease(gang, |job| job["job"]["recovery"]["spares"][0]["ready"] == true);
    let (nodes, spare) = (nodes_of(&first), first["job"]["recovery"]["spares"][0]["node"].as_str().unwrap());
    cluster.run(&format!("show {gang}")).says(&format!("1 of 1 ready: {spare}"));

    cluster.json(&format!("node drain {} --deadline 1h", nodes[1]));
    let drained = cluster.json(&format!("show {gang}"));
    assert_eq!((&drained["status"], &drained["attempt"]), (&json!("running"), &json!(1)));
    cluster.write("save-1", "");
    let moved = cluster.await_attempt(gang, 2);
    assert_eq!(nodes_of(&moved), [&nodes[0], spare]);
    assert_eq!(moved["job"]["retries_used"], 0);

    cluster.json(&format!("node drain {spare} --deadline 0s"));
    let waiting = cluster.await_status(gang, "queued");
    let kept = &waiting["job"]["recovery"]["kept"];
    assert_eq!((&kept["nodes"], &kept["missing"]), (&json!([nodes[0]]), &json!(1)));
    assert_eq!(waiting["job"]["reason_code"], "replacement");
    cluster.run("ls").says("it keeps 1 node");
    cluster.run("slurm squeue").says(" PD ").says("(Resources)");
    cluster.json(&format!("node resume {}", nodes[1]));
    assert_eq!(nodes_of(&cluster.await_attempt(gang, 3)), nodes);
}

#[test]
fn bad_flags_are_refused_with_their_fix_and_a_batch_script_can_set_good_ones() {
    let cluster = fleet(2);
    for (flags, problem) in [
        ("--stall 0", "must be from 1s"),
        ("--stall soon", "like 90s or 10m, or auto"),
        ("--stall-start 1m", "needs --stall"),
        ("--spares 1", "is for a job on several nodes"),
        ("--nodes 2 --spares 1 --no-requeue", "cannot go with no-requeue"),
        ("--nodes 2 --spares 513", "512"),
    ] {
        cluster.sh(&format!("submit {flags}"), "true").run().exits(2).says(problem);
    }
    cluster.sh("submit --nodes 2 --spares 2", "true").run().says("recovery.max_spares");

    let asked = |words: &str| {
        let job = cluster.json(&format!("submit --hold {words}"))["job"].clone();
        json!([job["stall"]["limit"], job["stall"]["start"], job["retries"]])
    };
    assert_eq!(asked("--stall auto -- true"), json!([null, null, 1]));
    assert_eq!(asked("--stall 1m --no-requeue -- true"), json!([60.0, null, 0]));
    cluster.write("job.sh", "#!/bin/sh\n#SBATCH -n 1\n#GPULEASE --stall 5m --stall-start=1h\ntrue\n");
    assert_eq!(asked("job.sh"), json!([300.0, 3600.0, 1]));
    assert_eq!(asked("--stall 2m --retries 3 job.sh"), json!([120.0, 3600.0, 3]));
    let id = cluster.run("slurm sbatch --parsable --hold job.sh").exits(0).stdout;
    assert_eq!(cluster.json(&format!("show {}", id.trim()))["job"]["stall"]["limit"], 300.0);
}

#[test]
fn a_quiet_gang_is_flagged_until_it_speaks_again() {
    let cluster = fleet(2);
    cluster.set_policy("[recovery]\nquiet_after = '1s'");
    let gang = cluster.submit("--nodes 2", "while sleep 0.05; do [ ! -e speak ] || echo; done");
    let wait = cluster.command(&format!("wait {gang}")).start();
    let quiet = cluster.await_lease(gang, |job| job["quiet"] == true);
    assert!(quiet["status"] == "running" && quiet["job"]["recovery"]["quiet_since"].is_string(), "{quiet}");
    cluster.run("ls").says("running (quiet)").says("may have hung");
    assert_eq!(metric(&cluster, r#"queue_quiet{parent="",queue="default"}"#), 1.0);
    until("`wait` tells of it", || wait.stderr().contains("is quiet: it has made no progress"));

    cluster.write("speak", "");
    assert_eq!(cluster.await_lease(gang, |job| job["quiet"] == false)["attempt"], 1);
}

#[test]
fn a_hung_job_has_failed_even_if_it_then_exits_with_zero() {
    let cluster = fleet(1);
    let script = "trap 'exit 0' TERM; sleep 600 & wait";
    let ran = cluster.sh("run --restart --stall 1s --stall-start 1s", script).run().exits(1);
    ran.says("runs again, as attempt 2, in place").says("job 1 failed: hung: it made no progress");
    let job = cluster.run("wait 1 --json").exits(1).json();
    assert_eq!([&job["outcome"], &job["job"]["reason_code"]], ["failed", "hung"]);
    assert_eq!([&job["job"]["recovery"]["hangs"], &job["job"]["recovery"]["last_hang"]["attempt"]], [2, 2]);
    cluster.run("slurm sacct -X -n -P -j 1 -o state,exitcode").says("FAILED|1:0");
    cluster.run("events").says(" hung ");
    assert_eq!(metric(&cluster, "hangs_total"), 2.0);
}
