//! What the leader makes of its nodes' word on a job's progress.

use gpulease::model::{Cause, Diagnosis, Outcome, Pace, ProcessState, RankEvidence, Steps};

use super::*;

fn stalled() -> Activity {
    Activity { quiet: MINUTE, is_stalled: true, ..Activity::default() }
}

fn at_step(last: u64, activity: Activity) -> Activity {
    Activity { steps: Some(Steps { last, ..Steps::default() }), ..activity }
}

impl Fleet {
    fn has_hung(&self, id: LeaseId) -> bool {
        self.lease(id).notice().is_some_and(|notice| matches!(notice.cause, Cause::Hung(_)))
    }
}

#[test]
fn a_job_has_hung_once_no_node_makes_progress_or_saves() {
    let mut fleet = Fleet::of(2);
    let id = fleet.submit("ada", with_stall(gang(2)));
    fleet.tell(id, "n1", stalled());
    fleet.tell(id, "n0", Activity { age: MINUTE, ..Activity::default() });
    // An older report that arrives late says nothing.
    fleet.tell(id, "n0", stalled());
    fleet.tell(id, "n0", Activity { age: MINUTE, is_saving: true, ..stalled() });
    assert!(!fleet.has_hung(id));

    fleet.cluster.replace_leader(Span(0));
    fleet.tell(id, "n0", stalled());
    assert!(!fleet.has_hung(id), "the new leader has yet to hear the other node");
    fleet.tell(id, "n1", stalled());
    assert!(fleet.has_hung(id));
}

#[test]
fn once_a_node_reports_steps_the_output_of_others_does_not_count() {
    let mut fleet = Fleet::of(2);
    let id = fleet.submit("ada", with_stall(gang(2)));
    fleet.tell(id, "n1", Activity::default());
    fleet.tell(id, "n0", at_step(7, stalled()));
    assert!(fleet.has_hung(id));
}

#[test]
fn a_hang_is_a_failure_though_the_processes_exit_with_zero_and_its_rank_is_named() {
    let mut fleet = Fleet::of(2);
    let id = fleet.submit("ada", with_stall(gang(2)));
    let nodes = fleet.nodes(id);
    for _ in 0..2 {
        nodes.iter().for_each(|name| fleet.tell(id, name, stalled()));
        for (rank, state) in [ProcessState::Running, ProcessState::Stopped].into_iter().enumerate() {
            let evidence = vec![RankEvidence { rank: rank as u32, state, ..RankEvidence::default() }];
            fleet.end_on(id, &nodes[rank], EndingKind::Succeeded, Activity { evidence, ..stalled() });
        }
    }
    assert_eq!((fleet.lease(id).outcome(), fleet.job(id).attempts_over()), (Some(Outcome::Failed), 2));
    let expected = format!("hung: it made no progress for 1m; rank 1 on {} was stopped", nodes[1]);
    assert!(fleet.reason(id).starts_with(&expected), "{}", fleet.reason(id));
}

#[test]
fn only_a_new_highest_step_is_progress_and_a_pause_at_the_same_step_is_learned() {
    let mut fleet = Fleet::of(1);
    let mut job = with_stall(gang(1));
    job.spec.retries = 1;
    let id = fleet.submit("ada", job);
    for (step, retries_used, longest_pause) in [(10, 0, Span(0)), (20, 0, Span(0)), (20, 1, MINUTE)] {
        fleet.pass(MINUTE);
        fleet.tell(id, "n0", at_step(step, stalled()));
        fleet.end_on(id, "n0", EndingKind::Failed, at_step(step, stalled()));
        let job = fleet.job(id);
        assert_eq!((job.retries_used, job.restarts.unwrap().longest_pause), (retries_used, longest_pause));
    }
}

#[test]
fn a_quiet_gang_without_a_limit_is_flagged_and_runs_on() {
    let mut fleet = Fleet::of(2);
    let id = fleet.submit("ada", gang(2));
    fleet.tell(id, "n0", Activity { quiet: Span::secs(1_800), ..Activity::default() });
    fleet.pass(Span::secs(1_800));
    fleet.tell(id, "n1", Activity { quiet: Span::secs(1_800), ..Activity::default() });
    assert!(
        fleet.lease(id).is_running()
            && fleet.reason(id).starts_with("quiet: it has made no progress for 30m")
    );
    fleet.tell(id, "n1", Activity::default());
    assert_eq!(fleet.reason(id), "");
}

