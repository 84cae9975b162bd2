//! Derives nodes, tasks, CPUs and GPUs from each other, as Slurm does.
//!
//! A job here has the same resources on each node. So where Slurm would give nodes unequal parts, each node
//! gets what the fullest needs. Slurm fills one node after another as far as each has room. That is copied only
//! where it takes no GPU and makes the job wait no longer; otherwise the fullest has as few tasks as it can.

use super::demand::{Demand, Memory};
use crate::model::limits;

/// The most tasks on one node, as with Slurm's default `MaxTasksPerNode`.
pub const TASKS_PER_NODE: u32 = 512;

/// What a node has, or what a job needs of each node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    pub gpus: u64,
    pub cpus: u64,
    pub memory_mib: u64,
}

impl Size {
    pub fn holds(&self, need: &Size) -> bool {
        self.gpus >= need.gpus && self.cpus >= need.cpus && self.memory_mib >= need.memory_mib
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// How many tasks each node has.
    pub tasks: Vec<u32>,
    /// Its memory is 0 if the options name no amount.
    pub each_node: Size,
}

/// `tasks` over `nodes` in blocks, of which the first get one more if they cannot be equal.
pub fn spread(tasks: u32, nodes: u32) -> Vec<u32> {
    (0..nodes).map(|node| tasks / nodes + u32::from(node < tasks % nodes)).collect()
}

/// `tasks` over `nodes` as Slurm fills them: one after another up to `most`, with one left for each later node.
pub fn fill(tasks: u32, nodes: u32, most: u32) -> Vec<u32> {
    let mut spare = tasks.saturating_sub(nodes);
    let counts = (0..nodes).map(|_| {
        let more = spare.min(most.saturating_sub(1));
        spare -= more;
        1 + more
    });
    counts.collect()
}

/// `2(x3),1`, as in `SLURM_TASKS_PER_NODE`.
pub fn compress_counts(counts: &[u32]) -> String {
    let runs = counts.chunk_by(|a, b| a == b).map(|run| match run.len() {
        1 => run[0].to_string(),
        times => format!("{}(x{times})", run[0]),
    });
    runs.collect::<Vec<_>>().join(",")
}

impl Demand {
    /// The tasks in all, if the options decide that without the number of nodes.
    fn total_tasks(&self) -> Option<u32> {
        let by_gpus_per_task = self.gpus.zip(self.gpus_per_task).map(|(gpus, each)| (gpus / each).max(1));
        let by_tasks_per_gpu =
            self.gpus.zip(self.tasks_per_gpu).map(|(gpus, each)| gpus.saturating_mul(each));
        self.tasks.or(by_gpus_per_task).or(by_tasks_per_gpu)
    }

    /// The tasks on each node if their total is open, and otherwise the most.
    fn tasks_on_a_node(&self) -> Option<u32> {
        let by_gpus_per_task = self.gpus_per_node.zip(self.gpus_per_task).map(|(gpus, each)| gpus / each);
        let by_tasks_per_gpu =
            self.gpus_per_node.zip(self.tasks_per_gpu).map(|(gpus, each)| gpus.saturating_mul(each));
        self.tasks_per_node.or(by_gpus_per_task).or(by_tasks_per_gpu)
    }

    /// Whether the options say how many tasks there are. Slurm sets `SLURM_NTASKS` only then.
    pub fn counts_tasks(&self) -> bool {
        self.total_tasks().or(self.tasks_on_a_node()).is_some()
    }

    /// The numbers of nodes that the options allow, rising. Every node has a task, and a GPU if any has.
    pub fn node_counts(&self) -> std::ops::RangeInclusive<u32> {
        let (least, most) = match (self.nodes, self.gpus.zip(self.gpus_per_node)) {
            (Some(given), _) => given,
            (None, Some((gpus, each))) => (gpus.div_ceil(each), gpus.div_ceil(each)),
            (None, None) => (1, self.total_tasks().or(self.gpus).unwrap_or(1)),
        };
        let tasks = self.total_tasks().unwrap_or(u32::MAX);
        least.min(tasks)..=most.min(tasks).min(self.gpus.unwrap_or(u32::MAX)).min(limits::NODES_PER_LEASE)
    }

