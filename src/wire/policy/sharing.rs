//! Queues and classes, and the settings that go with them. An error's field is its path in the file.

use super::times::{node_entries, reservation_from, reservation_to, window_from, window_to};
use super::values::{
    at_most, class_name, exact_name, named, named_to, names, names_to, priority, quota, quota_to, user_name,
    weight,
};
use crate::calendar;
use crate::model::{Budget, Class, GpuTime, Invalid, MilliCpus, Name, Period, Queue, Sharing, Span, limits};
use crate::wire::fleet::label_key;
use crate::wire::request::time_limit;
use crate::wire::{api, term, within};

pub(super) fn sharing_from(sent: &api::Sharing, max_grace: Span) -> Result<Sharing, Invalid> {
    let usual = Sharing::default();
    let usual_slack = usual.slack();
    let span = |field, ms: Option<u64>, least, usual| {
        within(field, ms.map_or(usual, Span::millis), Span::millis(least), limits::MAX_TERM)
    };
    let cpus = |milli| within("cpus_per_gpu", MilliCpus(milli), MilliCpus(0), limits::NODE_CPUS);
    let sharing = Sharing {
        time_zone: sent.time_zone.as_deref().map_or(Ok(usual.time_zone), zone_name)?,
        fair_share: sent.fair_share,
        half_life: span("half_life", sent.half_life_ms, 1, usual.half_life)?,
        ageing: span("ageing", sent.ageing_ms, 1, usual.ageing)?,
        min_run: span("min_run", sent.min_run_ms, 0, usual.min_run)?,
        max_preemptions: sent.max_preemptions,
        gather_depth: within(
            "gather_depth",
            sent.gather_depth.unwrap_or(usual.gather_depth),
            0,
            limits::GATHER_DEPTH,
        )?,
        favor_short: sent.favor_short.unwrap_or(usual.favor_short),
        // The default is not stored, so that such a policy can be applied during an upgrade.
        backfill_slack: Some(span("backfill_slack", sent.backfill_slack_ms, 0, usual_slack)?)
            .filter(|&slack| slack != usual_slack),
        lend_gathered: sent.lend_gathered,
        defragment: sent.defragment,
        groups: None,
        cpus_per_gpu: sent.cpu_milli_per_gpu.map(cpus).transpose()?,
        topology: sent.topology.as_ref().map_or(Ok(usual.topology), topology_from)?,
        queues: named(("queues", limits::QUEUES), &sent.queues, exact_name, |at, _, it| queue_from(at, it))?,
        classes: named(("classes", limits::CLASSES), &sent.classes, class_name, |at, name, it| {
            class_from(at, Class::usual(name), it, max_grace)
        })?,
        windows: named(("windows", limits::WINDOWS), &sent.windows, exact_name, |at, _, it| {
            window_from(at, it)
        })?,
        reservations: named(
            ("reservations", limits::RESERVATIONS),
            &sent.reservations,
            exact_name,
            |at, _, it| reservation_from(at, it),
        )?,
    };
    within("the number of Unix groups", sharing.named_groups().len(), 0, limits::GROUPS)?;
    super::tree::check(&sharing).map(|()| sharing)
}

/// In the database's own spelling.
fn zone_name(text: &str) -> Result<Name, Invalid> {
    let name = exact_name("time_zone", text)?;
    Ok(calendar::system().zone(&name)?.iana_name().map_or(name, Name::from))
}

fn topology_from(sent: &api::Topology) -> Result<Vec<Name>, Invalid> {
    at_most("topology", sent.labels.len(), limits::LABELS_PER_NODE)?;
    let mut keys = Vec::new();
    for label in &sent.labels {
        let key = label_key("topology", label)?;
        if keys.contains(&key) {
            return Err(Invalid::new("topology", format!("lists {key} twice")));
        }
        keys.push(key);
    }
    Ok(keys)
}

fn queue_from(at: &str, sent: &api::Queue) -> Result<Queue, Invalid> {
    let field = |key| format!("{at}.{key}");
    let time = |key, ms: Option<u64>| ms.map(|ms| time_limit(&field(key), ms)).transpose();
    let (default_time, max_time) =
        (time("default_time", sent.default_time_ms)?, time("max_time", sent.max_time_ms)?);
    if let Some((default, most)) = default_time.zip(max_time).filter(|(default, most)| default > most) {
        return Err(Invalid::new(&field("default_time"), format!("is {default}, above max_time of {most}")));
    }
    Ok(Queue {
        nodes: Some(node_entries(&field("nodes"), &sent.nodes)?).filter(|nodes| !nodes.is_empty()),
        default_time,
        max_time,
        parent: sent.parent.as_deref().map(|name| exact_name(&field("parent"), name)).transpose()?,
        weight: weight(&field("weight"), sent.weight.unwrap_or(1))?,
        guarantee: quota(&field("guarantee"), sent.guarantee.as_ref())?,
        limit: quota(&field("limit"), sent.limit.as_ref())?,
        members: names(&field("members"), &sent.members, user_name)?,
        admins: Some(names(&field("admins"), &sent.admins, user_name)?).filter(|admins| !admins.is_empty()),
        budget: budget_from(at, sent)?,
        priority: priority(&field("priority"), sent.priority)?,
    })
}

