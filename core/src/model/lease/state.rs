//! A lease and the states that it passes through.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::sync::Arc;

use minicbor::{Decode, Encode};

use super::slice_index::SliceIndex;
use crate::model::planted::Bug;
use crate::model::{
    Charge, Dependency, EffectivePriority, Job, Name, NodeName, Program, Reason, Request, RequestKey, Right,
    Shared, Slice, Span, Text, Time, UserName, limits,
};

/// Counts up from 1, so a smaller id is an older lease.
pub type LeaseId = u64;

/// A fencing token. Each grant's is greater than all before it, and below 2^53 so that JSON
/// readers hold it exactly.
pub type FencingToken = u64;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Lease {
    #[n(0)]
    pub id: LeaseId,
    #[n(1)]
    pub user: UserName,
    #[n(2)]
    pub request: Shared<Request>,
    /// The request's own, or the policy's default when it was submitted.
    #[n(3)]
    pub grace: Span,
    #[n(4)]
    pub submitted: Time,
    /// For display only.
    #[n(5)]
    pub submitted_unix_ms: u64,
    #[n(6)]
    pub state: State,
    #[n(7)]
    pub key: Option<RequestKey>,
    #[n(8)]
    pub job: Option<Box<Job>>,
    /// How long it held resources, in all the attempts that are over.
    #[n(9)]
    pub ran: Option<Span>,
    #[cbor(skip)]
    pub(crate) slice_index: SliceIndex,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum State {
    /// A pending job renews too, so that one that has died leaves the queue. A job that nobody is
    /// attached to expires never.
    #[n(0)]
    Queued {
        #[n(0)]
        expires: Time,
        #[n(1)]
        claim: Option<Claim>,
    },
    #[n(1)]
    Running {
        #[n(0)]
        expires: Time,
        #[n(1)]
        grant: Grant,
    },
    #[n(2)]
    Stopping {
        #[n(0)]
        expires: Time,
        #[n(1)]
        grant: Grant,
        #[n(2)]
        notice: Notice,
    },
    #[n(3)]
    Ended {
        #[n(0)]
        outcome: Outcome,
        #[n(1)]
        grant: Option<Grant>,
        #[n(2)]
        notice: Option<Notice>,
        /// The queue that it was in at its end.
        #[n(3)]
        queue: Option<Name>,
        /// When it ended, by the leader's wall clock.
        #[n(4)]
        unix_ms: Option<u64>,
    },
}

/// One attempt's right to its slices.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Grant {
    #[n(0)]
    pub attempt: u32,
    #[n(1)]
    pub token: FencingToken,
    #[n(2)]
    pub at: Time,
    #[n(3)]
    pub slices: Vec<Slice>,
    #[n(4)]
    pub origin: Option<Box<GrantOrigin>>,
    /// The nodes on which its GPUs have been idle for as long as the policy allows.
    #[n(5)]
    #[cbor(default)]
    pub idle: BTreeSet<NodeName>,
    /// The leader's wall clock at `at`.
    #[n(6)]
    pub unix_ms: Option<NonZeroU64>,
}

/// How a lease got past others, where that bears on who may preempt it, or on how its use counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct GrantOrigin {
    /// The pending jobs whose backfill reservation it has borrowed, and who may take it back.
    #[n(0)]
    pub lenders: Vec<LeaseId>,
    /// Ageing took it past pending jobs whose priority was higher by up to this much. They cannot preempt it.
    #[n(1)]
    pub aged: u32,
    /// Set if the job was ordered as a short one. It is never false.
    #[n(60)]
    pub is_short: Option<bool>,
}

/// Resources that are kept for a pending job.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Claim {
    #[n(0)]
    pub slices: Vec<Slice>,
    /// When the slices will be free at the latest. Nothing is granted that would put this off.
    #[n(1)]
    pub due: Time,
    /// Nobody has notice for it: it waits for the holders to end, so `due` is only a forecast, and
    /// may be never. The scheduler decides who may use the resources meanwhile.
    #[n(2)]
    #[cbor(default)]
    pub is_backfill_reservation: bool,
    #[n(3)]
    pub kept: Option<crate::model::Kept>,
    /// Only of a backfill reservation, from [`crate::model::PREDICTION_FORMAT`] on.
    #[n(60)]
    pub bound: Option<DelayBound>,
}

/// Limits how far wrong predictions can put off a backfill reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct DelayBound {
    /// When the reservation was made.
    #[n(0)]
    pub since: Time,
    /// The earliest start that time limits have ever promised it, plus the policy's slack. It may be never.
    #[n(1)]
    pub latest: Time,
}

