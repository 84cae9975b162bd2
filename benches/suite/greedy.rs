//! One ordinary user's renewals while another makes the calls that are the most work for the leader.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use gpulease::api::{self, Request, ResumeRequest, SubmitJobRequest, agents_client::AgentsClient};
use gpulease::bench::{Figures, Timings};
use gpulease::config::tls;
use gpulease::model::limits;
use gpulease::{Client, ClientConfig};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::{Args, Result, aside};

const AIM_MS: f64 = 250.0;
const AT_ONCE: usize = 30;
const TTL: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(10);
/// The greedy user's calls are held back, and must outlast that.
const PATIENCE: Duration = Duration::from_secs(600);
/// Its agent has reported once, with a problem, so the jobs that ask for it stay in the queue.
const BLOCKED_NODE: &str = "blocked";

#[derive(Clone, Copy)]
enum Load {
    None,
    DependenciesOnArrays,
    Arrays,
    ArraysWithDependencies,
    PausesAndResumes,
    DistinctRequests,
}

const LOADS: [(Load, &str); 6] = [
    (Load::None, "Nothing"),
    (Load::DependenciesOnArrays, "30 submissions at once, each with 64 `--after` on arrays of 10,000"),
    (Load::Arrays, "30 arrays of 10,000 at once, and their cancellation"),
    (
        Load::ArraysWithDependencies,
        "30 arrays at once with 40,000 dependencies each, which one cancellation ends",
    ),
    (Load::PausesAndResumes, "Pausing and resuming an array of 10,000"),
    (Load::DistinctRequests, "4,000 distinct requests, with `why` and a list of them 30 times at once"),
];

async fn add_blocked_node(config: &ClientConfig) -> Result<()> {
    let (mut node, mut host) =
        (gpulease::input::simulated_node(BLOCKED_NODE, "8xH100")?, api::Host::default());
    host.address = "localhost".into();
    node.host = Some(host);
    let mut report = api::ReportRequest::default();
    (report.node, report.hardware, report.problem) =
        (BLOCKED_NODE.into(), Some(node), Some("blocked".into()));
    (report.agent, report.run, report.ttl_ms) = (1, 1, 1_000);
    let mut call = tonic::Request::new(report);
    call.metadata_mut().insert("authorization", format!("Bearer {}", config.token).parse()?);
    let channel = tls::user_endpoint(&config.endpoints[0], &config.ca)?.connect().await?;
    Ok(AgentsClient::new(channel).report(call).await.map(drop)?)
}

fn job(jobs: usize, after: &[u64]) -> SubmitJobRequest {
    let mut job = SubmitJobRequest::new(Request::default(), ["true"]);
    job.request.get_or_insert_default().node = Some(BLOCKED_NODE.into());
    job.array = (0..jobs as u32).collect();
    for &id in after {
        let mut dependency = api::Dependency::default();
        (dependency.id, dependency.with_array, dependency.condition) = (id, true, "ok".into());
        job.after.push(dependency);
    }
    job
}

/// The ids of those that are accepted. The rest must have been refused for a bound of the user's.
async fn submit_at_once(greedy: &Client, job: SubmitJobRequest) -> Result<Vec<u64>> {
    let answers = join_all((0..AT_ONCE).map(|_| greedy.submit_job(job.clone()))).await;
    let is_bounded = |error: &gpulease::Error| error.refusal() == Some(gpulease::RefusalKind::NoRoom);
    answers
        .into_iter()
        .filter(|answer| !answer.as_ref().is_err_and(is_bounded))
        .map(|answer| Ok(answer?.id))
        .collect()
}

async fn submit_each(greedy: &Client, jobs: impl Iterator<Item = SubmitJobRequest>) -> Result<Vec<u64>> {
    Ok(try_join_all(jobs.map(|job| greedy.submit_job(job))).await?.iter().map(|lease| lease.id).collect())
}

