//! `requeue`, and how long the ledger keeps what that needs.

use gpulease::leader::Reply;
use gpulease::model::EndingKind::{Failed, Succeeded};
use gpulease::model::{Outcome, limits};

use super::*;

impl Cluster {
    fn requeue(&mut self, user: &str, id: LeaseId, only_failed: bool, key: u64) -> Answer {
        let call = message!(RequeueRequest { only_failed: only_failed, request_id: Some(key.to_string()) });
        self.requeue_with(user, id, call)
    }

    fn requeue_with(&mut self, user: &str, id: LeaseId, mut call: api::RequeueRequest) -> Answer {
        self.run_for(Span::millis(1));
        (call.id, call.with_array) = (id, true);
        self.call(user, Call::Requeue(Box::new(wire::requeue_from(&call, "fresh").unwrap())))
    }

    fn attempt(&self, id: LeaseId) -> Option<u32> {
        self.job(id).held().map(|grant| grant.attempt)
    }

    fn has_program(&self, id: LeaseId) -> bool {
        self.replica.blob(&self.job(id).job.as_ref().unwrap().spec.program).is_some()
    }
}

fn plain(word: &str) -> api::SubmitJobRequest {
    api::SubmitJobRequest::new(api::Request::default(), [word])
}

#[test]
fn a_job_that_exits_before_the_notice_of_its_requeue_arrives_still_runs_again() {
    let mut cluster = fleet(1, 1);
    let id = cluster.add("ada", &plain("work"));
    cluster.requeue("ada", id, false, 1).unwrap();
    let (token, node) = (cluster.job(id).held().unwrap().token, cluster.nodes_of(id).remove(0));
    let ending = gpulease::model::Ending { kind: Succeeded, ..gpulease::model::Ending::lost("") };
    cluster.hear(gpulease::model::Report { ended: vec![(token, 0, ending)], ..cluster.report_of(&node) });
    assert_eq!(cluster.attempt(id), Some(2));
}

#[test]
fn a_running_job_gets_its_grace_and_starts_again_once_for_each_call() {
    let mut cluster = fleet(1, 1);
    let id = cluster.add("ada", &plain("work"));
    refused(cluster.requeue("bob", id, false, 1), "belongs to ada");
    cluster.requeue("ada", id, false, 1).unwrap();
    assert_eq!(cluster.job(id).notice().unwrap().left(cluster.replica.now()), Span::secs(30));
    cluster.end(id, Succeeded);
    assert_eq!(cluster.attempt(id), Some(2));
    cluster.requeue("ada", id, false, 1).unwrap();
    let job = cluster.job(id).job.as_ref().unwrap();
    assert!(cluster.is_running(id) && (job.retries_used, job.preemptions) == (0, 0));
}

#[test]
fn only_the_failed_jobs_of_an_array_run_again_and_those_that_wait_for_it_see_the_new_result() {
    let mut cluster = fleet(1, 4);
    let mut array = plain("work");
    array.array = (0..4).collect();
    let id = cluster.add("ada", &array);
    let mut other = plain("other");
    other.hold = true;
    let other = cluster.add("ada", &other);
    let mut report = plain("report");
    let after = |id| message!(Dependency { condition: "ok".into(), id: id, with_array: true });
    report.after = vec![after(id), after(other)];
    let report = cluster.add("ada", &report);
    cluster.run_for(Span::secs(1));
    (0..).zip([Succeeded, Failed, Succeeded, Failed]).for_each(|(at, kind)| cluster.end(id + at, kind));
    assert_eq!(cluster.outcome(report), Some(Outcome::Cancelled));
    refused(cluster.requeue("ada", report, false, 1), "it needs array 1 to succeed; requeue that one first");

    cluster.replace_leader(Span::secs(1));
    assert!(matches!(cluster.requeue("ada", id, true, 2), Ok(Reply::Requeued { jobs: 2, .. })));
    assert_eq!([0, 1, 2, 3].map(|at| cluster.attempt(id + at)), [None, Some(2), None, Some(2)]);
    // The history has the first run's use already.
    assert_eq!((&cluster.job(id + 1).job.as_ref().unwrap().charges, cluster.job(id + 1).ran), (&None, None));
    cluster.end(id + 1, Failed);
    // A retry of the call does not run it a third time.
    assert!(matches!(cluster.requeue("ada", id, true, 2), Ok(Reply::Requeued { jobs: 2, .. })));
    assert_eq!(cluster.outcome(id + 1), Some(Outcome::Failed));
    cluster.requeue("ada", id, true, 3).unwrap();

    cluster.requeue("ada", report, false, 4).unwrap();
    [1, 3].into_iter().for_each(|at| cluster.end(id + at, Succeeded));
    assert_eq!(cluster.reason(report), format!("waiting for job {other} to succeed"));
    refused(cluster.requeue("ada", id, true, 5), "no job of array 1 has failed");
}

