//! Verdicts: what brings one, what it does to jobs, and how it ends.

use gpulease::model::EndingKind::{Failed, Succeeded};
use gpulease::model::{Outcome, Remedy, Symptom};

use super::*;

impl Rig {
    /// For the next report of the GPU's node, whose name is the first letter of `uuid`.
    fn xid(&mut self, uuid: &str, code: u32) {
        self.on(&uuid[..1]).findings.xids.push((uuid.into(), code));
    }

    pub(super) fn ail(&mut self, uuid: &str, remedy: Remedy, is_absence: bool) {
        self.on(&uuid[..1])
            .findings
            .symptoms
            .push((gpu(uuid), Symptom { why: "ill".into(), remedy, is_absence }));
        self.report(&uuid[..1]);
    }

    fn remedy(&self, uuid: &str) -> Option<Remedy> {
        self.verdict(&gpu(uuid)).map(|verdict| verdict.remedy)
    }

    fn retries_used(&self, id: LeaseId) -> u32 {
        self.lease(id).job.as_ref().unwrap().retries_used
    }
}

#[test]
fn xids_are_sorted_by_a_table_that_the_policy_can_change() {
    let remedy_for = |policy: &str, code| {
        let mut rig = Rig::new([machine("n", 1)], policy);
        rig.xid("n-0", code);
        rig.report("n");
        rig.remedy("n-0")
    };
    let usual = [31, 63, 999, 119, 79].map(|code| remedy_for("", code));
    assert_eq!(usual, [None, None, None, Some(Remedy::Reset), Some(Remedy::Reboot)]);
    let own = [31, 119].map(|code| remedy_for("[health.xid]\n31 = 'reboot'\n119 = 'job'", code));
    assert_eq!(own, [Some(Remedy::Reboot), None]);
}

#[test]
fn a_whole_gang_leaves_a_sick_gpu_without_using_a_retry_whichever_node_fails_first() {
    for (first, second) in [("a", "b"), ("b", "a")] {
        let mut rig = Rig::new(["a", "b", "c"].map(|name| machine(name, 1)), "");
        let mut gang = job("1 nodes=2");
        gang.retries = Some(0);
        let id = lease_in(rig.try_submit("ada", &gang)).lease.id;
        rig.xid("a-0", 119);
        rig.end_on(id, first, Failed, false);
        rig.end_on(id, second, Failed, false);
        assert_eq!((rig.place(id).as_str(), rig.retries_used(id)), ("c-0 b-0", 0));
        assert!(
            rig.lease(id).job.as_ref().unwrap().past[0].to_string().starts_with("GPU a/0 is sick: Xid 119")
        );
    }
}

#[test]
fn a_job_that_had_finished_is_not_run_again_and_one_with_its_own_xid_fails() {
    let mut rig = Rig::new([machine("n", 4)], "");
    let ids = [(); 3].map(|()| rig.submit("ada", "1"));
    rig.xid("n-0", 119);
    rig.end(ids[0], Succeeded);
    rig.xid("n-1", 31);
    rig.end(ids[1], Failed);
    assert_eq!(
        ids.map(|id| rig.lease(id).outcome()),
        [Some(Outcome::Succeeded), Some(Outcome::Failed), None]
    );
    assert!(rig.lease(ids[2]).is_running());
}

#[test]
fn a_gpu_is_reset_once_idle_and_each_relapse_holds_it_longer() {
    let mut rig = Rig::new([machine("n", 1)], "");
    let id = rig.submit("ada", "1");
    for hold in [10, 40, 160] {
        rig.xid("n-0", 119);
        assert!(!rig.treat("n", None), "it is reset under its job");
        rig.end(id, Failed);
        assert!(rig.treat("n", None));
        rig.cluster.replace_leader(Span(0));
        rig.pass(hold - 1);
        assert!(rig.report("n").treatments.is_empty() && rig.lease(id).is_queued());
        rig.pass(1);
        rig.report("n");
        assert!(rig.lease(id).is_running());
    }
    assert_eq!((rig.events("sick").len(), rig.events("well").len()), (3, 3));
}

