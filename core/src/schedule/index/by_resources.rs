//! Finds nodes with enough room without looking at those that lack it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::model::{GpuKind, GpuNeed, Hosting, Mode, Node, NodeName, Ppm, Resources, Shape};

/// A sample looks at so many amounts of free GPU in a class, and so many nodes from either end of each.
const SAMPLED_AMOUNTS: usize = 24;
const SAMPLED_NODES: usize = 8;

/// Sorted so that the first entry that is large enough is the tightest fit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// In millionths: the rest of one shared GPU, or all of a node's idle GPUs.
    gpus: u64,
    cpu_milli: i64,
    memory_mib: i64,
    /// `None` only in the bounds of a search.
    node: Option<NodeName>,
}

/// Whose jobs a node can run, and the kinds and modes of its GPUs.
type Class = (Hosting, Arc<[(GpuKind, Mode)]>);

/// One node's entries in a [`ResourceIndex`].
#[derive(Clone, Debug, PartialEq)]
pub struct Entries {
    class: Class,
    with_gpus: Vec<Key>,
    without: Key,
}

impl Entries {
    pub fn new(node: &Node, room: &Resources) -> Entries {
        let key = |gpus| Key {
            gpus,
            cpu_milli: room.cpu_milli,
            memory_mib: room.memory_mib,
            node: Some(node.name.clone()),
        };
        let (mut idle, mut with_gpus) = (0, Vec::new());
        for (slot, gpu) in node.gpus.iter().enumerate().filter(|(_, gpu)| gpu.is_in_service()) {
            let left = room.gpu_units[slot];
            if left == gpu.units() as i64 && !gpu.terms.is_intruded {
                idle += Ppm::WHOLE.0;
            } else if let left @ 1.. = left - gpu.outside_units()
                && !room.is_crowded(slot, gpu)
            {
                with_gpus.push(key((left as u64 / gpu.kind.memory.0).max(1)));
            }
        }
        with_gpus.extend((idle > 0).then(|| key(idle)));
        let kinds: BTreeSet<_> = node.gpus.iter().map(|gpu| (&gpu.kind, gpu.terms.mode)).collect();
        let kinds = kinds.into_iter().map(|(kind, mode)| (kind.clone(), mode)).collect();
        Entries { class: (node.hosting(), kinds), with_gpus, without: key(idle) }
    }
}

#[derive(Debug, Default)]
pub struct ResourceIndex {
    with_gpus: BTreeMap<Class, BTreeSet<Key>>,
    /// Every node once, for requests without a GPU.
    without: BTreeMap<Hosting, BTreeSet<Key>>,
    probes: Cell<u64>,
}

impl PartialEq for ResourceIndex {
    fn eq(&self, other: &ResourceIndex) -> bool {
        (&self.with_gpus, &self.without) == (&other.with_gpus, &other.without)
    }
}

impl ResourceIndex {
    pub fn insert(&mut self, entries: &Entries) {
        if !entries.with_gpus.is_empty() {
            self.with_gpus
                .entry(entries.class.clone())
                .or_default()
                .extend(entries.with_gpus.iter().cloned());
        }
        self.without.entry(entries.class.0.clone()).or_default().insert(entries.without.clone());
    }

