//! What `gpulease step` runs, and where.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;

use super::Lab;
use crate::harness::{Cluster, Run, is_alive, until};

const JOB: &str = "--nodes 2 --gpus 2 --cpus 2 --first-node-only --retries 0";

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// A job that only waits, for steps from outside.
fn waiting_job(lab: &Lab) -> u64 {
    let id = lab.submit(JOB, "exec sleep 600");
    lab.cluster.await_status(id, "running");
    id
}

#[test]
fn each_task_has_its_rank_its_gpus_and_the_variables_of_its_caller_and_its_node() {
    let lab = Lab::new(Cluster::single("2x2xH100"));
    let script = r#"export WORD=hello; ulimit -n 777; mkdir sub; cd sub
        $G step --label --tasks 4 --gpus-per-task 1 -- sh -c 'touch $TMPDIR/x
            echo $WORD ${PWD##*/} step $GPULEASE_STEP_ID node $NODE_RANK gpu $CUDA_VISIBLE_DEVICES $RANK/$WORLD_SIZE'
        $G step --on ${GPULEASE_NODES#*,} --output 'out-%s-%t' -- sh -c 'echo $GPULEASE_NODE_RANK $CUDA_VISIBLE_DEVICES ${RANK-none} $(ulimit -n) >&2'
        $G step --tasks 3 -- sh -c 'exit $((GPULEASE_TASK_RANK * 2))'"#;
    let ran = lab.sh(&format!("run {JOB}"), script).run().exits(4).says("task 2 on");
    let expected = [
        "0: hello sub step 0 node 0 gpu 0 0/4",
        "1: hello sub step 0 node 0 gpu 1 1/4",
        "2: hello sub step 0 node 1 gpu 0 2/4",
        "3: hello sub step 0 node 1 gpu 1 3/4",
    ];
    assert_eq!(sorted(&ran.stdout), expected);
    assert_eq!(lab.read("sub/out-1-0"), "1 0,1 none 777\n");
}

#[test]
fn steps_wait_for_each_others_resources_unless_they_overlap() {
    let lab = Lab::new(Cluster::single("2x2xH100"));
    let id = waiting_job(&lab);
    let step = |flags: &str, script: &str| lab.sh(&format!("step --job {id} {flags}"), script);
    let hold = "echo $GPULEASE_NODE_RANK.$CUDA_VISIBLE_DEVICES >> held; exec sleep 600";
    let one = "--tasks 1 --cpus-per-task 1 --gpus-per-task 1";
    let mut four: Vec<_> = (0..4).map(|_| step(one, hold).start()).collect();
    until("four steps run", || lab.read("held").lines().count() == 4);
    assert_eq!(sorted(&lab.read("held")), ["0.0", "0.1", "1.0", "1.1"]);
    step("--no-wait", "true").run().exits(3).says("other steps have");
    step("--overlap", "true").run().exits(0);
    step("--gpus-per-task 3", "true").run().exits(1).says("needs 3 GPUs on a node, and the job has 2");
    step("--nodes 3", "true").run().exits(1).says("needs 3 nodes");
    let fifth = step(one, "echo fifth").start();
    until("the fifth waits", || fifth.stderr().contains("waits for"));

    lab.command(&format!("steps {id} --step 2 --cancel")).run().exits(0);
    assert_eq!(fifth.wait().exits(0).stdout, "fifth\n");
    let listed = lab.command(&format!("steps {id} --json")).run().json();
    let states: Vec<_> =
        listed.as_array().unwrap().iter().map(|step| step["state"].as_str().unwrap()).collect();
    assert_eq!(states, ["running", "running", "cancelled", "running", "succeeded", "succeeded"]);
    lab.command(&format!("steps {id} --signal TERM")).run().exits(0);
    let mut codes: Vec<_> = four.drain(..).map(|step| step.wait().code).collect();
    codes.sort_unstable();
    assert_eq!(codes, [137, 143, 143, 143]);

    lab.cluster.json("token create --user stranger --write-config stranger.toml");
    lab.cluster
        .sh(&format!("step --job {id} --config stranger.toml"), "true")
        .run()
        .exits(1)
        .says("belongs to");
    lab.cluster.run(&format!("steps {id} --config stranger.toml")).exits(1).says("belongs to");
}

#[test]
fn tasks_get_input_signals_and_a_terminal_and_leave_nothing_behind() {
    let lab = Lab::new(Cluster::single("2x2xH100"));
    let id = waiting_job(&lab);
    let step = |flags: &str, script: &str| lab.sh(&format!("step --job {id} {flags}"), script);
    let mut counting = step("--tasks 3", "wc -c").stdin(Stdio::piped()).start();
    counting.stdin().write_all(&vec![b'x'; 1_000_000]).unwrap();
    assert_eq!(counting.wait().exits(0).stdout, "1000000\n".repeat(3));
    step("--tasks 1 --terminal", "test -t 0 && echo on a terminal").run().exits(0).says("on a terminal\r\n");
    lab.command(&format!("step --job {id} -- ./no-such-program")).run().exits(127).says("was not found");

    let trapping = step("", "trap 'echo got it; exit' USR1; echo up; while :; do sleep 0.1; done").start();
    until("both tasks are up", || trapping.stdout() == "up\nup\n");
    trapping.signal(Signal::SIGUSR1);
    assert_eq!(trapping.wait().stdout, "up\nup\ngot it\ngot it\n");
    step("--kill-on-failure", "[ $GPULEASE_TASK_RANK = 0 ] || exit 5; exec sleep 600").run().exits(5);

    step("--tasks 1", "setsid sleep 600 & echo $! > daemon").run().exits(0);
    assert!(!is_alive(lab.cluster.pid_in("work/daemon")));
}

#[test]
fn each_task_gets_the_jobs_notice_once_and_time_to_save() {
    let lab = Lab::new(Cluster::single("2x2xH100"));
    let task = "trap 'echo notice >> log; sleep 0.5; echo saved >> log; exit' TERM; echo up >> log; while :; do sleep 0.1; done";
    lab.cluster.write("task.sh", task);
    let script = "trap : TERM; $G step -- sh ../task.sh; $G step -- sh -c 'sleep 1; echo after >> log'";
    let id = lab.submit(&format!("{JOB} --grace 10m"), script);
    until("both tasks are up", || lab.read("log") == "up\nup\n");
    lab.command(&format!("cancel {id}")).run().exits(0);
    lab.cluster.await_status(id, "ended");
    assert_eq!(
        sorted(&lab.read("log")),
        ["after", "after", "notice", "notice", "saved", "saved", "up", "up"]
    );
}
