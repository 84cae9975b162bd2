//! `show`: one job or lease, or the sum of an array.

use std::io;

use super::{arrays, history, recovery, select, submit};
use crate::cli::args::Global;
use crate::cli::failure::Outcome;
use crate::cli::json;
use crate::cli::output::{self, or_blank};
use crate::input::JobId;
use crate::model::{Mib, Span, count};
use crate::wire::api::{self, Lease};

pub async fn show(global: &Global, id: JobId) -> Outcome {
    let client = global.client()?;
    let lease = match async { Ok(client.lease(submit::resolve(&client, id).await?).await?) }.await {
        Ok(lease) => lease,
        Err(failure) => history::find(&client, id, failure).await?,
    };
    match id.index.is_none() && select::array_of(&lease) == Some(lease.id) {
        true => arrays::show(global, &client, &lease).await,
        false => print(global, &lease),
    }
}

pub fn status(lease: &Lease) -> String {
    lease.status().word()
        + match (lease.quiet, lease.idle) {
            (true, true) => " (quiet, idle)",
            (true, false) => " (quiet)",
            (false, true) => " (idle)",
            (false, false) => "",
        }
}

/// "sim-1/0,1", "sim-1/2 (0.5, MPS)", "sim-1/3 (MIG 1g.10gb)", "sim-1/0 and 3 more nodes".
pub fn place(lease: &Lease) -> String {
    let Some(first) = lease.slices.first() else { return String::new() };
    let indexes: Vec<_> = first.devices.iter().map(|device| device.index.to_string()).collect();
    let mut text = [first.node.clone(), indexes.join(",")].join(if indexes.is_empty() { "" } else { "/" });
    text += &match first.devices.first() {
        Some(api::Device { mig: Some(instance), .. }) => format!(" (MIG {})", instance.profile),
        Some(part) if part.mps => format!(" ({}, MPS)", part.fraction),
        Some(part) if part.fraction < 1.0 => format!(" ({})", part.fraction),
        _ => String::new(),
    };
    if lease.slices.len() > 1 {
        text += &format!(" and {}", count(lease.slices.len() - 1, "more node"));
    }
    text + label(lease)
}

fn label(lease: &Lease) -> &'static str {
    if lease.simulated { " (simulated)" } else { "" }
}

fn priority(lease: &Lease, request: &api::Request) -> String {
    let asked = request.signed_priority();
    match lease.effective_priority {
        effective if effective == i64::from(request.priority) || lease.queue.is_empty() => asked.to_string(),
        effective => format!("{asked} ({effective} against other users, with its class and queue)"),
    }
}

pub fn print(global: &Global, lease: &Lease) -> Outcome {
    global.print(json::lease(lease), || describe(lease))
}

fn describe(lease: &Lease) -> io::Result<()> {
    let request = lease.request.clone().unwrap_or_default();
    let span = |ms: Option<u64>| or_blank(ms.map(Span::millis));
    let asked = crate::wire::request_from(&request).map(|request| request.shape.to_string());
    let mut rows = vec![
        (lease.noun(), lease.id.to_string()),
        ("name", request.name().into()),
        ("user", lease.user.clone()),
        ("status", status(lease)),
        ("outcome", or_blank(lease.outcome().word())),
        ("reason", lease.reason().into()),
        ("submitted", output::when(lease.submitted_unix_ms)),
        ("started", or_blank(lease.started_unix_ms.map(output::when))),
        ("ended", or_blank(lease.ended_unix_ms.map(output::when))),
        (
            "elapsed",
            or_blank(lease.run_ms.map(|ms| {
                format!(
                    "{}{}",
                    output::elapsed(ms),
                    if lease.attempt > 1 { ", with earlier attempts" } else { "" }
                )
            })),
        ),
        ("time limit", span(request.time_limit_ms)),
        ("time left", or_blank(lease.time_left_ms.map(output::elapsed))),
        ("asked for", asked.unwrap_or_default()),
        ("queue", lease.queue().into()),
        ("class", request.class().into()),
        ("project", request.project().into()),
        ("priority", priority(lease, &request)),
        ("token", or_blank(lease.token)),
    ];
    rows.extend(
        lease
            .slices
            .iter()
            .filter(|slice| slice.devices.is_empty())
            .map(|slice| ("node", slice.node.clone())),
    );
    rows.extend(lease.devices().map(|(node, device)| {
        let how = match &device.mig {
            Some(instance) => format!("  MIG {} {}", instance.profile, instance.uuid()),
            None => or_blank(device.mps.then_some("  under MPS")),
        };
        let (index, uuid, memory) = (device.index, &device.uuid, Mib(device.memory_mib));
        ("gpu", format!("{node}/{index}  {uuid}  {memory}{}{}", how.trim_end(), label(lease)))
    }));
    rows.extend(lease.slices.iter().filter(|slice| slice.cpu_milli + slice.memory_mib > 0).map(|slice| {
        let (cpus, memory) = (crate::model::MilliCpus(slice.cpu_milli), Mib(slice.memory_mib));
        ("charged", format!("{}  {}, {memory} of memory", slice.node, crate::model::count(cpus, "CPU")))
    }));
    rows.extend([
        ("GPU-hours", or_blank(lease.gpu_hours.map(output::amount).filter(|_| lease.job.is_some()))),
        ("expires in", span(lease.expires_in_ms)),
        ("grace", span(request.grace_ms)),
        ("rely on it for", span(lease.rely_for_ms)),
    ]);
    rows.extend(lease.job.iter().flat_map(|job| job_rows(lease, job)));
    output::fields(rows)
}

