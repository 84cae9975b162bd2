//! What the loss of the leader costs, and whether load alone brings an election.

use std::time::{Duration, Instant};

use gpulease::api::Request;
use nix::sys::signal::{Signal, kill};

use crate::cluster::Cluster;
use crate::etcd::{self, Etcd};
use crate::spread::Spread;
use crate::{Args, Result, plot};

/// Our heartbeat. etcd then waits 240 to 480 ms for one and we 320 to 400, which is the same on average.
const TUNED: &str = "--heartbeat-interval 40 --election-timeout 240";

/// From the kill until the ordinary client, with its own retries, has a grant.
async fn outage(cluster: &Cluster) -> Result<Duration> {
    let (leader, client) = (cluster.coordinator(cluster.settled().await?)?, &cluster.client);
    let before = client.submit(Request::default()).await?;
    let killed = Instant::now();
    kill(leader, Signal::SIGKILL)?;
    let after = client.submit(Request::default()).await?;
    let outage = killed.elapsed();
    for lease in [before, after] {
        client.release(lease.id, None).await?;
    }
    Ok(outage)
}

pub async fn outages(args: &Args) -> Result<()> {
    if etcd::version().is_none() {
        return Ok(());
    }
    let (ours, mut etcd, mut tuned) =
        (Cluster::for_leases(64).await?, Etcd::start("").await?, Etcd::start(TUNED).await?);
    let mut all: [Vec<f64>; 3] = Default::default();
    for _ in 0..args.kills {
        let outages = [outage(&ours).await?, etcd.outage().await?, tuned.outage().await?];
        all.iter_mut().zip(outages).for_each(|(all, outage)| all.push(outage.as_secs_f64() * 1e3));
    }
    let names = ["gpulease", "etcd with its defaults", "etcd with our timeouts"];
    let bars: Vec<_> =
        names.into_iter().zip(&all).map(|(name, all)| (name.into(), Spread::of(all))).collect();
    for (name, outage) in &bars {
        println!(
            "{name}: {outage} ms in {} kills; ours is {:.2} of that",
            args.kills,
            bars[0].1.median / outage.median
        );
    }
    plot::bars(args, "outage", "Milliseconds from kill -9 of the leader to the next write", &bars)?;
    ours.stop().await
}

pub async fn endurance(args: &Args) -> Result<()> {
    let cluster = Cluster::for_leases(64).await?;
    let term = cluster.term().await?;
    println!("{}", cluster.call(&format!("bench --clients 512 --duration {}m", args.minutes)).await?);
    println!("Elections in {} minutes: {}", args.minutes, cluster.term().await? - term);
    println!("Peak resident: {:.0} MiB", cluster.peak_mib()?);
    cluster.stop().await
}
