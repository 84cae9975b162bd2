//! The `gpulease-chaos` command.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use gpulease_chaos::check::Violation;
use gpulease_chaos::cluster::Setup;
use gpulease_chaos::faults::Fault;
use gpulease_chaos::load::holder;
use gpulease_chaos::planted::Place;
use gpulease_chaos::report::Report;
use gpulease_chaos::run::{self, DEMANDS, Plan};
use gpulease_chaos::{binaries, jobs, planted, put_back, restore};

/// Each run of a long series kills the leader this many more times, beside its other faults.
const EXTRA_LEADER_KILLS: usize = 48;

/// Injects faults into real gpulease processes and checks what their clients saw.
///
/// Exits with 1 if a checker objects or a planted bug escapes, and with 2 if it could not run.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    series: Series,
    /// The gpulease program [default: the one beside this one, built if need be]
    #[arg(long, global = true)]
    binary: Option<PathBuf>,
    /// Where a failing run leaves its logs and timeline [default: in the temporary directory]
    #[arg(long, global = true)]
    out: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Shows that each planted bug is caught, and by which checker. Needs debug builds.
    Planted {
        /// Only these bugs.
        bugs: Vec<String>,
    },
    /// Kills, pauses and cuts off agents, and judges by the records of their jobs.
    Jobs(Seeds),
    /// Crashes and hangs a gang, and takes nodes from it, while the leader is killed.
    Gangs(Seeds),
    /// Loses every disk under load, and restores an older backup.
    Restore(Losses),
    /// Puts every disk back to an older copy under load, and recovers once the cluster has halted.
    PutBack(Losses),
    #[command(hide = true)]
    Hold(holder::Options),
}

#[derive(Args)]
struct Seeds {
    /// The first seed. Each run takes the next [default: random]
    #[arg(long)]
    seed: Option<u32>,
    /// How many runs, each on a new cluster.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

impl Seeds {
    fn all(&self) -> impl Iterator<Item = u64> {
        (u64::from(self.seed.unwrap_or_else(|| fastrand::u32(..)))..).take(self.runs as usize)
    }
}

#[derive(Args)]
struct Losses {
    #[command(flatten)]
    seeds: Seeds,
    /// The recovery's own. One below the clients' TTLs is unsafe, and should be caught.
    #[arg(long, default_value = restore::WAIT)]
    wait: String,
}

#[derive(Args)]
struct Series {
    /// The first seed. Each run takes the next [default: random]
    #[arg(long)]
    seed: Option<u32>,
    /// How many runs, each on a new cluster.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Mix in many more kills of the leader, and go on until there have been this many.
    #[arg(long, default_value_t = 0)]
    leader_kills: usize,
    /// How many coordinators [default: 3 for an odd seed, 5 for an even one]
    #[arg(long, value_parser = PossibleValuesParser::new(["3", "5"]).try_map(|text| text.parse::<u64>()))]
    members: Option<u64>,
    /// Only these faults [default: all]
    #[arg(long, value_delimiter = ',')]
    faults: Vec<Fault>,
    /// Switch on a planted bug, in a debug build of gpulease.
    #[arg(long)]
    plant: Option<String>,
    /// Keep the logs and timeline of runs that pass too.
    #[arg(long)]
    keep: bool,
    /// Print the report as JSON.
    #[arg(long)]
    json: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    match execute(Cli::parse()).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("gpulease-chaos: {error:#}");
            ExitCode::from(2)
        }
    }
}

async fn execute(Cli { command, series, binary, out }: Cli) -> Result<bool> {
    let binary = || binary.map_or_else(|| binaries::built("gpulease"), Ok);
    let out = out.unwrap_or_else(|| std::env::temp_dir().join("gpulease-chaos"));
    match command {
        Some(Command::Hold(options)) => holder::hold_forever(options).await.map(|()| true),
        Some(Command::Planted { bugs }) => show_planted(&bugs, binary()?, out).await,
        Some(Command::Jobs(seeds)) => run_jobs(jobs::run, seeds, binary()?, out).await,
        Some(Command::Gangs(seeds)) => run_jobs(jobs::gangs::run, seeds, binary()?, out).await,
        Some(Command::Restore(losses)) => run_losses(restore::run, losses, binary()?, out).await,
        Some(Command::PutBack(losses)) => run_losses(put_back::run, losses, binary()?, out).await,
        None => run_series(series, binary()?, out).await,
    }
}

