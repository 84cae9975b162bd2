//! Byte streams to a port or a process in a job. Each has a connection of its own, so that TCP does the flow
//! control, and a stream that nobody reads holds up nothing else.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::client::TlsStream;

use super::retry::{Kind, rpc};
use super::{Client, Error, Result};
use crate::config::tls;
use crate::model::{Refusal, RefusalKind, Span};
use crate::wire::api::stream_frame::Kind as Frame;
use crate::wire::api::stream_hello::Side;
use crate::wire::api::stream_target::{self, Kind as Target};
use crate::wire::api::{self, JobPart, StreamFrame, StreamTarget};
use crate::wire::streams::{self, AGENT_WAIT, HEARTBEAT, frame};

/// The next coordinator is tried as well if one has not answered within this long.
const HEAD_START: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A stream on which not even a heartbeat has come for this long is broken.
const SILENCE: Duration = HEARTBEAT.saturating_mul(6);

pub(crate) type Connection = TlsStream<TcpStream>;

/// An open stream into a job, from [`Client::open_stream`]. Dropping it cuts it off.
pub struct JobStream(Connection);

impl JobPart {
    /// The node with this rank in the job's current attempt.
    pub fn of(job: &api::Lease, rank: u32) -> JobPart {
        JobPart { id: job.id, attempt: job.attempt, rank }
    }
}

impl StreamTarget {
    /// A TCP port on which the job listens.
    pub fn port(port: u16) -> StreamTarget {
        StreamTarget { kind: Some(Target::Port(port.into())) }
    }

    /// A new process in the job, with the stream as its input and output.
    pub fn command(command: impl IntoIterator<Item = impl Into<String>>) -> StreamTarget {
        let command = command.into_iter().map(Into::into).collect();
        StreamTarget { kind: Some(Target::Command(stream_target::Command { command })) }
    }
}

fn unreachable(waited: Duration, cause: String) -> Error {
    Error::Unreachable { waited, cause, may_have_taken_effect: false, met_unknown_ca: false }
}

