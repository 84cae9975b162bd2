//! More callers than the leader lets in, and ten thousand leases that expire together.

use std::time::{Duration, Instant};

use gpulease::api::{self, Request, broker_client::BrokerClient};
use gpulease::bench::{Figures, Timings, measure};
use gpulease::config::tls;
use gpulease::{Client, ClientConfig, wire};
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::{Args, Result, aside};

const CALLERS: [u32; 3] = [512, 20_000, 50_000];
const EXPIRING: usize = 10_000;
const PAUSE: Duration = Duration::from_millis(10);
const CONNECTIONS: usize = 8;

/// One holder that renews a hundred times a second.
async fn renewals(config: &ClientConfig, duration: Duration) -> Result<Figures> {
    let config = config.clone();
    aside(async move || {
        let (client, timings, started) = (Client::new(&config)?, Timings::default(), Instant::now());
        let lease = client.submit(Request::default()).await?;
        while started.elapsed() < duration {
            timings.time(client.renew(lease.id, lease.token)).await?;
            sleep(PAUSE).await;
        }
        client.release(lease.id, None).await?;
        Ok(timings.figures())
    })
    .await
}

/// How long it takes to be turned away, for a caller that never retries.
async fn refusals(config: &ClientConfig, leader: u64, duration: Duration) -> Result<Figures> {
    let config = config.clone();
    aside(async move || {
        let endpoint = tls::user_endpoint(&config.endpoints[leader as usize - 1], &config.ca)?;
        let (mut broker, timings, started) =
            (BrokerClient::new(endpoint.connect().await?), Timings::default(), Instant::now());
        while started.elapsed() < duration {
            let mut call =
                tonic::Request::new(Request::default().with_ttl(Duration::from_secs(1)).without_waiting());
            call.metadata_mut().insert("authorization", format!("Bearer {}", config.token).parse()?);
            let sent = Instant::now();
            match broker.acquire(call).await {
                Err(status) if wire::retry_after(&status).is_some() => timings.record(sent.elapsed()),
                answer => drop::<api::Lease>(answer?.into_inner()),
            }
            sleep(PAUSE).await;
        }
        Ok(timings.figures())
    })
    .await
}

async fn flood(config: &ClientConfig, callers: u32, duration: Duration) -> Result<Figures> {
    let connect = |_| Ok(Client::new(config)?.with_timeout(Duration::from_secs(120)));
    let pool: std::sync::Arc<[Client]> = (0..CONNECTIONS).map(connect).collect::<Result<_>>()?;
    let cycle = move |caller| {
        let client = pool[caller as usize % CONNECTIONS].clone();
        async move {
            let lease = client.submit(Request::default().without_waiting()).await?;
            client.release(lease.id, lease.token).await.map(drop)
        }
    };
    Ok(measure(callers, duration, cycle).await?)
}

fn latency(Figures { p50_ms, p99_ms, max_ms, cycles, .. }: Figures) -> String {
    if cycles == 0 { "none".into() } else { format!("{p50_ms:.1}, {p99_ms:.1}, {max_ms:.0}") }
}

async fn expiry(cluster: &Cluster) -> Result<()> {
    let (client, due) = (&cluster.client, Instant::now() + Duration::from_secs(5));
    for _ in 0..EXPIRING / 250 {
        let call = Request::default().with_ttl(due - Instant::now()).without_waiting();
        for lease in client.submit_many(vec![call; 250]).await? {
            lease?;
        }
    }
    sleep(due - Instant::now() - Duration::from_secs(1)).await;
    let figures = renewals(&cluster.config, Duration::from_secs(2)).await?;
    let left = client.status().await?.held;
    println!(
        "\nRenewals in the 2 s in which {EXPIRING} leases expire: {} ms; {left} are held after it",
        latency(figures)
    );
    Ok(())
}

pub async fn run(args: &Args) -> Result<()> {
    let cluster = Cluster::for_leases(8_000).await?;
    let (config, duration) = (&cluster.config, Duration::from_secs(args.seconds * u64::from(args.rounds)));
    let (leader, term) = (cluster.settled().await?, cluster.term().await?);
    println!(
        "| Callers | Cycles a second | Renewal ms: p50, p99, most | Refusal ms | Peak MiB |\n|---|---|---|---|---|"
    );
    let calm = renewals(config, duration / 3).await?;
    println!("| 0 | | {} | | {:.0} |", latency(calm), cluster.peak_mib()?);
    for callers in CALLERS {
        let (renewed, refused, flood) = tokio::try_join!(
            renewals(config, duration),
            refusals(config, leader, duration),
            flood(config, callers, duration)
        )?;
        let (rate, peak) = (flood.cycles_per_second, cluster.peak_mib()?);
        println!("| {callers} | {rate:.0} | {} | {} | {peak:.0} |", latency(renewed), latency(refused));
    }
    expiry(&cluster).await?;
    println!("Elections: {}", cluster.term().await? - term);
    cluster.stop().await
}
