//! How soon a step's tasks run: 1,024 of them, on 128 simulated nodes that each have a real agent and shim.

use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::cluster::Cluster;
use crate::spread::Spread;
use crate::{Args, Result};

const NODES: usize = 128;
const TASKS_PER_NODE: usize = 8;

/// In seconds from before the command is started: until the last task reads the clock, and until the command has exited.
async fn time(cluster: &Cluster, command: &str, tasks: usize) -> Result<(f64, f64)> {
    let (before, started) = (UNIX_EPOCH.elapsed()?.as_secs_f64(), Instant::now());
    let printed = cluster.call(&format!("{command} date +%s.%N")).await?;
    let whole = started.elapsed().as_secs_f64();
    let times = printed.lines().map(str::parse).collect::<std::result::Result<Vec<f64>, _>>()?;
    if times.len() != tasks {
        return Err(format!("{} of {tasks} tasks have printed their time", times.len()).into());
    }
    Ok((times.into_iter().fold(before, f64::max) - before, whole))
}

pub async fn run(args: &Args) -> Result<()> {
    let cluster = Cluster::start(&["--simulate", &format!("{NODES}x{TASKS_PER_NODE}xH100")]).await?;
    let flags = format!("--nodes {NODES} --gpus {TASKS_PER_NODE} --cpus {TASKS_PER_NODE} --first-node-only");
    let id = cluster.call(&format!("submit --timeout 2m {flags} -- sleep 3600")).await?;
    while cluster.json(&format!("show {id}")).await?["status"] != "running" {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    // It waits until every node has started its shim.
    cluster.call(&format!("step --job {id} -- true")).await?;
    let all = NODES * TASKS_PER_NODE;
    let cases = [
        ("gpulease step", format!("step --job {id} --tasks 1 --"), 1),
        ("gpulease step", format!("step --job {id} --tasks {all} --gpus-per-task 1 --"), all),
        ("srun", format!("slurm srun --jobid {id} --ntasks {all} --gpus-per-task 1"), all),
    ];
    for (name, command, tasks) in cases {
        let mut rounds = Vec::new();
        for _ in 0..args.rounds {
            rounds.push(time(&cluster, &command, tasks).await?);
        }
        let (running, over): (Vec<_>, Vec<_>) = rounds.into_iter().unzip();
        let (running, over) = (Spread::of(&running), Spread::of(&over));
        println!(
            "{name}, {tasks} tasks: all run after {running:.3} s, and the step is over after {over:.3} s"
        );
    }
    cluster.call(&format!("cancel --now {id}")).await?;
    cluster.call(&format!("logs -f {id}")).await?;
    cluster.stop().await
}
