//! The steps of jobs, among which Slurm counts the batch script.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::format::{self, times};
use super::ids::{CALLS_AT_ONCE, JobName};
use super::job::Job;
use crate::client::{self, Client};
use crate::model::RefusalKind;
use crate::wire::api;

const BATCH: &str = "batch";

pub struct Step {
    pub job: Job,
    /// A number, or `batch`.
    pub number: String,
    pub name: String,
    pub nodes: Vec<String>,
    pub tasks: u32,
    pub cpus: u64,
    pub gpus: usize,
    /// In Unix seconds.
    pub started: Option<u64>,
    pub ended: Option<u64>,
    pub state: &'static str,
    pub exit_code: String,
}

impl Step {
    /// The script of a batch job that has started.
    pub fn batch(job: &Job) -> Option<Step> {
        let first = job.lease.slices.first().filter(|_| job.is_batch() && job.started().is_some())?;
        Some(Step {
            job: job.clone(),
            number: BATCH.into(),
            name: BATCH.into(),
            nodes: vec![first.node.clone()],
            tasks: 1,
            gpus: first.devices.len(),
            cpus: first.cpu_milli.div_ceil(1_000).max(1),
            started: job.started(),
            ended: job.ended(),
            state: match job.state() {
                _ if job.is_active() => "RUNNING",
                "TIMEOUT" | "PREEMPTED" | "NODE_FAIL" => "CANCELLED",
                state => state,
            },
            exit_code: job.exit_code(),
        })
    }

    fn of(job: &Job, step: api::Step) -> Step {
        let node = |node: &api::StepNode| Some(job.lease.slices.get(node.rank as usize)?.node.clone());
        let (state, exit_code) = match (step.ended_unix_ms, step.exit_code) {
            (None, _) => ("RUNNING", "0:0".into()),
            (_, Some(code @ 129..)) => ("CANCELLED", format!("0:{}", code - 128)),
            _ if step.is_cancelled => ("CANCELLED", "0:9".into()),
            (_, Some(0) | None) => ("COMPLETED", "0:0".into()),
            (_, Some(code)) => ("FAILED", format!("{code}:0")),
        };
        Step {
            job: job.clone(),
            number: step.number.to_string(),
            nodes: step.nodes.iter().filter_map(node).collect(),
            name: step.name,
            tasks: step.tasks,
            gpus: step.gpus as usize,
            cpus: step.cpus.into(),
            started: Some(step.started_unix_ms / 1_000),
            ended: step.ended_unix_ms.map(|ms| ms / 1_000),
            state,
            exit_code,
        }
    }

    pub fn id(&self) -> String {
        format!("{}.{}", self.job.id(), self.number)
    }

    pub fn is_batch(&self) -> bool {
        self.number == BATCH
    }

    /// Whether the ids that were typed, if there are any, leave it in.
    pub fn is_among(&self, named: &[JobName]) -> bool {
        let names_it =
            |name: &JobName| name.names(&self.job) && name.step.as_ref().is_none_or(|it| *it == self.number);
        named.is_empty() || named.iter().any(names_it)
    }

    pub fn node_list(&self) -> String {
        format::nodes(self.nodes.iter().map(String::as_str))
    }

    pub fn elapsed(&self) -> u64 {
        self.started.map_or(0, |started| self.ended.unwrap_or_else(times::now).saturating_sub(started))
    }
}

/// Only a job's first node knows its steps, only while the job runs, and it tells only the owner and admins.
pub async fn of_job(client: &Client, job: &Job, named: &[JobName]) -> client::Result<Vec<Step>> {
    let is_own = job.details.command.is_some();
    let listed = match if is_own && job.is_active() { client.steps(&job.lease).await } else { Ok(Vec::new()) }
    {
        // The job has just ended, or its node is silent.
        Err(error) if error.refusal().is_some_and(|kind| kind != RefusalKind::Unauthenticated) => Vec::new(),
        listed => listed?,
    };
    let steps = Step::batch(job).into_iter().chain(listed.into_iter().map(|step| Step::of(job, step)));
    Ok(steps.filter(|step| step.is_among(named)).collect())
}

pub async fn running(client: &Client, jobs: &[Job], named: &[JobName]) -> client::Result<Vec<Step>> {
    let active = stream::iter(jobs.iter().filter(|job| job.is_active()));
    let steps: Vec<_> =
        active.map(|job| of_job(client, job, named)).buffered(CALLS_AT_ONCE).try_collect().await?;
    Ok(steps.into_iter().flatten().filter(|step| step.ended.is_none()).collect())
}
