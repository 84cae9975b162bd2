//! What one greedy user can and cannot do to another, on the default policy. Work is counted, never timed.

use gpulease::leader::{Answer, Call};
use gpulease::ledger::Remembered;
use gpulease::model::{
    Agent, Ask, Command, Host, LeaseId, Node, Outcome, Proposal, RefusalKind, Report, Request, RequestKey,
    Span, Target, limits,
};
use gpulease::wire::{self, api};

use crate::cluster::{Cluster, acquire, caller, import, lease_in, node, request, through_image};

/// Two GPUs for leases. Jobs wait for a node that never opens.
fn cluster_in(format: u8) -> Cluster {
    let mut cluster = Cluster::in_format(format);
    cluster.audits = false;
    cluster.call("admin", import(vec![node("leases", &["T4"; 2])])).unwrap();
    let hardware = Node { host: Some(Host::at("jobs".into())), ..node("jobs", &["A10"]) };
    let report = Report::of("jobs".into(), Agent { id: 1, run: 1, ttl: Span::secs(600), boot: None }, 0);
    let report = Report { node: Some(hardware), problem: Some("blocked".into()), ..report };
    cluster.call("admin", Call::Report(Box::new(report))).unwrap();
    cluster
}

fn cluster() -> Cluster {
    cluster_in(gpulease::model::FORMAT)
}

fn job(jobs: usize, condition: &str, after: &[LeaseId]) -> api::SubmitJobRequest {
    let mut job = api::SubmitJobRequest::new(api::Request::default(), ["work"]);
    job.array = (0..jobs as u32).collect();
    let dependency = |&id| message!(Dependency { id: id, with_array: true, condition: condition.into() });
    job.after = after.iter().map(dependency).collect();
    job
}

fn plain(jobs: usize) -> api::SubmitJobRequest {
    job(jobs, "", &[])
}

fn submission(user: &str, job: &api::SubmitJobRequest) -> Call {
    Call::Submit(Box::new(wire::job_from(&caller(user), job).unwrap()))
}

fn submit(cluster: &mut Cluster, user: &str, job: &api::SubmitJobRequest) -> Answer {
    cluster.call(user, submission(user, job))
}

fn id_of(answer: Answer) -> LeaseId {
    lease_in(answer).lease.id
}

fn whole(id: LeaseId) -> Target {
    Target { id, with_array: true }
}

fn cancel(target: Target) -> Call {
    Call::Cancel(target)
}

#[track_caller]
fn assert_bounded(answer: Answer, words: &str) {
    let refusal = answer.unwrap_err();
    assert!(refusal.kind == RefusalKind::NoRoom && refusal.message.contains(words), "{refusal}");
}

/// The most leases that one batch has changed since the last call.
fn largest_batch(cluster: &mut Cluster) -> usize {
    cluster.commits.drain(..).map(|commit| commit.effects.leases.len()).max().unwrap()
}

/// Commits one batch, and returns the tickets that it answers.
fn one_batch(cluster: &mut Cluster) -> Vec<usize> {
    let batch = cluster.leader.step(cluster.now, 0).unwrap();
    cluster.replica.apply(&Proposal::Batch(batch), &mut Default::default()).unwrap();
    cluster.leader.committed().into_iter().map(|(ticket, _)| ticket).collect()
}

#[test]
fn a_flood_of_jobs_pushes_out_only_its_own_records_once_the_format_has_risen() {
    let mut cluster = cluster_in(5);
    let mut once = plain(0);
    once.request_id = Some("once".into());
    let finished = id_of(submit(&mut cluster, "ada", &once));
    cluster.call("ada", cancel(whole(finished))).unwrap();
    cluster.call("admin", Call::Upgrade(6)).unwrap();

    let arrays = [limits::ARRAY_JOBS, limits::ARRAY_JOBS, 2].map(|jobs| {
        let array = id_of(submit(&mut cluster, "bob", &plain(jobs)));
        cluster.call("bob", cancel(whole(array))).unwrap();
        array
    });
    assert!(through_image(&cluster.replica) == cluster.replica);
    assert_eq!(cluster.replica.leases(0, true).count(), 1 + limits::ENDED_LEASES.per_user);
    assert_eq!(id_of(submit(&mut cluster, "ada", &once)), finished, "her retry has run it again");
    assert!(lease_in(submit(&mut cluster, "ada", &job(0, "any", &[finished]))).lease.wants_resources());
    let refusal = submit(&mut cluster, "bob", &job(0, "any", &arrays[..1])).unwrap_err();
    assert!(refusal.kind == RefusalKind::NotFound && refusal.message.contains("forgotten"), "{refusal}");
}

