//! A three-member etcd with its default syncs, and TLS for clients and peers.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use gpulease::bench::{Figures, measure};
use gpulease::config::{CoordinatorConfig, random_hex, tls};
use gpulease::local::Port;
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use crate::etcd_api::Connection;
use crate::loss::Loss;
use crate::{Result, process};

#[derive(Clone, Copy)]
pub enum Work {
    Lease,
    CompareAndSwap,
}

pub struct Etcd {
    members: Vec<Child>,
    /// For clients, and for peers.
    ports: Vec<[Port; 2]>,
    ca: String,
    more_flags: &'static str,
    dir: TempDir,
}

fn program() -> std::ffi::OsString {
    std::env::var_os("ETCD").unwrap_or("etcd".into())
}

/// Says that the part is skipped if there is none.
pub fn version() -> Option<String> {
    let Ok(output) = std::process::Command::new(program()).arg("--version").output() else {
        println!("Skipped: etcd was not found; install it (Debian: etcd-server) or set ETCD to its path");
        return None;
    };
    String::from_utf8_lossy(&output.stdout).lines().next().map(Into::into)
}

fn url(port: &Port) -> String {
    format!("https://127.0.0.1:{}", port.number())
}

impl Etcd {
    pub async fn start(more_flags: &'static str) -> Result<Etcd> {
        let (dir, authority) = (crate::scratch()?, tls::Authority::generate("etcd")?);
        CoordinatorConfig::save_certs(dir.path(), &authority.own.cert, &authority.coordinator(1)?)?;
        let ports = (0..3).map(|_| Ok([Port::reserve(0)?, Port::reserve(0)?])).collect::<Result<_>>()?;
        let mut etcd = Etcd { members: Vec::new(), ports, ca: authority.own.cert, more_flags, dir };
        etcd.members = (0..3).map(|member| etcd.spawn(member)).collect::<Result<_>>()?;
        etcd.settled().await.map(|_| etcd)
    }

    fn spawn(&self, member: usize) -> Result<Child> {
        let all: Vec<_> =
            (0..).zip(&self.ports).map(|(at, [_, peer])| format!("m{at}={}", url(peer))).collect();
        let [client, peer] = self.ports[member].each_ref().map(url);
        let flags = format!(
            "--name m{member} --initial-cluster {} --listen-client-urls {client} --advertise-client-urls {client} \
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --cert-file cert.pem --key-file key.pem \
             --peer-cert-file cert.pem --peer-key-file key.pem --peer-trusted-ca-file ca.pem --peer-client-cert-auth \
             --logger zap --log-level error {}",
            all.join(","),
            self.more_flags
        );
        let mut command = Command::new(program());
        command.args(flags.split_whitespace()).current_dir(self.dir.path()).kill_on_drop(true);
        Ok(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?)
    }

    pub fn pids(&self) -> Result<Vec<Pid>> {
        self.members.iter().map(process::pid_of).collect()
    }

    async fn connect(&self, member: usize) -> Result<Connection> {
        let endpoint =
            tls::user_endpoint(&format!("127.0.0.1:{}", self.ports[member][0].number()), &self.ca)?;
        // etcd hangs up on a client that pings as often as ours does.
        Ok(Connection(endpoint.http2_keep_alive_interval(Duration::from_secs(3_600)).connect().await?))
    }

    /// The leader, once all three are up and level.
    async fn settled(&self) -> Result<usize> {
        for _ in 0..600 {
            if let Ok(all) =
                try_join_all((0..3).map(async |member| self.connect(member).await?.status().await)).await
                && all.iter().all(|it| (it.leader, it.index) == (all[0].leader, all[0].index))
                && let Some(leader) = all.iter().position(|it| it.header.member == it.leader)
            {
                return Ok(leader);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err("etcd did not settle within a minute".into())
    }

    /// Straight to the leader, each client on a key of its own.
    pub async fn bench(
        &self,
        work: Work,
        clients: u32,
        connections: u32,
        duration: Duration,
    ) -> Result<Figures> {
        let (leader, run) = (self.settled().await?, random_hex(4));
        let pool = try_join_all((0..connections).map(|_| self.connect(leader))).await?;
        let revisions: Arc<[AtomicI64]> = (0..clients).map(|_| 0.into()).collect();
        let cycle = move |client: u32| {
            let (etcd, key) = (pool[client as usize % pool.len()].clone(), format!("gpu/{run}/{client}"));
            let revisions = revisions.clone();
            async move {
                if let Work::CompareAndSwap = work {
                    let revision = &revisions[client as usize];
                    return etcd
                        .swap(key, revision.load(Relaxed), 0)
                        .await
                        .map(|next| revision.store(next, Relaxed));
                }
                let lease = etcd.grant(30).await?;
                etcd.swap(key, 0, lease).await?;
                etcd.revoke(lease).await
            }
        };
        measure(clients, duration, cycle).await
    }

    /// From the loss of the leader to the first write. One is sent every 10 ms, so that no client timeout counts.
    pub async fn outage(&mut self, loss: Loss) -> Result<Duration> {
        let leader = self.settled().await?;
        let survivors = try_join_all([1, 2].map(|offset| self.connect((leader + offset) % 3))).await?;
        let (pid, mut writes) = (process::pid_of(&self.members[leader])?, JoinSet::new());
        let (began, lost) = (Instant::now(), loss.inflict(pid)?);
        let mut ticks = tokio::time::interval(Duration::from_millis(10));
        for etcd in survivors.into_iter().cycle() {
            tokio::select! {
                _ = ticks.tick() => drop(writes.spawn(async move { etcd.swap(random_hex(8), 0, 0).await })),
                Some(written) = writes.join_next() => if written?.is_ok() { break },
            }
        }
        let outage = began.elapsed();
        drop((writes, lost));
        if loss == Loss::Kill {
            self.members[leader].wait().await?;
            self.members[leader] = self.spawn(leader)?;
        }
        Ok(outage)
    }
}
