//! What `--json` prints. Scripts depend on these fields: add to them, and never change one.

use serde_json::{Value, json};

use super::{Comparison, Replay};
use crate::sim::replay::{Errors, SIZES, Setup, Waits};

/// The first run, with all of them under `runs`.
pub fn of(comparison: &Comparison<'_>) -> Value {
    let Comparison { trace, faults, setup, replays } = comparison;
    let runs: Vec<_> = replays.iter().map(|replay| run(*setup, replay)).collect();
    let mut value = runs[0].clone();
    value["fleet"] = json!({"nodes": setup.nodes.len(), "gpus": comparison.gpus()});
    value["trace"] = json!({
        "skipped": trace.skipped, "assumed_time_limits": comparison.assumed_limits(),
        "rounded_up": trace.rounded_up, "time_limits": setup.time_limits.as_str(),
    });
    value["faults"] = json!(faults.map(|it| {
        json!({"outages": it.outages.len(), "servers": it.servers, "servers_left_out": it.servers_left_out})
    }));
    value["runs"] = runs.into();
    value
}

fn run(setup: Setup<'_>, replay: &Replay) -> Value {
    let figures = &replay.figures;
    let by_size = SIZES.into_iter().zip(figures.waits_by_size.iter().map(waits));
    let [by_queue, by_user] = [&figures.waits_by_queue, &figures.waits_by_user]
        .map(|groups| groups.iter().map(|(name, it)| (&**name, waits(it))).collect::<Value>());
    let refusals = replay.refusals(setup).into_iter();
    let refusals =
        refusals.map(|(why, (first, jobs))| json!({"reason": why, "jobs": jobs, "first": **first}));
    json!({
        "name": replay.name, "jobs": figures.jobs, "completed": figures.completed,
        "timed_out": figures.timed_out, "refused": figures.refused, "stuck": figures.stuck,
        "jobs_lost": figures.audit.jobs_lost, "placed_on_down_nodes": figures.audit.placed_on_down_nodes,
        "mean_wait_seconds": figures.waits.mean(), "utilization": figures.utilization,
        "utilization_while_arriving": figures.utilization_while_arriving,
        "makespan_seconds": figures.makespan, "fairness": figures.fairness,
        "preemptions": figures.preemptions, "interruptions": figures.interruptions,
        "gpu_hours": figures.gpu_hours, "lost_gpu_hours": figures.lost_gpu_hours(),
        "lost_percent": figures.lost_percent(),
        "gpu_hours_lost_to_preemption": figures.gpu_hours_lost_to_preemption,
        "gpu_hours_lost_to_faults": figures.gpu_hours_lost_to_faults,
        "waits": waits(&figures.waits), "waits_by_size": by_size.collect::<Value>(),
        "waits_by_queue": by_queue, "waits_by_user": by_user,
        "estimates": errors(&figures.estimates), "estimates_by_limits": errors(&figures.estimates_by_limits),
        "refusals": refusals.collect::<Value>(), "stuck_jobs": replay.stuck(setup).collect::<Value>(),
        "seconds": replay.seconds,
    })
}

fn errors(estimates: &Errors) -> Value {
    json!({
        "count": estimates.asked, "without_estimate": estimates.unanswered,
        "median_error_seconds": estimates.absolute.percentile(50),
        "mean_error_seconds": estimates.absolute.mean(),
        "p90_error_seconds": estimates.absolute.percentile(90), "started_no_later": estimates.kept,
    })
}

fn waits(waits: &Waits) -> Value {
    json!({
        "count": waits.count(), "mean_seconds": waits.mean(), "p50_seconds": waits.percentile(50),
        "p95_seconds": waits.percentile(95), "max_seconds": waits.max(),
    })
}
