//! A coordinator: the gRPC services on one TLS port, and the loop that drives the leader.
//!
//! A call enters at `forward`, which passes it to the leader if that is another coordinator. There
//! `access` says who may make it. A service in `rpc` checks it, and either hands a change to `driver` or reads from
//! `views` once a quorum has confirmed the leader. `rpc/mod.rs` says how to add an RPC.

mod access;
mod agent_versions;
mod answers;
mod driver;
mod forward;
mod intake;
mod kept;
mod listener;
mod receipts;
mod relay;
mod roll_call;
mod rpc;
mod shares;
mod streams;
mod tasks;
mod telemetry;
pub mod trends;
mod views;
mod web;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::http::HeaderValue;
use tonic::service::Routes;
use tonic::transport::Server;

use crate::backup::Recipients;
use crate::config::{CoordinatorConfig, DashboardCertificate, Keys, tls};
use crate::model::{Format, limits};
use crate::raft::pb::peer_data_server::PeerDataServer;
use crate::raft::pb::peer_keys_server::PeerKeysServer;
use crate::raft::{DataDir, Gate, Identity, Member, PeerService, Peers, Threads};
use crate::wire;
use crate::wire::api::agents_server::AgentsServer;
use crate::wire::api::broker_server::BrokerServer;
use crate::wire::api::cluster_server::ClusterServer;
use forward::Forward;
pub use web::paths as http_paths;

/// Enough for a report in which every attempt has ended with the longest message.
const AGENT_MESSAGE_BYTES: usize = 2 * limits::MESSAGE_BYTES;
/// Calls that one connection may have open. Each held lease keeps one waiting for its notice.
const CALLS_PER_CONNECTION: u32 = 16_384;
/// Calls that were given up before they were read, beyond which a connection is dropped with all its other calls.
const ABANDONED_CALLS: usize = 1_024;

/// Where calls go.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Route {
    /// This coordinator leads, and has applied every earlier leader's entries.
    Here,
    Leader(u64),
    Unknown,
}

/// What every call needs.
#[derive(Clone)]
struct Coordinator(Arc<Shared>);

struct Shared {
    dir: PathBuf,
    config: CoordinatorConfig,
    keys: watch::Sender<Keys>,
    /// Held while the files of keys and certificates change.
    key_files: std::sync::Mutex<()>,
    member_keys: tasks::rotation::MemberKeys,
    agent_ca_revisions: agent_versions::AgentVersions,
    agent_formats: agent_versions::AgentVersions,
    /// What each response tells its client: see [`wire::MEMBERS_HEADER`].
    members: watch::Sender<Option<HeaderValue>>,
    member: Arc<Member>,
    route: watch::Receiver<Route>,
    calls: mpsc::UnboundedSender<driver::Submission>,
    /// It bounds `calls`.
    intake: intake::Intake,
    errands: relay::Errands,
    output_ends: kept::output::OutputEnds,
    snapshots: kept::snapshots::Snapshots,
    streams: streams::Streams,
    telemetry: telemetry::Telemetry,
    overviews: views::overview::Overviews,
    trends: trends::Trends,
    throttle: access::throttle::Throttle,
    roll_call: roll_call::RollCall,
    heavy_calls: shares::Turns,
    connections: access::connections::Connections,
    is_serving: AtomicBool,
    /// How many members have answered it lately, itself included.
    answering: watch::Sender<usize>,
    /// When its last scheduled backup was made, in Unix milliseconds.
    backed_up: AtomicU64,
    scraping: tokio::sync::Mutex<()>,
}

impl std::ops::Deref for Coordinator {
    type Target = Shared;
    fn deref(&self) -> &Shared {
        &self.0
    }
}

/// A coordinator that has opened its data and its port.
pub struct Started {
    coordinator: Coordinator,
    driver: driver::Driver,
    listener: TcpListener,
    hooks: Vec<tasks::webhooks::Hook>,
    notifier: tasks::notify::Notifier,
    /// Of scheduled backups.
    recipients: Recipients,
    hangups: Signal,
    threads: Threads,
}

/// The threads of a coordinator.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread().enable_all().build()
}

/// Starts the coordinator whose config, certificates and data are in `dir`.
pub async fn start(dir: &Path, max_format: Format) -> io::Result<Started> {
    let config = CoordinatorConfig::load(dir).map_err(io::Error::other)?;
    let hangups = signal(SignalKind::hangup())?;
    let hooks = config
        .webhooks
        .iter()
        .map(|hook| tasks::webhooks::Hook::new(hook, dir))
        .collect::<io::Result<_>>()?;
    let notifier = tasks::notify::Notifier::new(config.notify.as_ref(), dir)?;
    let recipients = config.backup.as_ref().map_or(&[][..], |plan| &plan.recipients);
    let recipients = Recipients::parse("backup.recipients", recipients).map_err(io::Error::other)?;
    let data = DataDir::lock(&dir.join("data"), Identity::new(&config.cluster_id, config.id))?;
    let keys = Keys::load(dir, &config, DashboardCertificate::load(dir, &config)?)?;
    let threads = Threads::for_raft()?;
    let peers = Peers::new(&config, &keys, &CoordinatorConfig::load_roll(dir), &threads)?;
    let member = Arc::new(Member::start(&config, data, peers, max_format, &threads).await?);
    let listener = listener::bind(config.listen)?;
    tracing::info!("coordinator {} of cluster {} listens on {}", config.id, config.cluster_id, config.listen);

    let ((calls, queue), (routing, route)) = (mpsc::unbounded_channel(), watch::channel(Route::Unknown));
    Ok(Started {
        driver: driver::Driver::new(member.clone(), &config, queue, routing),
        coordinator: Coordinator(Arc::new(Shared {
            dir: dir.into(),
            key_files: Default::default(),
            member_keys: Default::default(),
            agent_ca_revisions: Default::default(),
            agent_formats: Default::default(),
            roll_call: Default::default(),
            config,
            keys: watch::Sender::new(keys),
            members: watch::Sender::default(),
            member,
            route,
            calls,
            intake: Default::default(),
            errands: Default::default(),
            output_ends: kept::output::OutputEnds::open(dir)?,
            snapshots: kept::snapshots::Snapshots::open(dir)?,
            streams: streams::Streams::new()?,
            telemetry: Default::default(),
            overviews: Default::default(),
            trends: Default::default(),
            throttle: Default::default(),
            heavy_calls: shares::Turns::new(1),
            connections: Default::default(),
            is_serving: Default::default(),
            answering: Default::default(),
            backed_up: Default::default(),
            scraping: Default::default(),
        })),
        hooks,
        notifier,
        recipients,
        hangups,
        threads,
        listener,
    })
}

