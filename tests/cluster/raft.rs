//! Faults inside Raft itself, which no signal or proxy can bring about.

use std::path::Path;
use std::sync::Arc;

use gpulease::Client;
use gpulease::api::Request;
use gpulease::config::{CoordinatorConfig, tls};
use gpulease::local::{self, Port};
use gpulease::raft::pb::peer_client::PeerClient;
use gpulease::raft::{Member, pb};
use tokio::runtime::Runtime;

use crate::harness::{Cluster, PATIENCE, eventually, is_alive, until};

#[test]
fn a_coordinator_whose_raft_task_dies_exits() {
    let cluster = Cluster::single("1xH100");
    let (state, pid) = (cluster.json("status")["coordinators"][0].clone(), cluster.pid(1));
    let (term, index) = (state["term"].as_u64().unwrap(), state["applied_index"].as_u64().unwrap());
    // A later leader commits an entry that this build cannot apply.
    let unreadable = pb::LogId { term: term + 1, node: 2, index: index + 1 };
    let append = pb::AppendRequest {
        vote: Some(pb::Vote { term: term + 1, node: 2, committed: true }),
        previous: Some(pb::LogId { term, node: 1, index }),
        entries: vec![pb::Entry {
            id: Some(unreadable),
            payload: Some(pb::entry::Payload::Proposal(vec![u8::MAX].into())),
        }],
        committed: Some(unreadable),
    };
    let (ca, own) = CoordinatorConfig::load_certs(&local::coordinator_dir(&cluster.dir(), 1)).unwrap();
    Runtime::new().unwrap().block_on(async {
        let channel =
            tls::peer_endpoint(&cluster.config().endpoints[0], &ca, &own, &tls::member_name(1)).unwrap();
        let mut peer = PeerClient::new(channel.connect().await.unwrap());
        if let Ok(answers) = peer.append(tokio_stream::once(append)).await {
            let _may_be_cut_off = answers.into_inner().message().await;
        }
    });
    until("it has exited", || !is_alive(pid));
    until("it has said why", || cluster.up().stderr().contains("Raft has stopped"));
    assert!(cluster.up().stderr().contains("upgrade gpulease"), "{}", cluster.up().stderr());
}

/// A coordinator in this process. Dropping its runtime closes its sockets, as a crash does.
fn coordinator(dir: &Path) -> (Runtime, Arc<Member>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let started = runtime.block_on(gpulease::server::start(dir, gpulease::model::FORMAT)).unwrap();
    let member = started.member();
    runtime.spawn(started.run());
    (runtime, member)
}

#[test]
fn writes_go_on_when_the_target_of_a_leader_transfer_dies() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), Runtime::new().unwrap());
    let ports = [(); 3].map(|()| Port::reserve(0).unwrap());
    let config = local::create(dir.path(), &ports.each_ref().map(Port::number)).unwrap();
    let mut all: Vec<_> =
        (1..=3).map(|id| Some(coordinator(&local::coordinator_dir(dir.path(), id)))).collect();
    let client = runtime.block_on(async { Client::new(&config) }).unwrap().with_timeout(PATIENCE);
    let node = gpulease::input::simulated_node("n", "2xH100").unwrap();
    runtime.block_on(client.import_nodes(&[node], false)).unwrap();
    let acquire = || runtime.block_on(client.submit(Request::default().with_ttl(10 * PATIENCE))).unwrap();
    let before = acquire();

    let leader = eventually("there is a leader", || runtime.block_on(client.status()).ok()?.leader);
    let target = leader % 3 + 1;
    drop(all[target as usize - 1].take());
    let (_, member) = all[leader as usize - 1].as_ref().unwrap();
    runtime.block_on(member.raft.trigger().transfer_leader(target)).unwrap();

    assert_eq!(acquire().token(), before.token() + 1);
    assert!(runtime.block_on(client.check(before.id, before.token())).unwrap().valid);
}