#[test]
fn what_a_reset_does_not_mend_waits_for_a_reboot_and_what_is_broken_for_an_operator() {
    let mut rig = Rig::new([machine("n", 3)], "[health]\nmax_out = 1.0\nhold = '0s'");
    rig.xid("n-0", 119);
    rig.treat("n", Some("in use"));
    rig.ail("n-1", Remedy::Reset, false);
    rig.treat("n", None);
    rig.ail("n-2", Remedy::Operator, false);
    assert_eq!(rig.verdict(&gpu("n-0")).unwrap().why, "Xid 119; a reset failed: in use".into());
    assert_eq!(rig.verdict(&gpu("n-1")).unwrap().why, "ill; a reset did not help".into());

    rig.on("n").findings.symptoms.clear();
    rig.treat("n", None);
    let remedies = |rig: &Rig| ["n-0", "n-1", "n-2"].map(|uuid| rig.remedy(uuid));
    assert_eq!(remedies(&rig), [Remedy::Reboot, Remedy::Reboot, Remedy::Operator].map(Some));
    rig.on("n").agent = Agent { run: 2, boot: Some(2), ..rig.on("n").agent };
    assert!(!rig.treat("n", None));
    assert_eq!(remedies(&rig), [None, None, Some(Remedy::Operator)]);
    rig.admin(Call::ClearVerdict("n/2".into()));
    assert_eq!(remedies(&rig), [None; 3]);
}

#[test]
fn a_symptom_during_the_hold_starts_the_checks_again() {
    let mut rig = Rig::new([machine("n", 1)], "");
    for _ in 0..2 {
        rig.ail("n-0", Remedy::Checks, false);
        rig.on("n").findings.symptoms.clear();
        rig.report("n");
        rig.pass(20);
        rig.report("n");
        assert_eq!(rig.verdict(&gpu("n-0")).unwrap().back_at, None);
        rig.treat("n", None);
        assert!(rig.verdict(&gpu("n-0")).unwrap().back_at.is_some());
    }
}

#[test]
fn the_cap_keeps_suspects_in_service_but_not_what_is_absent() {
    let mut rig = Rig::new([machine("n", 8)], "");
    let ids = [(); 8].map(|()| rig.submit("ada", "1"));
    (0..4).for_each(|index| rig.ail(&format!("n-{index}"), Remedy::Checks, false));
    rig.ail("n-4", Remedy::Checks, true);
    let running = |rig: &Rig| [0, 1, 2, 3, 4].map(|at| rig.lease(ids[at]).is_running());
    assert_eq!(running(&rig), [false, false, true, true, false]);
    assert_eq!(rig.events("sick")[2], "GPU n/2: ill; it stays in service, since max_out is reached");

    rig.on("n").findings.symptoms.drain(..2);
    ["n/0", "n/1"].into_iter().for_each(|gpu| rig.admin(Call::ClearVerdict(gpu.into())));
    rig.report("n");
    assert_eq!(running(&rig)[2..4], [false, true]);
}

#[test]
fn a_node_that_cannot_be_probed_takes_no_work_and_keeps_what_it_has() {
    let mut rig = Rig::new([machine("n", 2)], "[health]\nmax_out = 0");
    let running = rig.submit("ada", "1");
    let symptom = Symptom { why: "the probe hangs".into(), remedy: Remedy::Checks, is_absence: true };
    rig.on("n").findings.symptoms.push((Unit::Node("n".into()), symptom));
    rig.report("n");
    let waiting = rig.submit("ada", "1");
    assert!(
        rig.lease(running).is_running() && rig.reason(waiting).ends_with("node n is sick: the probe hangs")
    );
    rig.end(running, Failed);
    assert!(rig.lease(running).is_queued());
}

#[test]
fn a_job_that_sickens_every_gpu_fails_in_the_end() {
    let mut rig = Rig::new([machine("n", 12)], "[health]\nmax_out = 1.0");
    let id = rig.submit("ada", "1");
    while rig.lease(id).is_running() {
        rig.xid(&rig.place(id), 119);
        rig.end(id, Failed);
    }
    assert_eq!((rig.lease(id).outcome(), rig.cluster.replica.judged()), (Some(Outcome::Failed), 9));
}

#[test]
fn a_job_that_will_not_die_on_a_sick_gpu_runs_elsewhere_and_its_node_closes() {
    let mut rig = Rig::new([machine("a", 2), machine("b", 2)], "");
    let id = rig.submit("ada", "1");
    let token = rig.lease(id).held().unwrap().token;
    rig.xid("a-0", 79);
    rig.report("a");
    rig.pass(39);
    rig.report("a");
    assert_eq!(rig.place(id), "a-0");
    rig.pass(1);
    for killed in [vec![], vec![], vec![token], vec![token]] {
        // Until its agent says that it has been killed, it may still be at work.
        assert!(!killed.is_empty() || rig.place(id) == "a-0");
        let stamp = rig.cluster.replica.node("a").unwrap().session.as_ref().unwrap().stamp;
        let report = Report::of("a".into(), rig.on("a").agent, stamp);
        rig.admin(Call::Report(Box::new(Report { running: vec![(token, 0)], killed, ..report })));
    }
    assert!(rig.place(id) == "b-0" && !rig.cluster.replica.node("a").unwrap().is_open());
}
