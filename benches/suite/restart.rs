//! How soon a gang runs again after a fault: on 128 simulated nodes that each have a real agent and shim.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use crate::cluster::Cluster;
use crate::spread::Spread;
use crate::{Args, Result};

const NODES: usize = 128;
/// Each rank notes its start, and exits at once on its notice, so no grace is waited out. A line on its pipe makes it crash.
const RANK: &str = r#"#!/bin/bash
echo $EPOCHREALTIME >> "$1/started.$GPULEASE_ATTEMPT"
read < "$1/crash.$GPULEASE_NODE_RANK"
exit 1
"#;

/// When the last rank of the attempt has started, in Unix seconds.
async fn all_started(dir: &Path, attempt: u32) -> Result<f64> {
    loop {
        let text = std::fs::read_to_string(dir.join(format!("started.{attempt}"))).unwrap_or_default();
        if text.matches('\n').count() == NODES {
            return text.lines().try_fold(0.0, |last: f64, line| Ok(last.max(line.parse()?)));
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

pub async fn run(args: &Args) -> Result<()> {
    let cluster = Cluster::start(&["--simulate", &format!("{}x8xH100", NODES + 1)]).await?;
    let (dir, script) = (cluster.path("ranks"), cluster.path("rank.sh"));
    std::fs::create_dir(&dir)?;
    std::fs::write(&script, RANK)?;
    let pipe = |rank: usize| dir.join(format!("crash.{rank}"));
    (0..NODES).try_for_each(|rank| nix::unistd::mkfifo(&pipe(rank), nix::sys::stat::Mode::S_IRWXU))?;
    let flags = format!("--nodes {NODES} --gpus 8 --spares 1 --retries 1000 --env LC_ALL=C");
    let id =
        cluster.call(&format!("submit --timeout 2m {flags} {} {}", script.display(), dir.display())).await?;
    let mut attempt = 1;
    all_started(&dir, attempt).await?;

    let (mut crashes, mut replacements) = (Vec::new(), Vec::new());
    for rank in 0..args.rounds as usize {
        for is_crash in [true, false] {
            // A fault does not come while the last restart is still being cleared up.
            tokio::time::sleep(Duration::from_secs(3)).await;
            let gang = cluster.client.lease(id.parse()?).await?;
            let gpu = format!("{}/0", gang.slices[rank].node);
            let fault = UNIX_EPOCH.elapsed()?.as_secs_f64();
            match is_crash {
                true => std::fs::write(pipe(rank), "\n")?,
                false => drop(cluster.client.set_gpu_offline(&gpu, None, true).await?),
            }
            attempt += 1;
            let started =
                tokio::time::timeout(Duration::from_secs(120), all_started(&dir, attempt)).await??;
            if is_crash { &mut crashes } else { &mut replacements }.push(started - fault);
            cluster.client.set_gpu_online(&gpu).await?;
        }
    }
    println!("a rank crashes: all {NODES} run again after {:.3} s", Spread::of(&crashes));
    println!("a GPU is taken away, and the spare steps in: after {:.3} s", Spread::of(&replacements));
    cluster.call(&format!("cancel --now {id}")).await?;
    cluster.stop().await
}
