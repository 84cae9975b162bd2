//! Reads the flags of `sim goodput` into a scenario, with the advice in place of what they leave open.

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;

use crate::cli::failure::Failure;
use crate::input::{self, RecoveryFlags, Source, amounts, parse_fault_log};
use crate::model::{FaultLog, Invalid, Node, Pace, Policy, RecoveryPolicy, Span, Stall, count, limits};
use crate::sim::goodput::{self, FaultSource, Rate, Recovery, Scenario, Training};
use crate::wire::{self, api, within};

/// Llama 3's training had 419 unexpected interruptions in 54 days on 16,384 GPUs.
const GPU_MTBF: Span = Span::secs(54 * 86_400 * 16_384 / 419);
/// By default the fleet has one more node for so many of the job's, and at least so many more.
const JOB_NODES_PER_OTHER: u32 = 16;
const LEAST_OTHER_NODES: u32 = 8;
/// By default there are enough seeds for the job to meet so many faults in all, but no more than so many.
const ENOUGH_FAULTS: u64 = 400;
const MOST_USUAL_SEEDS: u64 = 10;
const MINUTE: Span = Span::secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The job's nodes
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    nodes: String,
    /// The GPUs of each node, all of which the job uses
    #[arg(long, value_name = "N", default_value = "8", allow_hyphen_values = true)]
    gpus: String,
    /// How long the job runs
    #[arg(long, value_name = "DURATION", default_value = "54d", allow_hyphen_values = true)]
    duration: String,
    /// The time of one step
    #[arg(long, value_name = "DURATION", default_value = "10s", allow_hyphen_values = true)]
    step: String,
    /// How long a checkpoint holds up the steps
    #[arg(long, value_name = "DURATION", default_value = "30s", allow_hyphen_values = true)]
    save: String,
    /// From the start of the job's processes until they can take a step
    #[arg(long, value_name = "DURATION", default_value = "5m", allow_hyphen_values = true)]
    load: String,
    /// The time of work between two checkpoints [default: as advised]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    checkpoint: Option<String>,
    /// The job's --spares [default: as advised]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    spares: Option<String>,
    /// The job's --stall
    #[arg(long, value_name = "DURATION|auto", default_value = "auto", allow_hyphen_values = true)]
    stall: String,
    /// The job's --stall-start [default: as for a real job]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    stall_start: Option<String>,
    /// The job's --retries [default: as for a real job]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    retries: Option<String>,
    /// The job's --grace [default: as for a real job]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    grace: Option<String>,
    /// The job's --ttl [default: as for a real job]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    ttl: Option<String>,
    /// Give the job a higher priority than the other users' jobs, so that it may preempt them
    #[arg(long)]
    preempts: bool,
    /// How long a hang lasts without --stall, until the job's own timeout ends it
    #[arg(long, value_name = "DURATION", default_value = "10m", allow_hyphen_values = true)]
    hang_timeout: String,
    /// The mean time between the job's faults [default: Llama 3's rate for so many GPUs]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    mtbf: Option<String>,
    /// The weights of hangs, crashes, sick nodes and lost nodes among the faults
    #[arg(long, value_name = "H:C:S:L", default_value = "4:1:5:2", allow_hyphen_values = true)]
    mix: String,
    /// The mean time for which a sick or lost node is out
    #[arg(long, value_name = "DURATION", default_value = "1d", allow_hyphen_values = true)]
    repair: String,
    /// Take the faults from a JSON fault trace, scaled to the fleet
    #[arg(long, value_name = "FILE", conflicts_with_all = ["mtbf", "mix", "repair"])]
    faults: Option<PathBuf>,
    /// How many servers that trace is from [default: those that it names]
    #[arg(long, value_name = "N", requires = "faults", allow_hyphen_values = true)]
    fault_servers: Option<String>,
    /// The nodes of the whole fleet [default: a sixteenth more than the job's, and at least 8 more]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    fleet: Option<String>,
    /// The mean run time of the other users' jobs
    #[arg(long, value_name = "DURATION", default_value = "8h", allow_hyphen_values = true)]
    others_run: String,
    /// Run only this kind of recovery beside the limit; may be repeated [default: all]
    #[arg(long, value_name = "RECOVERY")]
    #[arg(value_parser = PossibleValuesParser::new(Recovery::ALL.map(Recovery::as_str)))]
    only: Vec<String>,
    /// The first seed, which decides the faults and the other users' jobs
    #[arg(long, value_name = "N", default_value = "1", allow_hyphen_values = true)]
    seed: String,
    /// How many seeds to take the mean of [default: enough for 400 faults, and at most 10]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    seeds: Option<String>,
}