    pub fn remove(&mut self, entries: &Entries) {
        if let Some(keys) = self.with_gpus.get_mut(&entries.class) {
            for key in &entries.with_gpus {
                keys.remove(key);
            }
            if keys.is_empty() {
                self.with_gpus.remove(&entries.class);
            }
        }
        if let Some(keys) = self.without.get_mut(&entries.class.0)
            && keys.remove(&entries.without)
            && keys.is_empty()
        {
            self.without.remove(&entries.class.0);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.without.is_empty()
    }

    pub fn probes(&self) -> u64 {
        self.probes.get()
    }

    pub fn count_probes(&self, count: usize) {
        self.probes.set(self.probes.get() + count as u64);
    }

    /// Up to `most` nodes that `check` takes, tightest first. `check` sees every node that could
    /// hold its part of `shape`, and a few that cannot where a node has GPUs of several kinds.
    pub fn search<T>(
        &self,
        shape: &Shape,
        most: usize,
        mut check: impl FnMut(&NodeName) -> Option<T>,
    ) -> Vec<T> {
        if most == 0 {
            return Vec::new();
        }
        if shape.is_pinned() {
            return shape.named_nodes().filter_map(check).take(most).collect();
        }
        let mut found: Vec<(&Key, T)> = Vec::new();
        let mut seen = BTreeSet::new();
        for (keys, least_gpus) in self.sets_for(shape) {
            let enough = found.len() + most;
            self.scan(keys, least_gpus, shape, |key| {
                let unseen = key.node.as_ref().filter(|&node| seen.insert(node));
                found.extend(unseen.and_then(&mut check).map(|item| (key, item)));
                if found.len() < enough { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
        }
        found.sort_by_key(|&(key, _)| key);
        found.into_iter().take(most).map(|(_, item)| item).collect()
    }

    /// Up to `most` unlike nodes that seem to have room, tightest first: for each class, and each
    /// amount of free GPU, those with the least and the most CPUs. Only the tightest `remainders`
    /// sizes of shared GPU count.
    pub fn sample(&self, shape: &Shape, remainders: usize, most: usize) -> Vec<&NodeName> {
        let (cpu_milli, memory_mib) = (shape.cpus.0 as i64, shape.memory.0 as i64);
        let start = |gpus, cpu_milli| Key { gpus, cpu_milli, memory_mib: i64::MIN, node: None };
        let is_enough = |key: &&Key| {
            self.count_probes(1);
            key.memory_mib >= memory_mib
        };
        let mut sets = self.sets_for(shape);
        if shape.gpus == GpuNeed::None {
            let classes = self.with_gpus.iter().filter(|(class, _)| class.0.serves(shape.run_as.as_ref()));
            sets.extend(classes.map(|(_, keys)| (keys, Ppm::WHOLE.0)));
        }
        let mut found = Vec::new();
        for (keys, mut least) in sets.into_iter().take(most) {
            let mut remainders_left = remainders;
            for _ in 0..SAMPLED_AMOUNTS {
                let Some(&Key { gpus, .. }) = keys.range(start(least, i64::MIN)..).next() else { break };
                self.count_probes(1);
                let run = keys.range(start(gpus, cpu_milli)..start(gpus + 1, i64::MIN));
                let fewest_cpus = run.clone().take(SAMPLED_NODES).find(is_enough);
                let before = found.len();
                found.extend(fewest_cpus.into_iter().chain(run.rev().take(SAMPLED_NODES).find(is_enough)));
                remainders_left = remainders_left.saturating_sub(usize::from(found.len() > before));
                least = if remainders_left == 0 { Ppm::WHOLE.0.max(gpus + 1) } else { gpus + 1 };
            }
        }
        found.sort();
        found.dedup();
        // Thinned evenly, to keep some of the emptiest too.
        let step = found.len().div_ceil(most).max(1);
        found.into_iter().step_by(step).filter_map(|key| key.node.as_ref()).collect()
    }

    /// The sets in which `shape` may find room, each with the least `Key::gpus` that it needs there.
    fn sets_for(&self, shape: &Shape) -> Vec<(&BTreeSet<Key>, u64)> {
        let serves = |hosting: &Hosting| hosting.serves(shape.run_as.as_ref());
        if shape.gpus == GpuNeed::None {
            return self.without.iter().filter(|(it, _)| serves(it)).map(|(_, keys)| (keys, 0)).collect();
        }
        let sets = self.with_gpus.iter().filter(|(class, _)| serves(&class.0)).filter_map(|(class, keys)| {
            let largest = class
                .1
                .iter()
                .filter(|(kind, mode)| mode.serves(shape) && shape.accepts(kind))
                .map(|(kind, _)| kind.memory)
                .max()?;
            match shape.gpus {
                GpuNeed::Memory(amount) => {
                    (amount <= largest).then(|| (keys, amount.0 * Ppm::WHOLE.0 / largest.0))
                }
                _ => Some((keys, shape.gpus_per_node().0)),
            }
        });
        sets.collect()
    }

    /// Visits the keys with enough of everything. One seek passes a whole run of nodes that lack CPU
    /// or memory, so the cost follows the number of distinct amounts and not the number of nodes.
    fn scan<'a>(
        &self,
        keys: &'a BTreeSet<Key>,
        gpus: u64,
        shape: &Shape,
        mut visit: impl FnMut(&'a Key) -> ControlFlow<()>,
    ) {
        let (cpu_milli, memory_mib) = (shape.cpus.0 as i64, shape.memory.0 as i64);
        let seek = |gpus, cpu_milli| keys.range(Key { gpus, cpu_milli, memory_mib, node: None }..);
        let mut rest = seek(gpus, cpu_milli);
        while let Some(key) = rest.next() {
            self.count_probes(1);
            if key.cpu_milli < cpu_milli || key.memory_mib < memory_mib {
                rest = seek(key.gpus, key.cpu_milli.max(cpu_milli));
            } else if visit(key).is_break() {
                return;
            }
        }
    }
}
