//! Mail and chat messages about jobs, with a real SMTP server and an HTTP server.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Cluster, Process, Run, eventually, skip, until};
use crate::jobs::UNTIL_GO;
use crate::monitoring::receive;
use crate::site::Site;

pub const ONE_NODE: &str = "--coordinators 1 --simulate 4xH100";

/// A mail server, and a chat's webhook.
pub struct Receivers {
    smtp: Process,
    port: u16,
    chat: TcpListener,
    scratch: TempDir,
}

impl Receivers {
    pub fn start() -> Option<Receivers> {
        let has_server = |python: &&str| {
            Command::new(python)
                .args(["-c", "import aiosmtpd"])
                .output()
                .is_ok_and(|ran| ran.status.success())
        };
        let Some(python) = ["/usr/bin/python3", "python3"].into_iter().find(has_server) else {
            skip("it needs aiosmtpd");
            return None;
        };
        let scratch = tempfile::tempdir().unwrap();
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_string()]).unwrap();
        fs::write(scratch.path().join("smtp.pem"), made.cert.pem()).unwrap();
        fs::write(scratch.path().join("smtp-key.pem"), made.signing_key.serialize_pem()).unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/smtp_server.py");
        let smtp = Command::new(python).arg(script).current_dir(&scratch).start();
        let port = eventually("the mail server listens", || smtp.stdout().split_once('\n')?.0.parse().ok());
        let chat = TcpListener::bind("127.0.0.1:0").unwrap();
        chat.set_nonblocking(true).unwrap();
        Some(Receivers { smtp, port, chat, scratch })
    }

    /// The manual's `[notify]`, with these servers in the place of its examples.
    pub fn config(&self) -> String {
        let page = include_str!("../../docs/notifications.md");
        let example = page.split_once("```toml\n").unwrap().1.split_once("```").unwrap().0;
        let ca = self.scratch.path().join("smtp.pem");
        let line = |line: &str| match line.split_once(" = ").map(|(key, _)| key) {
            Some("server") => format!("server = '127.0.0.1:{}'\nca = {ca:?}\n", self.port),
            Some("password") => "password = 'sesame'\n".into(),
            Some("url") => format!("url = 'http://{}/hidden'\n", self.chat.local_addr().unwrap()),
            _ => format!("{line}\n"),
        };
        example.lines().map(line).collect()
    }

    pub fn cluster(&self, edit: impl FnOnce(String) -> String) -> Cluster {
        let mut cluster = Cluster::new(ONE_NODE);
        cluster.stop(Signal::SIGTERM);
        let file = cluster.dir().join("coordinator-1/coordinator.toml");
        fs::write(&file, fs::read_to_string(&file).unwrap() + &edit(self.config())).unwrap();
        cluster.resume(ONE_NODE);
        cluster
    }

    pub fn mails(&self) -> Vec<Value> {
        self.smtp.stdout().lines().skip(1).filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The first with `text` in its body.
    pub fn await_mail(&self, text: &str) -> Value {
        eventually(&format!("a mail says {text:?}"), || {
            self.mails().into_iter().find(|mail| mail["body"].as_str().unwrap().contains(text))
        })
    }

    pub fn await_chat(&self, answer: &str) -> String {
        let body: Value = serde_json::from_str(&receive(&self.chat, answer).1).unwrap();
        body["text"].as_str().unwrap().into()
    }

    /// How often the mails so far say `text`.
    fn count(&self, text: &str) -> usize {
        self.mails().iter().map(|mail| mail["body"].as_str().unwrap().matches(text).count()).sum()
    }
}

