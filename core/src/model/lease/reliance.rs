//! How long a holder may rely on a grant or a renewal.

use crate::model::planted::Bug;
use crate::model::{LeaseView, Span};

/// The most that any clock may run fast or slow, in percent.
const DRIFT_PERCENT: u64 = 1;
/// A holder is left a tenth of its term to stop in, up to this much.
const MAX_STOP_TIME: Span = Span::secs(1);

impl LeaseView {
    /// How long the holder may use the lease, if it has just been renewed, counted on the holder's own clock from
    /// when it *sent* the call. `None` unless a client holds the lease.
    ///
    /// The holder may never hear a notice, and one could come the next instant, so the grace bounds
    /// this as well as the TTL. With drift r and time to stop K, the result T is such that the cluster
    /// waits at least (1+r)(T/(1−r)+K) before the room is granted again.
    pub fn rely_for(&self) -> Option<Span> {
        let lease = &self.lease;
        lease.held().filter(|_| lease.job.is_none())?;
        // The lease may have ended among the lost changes, and its GPUs may be in use by the next holder.
        if self.is_cluster_recovering {
            return Some(Span(0));
        }
        let term = if Bug::IgnoreGrace.is_planted() {
            lease.request.ttl
        } else {
            lease.request.ttl.min(lease.grace)
        };
        let cluster_waits = match lease.notice() {
            Some(notice) => term.min(notice.evict_at - self.now),
            None => term,
        };
        Some(if Bug::NoMargin.is_planted() { cluster_waits } else { less_margins(cluster_waits, term) })
    }
}

/// What a holder may use of `cluster_waits`. `term` is the lesser of its TTL and its grace.
pub fn less_margins(cluster_waits: Span, term: Span) -> Span {
    let stop_time = (term.0 / 10).min(MAX_STOP_TIME.0);
    let real_time = cluster_waits.0 * 100 / (100 + DRIFT_PERCENT);
    Span(real_time.saturating_sub(stop_time) * (100 - DRIFT_PERCENT) / 100)
}