/// What is to be simulated.
pub struct Plan {
    pub scenario: Scenario,
    pub source: FaultSource,
    pub advised_training: Training,
    pub advised_spares: u32,
    /// The limit is the first.
    pub recoveries: Vec<Recovery>,
    pub seeds: Vec<u64>,
}

fn span(field: &str, text: &str, least: Span) -> Result<Span, Invalid> {
    within(field, amounts::duration(field, text)?, least, limits::MAX_TERM)
}

fn span_or(field: &str, text: &Option<String>, least: Span, usual: Span) -> Result<Span, Invalid> {
    text.as_ref().map_or(Ok(usual), |text| span(field, text, least))
}

impl Args {
    pub fn plan(&self) -> Result<Plan, Failure> {
        let job_nodes = amounts::whole_within(2, limits::NODES_PER_LEASE)("nodes", &self.nodes)?;
        let gpus = amounts::whole_within(1, limits::GPUS_PER_NODE)("gpus", &self.gpus)?;
        within("the number of the job's GPUs", job_nodes * gpus, 1, limits::GPUS_PER_LEASE)?;
        let source = self.source(job_nodes, gpus)?;
        let mtbf = source.mtbf(job_nodes as usize);
        let training = Training {
            step: span("step", &self.step, Span::millis(1))?,
            save: span("save", &self.save, Span(0))?,
            load: span("load", &self.load, Span(0))?,
            steps_per_checkpoint: 1,
        };
        let advised_interval = goodput::advised_interval(training.save, mtbf).min(limits::MAX_TERM);
        let interval = span_or("checkpoint", &self.checkpoint, training.step, advised_interval)?;

        let call = self.job_flags()?;
        let stall = call.stall.as_ref().map_or((None, None), |stall| (stall.limit_ms, stall.start_ms));
        let mut scenario = Scenario {
            fleet: self.fleet(job_nodes, gpus)?,
            job_nodes,
            duration: span("duration", &self.duration, MINUTE)?,
            training: training.saving_every(interval),
            stall: Stall { limit: stall.0.map(Span::millis), start: stall.1.map(Span::millis) },
            spares: call.spares,
            retries: call.retries.unwrap_or(limits::WATCHED_GANG_RETRIES),
            grace: span_or("grace", &self.grace, limits::MIN_TERM, Policy::default().default_grace)?,
            ttl: span_or("ttl", &self.ttl, limits::MIN_TERM, limits::DEFAULT_JOB_TTL)?,
            hang_timeout: span("hang-timeout", &self.hang_timeout, limits::LEAST_STALL)?,
            preempts: self.preempts,
            others_run: span("others-run", &self.others_run, MINUTE)?,
        };
        check_stall(&scenario)?;
        check_size(&scenario, &source)?;
        let advised_spares = goodput::advised_spares(&scenario, &source);
        if self.spares.is_none() {
            scenario.spares = advised_spares;
        }
        let is_wanted = |recovery: &Recovery| {
            let is_named = self.only.iter().any(|name| name == recovery.as_str());
            *recovery == Recovery::Limit || self.only.is_empty() || is_named
        };
        Ok(Plan {
            recoveries: Recovery::ALL.into_iter().filter(is_wanted).collect(),
            seeds: self.seeds(mtbf, scenario.duration)?,
            advised_training: training.saving_every(advised_interval),
            advised_spares,
            scenario,
            source,
        })
    }

    /// The flags that a real job has too, read by the same rules.
    fn job_flags(&self) -> Result<api::SubmitJobRequest, Invalid> {
        let flags = RecoveryFlags {
            retries: self.retries.clone(),
            stall: Some(self.stall.clone()),
            stall_start: self.stall_start.clone(),
            spares: self.spares.clone(),
        };
        let mut call = api::SubmitJobRequest::default();
        flags.apply(&mut call).map(|()| call)
    }

    fn fleet(&self, job_nodes: u32, gpus: u32) -> Result<Vec<Node>, Failure> {
        let usual = job_nodes + (job_nodes / JOB_NODES_PER_OTHER).max(LEAST_OTHER_NODES);
        let read = amounts::whole_within(job_nodes, limits::NODES as u32);
        let nodes = self.fleet.as_ref().map_or(Ok(usual), |text| read("fleet", text))?;
        let node = |number| -> Result<Node, Failure> {
            Ok(wire::node_from(&input::simulated_node(&format!("sim-{number}"), &format!("{gpus}xH100"))?)?)
        };
        (1..=nodes).map(node).collect()
    }

