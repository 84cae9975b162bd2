//! What a user asks for.

use std::collections::BTreeSet;
use std::fmt;

use minicbor::{Decode, Encode};

use crate::model::{
    Capability, Constraint, GpuKind, Invalid, Mib, MilliCpus, Name, NodeName, Ppm, Profile, Shared, Span,
    UserName, count, host_list, limits,
};

/// Higher is stronger.
pub type Priority = u32;

/// The nodes that a request lists.
pub type NodeSet = Shared<BTreeSet<NodeName>>;

/// What one node must supply of its GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum GpuNeed {
    #[default]
    #[n(0)]
    None,
    #[n(1)]
    Whole(#[n(0)] u32),
    #[n(2)]
    Fraction(#[n(0)] Ppm),
    #[n(3)]
    Memory(#[n(0)] Mib),
    #[n(4)]
    Mig(#[n(0)] Profile),
}

/// The part of a request that decides where it fits. Amounts are per node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Shape {
    #[n(0)]
    pub nodes: u32,
    #[n(1)]
    pub gpus: GpuNeed,
    #[n(2)]
    pub cpus: MilliCpus,
    #[n(3)]
    pub memory: Mib,
    /// Any of these will do; empty means any at all.
    #[n(4)]
    pub models: Vec<Name>,
    #[n(5)]
    pub node: Option<NodeName>,
    #[n(6)]
    pub min_gpu_memory: Option<Mib>,
    #[n(7)]
    pub min_capability: Option<Capability>,
    #[n(8)]
    pub max_capability: Option<Capability>,
    /// Set for a job, which needs an agent that can run it under this account.
    #[n(9)]
    pub run_as: Option<UserName>,
    /// A label that all of its nodes must have, with one value.
    #[n(10)]
    pub within: Option<Name>,
    /// Set when a job is admitted: `cpus` or `memory` of zero then means the node's default, not none.
    #[n(11)]
    pub takes_defaults: Option<bool>,
    /// Any of these will do. A single one is in `node`.
    #[n(12)]
    pub among: Option<NodeSet>,
    #[n(13)]
    pub excluded: Option<NodeSet>,
    #[n(14)]
    pub constraint: Option<Shared<Constraint>>,
    /// Set for a job that takes all of each node's CPUs, and all its memory unless it asks for an amount.
    #[n(15)]
    pub is_exclusive: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Request {
    #[n(0)]
    pub shape: Shape,
    #[n(1)]
    pub priority: Priority,
    #[n(2)]
    pub ttl: Span,
    /// Only on nodes where the user has no other lease.
    #[n(3)]
    pub spread: bool,
    #[n(4)]
    pub name: Option<Name>,
    /// `None` takes the policy's default.
    #[n(5)]
    pub grace: Option<Span>,
    #[n(6)]
    pub time_limit: Option<Span>,
    /// `None` takes the user's own: see [`crate::model::Rules::queue_of`].
    #[n(7)]
    pub queue: Option<Name>,
    #[n(8)]
    pub class: Option<Name>,
    /// Set when the request is admitted, unless an admin made it: see [`crate::model::Rules::priorities`].
    #[n(9)]
    pub is_unprivileged: Option<bool>,
    /// What its use is billed to. It has no bearing on scheduling.
    #[n(10)]
    pub project: Option<Name>,
    /// It stands so many levels of priority further back in the queue. That gives nobody a right to preempt it.
    #[n(11)]
    pub nice: Option<Priority>,
}

/// One call to acquire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ask {
    pub request: Request,
    /// Whether it may queue and preempt.
    pub wait: bool,
    pub key: Option<RequestKey>,
}

/// A request id, as hashes so that its size is fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct RequestKey {
    /// Of the user and the id that they chose.
    #[n(0)]
    pub id: (u64, u64),
    /// Of what they asked for, to tell a retry from a different request under the same id.
    #[n(1)]
    pub fingerprint: u64,
}

impl Request {
    /// Whether it may run for longer than `earlier` may.
    pub fn is_longer_than(&self, earlier: &Request) -> bool {
        earlier.time_limit.is_some_and(|old| self.time_limit.is_none_or(|new| new > old))
    }
}

impl Shape {
    /// Whether the nodes that the request names or excludes leave it this one.
    pub fn allows(&self, node: &NodeName) -> bool {
        self.node.as_ref().is_none_or(|only| only == node)
            && self.among.as_ref().is_none_or(|listed| listed.contains(node))
            && self.excluded.as_ref().is_none_or(|listed| !listed.contains(node))
    }

    /// Whether the node's name and its features are such as the request wants.
    pub fn selects(&self, node: &crate::model::Node) -> bool {
        self.allows(&node.name) && self.constraint.as_ref().is_none_or(|wanted| wanted.is_met_by(node))
    }

    /// Whether the request names the nodes that it may have.
    pub fn is_pinned(&self) -> bool {
        self.node.is_some() || self.among.is_some()
    }

    /// The nodes that it may have, if [`Shape::is_pinned`].
    pub fn named_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.node.iter().chain(self.among.iter().flat_map(|listed| listed.iter()))
    }

    /// The same request for any node.
    pub fn anywhere(&self) -> Shape {
        Shape { node: None, among: None, excluded: None, constraint: None, ..self.clone() }
    }

    /// The same request for only this model, if one is given.
    pub fn narrowed_to(&self, model: Option<&Name>) -> Shape {
        Shape {
            models: model.map_or_else(|| self.models.clone(), |model| vec![model.clone()]),
            ..self.clone()
        }
    }

    /// The size of its lists of nodes. A snapshot has them once for each job.
    pub fn listed_bytes(&self) -> usize {
        self.among
            .iter()
            .chain(&self.excluded)
            .flat_map(|listed| listed.iter())
            .map(|name| name.len() + 2)
            .sum()
    }

    /// Whether it names enough nodes for its size, and excludes none of them.
    pub fn check_nodes(&self) -> Result<(), Invalid> {
        let named = self.named_nodes().filter(|name| self.allows(name)).count();
        match (named, self.nodes as usize) {
            _ if !self.is_pinned() => Ok(()),
            (0, _) => Err(Invalid::new("exclude", "has every node that node names")),
            (1, 2..) => Err(Invalid::new("node", "names one node, so nodes must be 1")),
            (named, nodes) if named < nodes => {
                Err(Invalid::new("node", format!("names {named} nodes, and nodes is {nodes}")))
            }
            _ => Ok(()),
        }
    }

    /// Whether the request would take a GPU of this kind, were it idle.
    pub fn accepts(&self, kind: &GpuKind) -> bool {
        self.accepts_model(&kind.model)
            && self.min_gpu_memory.is_none_or(|least| kind.memory >= least)
            && self.min_capability.is_none_or(|least| kind.capability.is_some_and(|c| c >= least))
            && self.max_capability.is_none_or(|most| kind.capability.is_some_and(|c| c <= most))
    }

    /// Whether it asks for something, and not for more than a lease can have.
    pub fn check_size(&self) -> Result<(), Invalid> {
        let (all, most) = (self.gpus.devices() as u64 * u64::from(self.nodes), limits::GPUS_PER_LEASE);
        match all {
            0 if self.cpus.0 == 0 && self.memory.0 == 0 => Err(Invalid::new(
                "gpus",
                "is 0 and neither cpus nor memory is given, so nothing is asked for",
            )),
            _ if all > most.into() => {
                Err(Invalid::new("gpus times nodes", format!("must be from 0 to {most}, not {all}")))
            }
            _ => Ok(()),
        }
    }

    pub fn accepts_model(&self, model: &str) -> bool {
        self.models.is_empty()
            || self.models.iter().any(|wanted| crate::model::hardware::node::names_model(wanted, model))
    }

    /// The GPUs asked for in all. Zero for memory or an instance, whose size depends on where it lands.
    pub fn least_gpus(&self) -> Ppm {
        Ppm(self.gpus_per_node().0 * u64::from(self.nodes))
    }

    pub fn gpus_per_node(&self) -> Ppm {
        match self.gpus {
            GpuNeed::None | GpuNeed::Memory(_) | GpuNeed::Mig(_) => Ppm(0),
            GpuNeed::Whole(n) => Ppm::of_gpus(n.into()),
            GpuNeed::Fraction(part) => part,
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gpus = match self.gpus {
            GpuNeed::None => None,
            GpuNeed::Whole(n) => Some(count(n, "GPU")),
            GpuNeed::Fraction(part) => Some(format!("{part} of a GPU")),
            GpuNeed::Memory(amount) => Some(format!("{amount} of a GPU")),
            GpuNeed::Mig(profile) => Some(format!("a MIG instance {profile}")),
        };
        let parts = [
            gpus,
            (!self.models.is_empty()).then(|| format!("model {}", self.models.join(" or "))),
            self.min_gpu_memory.map(|least| format!("GPU memory {least} or more")),
            self.min_capability.map(|least| format!("capability {least} or more")),
            self.max_capability.map(|most| format!("capability {most} or less")),
            (self.cpus.0 > 0).then(|| count(self.cpus, "CPU")),
            (self.memory.0 > 0).then(|| format!("{} of memory", self.memory)),
            self.is_exclusive.map(|_| "exclusive".into()),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))?;
        match &self.node {
            Some(node) => write!(f, " on {node}")?,
            None if self.nodes > 1 => write!(f, " on each of {} nodes", self.nodes)?,
            None => {}
        }
        for (word, listed) in [("among", &self.among), ("except", &self.excluded)] {
            listed.iter().try_for_each(|listed| write!(f, " {word} {}", brief_list(listed)))?;
        }
        self.constraint.iter().try_for_each(|wanted| write!(f, " with {}", **wanted))?;
        self.within.iter().try_for_each(|key| write!(f, " within one {key}"))
    }
}

/// A long list is only counted, since reasons quote it.
fn brief_list(nodes: &NodeSet) -> String {
    const MOST_BYTES: usize = 80;
    let list = host_list::compress(nodes.iter().map(|name| &**name));
    if list.len() <= MOST_BYTES { list } else { format!("{} listed nodes", nodes.len()) }
}