/// A demand to stop. It is never withdrawn or restarted: the holder may already be shutting down.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Notice {
    #[n(0)]
    pub cause: Cause,
    /// For a job this is only a forecast: its grace starts when the notice reaches it, and its resources
    /// are free when its agents say so. Once it is overdue, the forecast is never.
    #[n(1)]
    pub evict_at: Time,
    /// Set if the job may restart in place. It is never false.
    #[n(2)]
    pub keeps_resources: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Cause {
    #[n(0)]
    ClaimOf(#[n(0)] LeaseId),
    #[n(1)]
    TimeLimit,
    #[n(2)]
    CancelledBy(#[n(0)] UserName),
    /// The client that was attached to the job has stopped renewing it.
    #[n(3)]
    Abandoned,
    /// One node of a job has failed, so the others stop too.
    #[n(4)]
    FailedOn(#[n(0)] NodeName),
    #[n(5)]
    Unmet(#[n(0)] Dependency),
    /// A reservation of this name takes its node.
    #[n(6)]
    Reserved(#[n(0)] Name),
    /// Like `ClaimOf`, by another right than priority.
    #[n(7)]
    RightOf(#[n(0)] LeaseId, #[n(1)] Right),
    /// Its hardware is unhealthy. For people: which, and how.
    #[n(8)]
    Fault(#[n(0)] Text),
    /// An operator wants its hardware. For people: who, and why.
    #[n(9)]
    Maintenance(#[n(0)] Text),
    #[n(10)]
    PausedBy(#[n(0)] UserName),
    /// Cancelled without its grace.
    #[n(11)]
    KilledBy(#[n(0)] UserName),
    /// Like `RightOf`, where the preemptor is a job. Formats below 6 do not tell the two apart.
    #[n(12)]
    RightOfJob(#[n(0)] LeaseId, #[n(1)] Right),
    #[n(13)]
    RequeuedBy(#[n(0)] UserName),
    /// It has gone beyond its `--stall`. For people: for how long, and later what the evidence shows.
    #[n(14)]
    Hung(#[n(0)] Text),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Outcome {
    #[n(0)]
    Released,
    #[n(1)]
    Cancelled,
    #[n(2)]
    Expired,
    #[n(3)]
    Preempted,
    #[n(4)]
    TimedOut,
    #[n(5)]
    Succeeded,
    #[n(6)]
    Failed,
}

/// A lease at one moment, with all that is needed to show it.
#[derive(Clone, Debug)]
pub struct LeaseView {
    pub lease: Arc<Lease>,
    pub now: Time,
    pub reason: Option<Reason>,
    /// Some of its nodes have no real hardware.
    pub is_simulated: bool,
    /// The queue that it counts in.
    pub queue: Name,
    pub effective_priority: EffectivePriority,
    /// What a job's attempt under way has used since its last record.
    pub open_charge: Option<Charge>,
    /// The leader's wall clock at `now`.
    pub unix_ms: u64,
    /// The nodes that are kept for a job with `--spares`, and whether each is ready.
    pub spares: Vec<(NodeName, bool)>,
    /// The cluster has lost changes, and waits until nobody can rely on a grant among those.
    pub is_cluster_recovering: bool,
}

impl Notice {
    /// What is left of the grace.
    pub fn left(&self, now: Time) -> Span {
        if self.evict_at == Time::NEVER { Span(0) } else { self.evict_at - now }
    }
}

impl Cause {
    /// The right by which another job or lease takes the resources, if one does.
    pub fn right(&self) -> Option<Right> {
        match self {
            Cause::ClaimOf(_) => Some(Right::Priority),
            Cause::RightOf(_, right) | Cause::RightOfJob(_, right) => Some(*right),
            _ => None,
        }
    }

    /// Whether the resources are taken for other work.
    pub fn is_preemption(&self) -> bool {
        self.right().is_some() || matches!(self, Cause::Reserved(_))
    }

    /// How a lease ends if it is still there when the grace runs out.
    pub fn outcome(&self) -> Outcome {
        match self {
            Cause::ClaimOf(_) | Cause::RightOf(..) | Cause::RightOfJob(..) | Cause::Reserved(_) => {
                Outcome::Preempted
            }
            Cause::Fault(_) | Cause::Maintenance(_) | Cause::PausedBy(_) | Cause::RequeuedBy(_) => {
                Outcome::Preempted
            }
            Cause::TimeLimit => Outcome::TimedOut,
            Cause::CancelledBy(_) | Cause::KilledBy(_) | Cause::Unmet(_) => Outcome::Cancelled,
            Cause::Abandoned => Outcome::Expired,
            Cause::FailedOn(_) | Cause::Hung(_) => Outcome::Failed,
        }
    }
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Cause::ClaimOf(id) => write!(f, "preempted by lease {id}"),
            Cause::RightOf(id, right) => write!(f, "preempted by lease {id}{right}"),
            Cause::RightOfJob(id, right) => write!(f, "preempted by job {id}{right}"),
            Cause::Reserved(name) => write!(f, "preempted by reservation {name}"),
            Cause::Fault(why) | Cause::Maintenance(why) => why.fmt(f),
            Cause::PausedBy(user) => write!(f, "paused by {user}"),
            Cause::RequeuedBy(user) => write!(f, "requeued by {user}"),
            Cause::TimeLimit => write!(f, "reached its time limit"),
            Cause::CancelledBy(user) => write!(f, "cancelled by {user}"),
            Cause::KilledBy(user) => write!(f, "cancelled by {user}, without its grace"),
            Cause::Abandoned => write!(f, "the command that was attached to it has gone"),
            Cause::Hung(why) => write!(f, "hung: {why}"),
            Cause::FailedOn(node) => write!(f, "failed on node {node}"),
            Cause::Unmet(dependency) => write!(f, "its dependency can never be met: it needs {dependency}"),
        }
    }
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Outcome::Released => "released",
            Outcome::Cancelled => "cancelled",
            Outcome::Expired => "expired",
            Outcome::Preempted => "preempted",
            Outcome::TimedOut => "timed_out",
            Outcome::Succeeded => "succeeded",
            Outcome::Failed => "failed",
        }
    }
}

impl Lease {
    /// "job 7", or "lease 7" for one that a client holds.
    pub fn label(&self) -> String {
        format!("{} {}", if self.job.is_some() { "job" } else { "lease" }, self.id)
    }

    pub fn with_state(&self, state: State) -> Lease {
        Lease {
            state,
            user: self.user.clone(),
            request: self.request.clone(),
            job: self.job.clone(),
            slice_index: SliceIndex::default(),
            ..*self
        }
    }

    /// The grant in force.
    pub fn held(&self) -> Option<&Grant> {
        match &self.state {
            State::Running { grant, .. } | State::Stopping { grant, .. } => Some(grant),
            State::Queued { .. } | State::Ended { .. } => None,
        }
    }

    /// How long it has held resources by `now`, in all its attempts.
    pub fn run_time(&self, now: Time) -> Option<Span> {
        let current = self.held().map(|grant| now - grant.at);
        self.ran.into_iter().chain(current).reduce(|before, since| Span(before.0.saturating_add(since.0)))
    }

    /// The grant in force, or the one that the lease ended with.
    pub fn last_grant(&self) -> Option<&Grant> {
        match &self.state {
            State::Ended { grant, .. } => grant.as_ref(),
            _ => self.held(),
        }
    }

    /// The claim that will be met by its due time.
    pub fn claim(&self) -> Option<&Claim> {
        self.any_claim().filter(|claim| !claim.is_backfill_reservation)
    }

    /// The claim that waits for its holders to end.
    pub fn backfill_reservation(&self) -> Option<&Claim> {
        self.any_claim().filter(|claim| claim.is_backfill_reservation)
    }

    /// Either of the two.
    pub fn any_claim(&self) -> Option<&Claim> {
        match &self.state {
            State::Queued { claim, .. } => claim.as_ref(),
            _ => None,
        }
    }

    /// The first id of its array, if the array has a throttle.
    pub fn throttled_array(&self) -> Option<LeaseId> {
        self.job.as_ref()?.throttle().map(|(array, _)| array)
    }

    /// When it last entered the queue.
    pub fn queued_at(&self) -> Time {
        self.job.as_ref().map_or(self.submitted, |job| job.queued)
    }

    /// When it will have gone at the latest, if it is held.
    pub fn ends_by(&self) -> Time {
        match (&self.state, self.request.time_limit) {
            (State::Stopping { notice, .. }, _) if notice.keeps_resources.is_none() => notice.evict_at,
            (State::Stopping { notice, .. }, Some(limit)) => notice.evict_at + limit + self.grace,
            (State::Running { grant, .. }, Some(limit)) => grant.at + limit + self.grace,
            _ => Time::NEVER,
        }
    }

    /// The notice in force.
    pub fn notice(&self) -> Option<&Notice> {
        match &self.state {
            State::Stopping { notice, .. } => Some(notice),
            _ => None,
        }
    }

    pub fn outcome(&self) -> Option<Outcome> {
        match self.state {
            State::Ended { outcome, .. } => Some(outcome),
            _ => None,
        }
    }

    pub fn is_queued(&self) -> bool {
        matches!(self.state, State::Queued { .. })
    }

    /// Whether it is a job that holds nothing, and waits to be resumed.
    pub fn is_paused(&self) -> bool {
        self.is_queued() && self.job.as_ref().is_some_and(|job| job.pause.is_some())
    }

    /// Whether it is flagged as idle on all its nodes.
    pub fn is_idle(&self) -> bool {
        self.held().is_some_and(|grant| grant.idle.len() == grant.slices.len())
    }

    /// What the jobs that run the same thing as this one have in common.
    pub fn program(&self) -> Option<Program> {
        Some((self.user.clone(), self.job.as_ref()?.spec.program))
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    /// The slices held, or claimed for certain.
    pub fn slices(&self) -> &[Slice] {
        let held = self.held().map(|grant| &grant.slices);
        held.or(self.claim().map(|claim| &claim.slices)).map_or(&[], Vec::as_slice)
    }

    pub fn slice_on(&self, node: &NodeName) -> Option<&Slice> {
        self.slice_index.find(self.slices(), node)
    }

    pub fn expires(&self) -> Option<Time> {
        match self.state {
            State::Queued { expires, .. }
            | State::Running { expires, .. }
            | State::Stopping { expires, .. } => Some(expires).filter(|&time| time != Time::NEVER),
            State::Ended { .. } => None,
        }
    }

    /// When it expires if it is renewed at `now`.
    pub fn expiry_from(&self, now: Time) -> Time {
        match &self.job {
            Some(job) if !job.spec.is_attached => Time::NEVER,
            _ => now + self.request.ttl,
        }
    }

    /// Whether it is queued, and waits only for resources.
    pub fn wants_resources(&self) -> bool {
        self.is_queued() && self.job.as_ref().is_none_or(|job| job.is_ready())
    }

    /// The token of the attempt that may have processes on `node`.
    pub fn token_on(&self, node: &NodeName) -> Option<FencingToken> {
        self.job.as_ref().filter(|job| !job.progress.gone.contains(node))?;
        self.held().filter(|_| self.slice_on(node).is_some()).map(|grant| grant.token)
    }

    /// The one node that runs the job's command, if its other nodes are only held for steps.
    pub fn command_node(&self) -> Option<&NodeName> {
        self.job.as_ref()?.spec.first_node_only?;
        self.slices().first().map(|slice| &slice.node)
    }

    /// Whether `node` is only held for the job's steps.
    pub fn only_holds(&self, node: &NodeName) -> bool {
        self.command_node().is_some_and(|first| first != node)
    }

    /// Whether the command of a job that runs it on one node is over, which decides how the attempt has gone.
    pub fn is_command_over(&self) -> bool {
        self.job.as_ref().zip(self.command_node()).is_some_and(|(job, node)| job.progress.gone.contains(node))
    }

    /// When a running job is to be warned of its time limit, unless it has been.
    pub fn warning_time(&self) -> Option<Time> {
        let job = self.job.as_ref().filter(|job| job.progress.is_warned.is_none() && self.is_running())?;
        let (limit, lead) = self.request.time_limit.zip(job.spec.warning_lead)?;
        let after_start = Span(limit.0.saturating_sub(lead.0)).max(limits::EARLIEST_WARNING).min(limit);
        Some(self.held()?.at + after_start)
    }

    /// When time alone next changes the lease: its expiry, its warning, its time limit, its eviction, or the
    /// end of its wait for a replacement.
    pub fn deadline(&self) -> Option<Time> {
        let is_terminating = self.job.as_ref().is_some_and(|job| job.pending_termination.is_some());
        let other = match &self.state {
            State::Queued { .. } => is_terminating.then_some(Time(0)).or(self.kept().map(|kept| kept.until)),
            State::Running { grant, .. } => {
                self.warning_time().or(self.request.time_limit.map(|limit| grant.at + limit))
            }
            State::Stopping { notice, .. } if self.job.is_none() => Some(notice.evict_at),
            State::Stopping { notice, .. } => {
                Some(notice.evict_at + limits::OVERDUE).filter(|&it| it != Time::NEVER)
            }
            State::Ended { .. } => None,
        };
        self.expires()
            .filter(|_| !is_terminating && !Bug::NeverExpire.is_planted())
            .into_iter()
            .chain(other)
            .min()
    }
}
