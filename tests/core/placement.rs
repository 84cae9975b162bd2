//! Which nodes a request gets, of those that have room.

use std::collections::{BTreeMap, BTreeSet};

use gpulease::leader::Call;
use gpulease::model::{
    Ask, GpuNeed, Mib, MilliCpus, Name, Node, Policy, Ppm, Refusal, RefusalKind, Request, Shape, Slice,
};

use crate::cluster::{Cluster, acquire, import, lease_in, node, request};

fn fleet(nodes: impl IntoIterator<Item = Node>) -> Cluster {
    let (mut cluster, mut policy) = (Cluster::new(), Policy::default());
    // So that the policy keeps no request from room that is free.
    policy.sharing.cpus_per_gpu = Some(MilliCpus(0));
    cluster.call("admin", Call::SetPolicy(Box::new(policy))).unwrap();
    cluster.call("admin", import(nodes.into_iter().collect())).unwrap();
    cluster
}

fn shape(gpus: GpuNeed, cpus: u64) -> Shape {
    Shape { nodes: 1, gpus, cpus: MilliCpus(cpus * 1_000), ..Shape::default() }
}

fn share(percent: u64) -> GpuNeed {
    GpuNeed::Fraction(Ppm(percent * 10_000))
}

fn gang(nodes: u32, within: Option<&str>) -> Shape {
    Shape { nodes, within: within.map(Into::into), ..shape(GpuNeed::Whole(1), 0) }
}

fn at_once(shape: &Shape) -> Call {
    Call::Acquire(Ask { request: Request { shape: shape.clone(), ..request(1, 0) }, wait: false, key: None })
}

fn place(cluster: &mut Cluster, shape: &Shape) -> Result<Vec<Slice>, Refusal> {
    cluster.call("ada", at_once(shape)).map(|reply| lease_in(Ok(reply)).lease.slices().to_vec())
}

fn names(slices: &[Slice]) -> String {
    let names: BTreeSet<_> = slices.iter().map(|slice| &*slice.node).collect();
    names.into_iter().collect::<Vec<_>>().join(" ")
}

fn nodes_for(cluster: &mut Cluster, shape: &Shape) -> String {
    names(&place(cluster, shape).unwrap())
}

/// Asks for each of `shapes` so many times, and gives each back.
fn teach(cluster: &mut Cluster, times: usize, shapes: &[Shape]) {
    for shape in shapes.iter().cycle().take(times * shapes.len()) {
        let lease = lease_in(cluster.call("ada", at_once(shape))).lease.id;
        cluster.call("ada", Call::Release { lease, token: None, force: false }).unwrap();
    }
}

fn with_cpus(cpus: u64, node: Node) -> Node {
    Node { cpus: MilliCpus(cpus * 1_000), ..node }
}

#[test]
fn a_request_does_not_take_the_cpus_or_memory_that_another_gpu_needs() {
    let light = Shape { memory: Mib(100), ..shape(GpuNeed::Whole(1), 2) };
    let hungry = [shape(GpuNeed::Whole(1), 7), Shape { memory: Mib(1_000), ..light.clone() }];
    for hungry in hungry {
        let large = Node { memory: Mib(8_192), ..with_cpus(64, node("large", &["T4"; 4])) };
        let mut cluster = fleet([node("tight", &["T4"; 2]), large]);
        teach(&mut cluster, 4, std::slice::from_ref(&light));
        assert_eq!(nodes_for(&mut cluster, &hungry), "large");
        assert_eq!(nodes_for(&mut cluster, &light), "tight");
    }
}

#[test]
fn a_model_that_others_insist_on_is_left_to_them() {
    let mut cluster = fleet([node("a", &["H100"]), node("b", &["T4"; 2])]);
    let any = shape(GpuNeed::Whole(1), 0);
    teach(&mut cluster, 4, &[Shape { models: vec!["H100".into()], ..any.clone() }]);
    assert_eq!([(); 3].map(|()| nodes_for(&mut cluster, &any)), ["b", "b", "a"]);
}

#[test]
fn a_share_leaves_the_remainder_that_others_can_use() {
    let gpu_for_a_fifth = |usual: &[Shape]| {
        let mut cluster = fleet([node("n", &["T4"; 2])]);
        teach(&mut cluster, 100, usual);
        for percent in [60, 50] {
            place(&mut cluster, &shape(share(percent), 0)).unwrap();
        }
        place(&mut cluster, &shape(share(20), 0)).unwrap()[0].gpus[0].index
    };
    // 0.4 and 0.5 are left. The tighter is spoiled for shares of 0.3, and the other is not.
    assert_eq!([gpu_for_a_fifth(&[]), gpu_for_a_fifth(&[shape(share(30), 0)])], [0, 1]);
}

