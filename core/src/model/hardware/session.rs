//! Agents, as the ledger knows them, and what they say.

use minicbor::{Decode, Encode};

use crate::model::{
    Chores, Ending, FencingToken, Findings, Lease, LeaseId, Node, NodeName, Ppm, Recalled, Span, Text, Time,
    UserName,
};

/// Orders the states of what is wanted of a node. All nodes draw from one counter.
pub type Revision = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Agent {
    /// Of its directory, and so of the jobs that it can adopt.
    #[n(0)]
    pub id: u64,
    /// Greater after each restart.
    #[n(1)]
    pub run: u64,
    /// The node gets no new work once the agent has been silent for this long.
    #[n(2)]
    pub ttl: Span,
    /// Differs after each start of the machine.
    #[n(3)]
    pub boot: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Session {
    #[n(0)]
    pub agent: Agent,
    #[n(1)]
    pub heard: Time,
    #[n(2)]
    pub is_silent: bool,
    /// Of the last change to what is wanted of the node.
    #[n(3)]
    pub stamp: Revision,
    /// Nothing is granted on the node until its agent has acted on this stamp, and has nothing
    /// running that is not wanted. That is what keeps a GPU from two jobs after a silence.
    #[n(4)]
    pub closed: Option<Revision>,
    /// Why an agent that is in touch cannot take work.
    #[n(5)]
    pub problem: Option<Text>,
}

/// Tells attempts with the same fencing token apart. A ledger whose disks were put back gives its job ids
/// and tokens a second time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttemptIdentity {
    pub job: LeaseId,
    pub run_as: UserName,
    /// These two are unknown of an attempt that an older version started.
    pub attempt: Option<u32>,
    pub submitted_unix_ms: Option<u64>,
}

impl AttemptIdentity {
    pub fn of(lease: &Lease, attempt: u32) -> AttemptIdentity {
        AttemptIdentity {
            job: lease.id,
            run_as: lease.request.shape.run_as.clone().unwrap_or_else(|| "".into()),
            attempt: Some(attempt),
            submitted_unix_ms: Some(lease.submitted_unix_ms),
        }
    }

    /// As far as both are known.
    pub fn is_same(&self, other: &AttemptIdentity) -> bool {
        self.job == other.job
            && self.run_as == other.run_as
            && self.attempt.zip(other.attempt).is_none_or(|(ours, theirs)| ours == theirs)
            && self.submitted_unix_ms.zip(other.submitted_unix_ms).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

/// A heartbeat, with all that the ledger may not know yet. A late or repeated one is harmless.
#[derive(Clone, Debug)]
pub struct Report {
    pub name: NodeName,
    pub agent: Agent,
    /// The hardware, unless the ledger is known to have it.
    pub node: Option<Node>,
    /// What the agent had acted on when it looked.
    pub stamp: Revision,
    /// Each attempt that may have processes, and how often it has checkpointed.
    pub running: Vec<(FencingToken, u64)>,
    pub ended: Vec<(FencingToken, u64, Ending)>,
    pub problem: Option<Text>,
    /// `None` until the agent has looked.
    pub findings: Option<Findings>,
    /// How long attempts have left their GPUs idle.
    pub idle: Vec<(FencingToken, Span)>,
    /// Of the gangs and the jobs with `--stall`, whether they run or have ended.
    pub activity: Vec<(FencingToken, crate::model::Activity)>,
    /// The first Xid that the GPUs of an attempt had while it ran.
    pub xids: Vec<(FencingToken, u32)>,
    /// What the agent has under each token, where it knows.
    pub identities: Vec<(FencingToken, AttemptIdentity)>,
    /// The running attempts whose processes have all been killed, and have yet to die.
    pub killed: Vec<FencingToken>,
    /// Only during a recovery.
    pub recalled: Vec<Recalled>,
    pub is_shutting_down: bool,
}

impl Report {
    /// One with no news.
    pub fn of(name: NodeName, agent: Agent, stamp: Revision) -> Report {
        let (running, ended, idle, xids, identities, killed, recalled) = Default::default();
        Report {
            name,
            agent,
            node: None,
            stamp,
            running,
            ended,
            problem: None,
            findings: None,
            idle,
            activity: Vec::new(),
            xids,
            identities,
            killed,
            recalled,
            is_shutting_down: false,
        }
    }
}

/// The answer to a report.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Heard {
    /// Zero if the agent has no session, and must send its hardware.
    pub stamp: Revision,
    /// The attempts whose TTL this report has restarted.
    pub renewed: Vec<FencingToken>,
    /// Why the ledger did not take the hardware as it was sent.
    pub objection: Option<String>,
    pub is_closed: bool,
    pub chores: Chores,
    /// Set if the policy flags idle leases.
    pub idle_utilization: Option<Ppm>,
}

/// Names one node's part of an attempt.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Part {
    #[n(0)]
    pub lease: LeaseId,
    #[n(1)]
    pub token: FencingToken,
    #[n(2)]
    pub node: NodeName,
}
