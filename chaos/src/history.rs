//! All that was seen in one run, as plain data. The checkers and the timeline read nothing else.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// Microseconds on the machine's monotonic clock. Moments count from the start of the run.
pub type Micros = i64;
pub const MS: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;

pub type LeaseId = u64;
pub type Token = u64;
/// A coordinator's place, from 1. One that replaces another has its place, and a new id in Raft.
pub type MemberId = u64;

/// The fleet is pools that share nothing, so that each can be checked by itself.
pub const POOLS: u32 = 3;
pub const NODES_PER_POOL: u32 = 2;
pub const GPUS_PER_NODE: u32 = 2;
pub const GPU_MIB: u64 = 16_384;
/// The random clients of this pool are in two [`Queue`]s. The other pools are under no quota.
pub const SHARED_POOL: u32 = 2;
/// One more node, for which two ordinary users contend. Only the checker of harm judges what they do.
pub const CONTESTED_POOL: u32 = POOLS;
pub const GREEDY: &str = "greedy";
pub const MODEST: &str = "modest";

/// The user of all other leases.
pub const WORKER: &str = "worker";

/// Starts the name of a lease that the client library holds. Its calls are not in the history.
pub const LIBRARY_PREFIX: &str = "library-";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub members: u64,
    pub calls: Vec<Call>,
    /// Each event once for every stream that delivered it.
    pub sightings: Vec<Sighting>,
    /// The calls for leases in the contested pool.
    pub greedy_calls: Vec<Call>,
    pub modest_calls: Vec<Call>,
    /// How many jobs the greedy user has submitted in arrays and cancelled.
    pub greedy_jobs: usize,
    /// When the modest user gave up waiting for the cluster, and for what.
    pub starvation: Option<(Micros, String)>,
    /// The indexes of the events of those two users, which are not among the sightings.
    pub contested_events: BTreeSet<u64>,
    /// What holders that use the client library believed.
    pub beliefs: Vec<Belief>,
    /// Acknowledged writes, one after the other, that show when the cluster was serving.
    pub probes: Vec<Probe>,
    pub samples: Vec<Sample>,
    pub faults: Vec<Injection>,
    /// What went wrong outside any call: a crash, or a recovery that never came.
    pub incidents: Vec<Incident>,
    /// Absent if the cluster did not live to the end.
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    pub from: Micros,
    pub until: Micros,
}

/// One attempt. A retry is another call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub via: MemberId,
    pub sent: Micros,
    pub returned: Micros,
    pub op: Op,
    pub answer: Answer,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Op {
    /// `name` is both the lease's name and the request id.
    Acquire {
        name: String,
        want: Want,
        wait: bool,
    },
    Renew {
        id: LeaseId,
        token: Option<Token>,
    },
    Release {
        id: LeaseId,
        token: Option<Token>,
    },
    /// An admin's release of another user's lease.
    Cancel {
        id: LeaseId,
    },
    Check {
        id: LeaseId,
        token: Token,
    },
    Get {
        id: LeaseId,
    },
    List,
    /// An operator's order.
    Switch(Switch),
    ListOffline,
}

