//! What happened, for those who watch.

use minicbor::{Decode, Encode};

use crate::model::{Cause, FencingToken, LeaseId, NodeName, Outcome, Span, Text, Upkeep, UserName};

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Event {
    #[n(0)]
    pub unix_ms: u64,
    #[n(1)]
    pub kind: EventKind,
    #[n(2)]
    pub lease: Option<LeaseId>,
    /// The owner of the lease or of the token, or the operator.
    #[n(3)]
    pub user: Option<UserName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum EventKind {
    #[n(0)]
    Submitted,
    #[n(1)]
    Granted {
        #[n(0)]
        token: FencingToken,
        #[n(1)]
        first_node: NodeName,
    },
    #[n(2)]
    Claimed {
        #[n(0)]
        due_in: Span,
    },
    /// A stronger lease took over the claim.
    #[n(3)]
    Displaced {
        #[n(0)]
        by: LeaseId,
    },
    #[n(4)]
    Notice {
        #[n(0)]
        cause: Cause,
        #[n(1)]
        grace: Span,
    },
    #[n(5)]
    Ended(#[n(0)] Outcome),
    #[n(6)]
    NodesImported(#[n(0)] u32),
    #[n(7)]
    PolicySet,
    #[n(8)]
    TokenCreated,
    #[n(9)]
    TokenRevoked,
    #[n(10)]
    Requeued(#[n(0)] Text),
    /// A node of the claim can take no work.
    #[n(11)]
    ClaimLost(#[n(0)] NodeName),
    #[n(12)]
    NodeUp(#[n(0)] NodeName),
    #[n(13)]
    NodeDown {
        #[n(0)]
        node: NodeName,
        #[n(1)]
        why: Text,
    },
    #[n(14)]
    NodeRemoved(#[n(0)] NodeName),
    /// On so many nodes.
    #[n(15)]
    Gathering(#[n(0)] u32),
    #[n(16)]
    Paused(#[n(0)] Text),
    #[n(17)]
    Resumed,
    /// For so long.
    #[n(18)]
    Idle(#[n(0)] Span),
    /// With the unit and the reason, for people.
    #[n(19)]
    Upkeep(#[n(0)] Upkeep, #[n(1)] Text),
    /// Whom, for people.
    #[n(20)]
    Invited(#[n(0)] Text),
    /// To this format.
    #[n(21)]
    Upgraded(#[n(0)] u8),
    #[n(22)]
    Recovered,
    /// Who has seen changes that the ledger lacks.
    #[n(23)]
    Halted(#[n(0)] Text),
    /// Its owner or an admin has changed what a job asks for.
    #[n(24)]
    Updated,
    /// A job has made no progress for so long.
    #[n(25)]
    Quiet(#[n(0)] Span),
    /// A job's steps take longer on this node than on its others.
    #[n(26)]
    SlowNode(#[n(0)] NodeName),
}
