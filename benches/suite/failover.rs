//! What the loss of the leader costs, and whether load alone brings an election.

use std::time::{Duration, Instant};

use gpulease::api::Request;

use crate::cluster::Cluster;
use crate::etcd::{self, Etcd};
use crate::loss::Loss;
use crate::spread::Spread;
use crate::{Args, Result, plot};

/// Our heartbeat, and the six heartbeats of silence after which we replace a leader.
const TUNED: &str = "--heartbeat-interval 40 --election-timeout 240";

/// From the loss of the leader until the ordinary client, with its own retries, has a grant.
async fn outage(cluster: &Cluster, loss: Loss) -> Result<Duration> {
    let (leader, client) = (cluster.coordinator(cluster.settled().await?)?, &cluster.client);
    let before = client.submit(Request::default()).await?;
    let (began, lost) = (Instant::now(), loss.inflict(leader)?);
    let after = client.submit(Request::default()).await?;
    let outage = began.elapsed();
    drop(lost);
    for lease in [before, after] {
        client.release(lease.id, None).await?;
    }
    Ok(outage)
}

pub async fn outages(args: &Args) -> Result<()> {
    let Some(version) = etcd::version() else { return Ok(()) };
    println!("{version}");
    let (ours, mut tuned) = (Cluster::for_leases(64).await?, Etcd::start(TUNED).await?);
    let mut bars = Vec::new();
    for loss in [Loss::Kill, Loss::Stall, Loss::Vanish] {
        // etcd goes by silence in every case, so its slow defaults are measured in one.
        let mut untuned = if loss == Loss::Kill { Some(Etcd::start("").await?) } else { None };
        let (mut all, term): ([Vec<Duration>; 3], _) = (Default::default(), ours.term().await?);
        for _ in 0..args.kills {
            all[0].push(outage(&ours, loss).await?);
            all[1].push(tuned.outage(loss).await?);
            if let Some(untuned) = &mut untuned {
                all[2].push(untuned.outage(loss).await?);
            }
        }
        let in_ms =
            |outages: &[Duration]| outages.iter().map(|it| it.as_secs_f64() * 1e3).collect::<Spread>();
        let names = ["gpulease", "etcd with our timeouts", "etcd with its defaults"];
        for (name, outages) in names.into_iter().zip(&all).filter(|(_, outages)| !outages.is_empty()) {
            let (label, outage) = (format!("{}, {name}", loss.name()), in_ms(outages));
            println!("{label}: {outage} ms; ours is {:.2} of that", in_ms(&all[0]).median / outage.median);
            bars.push((label, outage));
        }
        println!("Our elections for {} lost leaders: {}\n", args.kills, ours.term().await? - term);
    }
    plot::bars(args, "outage", "Milliseconds from the loss of the leader to the next write", &bars)?;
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
