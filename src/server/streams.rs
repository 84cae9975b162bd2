//! Joins a client's connection to an agent's, so that bytes flow into a job although its node has no open port.
//!
//! 1. The client connects to any coordinator, by choice a follower, and gets a ticket.
//! 2. It takes the ticket to the leader, which decides whether it may get in, and tells the node's agent.
//! 3. The agent connects to the same coordinator, which from then on copies bytes both ways.
//!
//! The copying has threads of its own at a low priority, and needs no leader. The coordinator ends the stream when
//! its own replica no longer allows it.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::server::TlsStream;
use tonic::Status;

use super::access::auth::identify;
use super::access::connections::Counted;
use super::shares::SharedPool;
use super::{Coordinator, relay};
use crate::access::{self, Needs};
use crate::config::{random_hex, random_number, tls};
use crate::model::{AttemptIdentity, Caller, FencingToken, NodeName, Refusal, RefusalKind, Span, limits};
use crate::raft::{Applied, Threads};
use crate::wire::api::stream_hello::Side;
use crate::wire::{self, Bearer, api, hash_secret, streams};

/// How long a ticket is good for.
const PAIRING_WAIT: Duration = Duration::from_secs(20);
/// How often an open stream is checked against the ledger.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The log grows twice a second while any agent is up. A replica that has stood still for this long might miss
/// that a token is revoked, so it ends its streams.
const STALE: Duration = Duration::from_secs(15);

type Connection = Counted<TlsStream<TcpStream>>;

pub struct Streams {
    threads: Threads,
    places: SharedPool,
    /// The clients whose agent has yet to come, by their pairing.
    waiting: Mutex<BTreeMap<String, (NodeName, oneshot::Sender<Connection>)>>,
}

impl Streams {
    pub fn new() -> io::Result<Streams> {
        Ok(Streams {
            threads: crate::process::background_runtime("streams")?.into(),
            places: SharedPool::new(limits::STREAMS_PER_COORDINATOR),
            waiting: Mutex::default(),
        })
    }

    pub fn threads(&self) -> &Handle {
        &self.threads.handle
    }

    fn waiting(&self) -> MutexGuard<'_, BTreeMap<String, (NodeName, oneshot::Sender<Connection>)>> {
        self.waiting.lock().expect("a panic stops the process")
    }
}

/// What the agent shows to be joined to a client. It depends on the client's token and on the attempt, so the
/// coordinator that carries a stream watches the very token and attempt that the leader has let in.
fn pairing(key: &str, token: &Bearer, part: &api::JobPart) -> String {
    let api::JobPart { id, attempt, rank } = part;
    hex::encode(hash_secret(&format!("{} {id} {attempt} {rank} {key}", hex::encode(token.hash.0))).0)
}

/// The caller and the attempt's place, for as long as this token may have a stream there.
fn allow(
    applied: &Applied,
    token: &Bearer,
    &api::JobPart { id, attempt, rank }: &api::JobPart,
) -> Result<(Caller, NodeName, FencingToken), Refusal> {
    let caller = identify(applied, token)?;
    Needs::User.check(&caller)?;
    let meant = api::RelayRequest { id, attempt, rank, errand: None };
    let (node, fencing_token, is_wanted) = relay::address(&applied.ledger, &caller, &meant)?;
    let over = (!is_wanted).then(|| format!("attempt {attempt} of job {id} is over"));
    match over.or_else(|| relay::absence(&applied.ledger, &node)) {
        None => Ok((caller, node, fencing_token)),
        Some(why) => Err(Refusal::new(RefusalKind::Conflict, why)),
    }
}

async fn refuse(connection: &mut Connection, refusal: Refusal) {
    let (problem, refusal_kind) = (Some(refusal.message), Some(refusal.kind.as_str().into()));
    let _gone = streams::send(connection, &api::StreamWelcome { ticket: None, problem, refusal_kind }).await;
}

impl Coordinator {
    /// The leader's part.
    pub(super) async fn dispatch_stream(
        &self,
        token: &Bearer,
        call: api::OpenStreamRequest,
    ) -> tonic::Result<api::OpenStreamResponse> {
        streams::check_target(call.target.as_ref()).map_err(Refusal::from)?;
        let (part, ticket) = (call.part.unwrap_or_default(), call.ticket.unwrap_or_default());
        let mut route = self.route.clone();
        route.mark_unchanged();
        let (applied, _) = self.read(token).await?;
        let (caller, node, fencing_token) = allow(&applied, token, &part)?;
        let job = applied.ledger.find(part.id, RefusalKind::NotFound)?;
        let (owner, identity) = (job.user.clone(), AttemptIdentity::of(job, part.attempt));
        drop(applied);
        if owner != caller.user {
            let action = match call.target.as_ref().and_then(|target| target.kind.as_ref()) {
                Some(api::stream_target::Kind::Port(_)) => "port-forward",
                Some(api::stream_target::Kind::Ssh(_)) => "ssh",
                _ => "exec",
            };
            self.note(caller.clone(), action, &format!("in job {} of {owner}", part.id)).await?;
        }
        let stream = api::StreamDispatch {
            coordinator: ticket.coordinator,
            address: self.member.peers.address(ticket.coordinator),
            pairing: pairing(&ticket.key, token, &part),
            target: call.target,
            user: caller.user.to_string(),
        };
        let dispatch = api::Dispatch {
            id: random_number(),
            token: fencing_token,
            // An agent that knows no streams answers an empty errand by saying that it is too old.
            errand: Some(api::Errand::default()),
            is_wanted: true,
            identity: Some(wire::identity_to(&identity)),
            stream: Some(stream),
        };
        tokio::select! {
            result = self.errands.send(&caller.user, node.clone(), dispatch, streams::AGENT_WAIT) => {
                let silent = || Status::unavailable(format!("the agent of node {node} did not answer"));
                Ok(api::OpenStreamResponse { problem: result?.ok_or_else(silent)?.problem })
            }
            _ = route.changed() => Err(Status::unavailable("the leader changed during the call")),
        }
    }

