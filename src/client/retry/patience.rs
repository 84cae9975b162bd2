//! How long one try of a call may take.

use std::time::Duration;

use tonic::{Code, Status};

use crate::wire;

/// The time doubles with each round of the coordinators, so that a slow cluster is not flooded.
pub(super) struct Patience {
    pub time: Duration,
    most: Duration,
    tries: usize,
    has_run_out: bool,
}

impl Patience {
    pub fn new(time: Duration, most: Duration) -> Patience {
        Patience { time, most, tries: 0, has_run_out: false }
    }

    pub fn note_failure(&mut self, status: &Status, coordinators: usize) {
        self.tries += 1;
        self.has_run_out |= status.code() == Code::DeadlineExceeded;
        // Tries that were given up still wait at a slow leader, and may be why it has no room for this one.
        let may_be_slow = self.has_run_out || wire::retry_after(status).is_none();
        if may_be_slow && self.tries.is_multiple_of(coordinators) {
            self.time = (self.time * 2).min(self.most);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: Duration = Duration::from_secs(1);
    const TIMEOUT: Duration = Duration::from_secs(30);
    const PAUSE: Duration = Duration::from_millis(50);

    /// The leader takes `delay` for each try, and has room for two, as for an array of 10,000 jobs.
    fn is_answered_in_time(delay: Duration) -> bool {
        let (mut patience, mut now, mut waiting) =
            (Patience::new(FIRST, TIMEOUT), Duration::ZERO, Vec::new());
        while now + delay < TIMEOUT {
            waiting.retain(|&done| done > now);
            let (status, took) = if waiting.len() >= 2 {
                (wire::come_back_after(PAUSE, "overloaded"), PAUSE)
            } else if delay <= patience.time {
                return true;
            } else {
                waiting.push(now + delay);
                (Status::deadline_exceeded("timed out"), patience.time)
            };
            patience.note_failure(&status, 3);
            now += took;
        }
        false
    }

    #[test]
    fn a_slow_leader_that_is_full_of_the_calls_own_tries_is_waited_for() {
        let delays = (1_000..=10_000).step_by(50).map(Duration::from_millis);
        let unanswered: Vec<_> = delays.filter(|&delay| !is_answered_in_time(delay)).collect();
        assert!(unanswered.is_empty(), "no answer from a leader that takes {unanswered:?}");
    }

    #[test]
    fn being_told_to_come_back_is_by_itself_no_reason_to_wait_longer() {
        let mut patience = Patience::new(FIRST, TIMEOUT);
        (0..9).for_each(|_| patience.note_failure(&wire::come_back_after(PAUSE, "too many calls"), 3));
        assert_eq!(patience.time, FIRST);
        (0..3).for_each(|_| patience.note_failure(&Status::unavailable("there is no leader"), 3));
        assert_eq!(patience.time, 2 * FIRST);
    }
}
