//! The Rust client.

use std::time::{Duration, Instant};

use gpulease::api::{LeaseStatus, Outcome, Request};
use gpulease::{Client, RefusalKind};
use nix::sys::signal::Signal;
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Cluster, PATIENCE};

/// Short, yet long enough to outlast a busy machine.
const TERM: Duration = Duration::from_secs(5);

async fn within_patience<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("gave up waiting")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_held_lease_outlives_its_ttl_and_a_leader() {
    let cluster = Cluster::new("--simulate 2xT4");
    let client = cluster.client();
    let held = client.hold(Request::default().with_ttl(TERM)).await.unwrap();
    // When this one has expired, so would the first have without its renewals.
    let witness = client.submit(Request::default().with_ttl(TERM)).await.unwrap();
    cluster.signal(cluster.leader(), Signal::SIGKILL);
    assert_eq!(cluster.await_status(witness.id, "ended")["outcome"], "expired");
    assert!(!held.time_left().is_zero());
    assert!(client.check(held.lease().id, held.token()).await.unwrap().valid);
    drop(held);
    assert_eq!(cluster.await_status(1, "ended")["outcome"], "released");
}

#[tokio::test]
async fn a_victim_hears_its_notice_and_the_claimant_starts_when_it_releases() {
    let cluster = Cluster::single("1xT4");
    // No renewal is due during the test, so only the long poll can bring the notice.
    let (client, long) = (cluster.client(), Duration::from_secs(600));
    let victim = client.hold(Request::default().with_ttl(long).with_grace(long)).await.unwrap();
    let refused = client.submit(Request::default().with_priority(1).without_waiting()).await.unwrap_err();
    assert_eq!(refused.refusal(), Some(RefusalKind::NoRoom));
    let checkpoint = async {
        let notice = victim.notice().await;
        assert_eq!(notice.reason, "preempted by lease 2");
        assert!(notice.time_left() > long - 2 * PATIENCE && notice.time_left() < long);
        assert_eq!(client.lease(2).await.unwrap().status(), LeaseStatus::Queued);
        victim.release().await.unwrap();
    };
    let claim = client.hold(Request::default().with_priority(1).with_ttl(long));
    let (claimant, ()) = within_patience(async { tokio::join!(claim, checkpoint) }).await;
    let claimant = claimant.unwrap();
    assert_eq!(claimant.token(), 2);

    client.force_release(2, None).await.unwrap();
    assert_eq!(within_patience(claimant.lost()).await, "lease 2 has ended: released");
}

#[tokio::test]
async fn a_request_counts_in_the_queue_and_class_that_it_names() {
    let cluster = Cluster::single("1xT4");
    cluster.set_policy("[queues.vision]");
    let request = Request::default().with_queue("vision").with_class("best-effort");
    let shown = cluster.json(&format!("show {}", cluster.client().submit(request).await.unwrap().id));
    assert_eq!((&shown["queue"], &shown["class"]), (&"vision".into(), &"best-effort".into()));
}

/// A way to the cluster that is gone once the task is aborted.
async fn through_proxy(cluster: &Cluster) -> (Client, tokio::task::JoinHandle<()>) {
    let (listener, mut config) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), cluster.config());
    let target = std::mem::replace(&mut config.endpoints[0], listener.local_addr().unwrap().to_string());
    let proxy = tokio::spawn(async move {
        let mut links = tokio::task::JoinSet::new();
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(&target).await.unwrap();
            links.spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    (Client::new(&config).unwrap(), proxy)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_that_is_cut_off_has_stopped_before_another_is_granted() {
    // First its TTL runs out; then it is evicted without hearing the notice.
    for (ttl, priority, outcome) in [(TERM, 0, Outcome::Expired), (PATIENCE, 1, Outcome::Preempted)] {
        let cluster = Cluster::single("1xT4");
        let ((cut_off, proxy), client) = (through_proxy(&cluster).await, cluster.client());
        let held = cut_off.hold(Request::default().with_ttl(ttl).with_grace(TERM)).await.unwrap();
        proxy.abort();
        assert!(proxy.await.unwrap_err().is_cancelled());
        let may_use_until = Instant::now() + held.time_left();
        let next = within_patience(client.hold(Request::default().with_priority(priority))).await.unwrap();
        assert!(held.time_left().is_zero() && may_use_until < Instant::now());
        assert_eq!(within_patience(held.lost()).await, "it could not be renewed in time");
        assert_eq!((client.lease(1).await.unwrap().outcome(), next.token()), (outcome, 2));
    }
}
