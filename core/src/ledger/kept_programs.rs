//! The commands and environments of ended jobs, which are kept for a while so that the jobs can be requeued.
//!
//! They hold secrets and take memory, so the leader drops each when its time is over or its user keeps too much.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::commands::jobs::blobs_of;
use super::footprints::shift;
use super::{Ledger, Violation};
use crate::model::{BlobId, JobSpec, Lease, LeaseId, Outcome, REQUEUE_FORMAT, UserName, limits};

/// The wall time until which a job can be requeued, and the job.
type Expiry = (u64, LeaseId);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct KeptPrograms {
    expiries: OrdSet<Expiry>,
    users: OrdMap<UserName, OfUser>,
    by_bytes: OrdSet<(usize, UserName)>,
    /// The sum over all users.
    pub bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct OfUser {
    expiries: OrdSet<Expiry>,
    /// How many of the user's kept jobs have each blob.
    blobs: OrdMap<BlobId, u32>,
    bytes: usize,
}

fn kept(lease: &Lease) -> Option<(Expiry, &JobSpec)> {
    let job = lease.job.as_ref()?;
    Some(((job.requeue_until_unix_ms?, lease.id), &job.spec))
}

impl Ledger {
    /// Until when a job that ends now with `outcome` can be requeued. Nobody would read an attached job's output.
    pub(super) fn requeue_deadline(&self, spec: &JobSpec, outcome: Outcome) -> Option<u64> {
        let span = self.policy.requeue_time(outcome);
        (self.format() >= REQUEUE_FORMAT && !spec.is_attached && span.0 > 0)
            .then(|| self.unix_ms().saturating_add(span.as_millis()))
    }

    /// Counts the program of an ended job in, or with a `sign` of -1 out, if the job can be requeued.
    pub(super) fn count_kept_program(&mut self, lease: &Lease, sign: i32) {
        let Some((expiry, spec)) = kept(lease) else { return };
        let size_of = |id| (id, self.blob(&id).map_or(0, <[u8]>::len));
        let sizes: Vec<_> = blobs_of(spec).into_iter().map(size_of).collect();
        let all = &mut self.index.kept_programs;
        let own = all.users.entry(lease.user.clone()).or_default();
        all.by_bytes.remove(&(own.bytes, lease.user.clone()));
        all.bytes -= own.bytes;
        for (id, bytes) in sizes {
            match (own.blobs.contains_key(&id), shift(&mut own.blobs, id, sign)) {
                (false, 1..) => own.bytes += bytes,
                (true, 0) => own.bytes -= bytes,
                _ => {}
            }
        }
        all.bytes += own.bytes;
        for expiries in [&mut all.expiries, &mut own.expiries] {
            if sign > 0 {
                expiries.insert(expiry)
            } else {
                expiries.remove(&expiry)
            };
        }
        if own.expiries.is_empty() {
            all.users.remove(&lease.user);
        } else {
            all.by_bytes.insert((own.bytes, lease.user.clone()));
        }
        self.count_blob_users(spec, sign);
    }

    pub(super) fn drop_program(&mut self, id: LeaseId) -> Result<(), Violation> {
        let lease = self.ended.get(&id).filter(|lease| kept(lease).is_some()).cloned();
        let mut lease = lease.ok_or(Violation::Lease(id, "has no program that is kept"))?;
        self.count_kept_program(&lease, -1);
        Arc::make_mut(&mut lease).job.iter_mut().for_each(|job| job.requeue_until_unix_ms = None);
        self.ended.insert(id, lease);
        Ok(())
    }

    /// The ended job whose program is to be dropped next, and at which wall time.
    pub fn next_program_to_drop(&self) -> Option<(u64, LeaseId)> {
        let (all, most) = (&self.index.kept_programs, limits::KEPT_PROGRAM_BYTES);
        match all.by_bytes.get_max()? {
            (bytes, user) if *bytes > most.per_user || all.bytes > most.total => {
                all.users[user].expiries.get_min().map(|&(_, id)| (0, id))
            }
            _ => all.expiries.get_min().copied(),
        }
    }
}
