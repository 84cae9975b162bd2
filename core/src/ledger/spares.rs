//! The spare nodes of jobs and pools, and who pays for them.
//!
//! A job that borrows a spare pays for what it holds, as anywhere. The spare's owner pays for the GPUs that stand idle.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::charges::Payer;
use super::{Effects, Ledger, NodeState, Violation};
use crate::model::{
    DEFAULT_QUEUE, Gpus, Lease, LeaseId, NodeName, Ppm, SPARE_CLASS, Spare, SpareOwner, Spares, UserName,
    limits,
};

impl Ledger {
    pub fn all_spares(&self) -> impl Iterator<Item = (&SpareOwner, &Arc<Spares>)> {
        self.spares.iter()
    }

    /// Up to when `owner` has been charged, if it has spares.
    pub fn spares_charged(&self, owner: &SpareOwner) -> Option<crate::model::Time> {
        self.spares.get(owner).map(|spares| spares.charged)
    }

    pub fn spares_of(&self, owner: &SpareOwner) -> &[Spare] {
        self.spares.get(owner).map_or(&[], |spares| &spares.all)
    }

    /// A node is the spare of one owner at most.
    pub fn spare_on(&self, node: &NodeName) -> Option<(&SpareOwner, &Spare)> {
        let (owner, at) = self.index.spare_nodes.get(node)?;
        Some((owner, &self.spares[owner].all[*at]))
    }

    /// The jobs with `--spares` that hold or keep nodes.
    pub fn wanting_spares(&self) -> impl Iterator<Item = LeaseId> {
        self.index.wanting_spares.iter().copied()
    }

    pub(super) fn set_spares(
        &mut self,
        owner: &SpareOwner,
        spares: &[Spare],
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        if let SpareOwner::Job(id) = owner
            && !self.index.wanting_spares.contains(id)
        {
            return Err(Violation::Lease(*id, "is not a job at work that has asked for spares"));
        }
        let mut seen = BTreeSet::new();
        for Spare { slice, .. } in spares {
            let is_there =
                self.node(&slice.node).is_some() && slice.gpus.iter().all(|it| it.gpu_memory.0 > 0);
            let is_taken = self.spare_on(&slice.node).is_some_and(|(other, _)| other != owner);
            if !is_there || is_taken || !seen.insert(&slice.node) || seen.len() > limits::SPARES as usize {
                return Err(Violation::Node(slice.node.clone(), "cannot be this spare"));
            }
        }
        self.charge_spares(owner, effects);
        self.put_spares(owner, Spares { all: spares.to_vec(), charged: self.now() });
        Ok(())
    }

    pub(super) fn put_spares(&mut self, owner: &SpareOwner, spares: Spares) {
        for old in self.spares.remove(owner).iter().flat_map(|old| &old.all) {
            self.index.spare_nodes.remove(&old.slice.node);
        }
        for (at, spare) in spares.all.iter().enumerate() {
            self.index.spare_nodes.insert(spare.slice.node.clone(), (owner.clone(), at));
        }
        if !spares.all.is_empty() {
            self.spares.insert(owner.clone(), Arc::new(spares));
        }
    }

    /// For a node that goes, or gets other hardware, which its spare may not fit.
    pub(super) fn drop_spare_on(&mut self, node: &NodeName) {
        let Some((owner, at)) = self.index.spare_nodes.get(node).cloned() else { return };
        let mut spares = Spares::clone(&self.spares[&owner]);
        spares.all.remove(at);
        self.put_spares(&owner, spares);
    }

    /// Before `after` takes the place of `before` in the indexes.
    pub(super) fn follow_spares(&mut self, before: &Lease, after: &Lease, effects: &mut Effects) {
        if self.spares.is_empty() {
            return;
        }
        if before.held().is_some() != after.held().is_some() {
            let slices = before.held().or(after.held()).into_iter().flat_map(|grant| &grant.slices);
            let owners: BTreeSet<_> =
                slices.filter_map(|it| Some(self.spare_on(&it.node)?.0.clone())).collect();
            owners.iter().for_each(|owner| self.charge_spares(owner, effects));
        }
        if wants_spares(before) && !wants_spares(after) {
            let owner = SpareOwner::Job(before.id);
            self.charge_spares_to(&owner, self.payer_of(before), effects);
            self.put_spares(&owner, Spares { all: Vec::new(), charged: self.now() });
        }
    }

    /// Before a change of policy, which may move or remove their owners.
    pub(super) fn charge_all_spares(&mut self, effects: &mut Effects) {
        self.spares.clone().keys().for_each(|owner| self.charge_spares(owner, effects));
    }

    fn charge_spares(&mut self, owner: &SpareOwner, effects: &mut Effects) {
        let payer = match owner {
            SpareOwner::Job(id) => self.lease(*id).map(|lease| self.payer_of(lease)),
            SpareOwner::Pool(name) => {
                let queue = self.policy.recovery().pools.get(name).and_then(|pool| pool.queue.clone());
                let queues = self.path_to(&queue.unwrap_or_else(|| DEFAULT_QUEUE.into())).to_vec();
                // No user can have this name, since it has a space.
                let user = UserName::clip_to(&format!("pool {name}"), limits::NAME_BYTES);
                Some(Payer { user, queues, project: None, class: None })
            }
        };
        payer.into_iter().for_each(|payer| self.charge_spares_to(owner, payer, effects));
    }

    fn charge_spares_to(&mut self, owner: &SpareOwner, payer: Payer, effects: &mut Effects) {
        let Some(spares) = self.spares.get(owner).cloned() else { return };
        let mut idle = Gpus::default();
        for spare in &spares.all {
            let state = self.node(&spare.slice.node).filter(|state| state.is_open());
            state.into_iter().for_each(|state| add_idle_gpus(&mut idle, state, spare));
        }
        let payer = Payer { class: Some(SPARE_CLASS.into()), ..payer };
        self.charge_idle(&payer, &idle, self.now() - spares.charged, effects);
        self.spares.insert(owner.clone(), Arc::new(Spares { all: spares.all.clone(), charged: self.now() }));
    }
}

pub(super) fn wants_spares(lease: &Lease) -> bool {
    lease.job.as_ref().is_some_and(|job| job.spec.spares.is_some())
        && (lease.held().is_some() || lease.kept().is_some())
}

fn add_idle_gpus(idle: &mut Gpus, state: &NodeState, spare: &Spare) {
    for (part, slot) in spare.slice.gpus.iter().filter_map(|part| Some((part, state.node.slot(&part.uuid)?)))
    {
        let units = part.units.min(state.unheld.gpu_units[slot].max(0) as u64);
        idle.shift(&state.node.gpus[slot].kind.model, Ppm(units / part.gpu_memory.0.max(1)), 1);
    }
}
