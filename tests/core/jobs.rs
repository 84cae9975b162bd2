//! The books of jobs and agents, on a clock that the test moves.

use gpulease::leader::{Answer, Call, Reply};
use gpulease::model::{
    Agent, AttemptIdentity, Command, Ending, EndingKind, FencingToken, Heard, Host, LeaseId, MilliCpus, Node,
    OnLost, Outcome, Reconciler, RefusalKind, Report, Request, Shape, Span, Step, Target, Time, Want, limits,
};
use gpulease::wire::{self, api};

use crate::cluster::{Cluster, acquire, caller, lease_in, node, request};

const TTL: Span = Span::millis(500);

fn hardware(name: &str, gpus: usize) -> Node {
    let host = Host::at(name.into());
    Node { host: Some(host), ..node(name, &vec!["T4"; gpus]) }
}

pub fn job(gpus: f64) -> api::SubmitJobRequest {
    api::SubmitJobRequest::new(api::Request::default().with_gpus(gpus), ["work"])
}

impl Cluster {
    pub fn submit(&mut self, job: &api::SubmitJobRequest) -> Answer {
        self.call("ada", Call::Submit(Box::new(wire::job_from(&caller("ada"), job).unwrap())))
    }

    /// From an agent that is up to date and runs nothing else.
    pub fn report_of(&self, name: &str) -> Report {
        let stamp = self.replica.node(name).and_then(|it| it.session.as_ref()).map_or(0, |it| it.stamp);
        Report::of(name.into(), Agent { id: 1, run: 1, ttl: TTL, boot: None }, stamp)
    }

    pub fn hear(&mut self, report: Report) -> Heard {
        match self.call("admin", Call::Report(Box::new(report))) {
            Ok(Reply::Heard(heard)) => heard,
            other => panic!("{other:?}"),
        }
    }

    pub fn join(&mut self, name: &str, gpus: usize) {
        self.hear(Report { node: Some(hardware(name, gpus)), ..self.report_of(name) });
        assert!(!self.hear(self.report_of(name)).is_closed);
    }

    pub fn finish(&mut self, name: &str, token: FencingToken, kind: EndingKind) {
        let ending = Ending::of(kind);
        self.hear(Report { ended: vec![(token, 0, ending)], ..self.report_of(name) });
    }

    pub fn outcome(&self, id: LeaseId) -> Option<Outcome> {
        self.replica.lease(id).unwrap().outcome()
    }

    pub fn is_running(&self, id: LeaseId) -> bool {
        self.replica.lease(id).unwrap().is_running()
    }

    pub fn pass(&mut self, span: Span) {
        self.advance_to(self.now + span);
    }
}

#[test]
fn a_node_that_flaps_every_second_costs_the_same_however_long_the_queue() {
    let cost = |queued: u32| {
        let mut cluster = Cluster::new();
        cluster.audits = false;
        cluster.join("n", 1);
        let mut array = job(1.0);
        array.array = (0..queued).collect();
        cluster.submit(&array).unwrap();
        let probes = cluster.leader.planner().probes();
        cluster.commits.clear();
        for _ in 0..100 {
            cluster.pass(Span::secs(1));
            assert!(!cluster.hear(Report { running: vec![(1, 0)], ..cluster.report_of("n") }).is_closed);
        }
        assert_eq!(cluster.replica.lease(1).unwrap().held().unwrap().attempt, 1);
        let commands: usize = cluster.commits.iter().map(|commit| commit.batch.commands.len()).sum();
        (commands, cluster.leader.planner().probes() - probes)
    };
    assert_eq!(cost(5_000), cost(2));
    assert_eq!(cost(2).0, 300, "a silence, a heartbeat and an opening each time");
}

#[test]
fn a_late_report_does_not_open_a_node_whose_job_was_given_up() {
    let mut cluster = Cluster::new();
    cluster.join("n", 1);
    cluster.submit(&job(1.0)).unwrap();
    // The agent has been told of the job, and has not started it yet.
    let late = cluster.report_of("n");
    cluster.pass(limits::DEFAULT_JOB_TTL);
    assert!(cluster.hear(late).is_closed);
    assert!(cluster.hear(Report { running: vec![(1, 0)], ..cluster.report_of("n") }).is_closed);
    assert!(!cluster.is_running(1));
    cluster.hear(cluster.report_of("n"));
    assert_eq!(cluster.replica.lease(1).unwrap().held().map(|it| (it.attempt, it.token)), Some((2, 2)));
    // Nor does the end of the old attempt touch the new one.
    cluster.finish("n", 1, EndingKind::Succeeded);
    assert!(cluster.is_running(1));
}

