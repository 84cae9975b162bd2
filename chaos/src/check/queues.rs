//! The rules of the queues that share one pool.

use crate::history::{GPU_MIB, Want};

/// What the queue of `want` has among `leases`, in MiB.
fn used(leases: &[Want], want: Want) -> u64 {
    leases.iter().filter(|other| other.queue == want.queue).map(|other| other.total_mib()).sum()
}

fn guarantee(want: Want) -> u64 {
    want.queue.map_or(0, |queue| queue.guarantee() * GPU_MIB)
}

/// Whether its queue may have `want` beside `leases`.
pub fn is_within_limit(leases: &[Want], want: Want) -> bool {
    let limit = want.queue.and_then(|queue| queue.limit());
    limit.is_none_or(|gpus| used(leases, want) + want.total_mib() <= gpus * GPU_MIB)
}

/// Whether `waiter` may preempt `victim`, which is one of those that are `staying`.
pub fn may_take(staying: &[Want], waiter: Want, victim: Want) -> bool {
    let is_stronger = waiter.priority > victim.priority;
    if waiter.queue == victim.queue {
        return is_stronger;
    }
    let is_owed = used(staying, waiter) + waiter.total_mib() <= guarantee(waiter);
    (is_stronger || is_owed) && used(staying, victim) > guarantee(victim)
}