    /// Takes a new connection of either side.
    pub(super) async fn serve_stream(self, mut connection: Connection) {
        let hello =
            timeout(tls::CONNECT_TIMEOUT, streams::receive::<api::StreamHello>(&mut connection)).await;
        let Ok(Ok(api::StreamHello { token, side: Some(side) })) = hello else { return };
        let token = Bearer::of(&token);
        match side {
            Side::Part(part) => self.serve_client(connection, &token, &part).await,
            Side::Pairing(pairing) => match self.take_waiting(&token, &pairing) {
                Ok(client) => drop(client.send(connection)),
                Err(refusal) => refuse(&mut connection, refusal).await,
            },
        }
    }

    fn take_waiting(&self, token: &Bearer, pairing: &str) -> Result<oneshot::Sender<Connection>, Refusal> {
        let agent = self.member.replica.peek(|applied| identify(applied, token))?;
        let mut waiting = self.streams.waiting();
        let nobody = || Refusal::new(RefusalKind::NotFound, "no client waits for that stream");
        access::check_speaks_for(&agent, &waiting.get(pairing).ok_or_else(nobody)?.0)?;
        waiting.remove(pairing).map(|(_, client)| client).ok_or_else(nobody)
    }

    async fn serve_client(&self, mut client: Connection, token: &Bearer, part: &api::JobPart) {
        let admit = || {
            let (caller, node, _) = self.member.replica.peek(|applied| allow(applied, token, part))?;
            self.confine_session(token, || false)?;
            let full =
                format!("{} has as many streams open as a coordinator allows; close some", caller.user);
            let place = self.streams.places.take(&caller.user, 1);
            Ok((place.ok_or_else(|| Refusal::new(RefusalKind::NoRoom, full))?, caller, node))
        };
        let (_place, caller, node) = match admit() {
            Ok(admitted) => admitted,
            Err(refusal) => return refuse(&mut client, refusal).await,
        };
        client.give_to(caller.clone());
        let Some(mut agent) = self.await_agent(&mut client, token, part, node).await else { return };
        agent.give_to(caller);

        // Dropping the set aborts the copying, and so closes both connections.
        let mut copying = JoinSet::new();
        let copy = async move {
            streams::send(&mut agent, &api::StreamWelcome::default()).await?;
            let size = limits::STREAM_FRAME_BYTES;
            tokio::io::copy_bidirectional_with_sizes(&mut client, &mut agent, size, size).await
        };
        copying.spawn_on(copy, self.streams.threads());
        tokio::select! {
            _ = copying.join_next() => {}
            why = self.await_reason_to_end(token, part) => {
                tracing::debug!("a stream into job {} is ended: {why}", part.id);
            }
        }
    }

    async fn await_agent(
        &self,
        client: &mut Connection,
        token: &Bearer,
        part: &api::JobPart,
        node: NodeName,
    ) -> Option<Connection> {
        let ticket = api::StreamTicket { coordinator: self.config.id, key: random_hex(16) };
        let (pairing, (sender, arrival)) = (pairing(&ticket.key, token, part), oneshot::channel());
        self.streams.waiting().insert(pairing.clone(), (node, sender));
        let wait = async {
            streams::send(client, &api::StreamWelcome { ticket: Some(ticket), ..Default::default() })
                .await
                .ok()?;
            tokio::select! {
                agent = arrival => agent.ok(),
                // The client sends nothing until the node has spoken, so it has gone.
                _ = client.read_u8() => None,
            }
        };
        let agent = timeout(PAIRING_WAIT, wait).await;
        self.streams.waiting().remove(&pairing);
        agent.ok()?
    }

    /// This runs on the ordinary threads, since one of low priority must never hold the replica's lock.
    async fn await_reason_to_end(&self, token: &Bearer, part: &api::JobPart) -> String {
        let (mut seen, mut advanced) = (0, Instant::now());
        loop {
            sleep(CHECK_INTERVAL).await;
            match self.member.replica.peek(|applied| allow(applied, token, part).map(|_| applied.index())) {
                Err(refusal) => return refusal.message,
                Ok(index) if index != seen => (seen, advanced) = (index, Instant::now()),
                Ok(_) if advanced.elapsed() < STALE => {}
                Ok(_) => {
                    return format!("this coordinator has heard from no leader for {}", Span::from(STALE));
                }
            }
        }
    }
}
