//! Copies a job's output here, attempt after attempt. `logs` is just that.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::news;
use super::single_pass::SinglePass;
use super::submit::{self, patiently};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output;
use crate::client::{self, Client};
use crate::input::JobId;
use crate::model::{RefusalKind, limits};
use crate::wire::api::errand::{Action, Read};
use crate::wire::api::{self, Lease, LeaseStatus};

/// One command on one node of one attempt.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub client: &'a Client,
    pub id: u64,
    pub attempt: u32,
    pub rank: u32,
    pub process: u64,
}

/// Where output goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Sink {
    /// Each stream to its like, untouched.
    Attached,
    /// All to stderr, since stdout is for JSON.
    AttachedAside,
    /// Both to stdout. A terminal gets colours, and no other control sequence.
    Log,
    JsonLines,
}

impl Sink {
    pub fn attached(global: &Global) -> Sink {
        if global.json { Sink::AttachedAside } else { Sink::Attached }
    }

    fn is_attached(self) -> bool {
        matches!(self, Sink::Attached | Sink::AttachedAside)
    }

    fn write(
        self,
        (attempt, rank): (u32, u32),
        api::Output { is_stderr, data }: api::Output,
    ) -> io::Result<()> {
        let mut out = io::stdout();
        match self {
            Sink::AttachedAside => io::stderr().write_all(&data),
            Sink::Attached if is_stderr => io::stderr().write_all(&data),
            Sink::Log if out.is_terminal() => {
                out.write_all(output::tame(&String::from_utf8_lossy(&data)).as_bytes())
            }
            Sink::Attached | Sink::Log => out.write_all(&data),
            Sink::JsonLines => {
                let (stream, text) =
                    (if is_stderr { "stderr" } else { "stdout" }, String::from_utf8_lossy(&data));
                output::json_line(&json!({"attempt": attempt, "rank": rank, "stream": stream, "text": text}))
            }
        }
        .and_then(|()| out.flush())
    }
}

impl Remote<'_> {
    pub async fn send(self, action: Action) -> client::Result<api::ErrandResult> {
        let errand = Some(api::Errand { process: self.process, action: Some(action) });
        self.client
            .relay(api::RelayRequest { id: self.id, attempt: self.attempt, rank: self.rank, errand })
            .await
    }

    /// Tries for as long as the attempt lasts, since its node may come back.
    pub async fn insist(self, action: Action) -> client::Result<api::ErrandResult> {
        loop {
            match self.send(action.clone()).await {
                Err(error) if matches!(error.refusal(), None | Some(RefusalKind::Conflict)) => {
                    let lease = patiently(async || self.client.lease(self.id).await).await?;
                    if lease.attempt != self.attempt || !lease.is_held() {
                        return self.send(action).await;
                    }
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
                answer => return answer,
            }
        }
    }

    fn tell_of_kept_end(self, result: &api::ErrandResult) {
        let Some(why) = result.kept_because.as_ref().filter(|_| !result.output.is_empty()) else { return };
        let (attempt, rank) = (self.attempt, self.rank);
        let part = if result.dropped == 0 { "output" } else { "end of the output" };
        let lateness = if result.is_over { "" } else { ", which may lack the latest lines" };
        output::note(format!(
            "gpulease: {why}; this is the coordinators' copy of the {part} of attempt {attempt}, rank {rank}{lateness}"
        ));
    }

    /// Copies the last `lines` lines, and returns where they end. The node can skip to about its last 200 KiB, and only
    /// if those have too few lines is the whole log read.
    async fn copy_tail(self, sink: Sink, lines: usize) -> Result<u64, Failure> {
        let read = async |offset, tail| {
            let result =
                self.send(Action::Read(Read { offset, wait_ms: 0, acknowledge: false, tail })).await?;
            result.problem.clone().map_or(Ok(result), |problem| Err(Failure::new(problem)))
        };
        let near_end = read(0, true).await?;
        self.tell_of_kept_end(&near_end);
        let (mut output, mut end) = (near_end.output, near_end.offset);
        if !keep_last_lines(&mut output, lines) && near_end.dropped > 0 && near_end.kept_because.is_none() {
            let mut offset = 0;
            output.clear();
            while offset < end {
                let part = read(offset, false).await?;
                if part.output.is_empty() {
                    break;
                }
                // What lies before a gap is the log's beginning, and not among its last lines.
                if part.dropped > 0 {
                    output.clear();
                }
                output.extend(part.output);
                offset = part.offset;
            }
            keep_last_lines(&mut output, lines);
            end = end.max(offset);
        }
        output.into_iter().try_for_each(|part| sink.write((self.attempt, self.rank), part))?;
        Ok(end)
    }

    /// Until the command is over or, unless `follows`, up to the present. Returns an exec's exit code.
    pub async fn copy(
        self,
        sink: Sink,
        follows: bool,
        once: Option<&SinglePass>,
        mut offset: u64,
    ) -> Result<Option<u32>, Failure> {
        let wait_ms = if follows { limits::ERRAND_WAIT.as_millis() as u32 } else { 0 };
        loop {
            let read = Action::Read(Read { offset, wait_ms, acknowledge: sink.is_attached(), tail: false });
            let result = if follows { self.insist(read).await } else { self.send(read).await }?;
            if let Some(problem) = result.problem {
                return Err(Failure::new(problem));
            }
            self.tell_of_kept_end(&result);
            if result.dropped > 0 && result.kept_because.is_none() {
                output::note(format!("gpulease: {} bytes of output are no longer kept", result.dropped));
            }
            let (is_empty, place) = (result.output.is_empty(), (self.attempt, self.rank));
            let output = match once {
                Some(once) => once.admit(self, sink, result.output).await?,
                None => result.output,
            };
            // A reader that is slow, such as a pager, must not hold up renewals and signals.
            let write = move || output.into_iter().try_for_each(|output| sink.write(place, output));
            tokio::task::spawn_blocking(write).await.map_err(Failure::new)?.map_err(|error| {
                match error.kind() {
                    // As a local command would die of SIGPIPE.
                    io::ErrorKind::BrokenPipe => Failure::silent(if sink.is_attached() { 141 } else { 0 }),
                    _ => Failure::unwritable(error),
                }
            })?;
            if result.is_over || (is_empty && !follows) {
                return Ok(result.exit_code);
            }
            offset = offset.max(result.offset);
        }
    }
}

