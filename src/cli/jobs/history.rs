//! `history` and `audit`.

use super::select::{Selector, array_of, index_of};
use super::{recovery, show};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::{self, or_blank};
use crate::cli::{csv, json};
use crate::client::{self, Client};
use crate::input::{self, JobId, JobRange};
use crate::model::{Invalid, RefusalKind, count, limits};
use crate::wire::api;

#[derive(clap::Args)]
#[group(skip)]
pub struct AuditArgs {
    /// Only this user's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    common: Args,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// From this date and time, such as "2027-01-11 09:00", or from so long ago, such as 7d
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<u64>,
    /// Before this
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<u64>,
    /// Only the latest so many
    #[arg(long, value_name = "N", default_value_t = 1_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    limit: u32,
    #[command(flatten)]
    format: csv::Format,
}

#[derive(clap::Args)]
pub struct HistoryArgs {
    /// Only these jobs or arrays; 12_3 is index 3 of array 12, and 12_[3-9] a range
    #[arg(value_name = "ID", value_parser = JobRange::parse)]
    ids: Vec<JobRange>,
    /// One row for each attempt of a job, and for each queue that the attempt was in
    #[arg(long)]
    attempts: bool,
    #[command(flatten)]
    common: Args,
    #[command(flatten)]
    selector: Selector,
}

fn moment(text: &str) -> Result<u64, Invalid> {
    // Here a bare number is seconds, as in every other duration.
    let unit = if text.trim().parse::<f64>().is_ok() { "s" } else { "" };
    input::moments::moment(
        "it",
        &format!("{}{unit}", text.trim()),
        &jiff::tz::TimeZone::system(),
        crate::config::unix_ms(),
    )
}

impl Args {
    /// The oldest first. `fetch` gives a page, the token of the next, and whether the history is partial.
    async fn gather<T>(
        &self,
        fetch: impl AsyncFn(api::Page) -> client::Result<(Vec<T>, String, bool)>,
    ) -> Result<Vec<T>, Failure> {
        if self.since.zip(self.until).is_some_and(|(since, until)| since >= until) {
            return Err(Failure::usage("--since must be earlier than --until"));
        }
        let (mut all, mut token, limit) = (Vec::new(), String::new(), self.limit as usize);
        loop {
            let size = (limit + 1 - all.len()).min(limits::PAGE_ITEMS) as u32;
            let (items, next, is_partial) = fetch(api::Page { size, token }).await?;
            all.extend(items);
            token = next;
            if all.len() > limit || token.is_empty() {
                if is_partial {
                    output::note(
                        "some may be missing: the leader is still copying the history from the others",
                    );
                }
                if all.len() > limit {
                    output::note(format!(
                        "there are more than these {limit}; raise --limit, or narrow the times"
                    ));
                }
                return Ok(all.into_iter().take(limit).rev().collect());
            }
        }
    }
}

fn flat(job: &api::Lease) -> serde_json::Value {
    let all = json::lease(job);
    let columns = [
        "id",
        "name",
        "user",
        "queue",
        "class",
        "outcome",
        "exit_code",
        "attempt",
        "submitted",
        "ended",
        "queue_latency",
        "run_seconds",
    ];
    let used = [("gpus", job.last_gpus().into()), ("gpu_hours", job.gpu_hours.unwrap_or(0.0).into())];
    let measured = ["max_memory_mib", "cpu_seconds", "max_gpu_memory_mib", "mean_gpu_utilization"]
        .map(|key| (key, all["used"][key].clone()));
    let later = measured.into_iter().chain(["started", "project"].map(|key| (key, all[key].clone())));
    let later = later.chain(["array", "array_index"].map(|key| (key, all["job"][key].clone())));
    let lost = [
        ("lost_detection_seconds", "detection"),
        ("lost_waiting_seconds", "waiting"),
        ("lost_restart_seconds", "restart"),
        ("lost_redone_seconds", "redone"),
    ];
    let later = later
        .chain([("goodput", all["goodput"].clone())])
        .chain(lost.map(|(key, cause)| (key, all["lost_seconds"][cause].clone())))
        .chain(
            ["hangs", "restarts_in_place", "replaced_nodes"]
                .map(|key| (key, all["job"]["recovery"][key].clone())),
        );
    columns.into_iter().map(|key| (key, all[key].clone())).chain(used).chain(later).collect()
}

fn flat_attempt(&(job, charge): &(&api::Lease, &api::Charge)) -> serde_json::Value {
    let mut row = serde_json::json!({"id": job.id, "name": name_of(job), "user": job.user});
    json::charge(charge).as_object().into_iter().flatten().for_each(|(key, value)| row[key] = value.clone());
    row["project"] = job.request.as_ref().and_then(|request| request.project.clone()).into();
    row
}

fn name_of(job: &api::Lease) -> Option<&String> {
    job.request.as_ref()?.name.as_ref()
}

