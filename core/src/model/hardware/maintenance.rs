//! What keeps hardware out of service. An operator's word, the health verdict and a node's session
//! are separate, and none clears another.

use std::fmt;

use minicbor::{Decode, Encode};

use crate::model::{GpuUuid, Mib, NodeName, Span, Text, Time, UserName};

/// What can be taken out of service by itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Unit {
    #[n(0)]
    Node(#[n(0)] NodeName),
    /// By UUID, so that its marks follow it to another index or node.
    #[n(1)]
    Gpu(#[n(0)] GpuUuid),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Marks {
    #[n(0)]
    pub withdrawal: Option<Withdrawal>,
    #[n(1)]
    pub health: Health,
    /// The memory of a GPU that processes outside gpulease use.
    #[n(2)]
    pub outside: Mib,
}

/// An operator's call to take something out of service.
#[derive(Clone, Debug, Default)]
pub struct Order {
    pub reason: Option<Text>,
    /// For a GPU: its leases get notice now.
    pub evicts: bool,
    /// For a node.
    pub deadline: Option<Span>,
    /// For a node: it is rebooted once it is idle, and with `true` resumed after that.
    pub reboot: Option<bool>,
}

/// A GPU is offline, or a node drained.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Withdrawal {
    #[n(0)]
    pub by: UserName,
    #[n(1)]
    pub unix_ms: u64,
    #[n(2)]
    pub reason: Option<Text>,
    /// When a node's leases are to be gone.
    #[n(3)]
    pub deadline: Option<Time>,
    #[n(4)]
    pub then: Option<Then>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Then {
    /// Once it is idle. It is done when the agent names another boot than this.
    #[n(0)]
    Reboot {
        #[n(0)]
        boot: Option<u64>,
        #[n(1)]
        resumes: bool,
    },
    #[n(1)]
    Rebooted,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Health {
    #[n(0)]
    pub verdict: Option<Verdict>,
    /// How often in a row it has fallen sick soon after coming back.
    #[n(1)]
    pub relapses: u32,
    #[n(2)]
    pub came_back: Option<Time>,
    /// When it last came under suspicion.
    #[n(3)]
    pub suspected: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Verdict {
    /// Of the treatment that it waits for. Drawn from the counter of stamps.
    #[n(0)]
    pub id: u64,
    #[n(1)]
    pub why: Text,
    #[n(2)]
    pub unix_ms: u64,
    #[n(3)]
    pub remedy: Remedy,
    /// False while the cap keeps the unit in service.
    #[n(4)]
    pub is_out: bool,
    /// It rests on failed jobs, and on nothing that the agent can see.
    #[n(5)]
    pub is_black_hole: bool,
    /// Of the machine when the remedy was chosen.
    #[n(6)]
    pub boot: Option<u64>,
    /// Set once it has passed its checks.
    #[n(7)]
    pub back_at: Option<Time>,
    /// The end of a hold that a symptom has interrupted, and must not shorten.
    #[n(8)]
    pub not_before: Time,
    /// Set while nothing has been found: the unit is out only until it has passed a diagnostic. It is never false.
    #[n(9)]
    pub is_suspicion: Option<bool>,
}

/// From the lightest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Remedy {
    #[n(0)]
    Checks,
    #[n(1)]
    Reset,
    #[n(2)]
    Reboot,
    #[n(3)]
    Operator,
}

/// Where a job has just failed, and should not run next.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Avoid {
    #[n(0)]
    pub node: NodeName,
    /// Empty for all of the node.
    #[n(1)]
    pub gpus: Vec<GpuUuid>,
    /// From then on, other room is only preferred.
    #[n(2)]
    pub until: Time,
}

/// What an agent has found of its hardware.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    pub symptoms: Vec<(Unit, Symptom)>,
    /// By UUID.
    pub xids: Vec<(GpuUuid, u32)>,
    /// The codes of the fatal errors of the node's NVSwitches.
    pub switch_xids: Vec<u32>,
    /// Each treatment's id, and why its reset failed.
    pub treated: Vec<(u64, Option<Text>)>,
    pub outside: Vec<(GpuUuid, Mib)>,
    /// How long each GPU has been idle.
    pub idle: Vec<(GpuUuid, Span)>,
}

#[derive(Clone, Debug)]
pub struct Symptom {
    pub why: Text,
    pub remedy: Remedy,
    /// The hardware is not there, or not known to be, so no cap can keep it in service.
    pub is_absence: bool,
}

/// What an agent is to do for its hardware.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chores {
    /// Each verdict's id, its unit, and whether that is to be reset first.
    pub treatments: Vec<(u64, Unit, bool)>,
    /// The ids of those treatments that include the agent's diagnostic.
    pub diagnoses: Vec<u64>,
    pub reboot: bool,
    pub enable_mig: Vec<GpuUuid>,
}

/// The kinds of event about a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Upkeep {
    #[n(0)]
    GpuOffline,
    #[n(1)]
    GpuOnline,
    #[n(2)]
    NodeDrained,
    #[n(3)]
    NodeResumed,
    #[n(4)]
    NodeRebooted,
    #[n(5)]
    Sick,
    #[n(6)]
    Well,
}

impl Upkeep {
    pub fn as_str(self) -> &'static str {
        ["gpu_offline", "gpu_online", "node_drained", "node_resumed", "node_rebooted", "sick", "well"]
            [self as usize]
    }
}

impl Remedy {
    pub fn as_str(self) -> &'static str {
        ["checks", "reset", "reboot", "operator"][self as usize]
    }
}

impl Marks {
    /// The verdict, if it keeps the unit out of service.
    pub fn in_force(&self) -> Option<&Verdict> {
        self.health.verdict.as_ref().filter(|verdict| verdict.is_out)
    }

    /// Why the unit gets no work. `withdrawn` is the word for what an operator does to it.
    pub fn why_out(&self, withdrawn: &str) -> Option<Text> {
        let by_operator = self.withdrawal.as_ref().map(|it| format!("{withdrawn} {it}"));
        let state = |verdict: &Verdict| if verdict.is_suspicion.is_some() { "under test" } else { "sick" };
        let why = by_operator.or_else(|| self.in_force().map(|it| format!("{}: {}", state(it), it.why)))?;
        Some(why.as_str().into())
    }
}

/// "by ada: a new fan".
impl fmt::Display for Withdrawal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {}", self.by)?;
        self.reason.iter().try_for_each(|reason| write!(f, ": {reason}"))
    }
}
