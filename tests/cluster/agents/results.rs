//! What a job's outcome, log and `show` say of the processes that were killed in it, and whose logs a node keeps.

use std::fs;

use crate::harness::{Cluster, Run, is_alive, skip, until, write_program};
use crate::isolation::nobody;
use crate::jobs::UNTIL_GO;

const HOG: &str = "head -c 500000000 /dev/zero | tail -c 400000000 > /dev/null";

#[test]
fn a_job_whose_child_is_killed_for_memory_fails_and_its_dependent_does_not_run() {
    let cluster = Cluster::single("1xT4");
    if cluster.run("nodes").stdout.contains("--memory is not enforced") {
        return skip("it needs cgroups that this account can make");
    }
    cluster.submit("--memory 64MiB", &format!("{HOG} & wait; echo all parts written"));
    cluster.submit("--after ok:1", "touch used");
    cluster
        .run("wait 1")
        .exits(137)
        .says("exited with code 0, but one of its processes was killed for want of memory");
    cluster.run("logs 1").says("all parts written").says("its limit is 64MiB");
    assert_eq!(cluster.await_status(2, "ended")["outcome"], "cancelled");

    // Its owner has seen that for themselves.
    cluster.submit("--memory 64MiB", UNTIL_GO);
    cluster.sh("exec 3", HOG).run().exits(137);
    cluster.write("go", "");
    cluster.run("wait 3").exits(0);
}

#[test]
fn a_container_that_ran_out_of_memory_fails() {
    let cluster = Cluster::bare();
    let runtime = "#!/bin/sh\ncase \"$*\" in inspect*OOMKilled*) echo true;; esac
        for word; do case $word in --cidfile=*) echo 1 > ${word#*=};; --rm) exit 125;; esac; done";
    write_program(&cluster.file("docker"), runtime);
    let mut agent = cluster.agent_command("n", "--allow-root --simulate 1xT4 --container-runtime docker");
    agent.env("PATH", cluster.file(""));
    let _agent = cluster.start_agent("n", agent);
    cluster.run("submit --wait --memory 64MiB --image any -- true").exits(137).says("for want of memory");
}

#[test]
fn the_log_and_show_say_that_what_a_job_left_running_was_killed() {
    for cgroups in ["auto", "off"] {
        let cluster = Cluster::bare();
        let _agent = cluster.agent("n", &format!("--simulate 1xT4 --cgroups {cgroups}"));
        cluster.sh("submit --wait", "sleep 1000 & echo $! > pid").run().exits(0);
        assert!(!is_alive(cluster.pid_in("pid")));
        cluster.run("logs 1").says("1 process that it left running was killed (sleep)");
        cluster.run("show 1").says("exited with code 0; 1 process that it left running was killed");
        let tidy = cluster.sh("submit --wait --json", "sleep 0.1 & wait").run().exits(0).json();
        assert_eq!(tidy["reason"], "exited with code 0");
    }
}

#[test]
fn a_flood_of_logs_pushes_out_only_those_of_its_own_user_also_after_a_restart() {
    if nobody().is_none() {
        return;
    }
    let (cluster, flags) = (Cluster::bare(), "--simulate 1xT4 --log-size 1MiB --kept-logs-size 2MiB");
    let agent = cluster.agent("n", flags);
    cluster.json("token create --user nobody --write-config nobody.toml");
    let flood = || {
        let mut submit =
            cluster.sh("submit --wait --array 0-3 --chdir / --config nobody.toml", "yes | head -c 900000");
        submit.run().exits(0);
    };
    cluster.sh("submit --wait", "echo a result").run().exits(0);
    flood();
    drop(agent);
    let _agent = cluster.agent("n", flags);
    flood();
    until("the flood's oldest logs are gone", || fs::read_dir(cluster.file("n/logs")).unwrap().count() <= 3);
    cluster.run("logs 2").exits(1).says("no longer has its log");
    assert_eq!(cluster.run("logs 1").exits(0).stdout, "a result\n");
}

#[test]
fn all_jobs_of_an_account_together_have_at_most_half_of_the_kernels_processes() {
    let cluster = Cluster::single("1xT4");
    let read =
        |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap().trim().parse::<u64>().unwrap();
    let limits = cluster.sh("run", "grep 'Max processes' /proc/self/limits").run().exits(0).stdout;
    let hard: u64 = limits.split_whitespace().nth(3).unwrap().parse().unwrap();
    assert!(hard <= read("pid_max").min(read("threads-max")) / 2, "{limits}");
}
