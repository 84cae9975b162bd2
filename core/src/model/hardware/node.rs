//! Machines and their GPUs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use minicbor::{Decode, Encode};

use crate::model::{
    EffectiveGpuConfig, GpuUuid, Invalid, Mib, Mig, MilliCpus, Name, NodeName, Text, UserName, count,
};

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Node {
    #[n(0)]
    pub name: NodeName,
    #[n(1)]
    pub cpus: MilliCpus,
    #[n(2)]
    pub memory: Mib,
    #[n(3)]
    pub gpus: Vec<Gpu>,
    /// No such hardware exists.
    #[n(4)]
    pub simulated: bool,
    /// Set if an agent runs the node.
    #[n(5)]
    pub host: Option<Host>,
    /// Where it stands, such as `rack` = `r1`.
    #[n(6)]
    #[cbor(default)]
    pub labels: BTreeMap<Name, Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Host {
    /// Where the other nodes of a job reach it.
    #[n(0)]
    pub address: Name,
    /// Set if the agent is not root.
    #[n(1)]
    pub only_account: Option<UserName>,
    /// What it cannot enforce or offer, for people.
    #[n(2)]
    pub gaps: Vec<Text>,
    #[n(3)]
    #[cbor(default)]
    pub can: Abilities,
    /// The same for all agents and clients on one machine, until that is restarted.
    #[n(4)]
    pub machine: Option<Name>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Abilities {
    #[n(0)]
    pub mps: bool,
    /// Turn MIG on, and create instances.
    #[n(1)]
    pub partition: bool,
    #[n(2)]
    pub reboot: bool,
    /// Set if it has a diagnostic for GPUs that are under suspicion. It is never false.
    #[n(3)]
    pub diagnose: Option<bool>,
}

impl Host {
    /// One that runs anybody's jobs, and has no further abilities.
    pub fn at(address: Name) -> Host {
        Host { address, only_account: None, gaps: Vec::new(), can: Abilities::default(), machine: None }
    }
}

/// Whose jobs a node can run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hosting {
    Nobody,
    Only(UserName),
    Anybody,
}

/// What the accounts, nodes and GPUs of `gpulease bench` begin with.
pub const BENCH_PREFIX: &str = "gpulease-bench-";

impl Hosting {
    /// A lease that a client holds has no account, and can be anywhere but on the nodes of a benchmark.
    pub fn serves(&self, run_as: Option<&UserName>) -> bool {
        match (self, run_as) {
            (Hosting::Only(only), Some(account)) => only == account,
            (Hosting::Only(only), None) => !only.starts_with(BENCH_PREFIX),
            (Hosting::Nobody, Some(_)) => false,
            (Hosting::Anybody, _) | (Hosting::Nobody, None) => true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Gpu {
    /// The identity, unique in the fleet. An index can change at a reboot.
    #[n(0)]
    pub uuid: GpuUuid,
    #[n(1)]
    pub index: u32,
    #[n(2)]
    pub kind: GpuKind,
    #[n(3)]
    pub wiring: Option<Box<Wiring>>,
    /// What its agent finds wrong with it. Then it is not granted.
    #[n(4)]
    pub fault: Option<Text>,
    /// Set while MIG is on.
    #[n(5)]
    pub mig: Option<Box<Mig>>,
    #[cbor(skip)]
    pub terms: EffectiveGpuConfig,
}

impl Gpu {
    pub fn new(uuid: GpuUuid, index: u32, kind: GpuKind) -> Gpu {
        Gpu { uuid, index, kind, wiring: None, fault: None, mig: None, terms: EffectiveGpuConfig::default() }
    }

    /// Why it gets no new work.
    pub fn why_out(&self) -> Option<&Text> {
        self.terms.out.as_ref().or(self.fault.as_ref())
    }

    pub fn is_in_service(&self) -> bool {
        self.why_out().is_none()
    }
}

/// Where a GPU sits in its machine, as far as its agent could tell.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Wiring {
    /// Of its device file, which is neither its index nor its CUDA ordinal.
    #[n(0)]
    pub minor: Option<u32>,
    #[n(1)]
    pub bus: Option<Name>,
    #[n(2)]
    pub numa: Option<u32>,
    /// The index of each other GPU, and the kind of link to it.
    #[n(3)]
    pub links: Vec<(u32, Name)>,
}

/// All that a request can choose a GPU by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct GpuKind {
    #[n(0)]
    pub model: Name,
    /// Usable memory; never zero.
    #[n(1)]
    pub memory: Mib,
    #[n(2)]
    pub capability: Option<Capability>,
}

/// A CUDA compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Capability {
    #[n(0)]
    pub major: u8,
    #[n(1)]
    pub minor: u8,
}

impl GpuKind {
    /// Whether `wanted` is whole words of the model, in any case: `a100` names
    /// "NVIDIA A100-SXM4-80GB", and `A10` does not.
    pub fn is_model(&self, wanted: &str) -> bool {
        names_model(wanted, &self.model)
    }
}

pub(crate) fn names_model(wanted: &str, model: &str) -> bool {
    let (model, wanted) = (model.as_bytes(), wanted.as_bytes());
    let in_word = |at: Option<usize>| at.and_then(|at| model.get(at)).is_some_and(u8::is_ascii_alphanumeric);
    !wanted.is_empty()
        && model.windows(wanted.len()).enumerate().any(|(at, part)| {
            part.eq_ignore_ascii_case(wanted)
                && !in_word(at.checked_sub(1))
                && !in_word(Some(at + part.len()))
        })
}

impl Capability {
    pub fn parse(field: &str, text: &str) -> Result<Capability, Invalid> {
        let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
        match (major.parse(), minor.parse()) {
            (Ok(major @ 1..), Ok(minor)) => Ok(Capability { major, minor }),
            _ => Err(Invalid::value(field, text, "is not a compute capability; write it like 8.0")),
        }
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl Node {
    pub fn hosting(&self) -> Hosting {
        match &self.host {
            None => Hosting::Nobody,
            Some(host) => host.only_account.clone().map_or(Hosting::Anybody, Hosting::Only),
        }
    }

    /// Whether a list in the policy means this node: by its name, by `*` or by a label such as `rack=r1`.
    pub fn is_among(&self, list: &BTreeSet<Name>) -> bool {
        let has_label = |(key, value): (&Name, &Name)| list.contains(format!("{key}={value}").as_str());
        list.contains(&*self.name) || list.contains("*") || self.labels.iter().any(has_label)
    }

    /// The position in `gpus` of the GPU with this UUID.
    pub fn slot(&self, uuid: &GpuUuid) -> Option<usize> {
        self.gpus.iter().position(|gpu| gpu.uuid == *uuid)
    }

    pub fn gpu(&self, uuid: &GpuUuid) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == *uuid)
    }

    /// The distinct kinds of GPU here, sorted.
    pub fn kinds(&self) -> Vec<GpuKind> {
        let mut kinds: Vec<_> = self.gpus.iter().map(|gpu| gpu.kind.clone()).collect();
        kinds.sort();
        kinds.dedup();
        kinds
    }

    /// "8 x H100 (80GiB), 96 CPUs and 1TiB of memory".
    pub fn describe(&self) -> String {
        let of_kind = |kind: &GpuKind| {
            let n = self.gpus.iter().filter(|gpu| gpu.kind == *kind).count();
            format!("{n} x {} ({})", kind.model, kind.memory)
        };
        let kinds: Vec<_> = self.kinds().iter().map(of_kind).collect();
        let gpus = if kinds.is_empty() { "no GPU".into() } else { kinds.join(", ") };
        format!("{gpus}, {} and {} of memory", count(self.cpus, "CPU"), self.memory)
    }
}
