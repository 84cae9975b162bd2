//! Every benchmark, with the peers in the same run on the same machine. `docs/benchmarks.md` has the method.

mod bare;
mod cluster;
mod distinct;
mod etcd;
mod etcd_api;
mod failover;
mod faults;
mod greedy;
mod hyperqueue;
mod jobs;
mod leases;
mod loss;
mod more_agents;
mod openb;
mod overload;
mod plot;
mod process;
mod restart;
mod scale;
mod slurm;
mod soak;
mod spread;
mod steps;
mod tunnel;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpulease");

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    Leases,
    Outage,
    Endurance,
    Overload,
    Greedy,
    Tunnel,
    Jobs,
    Steps,
    Restart,
    Scale,
    Distinct,
    Openb,
    Agent,
    Soak,
}

#[derive(Parser)]
struct Args {
    /// What to measure [default: everything]
    parts: Vec<Part>,
    /// Each figure is the median of this many rounds
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// The length of one round of lease cycles, or of a transfer in `tunnel`
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=3_600))]
    seconds: u64,
    /// How often each leader is lost in each way
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=1_000))]
    kills: u32,
    /// The length of the full load in `endurance`
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=1_440))]
    minutes: u64,
    /// The agents of the larger fleet in `scale`
    #[arg(long, default_value_t = 12_500, value_parser = clap::value_parser!(u32).range(100..=20_000))]
    agents: u32,
    /// How many of them share a TLS connection
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1_000))]
    agents_per_connection: u32,
    /// The calls in `soak`
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(1_000_000..))]
    calls: u64,
    /// The directory of the openb trace
    #[arg(long, env = "OPENB_DIR")]
    openb: Option<PathBuf>,
    /// Where the plots go
    #[arg(long, default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/plots"))]
    plots: PathBuf,
    /// Only be a further process of `scale`, for the cluster with this config
    #[arg(long, hide = true)]
    more_agents_for: Option<PathBuf>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

/// On the disk of the build, which is a real one where `/tmp` may not be.
fn scratch() -> Result<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?)
}

/// With a thread of its own, so that other load in this process does not count in what it times.
async fn aside<T: Send + 'static>(work: impl AsyncFnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let run = || tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work());
    tokio::task::spawn_blocking(run).await?
}

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// One thread and the same allocator as `gpulease bench`, so that all load generators cost alike.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    gpulease::config::files::allow_many();
    gpulease::config::tls::install_provider();
    if let Some(config) = &args.more_agents_for {
        return more_agents::serve(&args, config).await;
    }
    println!("{} cores; plots go to {}", std::thread::available_parallelism()?, args.plots.display());
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        println!("\n## {part:?}\n");
        match part {
            Part::Leases => leases::run(&args).await,
            Part::Outage => failover::outages(&args).await,
            Part::Endurance => failover::endurance(&args).await,
            Part::Overload => overload::run(&args).await,
            Part::Greedy => greedy::run(&args).await,
            Part::Tunnel => tunnel::run(&args).await,
            Part::Jobs => jobs::throughput(&args).await,
            Part::Steps => steps::run(&args).await,
            Part::Restart => restart::run(&args).await,
            Part::Scale => scale::run(&args).await,
            Part::Distinct => distinct::run(&args).await,
            Part::Openb => openb::run(&args).await,
            Part::Agent => jobs::agent().await,
            Part::Soak => soak::run(args.calls).await,
        }?;
    }
    Ok(())
}
