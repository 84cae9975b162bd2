//! Everything that is derived from the nodes and leases, and kept up as they change.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::commands::dependencies::ArrayCounts;
use super::spares::wants_spares;
use super::{Footprint, Ledger};
use crate::model::{
    BlobId, Dependency, GpuUuid, Gpus, Lease, LeaseId, Leases, Node, NodeName, Ppm, Priority, Refusal,
    RequestKey, Resources, Session, Slice, State, Text, Time, UserName,
};

/// Sorts the highest-priority first, then the oldest.
type QueuePlace = (Reverse<Priority>, LeaseId);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Indexes {
    pub queue: OrdSet<QueuePlace>,
    pub deadlines: OrdSet<(Time, LeaseId)>,
    pub usage: OrdMap<UserName, Ppm>,
    pub requests: OrdMap<(u64, u64), Remembered>,
    /// The node of each GPU, by UUID.
    pub gpus: OrdMap<GpuUuid, NodeName>,
    pub pool: Gpus,
    pub judged: usize,
    pub silences: OrdSet<(Time, NodeName)>,
    pub dependents: OrdSet<(Dependency, LeaseId)>,
    pub arrays: OrdMap<Leases, ArrayCounts>,
    /// How many live jobs of each submission have each owner and name.
    pub namesakes: OrdMap<(UserName, crate::model::Name, Leases), u32>,
    pub footprints: OrdMap<UserName, Footprint>,
    /// How many jobs of each throttled array hold or claim room.
    pub active: OrdMap<LeaseId, u32>,
    pub blob_users: OrdMap<BlobId, u32>,
    pub blob_bytes: usize,
    pub kept_programs: super::kept_programs::KeptPrograms,
    /// The jobs that wait for a time of the wall clock.
    pub begins: OrdSet<(u64, LeaseId)>,
    /// The jobs that keep nodes between two attempts.
    pub keeping: OrdSet<LeaseId>,
    pub wanting_spares: OrdSet<LeaseId>,
    /// The owner of each spare node, and its place among that owner's.
    pub spare_nodes: OrdMap<NodeName, (crate::model::SpareOwner, usize)>,
    pub sign_ins: super::commands::sign_ins::SignInIndex,
}

/// The first answer to a request id.
#[derive(Clone, Debug, PartialEq)]
pub enum Remembered {
    Lease(LeaseId),
    Refused(Arc<(RequestKey, Refusal)>),
}

/// A node and what is charged to it.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeState {
    /// As it was imported or reported.
    pub hardware: Arc<Node>,
    /// The same, with the terms of each GPU.
    pub node: Arc<Node>,
    /// Why a drain, a verdict or a recovery keeps all of it out of service.
    pub out: Option<Text>,
    /// Its part of [`Ledger::judged`].
    pub(super) judged: usize,
    pub session: Option<Session>,
    /// Its entry in the index of silences.
    pub(super) silence: Option<Time>,
    /// What no lease holds. Claims may have a call on it: see [`Ledger::free`].
    pub(super) unheld: Resources,
    pub(super) holders: BTreeSet<LeaseId>,
    pub(super) claimants: BTreeSet<LeaseId>,
    pub(super) backfills: BTreeSet<LeaseId>,
}

impl NodeState {
    /// Whether it can be given work.
    pub fn is_open(&self) -> bool {
        self.out.is_none() && self.session.as_ref().is_none_or(|session| session.closed.is_none())
    }

    /// Whether it has an agent that has reported within its TTL.
    pub fn is_in_touch(&self) -> bool {
        self.session.as_ref().is_some_and(|session| !session.is_silent)
    }

    /// How many hold or claim part of it.
    pub fn lease_count(&self) -> usize {
        self.holders.len() + self.claimants.len()
    }

    /// Whether the lease holds or claims part of it.
    pub fn is_used_by(&self, id: LeaseId) -> bool {
        self.holders.contains(&id) || self.claimants.contains(&id)
    }

    pub fn has_backfill_reservations(&self) -> bool {
        !self.backfills.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.holders.is_empty() && self.claimants.is_empty()
    }
}

fn begin_of(lease: &Lease) -> Option<u64> {
    lease.job.as_ref()?.begin_unix_ms.filter(|_| lease.is_queued())
}

impl Ledger {
    /// Adds a node, or gives one without claims other hardware, which must fit its holders.
    pub(super) fn refit(&mut self, node: Arc<Node>) {
        // A GPU's model may change under its holders, and accounts count by model.
        let leases: Vec<_> = self.node(&node.name).iter().flat_map(|it| self.holders(it)).cloned().collect();
        leases.iter().for_each(|lease| self.count(lease, -1));
        let old = self.erase_node(&node.name);
        let (session, holders) =
            old.as_ref().map(|it| (it.session.clone(), it.holders.clone())).unwrap_or_default();
        holders.iter().for_each(|&id| self.renumber(id, &node));
        let mut unheld = Resources::of(&node);
        for slice in holders.iter().filter_map(|id| self.live[id].slice_on(&node.name)) {
            unheld.take(&node, slice);
        }
        for gpu in &node.gpus {
            self.index.gpus.insert(gpu.uuid.clone(), node.name.clone());
            self.index.pool.shift(&gpu.kind.model, Ppm::WHOLE, 1);
        }
        let name = node.name.clone();
        let state = NodeState {
            hardware: node.clone(),
            node,
            out: None,
            judged: 0,
            session,
            silence: None,
            unheld,
            holders,
            claimants: BTreeSet::new(),
            backfills: BTreeSet::new(),
        };
        self.nodes.insert(name.clone(), Arc::new(state));
        self.derive_gpu_configs(&name);
        old.iter().for_each(|old| self.forget_marks(&old.node));
        leases.iter().for_each(|lease| self.count(lease, 1));
    }

