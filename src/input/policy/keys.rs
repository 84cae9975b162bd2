//! Every key of a policy file, once. Reading a file, the list of known keys in an error, `policy show`, its JSON
//! and the changes that `policy apply` prints all follow from these tables.

use jiff::tz::TimeZone;

use super::kinds::*;
use crate::model::{Name, limits};
use crate::wire::{api, class_name, exact_name};

/// Each row is a key, the field that it sets, and the kind of its value.
macro_rules! keys {
    ($table:ty: $($name:literal => $($field:ident).+: $kind:expr,)*) => {
        vec![$(Key::<$table>::new($name, |table| &table.$($field).+, |table| &mut table.$($field).+, $kind)),*]
    };
}

/// A policy's messages side by side, since the tables of a file do not nest as the messages do.
#[derive(Default)]
pub struct File {
    policy: api::Policy,
    sharing: api::Sharing,
    devices: api::DevicePolicy,
    health: api::HealthPolicy,
    history: api::Retention,
    recovery: api::RecoveryPolicy,
    allowance: api::Allowance,
    users: Named<User>,
}

#[derive(Default)]
struct User {
    limits: api::UserLimits,
    allowance: api::Allowance,
}

macro_rules! allowance_keys {
    ($table:ty) => {
        keys! { $table:
            "max_queued" => allowance.max_queued: absent_or(whole(0, limits::ALLOWANCE)),
            "max_calls" => allowance.max_calls: absent_or(whole(1, limits::ALLOWANCE)),
            "max_watchers" => allowance.max_watchers: absent_or(whole(0, limits::ALLOWANCE)),
            "max_leases" => allowance.max_leases: absent_or(whole(0, limits::ALLOWANCE)),
            "max_distinct_requests" => allowance.max_distinct_requests: absent_or(whole(1, limits::ALLOWANCE)),
            "max_submitted_mib" => allowance.max_submitted_mib: absent_or(whole(1, limits::ALLOWANCE)),
        }
    };
}

/// Dates without an offset are in `zone`.
pub fn file(zone: &TimeZone) -> Vec<Key<File>> {
    let settings = keys! { File:
        "default_grace" => policy.default_grace_ms: optional(grace()),
        "max_grace" => policy.max_grace_ms: optional(grace()),
        "max_priority" => policy.max_priority: optional(whole(0, limits::PRIORITY)),
        "priority_over_others" => policy.priority_over_others: switch(),
        "max_share" => policy.max_share: optional(share()),
        "max_gpus" => policy.max_gpus: absent_or(number()),
        "spread" => policy.spread: switch(),
        "time_zone" => sharing.time_zone: optional(text()),
        "fair_share" => sharing.fair_share: optional(switch()),
        "half_life" => sharing.half_life_ms: optional(duration()),
        "ageing" => sharing.ageing_ms: optional(duration()),
        "min_run" => sharing.min_run_ms: optional(duration()),
        "max_preemptions" => sharing.max_preemptions: optional(whole(0, u32::MAX)),
        "gather_depth" => sharing.gather_depth: optional(whole(0, limits::GATHER_DEPTH)),
        "favor_short" => sharing.favor_short: optional(switch()),
        "backfill_slack" => sharing.backfill_slack_ms: optional(duration()),
        "lend_gathered" => sharing.lend_gathered: switch(),
        "defragment" => sharing.defragment: switch(),
        "cpus_per_gpu" => sharing.cpu_milli_per_gpu: optional(cpus()),
        "topology" => sharing.topology: optional(topology()),
    };
    let tables = keys! { File:
        "users" => users: named("user", Name::parse, table(user())),
        "queues" => sharing.queues: named("queue", exact_name, table(queue())),
        "classes" => sharing.classes: named("class", class_name, table(class())),
        "windows" => sharing.windows: named("window", exact_name, table(window())),
        "reservations" => sharing.reservations: named("reservation", exact_name, table(reservation(zone))),
        "spares" => recovery.pools: named("pool", exact_name, table(spare_pool())),
        "gpus" => devices.rules: array_of(table(gpu_rule())),
    };
    let sections = [
        Key::section("idle", idle()),
        Key::section("health", health()),
        Key::section("recovery", recovery()),
        Key::section("history", history()),
    ];
    settings.into_iter().chain(allowance_keys!(File)).chain(tables).chain(sections).collect()
}

fn user() -> Vec<Key<User>> {
    let own = keys! { User:
        "max_priority" => limits.max_priority: optional(whole(0, limits::PRIORITY)),
        "priority_over_others" => limits.priority_over_others: optional(switch()),
        "max_share" => limits.max_share: optional(share()),
        "max_gpus" => limits.max_gpus: absent_or(number()),
        "spread" => limits.spread: optional(switch()),
    };
    own.into_iter().chain(allowance_keys!(User)).collect()
}

fn queue() -> Vec<Key<api::Queue>> {
    keys! { api::Queue:
        "parent" => parent: optional(text()),
        "weight" => weight: optional(whole(1, limits::WEIGHT)),
        "guarantee" => guarantee: optional(quota()),
        "limit" => limit: optional(quota()),
        "members" => members: unless_default(list()),
        "admins" => admins: unless_default(list()),
        "budget" => budget_gpu_hours: optional(number()),
        "period" => period: optional(text()),
        "priority" => priority: unless_default(priority()),
        "nodes" => nodes: unless_default(list()),
        "default_time" => default_time_ms: optional(time_limit()),
        "max_time" => max_time_ms: optional(time_limit()),
    }
}