#[test]
fn a_flood_of_refusals_pushes_out_only_its_own() {
    let key = |number| RequestKey { id: (0, number), fingerprint: 0 };
    let refused = |number| {
        let request = Request { grace: Some(limits::MAX_TERM), ..request(1, 0) };
        Call::Acquire(Ask { request, wait: true, key: Some(key(number)) })
    };
    let mut cluster = cluster();
    cluster.call("ada", refused(0)).unwrap_err();
    cluster.call_together("bob", (1..=limits::REFUSALS.per_user as u64 + 1).map(refused).collect());

    let ledger = through_image(&cluster.replica);
    assert!(ledger == cluster.replica);
    let is_kept = |number| matches!(ledger.remembered(&key(number)), Some(Remembered::Refused(_)));
    assert_eq!([0, 1, 2].map(is_kept), [true, false, true]);
}

#[test]
fn a_large_array_is_paused_resumed_and_cancelled_over_several_batches() {
    let mut cluster = cluster();
    let array = whole(id_of(submit(&mut cluster, "bob", &plain(3_000))));
    let paused = |cluster: &Cluster| cluster.replica.queue().filter(|job| job.is_paused()).count();
    cluster.commits.clear();
    cluster.call("bob", Call::Pause(array)).unwrap();
    assert_eq!(paused(&cluster), 3_000);
    assert_eq!(id_of(cluster.call("bob", Call::Resume(array, None))), array.id);
    assert_eq!(paused(&cluster), 0);
    assert_eq!(id_of(cluster.call("admin", cancel(array))), array.id);
    assert_eq!(cluster.replica.live_count(), 0);
    assert_eq!(cluster.commits.iter().map(|commit| commit.effects.audit_entries.len()).sum::<usize>(), 1);
    assert!(largest_batch(&mut cluster) <= 2_048);
}

#[test]
fn a_call_that_is_partly_done_is_not_said_to_have_had_no_effect() {
    let mut cluster = cluster();
    let array = whole(id_of(submit(&mut cluster, "bob", &plain(3_000))));
    cluster.leader.submit(caller("bob"), cancel(array), 1);
    cluster.leader.submit(caller("bob"), Call::Pause(array), 2);
    assert_eq!(one_batch(&mut cluster), [0; 0]);
    assert_eq!(cluster.leader.shed(), [2]);
}

#[test]
fn the_end_of_one_job_reaches_its_many_dependents_over_several_batches_and_leaders() {
    let mut cluster = cluster();
    let first = id_of(submit(&mut cluster, "bob", &plain(0)));
    let [terminating, freed] =
        ["ok", "notok"].map(|it| id_of(submit(&mut cluster, "bob", &job(2_500, it, &[first]))));
    let others = id_of(submit(&mut cluster, "ada", &job(0, "any", &[first])));
    cluster.leader.submit(caller("bob"), cancel(whole(first)), 0);
    assert_eq!(one_batch(&mut cluster), [0]);
    assert!(cluster.replica.lease(others).unwrap().wants_resources(), "it waits behind all of bob's");
    assert!(cluster.replica.lease(terminating + 2_499).unwrap().is_queued());
    assert_eq!(cluster.replica.audit(), Ok(()));

    cluster.commits.clear();
    cluster.replace_leader(Span(0));
    assert!(largest_batch(&mut cluster) <= 2_050);
    assert_eq!(cluster.replica.lease(terminating + 2_499).unwrap().outcome(), Some(Outcome::Cancelled));
    assert_eq!(cluster.replica.queue().filter(|job| job.wants_resources()).count(), 2_501);
    assert!(cluster.replica.lease(freed).unwrap().wants_resources());
    assert_eq!(cluster.replica.audit(), Ok(()));
}