#[test]
fn a_user_is_told_what_they_asked_for_and_only_where_the_admin_allows() {
    let Some(receivers) = Receivers::start() else { return };
    let cluster = receivers.cluster(|config| config.replace("allow = [", "allow = ['gone@example.org', "));
    let ada = cluster.ordinary_user();
    let submit =
        |flags: &str, script| cluster.sh(&format!("submit --config {ada}.toml {flags}"), script).run();

    for other in ["eve@example.org", "eve", "eve@lists.example.org.evil.test", "chat:ops", "chat:vision"] {
        submit(&format!("--notify-to {other}"), "true")
            .exits(1)
            .says(&format!("can be {ada}@example.org or"));
    }
    submit("--notify-to http://127.0.0.1:1/", "true").exits(2).says("cannot be a URL");
    submit("--notify-to eve%evil.test@lists.example.org", "true").exits(2).says("is not a recipient");
    submit("--notify soon", "true").exits(2).says("write start, end, fail");

    submit("--gpus 4 --notify all --name train", UNTIL_GO).exits(0);
    assert_eq!(receivers.await_mail("Job 1 \"train\" started")["to"], json!([format!("{ada}@example.org")]));
    cluster.submit("--gpus 4 --priority 9", "true");
    receivers.await_mail("was preempted, and is queued again\r\n  preempted by job 2");
    cluster.write("go", "");
    let subject = receivers.await_mail("Job 1 \"train\" succeeded")["subject"].clone();
    assert!(
        subject.as_str().unwrap().starts_with("[gpulease] Job 1 \"train\" succeeded after "),
        "{subject}"
    );

    // None of these three is a failure that anybody can be told of.
    submit("--notify fail", "true").exits(0);
    submit("--notify fail", "sleep 1000").exits(0);
    cluster.json(&format!("cancel 4 --config {ada}.toml"));
    submit("--notify-to gone@example.org", "true").exits(0);
    (3..=5).for_each(|id| drop(cluster.await_status(id, "ended")));

    let name = "<!channel>`@all`=?utf-8?q?é?=";
    let flags = format!(
        "--array 0-29 --gpus 0.1 --cpus 0.1 --name {name} --notify start,fail --notify-to {ada},chat:lab"
    );
    submit(&flags, "exit $(( GPULEASE_ARRAY_INDEX < 8 ? 0 : 3 ))").exits(0);
    let mail =
        receivers.await_mail("ended: 8 succeeded, 22 failed\r\n  6_8 failed with code 3\r\n  6_9 failed");
    assert!(mail["body"].as_str().unwrap().contains("6_27 failed with code 3\r\n  and 2 more"), "{mail}");
    assert_eq!([receivers.count("Array 6"), receivers.count("Job ")], [2, 3]);
    let subjects = receivers.mails().iter().map(|mail| mail["subject"].to_string()).collect::<String>();
    assert!(subjects.contains("= ?utf-8?q?é?=") || subjects.contains("2 notifications"), "{subjects}");
    let mut posted = String::new();
    while !posted.contains("22 failed") {
        posted += &receivers.await_chat("200 OK");
    }
    assert!(posted.contains("Array 6 `‹!channel›'＠all'=?") && !posted.contains(['<', '@']), "{posted}");

    cluster.json(&format!("requeue --failed 6 --config {ada}.toml"));
    until("the array has ended again", || receivers.count("22 failed") == 2);

    cluster.json("token create --user eve --write-config eve.toml");
    assert_eq!(
        cluster.json(&format!("show 1 --config {ada}.toml"))["job"]["notify_to"][0],
        format!("{ada}@example.org")
    );
    assert_eq!(cluster.json("show 1 --config eve.toml")["job"]["notify_to"], json!([]));
    let log = fs::read_to_string(cluster.dir().join("coordinator-1/log")).unwrap();
    assert!(
        log.contains("gone@example.org is dropped") && !log.contains("sesame") && !log.contains("hidden"),
        "{log}"
    );

    cluster.write(
        "job.sbatch",
        "#!/bin/sh\n#SBATCH -o /dev/null -A grant --mail-type=FAIL --mail-user=all@lists.example.org\nexit 7\n",
    );
    let job = cluster.json(&format!("submit --config {ada}.toml job.sbatch"));
    assert_eq!(job["project"], "grant");
    assert_eq!(receivers.await_mail("failed with code 7")["to"], json!(["all@lists.example.org"]));
}

