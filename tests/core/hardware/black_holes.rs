//! Places where jobs fail quickly, and the failures that are not the place's fault.

use gpulease::model::EndingKind::{Failed, Succeeded};
use gpulease::model::{Outcome, Time};

use super::*;

fn array(jobs: u32, retries: u32) -> api::SubmitJobRequest {
    let mut array = job("1");
    (array.array, array.retries) = ((0..jobs).collect(), Some(retries));
    array
}

impl Rig {
    fn busy(nodes: impl IntoIterator<Item = Node>) -> Rig {
        let mut rig = Rig::new(nodes, "");
        rig.cluster.audits = false;
        rig
    }

    /// The same array from two users, since a verdict needs the evidence of both.
    fn submit_as_two(&mut self, jobs: u32, retries: u32) {
        ["ada", "bob"]
            .into_iter()
            .for_each(|user| drop(self.try_submit(user, &array(jobs / 2, retries)).unwrap()));
    }

    /// Runs until nothing is live. An attempt that `fails`, given its job, its place and the second at
    /// which it starts, lasts one second; any other lasts `seconds`. Returns how many jobs have failed.
    fn run(&mut self, seconds: u64, mut fails: impl FnMut(LeaseId, &str, u64) -> bool) -> usize {
        let mut fates: BTreeMap<FencingToken, (Time, bool)> = BTreeMap::new();
        while self.cluster.replica.live_count() > 0 {
            assert!(self.cluster.now < Time(0) + Span::secs(20_000), "the jobs do not end");
            let holders: Vec<_> = self.cluster.replica.all_holders().cloned().collect();
            for (id, grant) in holders.iter().map(|lease| (lease.id, lease.held().unwrap())) {
                let (end, has_failed) = *fates.entry(grant.token).or_insert_with(|| {
                    let fails = fails(id, &self.place(id), grant.at.0 / 1_000_000);
                    (grant.at + Span::secs(if fails { 1 } else { seconds }), fails)
                });
                if end <= self.cluster.replica.now() {
                    self.end(id, if has_failed { Failed } else { Succeeded });
                }
            }
            let next = fates.values().map(|it| it.0).filter(|&end| end > self.cluster.replica.now()).min();
            self.pass(next.map_or(1, |end| (end - self.cluster.replica.now()).0 / 1_000_000).clamp(1, 20));
            self.cluster.commits.retain(|commit| !commit.effects.events.is_empty());
        }
        self.cluster.leader.planner().audit().unwrap();
        self.cluster.replica.leases(0, true).filter(|it| it.outcome() != Some(Outcome::Succeeded)).count()
    }
}

#[test]
fn a_gpu_that_fails_every_job_is_out_after_a_few_and_all_500_succeed() {
    for seconds in [1, 20] {
        let (mut rig, mut failures) = (Rig::busy([machine("n", 4)]), 0);
        rig.submit_as_two(500, 1);
        let failed = rig.run(seconds, |_, place, _| {
            failures += u32::from(place == "n-2");
            place == "n-2"
        });
        assert!(failed == 0 && failures <= 8, "{failed} jobs and {failures} attempts have failed");
        assert_eq!(rig.events("sick").len(), 1);
        assert!(rig.verdict(&gpu("n-2")).unwrap().why.contains("jobs failed quickly on it"));
    }
}

#[test]
fn without_retries_it_costs_a_few_jobs_also_while_the_others_run_for_long() {
    for seconds in [1, 200] {
        let mut rig = Rig::busy([machine("n", 4)]);
        rig.try_submit("ada", &array(40, 0)).unwrap();
        let failed = rig.run(seconds, |_, place, _| place == "n-2");
        assert!((3..=5).contains(&failed), "{failed} have failed");
        assert_eq!(rig.cluster.replica.exclusions_of(&"ada".into())[0].gpus, ["n-2".into()]);
    }
}

#[test]
fn one_users_failures_keep_only_that_user_from_a_node() {
    let mut rig = Rig::busy(["a", "b", "c", "d"].map(|name| machine(name, 2)));
    rig.try_submit("ada", &array(100, 2)).unwrap();
    assert_eq!(rig.run(3, |_, place, _| place.starts_with('b')), 0);
    assert_eq!(rig.events("sick"), [""; 0]);
    let another_program = api::SubmitJobRequest::new(request("1 node=b"), ["other"]);
    let [hers, his] = ["ada", "bob"].map(|user| lease_in(rig.try_submit(user, &another_program)).lease.id);
    assert_eq!([rig.place(hers), rig.place(his)], ["", "b-0"]);
    rig.pass(3_600);
    assert_eq!(rig.place(hers), "b-1");
}