fn budget_from(at: &str, sent: &api::Queue) -> Result<Option<Budget>, Invalid> {
    let (field, word) = (format!("{at}.period"), sent.period.as_deref().unwrap_or("month"));
    let period = Period::ALL.into_iter().find(|period| period.as_str().eq_ignore_ascii_case(word));
    let period = period.ok_or_else(|| Invalid::value(&field, word, "must be day, week or month"))?;
    let hours = match sent.budget_gpu_hours {
        Some(hours) => within(&format!("{at}.budget"), hours, 0.0, limits::BUDGET_HOURS.into())?,
        None if sent.period.is_some() => {
            return Err(Invalid::new(&field, "is that of a budget; add budget, in GPU-hours"));
        }
        None => return Ok(None),
    };
    Ok(Some(Budget { gpu_time: GpuTime((hours * 1e3).round() as u64 * (GpuTime::HOUR.0 / 1_000)), period }))
}

fn class_from(at: &str, usual: Class, sent: &api::Class, max_grace: Span) -> Result<Class, Invalid> {
    let field = |key| format!("{at}.{key}");
    let grace = match sent.grace_ms {
        None => usual.grace.map(|grace| grace.min(max_grace)),
        Some(0) => None,
        Some(ms) => Some(term(&field("grace"), ms)?),
    };
    if let Some(grace) = grace.filter(|&grace| grace > max_grace) {
        return Err(Invalid::new(&field("grace"), format!("is {grace}, above max_grace of {max_grace}")));
    }
    let time_limit = match sent.time_limit_ms {
        None => usual.time_limit,
        Some(0) => None,
        Some(ms) => Some(time_limit(&field("time_limit"), ms)?),
    };
    Ok(Class {
        priority: priority(&field("priority"), sent.priority.unwrap_or(usual.priority))?,
        is_preemptible: sent.preemptible.unwrap_or(usual.is_preemptible),
        grace,
        time_limit,
        members: names(&field("members"), &sent.members, user_name)?,
        reserve: quota(&field("reserve"), sent.reserve.as_ref())?,
        lends: sent.lend.unwrap_or(usual.lends),
        lend_grace: sent.lend_grace_ms.map(|ms| term(&field("lend_grace"), ms)).transpose()?,
    })
}

pub(super) fn sharing_to(sharing: &Sharing) -> api::Sharing {
    api::Sharing {
        queues: named_to(&sharing.queues, queue_to),
        classes: named_to(&sharing.classes, class_to),
        windows: named_to(&sharing.windows, window_to),
        reservations: named_to(&sharing.reservations, reservation_to),
        time_zone: Some(sharing.time_zone.to_string()),
        fair_share: sharing.fair_share,
        half_life_ms: Some(sharing.half_life.as_millis()),
        ageing_ms: Some(sharing.ageing.as_millis()),
        min_run_ms: Some(sharing.min_run.as_millis()),
        max_preemptions: sharing.max_preemptions,
        gather_depth: Some(sharing.gather_depth),
        favor_short: Some(sharing.favor_short),
        backfill_slack_ms: Some(sharing.slack().as_millis()),
        lend_gathered: sharing.lend_gathered,
        defragment: sharing.defragment,
        cpu_milli_per_gpu: sharing.cpus_per_gpu.map(|cpus| cpus.0),
        topology: Some(api::Topology { labels: names_to(&sharing.topology) }),
    }
}

pub fn hours(time: GpuTime) -> f64 {
    time.0 as f64 / GpuTime::HOUR.0 as f64
}

pub fn queue_to(queue: &Queue) -> api::Queue {
    api::Queue {
        parent: queue.parent.as_ref().map(ToString::to_string),
        weight: Some(queue.weight),
        guarantee: quota_to(&queue.guarantee),
        limit: quota_to(&queue.limit),
        members: names_to(&queue.members),
        admins: names_to(queue.admins.iter().flatten()),
        budget_gpu_hours: queue.budget.map(|budget| hours(budget.gpu_time)),
        period: queue.budget.map(|budget| budget.period.as_str().into()),
        priority: queue.priority,
        nodes: names_to(queue.nodes.iter().flatten()),
        default_time_ms: queue.default_time.map(Span::as_millis),
        max_time_ms: queue.max_time.map(Span::as_millis),
    }
}

fn class_to(class: &Class) -> api::Class {
    api::Class {
        priority: Some(class.priority),
        preemptible: Some(class.is_preemptible),
        grace_ms: Some(class.grace.map_or(0, Span::as_millis)),
        time_limit_ms: Some(class.time_limit.map_or(0, Span::as_millis)),
        members: names_to(&class.members),
        reserve: quota_to(&class.reserve),
        lend: Some(class.lends),
        lend_grace_ms: class.lend_grace.map(Span::as_millis),
    }
}
