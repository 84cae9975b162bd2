//! `sim goodput`: one large job under faults, with advice on its checkpoints and spares.

mod flags;
mod report;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

pub use flags::Args;
use flags::Plan;

use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output;
use crate::sim::goodput::{Recovery, Run};

/// The runs of one kind of recovery, in the order of the plan's seeds.
struct Series {
    recovery: Recovery,
    runs: Vec<Run>,
}

pub fn run(global: &Global, args: &Args) -> Outcome {
    let (plan, started) = (args.plan()?, Instant::now());
    let all = simulate(&plan).map_err(Failure::new)?;
    let report = report::Report::new(&plan, &all, started.elapsed());
    report.notes().iter().for_each(output::note);
    global.print(report.json(), || report.print())
}

/// On as many threads as the machine has CPUs.
fn simulate(plan: &Plan) -> Result<Vec<Series>, String> {
    let each_seed = |&recovery| plan.seeds.iter().map(move |&seed| (recovery, seed));
    let (tasks, taken) =
        (plan.recoveries.iter().flat_map(each_seed).collect::<Vec<_>>(), AtomicUsize::new(0));
    let take_and_run = || {
        let at = taken.fetch_add(1, Ordering::Relaxed);
        let &(recovery, seed) = tasks.get(at)?;
        let run = plan.scenario.run(recovery, &plan.scenario.faults(&plan.source, seed), seed);
        Some((at, run.map_err(|error| format!("{}, seed {seed}: {error}", recovery.as_str()))))
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(tasks.len());
    let done = std::thread::scope(|scope| {
        let work = || std::iter::from_fn(take_and_run).collect::<Vec<_>>();
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().ok()).collect::<Option<Vec<_>>>()
    });
    let mut done: Vec<_> = done.ok_or("the simulator failed")?.into_iter().flatten().collect();
    done.sort_by_key(|(at, _)| *at);
    let mut runs = done.into_iter().map(|(_, run)| run);
    let series = |&recovery: &Recovery| {
        let runs = runs.by_ref().take(plan.seeds.len()).collect::<Result<_, String>>()?;
        Ok(Series { recovery, runs })
    };
    plan.recoveries.iter().map(series).collect()
}
