//! `sim replay`: a trace through the scheduler, in simulated time.

mod attempts;
mod json;
mod plot;
mod report;
mod tables;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::{check_outputs, unwritable};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output;
use crate::input::{self, Faults, Source, amounts, parse_faults, parse_nodes, parse_policy, parse_trace};
use crate::model::{Name, Node, Policy, Span, Trace, TracedJob, count, limits};
use crate::sim::replay::{self, Baseline, Fate, Figures, Run, Setup, TimeLimits};
use crate::wire::{self, within};

/// Monday, 1 January 2024, at midnight UTC.
const USUAL_START_UNIX_MS: u64 = 1_704_067_200_000;
/// How many reasons for refusals, or names of stuck jobs, a note gives.
const EXAMPLES: usize = 5;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("fleet").required(true).multiple(true))]
pub struct Args {
    /// The jobs: our CSV, `sacct --parsable2`, `gpulease ls --all --json`, Helios or an openb pod list
    trace: PathBuf,
    /// Add nodes: 80x8xV100 for 80 with 8 GPUs each, or 8xH100 for one; may be repeated
    #[arg(long, value_name = "SPEC", group = "fleet")]
    simulate: Vec<String>,
    /// Add the nodes of a CSV file
    #[arg(long, value_name = "FILE", group = "fleet")]
    nodes: Option<PathBuf>,
    /// The policy; repeat it to compare several [default: that of a new cluster]
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// The jobs' time limits: the trace's or twice the run time, that rounded up to 2, 7, 30 or 120 days, or none
    #[arg(long, default_value = "trace", value_name = "KIND", value_parser = one_of(TimeLimits::ALL, TimeLimits::as_str))]
    time_limits: TimeLimits,
    /// Instead of our scheduler, run first come, first served, EASY backfill, or one that knows the true run times
    #[arg(long, value_parser = one_of(Baseline::ALL, Baseline::as_str))]
    baseline: Option<Baseline>,
    /// Run our scheduler and all baselines
    #[arg(long)]
    compare: bool,
    /// Take nodes down and up as a JSON fault trace says
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
    /// How often a running job saves its work
    #[arg(long, default_value = "30m", value_name = "DURATION", allow_hyphen_values = true)]
    checkpoint: String,
    /// The date and time at which the trace starts [default: its own, else 2024-01-01T00:00Z, a Monday]
    #[arg(long, value_name = "TIME")]
    start: Option<String>,
    /// Write each attempt of each job to a CSV file
    #[arg(long, value_name = "OUT.csv")]
    jobs: Option<PathBuf>,
    /// Write a page of plots; implies --compare
    #[arg(long, value_name = "OUT.html")]
    report: Option<PathBuf>,
}

fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    name_of: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let named = move |name: String| all.into_iter().find(|&value| name_of(value) == name).unwrap_or(all[0]);
    PossibleValuesParser::new(all.map(name_of)).map(named)
}

/// A scheduler to run.
struct Entrant {
    name: String,
    policy: Policy,
    baseline: Option<Baseline>,
}

/// One scheduler's run.
struct Replay {
    name: String,
    run: Run,
    figures: Figures,
    /// Of real time.
    seconds: f64,
}

/// The runs, and what they ran on. The first is the one that was asked for.
struct Comparison<'a> {
    trace: &'a Trace,
    faults: Option<&'a Faults>,
    setup: Setup<'a>,
    replays: Vec<Replay>,
}

impl Args {
    fn fleet(&self) -> Result<Vec<Node>, Failure> {
        let mut nodes =
            self.nodes.as_ref().map_or(Ok(Vec::new()), |file| parse_nodes(&Source::read(file)?))?;
        let listed = nodes.len();
        for spec in &self.simulate {
            let (copies, each) = input::simulated_nodes(spec)?;
            within("the number of nodes", copies.saturating_add(nodes.len()), 1, limits::NODES)?;
            for _ in 0..copies {
                let name = format!("sim-{}", nodes.len() - listed + 1);
                if nodes[..listed].iter().any(|node| node.name == name) {
                    return Err(Failure::usage(format!(
                        "--simulate adds a node {name}, which --nodes has too"
                    )));
                }
                nodes.push(input::simulated_node(&name, each)?);
            }
        }
        Ok(nodes.iter().map(wire::node_from).collect::<Result<_, _>>()?)
    }

