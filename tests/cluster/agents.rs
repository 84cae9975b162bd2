//! Agents that die, pause and come back, and coordinators that do so under their jobs.

mod freeze;
mod results;
mod short_jobs;
mod token_reuse;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::harness::{Cluster, Run, is_alive, until};
use crate::jobs::UNTIL_GO;

pub const SLEEPER: &str = "echo $$ > pid-$GPULEASE_ID-$GPULEASE_ATTEMPT; exec sleep 1000";

#[test]
fn a_restarted_agent_adopts_its_jobs_and_reports_an_exit_in_the_gap() {
    let cluster = Cluster::bare();
    let agent = cluster.agent("n", "--simulate 4xT4");
    cluster.sh("run", "echo x >> finished").run().exits(0);
    cluster.submit("", "echo $$ >> stays; echo before; until [ -e end ]; do sleep 0.05; done; echo after");
    cluster.submit("", &format!("echo $$ >> leaves; {UNTIL_GO}; exit 4"));
    let (stays, leaves) = (cluster.pid_in("stays"), cluster.pid_in("leaves"));
    drop(agent);
    cluster.write("go", "");
    until("one has exited", || !is_alive(leaves));

    let _agent = cluster.agent("n", "--simulate 4xT4");
    cluster.run("wait 3").exits(4);
    cluster.run("exec 2 -- true").exits(0);
    assert!(is_alive(stays));
    cluster.write("end", "");
    assert_eq!(cluster.run("logs -f 2").stdout, "before\nafter\n");
    assert_eq!([cluster.read("finished"), cluster.read("stays")], ["x\n".into(), format!("{stays}\n")]);
}

#[test]
fn the_gpu_of_a_job_that_is_slow_to_die_stays_charged_across_restarts() {
    let cluster = Cluster::new("--no-agent");
    let agent = cluster.agent("n", "--simulate 1xT4");
    cluster.submit("--grace 10m", &format!("trap 'touch told' TERM; echo $$ > pid; {UNTIL_GO}"));
    let pid = cluster.pid_in("pid");
    let next = cluster.submit("", &format!("! kill -0 {pid}"));
    cluster.run("cancel 1").exits(0);
    until("it has its signal", || cluster.file("told").exists());
    cluster.signal(cluster.leader(), Signal::SIGKILL);
    drop(agent);
    let _agent = cluster.agent("n", "--simulate 1xT4");
    assert_eq!(
        [1, next].map(|id| cluster.json(&format!("show {id}"))["status"].clone()),
        ["stopping", "queued"]
    );
    cluster.write("go", "");
    cluster.run(&format!("wait {next}")).exits(0);
}

#[test]
fn a_job_on_a_silent_node_is_requeued_and_its_gpu_unused_until_the_old_attempt_is_dead() {
    let cluster = Cluster::bare();
    let first = cluster.agent("a", "--simulate 1xT4 --ttl 3s");
    cluster.submit("--ttl 4s", SLEEPER);
    let (old, _second) = (cluster.pid_in("pid-1-1"), cluster.agent("b", "--simulate 1xT4"));
    first.signal(Signal::SIGSTOP);
    cluster.pid_in("pid-1-2");
    let job = cluster.json("show 1");
    assert_eq!((&job["devices"][0]["node"], &job["token"]), (&json!("b"), &json!(2)));
    assert_eq!(job["job"]["past"][0]["reason"], "node a was lost");
    cluster.run("check 1 --token 1").exits(4);
    cluster.run("acquire --no-wait").exits(3);
    cluster.run("logs 1").exits(1).says("node a is silent");

    let next = cluster.submit("", &format!("! kill -0 {old}"));
    assert!(is_alive(old));
    first.signal(Signal::SIGCONT);
    cluster.run(&format!("wait {next}")).exits(0);
}

#[test]
fn a_fenced_job_is_dead_before_it_runs_again() {
    let cluster = Cluster::bare();
    let first = cluster.agent("a", "--simulate 1xT4");
    let script = "[ -e pid ] && exec test ! -e /proc/$(cat pid); echo $$ > pid; exec sleep 1000";
    cluster.submit("--on-lost fence --ttl 8s", script);
    let (_, _second) = (cluster.pid_in("pid"), cluster.agent("b", "--simulate 1xT4"));
    drop(first);
    assert_eq!(cluster.run("wait 1 --json").exits(0).json()["attempt"], 2);
}

#[test]
fn a_job_that_waits_for_its_node_stays_charged_until_the_node_is_removed() {
    let cluster = Cluster::bare();
    let first = cluster.agent("a", "--simulate 2xT4 --ttl 3s");
    cluster.submit("--on-lost wait --ttl 3s", SLEEPER);
    cluster.submit("--ttl 4s", SLEEPER);
    let (_, _second) = (cluster.pid_in("pid-2-1"), cluster.agent("b", "--simulate 2xT4"));
    cluster.run("node remove b").exits(1).says("is in touch");
    drop(first);
    cluster.pid_in("pid-2-2");
    let job = cluster.json("show 1");
    assert_eq!((&job["attempt"], &job["reason"]), (&json!(1), &json!("node a is silent")));

    cluster.run("node remove a").exits(0);
    cluster.pid_in("pid-1-2");
    let _back = cluster.agent("a", "--simulate 2xT4");
    assert!(!is_alive(cluster.pid_in("pid-1-1")) && !is_alive(cluster.pid_in("pid-2-1")));
}

