//! Simulates one large training job under faults, on a fleet that other users keep busy.
//!
//! The real ledger and scheduler decide when the job gets notice, what it keeps, which node replaces a
//! failed one and whether it runs again. `engine` plays the agents and the job, `others` the other users,
//! and `training` has the job's own arithmetic. `docs/simulator.md` says what is assumed.

mod advice;
mod engine;
mod faults;
mod others;
mod training;

pub use advice::{advised_interval, advised_spares, try_intervals};
pub use faults::{Fault, FaultSource, Rate};
pub use training::{Times, Training};

use crate::model::{Node, Span, Stall, Time, Timeline};

/// All that the runs of one comparison have in common, but for their faults.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// All are alike. The job takes the whole of `job_nodes` of them.
    pub fleet: Vec<Node>,
    pub job_nodes: u32,
    pub duration: Span,
    pub training: Training,
    pub stall: Stall,
    pub spares: u32,
    pub retries: u32,
    pub grace: Span,
    pub ttl: Span,
    /// After this long, a job that nobody watches ends its hang by itself, with a crash.
    pub hang_timeout: Span,
    /// Whether the job has a higher priority than the other users' jobs.
    pub preempts: bool,
    /// The mean run time of those jobs.
    pub others_run: Span,
}

/// How the job gets going again after a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// Every fault is known at once and a sound node is there at once. Only loading and redone work are left.
    Limit,
    /// It keeps its sound nodes, and has spares.
    InPlace,
    /// Its hangs are found by `--stall`, but it gives up all its nodes, and queues.
    Requeue,
    /// The same, and its hangs last until its own timeout.
    RequeueUnwatched,
}

impl Recovery {
    pub const ALL: [Recovery; 4] =
        [Recovery::Limit, Recovery::InPlace, Recovery::Requeue, Recovery::RequeueUnwatched];

    pub fn as_str(self) -> &'static str {
        ["limit", "in_place", "requeue", "requeue_unwatched"][self as usize]
    }
}

/// What happened in one run.
#[derive(Debug, Default, PartialEq)]
pub struct Run {
    /// By the simulator's own count. They add up to the scenario's duration.
    pub times: Times,
    /// By the ledger's count. The limit has no ledger.
    pub timeline: Option<Timeline>,
    /// The attempts that a fault has ended.
    pub interruptions: u32,
    /// How often the job lost its nodes to the queue.
    pub requeues: u32,
    /// When it failed for good, having used up its retries. The time from then on counts as waiting.
    pub failed_at: Option<Time>,
    /// The part of the GPU time outside the job's own nodes that other users held.
    pub others_busy: f64,
    /// How often their jobs were sent away for this one.
    pub others_preempted: u32,
}

impl Scenario {
    /// Of the whole fleet, in the order of their times.
    pub fn faults(&self, source: &FaultSource, seed: u64) -> Vec<Fault> {
        source.draw(self.fleet.len(), self.duration, seed)
    }

    /// Whether the fault comes to one of the job's nodes.
    pub fn is_hit_by(&self, fault: &Fault) -> bool {
        fault.place < self.job_nodes as usize
    }

    /// `seed` decides the other users' jobs. An error is a fault of the scheduler, or a job that it refuses.
    pub fn run(&self, recovery: Recovery, faults: &[Fault], seed: u64) -> Result<Run, String> {
        match recovery {
            Recovery::Limit => Ok(self.limit(self.training, faults)),
            _ => engine::Engine::new(self, recovery, faults, seed)?.run(),
        }
    }

    /// The run under [`Recovery::Limit`] of a job that trains as `training` says.
    pub fn limit(&self, training: Training, faults: &[Fault]) -> Run {
        let (mut run, mut start) = (Run::default(), Time(0));
        for fault in faults.iter().filter(|fault| self.is_hit_by(fault)) {
            training.count_lost_attempt(&mut run.times, fault.at - start);
            run.interruptions += 1;
            start = fault.at;
        }
        training.count_last_attempt(&mut run.times, Time(0) + self.duration - start);
        run
    }
}
