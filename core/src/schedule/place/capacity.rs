//! What the fleet could hold if it were idle.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::{
    EffectiveGpuConfig, Gpu, GpuKind, GpuNeed, Hosting, Mib, MilliCpus, Mode, Name, Node, NodeName, Profile,
    Refusal, RefusalKind, Resources, Shape, count,
};

type NodeShape = (MilliCpus, Mib, Vec<(GpuKind, Mode)>, BTreeSet<Offer>, Hosting);

/// Nodes grouped by their hardware, so that one of each group answers for all.
#[derive(Debug, Default, PartialEq)]
pub struct Capacity {
    groups: BTreeMap<NodeShape, BTreeSet<NodeName>>,
    nodes: BTreeMap<NodeName, Arc<Node>>,
}

/// A profile that some GPU of this kind has, for anyone or with `true` only for jobs.
type Offer = (GpuKind, Profile, bool);

fn shape_of(node: &Node) -> NodeShape {
    let mut offers = BTreeSet::new();
    for (gpu, on_demand) in node.gpus.iter().flat_map(|gpu| [(gpu, false), (gpu, gpu.terms.on_demand)]) {
        offers.extend(
            profiles(gpu, on_demand).into_iter().map(|profile| (gpu.kind.clone(), profile, on_demand)),
        );
    }
    let gpus = node.gpus.iter().map(|gpu| (gpu.kind.clone(), gpu.terms.mode)).collect();
    (node.cpus, node.memory, gpus, offers, node.hosting())
}

fn profiles(gpu: &Gpu, on_demand: bool) -> BTreeSet<Profile> {
    gpu.mig.iter().flat_map(|mig| mig.offers(on_demand)).map(|instance| instance.profile).collect()
}

/// The node as it would be with all its GPUs in service, and no outsiders on them.
pub fn mended(node: &Arc<Node>) -> Arc<Node> {
    let is_busy = |gpu: &Gpu| gpu.terms.outside.0 > 0 || gpu.mig.iter().any(|mig| !mig.busy.is_empty());
    let mut node = node.clone();
    if node.gpus.iter().any(|gpu| !gpu.is_in_service() || is_busy(gpu)) {
        for gpu in &mut Arc::make_mut(&mut node).gpus {
            gpu.fault = None;
            gpu.terms = EffectiveGpuConfig { outside: Mib(0), is_intruded: false, out: None, ..gpu.terms };
            gpu.mig.iter_mut().for_each(|mig| mig.busy.clear());
        }
    }
    node
}

fn could_hold(node: &Node, shape: &Shape) -> bool {
    Resources::of(node).can_fit(node, shape)
}

/// Says so if it is the way in which `nodes` are shared that keeps `shape` from all their GPUs.
fn wrong_mode<'a>(nodes: impl Iterator<Item = &'a Node>, shape: &Shape) -> Option<String> {
    let gpus: Vec<_> = nodes.flat_map(|node| &node.gpus).filter(|gpu| shape.accepts(&gpu.kind)).collect();
    let all = |of: &dyn Fn(&Gpu) -> bool| {
        gpus.iter().flat_map(|gpu| profiles(gpu, of(gpu))).collect::<BTreeSet<_>>()
    };
    let (own, for_jobs) = (all(&|gpu| gpu.makes_instances_for(shape)), all(&|gpu| gpu.terms.on_demand));
    let listed = for_jobs.iter().map(Profile::to_string).collect::<Vec<_>>().join(", ");
    let is_any = |mode| gpus.iter().any(|gpu| gpu.terms.mode == mode);
    Some(match shape.gpus {
        _ if gpus.is_empty() => return None,
        GpuNeed::Mig(profile) if own.contains(&profile) => return None,
        GpuNeed::Mig(profile) if for_jobs.contains(&profile) => {
            "no such instance exists, and one is made only for a job; use `gpulease run` or `submit`".into()
        }
        GpuNeed::Mig(_) if for_jobs.is_empty() => "no GPU that it accepts has MIG instances".into(),
        GpuNeed::Mig(_) => format!("the MIG profiles are {listed}"),
        _ if gpus.iter().any(|gpu| gpu.terms.mode.serves(shape)) => return None,
        _ if is_any(Mode::Mps) => {
            "shares run under MPS, so only a job can have one; use `gpulease run` or `submit`".into()
        }
        _ if is_any(Mode::Exclusive) => "the GPUs are exclusive; ask for a whole one".into(),
        _ if for_jobs.is_empty() => "the GPUs are in MIG mode, and have no instances".into(),
        _ => format!("the GPUs are in MIG mode; ask for one of {listed} with --mig"),
    })
}

fn never_fits(shape: &Shape, why: &str) -> Refusal {
    Refusal::new(RefusalKind::NeverFits, format!("no node could ever hold {shape}: {why}"))
}

impl Capacity {
    /// With `None`, the node has been removed.
    pub fn put(&mut self, name: &NodeName, node: Option<&Arc<Node>>) {
        if let Some(old) = self.nodes.remove(name).map(|old| shape_of(&old))
            && let Some(names) = self.groups.get_mut(&old)
            && names.remove(name)
            && names.is_empty()
        {
            self.groups.remove(&old);
        }
        if let Some(node) = node.map(mended) {
            self.groups.entry(shape_of(&node)).or_default().insert(name.clone());
            self.nodes.insert(name.clone(), node);
        }
    }