#[test]
fn a_dependency_on_an_array_remembers_an_early_failure_in_every_format() {
    for format in [5, 6] {
        let mut cluster = cluster_in(format);
        cluster.audits = true;
        let array = id_of(submit(&mut cluster, "ada", &plain(2)));
        let depend = |cluster: &mut Cluster| {
            ["ok", "any", "notok"].map(|it| id_of(submit(cluster, "ada", &job(0, it, &[array, array]))))
        };
        let early = depend(&mut cluster);
        cluster.call("ada", cancel(Target { id: array, with_array: false })).unwrap();
        let late = depend(&mut cluster);
        let states = |cluster: &Cluster| {
            let state =
                |id| cluster.replica.lease(id).map(|job| (job.is_queued(), job.wants_resources())).unwrap();
            [early, late].map(|jobs| jobs.map(state))
        };
        assert_eq!(states(&cluster), [[(false, false), (true, false), (true, false)]; 2]);
        cluster.call("ada", cancel(whole(array))).unwrap();
        assert_eq!(states(&cluster), [[(false, false), (true, true), (true, true)]; 2]);
        let is_later = |command: &Command| command.format().0 > format;
        assert!(!cluster.commits.iter().flat_map(|commit| &commit.batch.commands).any(is_later));
    }
}

#[test]
fn a_backlog_of_one_user_delays_no_kind_of_call_of_another() {
    let mut cluster = cluster();
    let [of_bob, of_ada] = ["bob", "ada"].map(|user| id_of(cluster.call(user, acquire(request(1, 0)))));
    let calls = |lease| {
        let renewal = Call::Renew { lease, token: None };
        [renewal, Call::Pause(whole(lease)), Call::Why(lease)]
    };
    for call in (0..3_000).flat_map(|_| calls(of_bob)) {
        cluster.leader.submit(caller("bob"), call, 0);
    }
    calls(of_ada).into_iter().for_each(|call| cluster.leader.submit(caller("ada"), call, 1));
    let answered = one_batch(&mut cluster);
    assert_eq!(answered.iter().sum::<usize>(), 3);
    assert!(answered.len() < 2_000, "{}", answered.len());
}

#[test]
fn no_lease_expires_while_its_renewal_is_put_off() {
    let mut cluster = cluster();
    let short = Request { ttl: Span::secs(1), ..request(2, 0) };
    cluster.call_together("bob", vec![acquire(short); 1_500]);
    cluster.now = cluster.now + Span::secs(1);
    let renewals = (1..=1_500).map(|lease| Call::Renew { lease, token: None });
    assert!(cluster.call_together("bob", renewals.collect()).iter().all(Result::is_ok));
}

#[test]
fn submissions_that_each_start_a_long_pass_do_not_starve_releases() {
    let mut cluster = cluster();
    let held = id_of(cluster.call("ada", acquire(request(1, 0))));
    // A pass tries each of these, since it does not put different graces in one group.
    let distinct =
        |number: u64| acquire(Request { grace: Some(Span::millis(1_000 + number)), ..request(2, 0) });
    cluster.call_together("bob", (1..=3_000).map(distinct).collect());
    (0..100).for_each(|_| cluster.leader.submit(caller("bob"), submission("bob", &plain(1)), 0));
    one_batch(&mut cluster);
    assert!(cluster.leader.planner().is_mid_pass());
    cluster.leader.submit(caller("ada"), Call::Release { lease: held, token: None, force: false }, 1);
    assert!((0..4).any(|_| one_batch(&mut cluster).contains(&1)));
}

#[test]
fn by_default_a_user_may_queue_only_so_many_jobs_and_others_still_can() {
    let mut cluster = cluster();
    let array = plain(limits::ARRAY_JOBS);
    for _ in 0..limits::QUEUED as usize / limits::ARRAY_JOBS {
        submit(&mut cluster, "bob", &array).unwrap();
        cluster.commits.clear();
    }
    assert_bounded(submit(&mut cluster, "bob", &plain(0)), "bob has 100000 waiting");
    submit(&mut cluster, "ada", &plain(0)).unwrap();
    cluster.call("bob", cancel(Target { id: 1, with_array: false })).unwrap();
    submit(&mut cluster, "bob", &plain(0)).unwrap();
}

