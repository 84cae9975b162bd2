//! The library's streams, and the coordinator's own checks of a client that skips the command line's.

use futures_util::StreamExt;
use gpulease::api::broker_client::BrokerClient;
use gpulease::api::stream_hello::Side;
use gpulease::api::{JobPart, OpenStreamRequest, StreamHello, StreamTarget, StreamWelcome};
use gpulease::config::tls;
use gpulease::model::limits;
use gpulease::wire::streams::{receive, send};
use gpulease::{ClientConfig, RefusalKind};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, sink};

use super::{Site, noise};
use crate::harness::{Cluster, is_alive, until};

async fn running_job(site: &Site) -> JobPart {
    let id = site.start("--env GIVEN=x", &["sleep", "1000"]);
    JobPart::of(&site.client("user.toml").lease(id).await.unwrap(), 0)
}

#[tokio::test]
async fn a_command_has_its_input_output_and_exit_code_and_is_hung_up_with_its_stream() {
    let site = Site::new(Cluster::single("1xT4"));
    let (client, part) = (site.client("user.toml"), running_job(&site).await);
    let shell = |script: &str| client.open_stream(part, StreamTarget::command(["sh", "-c", script]));

    let (input, mut output, mut stderr) = (noise(3 << 20), Vec::new(), Vec::new());
    let stream = shell("cat; echo $GIVEN $(id -un) > /dev/stderr; exit 3").await.unwrap();
    assert_eq!(stream.copy(&input[..], &mut output, &mut stderr).await.unwrap(), 3);
    assert!(output == input);
    assert_eq!(String::from_utf8(stderr).unwrap(), format!("x {}\n", site.account.name));

    // Output is not lost for input that nobody reads.
    let mut output = Vec::new();
    let stream = shell("head -c 1000000 /dev/zero").await.unwrap();
    assert_eq!(stream.copy(tokio::io::repeat(1), &mut output, sink()).await.unwrap(), 0);
    assert_eq!(output.len(), 1_000_000);

    let missing = client.open_stream(part, StreamTarget::command(["no-such-command"])).await.unwrap();
    assert!(missing.copy(&[][..], sink(), sink()).await.unwrap_err().to_string().contains("was not found"));

    let stream = shell("sleep 1000 & echo $! > child; wait").await.unwrap();
    let child = site.cluster.pid_in("child");
    drop(stream);
    until("it is hung up", || !is_alive(child));

    let mut open = Vec::new();
    let refusal = loop {
        match shell("cat").await {
            Ok(stream) => open.push(stream),
            Err(refusal) => break refusal,
        }
    };
    assert!((31..=32).contains(&open.len()) && refusal.to_string().contains("the limit"), "{refusal}");
}

async fn greet(config: &ClientConfig, side: Side) -> (impl AsyncRead + Unpin + use<>, StreamWelcome) {
    let mut connection =
        tls::connect_stream(&config.endpoints[0], &config.ca, tls::COORDINATOR_NAME).await.unwrap();
    let mut hello = StreamHello::default();
    (hello.token, hello.side) = (config.token.clone(), Some(side));
    send(&mut connection, &hello).await.unwrap();
    let welcome = receive(&mut connection).await.unwrap();
    (connection, welcome)
}

#[tokio::test]
async fn the_coordinator_refuses_other_users_and_bounds_each_users_streams() {
    gpulease::config::files::allow_many();
    let site = Site::new(Cluster::single("1xT4"));
    let part = running_job(&site).await;
    let [user, other] =
        ["user.toml", "other.toml"].map(|name| ClientConfig::load(site.cluster.file(name)).unwrap());
    let (touch, admin) = (StreamTarget::command(["touch", "entered"]), site.cluster.config());

    let refused = site.client("other.toml").open_stream(part, touch.clone()).await.err().unwrap();
    assert_eq!(refused.refusal(), Some(RefusalKind::Forbidden));
    let (_, welcome) = greet(&other, Side::Pairing("guess".into())).await;
    assert_eq!(welcome.refusal_kind(), "not_found");

    // A ticket lets in neither another user, nor another token that could have had its own.
    let (mut waiting, welcome) = greet(&user, Side::Part(part)).await;
    let channel = tls::user_endpoint(&user.endpoints[0], &user.ca).unwrap().connect_lazy();
    let open = async |config: &ClientConfig, target: &StreamTarget| {
        let mut call = tonic::Request::new(OpenStreamRequest::default());
        let asked = call.get_mut();
        (asked.part, asked.ticket, asked.target) = (Some(part), welcome.ticket.clone(), Some(target.clone()));
        call.metadata_mut().insert("authorization", format!("Bearer {}", config.token).parse().unwrap());
        BrokerClient::new(channel.clone()).open_stream(call).await.map(drop).map_err(|status| status.code())
    };
    assert_eq!(open(&other, &touch).await, Err(tonic::Code::PermissionDenied));
    assert_eq!(open(&user, &StreamTarget::port(0)).await, Err(tonic::Code::InvalidArgument));
    open(&admin, &touch).await.unwrap();
    // It is still good for its owner, and only once.
    open(&user, &StreamTarget::command(["echo", "first"])).await.unwrap();
    open(&user, &touch).await.unwrap();
    let mut seen = Vec::new();
    while !seen.ends_with(b"first\n") {
        seen.push(waiting.read_u8().await.unwrap());
    }
    assert!(!site.cluster.file("entered").exists());

    let mut huge = tls::connect_stream(&user.endpoints[0], &user.ca, tls::COORDINATOR_NAME).await.unwrap();
    huge.write_all(&[0xff; 4]).await.and(huge.flush().await).unwrap();
    assert!(huge.read_u8().await.is_err());

    // One is open already. A few at a time, since tickets last only 20 s.
    let greetings = futures_util::stream::iter(0..limits::STREAMS_PER_COORDINATOR + 8);
    let greetings = greetings.map(|_| greet(&user, Side::Part(part)));
    let all: Vec<_> = greetings.buffered(16).collect().await;
    assert!(all.iter().any(|(_, welcome)| welcome.refusal_kind() == "no_room"));
    assert_eq!(greet(&admin, Side::Part(part)).await.1.problem, None);
}
