//! What holds only at some times: windows and reservations.

use super::values::{
    change_to, class_name, exact_name, named, named_to, names, names_to, priority, quota, quota_to,
    user_name, weight,
};
use std::collections::BTreeSet;

use crate::model::{Invalid, Name, QueueChange, Reservation, Window, host_list, limits};
use crate::wire::changes::LAST_UNIX_MS;
use crate::wire::fleet::label_key;
use crate::wire::{api, within};

pub(super) const DAY_MINUTES: u16 = 24 * 60;
const EVERY_DAY: u8 = 0x7f;

pub(super) fn window_from(at: &str, sent: &api::Window) -> Result<Window, Invalid> {
    let field = |key| format!("{at}.{key}");
    let add = |days: u8, &day: &u32| within(&field("days"), day, 1, 7).map(|day| days | 1 << (day - 1));
    let minute = |key, minute, most: u16| within(&field(key), minute, 0, most.into()).map(|it| it as u16);
    Ok(Window {
        days: if sent.days.is_empty() { EVERY_DAY } else { sent.days.iter().try_fold(0, add)? },
        from: minute("from", sent.from_minute, DAY_MINUTES - 1)?,
        to: minute("to", sent.to_minute.unwrap_or(DAY_MINUTES.into()), DAY_MINUTES)?,
        queues: named((&field("queues"), limits::QUEUES), &sent.queues, exact_name, |at, _, change| {
            change_from(at, change)
        })?,
        classes: named(
            (&field("classes"), limits::CLASSES),
            &sent.class_priorities,
            class_name,
            |at, _, &value| priority(&format!("{at}.priority"), value),
        )?,
    })
}

fn change_from(at: &str, sent: &api::QueueChange) -> Result<QueueChange, Invalid> {
    let field = |key| format!("{at}.{key}");
    let replaced = |key, sent: Option<&api::Quota>| sent.map(|_| quota(&field(key), sent)).transpose();
    Ok(QueueChange {
        priority: sent.priority.map(|value| priority(&field("priority"), value)).transpose()?,
        weight: sent.weight.map(|value| weight(&field("weight"), value)).transpose()?,
        guarantee: replaced("guarantee", sent.guarantee.as_ref())?,
        limit: replaced("limit", sent.limit.as_ref())?,
    })
}

/// A node's name, `*`, or a label with its key spelled as nodes have it.
fn node_entry(field: &str, text: &str) -> Result<Name, Invalid> {
    let Some((key, value)) = text.split_once('=') else { return exact_name(field, text) };
    exact_name(field, &format!("{}={}", label_key(field, key)?, exact_name(field, value)?))
}

/// The same for each entry of a list, where a host list stands for its nodes.
pub(super) fn node_entries(field: &str, sent: &[String]) -> Result<BTreeSet<Name>, Invalid> {
    let mut entries = Vec::new();
    for entry in sent {
        let most = limits::POLICY_LIST.saturating_sub(entries.len());
        match entry.contains('=') {
            true => entries.push(entry.clone()),
            false => entries.extend(host_list::name_or_list(field, entry, most)?),
        }
    }
    names(field, &entries, node_entry)
}

pub(super) fn reservation_from(at: &str, sent: &api::Reservation) -> Result<Reservation, Invalid> {
    let field = |key| format!("{at}.{key}");
    let date = |key, unix_ms: Option<u64>| match unix_ms {
        None => Err(Invalid::new(at, format!("has no {key}; add {key} = \"2027-01-11 09:00\""))),
        Some(LAST_UNIX_MS..) => Err(Invalid::new(&field(key), "must be before the year 9000")),
        Some(unix_ms) => Ok(unix_ms),
    };
    let it = Reservation {
        start_unix_ms: date("start", sent.start_unix_ms)?,
        end_unix_ms: date("end", sent.end_unix_ms)?,
        nodes: node_entries(&field("nodes"), &sent.nodes)?,
        users: names(&field("users"), &sent.users, user_name)?,
        queue: sent.queue.as_deref().map(|name| exact_name(&field("queue"), name)).transpose()?,
        gpus: quota(&field("gpus"), sent.gpus.as_ref())?,
    };
    if it.end_unix_ms <= it.start_unix_ms {
        Err(Invalid::new(&field("end"), "must be after the start"))
    } else if it.nodes.is_empty() && it.gpus.entries().all(|(_, gpus)| gpus.0 == 0) {
        Err(Invalid::new(at, "reserves nothing; give it nodes, or gpus and a queue"))
    } else if !it.gpus.is_empty() && it.queue.is_none() {
        Err(Invalid::new(&field("gpus"), "adds to a queue's guarantee; name the queue"))
    } else if it.nodes.is_empty() && !it.users.is_empty() {
        Err(Invalid::new(&field("users"), "says who may use the reserved nodes; add nodes, or remove it"))
    } else {
        Ok(it)
    }
}

pub(super) fn window_to(window: &Window) -> api::Window {
    let change = |change: &QueueChange| api::QueueChange {
        priority: change.priority,
        weight: change.weight,
        guarantee: change_to(change.guarantee.as_ref()),
        limit: change_to(change.limit.as_ref()),
    };
    api::Window {
        days: (1..=7).filter(|day| window.days >> (day - 1) & 1 == 1).collect(),
        from_minute: window.from.into(),
        to_minute: Some(window.to.into()),
        queues: named_to(&window.queues, change),
        class_priorities: named_to(&window.classes, |&priority| priority),
    }
}

pub(super) fn reservation_to(reservation: &Reservation) -> api::Reservation {
    api::Reservation {
        start_unix_ms: Some(reservation.start_unix_ms),
        end_unix_ms: Some(reservation.end_unix_ms),
        nodes: names_to(&reservation.nodes),
        users: names_to(&reservation.users),
        queue: reservation.queue.as_ref().map(ToString::to_string),
        gpus: quota_to(&reservation.gpus),
    }
}