#[test]
fn a_job_freezes_by_default_and_waits_for_its_node_until_the_format_has_risen() {
    for (format, expected) in [(5, OnLost::Wait), (6, OnLost::Freeze)] {
        let mut cluster = Cluster::in_format(format);
        cluster.join("n", 1);
        cluster.submit(&job(1.0)).unwrap();
        let lease = cluster.replica.lease(1).unwrap();
        let job = lease.job.as_ref().unwrap();
        assert_eq!(job.spec.on_lost, expected);
        // An agent that cannot freeze must not take it for `requeue`.
        let wanted = wire::wanted_to(lease, job, 1);
        assert!([api::OnLost::Wait, api::OnLost::Fence].contains(&wanted.on_lost()));
        assert_eq!(wire::want_from(&wanted).on_lost, expected);
    }
}

#[test]
fn only_an_answer_that_is_fresh_and_renews_the_attempt_lets_it_run() {
    let want = Want { ttl: Span::secs(10), on_lost: OnLost::Freeze, has_notice: false, is_killed: false };
    let at = |seconds| Time(0) + Span::secs(seconds);
    let answer =
        |stamp, renewed: &[FencingToken]| Heard { stamp, renewed: renewed.into(), ..Heard::default() };
    let mut reconciler = Reconciler::default();
    reconciler.heard(at(100), &answer(1, &[]));
    reconciler.desire(2, [(7, want)].into());
    // It was granted after that report, so it need not wait for the next.
    let [(7, Step::Start { fence: Some(fence), freezes: true })] = reconciler.steps(at(101))[..] else {
        panic!()
    };
    assert!(at(108) < fence && fence < at(110));

    reconciler.heard(at(105), &answer(2, &[7]));
    assert_eq!(reconciler.steps(at(116)), [], "the answer was too long on its way");
    reconciler.heard(at(117), &answer(3, &[]));
    assert_eq!(reconciler.steps(at(117)), [], "it has been given up");
    reconciler.heard(at(118), &answer(2, &[7]));
    assert!(matches!(reconciler.steps(at(118))[..], [(7, Step::Fence(later))] if later > at(126)));
}

#[test]
fn the_ending_of_another_jobs_attempt_with_the_same_token_is_not_taken_for_this_jobs() {
    let mut cluster = Cluster::new();
    cluster.join("n", 1);
    cluster.submit(&job(1.0)).unwrap();
    let own = AttemptIdentity::of(cluster.replica.lease(1).unwrap(), 1);
    let identities = vec![(1, AttemptIdentity { run_as: "bob".into(), ..own })];
    let running = Report { running: vec![(1, 3)], identities: identities.clone(), ..cluster.report_of("n") };
    assert!(cluster.hear(running).renewed.is_empty());
    let ending = Ending {
        kind: EndingKind::Succeeded,
        code: Some(0),
        message: None,
        was_noticed: false,
        ran: None,
        used: None,
        killed: None,
    };
    cluster.hear(Report { ended: vec![(1, 3, ending)], identities, ..cluster.report_of("n") });
    let lease = cluster.replica.lease(1).unwrap();
    assert_eq!(
        (lease.held().map(|it| it.token), lease.job.as_ref().unwrap().checkpointed_unix_ms),
        (Some(2), None)
    );
}

#[test]
fn a_victim_that_finished_before_it_heard_its_notice_has_succeeded() {
    let mut cluster = Cluster::new();
    cluster.join("n", 1);
    cluster.submit(&job(1.0)).unwrap();
    cluster.call("admin", acquire(request(1, 5))).unwrap();
    cluster.finish("n", 1, EndingKind::Succeeded);
    assert_eq!((cluster.outcome(1), cluster.is_running(2)), (Some(Outcome::Succeeded), true));
}

#[test]
fn a_claim_on_a_node_that_falls_silent_moves_to_another() {
    let mut cluster = Cluster::new();
    for name in ["a", "b"] {
        cluster.join(name, 1);
        cluster.submit(&job(1.0)).unwrap();
    }
    let claimed = |cluster: &Cluster| cluster.replica.lease(3).unwrap().slices()[0].node.to_string();
    cluster.call("admin", acquire(request(1, 5))).unwrap();
    let other = if claimed(&cluster) == "a" { "b" } else { "a" };
    cluster.pass(Span::millis(300));
    cluster.hear(cluster.report_of(other));
    cluster.pass(Span::millis(300));
    assert_eq!(claimed(&cluster), other);
}

