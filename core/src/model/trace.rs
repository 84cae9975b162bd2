//! What a cluster was asked to do and what broke meanwhile, for the simulator to replay.

use std::collections::BTreeMap;

use super::{Name, Priority, Shape, Span, Time, UserName};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// In the order of their submission. If the file has dates, the first is at time zero.
    pub jobs: Vec<TracedJob>,
    /// The wall time of time zero, if the file has dates.
    pub start_unix_ms: Option<u64>,
    /// How many rows are no job to replay, by what they are instead.
    pub skipped: BTreeMap<&'static str, usize>,
    /// How many jobs have GPUs that do not divide among their nodes, and so ask for more here.
    pub rounded_up: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TracedJob {
    pub name: Name,
    pub user: UserName,
    pub submit: Time,
    /// The work that it has to do. No scheduler sees this.
    pub run: Span,
    pub shape: Shape,
    pub priority: Priority,
    pub time_limit: Option<Span>,
    pub queue: Option<Name>,
    pub class: Option<Name>,
}

/// A time for which a node is down. It may have no length, and may overlap another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outage {
    /// The node's position in the fleet.
    pub node: usize,
    pub from: Time,
    pub until: Time,
}

/// How a job meets a fault of one of its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKind {
    /// Its processes live on, and make no progress.
    Hang,
    /// One of its processes exits with an error.
    Crash,
    /// The node's agent finds a GPU unhealthy.
    Sick,
    /// The node goes silent.
    Lost,
}

impl FaultKind {
    pub const ALL: [FaultKind; 4] = [FaultKind::Hang, FaultKind::Crash, FaultKind::Sick, FaultKind::Lost];

    pub fn as_str(self) -> &'static str {
        ["hang", "crash", "sick", "lost"][self as usize]
    }
}

/// The faults that some fleet has had.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FaultLog {
    /// How many servers that fleet had. An outage's `node` is one of them.
    pub servers: usize,
    /// From time zero to the last event.
    pub length: Span,
    pub faults: Vec<(Outage, FaultKind)>,
}
