//! What the ledger remembers of ended leases and of refused requests, and when it forgets them.
//!
//! From format 6 on each user has records of their own. Before that, all are in one queue.

use std::sync::Arc;

use super::{Ledger, Remembered, Violation};
use crate::model::planted::Bug;
use crate::model::{Lease, PER_USER_FORMAT, Refusal, RequestKey, UserName, limits};

/// A lease counts as one more record for so many nodes, GPUs and charges that it names.
const PARTS_PER_RECORD: usize = 32;
/// A refusal counts as one more record for so many bytes of its message, and a lease for so many of its lists of nodes.
const BYTES_PER_RECORD: usize = 512;

/// The owner of the records that are in no user's own queue. No user has an empty name.
fn everyone() -> UserName {
    "".into()
}

impl Ledger {
    /// The queue that the record of an ended lease is in, and its size there.
    fn record_of(&self, lease: &Lease) -> (UserName, usize) {
        if self.format() < PER_USER_FORMAT || Bug::SharedRecords.is_planted() {
            return (everyone(), 1);
        }
        let slices = lease.last_grant().into_iter().flat_map(|grant| &grant.slices);
        let attempts = lease.job.iter().flat_map(|job| &job.past);
        let parts = slices.map(|slice| 1 + slice.gpus.len()).chain(attempts.map(|past| past.nodes.len()));
        let charges = lease.job.as_ref().and_then(|job| job.charges.as_ref()).map_or(0, Vec::len);
        let lists = lease.request.shape.listed_bytes() / BYTES_PER_RECORD;
        (lease.user.clone(), 1 + (parts.sum::<usize>() + charges) / PARTS_PER_RECORD + lists)
    }

    /// Enters a lease as the last to have ended, and returns whose queue it is in.
    pub(super) fn push_ended(&mut self, lease: &Lease) -> UserName {
        let (owner, size) = self.record_of(lease);
        self.ended_order.push(&owner, lease.id, size);
        owner
    }

    /// Remembers a lease that has just ended, and forgets the oldest for which there is then no space.
    pub(super) fn retain_ended(&mut self, lease: &Lease) {
        let owner = self.push_ended(lease);
        while let Some(id) = self.ended_order.pop_excess(&owner, limits::ENDED_LEASES) {
            let Some(forgotten) = self.ended.remove(&id) else { continue };
            self.index_dependencies(Some(&forgotten), None);
            self.count_kept_program(&forgotten, -1);
            if let Some(key) = forgotten.key {
                self.index.requests.remove(&key.id);
            }
        }
    }

    /// Takes ended leases of one user, with rising ids, out of the records.
    pub(super) fn forget_ended(&mut self, leases: &[Arc<Lease>]) {
        let Some((owner, _)) = leases.first().map(|first| self.record_of(first)) else { return };
        self.ended_order.remove(&owner, |id| leases.binary_search_by_key(id, |lease| lease.id).is_ok());
        for lease in leases {
            self.ended.remove(&lease.id);
            self.index_dependencies(Some(lease), None);
            self.count_kept_program(lease, -1);
        }
    }

    /// Sorts the ended leases into their queues again, after a change of format.
    pub(super) fn regroup_ended(&mut self) {
        for (_, id) in std::mem::take(&mut self.ended_order).iter() {
            self.push_ended(&self.ended[id].clone());
        }
    }

    /// Enters a refusal as the latest, and returns whose queue it is in.
    pub(super) fn push_refusal(
        &mut self,
        user: Option<&UserName>,
        refused: Arc<(RequestKey, Refusal)>,
    ) -> UserName {
        let (owner, size) = match user.filter(|user| !user.is_empty()) {
            Some(user) => (user.clone(), 1 + refused.1.message.len() / BYTES_PER_RECORD),
            None => (everyone(), 1),
        };
        self.index.requests.insert(refused.0.id, Remembered::Refused(refused.clone()));
        self.refusals.push(&owner, refused, size);
        owner
    }

    pub(super) fn remember_refusal(
        &mut self,
        user: Option<&UserName>,
        key: RequestKey,
        refusal: &Refusal,
    ) -> Result<(), Violation> {
        if self.index.requests.contains_key(&key.id) {
            return Err(Violation::RequestIdTaken);
        }
        let owner = self.push_refusal(user, Arc::new((key, refusal.clone())));
        while let Some(forgotten) = self.refusals.pop_excess(&owner, limits::REFUSALS) {
            self.index.requests.remove(&forgotten.0.id);
        }
        Ok(())
    }

    /// The owner of each refusal, in the order of a snapshot. It is absent while no refusal has one.
    pub(super) fn refusal_owners(&self) -> Option<Vec<UserName>> {
        let owners: Vec<_> = self.refusals.iter().map(|(owner, _)| owner.clone()).collect();
        owners.iter().any(|owner| !owner.is_empty()).then_some(owners)
    }
}
