//! Metrics, probes, logs and webhooks, and what a service manager needs.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use gpulease::local::Port;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::{Cluster, PATIENCE, Run, eventually, gpulease, skip, until};
use crate::raw;
use crate::site::Site;

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/monitoring");

/// With one preemption, an offline GPU, and a queue whose name needs escaping.
fn busy(flags: &str) -> Cluster {
    let cluster = Cluster::new(&format!("--simulate 3xT4 {flags}"));
    cluster.set_policy("[queues.'a\"b\\c']\nguarantee = 1");
    cluster.json("gpu offline sim-1/2");
    cluster.json("acquire --gpus 2 --ttl 10m --grace 500ms");
    cluster.json("acquire --ttl 10m --priority 1");
    cluster
}

#[test]
fn metrics_tell_the_state_and_are_all_that_the_rules_and_the_dashboard_use() {
    let cluster = busy("--coordinators 1");
    let config = cluster.config();
    let text =
        ["/metrics", "/metrics/gpus"].map(|path| raw::get(&config, 0, path, Some(&config.token)).1).concat();
    for line in [
        "is_leader 1",
        "preemptions_total 1",
        "events_total{kind=\"granted\"} 2",
        "grant_wait_seconds_count 2",
        "grant_wait_seconds_bucket{le=\"0.1\"} 1",
        "call_seconds_count{method=\"SetGpuOffline\"} 1",
        "queue_gpus{parent=\"\",queue=\"default\"} 1",
        "queue_guarantee_gpus{parent=\"\",queue=\"a\\\"b\\\\c\"} 1",
        "gpu_in_service{gpu=\"2\",node=\"sim-1\"} 0",
        "gpu_healthy{gpu=\"2\",node=\"sim-1\"} 1",
    ] {
        assert!(text.contains(&format!("\ngpulease_{line}\n")), "{line} is not in\n{text}");
    }
    assert!(
        ["free", "leased", "offline"].iter().all(|state| text.contains(&format!("state=\"{state}\"}} 1\n")))
    );
    assert!(!text.contains("admin"), "no label names a user");

    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("gpulease_")).map(Into::into).collect()
    };
    let dashboard = fs::read_to_string(format!("{MONITORING}/dashboard.json")).unwrap();
    assert!(serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].is_array());
    let used = names(&(dashboard + &fs::read_to_string(format!("{MONITORING}/alerts.yml")).unwrap()));
    // These come only with a schedule for backups, and with a measurement.
    let absent = [
        "backup_interval_seconds",
        "backup_timestamp_seconds",
        "gpu_memory_used_bytes",
        "gpu_utilization_ratio",
    ];
    let source = include_str!("../../src/server/views/gauges.rs");
    let is_known = |name: &&String| {
        names(&text).contains(*name) || (absent.contains(&&name[9..]) && source.contains(&name[9..]))
    };
    assert_eq!(used.iter().find(|name| !is_known(name)), None);
}

#[test]
fn a_real_prometheus_scrapes_the_cluster_and_promtool_accepts_it_all() {
    if ["prometheus", "promtool"].iter().any(|name| Command::new(name).arg("--version").output().is_err()) {
        return skip("prometheus and promtool are not installed");
    }
    let cluster = busy("");
    let (config, port) = (cluster.config(), Port::reserve(0).unwrap());
    let token =
        cluster.json("token create --user prometheus --role viewer")["token"].as_str().unwrap().to_string();
    cluster.write("token", &token);
    cluster.write("ca.pem", &config.ca);
    let mut settings =
        fs::read_to_string(format!("{MONITORING}/prometheus.yml")).unwrap().replace("15s", "1s");
    for (number, address) in (1..).zip(&config.endpoints) {
        settings = settings.replace(&format!("head-{number}:7700"), address);
    }
    cluster.write(
        "prometheus.yml",
        &settings.replace("gpulease/", "").replace("alerts.yml", &format!("{MONITORING}/alerts.yml")),
    );
    let promtool = |words: &str| {
        let mut command = Command::new("promtool");
        command.args(words.split(' ')).current_dir(cluster.file(""));
        command
    };
    promtool("check config prometheus.yml").run().exits(0).says("rules found");
    promtool("test rules").arg(format!("{MONITORING}/alerts.test.yml")).run().exits(0);
    for path in ["/metrics", "/metrics/gpus"] {
        cluster
            .write("scraped", &raw::get(&config, cluster.leader() as usize - 1, path, Some(&config.token)).1);
        promtool("check metrics").stdin(fs::File::open(cluster.file("scraped")).unwrap()).run().exits(0);
    }

    let address = format!("127.0.0.1:{}", port.number());
    let mut prometheus = Command::new("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        &format!("--web.listen-address={address}"),
    ]);
    let _prometheus = prometheus.current_dir(cluster.file("")).start();
    let query = |expression: &str| promtool(&format!("query instant http://{address}")).arg(expression).run();
    for (expression, value) in
        [("sum(up)", 6), ("sum(gpulease_is_leader)", 1), ("sum(gpulease_gpu_in_service)", 2)]
    {
        until(expression, || query(expression).stdout.contains(&format!("=> {value} @")));
    }
    let dashboard: Value =
        serde_json::from_slice(&fs::read(format!("{MONITORING}/dashboard.json")).unwrap()).unwrap();
    for target in dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|panel| panel["targets"].as_array())
        .flatten()
    {
        query(&target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")).exits(0);
    }
}

