//! The slow check that the ledger is safe and that its indexes tell the truth.

use std::collections::BTreeSet;

use super::ranges::request_in_range;
use super::{Ledger, WhatIf};
use crate::model::{Lease, Slice};

impl Ledger {
    /// Recounts every index from the nodes and leases alone, and checks the rules of safety.
    pub fn audit(&self) -> Result<(), String> {
        let recount = Ledger::restore(self.image())?;
        let (ours, theirs) = (&self.index, &recount.index);
        let comparisons = [
            ("the queue", ours.queue == theirs.queue),
            ("deadlines", ours.deadlines == theirs.deadlines),
            ("usage by user", ours.usage == theirs.usage),
            ("request ids", ours.requests == theirs.requests),
            ("GPUs by UUID", ours.gpus == theirs.gpus),
            ("GPUs under a verdict", ours.judged == theirs.judged),
            ("silences", ours.silences == theirs.silences),
            ("dependents", ours.dependents == theirs.dependents),
            ("arrays", ours.arrays == theirs.arrays),
            ("footprints", ours.footprints == theirs.footprints),
            ("active jobs by array", ours.active == theirs.active),
            ("blobs", (&ours.blob_users, ours.blob_bytes) == (&theirs.blob_users, theirs.blob_bytes)),
            ("kept programs", ours.kept_programs == theirs.kept_programs),
            ("begin times", ours.begins == theirs.begins),
            ("jobs that keep nodes", ours.keeping == theirs.keeping),
            (
                "spares",
                (&ours.wanting_spares, &ours.spare_nodes) == (&theirs.wanting_spares, &theirs.spare_nodes),
            ),
            ("accounts", self.accounts == recount.accounts),
            ("room by node", self.nodes == recount.nodes),
            ("the ledger", *self == recount),
        ];
        match comparisons.iter().find(|(_, same)| !same) {
            Some((what, _)) => Err(format!("a recount of {what} gives another result")),
            None => Ok(()),
        }
    }

    /// Checks a lease that is about to be restored.
    pub(super) fn audit_lease(&self, lease: &Lease) -> Result<(), String> {
        let id = lease.id;
        if !(1..=self.last_lease).contains(&id) || self.lease(id).is_some() {
            return Err(format!("lease id {id} could be given twice"));
        }
        if !request_in_range(&lease.request) {
            return Err(format!("lease {id} asks for an amount out of range"));
        }
        // An ended lease's node may have changed since, so its slices are only checked to be showable.
        let mut parts =
            lease.last_grant().into_iter().flat_map(|grant| &grant.slices).flat_map(|slice| &slice.gpus);
        if parts.any(|part| part.gpu_memory.0 == 0) {
            return Err(format!("lease {id} has part of a GPU without memory"));
        }
        if let Some(job) = &lease.job {
            let is_own = |node| lease.held().is_some() && lease.slice_on(node).is_some();
            let is_under_way = job.progress.gone.len() < lease.slices().len().max(1);
            if !job.progress.gone.iter().all(is_own) || !is_under_way {
                return Err(format!("job {id} is over on a node where it cannot be"));
            }
            if job.requeue_until_unix_ms.is_some() && lease.outcome().is_none() {
                return Err(format!("job {id} is kept for a requeue, and has not ended"));
            }
            if !job.is_ready() && lease.any_claim().is_some() {
                return Err(format!("job {id} has a claim, and is not ready to run"));
            }
        }
        let has_slices = lease.held().is_some() || lease.any_claim().is_some();
        let slices = lease.backfill_reservation().map_or(lease.slices(), |claim| &claim.slices);
        let is_complete = lease.kept().is_none();
        if has_slices && !Slice::are_spread(slices, &lease.request.shape, is_complete) {
            return Err(format!("lease {id} lacks one slice on each of its nodes"));
        }
        for slice in slices {
            let (node, shape) = (self.node(&slice.node).map(|state| &state.node), &lease.request.shape);
            if !node.is_some_and(|node| {
                slice.satisfies(node, shape) && (!lease.is_queued() || slice.can_run(node, shape))
            }) {
                return Err(format!("lease {id} has a slice of {} that it did not ask for", slice.node));
            }
        }
        Ok(())
    }

