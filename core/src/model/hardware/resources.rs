//! What is left of a node, and the one definition of "does it fit".

use super::links::best_linked;
use super::sharers::{Group, Sharers};
use crate::model::{Gpu, GpuNeed, GpuPart, HostAmounts, Instance, Node, Shape, Slice};

/// What is left of a node. Signed, so that an over-commitment shows instead of wrapping.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resources {
    pub cpu_milli: i64,
    pub memory_mib: i64,
    /// In the order of `Node::gpus`. Outsiders are not taken off: they can come under a lease.
    pub gpu_units: Vec<i64>,
    sharers: Sharers,
}

impl Resources {
    /// All of an idle node.
    pub fn of(node: &Node) -> Resources {
        Resources {
            cpu_milli: node.cpus.0 as i64,
            memory_mib: node.memory.0 as i64,
            gpu_units: node.gpus.iter().map(|gpu| gpu.units() as i64).collect(),
            sharers: Sharers::default(),
        }
    }

    pub fn none_of(node: &Node) -> Resources {
        Resources {
            cpu_milli: 0,
            memory_mib: 0,
            gpu_units: vec![0; node.gpus.len()],
            sharers: Sharers::default(),
        }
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
            if let Some(group) = Group::of(part) {
                self.sharers.add(slot, group, -sign as i32);
            }
        }
    }

    /// Keeps only what `other` has too.
    pub fn narrow(&mut self, other: &Resources) {
        self.cpu_milli = self.cpu_milli.min(other.cpu_milli);
        self.memory_mib = self.memory_mib.min(other.memory_mib);
        for (ours, theirs) in self.gpu_units.iter_mut().zip(&other.gpu_units) {
            *ours = (*ours).min(*theirs);
        }
        self.sharers.widen(&other.sharers);
    }

    pub fn is_overdrawn(&self) -> bool {
        self.cpu_milli < 0 || self.memory_mib < 0 || self.gpu_units.iter().any(|&units| units < 0)
    }

    /// Whether MIG instances overlap, or a GPU is shared in two ways or under two daemons. That may
    /// rightly be so in a room that has been narrowed.
    pub fn has_clash(&self) -> bool {
        self.sharers.clash()
    }

    /// Whether `slice`, which must satisfy some shape on `node`, could be granted out of it.
    pub fn holds(&self, node: &Node, slice: &Slice) -> bool {
        !self.is_overdrawn() && self.has(node, slice)
    }

    /// Like [`Resources::holds`], in a room of which other parts may be overdrawn.
    pub fn has(&self, node: &Node, slice: &Slice) -> bool {
        let has_part = |part: &GpuPart| {
            node.slot(&part.uuid)
                .is_some_and(|slot| self.admits(slot, &node.gpus[slot], part.units, Group::of(part)))
        };
        self.cpu_milli >= slice.cpus.0 as i64
            && self.memory_mib >= slice.memory.0 as i64
            && slice.gpus.iter().all(has_part)
    }

    /// Whether the GPU in `slot` has `units` for one of `group`, or with `None` for one who has it all.
    fn admits(&self, slot: usize, gpu: &Gpu, units: u64, group: Option<Group>) -> bool {
        let outside = match group {
            None | Some(Group::Mig(_)) => 0,
            Some(_) => gpu.outside_units(),
        };
        self.gpu_units[slot] - outside >= units as i64
            && group.is_none_or(|group| self.sharers.admit(slot, gpu, &group))
    }

    /// Whether nobody at all could join those who share the GPU in `slot`, whatever memory is left.
    pub fn is_crowded(&self, slot: usize, gpu: &Gpu) -> bool {
        let is_free = |it: &Instance| self.sharers.admit(slot, gpu, &Group::Mig(it.extent));
        !self.sharers.has_seat(slot, gpu)
            || gpu
                .mig
                .as_ref()
                .is_some_and(|mig| !mig.offers(false).chain(mig.offers(gpu.terms.on_demand)).any(is_free))
    }

    /// Whether [`Resources::fit`] would find a slice.
    pub fn can_fit(&self, node: &Node, shape: &Shape) -> bool {
        let wanted = shape.gpus.devices();
        let least = shape.least_on(node);
        self.cpu_milli >= least.cpus.0 as i64
            && self.memory_mib >= least.memory.0 as i64
            && shape.selects(node)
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
            let gpus = gpus.into_iter().map(|gpu| gpu.part_for(shape, self.instance_for(node, gpu, shape)));
            let HostAmounts { cpus, memory } = shape.charge_in(node, self);
            Slice { node: node.name.clone(), cpus, memory, gpus: gpus.collect() }
        })
    }

    fn usable<'a>(&'a self, node: &'a Node, shape: &'a Shape) -> impl Iterator<Item = (&'a Gpu, i64)> {
        let is_usable = move |&(slot, gpu): &(usize, &Gpu)| {
            let units = shape.gpus.units_of(gpu);
            let group = || match gpu.mps_account(shape) {
                Some(account) => Some(Group::Mps(account.clone())),
                None => (units < gpu.units()).then_some(Group::TimeSliced),
            };
            self.gpu_units[slot] >= units as i64
                && gpu.serves(shape)
                && match shape.gpus {
                    GpuNeed::Mig(_) => self.instance_for(node, gpu, shape).is_some(),
                    _ => self.admits(slot, gpu, units, group()),
                }
        };
        node.gpus.iter().enumerate().filter(is_usable).map(|(slot, gpu)| (gpu, self.gpu_units[slot]))
    }

    fn instance_for<'a>(&self, node: &Node, gpu: &'a Gpu, shape: &Shape) -> Option<&'a Instance> {
        let (GpuNeed::Mig(profile), Some(mig)) = (shape.gpus, &gpu.mig) else { return None };
        let slot = node.slot(&gpu.uuid)?;
        mig.choose(profile, gpu.makes_instances_for(shape), |extent| {
            self.admits(slot, gpu, gpu.units_in(extent), Some(Group::Mig(extent)))
        })
    }
}
