//! A lease's part of a node, and what a GPU may give to a request.
//!
//! A GPU of M MiB has M million units. A fraction in millionths and an amount in MiB are then both
//! whole numbers of units, so ten tenths fill a GPU exactly, and so do three times 4 GiB of 12.

use std::collections::BTreeSet;

use minicbor::{Decode, Encode};

use crate::model::{
    Extent, Gpu, GpuNeed, GpuUuid, Instance, Mib, MilliCpus, Mode, Node, NodeName, Ppm, Shape, UserName,
};

/// A lease's part of one node.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Slice {
    #[n(0)]
    pub node: NodeName,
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
    pub uuid: GpuUuid,
    #[n(1)]
    pub index: u32,
    #[n(2)]
    pub gpu_memory: Mib,
    #[n(3)]
    pub units: u64,
    /// `None` for a whole GPU, and for a share that is time-sliced.
    #[n(4)]
    pub isolation: Option<Box<Isolation>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Isolation {
    /// Under the daemon of this account.
    #[n(0)]
    Mps(#[n(0)] UserName),
    #[n(1)]
    Mig(#[n(0)] Instance),
}

impl Mode {
    /// Whether a GPU in this mode gives the kind of thing that `shape` asks for.
    pub fn serves(self, shape: &Shape) -> bool {
        match shape.gpus {
            GpuNeed::None => true,
            GpuNeed::Whole(_) => self != Mode::Mig,
            // Only an agent can put a process under the daemon.
            GpuNeed::Fraction(_) | GpuNeed::Memory(_) => {
                self == Mode::TimeSliced || (self == Mode::Mps && shape.run_as.is_some())
            }
            GpuNeed::Mig(_) => self == Mode::Mig,
        }
    }
}

impl Gpu {
    pub fn units(&self) -> u64 {
        self.kind.memory.0 * Ppm::WHOLE.0
    }

    pub(crate) fn units_in(&self, extent: Extent) -> u64 {
        self.mig.as_ref().map_or(0, |mig| self.units() * u64::from(extent.size) / u64::from(mig.slices))
    }

    pub fn outside_units(&self) -> i64 {
        (self.terms.outside.min(self.kind.memory).0 * Ppm::WHOLE.0) as i64
    }

    /// Whether it would serve `shape` now, but for those who have it.
    pub fn serves(&self, shape: &Shape) -> bool {
        let is_spared = match shape.gpus {
            GpuNeed::Whole(_) => !self.terms.is_intruded,
            GpuNeed::Mig(_) => true,
            share => share.units_of(self) as i64 + self.outside_units() <= self.units() as i64,
        };
        self.is_in_service() && is_spared && self.terms.mode.serves(shape) && shape.accepts(&self.kind)
    }

    /// Only an agent can make an instance, and only for a job.
    pub fn makes_instances_for(&self, shape: &Shape) -> bool {
        self.terms.on_demand && shape.run_as.is_some()
    }

    /// Its part for `shape`. `instance` is the one chosen for a request for MIG.
    pub(crate) fn part_for(&self, shape: &Shape, instance: Option<&Instance>) -> GpuPart {
        let (units, isolation) = match instance {
            Some(instance) => (self.units_in(instance.extent), Some(Isolation::Mig(instance.clone()))),
            None => (shape.gpus.units_of(self), self.mps_account(shape).cloned().map(Isolation::Mps)),
        };
        let (uuid, isolation) = (self.uuid.clone(), isolation.map(Box::new));
        GpuPart { uuid, index: self.index, gpu_memory: self.kind.memory, units, isolation }
    }

    pub(crate) fn mps_account<'a>(&self, shape: &'a Shape) -> Option<&'a UserName> {
        shape.run_as.as_ref().filter(|_| self.terms.mode == Mode::Mps && shape.gpus.is_share())
    }

    /// Whether it would give exactly `part` to `shape` now, but for those who have it.
    fn offers(&self, shape: &Shape, part: &GpuPart) -> bool {
        let mut instances = self.mig.iter().flat_map(|mig| mig.offers(self.makes_instances_for(shape)));
        self.serves(shape)
            && part.instance().is_none_or(|ours| instances.any(|it| it == ours))
            && *part == self.part_for(shape, part.instance())
    }
}

impl GpuPart {
    pub fn fraction(&self) -> Ppm {
        Ppm(self.units / self.gpu_memory.0)
    }

    pub fn memory(&self) -> Mib {
        self.instance().map_or(Mib(self.units / Ppm::WHOLE.0), |instance| instance.memory)
    }