fn class() -> Vec<Key<api::Class>> {
    keys! { api::Class:
        "priority" => priority: optional(priority()),
        "preemptible" => preemptible: optional(switch()),
        "grace" => grace_ms: optional(zero_if_none(grace())),
        "time_limit" => time_limit_ms: optional(zero_if_none(time_limit())),
        "members" => members: unless_default(list()),
        "reserve" => reserve: optional(quota()),
        "lend" => lend: optional(switch()),
        "lend_grace" => lend_grace_ms: optional(grace()),
    }
}

fn window() -> Vec<Key<api::Window>> {
    let queue_change = keys! { api::QueueChange:
        "priority" => priority: optional(priority()),
        "weight" => weight: optional(whole(1, limits::WEIGHT)),
        "guarantee" => guarantee: optional(quota()),
        "limit" => limit: optional(quota()),
    };
    keys! { api::Window:
        "days" => days: unless_default(days()),
        "from" => from_minute: time_of_day(),
        "to" => to_minute: optional(time_of_day()),
        "queues" => queues: named("queue", exact_name, table(queue_change)),
        "classes" => class_priorities: named("class", class_name, only_priority()),
    }
}

fn reservation(zone: &TimeZone) -> Vec<Key<api::Reservation>> {
    keys! { api::Reservation:
        "start" => start_unix_ms: optional(instant(zone)),
        "end" => end_unix_ms: optional(instant(zone)),
        "nodes" => nodes: unless_default(list()),
        "users" => users: unless_default(list()),
        "queue" => queue: optional(text()),
        "gpus" => gpus: optional(quota()),
    }
}

fn gpu_rule() -> Vec<Key<api::GpuRule>> {
    keys! { api::GpuRule:
        "nodes" => nodes: unless_default(filter()),
        "models" => models: unless_default(filter()),
        "mode" => mode: optional(text()),
        "max_jobs" => max_jobs: optional(whole(1, u32::MAX)),
        "on_demand" => on_demand: unless_default(switch()),
    }
}

fn idle() -> Vec<Key<File>> {
    keys! { File:
        "after" => devices.idle_after_ms: unset_if_none(duration()),
        "utilization" => devices.idle_utilization: optional(part()),
    }
}

fn health() -> Vec<Key<File>> {
    keys! { File:
        "max_out" => health.max_out: optional(part()),
        "max_outside" => devices.max_outside: optional(part()),
        "hold" => health.hold_ms: optional(duration()),
        "reset" => health.reset: optional(switch()),
        "black_hole_jobs" => health.black_hole_jobs: optional(whole(0, u32::MAX)),
        "black_hole_hold" => health.black_hole_hold_ms: optional(duration()),
        "quick" => health.quick_ms: optional(duration()),
        "avoid" => health.avoid_ms: optional(duration()),
        "xid" => health.xid: xid_actions(),
    }
}

fn recovery() -> Vec<Key<File>> {
    keys! { File:
        "hold" => recovery.hold_ms: optional(duration()),
        "quiet_after" => recovery.quiet_after_ms: optional(zero_if_none(duration())),
        "spare_grace" => recovery.spare_grace_ms: optional(duration()),
        "max_spares" => recovery.max_spares: optional(part()),
    }
}

fn spare_pool() -> Vec<Key<api::SparePool>> {
    keys! { api::SparePool:
        "size" => size: optional(whole(1, limits::SPARES)),
        "nodes" => nodes: unless_default(filter()),
        "queue" => queue: optional(text()),
    }
}

fn history() -> Vec<Key<File>> {
    keys! { File:
        "keep" => history.keep_ms: optional(duration()),
        "max_jobs" => history.max_jobs: optional(whole(0, limits::MOST_HISTORY_JOBS)),
        "keep_audit" => history.keep_audit_ms: optional(duration()),
        "requeue_for" => history.requeue_for_ms: optional(duration()),
    }
}

fn if_set<T: Default + PartialEq>(message: T) -> Option<T> {
    (message != T::default()).then_some(message)
}

impl From<File> for api::Policy {
    fn from(file: File) -> api::Policy {
        let user = |(user, User { limits, allowance })| api::UserLimits {
            user,
            allowance: if_set(allowance),
            ..limits
        };
        api::Policy {
            users: file.users.into_iter().map(user).collect(),
            sharing: Some(file.sharing),
            devices: Some(api::DevicePolicy { health: if_set(file.health), ..file.devices }),
            allowance: if_set(file.allowance),
            history: if_set(file.history),
            recovery: if_set(file.recovery),
            ..file.policy
        }
    }
}

impl From<api::Policy> for File {
    fn from(mut policy: api::Policy) -> File {
        let user = |limits: api::UserLimits| {
            (limits.user.clone(), User { allowance: limits.allowance.unwrap_or_default(), limits })
        };
        let mut devices = policy.devices.take().unwrap_or_default();
        File {
            users: policy.users.drain(..).map(user).collect(),
            sharing: policy.sharing.take().unwrap_or_default(),
            health: devices.health.take().unwrap_or_default(),
            history: policy.history.unwrap_or_default(),
            recovery: policy.recovery.take().unwrap_or_default(),
            allowance: policy.allowance.unwrap_or_default(),
            devices,
            policy,
        }
    }
}
