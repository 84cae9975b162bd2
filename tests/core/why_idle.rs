//! Why GPUs are free while jobs wait.

use gpulease::leader::{Call, Reply};
use gpulease::model::{FleetWhy, MilliCpus, Request, Span};

use crate::cluster::{Cluster, acquire, import, node, request};

fn why(cluster: &mut Cluster) -> FleetWhy {
    match cluster.call("bob", Call::WhyIdle) {
        Ok(Reply::FleetWhy(why)) => *why,
        other => panic!("{other:?}"),
    }
}

fn fleet(nodes: usize) -> Cluster {
    let mut cluster = Cluster::new();
    cluster.audits = false;
    cluster.call("admin", import((0..nodes).map(|n| node(&format!("n{n}"), &["T4"; 2])).collect())).unwrap();
    cluster
}

fn with_cpus(cpus: u64) -> Request {
    let mut request = request(1, 0);
    request.shape.cpus = MilliCpus(cpus * 1_000);
    request
}

#[test]
fn a_gpu_that_is_idle_for_lack_of_cpus_names_the_job_that_has_them() {
    let mut cluster = fleet(1);
    assert!(why(&mut cluster).groups.is_empty());
    cluster.call("ada", acquire(with_cpus(8))).unwrap();
    cluster.call("bob", acquire(with_cpus(1))).unwrap();
    cluster.call("cy", acquire(with_cpus(1))).unwrap();
    let why = why(&mut cluster);
    let [group] = &why.groups[..] else { panic!("{why:?}") };
    assert_eq!((group.jobs, group.first, &group.users[..]), (2, 2, &["bob".into(), "cy".into()][..]));
    assert_eq!(group.ruled_out, [("too few CPUs free".to_string(), 1)]);
    assert_eq!(group.in_the_way.iter().map(|blocker| blocker.id).collect::<Vec<_>>(), [1]);
}

#[test]
fn explaining_an_idle_fleet_costs_the_same_with_more_pending_jobs() {
    let explain = |equal: usize, distinct: u64| {
        let mut cluster = fleet(1);
        cluster.call_together("ada", vec![acquire(with_cpus(8)); 1 + equal]);
        let unequal = |n| acquire(Request { time_limit: Some(Span::secs(60 + n)), ..with_cpus(7) });
        cluster.call_together("bob", (0..distinct).map(unequal).collect());
        let before = cluster.leader.planner().probes();
        let why = why(&mut cluster);
        assert_eq!(why.groups.iter().map(|group| group.jobs).collect::<Vec<_>>(), [equal as u64, 127]);
        assert_eq!(why.unexamined, distinct - 127);
        cluster.leader.planner().probes() - before
    };
    assert_eq!(explain(200, 200), explain(4_000, 2_000));
}

#[test]
fn a_sample_of_a_large_fleets_idle_nodes_is_examined() {
    let mut cluster = fleet(1_100);
    cluster.call_together("ada", vec![acquire(with_cpus(8)); 1_101]);
    let why = why(&mut cluster);
    assert_eq!((why.idle_nodes, why.idle_nodes_examined), (1_100, 367));
    assert_eq!(why.groups[0].ruled_out, [("too few CPUs free".to_string(), 367)]);
}
