//! Jobs: leases with a command, which agents run.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;

use minicbor::{Decode, Encode};

use crate::model::{
    Ask, Avoid, Cause, Charge, FencingToken, LeaseId, Name, NodeName, Outcome, Right, Shared, Span, Text,
    Time, Used, UserName, limits,
};

/// The SHA-256 of a blob's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct BlobId(#[cbor(n(0), with = "minicbor::bytes")] pub [u8; 32]);

/// The bulky and private part of a job, which only agents read. The ledger keeps one copy for all
/// the jobs that have it and are live or can be requeued, and none after that.
#[derive(Debug, PartialEq, Eq, Encode, Decode)]
pub struct Blob {
    #[n(0)]
    pub id: BlobId,
    #[cbor(n(1), with = "minicbor::bytes")]
    pub bytes: Vec<u8>,
}

/// One user's one command.
pub type Program = (UserName, BlobId);

/// What becomes of a job whose node has been silent for the job's TTL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum OnLost {
    /// It is requeued, and may run twice until the agent is back.
    #[n(0)]
    Requeue,
    /// It stays charged to the node.
    #[n(1)]
    Wait,
    /// It is requeued, and its shim has killed it by then.
    #[n(2)]
    Fence,
    /// It is requeued, and its shim has frozen it by then. It thaws only if it was not given up.
    #[n(3)]
    Freeze,
}

/// What the jobs of one submission have in common.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct JobSpec {
    #[n(0)]
    pub program: BlobId,
    #[n(1)]
    pub environment: BlobId,
    /// The start of the command line, for display.
    #[n(2)]
    pub summary: Text,
    #[n(3)]
    pub on_lost: OnLost,
    #[n(4)]
    pub retries: u32,
    /// A client follows it and renews it, and it is stopped when they go.
    #[n(5)]
    pub is_attached: bool,
    /// Only an admin's job may run as root.
    #[n(6)]
    pub is_by_admin: bool,
    /// The most jobs of the array that may hold or claim room at once.
    #[n(7)]
    pub throttle: Option<u32>,
    /// The working directory, for display. Absent below [`crate::model::CHARGES_FORMAT`].
    #[n(8)]
    pub directory: Option<Text>,
    /// How often it is requeued at its time limit, to go on from its checkpoint.
    #[n(9)]
    pub continuations: Option<u32>,
    #[n(10)]
    pub notify: Option<Box<crate::model::Notify>>,
    /// The name of the snapshot of its code. The snapshot itself is kept outside the ledger, for as long as this blob.
    #[n(11)]
    pub snapshot: Option<BlobId>,
    /// Set if its command runs on its first node alone. It is never false.
    #[n(40)]
    pub first_node_only: Option<bool>,
    /// What its submitter wants to read back. Nothing here depends on it.
    #[n(12)]
    pub annotations: Option<BTreeMap<Name, Text>>,
    /// Set if it is never requeued: see [`Job::is_last_attempt`]. It is never false.
    #[n(13)]
    pub runs_once: Option<bool>,
    /// It gets a warning this long before its time limit.
    #[n(14)]
    pub warning_lead: Option<Span>,
    /// Set if any one of its dependencies is enough. It is never false.
    #[n(15)]
    pub needs_one_dependency: Option<bool>,
    /// How long it waits on after the start of each of these jobs: see [`Condition::Started`].
    #[n(16)]
    pub start_delays: Option<BTreeMap<LeaseId, Span>>,
    #[n(17)]
    pub stall: Option<crate::model::Stall>,
    /// How many nodes are kept ready for it. It is never zero.
    #[n(18)]
    pub spares: Option<u32>,
}