/// One round of the load, after which nothing of it is left in the queue.
async fn apply(load: Load, greedy: &Client) -> Result<()> {
    let array = || job(limits::ARRAY_JOBS, &[]);
    let to_cancel = match load {
        Load::None => {
            sleep(Duration::from_secs(1)).await;
            Vec::new()
        }
        Load::DependenciesOnArrays => {
            let arrays = submit_each(greedy, [array(), array()].into_iter()).await?;
            submit_at_once(greedy, job(0, &arrays.repeat(limits::DEPENDENCIES / 2))).await?;
            arrays
        }
        Load::Arrays => submit_at_once(greedy, array()).await?,
        Load::ArraysWithDependencies => {
            let each = limits::SUBMITTED_DEPENDENCIES / limits::ARRAY_JOBS;
            let first = submit_each(greedy, (0..each).map(|_| job(0, &[]))).await?;
            submit_at_once(greedy, job(limits::ARRAY_JOBS, &first)).await?;
            first
        }
        Load::PausesAndResumes => {
            let mut resume = ResumeRequest::new(greedy.submit_job(array()).await?.id);
            resume.with_array = true;
            greedy.pause(resume.id, true).await?;
            vec![greedy.resume(resume).await?.id]
        }
        Load::DistinctRequests => {
            let distinct = (0..4_000).map(|minutes: u64| {
                let mut job = job(0, &[]);
                job.request.get_or_insert_default().time_limit_ms = Some((1 + minutes) * 60_000);
                job
            });
            let jobs = submit_each(greedy, distinct).await?;
            let last = jobs.iter().copied().max().unwrap_or_default();
            let ask = async |_| tokio::try_join!(greedy.explain(last), greedy.leases(false, None));
            try_join_all((0..AT_ONCE).map(ask)).await?;
            jobs
        }
    };
    try_join_all(to_cancel.into_iter().map(|id| greedy.cancel(id, true))).await?;
    while greedy.status().await?.queued > 0 {
        sleep(10 * PAUSE).await;
    }
    Ok(())
}

/// Renews a lease with a short TTL until `done`. It fails if the lease is lost.
pub async fn renewals(config: ClientConfig, mut done: oneshot::Receiver<()>) -> Result<Figures> {
    aside(async move || {
        let (client, timings) = (Client::new(&config)?, Timings::default());
        let lease = client.submit(Request::default().with_ttl(TTL)).await?;
        while done.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
            timings.time(client.renew(lease.id, lease.token)).await?;
            sleep(PAUSE).await;
        }
        client.release(lease.id, None).await?;
        Ok(timings.figures())
    })
    .await
}

pub async fn run(args: &Args) -> Result<()> {
    let cluster = Cluster::for_leases(8).await?;
    add_blocked_node(&cluster.config).await?;
    let config_of = async |user| -> Result<ClientConfig> {
        let mut config = cluster.config.clone();
        config.token = cluster.client.create_token(user, "user").await?.1;
        Ok(config)
    };
    let (holder, greedy) = (config_of("holder").await?, config_of("greedy").await?);
    let greedy = Client::new(&greedy)?.with_timeout(PATIENCE);
    cluster.settled().await?;
    let (term, mut slowest) = (cluster.term().await?, 0.0_f64);
    println!("| The greedy user | Seconds a round | Another's renewal, ms: p50, p99, most |\n|---|---|---|");
    for (load, name) in LOADS {
        let ((stop, done), started) = (oneshot::channel(), Instant::now());
        let rounds = async {
            let _stops_the_renewals = stop;
            for _ in 0..args.rounds {
                apply(load, &greedy).await?;
            }
            Ok(())
        };
        let (Figures { p50_ms, p99_ms, max_ms, .. }, ()) =
            tokio::try_join!(renewals(holder.clone(), done), rounds)?;
        let seconds = started.elapsed().as_secs_f64() / f64::from(args.rounds);
        println!("| {name} | {seconds:.1} | {p50_ms:.1}, {p99_ms:.1}, {max_ms:.0} |");
        slowest = slowest.max(max_ms);
    }
    let verdict = if slowest < AIM_MS { "met" } else { "MISSED" };
    println!("\nThe slowest renewal took {slowest:.0} ms. The aim of {AIM_MS} ms is {verdict}.");
    println!("Elections: {}", cluster.term().await? - term);
    cluster.stop().await
}
