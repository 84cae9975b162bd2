//! Calls that travel together, and more of them than the leader lets in.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use gpulease::api::broker_client::BrokerClient;
use gpulease::api::bundled_call::Call;
use gpulease::api::{self, Request};
use gpulease::config::tls;
use gpulease::model::limits;
use gpulease::{Client, Error, RefusalKind};
use nix::sys::signal::Signal;
use prost::Message;
use tonic::Code;

use crate::api::channel;
use crate::harness::{Cluster, PATIENCE, until};
use crate::raw;

async fn bundle(
    cluster: &Cluster,
    token: &str,
    calls: Vec<Option<Call>>,
) -> tonic::Result<Vec<api::BundledAnswer>> {
    let mut request = api::BundleRequest::default();
    request.calls.resize_with(calls.len(), Default::default);
    request.calls.iter_mut().zip(calls).for_each(|(place, call)| place.call = call);
    let answer =
        raw::call(&channel(cluster), "/gpulease.v1.Broker/Bundle", Some(token), request.encode_to_vec())
            .await?;
    Ok(api::BundleResponse::decode(answer.as_slice()).unwrap().answers)
}

fn acquire(gpus: f64) -> Option<Call> {
    Some(Call::Acquire(Request::default().with_gpus(gpus).with_ttl(PATIENCE).without_waiting()))
}

#[tokio::test]
async fn each_call_in_a_bundle_is_answered_and_checked_as_it_would_be_alone() {
    let cluster = Cluster::single("2xT4");
    cluster.json("acquire --ttl 10m");
    let ada = cluster.json("token create --user ada")["token"].as_str().unwrap().to_string();
    let (mut renew, mut release) = (api::RenewRequest::default(), api::ReleaseRequest::default());
    (renew.id, release.id) = (1, 1);
    let calls = vec![
        acquire(1.0),
        acquire(9.0),
        acquire(f64::NAN),
        Some(Call::Renew(renew)),
        Some(Call::Release(release)),
        None,
    ];
    let answers = bundle(&cluster, &ada, calls).await.unwrap();
    assert_eq!(answers[0].lease.as_ref().unwrap().user, "ada");
    let kinds: Vec<_> =
        answers[1..].iter().map(|answer| answer.refusal.as_ref().unwrap().kind.as_str()).collect();
    assert_eq!(kinds, ["never_fits", "invalid", "forbidden", "forbidden", "invalid"]);
    cluster.run("check 1 --token 1").exits(0);
    for count in [0, limits::REQUESTS_PER_CALL + 1] {
        assert_eq!(
            bundle(&cluster, &ada, vec![acquire(1.0); count]).await.unwrap_err().code(),
            Code::InvalidArgument
        );
    }
}

#[tokio::test]
async fn calls_made_at_one_moment_share_messages_and_each_gets_its_own_answer() {
    let cluster = Cluster::single("64xT4");
    let client = cluster.client();
    let ask =
        |number: usize| client.submit(Request::default().with_name(number.to_string()).without_waiting());
    let (mut gpus, mut refused) = (BTreeSet::new(), 0);
    for (number, answer) in join_all((0..300).map(ask)).await.into_iter().enumerate() {
        match answer {
            Ok(lease) => {
                assert_eq!(lease.request.as_ref().unwrap().name(), number.to_string());
                gpus.extend(lease.devices().map(|(_, device)| device.index));
            }
            Err(Error::Refused(refusal)) if refusal.kind == RefusalKind::NoRoom => refused += 1,
            Err(error) => panic!("{error}"),
        }
    }
    assert_eq!((gpus.len(), refused), (64, 236));
    let config = cluster.config();
    let metrics = raw::get(&config, 0, "/metrics", Some(&config.token)).1;
    assert!(metrics.contains("\"Bundle\""));
    assert!(metrics.contains("answers_total{result=\"refused\"} 236\n"), "{metrics}");
}

