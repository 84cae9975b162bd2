//! Submitting jobs, and asking after them.

use serde_json::json;

use crate::harness::{Cluster, Run, until};

/// Runs until the test makes the file `go`.
pub const UNTIL_GO: &str = "while [ ! -e go ]; do sleep 0.05; done";

#[test]
fn a_job_runs_in_its_directory_with_its_variables() {
    let cluster = Cluster::single("2xH100");
    let script = "echo $PWD $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $GPULEASE_ID $GPULEASE_TOKEN $GPULEASE_ATTEMPT \
                  $GPULEASE_GPU_UUIDS $MINE $GIVEN [$SLURM_JOB_ID$LOCAL_RANK]";
    let mut submit = cluster.sh("submit --wait --json --gpus 2 --env GIVEN=a=b --name demo", script);
    submit.envs([("MINE", "x"), ("CUDA_VISIBLE_DEVICES", "7"), ("SLURM_JOB_ID", "1"), ("LOCAL_RANK", "1")]);
    let job = submit.run().exits(0).json();
    let uuids = [0, 1].map(|at| job["devices"][at]["uuid"].as_str().unwrap()).join(",");
    let dir = cluster.file("x").parent().unwrap().canonicalize().unwrap();
    assert_eq!(
        cluster.run("logs 1").exits(0).stdout,
        format!("{} 0,1 PCI_BUS_ID 1 1 1 {uuids} x a=b []\n", dir.display())
    );
    let fields =
        ["job_id", "status", "outcome", "exit_code", "error_message", "gpu_utilization", "memory_usage"];
    assert_eq!(json!(fields.map(|name| &job[name])), json!([1, "ended", "succeeded", 0, null, null, null]));
    assert!(job["queue_latency"].is_f64() && job["simulated"] == true);
    cluster.run("ls --all").says("sim-1/0,1 (simulated)");

    let mut without_gpu =
        cluster.sh("run --gpus 0 --clean-env --chdir /", "echo $PWD [${CUDA_VISIBLE_DEVICES-unset}] [$MINE]");
    assert_eq!(without_gpu.env("MINE", "x").run().exits(0).stdout, "/ [] []\n");
}

#[test]
fn a_script_is_read_when_it_is_submitted_however_it_was_saved() {
    let cluster = Cluster::single("1xT4");
    cluster.submit("", UNTIL_GO);
    cluster.write("job.sh", "\u{feff}#!/bin/sh -e\r\necho \"$1|$2\"\r\nfalse\r\necho unreached\r\n");
    assert_eq!(cluster.run("submit job.sh one --gpus").exits(0).stdout, "2\n");
    cluster.write("job.sh", "echo changed");
    cluster.write("go", "");
    cluster.run("wait 2").exits(1).says("job 2 failed: exited with code 1");
    assert_eq!(cluster.run("logs 2").stdout, "one|--gpus\n");
    assert_eq!(cluster.json("show 2")["name"], "job.sh");
    cluster.run("submit python train.py").exits(2).says("put -- before it");
    cluster.write("train.py", "print(1)");
    cluster.run("submit train.py").exits(2).says("-- python train.py");
}

#[test]
fn a_script_reaches_its_node_byte_for_byte_in_any_encoding() {
    let cluster = Cluster::single("1xT4");
    let submit = |script: &[u8]| {
        std::fs::write(cluster.file("job.sh"), script).unwrap();
        cluster.run("submit --wait job.sh")
    };
    let bytes_of = |name| std::fs::read(cluster.file(name)).unwrap();
    let latin = b"#!/bin/sh\n# caf\xe9\nx='a\rb'\ncp \"$0\" copy\n";
    let with_archive = b"#!/bin/sh\ncp \"$0\" copy; exit\n\x1f\x8b\0\r\n\xff";
    for script in [&latin[..], with_archive] {
        submit(script).exits(0);
        assert_eq!(bytes_of("copy"), script);
    }
    submit(b"#!/bin/sh\r\n#SBATCH --gpus=1 # \xe0 Ren\xe9\r\necho caf\xe9 > said\r\n").exits(0);
    assert_eq!(bytes_of("said"), b"caf\xe9\n");
    submit(b"#!/bin/sh\n#SBATCH --output=caf\xe9.log\ntrue")
        .exits(2)
        .says("job.sh:2: --output=caf\u{fffd}.log: this is not UTF-8");
    submit(b"\x7fELF\0\0").exits(2).says("put -- before it");
}

