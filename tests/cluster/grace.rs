//! Notice, grace and requeue, for real processes.

use serde_json::json;

use crate::harness::{Cluster, Run, is_alive, until};

#[test]
fn the_signal_reaches_the_trainer_behind_a_shell_and_nothing_outlives_the_grace() {
    let cluster = Cluster::single("1xT4");
    let trainer = r#"
        [ $GPULEASE_ATTEMPT = 2 ] && exit 0
        trap 'cp "$GPULEASE_NOTICE_FILE" deadline; sleep 0.3; echo saved; exit 0' USR1
        setsid sh -c 'trap "" USR1 TERM; echo $$ > daemon; while :; do sleep 1; done' &
        [ -e "$GPULEASE_NOTICE_FILE" ] || echo $$ > trainer
        while :; do sleep 0.05; done 2> /dev/null"#;
    cluster.write("train.sh", trainer);
    cluster.submit("--signal USR1 --grace 4s", "sh train.sh; true");
    let (daemon, trainer) = (cluster.pid_in("daemon"), cluster.pid_in("trainer"));
    let script = format!("date +%s > next; ! kill -0 {daemon} && ! kill -0 {trainer}");
    cluster.sh("run --priority 1", &script).run().exits(0);

    let job = cluster.run("wait 1 --json").exits(0).json();
    assert_eq!(job["attempt"], json!(2));
    cluster.run("logs 1").says("saved\ngpulease: the command has exited, and ").says("left running");
    let seconds = |name| cluster.read(name).trim().parse::<u64>().unwrap();
    assert!(seconds("next") >= seconds("deadline"), "the daemon had its whole grace");
    assert!(!is_alive(daemon));
}

#[test]
fn a_trainers_tee_and_workers_live_until_it_has_saved() {
    if std::process::Command::new("python3").arg("--version").output().is_err() {
        return crate::harness::skip("it needs python3");
    }
    let trainer = r#"
import os, signal, subprocess, time
told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(1))
worker = os.fork()
if worker == 0:
    # As a data loader does, it dies of the signal in a handler of its own.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    print("ready", flush=True)
    time.sleep(1000)
helper = subprocess.Popen(["sleep", "1000"])
while not told:
    time.sleep(0.02)
time.sleep(0.6)
print("saved with", os.waitpid(worker, os.WNOHANG), helper.poll(), flush=True)
"#;
    let cluster = Cluster::single("1xT4");
    cluster.write("train.py", trainer);
    for (id, how) in [(1, "run"), (3, "hold")] {
        cluster.write("log", "");
        let _victim = cluster
            .sh(
                &format!("{how} --grace 10m"),
                "[ $GPULEASE_ATTEMPT = 1 ] || exit; python3 train.py | tee log; touch went-on",
            )
            .start();
        until("it is ready", || cluster.read("log") == "ready\n");
        // Long before the grace is over, so the helpers have had the signal too.
        cluster.sh("run --priority 1", "true").run().exits(0);
        cluster.await_status(id, "ended");
        assert_eq!(cluster.read("log"), "ready\nsaved with (0, 0) None\n");
        assert!(!cluster.file("went-on").exists());
    }
}

#[test]
fn what_a_script_starts_after_its_trainer_has_saved_gets_no_signal() {
    let cluster = Cluster::single("1xT4");
    // `timeout` is a program that handles the signal and is no shell.
    let script = "trap : TERM; timeout 1000 sh -c 'touch up; exec sleep 1000'; sleep 1 && touch copied";
    let id = cluster.submit("--grace 10m", script);
    until("it is up", || cluster.file("up").exists());
    cluster.run(&format!("cancel {id}")).exits(0);
    cluster.await_status(id, "ended");
    assert!(cluster.file("copied").exists());
}

#[test]
fn a_victim_that_exits_is_requeued_ahead_of_younger_jobs_whatever_its_code() {
    let cluster = Cluster::single("1xT4");
    let victim = "echo victim $GPULEASE_ATTEMPT >> order; [ $GPULEASE_ATTEMPT = 2 ] && exit 0
                  trap 'exit 0' TERM; echo $$ > pid; while :; do sleep 0.05; done";
    cluster.submit("--grace 10m", victim);
    cluster.pid_in("pid");
    let younger = cluster.submit("", "echo younger >> order");
    // Long before the grace is over.
    cluster.sh("run --priority 1", "echo strong >> order").run().exits(0);
    cluster.run(&format!("wait {younger}")).exits(0);
    assert_eq!(cluster.read("order"), "victim 1\nstrong\nvictim 2\nyounger\n");
    cluster.run("events").says("requeued").says("preempted by job 3");
}

