//! The CPUs and memory of a job that does not say how much it needs.
//!
//! Such a job is charged in proportion to its part of the node's GPUs, so that jobs on all the GPUs
//! fit together. Where neighbours have asked for more than their part, the job starts with its part
//! of what they have left, down to a least amount. Without that, one CPU-only job would leave a GPU idle.

use crate::model::{GpuNeed, Mib, MilliCpus, Node, Ppm, Resources, Shape, limits};

/// The defaults of all a node's GPUs come to so many tenths of the node. The rest is for CPU-only work.
const TENTHS_FOR_DEFAULTS: u64 = 9;
/// The least default that any job gets, however small its part of the node.
const SMALLEST_MEMORY: Mib = Mib(32);

/// What a job is charged on one node beside its GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostAmounts {
    pub cpus: MilliCpus,
    pub memory: Mib,
}

/// `amount` times `part` over `whole`, and no more than `amount`.
fn scaled(amount: u64, part: u64, whole: u64) -> u64 {
    (u128::from(amount) * u128::from(part.min(whole)) / u128::from(whole.max(1))) as u64
}

impl Shape {
    /// What `submit --gpus GPUS` asks for, apart from the account.
    pub fn default_job(gpus: u32) -> Shape {
        Shape { nodes: 1, gpus: GpuNeed::Whole(gpus), takes_defaults: Some(true), ..Shape::default() }
    }

    pub fn has_default_cpus(&self) -> bool {
        self.takes_defaults.is_some() && self.cpus.0 == 0
    }

    pub fn has_default_memory(&self) -> bool {
        self.takes_defaults.is_some() && self.memory.0 == 0
    }

    /// The GPUs that it would hold on `node`. A share by memory is measured against the largest GPU.
    fn gpus_on(&self, node: &Node) -> Ppm {
        let part_with = |memory: Mib| {
            let largest = node.gpus.iter().map(|gpu| gpu.kind.memory.0).max().unwrap_or(0);
            Ppm(scaled(Ppm::WHOLE.0, memory.0, largest))
        };
        match self.gpus {
            GpuNeed::Memory(amount) => part_with(amount),
            GpuNeed::Mig(profile) => {
                let layouts = node.gpus.iter().filter_map(|gpu| gpu.mig.as_ref());
                let mut instances = layouts.flat_map(|mig| mig.possible.iter().chain(&mig.existing));
                instances
                    .find(|instance| instance.profile == profile)
                    .map_or(Ppm(0), |it| part_with(it.memory))
            }
            GpuNeed::None | GpuNeed::Whole(_) | GpuNeed::Fraction(_) => self.gpus_per_node(),
        }
    }

    /// The defaults on an idle node. Those of a CPU-only job follow its part of the CPUs.
    fn usual_on(&self, node: &Node) -> HostAmounts {
        let (part, whole) = match self.gpus {
            GpuNeed::None => (self.cpus.0, node.cpus.0),
            _ => (self.gpus_on(node).0, Ppm::of_gpus(node.gpus.len() as u64).0),
        };
        let part_of = |all: u64| scaled(all * TENTHS_FOR_DEFAULTS / 10, part, whole);
        HostAmounts { cpus: MilliCpus(part_of(node.cpus.0)), memory: Mib(part_of(node.memory.0)) }
    }

    /// The least with which it starts on `node`: what it asks for, and otherwise half of the usual
    /// default. One CPU for each GPU is always enough, since CPU-only work leaves that many.
    pub fn least_on(&self, node: &Node) -> HostAmounts {
        let mut least = HostAmounts { cpus: self.cpus, memory: self.memory };
        if self.is_exclusive.is_some() {
            let memory = if self.has_default_memory() { node.memory } else { self.memory };
            return HostAmounts { cpus: self.cpus.max(node.cpus), memory };
        }
        if self.takes_defaults.is_none() {
            return least;
        }
        let usual = self.usual_on(node);
        if self.has_default_cpus() {
            let one_for_each_gpu = self.gpus_on(node).0 / (Ppm::WHOLE.0 / 1_000);
            least.cpus = MilliCpus((usual.cpus.0 / 2).min(one_for_each_gpu));
        }
        if self.has_default_memory() {
            let smallest = SMALLEST_MEMORY.0.min(node.memory.0.div_ceil(limits::JOBS_PER_NODE as u64));
            least.memory = Mib((usual.memory.0 / 2).max(smallest));
        }
        least
    }

    /// What it is charged out of `room`, which must hold [`Shape::least_on`].
    pub(crate) fn charge_in(&self, node: &Node, room: &Resources) -> HostAmounts {
        let mut charge = self.least_on(node);
        if self.takes_defaults.is_none() {
            return charge;
        }
        let in_service = node.gpus.iter().zip(&room.gpu_units).filter(|(gpu, _)| gpu.is_in_service());
        let free_gpus = in_service.map(|(gpu, &units)| units.max(0) as u64 / gpu.kind.memory.0).sum();
        let part_of = |free: i64| match self.gpus {
            GpuNeed::None => free as u64,
            _ => scaled(free as u64, self.gpus_on(node).0, free_gpus),
        };
        let usual = self.usual_on(node);
        if self.has_default_cpus() {
            charge.cpus = charge.cpus.max(usual.cpus.min(MilliCpus(part_of(room.cpu_milli))));
        }
        if self.has_default_memory() {
            charge.memory = charge.memory.max(usual.memory.min(Mib(part_of(room.memory_mib))));
        }
        charge
    }
}
