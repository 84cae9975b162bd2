//! A job's output outlasts its node, and is shown when it goes to a file.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use gpulease::api::{AttemptIdentity, KeepOutputRequest, OutputEnd};
use gpulease::config::tls;
use nix::sys::signal::Signal;
use prost::Message;
use serde_json::{Value, json};

use crate::harness::{Cluster, Run, until};
use crate::isolation::nobody;
use crate::leaks::contains;
use crate::raw;
use crate::site::Site;

#[test]
fn the_end_of_the_output_outlasts_its_node_and_the_leader_and_stays_private() {
    let mut site = Site::bare().found("");
    (2..=3).for_each(|id| drop(site.add(id)));
    let leader = site.await_voters(&[1, 2, 3]);
    let join = site.token("invite");
    let agent = site.daemon(&format!("agent --dir n --name n --simulate 2xT4 --allow-root --join {join}"));
    site.await_agent("n");
    site.json("token create --user bob --write-config bob.toml");
    site.submit("", "seq 100000; echo last-words >&2; exit 3");
    site.submit(
        "--on-lost wait",
        "echo step-$((1)); until [ -e go ]; do sleep 0.1; done; echo step-$((2)); sleep 1000",
    );
    let all_have = |text: &str| (1..=3).all(|id| contains(&site.file(&format!("c{id}/output")), text));
    until("they have the first step", || all_have("step-1"));
    fs::write(site.file("go"), "").unwrap();
    until("they have both ends", || all_have("step-2") && site.file("n/logs/1/sent").exists());
    assert!(!(1..=3).any(|id| contains(&site.file(&format!("c{id}/data")), "step-2")));

    // A stopped agent keeps its connection, as a machine without power does.
    agent.signal(Signal::SIGSTOP);
    site.running.remove(&leader);
    let running =
        site.run("logs 2 --timeout 60s").exits(1).says("node n is silent").says("may lack the latest");
    assert_eq!(running.stdout, "step-1\nstep-2\n");
    assert!(!running.stderr.contains("no answer from the cluster"), "{}", running.stderr);
    let ended =
        site.run("logs 1").exits(0).says("node n is silent").says("copy of the end").says("last-words");
    assert!(ended.stdout.contains("\n99999\n100000\n") && ended.stdout.len() < 140_000);
    assert_eq!(site.run("logs 2 --tail 1").exits(0).stdout, "step-2\n");
    let refused = site.run("logs 1 --config bob.toml").exits(1);
    assert!(refused.stdout.is_empty() && refused.stderr.contains("belongs to"), "{}", refused.stderr);

    // Each has it on its own disk.
    site.running.clear();
    (1..=3).for_each(|id| site.start(id, ""));
    site.await_voters(&[1, 2, 3]);
    site.run("logs 1").exits(0).says("last-words");
}

#[tokio::test]
async fn an_agent_can_give_output_only_for_the_attempts_on_its_own_node() {
    let cluster = Cluster::bare();
    let agent = cluster.agent("a", "--simulate 1xT4 --ttl 1s");
    cluster.sh("submit --wait", "true").run().exits(0);
    drop(agent);
    cluster.await_node("a", "silent");
    let (config, job) = (cluster.config(), cluster.json("show 1"));
    let channel = tls::user_endpoint(&config.endpoints[0], &config.ca).unwrap().connect_lazy();
    let send = async |speaker: &str, node: &str, frames: &[u8]| {
        let token = cluster.json(&format!("token create --role agent --user {speaker}"));
        let (mut identity, mut end) = (AttemptIdentity::default(), OutputEnd::default());
        (identity.id, identity.run_as) = (1, job["job"]["run_as"].as_str().unwrap().into());
        (end.token, end.identity, end.frames, end.is_last) = (1, Some(identity), frames.into(), true);
        let mut call = KeepOutputRequest::default();
        (call.node, call.ends) = (node.into(), vec![end]);
        raw::call(&channel, "/gpulease.v1.Agents/KeepOutput", token["token"].as_str(), call.encode_to_vec())
            .await
    };
    assert_eq!(send("b", "a", b"\x01\0\0\x02b\n").await.unwrap_err().code(), tonic::Code::PermissionDenied);
    send("b", "b", b"\x01\0\0\x02b\n").await.unwrap();
    assert!(send("a", "a", b"\x01\0\0\x09a\n").await.unwrap_err().message().contains("not whole"));
    assert_eq!(cluster.run("logs 1").exits(1).says("node a is silent").stdout, "");

    send("a", "a", b"\x01\0\0\x02a\n").await.unwrap();
    // As the dashboard asks.
    let read = json!({"id": 1, "attempt": 1, "errand": {"read": {"tail": true}}}).to_string();
    let (_, answer) = raw::send(&config, 0, "POST /api/v1/Relay", Some(&config.token), &read);
    let answer: Value = serde_json::from_str(&answer).unwrap();
    assert_eq!(
        (&answer["output"][0]["data"], &answer["kept_because"]),
        (&json!("YQo="), &json!("node a is silent"))
    );
}

#[test]
fn logs_shows_what_a_job_appends_to_its_output_file() {
    let cluster = Cluster::bare();
    let _agent = cluster.agent("n", "--simulate 1xT4 --log-size 1MiB");
    cluster.write("out", "from yesterday\n");
    cluster.submit("--output out", "echo one; until [ -e go ]; do sleep 0.1; done; echo two >&2");
    let follower = cluster.command("logs -f 1").start();
    until("the first line comes", || follower.stdout().ends_with("\none\n"));
    cluster.write("go", "");
    let log = follower.wait().exits(0).stdout;
    assert!(log.ends_with("\none\ntwo\n") && !log.contains("yesterday"), "{log}");

    assert_eq!(cluster.sh("run --output out", "echo three").run().exits(0).stdout, "");
    assert_eq!(cluster.run("logs 2 --tail 1").stdout, "three\n");
    cluster.sh("submit --wait --output flood", "seq 3000000").run().exits(0);
    let log = cluster.run("logs 3").exits(0).stdout;
    assert!(log.contains("\n1\n2\n3\n") && log.ends_with("\n3000000\n") && log.len() < 2 << 20);
    assert_eq!(cluster.read("flood").lines().count(), 3_000_000);
}

#[test]
fn an_output_file_is_shown_only_if_the_jobs_user_may_read_it() {
    let Some(_) = nobody() else { return };
    let cluster = Cluster::single("1xT4");
    cluster.json("token create --user nobody --write-config nobody.toml");
    fs::set_permissions(cluster.file(""), fs::Permissions::from_mode(0o755)).unwrap();
    for (name, mode, is_shown) in [("readable", 0o666, true), ("drop-box", 0o622, false)] {
        cluster.write(name, "");
        fs::set_permissions(cluster.file(name), fs::Permissions::from_mode(mode)).unwrap();
        let id = cluster.submit(&format!("--wait --config nobody.toml --output {name}"), "echo a line");
        assert_eq!(cluster.read(name), "a line\n");
        assert_eq!(
            cluster.run(&format!("logs {id} --config nobody.toml")).stdout.contains("a line"),
            is_shown
        );
    }
}