#[tokio::test]
async fn an_open_stream_follows_the_lead_through_one_address_and_ends_with_its_token() {
    let cluster = Cluster::new("--no-agent --simulate 8xT4");
    let (mut config, leader) = (cluster.config(), cluster.leader());
    let token = cluster.json("token create --user ada");
    config.token = token["token"].as_str().unwrap().into();
    config.endpoints = vec![config.endpoints[leader as usize - 1].clone()];
    let client = Client::new(&config).unwrap().with_timeout(PATIENCE);
    let lease = client.submit(Request::default().with_ttl(PATIENCE * 10)).await.unwrap();
    client.renew(lease.id, lease.token).await.unwrap();

    until("the lead has moved", || cluster.run(&format!("cluster transfer {}", leader % 3 + 1)).code == 0);
    client.renew(lease.id, lease.token).await.unwrap();

    cluster.run(&format!("token revoke {}", token["id"].as_str().unwrap())).exits(0);
    let refused = client.renew(lease.id, lease.token).await;
    assert!(
        matches!(&refused, Err(Error::Refused(it)) if it.kind == RefusalKind::Unauthenticated),
        "{refused:?}"
    );
}

#[tokio::test]
async fn a_stream_through_a_follower_ends_when_the_leader_stalls_and_a_bad_bundle_ends_one_last() {
    let cluster = Cluster::new("--no-agent --simulate 8xT4");
    let (config, leader) = (cluster.config(), cluster.leader());
    let follower =
        tls::user_endpoint(&config.endpoints[leader as usize % 3], &config.ca).unwrap().connect_lazy();
    let open = async |sizes: &[usize]| {
        let bundles = sizes.iter().map(|&size| {
            let (mut bundle, mut call) = (api::StreamedBundle::default(), api::BundledCall::default());
            call.call = acquire(1.0);
            bundle.calls = vec![call; size];
            bundle
        });
        let mut request = tonic::Request::new(stream::iter(Vec::from_iter(bundles)).chain(stream::pending()));
        request.metadata_mut().insert("authorization", format!("Bearer {}", config.token).parse().unwrap());
        let mut answers =
            BrokerClient::new(follower.clone()).stream_bundles(request).await.unwrap().into_inner();
        assert!(answers.message().await.unwrap().unwrap().answers[0].lease.is_some());
        answers
    };
    cluster.await_agreement();
    assert_eq!(open(&[1, 0]).await.message().await.unwrap_err().code(), Code::InvalidArgument);

    let mut answers = open(&[1]).await;
    cluster.signal(leader, Signal::SIGSTOP);
    let end = answers.message().await;
    cluster.signal(leader, Signal::SIGCONT);
    // The follower's connection to the leader would time out too, but seconds later and with a reset.
    assert!(end.as_ref().err().is_none_or(|status| !status.message().contains("h2")), "{end:?}");
}

#[test]
fn a_client_outlives_another_runtime_that_has_used_it() {
    let (cluster, home) = (Cluster::single("2xT4"), tokio::runtime::Runtime::new().unwrap());
    let client = home.block_on(async { cluster.client() });
    let brief = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    assert!(brief.block_on(async { client.submit(Request::default()).now_or_never() }).is_none());
    drop(brief);
    assert!(home.block_on(client.submit(Request::default())).unwrap().token.is_some());
}

#[tokio::test]
async fn a_flood_is_turned_away_with_a_time_to_retry_and_the_client_gets_all_of_it_through() {
    let cluster = Cluster::new("--no-agent --simulate 1xT4");
    let (config, leader) = (cluster.config(), cluster.leader());
    let client = cluster.client().with_timeout(PATIENCE * 3);
    let held = client.submit(Request::default().with_ttl(PATIENCE * 10)).await.unwrap();
    // Without followers nothing is answered, so the backlog fills however fast the leader is.
    let followers = || (1..=3).filter(|&id| id != leader);
    let calls = (0..3 * limits::BACKLOG).map(|_| client.submit(Request::default().without_waiting()));
    let turned_away = async {
        let count = |text: &str| text.strip_prefix("gpulease_overloaded_calls_total ")?.parse::<u64>().ok();
        loop {
            let config = config.clone();
            let scrape = move || raw::get(&config, leader as usize - 1, "/metrics", Some(&config.token)).1;
            if tokio::task::spawn_blocking(scrape).await.unwrap().lines().find_map(count) > Some(0) {
                break followers().for_each(|id| cluster.signal(id, Signal::SIGCONT));
            }
        }
    };
    followers().for_each(|id| cluster.signal(id, Signal::SIGSTOP));
    let (answers, turned_away) = tokio::join!(join_all(calls), tokio::time::timeout(PATIENCE, turned_away));
    turned_away.expect("no call was turned away");
    assert!(answers.iter().all(|it| matches!(it, Err(Error::Refused(it)) if it.kind == RefusalKind::NoRoom)));
    assert!(client.check(held.id, held.token()).await.unwrap().valid);
}