#[test]
fn a_user_over_the_rate_limit_waits_alone_and_loses_nothing() {
    let Some(receivers) = Receivers::start() else { return };
    let mut cluster = receivers.cluster(|config| config.replace("max_per_hour = 60", "max_per_hour = 1"));
    let ada = cluster.ordinary_user();
    let run = |flags: &str| cluster.sh(&format!("run --config {ada}.toml {flags}"), "true").run().exits(0);
    for first in [1, 5, 9, 13] {
        let lists: Vec<_> = (first..first + 4).map(|list| format!("l{list}@lists.example.org")).collect();
        run(&format!("--notify-to {}", lists.join(",")));
    }
    (0..3).for_each(|_| drop(run("--notify end")));
    until("the burst is used up", || receivers.mails().len() >= 10);
    cluster.submit("--notify end --name other", "true");
    assert_eq!(receivers.await_mail("\"other\"")["to"], json!(["admin@example.org"]));
    assert_eq!(receivers.mails().len(), 11);

    // A new leader starts with a whole allowance.
    cluster.stop(Signal::SIGTERM);
    cluster.resume(ONE_NODE);
    let digest = receivers.await_mail("Job 7 ");
    assert_eq!(digest["subject"], format!("[gpulease] 3 notifications about jobs of {ada}"));
    receivers.await_mail("Job 3 ");
    assert_eq!(receivers.count("Job 4 "), 4);
}

#[test]
fn a_stalled_mail_server_delays_nothing_else_and_the_next_leader_sends_its_mail() {
    let Some(receivers) = Receivers::start() else { return };
    let mut site = Site::bare().found("");
    (2..=3).for_each(|id| drop(site.add(id)));
    for id in 1..=3 {
        site.await_voters(&[1, 2, 3]);
        site.configure(id, |text| {
            text.replace("snapshot_entries = 20000", "snapshot_entries = 10") + &receivers.config()
        });
        site.restart(id, "");
    }
    let _agent = site.agent("n", &format!("--join {}", site.token("invite")));
    site.await_agent("n");
    let file = |name| receivers.scratch.path().join(name);
    fs::write(file("stall"), "").unwrap();
    site.submit("--notify fail", "exit 3");
    until("the mail is stuck", || file("stalled").exists());

    site.submit("--notify-to chat:lab", "true");
    let refused = receivers.await_chat("500 Internal Server Error");
    assert!(refused.contains("Job 2 `sh` succeeded"), "{refused}");
    assert_eq!(receivers.await_chat("200 OK"), refused);
    assert!(site.running.values().all(|coordinator| !coordinator.stderr().contains("has not taken it")));

    // All are killed, so that the next leader has the mail only from its disk.
    let snapshots = |site: &Site| {
        let all = site.json("status")["coordinators"].as_array().unwrap().clone();
        all.iter().map(|coordinator| coordinator["snapshot_index"].as_u64()).min().unwrap()
    };
    let applied = site.json("status")["coordinators"][0]["applied_index"].as_u64();
    until("the outbox is in every snapshot", || snapshots(&site) > applied);
    let leader = site.await_voters(&[1, 2, 3]);
    site.running.clear();
    fs::remove_file(file("stall")).unwrap();
    (1..=3).filter(|&id| id != leader).for_each(|id| site.start(id, ""));
    receivers.await_mail("Job 1 \"sh\" failed with code 3");
}

#[test]
fn a_cluster_that_cannot_notify_says_so_at_submission() {
    let mut cluster = Cluster::new(ONE_NODE);
    let ada = cluster.ordinary_user();
    cluster
        .sh(&format!("submit --config {ada}.toml --notify end"), "true")
        .run()
        .exits(1)
        .says("has no way to notify");
    cluster.write("job.sbatch", "#!/bin/sh\n#SBATCH --gpus=1 --mail-type=ALL\ntrue\n");
    let submitted = cluster.run(&format!("submit --config {ada}.toml --json job.sbatch")).exits(0);
    assert_eq!(submitted.says("--mail-type is dropped: this cluster has no way").json()["id"], 1);

    cluster.stop(Signal::SIGTERM);
    let file = cluster.dir().join("coordinator-1/coordinator.toml");
    let mail = "[notify.mail]\nserver = 'mail.invalid:25'\nfrom = 'a@b.test'\ndomain = 'b.test'\nsecurity = 'none'\nuser = 'u'\npassword = 'p'";
    fs::write(&file, fs::read_to_string(&file).unwrap() + mail).unwrap();
    cluster.run("serve --dir cluster/coordinator-1").exits(1).says("would cross the network in the clear");
}
