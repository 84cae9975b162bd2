//! A very large fleet of simulated agents, beside a tenth of it.

use std::time::{Duration, Instant};

use gpulease::api::Request;
use gpulease::bench::{AGENT_TTL, Figures, Fleet};
use gpulease::leader::time_to_return;
use gpulease::{Client, ClientConfig};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::more_agents::MoreAgents;
use crate::process::cpu_seconds;
use crate::spread::Spread;
use crate::{Args, Result, aside, plot};

const CLIENTS: u32 = 64;
const JOBS_PER_GPU: usize = 10;
/// The most in one round.
const CYCLES: usize = 5_000;
const ROUND: Duration = Duration::from_secs(30);
/// Two of an agent's reports.
const CALM: Duration = Duration::from_secs(10);
/// Added to the time after which a lost session would show.
const MARGIN: Duration = Duration::from_secs(5);
/// Those of a load process that are not for agents.
const OTHER_DESCRIPTORS: u64 = 200;

/// For each round.
#[derive(Default)]
struct Costs {
    /// Microseconds of the leader's CPU for one cycle: all, and beyond what it uses when only agents call.
    all: Vec<f64>,
    beyond: Vec<f64>,
    rates: Vec<f64>,
}

impl Costs {
    async fn add(
        &mut self,
        leader: Pid,
        calm: f64,
        round: impl Future<Output = gpulease::client::Result<Figures>>,
    ) -> Result<()> {
        let (before, started) = (cpu_seconds(leader)?, Instant::now());
        let figures = round.await?;
        let (used, each) = (cpu_seconds(leader)? - before, 1e6 / figures.cycles as f64);
        self.all.push(used * each);
        self.beyond.push((used - calm * started.elapsed().as_secs_f64()) * each);
        self.rates.push(figures.cycles_per_second);
        Ok(())
    }

    fn print(&self, what: &str) {
        let [all, beyond, rate] = [&self.all, &self.beyond, &self.rates].map(|it| Spread::of(it));
        println!("{what}: {all} µs of the leader's CPU, {beyond} beyond its calm load; {rate} a second");
    }
}

/// From the kill to the grant of a lease, for a client that knew the old leader.
async fn outage(config: &ClientConfig, leader: Pid) -> Result<f64> {
    let config = config.clone();
    aside(async move || {
        let client = Client::new(&config)?.with_timeout(Duration::from_secs(60));
        client.who_am_i().await?;
        let killed = Instant::now();
        kill(leader, Signal::SIGKILL)?;
        let lease = client.submit(Request::default().without_waiting()).await?;
        let outage = killed.elapsed().as_secs_f64() * 1e3;
        client.release(lease.id, None).await?;
        Ok(outage)
    })
    .await
}

/// Goes on granting until every coordinator has stored a snapshot since `since`. Returns the size of the last.
async fn snapshots(cluster: &Cluster, fleet: &mut Fleet, since: std::time::SystemTime) -> Result<u64> {
    let mut size = 0;
    for id in 1..=3 {
        let stored = || cluster.path(format!("coordinator-{id}/data/snapshot")).metadata().ok();
        while stored().is_none_or(|file| file.modified().is_ok_and(|at| at < since)) {
            // Few at a time, since it is the number of log entries that makes one due.
            fleet.grants(2, Duration::from_secs(1), CYCLES).await?;
        }
        size = stored().map_or(0, |file| file.len());
    }
    Ok(size)
}

/// Agents with a job on every GPU, and more that wait.
pub async fn full_fleet(args: &Args, config: &ClientConfig, agents: usize) -> Result<Fleet> {
    let connect = |_| Ok(Client::for_agent(config)?);
    let connections = (0..agents.div_ceil(args.agents_per_connection as usize)).map(connect);
    let connections = connections.collect::<Result<Vec<_>>>()?;
    let mut fleet = Fleet::new(&Client::new(config)?.with_timeout(ROUND), None).await?;
    let started = Instant::now();
    fleet.join(agents, &connections).await?;
    let (joined, gpus) = (started.elapsed().as_secs_f64(), fleet.gpus());
    fleet.fill(gpus * JOBS_PER_GPU).await?;
    println!(
        "{agents} agents on {} connections joined in {joined:.1} s; {gpus} jobs ran and {} waited {:.1} s later",
        connections.len(),
        gpus * JOBS_PER_GPU,
        started.elapsed().as_secs_f64() - joined
    );
    Ok(fleet)
}

