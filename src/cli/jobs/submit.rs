//! `submit`, `wait` and `checkpointed`.

use std::io::Write;
use std::time::Duration;

use serde_json::{Value, json};

use super::news::News;
use super::select::Selection;
use super::{job_flags, list};
use crate::cli::args::Global;
use crate::cli::failure::{FAILED, Failure, Outcome};
use crate::cli::{json, output, request};
use crate::client::{self, Client};
use crate::input::JobId;
use crate::model::{RefusalKind, Span, count};
use crate::slurm::options::script::has_directives;
use crate::wire::api::{self, Lease, LeaseStatus};

#[derive(clap::Args)]
pub struct SubmitArgs {
    #[command(flatten)]
    request: request::Args,
    #[command(flatten)]
    job: job_flags::Args,
    /// One job for each index, and after a % the most at once: 0-99%8, 0-15:4 or 1,3,8
    #[arg(long, value_name = "INDEXES", allow_hyphen_values = true)]
    array: Option<String>,
    /// Wait until it has ended, and exit with its code
    #[arg(long)]
    wait: bool,
    /// A script, which is read now with its #SBATCH lines, or -- and a command; then its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "SCRIPT | -- CMD", help_heading = None)]
    command: Vec<String>,
}

pub async fn submit(global: &Global, args: SubmitArgs) -> Outcome {
    let is_command = std::env::args_os().nth_back(args.command.len()).is_some_and(|before| before == "--");
    let script = (!is_command).then(|| job_flags::read_script(args.command[0].as_ref())).transpose()?;
    let array = args.array.as_deref();
    let (draft, client, waits) = match script {
        Some(script) if has_directives(&script.source) => {
            let client = global.client()?;
            let drafted =
                args.job.draft_for_slurm(global, &client, &args.request, script, args.command, array);
            let (draft, waits) = drafted.await?;
            (draft, client, waits || args.wait)
        }
        script => {
            let mut program = api::Program { command: args.command, ..Default::default() };
            script.into_iter().for_each(|script| program.set_script(script.bytes));
            (args.job.draft(global, &args.request, program, array)?, global.client()?, args.wait)
        }
    };
    let lease = draft.submit(&client).await?;
    if !(waits && global.json) {
        global.print(json::lease(&lease), || output::line(lease.id))?;
    }
    if waits { await_end(global, &client, JobId { id: lease.id, index: None }).await } else { Ok(()) }
}

/// The id of the lease that `job` names.
pub async fn resolve(client: &Client, job: JobId) -> Result<u64, Failure> {
    Ok(client.id_of(job).await?)
}

/// Makes `call` until it is answered: a job goes on without a quorum, and so do those who wait for it.
pub async fn patiently<T>(call: impl AsyncFn() -> client::Result<T>) -> client::Result<T> {
    let mut has_said = false;
    loop {
        match call().await {
            Err(client::Error::Unreachable { cause, .. }) if !std::mem::replace(&mut has_said, true) => {
                output::note(format!("gpulease: still trying to reach the cluster: {cause}"));
            }
            Err(client::Error::Unreachable { .. }) => tokio::time::sleep(Duration::from_millis(100)).await,
            answer => return answer,
        }
    }
}

pub async fn wait(global: &Global, selection: &Selection) -> Outcome {
    let client = global.client()?;
    if let Some(&[job]) = selection.plain_ids().as_deref() {
        return await_end(global, &client, job).await;
    }
    // Jobs that were named count even if they have ended. A flag alone must not bring back last week's failures.
    let are_named = !selection.ids.is_empty() || selection.selector.array.is_some();
    let mut jobs = selection.jobs(&client, are_named).await?;
    if selection.dry_run || jobs.is_empty() {
        return list::print(global, &jobs, list::Layout::default());
    }
    let all_ended = async {
        let mut news = News::default();
        for job in &mut jobs {
            while job.status() != LeaseStatus::Ended {
                news.tell([&*job]);
                *job = patiently(async || client.next_state(job).await).await?;
            }
        }
        Ok(jobs)
    };
    report(global, &within_timeout(global, "some job", all_ended).await?, true)
}

async fn within_timeout(
    global: &Global,
    what: &str,
    all_ended: impl Future<Output = client::Result<Vec<Lease>>>,
) -> Result<Vec<Lease>, Failure> {
    let limit = global.timeout.unwrap_or(Duration::MAX);
    let late = |_| {
        Failure::refused(
            RefusalKind::NoRoom,
            format!("{what} has not ended within {}, and goes on", Span::from(limit)),
        )
    };
    Ok(tokio::time::timeout(limit, all_ended).await.map_err(late)??)
}

async fn await_end(global: &Global, client: &Client, job: JobId) -> Outcome {
    let first = client.lease(resolve(client, job).await?).await?;
    let is_array = job.index.is_none() && first.job.as_ref().is_some_and(|it| it.array == Some(job.id));
    let all_ended = async {
        let (mut all, mut news) = (vec![first], News::default());
        loop {
            if is_array {
                all = patiently(async || client.array(job.id).await).await?;
            }
            news.tell(&all);
            let Some(live) = all.iter_mut().rfind(|lease| lease.status() != LeaseStatus::Ended) else {
                return Ok(all);
            };
            *live = patiently(async || client.next_state(live).await).await?;
        }
    };
    report(global, &within_timeout(global, &format!("job {job}"), all_ended).await?, is_array)
}

/// Fails with the code of the first that has not succeeded.
fn report(global: &Global, all: &[Lease], are_several: bool) -> Outcome {
    if global.json {
        output::json_line(&if are_several {
            all.iter().map(json::lease).collect::<Value>()
        } else {
            json::lease(&all[0])
        })?;
    }
    let failed: Vec<_> = all.iter().filter(|lease| exit_code(lease) != 0).collect();
    if are_several && !failed.is_empty() {
        output::note(format!("gpulease: {} of {} did not succeed", failed.len(), count(all.len(), "job")));
    }
    failed.first().map_or(Ok(()), |lease| {
        explain(lease);
        Err(Failure::silent(exit_code(lease)))
    })
}

/// The command's own, but never zero for a job that was cut short.
pub fn exit_code(lease: &Lease) -> u8 {
    match (lease.outcome(), lease.job.as_ref().and_then(|job| job.exit_code)) {
        (api::Outcome::Succeeded | api::Outcome::Released, _) => 0,
        (_, Some(code @ 1..)) => code as u8,
        _ => FAILED,
    }
}

pub fn explain(lease: &Lease) {
    let outcome = lease.outcome().word().unwrap_or_default();
    output::note(format!("gpulease: job {} {outcome}: {}", lease.id, lease.reason()));
}

/// Needs neither a config nor the cluster: the job's agent passes it on.
pub fn checkpointed(global: &Global) -> Outcome {
    let outside = || Failure::usage("this is not inside a job: GPULEASE_CHECKPOINT_FILE is not set");
    let path = std::env::var_os("GPULEASE_CHECKPOINT_FILE").ok_or_else(outside)?;
    let file = std::fs::File::options().append(true).open(&path);
    file.and_then(|mut file| file.write_all(b"\n")).map_err(crate::config::files::at(path.as_ref()))?;
    global.print(json!({"checkpointed": true}), || Ok(()))
}
