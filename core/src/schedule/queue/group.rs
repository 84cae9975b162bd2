//! Some lines of one family, with the least that any of them asks for.
//!
//! A group is a node of a binary radix tree, sorted by time limit and then by id. Groups never change, so a pass
//! keeps the queue as it was at the start while jobs come and go.

use std::sync::Arc;

use super::pending::waits_from;
use crate::model::{GpuNeed, HostAmounts, Lease, Request, Span, Time};

#[derive(Debug)]
pub struct Group {
    /// The first job of a line, with the lowest id among those.
    pub oldest: Arc<Lease>,
    /// None of the jobs waits from before this.
    pub waits_from: Time,
    /// None of the jobs ages from before this.
    pub ages_from: Time,
    pub shortest_limit: Option<Span>,
    pub longest_limit: Option<Span>,
    gpus: GpuNeed,
    least: HostAmounts,
    pub most: HostAmounts,
    /// Of its first line in the tree.
    key: u128,
    /// `None` for a single line. The keys of the halves differ first in one bit.
    pub halves: Option<[Arc<Group>; 2]>,
}

impl Group {
    /// The line whose first job is `head`.
    pub fn of(head: &Arc<Lease>, ages_from: Time) -> Arc<Group> {
        let (shape, limit) = (&head.request.shape, head.request.time_limit);
        let amounts = HostAmounts { cpus: shape.cpus, memory: shape.memory };
        Arc::new(Group {
            oldest: head.clone(),
            waits_from: waits_from(head),
            ages_from,
            shortest_limit: limit,
            longest_limit: limit,
            gpus: shape.gpus,
            least: amounts,
            most: amounts,
            key: u128::from(limit.unwrap_or_default().0) << 64 | u128::from(head.id),
            halves: None,
        })
    }

    fn join(a: Arc<Group>, b: Arc<Group>) -> Arc<Group> {
        let (low, high) = if a.key < b.key { (a, b) } else { (b, a) };
        Arc::new(Group {
            oldest: if low.oldest.id < high.oldest.id { &low.oldest } else { &high.oldest }.clone(),
            waits_from: low.waits_from.min(high.waits_from),
            ages_from: low.ages_from.min(high.ages_from),
            shortest_limit: low.shortest_limit,
            longest_limit: high.longest_limit,
            gpus: low.gpus.min(high.gpus),
            least: HostAmounts {
                cpus: low.least.cpus.min(high.least.cpus),
                memory: low.least.memory.min(high.least.memory),
            },
            most: HostAmounts {
                cpus: low.most.cpus.max(high.most.cpus),
                memory: low.most.memory.max(high.most.memory),
            },
            key: low.key,
            halves: Some([low, high]),
        })
    }

    /// The half in which `line` belongs and the other half, unless `line` belongs beside the group.
    fn halves_for(&self, line: &Group) -> Option<(&Arc<Group>, &Arc<Group>)> {
        let [low, high] = self.halves.as_ref()?;
        let bit = (low.key ^ high.key).ilog2();
        match (line.key ^ low.key) >> bit {
            0 => Some((low, high)),
            1 => Some((high, low)),
            _ => None,
        }
    }

    pub fn with(self: &Arc<Group>, line: &Arc<Group>) -> Arc<Group> {
        match self.halves_for(line) {
            Some((own, other)) => Group::join(own.with(line), other.clone()),
            None => Group::join(self.clone(), line.clone()),
        }
    }

    /// `line` must be in the group. Returns `None` if it was the only one.
    pub fn without(&self, line: &Group) -> Option<Arc<Group>> {
        let (own, other) = self.halves_for(line)?;
        Some(own.without(line).map_or_else(|| other.clone(), |rest| Group::join(rest, other.clone())))
    }

    /// A request that fits wherever one of the group's does.
    pub fn least_request(&self) -> Request {
        let mut request = Request { time_limit: self.shortest_limit, ..(*self.oldest.request).clone() };
        request.shape.gpus = self.gpus;
        request.shape.cpus = self.least.cpus;
        request.shape.memory = self.least.memory;
        request
    }

    /// The group and all the groups in it, down to the single lines.
    pub fn parts(self: &Arc<Group>) -> impl Iterator<Item = &Arc<Group>> {
        let (mut first, mut rest) = (Some(self), Vec::new());
        std::iter::from_fn(move || {
            first.take().or_else(|| rest.pop()).inspect(|group| rest.extend(group.halves.iter().flatten()))
        })
    }

    pub fn lines(self: &Arc<Group>) -> impl Iterator<Item = &Arc<Group>> {
        self.parts().filter(|part| part.halves.is_none())
    }

    /// The first job of each line.
    pub fn heads(self: &Arc<Group>) -> impl Iterator<Item = &Arc<Lease>> {
        self.lines().map(|line| &line.oldest)
    }
}
