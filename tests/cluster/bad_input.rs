//! Bad input gets a clear error, and never reaches the log.

use crate::harness::{Cluster, Run, gpulease};

#[test]
fn bad_flags_are_refused_without_a_cluster_naming_the_field() {
    let long = format!("--name {}", "x".repeat(129));
    let cases = [
        ("--gpus 0", "gpus is 0"),
        ("--gpus -1", "gpus must be"),
        ("--gpus NaN", "gpus must be"),
        ("--gpus inf", "gpus must be"),
        ("--gpus 1.5", "gpus must be"),
        ("--gpus 1e30", "gpus must be"),
        ("--gpus two", "gpus \"two\" is not a number"),
        ("--gpu-memory 0GiB", "gpu-memory must be from"),
        ("--gpu-memory -4GiB", "gpu-memory \"-4GiB\" is negative"),
        ("--gpu-memory 4XB", "unknown unit"),
        ("--gpu-memory 17592186044416TiB", "too large"),
        ("--gpu-memory 4GiB --gpus 0", "gpu-memory is a share of one GPU"),
        ("--gpu-memory 4GiB --gpus 2", "gpu-memory is a share of one GPU"),
        ("--mig 1g.10gb --gpus 2", "mig "),
        ("--mig 1g.10gb --gpu-memory 4GiB", "mig "),
        ("--memory 4", "memory \"4\" needs a unit"),
        ("--cpus 0", "cpus must be from"),
        ("--nodes 0", "nodes must be from 1"),
        ("--priority -1.5", "priority \"-1.5\" is not a whole number"),
        ("--priority 4294967297", "priority must be from -1000000"),
        ("--ttl 0s", "ttl must be from 500ms"),
        ("--grace 5fortnights", "grace \"5fortnights\" has an unknown unit"),
        ("--time 1:2:3:4", "is not a time"),
        ("--min-capability new", "min-capability"),
        ("--timeout 0", "--timeout"),
        ("--name a\u{1b}[2J", "control character"),
        ("--request-id a\u{7}", "request-id has the control character"),
        ("--gpus \u{1b}[2J", "is not a number"),
        ("--\u{1b}[2J", "unexpected argument"),
        (&long, "name is 129 bytes long"),
    ];
    for (flags, expected) in cases {
        let ran = gpulease(&format!("acquire --json {flags}")).run().exits(2).says(expected);
        assert_eq!(ran.json()["error"]["kind"], "invalid", "{flags}");
        assert!(!ran.stderr.contains('\u{1b}'), "{flags} reached the terminal");
    }
}

#[test]
fn resume_checks_its_amounts_as_a_request_does() {
    let cases = [
        ("--gpus 1.5", "a fraction of one GPU or a whole number"),
        ("--gpu-memory 4", "needs a unit"),
        ("--gpu-memory 4GiB --gpus 0", "a share of one GPU"),
        ("--gpu-memory 4GiB --gpus 2", "a share of one GPU"),
    ];
    for (flags, expected) in cases {
        gpulease(&format!("resume 1 {flags}")).run().exits(2).says(expected);
    }
}

#[test]
fn bad_files_are_refused_with_their_line_and_change_nothing() {
    let cluster = Cluster::single("1xT4");
    cluster.write("nodes.csv", "name,gpus,model\na,1,T4\n\nb,-2,T4\n");
    cluster.write("trace.csv", "name,gpus\nok,1\nbad,NaN\n");
    cluster.write("policy.toml", "spread = true\nmax_shares = 0.5\n");
    cluster.write("client.toml", "endpoints = [\"nowhere\"]\ntoken = \"t\"\nca = \"\"\n");
    let events = cluster.run("events").stdout;
    cluster.run("node import nodes.csv").exits(2).says("nodes.csv:4: gpus");
    cluster.run("replay trace.csv").exits(2).says("trace.csv:3: gpus");
    cluster.run("policy apply policy.toml").exits(2).says("policy.toml:2: the key \"max_shares\"");
    cluster.run("node import missing.csv").exits(2).says("missing.csv: cannot be read");
    cluster.run("ls --config client.toml").exits(2).says("HOST:PORT");
    cluster.run("up --port 0 --dir new --nodes nodes.csv").exits(2).says("nodes.csv:4");
    cluster.run("up --port 0 --dir new --simulate 8xZ9").exits(2).says("unknown model");
    cluster.run("up --port 0 --dir new --coordinators 2").exits(2).says("1, 3, 5");
    assert!(!cluster.file("new").exists());
    assert_eq!(cluster.run("events").stdout, events);
}

#[test]
fn a_request_that_no_node_could_hold_names_the_largest_that_could() {
    let cluster = Cluster::single("4xA100");
    let ran = cluster.run("acquire --gpus 5 --json").exits(1).says("4 x A100");
    assert_eq!(ran.json()["error"]["kind"], "never_fits");
}