#[test]
fn a_node_is_named_while_its_steps_take_a_quarter_longer() {
    let mut fleet = Fleet::of(3);
    let id = fleet.submit("ada", gang(3));
    let taking = |ms| Activity {
        steps: Some(Steps { typical: Some(Span::millis(ms)), ..Steps::default() }),
        ..Activity::default()
    };
    fleet.tell(id, "n0", taking(1_000));
    fleet.tell(id, "n1", taking(1_020));
    for (ms, is_named) in [(1_200, false), (1_300, true), (1_200, true), (1_050, false)] {
        fleet.pass(Span::secs(2));
        fleet.tell(id, "n2", taking(ms));
        assert_eq!(fleet.reason(id).starts_with("node n2 is slow"), is_named, "{ms} ms");
    }
}

#[test]
fn a_learned_limit_waits_for_enough_steps_and_a_start_may_be_slow() {
    let (auto, fixed) = (Stall { limit: None, start: None }, Stall { limit: Some(MINUTE), start: None });
    let pace = |steps, secs| Pace { steps, longest_pause: Span::secs(secs) };
    let limits = [pace(9, 5), pace(10, 5), pace(10, 100), pace(2, 1_000)].map(|pace| auto.limit_at(pace));
    assert_eq!(limits, [1_800, 60, 300, 3_000].map(Span::secs));
    let cases = [(299, pace(0, 0)), (300, pace(0, 0)), (61, pace(1, 0))];
    assert_eq!(
        cases.map(|(age, pace)| fixed.is_exceeded(Span::secs(age), MINUTE, pace)),
        [false, true, true]
    );
}

#[test]
fn the_rank_that_differs_is_named_and_none_if_all_are_alike() {
    let summary = |edit: fn(u64, &mut RankEvidence)| {
        let on_node = |rank: u32| {
            let mut evidence =
                RankEvidence { rank, frame: Some("all_reduce".into()), ..RankEvidence::default() };
            edit(u64::from(rank == 2), &mut evidence);
            (format!("n{rank}").as_str().into(), vec![evidence])
        };
        Diagnosis::of(&(0..4).map(on_node).collect()).summary.to_string()
    };
    assert_eq!(summary(|_, _| {}), "no rank stands out");
    assert_eq!(summary(|_, rank| rank.state = ProcessState::Blocked), "no rank stands out");
    assert_eq!(summary(|odd, rank| rank.step = Some(8 + odd)), "no rank stands out");
    assert_eq!(
        summary(|odd, rank| rank.step = Some(8 - odd)),
        "rank 2 on n2 was at step 7 while others had reached 8"
    );
    assert!(
        summary(|odd, rank| rank.collective = Some(8 - odd)).starts_with("rank 2 on n2 was at collective 7")
    );
    assert!(
        summary(|odd, rank| rank.frame = Some(["wait", "load"][odd as usize].into()))
            .starts_with("rank 2 on n2 had")
    );
    assert_eq!(
        summary(|odd, rank| rank.quiet = Some(Span::secs(60 + 5 * odd))),
        "rank 2 on n2 went quiet 5s before the others"
    );
}

#[test]
fn a_learned_limit_grows_at_no_cost_while_the_job_pauses_at_one_step() {
    let mut fleet = Fleet::of(1);
    let mut job = gang(1);
    (job.spec.stall, job.spec.retries) = (Some(Stall { limit: None, start: None }), 1);
    let id = fleet.submit("ada", job);
    let mut limits = Vec::new();
    while fleet.lease(id).is_running() {
        let longest_pause = fleet.job(id).restarts.unwrap().longest_pause;
        let quiet = fleet.job(id).spec.stall.unwrap().limit_at(Pace { steps: 100, longest_pause });
        fleet.tell(id, "n0", at_step(100, Activity { quiet, ..stalled() }));
        fleet.end_on(id, "n0", EndingKind::Failed, at_step(100, stalled()));
        limits.push(quiet.as_millis() / 60_000);
    }
    assert_eq!(limits, [1, 1, 3, 9, 27, 81, 243]);
}
