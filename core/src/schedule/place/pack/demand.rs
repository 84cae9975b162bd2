//! What has been asked for lately, in a bounded number of classes.

use std::collections::{BTreeMap, BTreeSet};

use super::stock::Host;
use crate::model::{GpuNeed, Mib, MilliCpus, Shape};

/// A new class then takes the place of the rarest.
const CLASSES: usize = 128;
/// After so many requests, all that came before count half.
const HALF_LIFE: u64 = 8_192;

/// Requests for the same GPUs, with CPUs and memory within a factor of two.
#[derive(Debug, Default)]
pub struct Class {
    /// A request counts once for each of its nodes.
    pub count: u64,
    sum: Host,
}

#[derive(Debug, Default)]
pub struct Demand {
    classes: BTreeMap<Shape, Class>,
    /// Requests of any kind, ever.
    pub seen: u64,
}

impl Class {
    /// What its requests need beside their GPUs, on average.
    pub fn host(&self) -> Host {
        let mean = |sum: u64| sum / self.count;
        Host { cpu_milli: mean(self.sum.cpu_milli), memory_mib: mean(self.sum.memory_mib) }
    }

    fn halve(&mut self) {
        let (host, count) = (self.host(), self.count / 2);
        *self = Class::default();
        self.add(host, count);
    }

    fn add(&mut self, host: Host, count: u64) {
        self.count += count;
        self.sum.cpu_milli += host.cpu_milli * count;
        self.sum.memory_mib += host.memory_mib * count;
    }
}

impl Demand {
    pub fn observe(&mut self, shape: &Shape) {
        self.seen += 1;
        if self.seen.is_multiple_of(HALF_LIFE) {
            self.classes.values_mut().for_each(Class::halve);
            self.classes.retain(|_, class| class.count > 0);
        }
        // It is GPUs that must not be stranded, and a request for one node says nothing of the others.
        if matches!(shape.gpus, GpuNeed::None | GpuNeed::Mig(_)) || shape.is_pinned() {
            return;
        }
        let key = Shape {
            nodes: 1,
            cpus: MilliCpus(shape.cpus.0.checked_ilog2().map_or(0, |bits| 1 << bits)),
            memory: Mib(shape.memory.0.checked_ilog2().map_or(0, |bits| 1 << bits)),
            models: BTreeSet::from_iter(&shape.models).into_iter().cloned().collect(),
            run_as: None,
            within: None,
            takes_defaults: None,
            ..shape.clone()
        };
        if self.classes.len() == CLASSES && !self.classes.contains_key(&key) {
            let rarest = self.classes.iter().min_by_key(|(_, class)| class.count);
            rarest.map(|(key, _)| key.clone()).and_then(|key| self.classes.remove(&key));
        }
        self.classes.entry(key).or_default().add(Host::of(shape), shape.nodes.into());
    }

    pub fn classes(&self) -> impl ExactSizeIterator<Item = (&Shape, &Class)> {
        self.classes.iter()
    }
}