/// Returns whether there were more. A last line without its newline counts.
fn keep_last_lines(output: &mut Vec<api::Output>, lines: usize) -> bool {
    let bytes = output
        .iter()
        .enumerate()
        .flat_map(|(part, output)| output.data.iter().enumerate().map(move |(at, &byte)| (part, at, byte)));
    let mut line_ends =
        bytes.rev().enumerate().filter(|&(from_end, (.., byte))| from_end == 0 || byte == b'\n');
    let Some((_, (part, at, _))) = line_ends.nth(lines) else { return false };
    output[part].data.drain(..=at);
    output.drain(..part);
    output.retain(|part| !part.data.is_empty());
    true
}

pub struct Follower<'a> {
    pub client: &'a Client,
    pub sink: Sink,
    pub follows: bool,
    pub only_rank: Option<u32>,
    /// Start with so many lines of the latest attempt.
    pub tail: Option<u32>,
    /// Absent if the output of one attempt may follow that of another.
    pub once: Option<&'a SinglePass>,
}

impl Follower<'_> {
    /// Returns the job as it was last seen, and whether all its output could be read.
    pub async fn copy_all(&self, mut lease: Lease) -> Result<(Lease, bool), Failure> {
        let (mut next, mut is_whole) = (if self.tail.is_some() { lease.attempt } else { 1 }, true);
        let latest = lease.attempt;
        loop {
            let past = lease.job.iter().flat_map(|job| &job.past).map(|it| (it.number, it.nodes.len()));
            let present = lease.is_held().then_some((lease.attempt, lease.slices.len()));
            for (attempt, nodes) in past.chain(present).collect::<Vec<_>>() {
                if attempt >= next {
                    is_whole &= self
                        .copy_attempt(
                            lease.id,
                            attempt,
                            nodes as u32,
                            self.tail.filter(|_| attempt == latest),
                        )
                        .await?;
                    next = attempt + 1;
                }
            }
            if !self.follows || lease.status() == LeaseStatus::Ended {
                return Ok((lease, is_whole));
            }
            lease = patiently(async || self.client.next_state(&lease).await).await?;
        }
    }

    async fn copy_rank(&self, remote: Remote<'_>, tail: Option<u32>) -> Outcome {
        let offset = match tail {
            Some(lines) => remote.copy_tail(self.sink, lines as usize).await?,
            None => 0,
        };
        if tail.is_none() || self.follows {
            remote.copy(self.sink, self.follows, self.once, offset).await?;
        }
        Ok(())
    }

    async fn copy_attempt(
        &self,
        id: u64,
        attempt: u32,
        nodes: u32,
        tail: Option<u32>,
    ) -> Result<bool, Failure> {
        let copy = async |rank| match self
            .copy_rank(Remote { client: self.client, id, attempt, rank, process: 0 }, tail)
            .await
        {
            Ok(()) => Ok(true),
            Err(failure) => match failure.about_one_node() {
                Some(why) => {
                    output::note(format!(
                        "gpulease: the output of attempt {attempt}, rank {rank}, cannot be read in full: {why}"
                    ));
                    Ok(false)
                }
                None => Err(failure),
            },
        };
        let ranks = self.only_rank.map_or(0..nodes, |rank| rank..rank.saturating_add(1));
        let copies =
            stream::iter(ranks).map(copy).buffer_unordered(if self.follows { nodes as usize } else { 1 });
        copies.try_fold(true, async |all, one| Ok(all && one)).await
    }
}

/// The job, which must be one.
pub async fn find(client: &Client, job: JobId) -> Result<Lease, Failure> {
    let lease = client.lease(submit::resolve(client, job).await?).await?;
    match lease.job {
        Some(_) => Ok(lease),
        None => Err(Failure::new(format!("lease {job} is held by a client, and is no job"))),
    }
}

pub async fn logs(
    global: &Global,
    job: JobId,
    follows: bool,
    only_rank: Option<u32>,
    tail: Option<u32>,
) -> Outcome {
    let client = global.client()?;
    let sink = if global.json { Sink::JsonLines } else { Sink::Log };
    let lease = find(&client, job).await?;
    let follower = Follower { client: &client, sink, follows, only_rank, tail, once: None };
    let (lease, is_whole) = tokio::select! {
        copied = follower.copy_all(lease.clone()) => copied?,
        Err(error) = news::follow(&client, lease), if follows => return Err(error.into()),
    };
    if lease.attempt == 0 {
        output::note(format!("job {job} has not started: {}", lease.reason()));
    }
    if is_whole { Ok(()) } else { Err(Failure::silent(crate::cli::failure::FAILED)) }
}