    /// No index depends on the numbers of a lease's GPUs.
    fn renumber(&mut self, id: LeaseId, node: &Node) {
        if let Some(State::Running { grant, .. } | State::Stopping { grant, .. }) =
            self.live.get_mut(&id).map(|lease| &mut Arc::make_mut(lease).state)
        {
            grant
                .slices
                .iter_mut()
                .filter(|it| it.node == node.name)
                .for_each(|it| *it = it.renumbered(node));
        }
    }

    pub(super) fn erase_node(&mut self, name: &NodeName) -> Option<Arc<NodeState>> {
        let state = self.nodes.remove(name)?;
        self.drop_spare_on(name);
        self.index.judged -= state.judged;
        for gpu in &state.node.gpus {
            self.index.gpus.remove(&gpu.uuid);
            self.index.pool.shift(&gpu.kind.model, Ppm::WHOLE, -1);
        }
        state.silence.and_then(|due| self.index.silences.remove(&(due, name.clone())));
        Some(state)
    }

    /// Enters a lease in every index but those of request ids, dependencies and footprints, which
    /// outlast most of its changes.
    pub(super) fn index_lease(&mut self, lease: &Lease) {
        if lease.is_queued() {
            self.index.queue.insert((Reverse(lease.request.priority), lease.id));
        }
        if let Some(deadline) = lease.deadline() {
            self.index.deadlines.insert((deadline, lease.id));
        }
        if let Some(begin) = begin_of(lease) {
            self.index.begins.insert((begin, lease.id));
        }
        self.index.keeping.extend(lease.kept().map(|_| lease.id));
        self.index.wanting_spares.extend(wants_spares(lease).then_some(lease.id));
        for slice in lease.slices() {
            let state = self.node_mut(&slice.node);
            if lease.is_queued() {
                state.claimants.insert(lease.id);
            } else {
                state.holders.insert(lease.id);
                state.unheld.take(&state.node, slice);
            }
        }
        for slice in lease.backfill_reservation().iter().flat_map(|claim| &claim.slices) {
            self.node_mut(&slice.node).backfills.insert(lease.id);
        }
        self.count(lease, 1);
        self.shift_usage(lease, |used, size| used + size);
        if let Some(job) = &lease.job
            && let Some((array, _)) = job.throttle().filter(|_| !lease.slices().is_empty())
        {
            *self.index.active.entry(array).or_default() += 1;
        }
    }

    pub(super) fn unindex_lease(&mut self, lease: &Lease) {
        if lease.is_queued() {
            self.index.queue.remove(&(Reverse(lease.request.priority), lease.id));
        }
        if let Some(deadline) = lease.deadline() {
            self.index.deadlines.remove(&(deadline, lease.id));
        }
        if let Some(begin) = begin_of(lease) {
            self.index.begins.remove(&(begin, lease.id));
        }
        if lease.kept().is_some() {
            self.index.keeping.remove(&lease.id);
        }
        if wants_spares(lease) {
            self.index.wanting_spares.remove(&lease.id);
        }
        for slice in lease.slices() {
            let state = self.node_mut(&slice.node);
            if lease.is_queued() {
                state.claimants.remove(&lease.id);
            } else {
                state.holders.remove(&lease.id);
                state.unheld.give(&state.node, slice);
            }
        }
        for slice in lease.backfill_reservation().iter().flat_map(|claim| &claim.slices) {
            self.node_mut(&slice.node).backfills.remove(&lease.id);
        }
        self.count(lease, -1);
        self.shift_usage(lease, |used, size| used - size);
        if let Some(job) = &lease.job
            && let Some((array, _)) = job.throttle().filter(|_| !lease.slices().is_empty())
            && let Some(active @ 2..) = self.index.active.remove(&array)
        {
            self.index.active.insert(array, active - 1);
        }
    }

    fn shift_usage(&mut self, lease: &Lease, shift: impl Fn(u64, u64) -> u64) {
        let size = Slice::total_gpus(lease.slices());
        if size.0 > 0 {
            match shift(self.usage(&lease.user).0, size.0) {
                0 => self.index.usage.remove(&lease.user),
                used => self.index.usage.insert(lease.user.clone(), Ppm(used)),
            };
        }
    }

    pub(super) fn node_mut(&mut self, name: &NodeName) -> &mut NodeState {
        Arc::make_mut(self.nodes.get_mut(name).expect("a slice in the ledger is on a known node"))
    }
}
