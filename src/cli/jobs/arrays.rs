//! An array as a whole: how many of its jobs are in each state, and which have failed.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::select::index_of;
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::json;
use crate::cli::output::{self, or_blank};
use crate::client::Client;
use crate::input::index_list;
use crate::model::{Mib, Span, count};
use crate::wire::api::{self, Lease};

/// How many different reasons `show` prints. Its JSON has every job.
const MOST_REASONS: usize = 10;

/// Its outcome if it has ended, and else its status.
fn state(lease: &Lease) -> String {
    lease.outcome().word().unwrap_or_else(|| lease.status().word())
}

/// Live states come first.
fn counts<'a>(members: impl IntoIterator<Item = &'a Lease>) -> Vec<(String, usize)> {
    let mut counts = BTreeMap::<_, usize>::new();
    members
        .into_iter()
        .for_each(|lease| *counts.entry((lease.outcome, lease.status, state(lease))).or_default() += 1);
    counts.into_iter().map(|((.., state), count)| (state, count)).collect()
}

/// "190 queued, 3 running, 7 failed".
pub fn summary<'a>(members: impl IntoIterator<Item = &'a Lease>) -> String {
    output::joined(counts(members).into_iter().map(|(state, count)| format!("{count} {state}")), ", ")
}

/// From the ledger, and from the history for those that the ledger has forgotten.
async fn members(client: &Client, array: u64, size: usize) -> Result<Vec<Lease>, Failure> {
    let mut found: BTreeMap<_, _> =
        client.array(array).await?.into_iter().map(|lease| (lease.id, lease)).collect();
    let mut call = api::ListHistoryRequest { array: Some(array), ..Default::default() };
    while found.len() < size {
        let page = client.history(call.clone()).await?;
        // A job that was requeued has an older row too, and the history lists the newest first.
        page.jobs.into_iter().for_each(|lease| _ = found.entry(lease.id).or_insert(lease));
        if page.next_page.is_empty() {
            break;
        }
        call.page = Some(api::Page { size: 0, token: page.next_page });
    }
    Ok(found.into_values().collect())
}

/// The JSON is that of the `first` job, with the array's under `array_summary`.
pub async fn show(global: &Global, client: &Client, first: &Lease) -> Outcome {
    let (id, job) = (first.id, first.job.clone().unwrap_or_default());
    let size = job.array_size() as usize;
    let members = members(client, id, size).await?;
    let is_unsuccessful =
        |lease: &&Lease| !matches!(lease.outcome(), api::Outcome::Unspecified | api::Outcome::Succeeded);
    let unsuccessful: Vec<_> = members.iter().filter(is_unsuccessful).collect();
    let gpu_hours: f64 = members
        .iter()
        .flat_map(|lease| [lease.gpu_hours, lease.job.as_ref().and_then(|job| job.earlier_gpu_hours)])
        .flatten()
        .fold(0.0, |sum, hours| sum + hours);

    let brief = |lease: &&Lease| {
        let exit_code = lease.job.as_ref().and_then(|job| job.exit_code);
        json!({"id": lease.id, "index": index_of(lease), "outcome": state(lease), "exit_code": exit_code, "reason": lease.reason})
    };
    let mut value = json::lease(first);
    value["array_summary"] = json!({
        "size": size, "counts": counts(&members).into_iter().map(|(state, count)| (state, count.into())).collect::<Map<_, _>>(),
        "gpu_hours": gpu_hours, "unsuccessful": unsuccessful.iter().map(brief).collect::<Value>(),
    });
    global.print(value, || {
        let request = first.request.clone().unwrap_or_default();
        let asked =
            crate::wire::request_from(&request).map(|request| format!("{} for each job", request.shape));
        let waiting = members
            .iter()
            .find(|lease| matches!(lease.status(), api::LeaseStatus::Queued | api::LeaseStatus::Paused));
        let forgotten = Some(size.saturating_sub(members.len())).filter(|&count| count > 0);
        let ends: Option<Vec<_>> = members.iter().map(|lease| lease.ended_unix_ms).collect();
        let most_memory =
            members.iter().filter_map(|lease| lease.job.as_ref()?.used.as_ref()?.max_memory_mib).max();
        let mut rows = vec![
            ("array", format!("{id}, of {}", count(size, "job"))),
            ("name", request.name().into()),
            ("user", first.user.clone()),
            (
                "status",
                summary(&members)
                    + &or_blank(forgotten.map(|count| format!(", {count} no longer on record"))),
            ),
            ("reason", or_blank(waiting.map(Lease::reason))),
            ("submitted", output::when(first.submitted_unix_ms)),
            (
                "started",
                or_blank(members.iter().filter_map(|lease| lease.started_unix_ms).min().map(output::when)),
            ),
            ("ended", or_blank(ends.and_then(|ends| ends.into_iter().max()).map(output::when))),
            ("time limit", or_blank(request.time_limit_ms.map(Span::millis))),
            ("asked for", asked.unwrap_or_default()),
            ("queue", first.queue().into()),
            ("at once", or_blank(waiting.and_then(|lease| lease.job.as_ref()?.array_throttle))),
            ("project", request.project().into()),
            ("used memory", or_blank(most_memory.map(|mib| format!("{} at most in one job", Mib(mib))))),
            ("GPU-hours", output::amount(gpu_hours)),
            ("command", job.command().into()),
            ("directory", job.directory().into()),
        ];
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        unsuccessful.iter().for_each(|lease| {
            by_reason.entry((state(lease), lease.reason())).or_default().extend(index_of(lease))
        });
        rows.extend(by_reason.iter().take(MOST_REASONS).map(|((state, reason), indexes)| {
            (
                state.as_str(),
                format!(
                    "{id}_[{}]{}{reason}",
                    index_list(indexes),
                    if reason.is_empty() { "" } else { ": " }
                ),
            )
        }));
        rows.extend(
            (by_reason.len() > MOST_REASONS)
                .then(|| ("more", format!("`gpulease ls --all --array {id}` lists them"))),
        );
        output::fields(rows)
    })
}
