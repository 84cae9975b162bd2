//! Alibaba's openb trace: how tightly it is packed, and how fast a live cluster takes it.

use std::path::Path;

use nix::sys::signal::{Signal, kill};
use tokio::process::Command;

use crate::cluster::Cluster;
use crate::spread::Spread;
use crate::{Args, PROGRAM, Result, plot, process};

const NODES: &str = "openb_node_list_gpu_node.csv";
const SEEDS: std::ops::RangeInclusive<u32> = 42..=51;
/// Each list, with the figure that Weng et al. have published for FGD.
const LISTS: [(&str, f64); 9] = [
    ("default", 95.23),
    ("cpu050", 95.00),
    ("cpu250", 93.20),
    ("gpushare40", 93.96),
    ("gpushare100", 86.64),
    ("gpuspec10", 94.66),
    ("gpuspec33", 87.84),
    ("multigpu20", 95.53),
    ("multigpu50", 97.09),
];

async fn pack(args: &Args, dir: &Path) -> Result<()> {
    let mut bars = Vec::new();
    println!("| List | gpulease | FGD, as published | At the first refusal |\n|---|---|---|---|");
    for (list, fgd) in LISTS {
        let (mut allocated, mut first) = (Vec::new(), Vec::new());
        for seed in SEEDS {
            let mut command = Command::new(PROGRAM);
            command.args([
                "sim",
                "pack",
                "--json",
                "--inflate",
                "1.3",
                "--seed",
                &seed.to_string(),
                "--nodes",
                NODES,
            ]);
            command.args(["--requests", &format!("openb_pod_list_{list}.csv")]).current_dir(dir);
            let figures: serde_json::Value = serde_json::from_str(&process::output(&mut command).await?)?;
            allocated.push(figures["allocated_percent"].as_f64().ok_or("no allocated_percent")?);
            first.push(figures["first_refusal_percent"].as_f64().ok_or("nothing was refused")?);
        }
        let mean = |all: &[f64]| all.iter().sum::<f64>() / all.len() as f64;
        let ours = Spread { median: mean(&allocated), ..Spread::of(&allocated) };
        println!("| `{list}` | {ours:.2} | {fgd:.2} | {:.2} |", mean(&first));
        let idle = Spread { least: 100.0 - ours.most, median: 100.0 - ours.median, most: 100.0 - ours.least };
        bars.extend([
            (format!("{list}: gpulease"), idle),
            (format!("{list}: FGD"), Spread::of(&[100.0 - fgd])),
        ]);
    }
    plot::bars(args, "packing", "Percent of the GPUs left idle when requests for 100% have arrived", &bars)
}

async fn replay(dir: &Path, kills_leader: bool) -> Result<()> {
    let nodes = dir.join(NODES);
    let cluster =
        Cluster::start(&["--no-agent", "--nodes", nodes.to_str().ok_or("the path is not UTF-8")?]).await?;
    let (leader, mut events) =
        (cluster.coordinator(cluster.settled().await?)?, cluster.client.watch(None, true));
    let assassin = async {
        if kills_leader {
            while events.next().await?.is_some_and(|event| event.lease < Some(3_000)) {}
            kill(leader, Signal::SIGKILL)?;
        }
        Ok(())
    };
    let mut command = cluster.command("replay openb_pod_list_default.csv");
    let (replayed, ()) = tokio::try_join!(process::output(command.current_dir(dir)), assassin)?;
    cluster.settled().await?;
    let how = if kills_leader { "with the leader killed" } else { "undisturbed" };
    println!("Live, {how}: {replayed}; peak resident {:.0} MiB", cluster.peak_mib()?);
    cluster.stop().await
}

pub async fn run(args: &Args) -> Result<()> {
    let Some(dir) = &args.openb else {
        println!("Skipped: give --openb DIR");
        return Ok(());
    };
    pack(args, dir).await?;
    replay(dir, false).await?;
    replay(dir, true).await
}