#[test]
fn a_node_that_is_more_than_max_out_stays_in_service_and_each_user_avoids_it() {
    let mut rig = Rig::busy([machine("a", 4), machine("b", 4), machine("c", 4)]);
    rig.submit_as_two(200, 2);
    assert_eq!(rig.run(3, |_, place, _| place.starts_with('b')), 0);
    assert!(!rig.verdict(&Unit::Node("b".into())).unwrap().is_out);
    assert_eq!(rig.cluster.replica.judged(), 0);
    assert_eq!(["ada", "bob"].map(|user| rig.cluster.replica.exclusions_of(&user.into()).len()), [1, 1]);
}

#[test]
fn jobs_that_have_nothing_in_common_show_it_by_their_retries_or_by_their_number() {
    for (users, retries, most_failed) in [(2, 1, 0), (30, 0, 12)] {
        let mut rig = Rig::busy([machine("n", 4)]);
        for at in 0..60 {
            let mut job = api::SubmitJobRequest::new(request("1"), [format!("work-{at}")]);
            job.retries = Some(retries);
            rig.try_submit(&format!("user{}", at % users), &job).unwrap();
        }
        assert!(rig.run(2, |_, place, _| place == "n-2") <= most_failed);
        assert_eq!(rig.events("sick").len(), 1);
    }
}

#[test]
fn a_node_that_fails_every_job_goes_out_as_a_whole() {
    let mut rig = Rig::busy(["a", "b", "c", "d"].map(|name| machine(name, 4)));
    rig.submit_as_two(200, 2);
    assert_eq!(rig.run(3, |_, place, _| place.starts_with('b')), 0);
    assert!(
        matches!(&rig.events("sick")[..], [only] if only.starts_with("node b: ")),
        "{:?}",
        rig.events("sick")
    );
    assert_eq!(rig.cluster.replica.judged(), 4);
}

