//! Three coordinators under `gpulease up`, which starts one again if it is killed.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use gpulease::{Client, ClientConfig};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::{PROGRAM, Result, process};

pub struct Cluster {
    up: Child,
    pub config: ClientConfig,
    pub client: Client,
    dir: TempDir,
}

/// So many nodes of eight GPUs.
pub async fn import(client: &Client, count: usize) -> Result<()> {
    let nodes =
        (1..=count).map(|number| Ok(gpulease::input::simulated_node(&format!("n{number}"), "8xH100")?));
    Ok(client.import_nodes(&nodes.collect::<Result<Vec<_>>>()?, false).await.map(drop)?)
}

impl Cluster {
    pub async fn start(flags: &[&str]) -> Result<Cluster> {
        let (dir, mut command) = (crate::scratch()?, Command::new(PROGRAM));
        command.args(["up", "--port", "0", "--json", "--dir"]).arg(dir.path()).args(flags);
        let mut up = command.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        let ready = BufReader::new(up.stdout.take().ok_or("no stdout")?).lines().next_line().await?;
        let config = ClientConfig::load(dir.path().join("client.toml"))
            .map_err(|_| format!("up failed: {ready:?}"))?;
        Ok(Cluster { up, client: Client::new(&config)?, config, dir })
    }

    /// Without agents.
    pub async fn for_leases(nodes: usize) -> Result<Cluster> {
        let cluster = Cluster::start(&["--no-agent"]).await?;
        import(&cluster.client, nodes).await.map(|()| cluster)
    }

    pub async fn stop(mut self) -> Result<()> {
        process::stop(&mut self.up, Signal::SIGTERM).await
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.env("GPULEASE_CONFIG", self.path("client.toml")).args(words.split(' '));
        command
    }

    pub async fn call(&self, words: &str) -> Result<String> {
        process::output(&mut self.command(words)).await
    }

    pub async fn json(&self, words: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.call(&format!("{words} --json")).await?)?)
    }

    /// `name` is that of its directory.
    pub fn pid(&self, name: &str) -> Result<Pid> {
        Ok(Pid::from_raw(std::fs::read_to_string(self.path(name).join("pid"))?.trim().parse()?))
    }

    pub fn coordinator(&self, id: u64) -> Result<Pid> {
        self.pid(&format!("coordinator-{id}"))
    }

    /// Of the coordinator that has had the most.
    pub fn peak_mib(&self) -> Result<f64> {
        process::peak_mib((1..=3).map(|id| self.coordinator(id)).collect::<Result<Vec<_>>>()?)
    }

    pub async fn term(&self) -> Result<u64> {
        Ok(self.client.status().await?.coordinators.iter().map(|it| it.term()).max().unwrap_or(0))
    }

    /// The leader, once all three are up and have applied what it had a moment ago.
    pub async fn settled(&self) -> Result<u64> {
        let mut goal = None;
        loop {
            let status = self.client.status().await?;
            let applied = || status.coordinators.iter().map(|it| it.applied_index);
            goal = goal.or(applied().max().flatten());
            if let Some(leader) = status.leader.filter(|_| applied().all(|index| index >= goal)) {
                return Ok(leader);
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}
