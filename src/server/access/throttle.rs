//! Keeps each user to their rate of calls and their number of watchers, so that one runaway script
//! delays nobody else. It is in the leader's memory, and starts afresh with each.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::rules::Load;
use crate::metrics::METRICS;
use crate::model::{UserName, limits};

/// The calls of this long may come at once.
const BURST: Duration = Duration::from_secs(1);
/// A call is held back for up to this long, and then told to try again.
const PATIENCE: Duration = Duration::from_millis(300);
/// A heavy call counts as so many, and so many renewals as one.
const HEAVY: u32 = 20;
const RENEWALS: u32 = 5;
/// So many times that a watcher wakes count as one call, and a page of events as a heavy one.
const WAKINGS: u32 = 5;

/// Each has the whole of a user's rate, so that their own runaway script costs them no lease and no notice.
#[derive(Clone, Copy)]
enum Lane {
    Calls,
    Renewals,
    Watchers,
}

struct Usage {
    /// When the calls so far in each lane will have been paid for.
    paid_at: [Instant; 3],
    watchers: Arc<()>,
}

#[derive(Default)]
pub struct Throttle(Mutex<BTreeMap<UserName, Usage>>);

/// Counts as a watcher for as long as it lives.
pub struct Seat(#[expect(dead_code, reason = "only its count matters")] Arc<()>);

impl Throttle {
    fn with<T>(&self, user: &UserName, work: impl FnOnce(&mut Usage) -> T) -> T {
        let (mut all, now) = (self.0.lock().expect("a panic stops the process"), Instant::now());
        if all.len() % 1_024 == 1_023 && !all.contains_key(user) {
            all.retain(|_, it| Arc::strong_count(&it.watchers) > 1 || it.paid_at.iter().any(|&at| at > now));
        }
        work(all.entry(user.clone()).or_insert_with(|| Usage { paid_at: [now; 3], watchers: Arc::default() }))
    }

    /// Returns how long the user must wait for their turn, and charges them `cost` unless that is over `patience`.
    fn book(&self, user: &UserName, lane: Lane, cost: Duration, patience: Duration) -> Duration {
        self.with(user, |usage| {
            let (paid_at, now) = (&mut usage.paid_at[lane as usize], Instant::now());
            let wait = paid_at.saturating_duration_since(now + BURST);
            if wait <= patience {
                *paid_at = now.max(*paid_at) + cost;
            }
            wait
        })
    }

    /// Charges a call that has turned out to be the work of so many more. The user's next calls wait for it.
    pub fn charge(&self, user: &UserName, calls: usize, per_second: u32) {
        let cost = Duration::from_secs(calls as u64) / per_second;
        self.book(user, Lane::Calls, cost.min(BURST), Duration::MAX);
    }

    /// Returns once it is the turn of a watcher that has just read so many events.
    pub async fn pace_watcher(&self, user: &UserName, events: usize, per_second: u32) {
        let one = Duration::from_secs(1) / per_second;
        let cost = one / WAKINGS + one * HEAVY * events as u32 / limits::PAGE_ITEMS as u32;
        let wait = self.book(user, Lane::Watchers, cost.min(BURST), Duration::MAX);
        if !wait.is_zero() {
            METRICS.throttled.inc();
            tokio::time::sleep(wait).await;
        }
    }

    /// Returns once it is the call's turn, or with why it gets none.
    pub async fn pace(&self, user: &UserName, load: Load, per_second: u32) -> tonic::Result<()> {
        let one = Duration::from_secs(1) / per_second;
        let (lane, cost) = match load {
            Load::Light | Load::Waiting => (Lane::Calls, one),
            Load::Heavy => (Lane::Calls, one * HEAVY),
            Load::Renewal => (Lane::Renewals, one / RENEWALS),
            Load::Bundle | Load::Probe => return Ok(()),
        };
        let wait = self.book(user, lane, cost, PATIENCE);
        if !wait.is_zero() {
            METRICS.throttled.inc();
            tokio::time::sleep(wait.min(PATIENCE)).await;
        }
        match wait <= PATIENCE {
            true => Ok(()),
            false => Err(crate::wire::come_back_after(
                (wait - PATIENCE).min(limits::RETRY_AFTER.into()),
                format!("{user} makes more than {per_second} calls a second (max_calls in the policy)"),
            )),
        }
    }

    pub fn seat(&self, user: &UserName, most: Option<u32>) -> Result<Seat, String> {
        let Some(most) = most else { return Ok(Seat(Arc::default())) };
        self.with(user, |usage| match Arc::strong_count(&usage.watchers) <= most as usize {
            true => Ok(Seat(usage.watchers.clone())),
            false => Err(format!("{user} is at the limit of {most} watchers (max_watchers in the policy)")),
        })
    }
}