    pub fn instance(&self) -> Option<&Instance> {
        match self.isolation.as_deref()? {
            Isolation::Mig(instance) => Some(instance),
            Isolation::Mps(_) => None,
        }
    }

    /// Whether it is what `shape` asks of `gpu`, in whichever mode it was granted.
    fn satisfies(&self, gpu: &Gpu, shape: &Shape) -> bool {
        let is_right_size = self.units == shape.gpus.units_of(gpu);
        let is_right = match (self.isolation.as_deref(), shape.gpus) {
            (Some(Isolation::Mig(instance)), need) => {
                need == GpuNeed::Mig(instance.profile) && (1..=gpu.units()).contains(&self.units)
            }
            (_, GpuNeed::Mig(_)) => false,
            (Some(Isolation::Mps(account)), need) => {
                is_right_size && need.is_share() && shape.run_as.as_ref() == Some(account)
            }
            (None, _) => is_right_size,
        };
        is_right && (self.index, self.gpu_memory) == (gpu.index, gpu.kind.memory) && shape.accepts(&gpu.kind)
    }
}

impl Slice {
    /// How many GPUs these slices come to.
    pub fn total_gpus<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> Ppm {
        Ppm(slices.into_iter().flat_map(|slice| &slice.gpus).map(|part| part.fraction().0).sum())
    }

    /// Whether `slices` are on different nodes, and on as many as `shape` asks for. Unless they are to be
    /// complete, they may be on fewer.
    pub fn are_spread(slices: &[Slice], shape: &Shape, is_complete: bool) -> bool {
        let nodes: BTreeSet<_> = slices.iter().map(|slice| &slice.node).collect();
        let least = if is_complete { shape.nodes as usize } else { 1 };
        nodes.len() == slices.len() && (least..=shape.nodes as usize).contains(&nodes.len())
    }

    pub fn part_of(&self, uuid: &GpuUuid) -> Option<&GpuPart> {
        self.gpus.iter().find(|part| part.uuid == *uuid)
    }

    /// Whether `node` could be given this now. One that it holds already stays, whatever has changed.
    pub fn can_run(&self, node: &Node, shape: &Shape) -> bool {
        (shape.run_as.is_none() || node.hosting().serves(shape.run_as.as_ref()))
            && self.gpus.iter().all(|part| node.gpu(&part.uuid).is_some_and(|gpu| gpu.offers(shape, part)))
    }

    /// Whether this is exactly what `shape` asks of one node, out of GPUs that `node` has.
    /// The size of a default is the leader's decision.
    pub fn satisfies(&self, node: &Node, shape: &Shape) -> bool {
        let is_right = |(at, part): (usize, &GpuPart)| {
            node.gpu(&part.uuid).is_some_and(|gpu| part.satisfies(gpu, shape))
                && self.gpus[..at].iter().all(|earlier| earlier.uuid != part.uuid)
        };
        shape.allows(&node.name)
            && (self.cpus == shape.cpus || shape.has_default_cpus() || shape.is_exclusive.is_some())
            && (self.memory == shape.memory || shape.has_default_memory())
            && self.gpus.len() == shape.gpus.devices()
            && self.gpus.iter().enumerate().all(is_right)
    }

    /// With the indexes that its GPUs have on `node`.
    pub fn renumbered(&self, node: &Node) -> Slice {
        let mut slice = self.clone();
        for part in &mut slice.gpus {
            part.index = node.gpu(&part.uuid).map_or(part.index, |gpu| gpu.index);
        }
        slice
    }
}

impl GpuNeed {
    /// How many GPUs it touches.
    pub fn devices(self) -> usize {
        match self {
            GpuNeed::None => 0,
            GpuNeed::Whole(n) => n as usize,
            GpuNeed::Fraction(_) | GpuNeed::Memory(_) | GpuNeed::Mig(_) => 1,
        }
    }

    /// By fraction or by memory.
    pub fn is_share(self) -> bool {
        matches!(self, GpuNeed::Fraction(_) | GpuNeed::Memory(_))
    }

    /// Zero for MIG, where it depends on the instance.
    pub(crate) fn units_of(self, gpu: &Gpu) -> u64 {
        match self {
            GpuNeed::None | GpuNeed::Mig(_) => 0,
            GpuNeed::Whole(_) => gpu.units(),
            GpuNeed::Fraction(part) => part.0 * gpu.kind.memory.0,
            GpuNeed::Memory(amount) => amount.0 * Ppm::WHOLE.0,
        }
    }
}
