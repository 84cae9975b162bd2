//! Lists of nodes, `--hold`, `--begin` and a priority below the default.

use gpulease::model::EndingKind::Succeeded;

use super::*;

fn on(node: Option<&str>, exclude: Option<&str>, nodes: u32) -> api::SubmitJobRequest {
    job(message!(Request {
        node: node.map(Into::into),
        exclude: exclude.map(Into::into),
        nodes: Some(nodes)
    }))
}

#[test]
fn a_job_runs_only_on_the_nodes_that_it_lists_and_never_on_those_that_it_excludes() {
    let mut cluster = fleet(5, 1);
    let gang = cluster.add("ada", &on(Some("n[2-4]"), Some("n3"), 2));
    let picky = cluster.add("ada", &on(None, Some("n[1,3]"), 1));
    let waiting = cluster.add("ada", &on(Some("n2,n5"), None, 1));
    assert_eq!([gang, picky, waiting].map(|id| cluster.nodes_of(id).join(",")), ["n2,n4", "n5", ""]);
    assert!(cluster.reason(waiting).contains("among n[2,5]"), "{}", cluster.reason(waiting));
    cluster.end(picky, Succeeded);
    assert_eq!(cluster.nodes_of(waiting), ["n5"]);

    // A preemptor, too, takes only from the nodes that it may have.
    let others = [0; 2].map(|_| cluster.add("bob", &on(None, None, 1)));
    let mut urgent = on(None, Some("n[1-2,4-5]"), 1);
    urgent.request.as_mut().unwrap().priority = 5;
    cluster.add("admin", &urgent);
    let noticed: Vec<_> =
        [gang, waiting].into_iter().chain(others).filter(|&id| !cluster.is_running(id)).collect();
    assert_eq!(noticed.iter().map(|&id| cluster.nodes_of(id)).collect::<Vec<_>>(), [["n3"]]);

    refused(cluster.submit_as("ada", &on(None, Some("n9"), 1)), "there is no node n9");
    refused(cluster.submit_as("ada", &on(None, Some("n[1-5]"), 1)), "none of those nodes");
    refused(cluster.submit_as("ada", &on(None, Some("n[1-3]"), 3)), "only 2 of those nodes");
    let bad = |job| wire::job_from(&caller("ada"), &job).unwrap_err().message.to_string();
    assert!(bad(on(Some("n[1-2]"), None, 3)).contains("names 2 nodes, and nodes is 3"));
    assert!(bad(on(Some("n1"), Some("n1"), 1)).contains("has every node"));
}

#[test]
fn the_lists_of_one_users_jobs_are_bounded() {
    let mut cluster = Cluster::new();
    let names: Vec<_> = (0..20).map(|number| format!("{}{number}", "n".repeat(100))).collect();
    names.iter().for_each(|name| cluster.join(name, 1));
    let mut array = on(Some(&names.join(",")), None, 1);
    array.array = (0..10_000).collect();
    refused(cluster.submit_as("ada", &array), "bytes of node names");
}

#[test]
fn a_held_job_waits_for_its_owner_and_a_deferred_one_for_its_time_under_any_leader() {
    let mut cluster = fleet(1, 2);
    let (mut held, mut deferred) = (on(None, None, 1), on(None, None, 1));
    held.hold = true;
    deferred.begin_unix_ms = Some(cluster.replica.unix_ms() + 10_000);
    let [held, deferred] = [held, deferred].map(|job| cluster.add("ada", &job));
    assert_eq!(cluster.reason(deferred), "waiting for its begin time, in 10s");
    cluster.run_for(Span::secs(4));
    // The begin time is one of the wall clock, which goes on without a leader.
    cluster.replace_leader(Span::secs(5));
    cluster.run_for(Span::millis(900));
    assert!(!cluster.is_running(deferred));
    cluster.run_for(Span::millis(100));
    assert!(cluster.is_running(deferred) && cluster.job(held).is_paused());
    assert_eq!(cluster.job(deferred).job.as_ref().unwrap().waited, Span(0));
    cluster.call("ada", Call::Resume(Target { id: held, with_array: true }, None)).unwrap();
    assert!(cluster.is_running(held));
}

#[test]
fn a_priority_below_zero_lets_everyone_go_first_and_gives_nobody_a_right_to_preempt() {
    let mut cluster = fleet(1, 1);
    let nice = job(message!(Request { nice: 10 }));
    let [first, second] = [0; 2].map(|_| cluster.add("ada", &nice));
    let [own, others] = ["ada", "admin"].map(|user| cluster.add(user, &on(None, None, 1)));
    assert!(cluster.is_running(first));
    let mut order = vec![first];
    for _ in 0..3 {
        cluster.end(*order.last().unwrap(), Succeeded);
        order.extend([second, own, others].into_iter().filter(|&id| cluster.is_running(id)));
    }
    assert_eq!(order.last(), Some(&second));
}
