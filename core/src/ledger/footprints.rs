//! How much of the ledger each user's live leases take, for the leader to bound.

use std::borrow::Cow;

use imbl::OrdMap;

use super::Ledger;
use crate::model::{BlobId, Lease, LeaseId, Request, Span, UserName};

/// What one user has in the ledger.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Footprint {
    /// Jobs and leases that have not ended.
    pub live: usize,
    /// Those of them that are queued.
    pub queued: usize,
    /// Those of them that are no jobs.
    pub client_leases: usize,
    /// The dependencies that their jobs still wait for.
    pub dependencies: usize,
    /// Of the lists of nodes in their requests.
    pub listed_bytes: usize,
    /// Of the distinct commands and environments of their jobs.
    pub blob_bytes: usize,
    /// How many of their jobs have each blob.
    blobs: OrdMap<BlobId, u32>,
    /// How many of their queued leases make each request.
    requests: OrdMap<DistinctRequest, u32>,
}

/// The scheduler tries equal requests once, and each throttled array by itself.
type DistinctRequest = (Request, Option<LeaseId>);

fn distinct(request: &Request, throttled_array: Option<LeaseId>) -> DistinctRequest {
    (Request { name: None, project: None, ttl: Span(0), ..request.clone() }, throttled_array)
}

fn request_of(lease: &Lease) -> DistinctRequest {
    distinct(&lease.request, lease.throttled_array())
}

/// Adds `change` to the count of `key`, and returns the new count. A count of zero is not kept.
pub(super) fn shift<K: Ord + Clone>(counts: &mut OrdMap<K, u32>, key: K, change: i32) -> u32 {
    let count = counts.get(&key).copied().unwrap_or(0).saturating_add_signed(change);
    match count {
        0 => counts.remove(&key),
        _ => counts.insert(key, count),
    };
    count
}

impl Footprint {
    pub fn has_blob(&self, id: &BlobId) -> bool {
        self.blobs.contains_key(id)
    }

    pub fn distinct_requests(&self) -> usize {
        self.requests.len()
    }

    /// Whether a queued lease, other than those of throttled arrays, makes this request.
    pub fn has_request(&self, request: &Request) -> bool {
        self.requests.contains_key(&distinct(request, None))
    }

    /// Counts a live lease in, or with a `sign` of -1 out, except for its request and its blobs.
    fn count(&mut self, lease: &Lease, sign: isize) {
        let sums = [
            (&mut self.live, 1),
            (&mut self.queued, lease.is_queued().into()),
            (&mut self.client_leases, lease.job.is_none().into()),
            (&mut self.dependencies, lease.job.as_ref().map_or(0, |job| job.awaits.len())),
            (&mut self.listed_bytes, lease.request.shape.listed_bytes()),
        ];
        for (sum, amount) in sums {
            *sum = sum.saturating_add_signed(sign * amount as isize);
        }
    }
}

impl Ledger {
    pub fn footprint(&self, user: &UserName) -> Cow<'_, Footprint> {
        self.index.footprints.get(user).map_or_else(Cow::default, Cow::Borrowed)
    }

    /// Follows one lease's change. The blobs of a job that ends must have been counted out.
    pub(super) fn index_footprint(&mut self, before: Option<&Lease>, after: &Lease) {
        let user = &after.user;
        let after = Some(after).filter(|lease| lease.outcome().is_none());
        let footprint = self.index.footprints.entry(user.clone()).or_default();
        before.inspect(|lease| footprint.count(lease, -1));
        after.inspect(|lease| footprint.count(lease, 1));

        let [was_queued, is_queued] = [before, after].map(|lease| lease.filter(|lease| lease.is_queued()));
        let [old, new] =
            [was_queued, is_queued].map(|lease| lease.map(|it| (&it.request, it.throttled_array())));
        if old != new {
            was_queued.map(|lease| shift(&mut footprint.requests, request_of(lease), -1));
            is_queued.map(|lease| shift(&mut footprint.requests, request_of(lease), 1));
        }
        if footprint.live == 0 {
            self.index.footprints.remove(user);
        }
    }

    /// Notes that so many more, or fewer, of `user`'s jobs have a blob that is in the ledger.
    pub(super) fn charge_blob(&mut self, user: &UserName, id: BlobId, jobs: i32) {
        let bytes = self.blob(&id).map_or(0, <[u8]>::len);
        let footprint = self.index.footprints.entry(user.clone()).or_default();
        match (footprint.has_blob(&id), shift(&mut footprint.blobs, id, jobs)) {
            (false, 1..) => footprint.blob_bytes += bytes,
            (true, 0) => footprint.blob_bytes -= bytes,
            _ => {}
        }
    }
}
