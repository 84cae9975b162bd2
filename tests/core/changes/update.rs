//! `update`.

use gpulease::model::EndingKind::Succeeded;
use gpulease::model::{AccountOwner, Cause};

use super::*;

fn time(limit: Span) -> api::UpdateJobRequest {
    message!(UpdateJobRequest { time_limit_ms: Some(limit.as_millis()) })
}

fn queue(name: &str) -> api::UpdateJobRequest {
    message!(UpdateJobRequest { queue: Some(name.into()) })
}

#[test]
fn a_running_job_gets_notice_at_its_new_limit_and_a_limit_in_the_past_is_refused() {
    let mut cluster = fleet(1, 1);
    let id = cluster.add("ada", &timed(1.0, Span::secs(3)));
    cluster.run_for(Span::secs(2));
    refused(cluster.update("ada", id, time(Span::secs(1))), "would stop it at once");
    refused(cluster.update("bob", id, time(HOUR)), "belongs to ada");
    cluster.update("ada", id, time(Span::secs(6))).unwrap();
    cluster.run_for(Span::millis(3_900));
    assert!(cluster.is_running(id));
    cluster.run_for(Span::millis(100));
    assert_eq!(cluster.job(id).notice().unwrap().cause, Cause::TimeLimit);
    refused(cluster.update("ada", id, time(HOUR)), "has had its signal");
}

#[test]
fn a_longer_limit_never_delays_a_backfill_reservation() {
    let mut cluster = fleet(1, 4);
    cluster.apply_policy("favor_short = false");
    let long = cluster.add("ada", &timed(2.0, Span(2 * HOUR.0)));
    let large = cluster.add("bob", &timed(4.0, HOUR));
    let short = cluster.add("eve", &timed(1.0, HOUR));
    let due = cluster.job(large).backfill_reservation().unwrap().due;
    assert!(cluster.is_running(short));

    for (user, id) in [("eve", short), ("ada", long), ("admin", short)] {
        refused(cluster.update(user, id, time(Span(3 * HOUR.0))), "job 2 has a backfill reservation");
    }
    refused(cluster.update("eve", short, time(Span(3 * HOUR.0))), "can be 2h at most");
    cluster.update("eve", short, time(Span(2 * HOUR.0))).unwrap();
    // The job that waits keeps its reservation through a change of its own, too.
    cluster.update("bob", large, time(Span(9 * HOUR.0))).unwrap();
    assert_eq!(cluster.job(large).backfill_reservation().unwrap().due, due);
}

#[test]
fn a_queued_job_changes_its_resources_and_keeps_its_place() {
    let mut cluster = fleet(1, 2);
    let [running, first, second] = [0; 3].map(|_| cluster.add("ada", &timed(2.0, HOUR)));
    let gpus = |gpus| message!(UpdateJobRequest { gpus: Some(gpus) });
    refused(cluster.update("ada", running, gpus(1.0)), "only a queued job's resources");
    refused(cluster.update("ada", first, gpus(3.0)), "no node could ever");
    cluster.update("ada", first, gpus(1.0)).unwrap();
    cluster.end(running, Succeeded);
    assert_eq!(cluster.job(first).slices()[0].gpus.len(), 1);
    assert!(!cluster.is_running(second));
    refused(cluster.update("ada", running, gpus(1.0)), "has ended");
}

#[test]
fn an_owner_gets_no_more_than_at_submission_and_only_an_admins_priority_preempts() {
    let mut cluster = fleet(1, 1);
    cluster.apply_policy("[queues.default]\nmax_time = '2h'\n[queues.closed]\nmembers = ['eve']");
    let [running, waiting] = ["bob", "ada"].map(|user| cluster.add(user, &timed(1.0, HOUR)));
    let priority = |priority| message!(UpdateJobRequest { priority: Some(priority) });
    refused(cluster.update("ada", waiting, priority(101)), "above ada's cap");
    refused(cluster.update("ada", waiting, time(Span(3 * HOUR.0))), "above the 2h");
    refused(cluster.update("ada", waiting, queue("closed")), "not a member");
    cluster.update("ada", waiting, priority(100)).unwrap();
    cluster.update("admin", waiting, time(Span(3 * HOUR.0))).unwrap();
    cluster.update("ada", waiting, message!(UpdateJobRequest { name: Some("renamed".into()) })).unwrap();
    assert!(cluster.is_running(running));

    cluster.update("admin", waiting, priority(100)).unwrap();
    assert!(cluster.job(running).notice().is_some() && cluster.job(waiting).claim().is_some());
    // The owner cannot take that right along to another request.
    cluster.update("ada", waiting, message!(UpdateJobRequest { cpu_milli: Some(1_000) })).unwrap();
    assert_eq!(cluster.replica.rules().effective_priority_of(cluster.job(waiting)), 0);
}

