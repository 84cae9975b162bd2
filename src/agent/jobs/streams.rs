//! The node's half of a stream into a job: it connects out to the coordinator at which the client waits, gets the
//! job's end from the shim, and moves the data. All that runs on threads of its own, away from the heartbeats.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, Interest};
use tokio::net::unix::pipe;
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::{attempt, relay};
use crate::agent::home::Paths;
use crate::client::{self, Client, StreamConnection};
use crate::model::limits;
use crate::process::{background_runtime, descriptors};
use crate::shim::streams::{ENDED, Target};
use crate::shim::{Order, Reply, SOCKET};
use crate::wire::api::stream_frame::Kind as Frame;
use crate::wire::api::stream_target::Kind;
use crate::wire::api::{self, StreamFrame};
use crate::wire::streams::{self, HEARTBEAT, frame};

/// How long a stream waits for an attempt that has been granted to start here.
const START_WAIT: Duration = Duration::from_secs(10);
/// A stream has up to five descriptors, and the agent must keep enough for its jobs.
const DESCRIPTORS_PER_STREAM: u64 = 8;

type Reader = Box<dyn AsyncRead + Send + Unpin>;
type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// The streams of this node.
#[derive(Default)]
pub struct Streams {
    /// Started for the first stream.
    threads: Option<Runtime>,
    /// Each stream holds a clone of its user's.
    by_user: BTreeMap<String, Arc<()>>,
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.threads.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Streams {
    /// A user gets another only while they have fewer than are free, so that some are left for a newcomer.
    fn take_place(&mut self, user: &str) -> Result<Arc<()>, String> {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let most = (2 * limits::STREAMS_PER_NODE as u64).min(descriptors / DESCRIPTORS_PER_STREAM) as usize;
        let count = |place: &Arc<()>| Arc::strong_count(place) - 1;
        self.by_user.retain(|_, place| count(place) > 0);
        let free = most.saturating_sub(self.by_user.values().map(count).sum());
        let place = self.by_user.entry(user.into()).or_default();
        match count(place) {
            own if own < free => Ok(place.clone()),
            own => Err(format!(
                "{user} has {own} streams open on the job's node, which is the limit; close some"
            )),
        }
    }

    /// Starts the stream of `dispatch`. The result is for the leader, and says whether it has reached its client.
    pub fn start(
        &mut self,
        client: &Client,
        paths: Paths,
        mut dispatch: api::Dispatch,
    ) -> impl Future<Output = Option<api::ErrandResult>> + use<> {
        let (stream, client) = (dispatch.stream.take().unwrap_or_default(), client.clone());
        let (place, (joined, problem)) = (self.take_place(&stream.user), oneshot::channel());
        let task = async move {
            // A pairing is good once. So by joining first, a dispatch that is repeated starts no second process.
            let join =
                async { Ok::<_, String>((place?, client.join_stream(&stream).await.map_err(not_joined)?)) };
            let result = join.await;
            let _gone = joined.send(result.as_ref().err().cloned());
            if let Ok((_place, Some(connection))) = result {
                serve(connection, open(&paths, &dispatch, stream.target)).await;
            }
        };
        self.threads = self.threads.take().or_else(|| background_runtime("streams").ok());
        self.threads.as_ref().map(|threads| threads.spawn(task));
        async { Some(api::ErrandResult { problem: problem.await.ok()?, ..Default::default() }) }
    }
}

fn not_joined(error: client::Error) -> String {
    let cause = if let client::Error::Unreachable { cause, .. } = error { cause } else { error.to_string() };
    format!("the job's node cannot connect to the coordinator: {cause}")
}

/// The job's end of a stream.
struct JobEnd {
    input: Writer,
    output: Reader,
    /// Only a process has this.
    stderr: Option<Reader>,
    /// See [`crate::shim::streams`].
    lifeline: BufReader<UnixStream>,
}

async fn open(
    paths: &Paths,
    dispatch: &api::Dispatch,
    target: Option<api::StreamTarget>,
) -> Result<JobEnd, String> {
    let target = match target.and_then(|target| target.kind).ok_or("the node's agent is too old for that")? {
        Kind::Port(port) => Target::Port(port as u16),
        Kind::Command(command) => Target::Command(command.command),
        Kind::Ssh(ssh) => Target::Ssh { host_key: ssh.host_key, authorized_key: ssh.authorized_key },
    };
    let started = Instant::now();
    let place = loop {
        match relay::find(paths, dispatch) {
            Ok(place) => break place,
            Err(_) if started.elapsed() < START_WAIT => sleep(Duration::from_millis(20)).await,
            Err(_) => return Err("the job has not started on its node yet; try again".into()),
        }
    };
    let ask = async {
        let mut lifeline = UnixStream::connect(place.path().join(SOCKET)).await?;
        attempt::send(&mut lifeline, &Order::Stream(target)).await?;
        let ends = lifeline.async_io(Interest::READABLE, || descriptors::receive(&lifeline)).await?;
        io::Result::Ok((ends, BufReader::new(lifeline)))
    };
    let (ends, mut lifeline) = ask.await.map_err(|_| ENDED)?;
    if ends.is_empty() {
        // An older shim answers with a plain line, whose first byte has just been taken.
        let is_older = lifeline.fill_buf().await.is_ok_and(|rest| rest.starts_with(b"\""));
        return Err(match is_older {
            true => "the job was started by an older gpulease, which cannot do that".into(),
            false => next_reply(&mut lifeline).await.err().unwrap_or(ENDED.into()),
        });
    }
    JobEnd::new(ends, lifeline).map_err(|error| error.to_string())
}

/// A process's exit code, or why the stream must end.
async fn next_reply(lifeline: &mut (impl AsyncBufRead + Unpin)) -> Result<u8, String> {
    let mut line = String::new();
    let _closed = lifeline.read_line(&mut line).await;
    let reply: Reply = serde_json::from_str(&line).map_err(|_| ENDED)?;
    reply.problem.map_or(Ok(reply.code.unwrap_or(1)), Err)
}

impl JobEnd {
    fn new(ends: Vec<OwnedFd>, lifeline: BufReader<UnixStream>) -> io::Result<JobEnd> {
        match <[OwnedFd; 3]>::try_from(ends) {
            Ok([stdin, stdout, stderr]) => Ok(JobEnd {
                input: Box::new(pipe::Sender::from_owned_fd(stdin)?),
                output: Box::new(pipe::Receiver::from_owned_fd(stdout)?),
                stderr: Some(Box::new(pipe::Receiver::from_owned_fd(stderr)?)),
                lifeline,
            }),
            Err(mut ends) => {
                let socket = std::net::TcpStream::from(ends.remove(0));
                socket.set_nonblocking(true).and(socket.set_nodelay(true))?;
                let (output, input) = TcpStream::from_std(socket)?.into_split();
                Ok(JobEnd { input: Box::new(input), output: Box::new(output), stderr: None, lifeline })
            }
        }
    }