/// In time, a client has a connection to each of the three coordinators.
fn processes_for(args: &Args, agents: usize) -> Result<usize> {
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE)?.0.saturating_sub(OTHER_DESCRIPTORS).max(1);
    Ok((3 * agents.div_ceil(args.agents_per_connection as usize)).div_ceil(descriptors as usize))
}

async fn measure(args: &Args, agents: usize, is_whole: bool) -> Result<[Costs; 2]> {
    let cluster = Cluster::for_leases(1).await?;
    let (leader, term) = (cluster.coordinator(cluster.settled().await?)?, cluster.term().await?);
    let (processes, mut others) = (processes_for(args, agents)?, Vec::new());
    for _ in 1..processes {
        others.push(MoreAgents::start(args, &cluster.path("client.toml"), agents / processes).await?);
    }
    let mut fleet = full_fleet(args, &cluster.config, agents - others.len() * (agents / processes)).await?;
    let (gpus, full) = (fleet.gpus(), std::time::SystemTime::now());
    let before = cpu_seconds(leader)?;
    sleep(CALM).await;
    let calm = (cpu_seconds(leader)? - before) / CALM.as_secs_f64();
    println!("The leader's calm load: {calm:.2} cores");
    let [mut grants, mut preemptions] = <[Costs; 2]>::default();
    let most = CYCLES.min(gpus / args.rounds as usize);
    for _ in 0..args.rounds {
        grants.add(leader, calm, fleet.grants(CLIENTS, ROUND, CYCLES.min(gpus))).await?;
    }
    for _ in 0..args.rounds {
        preemptions.add(leader, calm, fleet.preemptions(CLIENTS, ROUND, most)).await?;
    }
    grants.print("A grant");
    preemptions.print("A preemption");
    if is_whole {
        println!("A snapshot: {} MiB", snapshots(&cluster, &mut fleet, full).await? >> 20);
        let (mut outages, mut starts, mut peak) = (Vec::new(), Vec::new(), cluster.peak_mib()?);
        println!("Elections until then: {}; peak resident {peak:.0} MiB", cluster.term().await? - term);
        for _ in 0..args.rounds {
            let leader = cluster.coordinator(cluster.settled().await?)?;
            // The digests of a status take seconds here.
            sleep(CALM / 2).await;
            peak = peak.max(cluster.peak_mib()?);
            let killed = Instant::now();
            outages.push(outage(&cluster.config, leader).await?);
            fleet.grants(1, ROUND, 1).await?;
            starts.push(killed.elapsed().as_secs_f64() * 1e3);
            sleep(Duration::from(time_to_return(agents).max(AGENT_TTL)) + MARGIN).await;
        }
        println!(
            "From kill -9 to a lease: {} ms; to a job's start: {} ms",
            Spread::of(&outages),
            Spread::of(&starts)
        );
        println!("Peak resident over the kills: {:.0} MiB", peak.max(cluster.peak_mib()?));
    } else {
        println!("Elections: {}; peak resident {:.0} MiB", cluster.term().await? - term, cluster.peak_mib()?);
    }
    let (mut lost, mut gap_ms) = (fleet.lost_sessions(), fleet.longest_gap_ms());
    for other in others {
        let theirs = other.finish().await?;
        (lost, gap_ms) = (lost + theirs.0, gap_ms.max(theirs.1));
    }
    println!("Sessions lost: {lost}; the longest that an agent went without an answer: {gap_ms} ms\n");
    drop(fleet);
    cluster.stop().await.map(|()| [grants, preemptions])
}

pub async fn run(args: &Args) -> Result<()> {
    let (agents, mut bars) = (args.agents as usize, Vec::new());
    let (tenth, whole) = (measure(args, agents / 10, false).await?, measure(args, agents, true).await?);
    for (what, (tenth, whole)) in ["grant", "preemption"].into_iter().zip(tenth.iter().zip(&whole)) {
        let (all, beyond) =
            (Spread::ratio(&whole.all, &tenth.all), Spread::ratio(&whole.beyond, &tenth.beyond));
        println!("The cost of a {what} over that at a tenth: {all:.2}; beyond the calm load {beyond:.2}");
        for (agents, costs) in [(agents / 10, tenth), (agents, whole)] {
            bars.push((format!("gpulease, a {what}, {agents} agents"), Spread::of(&costs.all)));
        }
    }
    plot::bars(args, "scale", "Microseconds of the leader's CPU, heartbeats included", &bars)
}