#[test]
fn a_broken_array_takes_out_nothing() {
    let mut random = fastrand::Rng::with_seed(1);
    type Fails<'a> = &'a mut dyn FnMut(LeaseId, &str, u64) -> bool;
    let ways: [(&str, Fails<'_>); 7] = [
        ("all", &mut |id, _, _| id <= 60),
        ("its tail", &mut |id, _, _| (20..=60).contains(&id)),
        ("a run", &mut |id, _, _| (10..30).contains(&id)),
        ("every other", &mut |id, _, _| id <= 60 && id % 2 == 0),
        ("half, by chance", &mut |id, _, _| id <= 60 && random.bool()),
        ("all, until it is mended", &mut |_, _, second| second < 6),
        ("all, for a while", &mut |_, _, second| (6..14).contains(&second)),
    ];
    for (way, fails) in ways {
        for (nodes, seconds, retries) in [(1, 1, 0), (1, 1, 2), (1, 5, 0), (2, 1, 1), (2, 5, 0), (2, 5, 2)] {
            let mut rig = Rig::busy(["a", "b"].into_iter().take(nodes).map(|name| machine(name, 2)));
            rig.try_submit("ada", &array(60, retries)).unwrap();
            rig.try_submit("bob", &array(8, 0)).unwrap();
            rig.run(seconds, &mut *fails);
            assert_eq!(rig.events("sick"), [""; 0], "{way} failed, with {:?}", (nodes, seconds, retries));
        }
    }
}

#[test]
fn a_retry_prefers_another_node_and_then_another_gpu_and_waits_for_neither_in_vain() {
    let mut rig = Rig::new([machine("a", 2), machine("b", 2)], "");
    let id = lease_in(rig.try_submit("ada", &array(1, 9))).lease.id;
    let mut places = vec![rig.place(id)];
    for taken in [None, Some("2 node=a"), Some("1")] {
        taken.into_iter().for_each(|text| _ = rig.submit("bob", text));
        rig.end(id, Failed);
        places.push(rig.place(id));
    }
    assert_eq!(places, ["a-0", "b-0", "b-1", "b-1"]);
}

#[test]
fn a_retry_lets_another_job_try_the_gpu_first() {
    for is_vouched_for in [true, false] {
        let mut rig = Rig::new([machine("n", 2)], "[health]\navoid = '20s'");
        rig.submit("bob", "1");
        let id = lease_in(rig.try_submit("ada", &array(1, 1))).lease.id;
        let other = rig.submit("eve", "1");
        rig.end(id, Failed);
        assert_eq!(rig.place(other), "n-1");
        rig.end(other, if is_vouched_for { Succeeded } else { Failed });
        if !is_vouched_for {
            rig.pass(19);
            assert!(
                rig.reason(id).ends_with("but on n, where it or jobs like it have just failed"),
                "{}",
                rig.reason(id)
            );
            rig.pass(1);
        }
        assert_eq!(rig.place(id), "n-1");
    }
}

#[test]
fn a_job_that_needs_another_kind_of_gpu_takes_out_nothing() {
    let mut small = machine("s", 2);
    small.gpus.iter_mut().for_each(|gpu| gpu.kind.memory = Mib(4 << 10));
    let mut rig = Rig::busy([machine("b", 2), small]);
    rig.try_submit("ada", &array(60, 2)).unwrap();
    assert_eq!(rig.run(2, |_, place, _| place.starts_with('s')), 0);
    assert_eq!(rig.events("sick"), [""; 0]);
}

#[test]
fn a_node_on_which_one_users_jobs_cannot_start_is_shunned_and_stays_in_service() {
    let mut rig = Rig::busy([machine("a", 1), machine("b", 1)]);
    rig.try_submit("ada", &array(30, 0)).unwrap();
    while let Some(id) = { rig.cluster.replica.all_holders().map(|lease| lease.id).max() } {
        rig.end(id, if rig.place(id) == "b-0" { EndingKind::NotStarted } else { Succeeded });
    }
    assert_eq!(rig.events("sick"), [""; 0]);
    assert!(rig.events("succeeded").len() >= 12, "{:?}", rig.events("failed").len());
}

#[test]
fn neither_a_long_queue_nor_a_second_black_hole_lets_an_array_be_eaten() {
    let mut rig = Rig::busy([machine("a", 3), machine("b", 3), machine("c", 1)]);
    let mut backlog = array(1_100, 0);
    backlog.request = Some(request("1 node=c"));
    rig.try_submit("bob", &backlog).unwrap();
    rig.admin(Call::Pause(Target { id: 1, with_array: true }));
    rig.try_submit("ada", &array(100, 0)).unwrap();
    // Another command of the same user is not kept from them, though it asks for the same.
    let mut other = array(1, 0);
    other.program.as_mut().unwrap().command = vec!["other".into()];
    let other = lease_in(rig.try_submit("ada", &other)).lease.id;
    let is_terminating = |rig: &Rig, id: &LeaseId| ["a-2", "b-2"].contains(&&*rig.place(*id));
    while let Some(id) = (1_101..=1_200).find(|id| is_terminating(&rig, id)) {
        rig.end(id, Failed);
    }
    assert_eq!(rig.events("failed").len(), 6);
    assert!(is_terminating(&rig, &other));
}

#[test]
fn a_retry_does_not_go_back_however_long_the_others_run() {
    let mut rig = Rig::busy([machine("n", 4)]);
    rig.apply_policy("[health]\navoid = '1m'");
    rig.try_submit("ada", &array(8, 1)).unwrap();
    assert_eq!(rig.run(400, |_, place, _| place == "n-2"), 0);
}

#[test]
fn a_job_that_its_node_could_not_start_tries_another_gpu() {
    let mut rig = Rig::new([machine("n", 2)], "");
    let id = rig.submit("ada", "1");
    rig.end(id, EndingKind::Lost);
    assert_eq!(rig.place(id), "n-1");
}

/// A black hole, found with the shortest hold that there can be otherwise.
fn condemned(mut rig: Rig) -> Rig {
    rig.apply_policy("[health]\nhold = '0s'\nblack_hole_hold = '100s'");
    rig.submit_as_two(60, 1);
    rig.run(1, |_, place, _| place == "n-2");
    rig
}

#[test]
fn a_passing_symptom_does_not_shorten_the_hold() {
    let mut rig = condemned(Rig::busy([machine("n", 4)]));
    rig.treat("n", None);
    let back_at = rig.verdict(&gpu("n-2")).unwrap().back_at.unwrap();
    rig.ail("n-2", gpulease::model::Remedy::Checks, false);
    rig.on("n").findings.symptoms.clear();
    rig.treat("n", None);
    assert_eq!(rig.verdict(&gpu("n-2")).unwrap().back_at, Some(back_at));
}

#[test]
fn the_hold_ends_under_an_agent_that_knows_nothing_of_health() {
    let mut rig = condemned(Rig::busy([machine("n", 4)]));
    let old = Agent { run: 2, boot: None, ..rig.on("n").agent };
    for is_out in [true, false] {
        rig.admin(Call::Report(Box::new(Report::of("n".into(), old, 0))));
        assert_eq!(rig.verdict(&gpu("n-2")).is_some(), is_out);
        rig.pass(100);
    }
}

#[test]
fn a_failure_with_an_xid_of_the_jobs_own_is_no_strike() {
    for (code, place) in [(31, "n-1"), (43, "")] {
        let mut rig = Rig::new([machine("n", 2)], "");
        rig.submit("bob", "1");
        let id = lease_in(rig.try_submit("ada", &array(2, 1))).lease.id;
        let token = rig.lease(id).held().unwrap().token;
        let ended = vec![(
            token,
            0,
            Ending {
                kind: Failed,
                code: Some(1),
                message: None,
                was_noticed: false,
                ran: None,
                used: None,
                killed: None,
            },
        )];
        let report =
            Report { ended, xids: vec![(token, code)], ..Report::of("n".into(), rig.on("n").agent, 0) };
        rig.admin(Call::Report(Box::new(report)));
        assert_eq!(rig.place(id), place);
    }
}