#[test]
fn the_timer_of_an_old_grace_does_nothing_to_the_next_attempt() {
    let cluster = Cluster::single("1xT4");
    let victim = "echo $$ > pid-$GPULEASE_ATTEMPT; [ $GPULEASE_ATTEMPT = 1 ] && exec sleep 1000; sleep 2";
    cluster.submit("--grace 1s", victim);
    cluster.pid_in("pid-1");
    cluster.sh("run --priority 1", "true").run().exits(0);
    assert_eq!(cluster.run("wait 1 --json").exits(0).json()["attempt"], 2);
}

#[test]
fn a_time_limit_gives_notice_and_then_ends_the_job() {
    let cluster = Cluster::single("1xT4");
    cluster
        .sh("run --time 1s --grace 1s --retries 2", "trap '' TERM; sleep 1000")
        .run()
        .says("timed_out: reached its time limit");
    assert_eq!(cluster.json("show 1")["attempt"], 1);
}

#[test]
fn a_victim_that_is_cancelled_during_its_grace_is_not_requeued() {
    let cluster = Cluster::single("1xT4");
    cluster.submit("--grace 10m", &format!("trap '' TERM; echo $$ > pid; {}", crate::jobs::UNTIL_GO));
    cluster.pid_in("pid");
    cluster.submit("--priority 1", "true");
    cluster.run("cancel 1").exits(0).says("is stopping: cancelled by admin");
    cluster.write("go", "");
    cluster.run("wait 1").exits(1).says("job 1 cancelled");
}

#[test]
fn what_a_job_leaves_behind_is_killed_when_it_ends() {
    let cluster = Cluster::bare();
    let _agent = cluster.agent("n", "--simulate 1xT4 --cgroups off");
    let script = "(env -i setsid sh -c 'echo $$ > daemon; exec sleep 1000' &); until [ -s daemon ]; do sleep 0.05; done";
    cluster.sh("run", script).run().exits(0);
    assert!(!is_alive(cluster.pid_in("daemon")));
}

#[test]
fn a_job_can_say_that_it_has_checkpointed() {
    let cluster = Cluster::single("1xT4");
    cluster.submit(
        "",
        &format!(
            "until [ -e save ]; do sleep 0.05; done; {} checkpointed; sleep 1000",
            env!("CARGO_BIN_EXE_gpulease")
        ),
    );
    assert!(cluster.json("show 1")["job"]["checkpointed"].is_null());
    cluster.write("save", "");
    until("the cluster knows", || cluster.json("show 1")["job"]["checkpointed"].is_string());
}

#[test]
fn a_job_goes_on_after_its_time_limit_as_often_as_it_has_asked_and_never_after_a_cancel() {
    let cluster = Cluster::single("1xT4");
    let saves = "trap 'echo $GPULEASE_ATTEMPT >> saved; exit 0' TERM; [ -e saved ] && [ $(wc -l < saved) = 2 ] && exit 0; sleep 600 & wait";
    cluster.sh("submit --wait --time 3s --on-timeout requeue", saves).run().exits(0);
    let job = cluster.json("show 1");
    assert_eq!(
        (job["job"]["continuations_used"].as_u64(), job["job"]["retries_used"].as_u64()),
        (Some(2), Some(0))
    );
    assert_eq!(cluster.read("saved"), "1\n2\n");

    let endless =
        cluster.sh("submit --wait --json --time 1s --on-timeout requeue:1", "sleep 600").run().json();
    assert!(endless["outcome"] == "timed_out" && endless["attempt"] == 2, "{endless}");

    let id = cluster.submit(
        "--time 3s --grace 10m --on-timeout requeue",
        "trap '' TERM; until [ -e go ]; do sleep 0.1; done",
    );
    cluster.await_status(id, "stopping");
    cluster.run(&format!("cancel {id}")).exits(0);
    cluster.write("go", "");
    let cancelled = cluster.await_status(id, "ended");
    assert!(cancelled["outcome"] == "cancelled" && cancelled["attempt"] == 1, "{cancelled}");

    cluster.run("submit --on-timeout requeue -- true").exits(2).says("add --time");
    cluster.run("submit --time 1h --on-timeout again -- true").exits(2).says("requeue:20");
}
