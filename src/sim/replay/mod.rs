//! Replays a trace through the real ledger and scheduler, or through a baseline, in simulated time.
//!
//! Left out: the time to start a job or to write a checkpoint, and any effect of its place on its speed.

mod audit;
mod baseline;
pub(super) mod cluster;
mod engine;
mod figures;
mod time_limits;

pub use audit::Audit;
pub use baseline::Baseline;
pub use figures::{Errors, Figures, SIZES, Waits};
pub use time_limits::TimeLimits;

use crate::model::{Name, Node, NodeName, Outage, Policy, Ppm, Span, Time, TracedJob};

/// All that the runs of one comparison have in common.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// In the order of their submission.
    pub jobs: &'a [TracedJob],
    pub nodes: &'a [Node],
    pub outages: &'a [Outage],
    /// A job saves its work each time that it has run for this long. Not zero.
    pub checkpoint: Span,
    pub start_unix_ms: u64,
    pub time_limits: TimeLimits,
}

/// What happened in one run.
#[derive(Debug, Default, PartialEq)]
pub struct Run {
    /// In the order of the trace.
    pub jobs: Vec<Record>,
    /// In the order in which they ended.
    pub stints: Vec<Stint>,
    /// When the last job came or went.
    pub end: Time,
}

/// What became of one job.
#[derive(Debug, PartialEq)]
pub struct Record {
    pub fate: Fate,
    pub queue: Name,
    /// All its time in the queue.
    pub wait: Span,
    pub first_start: Option<Time>,
    /// If it did not start at once: what the scheduler then said of its start, which may be nothing.
    pub estimate: Option<Option<Time>>,
    /// What it would have said from time limits alone.
    pub estimate_by_limits: Option<Option<Time>>,
}

#[derive(Debug, PartialEq)]
pub enum Fate {
    Completed,
    TimedOut,
    Refused(String),
    /// The run was given up before the job had ended.
    Stuck,
}

/// One attempt of a job.
#[derive(Debug, PartialEq)]
pub struct Stint {
    /// The job's position in the trace.
    pub job: usize,
    pub attempt: u32,
    pub start: Time,
    pub end: Time,
    pub nodes: Vec<NodeName>,
    pub gpus: Ppm,
    pub why: Why,
    /// The part of it that has to be done again.
    pub lost: Span,
}

/// Why an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Why {
    Completed,
    TimedOut,
    Preempted,
    NodeDown,
    /// The run was given up.
    Unfinished,
}

impl Why {
    pub fn as_str(self) -> &'static str {
        match self {
            Why::Completed => "completed",
            Why::TimedOut => "timed_out",
            Why::Preempted => "preempted",
            Why::NodeDown => "node_down",
            Why::Unfinished => "unfinished",
        }
    }
}

/// Runs our scheduler under `policy`, or else `baseline`, which takes only the names of the queues
/// and the grace from it. An error is a fault of the scheduler, or a fleet that the ledger refuses.
pub fn run(setup: Setup<'_>, policy: &Policy, baseline: Option<Baseline>) -> Result<Run, String> {
    engine::Engine::new(setup, policy, baseline)?.run()
}