    /// One node of each group, and how many it stands for.
    fn samples(&self) -> impl Iterator<Item = (&Node, usize)> {
        self.groups.values().filter_map(|names| Some((&*self.nodes[names.first()?], names.len())))
    }

    /// The nodes that could hold their part of `shape`, in service or not.
    pub fn able<'a>(&'a self, shape: &'a Shape) -> impl Iterator<Item = &'a NodeName> {
        let anywhere = shape.anywhere();
        let is_able = move |names: &&BTreeSet<NodeName>| {
            names.first().is_some_and(|name| could_hold(&self.nodes[name], &anywhere))
        };
        self.groups.values().filter(is_able).flatten().filter(|name| shape.selects(&self.nodes[*name]))
    }

    /// Refuses a request that too few of its queue's nodes could hold. `barring` names the queue that lacks a node.
    pub fn check_queue<'a>(
        &self,
        shape: &Shape,
        barring: impl Fn(&Node) -> Option<&'a Name>,
    ) -> Result<(), Refusal> {
        let (mut able, mut queue) = (0, None);
        for name in self.able(shape) {
            match barring(&self.nodes[name]) {
                None if able + 1 == shape.nodes => return Ok(()),
                None => able += 1,
                lacks_it => queue = lacks_it,
            }
        }
        queue.map_or(Ok(()), |queue| {
            let nodes = if able == 0 { "none".into() } else { format!("only {able}") };
            Err(never_fits(shape, &format!("{nodes} of the nodes of queue {queue} could hold that much")))
        })
    }

    /// Refuses a list with a name that no node has, which is most likely mistyped.
    pub fn check_names(&self, shape: &Shape) -> Result<(), Refusal> {
        let mut listed = shape.among.iter().chain(&shape.excluded).flat_map(|listed| listed.iter());
        listed.find(|name| !self.nodes.contains_key(*name)).map_or(Ok(()), |name| {
            Err(Refusal::new(
                RefusalKind::Invalid,
                format!("there is no node {name}; `gpulease nodes` lists them"),
            ))
        })
    }

    pub fn check(&self, shape: &Shape) -> Result<(), Refusal> {
        let Err(refusal) = self.check_shape(shape) else { return Ok(()) };
        let Some(account) = &shape.run_as else { return Err(refusal) };
        // No profile is known until an agent has turned MIG on, which takes it a few seconds.
        let gpus = || self.nodes.values().flat_map(|node| &node.gpus).filter(|gpu| gpu.terms.on_demand);
        let is_early = || gpus().any(|gpu| shape.accepts(&gpu.kind)) && gpus().all(|gpu| gpu.mig.is_none());
        if matches!(shape.gpus, GpuNeed::Mig(_)) && is_early() {
            return Ok(());
        }
        self.check_shape(&Shape { run_as: None, ..shape.clone() }).map_err(|_| refusal)?;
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

    fn check_shape(&self, shape: &Shape) -> Result<(), Refusal> {
        let why = match shape.node.as_ref().map(|name| (name, self.nodes.get(name))) {
            Some((name, None)) => format!("there is no node {name}; `gpulease nodes` lists them"),
            Some((_, Some(node))) if could_hold(node, shape) => return self.check_within(shape),
            Some((name, Some(node))) => wrong_mode([&**node].into_iter(), shape)
                .unwrap_or_else(|| format!("{name} has {}", node.describe())),
            None if shape.constraint.is_some() && !self.nodes.values().any(|node| shape.selects(node)) => {
                "no node has those features, which are the labels and GPU models that `gpulease nodes` shows"
                    .into()
            }
            None if shape.among.is_some() || shape.excluded.is_some() || shape.constraint.is_some() => {
                self.check_shape(&shape.anywhere())?;
                match self.able(shape).take(shape.nodes as usize).count() {
                    able if able == shape.nodes as usize => return self.check_within(shape),
                    0 => "none of those nodes could hold that much".into(),
                    able => format!("only {able} of those nodes could hold that much"),
                }
            }
            None => match self.samples().filter(|(node, _)| could_hold(node, shape)).map(|(_, n)| n).sum() {
                able if able >= shape.nodes as usize => return self.check_within(shape),
                0 => wrong_mode(self.samples().map(|(node, _)| node), shape)
                    .unwrap_or_else(|| self.nearest(shape)),
                able => format!("only {} could hold that much", count(able, "node")),
            },
        };
        Err(never_fits(shape, &why))
    }

    /// For a shape that enough nodes could hold, wherever they stand.
    fn check_within(&self, shape: &Shape) -> Result<(), Refusal> {
        let Some(key) = &shape.within else { return Ok(()) };
        let mut sizes = BTreeMap::<_, u32>::new();
        for value in self.able(shape).filter_map(|name| self.nodes[name].labels.get(key)) {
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
            let gpus =
                || node.gpus.iter().filter(|gpu| gpu.terms.mode.serves(shape) && shape.accepts(&gpu.kind));
            let gpus = match shape.gpus {
                GpuNeed::None => 1,
                GpuNeed::Whole(n) => gpus().count().min(n as usize) as u64,
                GpuNeed::Fraction(_) | GpuNeed::Mig(_) => gpus().count().min(1) as u64,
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
        let kinds: BTreeSet<_> =
            self.groups.keys().flat_map(|(_, _, gpus, ..)| gpus).map(|(kind, ..)| kind).collect();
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
