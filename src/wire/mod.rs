//! Converts between the public protobuf messages and the model.
//!
//! Everything that comes in is checked here against `model::limits`, before it can reach the log.
//! The command line runs the same checks, so that bad input fails without a cluster.

mod accounts;
mod agents;
mod changes;
mod fleet;
mod grpc;
mod job_tokens;
mod jobs;
pub mod json;
mod leases;
mod maintenance;
mod mig;
mod notify;
mod output;
mod policy;
mod request;
mod snapshots;
mod steps;
pub mod streams;
mod tokens;

pub use accounts::{queue_state_to, reserve_to, usage_to};
pub use agents::activity::{activity_to, monitoring_from};
pub use agents::{
    heard_from, heard_to, identity_from, identity_of_launch, identity_to, launch_to, report_from, want_from,
    wanted_to,
};
pub use changes::{requeue_from, update_from};
pub use fleet::{hardware_from, identifier, labels_from, node_from, node_to};
pub use grpc::errors::{
    come_back_after, in_doubt, is_unapplied, never_connected, refusal_in, retry_after, root_cause,
    unavailable, unbundled,
};
pub use grpc::headers::{
    CA_HEADER, CA_REVISION_HEADER, GENERATION_HEADER, LEADER_HEADER, MEMBERS_HEADER, RECEIPT_HEADER,
    headers_from, headers_to,
};
pub use grpc::verbatim::Verbatim;
pub use job_tokens::{Bearer, JobToken};
pub use jobs::recovery::spare_to;
pub use jobs::{check_errand, check_mount, job_from, shell_quoted, used_to};
pub use leases::{
    EVENT_KINDS, LeaseMessage, event_kind, event_to, lease_to, outcome_of, renewed_to, status_of, victim_to,
    why_to,
};
pub use maintenance::{drain_from, offline_from, unit_from};
pub use notify::is_plain_address;
pub use output::{file_name, output_from};
pub use policy::{
    ANY_MODEL, Naming, Promised, class_name, exact_name, names_to, open_together, policy_from, policy_to,
};
pub use request::{ask_from, request_from, resumed_need};
pub use snapshots::{OwnerHash, RUNS_DIR, SnapshotName, with_snapshot};
pub use steps::{STEP_TASKS_PER_NODE, TASKS_PER_STEP};
pub use tokens::{
    audit_entry_to, credential_from, credential_to, hash_secret, invitation_to, login_from, secret_from,
};

use crate::model::{Invalid, Mib, MilliCpus, Ppm, Span, limits};

/// The messages and stubs of `proto/gpulease/v1`.
#[allow(missing_docs, clippy::large_enum_variant)]
pub mod api {
    tonic::include_proto!("gpulease.v1");
}

/// For gRPC reflection and the HTTP API.
pub const DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/broker.descriptor"));

/// `value`, if it is from `least` to `most`.
pub fn within<T: PartialOrd + std::fmt::Display>(
    field: &str,
    value: T,
    least: T,
    most: T,
) -> Result<T, Invalid> {
    match value >= least && value <= most {
        true => Ok(value),
        false => Err(Invalid::new(field, format!("must be from {least} to {most}, not {value}"))),
    }
}

/// A TTL or a grace.
pub fn term(field: &str, ms: u64) -> Result<Span, Invalid> {
    within(field, Span::millis(ms), limits::MIN_TERM, limits::MAX_TERM)
}

fn gpu_memory(field: &str, mib: u64) -> Result<Mib, Invalid> {
    within(field, Mib(mib), Mib(1), limits::GPU_MEMORY)
}

fn cpus(milli: u64, least: u64) -> Result<MilliCpus, Invalid> {
    within("cpus", MilliCpus(milli), MilliCpus(least), limits::NODE_CPUS)
}

fn memory(mib: u64, least: u64) -> Result<Mib, Invalid> {
    within("memory", Mib(mib), Mib(least), limits::NODE_MEMORY)
}

/// A part of one, rounded down to millionths so that three thirds fit in one.
pub fn fraction(field: &str, value: f64) -> Result<Ppm, Invalid> {
    // 0.29 is a hair under 290,000 millionths as a float.
    within(field, value, 1e-6, 1.0).map(|value| Ppm((value * 1e6 + 1e-6) as u64))
}

fn as_float(part: Ppm) -> f64 {
    part.0 as f64 / 1e6
}
