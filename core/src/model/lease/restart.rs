//! What a job that restarts in place remembers from one attempt to the next, and what the leader notes of an attempt.

use minicbor::{Decode, Encode};

use crate::model::planted::Bug;
use crate::model::{
    Avoid, Cause, Diagnosis, Hang, Job, Lease, NodeName, RankEvidence, Shared, Span, Time, limits,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Restarts {
    /// How many of its attempts have started on nodes that it had kept.
    #[n(0)]
    pub in_place: u32,
    /// How many nodes it has been given in the place of others.
    #[n(1)]
    pub replaced_nodes: u32,
    #[n(2)]
    pub hangs: u32,
    /// The failures that have used no retry.
    #[n(3)]
    pub free: u32,
    /// How many attempts in a row have failed within [`limits::SHORT_ATTEMPT`].
    #[n(4)]
    pub short_attempts: u32,
    /// A failure has been put down to a node since its last progress, and so has cost nothing.
    #[n(5)]
    pub is_excused: bool,
    /// How long its attempts have run since it last came from the queue.
    #[n(6)]
    pub held: Span,
    /// The highest step of the attempts that are over.
    #[n(7)]
    pub best_step: Option<u64>,
    /// See [`crate::model::Pace::longest_pause`].
    #[n(8)]
    pub longest_pause: Span,
    /// The nodes behind its latest hangs and crashes, oldest first.
    #[n(9)]
    pub blamed: Vec<(NodeName, Time)>,
    /// The nodes that are kept from it.
    #[n(10)]
    pub avoided: Vec<Avoid>,
    #[n(11)]
    pub last_hang: Option<Shared<Hang>>,
    /// It has its nodes only because its time limit ends before another job's backfill reservation is due.
    #[n(12)]
    pub has_backfilled: bool,
}

/// What the leader has noted of the attempt under way.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Observed {
    /// From its grant until its first step.
    #[n(0)]
    pub startup: Option<Span>,
    /// The highest step of the nodes where it is over.
    #[n(1)]
    pub step: Option<u64>,
    /// While it is flagged as quiet: when it last made progress.
    #[n(2)]
    pub quiet_since_unix_ms: Option<u64>,
    #[n(3)]
    pub slow_node: Option<SlowNode>,
    /// When it stopped working, if it hung or lost a node.
    #[n(4)]
    pub stalled_unix_ms: Option<u64>,
    #[n(5)]
    pub noticed_unix_ms: Option<u64>,
    /// It had reported a checkpoint when it got its notice.
    #[n(6)]
    pub had_saved: bool,
    /// Until there is a diagnosis.
    #[n(7)]
    pub evidence: crate::model::EvidenceByNode,
    /// Its failure is put down to a node that is now kept from it.
    #[n(8)]
    pub is_excused: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct SlowNode {
    #[n(0)]
    pub node: NodeName,
    /// The time of one of its steps, and the median of that over the job's other nodes.
    #[n(1)]
    pub step: Span,
    #[n(2)]
    pub usual_step: Span,
}

/// One thing that the leader has learned of the attempt under way.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Observation {
    /// Its first step came so long after its start.
    #[n(0)]
    Startup(#[n(0)] Span),
    /// From a node where it is over.
    #[n(1)]
    Steps {
        #[n(0)]
        last: u64,
        #[n(1)]
        longest_pause: Span,
    },
    /// It has made no progress for so long. `None` takes the flag away.
    #[n(2)]
    Quiet(#[n(0)] Option<Span>),
    #[n(3)]
    Slow(#[n(0)] Option<SlowNode>),
    /// It has made no progress for so long, which is beyond its `--stall`. It gets notice.
    #[n(4)]
    Hung(#[n(0)] Span),
    #[n(5)]
    Evidence(#[n(0)] NodeName, #[n(1)] Vec<RankEvidence>),
    #[n(6)]
    Diagnosis(#[n(0)] Diagnosis),
    /// This node is behind its hang or its crash. With `avoid_until`, the node is kept from the job.
    #[n(7)]
    Blame {
        #[n(0)]
        node: NodeName,
        #[n(1)]
        avoid_until: Option<Time>,
    },
}

/// Marks a claim as the nodes that a job keeps between two attempts. Such a claim may lack some nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Kept {
    /// When the job lets go of them, and queues.
    #[n(0)]
    pub until: Time,
    /// It has been charged for them up to this time.
    #[n(1)]
    pub charged: Time,
}

impl Cause {
    /// Whether the job is stopped for a fault or a repair, and not to make way.
    pub fn allows_restart_in_place(&self) -> bool {
        matches!(self, Cause::FailedOn(_) | Cause::Hung(_) | Cause::Fault(_) | Cause::Maintenance(_))
    }
}

impl Job {
    pub fn observed(&self) -> Option<&Observed> {
        self.progress.observed.as_deref()
    }

    /// Whether the attempt under way has got the job further than it was. A checkpoint that follows the notice does
    /// not show that, since a job that fails at every start may write one each time.
    pub fn has_advanced(&self) -> bool {
        let noticed = self.observed().filter(|observed| observed.noticed_unix_ms.is_some());
        let has_saved = noticed.map_or(self.progress.checkpoints > 0, |observed| observed.had_saved);
        let Some(restarts) = &self.restarts else { return false };
        // Steps that have no numbers are reported as step zero.
        match self.observed().and_then(|observed| observed.step).filter(|&step| step > 0) {
            _ if Bug::RestartForEver.is_planted() => true,
            Some(step) => {
                Some(step) > restarts.best_step && (has_saved || self.checkpointed_unix_ms.is_none())
            }
            None => has_saved && restarts.short_attempts <= limits::FREE_SHORT_RESTARTS,
        }
    }

    /// How long the attempt under way has stood still, if an earlier one ended at the same step. The job may
    /// only pause there, as for an evaluation, and `--stall auto` then learns from this.
    pub fn repeated_pause(&self) -> Option<Span> {
        let (observed, restarts) = (self.observed()?, self.restarts.as_ref()?);
        let is_repeated = observed.step.is_some_and(|step| step > 0) && observed.step == restarts.best_step;
        let pause = observed.noticed_unix_ms?.saturating_sub(observed.stalled_unix_ms?);
        is_repeated.then_some(Span::millis(pause))
    }

    /// Whether a failure of the attempt under way would use none of the job's retries.
    pub fn fails_for_free(&self) -> bool {
        let is_excused = self.observed().is_some_and(|observed| observed.is_excused);
        let is_learning = self.spec.stall.is_some_and(|stall| stall.limit.is_none())
            && self
                .repeated_pause()
                .is_some_and(|pause| (limits::LEAST_LEARNED_STALL..limits::UNLEARNED_STALL).contains(&pause));
        self.spec.retries > 0
            && self.restarts.as_ref().is_some_and(|restarts| restarts.free < limits::FREE_RESTARTS)
            && (is_excused || is_learning || self.has_advanced())
    }

    /// Of that attempt, if it is the latest that has hung.
    pub fn diagnosis_of(&self, attempt: u32) -> Option<&Diagnosis> {
        self.restarts.as_ref()?.last_hang.as_ref().filter(|it| it.attempt == attempt).map(|it| &it.diagnosis)
    }
}

impl Lease {
    /// Whether it is a job whose progress is watched, and which restarts in place: a gang, or one with `--stall`.
    pub fn is_watched(&self) -> bool {
        self.job.as_ref().is_some_and(|job| self.request.shape.nodes > 1 || job.spec.stall.is_some())
    }

    /// Set while it keeps nodes between two attempts.
    pub fn kept(&self) -> Option<Kept> {
        self.claim()?.kept
    }

    /// How many nodes it lacks before it can restart in place.
    pub fn missing_nodes(&self) -> u32 {
        self.kept().map_or(0, |_| self.request.shape.nodes.saturating_sub(self.slices().len() as u32))
    }

    /// The notice in force, unless the job may restart in place. Others can count on its resources only then.
    pub fn notice_to_leave(&self) -> Option<&crate::model::Notice> {
        self.notice().filter(|notice| notice.keeps_resources.is_none())
    }
}
