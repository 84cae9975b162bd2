//! Free is what a new job could have now.

use gpulease::model::GpuStatus;
use gpulease::schedule::Survey;
use proptest::prelude::*;

use super::*;

impl Rig {
    /// "3 Leased, 5 Kept".
    fn census(&self) -> String {
        let counts = GpuStatus::ALL.map(|status| (self.gpus_that_are(status), status));
        let each =
            counts.iter().filter(|(gpus, _)| *gpus > 0).map(|(gpus, status)| format!("{gpus} {status:?}"));
        each.collect::<Vec<_>>().join(", ")
    }

    fn gpus_that_are(&self, wanted: GpuStatus) -> usize {
        let (ledger, survey) = (&self.cluster.replica, Survey::of(&self.cluster.replica));
        ledger.nodes("").flat_map(|state| survey.node(state).gpus).filter(|status| *status == wanted).count()
    }

    /// Submits jobs of one GPU until one has to wait, and returns how many have started.
    fn fill(&mut self) -> usize {
        let starts = |rig: &mut Rig| {
            let id = rig.submit("ada", "1");
            rig.lease(id).is_running()
        };
        std::iter::repeat_with(|| starts(self)).take_while(|has_started| *has_started).count()
    }
}

#[test]
fn gpus_that_a_pending_job_has_gathered_or_would_gather_are_kept() {
    for (pending, census, starts) in
        [("8 nodes=2", "5 Leased, 11 Kept", 0), ("8", "5 Leased, 6 Kept, 5 Free", 5)]
    {
        let mut rig = Rig::new([machine("a", 8), machine("b", 8)], "favor_short = false");
        for job in ["3 node=a", "2 node=b", pending] {
            rig.submit("ada", job);
        }
        assert_eq!(rig.census(), census);
        assert_eq!((rig.fill(), rig.gpus_that_are(GpuStatus::Free)), (starts, 0));
    }
}

#[test]
fn each_reason_for_not_being_free_has_its_own_name() {
    let repair = "[reservations.repair]\nnodes = ['r']\nstart = '1970-01-01 00:00'\nend = '2100-01-01 00:00'";
    let mut rig = Rig::new(["part", "r", "off", "full", "idle"].map(|name| machine(name, 2)), repair);
    rig.admin(crate::cluster::import(vec![node("bare", &["T4"; 3])]));
    rig.admin(Call::Drain("off".into(), Some(because("fans"))));
    rig.submit("ada", "0.25 node=part");
    let mut greedy = job("1 node=full");
    greedy.request.as_mut().unwrap().memory_mib = Some(1_024);
    rig.try_submit("ada", &greedy).unwrap();
    assert_eq!(rig.census(), "2 Offline, 2 Leased, 3 NoAgent, 2 Reserved, 1 Stranded, 3 Free");
    assert_eq!(rig.fill(), 3);
}

#[test]
fn a_paused_job_does_not_wait() {
    let mut rig = Rig::new([machine("n", 1)], "");
    let [_, paused, _] = [(); 3].map(|()| rig.submit("ada", "1"));
    rig.admin(Call::Pause(one(paused)));
    let ledger = &rig.cluster.replica;
    let wanted = ledger.tally(&gpulease::model::AccountOwner::Queue("default".into())).wanted;
    assert_eq!((ledger.waiting_count(), ledger.paused_count(), wanted), (1, 1, gpulease::model::Ppm::WHOLE));
}

proptest! {
    #![proptest_config(crate::properties::config(64))]

    #[test]
    fn as_many_jobs_start_as_gpus_are_free(jobs in prop::collection::vec((1..=4u32, 1..=2u32), 0..8), favors_short: bool) {
        let mut rig = Rig::new(["a", "b", "c"].map(|name| machine(name, 4)), &format!("favor_short = {favors_short}"));
        for (gpus, nodes) in jobs {
            rig.submit("ada", &format!("{gpus} nodes={nodes}"));
        }
        let free = rig.gpus_that_are(GpuStatus::Free);
        prop_assert_eq!(rig.fill(), free);
    }
}
