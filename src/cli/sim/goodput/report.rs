//! The results of `sim goodput`, as text and as JSON.

use std::io;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{Plan, Series};
use crate::cli::output::{self, amount};
use crate::model::{Phase, Span, Time, count};
use crate::sim::goodput::{self, FaultSource, Recovery, Run, Times};

pub struct Report<'a> {
    plan: &'a Plan,
    /// The limit is the first.
    all: &'a [Series],
    /// Half the advised interval, that itself and twice that, each with its goodput at the limit.
    trials: [(Span, f64); 3],
    took: Duration,
}

fn seconds(span: Span) -> f64 {
    span.as_millis() as f64 / 1e3
}

fn percent(part: f64) -> String {
    format!("{:.2}%", 100.0 * part)
}

fn to_seconds(span: Span) -> Span {
    Span::secs(span.as_millis() / 1_000)
}

fn run_json(seed: u64, run: &Run) -> Value {
    let own: Map<_, _> =
        run.times.named().map(|(name, it)| (name.into(), json!(seconds(it)))).into_iter().collect();
    let by_ledger = run.timeline.as_ref().map(|timeline| {
        let total = |phase: Phase| (phase.as_str().into(), json!(timeline.total_ms(phase) as f64 / 1e3));
        Phase::ALL.into_iter().map(total).collect::<Map<_, _>>()
    });
    json!({
        "seed": seed, "goodput": run.times.goodput(), "seconds": own, "ledger_seconds": by_ledger,
        "interruptions": run.interruptions, "requeues": run.requeues,
        "failed_at_seconds": run.failed_at.map(|time| seconds(time - Time(0))),
        "others_busy": run.timeline.as_ref().map(|_| run.others_busy), "others_preempted": run.others_preempted,
    })
}

impl Series {
    fn mean(&self, figure: impl Fn(&Run) -> f64) -> f64 {
        self.runs.iter().map(figure).sum::<f64>() / self.runs.len() as f64
    }

    fn goodput(&self) -> f64 {
        self.mean(|run| run.times.goodput())
    }

    /// The mean part of the time that went into each phase.
    fn parts(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let part = |run: &Run, at: usize| run.times.named()[at].1.0 as f64 / run.times.total().0 as f64;
        let names = Times::default().named().into_iter().enumerate();
        names.map(move |(at, (name, _))| (name, self.mean(|run| part(run, at))))
    }
}

impl<'a> Report<'a> {
    pub fn new(plan: &'a Plan, all: &'a [Series], took: Duration) -> Report<'a> {
        let trials = goodput::try_intervals(&plan.scenario, &plan.source, plan.advised_training);
        Report { plan, all, trials, took }
    }

    fn mtbf(&self) -> Span {
        self.plan.source.mtbf(self.plan.scenario.job_nodes as usize)
    }

    fn points_below_limit(&self, series: &Series) -> f64 {
        100.0 * (self.all[0].goodput() - series.goodput())
    }

    fn in_place(&self) -> Option<&Series> {
        self.all.iter().find(|series| series.recovery == Recovery::InPlace)
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if let FaultSource::Log(log) = &self.plan.source {
            notes.push(format!(
                "Scaled {} in {} on {} to the fleet. If more servers were watched, give --fault-servers.",
                count(log.faults.len(), "fault"),
                to_seconds(log.length),
                count(log.servers, "server"),
            ));
        }
        let runs = || self.in_place().into_iter().flat_map(|series| &series.runs);
        let all = count(self.plan.seeds.len(), "run");
        if let failed @ 1.. = runs().filter(|run| run.failed_at.is_some()).count() {
            notes.push(format!(
                "The job used up its retries in {failed} of {all}, and the rest of such a run counts as \
                 waiting. Give it more --retries."
            ));
        }
        if let requeued @ 1.. = runs().filter(|run| run.requeues > 0).count() {
            notes.push(format!(
                "The job found no replacement in time in {requeued} of {all}, and queued. It needs more \
                 --spares, a larger --fleet or --preempts."
            ));
        }
        notes
    }

    pub fn json(&self) -> Value {
        let (plan, scenario) = (self.plan, &self.plan.scenario);
        let series_json = |series: &Series| {
            let parts: Map<_, _> = series.parts().map(|(name, part)| (name.into(), json!(part))).collect();
            let runs: Vec<_> =
                plan.seeds.iter().zip(&series.runs).map(|(&seed, run)| run_json(seed, run)).collect();
            let value = json!({
                "goodput": series.goodput(), "points_below_limit": self.points_below_limit(series),
                "parts": parts, "runs": runs,
            });
            (series.recovery.as_str().into(), value)
        };
        let trials =
            self.trials.map(|(interval, it)| json!({"checkpoint_seconds": seconds(interval), "goodput": it}));
        json!({
            "nodes": scenario.job_nodes, "gpus": self.gpus(), "fleet_nodes": scenario.fleet.len(),
            "duration_seconds": seconds(scenario.duration), "mtbf_seconds": seconds(self.mtbf()),
            "checkpoint_seconds": seconds(scenario.training.interval()), "spares": scenario.spares,
            "advice": {
                "checkpoint_seconds": seconds(plan.advised_training.interval()),
                "checkpoint_steps": plan.advised_training.steps_per_checkpoint,
                "spares": plan.advised_spares, "trials": trials,
            },
            "recoveries": self.all.iter().map(series_json).collect::<Map<_, _>>(),
            "seconds": self.took.as_secs_f64(),
        })
    }

    fn gpus(&self) -> usize {
        self.plan.scenario.job_nodes as usize * self.plan.scenario.fleet[0].gpus.len()
    }

    pub fn print(&self) -> io::Result<()> {
        let (plan, scenario) = (self.plan, &self.plan.scenario);
        output::line(format!(
            "{} on {} of {} for {}, with a fault every {} on average.",
            count(self.gpus(), "GPU"),
            scenario.job_nodes,
            count(scenario.fleet.len(), "node"),
            scenario.duration,
            to_seconds(self.mtbf()),
        ))?;
        output::line(format!(
            "The job saves every {} and has {}. The figures are the means of {}.",
            scenario.training.interval(),
            count(scenario.spares, "spare"),
            count(plan.seeds.len(), "run"),
        ))?;
        output::line("")?;
        let losses = Times::default().named().into_iter().skip(1).map(|(name, _)| name.to_uppercase());
        let header = ["RECOVERY", "GOODPUT"].map(String::from).into_iter().chain(losses);
        let header: Vec<_> =
            header.chain(["BELOW LIMIT", "INTERRUPTIONS", "REQUEUES"].map(String::from)).collect();
        let row = |series: &Series| {
            let mut row = vec![series.recovery.as_str().to_string()];
            row.extend(series.parts().map(|(_, part)| percent(part)));
            row.push(format!("{:.2}", self.points_below_limit(series)));
            row.push(amount(series.mean(|run| run.interruptions.into())));
            row.push(amount(series.mean(|run| run.requeues.into())));
            row
        };
        output::table([header].into_iter().chain(self.all.iter().map(row)))?;

        output::line("")?;
        let [shorter, advised, longer] = self.trials;
        output::line(format!(
            "Advice: save every {} ({}), and submit with --spares {}.",
            advised.0,
            count(plan.advised_training.steps_per_checkpoint, "step"),
            plan.advised_spares,
        ))?;
        output::line(format!(
            "Over many more runs, the limit is {} at that interval, {} at {} and {} at {}.",
            percent(advised.1),
            percent(shorter.1),
            shorter.0,
            percent(longer.1),
            longer.0,
        ))
    }
}