/// With `queue`, only what was used in that queue and below it.
fn list_attempts(global: &Global, jobs: &[api::Lease], queue: Option<&String>, is_csv: bool) -> Outcome {
    let all = jobs.iter().flat_map(|job| job.charges().iter().map(move |charge| (job, charge)));
    let rows: Vec<_> =
        all.filter(|(_, charge)| queue.is_none_or(|queue| charge.queues.contains(queue))).collect();
    if let missing @ 1.. = jobs.iter().filter(|job| job.charges().is_empty() && job.run_ms.is_some()).count()
    {
        output::note(format!(
            "{} ran before attempts were recorded; leave out --attempts to see them",
            count(missing, "job")
        ));
    }
    if is_csv {
        return csv::print(
            &flat_attempt(&(&Default::default(), &Default::default())),
            rows.iter().map(flat_attempt),
        );
    }
    let header = ["ID", "NAME", "USER", "ATTEMPT", "QUEUE", "BEGAN", "RAN", "GPUS", "GPU-H"];
    global.list(&rows, flat_attempt, (header, "no such job has run"), |(job, charge)| {
        [
            job.id.to_string(),
            or_blank(name_of(job)),
            job.user.clone(),
            charge.attempt.to_string(),
            or_blank(charge.queues.last()),
            output::when(charge.began_unix_ms),
            output::elapsed(charge.run_ms).to_string(),
            output::amount(charge.gpus),
            output::amount(charge.gpu_hours),
        ]
    })
}

pub async fn history(
    global: &Global,
    HistoryArgs { ids, selector, attempts, common: args }: HistoryArgs,
) -> Outcome {
    let (is_csv, client) = (args.format.is_csv(global)?, global.client()?);
    let call = api::ListHistoryRequest {
        user: selector.user(),
        queue: selector.queue.clone(),
        array: selector.array,
        since_unix_ms: args.since,
        until_unix_ms: args.until,
        ..Default::default()
    };
    let find = async |call: api::ListHistoryRequest| {
        let is_meant = |job: &api::Lease| {
            selector.admits(job) && (ids.is_empty() || ids.iter().any(|range| range.includes(job)))
        };
        let fetch = async |page| {
            let answer = client.history(api::ListHistoryRequest { page: Some(page), ..call.clone() }).await?;
            Ok((answer.jobs.into_iter().filter(is_meant).collect(), answer.next_page, answer.is_partial))
        };
        args.gather(fetch).await
    };
    let mut jobs = if ids.is_empty() { find(call.clone()).await? } else { Vec::new() };
    for id in ids.iter().map(JobRange::id) {
        jobs.extend(find(api::ListHistoryRequest { id: Some(id), ..call.clone() }).await?);
        jobs.extend(find(api::ListHistoryRequest { array: Some(id), ..call.clone() }).await?);
    }
    jobs.sort_by_key(|job| (job.ended_unix_ms, job.id));
    jobs.dedup_by_key(|job| (job.ended_unix_ms, job.id));
    if attempts {
        return list_attempts(global, &jobs, call.queue.as_ref(), is_csv);
    }
    if is_csv {
        return csv::print(&flat(&api::Lease::default()), jobs.iter().map(flat));
    }
    let header =
        ["ID", "NAME", "USER", "QUEUE", "OUTCOME", "CODE", "ENDED", "RAN", "WHERE", "PROJECT", "GOODPUT"];
    global.list_sparse(&jobs, json::lease, (header, 9, "no such job has ended"), |job| {
        [
            job.id.to_string(),
            or_blank(name_of(job))
                + &or_blank(
                    array_of(job).zip(index_of(job)).map(|(array, index)| format!(" ({array}_{index})")),
                ),
            job.user.clone(),
            job.queue().into(),
            or_blank(job.outcome().word()),
            or_blank(job.job.as_ref().and_then(|job| job.exit_code)),
            or_blank(job.ended_unix_ms.map(output::when)),
            or_blank(job.run_ms.map(output::elapsed)),
            show::place(job),
            or_blank(job.request.as_ref().map(api::Request::project)),
            or_blank(recovery::goodput(job)),
        ]
    })
}

pub async fn audit(global: &Global, AuditArgs { user, common: args }: AuditArgs) -> Outcome {
    let (is_csv, client) = (args.format.is_csv(global)?, global.client()?);
    let fetch = async |page| {
        let (user, since_unix_ms, until_unix_ms) = (user.clone(), args.since, args.until);
        let answer = client
            .audit(api::ListAuditRequest { page: Some(page), user, since_unix_ms, until_unix_ms })
            .await?;
        Ok((answer.entries, answer.next_page, answer.is_partial))
    };
    let entries = args.gather(fetch).await?;
    if is_csv {
        return csv::print(
            &json::audit_entry(&api::AuditEntry::default()),
            entries.iter().map(json::audit_entry),
        );
    }
    global.list(
        &entries,
        json::audit_entry,
        (["TIME", "USER", "ROLE", "ACTION", "DETAIL"], "no entries"),
        |it| {
            [output::when(it.unix_ms), it.user.clone(), it.role.clone(), it.action.clone(), it.detail.clone()]
        },
    )
}

/// For a job that the ledger has forgotten, which is `failure` unless the history has it.
pub async fn find(client: &Client, job: JobId, failure: Failure) -> Result<api::Lease, Failure> {
    let (id, array) = if job.index.is_some() { (None, Some(job.id)) } else { (Some(job.id), None) };
    let mut call = api::ListHistoryRequest { id, array, ..Default::default() };
    while failure.is(RefusalKind::NotFound)
        && let Ok(page) = client.history(call.clone()).await
    {
        let is_it = |it: &api::Lease| {
            job.index.is_none() || it.job.as_ref().is_some_and(|it| it.array_index == job.index)
        };
        match page.jobs.into_iter().find(is_it) {
            Some(found) => return Ok(found),
            None if page.next_page.is_empty() => break,
            None => call.page = Some(api::Page { size: 0, token: page.next_page }),
        }
    }
    Err(failure)
}
