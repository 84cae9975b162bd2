//! A gang keeps its sound nodes, and gets others for the rest.

use gpulease::model::{Order, Outcome, Policy, RELEASED_FORMAT, Unit, limits};

use super::*;

#[test]
fn a_gang_that_crashes_restarts_on_its_gpus_before_any_waiter() {
    let mut fleet = Fleet::of(3);
    let id = fleet.submit("ada", gang(3));
    let first = fleet.lease(id).held().unwrap().clone();
    fleet.pass(MINUTE);
    fleet.end_on(id, "n1", EndingKind::Failed, Activity::default());
    // It comes while the gang stops, from a user who has had nothing yet.
    let waiter = fleet.submit("bob", gang(1));
    assert!(fleet.lease(waiter).claim().is_none());
    fleet.cluster.replace_leader(Span::secs(1));
    fleet.stop(id);

    let second = fleet.lease(id).held().unwrap().clone();
    assert_eq!((second.attempt, &second.slices), (2, &first.slices));
    assert!(second.token > first.token && fleet.lease(waiter).is_queued());
}

#[test]
fn restarts_after_a_checkpoint_use_no_retry_and_a_loop_without_one_ends_the_job() {
    let mut fleet = Fleet::of(2);
    let id = fleet.submit("ada", gang(2));
    fleet.crash_on(id, "n0");
    assert_eq!(fleet.job(id).retries_used, 1);
    for _ in 0..5 {
        fleet.checkpoint(id);
        fleet.crash_on(id, "n0");
        fleet.pass_diagnostic("n0");
        assert_eq!((fleet.lease(id).is_running(), fleet.job(id).retries_used), (true, 0));
    }
    fleet.crash_on(id, "n0");
    // A checkpoint under notice shows nothing: every attempt could write one.
    fleet.end_on(id, "n1", EndingKind::Failed, Activity::default());
    fleet.checkpoint(id);
    fleet.stop(id);
    assert_eq!(fleet.lease(id).outcome(), Some(Outcome::Failed));
}

#[test]
fn a_job_that_saves_and_crashes_at_once_does_not_loop_for_ever() {
    let mut fleet = Fleet::of(2);
    let id = fleet.submit("ada", gang(2));
    while fleet.lease(id).is_running() && fleet.job(id).attempts_over() < 100 {
        fleet.checkpoint(id);
        fleet.crash_on(id, "n0");
        fleet.pass_diagnostic("n0");
    }
    assert_eq!(fleet.job(id).attempts_over(), limits::FREE_SHORT_RESTARTS + 2);
}

#[test]
fn a_lost_node_is_replaced_at_its_rank_within_the_rack() {
    let mut fleet = Fleet::of(8);
    let mut job = gang(3);
    job.ask.request.shape.within = Some("rack".into());
    let id = fleet.submit("ada", job);
    let before = fleet.nodes(id);
    let lost = fleet.lose_rank(id, 1);
    let after = fleet.nodes(id);
    assert!(fleet.lease(id).is_running() && (&after[0], &after[2]) == (&before[0], &before[2]));
    let rack = |name: &str| fleet.cluster.replica.node(name).unwrap().node.labels.clone();
    assert!(after[1] != lost && rack(&after[1]) == rack(&lost), "{after:?}");

    // The rack has no fifth node, and those of the other rack will not do.
    fleet.lose_rank(id, 0);
    assert_eq!((fleet.lease(id).missing_nodes(), fleet.job(id).retries_used), (1, 0));
}

#[test]
fn a_gang_keeps_its_nodes_for_the_hold_and_pays_for_them() {
    let mut fleet = Fleet::of(3);
    let id = fleet.submit("ada", gang(3));
    let waiter = fleet.submit("bob", gang(1));
    fleet.lose_rank(id, 2);
    fleet.pass(Span::secs(599));
    assert!(
        fleet.reason(id).ends_with("it keeps 2 nodes, and waits 1s at most for 1 replacement"),
        "{}",
        fleet.reason(id)
    );
    assert!(fleet.lease(waiter).is_queued());

    fleet.pass(Span::secs(1));
    assert!(fleet.nodes(id).is_empty() && fleet.lease(waiter).is_running());
    let last = fleet.job(id).charges.unwrap().pop().unwrap();
    assert_eq!((last.gpus.0, last.span), (4_000_000, Span::secs(600)));
}

#[test]
fn a_node_that_comes_free_goes_to_the_gang_that_lacks_one() {
    let mut fleet = Fleet::of(3);
    let (id, other) = (fleet.submit("ada", gang(2)), fleet.submit("bob", gang(1)));
    let (waiter, freed) = (fleet.submit("eve", gang(1)), fleet.nodes(other));
    fleet.lose_rank(id, 0);
    fleet.stop(other);
    assert!(fleet.lease(id).is_running() && fleet.lease(waiter).is_queued());
    assert_eq!(fleet.nodes(id)[0], freed[0]);
}

#[test]
fn a_node_behind_two_crashes_is_checked_and_kept_from_that_job_alone() {
    let mut fleet = Fleet::of(3);
    let id = fleet.submit("ada", gang(2));
    let suspect = fleet.nodes(id)[1].clone();
    fleet.crash_on(id, &suspect);
    assert_eq!(fleet.nodes(id)[1], suspect);
    fleet.crash_on(id, &suspect);
    assert!(fleet.lease(id).is_running() && !fleet.nodes(id).contains(&suspect));

    let other = fleet.submit("bob", gang(1));
    assert!(fleet.lease(other).is_queued());
    assert_eq!(fleet.pass_diagnostic(&suspect), 2);
    assert_eq!(fleet.nodes(other), [suspect.as_str()]);
    let marks = fleet.cluster.replica.marks(&Unit::Gpu(format!("{suspect}-0").as_str().into())).unwrap();
    assert!(marks.health.verdict.is_none() && marks.health.came_back.is_none());

    // Only one failure is put down to a node, so a job that fails everywhere ends.
    fleet.crash_on(id, &fleet.nodes(id)[1]);
    assert_eq!(fleet.lease(id).outcome(), Some(Outcome::Failed));
}

