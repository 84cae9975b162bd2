//! A queue's nodes and time limits, a user's `max_gpus`, and Unix groups.

use gpulease::model::EndingKind::Succeeded;

use super::*;

fn in_queue(queue: &str, gpus: f64, nodes: u32) -> api::SubmitJobRequest {
    job(message!(Request { queue: Some(queue.into()), gpus: Some(gpus), nodes: Some(nodes) }))
}

#[test]
fn a_queues_work_runs_only_on_its_nodes_and_those_of_the_queues_above() {
    let mut cluster = fleet(4, 1);
    cluster.apply_policy(
        "[queues.big]\nnodes = ['n[2-4]']\n[queues.debug]\nparent = 'big'\nnodes = ['n1', 'n3']",
    );
    let [first, second] = [0; 2].map(|_| cluster.add("ada", &in_queue("debug", 1.0, 1)));
    assert_eq!([first, second].map(|id| cluster.nodes_of(id).join(",")), ["n3", ""]);
    assert!(cluster.reason(second).contains("on the nodes of queue debug"), "{}", cluster.reason(second));
    refused(cluster.submit_as("ada", &in_queue("debug", 1.0, 2)), "only 1 of the nodes of queue");
    cluster.end(first, Succeeded);
    assert_eq!(cluster.nodes_of(second), ["n3"]);
}

#[test]
fn jobs_that_wait_for_one_queues_nodes_do_not_cost_another_queues_job_its_reservation() {
    let mut cluster = fleet(2, 2);
    cluster.apply_policy("favor_short = false\n[queues.a]\nnodes = ['n1']\n[queues.b]\nnodes = ['n2']");
    cluster.add("ada", &in_queue("a", 2.0, 1));
    for minutes in 1..=10 {
        let mut job = in_queue("a", 2.0, 1);
        job.request.as_mut().unwrap().time_limit_ms = Some(minutes * 60_000);
        cluster.add("ada", &job);
    }
    cluster.add("bob", &in_queue("b", 1.0, 1));
    let [large, small] = [2.0, 1.0].map(|gpus| cluster.add("bob", &in_queue("b", gpus, 1)));
    assert!(cluster.job(large).backfill_reservation().is_some() && !cluster.is_running(small));
}

#[test]
fn a_queue_gives_a_default_time_limit_and_caps_what_users_ask_for() {
    let mut cluster = fleet(1, 8);
    cluster.apply_policy(
        "[queues.lab]\nmax_time = '4h'\n[queues.short]\nparent = 'lab'\ndefault_time = '1h'\n[queues.long]\nparent = 'lab'",
    );
    let mut limit = |user, queue, hours: Option<u64>| {
        let mut job = in_queue(queue, 1.0, 1);
        job.request.as_mut().unwrap().time_limit_ms = hours.map(|hours| hours * HOUR.as_millis());
        let answer = cluster.submit_as(user, &job).map_err(|refusal| refusal.message.to_string())?;
        Ok::<_, String>(lease_in(Ok(answer)).lease.request.time_limit.map(|limit| limit.0 / HOUR.0))
    };
    assert_eq!(limit("ada", "short", None), Ok(Some(1)));
    assert_eq!(limit("ada", "short", Some(4)), Ok(Some(4)));
    assert_eq!(limit("ada", "long", None), Ok(Some(4)));
    assert_eq!(limit("ada", "default", None), Ok(None));
    assert!(limit("ada", "short", Some(5)).unwrap_err().contains("above the 4h that queue lab allows"));
    assert_eq!(limit("admin", "short", Some(5)), Ok(Some(5)));
}

#[test]
fn max_gpus_holds_a_user_back_and_an_exception_replaces_it() {
    let mut cluster = fleet(1, 8);
    cluster.apply_policy("max_gpus = 2\n[users.bob]\nmax_gpus = 3");
    let running = ["ada", "bob"].map(|user| {
        let jobs = [0; 4].map(|_| cluster.add(user, &in_queue("default", 1.0, 1)));
        jobs.into_iter().filter(|&id| cluster.is_running(id)).count()
    });
    assert_eq!(running, [2, 3]);
    assert_eq!(cluster.reason(3), "ada has 2 GPUs, and max_gpus allows 2");
    refused(cluster.submit_as("ada", &in_queue("default", 3.0, 1)), "max_gpus lets ada hold 2");
}

#[test]
fn a_group_stands_for_its_members_of_the_moment_and_an_empty_one_for_nobody() {
    let mut cluster = fleet(1, 8);
    cluster.apply_policy("[queues.nlp]\nmembers = ['@nlp']\n[classes.urgent]\nmembers = ['@nlp']");
    let set = |cluster: &mut Cluster, members: &[&str]| {
        let groups = [("@nlp".into(), members.iter().map(|&user| user.into()).collect())];
        cluster.call("admin", Call::SetGroups(groups.into())).unwrap();
    };
    let urgent = job(message!(Request { class: Some("urgent".into()) }));
    set(&mut cluster, &["ada"]);
    assert_eq!(&*lease_in(cluster.submit_as("ada", &urgent)).queue, "nlp");
    refused(cluster.submit_as("bob", &in_queue("nlp", 1.0, 1)), "bob is not a member of queue nlp");
    refused(cluster.submit_as("bob", &urgent), "bob is not a member of class urgent");
    set(&mut cluster, &[]);
    refused(cluster.submit_as("ada", &in_queue("nlp", 1.0, 1)), "ada is not a member of queue nlp");
    refused(cluster.call("ada", Call::SetGroups(Default::default())), "admin");
}
