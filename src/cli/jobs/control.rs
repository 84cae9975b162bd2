//! `cancel`, `pause` and `resume`. The first job of an array stands for all of it.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::select::Selection;
use super::show;
use super::submit::resolve;
use super::{list, news};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::{json, output, request};
use crate::client::Client;
use crate::input::JobId;
use crate::model::{NodeStatus, Span, count};
use crate::wire;
use crate::wire::api::{self, Lease, LeaseStatus};

/// How long a command waits for a killed job to be gone, unless `--timeout` says.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// How many calls for selected jobs are under way at once.
const CALLS_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct ResumeArgs {
    /// From now on, ask for a share of one GPU with this much memory
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    gpu_memory: Option<String>,
    /// From now on, ask for so many GPUs on each node, or a fraction of one
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    gpus: Option<String>,
    #[command(flatten)]
    jobs: Selection,
}

/// What to print, for programs and for people.
pub type Told = (Value, String);

/// `act` gets an id, and whether that stands for its array. Goes on after a job that is refused.
/// The JSON is a list, unless one id is all that was given. A selector chooses only among the jobs that it `applies` to.
pub async fn each(
    global: &Global,
    selection: &Selection,
    applies: impl Fn(&Lease) -> bool,
    act: impl AsyncFn(&Client, u64, bool) -> Result<Told, Failure>,
) -> Outcome {
    let client = global.client()?;
    let one = async |job: JobId| act(&client, resolve(&client, job).await?, job.index.is_none()).await;
    match selection.plain_ids().as_deref() {
        Some(&[job]) => {
            let (value, text) = one(job).await?;
            global.print(value, || output::line(text))
        }
        Some(jobs) => print_all(global, stream::iter(jobs).then(|&job| one(job))).await,
        None => {
            let mut jobs = selection.jobs(&client, selection.may_mean_ended_jobs()).await?;
            jobs.retain(applies);
            if selection.dry_run || jobs.is_empty() {
                return list::print(global, &jobs, list::Layout::default());
            }
            // Otherwise those that wait would start on the GPUs of those that have just been stopped.
            jobs.sort_by_key(Lease::is_held);
            print_all(
                global,
                stream::iter(&jobs).map(|job| act(&client, job.id, false)).buffered(CALLS_AT_ONCE),
            )
            .await
        }
    }
}

async fn print_all(
    global: &Global,
    results: impl futures_util::Stream<Item = Result<Told, Failure>>,
) -> Outcome {
    let (mut results, mut values, mut outcome) = (std::pin::pin!(results), Vec::new(), Ok(()));
    while let Some(result) = results.next().await {
        match result {
            Ok((value, _)) if global.json => values.push(value),
            Ok((_, text)) => output::line(text)?,
            Err(failure) => {
                output::note(format!("gpulease: {failure}"));
                outcome = Err(failure.said());
            }
        }
    }
    global.print(values.into(), || Ok(())).and(outcome)
}

/// Says that the array is `done`, or else where the one job now is.
fn told(lease: &Lease, (id, with_array): (u64, bool), done: &str) -> Told {
    let array = lease.job.as_ref().filter(|it| with_array && it.array == Some(id));
    let text = match (array, lease.outcome().word(), lease.status()) {
        (Some(array), ..) => format!("array {id} of {} is {done}", count(array.array_size(), "job")),
        (_, Some(outcome), _) => format!("job {id} has ended: {outcome}"),
        (.., LeaseStatus::Running) => format!("job {id} is running on {}", show::place(lease)),
        (.., status) => format!("job {id} is {}", news::explained(&status.word(), lease)),
    };
    (json::lease(lease), text)
}

/// The job once its processes are gone, and with `with_array` those of its whole array.
pub async fn await_death(
    global: &Global,
    client: &Client,
    job: Lease,
    with_array: bool,
) -> Result<Lease, Failure> {
    let (id, limit) = (job.id, global.timeout.unwrap_or(KILL_TIMEOUT));
    let is_array = with_array && job.job.as_ref().is_some_and(|job| job.array == Some(id));
    let all = if is_array { client.array(id).await? } else { Vec::new() };
    let held = all.iter().chain([&job]).filter(|job| job.status() == LeaseStatus::Stopping);
    let nodes: BTreeSet<_> = held.flat_map(|job| &job.slices).map(|slice| slice.node.clone()).collect();
    let mut dying = id;
    let all_ended = async {
        for other in all {
            dying = other.id;
            client.await_end(other).await?;
        }
        dying = id;
        client.await_end(job).await
    };
    if let Ok(ended) = tokio::time::timeout(limit, all_ended).await {
        check_heard_from(client, id, &nodes).await?;
        return Ok(ended?);
    }
    let (waited, left) = (Span::from(limit), client.lease(dying).await?);
    Err(Failure::new(format!(
        "job {dying} is cancelled, but has not ended within {waited}: {}. It keeps its GPUs until its agent has killed it",
        left.reason()
    )))
}

/// A job also ends when its node is given up, and then nobody has seen its processes die.
async fn check_heard_from(client: &Client, id: u64, nodes: &BTreeSet<String>) -> Outcome {
    let all = if nodes.is_empty() { Vec::new() } else { client.nodes().await? };
    let unheard = [NodeStatus::Silent, NodeStatus::Joining].map(NodeStatus::as_str);
    match all.iter().find(|node| nodes.contains(&node.name) && unheard.contains(&&*node.state)) {
        None => Ok(()),
        Some(node) => Err(Failure::new(format!(
            "job {id} is cancelled, but node {} has not confirmed that its processes are gone. The node's agent \
             kills them when it is back, and until then the node gets no work",
            node.name
        ))),
    }
}

pub async fn cancel(global: &Global, jobs: &Selection, now: bool) -> Outcome {
    each(
        global,
        jobs,
        |job| job.status() != LeaseStatus::Ended,
        async |client, id, with_array| {
            let cancelled = match now {
                false => client.cancel(id, with_array).await?,
                true => match client.cancel_now(id, with_array).await? {
                    Some(job) => Some(await_death(global, client, job, with_array).await?),
                    None => None,
                },
            };
            Ok(match cancelled {
                Some(lease) => told(&lease, (id, with_array), "cancelled"),
                None => (
                    json!({"id": id, "job_id": id, "status": "ended", "outcome": null}),
                    format!("array {id} is cancelled"),
                ),
            })
        },
    )
    .await
}

pub async fn pause(global: &Global, jobs: &Selection) -> Outcome {
    each(
        global,
        jobs,
        |job| matches!(job.status(), LeaseStatus::Queued | LeaseStatus::Running),
        async |client, id, with_array| {
            Ok(told(&client.pause(id, with_array).await?, (id, with_array), "paused"))
        },
    )
    .await
}

pub async fn resume(global: &Global, args: &ResumeArgs) -> Outcome {
    let api::Request { gpus, gpu_memory_mib, .. } = request::gpu_part(&args.gpus, &args.gpu_memory)?;
    let call = api::ResumeRequest { gpus, gpu_memory_mib, ..Default::default() };
    wire::resumed_need(&call)?;
    each(
        global,
        &args.jobs,
        |job| job.status() == LeaseStatus::Paused,
        async |client, id, with_array| {
            let lease = client.resume(api::ResumeRequest { id, with_array, ..call }).await?;
            Ok(told(&lease, (id, with_array), "resumed"))
        },
    )
    .await
}