#[test]
fn a_coordinator_without_a_quorum_is_alive_and_not_ready_and_still_has_metrics() {
    let cluster = Cluster::new("--no-agent");
    let config = cluster.config();
    until("it is ready", || raw::get(&config, 0, "/readyz", None).0 == 200);
    [2, 3].into_iter().for_each(|id| cluster.signal(id, Signal::SIGSTOP));
    until("it is not ready", || raw::get(&config, 0, "/readyz", None).0 == 503);
    assert_eq!(raw::get(&config, 0, "/livez", None).0, 200);
    until("it says so", || {
        raw::get(&config, 0, "/metrics", Some(&config.token)).1.contains("members_answering 1\n")
    });
}

#[test]
fn daemons_tell_systemd_when_they_are_ready_and_can_log_json() {
    let mut site = Site::bare();
    let (address, systemd) = (site.address(1), UnixDatagram::bind(site.file("notify")).unwrap());
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    site.json(&format!("cluster init {address} --dir c1"));
    let start = |words: &str| {
        let (mut command, mut said) = (site.command(&format!("{words} --exit-with-stdin")), [0; 64]);
        let daemon = command
            .env("NOTIFY_SOCKET", site.file("notify"))
            .env("GPULEASE_LOG_FORMAT", "JSON")
            .stdin(Stdio::piped())
            .start();
        let length = systemd.recv(&mut said).unwrap();
        assert_eq!(said[..length].trim_ascii(), b"READY=1");
        daemon
    };
    let coordinator = start("serve --dir c1");
    TcpStream::connect(&address).unwrap();
    let _agent = start(&format!("agent --dir n --name n --simulate 1xT4 --join {}", site.token("invite")));
    let first: Value = serde_json::from_str(coordinator.stderr().lines().next().unwrap()).unwrap();
    assert!(
        first["level"] == "INFO"
            && first["message"].as_str().unwrap().contains("listens on")
            && first["timestamp"].is_string()
    );
    site.command("serve --dir c1").env("GPULEASE_LOG_FORMAT", "xml").run().exits(2).says("text or json");

    gpulease("completions bash").run().exits(0).says("--gpu-memory");
    site.run("man pages").exits(0);
    assert!(fs::read_to_string(site.file("pages/gpulease-cluster-restore.1")).unwrap().contains("backup"));
}

/// Takes one post, answers it so, and returns its head and body.
pub fn receive(listener: &TcpListener, answer: &str) -> (String, String) {
    let (stream, _) = eventually("a webhook is called", || listener.accept().ok());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let (mut reader, mut head) = (BufReader::new(&stream), String::new());
    while reader.read_line(&mut head).unwrap() > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap();
    let body = std::io::read_to_string(reader.take(length)).unwrap();
    let _gone = (&stream).write_all(format!("HTTP/1.1 {answer}\r\ncontent-length: 0\r\n\r\n").as_bytes());
    (head, body)
}

#[test]
fn a_webhook_gets_each_event_signed_despite_its_own_failures_and_a_dead_leader() {
    let (mut site, listener) = (Site::bare().found(""), TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    (2..=3).for_each(|id| drop(site.add(id)));
    let url = format!("http://{}/hook?key=hidden", listener.local_addr().unwrap());
    for id in 1..=3 {
        site.await_voters(&[1, 2, 3]);
        site.configure(id, |text| {
            format!("{text}[[webhooks]]\nurl = '{url}'\nsecret = 's'\nevents = ['Gpu_Offline', 'node_up']\n")
        });
        site.restart(id, "");
    }
    site.await_voters(&[1, 2, 3]);
    let _agent = site.agent("n", &format!("--join {}", site.token("invite")));
    let (head, body) = receive(&listener, "204 No Content");
    let signature = ring::hmac::sign(&ring::hmac::Key::new(ring::hmac::HMAC_SHA256, b"s"), body.as_bytes());
    assert!(
        head.starts_with("POST /hook?key=hidden ")
            && head.contains(&format!("sha256={}", hex::encode(signature))),
        "{head}"
    );
    assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["events"][0]["kind"], "node_up");

    site.json("gpu offline n/1");
    while !receive(&listener, "307 Temporary Redirect\r\nlocation: /elsewhere").1.contains("GPU n/1") {}
    let leader = site.await_voters(&[1, 2, 3]);
    until("the failure is logged", || site.running.values().any(|it| it.stderr().contains("it answers 307")));
    assert!(!site.running.remove(&leader).unwrap().stderr().contains("hidden"));
    while listener.accept().is_ok() {}
    site.json("gpu offline n/2");
    let mut heard = String::new();
    while !heard.contains("GPU n/2") {
        let (head, body) = receive(&listener, "200 OK");
        assert!(head.starts_with("POST /hook"));
        heard += &body;
    }
    assert!(heard.contains("GPU n/1") && !heard.contains("token_created"), "{heard}");

    site.configure(leader, |text| text.replace("node_up", "node_upp"));
    site.run(&format!("serve --dir c{leader}")).exits(1).says("\"node_upp\" is unknown");
}
