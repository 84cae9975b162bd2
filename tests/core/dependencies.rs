//! The kinds of dependency beyond ends, the warning of a time limit, jobs that run once, constraints and whole nodes.

use gpulease::leader::Call;
use gpulease::model::{Constraint, EndingKind, Host, LeaseId, Node, Outcome, Report, Span, Target};
use gpulease::wire::api;

use crate::cluster::{Cluster, node};
use crate::jobs::job;

fn after(list: &[(&str, u64)]) -> api::SubmitJobRequest {
    let dependency = |&(condition, id): &(&str, u64)| {
        message!(Dependency { condition: condition.into(), id: id, with_array: true })
    };
    let mut call = job(1.0);
    call.after = list.iter().map(dependency).collect();
    call
}

fn array(indexes: &[u32], mut call: api::SubmitJobRequest) -> api::SubmitJobRequest {
    call.array = indexes.into();
    call
}

fn either(list: &[(&str, u64)]) -> api::SubmitJobRequest {
    let mut call = after(list);
    call.after_any_one = true;
    call
}

fn with_node(gpus: usize) -> Cluster {
    let mut cluster = Cluster::new();
    cluster.join("n", gpus);
    cluster
}

fn end(cluster: &mut Cluster, id: LeaseId, kind: EndingKind) {
    let token = cluster.replica.lease(id).unwrap().held().expect("it runs").token;
    cluster.finish("n", token, kind);
}

fn running(cluster: &Cluster) -> Vec<LeaseId> {
    (1..=cluster.replica.last_lease_id()).filter(|&id| cluster.is_running(id)).collect()
}

/// Lets time pass while the node stays in touch.
fn live_through(cluster: &mut Cluster, span: Span) {
    for _ in 0..span.as_millis() / 250 {
        cluster.pass(Span::millis(250));
        cluster.hear(cluster.report_of("n"));
    }
}

#[test]
fn a_singleton_waits_for_every_earlier_job_of_its_name_even_if_the_one_before_it_is_cancelled() {
    let mut cluster = with_node(8);
    let mut other = job(1.0);
    other.request.as_mut().unwrap().name = Some("other".into());
    let singleton = after(&[("singleton", 0)]);
    for call in [&singleton, &other, &singleton, &singleton, &singleton] {
        cluster.submit(call).unwrap();
    }
    assert_eq!(running(&cluster), [1, 2]);
    cluster.call("ada", Call::Cancel(Target { id: 3, with_array: false })).unwrap();
    assert_eq!(running(&cluster), [1, 2]);
    cluster.replace_leader(Span(0));
    end(&mut cluster, 1, EndingKind::Failed);
    assert_eq!(running(&cluster), [2, 4]);
    end(&mut cluster, 4, EndingKind::Succeeded);
    assert_eq!(running(&cluster), [2, 5]);
}

#[test]
fn a_job_can_wait_for_a_start_and_a_delay_after_it() {
    let mut cluster = with_node(3);
    cluster.began_unix_ms = Some(1_800_000_000_000);
    cluster.submit(&job(2.0)).unwrap();
    cluster.submit(&after(&[("any", 1)])).unwrap();
    cluster.submit(&after(&[("start", 2)])).unwrap();
    let mut delayed = after(&[("start", 2)]);
    delayed.after[0].delay_ms = 2_000;
    cluster.submit(&delayed).unwrap();
    assert_eq!(running(&cluster), [1]);
    end(&mut cluster, 1, EndingKind::Succeeded);
    live_through(&mut cluster, Span::millis(1_500));
    assert_eq!(running(&cluster), [2, 3]);
    // One that is submitted after the start waits only for the rest of its delay.
    cluster.submit(&delayed).unwrap();
    end(&mut cluster, 3, EndingKind::Succeeded);
    assert_eq!(running(&cluster), [2]);
    live_through(&mut cluster, Span::secs(1));
    assert_eq!(running(&cluster), [2, 4, 5]);
}

#[test]
fn each_job_of_an_array_waits_for_the_one_with_its_index() {
    let mut cluster = with_node(8);
    cluster.submit(&array(&[1, 5, 7], job(1.0))).unwrap();
    cluster.submit(&array(&[5, 7], after(&[("each", 1)]))).unwrap();
    end(&mut cluster, 3, EndingKind::Succeeded);
    assert_eq!(running(&cluster), [1, 2, 5]);
    end(&mut cluster, 2, EndingKind::Failed);
    assert_eq!((running(&cluster), cluster.outcome(4)), (vec![1, 5], Some(Outcome::Cancelled)));
}

#[test]
fn one_of_several_alternatives_is_enough_and_a_job_is_cancelled_only_when_none_is_left() {
    let mut cluster = with_node(8);
    for call in [job(1.0), job(1.0), either(&[("ok", 1), ("ok", 2)]), either(&[("ok", 1), ("notok", 2)])] {
        cluster.submit(&call).unwrap();
    }
    end(&mut cluster, 1, EndingKind::Failed);
    assert_eq!((running(&cluster), cluster.outcome(3), cluster.outcome(4)), (vec![2], None, None));
    cluster.submit(&either(&[("ok", 1), ("ok", 2)])).unwrap();
    end(&mut cluster, 2, EndingKind::Succeeded);
    assert_eq!((running(&cluster), cluster.outcome(4)), (vec![3, 5], Some(Outcome::Cancelled)));
}