/// Consecutive leases: one, or a whole array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Leases {
    #[n(0)]
    pub first: LeaseId,
    #[n(1)]
    pub count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Condition {
    /// All have succeeded.
    #[n(0)]
    Ok,
    /// All have ended.
    #[n(1)]
    Any,
    /// All have ended, and not all have succeeded.
    #[n(2)]
    NotOk,
    /// All have started or ended.
    #[n(3)]
    Started,
    /// Only in a submission. Each job gets an `Ok` on the job that has its own index in that array.
    #[n(4)]
    SameIndex,
    /// All earlier jobs of the same user and name have ended. A job awaits the latest of them, and then the next.
    #[n(5)]
    Singleton,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Dependency {
    #[n(0)]
    pub on: Leases,
    #[n(1)]
    pub condition: Condition,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Job {
    #[n(0)]
    pub spec: Shared<JobSpec>,
    /// Its array, and its index there.
    #[n(1)]
    pub array: Option<(Leases, u32)>,
    /// Those that are not met yet.
    #[n(2)]
    pub awaits: Vec<Dependency>,
    /// Why it ends as soon as none of its processes is left, however they exit.
    #[n(3)]
    pub pending_termination: Option<Cause>,
    #[n(4)]
    pub retries_used: u32,
    /// When it last entered the queue.
    #[n(5)]
    pub queued: Time,
    /// In the queue, before all its grants together.
    #[n(6)]
    pub waited: Span,
    #[n(7)]
    pub progress: Progress,
    #[n(8)]
    pub checkpointed_unix_ms: Option<u64>,
    /// The latest attempts that are over, oldest first.
    #[n(9)]
    pub past: Vec<Attempt>,
    #[n(10)]
    #[cbor(default)]
    pub preemptions: u32,
    /// How often it has taken room back for a guarantee or a reserve.
    #[n(11)]
    #[cbor(default)]
    pub reclaims: u32,
    /// It is not started again until it is resumed.
    #[n(12)]
    pub pause: Option<Pause>,
    /// Until its next grant.
    #[n(13)]
    pub avoid: Option<Box<Avoid>>,
    /// How many attempts in a row have been ended early by sick hardware.
    #[n(14)]
    #[cbor(default)]
    pub faults: u32,
    /// What its attempts have used, oldest first. Those from before [`crate::model::CHARGES_FORMAT`] have none.
    #[n(15)]
    pub charges: Option<Vec<Charge>>,
    /// Set once another attempt would repeat output that has left it, or if it runs once. It is never false.
    #[n(16)]
    pub is_last_attempt: Option<bool>,
    /// By all its attempts, on the nodes where they are over.
    #[n(17)]
    pub used: Option<Box<Used>>,
    #[n(18)]
    pub continuations_used: Option<u32>,
    /// It does not start before this. The leader removes it when the time has come.
    #[n(19)]
    pub begin_unix_ms: Option<u64>,
    /// Once it has ended: until when the ledger keeps its command and environment, so that it can be requeued.
    #[n(20)]
    pub requeue_until_unix_ms: Option<u64>,
    /// Of the last call that has updated or requeued it, so that a retry of that call does not do so again.
    #[n(21)]
    pub change_key: Option<u64>,
    /// What it had used when it was last requeued after its end. That is no longer in `charges`.
    #[n(26)]
    pub earlier_gpu_time: Option<crate::model::GpuTime>,
    /// Only of a job that [`crate::model::Lease::is_watched`].
    #[n(22)]
    pub restarts: Option<Box<crate::model::Restarts>>,
    /// Of the attempts that are over. See [`crate::model::Lease::timeline`].
    #[n(23)]
    pub timeline: Option<Box<crate::model::Timeline>>,
    /// See [`crate::model::PastRuns::length_class`]. It is set at submission, and lets a short job pass a long one
    /// with an equal request.
    #[n(60)]
    pub length_class: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Pause {
    #[n(0)]
    By(#[n(0)] UserName),
    /// For using more GPU memory than it had leased. Its last attempt has the figures.
    #[n(1)]
    OverLease,
    /// It has run since the backup that the ledger is from, and may be done.
    #[n(2)]
    InDoubt,
}

/// What agents have said of the attempt under way.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Progress {
    /// The nodes on which it is over.
    #[n(0)]
    pub gone: BTreeSet<NodeName>,
    /// The first of the gravest kind so far.
    #[n(1)]
    pub ending: Option<Ending>,
    /// Some part of it was still there to get its notice.
    #[n(2)]
    pub was_noticed: bool,
    /// The most that any of its nodes has counted.
    #[n(3)]
    pub checkpoints: u64,
    /// Its hardware has been found sick, so it is not to blame for failing.
    #[n(4)]
    pub fault: Option<Text>,
    /// The longest that it has run on one of the nodes where it is over.
    #[n(5)]
    pub ran: Option<Span>,
    /// How much of its time is in the job's charges already.
    #[n(6)]
    pub recorded: Option<Span>,
    /// Set once the warning of its time limit is due. It is never false.
    #[n(7)]
    pub is_warned: Option<bool>,
    #[n(8)]
    pub observed: Option<Box<crate::model::Observed>>,
}

/// How an attempt ended on one node.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Ending {
    #[n(0)]
    pub kind: EndingKind,
    /// As a shell gives it: 128 and the signal, for one that killed it.
    #[n(1)]
    pub code: Option<u8>,
    #[n(2)]
    pub message: Option<Text>,
    #[n(3)]
    pub was_noticed: bool,
    /// From its start until its last process was gone, by the node's own clock.
    #[n(4)]
    pub ran: Option<Span>,
    /// The ledger adds this to the job's, and keeps it nowhere else.
    #[n(5)]
    pub used: Option<Box<Used>>,
    #[n(6)]
    pub killed: Option<Killed>,
}

/// What ended a command that did not exit by itself. A code above 128 does not tell, since a shell passes it on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Killed {
    #[n(0)]
    Signal,
    /// It, or one of its processes.
    #[n(1)]
    OutOfMemory,
}

/// From the lightest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum EndingKind {
    #[n(0)]
    Succeeded,
    #[n(1)]
    Failed,
    /// The job itself is wrong, so another try would fail too.
    #[n(2)]
    NotStarted,
    /// The node's fault, which costs the job no retry.
    #[n(3)]
    Lost,
    /// It used more GPU memory than it had leased.
    #[n(4)]
    OverLease,
}

