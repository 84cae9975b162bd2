//! `--first-node-only`, and a job's own credentials.

use nix::sys::signal::Signal;

use super::Lab;
use crate::harness::{Cluster, Run, until};

#[test]
fn a_command_on_the_first_node_runs_once_and_decides_how_the_job_ends() {
    let lab = Lab::new(Cluster::single("3x1xH100"));
    let flags = "run --nodes 3 --first-node-only --retries 0 --grace 10m";
    let ran = lab.sh(flags, "echo rank $GPULEASE_NODE_RANK ${RANK-none}").run().exits(0);
    assert_eq!(ran.stdout, "rank 0 none\n");
    let failed = lab.sh(flags, "sleep 0.5; exit 7").run().exits(7);
    assert!(!failed.stderr.contains("failed on node"), "{}", failed.stderr);

    let script = "trap 'echo saved >> log; exit 0' TERM; echo began >> log; sleep 600 & wait";
    let id = lab.submit("--nodes 3 --first-node-only --grace 10m", script);
    until("the job has begun", || lab.read("log") == "began\n");
    lab.command(&format!("requeue {id}")).run().exits(0);
    until("the job has begun again", || lab.read("log") == "began\nsaved\nbegan\n");
    lab.command(&format!("cancel {id}")).run().exits(0);
    assert_eq!(lab.cluster.await_status(id, "ended")["outcome"], "cancelled");
}

#[test]
fn the_loss_of_a_held_node_requeues_the_job() {
    let lab = Lab::new(Cluster::bare());
    let agents = ["a", "b"].map(|name| lab.cluster.agent(name, "--simulate 1xH100"));
    let script = "trap 'echo saved >> log; exit 0' TERM; echo $GPULEASE_NODES >> log; sleep 600 & wait";
    let id = lab.submit("--nodes 2 --first-node-only --ttl 3s", script);
    until("the job has begun", || lab.read("log").ends_with('\n'));
    let held = &agents[usize::from(lab.read("log").starts_with('a'))];
    held.signal(Signal::SIGSTOP);
    lab.cluster.await_status(id, "queued");
    assert!(lab.read("log").ends_with("saved\n"));
    held.signal(Signal::SIGCONT);
    lab.cluster.await_attempt(id, 2);
}

#[test]
fn a_job_acts_as_its_owner_with_a_users_rights_until_its_attempt_is_over() {
    let lab = Lab::new(Cluster::single("1x2xH100"));
    let (cluster, user) = (&lab.cluster, &lab.user);
    let script = r#"cp "$GPULEASE_JOB_CONFIG" kept.toml; stat -c '%a %U' "$GPULEASE_JOB_CONFIG"
        $G whoami --json
        $G token create --user mallory 2>&1
        $G dashboard 2>&1
        GPULEASE_CONFIG=/chosen.toml $G ls 2>&1
        $G run --gpus 0 -- sh -c 'echo child of $(id -un); [ $GPULEASE_JOB_CONFIG != "$0" ]' $GPULEASE_JOB_CONFIG"#;
    // The admin's job, with a config that is not on the node.
    let mut run = lab.sh(&format!("run --user {user} --env GPULEASE_CONFIG=/absent.toml"), script);
    let ran = run.env("GPULEASE_CONFIG", cluster.dir().join("client.toml")).run().exits(0);
    let ran = ran.says(&format!("600 {user}\n")).says(&format!("child of {user}\n")).says("/chosen.toml");
    let ran = ran.says("cannot sign in a browser");
    let said: String = ran.stdout.split_whitespace().collect();
    assert!(said.contains(r#""user":"admin","role":"user""#), "{said}");
    assert!(!cluster.run("token list").stdout.contains("mallory"));
    cluster.run("ls --config work/kept.toml").exits(1).says("are no longer good");

    let script = "cp $GPULEASE_JOB_CONFIG new; mv new live.toml; sleep 600";
    let mut submit = lab.sh(&format!("submit --user {user}"), script);
    submit.env("GPULEASE_CONFIG", cluster.dir().join("client.toml")).run().exits(0);
    until("the job has begun", || !lab.read("live.toml").is_empty());
    let of_another_account = cluster.submit("--hold --user daemon", "true");
    let of_another_user = lab.submit("--hold", "true");
    cluster
        .run(&format!("cancel {of_another_account} --config work/live.toml"))
        .exits(1)
        .says("runs as daemon");
    cluster.run(&format!("cancel {of_another_user} --config work/live.toml")).exits(1);
    cluster.sh("submit --user daemon --config work/live.toml", "true").run().exits(1).says("only an admin");
    cluster.run("ls --config work/live.toml").exits(0);
    let text = lab.read("live.toml");
    let signature = text.lines().find(|line| line.starts_with("token")).unwrap().rsplit('_').next().unwrap();
    cluster.write("forged.toml", &text.replace(&signature[..64], &"0".repeat(64)));
    cluster.run("ls --config forged.toml").exits(1).says("are no longer good");
}

#[test]
fn a_jobs_temporary_directory_has_one_name_on_all_its_nodes() {
    let lab = Lab::new(Cluster::bare());
    let _agents = ["a", "b"].map(|name| {
        std::fs::create_dir(lab.cluster.file(&format!("disk-{name}"))).unwrap();
        lab.cluster.agent(
            name,
            &format!(
                "--simulate 1xH100 --scratch-dir {}",
                lab.cluster.file(&format!("disk-{name}")).display()
            ),
        )
    });
    let ran = lab
        .sh("run --nodes 2 --first-node-only", "$G step -- sh -c 'touch $TMPDIR/x && echo $TMPDIR' | sort")
        .run()
        .exits(0);
    let (first, second) = ran.stdout.split_once('\n').unwrap();
    assert_eq!(first.replace("disk-a", "disk-b"), second.trim_end());
    assert!(first.contains("disk-a") && !std::path::Path::new(first).exists());
}
