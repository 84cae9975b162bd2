//! A small fleet, and requests that contend for it.

use gpulease::model::{Gpu, GpuKind, GpuNeed, Mib, MilliCpus, Node, Ppm, Request, Shape, Span};

use crate::Rng;
use crate::check::{Part, Resource};

const GPU_MIB: u64 = 16_384;
const CPU_MILLI: u64 = 8_000;

/// Nodes are named by their number.
#[derive(Clone, Copy)]
pub struct Fleet {
    nodes: usize,
    gpus_per_node: u32,
}

impl Fleet {
    pub fn random(rng: &mut Rng) -> Fleet {
        Fleet { nodes: rng.pick(&[1, 1, 2, 3]), gpus_per_node: rng.pick(&[1, 2, 2, 4]) }
    }

    pub fn gpus(self) -> u64 {
        self.nodes as u64 * u64::from(self.gpus_per_node)
    }

    pub fn nodes(self) -> Vec<Node> {
        let kind = GpuKind { model: "T4".into(), memory: Mib(GPU_MIB), capability: None };
        let nodes = (0..self.nodes).map(|node| {
            let gpu = |index| Gpu::new(format!("{node}-{index}").as_str().into(), index, kind.clone());
            let (name, gpus) = (node.to_string().as_str().into(), (0..self.gpus_per_node).map(gpu).collect());
            Node {
                name,
                cpus: MilliCpus(CPU_MILLI),
                memory: Mib(0),
                gpus,
                simulated: true,
                host: None,
                labels: Default::default(),
            }
        });
        nodes.collect()
    }

    pub fn parts(self) -> Vec<Part> {
        let of_node = |node| {
            let gpus = (0..self.gpus_per_node).map(move |index| (Resource::Gpu { node, index }, 1_000_000));
            gpus.chain([(Resource::Cpu { node }, CPU_MILLI)])
        };
        (0..self.nodes).flat_map(of_node).collect()
    }

    pub fn request(self, rng: &mut Rng) -> Request {
        let gpus = match rng.percent(25) {
            true => GpuNeed::Fraction(Ppm(rng.pick(&[250_000, 500_000, 600_000]))),
            false => GpuNeed::Whole(1 + rng.index(self.gpus_per_node as usize) as u32),
        };
        let nodes = if rng.percent(25) { 1 + rng.index(self.nodes) as u32 } else { 1 };
        Request {
            shape: Shape { nodes, gpus, cpus: MilliCpus(rng.pick(&[0, 1_000, 5_000])), ..Shape::default() },
            priority: rng.index(4) as u32,
            ttl: Span::millis(rng.within(500..3_000)),
            spread: false,
            name: None,
            grace: Some(Span::millis(rng.within(500..2_000))),
            time_limit: rng.percent(10).then(|| Span::millis(rng.within(1..1_000))),
            queue: None,
            class: None,
            is_unprivileged: None,
            project: None,
            nice: None,
        }
    }
}