/// A node, and the index of a GPU there.
pub type Gpu = (u32, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Switch {
    pub gpu: Gpu,
    pub to: Service,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Service {
    Online,
    Offline,
    /// Offline, and its leases get notice.
    Evicting,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Lease(Lease),
    Leases(Vec<Lease>),
    Valid(bool),
    Done,
    /// In order.
    Offline(Vec<Gpu>),
    /// With the kind of refusal.
    Refused(String),
    /// It failed, and the cluster vouched that nothing changed.
    NoEffect,
    /// It may have taken effect, or may yet.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Want {
    pub pool: u32,
    pub nodes: u32,
    /// On each node: a share of one GPU, or a multiple of [`GPU_MIB`] for whole ones.
    pub mib: u64,
    pub priority: u32,
    pub ttl: Micros,
    pub grace: Micros,
    pub time_limit: Option<Micros>,
    /// `None` is the default queue, which has no guarantee and no limit.
    pub queue: Option<Queue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Queue {
    Owner,
    Guest,
}

/// A lease as one answer showed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub id: LeaseId,
    pub name: String,
    pub want: Want,
    pub phase: Phase,
    pub token: Option<Token>,
    pub parts: Vec<Part>,
    pub rely_for: Option<Micros>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Phase {
    Queued,
    Running,
    Stopping,
    Ended(Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Outcome {
    Released,
    Cancelled,
    Expired,
    Preempted,
    TimedOut,
}

/// All or part of one GPU. Nodes are numbered across pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Part {
    pub node: u32,
    pub gpu: u32,
    pub mib: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sighting {
    pub via: MemberId,
    pub at: Micros,
    pub event: Event,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub index: u64,
    /// `None` if it is not about a lease.
    pub change: Option<(LeaseId, Change)>,
    /// It is a notice, and says that a queue takes back its guarantee.
    pub is_reclaim: bool,
    pub switch: Option<Switch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Submitted,
    /// It starts to keep room as others end. No event says when it merely stops.
    Gathering,
    Claimed,
    /// It has lost its claim to another, or with a node.
    Displaced,
    Granted(Token),
    Notice,
    Ended(Outcome),
}

/// A holder thought throughout `period` that it could use `parts`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Belief {
    pub lease: LeaseId,
    pub token: Token,
    pub parts: Vec<Part>,
    pub period: Period,
}

/// One coordinator's account of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub at: Micros,
    pub member: MemberId,
    pub leads: bool,
    pub term: u64,
    pub applied: u64,
    pub digest: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Injection {
    pub kind: String,
    pub detail: String,
    pub period: Period,
    /// The moment at which it killed the leader and left a quorum alive, if it did.
    pub killed_leader: Option<Micros>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Incident {
    pub at: Micros,
    pub what: String,
}

/// The cluster once the faults had healed and the clients had left.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ending {
    pub at: Micros,
    /// Every lease of the run, live or ended.
    pub leases: Vec<Lease>,
    /// The last event that `leases` reflects.
    pub last_event: u64,
    /// The last event after a further wait.
    pub last_event_later: u64,
    /// Every coordinator that answered, once nothing was left to replicate.
    pub replicas: Vec<Sample>,
}

pub fn pool_of((node, _): Gpu) -> u32 {
    node / NODES_PER_POOL
}

impl Want {
    /// The weakest request for one whole GPU.
    pub fn one_gpu(pool: u32, ttl: Micros) -> Want {
        Want {
            pool,
            nodes: 1,
            mib: GPU_MIB,
            priority: 0,
            ttl,
            grace: 500 * MS,
            time_limit: None,
            queue: None,
        }
    }

    pub fn total_mib(self) -> u64 {
        u64::from(self.nodes) * self.mib
    }
}

impl Queue {
    pub const ALL: [Queue; 2] = [Queue::Owner, Queue::Guest];

    pub fn name(self) -> &'static str {
        ["owner", "guest"][self as usize]
    }

    /// In GPUs, as is the limit.
    pub fn guarantee(self) -> u64 {
        [2, 1][self as usize]
    }

    pub fn limit(self) -> Option<u64> {
        [None, Some(3)][self as usize]
    }
}

impl Op {
    pub fn lease(&self) -> Option<LeaseId> {
        match *self {
            Op::Renew { id, .. } | Op::Release { id, .. } | Op::Check { id, .. } => Some(id),
            Op::Cancel { id } | Op::Get { id } => Some(id),
            Op::Acquire { .. } | Op::List | Op::Switch(_) | Op::ListOffline => None,
        }
    }
}

impl Answer {
    /// Whether the cluster decided the call.
    pub fn is_definite(&self) -> bool {
        !matches!(self, Answer::NoEffect | Answer::Unknown)
    }

    pub fn may_have_had_effect(&self) -> bool {
        !matches!(self, Answer::NoEffect | Answer::Refused(_))
    }

    pub fn leases(&self) -> &[Lease] {
        match self {
            Answer::Lease(lease) => std::slice::from_ref(lease),
            Answer::Leases(leases) => leases,
            _ => &[],
        }
    }
}

impl Phase {
    pub fn is_held(self) -> bool {
        matches!(self, Phase::Running | Phase::Stopping)
    }

    pub fn is_live(self) -> bool {
        !matches!(self, Phase::Ended(_))
    }
}

/// A write that was acknowledged.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub from: Micros,
    pub until: Micros,
    /// From its receipt. Each new leader opens a new epoch.
    pub epoch: Option<u64>,
}
