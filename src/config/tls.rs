//! Connections, and the checks of their certificates.
//!
//! A cluster has its own CA. Coordinators are verified by their role and number, not by host name,
//! so one can move to another address without a new certificate.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{
    self, AlertDescription, CertificateError, ClientConfig, NamedGroup, RootCertStore, ServerConfig,
};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use super::DashboardCertificate;
pub use super::authority::{Authority, KeyedCert};

/// All the names by which gpulease itself knows coordinators are below this one.
pub const INTERNAL_DOMAIN: &str = "gpulease.internal";
/// The name in every coordinator's certificate, and in no other.
pub const COORDINATOR_NAME: &str = "coordinator.gpulease.internal";

/// A connection on which the other side has not answered a ping for this long is dropped.
pub const KEEPALIVE: Duration = Duration::from_secs(2);
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// What a connection names in its handshake (ALPN) if it is to carry a stream into a job.
pub const STREAM_PROTOCOL: &[u8] = b"gpulease-stream";

pub fn member_name(id: u64) -> String {
    format!("coordinator-{id}.gpulease.internal")
}

const CLUSTER_DOMAIN: &str = ".cluster.gpulease.internal";

/// A restored cluster has the CA of the old one, so this tells their coordinators apart.
pub fn cluster_name(cluster_id: &str) -> String {
    format!("{}{CLUSTER_DOMAIN}", &crate::wire::hash_secret(cluster_id).id())
}

/// Whether a certificate, which TLS has already traced to the CA, is that of a coordinator of no other
/// cluster than the one with this [`cluster_name`].
pub fn is_coordinator(cert: &CertificateDer<'_>, cluster: &str) -> bool {
    let name = ServerName::try_from(COORDINATOR_NAME).expect("a valid name");
    webpki::EndEntityCert::try_from(cert).is_ok_and(|cert| {
        cert.verify_is_valid_for_subject_name(&name).is_ok()
            && cert.valid_dns_names().all(|name| name == cluster || !name.ends_with(CLUSTER_DOMAIN))
    })
}

type Checked<T> = Result<T, Box<dyn std::error::Error>>;

/// ring's, with X25519 as the first choice in place of P-384, which is ten times the work.
#[expect(deprecated, reason = "ring has no post-quantum key exchange")]
pub fn provider() -> Arc<CryptoProvider> {
    let mut provider = crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    provider.into()
}

/// Makes tonic use [`provider`] too. This is for a program's `main`, since the choice holds for the whole process.
pub fn install_provider() {
    let _chosen_already = Arc::unwrap_or_clone(provider()).install_default();
}

fn roots(ca: &str) -> Checked<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(ca.as_bytes()) {
        roots.add(certificate?)?;
    }
    Ok(roots.into())
}

/// Whether others would take `cert` for that of coordinator `id` now.
pub(super) fn verify(ca: &str, cert: &str, id: u64) -> Checked<()> {
    let (cert, name) =
        (CertificateDer::from_pem_slice(cert.as_bytes())?, ServerName::try_from(member_name(id))?);
    WebPkiServerVerifier::builder_with_provider(roots(ca)?, provider()).build()?.verify_server_cert(
        &cert,
        &[],
        &name,
        &[],
        UnixTime::now(),
    )?;
    Ok(())
}

/// Whether a coordinator that trusts the CAs in `ca` would take a connection from the holder of `cert` now.
pub(super) fn verify_peer(ca: &str, cert: &str) -> Checked<()> {
    verify_client(ca, &CertificateDer::from_pem_slice(cert.as_bytes())?)
}

pub fn verify_client(ca: &str, cert: &CertificateDer<'_>) -> Checked<()> {
    let verifier = WebPkiClientVerifier::builder_with_provider(roots(ca)?, provider()).build()?;
    verifier.verify_client_cert(cert, &[], UnixTime::now())?;
    Ok(())
}

/// Whether a connection has failed because no trusted CA has signed the other side's certificate.
pub fn is_unknown_ca(error: &(dyn std::error::Error + 'static)) -> bool {
    use CertificateError::{BadSignature, UnknownIssuer};
    std::iter::successors(Some(error), |&error| error.source()).any(|error| {
        let inner = error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
        matches!(inner, Some(rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature)))
    })
}

/// Whether `cert` names `host`.
pub(super) fn names_host(cert: &str, host: &str) -> bool {
    let check = || -> Checked<()> {
        let cert = CertificateDer::from_pem_slice(cert.as_bytes())?;
        Ok(webpki::EndEntityCert::try_from(&cert)?.verify_is_valid_for_subject_name(&host.try_into()?)?)
    };
    check().is_ok()
}