#[test]
fn a_claimant_looks_elsewhere_once_its_victim_is_overdue() {
    let mut cluster = Cluster::new();
    cluster.join("n", 2);
    (0..2).for_each(|_| drop(cluster.submit(&job(1.0)).unwrap()));
    cluster.call("ada", Call::Cancel(Target { id: 1, with_array: false })).unwrap();
    cluster.call("admin", acquire(request(1, 9))).unwrap();
    let mut beat_for = |span: Span| {
        for _ in 0..span.as_millis() / 250 {
            cluster.pass(Span::millis(250));
            cluster.hear(cluster.report_of("n"));
        }
        cluster.is_running(2)
    };
    assert!(beat_for(Span::secs(39)) && !beat_for(Span::secs(2)));
    cluster.finish("n", 2, EndingKind::Succeeded);
    assert_eq!((cluster.outcome(1), cluster.is_running(3)), (None, true));
}

#[test]
fn a_jobs_short_ttl_closes_its_node_without_making_it_silent() {
    let mut cluster = Cluster::new();
    cluster.join("n", 1);
    let patient = Agent { id: 1, run: 2, ttl: Span::secs(20), boot: None };
    cluster.hear(Report { agent: patient, ..cluster.report_of("n") });
    let mut hasty = job(1.0);
    hasty.request.as_mut().unwrap().ttl_ms = Some(500);
    cluster.submit(&hasty).unwrap();
    cluster.pass(Span::secs(1));
    assert!(!cluster.is_running(1) && !cluster.replica.node("n").unwrap().is_open());
    assert_eq!(cluster.call("admin", Call::RemoveNode("n".into())).unwrap_err().kind, RefusalKind::Conflict);
}

#[test]
fn a_new_leader_gives_the_agents_of_a_large_fleet_a_bounded_time_to_return() {
    let is_up_after = |nodes: usize, steps: &[Span]| {
        let mut cluster = Cluster::new();
        cluster.audits = false;
        let others = (1..nodes).map(|number| node(&format!("m{number}"), &["T4"]));
        cluster.call("admin", crate::cluster::import(others.collect())).unwrap();
        cluster.join("n", 1);
        for &step in steps {
            cluster.replace_leader(Span(0));
            cluster.pass(step);
        }
        cluster.replica.node("n").unwrap().is_open()
    };
    let ms = Span::millis;
    assert!(!is_up_after(249, &[ms(600)]));
    assert!(is_up_after(500, &[ms(1_900)]));
    assert!(!is_up_after(500, &[ms(2_100)]));
    assert!(!is_up_after(500, &[ms(1_000); 3]), "elections have hidden a lost node");
}

#[test]
fn jobs_that_keep_ending_do_not_starve_other_calls_behind_a_long_queue() {
    let mut cluster = Cluster::new();
    cluster.audits = false;
    cluster.join("n", 1);
    let mut array = job(1.0);
    array.array = (0..100).collect();
    cluster.submit(&array).unwrap();
    let unlike =
        |number| Request { shape: Shape { cpus: MilliCpus(number), ..request(1, 0).shape }, ..request(1, 0) };
    cluster.call_together("bob", (1..=3_000).map(|number| acquire(unlike(number))).collect());

    let mut answered = Vec::new();
    for step in 0..20 {
        let running =
            cluster.leader.planner().ledger().leases(0, false).find_map(|it| Some(it.held()?.token));
        let ending = Ending::of(EndingKind::Succeeded);
        let report = Report {
            ended: Vec::from_iter(running.map(|token| (token, 0, ending))),
            ..cluster.report_of("n")
        };
        cluster.leader.submit(caller("admin"), Call::Report(Box::new(report)), 0);
        if step == 1 {
            cluster.leader.submit(caller("ada"), Call::Cancel(Target { id: 100, with_array: false }), 1);
            cluster.leader.submit(caller("bob"), acquire(request(1, 0)), 2);
        }
        cluster.leader.step(cluster.now, 0).unwrap();
        answered.extend(cluster.leader.committed().into_iter().map(|(ticket, _)| ticket));
    }
    assert!(answered.contains(&1) && answered.contains(&2));
}

