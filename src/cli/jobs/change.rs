//! `update` and `requeue`. The first job of an array stands for all of it.

use super::control::each;
use super::select::{Selection, Selector, array_of};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::json;
use crate::cli::request::{gpu_part, read};
use crate::client::Client;
use crate::input::{amounts, parse_begin};
use crate::model::{Invalid, Span, count, limits};
use crate::wire;
use crate::wire::api::{self, Lease, LeaseStatus};

#[derive(clap::Args)]
pub struct UpdateArgs {
    /// The time limit, from the start of the attempt; +2h adds to the present one
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    time: Option<String>,
    /// The priority
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    priority: Option<String>,
    /// The new name. With an id, --name does the same
    #[arg(long, value_name = "NAME")]
    set_name: Option<String>,
    /// The queue to move to. With an id, --queue does the same
    #[arg(long, value_name = "NAME")]
    set_queue: Option<String>,
    /// The most jobs of an array that run at once; 0 for no limit
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    throttle: Option<String>,
    #[command(flatten)]
    queued: QueuedArgs,
    #[command(flatten)]
    jobs: Selection,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For jobs that are queued or paused")]
struct QueuedArgs {
    /// Start no sooner than this: now, now+2h, 22:00, tomorrow or "2027-01-11 09:00"
    #[arg(long, value_name = "WHEN")]
    begin: Option<String>,
    /// GPUs on each node: a whole number, or a fraction of one
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    gpus: Option<String>,
    /// A share of one GPU, by its memory
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    gpu_memory: Option<String>,
    /// One MIG instance of this profile
    #[arg(long, value_name = "PROFILE")]
    mig: Option<String>,
    /// How many nodes
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    nodes: Option<String>,
    /// CPUs on each node
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    cpus: Option<String>,
    /// Memory on each node
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<String>,
    /// Any of these GPU models; '' for any at all
    #[arg(long, value_name = "MODELS")]
    model: Option<String>,
    /// Only this node, or any of a list; '' for any at all
    #[arg(long, value_name = "NODES")]
    node: Option<String>,
    /// None of these nodes; '' excludes none
    #[arg(long, value_name = "NODES")]
    exclude: Option<String>,
}

#[derive(clap::Args)]
pub struct RequeueArgs {
    /// Only the jobs that have failed or timed out
    #[arg(long)]
    failed: bool,
    #[command(flatten)]
    jobs: Selection,
}

impl QueuedArgs {
    fn call(&self) -> Result<api::UpdateJobRequest, Invalid> {
        let api::Request { gpus, gpu_memory_mib, .. } = gpu_part(&self.gpus, &self.gpu_memory)?;
        let begin = |flag: &str, text: &str| parse_begin(flag, text, &jiff::ZonedDateTime::now());
        let begin_unix_ms = match self.begin.as_deref() {
            // The leader's clock may be behind this machine's.
            Some("now") => Some(0),
            _ => read("begin", &self.begin, begin)?,
        };
        Ok(api::UpdateJobRequest {
            begin_unix_ms,
            gpus,
            gpu_memory_mib,
            mig: self.mig.clone(),
            nodes: read("nodes", &self.nodes, amounts::whole_within(1, limits::NODES_PER_LEASE))?,
            cpu_milli: read("cpus", &self.cpus, amounts::cpus)?.map(|cpus| cpus.0),
            memory_mib: read("memory", &self.memory, amounts::size)?.map(|size| size.0),
            models: self.model.clone(),
            node: self.node.clone(),
            exclude: self.exclude.clone(),
            ..Default::default()
        })
    }
}

/// The time limit that `id` has, or for an array that of its first job that has not ended.
async fn present_limit(client: &Client, id: u64, with_array: bool) -> Result<u64, Failure> {
    let mut job = client.lease(id).await?;
    if with_array && job.status() == LeaseStatus::Ended {
        let live = client.array(id).await?.into_iter().find(|member| member.status() != LeaseStatus::Ended);
        job = live.unwrap_or(job);
    }
    let limit = job.request.and_then(|request| request.time_limit_ms);
    limit.ok_or_else(|| Failure::usage(format!("job {id} has no time limit to add to; leave out the +")))
}

pub async fn update(global: &Global, mut args: UpdateArgs) -> Outcome {
    // Beside an id, these two flags can only mean the new values.
    let (name, queue) = match args.jobs.ids.is_empty() {
        true => (args.set_name, args.set_queue),
        false => {
            let Selector { name, queue, .. } = &mut args.jobs.selector;
            (args.set_name.or_else(|| name.take()), args.set_queue.or_else(|| queue.take()))
        }
    };
    let added = args.time.as_deref().and_then(|text| text.trim().strip_prefix('+'));
    let time = added.or(args.time.as_deref()).map(|text| amounts::time_limit("time", text)).transpose()?;
    let for_queued = args.queued.call()?;
    let is_for_queued = for_queued != api::UpdateJobRequest::default();
    let call = api::UpdateJobRequest {
        name,
        queue,
        time_limit_ms: time.map(Span::as_millis),
        priority: read("priority", &args.priority, amounts::priority)?,
        array_throttle: read("throttle", &args.throttle, amounts::whole_within(0, u32::MAX))?,
        ..for_queued
    };
    wire::change_from(&call)?;
    if call.array_throttle.is_some() {
        args.jobs.name_the_array();
    }
    let applies = |job: &Lease| match job.status() {
        LeaseStatus::Queued | LeaseStatus::Paused => true,
        status => status != LeaseStatus::Ended && !is_for_queued,
    };
    each(global, &args.jobs, applies, async |client, id, with_array| {
        let mut call = api::UpdateJobRequest { id, with_array, ..call.clone() };
        if let Some(more) = call.time_limit_ms.filter(|_| added.is_some()) {
            call.time_limit_ms = Some(present_limit(client, id, with_array).await?.saturating_add(more));
        }
        let job = client.update_job(call).await?;
        let noun = if with_array && array_of(&job) == Some(id) { "array" } else { "job" };
        Ok((json::lease(&job), format!("{noun} {id} is updated")))
    })
    .await
}

pub async fn requeue(global: &Global, mut args: RequeueArgs) -> Outcome {
    use api::Outcome::{Expired, Failed, Preempted, TimedOut};
    const FAILURES: [api::Outcome; 4] = [Failed, TimedOut, Preempted, Expired];
    if args.failed && args.jobs.plain_ids().is_none() && args.jobs.selector.outcome.is_empty() {
        args.jobs.selector.outcome = FAILURES.into();
    }
    let applies = |job: &Lease| matches!(job.status(), LeaseStatus::Running | LeaseStatus::Ended);
    each(global, &args.jobs, applies, async |client, id, with_array| {
        let call = api::RequeueRequest { id, with_array, only_failed: args.failed, request_id: None };
        let api::RequeueResponse { lease, jobs } = client.requeue(call).await?;
        let job = lease.unwrap_or_default();
        let text = match (with_array && array_of(&job) == Some(id), job.status()) {
            (true, _) => format!("requeued {} of array {id}", count(jobs, "job")),
            (_, LeaseStatus::Stopping) => {
                format!("job {id} has its signal, and is requeued once it has stopped")
            }
            _ => format!("job {id} is requeued"),
        };
        let mut value = json::lease(&job);
        value["requeued"] = jobs.into();
        Ok((value, text))
    })
    .await
}