#[test]
fn a_chain_of_retries_stops_once_one_has_succeeded() {
    for indexes in [&[][..], &[0, 1]] {
        let (mut cluster, size) = (with_node(8), indexes.len().max(1) as u64);
        cluster.submit(&job(1.0)).unwrap();
        cluster.submit(&array(indexes, after(&[("notok", 1)]))).unwrap();
        for call in [after(&[("notok", 2)]), after(&[("ok", 2)]), after(&[("notok", size + 3)])] {
            cluster.submit(&call).unwrap();
        }
        end(&mut cluster, 1, EndingKind::Succeeded);
        cluster.submit(&after(&[("notok", 2)])).unwrap();
        // Only the last of the first five runs: the job that it waits for has lacked a success, which is a failure.
        assert_eq!(running(&cluster), [size + 4]);
        assert_eq!(cluster.replica.live_count(), 1);
    }
}

#[test]
fn a_warned_job_runs_on_and_may_still_succeed_or_time_out() {
    let mut cluster = with_node(2);
    let mut call = job(1.0);
    call.request.as_mut().unwrap().time_limit_ms = Some(8_000);
    call.program.as_mut().unwrap().warning = Some(message!(Warning { signal: 10, lead_ms: 4_000 }));
    cluster.submit(&array(&[0, 1], call)).unwrap();
    let is_warned =
        |cluster: &Cluster| cluster.replica.lease(1).unwrap().job.as_ref().unwrap().progress.is_warned;
    live_through(&mut cluster, Span::millis(3_500));
    assert_eq!(is_warned(&cluster), None);
    live_through(&mut cluster, Span::secs(1));
    assert_eq!((is_warned(&cluster), running(&cluster)), (Some(true), vec![1, 2]));
    end(&mut cluster, 1, EndingKind::Succeeded);
    live_through(&mut cluster, Span::secs(4));
    assert_eq!(cluster.outcome(1), Some(Outcome::Succeeded));
    assert_eq!(cluster.replica.lease(2).unwrap().notice().unwrap().cause.outcome(), Outcome::TimedOut);
}

#[test]
fn a_job_that_runs_once_ends_where_another_is_requeued() {
    let mut cluster = with_node(2);
    let mut once = job(1.0);
    once.no_requeue = true;
    cluster.submit(&once).unwrap();
    cluster.submit(&job(1.0)).unwrap();
    [1, 2].into_iter().for_each(|id| end(&mut cluster, id, EndingKind::Lost));
    assert_eq!([cluster.outcome(1), cluster.outcome(2)], [Some(Outcome::Failed), None]);
}

#[test]
fn an_exclusive_job_waits_for_an_idle_node_and_keeps_every_other_job_off_it() {
    for gpus in [0.0, 1.0] {
        let mut cluster = with_node(4);
        let mut exclusive = job(gpus);
        exclusive.request.as_mut().unwrap().exclusive = true;
        cluster.submit(&job(1.0)).unwrap();
        cluster.submit(&exclusive).unwrap();
        assert_eq!(running(&cluster), [1]);
        end(&mut cluster, 1, EndingKind::Succeeded);
        cluster.submit(&job(1.0)).unwrap();
        cluster.submit(&job(0.0)).unwrap();
        assert_eq!(running(&cluster), [2]);
    }
}

#[test]
fn a_constraint_chooses_nodes_by_their_labels_and_models() {
    let mut cluster = Cluster::new();
    for (name, model, rack) in [("a", "T4", "r1"), ("b", "NVIDIA A100", "r1"), ("c", "NVIDIA A100", "r2")] {
        let labels = [("rack".into(), rack.into())].into_iter().collect();
        let hardware = Node { host: Some(Host::at(name.into())), labels, ..node(name, &[model; 4]) };
        cluster.hear(Report { node: Some(hardware), ..cluster.report_of(name) });
        cluster.hear(cluster.report_of(name));
    }
    let mut place = |constraint: &str| {
        let mut call = job(1.0);
        call.request.as_mut().unwrap().constraint = Some(constraint.into());
        cluster.submit(&call).map_err(|refusal| refusal.message)?;
        Ok::<_, String>(
            cluster.replica.lease(cluster.replica.last_lease_id()).unwrap().slices()[0].node.to_string(),
        )
    };
    for (constraint, expected) in [("r2", "c"), ("t4", "a"), ("a100&rack=r1", "b"), ("h100|a100&r2", "c")] {
        assert_eq!(place(constraint).as_deref(), Ok(expected), "{constraint}");
    }
    assert!(place("t4&r2").unwrap_err().contains("no node has those features"));

    let read = |text: &str| Constraint::parse("constraint", text).map(|it| it.to_string()).ok();
    assert_eq!(read("(a|b) & c").as_deref(), Some("(a&c)|(b&c)"));
    assert_eq!(read("(a&c)|(b&c)").as_deref(), Some("(a&c)|(b&c)"));
    for bad in ["", "a&", "(a", "a)", "[a|b]", "a*2", &"(a|b)&".repeat(40), &"(".repeat(100_000)] {
        assert_eq!(read(bad), None);
    }
}