/// An attempt that is over.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Attempt {
    #[n(0)]
    pub number: u32,
    #[n(1)]
    pub token: FencingToken,
    /// In the order of their ranks.
    #[n(2)]
    pub nodes: Vec<NodeName>,
    #[n(3)]
    pub ending: Ending,
    /// The notice that it ended under.
    #[n(4)]
    pub cause: Option<Cause>,
}

/// One call to submit.
#[derive(Clone, Debug)]
pub struct JobAsk {
    pub ask: Ask,
    pub spec: JobSpec,
    pub blobs: Vec<Shared<Blob>>,
    /// Empty unless it is an array.
    pub indexes: Vec<u32>,
    pub after: Vec<(Condition, Target)>,
    /// It is paused from the start.
    pub is_held: bool,
    pub begin_unix_ms: Option<u64>,
}

/// A lease that a call names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode)]
pub struct Target {
    #[n(0)]
    pub id: LeaseId,
    /// If it is the first of an array, all of that.
    #[n(1)]
    pub with_array: bool,
}

impl Leases {
    pub fn one(id: LeaseId) -> Leases {
        Leases { first: id, count: 1 }
    }

    pub fn ids(self) -> Range<LeaseId> {
        self.first..self.first.saturating_add(self.count.into())
    }
}

impl Outcome {
    /// Whether it is neither a success nor a cancellation.
    pub fn is_failure(self) -> bool {
        !self.is_ok() && self != Outcome::Cancelled
    }

    /// What a dependency counts as success.
    pub fn is_ok(self) -> bool {
        matches!(self, Outcome::Succeeded | Outcome::Released)
    }
}

/// What is left of a dependency.
pub enum Standing {
    Met,
    Never,
    Open(Dependency),
}

impl Dependency {
    /// Given whether any of its leases has ended badly, and whether all have ended.
    pub fn standing(self, has_failure: bool, is_over: bool) -> Standing {
        match (self.condition, has_failure, is_over) {
            (Condition::Ok, true, _) | (Condition::NotOk, false, true) => Standing::Never,
            (_, _, true) => Standing::Met,
            (Condition::NotOk, true, false) => {
                Standing::Open(Dependency { condition: Condition::Any, ..self })
            }
            (_, _, false) => Standing::Open(self),
        }
    }
}

/// "job 3 to succeed".
impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.condition {
            Condition::Ok | Condition::SameIndex => "succeed",
            Condition::Any => "end",
            Condition::Started => "start",
            Condition::Singleton => "end, which has the same name",
            Condition::NotOk => "fail",
        };
        write!(f, "{} {} to {verb}", if self.on.count > 1 { "array" } else { "job" }, self.on.first)
    }
}

impl Job {
    /// Whether only room keeps it from running.
    pub fn is_ready(&self) -> bool {
        self.awaits.is_empty()
            && self.pending_termination.is_none()
            && self.pause.is_none()
            && self.begin_unix_ms.is_none()
    }

    /// Whether its processes are to be killed at once.
    pub fn is_killed(&self) -> bool {
        matches!(self.pending_termination, Some(Cause::KilledBy(_)))
    }

    /// Its array, if only so many of that may run at once, and how many.
    pub fn throttle(&self) -> Option<(LeaseId, u32)> {
        self.array.map(|(array, _)| array.first).zip(self.spec.throttle)
    }

