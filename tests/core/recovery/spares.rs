//! Spares are lent, taken back and paid for.

use gpulease::model::{AccountOwner, Right, SpareOwner, SparePool, UsageRecord};

use super::*;

fn with_spares(mut job: JobAsk, spares: u32) -> JobAsk {
    job.spec.spares = Some(spares);
    job
}

fn borrower() -> JobAsk {
    let mut job = gang(1);
    job.ask.request.grace = Some(Span::secs(10));
    job
}

impl Fleet {
    fn spares(&self, owner: &SpareOwner) -> Vec<(String, bool)> {
        let all = gpulease::schedule::spare_readiness(&self.cluster.replica, owner);
        all.map(|(node, is_ready)| (node.to_string(), is_ready)).collect()
    }

    fn gpu_seconds_of_spares(&self, user: &str) -> u64 {
        let records = self.cluster.commits.iter().flat_map(|commit| &commit.effects.usage);
        let is_own =
            |record: &&UsageRecord| &*record.user == user && record.class.as_deref() == Some("spare");
        records.filter(is_own).map(|record| record.gpus.0 / 1_000_000 * record.span.as_millis() / 1_000).sum()
    }
}

#[test]
fn a_spare_is_lent_to_a_short_grace_and_taken_back_for_a_lost_node() {
    let mut fleet = Fleet::of(3);
    let id = fleet.submit("ada", with_spares(gang(2), 1));
    let spare = fleet.spares(&SpareOwner::Job(id))[0].0.clone();
    let slow_to_leave = fleet.submit("eve", gang(1));
    assert!(
        fleet.reason(slow_to_leave).contains("outside the spares of job 1"),
        "{}",
        fleet.reason(slow_to_leave)
    );
    fleet.pass(Span::secs(100));

    let guest = fleet.submit("bob", borrower());
    assert_eq!(
        (fleet.nodes(guest), fleet.spares(&SpareOwner::Job(id))),
        (vec![spare.clone()], vec![(spare.clone(), true)])
    );
    let lost = fleet.lose_rank(id, 1);
    assert_eq!(fleet.lease(guest).notice().unwrap().cause.right(), Some(Right::Spare));
    fleet.stop(guest);
    assert!(fleet.lease(id).is_running() && fleet.nodes(id)[1] == spare);
    assert_eq!((fleet.gpu_seconds_of_spares("ada"), fleet.gpu_seconds_of_spares("bob")), (200, 0));

    // The node that comes back from its repair is the next spare, though others wait.
    fleet.down.clear();
    fleet.pass(MINUTE);
    assert_eq!(fleet.spares(&SpareOwner::Job(id)), [(lost, true)]);
    assert!(fleet.lease(slow_to_leave).is_queued());
    fleet.stop(id);
    assert!(fleet.spares(&SpareOwner::Job(id)).is_empty() && fleet.lease(slow_to_leave).is_running());
}

#[test]
fn work_that_was_there_before_the_spare_is_never_sent_away() {
    let mut fleet = Fleet::of(3);
    let earlier = fleet.submit("bob", borrower());
    fleet.pass(Span::secs(1));
    let id = fleet.submit("ada", with_spares(gang(2), 1));
    assert_eq!(fleet.spares(&SpareOwner::Job(id)), [(fleet.nodes(earlier)[0].clone(), false)]);
    fleet.lose_rank(id, 0);
    assert!(fleet.lease(earlier).is_running() && fleet.lease(id).missing_nodes() == 1);
}

#[test]
fn a_pool_serves_any_gang_and_is_charged_while_it_stands_idle() {
    let mut fleet = Fleet::of(3);
    let pools = [("main".into(), SparePool { size: 1, ..SparePool::default() })].into();
    fleet.set_recovery(RecoveryPolicy { pools, ..RecoveryPolicy::DEFAULT });
    let spare = fleet.spares(&SpareOwner::Pool("main".into()))[0].0.clone();
    let (id, waiter) = (fleet.submit("ada", gang(2)), fleet.submit("bob", gang(1)));
    fleet.pass(Span::secs(601));
    let meter = fleet.cluster.replica.meter(&AccountOwner::User("default".into(), "pool main".into()));
    assert_eq!((fleet.gpu_seconds_of_spares("pool main"), meter.total.0 / 1_000), (1_200, 1_200));

    fleet.lose_rank(id, 0);
    assert!(fleet.nodes(id)[0] == spare && fleet.lease(waiter).is_queued());
    fleet.set_recovery(RecoveryPolicy::DEFAULT);
    fleet.pass(Span::secs(2));
    assert_eq!(fleet.cluster.replica.all_spares().count(), 0);
}

#[test]
fn a_job_cannot_keep_more_spares_than_the_policy_or_its_quota_allows() {
    let mut fleet = Fleet::of(6);
    let refusal = fleet.try_submit("ada", with_spares(gang(4), 2)).unwrap_err();
    assert!(refusal.message.contains("more than the 1 that recovery.max_spares allows"), "{refusal}");
    let policy = Policy { max_gpus: Some(gpulease::model::Ppm::of_gpus(8)), ..Policy::default() };
    fleet.cluster.call("admin", Call::SetPolicy(Box::new(policy))).unwrap();
    let id = fleet.submit("ada", with_spares(gang(4), 1));
    assert!(fleet.lease(id).is_running() && fleet.spares(&SpareOwner::Job(id)).is_empty());
}

#[test]
fn the_spares_of_a_users_jobs_count_against_the_quota_together() {
    let mut fleet = Fleet::of(8);
    fleet.set_policy(Policy { max_gpus: Some(gpulease::model::Ppm::of_gpus(10)), ..Policy::default() });
    let ids = [(); 2].map(|()| fleet.submit("ada", with_spares(gang(2), 1)));
    assert_eq!(ids.map(|id| fleet.spares(&SpareOwner::Job(id)).len()), [1, 0]);
}

#[test]
fn a_pool_takes_its_node_from_a_jobs_spare() {
    let mut fleet = Fleet::of(3);
    let id = fleet.submit("ada", with_spares(gang(2), 1));
    let spare = fleet.spares(&SpareOwner::Job(id));
    let pools = [("main".into(), SparePool { size: 1, ..SparePool::default() })].into();
    fleet.set_recovery(RecoveryPolicy { pools, ..RecoveryPolicy::DEFAULT });
    assert_eq!(fleet.spares(&SpareOwner::Pool("main".into())), spare);
    assert!(fleet.spares(&SpareOwner::Job(id)).is_empty());
}

#[test]
fn a_spare_ends_with_the_gpu_that_its_node_has_lost() {
    let mut fleet = Fleet::of(3);
    let id = fleet.submit("ada", with_spares(gang(2), 1));
    let name = fleet.spares(&SpareOwner::Job(id))[0].0.clone();
    let mut smaller = Node::clone(&fleet.cluster.replica.node(&name).unwrap().hardware);
    smaller.gpus.pop();
    fleet.report(&name, |report| report.node = Some(smaller));
    let mut small = gang(1);
    small.ask.request.shape.gpus = gpulease::model::GpuNeed::Whole(1);
    let small = fleet.submit("bob", small);
    assert_eq!(fleet.nodes(small), [name]);
}
