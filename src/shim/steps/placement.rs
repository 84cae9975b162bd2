//! Chooses a step's nodes, CPUs and GPUs among those of its job that other steps have left free.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::wire::api::step_result::Shortage;
use crate::wire::api::{StepNode, StepRequest};
use crate::wire::{STEP_TASKS_PER_NODE, TASKS_PER_STEP};

/// A job's nodes, and what it has on each.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct JobSize {
    /// Of this node.
    pub rank: u32,
    pub nodes: u32,
    pub cpus: u32,
    pub gpus: u32,
}

/// What other steps have of one node.
#[derive(Clone, Default)]
pub struct Taken {
    has_all_cpus: bool,
    cpus: BTreeSet<u32>,
    gpus: BTreeSet<u32>,
}

impl Taken {
    pub fn add(&mut self, node: &StepNode) {
        self.has_all_cpus |= node.cpus.is_empty();
        self.cpus.extend(&node.cpus);
        self.gpus.extend(&node.gpus);
    }
}

pub struct Placement<'a> {
    request: &'a StepRequest,
    size: JobSize,
    /// The nodes that it may use, with those that it must use first.
    candidates: Vec<u32>,
    required: usize,
    node_counts: std::ops::RangeInclusive<u32>,
    tasks: u32,
}

impl<'a> Placement<'a> {
    /// Fails if the step would not fit even beside no other.
    pub fn new(request: &'a StepRequest, size: JobSize) -> Result<Placement<'a>, (Shortage, String)> {
        let required: BTreeSet<_> = request.required_nodes.iter().copied().collect();
        let excluded: BTreeSet<_> = request.excluded_nodes.iter().copied().collect();
        if required.iter().any(|rank| *rank >= size.nodes || excluded.contains(rank)) {
            return Err((
                Shortage::Nodes,
                "the step needs a node that is excluded, or is not the job's".into(),
            ));
        }
        let others = (0..size.nodes).filter(|rank| !required.contains(rank) && !excluded.contains(rank));
        let candidates: Vec<_> = required.iter().copied().chain(others).collect();
        let (allowed, most_tasks) = (candidates.len() as u32, Some(request.tasks).filter(|&tasks| tasks > 0));
        let least = Some(request.min_nodes).filter(|&least| least > 0);
        let least = least
            .unwrap_or(most_tasks.map_or(allowed, |tasks| tasks.min(allowed)))
            .max(required.len().max(1) as u32);
        let tasks = most_tasks.unwrap_or(least.saturating_mul(request.tasks_per_node.max(1)));
        if least > allowed {
            return Err((
                Shortage::Nodes,
                format!("the step needs {least} nodes, and may use {allowed} of the job's"),
            ));
        }
        if !(least..=TASKS_PER_STEP).contains(&tasks) {
            let problem = format!(
                "a step on {least} nodes must have from {least} to {TASKS_PER_STEP} tasks, and not {tasks}"
            );
            return Err((Shortage::Nodes, problem));
        }
        let node_counts = least..=request.max_nodes.min(allowed).min(tasks).max(least);
        let placement = Placement { request, size, candidates, required: required.len(), node_counts, tasks };
        match placement.beside(&vec![Taken::default(); size.nodes as usize]) {
            Some(_) => Ok(placement),
            None => Err(placement.shortage()),
        }
    }

    fn shortage(&self) -> (Shortage, String) {
        let (request, nodes) = (self.request, *self.node_counts.end());
        let fullest = self.tasks.div_ceil(nodes);
        let gpus = fullest.saturating_mul(request.gpus_per_task).max(self.gpus_per_node(nodes));
        let cpus = fullest.saturating_mul(request.cpus_per_task);
        let too_few =
            |needed, what, has| format!("the step needs {needed} {what} on a node, and the job has {has}");
        match () {
            () if gpus > self.size.gpus => (Shortage::Gpus, too_few(gpus, "GPUs", self.size.gpus)),
            () if cpus > self.size.cpus => (Shortage::Cpus, too_few(cpus, "CPUs", self.size.cpus)),
            () if request.cpus_per_task > 0
                && request.tasks_per_node == 0
                && fullest <= STEP_TASKS_PER_NODE =>
            {
                (Shortage::Cpus, format!("the job has too few CPUs on those nodes for {} tasks", self.tasks))
            }
            () => {
                (Shortage::Nodes, format!("{} tasks on {nodes} nodes are too many for one node", self.tasks))
            }
        }
    }

    /// Beside those that its tasks have to themselves.
    fn gpus_per_node(&self, nodes: u32) -> u32 {
        match self.request {
            StepRequest { gpus_per_task: 1.., .. } => 0,
            StepRequest { gpus_per_node: Some(each), .. } => *each,
            StepRequest { gpus: 0, .. } => self.size.gpus,
            StepRequest { gpus, .. } => gpus.div_ceil(nodes),
        }
    }

    fn usable_cpus(&self, rank: u32) -> u32 {
        self.request.usable_cpus.get(rank as usize).copied().unwrap_or(self.size.cpus)
    }

    fn takes_all_cpus(&self) -> bool {
        self.request.takes_all_cpus || self.request.cpus_per_task == 0
    }

    /// How many tasks fit on a node, if the step has so many `nodes`.
    fn capacity(&self, rank: u32, taken: &Taken, nodes: u32) -> u32 {
        let cpus = self.usable_cpus(rank).saturating_sub(taken.cpus.len() as u32);
        let gpus = self.size.gpus.saturating_sub(taken.gpus.len() as u32);
        if taken.has_all_cpus
            || (self.takes_all_cpus() && !taken.cpus.is_empty())
            || gpus < self.gpus_per_node(nodes)
        {
            return 0;
        }
        let bounds = [
            cpus.checked_div(self.request.cpus_per_task),
            gpus.checked_div(self.request.gpus_per_task),
            Some(self.request.tasks_per_node).filter(|&most| most > 0),
        ];
        bounds.into_iter().flatten().fold(STEP_TASKS_PER_NODE, u32::min)
    }

    /// So many nodes, in the order of their ranks, each with its capacity.
    fn choose(&self, taken: &[Taken], nodes: u32) -> Option<Vec<(u32, u32)>> {
        let with_capacity = |&rank: &u32| (rank, self.capacity(rank, &taken[rank as usize], nodes));
        let mut all: Vec<_> = self.candidates.iter().map(with_capacity).collect();
        // Among those that could take an equal part of the tasks, the first are as good as the emptiest.
        let equal_part = self.tasks.div_ceil(nodes);
        let suffices = |all: &[(u32, u32)]| {
            let chosen = &all[..nodes as usize];
            chosen.iter().all(|node| node.1 > 0)
                && chosen.iter().map(|node| node.1).sum::<u32>() >= self.tasks
        };
        all[self.required..].sort_by_key(|&(_, capacity)| std::cmp::Reverse(capacity.min(equal_part)));
        if !suffices(&all) {
            all[self.required..].sort_by_key(|&(_, capacity)| std::cmp::Reverse(capacity));
        }
        suffices(&all).then_some(())?;
        all.truncate(nodes as usize);
        all.sort_unstable();
        Some(all)
    }

    /// The ranks on each node. Tasks are spread as evenly as the nodes' capacities allow.
    fn deal(&self, capacities: &[u32]) -> Vec<Vec<u32>> {
        let (mut dealt, mut ranks) = (vec![Vec::new(); capacities.len()], 0..self.tasks);
        let mut turn = 1;
        while !ranks.is_empty() {
            for (index, (own, &capacity)) in dealt.iter_mut().zip(capacities).enumerate() {
                // No node may be left without a task.
                let reserved = if turn == 1 { capacities.len() - index - 1 } else { 0 };
                let count = self.request.ranks_per_turn.max(1).min(capacity - own.len() as u32) as usize;
                let count = count.min(ranks.len().saturating_sub(reserved));
                own.extend(ranks.by_ref().take(count));
            }
            turn += 1;
        }
        if self.request.ranks_per_turn == 0 {
            dealt.iter_mut().flatten().zip(0..).for_each(|(rank, consecutive)| *rank = consecutive);
        }
        dealt
    }

    /// `taken` has an entry for each of the job's nodes. `None` if the step must wait.
    pub fn beside(&self, taken: &[Taken]) -> Option<Vec<StepNode>> {
        let chosen = self.node_counts.clone().find_map(|nodes| self.choose(taken, nodes))?;
        let capacities: Vec<_> = chosen.iter().map(|&(_, capacity)| capacity).collect();
        let cpus_per_task = if self.takes_all_cpus() { 0 } else { self.request.cpus_per_task };
        let (gpus_per_task, shared_gpus) =
            (self.request.gpus_per_task, self.gpus_per_node(chosen.len() as u32));
        let first_free = |all: u32, taken: &BTreeSet<u32>, count: u32| {
            (0..all).filter(|index| !taken.contains(index)).take(count as usize).collect()
        };
        let node = |(&(rank, _), tasks): (&(u32, u32), Vec<u32>)| {
            let (taken, count) = (&taken[rank as usize], tasks.len() as u32);
            StepNode {
                rank,
                tasks,
                cpus: first_free(self.usable_cpus(rank), &taken.cpus, count * cpus_per_task),
                gpus: first_free(self.size.gpus, &taken.gpus, count * gpus_per_task + shared_gpus),
                cpus_per_task,
                gpus_per_task,
            }
        };
        Some(chosen.iter().zip(self.deal(&capacities)).map(node).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: JobSize = JobSize { rank: 0, nodes: 3, cpus: 4, gpus: 2 };

    fn ranks(request: StepRequest) -> Vec<Vec<u32>> {
        let placed = Placement::new(&request, SIZE).unwrap().beside(&vec![Taken::default(); 3]).unwrap();
        placed.into_iter().map(|node| node.tasks).collect()
    }

    #[test]
    fn ranks_are_dealt_in_blocks_or_in_turn() {
        let five = |ranks_per_turn| ranks(StepRequest { tasks: 5, ranks_per_turn, ..Default::default() });
        assert_eq!(five(0), [vec![0, 1], vec![2, 3], vec![4]]);
        assert_eq!(five(1), [vec![0, 3], vec![1, 4], vec![2]]);
        assert_eq!(five(4), [vec![0, 1, 2], vec![3], vec![4]]);
    }

    #[test]
    fn steps_fill_the_job_without_sharing_and_then_wait() {
        let request = StepRequest { tasks: 1, cpus_per_task: 1, gpus_per_task: 1, ..Default::default() };
        let (placement, mut taken) = (Placement::new(&request, SIZE).unwrap(), vec![Taken::default(); 3]);
        let mut given = Vec::new();
        while let Some([node]) = placement.beside(&taken).as_deref() {
            taken[node.rank as usize].add(node);
            given.push((node.rank, node.gpus[0]));
        }
        assert_eq!(given, [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]);
    }
}