/// A coordinator's own certificate, and one for those who ask for its host if the first cannot name that.
#[derive(Debug)]
struct Certificates {
    own: Arc<CertifiedKey>,
    for_host: Option<(String, Arc<CertifiedKey>)>,
    dashboard: Option<DashboardCertificate>,
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        if let Some(dashboard) = self.dashboard.as_ref().filter(|it| it.serves(hello.server_name())) {
            return Some(dashboard.key.clone());
        }
        // A client that connects to an IP address sends no name.
        let is_asked_for = |host: &str| match hello.server_name() {
            Some(name) => name.eq_ignore_ascii_case(host.trim_end_matches('.')),
            None => host.parse::<std::net::IpAddr>().is_ok(),
        };
        let for_host = self.for_host.as_ref().filter(|(host, _)| is_asked_for(host));
        Some(for_host.map_or(&self.own, |(_, key)| key).clone())
    }
}

fn certified(keyed: &KeyedCert) -> Checked<Arc<CertifiedKey>> {
    let cert = CertificateDer::from_pem_slice(keyed.cert.as_bytes())?;
    let key = PrivateKeyDer::from_pem_slice(keyed.key.as_bytes())?;
    Ok(CertifiedKey::from_der(vec![cert], key, &provider())?.into())
}

/// Users show a bearer token and no certificate, so the peer service checks for one itself.
pub fn server(
    ca: &str,
    own: &KeyedCert,
    for_host: Option<(&str, KeyedCert)>,
    dashboard: Option<DashboardCertificate>,
) -> Checked<Arc<ServerConfig>> {
    let peers = WebPkiClientVerifier::builder_with_provider(roots(ca)?, provider())
        .allow_unauthenticated()
        .build()?;
    let for_host =
        for_host.map(|(host, keyed)| certified(&keyed).map(|key| (host.into(), key))).transpose()?;
    let mut cheap = Arc::unwrap_or_clone(provider());
    // rustls would make every client use P-384, and a new leader must take a whole fleet's connections in seconds.
    cheap.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
    let mut config = ServerConfig::builder_with_provider(cheap.into())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(peers)
        .with_cert_resolver(Arc::new(Certificates { own: certified(own)?, for_host, dashboard }));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), STREAM_PROTOCOL.to_vec()];
    Ok(config.into())
}

/// A user's way to any coordinator.
pub fn user_endpoint(address: &str, ca: &str) -> Result<Endpoint, tonic::transport::Error> {
    endpoint(address, ca, ClientTlsConfig::new().domain_name(COORDINATOR_NAME))
}

/// A connection for one stream, to a coordinator that must have `name`.
pub async fn connect_stream(address: &str, ca: &str, name: &str) -> io::Result<TlsStream<TcpStream>> {
    let prepare = || -> Checked<_> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_root_certificates(roots(ca)?).with_no_client_auth();
        config.alpn_protocols = vec![STREAM_PROTOCOL.to_vec()];
        Ok((TlsConnector::from(Arc::new(config)), ServerName::try_from(name.to_string())?))
    };
    let (connector, name) = prepare().map_err(|error| unusable(&*error))?;
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    connector.connect(name, socket).await.map_err(|error| {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
                io::Error::other("the coordinator is too old for streams; upgrade it")
            }
            _ => error,
        }
    })
}

/// One coordinator's way to another, which must have `name`.
pub fn peer_endpoint(
    address: &str,
    ca: &str,
    own: &KeyedCert,
    name: &str,
) -> Result<Endpoint, tonic::transport::Error> {
    let identity = Identity::from_pem(&own.cert, &own.key);
    endpoint(address, ca, ClientTlsConfig::new().domain_name(name).identity(identity))
}

fn endpoint(address: &str, ca: &str, tls: ClientTlsConfig) -> Result<Endpoint, tonic::transport::Error> {
    Endpoint::from_shared(format!("https://{address}"))?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE)
        .tls_config(tls.ca_certificate(Certificate::from_pem(ca)).timeout(CONNECT_TIMEOUT))
}

/// The error for certificates or keys that TLS cannot use.
pub fn unusable(error: &(dyn std::error::Error + 'static)) -> std::io::Error {
    let cause = crate::wire::root_cause(error);
    std::io::Error::other(format!(
        "the certificates cannot be used: {cause}; check ca.pem, cert.pem and key.pem"
    ))
}
