//! Calls of any kind, below the client library: gRPC as bytes, and plain HTTP.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use gpulease::config::tls;
use gpulease::wire::Verbatim;
use gpulease::{ClientConfig, api};
use prost::Message;
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use tokio_rustls::rustls;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use crate::harness::PATIENCE;

/// The first message of the answer.
pub async fn call(
    channel: &Channel,
    path: &str,
    token: Option<&str>,
    message: Vec<u8>,
) -> Result<Vec<u8>, Status> {
    let (mut client, mut request) = (tonic::client::Grpc::new(channel.clone()), Request::new(message));
    token.into_iter().for_each(|token| {
        drop(request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap()))
    });
    client.ready().await.unwrap();
    let mut answer = client.server_streaming(request, path.parse().unwrap(), Verbatim).await?.into_inner();
    Ok(answer.message().await?.unwrap_or_default())
}

/// Sends the first coordinator a report from the agent of `node`, which `fill` completes.
pub fn report(config: &ClientConfig, node: &str, fill: impl FnOnce(&mut api::ReportRequest)) -> Code {
    let mut report = api::ReportRequest::default();
    (report.node, report.agent, report.run, report.ttl_ms) = (node.into(), 1, 1, 600_000);
    fill(&mut report);
    let answer = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let channel = tls::user_endpoint(&config.endpoints[0], &config.ca).unwrap().connect_lazy();
        call(&channel, "/gpulease.v1.Agents/Report", Some(&config.token), report.encode_to_vec()).await
    });
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

pub fn get(config: &ClientConfig, at: usize, path: &str, token: Option<&str>) -> (u16, String) {
    send(config, at, &format!("GET {path}"), token, "")
}

/// The status and the body, by HTTP/1.0 from the coordinator at this place in the config.
pub fn send(config: &ClientConfig, at: usize, line: &str, token: Option<&str>, body: &str) -> (u16, String) {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(config.ca.as_bytes()).unwrap()).unwrap();
    let builder =
        rustls::ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions();
    let settings = Arc::new(builder.unwrap().with_root_certificates(roots).with_no_client_auth());
    let connection =
        rustls::ClientConnection::new(settings, tls::COORDINATOR_NAME.try_into().unwrap()).unwrap();
    let socket = TcpStream::connect(&config.endpoints[at]).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let (mut stream, mut answer) = (rustls::StreamOwned::new(connection, socket), String::new());
    let header = token.map(|token| format!("Authorization: Bearer {token}\r\n")).unwrap_or_default();
    stream
        .write_all(
            format!("{line} HTTP/1.0\r\n{header}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
        )
        .unwrap();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
}