async fn run_series(series: Series, binary: PathBuf, out: PathBuf) -> Result<bool> {
    let mut faults = if series.faults.is_empty() { Fault::value_variants().to_vec() } else { series.faults };
    if series.leader_kills > 0 {
        faults.extend([Fault::KillLeader; EXTRA_LEADER_KILLS]);
    }
    let setup = Setup { plant: series.plant, ..Setup::new(binary, 3) };
    let mut plan = Plan { setup, faults, demands: DEMANDS, out, keep: series.keep };
    let mut report = Report::default();
    for seed in u64::from(series.seed.unwrap_or_else(|| fastrand::u32(..))).. {
        plan.setup.members = series.members.unwrap_or(if seed % 2 == 1 { 3 } else { 5 });
        let run = run::run(&plan, seed).await?;
        let verdict = run.violations.first().map_or("passed".into(), |first| format!("FAILED, {first}"));
        eprintln!("seed {seed}, {} coordinators: {verdict}", plan.setup.members);
        run.kept.iter().for_each(|dir| eprintln!("  kept in {}", dir.display()));
        report.add(run);
        let has_kills = report.leader_kills >= series.leader_kills || report.leader_kills == 0;
        if report.seeds.len() >= series.runs as usize && has_kills {
            break;
        }
    }
    match series.json {
        true => println!("{}", serde_json::to_string_pretty(&report)?),
        false => print!("{report}"),
    }
    Ok(report.failures.is_empty())
}

async fn run_jobs(
    run: impl AsyncFn(&Setup, &Path, u64) -> Result<jobs::Tally>,
    seeds: Seeds,
    binary: PathBuf,
    out: PathBuf,
) -> Result<bool> {
    let (setup, mut total) = (Setup::new(binary, 3), jobs::Tally::default());
    for seed in seeds.all() {
        let tally = run(&setup, &out, seed).await?;
        eprintln!("seed {seed}: {}", if tally.violations.is_empty() { "passed" } else { "FAILED" });
        total += tally;
    }
    total.counts.iter().for_each(|(what, count)| println!("{count:>7} {what}"));
    total.violations.iter().for_each(|violation| println!("{violation}"));
    Ok(total.violations.is_empty())
}

async fn run_losses(
    run: impl AsyncFn(&Setup, &Path, u64, &str) -> Result<Vec<Violation>>,
    Losses { seeds, wait }: Losses,
    binary: PathBuf,
    out: PathBuf,
) -> Result<bool> {
    let (setup, mut all_passed) = (Setup::new(binary, 3), true);
    for seed in seeds.all() {
        let violations = run(&setup, &out, seed, &wait).await?;
        println!(
            "seed {seed}: {}",
            violations.first().map_or("passed".into(), |first| format!("FAILED, {first}"))
        );
        all_passed &= violations.is_empty();
    }
    Ok(all_passed)
}

async fn show_planted(only: &[String], binary: PathBuf, out: PathBuf) -> Result<bool> {
    let mut bugs: Vec<_> = planted::all().collect();
    for name in only {
        ensure!(bugs.iter().any(|(bug, _)| bug == name), "there is no planted bug {name:?}");
    }
    bugs.retain(|(bug, _)| only.is_empty() || only.iter().any(|name| name == bug));

    let mut all_caught = true;
    for (bug, place) in bugs {
        let (place, checkers) = match place {
            Place::Processes(faults) => {
                ("processes", planted::in_processes(bug, faults, &binary, &out).await?)
            }
            Place::Gang => ("processes", planted::in_a_gang(bug, &binary, &out).await?),
            Place::Simulation(flags) => {
                ("simulation", planted::in_simulation(bug, flags, &binaries::built("gpulease-simulation")?)?)
            }
        };
        let verdict =
            if checkers.is_empty() { "ESCAPED".into() } else { format!("caught by {}", checkers.join(", ")) };
        println!("{bug:<24} {place:<11} {verdict}");
        all_caught &= !checkers.is_empty();
    }
    Ok(all_caught)
}
