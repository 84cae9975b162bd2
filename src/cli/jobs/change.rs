//! `update` and `requeue`. The first job of an array stands for all of it.

use super::control::each;
use super::select::{Selection, Selector, array_of};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::json;
use crate::cli::request::{gpu_part, read};
use crate::input::{amounts, parse_begin};
use crate::model::{Invalid, Span, count, limits};
use crate::wire;
use crate::wire::api::{self, Lease, LeaseStatus};

#[derive(clap::Args)]
#[group(skip)]
struct Changes {
    /// The time limit, from the start of the attempt; +2h adds to the present one, and none removes it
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
    /// The project to bill. With an id, --project does the same
    #[arg(long, value_name = "NAME")]
    set_project: Option<String>,
    /// The most jobs of an array that run at once; 0 for no limit
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    throttle: Option<String>,
    #[command(flatten)]
    queued: QueuedArgs,
}

#[derive(clap::Args)]
pub struct UpdateArgs {
    #[command(flatten)]
    changes: Changes,
    #[command(flatten)]
    jobs: Selection,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For jobs that are not running")]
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
    /// Keep them paused until `gpulease resume`
    #[arg(long)]
    hold: bool,
    #[command(flatten)]
    changes: Changes,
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

impl Changes {
    /// Beside an id, `--name`, `--queue` and `--project` can only mean new values, so they are taken out of `jobs`.
    fn call(&self, jobs: &mut Selection) -> Result<api::UpdateJobRequest, Invalid> {
        let Selector { name, queue, project, .. } = &mut jobs.selector;
        let has_ids = !jobs.ids.is_empty();
        if let Some(pattern) =
            name.as_ref().filter(|name| has_ids && self.set_name.is_none() && name.contains('*'))
        {
            return Err(Invalid::value(
                "name",
                pattern,
                "would be the new name, since there is an id; if you mean that, use --set-name",
            ));
        }
        let new = |set: &Option<String>, flag: &mut Option<String>| {
            set.clone().or_else(|| flag.take_if(|_| has_ids))
        };
        let millis = |text| amounts::time_limit("time", text).map(Span::as_millis);
        let is_none = |text: &str| ["none", "unlimited", "infinite"].contains(&&*text.to_lowercase());
        let (time_limit_ms, add_time_ms) = match self.time.as_deref().map(str::trim) {
            None => (None, None),
            Some(text) if is_none(text) => (Some(0), None),
            Some(text) if let Some(more) = text.strip_prefix('+') => (None, Some(millis(more)?)),
            Some(text) => (Some(millis(text)?), None),
        };
        let call = api::UpdateJobRequest {
            name: new(&self.set_name, name),
            queue: new(&self.set_queue, queue),
            project: new(&self.set_project, project),
            time_limit_ms,
            add_time_ms,
            priority: read("priority", &self.priority, amounts::priority)?,
            array_throttle: read("throttle", &self.throttle, amounts::whole_within(0, u32::MAX))?,
            ..self.queued.call()?
        };
        Ok(call)
    }
}

pub async fn update(global: &Global, mut args: UpdateArgs) -> Outcome {
    let call = args.changes.call(&mut args.jobs)?;
    wire::update_from(&call, "checked")?;
    if call.array_throttle.is_some() {
        args.jobs.name_the_array();
        if args.jobs.plain_ids().is_none() && !args.jobs.dry_run {
            return Err(Failure::usage(
                "a throttle is that of a whole array; name the array by its id alone",
            ));
        }
    }
    let is_for_queued = args.changes.queued.call()? != api::UpdateJobRequest::default();
    let applies = |job: &Lease| match job.status() {
        LeaseStatus::Queued | LeaseStatus::Paused => true,
        status => status != LeaseStatus::Ended && !is_for_queued,
    };
    each(global, &args.jobs, applies, async |client, id, with_array| {
        let job = client.update_job(api::UpdateJobRequest { id, with_array, ..call.clone() }).await?;
        let noun = if with_array && array_of(&job) == Some(id) { "array" } else { "job" };
        Ok((json::lease(&job), format!("{noun} {id} is updated")))
    })
    .await
}

pub async fn requeue(global: &Global, mut args: RequeueArgs) -> Outcome {
    use api::Outcome::{Expired, Failed, Preempted, TimedOut};
    let changes = Some(args.changes.call(&mut args.jobs)?);
    if args.failed && args.jobs.plain_ids().is_none() && args.jobs.selector.outcome.is_empty() {
        args.jobs.selector.outcome = vec![Failed, TimedOut, Preempted, Expired];
    }
    // A job that was chosen because it runs may succeed before its turn comes.
    let only_running = !args.failed && !args.jobs.may_mean_ended_jobs();
    let call = api::RequeueRequest {
        only_failed: args.failed,
        only_running,
        hold: args.hold,
        changes,
        ..Default::default()
    };
    wire::requeue_from(&call, "checked")?;
    let applies = |job: &Lease| matches!(job.status(), LeaseStatus::Running | LeaseStatus::Ended);
    each(global, &args.jobs, applies, async |client, id, with_array| {
        let api::RequeueResponse { lease, jobs } =
            client.requeue(api::RequeueRequest { id, with_array, ..call.clone() }).await?;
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
