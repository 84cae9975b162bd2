//! Parts of a node, and the one definition of "does it fit".
//!
//! A GPU of M MiB has M million units. A fraction in millionths and an amount in MiB are then both
//! whole numbers of units, so ten tenths fill a GPU exactly, and so do three times 4 GiB of 12.

use std::collections::BTreeSet;

use minicbor::{Decode, Encode};

use super::links::best_linked;
use super::{Gpu, GpuNeed, Mib, MilliCpus, Name, Node, Ppm, Shape};

/// A lease's part of one node.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Slice {
    #[n(0)]
    pub node: Name,
    #[n(1)]
    pub cpus: MilliCpus,
    #[n(2)]
    pub memory: Mib,
    #[n(3)]
    pub gpus: Vec<GpuPart>,
}

/// All or part of one GPU. It repeats the GPU's index and size so that it can be shown by itself.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct GpuPart {
    #[n(0)]
    pub uuid: Name,
    #[n(1)]
    pub index: u32,
    #[n(2)]
    pub gpu_memory: Mib,
    #[n(3)]
    pub units: u64,
}

/// What is left of a node. Signed, so that an over-commitment shows instead of wrapping.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Room {
    pub cpu_milli: i64,
    pub memory_mib: i64,
    /// In the order of `Node::gpus`.
    pub gpu_units: Vec<i64>,
}

impl Gpu {
    pub fn units(&self) -> u64 {
        self.kind.memory.0 * Ppm::WHOLE.0
    }
}

impl GpuPart {
    pub fn fraction(&self) -> Ppm {
        Ppm(self.units / self.gpu_memory.0)
    }

    pub fn memory(&self) -> Mib {
        Mib(self.units / Ppm::WHOLE.0)
    }
}

impl Slice {
    /// How many GPUs these slices come to.
    pub fn total_gpus<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> Ppm {
        Ppm(slices.into_iter().flat_map(|slice| &slice.gpus).map(|part| part.fraction().0).sum())
    }

    /// Whether `slices` are on as many different nodes as `shape` asks for.
    pub fn one_on_each_node(slices: &[Slice], shape: &Shape) -> bool {
        let nodes: BTreeSet<_> = slices.iter().map(|slice| &slice.node).collect();
        nodes.len() == slices.len() && nodes.len() == shape.nodes as usize
    }

    /// Whether `node` could be given this now. One that it holds already stays, whatever has changed.
    pub fn can_run(&self, node: &Node, shape: &Shape) -> bool {
        let is_sound =
            |part: &GpuPart| node.slot(&part.uuid).is_some_and(|slot| node.gpus[slot].fault.is_none());
        node.hosting().serves(shape.run_as.as_ref()) && self.gpus.iter().all(is_sound)
    }

    /// Whether this is exactly what `shape` asks of one node, out of GPUs that `node` has.
    pub fn satisfies(&self, node: &Node, shape: &Shape) -> bool {
        let is_right = |(at, part): (usize, &GpuPart)| {
            let gpu = node.slot(&part.uuid).map(|slot| &node.gpus[slot]);
            gpu.is_some_and(|gpu| shape.accepts(&gpu.kind) && *part == shape.gpus.part_of(gpu))
                && self.gpus[..at].iter().all(|earlier| earlier.uuid != part.uuid)
        };
        shape.node.as_ref().is_none_or(|wanted| *wanted == node.name)
            && (self.cpus, self.memory) == (shape.cpus, shape.memory)
            && self.gpus.len() == shape.gpus.devices()
            && self.gpus.iter().enumerate().all(is_right)
    }
}

impl GpuNeed {
    /// How many GPUs it touches.
    pub fn devices(self) -> usize {
        match self {
            GpuNeed::None => 0,
            GpuNeed::Whole(n) => n as usize,
            GpuNeed::Fraction(_) | GpuNeed::Memory(_) => 1,
        }
    }

    fn units_of(self, gpu: &Gpu) -> u64 {
        match self {
            GpuNeed::None => 0,
            GpuNeed::Whole(_) => gpu.units(),
            GpuNeed::Fraction(part) => part.0 * gpu.kind.memory.0,
            GpuNeed::Memory(amount) => amount.0 * Ppm::WHOLE.0,
        }
    }

    fn part_of(self, gpu: &Gpu) -> GpuPart {
        GpuPart {
            uuid: gpu.uuid.clone(),
            index: gpu.index,
            gpu_memory: gpu.kind.memory,
            units: self.units_of(gpu),
        }
    }
}