impl Client {
    /// Connects to `target` in a running job, for the job's owner or an admin. A target that cannot be reached or
    /// started is refused with [`RefusalKind::Conflict`].
    pub async fn open_stream(&self, part: JobPart, target: StreamTarget) -> Result<JobStream> {
        streams::check_target(Some(&target))?;
        let deadline = Instant::now() + self.timeout;
        let mut failed = Vec::new();
        loop {
            let cause = match self.wait_at_a_coordinator(part, &failed).await {
                Ok((address, connection, ticket)) => {
                    let call =
                        api::OpenStreamRequest { part: Some(part), ticket, target: Some(target.clone()) };
                    match self.await_node(connection, call).await? {
                        Ok(stream) => return Ok(stream),
                        Err(problem) if failed.contains(&address) => {
                            return Err(Refusal::new(RefusalKind::Conflict, problem).into());
                        }
                        // The node may have a route to another coordinator.
                        Err(problem) => {
                            failed.push(address);
                            problem
                        }
                    }
                }
                Err(Error::Unreachable { cause, .. }) => cause,
                Err(error) => return Err(error),
            };
            if Instant::now() >= deadline {
                return Err(unreachable(self.timeout, cause));
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Followers come before the leader, which then carries no bulk data. Those that have `failed` come last.
    async fn wait_at_a_coordinator(
        &self,
        part: JobPart,
        failed: &[String],
    ) -> Result<(String, Connection, Option<api::StreamTicket>)> {
        let mut addresses = self.addresses();
        let leader = addresses.remove(self.shared.current.load(Relaxed) % addresses.len());
        fastrand::shuffle(&mut addresses);
        addresses.push(leader);
        addresses.sort_by_key(|address| failed.contains(address));

        let (mut untried, mut tries) = (addresses.into_iter(), FuturesUnordered::new());
        let mut failure = unreachable(self.timeout, String::new());
        loop {
            tries.extend(untried.next().map(|address| async move {
                let (connection, welcome) =
                    self.greet(&address, tls::COORDINATOR_NAME, Side::Part(part)).await?;
                Ok::<_, Error>((address, connection, welcome.ticket))
            }));
            // A follower's refusal is not final, since it may not have heard of the token or the attempt yet.
            match timeout(HEAD_START, tries.next()).await {
                Ok(Some(Ok(waiting))) => return Ok(waiting),
                Ok(Some(Err(error))) if error.refusal().is_some() || failure.refusal().is_none() => {
                    failure = error
                }
                Ok(None) => return Err(failure),
                Ok(Some(Err(_))) | Err(_) => {}
            }
        }
    }

    /// The inner error is why the agent has not connected, in which case nothing has been started.
    async fn await_node(
        &self,
        mut connection: Connection,
        call: api::OpenStreamRequest,
    ) -> Result<std::result::Result<JobStream, String>> {
        let ask = async {
            let problem = rpc!(self, Kind::Poll(AGENT_WAIT), open_stream, call).await?.answer.problem;
            match problem {
                Some(problem) => Ok::<_, Error>(problem),
                None => std::future::pending().await,
            }
        };
        let first = tokio::select! {
            biased;
            first = next_frame(&mut connection) => first,
            problem = ask => return problem.map(Err),
        };
        match first {
            Ok(Frame::Opened(_)) => Ok(Ok(JobStream(connection))),
            Ok(Frame::Problem(problem)) => Err(Refusal::new(RefusalKind::Conflict, problem).into()),
            _ => Err(Error::Unreachable {
                waited: self.timeout,
                cause: "the connection was closed before the job's node had answered".into(),
                may_have_taken_effect: true,
                met_unknown_ca: false,
            }),
        }
    }

    /// An agent's half of a stream. `None` if no client waits there any more.
    pub(crate) async fn join_stream(&self, dispatch: &api::StreamDispatch) -> Result<Option<Connection>> {
        // The agent may know the coordinators by other addresses. Then the certificate tells which is the one.
        let mut addresses = self.addresses();
        match dispatch.address.clone() {
            Some(address) if addresses.contains(&address) => addresses = vec![address],
            other => addresses.extend(other),
        }
        let name = tls::member_name(dispatch.coordinator);
        let greet = |address| Box::pin(self.greet(address, &name, Side::Pairing(dispatch.pairing.clone())));
        let mut tries: FuturesUnordered<_> = addresses.iter().map(String::as_str).map(greet).collect();
        loop {
            match tries.next().await.expect("the last try returns") {
                Ok((connection, _)) => return Ok(Some(connection)),
                Err(error) if error.refusal() == Some(RefusalKind::NotFound) => return Ok(None),
                Err(error) if error.refusal().is_some() || tries.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
    }

    fn addresses(&self) -> Vec<String> {
        self.shared.endpoints.list().iter().map(|link| link.address.clone()).collect()
    }

    /// `name` is what the coordinator's certificate must have.
    async fn greet(&self, address: &str, name: &str, side: Side) -> Result<(Connection, api::StreamWelcome)> {
        let endpoints = &self.shared.endpoints;
        let hello = api::StreamHello { token: endpoints.token().into(), side: Some(side) };
        let trust = endpoints.trust();
        let exchange = async {
            let mut connection = tls::connect_stream(address, trust.text(), name).await?;
            streams::send(&mut connection, &hello).await?;
            let welcome: api::StreamWelcome = streams::receive(&mut connection).await?;
            io::Result::Ok((connection, welcome))
        };
        let failed = |cause: String| unreachable(tls::CONNECT_TIMEOUT, format!("{address}: {cause}"));
        let answer = timeout(tls::CONNECT_TIMEOUT, exchange).await.map_err(|_| failed("timed out".into()))?;
        let (connection, welcome) = answer.map_err(|error| failed(error.to_string()))?;
        match (welcome.problem.clone(), &welcome.refusal_kind) {
            (None, _) => Ok((connection, welcome)),
            (Some(problem), None) => Err(failed(problem)),
            (Some(problem), Some(kind)) => Err(Refusal::new(RefusalKind::named(kind), problem).into()),
        }
    }
}

/// The next that is no heartbeat.
async fn next_frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let cut_off = |why: &str| io::Error::new(io::ErrorKind::ConnectionAborted, why);
    loop {
        match timeout(SILENCE, streams::receive::<StreamFrame>(from)).await {
            Ok(Ok(StreamFrame { kind: Some(kind) })) => return Ok(kind),
            Ok(Ok(_)) => {}
            Ok(Err(_)) => {
                return Err(cut_off(
                    "the connection was cut off: the attempt has ended, the token was revoked, or the node's agent \
                     or a coordinator has gone",
                ));
            }
            Err(_) => {
                return Err(cut_off(&format!("the job's node has been silent for {}", Span::from(SILENCE))));
            }
        }
    }
}

impl JobStream {
    /// Copies `input` into the job, and what comes back to `output` and `stderr`, until the job's end is done.
    /// The end of either direction is passed on. Returns a process's exit code, and zero for a port.
    ///
    /// If the stream is cut off, the error is of the kind `ConnectionAborted`, and some data may be missing.
    pub async fn copy(
        self,
        mut input: impl AsyncRead + Unpin,
        mut output: impl AsyncWrite + Unpin,
        mut stderr: impl AsyncWrite + Unpin,
    ) -> io::Result<u32> {
        let (mut from_node, mut to_node) = tokio::io::split(self.0);
        let send = async {
            loop {
                let chunk = streams::read_chunk(&mut input).await?;
                let is_end = chunk.is_none();
                // If the connection has broken, the other direction can say why.
                let sent =
                    streams::send(&mut to_node, &frame(chunk.map_or(Frame::End(true), Frame::Data))).await;
                if is_end || sent.is_err() {
                    return std::future::pending().await;
                }
            }
        };
        let receive = async {
            loop {
                match next_frame(&mut from_node).await? {
                    Frame::Data(data) => write_through(&mut output, &data).await?,
                    Frame::Stderr(data) => write_through(&mut stderr, &data).await?,
                    Frame::End(_) => output.shutdown().await?,
                    Frame::Done(code) => return Ok(code),
                    Frame::Problem(why) => return Err(io::Error::new(io::ErrorKind::ConnectionAborted, why)),
                    Frame::Opened(_) => {}
                }
            }
        };
        tokio::select! {
            failed = send => failed,
            done = receive => done,
        }
    }
}

async fn write_through(to: &mut (impl AsyncWrite + Unpin), data: &[u8]) -> io::Result<()> {
    to.write_all(data).await?;
    to.flush().await
}