    pub(super) fn audit_safety(&self) -> Result<(), String> {
        for state in self.nodes.values() {
            let availability_profile = self.availability_profile(state, WhatIf::default());
            if availability_profile.free().is_overdrawn()
                || state.unheld.has_clash()
                || availability_profile.settled().has_clash()
            {
                return Err(format!("node {} is over-committed", state.node.name));
            }
            if state.session.is_some() != state.node.host.is_some()
                || (!state.is_open() && self.claimants(state).chain(self.backfills(state)).next().is_some())
            {
                return Err(format!("node {} is at odds with its session", state.node.name));
            }
        }
        if !self.blobs.keys().eq(self.index.blob_users.keys()) {
            return Err("the blobs are not those of the jobs that are live or can be requeued".into());
        }
        if self.nodes.values().map(|state| state.node.gpus.len()).sum::<usize>() != self.gpu_count() {
            return Err("two GPUs have one UUID".into());
        }
        if !self.has_dependents_for_all_decided() {
            return Err("a dependency is decided, and no job has it".into());
        }
        let keys = self.leases(0, true).filter(|lease| lease.key.is_some()).count();
        if keys + self.refusals.iter().count() != self.index.requests.len() {
            return Err("a request id has two answers".into());
        }
        let mut tokens = BTreeSet::new();
        for grant in self.leases(0, true).filter_map(|lease| lease.last_grant()) {
            if grant.token > self.last_token || !tokens.insert(grant.token) {
                return Err(format!("token {} could be given twice", grant.token));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::{Effects, Ledger};
    use crate::model::*;

    /// One GPU, held by lease 1 and awaited by lease 2.
    fn busy() -> Ledger {
        let kind = GpuKind { model: "T4".into(), memory: Mib(16), capability: None };
        let gpus = vec![Gpu::new("GPU-a".into(), 0, kind)];
        let node = Node {
            name: "n".into(),
            cpus: MilliCpus(0),
            memory: Mib(0),
            gpus,
            simulated: true,
            host: None,
            labels: Default::default(),
        };
        let shape = Shape { nodes: 1, gpus: GpuNeed::Whole(1), ..Shape::default() };
        let slices = vec![Resources::of(&node).fit(&node, &shape).unwrap()];
        let request = Request { shape, ttl: Span::secs(1), ..Request::default() };
        let submit = |n| Command::Submit {
            user: "ada".into(),
            request: request.clone(),
            key: Some(RequestKey { id: (0, n), fingerprint: 0 }),
        };
        let mut ledger = Ledger::default();
        for command in [Command::PutNodes(vec![node]), submit(1), submit(2), Command::grant(1, slices)] {
            ledger.execute(&command, &mut Effects::default()).unwrap();
        }
        ledger
    }

    #[test]
    fn the_audit_finds_damage_to_each_index_and_rule() {
        assert_eq!(busy().audit(), Ok(()));
        fn slices(ledger: &mut Ledger) -> &mut Vec<Slice> {
            match &mut Arc::make_mut(ledger.live.get_mut(&1).unwrap()).state {
                State::Running { grant, .. } => &mut grant.slices,
                _ => unreachable!(),
            }
        }
        type Damage = fn(&mut Ledger);
        let cases: [(&str, Damage); 14] = [
            ("out of range", |l| l.last_token = u64::MAX),
            ("out of range", |l| {
                Arc::make_mut(&mut Arc::make_mut(l.live.get_mut(&2).unwrap()).request.0).shape.nodes = 0
            }),
            ("two answers", |l| Arc::make_mut(l.live.get_mut(&2).unwrap()).key = busy().live[&1].key),
            ("one slice on each", |l| slices(l).clear()),
            ("without memory", |l| slices(l)[0].gpus[0].gpu_memory = Mib(0)),
            ("the queue", |l| l.index.queue.clear()),
            ("deadlines", |l| l.index.deadlines.clear()),
            ("usage", |l| l.index.usage.clear()),
            ("request ids", |l| l.index.requests.clear()),
            ("UUID", |l| l.index.gpus.clear()),
            ("room by node", |l| Arc::make_mut(l.nodes.get_mut("n").unwrap()).unheld.gpu_units[0] += 1),
            ("token 1", |l| l.last_token = 0),
            ("lease id 2", |l| l.last_lease = 1),
            ("over-committed", |l| {
                Arc::make_mut(l.live.get_mut(&2).unwrap()).state = busy().live[&1].state.clone()
            }),
        ];
        for (expected, damage) in cases {
            let mut ledger = busy();
            damage(&mut ledger);
            let found = ledger.audit().unwrap_err();
            assert!(found.contains(expected), "{found:?} should mention {expected:?}");
        }
    }
}
