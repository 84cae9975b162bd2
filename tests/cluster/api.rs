//! The gRPC API as a program in another language would use it.

use gpulease::api::broker_client::BrokerClient;
use gpulease::api::{self, AcquireRequest, Request};
use gpulease::config::tls;
use nix::sys::signal::Signal;
use tonic::Code;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1 as reflection;

use crate::harness::{Cluster, PATIENCE};

pub fn channel(cluster: &Cluster) -> Channel {
    let config = cluster.config();
    tls::user_endpoint(&config.endpoints[0], &config.ca).unwrap().connect_lazy()
}

fn signed<T>(cluster: &Cluster, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request
        .metadata_mut()
        .insert("authorization", format!("Bearer {}", cluster.config().token).parse().unwrap());
    request
}

#[tokio::test]
async fn bad_and_oversized_messages_are_refused_before_the_log() {
    let cluster = Cluster::single("1xT4");
    let (mut broker, before) = (BrokerClient::new(channel(&cluster)), cluster.json("status"));
    let mut overflowing = Request::default();
    overflowing.gpu_memory_mib = Some(u64::MAX);
    let cases = [
        (Request::default().with_gpus(f64::NAN), Code::InvalidArgument, "gpus"),
        (overflowing, Code::InvalidArgument, "gpu-memory"),
        (Request::default().with_name("a\nb"), Code::InvalidArgument, "name"),
        (Request::default().with_name("x".repeat(2 << 20)), Code::OutOfRange, "1048576"),
    ];
    for (request, code, expected) in cases {
        let call = AcquireRequest::from(request).with_request_id("key");
        let status = broker.acquire(signed(&cluster, call)).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(expected), "{status}");
    }
    let mut many = api::AcquireManyRequest::default();
    many.requests = vec![AcquireRequest::default(); 257];
    assert_eq!(broker.acquire_many(signed(&cluster, many)).await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(cluster.json("status")["coordinators"][0]["digest"], before["coordinators"][0]["digest"]);
}

#[tokio::test]
async fn lists_come_in_pages_with_each_item_once() {
    let cluster = Cluster::single("8xT4");
    let calls = (0..7).map(|_| Request::default().with_ttl(PATIENCE).without_waiting());
    cluster.client().submit_many(calls).await.unwrap();
    let (mut broker, mut call, mut pages) =
        (BrokerClient::new(channel(&cluster)), api::ListLeasesRequest::default(), vec![]);
    call.page.get_or_insert_default().size = 3;
    loop {
        let page = broker.list_leases(signed(&cluster, call.clone())).await.unwrap().into_inner();
        pages.push(page.leases.iter().map(|lease| lease.id).collect::<Vec<_>>());
        if page.next_page.is_empty() {
            break;
        }
        call.page.get_or_insert_default().token = page.next_page;
        // A lease that goes between two pages shifts nothing.
        cluster.json("release 1");
    }
    assert_eq!(pages, [vec![1, 2, 3], vec![4, 5, 6], vec![7]]);
}

#[tokio::test]
async fn reflection_lists_the_api_and_health_follows_the_quorum() {
    let cluster = Cluster::new("");
    let ask = reflection::ServerReflectionRequest {
        host: String::new(),
        message_request: Some(reflection::server_reflection_request::MessageRequest::ListServices(
            String::new(),
        )),
    };
    let mut reflector = reflection::server_reflection_client::ServerReflectionClient::new(channel(&cluster));
    let mut answers = reflector.server_reflection_info(tokio_stream::iter([ask])).await.unwrap().into_inner();
    assert!(format!("{:?}", answers.message().await.unwrap()).contains("gpulease.v1.Broker"));

    let mut health = HealthClient::new(channel(&cluster));
    let mut reaches = async |wanted: ServingStatus| {
        let mut changes = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        let reached = async { while changes.message().await.unwrap().unwrap().status() != wanted {} };
        tokio::time::timeout(PATIENCE, reached).await.unwrap_or_else(|_| panic!("never {wanted:?}"));
    };
    reaches(ServingStatus::Serving).await;
    [2, 3].into_iter().for_each(|id| cluster.signal(id, Signal::SIGSTOP));
    reaches(ServingStatus::NotServing).await;
    [2, 3].into_iter().for_each(|id| cluster.signal(id, Signal::SIGCONT));
    reaches(ServingStatus::Serving).await;
}