#[test]
fn hardware_that_changes_under_a_lease_blocks_the_node_until_the_lease_ends() {
    let mut cluster = Cluster::new();
    cluster.join("n", 2);
    let lease = lease_in(cluster.call("bob", acquire(request(2, 0)))).lease.id;
    let smaller = |cluster: &Cluster| Report { node: Some(hardware("n", 1)), ..cluster.report_of("n") };
    let heard = cluster.hear(smaller(&cluster));
    assert!(heard.is_closed && heard.objection.unwrap().contains("under lease 1"));
    cluster.call("bob", Call::Release { lease, token: None, force: false }).unwrap();
    assert!(!cluster.hear(smaller(&cluster)).is_closed);
    assert_eq!(cluster.replica.gpu_count(), 1);
}

#[test]
fn a_node_is_removed_only_once_its_job_has_stopped_on_the_others() {
    let mut cluster = Cluster::new();
    ["a", "b"].into_iter().for_each(|name| cluster.join(name, 1));
    let mut wide = job(1.0);
    wide.request.as_mut().unwrap().nodes = Some(2);
    wide.set_on_lost(api::OnLost::Wait);
    cluster.submit(&wide).unwrap();
    cluster.pass(Span::secs(600));
    assert!(cluster.is_running(1));
    let remove = |cluster: &mut Cluster| {
        matches!(cluster.call("admin", Call::RemoveNode("a".into())), Ok(Reply::Removed(true)))
    };
    assert!(!remove(&mut cluster));
    cluster.finish("b", 1, EndingKind::Failed);
    assert!(remove(&mut cluster));
    let job = cluster.replica.lease(1).unwrap();
    assert!(job.is_queued() && job.job.as_ref().unwrap().retries_used == 0);
}

#[test]
fn an_environment_is_logged_once_and_forgotten_once_no_job_can_run_with_it() {
    let mut cluster = Cluster::new();
    cluster.began_unix_ms = Some(0);
    cluster.join("n", 1);
    let mut secretive = job(1.0);
    secretive.environment.get_or_insert_default().variables.push("KEY=hush".into());
    (0..3).for_each(|_| drop(cluster.submit(&secretive).unwrap()));
    let has_it = |bytes: Vec<u8>| bytes.windows(4).any(|it| it == b"hush");
    let commands = cluster.commits.iter().flat_map(|commit| &commit.batch.commands);
    assert_eq!(commands.filter(|it: &&Command| has_it(minicbor::to_vec(it).unwrap())).count(), 1);
    for token in 1..=3 {
        assert!(has_it(minicbor::to_vec(cluster.replica.image()).unwrap()));
        cluster.finish("n", token, EndingKind::Succeeded);
    }
    cluster.pass(limits::REQUEUE_SUCCEEDED_FOR);
    assert!(!has_it(minicbor::to_vec(cluster.replica.image()).unwrap()));
}

#[test]
fn a_long_chain_of_dependents_is_cancelled_link_by_link() {
    let mut cluster = Cluster::new();
    cluster.audits = false;
    cluster.join("n", 1);
    cluster.submit(&job(1.0)).unwrap();
    let mut link = job(1.0);
    link.after.push(Default::default());
    link.after[0].condition = "ok".into();
    for id in 1..5_000 {
        link.after[0].id = id;
        cluster.submit(&link).unwrap();
    }
    cluster.finish("n", 1, EndingKind::Failed);
    assert_eq!((cluster.outcome(5_000), cluster.replica.audit()), (Some(Outcome::Cancelled), Ok(())));
}

#[test]
fn a_node_takes_only_so_many_jobs_keeps_places_for_other_users_and_takes_any_number_of_leases() {
    let mut cluster = Cluster::new();
    cluster.audits = false;
    cluster.join("n", 2);
    let mut tiny = job(0.0001);
    tiny.array = (0..=limits::JOBS_PER_NODE as u32).collect();
    cluster.submit(&tiny).unwrap();
    for user in ["eve", "joe"] {
        cluster.call(user, Call::Submit(Box::new(wire::job_from(&caller(user), &tiny).unwrap()))).unwrap();
    }
    let running = |user: &str| cluster.replica.all_holders().filter(|job| *job.user == *user).count();
    assert_eq!(["ada", "eve", "joe"].map(running), [768, 192, 48]);
    assert!(lease_in(cluster.call("bob", acquire(request(1, 0)))).lease.is_running());
    let refusal = cluster.call("bob", Call::Cancel(Target { id: 1, with_array: true })).unwrap_err();
    assert_eq!(refusal.kind, RefusalKind::Forbidden);
}