#[test]
fn a_failed_job_is_retried_and_its_log_goes_on() {
    let cluster = Cluster::single("1xT4");
    let id = cluster.submit("--retries 2", "echo out $GPULEASE_ATTEMPT; exit 7");
    assert_eq!(cluster.run("logs -f 1").exits(0).stdout, "out 1\nout 2\nout 3\n");
    let job = cluster.run(&format!("wait {id} --json")).exits(7).json();
    assert_eq!(
        (&job["outcome"], &job["attempt"], &job["error_message"]),
        (&json!("failed"), &json!(3), &json!("exited with code 7"))
    );

    cluster
        .sh(
            "submit --wait --retries 5 --output out-%j-%%.txt",
            "echo $GPULEASE_ATTEMPT; [ $GPULEASE_ATTEMPT = 2 ]",
        )
        .run()
        .exits(0);
    assert_eq!(cluster.read("out-2-%.txt"), "1\n2\n");
    let log = cluster.run("logs 2").exits(0).says("the output goes to").stdout;
    assert_eq!(log.lines().filter(|line| !line.starts_with("gpulease:")).collect::<Vec<_>>(), ["1", "2"]);
}

#[test]
fn a_job_that_cannot_start_says_why_and_holds_up_nobody() {
    let cluster = Cluster::single("1xT4");
    cluster.submit("", UNTIL_GO);
    cluster.write("plain", "");
    let cases = [
        ("-- no-such-program", "the command no-such-program was not found", 127),
        ("-- ./plain", "Permission denied", 126),
        ("--chdir /no/such/dir -- true", "the directory /no/such/dir cannot be used", 1),
        ("--output /no/such/file -- true", "the output file /no/such/file cannot be used", 1),
    ];
    cases.iter().for_each(|(flags, ..)| drop(cluster.json(&format!("submit --retries 3 {flags}"))));
    let last = cluster.submit("", "true");
    cluster.write("go", "");
    cluster.run(&format!("wait {last}")).exits(0);
    for (id, (_, reason, code)) in (2..).zip(cases) {
        let job = cluster.run(&format!("wait {id} --json")).exits(code).json();
        assert!(job["error_message"].as_str().unwrap().contains(reason) && job["attempt"] == 1, "{job}");
    }
    assert!(!cluster.run("events").stdout.contains("node_down"));
}

#[test]
fn an_array_keeps_to_its_limit_and_is_waited_for_and_cancelled_whole() {
    let cluster = Cluster::single("8xT4");
    let script = format!("touch ran-$GPULEASE_ARRAY_INDEX; {UNTIL_GO}; [ $GPULEASE_ARRAY_INDEX != 6 ]");
    assert_eq!(cluster.submit("--array 0-8:2%2", &script), 1);
    cluster.await_status(2, "running");
    assert_eq!(cluster.json("show 1_4")["reason"], "its array runs at most 2 at a time");
    cluster.run("cancel 1_8").exits(0);
    cluster.write("go", "");
    let all = cluster.run("wait 1 --json").exits(1).says("2 of 5 jobs did not succeed").json();
    let outcomes: Vec<_> =
        all.as_array().unwrap().iter().map(|job| job["outcome"].as_str().unwrap()).collect();
    assert_eq!(outcomes, ["succeeded", "succeeded", "succeeded", "failed", "cancelled"]);
    assert!(cluster.file("ran-6").exists() && !cluster.file("ran-8").exists());
    cluster.run("show 1_1").exits(1).says("there is no job 1_1");

    let id = cluster.submit("--array 1-50", "sleep 1000");
    assert_eq!(
        cluster.run(&format!("cancel 999 {id} --json")).exits(1).says("no lease 999").json()[0]["id"],
        id
    );
    until("all have ended", || cluster.json("ls") == json!([]));
}

