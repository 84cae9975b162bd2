//! Each second of a job's life is put down to one phase.

use gpulease::model::{Phase, Ppm, Steps};

use super::*;

impl Fleet {
    /// Kept, done again, detection, waiting and restarts.
    fn seconds(&self, id: LeaseId) -> [u64; 5] {
        let timeline = self.lease(id).timeline(self.cluster.replica.unix_ms()).unwrap();
        Phase::ALL.map(|phase| timeline.total_ms(phase) / 1_000)
    }
}

#[test]
fn a_hang_costs_its_detection_the_work_since_the_checkpoint_and_a_restart() {
    let mut fleet = Fleet::of(2);
    let id = fleet.submit("ada", with_stall(gang(2)));
    let steps = Some(Steps { startup: Span::secs(20), ..Steps::default() });
    fleet.pass(Span::secs(120));
    fleet.checkpoint(id);
    fleet.pass(Span::secs(90));
    for name in ["n0", "n1"] {
        fleet.tell(id, name, Activity { quiet: MINUTE, is_stalled: true, steps, ..Activity::default() });
    }
    fleet.pass(Span::secs(5));
    fleet.stop(id);
    fleet.pass(Span::secs(185));
    fleet.stop(id);
    fleet.pass(MINUTE);
    assert_eq!(fleet.seconds(id), [285, 30, 60, 0, 25]);
    assert_eq!(fleet.lease(id).timeline(0).unwrap().goodput(), Some(Ppm(712_500)));
}

#[test]
fn a_checkpoint_on_notice_does_not_turn_a_hang_into_work() {
    let mut fleet = Fleet::of(1);
    let id = fleet.submit("ada", with_stall(gang(1)));
    fleet.pass(Span::secs(100));
    fleet.tell(id, "n0", Activity { quiet: MINUTE, is_stalled: true, ..Activity::default() });
    fleet.pass(Span::secs(5));
    fleet.checkpoint(id);
    fleet.stop(id);
    assert_eq!(fleet.seconds(id), [40, 0, 60, 0, 5]);
}

#[test]
fn a_job_without_checkpoints_is_taken_to_start_over() {
    let mut fleet = Fleet::of(2);
    let id = fleet.submit("ada", gang(2));
    fleet.pass(Span::secs(100));
    assert_eq!(fleet.seconds(id), [100, 0, 0, 0, 0]);
    fleet.lose_rank(id, 0);
    fleet.pass(Span::secs(40));
    assert_eq!(fleet.seconds(id), [0, 100, 60, 40, 0]);
}

#[test]
fn a_job_that_runs_undisturbed_stores_no_timeline() {
    let mut fleet = Fleet::of(1);
    let id = fleet.submit("ada", gang(1));
    fleet.pass(Span::secs(10));
    fleet.stop(id);
    assert_eq!((fleet.job(id).timeline, fleet.seconds(id)), (None, [10, 0, 0, 0, 0]));
}
