//! Runs seeds until one fails.

use std::ops::Range;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use gpulease::model::planted;
use gpulease_simulation::check::CHECKERS;
use gpulease_simulation::{Totals, jobs, simulate};
use nix::time::{ClockId, clock_gettime};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// These are in the server and its disk, which are not simulated.
const OUT_OF_REACH: [&str; 3] = ["ack-before-commit", "skip-sync", "stale-read"];

/// Simulates gpulease's ledger, leader and holders under faults. Exits with 1 if a checker objects.
#[derive(Parser)]
struct Options {
    /// Run this seed only.
    #[arg(long, value_name = "N", conflicts_with = "seeds")]
    seed: Option<u64>,
    /// Run the seeds from A up to, and not including, B.
    #[arg(long, value_name = "A..B", default_value = "0..1000", value_parser = range)]
    seeds: Range<u64>,
    /// Simulate agents and their jobs, in place of clients that hold leases.
    #[arg(long)]
    jobs: bool,
    /// Run only the seeds whose jobs hang, crash and have spares, which are one in seven.
    #[arg(long, requires = "jobs")]
    training: bool,
    /// Print every fact and fault.
    #[arg(long, requires = "seed")]
    trace: bool,
    /// Switch on a bug; needs a debug build.
    #[arg(long, value_name = "NAME", value_parser = bugs())]
    plant: Option<String>,
    /// Heed this checker only.
    #[arg(long, value_name = "NAME", value_parser = CHECKERS)]
    checker: Option<String>,
}

fn range(text: &str) -> Result<Range<u64>, &'static str> {
    let range = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.filter(|range| !range.is_empty()).ok_or("write it like 0..1000")
}

fn bugs() -> PossibleValuesParser {
    planted::BUGS.iter().map(|(name, _)| *name).filter(|name| !OUT_OF_REACH.contains(name)).into()
}

#[cfg(debug_assertions)]
use planted::plant;

#[cfg(not(debug_assertions))]
fn plant(_: &str) -> Result<(), String> {
    Err("a release build has no planted bugs; run it without --release".into())
}

fn main() -> ExitCode {
    let options = Options::parse();
    if let Some(Err(problem)) = options.plant.as_deref().map(plant) {
        eprintln!("error: {problem}");
        return ExitCode::from(2);
    }
    let seeds = options.seed.map_or_else(|| options.seeds.start..=options.seeds.end - 1, |seed| seed..=seed);
    let mut totals = Totals::default();
    for seed in seeds.filter(|&seed| !options.training || jobs::has_training(seed)) {
        let mut run = if options.jobs { jobs::simulate } else { simulate }(seed, options.trace);
        totals += run.totals;
        if options.seed.is_some() {
            println!("trace hash {:016x}", run.trace_hash);
        }
        run.findings.0.retain(|checker, _| options.checker.as_ref().is_none_or(|only| only == checker));
        if !run.findings.0.is_empty() {
            run.findings
                .0
                .iter()
                .for_each(|(checker, complaint)| println!("caught by {checker}: {complaint}"));
            let plant = options.plant.map(|name| format!(" --plant {name}")).unwrap_or_default();
            println!(
                "seed {seed} failed; replay it with\n  cargo run -p gpulease-simulation -- --seed {seed} --trace{plant}{}",
                if options.jobs { " --jobs" } else { "" }
            );
            return ExitCode::FAILURE;
        }
    }

    print!("{totals}");
    if let Ok(cpu) = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map(Duration::from) {
        let (cpu, hours) = (cpu.as_secs_f64(), totals.cluster_ms as f64 / 3.6e6);
        println!("{hours:.2} hours of cluster time in {cpu:.2} s of CPU: {:.2} hours a second", hours / cpu);
    }
    match totals.too_few().as_slice() {
        [] => ExitCode::SUCCESS,
        lacking => {
            println!("failed: too few {} to show anything", lacking.join(", "));
            ExitCode::FAILURE
        }
    }
}