#[test]
fn a_program_is_kept_for_a_stated_time_and_a_short_one_after_a_success() {
    let mut cluster = fleet(1, 2);
    cluster.apply_policy("[history]\nrequeue_for = '1h'");
    let [good, bad] = ["good", "bad"].map(|word| cluster.add("ada", &plain(word)));
    cluster.end(good, Succeeded);
    cluster.end(bad, Failed);
    cluster.pass(limits::REQUEUE_SUCCEEDED_FOR);
    assert_eq!([good, bad].map(|id| cluster.has_program(id)), [false, true]);
    refused(cluster.requeue("ada", good, false, 1), "kept for at most 5m after it has ended as succeeded");
    cluster.pass(HOUR);
    assert!(!cluster.has_program(bad));
    refused(cluster.requeue("ada", bad, false, 1), "kept for at most 1h");
}

#[test]
fn a_user_who_keeps_too_much_loses_only_their_own_oldest_programs() {
    let mut cluster = fleet(1, 1);
    cluster.audits = false;
    let mut fail = |user, word: String| {
        let id = cluster.add(user, &plain(&word));
        cluster.end(id, Failed);
        id
    };
    let modest = fail("bob", "work".into());
    let large: Vec<_> =
        (0..140).map(|number| fail("ada", format!("{number}{}", "x".repeat(250_000)))).collect();
    let kept = large.iter().skip_while(|&&id| !cluster.has_program(id));
    assert_eq!(kept.map(|&id| cluster.has_program(id)).collect::<Vec<_>>(), [true; 134]);
    assert!(cluster.has_program(modest));
    cluster.leader.planner().audit().unwrap();
}

#[test]
fn an_ended_job_is_admitted_again_under_todays_policy() {
    let mut cluster = fleet(1, 1);
    let id = cluster.add("ada", &timed(1.0, HOUR));
    cluster.end(id, Failed);
    cluster.apply_policy("[queues.default]\nmax_time = '10m'");
    refused(cluster.requeue("ada", id, false, 1), "above the 10m");
    cluster.apply_policy("max_queued = 0");
    refused(cluster.requeue("ada", id, false, 1), "max_queued");
    cluster.apply_policy("max_queued = 1");
    cluster.call("admin", Call::DisableUser { user: "ada".into(), skips_grace: false }).unwrap();
    refused(cluster.requeue("admin", id, false, 1), "disabled");
}

#[test]
fn a_large_array_is_requeued_in_parts_and_each_job_once() {
    let mut cluster = fleet(1, 1);
    cluster.audits = false;
    let mut array = plain("work");
    (array.array, array.hold) = ((0..3_000).collect(), true);
    let id = cluster.add("ada", &array);
    cluster.call("ada", Call::Cancel(Target { id, with_array: true })).unwrap();
    cluster.commits.clear();
    assert!(matches!(cluster.requeue("ada", id, false, 1), Ok(Reply::Requeued { jobs: 3_000, .. })));
    assert_eq!(cluster.replica.live_count(), 3_000);
    assert!(cluster.commits.iter().all(|commit| commit.effects.leases.len() < 3_000));
    cluster.leader.planner().audit().unwrap();
}

#[test]
fn failed_jobs_run_again_with_more_time_under_the_arrays_present_throttle_and_keep_their_cost() {
    let mut cluster = fleet(1, 4);
    let mut array = timed(1.0, HOUR);
    array.array = (0..4).collect();
    let id = cluster.add("ada", &array);
    cluster.run_for(Span::secs(1));
    (0..3).for_each(|at| cluster.end(id + at, Failed));
    cluster.update("ada", id, message!(UpdateJobRequest { array_throttle: Some(2) })).unwrap();
    let changes = Some(message!(UpdateJobRequest { add_time_ms: Some(HOUR.as_millis()) }));
    let call = message!(RequeueRequest { only_failed: true, hold: true, changes: changes });
    cluster.requeue_with("ada", id, call).unwrap();
    assert!(cluster.job(id).is_paused());

    cluster.call("ada", Call::Resume(Target { id, with_array: true }, None)).unwrap();
    assert_eq!([0, 1, 2, 3].map(|at| cluster.attempt(id + at)), [Some(2), None, None, Some(1)]);
    assert_eq!([0, 3].map(|at| cluster.job(id + at).request.time_limit.unwrap().0 / HOUR.0), [2, 1]);
    assert_eq!(cluster.job(id).job.as_ref().unwrap().earlier_gpu_time.unwrap().0, 1_000);
}

#[test]
fn a_job_that_was_chosen_as_running_is_not_run_again_once_it_has_succeeded() {
    let mut cluster = fleet(1, 1);
    let id = cluster.add("ada", &plain("work"));
    cluster.end(id, Succeeded);
    refused(
        cluster.requeue_with("ada", id, message!(RequeueRequest { only_running: true })),
        "is not running",
    );
}