    /// The last checkpoint of the attempt under way.
    pub fn saved_unix_ms(&self) -> Option<u64> {
        self.checkpointed_unix_ms.filter(|_| self.progress.checkpoints > 0)
    }

    /// Such a job takes nothing from other idle ones, or two that start slowly would take turns for ever.
    pub fn was_taken_as_idle(&self) -> bool {
        self.past.iter().any(|attempt| attempt.cause.as_ref().and_then(Cause::right) == Some(Right::Idle))
    }

    /// Whether its last attempt was cut short by a preemption, a fault or maintenance.
    pub fn was_interrupted(&self) -> bool {
        self.past.last().is_some_and(|last| {
            let is_imposed = |cause: &Cause| {
                cause.is_preemption() || matches!(cause, Cause::Fault(_) | Cause::Maintenance(_))
            };
            last.ending.kind == EndingKind::Lost || last.cause.as_ref().is_some_and(is_imposed)
        })
    }

    pub fn attempts_over(&self) -> u32 {
        self.past.last().map_or(0, |attempt| attempt.number)
    }

    /// How the job ends after the attempt that has just ended so, or `None` if it is requeued. Also
    /// whether that uses up a retry.
    pub fn verdict(&self, ending: &Ending, cause: Option<&Cause>) -> (Option<Outcome>, bool) {
        match self.usual_verdict(ending, cause) {
            (None, _) if self.is_last_attempt.is_some() => {
                let was_preempted = cause.is_some_and(|cause| cause.outcome() == Outcome::Preempted);
                (Some(if was_preempted { Outcome::Preempted } else { Outcome::Failed }), false)
            }
            usual => usual,
        }
    }

    fn may_continue(&self) -> bool {
        self.continuations_used.unwrap_or(0) < self.spec.continuations.unwrap_or(0)
            && self.is_last_attempt.is_none()
    }

    fn usual_verdict(&self, ending: &Ending, cause: Option<&Cause>) -> (Option<Outcome>, bool) {
        let (was_noticed, has_fault) = (self.progress.was_noticed, self.progress.fault.is_some());
        let may_retry = self.retries_used < self.spec.retries;
        // A hung job has failed, however its processes then exit.
        let has_hung = was_noticed && matches!(cause, Some(Cause::Hung(_)));
        let kind = if has_hung { ending.kind.max(EndingKind::Failed) } else { ending.kind };
        match (&self.pending_termination, cause.filter(|_| was_noticed), kind) {
            (Some(pending_termination), ..) => (Some(pending_termination.outcome()), false),
            (_, Some(Cause::TimeLimit), _) if self.may_continue() => (None, false),
            (_, Some(Cause::TimeLimit), _) => (Some(Outcome::TimedOut), false),
            (.., EndingKind::OverLease) => (None, false),
            (_, None, EndingKind::Succeeded) => (Some(Outcome::Succeeded), false),
            // A job that sickens every GPU that it touches must not tour the fleet for ever.
            _ if has_fault && self.faults > limits::FREE_FAULTS => {
                ((!may_retry).then_some(Outcome::Failed), may_retry)
            }
            _ if has_fault => (None, false),
            (_, Some(cause), _) if cause.outcome() == Outcome::Preempted => (None, false),
            (.., EndingKind::Lost) => (None, false),
            (.., EndingKind::Succeeded) => (Some(Outcome::Succeeded), false),
            (.., EndingKind::Failed) if self.fails_for_free() => (None, false),
            (.., EndingKind::Failed) if may_retry => (None, true),
            (.., EndingKind::Failed | EndingKind::NotStarted) => (Some(Outcome::Failed), false),
        }
    }
}

impl Ending {
    /// One of which nothing else is known.
    pub fn of(kind: EndingKind) -> Ending {
        Ending { kind, code: None, message: None, was_noticed: false, ran: None, used: None, killed: None }
    }

    pub fn lost(message: impl fmt::Display) -> Ending {
        Ending { message: Some(Text::clip(&message.to_string())), ..Ending::of(EndingKind::Lost) }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.message, self.code) {
            (Some(message), _) => message.fmt(f),
            (None, Some(code)) => write!(f, "exited with code {code}"),
            (None, None) => f.write_str("stopped before it started"),
        }
    }
}

/// Why it is over.
impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            None => self.ending.fmt(f),
            Some(cause) => write!(f, "{cause}; {}", self.ending),
        }
    }
}
