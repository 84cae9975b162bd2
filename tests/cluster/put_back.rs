//! An old copy of a coordinator's data is put back, and ledgers that differ.

use std::fs;
use std::process::Command;

use gpulease::{ClientConfig, api};
use nix::sys::signal::Signal;
use serde_json::Value;
use tonic::Code;

use crate::harness::{Process, Ran, Run, eventually, is_alive, pid_in, until};
use crate::raw;
use crate::site::Site;

const HALTED: &str = "gpulease cluster recover";

impl Site {
    /// Stops coordinator `id`, and saves its data under `name`.
    fn copy_data(&mut self, id: u64, name: &str) {
        self.running.remove(&id);
        Command::new("cp")
            .arg("-a")
            .arg(self.file(&format!("c{id}/data")))
            .arg(self.file(name))
            .run()
            .exits(0);
    }

    /// Stops coordinator `id`, and gives it the data saved under `name`.
    fn put_back(&mut self, id: u64, name: &str) {
        self.wipe(id);
        fs::rename(self.file(name), self.file(&format!("c{id}/data"))).unwrap();
    }

    fn wipe(&mut self, id: u64) {
        self.running.remove(&id);
        fs::remove_dir_all(self.file(&format!("c{id}/data"))).unwrap();
    }

    /// With the config `NAME.toml`, as somebody who has seen nothing of the cluster before.
    fn as_newcomer(&self, name: &str, words: &str) -> Ran {
        let state = tempfile::tempdir().unwrap();
        let mut command = self.command(&format!("--timeout 60s --config {name}.toml {words}"));
        command.env("XDG_STATE_HOME", state.path()).run()
    }

    /// With a TTL that no pause in these tests outlasts.
    fn patient_agent(&self, flags: &str) -> Process {
        self.daemon(&format!("agent --dir n --name n --simulate 8xT4 --allow-root --ttl 10m {flags}"))
    }

    /// Writes `all.toml`, an admin's config that names each coordinator.
    fn grow_to_three(&mut self) -> ClientConfig {
        (2..=3).for_each(|id| drop(self.add(id)));
        self.await_voters(&[1, 2, 3]);
        let mut config = self.config_of("c1/client");
        config.endpoints = (1..=3).map(|id| self.address(id)).collect();
        config.save(self.file("all.toml")).unwrap();
        fs::write(self.file("nodes.csv"), "name,gpus,model\nx,8,T4\n").unwrap();
        self.json("node import nodes.csv");
        config
    }

    fn await_cluster(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || Some(self.as_newcomer("all", "status --json").json()).filter(&holds))
    }

    /// As a member that has diverged says.
    fn recover_member(&mut self, id: u64) {
        self.wipe(id);
        self.start(id, "");
        let is_back = |it: &Value| it["id"] == id && (it["role"] == "follower" || it["role"] == "leader");
        self.await_cluster("it has copied the others' data", |status| {
            status["leader"].is_u64() && members(status).any(|it| is_back(it) && it["applied_index"] != 0)
        });
    }
}

fn members(status: &Value) -> impl Iterator<Item = &Value> {
    status["coordinators"].as_array().into_iter().flatten()
}

fn diverged(status: &Value) -> Vec<u64> {
    members(status).filter(|it| it["role"] == "diverged").filter_map(|it| it["id"].as_u64()).collect()
}

#[track_caller]
fn assert_shown(config: &ClientConfig, id: u64, advice: &str, metric: &str) {
    let at = id as usize - 1;
    let (code, text) = raw::get(config, at, "/readyz", None);
    assert!(code == 503 && text.contains(advice), "{code} {text}");
    let (_, metrics) = raw::get(config, at, "/metrics", Some(&config.token));
    assert!(metrics.contains(&format!("\ngpulease_{metric} 1\n")), "{metrics}");
}

/// One coordinator whose data is saved as `old`. Job 1 runs since then, with this pid. Bob has a config.
fn with_a_job_after_the_copy(bobs_role: &str) -> (Site, Process, i32) {
    let mut site = Site::bare().found("");
    let agent = site.patient_agent(&format!("--join {}", site.token("invite")));
    site.await_agent("n");
    site.json(&format!("token create --user bob --role {bobs_role} --write-config bob.toml"));
    site.copy_data(1, "old");
    site.start(1, "");
    assert_eq!(site.submit("--ttl 10m", "echo $$ > first; exec sleep 1000"), 1);
    let pid = pid_in(&site.file("first"));
    (site, agent, pid)
}