impl Started {
    pub fn member(&self) -> Arc<Member> {
        self.coordinator.member.clone()
    }

    /// Serves until a part fails. The caller must then exit: a replica that limps on looks healthy.
    pub async fn run(self) -> io::Result<std::convert::Infallible> {
        let member = self.member();
        let (reporter, health) = tonic_health::server::health_reporter();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(wire::DESCRIPTOR)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let coordinator = self.coordinator.clone();
        rpc::health::set(&reporter, false).await;
        let mut server = Server::builder()
            .accept_http1(true)
            .http2_keepalive_interval(Some(5 * tls::KEEPALIVE))
            .http2_max_pending_accept_reset_streams(Some(ABANDONED_CALLS))
            .max_concurrent_streams(CALLS_PER_CONNECTION);
        let services = Routes::new(health)
            .add_service(reflection().build_v1().map_err(io::Error::other)?)
            .add_service(reflection().build_v1alpha().map_err(io::Error::other)?)
            .add_service(PeerService::serve(member.clone(), &coordinator.config.cluster_id))
            .add_service(PeerDataServer::with_interceptor(
                coordinator.clone(),
                Gate::of(&coordinator.config.cluster_id),
            ))
            .add_service(PeerKeysServer::with_interceptor(
                coordinator.clone(),
                Gate::of(&coordinator.config.cluster_id),
            ))
            .add_service(Forward::new(
                &coordinator,
                BrokerServer::new(coordinator.clone()).max_decoding_message_size(limits::MESSAGE_BYTES),
            ))
            .add_service(Forward::new(
                &coordinator,
                AgentsServer::new(coordinator.clone()).max_decoding_message_size(AGENT_MESSAGE_BYTES),
            ))
            .add_service(Forward::new(
                &coordinator,
                ClusterServer::new(coordinator.clone()).max_decoding_message_size(limits::MESSAGE_BYTES),
            ));
        let web = web::routes(&coordinator, services.clone());
        let local = server.add_routes(web.clone().fallback(web::not_found).into());
        let routes = services.into_axum_router().merge(web);
        let [router, rafts_router] = [routes.clone(), routes].map(|routes| server.add_routes(routes.into()));
        self.hooks.into_iter().for_each(|hook| drop(tokio::spawn(coordinator.clone().feed(hook))));
        tokio::spawn(coordinator.clone().keep_notifying(self.notifier));
        let ((secured, connections), (plain, local_connections)) = (mpsc::channel(64), mpsc::channel(64));
        let (rafts, rafts_connections) = mpsc::channel(64);
        let fault = tokio::select! {
            biased;
            fault = member.run() => fault,
            removal = rpc::health::report(&coordinator, reporter) => removal,
            never = coordinator.follow_members() => match never {},
            never = coordinator.settle_members() => match never {},
            never = coordinator.compare_digests() => match never {},
            never = coordinator.call_the_roll() => match never {},
            never = coordinator.follow_rotations() => match never {},
            never = coordinator.keep_backups(self.recipients) => match never {},
            _ = tokio::spawn(coordinator.clone().keep_snapshots()) => "keeping snapshots ended".into(),
            never = coordinator.follow_groups() => match never {},
            never = coordinator.keep_trends() => match never {},
            Err(error) = coordinator.follow_formats() => error.to_string(),
            never = tasks::certificate::keep(&coordinator, self.hangups) => match never {},
            _ = tokio::spawn(listener::accept(coordinator.clone(), self.listener, secured, rafts, plain, self.threads.handle.clone())) => "listening ended".into(),
            _ = self.threads.handle.spawn(member.clone().beat()) => "sending heartbeats ended".into(),
            _ = self.threads.handle.spawn(member.clone().replace_lost_leaders()) => "watching the leader ended".into(),
            _ = tokio::spawn(self.driver.run()) => "the leader's loop has stopped".into(),
            ended = tokio::spawn(router.serve_with_incoming(ReceiverStream::new(connections))) => {
                format!("serving ended: {ended:?}")
            }
            ended = self.threads.handle.spawn(rafts_router.serve_with_incoming(ReceiverStream::new(rafts_connections))) => {
                format!("serving ended: {ended:?}")
            }
            ended = tokio::spawn(local.serve_with_incoming(ReceiverStream::new(local_connections))) => {
                format!("serving ended: {ended:?}")
            }
        };
        Err(io::Error::other(fault))
    }
}
