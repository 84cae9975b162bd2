//! Deals with a node that is behind repeated hangs or crashes of one job.
//!
//! Any user can write a job that fails on one node. So the node is kept from that job alone, and only a diagnostic
//! that the node fails takes it from others.

use std::collections::BTreeMap;

use crate::model::{GpuNeed, Lease, NodeName, Observation, Resources, Unit, limits};
use crate::schedule::{Candidate, Planner};

impl Planner {
    /// Puts the hang or the crash of the attempt under way down to `node`.
    pub(super) fn blame(&mut self, lease: &Lease, node: &NodeName) {
        let now = self.ledger.now();
        let mut earlier = lease.job.iter().flat_map(|job| &job.restarts).flat_map(|it| &it.blamed);
        let is_repeated = earlier.any(|(blamed, time)| blamed == node && now - *time < limits::RELAPSE);
        let avoid_until = (is_repeated && self.could_run_without(lease, node)).then(|| now + limits::RELAPSE);
        self.observe(lease.id, Observation::Blame { node: node.clone(), avoid_until });

        let host = self.ledger.node(node).and_then(|state| state.node.host.as_ref());
        // A diagnostic needs its GPUs to itself, and a share may have neighbours for ever.
        let can_be_checked = host.is_some_and(|host| host.can.diagnose.is_some())
            && matches!(lease.request.shape.gpus, GpuNeed::Whole(_));
        let why = format!("job {} has hung or crashed on it repeatedly", lease.id);
        for part in
            lease.slice_on(node).filter(|_| is_repeated && can_be_checked).iter().flat_map(|it| &it.gpus)
        {
            self.suspect(&Unit::Gpu(part.uuid.clone()), &why);
        }
    }

    /// Whether enough other nodes are in service for the job, which must not be left to wait for a day.
    fn could_run_without(&self, lease: &Lease, node: &NodeName) -> bool {
        let (candidate, shape) = (Candidate::of(&self.ledger, lease), &lease.request.shape);
        let able = self.capacity.able(shape).filter_map(|name| self.ledger.node(name)).filter(|state| {
            state.is_open()
                && state.node.name != *node
                && Resources::of(&state.node).can_fit(&state.node, shape)
                && candidate.queue_barring(&state.node).is_none()
                && !candidate.excludes_all_of(&state.node)
        });
        let mut sizes = BTreeMap::<_, u32>::new();
        able.map(|state| shape.within.as_ref().map(|key| state.node.labels.get(key))).any(|domain| {
            let size = sizes.entry(domain).or_default();
            *size += 1;
            *size >= shape.nodes
        })
    }
}