#[test]
fn one_coordinator_halts_on_its_agents_word_until_the_newer_data_is_back_or_given_up() {
    let (mut site, agent, pid) = with_a_job_after_the_copy("user");
    site.copy_data(1, "new");
    // The agent forgets nothing in a restart.
    drop(agent);
    site.put_back(1, "old");
    // For the second time that it is put back, below.
    site.copy_data(1, "old");
    let _agent = site.patient_agent("");
    site.start(1, "");
    until("it has halted", || site.as_newcomer("bob", "status").stderr.contains("agent n has seen changes"));
    for words in ["submit -- true", "acquire", "check 1 --token 1"] {
        site.as_newcomer("bob", words).exits(1).says(HALTED);
    }
    site.as_newcomer("bob", "cluster recover").exits(1).says("an admin's token");
    site.as_newcomer("bob", "status").exits(1).says(HALTED);
    assert_shown(&site.config_of("c1/client"), 1, HALTED, "is_halted");
    site.restart(1, "");
    site.as_newcomer("bob", "submit -- true").exits(1).says(HALTED);

    site.put_back(1, "new");
    site.start(1, "");
    site.run("exec 1 --timeout 60s -- true").exits(0);
    assert!(is_alive(pid) && site.json("status")["halt"].is_null());
    site.run("cluster recover").exits(1).says("is not halted");

    // The agent is running this time, so it is heard before any request is.
    site.put_back(1, "old");
    site.start(1, "");
    site.as_newcomer("bob", "submit -- true").exits(1).says(HALTED);
    site.json("cluster recover --wait 100ms");
    let next = site.submit("", "true");
    let job = site.await_status(next, "ended");
    assert!(next > 1 && job["token"].as_u64().unwrap() > 1 && job["outcome"] == "succeeded", "{job}");
    assert!(!is_alive(pid));
    site.run("status").exits(0);
    site.run("audit").says("on the evidence of").says("cluster recover");
}

#[test]
fn a_token_that_was_given_twice_before_the_halt_reaches_no_other_users_job() {
    let (mut site, agent, pid) = with_a_job_after_the_copy("admin");
    agent.signal(Signal::SIGSTOP);
    site.put_back(1, "old");
    site.start(1, "");
    site.as_newcomer("bob", "submit --ttl 10m -- touch second").exits(0);
    let twin = site.as_newcomer("bob", "show 1 --json").json();
    assert_eq!((&twin["user"], &twin["token"]), (&"bob".into(), &1.into()));
    let lease = site.as_newcomer("bob", "acquire --ttl 10m --json").exits(0).json();

    // The counters have caught up, so only the receipt that the first user's command has kept tells.
    site.run("ls --timeout 60s").exits(0);
    site.as_newcomer("bob", "exec 1 -- true").exits(1).says("admin has seen changes");
    site.as_newcomer("bob", &format!("renew {}", lease["id"])).exits(4).says(HALTED);
    agent.signal(Signal::SIGCONT);
    site.json("cluster recover --wait 100ms");
    let job = site.await_status(1, "ended");
    assert!(job["token"].as_u64().unwrap() > 2 && job["outcome"] == "succeeded", "{job}");
    assert!(site.file("second").exists() && !is_alive(pid));
    assert_eq!(site.json(&format!("show {}", lease["id"]))["status"], "ended");
}

/// With `is_ahead`, the old leader has the higher term, and so wins against the other two.
fn split_the_log_of_three(is_ahead: bool) {
    let mut site = Site::bare().found("");
    let config = site.grow_to_three();
    site.copy_data(2, "old");
    site.start(2, "");
    site.await_voters(&[1, 2, 3]);
    site.running.remove(&3);
    for to in if is_ahead { [2, 1].repeat(4) } else { vec![1] } {
        until("the lead has moved", || site.run(&format!("cluster transfer {to}")).code == 0);
    }
    let acquire = |site: &Site| site.as_newcomer("all", "acquire --ttl 10m --json").exits(0).json();
    let first = acquire(&site);
    site.running[&1].signal(Signal::SIGSTOP);
    site.put_back(2, "old");
    [2, 3].into_iter().for_each(|id| site.start(id, ""));
    assert_eq!(acquire(&site)["token"], first["token"]);
    site.running[&1].signal(Signal::SIGCONT);

    let status = site.await_cluster("a member has diverged", |status| !diverged(status).is_empty());
    let odd = diverged(&status)[0];
    assert_shown(&config, odd, &format!("move c{odd}/data away"), "is_diverged");
    let (code, text) =
        raw::send(&config, odd as usize - 1, "POST /api/v1/ListLeases", Some(&config.token), "{}");
    // The member that was put back may lead again in a term in which it has led before. The two logs then
    // have equal ids for different entries, and only the digests tell.
    let is_by_digests = text.contains("differs from the majority's");
    assert!(code == 503 && (is_by_digests || text.contains("contradicts")), "{code} {text}");
    site.restart(odd, "");
    site.await_cluster("it remembers", |status| diverged(status).contains(&odd));
    assert_ne!(site.as_newcomer("all", "status").says("has diverged").code, 0);

    let is_halted = |status: &Value| status["halt"].is_string();
    let status =
        site.await_cluster("it halts, or has no quorum", |it| is_halted(it) || diverged(it).len() == 2);
    assert!(!is_ahead || is_by_digests || diverged(&status) == [2, 3], "{status}");
    if !is_halted(&status) {
        site.recover_member(odd);
    }
    let status = site.await_cluster("the cluster has halted", is_halted);
    site.as_newcomer("all", "acquire").exits(1).says(HALTED);
    diverged(&status).into_iter().for_each(|id| site.recover_member(id));
    site.as_newcomer("all", "cluster recover --wait 100ms").exits(0);
    let next = site.as_newcomer("all", "acquire --json").exits(0).json();
    assert!(["id", "token"].iter().all(|field| next[field].as_u64() > first[field].as_u64()), "{next}");
    site.await_cluster("the members agree", |status| {
        let digest = &status["coordinators"][0]["digest"];
        status["halt"].is_null()
            && members(status).all(|it| it["digest"].is_string() && it["digest"] == *digest)
    });
}