#[test]
fn by_default_the_environments_of_one_user_fill_only_their_own_part() {
    let mut cluster = cluster();
    // Hashing and copying megabytes is slow in a debug build, so one job's blobs get other ids.
    let mut large = plain(0);
    large.environment =
        Some(message!(Environment { variables: vec![format!("A={}", "a".repeat(250 << 10))] }));
    let template = wire::job_from(&caller("bob"), &large).unwrap();
    let distinct = |number: u32| {
        let (mut job, mut id) = (template.clone(), template.spec.environment);
        id.0[..4].copy_from_slice(&number.to_be_bytes());
        let blob = gpulease::model::Blob { id, bytes: job.blobs[1].bytes.clone() };
        (job.spec.environment, job.blobs[1]) = (id, gpulease::model::Shared::new(blob));
        Call::Submit(Box::new(job))
    };
    let accepted = (0..2_200).take_while(|&number| cluster.call("bob", distinct(number)).is_ok()).count();
    assert_eq!(accepted, 524);
    assert_bounded(cluster.call("bob", distinct(2_200)), "max_submitted_mib");
    cluster.call("bob", distinct(0)).expect("a copy of what bob has already");
    submit(&mut cluster, "ada", &large).unwrap();
    cluster.call("bob", cancel(whole(2))).unwrap();
    cluster.call("bob", distinct(2_200)).unwrap();
}

#[test]
fn by_default_leases_and_distinct_requests_are_bounded_for_users_and_not_for_admins() {
    let mut cluster = cluster();
    let distinct =
        |number: u32| acquire(Request { time_limit: Some(Span::secs(number.into())), ..request(2, 0) });
    cluster.call("ada", acquire(request(2, 0))).unwrap();
    for user in ["bob", "admin"] {
        let mut answers =
            cluster.call_together(user, (1..=limits::DISTINCT_REQUESTS + 1).map(distinct).collect());
        let last = answers.pop().unwrap();
        assert!(answers.iter().all(Result::is_ok));
        if user == "bob" { assert_bounded(last, "max_distinct_requests") } else { drop(last.unwrap()) }
    }
    let more = (limits::CLIENT_LEASES - limits::DISTINCT_REQUESTS) as usize;
    assert!(cluster.call_together("bob", vec![distinct(1); more]).iter().all(Result::is_ok));
    assert_bounded(cluster.call("bob", distinct(1)), "max_leases");
}

#[test]
fn an_array_may_have_only_so_many_dependencies_in_all() {
    let refusal = wire::job_from(&caller("bob"), &job(10_000, "ok", &[1, 2, 3, 4, 5])).unwrap_err();
    assert!(refusal.message.contains("40000 in all"), "{refusal}");
    assert!(wire::job_from(&caller("bob"), &job(10_000, "ok", &[1, 2, 3, 4])).is_ok());
}

#[test]
fn a_renewal_waits_for_at_most_one_large_array() {
    let mut cluster = cluster();
    let lease = id_of(cluster.call("ada", acquire(request(1, 0))));
    (0..3).for_each(|_| cluster.leader.submit(caller("bob"), submission("bob", &plain(10_000)), 0));
    let step = |cluster: &mut Cluster| cluster.leader.step(cluster.now, 0).map(|batch| batch.commands);
    let renew =
        |cluster: &mut Cluster| cluster.leader.submit(caller("ada"), Call::Renew { lease, token: None }, 1);
    let has_array =
        |commands: Vec<Command>| commands.iter().any(|command| matches!(command, Command::SubmitJobs(_)));
    assert!(step(&mut cluster).is_some_and(has_array));
    assert!(step(&mut cluster).is_none(), "the second place in the pipeline is kept for renewals");
    renew(&mut cluster);
    assert_eq!(step(&mut cluster), Some(vec![Command::Renew(lease)]));
    // This one finds the pipeline full, and must not then share a batch with the next array.
    renew(&mut cluster);
    cluster.leader.committed();
    assert_eq!(step(&mut cluster), Some(vec![Command::Renew(lease)]));
    cluster.leader.committed();
    renew(&mut cluster);
    assert!(step(&mut cluster).is_some_and(has_array), "renewals do not starve the arrays");
}

#[test]
fn a_cancellation_can_be_repeated_after_its_array_is_forgotten() {
    let mut cluster = cluster();
    let arrays = [(); 3].map(|()| id_of(submit(&mut cluster, "bob", &plain(10_000))));
    arrays.iter().for_each(|&first| drop(cluster.call("bob", cancel(whole(first))).unwrap()));
    assert!(cluster.replica.lease(arrays[0]).is_none());
    assert!(cluster.call("bob", cancel(whole(arrays[0]))).is_ok());
    assert_eq!(cluster.call("bob", cancel(whole(99_999))).unwrap_err().kind, RefusalKind::NotFound);
}
