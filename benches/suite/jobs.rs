//! How fast jobs start and go through, and what an agent and a shim cost.

use std::process::Stdio;
use std::time::{Duration, Instant, UNIX_EPOCH};

use gpulease::bench::Timings;
use nix::unistd::Pid;
use tokio::process::Child;

use crate::cluster::Cluster;
use crate::hyperqueue::HyperQueue;
use crate::process::{cpu_seconds, mib};
use crate::slurm::Slurm;
use crate::spread::Spread;
use crate::{Args, Result, faults, plot};

pub const JOBS: u32 = 1_000;
/// Jobs that run at one time. With few, Slurm would only wait for its next round of scheduling.
pub const SLOTS: u32 = 64;
const STARTS: usize = 200;
const IDLE: Duration = Duration::from_secs(30);

async fn start() -> Result<Cluster> {
    let cluster = Cluster::start(&["--simulate", &format!("{SLOTS}xH100")]).await?;
    println!("cgroups: {}", cluster.json("doctor").await?["cgroups"]);
    Ok(cluster)
}

/// The same cluster with an agent that makes no cgroups, and so limits nothing and denies no device.
async fn start_without_isolation() -> Result<(Cluster, Child)> {
    let cluster = Cluster::start(&["--no-agent"]).await?;
    let mut agent = cluster
        .command(&format!("agent --name sim-1 --allow-root --simulate {SLOTS}xH100 --cgroups off --dir"));
    let mut agent = agent.arg(cluster.path("agent-1")).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
    while cluster.json("nodes").await?[0]["state"] != "up" {
        if let Some(status) = agent.try_wait()? {
            return Err(format!("the agent without cgroups has stopped: {status}").into());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok((cluster, agent))
}

async fn array_rate(cluster: &Cluster) -> Result<f64> {
    rate(async { cluster.call(&format!("submit --wait --array 1-{JOBS} -- true")).await.map(drop) }).await
}

async fn check_and_stop(cluster: Cluster) -> Result<()> {
    let ended = cluster.json("ls --all").await?;
    if ended.as_array().into_iter().flatten().any(|job| job["outcome"] != "succeeded" || job["attempt"] != 1)
    {
        return Err("not every job has succeeded at once".into());
    }
    cluster.stop().await
}

async fn rate(jobs: impl Future<Output = Result<()>>) -> Result<f64> {
    let started = Instant::now();
    jobs.await.map(|()| f64::from(JOBS) / started.elapsed().as_secs_f64())
}

pub async fn throughput(args: &Args) -> Result<()> {
    let (cluster, slurm, mut hyperqueue) =
        (start().await?, Slurm::start().await?, HyperQueue::start().await?);
    let (unisolated, mut agent) = start_without_isolation().await?;
    let [mut ours, mut ours_unisolated, mut slurms, mut hyperqueues] = <[Vec<f64>; 4]>::default();
    for _ in 0..args.rounds {
        ours.push(array_rate(&cluster).await?);
        ours_unisolated.push(array_rate(&unisolated).await?);
        if let Some(slurm) = &slurm {
            slurms.push(rate(slurm.run()).await?);
        }
        if let Some(hyperqueue) = &mut hyperqueue {
            hyperqueues.push(f64::from(JOBS) / hyperqueue.run().await?);
        }
    }
    agent.kill().await?;
    check_and_stop(unisolated).await?;
    check_and_stop(cluster).await?;
    let mut bars = Vec::new();
    let all = [
        ("gpulease", &ours),
        ("gpulease, no cgroups", &ours_unisolated),
        ("Slurm", &slurms),
        ("HyperQueue", &hyperqueues),
    ];
    for (name, rates) in all {
        if !rates.is_empty() {
            println!(
                "{name}: {:.1} jobs a second; ours over that: {:.2}, and without cgroups {:.2}",
                Spread::of(rates),
                Spread::ratio(&ours, rates),
                Spread::ratio(&ours_unisolated, rates)
            );
            bars.push((name.into(), Spread::of(rates)));
        }
    }
    plot::bars(args, "jobs", "Short jobs a second, 1,000 from submit to all done", &bars)?;
    if let Some(slurm) = slurm {
        slurm.stop().await?;
    }
    Ok(())
}

/// From before `gpulease submit` is started to the job's own reading of the clock.
async fn latency(cluster: &Cluster) -> Result<()> {
    let timings = Timings::default();
    for _ in 0..STARTS {
        let before = UNIX_EPOCH.elapsed()?;
        let id = cluster.call("submit -- date +%s.%N").await?;
        tokio::time::sleep(Duration::from_millis(50)).await;
        timings
            .record(Duration::from_secs_f64(cluster.call(&format!("logs -f {id}")).await?.parse()?) - before);
    }
    let figures = timings.figures();
    println!(
        "Submit to process start: p50 {:.1} ms, p99 {:.1} ms, of {STARTS}",
        figures.p50_ms, figures.p99_ms
    );
    Ok(())
}

async fn footprint(cluster: &Cluster) -> Result<()> {
    let agent = cluster.pid("agent-1")?;
    let before = cpu_seconds(agent)?;
    tokio::time::sleep(IDLE).await;
    let percent = (cpu_seconds(agent)? - before) / IDLE.as_secs_f64() * 100.0;
    println!("The idle agent: {:.1} MiB resident, {percent:.3}% of a core", mib(agent, "status", "VmRSS:")?);

    let id = cluster.call("submit -- sleep 1000").await?;
    let stat = cluster.call(&format!("exec {id} -- cat /proc/self/stat")).await?;
    let shim = Pid::from_raw(stat.split(' ').nth(3).ok_or("no parent")?.parse()?);
    let (own, all) = (mib(shim, "smaps_rollup", "Private_")?, mib(shim, "status", "VmRSS:")?);
    println!("A shim: {own:.1} MiB of its own, {all:.1} MiB resident with the shared program");
    cluster.call(&format!("cancel {id}")).await?;
    cluster.call(&format!("logs -f {id}")).await.map(drop)
}

pub async fn agent() -> Result<()> {
    let cluster = start().await?;
    latency(&cluster).await?;
    let one_by_one = async {
        for _ in 0..JOBS {
            cluster.call("submit -- true").await?;
        }
        while cluster.call("ls --json").await? != "[]" {}
        Ok(())
    };
    println!(
        "{JOBS} jobs, with one `gpulease submit` after another: {:.0} a second",
        rate(one_by_one).await?
    );
    footprint(&cluster).await?;
    faults::measure(&cluster).await?;
    cluster.stop().await
}
