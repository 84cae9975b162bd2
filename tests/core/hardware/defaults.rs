//! The CPUs and memory of jobs that ask for none.

use gpulease::model::{MilliCpus, RefusalKind};

use super::*;

/// Four GPUs, 40 CPUs and 400,000 MiB.
fn rig() -> Rig {
    Rig::new([Node { cpus: MilliCpus(40_000), memory: Mib(400_000), ..machine("n", 4) }], "")
}

impl Rig {
    fn submit_with(&mut self, text: &str, cpus: Option<u64>, memory_mib: Option<u64>) -> LeaseId {
        let mut job = job(text);
        let request = job.request.as_mut().unwrap();
        (request.cpu_milli, request.memory_mib) = (cpus.map(|cpus| cpus * 1_000), memory_mib);
        lease_in(self.try_submit("ada", &job)).lease.id
    }

    /// Its thousandths of a CPU and its MiB, once it runs.
    fn charge(&self, id: LeaseId) -> Option<(u64, u64)> {
        self.lease(id).held().map(|grant| (grant.slices[0].cpus.0, grant.slices[0].memory.0))
    }
}

#[test]
fn a_default_follows_the_part_of_the_gpus_and_leaves_room_for_cpu_only_work() {
    let mut rig = rig();
    let ids = ["2", "1", "0.5", "6GiB", "0"].map(|text| rig.submit("ada", text));
    let expected = [(18_000, 180_000), (9_000, 90_000), (4_500, 45_000), (4_500, 45_000), (1_000, 9_000)];
    assert_eq!(ids.map(|id| rig.charge(id)), expected.map(Some));
}

#[test]
fn what_is_asked_for_is_charged_as_it_is_and_a_clients_lease_has_no_default() {
    let mut rig = rig();
    let ids = [rig.submit_with("1", Some(2), None), rig.submit_with("1", None, Some(500))];
    assert_eq!(ids.map(|id| rig.charge(id)), [Some((2_000, 90_000)), Some((9_000, 500))]);
    let held = lease_in(rig.acquire("1")).lease.id;
    assert_eq!(rig.charge(held), Some((0, 0)));
}

#[test]
fn beside_a_large_neighbour_the_other_gpus_share_what_is_left() {
    let mut rig = rig();
    rig.submit_with("1", Some(34), Some(250_000));
    let ids = ["1"; 3].map(|text| rig.submit("bob", text));
    assert_eq!(ids.map(|id| rig.charge(id)), [Some((2_000, 50_000)); 3]);
}

#[test]
fn a_job_waits_rather_than_take_the_memory_that_its_neighbour_has_leased() {
    let mut rig = rig();
    let neighbour = rig.submit_with("1", None, Some(390_000));
    let id = rig.submit("bob", "1");
    assert_eq!(rig.charge(id), None);
    let Ok(Reply::Why(why)) = rig.cluster.call("bob", Call::Why(id)) else { panic!("no explanation") };
    assert_eq!(why.ruled_out, [("too little memory free".into(), 1)]);
    rig.end(neighbour, EndingKind::Succeeded);
    assert_eq!(rig.charge(id), Some((9_000, 90_000)));
}

#[test]
fn cpu_only_jobs_leave_every_gpu_enough_to_start_a_job() {
    let mut rig = rig();
    let on_cpus = [(); 8].map(|()| rig.submit_with("0", Some(4), Some(55_000)));
    assert_eq!(on_cpus.iter().filter(|&&id| rig.charge(id).is_some()).count(), 4);
    let ids = ["1"; 4].map(|text| rig.submit("bob", text));
    assert_eq!(ids.map(|id| rig.charge(id)), [Some((6_000, 45_000)); 4]);
}

#[test]
fn a_cluster_that_has_a_member_of_the_last_release_uses_no_new_field() {
    let mut cluster = Cluster::in_format(5);
    cluster.call("admin", crate::cluster::import(vec![node("n", &["T4"])])).unwrap();
    let lease = lease_in(cluster.call("ada", crate::cluster::acquire(crate::cluster::request(1, 1)))).lease;
    assert_eq!(*lease.request, crate::cluster::request(1, 1));
    let policy = Policy { priority_over_others: Some(true), ..Policy::default() };
    assert_eq!(
        cluster.call("admin", Call::SetPolicy(Box::new(policy))).unwrap_err().kind,
        RefusalKind::Conflict
    );
}
