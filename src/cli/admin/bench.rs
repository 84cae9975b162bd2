//! `bench`: load on the live cluster, as lease cycles or as simulated agents with jobs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::bench::{Figures, Fleet, GPUS_PER_AGENT, Timings, measure, sweep};
use crate::cli::args::{Global, positive_duration};
use crate::cli::failure::{Failure, Outcome};
use crate::cli::signals::{STOPPING, Signals, exit_code};
use crate::cli::{json, output};
use crate::client::{self, Client};
use crate::config::files;
use crate::model::{BENCH_PREFIX, GpuStatus, RefusalKind, count};
use crate::wire::api;

const CONNECTIONS: u32 = 8;
const AGENTS_PER_CONNECTION: u32 = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Clients, each with one cycle at a time
    #[arg(long, default_value_t = 64, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    clients: u32,
    /// How long to measure
    #[arg(long, default_value = "10s", allow_hyphen_values = true, value_parser = positive_duration)]
    duration: Duration,
    /// TLS connections to share [default: 8, or one for 64 agents if that is more]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=50_000))]
    connections: Option<u32>,
    /// For admins: time jobs on so many simulated agents with 8 GPUs each, in place of leases on the fleet's GPUs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=50_000))]
    agents: Option<u32>,
    /// Jobs that wait, besides one on each simulated GPU [default: ten for each GPU, up to 1,000,000]
    #[arg(long, value_name = "N", requires = "agents", value_parser = clap::value_parser!(u32).range(1..=1_500_000))]
    jobs: Option<u32>,
    /// The queue of those jobs. It must have no guarantee, limit or budget [default: your own]
    #[arg(long, value_name = "NAME", requires = "agents")]
    queue: Option<String>,
    /// Only remove the simulated agents and jobs of a run that was killed
    #[arg(long, conflicts_with_all = ["agents", "clients", "duration", "connections"])]
    clean: bool,
}

pub async fn run(global: &Global, args: Args) -> Outcome {
    if args.clean {
        let swept = sweep(&global.client()?, BENCH_PREFIX).await?;
        return global.print(json!({"nodes": swept.nodes, "jobs": swept.jobs}), || {
            output::line(format!("removed {} and {}", count(swept.nodes, "node"), count(swept.jobs, "job")))
        });
    }
    files::allow_many();
    let usual = CONNECTIONS.max(args.agents.unwrap_or(0).div_ceil(AGENTS_PER_CONNECTION));
    let (config, wanted) = (global.client_config()?, args.connections.unwrap_or(usual));
    let connect =
        |_| if args.agents.is_some() { Ok(Client::for_agent(&config)?) } else { global.connect(&config) };
    let connections = (0..wanted.min(args.agents.unwrap_or(args.clients))).map(connect);
    let connections: Arc<[Client]> = connections.collect::<Result<_, _>>()?;
    match args.agents {
        Some(agents) => jobs(global, &args, agents as usize, &connections).await,
        None => leases(global, &args, connections).await,
    }
}

fn summary(Figures { cycles_per_second, p50_ms, p99_ms, max_ms, .. }: Figures, what: &str) -> String {
    format!(
        "{cycles_per_second:.0} {what} a second; p50 {p50_ms:.2} ms, p99 {p99_ms:.2} ms, max {max_ms:.0} ms"
    )
}

async fn cycle(client: Client, gpus: f64, acquires: Timings) -> client::Result<()> {
    let request = api::Request::default().with_gpus(gpus).with_name("bench");
    let lease = acquires.time(client.submit(request.without_waiting())).await?;
    client.release(lease.id, lease.token).await.map(drop)
}

async fn leases(global: &Global, args: &Args, connections: Arc<[Client]>) -> Outcome {
    // Its leases are a client's, which need no agent.
    let leasable =
        |node: &api::Node| [GpuStatus::Free, GpuStatus::NoAgent].map(|it| json::gpus_that_are(it, node));
    let free: usize = connections[0].nodes().await?.iter().flat_map(leasable).sum();
    if free == 0 {
        let message = "the benchmark needs a free GPU, and there is none; an admin can use --agents";
        return Err(Failure::refused(RefusalKind::NoRoom, message));
    }
    // With more clients than free GPUs, each takes a share, so that every cycle is a grant.
    let gpus = 1.0 / (args.clients as usize).div_ceil(free) as f64;
    for connection in connections.iter() {
        cycle(connection.clone(), gpus, Timings::default()).await?;
    }
    let acquires = Timings::default();
    let (pool, timings) = (connections.clone(), acquires.clone());
    let figures = measure(args.clients, args.duration, move |client| {
        cycle(pool[client as usize % pool.len()].clone(), gpus, timings.clone())
    })
    .await?;
    let mut value = json!(figures);
    (value["clients"], value["connections"], value["gpus"]) =
        (json!(args.clients), json!(connections.len()), json!(gpus));
    value["acquire_p50_ms"] = json!(acquires.figures().p50_ms);
    global.print(value, || {
        output::line(format!("{}: {}", count(args.clients, "client"), summary(figures, "cycles")))
    })
}

async fn jobs(global: &Global, args: &Args, agents: usize, connections: &[Client]) -> Outcome {
    let (client, mut signals) = (global.client()?, Signals::catch(&STOPPING)?);
    let mut fleet = Fleet::new(&client, args.queue.as_deref()).await?;
    let measured = tokio::select! {
        measured = load(&mut fleet, args, agents, connections) => measured.map_err(Failure::from),
        signal = signals.next() => Err(Failure::silent(exit_code(signal))),
    };
    let advice = "`gpulease bench --clean` removes what is left";
    output::note("removing the simulated agents and their jobs");
    tokio::select! {
        swept = async { sweep(&client, &fleet.stop().await).await } => {
            swept.map_err(|error| Failure::from(error).with_advice(advice))?
        }
        signal = signals.next() => return Err(Failure::new("stopped").with_advice(advice).with_code(exit_code(signal))),
    };
    let (value, lines) = measured?;
    global.print(value, || lines.into_iter().try_for_each(output::line))
}

async fn load(
    fleet: &mut Fleet,
    args: &Args,
    agents: usize,
    connections: &[Client],
) -> client::Result<(Value, [String; 4])> {
    let gpus = agents * GPUS_PER_AGENT;
    let (queued, started) =
        (args.jobs.map_or((10 * gpus).min(1_000_000), |jobs| jobs as usize), Instant::now());
    fleet.join(agents, connections).await?;
    let joined = started.elapsed().as_secs_f64();
    output::note(format!("{} joined; submitting {}", count(agents, "agent"), count(gpus + queued, "job")));
    fleet.fill(queued).await?;
    let filled = started.elapsed().as_secs_f64() - joined;
    let grants = fleet.grants(args.clients, args.duration, queued).await?;
    let preemptions = fleet.preemptions(args.clients, args.duration, gpus).await?;
    let lost = fleet.lost_sessions();
    let value = json!({
        "agents": agents, "gpus": gpus, "jobs": queued, "clients": args.clients, "connections": connections.len(),
        "join_seconds": joined, "fill_seconds": filled, "grants": grants, "preemptions": preemptions,
        "lost_sessions": lost,
    });
    let (who, what) = (count(agents, "agent"), count(queued, "job"));
    let set_up =
        format!("{who} joined in {joined:.1} s; {gpus} GPUs were filled and {what} queued in {filled:.1} s");
    let lost = format!("{} lost", count(lost, "agent session"));
    Ok((value, [set_up, summary(grants, "grants"), summary(preemptions, "preemptions"), lost]))
}