#[test]
fn neither_an_election_nor_the_loss_of_quorum_kills_a_job() {
    let mut cluster = Cluster::new("--simulate 2xT4");
    let run = cluster.sh("run", &format!("echo $$ > pid; echo before; {UNTIL_GO}; echo after")).start();
    let pid = cluster.pid_in("pid");
    cluster.submit("--on-lost fence --ttl 2s", "echo $$ > fenced; exec sleep 1000");
    let fenced = cluster.pid_in("fenced");
    cluster.signal(cluster.leader(), Signal::SIGKILL);
    cluster.await_agreement();
    cluster.stop(Signal::SIGTERM).says("Jobs are still running");
    until("the fenced job has died", || !is_alive(fenced));

    cluster.resume("");
    assert!(is_alive(pid));
    cluster.write("go", "");
    assert_eq!(run.wait().exits(0).stdout, "before\nafter\n");
    assert_eq!(cluster.json("show 1")["attempt"], 1);
}

#[test]
fn a_job_whose_shim_is_killed_is_cleared_away_before_its_gpu_is_used() {
    for cgroups in ["auto", "off"] {
        let cluster = Cluster::bare();
        let _agent = cluster.agent("n", &format!("--simulate 1xT4 --cgroups {cgroups}"));
        cluster.submit("", "echo $PPID > shim; echo $$ > pid; exec sleep 1000");
        let pid = cluster.pid_in("pid");
        kill(Pid::from_raw(cluster.pid_in("shim")), Signal::SIGKILL).unwrap();
        cluster.run("wait 1").exits(137).says("because its shim was");
        assert!(!is_alive(pid));
    }
}

#[test]
fn a_node_that_restarts_costs_its_job_no_retry() {
    let cluster = Cluster::bare();
    let agent = cluster.agent("n", "--simulate 1xT4 --cgroups off");
    cluster.submit("", &format!("echo $PPID > shim; {SLEEPER}"));
    let pids = [cluster.pid_in("pid-1-1"), cluster.pid_in("shim")];
    drop(agent);
    pids.into_iter().rev().for_each(|pid| kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap());
    until("the shim has gone", || !is_alive(pids[1]));
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    cluster.write(
        "n/attempts/1/record",
        &cluster.read("n/attempts/1/record").replace(boot.trim(), &"0".repeat(36)),
    );

    let _agent = cluster.agent("n", "--simulate 2xH100 --cgroups off");
    cluster.pid_in("pid-1-2");
    assert_eq!(cluster.json("show 1")["job"]["past"][0]["reason"], "its node was restarted");
    assert_eq!(cluster.json("gpus")[1]["model"], "H100");
}

#[test]
fn a_job_that_a_shutdown_stops_is_requeued_whatever_its_code() {
    let cluster = Cluster::single("1xT4");
    cluster.submit("", "[ $GPULEASE_ATTEMPT = 2 ] && exit; trap 'exit 0' TERM; echo $PPID > shim; echo $$ > pid; while :; do sleep 0.05; done");
    for pid in [cluster.pid_in("pid"), cluster.pid_in("shim")].into_iter().rev() {
        kill(Pid::from_raw(pid), Signal::SIGTERM).unwrap();
        until("the signal is taken", || {
            gpulease::process::tree::status(Pid::from_raw(pid)).is_none_or(|status| status.shdpnd == 0)
        });
    }
    assert_eq!(
        cluster.run("wait 1 --json").exits(0).json()["job"]["past"][0]["reason"],
        "its node was shut down"
    );
}

#[test]
fn a_victim_whose_shim_is_killed_is_requeued() {
    let cluster = Cluster::single("1xT4");
    cluster.submit(
        "--grace 10m",
        "[ $GPULEASE_ATTEMPT = 2 ] && exit; trap '' TERM; echo $PPID > shim; sleep 1000",
    );
    let shim = cluster.pid_in("shim");
    cluster.submit("--priority 1", "true");
    kill(Pid::from_raw(shim), Signal::SIGKILL).unwrap();
    cluster.run("wait 1").exits(0);
}

#[test]
fn an_agent_whose_directory_is_deleted_exits_and_its_jobs_die() {
    let cluster = Cluster::bare();
    let agent = cluster.agent("n", "--simulate 1xT4");
    cluster.submit("", SLEEPER);
    let pid = cluster.pid_in("pid-1-1");
    until("it is deleted", || std::fs::remove_dir_all(cluster.file("n")).is_ok());
    agent.wait().exits(1).says("was deleted");
    until("the job has died", || !is_alive(pid));
}

#[test]
fn an_agent_is_refused_what_is_not_its_own() {
    let cluster = Cluster::bare();
    let agent = cluster.agent("n", "--simulate 1xT4");
    let other = |flags: &str| cluster.run(&format!("agent --simulate 1xT4 --config n.toml {flags}")).exits(1);
    other("--dir n --name n").says("is locked");
    other("--dir twin --name n").says("has another agent");
    other("--dir m --name m").says("is not for node m");
    cluster.run("ls --config n.toml").exits(1).says("an agent's token");
    cluster.run("submit --config n.toml -- true").exits(1).says("an agent's token");
    cluster.json("token create --user n --write-config user.toml");
    cluster
        .run("agent --simulate 1xT4 --config user.toml --dir u --name n")
        .exits(1)
        .says("is not for a node");

    drop(agent);
    other("--dir n --name renamed").says("give --name n");
    let newer = cluster.read("n/agent.json").replace("\"format\":1", "\"format\":2");
    cluster.write("n/agent.json", &newer);
    other("--dir n --name n").says("newer format");
    assert_eq!(cluster.read("n/agent.json"), newer);
}
