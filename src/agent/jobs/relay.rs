//! Does what users ask of an attempt: reads its log, and passes the rest on to its shim.

use std::io;
use std::time::Duration;

use prost::Message;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};

use super::attempt::{abandoned_record, send};
use crate::agent::home::{Paths, Place, identity_in};
use crate::model::limits;
use crate::shim::{self, Encoded, Order, Reply, SOCKET, log};
use crate::wire;
use crate::wire::api::errand::Action;
use crate::wire::api::{self, ErrandResult};

/// A little less than the leader waits.
const PATIENCE: Duration = Duration::from_secs(6);
/// The same for a read, beyond its wait.
const READ_PATIENCE: Duration = Duration::from_secs(1);
const START_WAIT: Duration = Duration::from_secs(1);

pub(super) enum Absence {
    NotHere,
    /// The attempt that has the token here is another's.
    Taken,
}

/// The directory of the very attempt that `dispatch` is for. The token alone does not name it: coordinators
/// whose disks were put back give the same tokens again, to other users' jobs.
pub(super) fn find(paths: &Paths, dispatch: &api::Dispatch) -> Result<Place, Absence> {
    let place = paths.find(dispatch.token).map_err(|_| Absence::NotHere)?;
    let Some(meant) = dispatch.identity.as_ref().map(wire::identity_from) else { return Ok(place) };
    let is_retired = !paths.attempt(dispatch.token).exists();
    match identity_in(&place.path()) {
        Some(here) if here.is_same(&meant) => Ok(place),
        // An older agent kept no identity. But a log is not that of an attempt that has yet to end.
        None if !(is_retired && dispatch.is_wanted) => Ok(place),
        _ if is_retired && dispatch.is_wanted => Err(Absence::NotHere),
        _ => Err(Absence::Taken),
    }
}

/// `None` if the caller had better try again.
pub async fn run(paths: Paths, mut dispatch: api::Dispatch) -> Option<ErrandResult> {
    let api::Errand { process, action } = dispatch.errand.take()?;
    let over =
        |problem: &str| ErrandResult { is_over: true, problem: Some(problem.into()), ..Default::default() };
    let Some(action) = action else { return Some(over("the node's agent is too old for that")) };
    let started = Instant::now();
    let place = loop {
        match (find(&paths, &dispatch), &action) {
            (Ok(place), _) => break place,
            (Err(Absence::Taken), _) => {
                return Some(over(
                    "it has not run there: its node has another job's attempt under its fencing token",
                ));
            }
            (Err(_), _) if !dispatch.is_wanted => return Some(over("its node no longer has its log")),
            (Err(_), _) if started.elapsed() < START_WAIT => sleep(Duration::from_millis(5)).await,
            (Err(_), Action::Read(_) | Action::Write(_)) => return Some(ErrandResult::default()),
            (Err(_), _) if started.elapsed() < PATIENCE => sleep(Duration::from_millis(50)).await,
            (Err(_), _) => return None,
        }
    };
    let read_from = if let Action::Read(read) = &action { Some(*read) } else { None };
    let is_exec = matches!(action, Action::Exec(_));
    let patience =
        read_from.map_or(PATIENCE, |read| Duration::from_millis(read.wait_ms.into()) + READ_PATIENCE);
    let reply = match timeout(patience, ask(&place, Order::Errand { process, errand: for_shim(action) }))
        .await
    {
        Ok(Some(reply)) => reply,
        Ok(None) => {
            Reply { is_over: true, problem: is_exec.then(|| "the job has ended".into()), ..Reply::default() }
        }
        // A shim that is stuck still has a log.
        Err(_) => read_from.map(|_| Reply::default())?,
    };
    let Reply { offset, is_over, code, problem, step } = reply;
    let step = step.and_then(|Encoded(bytes)| api::StepResult::decode(bytes.as_slice()).ok());
    let result = ErrandResult {
        offset,
        is_over,
        exit_code: code.map(Into::into),
        problem,
        step,
        ..Default::default()
    };
    let Some(read) = read_from else { return Some(result) };
    let read = tokio::task::spawn_blocking(move || with_output(&place, process, read, result)).await.ok()?;
    Some(read.unwrap_or_else(|error| over(&format!("its log cannot be read: {error}"))))
}

fn for_shim(action: Action) -> shim::Errand {
    let size = |terminal: api::Terminal| (terminal.rows as u16, terminal.columns as u16);
    match action {
        Action::Read(it) => {
            shim::Errand::Await { offset: it.offset, wait_ms: it.wait_ms.into(), acknowledge: it.acknowledge }
        }
        Action::Write(it) => shim::Errand::Write { offset: it.offset, data: it.data, is_last: it.is_last },
        Action::Signal(it) => shim::Errand::Signal { number: it.number as i32, key: it.key },
        Action::Step(it) => shim::Errand::Step(Encoded(it.encode_to_vec())),
        Action::Resize(it) => shim::Errand::Resize(size(it)),
        Action::Exec(it) => shim::Errand::Exec { command: it.command, terminal: it.terminal.map(size) },
    }
}

/// `None` once the shim has gone.
async fn ask(place: &Place, order: Order) -> Option<Reply> {
    let exchange = async || -> io::Result<Reply> {
        let (mut stream, mut line) = (UnixStream::connect(place.path().join(SOCKET)).await?, String::new());
        send(&mut stream, &order).await?;
        BufReader::new(stream).read_line(&mut line).await?;
        Ok(serde_json::from_str(&line)?)
    };
    loop {
        match exchange().await {
            Ok(reply) => return Some(reply),
            Err(_) if matches!(abandoned_record(place), Ok(None)) => sleep(Duration::from_millis(2)).await,
            Err(_) => return None,
        }
    }
}

/// `result` is from before the read, so if it says that no more comes, none does.
fn with_output(
    place: &Place,
    process: u64,
    read: api::errand::Read,
    result: ErrandResult,
) -> io::Result<ErrandResult> {
    let read_chunk = if read.tail { log::read_end } else { log::read };
    let chunk = read_chunk(&place.path(), process, read.offset, limits::ERRAND_BYTES)?;
    let is_over = result.is_over && log::read(&place.path(), process, chunk.end(), 0)?.frames.is_empty();
    Ok(ErrandResult {
        output: wire::output_from(&chunk.frames, read.acknowledge),
        offset: chunk.end(),
        dropped: chunk.start - read.offset,
        is_over,
        ..result
    })
}
