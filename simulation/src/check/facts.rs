//! What the checkers are told. Times are real, in microseconds.

use super::{Gear, GpuRule, Mark, Rules, Seat, Unit};

#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    pub real: u64,
    /// The part of real time in which a leader was running and its writes went through promptly.
    pub steady: u64,
    /// How often steady time has been broken off.
    pub interruptions: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Cpu { node: usize },
    Gpu { node: usize, index: u32 },
}

impl Resource {
    pub fn node(self) -> usize {
        let (Resource::Cpu { node } | Resource::Gpu { node, .. }) = self;
        node
    }

    pub fn unit(self) -> Unit {
        match self {
            Resource::Cpu { node } => Unit::Node(node),
            Resource::Gpu { node, index } => Unit::Gpu(node, index),
        }
    }
}

/// An amount of a resource: millionths of a GPU, or thousandths of a CPU.
pub type Part = (Resource, u64);

/// What a request needs on each of its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Need {
    pub nodes: usize,
    pub gpus: usize,
    pub of_each_gpu: u64,
    pub cpu: u64,
}

#[derive(Clone, Debug, Hash)]
pub struct Terms {
    pub user: String,
    pub queue: Option<String>,
    pub class: Option<String>,
    pub need: Need,
    pub priority: u32,
    /// Without it, the priority orders only the user's own requests.
    pub has_priority_right: bool,
    pub ttl: u64,
    pub grace: u64,
    pub time_limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Ending {
    GivenUp,
    Expired,
    Evicted,
}

#[derive(Debug, Hash)]
pub enum Fact {
    Fleet(Vec<Part>),

    // What committed. `decided` is when the leader proposed it.
    /// The leader's wall clock, in milliseconds, for the facts that follow.
    Wall(u64),
    Policy(Box<Rules>),
    Submitted {
        lease: u64,
        request: u64,
        terms: Terms,
        decided: u64,
    },
    /// It keeps this room as the holders end.
    Gathers {
        lease: u64,
        parts: Vec<Part>,
    },
    /// It is promised this room, and takes the room or the claims of `from`. Their facts follow.
    Claimed {
        lease: u64,
        parts: Vec<Part>,
        from: Vec<u64>,
        /// The nodes that are spares for it, if it replaces nodes.
        spares: Vec<usize>,
        decided: u64,
    },
    /// Between two attempts it keeps this room, which may lack nodes.
    Keeps {
        lease: u64,
        parts: Vec<Part>,
    },
    /// Its notice is for a restart in place, so its room is not to be had.
    Restarts {
        lease: u64,
    },
    /// It has lost what it gathered or claimed, or it is a job that is requeued.
    Waits {
        lease: u64,
        was_preempted: bool,
    },
    /// It must make way for a reservation. Its notice follows.
    Cleared {
        lease: u64,
    },
    Granted {
        lease: u64,
        token: u64,
        parts: Vec<Part>,
        decided: u64,
    },
    Renewed {
        lease: u64,
        decided: u64,
    },
    Notice {
        lease: u64,
        decided: u64,
    },
    Ended {
        lease: u64,
        how: Ending,
        decided: u64,
    },
    /// A GPU follows the first of these that matches it.
    Modes(Vec<GpuRule>),
    Fitted {
        gpu: Unit,
        gear: Gear,
    },
    Outside {
        gpu: Unit,
        mib: u64,
    },
    /// How a job has the GPUs of the grant that follows.
    Seated {
        lease: u64,
        seats: Vec<Seat>,
    },
    /// It may say what is so already.
    Marked {
        unit: Unit,
        mark: Mark,
        is_set: bool,
        is_by_hand: bool,
    },
    /// The marks that the ledger has.
    Shown(Vec<(Unit, Mark)>),
    /// It must leave sick hardware, or that which an operator wants.
    Expelled {
        lease: u64,
        token: u64,
        grace: u64,
        is_fault: bool,
        decided: u64,
    },
    /// The attempt has used up a retry, or failed its job.
    Blamed {
        token: u64,
    },
    Paused {
        lease: u64,
        is_paused: bool,
    },
    /// A job asks for this from now on.
    Updated {
        lease: u64,
        terms: Terms,
    },
    Resized {
        lease: u64,
        need: Need,
    },
    /// The end of one log entry's facts, if it had any.
    Settled,

    // What operators asked of a leader, and what really happened on the nodes.
    Ordered {
        unit: Unit,
        mark: Mark,
        is_set: bool,
    },
    Ails {
        unit: Unit,
        has_symptom: bool,
    },
    Booted {
        node: usize,
    },
    /// A process of the attempt has got its notice.
    Warned {
        token: u64,
    },
    /// By its agent, since the ledger no longer wants it.
    Killed {
        token: u64,
        node: usize,
    },

    // What clients did and were told.
    /// An acquire or a renewal that was sent at `sent` succeeded.
    Acknowledged {
        request: u64,
        lease: u64,
        token: Option<u64>,
        sent: u64,
    },
    Refused {
        request: u64,
    },
    AskedToRelease {
        lease: u64,
    },
    Started {
        lease: u64,
        parts: Vec<Part>,
    },
    Stopped {
        lease: u64,
    },

    /// A hash of a replica's state after this many log entries.
    State {
        applied: usize,
        digest: u64,
    },
    /// Long after the last fault nothing runs, and these wait for room alone.
    Stalled {
        ready: Vec<u64>,
    },
    /// The run is over: by itself, or because it went on too long after the last fault.
    Finished {
        is_quiet: bool,
    },
}