    fn entrants(&self) -> Result<Vec<Entrant>, Failure> {
        within("the number of policies", self.policy.len(), 0, limits::SIM_POLICIES)?;
        let mut entrants = Vec::new();
        for file in &self.policy {
            let policy = wire::policy_from(&parse_policy(&Source::read(file)?)?)?;
            let is_alone = self.policy.iter().filter(|it| it.file_name() == file.file_name()).count() == 1;
            let name = file.file_name().filter(|_| is_alone).unwrap_or(file.as_os_str());
            entrants.push(Entrant { name: name.display().to_string(), policy, baseline: None });
        }
        if entrants.is_empty() {
            entrants.push(Entrant { name: "gpulease".into(), policy: Policy::default(), baseline: None });
        }
        let policy = entrants[0].policy.clone();
        entrants.extend(Baseline::ALL.map(|baseline| Entrant {
            name: baseline.as_str().into(),
            policy: policy.clone(),
            baseline: Some(baseline),
        }));
        entrants.sort_by_key(|entrant| entrant.baseline != self.baseline);
        entrants.retain(|entrant| self.compare || self.report.is_some() || entrant.baseline == self.baseline);
        Ok(entrants)
    }

    fn checkpoint(&self, trace: &Trace) -> Result<Span, Failure> {
        let interval = amounts::duration("checkpoint", &self.checkpoint)?;
        let interval = within("checkpoint", interval, Span::secs(1), limits::MAX_TERM)?;
        match trace.jobs.iter().map(|job| job.run.0 / interval.0).sum::<u64>() {
            all if all <= limits::SIM_CHECKPOINTS => Ok(interval),
            all => Err(Failure::usage(format!(
                "the jobs would make {all} checkpoints, and the limit is {}; give a longer --checkpoint",
                limits::SIM_CHECKPOINTS
            ))),
        }
    }
}

pub fn run(global: &Global, args: &Args) -> Outcome {
    let (nodes, entrants) = (args.fleet()?, args.entrants()?);
    let trace = parse_trace(&Source::read(&args.trace)?)?;
    let names: Vec<_> = nodes.iter().map(|node| node.name.clone()).collect();
    let faults = args.faults.as_ref().map(|file| parse_faults(&Source::read(file)?, &names)).transpose()?;
    let start = args.start.as_ref().map(|text| input::wall_time("start", text)).transpose()?;
    let setup = Setup {
        jobs: &trace.jobs,
        nodes: &nodes,
        outages: faults.as_ref().map_or(&[], |faults| &faults.outages),
        checkpoint: args.checkpoint(&trace)?,
        start_unix_ms: start.or(trace.start_unix_ms).unwrap_or(USUAL_START_UNIX_MS),
        time_limits: args.time_limits,
    };
    let inputs = [&args.trace].into_iter().chain(&args.nodes).chain(&args.policy).chain(&args.faults);
    check_outputs(inputs, args.jobs.iter().chain(&args.report))?;

    let replays = std::thread::scope(|scope| {
        let threads: Vec<_> = entrants.into_iter().map(|it| scope.spawn(move || it.run(setup))).collect();
        let joined = threads.into_iter().map(|it| it.join().unwrap_or(Err("the simulator failed".into())));
        joined.collect::<Result<_, _>>().map_err(Failure::new)
    })?;
    let comparison = Comparison { trace: &trace, faults: faults.as_ref(), setup, replays };
    if let Some(file) = &args.jobs {
        attempts::write(file, &comparison).map_err(|error| unwritable(file, error))?;
    }
    if let Some(file) = &args.report {
        let title = args.trace.file_name().unwrap_or_default().to_string_lossy();
        std::fs::write(file, report::page(&title, &comparison)).map_err(|error| unwritable(file, error))?;
    }
    comparison.notes().iter().for_each(output::note);
    global.print(json::of(&comparison), || tables::print(&comparison))
}