fn job_rows(lease: &Lease, job: &api::Job) -> Vec<(&'static str, String)> {
    let mut rows = vec![
        ("command", job.command().into()),
        ("directory", job.directory().into()),
        ("runs as", job.run_as.clone()),
        ("array", or_blank(job.array.map(|id| format!("{id}, index {}", job.array_index())))),
        (
            "before requeue",
            or_blank(job.earlier_gpu_hours.map(|hours| format!("{} GPU-hours", output::amount(hours)))),
        ),
        ("begins", or_blank(job.begin_unix_ms.map(output::when))),
        ("requeue until", or_blank(job.requeue_until_unix_ms.map(output::when))),
        ("attempt", or_blank(Some(lease.attempt).filter(|&attempt| attempt > 0))),
        (
            "retries",
            or_blank((job.retries > 0).then(|| format!("{} of {} used", job.retries_used, job.retries))),
        ),
        (
            "continued",
            or_blank(
                (job.continuations > 0)
                    .then(|| format!("{} of {}", job.continuations_used, count(job.continuations, "time"))),
            ),
        ),
        ("preempted", or_blank((job.preemptions > 0).then(|| count(job.preemptions, "time")))),
        ("on lost", job.on_lost().word().into()),
        ("notify", job.notify.join(", ")),
        ("notify to", job.notify_to.join(", ")),
        ("exit code", or_blank(job.exit_code)),
        ("checkpointed", or_blank(job.checkpointed_unix_ms.map(output::when))),
        ("gpu use", or_blank(job.gpu_utilization.map(|part| format!("{:.0}%", part * 100.0)))),
        ("gpu memory", or_blank(job.gpu_memory_used_mib.map(Mib))),
    ];
    rows.extend(job.used.iter().flat_map(|used| used_rows(lease, used)));
    let earlier = job.past.iter().filter(|it| it.number < lease.attempt || lease.token.is_none());
    rows.extend(
        earlier.map(|it| ("earlier", format!("attempt {} on {}: {}", it.number, it.nodes[0], it.reason))),
    );
    rows.extend(recovery::rows(lease, job));
    rows
}

/// Each figure beside what the job had. That is known only of the attempt that it has, or has ended with.
fn used_rows(lease: &Lease, used: &api::Used) -> [(&'static str, String); 4] {
    let most =
        |amount: &dyn Fn(&api::Slice) -> u64| lease.slices.iter().map(amount).max().filter(|&most| most > 0);
    let beside = |used: u64, had: Option<u64>| {
        format!("{} at most{}", Mib(used), or_blank(had.map(|had| format!(", of {}", Mib(had)))))
    };
    let gpu_memory = most(&|slice| slice.devices.iter().map(|device| device.memory_mib).sum());
    let cpu = |seconds: f64| {
        let had = crate::model::MilliCpus(lease.slices.iter().map(|slice| slice.cpu_milli).sum());
        let run_ms = lease.run_ms.filter(|&ms| ms > 0 && lease.outcome().word().is_some() && had.0 > 0);
        let mean = run_ms.map(|ms| {
            format!(": {} of {} on average", output::amount(seconds * 1e3 / ms as f64), count(had, "CPU"))
        });
        format!("{}{}", output::elapsed((seconds * 1e3) as u64), or_blank(mean))
    };
    [
        (
            "used memory",
            or_blank(used.max_memory_mib.map(|mib| beside(mib, most(&|slice| slice.memory_mib)))),
        ),
        ("used CPU time", or_blank(used.cpu_seconds.map(cpu))),
        ("used GPU memory", or_blank(used.max_gpu_memory_mib.map(|mib| beside(mib, gpu_memory)))),
        (
            "used GPU time",
            or_blank(used.mean_gpu_utilization.map(|part| format!("{:.0}% on average", part * 100.0))),
        ),
    ]
}