    fn source(&self, job_nodes: u32, gpus: u32) -> Result<FaultSource, Failure> {
        if let Some(file) = &self.faults {
            let log = parse_fault_log(&Source::read(file)?)?;
            if log.faults.is_empty() || log.length < MINUTE {
                let problem = "has no fault_start, or ends within a minute, so it gives no rate of faults";
                return Err(input::FileError::new(file, problem).into());
            }
            let read = amounts::whole_within(log.servers as u32, u32::MAX);
            let servers = self.fault_servers.as_ref().map(|text| read("fault-servers", text)).transpose()?;
            let servers = servers.map_or(log.servers, |servers| servers as usize);
            return Ok(FaultSource::Log(FaultLog { servers, ..log }));
        }
        let of_job = self.mtbf.as_ref().map(|text| span("mtbf", text, MINUTE)).transpose()?;
        Ok(FaultSource::Rate(Rate {
            node_mtbf: Span(of_job.map_or(GPU_MTBF.0 / u64::from(gpus), |it| it.0 * u64::from(job_nodes))),
            mix: self.mix()?,
            repair: span("repair", &self.repair, Span(0))?,
        }))
    }

    fn mix(&self) -> Result<[u32; 4], Invalid> {
        let weights = self.mix.split(':').map(|text| text.trim().parse::<u16>().ok().map(u32::from));
        let mix = weights.collect::<Option<Vec<_>>>().and_then(|all| <[u32; 4]>::try_from(all).ok());
        mix.filter(|mix| mix.iter().any(|&weight| weight > 0)).ok_or_else(|| {
            let fix = "give whole weights of hangs, crashes, sick nodes and lost nodes, like 4:1:5:2";
            Invalid::value("mix", &self.mix, format!("is not a mix; {fix}"))
        })
    }

    fn seeds(&self, mtbf: Span, duration: Span) -> Result<Vec<u64>, Invalid> {
        let first = u64::from(amounts::whole_within(0, u32::MAX)("seed", &self.seed)?);
        let seeds = match &self.seeds {
            Some(text) => amounts::whole_within(1, limits::SIM_SEEDS)("seeds", text)?.into(),
            None => ENOUGH_FAULTS.saturating_mul(mtbf.0).div_ceil(duration.0).clamp(1, MOST_USUAL_SEEDS),
        };
        Ok((first..first + seeds).collect())
    }
}

/// A job that is taken for hung while all is well has no goodput to simulate.
fn check_stall(scenario: &Scenario) -> Result<(), Failure> {
    let (stall, training) = (scenario.stall, scenario.training_under_agents());
    let limit = stall.limit_at(Pace::default());
    let allowance = stall.allowance().max(stall.limit.unwrap_or_default());
    let pauses = [
        ("a step", training.step, limit, "--stall"),
        ("a save", training.save, allowance, "--stall-start"),
        ("a start", training.load, allowance.max(limit), "--stall-start"),
    ];
    match pauses.into_iter().find(|(_, pause, allowed, _)| pause >= allowed) {
        Some((what, pause, allowed, flag)) => Err(Failure::usage(format!(
            "{what} takes {pause}, and the job would be stopped as hung after {allowed}; give a longer {flag}"
        ))),
        None => Ok(()),
    }
}

fn check_size(scenario: &Scenario, source: &FaultSource) -> Result<(), Failure> {
    // Each draw reads all of a log, however short the run.
    let length = match source {
        FaultSource::Log(log) => log.length.max(scenario.duration),
        FaultSource::Rate(_) => scenario.duration,
    };
    let faults = length.0 / source.mtbf(scenario.fleet.len()).0.max(1);
    let other_nodes = scenario.fleet.len() as u32 - scenario.job_nodes;
    let most_spares = RecoveryPolicy::DEFAULT.most_spares(scenario.job_nodes);
    let problem = if faults > limits::SIM_FAULTS {
        let (most, fix) =
            (limits::SIM_FAULTS, "give rarer faults, a smaller --fleet or a shorter --duration");
        format!("the fleet would have about {faults} faults in {length}, and the limit is {most}; {fix}")
    } else if scenario.other_jobs() > limits::SIM_JOBS as u64 {
        let (jobs, most) = (scenario.other_jobs(), limits::SIM_JOBS);
        let fix = "give a longer --others-run, a smaller --fleet or a shorter --duration";
        format!("the other users would run about {jobs} jobs, and the limit is {most}; {fix}")
    } else if scenario.spares > most_spares {
        let nodes = count(scenario.job_nodes, "node");
        format!("--spares is more than the {most_spares} that the default policy allows a job on {nodes}")
    } else if scenario.spares > other_nodes {
        format!(
            "--spares is more than the {} beside the job; give a larger --fleet",
            count(other_nodes, "node")
        )
    } else {
        return Ok(());
    };
    Err(Failure::usage(problem))
}
