//! A cluster that is formed as on several machines, with `cluster init` and join tokens.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpulease::api::Request;
use gpulease::local::Port;
use gpulease::{Client, ClientConfig};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{PATIENCE, Process, Ran, Run, clear_away, eventually, gpulease, until};

pub struct Site {
    pub running: BTreeMap<u64, Process>,
    pub ports: BTreeMap<u64, Port>,
    pub scratch: TempDir,
}

impl Site {
    pub fn bare() -> Site {
        Site { running: BTreeMap::new(), ports: BTreeMap::new(), scratch: tempfile::tempdir().unwrap() }
    }

    /// Coordinator N has the directory `cN`.
    pub fn found(mut self, flags: &str) -> Site {
        let address = self.address(1);
        self.run(&format!("cluster init {address} --dir c1 {flags}")).exits(0);
        self.start(1, "");
        self.await_voters(&[1]);
        self
    }

    pub fn address(&mut self, id: u64) -> String {
        format!("127.0.0.1:{}", self.ports.entry(id).or_insert_with(|| Port::reserve(0).unwrap()).number())
    }

    /// As the admin, whose config names only the first coordinator.
    pub fn command(&self, words: &str) -> Command {
        let (mut command, dir) = (gpulease(words), self.scratch.path());
        command.env("GPULEASE_CONFIG", "c1/client.toml").env("XDG_STATE_HOME", dir).current_dir(dir);
        command
    }

    pub fn run(&self, words: &str) -> Ran {
        self.command(words).run()
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        self.run(&format!("--json --timeout 60s {words}")).exits(0).json()
    }

    pub fn token(&self, words: &str) -> String {
        self.json(&format!("cluster {words}"))["join_token"].as_str().unwrap().into()
    }

    pub fn daemon(&self, words: &str) -> Process {
        self.command(&format!("{words} --exit-with-stdin")).stdin(Stdio::piped()).start()
    }

    pub fn start(&mut self, id: u64, flags: &str) {
        self.running.insert(id, self.daemon(&format!("serve --dir c{id} {flags}")));
    }

    /// Returns the token that it has joined with.
    pub fn add(&mut self, id: u64) -> String {
        let address = self.address(id);
        let token = self.token(&format!("add {address}"));
        self.start(id, &format!("--join {token}"));
        token
    }

    pub fn agent(&self, name: &str, flags: &str) -> Process {
        self.daemon(&format!(
            "agent --dir {name} --name {name} --simulate 8xT4 --allow-root --ttl 2s {flags}"
        ))
    }

    pub fn await_agent(&self, name: &str) {
        until("its node is up", || {
            self.json("nodes").as_array().unwrap().iter().any(|it| it["name"] == name && it["state"] == "up")
        });
    }

    /// Until just these are members, and all vote and are up. Returns their leader.
    pub fn await_voters(&self, ids: &[u64]) -> u64 {
        eventually(&format!("the members are {ids:?}"), || {
            let status = self.run("status --json").json();
            let all = status["coordinators"].as_array()?;
            let voters = all.iter().filter(|it| it["role"] == "leader" || it["role"] == "follower");
            let is_whole = all.len() == ids.len()
                && voters.map(|it| &it["id"]).eq(&ids.iter().map(|&id| json!(id)).collect::<Vec<_>>());
            status["leader"].as_u64().filter(|_| is_whole)
        })
    }

    pub fn remove(&mut self, id: u64) {
        self.json(&format!("cluster remove {id}"));
        if let Some(process) = self.running.remove(&id) {
            process.wait().exits(1).says("has been removed from the cluster");
        }
    }

    /// The client config in the file `NAME.toml`.
    pub fn config_of(&self, name: &str) -> ClientConfig {
        ClientConfig::load(self.file(&format!("{name}.toml"))).unwrap()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Changes the config of coordinator `id`, for its next start.
    pub fn configure(&self, id: u64, edit: impl FnOnce(String) -> String) {
        let file = self.file(&format!("c{id}/coordinator.toml"));
        fs::write(&file, edit(fs::read_to_string(&file).unwrap())).unwrap();
    }

    pub fn restart(&mut self, id: u64, flags: &str) {
        let process = self.running.remove(&id).unwrap();
        process.signal(Signal::SIGTERM);
        process.wait().exits(0);
        self.start(id, flags);
    }

    /// Submits a shell script, and returns its id.
    pub fn submit(&self, flags: &str, script: &str) -> u64 {
        let mut command = self.command(&format!("submit --timeout 60s {flags}"));
        command.args(["--", "sh", "-c", script]).run().exits(0).stdout.trim().parse().unwrap()
    }

    pub fn await_status(&self, id: u64, status: &str) -> Value {
        eventually(&format!("job {id} is {status}"), || {
            Some(self.json(&format!("show {id}"))).filter(|it| it["status"] == status)
        })
    }

    pub fn term(&self) -> Value {
        let status = self.json("status");
        status["coordinators"].as_array().unwrap().iter().map(|it| it["term"].as_u64()).max().unwrap().into()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.running.clear();
        clear_away(self.scratch.path());
    }
}

/// Runs `work` while a client acquires and releases without a pause. No call may fail, and no token repeat.
pub fn under_load(site: &mut Site, work: impl FnOnce(&mut Site)) {
    let text = fs::read_to_string(site.scratch.path().join("c1/client.toml")).unwrap();
    let (config, is_done) =
        (toml::from_str::<ClientConfig>(&text).unwrap(), Arc::new(AtomicBool::new(false)));
    let (runtime, stop) = (tokio::runtime::Runtime::new().unwrap(), is_done.clone());
    let load = runtime.spawn(async move {
        let (client, mut tokens) = (Client::new(&config).unwrap().with_timeout(PATIENCE), Vec::new());
        while !stop.load(Relaxed) {
            let lease = client.submit(Request::default().with_ttl(PATIENCE)).await.unwrap();
            client.release(lease.id, lease.token).await.unwrap();
            tokens.extend(lease.token);
        }
        tokens
    });
    work(site);
    is_done.store(true, Relaxed);
    let tokens = runtime.block_on(load).unwrap();
    assert!(tokens.len() > 1 && tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}
