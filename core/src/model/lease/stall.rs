//! How a node tells that an attempt has stopped making progress, and what it says of that to the leader.

use minicbor::{Decode, Encode};

use crate::model::{RankEvidence, Span, limits};

/// A job's `--stall`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Stall {
    /// Without one, the limit is learned from the job's steps.
    #[n(0)]
    pub limit: Option<Span>,
    /// Replaces the usual allowance for a slow start, and for a long save.
    #[n(1)]
    pub start: Option<Span>,
}

/// What is known of the pauses between a job's steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pace {
    /// How many steps the attempt has reported on this node.
    pub steps: u64,
    /// The longest pause between two steps, in this attempt or an earlier one. Saves and freezes are left out.
    pub longest_pause: Span,
}

impl Stall {
    /// How long an attempt that has reported no step runs before it can count as hung. A save may take as long.
    pub fn allowance(&self) -> Span {
        let usual = |limit: Span| Span(limit.0.saturating_mul(limits::STALL_ALLOWANCE_FACTOR));
        self.start.or(self.limit.map(usual)).unwrap_or(limits::UNLEARNED_STALL)
    }

    /// How long the attempt may go without progress.
    pub fn limit_at(&self, pace: Pace) -> Span {
        let learned = Span(pace.longest_pause.0.saturating_mul(limits::STALL_PAUSE_FACTOR));
        let has_learned = pace.steps >= limits::STALL_LEARNING_STEPS;
        let least = if has_learned { limits::LEAST_LEARNED_STALL } else { limits::UNLEARNED_STALL };
        self.limit.unwrap_or(learned.max(least))
    }

    /// Whether an attempt has stalled on one node. Neither `age` nor `quiet` counts the time that it was frozen.
    pub fn is_exceeded(&self, age: Span, quiet: Span, pace: Pace) -> bool {
        (pace.steps > 0 || age >= self.allowance()) && quiet >= self.limit_at(pace)
    }
}

/// What one node has seen of an attempt's progress. Each report has it for gangs, and for jobs with `--stall`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// Since the start of the attempt on this node, by which a late report is told from a newer one.
    pub age: Span,
    /// Since the last progress on this node, or since the start. Time in a freeze does not count.
    pub quiet: Span,
    /// See [`Stall::is_exceeded`].
    pub is_stalled: bool,
    /// It is saving, and has not done so for longer than [`Stall::allowance`].
    pub is_saving: bool,
    pub steps: Option<Steps>,
    /// Gathered once the job has been found hung, and before its processes get their signal.
    pub evidence: Vec<RankEvidence>,
}

/// The steps that an attempt has reported on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Steps {
    /// The highest number so far.
    pub last: u64,
    pub pace: Pace,
    /// From the start of the attempt until its first step.
    pub startup: Span,
    /// The median time of its latest steps, once there are enough. Where the job says how long it worked
    /// on each without waiting for other ranks, that time is taken.
    pub typical: Option<Span>,
}
