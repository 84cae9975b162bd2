//! `up` and `serve`: files, processes and directories.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::sys::signal::Signal;

use crate::harness::{Cluster, Run, gpulease, is_alive, until};

#[test]
fn the_demo_tells_its_story_to_the_end() {
    let ran = gpulease("up --demo").run().exits(0);
    let mut rest = ran.stdout.as_str();
    for step in [
        "low      holds",
        "gets notice",
        "kill -9",
        "checkpoint",
        "high     holds",
        "mid      holds",
        "nothing was lost",
    ] {
        rest =
            rest.split_once(step).unwrap_or_else(|| panic!("no {step:?} at its place in:\n{}", ran.stdout)).1;
    }
}

fn assert_private(path: &Path) {
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?} is open to others");
    fs::read_dir(path).into_iter().flatten().for_each(|item| assert_private(&item.unwrap().path()));
}

#[test]
fn a_cluster_is_private_stops_on_a_signal_and_resumes() {
    let mut cluster = Cluster::new("--simulate 1xT4");
    assert_private(&cluster.dir());
    cluster.json("acquire --ttl 10m");
    cluster.up_command("").run().exits(1).says("is locked");
    gpulease("serve --dir").arg(cluster.dir().join("coordinator-1")).run().exits(1).says("is locked");
    for (signal, code) in [(Signal::SIGINT, 0), (Signal::SIGTERM, 0), (Signal::SIGKILL, -1)] {
        assert_eq!(cluster.pids().len(), 3);
        cluster.stop(signal).exits(code);
        cluster.resume("--simulate 1xT4");
        cluster.run("check 1 --token 1").exits(0);
    }
    cluster.stop(Signal::SIGTERM);
    cluster.up_command("--coordinators 5").run().exits(2).says("holds a cluster of 3");
}

#[test]
fn a_spec_can_stand_for_several_nodes() {
    for flags in ["", "--no-agent"] {
        let status = Cluster::single(&format!("2x3xT4 --simulate 1xT4 {flags}")).json("status");
        assert_eq!((&status["nodes"], &status["gpus"]), (&3.into(), &7.into()), "{flags}");
    }
    let scratch = tempfile::tempdir().unwrap();
    gpulease("up --port 0 --simulate 257x1xT4 --dir")
        .arg(scratch.path())
        .run()
        .exits(2)
        .says("at most 256 agents");
}

#[test]
fn a_coordinator_that_dies_is_restarted() {
    let cluster = Cluster::single("1xT4");
    let pid = cluster.pid(1);
    cluster.signal(1, Signal::SIGKILL);
    cluster.json("acquire");
    until("the pid file names a new process", || cluster.pid(1) != pid && is_alive(cluster.pid(1)));
    assert!(cluster.up().stderr().contains("coordinator 1 has stopped"));
}

#[test]
fn another_clusters_data_stops_the_start_with_the_cause() {
    let [mut ours, mut theirs] = [(); 2].map(|()| Cluster::single("1xT4"));
    let data = |cluster: &Cluster| cluster.dir().join("coordinator-1/data");
    ours.stop(Signal::SIGTERM);
    theirs.stop(Signal::SIGTERM);
    fs::remove_dir_all(data(&ours)).unwrap();
    ours.up_command("").run().exits(1).says("no other coordinator to copy from");
    fs::rename(data(&theirs), data(&ours)).unwrap();
    ours.up_command("").run().exits(1).says("from another cluster");
}

#[test]
fn a_damaged_coordinator_stays_out_until_its_data_is_moved_away_and_then_rejoins() {
    let mut cluster = Cluster::new("--simulate 1xT4");
    cluster.json("acquire --ttl 10m");
    let data = cluster.dir().join("coordinator-2/data");
    until("it has a journal", || data.join("journal").exists());
    cluster.stop(Signal::SIGTERM);
    fs::write(data.join("journal"), "").unwrap();
    cluster.resume("");
    until("the damage is reported", || cluster.up().stderr().contains("is damaged"));
    cluster.run("check 1 --token 1").exits(0);
    assert_eq!(cluster.json("status")["coordinators"][1]["role"], "unreachable");
    fs::rename(&data, cluster.file("damaged")).unwrap();
    cluster.await_agreement();
}

#[test]
fn a_port_in_use_is_reported_before_anything_is_made() {
    let (listener, scratch) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let port = listener.local_addr().unwrap().port();
    let mut up = gpulease(&format!("up --coordinators 1 --port {port} --dir"));
    up.arg(scratch.path()).run().exits(1).says(&format!("port {port} cannot be used"));
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

#[test]
fn up_stops_when_its_directory_is_deleted() {
    let cluster = Cluster::single("1xT4");
    crate::harness::until("it is deleted", || fs::remove_dir_all(cluster.dir()).is_ok());
    crate::harness::until("it says so", || cluster.up().stderr().contains("cluster was deleted"));
}