#[test]
fn a_running_job_moves_only_within_the_new_queues_rules_and_each_queue_pays_for_its_part() {
    let mut cluster = fleet(2, 2);
    cluster.apply_policy("[queues.a]\nnodes = ['n1']\n[queues.b]\nlimit = 2\n[queues.tiny]\nlimit = 1\n[queues.far]\nnodes = ['n2']");
    let id = cluster.add("ada", &job(message!(Request { gpus: Some(2.0), queue: Some("a".into()) })));
    cluster.run_for(Span::secs(2));
    refused(cluster.update("ada", id, queue("tiny")), "of its limit of 1 GPU");
    refused(cluster.update("ada", id, queue("far")), "not among the nodes of queue far");
    cluster.update("ada", id, queue("b")).unwrap();
    cluster.run_for(Span::secs(3));
    cluster.end(id, Succeeded);

    let charges = cluster.job(id).job.as_ref().unwrap().charges.iter().flatten();
    let charges: Vec<_> = charges.map(|charge| (&*charge.queues[0], charge.gpu_time.0)).collect();
    assert_eq!(charges, [("a", 4_000), ("b", 6_000)]);
    let metered = ["a", "b"].map(|name| cluster.replica.meter(&AccountOwner::Queue(name.into())).total.0);
    assert_eq!(metered, [4_000, 6_000]);
}

#[test]
fn a_throttle_changes_for_all_of_an_array_that_takes_several_batches() {
    let mut cluster = fleet(1, 4);
    cluster.audits = false;
    let mut array = timed(1.0, HOUR);
    (array.array, array.array_throttle) = ((0..2_500).collect(), Some(1));
    let id = cluster.add("ada", &array);
    let throttle = |most| message!(UpdateJobRequest { array_throttle: Some(most) });
    let running = |cluster: &Cluster| cluster.replica.all_holders().count();
    refused(cluster.update("ada", id + 1, throttle(2)), "name array 1");
    cluster.update("ada", id, throttle(3)).unwrap();
    assert_eq!(running(&cluster), 3);
    cluster.update("ada", id, throttle(2)).unwrap();
    cluster.end(id, Succeeded);
    assert_eq!(running(&cluster), 2);
    cluster.update("ada", id, throttle(0)).unwrap();
    assert_eq!(running(&cluster), 4);
    assert!(cluster.replica.queue().all(|lease| lease.job.as_ref().unwrap().spec.throttle.is_none()));
    cluster.leader.planner().audit().unwrap();
}

#[test]
fn what_an_update_does_not_name_stays_and_is_not_checked_again() {
    let mut cluster = fleet(1, 2);
    let unlimited = cluster.add("ada", &job(api::Request::default()));
    let long = cluster.add("ada", &timed(1.0, Span(10 * HOUR.0)));
    cluster.apply_policy("[queues.default]\nmax_time = '1h'\n[queues.short]\nmax_time = '1h'");
    let priority = |priority| message!(UpdateJobRequest { priority: Some(priority) });
    cluster.update("ada", unlimited, priority(5)).unwrap();
    refused(cluster.update("ada", unlimited, queue("short")), "give --time too");
    assert_eq!(cluster.job(unlimited).request.time_limit, None);

    cluster.update("admin", long, priority(500)).unwrap();
    cluster.update("ada", long, time(Span(9 * HOUR.0))).unwrap();
    cluster.update("ada", long, priority(400)).unwrap();
    refused(cluster.update("ada", long, time(Span(10 * HOUR.0))), "above the 1h");
    refused(cluster.update("ada", long, time(Span(0))), "gives every job a time limit");
    cluster.update("admin", long, time(Span(0))).unwrap();
    assert_eq!(cluster.job(long).request.time_limit, None);
}

#[test]
fn more_time_is_added_to_each_jobs_own_limit_and_a_retry_adds_none() {
    let mut cluster = fleet(1, 1);
    let mut array = timed(1.0, HOUR);
    array.array = vec![0, 1];
    let id = cluster.add("ada", &array);
    cluster.update("ada", id + 1, time(Span(10 * HOUR.0))).unwrap();
    let more =
        message!(UpdateJobRequest { add_time_ms: Some(HOUR.as_millis()), request_id: Some("once".into()) });
    (0..2).for_each(|_| drop(cluster.update("ada", id, more.clone()).unwrap()));
    assert_eq!([0, 1].map(|at| cluster.job(id + at).request.time_limit.unwrap().0 / HOUR.0), [2, 11]);
}
