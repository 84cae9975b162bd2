//! Whether memory and disk stay flat under endless churn, how long a rolling restart holds up a call, and
//! how long a start takes after all that.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gpulease::api::Request;
use gpulease::local::{self, Port};
use gpulease::{Client, ClientConfig};
use nix::sys::signal::Signal;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::{PROGRAM, Result, cluster, process};

const CLIENTS: usize = 512;
const RESTARTS: usize = 30;
const MIB: f64 = (1 << 20) as f64;

/// Without a supervisor.
pub struct Coordinator {
    dir: PathBuf,
    process: Child,
}

impl Coordinator {
    pub fn start(dir: PathBuf) -> Result<Coordinator> {
        let mut command = Command::new(PROGRAM);
        command
            .args(["serve", "--exit-with-stdin", "--dir"])
            .arg(&dir)
            .stdin(Stdio::piped())
            .stderr(Stdio::null());
        Ok(Coordinator { process: command.kill_on_drop(true).spawn()?, dir })
    }

    async fn stop(mut self, signal: Signal) -> Result<PathBuf> {
        process::stop(&mut self.process, signal).await.map(|()| self.dir)
    }

    /// Resident memory and disk, in MiB.
    fn size(&self) -> Result<[f64; 2]> {
        Ok([process::mib(process::pid_of(&self.process)?, "status", "VmRSS:")?, disk(&self.dir) as f64 / MIB])
    }
}

fn disk(dir: &Path) -> u64 {
    let items = fs::read_dir(dir).into_iter().flatten().flatten();
    items
        .map(|it| {
            it.metadata().map_or(0, |meta| if meta.is_dir() { disk(&it.path()) } else { meta.blocks() * 512 })
        })
        .sum()
}

#[derive(Default)]
struct Tally {
    calls: AtomicU64,
    slowest_us: AtomicU64,
}

/// Acquires and releases until the set is dropped, or a call fails.
fn load(
    config: &ClientConfig,
    clients: usize,
) -> Result<(JoinSet<gpulease::client::Result<()>>, Arc<Tally>)> {
    let connections = (0..8).map(|_| Client::new(config)).collect::<gpulease::client::Result<Vec<_>>>()?;
    let (mut loops, tally) = (JoinSet::new(), Arc::<Tally>::default());
    for client in connections.iter().cycle().take(clients) {
        let (client, tally) = (client.clone(), tally.clone());
        loops.spawn(async move {
            loop {
                let began = Instant::now();
                let lease = client.submit(Request::default().without_waiting()).await?;
                let first = began.elapsed();
                client.release(lease.id, lease.token).await?;
                tally.calls.fetch_add(2, Relaxed);
                tally.slowest_us.fetch_max(first.max(began.elapsed() - first).as_micros() as u64, Relaxed);
            }
        });
    }
    Ok((loops, tally))
}

async fn roll(config: &ClientConfig, all: &mut Vec<Coordinator>) -> Result<()> {
    let ((mut loops, tally), mut slowest) = (load(config, 8)?, Vec::new());
    sleep(Duration::from_secs(2)).await;
    for round in 0..=RESTARTS {
        tally.slowest_us.store(0, Relaxed);
        if round > 0 {
            let dir = all.remove(0).stop(Signal::SIGTERM).await?;
            all.push(Coordinator::start(dir)?);
        }
        sleep(Duration::from_secs(2)).await;
        slowest.push(tally.slowest_us.load(Relaxed) / 1_000);
    }
    loops.try_join_next().transpose()?.transpose()?;
    let calm = slowest.remove(0);
    slowest.sort();
    println!(
        "{RESTARTS} restarts in turn failed none of {} calls. Slowest in ms, without one: {calm}; at each: {slowest:?}",
        tally.calls.load(Relaxed)
    );
    Ok(())
}

async fn soak(config: &ClientConfig, all: &[Coordinator], operations: u64) -> Result<()> {
    let ((mut loops, tally), started) = (load(config, CLIENTS)?, Instant::now());
    println!("Operations  Seconds  Memory MiB, mean and peak  Disk MiB, mean and peak");
    for tenth in 1..=10 {
        // Both rise and fall with each snapshot, so they are taken over the second half of each tenth.
        let (goal, mut samples) = (operations * tenth / 10, Vec::new());
        while let done = tally.calls.load(Relaxed)
            && done < goal
        {
            loops.try_join_next().transpose()?.transpose()?;
            for coordinator in all.iter().filter(|_| done >= goal - operations / 20) {
                samples.push(coordinator.size()?);
            }
            sleep(Duration::from_millis(100)).await;
        }
        let [memory, disk] = [0, 1].map(|at| {
            let values = || samples.iter().map(|sample| sample[at]);
            format!(
                "{:>17.1} {:>7.1}",
                values().sum::<f64>() / samples.len() as f64,
                values().fold(0.0, f64::max)
            )
        });
        println!("{goal:>10}  {:>7}  {memory}{disk}", started.elapsed().as_secs());
    }
    Ok(())
}

pub async fn run(operations: u64) -> Result<()> {
    let (scratch, ports) = (crate::scratch()?, [Port::reserve(0)?, Port::reserve(0)?, Port::reserve(0)?]);
    let config = local::create(scratch.path(), &ports.each_ref().map(Port::number))?;
    let start = |id| Coordinator::start(local::coordinator_dir(scratch.path(), id));
    let (mut all, client) = ((1..=3).map(start).collect::<Result<Vec<_>>>()?, Client::new(&config)?);
    cluster::import(&client, CLIENTS / 4).await?;

    roll(&config, &mut all).await?;
    soak(&config, &all, operations).await?;
    for coordinator in all {
        coordinator.stop(Signal::SIGKILL).await?;
    }
    let (started, _all) = (Instant::now(), (1..=3).map(start).collect::<Result<Vec<_>>>()?);
    client.with_timeout(Duration::from_secs(120)).submit(Request::default().without_waiting()).await?;
    println!(
        "From the start of all three after kill -9 to a grant: {:.2} s",
        started.elapsed().as_secs_f64()
    );
    Ok(())
}
