//! Posts events to the addresses in the leader's config: in order, and each at least once.
//!
//! How far each webhook has got is in the ledger, so the next leader goes on from there.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use ring::hmac;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, ServerName};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::config::{Webhook, tls};
use crate::leader::Call;
use crate::metrics::METRICS;
use crate::server::{Coordinator, Route};
use crate::wire;

/// A webhook that lists no events gets these too. They are no part of its id, under which its place is stored.
const ADDED_EVENTS: [&str; 3] = ["quiet", "hung", "slow_node"];
const EVENTS_PER_POST: usize = 100;
/// Events gather for this long, so that a busy cluster makes few posts.
const GATHER: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// A webhook that has had nothing to hear for so many events has its place noted all the same.
const UNNOTED_EVENTS: u64 = 10_000;

type Sent = Result<(), Box<dyn Error + Send + Sync>>;

pub struct Hook {
    /// The same on every coordinator that lists it.
    id: u64,
    uri: Uri,
    kinds: Vec<&'static str>,
    key: Option<hmac::Key>,
    tls: Option<TlsConnector>,
}

fn connector(ca: Option<&Path>) -> Result<TlsConnector, Box<dyn Error>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca {
        Some(file) => CertificateDer::pem_file_iter(file)?.collect::<Result<Vec<_>, _>>()?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err("there is no certificate to trust".into());
    }
    let config =
        ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
}

async fn exchange(stream: impl AsyncRead + AsyncWrite + Unpin, request: Request<Full<Bytes>>) -> Sent {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let status = tokio::select! {
        response = sender.send_request(request) => response?.status(),
        never = async { drop(connection.await); std::future::pending::<Infallible>().await } => match never {},
    };
    // A redirect is a failure too: it names an address that no admin has listed.
    if status.is_success() { Ok(()) } else { Err(format!("it answers {status}").into()) }
}

impl Hook {
    pub fn new(config: &Webhook, dir: &Path) -> io::Result<Hook> {
        let (uri, mut kinds) =
            config.uri().and_then(|uri| Ok((uri, config.kinds()?))).map_err(io::Error::other)?;
        let ca = config.ca.as_ref().map(|ca| dir.join(ca));
        let tls = (uri.scheme_str() == Some("https")).then(|| connector(ca.as_deref())).transpose().map_err(
            |error| {
                io::Error::other(format!(
                    "the webhook at {}: {error}; give it a PEM file as ca",
                    uri.host().unwrap_or_default()
                ))
            },
        )?;
        let id = u64::from_be_bytes(
            *wire::hash_secret(&format!("{uri} {kinds:?}")).0.first_chunk().expect("it has 32"),
        );
        kinds.extend(ADDED_EVENTS.into_iter().filter(|_| config.events.is_none()));
        let key = config.secret.as_ref().map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()));
        Ok(Hook { id, uri, kinds, key, tls })
    }

    /// Its path may be a secret.
    fn host(&self) -> &str {
        self.uri.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub(super) async fn post(&self, body: String) -> Sent {
        let mut request = Request::post(self.uri.path_and_query().map_or("/", |it| it.as_str()))
            .header("host", self.uri.authority().map_or("", |it| it.as_str()))
            .header("content-type", "application/json")
            .header("user-agent", concat!("gpulease/", env!("CARGO_PKG_VERSION")));
        if let Some(key) = &self.key {
            request = request.header(
                "gpulease-signature",
                format!("sha256={}", hex::encode(hmac::sign(key, body.as_bytes()))),
            );
        }
        let port = self.uri.port_u16().unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let (request, stream) = (request.body(body.into())?, TcpStream::connect((self.host(), port)).await?);
        match &self.tls {
            Some(tls) => {
                exchange(tls.connect(ServerName::try_from(self.host().to_owned())?, stream).await?, request)
                    .await
            }
            None => exchange(stream, request).await,
        }
    }
}

impl Coordinator {
    pub(crate) async fn feed(self, hook: Hook) {
        let mut routes = self.route.clone();
        while routes.wait_for(|route| *route == Route::Here).await.is_ok() {
            tokio::select! {
                never = self.deliver(&hook) => match never {},
                _ = routes.changed() => {}
            }
        }
    }

    async fn deliver(&self, hook: &Hook) -> Infallible {
        let (replica, mut pause) = (&self.member.replica, GATHER);
        let (mut noted, present) = replica.peek(|it| (it.ledger.delivered(hook.id), it.last_event));
        let (mut after, mut changes) = (noted.unwrap_or(present), replica.watch_events());
        let mut missed_through = 0;
        loop {
            changes.mark_unchanged();
            let applied = replica.applied();
            // Those that are still kept are posted all the same, so that no user's flood hides a node's fault.
            let forgotten = applied.events.last_forgotten(None);
            if forgotten > after.max(missed_through) {
                let first = after.max(missed_through) + 1;
                tracing::error!(
                    "the webhook at {} has missed some of the events {first} to {forgotten}",
                    hook.host()
                );
                missed_through = forgotten;
            }
            let wanted = applied
                .events
                .after(after)
                .filter(|(_, event)| hook.kinds.contains(&wire::event_kind(&event.kind)));
            let events: Vec<_> =
                wanted.take(EVENTS_PER_POST).map(|(index, event)| wire::event_to(index, event)).collect();
            let through = events.get(EVENTS_PER_POST - 1).map_or(applied.last_event, |last| last.index);
            drop(applied);
            if !events.is_empty() {
                let listed: Vec<_> = events.iter().map(wire::json::event).collect();
                let body = json!({"cluster_id": self.config.cluster_id, "events": listed}).to_string();
                if let Err(error) =
                    timeout(PATIENCE, hook.post(body)).await.unwrap_or_else(|late| Err(late.into()))
                {
                    tracing::warn!("the webhook at {} has failed, and is tried again: {error}", hook.host());
                    METRICS.webhook_failures.inc();
                    pause = (pause * 2).min(MAX_PAUSE);
                    sleep(pause).await;
                    continue;
                }
            }
            (after, pause) = (through, GATHER);
            if !events.is_empty() || noted.is_none_or(|noted| after > noted + UNNOTED_EVENTS) {
                let _else_sent_again =
                    self.change_itself(Call::Delivered { hook: hook.id, event: after }).await;
                noted = Some(after);
            }
            if events.len() < EVENTS_PER_POST {
                let _never_closed = changes.changed().await;
                sleep(GATHER).await;
            }
        }
    }
}
