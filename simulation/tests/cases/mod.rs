//! What seeds have found in the scheduler, cut down so that no later change of a seed's course loses it.

use std::path::Path;

use gpulease::input::{decode, parse_policy, simulated_node};
use gpulease::leader::{Call, Leader};
use gpulease::ledger::{Effects, Ledger};
use gpulease::model::{Ask, Caller, FORMAT, Lease, Proposal, Role, SecretHash, Time};
use gpulease::wire::{self, api};

struct Cluster(Leader<()>);

impl Cluster {
    fn new(nodes: usize, gpus: &str, policy: &str) -> Cluster {
        let mut ledger = Ledger::default();
        ledger
            .apply(&Proposal::Open { founder: SecretHash([0; 32]), unix_ms: 0 }, &mut Effects::default())
            .unwrap();
        let mut cluster = Cluster(Leader::new(ledger, Time(0)));
        cluster.call(Call::Upgrade(FORMAT));
        let node = |number| wire::node_from(&simulated_node(&format!("n{number}"), gpus).unwrap()).unwrap();
        cluster.call(Call::ImportNodes { nodes: (0..nodes).map(node).collect(), dry_run: false });
        let policy = parse_policy(&decode(Path::new("policy"), policy.as_bytes()).unwrap()).unwrap();
        cluster.call(Call::SetPolicy(Box::new(wire::policy_from(&policy).unwrap())));
        cluster
    }

    /// Fails unless the scheduler then comes to rest.
    fn call(&mut self, call: Call) {
        self.0.submit(Caller::new("admin".into(), Role::Admin), call, ());
        for _ in 0..4 {
            self.0.step(Time(0), 0);
            assert!(self.0.committed().iter().all(|(_, answer)| answer.is_ok()));
        }
        assert!(self.0.planner().is_quiet(), "the scheduler goes round in circles");
    }

    fn acquire(&mut self, queue: &str, gpus: f64, priority: u32) -> u64 {
        self.acquire_as("training", queue, gpus, priority)
    }

    fn acquire_as(&mut self, class: &str, queue: &str, gpus: f64, priority: u32) -> u64 {
        let mut request = api::Request::default().with_gpus(gpus).with_priority(priority);
        (request.queue, request.class) = (Some(queue.into()), Some(class.into()));
        self.call(Call::Acquire(Ask {
            request: wire::request_from(&request).unwrap(),
            wait: true,
            key: None,
        }));
        self.0.planner().ledger().last_lease_id()
    }

    fn release(&mut self, lease: u64) {
        self.call(Call::Release { lease, token: None, force: false });
    }

    fn lease(&mut self, id: u64) -> &Lease {
        self.0.planner().ledger().lease(id).unwrap()
    }
}

/// The small one reclaims, the large one of its queue displaces it and so leaves the guarantee, the
/// outsider displaces that, and the small one reclaims again.
#[test]
fn a_guarantee_and_two_priorities_do_not_displace_each_other_for_ever() {
    let mut cluster = Cluster::new(1, "2xT4", "gather_depth = 0\n[queues.lab]\nguarantee = 1");
    let holder = cluster.acquire("default", 2.0, 3);
    cluster.acquire("default", 2.0, 2);
    cluster.acquire("lab", 2.0, 1);
    let small = cluster.acquire("lab", 1.0, 0);
    cluster.release(holder);
    assert!(cluster.lease(small).is_running());
}

#[test]
fn the_first_in_line_takes_room_that_an_equal_behind_it_has_gathered() {
    let mut cluster = Cluster::new(2, "4xT4", "favor_short = false");
    let holders = [3.0, 3.0].map(|gpus| cluster.acquire("default", gpus, 1));
    let [first, second] = [3.0, 4.0].map(|gpus| cluster.acquire("default", gpus, 0));
    cluster.acquire("default", 1.0, 0);
    let gathered =
        cluster.lease(second).backfill_reservation().expect("it was passed over").slices[0].node.clone();
    // A stronger lease on each node keeps the second from starting on either.
    cluster.acquire("default", 1.0, 1);
    cluster.acquire("default", 1.0, 1);
    let holder = holders.into_iter().find(|&id| cluster.lease(id).slice_on(&gathered).is_some());
    cluster.release(holder.unwrap());
    assert!(cluster.lease(first).is_running());
}

#[test]
fn two_leases_that_share_a_reserve_are_not_taken_together() {
    let mut cluster = Cluster::new(1, "2xT4", "[classes.urgent]\nreserve = 1");
    let pair = [(); 2].map(|()| cluster.acquire_as("urgent", "default", 1.0, 0));
    cluster.acquire("default", 2.0, 1);
    assert!(pair.into_iter().all(|id| cluster.lease(id).is_running()));
}
