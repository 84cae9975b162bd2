//! Bounds the calls that wait for the leader, and tells those that it turns away when to come back.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tonic::Status;

use crate::leader::Call;
use crate::metrics::METRICS;
use crate::model::limits;
use crate::wire;

/// Those that are turned away come back no sooner than this, and each this much after the one before.
const LEAST_WAIT: Duration = Duration::from_millis(50);
const SPACING: Duration = Duration::from_micros(250);

/// Held until the call has its answer.
#[derive(Debug)]
pub struct Admission {
    used: Arc<AtomicUsize>,
    weight: usize,
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.used.fetch_sub(self.weight, Relaxed);
    }
}

/// Each urgency has room of its own, so that a flood of requests expires nobody and keeps no room from being freed.
pub struct Intake([Door; 3]);

struct Door {
    size: usize,
    used: Arc<AtomicUsize>,
    /// When the last that was turned away is to come back.
    booked: Mutex<Instant>,
}

impl Default for Intake {
    fn default() -> Intake {
        let door = |size| Door { size, used: Arc::default(), booked: Instant::now().into() };
        Intake([limits::RENEWAL_BACKLOG, limits::BACKLOG, limits::BACKLOG].map(door))
    }
}

impl Intake {
    pub fn admit(&self, call: &Call) -> Result<Admission, Status> {
        self.0[call.urgency() as usize].admit(call.weight())
    }
}

impl Door {
    /// Any room will do for a call of any weight, or else a flood of light ones would keep a heavy one out.
    fn admit(&self, weight: usize) -> Result<Admission, Status> {
        let weight = weight.min(self.size);
        match self.used.fetch_update(Relaxed, Relaxed, |used| (used < self.size).then_some(used + weight)) {
            Ok(_) => Ok(Admission { used: self.used.clone(), weight }),
            Err(_) => {
                METRICS.overloaded.inc();
                Err(wire::come_back_after(self.book(), "the leader is overloaded"))
            }
        }
    }

    fn book(&self) -> Duration {
        let (now, most) = (Instant::now(), Duration::from(limits::RETRY_AFTER));
        let mut booked = self.booked.lock().expect("a panic stops the process");
        *booked = (*booked + SPACING).max(now + LEAST_WAIT);
        // With every turn taken, the later half is given out once more.
        if *booked > now + most {
            *booked = now + most / 2;
        }
        *booked - now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_turned_away_with_times_that_are_spread_and_renewals_still_get_in() {
        let intake = Intake::default();
        let mut admitted: Vec<_> = std::iter::from_fn(|| intake.admit(&Call::Why(1)).ok()).collect();
        assert_eq!(admitted.len(), limits::BACKLOG);

        let refusals = (0..40_000).map(|_| intake.admit(&Call::Why(1)).unwrap_err());
        let waits = refusals.inspect(|it| assert!(wire::is_unapplied(it))).map(|it| wire::retry_after(&it));
        let waits: std::collections::BTreeSet<_> = waits.map(Option::unwrap).collect();
        assert!(waits.len() > 100, "all come back at once");
        assert!(waits.iter().all(|wait| (LEAST_WAIT..=limits::RETRY_AFTER.into()).contains(wait)));

        assert!(intake.admit(&Call::Renew { lease: 1, token: None }).is_ok());
        assert!(intake.admit(&Call::Release { lease: 1, token: None, force: false }).is_ok());
        admitted.pop();
        assert!(intake.admit(&Call::Why(1)).is_ok());
    }

    #[test]
    fn a_heavy_call_gets_in_where_a_light_one_would_and_counts_in_full() {
        let Intake([.., door]) = Intake::default();
        let mut light: Vec<_> = (1..door.size).map(|_| door.admit(1).unwrap()).collect();
        let heavy = door.admit(1_000).unwrap();
        light.truncate(door.size - 1_000);
        assert!(door.admit(1).is_err());
        drop(heavy);
        assert!(door.admit(1).is_ok());
    }
}
