//! When a job starts, how often and for how long it runs, and who is told.

use super::{Error, failed};
use crate::client::Client;
use crate::input::{After, parse_array};
use crate::model::limits;
use crate::shim::account::Account;
use crate::slurm::options::{Options, Rejection, values};
use crate::wire::{api, is_plain_address};

pub const BAD_DEPENDENCY: &str = "Job dependency problem";
/// Slurm's value for `--nice` alone.
const USUAL_NICE: u32 = 100;

pub fn time_limit_ms(options: &Options) -> Option<u64> {
    values::time_limit(options.text("time")?)?.map(|limit| limit.as_millis())
}

pub fn nice(options: &Options) -> Result<u32, Rejection> {
    let Some(text) = options.text("nice") else {
        return Ok(if options.has("nice") { USUAL_NICE } else { 0 });
    };
    let problem = "write a whole number from 0; `gpulease update --priority` lets a job go first";
    let bad = || Rejection::new("Invalid --nice value").because(options.about(&["nice"], problem));
    values::number(text).map(|nice| nice.min(limits::PRIORITY)).ok_or_else(bad)
}

pub fn warning(options: &Options) -> Option<api::Warning> {
    let values::Warning { signal, lead, is_for_shell } = values::warning(options.text("signal")?)?;
    let target = if is_for_shell { api::warning::Target::Command } else { api::warning::Target::Steps };
    Some(api::Warning { signal: signal as u32, lead_ms: lead.as_millis(), target: target.into() })
}

/// The events and the addresses of `--mail-type` and `--mail-user`.
fn mail(options: &Options, notes: &mut Vec<String>) -> (Vec<String>, Vec<String>) {
    let (mut events, mut dropped) = (Vec::new(), Vec::new());
    for word in options.text("mail-type").unwrap_or("none").to_uppercase().split(',') {
        match word {
            "BEGIN" | "END" | "FAIL" | "ALL" => events.push(word.to_lowercase()),
            "REQUEUE" => events.push("preempt".into()),
            "TIME_LIMIT" | "INVALID_DEPEND" => events.push("fail".into()),
            "NONE" => {}
            _ => dropped.push(word.to_string()),
        }
    }
    if !dropped.is_empty() {
        notes.push(options.about(&["mail-type"], format!("no mail is sent for {}", dropped.join(", "))));
    }
    // In Slurm, --mail-user alone asks for nothing.
    let listed = options.text("mail-user").filter(|_| !events.is_empty());
    let mut addresses: Vec<String> = listed.iter().flat_map(|list| list.split(',')).map(Into::into).collect();
    if addresses.len() > limits::RECIPIENTS || !addresses.iter().all(|address| is_plain_address(address)) {
        let problem = "this is not up to four plain addresses, so any mail goes to your own";
        notes.push(options.about(&["mail-user"], problem));
        addresses.clear();
    }
    (events, addresses)
}

/// A call without its request, program and environment.
pub async fn call(
    client: &Client,
    options: &Options,
    notes: &mut Vec<String>,
) -> Result<api::SubmitJobRequest, Error> {
    let array = options.text("array").map(|text| parse_array(&text.replace(['[', ']'], ""))).transpose();
    let bad_array = |invalid| failed("Invalid job array specification", options.about(&["array"], invalid));
    let (array, mut array_throttle) = array.map_err(bad_array)?.unwrap_or_default();
    let after = options.text("dependency").filter(|text| !["", "0"].contains(text));
    let after = after.map(|text| After::parse(text, "any")).transpose();
    let after = after.map_err(|invalid| failed(BAD_DEPENDENCY, options.about(&["dependency"], invalid)))?;
    let after = after.unwrap_or_default();
    // The members of an array have one name.
    if !array.is_empty() && after.is_singleton() {
        array_throttle = Some(1);
    }
    if options.text("kill-on-invalid-dep").is_some_and(|word| word.eq_ignore_ascii_case("no")) {
        let what = "a job whose dependency can never be met is cancelled, and does not wait for ever";
        notes.push(options.about(&["kill-on-invalid-dep"], what));
    }
    let (notify, notify_to) = mail(options, notes);
    Ok(api::SubmitJobRequest {
        array,
        array_throttle,
        after_any_one: after.needs_one,
        after: client.dependencies(&after).await?,
        // Slurm requeues a job that is preempted or loses a node, and never one that fails.
        retries: Some(0),
        no_requeue: options
            .last_of(&["requeue", "no-requeue"])
            .is_some_and(|it| it.spec.name == "no-requeue"),
        hold: options.has("hold"),
        begin_unix_ms: options.text("begin").and_then(values::moment),
        notify,
        notify_to,
        login: Some(Account::own().name),
        ..api::SubmitJobRequest::default()
    })
}