impl Room {
    /// All of an idle node.
    pub fn of(node: &Node) -> Room {
        Room {
            cpu_milli: node.cpus.0 as i64,
            memory_mib: node.memory.0 as i64,
            gpu_units: node.gpus.iter().map(|gpu| gpu.units() as i64).collect(),
        }
    }

    pub fn none_of(node: &Node) -> Room {
        Room { cpu_milli: 0, memory_mib: 0, gpu_units: vec![0; node.gpus.len()] }
    }

    pub fn take(&mut self, node: &Node, slice: &Slice) {
        self.shift(node, slice, -1);
    }

    pub fn give(&mut self, node: &Node, slice: &Slice) {
        self.shift(node, slice, 1);
    }

    fn shift(&mut self, node: &Node, slice: &Slice, sign: i64) {
        self.cpu_milli += sign * slice.cpus.0 as i64;
        self.memory_mib += sign * slice.memory.0 as i64;
        for part in &slice.gpus {
            let slot = node.slot(&part.uuid).expect("a slice in the ledger names GPUs of its node");
            self.gpu_units[slot] += sign * part.units as i64;
        }
    }

    /// Keeps only what `other` has too.
    pub fn narrow(&mut self, other: &Room) {
        self.cpu_milli = self.cpu_milli.min(other.cpu_milli);
        self.memory_mib = self.memory_mib.min(other.memory_mib);
        for (ours, theirs) in self.gpu_units.iter_mut().zip(&other.gpu_units) {
            *ours = (*ours).min(*theirs);
        }
    }

    pub fn is_overdrawn(&self) -> bool {
        self.cpu_milli < 0 || self.memory_mib < 0 || self.gpu_units.iter().any(|&units| units < 0)
    }

    /// Whether `slice`, which must satisfy some shape on `node`, fits.
    pub fn holds(&self, node: &Node, slice: &Slice) -> bool {
        let mut left = self.clone();
        left.take(node, slice);
        !left.is_overdrawn()
    }

    /// Like [`Room::holds`], in a room of which other parts may be overdrawn.
    pub fn has(&self, node: &Node, slice: &Slice) -> bool {
        let has_part = |part: &GpuPart| {
            node.slot(&part.uuid).is_some_and(|slot| self.gpu_units[slot] >= part.units as i64)
        };
        self.cpu_milli >= slice.cpus.0 as i64
            && self.memory_mib >= slice.memory.0 as i64
            && slice.gpus.iter().all(has_part)
    }

    /// Whether [`Room::fit`] would find a slice.
    pub fn can_fit(&self, node: &Node, shape: &Shape) -> bool {
        let wanted = shape.gpus.devices();
        self.cpu_milli >= shape.cpus.0 as i64
            && self.memory_mib >= shape.memory.0 as i64
            && shape.node.as_ref().is_none_or(|name| *name == node.name)
            && node.hosting().serves(shape.run_as.as_ref())
            && self.usable(node, shape).take(wanted).count() == wanted
    }

    /// One node's part of `shape`, on the fullest GPU that can take it, or the best-linked idle ones.
    pub fn fit(&self, node: &Node, shape: &Shape) -> Option<Slice> {
        self.can_fit(node, shape).then(|| {
            let mut usable: Vec<_> = self.usable(node, shape).collect();
            usable.sort_by_key(|&(gpu, left)| (left == gpu.units() as i64, left));
            let wanted = shape.gpus.devices();
            if let (1, Some(&(gpu, least))) = (wanted, usable.first()) {
                // Links decide only among idle GPUs of the smallest size.
                let is_idle = least == gpu.units() as i64;
                usable.truncate(if is_idle { usable.partition_point(|&(_, left)| left == least) } else { 1 });
            }
            let gpus = best_linked(usable.into_iter().map(|(gpu, _)| gpu).collect(), wanted);
            let gpus = gpus.into_iter().map(|gpu| shape.gpus.part_of(gpu));
            Slice { node: node.name.clone(), cpus: shape.cpus, memory: shape.memory, gpus: gpus.collect() }
        })
    }

    fn usable<'a>(&'a self, node: &'a Node, shape: &'a Shape) -> impl Iterator<Item = (&'a Gpu, i64)> {
        let gpus = node.gpus.iter().zip(self.gpu_units.iter().copied());
        gpus.filter(|&(gpu, left)| {
            left >= shape.gpus.units_of(gpu) as i64 && gpu.fault.is_none() && shape.accepts(&gpu.kind)
        })
    }
}