#[test]
fn dependencies_are_met_or_say_that_they_never_can_be() {
    let cluster = Cluster::single("8xT4");
    cluster.submit("", &format!("{UNTIL_GO}; exit 1"));
    cluster.submit("--array 0-1", UNTIL_GO);
    let after = |what: &str| cluster.submit(&format!("--after {what}"), "true");
    let met = ["any:1", "notok:1", "ok:2", "afterok:2_1,notok:1"].map(after);
    let never = ["ok:1", "notok:2", "ok:8"].map(after);
    assert_eq!(cluster.json("show 6")["reason"], "waiting for array 2 to succeed");
    cluster.run("wait 6 --timeout 200ms").exits(3).says("goes on");
    cluster.write("go", "");
    met.iter().for_each(|id| drop(cluster.run(&format!("wait {id}")).exits(0)));
    for id in never.into_iter().chain([after("ok:1")]) {
        cluster.run(&format!("wait {id}")).exits(1).says("cancelled: its dependency can never be met");
    }
    cluster.sh("submit --after ok:99", "true").run().exits(1).says("there is no lease 99");
}

#[test]
fn a_job_goes_to_the_kind_of_gpu_that_it_asks_for() {
    let cluster = Cluster::single("1xT4 --simulate 1xA100 --simulate 1xH100");
    for (flags, node) in
        [("--model a100", 2), ("--min-capability 8.6", 3), ("--min-gpu-memory 40G --max-capability 8.0", 2)]
    {
        assert_eq!(
            cluster.sh(&format!("run {flags}"), "echo $GPULEASE_NODES").run().stdout,
            format!("sim-{node}\n")
        );
    }
    cluster.write("nodes.csv", "name,gpus,model\nlisted,1,L4\n");
    cluster.json("node import nodes.csv");
    cluster.sh("submit --model L4", "true").run().exits(1).says("lack an agent");
}

#[test]
fn submitting_again_with_a_request_id_runs_nothing_twice() {
    let cluster = Cluster::single("1xT4");
    for _ in 0..2 {
        assert_eq!(
            cluster.sh("submit --wait --request-id once", "echo x >> ran").run().exits(0).stdout,
            "1\n"
        );
    }
    assert_eq!(cluster.read("ran"), "x\n");
    cluster.sh("submit --request-id once", "true").run().exits(1).says("different request");
}

#[test]
fn bad_flags_are_refused_without_a_cluster() {
    let cases = [
        ("--array 5-1", "range that is empty"),
        ("--array 0-99999", "limit of 10000"),
        ("--array 0-3%0", "none at a time"),
        ("--array 0-3 --no-wait", "no-wait"),
        ("--after soon:3", "ok:12"),
        ("--retries -1", "retries"),
        ("--env =x", "NAME=VALUE"),
        ("--env NO_SUCH_VARIABLE", "is not set here"),
        ("--image=--privileged", "not the name of an image"),
        ("--output %x.txt", "a mark other than"),
        ("--signal NOPE", "not a signal"),
        ("--on-lost panic", "requeue"),
    ];
    for (flags, message) in cases {
        crate::harness::gpulease(&format!("submit {flags} -- true")).run().exits(2).says(message);
    }
    crate::harness::gpulease("checkpointed")
        .env_remove("GPULEASE_CHECKPOINT_FILE")
        .run()
        .exits(2)
        .says("not inside a job");
}

#[test]
fn a_job_on_two_nodes_starts_whole_and_is_requeued_whole() {
    let cluster = Cluster::single("2xT4 --simulate 2xT4");
    cluster.submit("", UNTIL_GO);
    let script = r#"echo "$GPULEASE_ATTEMPT $PET_NODE_RANK/$PET_NNODES/$PET_NPROC_PER_NODE $MASTER_ADDR" >> ranks
        echo "$PET_MASTER_PORT $JAX_COORDINATOR_ADDRESS" > port-$NODE_RANK
        [ $GPULEASE_ATTEMPT = 2 ] && exit 0
        [ $NODE_RANK = 0 ] && exec sleep 1000
        until [ -s port-0 ]; do sleep 0.05; done; exit 3"#;
    let id = cluster.submit("--nodes 2 --gpus 2", script);
    assert_eq!(cluster.json("show 2")["devices"], json!([]));
    cluster.write("go", "");
    let job = cluster.run(&format!("wait {id} --json")).exits(0).json();
    assert!(job["job"]["past"][0]["reason"].as_str().unwrap().ends_with("exited with code 3"), "{job}");
    let mut ranks: Vec<_> = cluster.read("ranks").lines().map(String::from).collect();
    ranks.sort();
    assert_eq!(ranks, ["1 0/2/2 127.0.0.1", "1 1/2/2 127.0.0.1", "2 0/2/2 127.0.0.1", "2 1/2/2 127.0.0.1"]);
    assert_eq!(cluster.read("port-0"), cluster.read("port-1"));
}
