//! `steps`: lists a running job's steps, and signals or cancels them.

use nix::sys::signal::Signal;
use serde_json::json;

use super::follow;
use crate::cli::args::Global;
use crate::cli::failure::Outcome;
use crate::cli::{output, signals};
use crate::client::SignalTarget;
use crate::config::unix_ms;
use crate::input::JobId;
use crate::model::host_list;
use crate::wire::api::{Lease, Step};
use crate::wire::json;

#[derive(clap::Args)]
pub struct Args {
    /// The job; 12_3 is index 3 of array 12
    #[arg(value_parser = JobId::parse)]
    id: JobId,
    /// Only the step with this number
    #[arg(long, value_name = "N")]
    step: Option<u32>,
    /// Send this signal to their tasks
    #[arg(long, value_parser = signals::parse)]
    signal: Option<Signal>,
    /// Kill the step's tasks. The job goes on
    #[arg(long, requires = "step", conflicts_with = "signal")]
    cancel: bool,
}

fn state(step: &Step) -> &'static str {
    match (step.ended_unix_ms, step.is_cancelled, step.exit_code) {
        (None, ..) => "running",
        (_, true, _) => "cancelled",
        (.., Some(0)) => "succeeded",
        _ => "failed",
    }
}

fn nodes<'a>(job: &'a Lease, step: &Step) -> Vec<&'a str> {
    step.nodes.iter().filter_map(|node| Some(job.slices.get(node.rank as usize)?.node.as_str())).collect()
}

pub async fn run(global: &Global, args: Args) -> Outcome {
    let client = global.client()?;
    let job = follow::find(&client, args.id).await?;
    if let Some(signal) = args.signal {
        client
            .signal_job(&job, args.step.map_or(SignalTarget::AllSteps, SignalTarget::Step), signal as u32)
            .await?;
    } else if let Some(step) = args.step.filter(|_| args.cancel) {
        client.cancel_step(&job, step).await?;
    }
    if (args.cancel || args.signal.is_some()) && !global.json {
        return Ok(());
    }
    let mut steps = client.steps(&job).await?;
    steps.retain(|step| args.step.is_none_or(|number| step.number == number));
    if global.json {
        let each = |step: &Step| {
            json!({
                "step": step.number, "name": step.name, "state": state(step), "nodes": nodes(&job, step),
                "tasks": step.tasks, "cpus": step.cpus, "gpus": step.gpus, "exit_code": step.exit_code,
                "started": json::time(step.started_unix_ms), "ended": step.ended_unix_ms.map(json::time),
            })
        };
        return Ok(output::json_line(&steps.iter().map(each).collect())?);
    }
    let row = |step: &Step| {
        [
            step.number.to_string(),
            step.name.clone(),
            state(step).into(),
            step.tasks.to_string(),
            step.gpus.to_string(),
            output::elapsed(step.ended_unix_ms.unwrap_or_else(unix_ms).saturating_sub(step.started_unix_ms))
                .to_string(),
            output::or_blank(step.exit_code),
            host_list::compress(nodes(&job, step)),
        ]
    };
    let header = ["STEP", "NAME", "STATE", "TASKS", "GPUS", "TIME", "EXIT", "NODES"].map(String::from);
    Ok(output::table([header].into_iter().chain(steps.iter().map(row)))?)
}