    /// Returns the exit code once all has been passed on, or why the stream is cut off.
    async fn pump(
        self,
        from_client: &mut (impl AsyncRead + Unpin),
        to_client: &mpsc::Sender<Frame>,
    ) -> Result<u8, String> {
        let JobEnd { input, output, stderr, lifeline } = self;
        let (from_shim, mut to_shim) = tokio::io::split(lifeline);
        let mut from_shim = BufReader::new(from_shim);
        let ((input_ended, input_end), (exited, exit)) = (oneshot::channel(), oneshot::channel());
        let give_input = async {
            give(from_client, input).await?;
            let _ended = to_shim.write_all(b" ").await;
            let _unheard = input_ended.send(());
            // Reading on shows when the client has gone.
            tokio::io::copy(from_client, &mut tokio::io::sink()).await
        };
        let watch_shim = async {
            let _unheard = exited.send(next_reply(&mut from_shim).await?);
            // A child of the process may keep its output open.
            next_reply(&mut from_shim).await
        };
        let finish = async {
            let take_output = async {
                take(output, Frame::Data, to_client).await?;
                to_client.send(Frame::End(true)).await.map_err(io::Error::other)
            };
            match stderr {
                Some(stderr) => {
                    tokio::try_join!(take_output, take(stderr, Frame::Stderr, to_client))?;
                    exit.await.map_err(io::Error::other)
                }
                None => {
                    take_output.await?;
                    input_end.await.map(|()| 0).map_err(io::Error::other)
                }
            }
        };
        tokio::select! {
            biased;
            Err(why) = watch_shim => Err(why),
            code = finish => code.map_err(|error| format!("the job's end of the connection has failed: {error}")),
            _ = give_input => Err("the client has gone".into()),
        }
    }
}

/// Returns, and closes `input`, when the client has no more or the job takes no more.
async fn give(from_client: &mut (impl AsyncRead + Unpin), mut input: Writer) -> io::Result<()> {
    loop {
        match streams::receive::<StreamFrame>(from_client).await?.kind {
            Some(Frame::Data(data)) if input.write_all(&data).await.is_err() => return Ok(()),
            Some(Frame::End(_)) => return Ok(()),
            _ => {}
        }
    }
}

async fn take(
    mut from: Reader,
    kind: fn(Vec<u8>) -> Frame,
    to_client: &mpsc::Sender<Frame>,
) -> io::Result<()> {
    while let Some(chunk) = streams::read_chunk(&mut from).await? {
        to_client.send(kind(chunk)).await.map_err(io::Error::other)?;
    }
    Ok(())
}

async fn serve(connection: StreamConnection, job_end: impl Future<Output = Result<JobEnd, String>>) {
    let ((mut reader, mut writer), (to_client, mut frames)) =
        (tokio::io::split(connection), mpsc::channel(1));
    // One writer, so that a stream that is cut off never has half a frame before its reason.
    let write = async {
        loop {
            let next = timeout(HEARTBEAT, frames.recv()).await.ok().flatten();
            if streams::send(&mut writer, &next.map(frame).unwrap_or_default()).await.is_err() {
                return;
            }
        }
    };
    let work = async {
        let pump = async {
            let job_end = job_end.await?;
            let _gone = to_client.send(Frame::Opened(true)).await;
            job_end.pump(&mut reader, &to_client).await
        };
        let last = pump.await.map_or_else(Frame::Problem, |code| Frame::Done(code.into()));
        let _gone = to_client.send(last).await;
        // The client closes first. A socket that is closed with input unread would lose its output.
        let _closed = tokio::io::copy(&mut reader, &mut tokio::io::sink()).await;
    };
    tokio::select! {
        () = write => {}
        () = work => {}
    }
}
