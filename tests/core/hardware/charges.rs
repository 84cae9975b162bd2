//! GPU time is what attempts have really used, in every account and in each job's records.

use gpulease::model::{AccountOwner, GpuNeed, Period, limits};

use super::*;

/// Thursday 2027-04-01 00:00 UTC.
const APRIL: u64 = 1_806_537_600_000;
const SECOND_MS: u64 = 1_000;

/// The wall clock starts so many seconds before April.
fn rig_before_april(seconds: u64, policy: &str) -> Rig {
    let mut rig = Rig::new([machine("n", 8)], "");
    rig.cluster.began_unix_ms = Some(APRIL - seconds * SECOND_MS);
    rig.apply_policy(policy);
    rig
}

impl Rig {
    /// Its agent says that it ran for so many seconds.
    fn end_after(&mut self, id: LeaseId, seconds: u64) {
        let lease = self.lease(id);
        let (kind, was_noticed, ran) =
            (EndingKind::Succeeded, lease.notice().is_some(), Some(Span::secs(seconds)));
        let ending =
            Ending { kind, code: Some(0), message: None, was_noticed, ran, used: None, killed: None };
        self.report_with("n", vec![(lease.token_on(&"n".into()).unwrap(), 0, ending)]);
    }

    /// GPU-seconds today, this week, this month and in all.
    fn used_in(&self, queue: &str) -> [u64; 4] {
        let meter = self.cluster.replica.meter(&AccountOwner::Queue(queue.into()));
        let [day, week, month] = Period::ALL.map(|period| meter.this(period));
        [day, week, month, meter.total].map(|time| (time.0 + SECOND_MS / 2) / SECOND_MS)
    }

    fn shown(&self, id: LeaseId) -> api::Lease {
        wire::lease_to(gpulease::schedule::view(&self.cluster.replica, &self.lease(id)))
            .for_reader(&gpulease::model::Caller::admin())
    }

    /// The queues, GPUs and seconds of each record, and the job's GPU-seconds.
    fn records(&self, id: LeaseId) -> (Vec<String>, f64) {
        let job = self.shown(id);
        let each = job
            .charges()
            .iter()
            .map(|it| format!("{} {}x{}", it.queues.join("/"), it.gpus, it.run_ms / SECOND_MS));
        (each.collect(), (job.gpu_hours.unwrap() * 3_600.0).round())
    }
}

#[test]
fn time_without_a_leader_counts_for_jobs_and_for_leases() {
    let mut rig = rig_before_april(3_600, "");
    let job = rig.submit("ada", "6");
    let lease = lease_in(rig.acquire("2")).lease.id;
    rig.pass(3);
    rig.cluster.replace_leader(Span::secs(10));
    rig.pass(2);
    rig.end_after(job, 15);
    rig.cluster.call("ada", Call::Release { lease, token: None, force: false }).unwrap();
    assert_eq!(rig.used_in("default"), [120; 4]);
    assert_eq!([job, lease].map(|id| rig.shown(id).run_ms), [Some(15_000); 2]);
}

#[test]
fn a_late_report_counts_only_the_time_that_ran_and_on_the_day_that_it_ran() {
    let mut rig = rig_before_april(5, "");
    let job = rig.submit("ada", "8");
    rig.pass(12);
    rig.end_after(job, 2);
    assert_eq!(rig.records(job), (vec!["default 8x2".into()], 16.0));
    // The day and the month have turned since, and the week has not.
    assert_eq!(rig.used_in("default"), [0, 16, 0, 16]);
}

#[test]
fn an_attempt_on_a_lost_node_counts_until_the_node_was_last_heard() {
    let mut rig = rig_before_april(3_600, "");
    let mut call = job("8");
    call.request.as_mut().unwrap().ttl_ms = Some(20_000);
    let id = lease_in(rig.try_submit("ada", &call)).lease.id;
    rig.pass(5);
    rig.report("n");
    rig.pass(25);
    assert!(rig.lease(id).is_queued());
    assert_eq!((rig.records(id).1, rig.used_in("default")), (40.0, [40; 4]));
}

#[test]
fn a_job_keeps_a_record_of_each_size_and_queue_and_its_last_queue_after_its_end() {
    let policy = |ada_in: &str, bob_in: &str| {
        format!(
            "[queues.lab]\n[queues.{ada_in}]\nparent = 'lab'\nmembers = ['ada']\n[queues.{bob_in}]\nmembers = ['bob']"
        )
    };
    let mut rig = rig_before_april(3_600, &policy("a", "b"));
    let id = rig.submit("ada", "4");
    rig.pass(3);
    rig.apply_policy(&policy("b", "a"));
    rig.pass(2);
    rig.admin(Call::Pause(one(id)));
    rig.end_after(id, 5);
    rig.admin(Call::Resume(one(id), Some(GpuNeed::Whole(1))));
    rig.pass(7);
    rig.admin(Call::Pause(one(id)));
    rig.end_after(id, 7);
    rig.admin(Call::Cancel(one(id)));

    assert_eq!(rig.records(id), (["lab/a 4x3", "lab/b 4x2", "lab/b 1x7"].map(String::from).into(), 27.0));
    assert_eq!(["lab", "a", "b"].map(|queue| rig.used_in(queue)[3]), [27, 12, 15]);
    rig.apply_policy("");
    assert_eq!((rig.shown(id).queue.as_str(), rig.shown(id).last_gpus()), ("b", 1.0));
}

#[test]
fn merging_old_records_keeps_their_sum() {
    let mut rig = rig_before_april(3_600, "");
    rig.cluster.audits = false;
    let (id, attempts) = (rig.submit("ada", "2"), limits::CHARGES + 5);
    for _ in 0..attempts {
        rig.pass(1);
        rig.admin(Call::Pause(one(id)));
        rig.end_after(id, 1);
        rig.admin(Call::Resume(one(id), None));
    }
    rig.admin(Call::Pause(one(id)));
    rig.end_after(id, 0);
    let (records, gpu_seconds) = rig.records(id);
    assert_eq!((records.len(), gpu_seconds), (limits::CHARGES, 2.0 * attempts as f64));
}

#[test]
fn another_time_zone_counts_its_own_day_and_month_and_going_back_restores_them() {
    let mut rig = rig_before_april(20, "");
    let job = rig.submit("ada", "1");
    rig.pass(50);
    rig.end_after(job, 50);
    assert_eq!(rig.used_in("default"), [30, 50, 30, 50]);
    // It is still March there, and in Tokyo April began nine hours earlier.
    for zone in ["America/Los_Angeles", "Asia/Tokyo"] {
        rig.apply_policy(&format!("time_zone = '{zone}'"));
        assert_eq!(rig.used_in("default"), [50; 4], "{zone}");
    }
    rig.apply_policy("");
    assert_eq!(rig.used_in("default"), [30, 50, 30, 50]);
}