#[test]
fn whole_gpus_fill_one_node_before_the_next() {
    let mut cluster = fleet(["a", "b", "c"].map(|name| with_cpus(64, node(name, &["T4"; 8]))));
    let sizes = [1, 2, 1, 1, 2, 1, 4, 1, 2, 1, 8];
    let nodes = sizes.map(|gpus| nodes_for(&mut cluster, &shape(GpuNeed::Whole(gpus), 4 * u64::from(gpus))));
    assert_eq!(nodes.concat(), "aaaaaabbbbc");
}

fn any_shape(random: &mut fastrand::Rng) -> Shape {
    let gpus = match random.u8(..6) {
        0 => GpuNeed::None,
        1 => share(random.u64(1..100)),
        2 => GpuNeed::Memory(Mib(random.u64(1..=12))),
        _ => GpuNeed::Whole(random.u32(1..=3)),
    };
    Shape {
        cpus: MilliCpus(random.u64(1..4_000)),
        memory: Mib(random.u64(..400)),
        models: (random.u8(..5) == 0).then(|| "A10".into()).into_iter().collect(),
        ..shape(gpus, 0)
    }
}

#[test]
fn the_work_for_a_request_does_not_grow_with_a_fleet_of_unlike_nodes() {
    let most_probes = |nodes: u64| {
        let models = |n: u64| [if n.is_multiple_of(2) { "T4" } else { "A10" }; 3];
        let unlike = |n| Node { cpus: MilliCpus(8_000 + n), ..node(&format!("n{n}"), &models(n)) };
        let (mut cluster, mut random) = (fleet([node("first", &["T4"])]), fastrand::Rng::with_seed(1));
        cluster.audits = false;
        cluster.call("admin", import((0..nodes).map(unlike).collect())).unwrap();
        let probes = |_| {
            let before = cluster.leader.planner().probes();
            let _refused = place(&mut cluster, &any_shape(&mut random));
            cluster.leader.planner().probes() - before
        };
        (0..200).map(probes).max().unwrap()
    };
    let (small, large) = (most_probes(200), most_probes(2_000));
    assert!(small > 0 && large < 2 * small && large < 200, "{small} and {large}");
}

/// A node with one GPU. The first three letters of its name say where it stands.
fn located(name: &str) -> Node {
    let places = ["zone", "rack", "block"].into_iter().zip(1..name.len());
    Node {
        labels: places.map(|(key, end)| (key.into(), name[..end].into())).collect(),
        ..node(name, &["T4"])
    }
}

fn campus() -> Cluster {
    fleet("AAA1 AAA2 AAA3 AAB1 AAB2 ABA1 BAA1 BAB1 BAC1 BAD1 BBA1 BBA2 BBA3 BBB1 x".split(' ').map(located))
}

#[test]
fn a_gang_gets_the_smallest_domain_and_the_tightest_of_those() {
    let cases = [
        (2, "AAB1 AAB2"),
        (3, "AAA1 AAA2 AAA3"),
        (5, "AAA1 AAA2 AAA3 AAB1 AAB2"),
        (6, "AAA1 AAA2 AAA3 AAB1 AAB2 ABA1"),
        // No zone has ten: the larger whole, and the tightest block of the other for the rest.
        (10, "AAB1 AAB2 BAA1 BAB1 BAC1 BAD1 BBA1 BBA2 BBA3 BBB1"),
        (14, "AAA1 AAA2 AAA3 AAB1 AAB2 ABA1 BAA1 BAB1 BAC1 BAD1 BBA1 BBA2 BBA3 BBB1"),
    ];
    for (nodes, expected) in cases {
        assert_eq!(nodes_for(&mut campus(), &gang(nodes, None)), expected);
    }
    assert_eq!(nodes_for(&mut campus(), &gang(2, Some("zone"))), "AAB1 AAB2");
}

