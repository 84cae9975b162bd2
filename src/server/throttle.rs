//! Keeps each user to their rate of calls and their number of watchers, so that one runaway script
//! delays nobody else. It is in the leader's memory, and starts afresh with each.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::rules::Load;
use crate::metrics::METRICS;
use crate::model::{Name, limits};

/// The calls of this long may come at once.
const BURST: Duration = Duration::from_secs(1);
/// A call is held back for up to this long, and then told to try again.
const PATIENCE: Duration = Duration::from_millis(300);
/// A heavy call counts as so many, and so many renewals as one.
const HEAVY: u32 = 20;
const RENEWALS: u32 = 5;

struct Usage {
    /// When the calls so far will have been paid for. Renewals have their own, so that a user's
    /// runaway script costs them no lease either.
    paid_at: [Instant; 2],
    watchers: Arc<()>,
}

#[derive(Default)]
pub struct Throttle(Mutex<BTreeMap<Name, Usage>>);

/// Counts as a watcher for as long as it lives.
pub struct Seat(#[expect(dead_code, reason = "only its count matters")] Arc<()>);

impl Throttle {
    fn with<T>(&self, user: &Name, work: impl FnOnce(&mut Usage) -> T) -> T {
        let (mut all, now) = (self.0.lock().expect("a panic stops the process"), Instant::now());
        if all.len() % 1_024 == 1_023 && !all.contains_key(user) {
            all.retain(|_, it| Arc::strong_count(&it.watchers) > 1 || it.paid_at.iter().any(|&at| at > now));
        }
        work(all.entry(user.clone()).or_insert_with(|| Usage { paid_at: [now; 2], watchers: Arc::default() }))
    }

    /// Returns once it is the call's turn, or with why it gets none.
    pub async fn pace(&self, user: &Name, load: Load, per_second: u32) -> tonic::Result<()> {
        let one = Duration::from_secs(1) / per_second;
        let (lane, cost) = match load {
            Load::Light | Load::Waiting => (0, one),
            Load::Heavy => (0, one * HEAVY),
            Load::Renewal => (1, one / RENEWALS),
            Load::Bundle => return Ok(()),
        };
        let wait = self.with(user, |usage| {
            let (paid_at, now) = (&mut usage.paid_at[lane], Instant::now());
            let wait = paid_at.saturating_duration_since(now + BURST);
            if wait <= PATIENCE {
                *paid_at = now.max(*paid_at) + cost;
            }
            wait
        });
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

    pub fn seat(&self, user: &Name, most: Option<u32>) -> Result<Seat, String> {
        let Some(most) = most else { return Ok(Seat(Arc::default())) };
        self.with(user, |usage| match Arc::strong_count(&usage.watchers) <= most as usize {
            true => Ok(Seat(usage.watchers.clone())),
            false => Err(format!("{user} is at the limit of {most} watchers (max_watchers in the policy)")),
        })
    }
}
