//! What the fleet could hold if it were idle.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::ledger::Ledger;
use crate::model::{
    GpuKind, GpuNeed, Hosting, Mib, MilliCpus, Name, Node, Refusal, RefusalKind, Room, Shape, count,
};

type NodeShape = (MilliCpus, Mib, Vec<GpuKind>, Hosting);

/// Nodes grouped by their hardware, so that one of each group answers for all.
#[derive(Debug, Default, PartialEq)]
pub struct Capacity {
    groups: BTreeMap<NodeShape, BTreeSet<Name>>,
    nodes: BTreeMap<Name, Arc<Node>>,
}

fn shape_of(node: &Node) -> NodeShape {
    (node.cpus, node.memory, node.gpus.iter().map(|gpu| gpu.kind.clone()).collect(), node.hosting())
}

fn could_hold(node: &Node, shape: &Shape) -> bool {
    if node.gpus.iter().any(|gpu| gpu.fault.is_some()) {
        let mut mended = node.clone();
        mended.gpus.iter_mut().for_each(|gpu| gpu.fault = None);
        return could_hold(&mended, shape);
    }
    Room::of(node).can_fit(node, shape)
}

fn never_fits(shape: &Shape, why: &str) -> Refusal {
    Refusal::new(RefusalKind::NeverFits, format!("no node could ever hold {shape}: {why}"))
}

impl Capacity {
    /// With `None`, the node has been removed.
    pub fn put(&mut self, name: &Name, node: Option<&Arc<Node>>) {
        if let Some(old) = self.nodes.remove(name).map(|old| shape_of(&old))
            && let Some(names) = self.groups.get_mut(&old)
            && names.remove(name)
            && names.is_empty()
        {
            self.groups.remove(&old);
        }
        if let Some(node) = node {
            self.nodes.insert(name.clone(), node.clone());
            self.groups.entry(shape_of(node)).or_default().insert(name.clone());
        }
    }

    /// One node of each group, and how many it stands for.
    fn samples(&self) -> impl Iterator<Item = (&Node, usize)> {
        self.groups.values().filter_map(|names| Some((&*self.nodes[names.first()?], names.len())))
    }

    pub fn check(&self, ledger: &Ledger, shape: &Shape) -> Result<(), Refusal> {
        let Err(refusal) = self.check_shape(ledger, shape) else { return Ok(()) };
        let Some(account) = &shape.run_as else { return Err(refusal) };
        self.check_shape(ledger, &Shape { run_as: None, ..shape.clone() })?;
        let why = match self
            .groups
            .keys()
            .any(|(.., hosting)| matches!(hosting, Hosting::Only(only) if only != account))
        {
            true => format!("an agent that is root, or runs as {account}"),
            false => "an agent; start one there with `gpulease agent`".into(),
        };
        let message =
            format!("no node could ever run a job of {shape}: those that are large enough lack {why}");
        Err(Refusal::new(RefusalKind::NeverFits, message))
    }

    fn check_shape(&self, ledger: &Ledger, shape: &Shape) -> Result<(), Refusal> {
        let why = match shape.node.as_ref().map(|name| (name, ledger.node(name))) {
            Some((name, None)) => format!("there is no node {name}; `gpulease nodes` lists them"),
            Some((_, Some(state))) if could_hold(&state.node, shape) => return self.check_within(shape),
            Some((name, Some(state))) => format!("{name} has {}", state.node.describe()),
            None => match self.samples().filter(|(node, _)| could_hold(node, shape)).map(|(_, n)| n).sum() {
                able if able >= shape.nodes as usize => return self.check_within(shape),
                0 => self.nearest(shape),
                able => format!("only {} could hold that much", count(able, "node")),
            },
        };
        Err(never_fits(shape, &why))
    }

    /// For a shape that enough nodes could hold, wherever they stand.
    fn check_within(&self, shape: &Shape) -> Result<(), Refusal> {
        let Some(key) = &shape.within else { return Ok(()) };
        let is_able = |names: &&BTreeSet<Name>| {
            let sample = shape.node.as_ref().map_or(names.first(), |name| names.get(name));
            sample.is_some_and(|name| could_hold(&self.nodes[name], shape))
        };
        let able = self.groups.values().filter(is_able).flatten();
        let able = able.filter(|name| shape.node.as_ref().is_none_or(|only| only == *name));
        let mut sizes = BTreeMap::<_, u32>::new();
        for value in able.filter_map(|name| self.nodes[name].labels.get(key)) {
            let size = sizes.entry(value).or_default();
            *size += 1;
            if *size == shape.nodes {
                return Ok(());
            }
        }
        let why = match sizes.into_iter().max_by_key(|&(value, size)| (size, Reverse(value))) {
            Some((value, size)) => {
                format!(
                    "the largest {key}, {value}, has only {} that could hold that much",
                    count(size, "node")
                )
            }
            None => {
                format!("none that is large enough has the label {key}; `gpulease nodes` shows their labels")
            }
        };
        Err(never_fits(shape, &why))
    }

    /// Describes the node that has the most of the first thing that all lack.
    fn nearest(&self, shape: &Shape) -> String {
        if self.nodes.is_empty() {
            return "the cluster has no nodes; add some with `gpulease agent` or `gpulease node import FILE`"
                .into();
        }
        let reach = |node: &&Node| {
            let gpus = || node.gpus.iter().filter(|gpu| shape.accepts(&gpu.kind));
            let gpus = match shape.gpus {
                GpuNeed::None => 1,
                GpuNeed::Whole(n) => gpus().count().min(n as usize) as u64,
                GpuNeed::Fraction(_) => gpus().count().min(1) as u64,
                GpuNeed::Memory(amount) => gpus().map(|gpu| gpu.kind.memory.min(amount).0).max().unwrap_or(0),
            };
            (gpus, node.cpus.min(shape.cpus), node.memory.min(shape.memory))
        };
        match self.samples().map(|(node, _)| node).max_by_key(reach).filter(|node| reach(node).0 > 0) {
            Some(node) => format!("the largest, {}, has {}", node.name, node.describe()),
            None => format!("the fleet has {}", self.kinds()),
        }
    }

    fn kinds(&self) -> String {
        const MOST_NAMED: usize = 12;
        let kinds: BTreeSet<_> = self.groups.keys().flat_map(|(_, _, kinds, _)| kinds).collect();
        let describe = |kind: &&GpuKind| match kind.capability {
            Some(capability) => format!("{} ({}, capability {capability})", kind.model, kind.memory),
            None => format!("{} ({})", kind.model, kind.memory),
        };
        let named = kinds.iter().take(MOST_NAMED).map(describe).collect::<Vec<_>>().join(", ");
        match kinds.len() {
            0 => "no GPUs".into(),
            1..=MOST_NAMED => format!("only {named}"),
            _ => format!("{named} and others"),
        }
    }
}