impl Entrant {
    fn run(self, setup: Setup<'_>) -> Result<Replay, String> {
        let (Entrant { name, policy, baseline }, started) = (self, Instant::now());
        let run = replay::run(setup, &policy, baseline).map_err(|error| format!("{name}: {error}"))?;
        Ok(Replay { name, figures: Figures::of(setup, &run), run, seconds: started.elapsed().as_secs_f64() })
    }
}

impl Replay {
    /// Each reason with its first job and how many had it, the most common first.
    fn refusals<'a>(&'a self, setup: Setup<'a>) -> Vec<(&'a str, (&'a Name, usize))> {
        let mut reasons = BTreeMap::new();
        for (job, record) in setup.jobs.iter().zip(&self.run.jobs) {
            if let Fate::Refused(why) = &record.fate {
                reasons.entry(why.as_str()).or_insert((&job.name, 0usize)).1 += 1;
            }
        }
        let mut reasons: Vec<_> = reasons.into_iter().collect();
        reasons.sort_by_key(|(_, (_, jobs))| std::cmp::Reverse(*jobs));
        reasons
    }

    fn stuck<'a>(&'a self, setup: Setup<'a>) -> impl Iterator<Item = &'a str> {
        let jobs = setup.jobs.iter().zip(&self.run.jobs);
        jobs.filter(|(_, record)| record.fate == Fate::Stuck).map(|(job, _)| &*job.name)
    }
}

impl Comparison<'_> {
    fn assumed_limits(&self) -> usize {
        let is_assumed =
            |job: &&TracedJob| job.time_limit.is_none() && self.setup.time_limits.of(job).is_some();
        self.trace.jobs.iter().filter(is_assumed).count()
    }

    fn gpus(&self) -> usize {
        self.setup.nodes.iter().map(|node| node.gpus.len()).sum()
    }

    /// All that the figures leave out or assume.
    fn notes(&self) -> Vec<String> {
        let skipped = self.trace.skipped.iter();
        let mut notes: Vec<_> =
            skipped.map(|(why, n)| format!("Skipped {}: {why}.", count(n, "row"))).collect();
        let mut note = |jobs: usize, what: String| {
            notes.extend((jobs > 0).then(|| what.replacen("{}", &count(jobs, "job"), 1)));
        };
        note(
            self.assumed_limits(),
            "Gave {} without a time limit twice the run time, rounded up to an hour.".into(),
        );
        let changed_limits = match self.setup.time_limits {
            TimeLimits::Trace => None,
            TimeLimits::Coarse => Some("Rounded up the time limits of {} to 2, 7, 30 or 120 days."),
            TimeLimits::None => Some("Submitted {} without a time limit."),
        };
        changed_limits.into_iter().for_each(|what| note(self.trace.jobs.len(), what.into()));
        note(self.trace.rounded_up, "Rounded up the GPUs of {}, to give each node the same.".into());
        for replay in &self.replays {
            let (name, reasons) = (&replay.name, replay.refusals(self.setup));
            for (why, (first, jobs)) in reasons.iter().take(EXAMPLES) {
                note(*jobs, format!("Refused {{}} under {name}, such as {first}: {why}."));
            }
            let others = reasons.iter().skip(EXAMPLES).map(|(_, (_, jobs))| jobs).sum();
            note(others, format!("Refused {{}} under {name} for other reasons, which --json lists."));
            let stuck = replay.stuck(self.setup).take(EXAMPLES).collect::<Vec<_>>().join(", ");
            note(
                replay.figures.stuck,
                format!("Gave up on {{}} under {name}, such as {stuck}: no progress."),
            );
        }
        if let Some(faults) = self.faults.filter(|faults| faults.servers_left_out > 0) {
            let (left_out, all) = (faults.servers_left_out, count(faults.servers, "server"));
            notes.push(format!(
                "Left out the faults of {left_out} of {all}, for which the fleet has no node."
            ));
        }
        notes
    }
}