#[test]
fn a_member_whose_applied_log_is_contradicted_stops_and_the_others_halt() {
    split_the_log_of_three(false);
}

#[test]
fn a_majority_that_is_contradicted_is_recovered_one_member_at_a_time() {
    split_the_log_of_three(true);
}

#[cfg(debug_assertions)]
#[test]
fn a_member_whose_digest_differs_stops_and_the_others_go_on() {
    let mut site = Site::bare().found("");
    let config = site.grow_to_three();
    site.json("acquire --ttl 10m");
    // Its log stays the same as the others', and its ledger miscounts at the next election.
    site.running.remove(&3);
    let mut miscounting = site.command("serve --dir c3 --exit-with-stdin");
    site.running.insert(
        3,
        miscounting.env("GPULEASE_PLANT", "reuse-token").stdin(std::process::Stdio::piped()).start(),
    );
    site.restart(1, "");
    site.restart(2, "");
    site.await_cluster("it has diverged", |status| diverged(status) == [3]);
    assert_shown(&config, 3, "its ledger differs from the majority's", "is_diverged");
    site.as_newcomer("all", "acquire").exits(0);
    site.recover_member(3);
    until("all is well", || site.run("status").code == 0);
}

#[test]
fn no_user_can_halt_the_cluster_with_a_number_and_an_agent_without_a_receipt_can() {
    let mut site = Site::bare().found("");
    fs::write(site.file("nodes.csv"), "name,gpus,model\nx,8,T4\n").unwrap();
    site.json("node import nodes.csv");
    site.json("token create --user bob --write-config bob.toml");
    site.json("acquire --ttl 10m --config bob.toml");
    let kept = fs::read_dir(site.file("gpulease-coordinators")).unwrap().map(|item| item.unwrap().path());
    let file = kept.into_iter().find(|path| path.extension().is_some_and(|it| it == "receipt")).unwrap();
    let receipt = fs::read_to_string(&file).unwrap();
    let parts: Vec<_> = receipt.split('.').collect();
    for at in 0..parts.len() {
        let mut forged = parts.clone();
        forged[at] = "99999";
        fs::write(&file, forged.join(".")).unwrap();
        site.json("ls --config bob.toml");
    }
    for words in ["check 1 --token 99999", "renew 1 --token 99999", "release 99999", "events --after 99999"] {
        assert_ne!(site.run(&format!("{words} --config bob.toml")).code, 5, "{words}");
    }
    let report = |site: &Site, name: &str, token: u64| {
        let mut attempt = api::AttemptState::default();
        attempt.token = token;
        raw::report(&site.config_of(name), name, |report| report.attempts = vec![attempt])
    };
    assert_eq!(report(&site, "bob", 5_000), Code::PermissionDenied);
    fs::write(&file, receipt).unwrap();
    site.restart(1, "");
    site.json("acquire --config bob.toml");

    site.json("token create --user n --role agent --write-config n.toml");
    assert_eq!(report(&site, "n", u64::MAX), Code::Ok);
    site.json("acquire --config bob.toml");
    assert_eq!(report(&site, "n", 5_000), Code::Ok);
    site.run("acquire --config bob.toml").exits(1).says("agent n has seen changes");
    site.json("cluster recover --wait 100ms");
    assert!(site.json("acquire --config bob.toml")["token"].as_u64() > Some(5_000));
}