    /// The job on so many nodes, or `None` if its options contradict each other there.
    pub fn on_nodes(&self, nodes: u32) -> Option<Layout> {
        let total = self.total_tasks().unwrap_or(nodes.saturating_mul(self.tasks_on_a_node().unwrap_or(1)));
        self.with_fullest(nodes, total, total.div_ceil(nodes))
    }

    /// `layout` with its first nodes as full as `free` nodes could have them now.
    pub fn filled(&self, layout: Layout, free: &[Size]) -> Layout {
        let (nodes, total) = (layout.tasks.len() as u32, layout.tasks.iter().sum::<u32>());
        if layout.each_node.gpus > 0 || self.is_spread {
            return layout;
        }
        let fuller = (layout.tasks[0] + 1..=total + 1 - nodes)
            .map_while(|fullest| self.with_fullest(nodes, total, fullest));
        fuller.take_while(|fuller| fuller.fits(free)).last().unwrap_or(layout)
    }

    /// The CPUs that so many tasks need on a node with so many GPUs.
    pub fn cpus_for(&self, tasks: u32, gpus: u64) -> u64 {
        // Slurm sets aside CPUs for all of --ntasks-per-node, even on a node that has fewer tasks.
        let sharers = if self.overcommits { 1 } else { self.tasks_per_node.unwrap_or(tasks) };
        let for_tasks = u64::from(self.cpus_per_task.unwrap_or(1)) * u64::from(sharers);
        let for_gpus = u64::from(self.cpus_per_gpu.unwrap_or(0)).saturating_mul(gpus);
        for_tasks.max(for_gpus).max(self.least_cpus_per_node.unwrap_or(0).into())
    }

    /// In MiB, or 0 if the options name no amount.
    pub fn memory_for(&self, cpus: u64, gpus: u64) -> u64 {
        match self.memory {
            Some(Memory::PerNode(mib)) => mib,
            Some(Memory::PerCpu(mib)) => mib.saturating_mul(cpus),
            Some(Memory::PerGpu(mib)) => mib.saturating_mul(gpus),
            Some(Memory::All) | None => 0,
        }
    }

    fn with_fullest(&self, nodes: u32, total: u32, fullest: u32) -> Option<Layout> {
        if fullest == 0 || fullest > self.tasks_on_a_node().unwrap_or(u32::MAX).min(TASKS_PER_NODE) {
            return None;
        }
        let times = |each: u32, count: u64| u64::from(each).saturating_mul(count);
        let gpus = [
            self.gpus.map(|gpus| gpus.div_ceil(nodes).into()),
            self.gpus_per_node.map(Into::into),
            self.gpus_per_task.map(|each| times(each, fullest.into())),
            self.tasks_per_gpu.map(|each| fullest.div_ceil(each).into()),
        ];
        let gpus = gpus.into_iter().flatten().max().unwrap_or(0);
        if self.gpus_per_node.is_some_and(|given| gpus > given.into()) {
            return None;
        }
        let cpus = self.cpus_for(fullest, gpus);
        let memory_mib = self.memory_for(cpus, gpus);
        let tasks = if self.is_spread { spread(total, nodes) } else { fill(total, nodes, fullest) };
        Some(Layout { tasks, each_node: Size { gpus, cpus, memory_mib } })
    }

    /// The job on each number of nodes for which enough of `nodes` are large enough, from the fewest.
    pub fn layouts<'a>(&'a self, nodes: &'a [Size]) -> impl Iterator<Item = Layout> + 'a {
        let counts = self.node_counts().take_while(|&count| count as usize <= nodes.len());
        counts.filter_map(|count| self.on_nodes(count)).filter(|layout| layout.fits(nodes))
    }
}

impl Layout {
    /// Whether enough of `nodes` are large enough.
    pub fn fits(&self, nodes: &[Size]) -> bool {
        nodes.iter().filter(|node| node.holds(&self.each_node)).nth(self.tasks.len() - 1).is_some()
    }
}
