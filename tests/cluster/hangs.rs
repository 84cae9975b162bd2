//! A node's side of finding hangs: progress, evidence, and the diagnostic.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, Process, Run, gpulease, until, write_program};
use crate::health::{QUICK, out};
use crate::jobs::UNTIL_GO;

const STEP: &str = "echo 1 > $GPULEASE_PROGRESS_FILE";
const QUICK_STALL: &str = "--stall 1s --stall-start 1s --retries 0";

fn with_nodes(names: &[&str], flags: &str) -> (Cluster, Vec<Process>) {
    let cluster = Cluster::bare();
    let agents = names.iter().map(|name| cluster.agent(name, &format!("--ttl 2s {flags}"))).collect();
    (cluster, agents)
}

fn await_end(cluster: &Cluster, id: u64) -> Value {
    cluster.run(&format!("wait {id} --timeout 80s"));
    cluster.json(&format!("show {id}"))
}

#[track_caller]
fn assert_says(job: &Value, words: &str) {
    assert!(job.to_string().contains(words), "no {words:?} in {job:#}");
}

#[test]
fn a_stopped_rank_is_named_and_its_gang_starts_again_in_place() {
    let (cluster, _agents) = with_nodes(&["a", "b", "c"], "--simulate 1xT4");
    let user = cluster.ordinary_user();
    let script = format!(
        "[ $GPULEASE_ATTEMPT = 1 ] || exec echo \"again with token $GPULEASE_TOKEN\"
        trap 'echo rank $RANK has its signal; exit 1' TERM
        [ -O ${{GPULEASE_PROGRESS_FILE%/*}} ] || ! ln -sf elsewhere $GPULEASE_PROGRESS_FILE || exit
        {STEP}; [ $RANK != 1 ] || kill -STOP $$; sleep 1000 & wait"
    );
    let id =
        cluster.submit(&format!("--config {user}.toml --chdir / --nodes 3 --stall 2s --grace 5m"), &script);
    let first = cluster.await_attempt(id, 1);
    let waiter = cluster.submit("", "true");

    let job = await_end(&cluster, id);
    assert_eq!((&job["outcome"], &job["attempt"]), (&json!("succeeded"), &json!(2)), "{job:#}");
    assert_says(&job, &format!("rank 1 on {} was stopped", first["slices"][1]["node"].as_str().unwrap()));
    cluster
        .run(&format!("logs {id} --rank 1 --config {user}.toml"))
        .says("rank 1: stopped; its last step was 1")
        .says("rank 1 has its signal")
        .says("again with token 2");
    assert_eq!(await_end(&cluster, waiter)["outcome"], "succeeded");
}

#[test]
fn output_to_any_place_a_slow_start_and_a_save_are_no_hang() {
    let (cluster, _agents) = with_nodes(&["n"], "--simulate 16xT4");
    let repeat = |what: &str| format!("for i in $(seq 60); do {what}; sleep 0.1; done");
    let (usual, long) = ("--stall 3s --stall-start 3s", "--stall 3s --stall-start 1m");
    let cases = [
        (usual.into(), repeat("echo")),
        (format!("{usual} --output out"), repeat("echo >&2")),
        (usual.into(), format!("exec 2> own-log; {}", repeat("echo >&2"))),
        (
            usual.into(),
            format!("{} step -- sh -c '{}' > /dev/null", env!("CARGO_BIN_EXE_gpulease"), repeat("echo")),
        ),
        (usual.into(), format!("{STEP}; {}", repeat("echo >> $GPULEASE_CHECKPOINT_FILE"))),
        (usual.into(), repeat("touch $GPULEASE_PROGRESS_FILE")),
        (long.into(), format!("sleep 6; {STEP}")),
        (long.into(), format!("{STEP}; echo saving > $GPULEASE_PROGRESS_FILE; sleep 6")),
        (long.into(), format!("{STEP}; {}", repeat("dd if=/dev/zero of=weights bs=1M count=1 status=none"))),
        (String::new(), format!("set -e; {STEP}; touch $GPULEASE_PROGRESS_FILE")),
    ];
    let ids = cases.each_ref().map(|(flags, script)| cluster.submit(&format!("--retries 0 {flags}"), script));
    let hung = [
        "sleep 1000".into(),
        format!("{STEP}; while :; do echo only steps count; {STEP}; sleep 0.1; done"),
        format!("{STEP}; while :; do dd if=/dev/zero of=endless bs=1M count=1 status=none; sleep 0.1; done"),
    ];
    for id in hung.map(|script| cluster.submit(&format!("{QUICK_STALL} --output hung-out"), &script)) {
        assert_says(&await_end(&cluster, id), "no rank stands out");
        cluster.run(&format!("logs {id}")).says("the job has hung").says("    process ");
    }
    for (id, case) in ids.into_iter().zip(cases) {
        let job = await_end(&cluster, id);
        assert_eq!(job["outcome"], "succeeded", "{case:?}: {job:#}");
    }
}

#[test]
fn a_freeze_is_no_hang_and_a_new_agent_knows_of_earlier_steps() {
    let (cluster, mut agents) = with_nodes(&["n"], "--simulate 1xT4");
    let script = format!("{STEP}; {UNTIL_GO}; echo 2 > $GPULEASE_PROGRESS_FILE; sleep 1000");
    let id = cluster.submit("--ttl 2s --stall 6s --stall-start 1h --retries 0", &script);
    cluster.await_attempt(id, 1);
    until("it has started", || cluster.file("n/attempts/1/socket").exists());
    cluster.signal(1, Signal::SIGSTOP);
    let log = || std::fs::read(cluster.file("n/attempts/1/out-0-0")).unwrap_or_default();
    until("it is frozen", || String::from_utf8_lossy(&log()).contains("the job is frozen"));
    // Longer than its limit.
    std::thread::sleep(std::time::Duration::from_secs(7));
    agents.clear();
    let mut again = cluster.agent_command("n", "--allow-root --ttl 2s --simulate 1xT4");
    let again = again.stdin(std::process::Stdio::piped()).start();
    until("it is adopted", || again.stderr().contains("adopted"));
    cluster.signal(1, Signal::SIGCONT);
    until("it has thawed", || String::from_utf8_lossy(&log()).contains("the job goes on"));
    // Once the leader has heard the node a few times, it would have acted on a stall.
    cluster.submit("--wait --gpus 0", "sleep 1");
    cluster.write("go", "");
    assert_eq!(await_end(&cluster, id)["attempt"], 1);
    cluster.run(&format!("logs {id}")).says("its last step was 2");
}

#[test]
fn a_job_whose_output_nobody_reads_has_not_hung() {
    let (cluster, _agents) = with_nodes(&["n"], "--simulate 2xT4 --log-size 1MiB");
    let script = format!("{STEP}; yes | head -c 8000000");
    let mut run = cluster.sh("run --stall 3s --stall-start 3s --retries 0", &script);
    let mut run = run.stdout(std::process::Stdio::piped()).spawn().unwrap();
    until("it has started", || cluster.file("n/attempts/1/socket").exists());
    let witness = cluster.submit("--stall 5s --retries 0", &format!("{STEP}; sleep 1000"));
    await_end(&cluster, witness);
    assert_eq!(cluster.json("show 1")["status"], "running");
    let read = std::io::copy(&mut run.stdout.take().unwrap(), &mut std::io::sink()).unwrap();
    assert_eq!((read, run.wait().unwrap().code()), (8_000_000, Some(0)));
}

#[test]
fn a_node_whose_ranks_work_longer_is_named() {
    let (cluster, _agents) = with_nodes(&["a", "b", "c"], "--simulate 1xT4");
    let script = "for i in $(seq 20); do echo $i rank=$RANK work=$((RANK == 2 ? 3 : 2)); done > $GPULEASE_PROGRESS_FILE";
    let id = cluster.submit("--nodes 3", &format!("{script}; {UNTIL_GO}"));
    let slow = cluster.await_attempt(id, 1)["slices"][2]["node"].as_str().unwrap().to_string();
    until("it is named", || cluster.run("events").stdout.contains(&format!("take longer on {slow} than")));
    cluster.write("go", "");
    assert_eq!(await_end(&cluster, id)["attempt"], 1);
}

/// Runs a job on two GPUs that hangs twice by the fault of the node `n`, with this stand-in as its diagnostic.
fn suspected(name: &str, script: &str) -> (Cluster, Vec<Process>) {
    let cluster = Cluster::bare();
    cluster.set_policy(QUICK);
    write_program(&cluster.file(name), &format!("#!/bin/sh\n{script}\n"));
    let agent = cluster.agent("n", &format!("--simulate 2xT4 --ttl 2s --check-every 50ms --diagnose {name}"));
    let uuid = |index: usize| cluster.json("gpus")[index]["uuid"].as_str().unwrap().to_string();
    cluster.write("uuids", &format!("first={}\nsecond={}\n", uuid(0), uuid(1)));
    let ranks = "RANK=0 sleep 1000 & RANK=1 sh -c 'kill -STOP $$' &
        until grep -q stopped /proc/$!/status; do sleep 0.01; done; echo 0 > $GPULEASE_PROGRESS_FILE; wait";
    assert_eq!(
        await_end(&cluster, cluster.submit("--gpus 2 --stall 1s --stall-start 1m --retries 1", ranks))["attempt"],
        2
    );
    (cluster, vec![agent])
}

#[test]
fn suspected_gpus_are_tested_together_and_one_that_fails_stays_out_until_it_passes() {
    let script = "echo $GPULEASE_CHECK $GPULEASE_GPU_INDEXES >> runs; [ -e mended ] || { echo '1: bad memory'; exit 1; }";
    let (cluster, _agent) = suspected("burn", script);
    let gpus = cluster.await_gpus("only one is out", |gpus| out(gpus) == json!([1]));
    assert_eq!(gpus[1]["verdict"]["reason"], "the diagnostic burn failed: bad memory");
    cluster.write("mended", "");
    cluster.await_gpus("it is back", |gpus| out(gpus) == json!([]));
    let runs = cluster.read("runs");
    assert!(runs.starts_with("diagnose 0,1\ndiagnose 1\n") && runs.matches('0').count() == 1, "{runs}");

    gpulease("agent --diagnose /nonexistent").run().exits(2).says("is not a file that can be run");
}

#[test]
fn dcgm_is_asked_by_its_own_numbers_and_its_absence_is_no_fault_of_the_gpus() {
    let script = r#". ./uuids; echo "$*" >> calls
        [ $1 = diag ] || exec printf '| %s | Name: T4 |\n|  | Device UUID: %s |\n' 7 $first 4 $second
        printf '+----- Hardware -----+\n| memory | Fail |\n| | GPU7: Pass |\n| | GPU4: Fail |\n'; exit 226"#;
    let (cluster, _agent) = suspected("dcgmi", script);
    let gpus = cluster.await_gpus("only one is out", |gpus| out(gpus) == json!([1]));
    assert_eq!(gpus[1]["verdict"]["reason"], "dcgmi diag failed its memory test");
    assert!(cluster.read("calls").contains("diag -r 2 -i 7,4\n"));

    let (cluster, _agent) = suspected("dcgmi", "echo 'Error: unable to establish a connection'; exit 255");
    until("the admin is told", || cluster.run("nodes").stdout.contains("unable to establish a connection"));
    cluster.await_gpus("all are back", |gpus| out(gpus) == json!([]));
}