#[test]
fn a_node_whose_rank_crashes_because_another_node_has_died_is_not_to_blame() {
    let mut fleet = Fleet::of(4);
    let id = fleet.submit("ada", gang(2));
    let witness = fleet.nodes(id)[0].clone();
    for _ in 0..2 {
        fleet.pass(Span::secs(1));
        fleet.end_on(id, &witness, EndingKind::Failed, Activity::default());
        let dead = fleet.nodes(id)[1].clone();
        fleet.down.insert(dead.clone());
        fleet.pass(Span::secs(90));
        assert!(fleet.lease(id).is_running() && !fleet.nodes(id).contains(&dead));
        assert_eq!(fleet.nodes(id)[0], witness);
    }
    assert_eq!(fleet.job(id).restarts.unwrap().blamed, []);
}

#[test]
fn a_drain_with_a_deadline_moves_the_node_after_the_next_checkpoint() {
    let mut fleet = Fleet::of(3);
    let (id, other) = (fleet.submit("ada", gang(2)), fleet.submit("bob", gang(1)));
    let before = fleet.nodes(id);
    let order = Order { deadline: Some(Span::secs(7_200)), ..Order::default() };
    fleet.cluster.call("admin", Call::Drain(before[1].as_str().into(), Some(order))).unwrap();
    fleet.checkpoint(id);
    assert!(fleet.lease(id).is_running(), "it has nowhere to go yet");
    fleet.stop(other);
    assert!(fleet.lease(id).is_running(), "it would lose work");

    fleet.checkpoint(id);
    assert!(fleet.lease(id).notice().is_some());
    fleet.stop(id);
    let after = fleet.nodes(id);
    assert!(fleet.lease(id).is_running() && after[0] == before[0] && after[1] != before[1]);
}

#[test]
fn restarts_in_place_keep_nodes_from_the_queue_for_about_one_time_limit() {
    let mut fleet = Fleet::of(2);
    let mut job = gang(2);
    job.ask.request.time_limit = Some(Span::secs(100));
    let (id, waiter) = (fleet.submit("ada", job), fleet.submit("bob", gang(2)));
    for (node, is_last) in [("n0", false), ("n1", true)] {
        fleet.pass(MINUTE);
        fleet.checkpoint(id);
        fleet.crash_on(id, node);
        assert_eq!(fleet.lease(waiter).is_running(), is_last);
    }
}

#[test]
fn a_higher_priority_takes_only_what_it_needs_of_the_nodes_that_a_gang_keeps() {
    let mut fleet = Fleet::of(3);
    fleet.set_policy(Policy { priority_over_others: Some(true), ..Policy::default() });
    let id = fleet.submit("ada", gang(3));
    fleet.lose_rank(id, 0);
    let urgent = fleet.submit("bob", with_priority(gang(1)));
    assert!(fleet.lease(urgent).is_running() && fleet.lease(id).missing_nodes() == 2);
}

#[test]
fn a_restart_in_place_does_not_begin_the_minimum_run_time_anew() {
    let mut fleet = Fleet::of(2);
    let mut policy = Policy { priority_over_others: Some(true), ..Policy::default() };
    policy.sharing.min_run = Span::secs(100);
    fleet.set_policy(policy);
    let id = fleet.submit("ada", gang(2));
    fleet.submit("bob", with_priority(gang(2)));
    fleet.pass(Span::secs(90));
    fleet.crash_on(id, "n0");
    assert!(fleet.lease(id).is_running());
    fleet.pass(Span::secs(11));
    assert!(fleet.lease(id).notice().is_some());
}

#[test]
fn a_gang_that_has_backfilled_does_not_restart_into_the_reservation() {
    let mut fleet = Fleet::of(3);
    let limited = |mut job: JobAsk, secs| {
        job.ask.request.time_limit = Some(Span::secs(secs));
        job
    };
    fleet.submit("ada", limited(gang(1), 1_000));
    let large = fleet.submit("ada", limited(gang(3), 100));
    let id = fleet.submit("ada", limited(gang(2), 900));
    assert!(fleet.lease(large).backfill_reservation().is_some() && fleet.lease(id).is_running());
    fleet.pass(Span::secs(800));
    fleet.crash_on(id, &fleet.nodes(id)[0]);
    assert_eq!(fleet.job(id).restarts.unwrap().in_place, 0);
}

fn with_priority(mut job: JobAsk) -> JobAsk {
    job.ask.request.priority = 5;
    job
}

#[test]
fn a_cluster_in_the_released_format_requeues_and_stores_nothing_new() {
    let mut fleet = Fleet::in_format(2, RELEASED_FORMAT);
    let id = fleet.submit("ada", gang(2));
    fleet.checkpoint(id);
    fleet.crash_on(id, "n0");
    let job = fleet.job(id);
    assert!(job.retries_used == 1 && job.restarts.is_none() && job.timeline.is_none());
    let mut states = fleet.cluster.commits.iter().filter_map(|commit| commit.ledger.lease(id));
    assert!(states.all(|lease| {
        lease.notice() == lease.notice_to_leave() && lease.job.as_ref().unwrap().observed().is_none()
    }));
    assert!(fleet.try_submit("ada", with_stall(gang(2))).is_err());
}