#[test]
fn within_is_one_domain_or_a_wait() {
    let mut cluster = campus();
    place(&mut cluster, &Shape { node: Some("AAA1".into()), ..gang(1, None) }).unwrap();
    assert_eq!(place(&mut cluster, &gang(5, Some("rack"))).unwrap_err().kind, RefusalKind::NoRoom);
    let waiter = cluster.call("ada", acquire(Request { shape: gang(5, Some("rack")), ..request(1, 0) }));
    cluster.call("ada", Call::Release { lease: 1, token: None, force: false }).unwrap();
    let waiter = cluster.replica.lease(lease_in(waiter).lease.id).unwrap();
    assert!(waiter.is_running());
    assert_eq!(names(waiter.slices()), "AAA1 AAA2 AAA3 AAB1 AAB2");
}

#[test]
fn a_within_that_no_domain_could_satisfy_is_refused() {
    let cases = [
        (gang(6, Some("rack")), "within one rack: the largest rack, AA, has only 5 nodes that could hold"),
        (gang(2, Some("row")), "none that is large enough has the label row"),
        (Shape { node: Some("x".into()), ..gang(1, Some("rack")) }, "has the label rack"),
    ];
    for (shape, expected) in cases {
        let refusal = place(&mut campus(), &shape).unwrap_err();
        assert!(refusal.kind == RefusalKind::NeverFits && refusal.message.contains(expected), "{refusal:?}");
    }
}

/// How many of `nodes` have each value of the label.
fn sizes<'a>(nodes: impl IntoIterator<Item = &'a Node>, key: &str) -> BTreeMap<&'a Name, usize> {
    let mut sizes = BTreeMap::new();
    nodes
        .into_iter()
        .filter_map(|node| node.labels.get(key))
        .for_each(|it| *sizes.entry(it).or_default() += 1);
    sizes
}

#[test]
fn whatever_fits_is_granted_and_in_the_smallest_domain_that_could_hold_it() {
    let (mut granted, mut refused) = (0, 0);
    for seed in 0..6 {
        let mut random = fastrand::Rng::with_seed(seed);
        let any_node = |n: usize| {
            let place: String = (0..random.usize(..6).min(3)).map(|_| random.char('A'..='B')).collect();
            let models: Vec<_> = (0..random.u8(..5)).map(|_| ["T4", "A10"][random.usize(..2)]).collect();
            Node { labels: located(&format!("{place}1")).labels, ..node(&format!("n{n}"), &models) }
        };
        let mut cluster = fleet((0..24).map(any_node));
        for step in 1..=200 {
            cluster.audits = step % 50 == 0;
            let within = ["block", "rack", "zone"].get(random.usize(..8)).map(|&key| key.into());
            let shape = Shape { nodes: random.u32(..6).max(1), within, ..any_shape(&mut random) };
            let (ledger, wanted) = (cluster.replica.clone(), shape.nodes as usize);
            let able = ledger.nodes("").filter(|it| ledger.free(it, None).can_fit(&it.node, &shape));
            let able: Vec<&Node> = able.map(|state| &*state.node).collect();
            let holds =
                |nodes: &[&Node], key: &str| sizes(nodes.to_vec(), key).values().any(|&n| n >= wanted);
            let fits = shape.within.as_ref().map_or(able.len() >= wanted, |key| holds(&able, key));

            let slices = place(&mut cluster, &shape).unwrap_or_default();
            assert_eq!(slices.len(), if fits { wanted } else { 0 }, "seed {seed}: {shape}");
            let chosen: Vec<_> = slices.iter().map(|it| &*ledger.node(&it.node).unwrap().node).collect();
            let smallest = ["block", "rack", "zone"].into_iter().find(|key| wanted > 1 && holds(&able, key));
            for key in shape.within.as_deref().into_iter().chain(smallest).filter(|_| fits) {
                assert!(holds(&chosen, key), "seed {seed}: {shape} is not in one {key}");
            }
            *(if fits { &mut granted } else { &mut refused }) += 1;
            let live: Vec<_> = ledger.leases(0, false).map(|lease| lease.id).collect();
            if let Some(lease) = random.choice(live).filter(|_| random.bool()) {
                cluster.call("ada", Call::Release { lease, token: None, force: false }).unwrap();
            }
        }
    }
    assert!(granted > 200 && refused > 200, "{granted} granted and {refused} refused");
}

#[test]
fn a_node_that_was_stored_without_labels_still_decodes() {
    let (node, mut stored) = (node("n", &["T4"]), minicbor::Encoder::new(Vec::new()));
    let fields = stored.array(5).unwrap().encode(&node.name).unwrap().encode(node.cpus).unwrap();
    fields.encode(node.memory).unwrap().encode(&node.gpus).unwrap().bool(true).unwrap();
    assert_eq!(minicbor::decode::<Node>(stored.writer()).unwrap(), node);
}
