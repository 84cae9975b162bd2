//! `run` and `exec`: a command on a node, as if it ran here.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::sync::watch;

use super::follow::{self, Follower, Remote, Sink};
use super::job_flags;
use super::news::{self, News};
use super::single_pass::{self, SinglePass};
use super::submit::{self, patiently};
use super::terminal::{self, Input, Keys, Raw};
use crate::cli::args::Global;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::leases::guard::PASSED_ON;
use crate::cli::signals::{self, Signals};
use crate::cli::{json, output, request};
use crate::client::Client;
use crate::config::random_number;
use crate::input::JobId;
use crate::model::{RefusalKind, Span};
use crate::wire::api::errand::{self, Action};
use crate::wire::api::{self, Lease, LeaseStatus};

/// A second Ctrl-C within this long cancels the job, whatever it made of the first.
const INSISTENCE: Duration = Duration::from_secs(1);
/// How often an exec says that its caller is still there.
const KEEPALIVE: Duration = Duration::from_secs(15);
const PARTING: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    request: request::Args,
    #[command(flatten)]
    job: job_flags::Args,
    /// Start it again after a preemption even if its output has gone to a pipe or a file, which then gets
    /// that output twice. --retries allows this too
    #[arg(long)]
    restart: bool,
    /// The command
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD", help_heading = None)]
    command: Vec<String>,
}

fn catch_signals() -> std::io::Result<Signals> {
    Signals::catch(&[&PASSED_ON[..], &[Signal::SIGWINCH]].concat())
}

fn action_for(signal: Signal) -> Option<Action> {
    match signal {
        Signal::SIGWINCH => terminal::size().map(Action::Resize),
        _ => Some(Action::Signal(errand::Signal { number: signal as u32, key: random_number() })),
    }
}

pub async fn run(global: &Global, args: Args) -> Outcome {
    let is_on_one_node = args.request.unchecked()?.request.is_none_or(|it| it.nodes() <= 1);
    let (input, terminal) =
        (terminal::has_input(), terminal::size().filter(|_| is_on_one_node && !global.json));
    let program = api::Program { command: args.command, input, terminal, ..Default::default() };
    let mut draft = args.job.draft(global, &args.request, program, None)?;
    draft.call.attached = true;
    let once = (!args.restart && draft.call.retries() == 0).then(SinglePass::default);
    let (client, mut signals) = (global.client()?, catch_signals()?);
    let lease = tokio::select! {
        lease = draft.submit(&client) => lease?,
        signal = signals.next_stopping() => return Err(Failure::silent(signals::exit_code(signal))),
    };
    let job = Attached {
        client: &client,
        id: lease.id,
        latest: watch::Sender::new(lease.clone()),
        interrupted: Cell::new(None),
        keys: Arc::default(),
    };
    let follower = Follower {
        client: &client,
        sink: Sink::attached(global),
        follows: true,
        tail: None,
        only_rank: None,
        once: once.as_ref(),
    };
    let ended = tokio::select! {
        ended = follower.copy_all(lease) => ended.map(|(lease, _)| lease),
        Err(failure) = job.track() => Err(failure),
        failure = job.pass_signals(&mut signals) => Err(failure),
        failure = job.await_start(global.timeout) => Err(failure),
        () = job.keys.escape.notified() => Err(Failure::silent(signals::exit_code(Signal::SIGINT))),
        never = job.renew() => match never {},
        failure = job.give_input(terminal.is_some()), if input => Err(failure),
    };
    if ended.is_err() && client.with_timeout(PARTING).cancel(job.id, false).await.is_err() {
        output::note(format!(
            "job {} could not be cancelled from here; if it still runs, it is stopped when its TTL ends",
            job.id
        ));
    }
    let lease = ended?;
    if global.json {
        output::json_line(&json::lease(&lease))?;
    }
    let code = submit::exit_code(&lease);
    // The command's own failure is its own to explain.
    let last_attempt = lease.job.as_ref().and_then(|job| job.past.last());
    let is_own_failure =
        lease.outcome() == api::Outcome::Failed && last_attempt.is_some_and(|attempt| attempt.is_plain_exit);
    if code != 0 && !is_own_failure {
        submit::explain(&lease);
    }
    let was_not_retried = |job: &api::Job| job.reason_code() == "hung" && job.retries_used < job.retries;
    if lease.outcome() == api::Outcome::Preempted
        || (once.is_some() && lease.job.as_ref().is_some_and(was_not_retried))
    {
        output::note(format!("gpulease: {}", single_pass::ADVICE));
    }
    if code == 0 { Ok(()) } else { Err(Failure::silent(code)) }
}

/// A restart in place may be too quick for its other states to be seen, so this says why there was one.
/// `told` is how many there had been.
fn restart_in_place(lease: &Lease, told: &mut u32) -> Option<String> {
    let job = lease.job.as_ref()?;
    let restarts = job.recovery.as_ref()?.restarts_in_place;
    let last = job.past.last().filter(|_| std::mem::replace(told, restarts) < restarts)?;
    Some(format!(", in place; attempt {} ended: {}", last.number, last.reason))
}

struct Attached<'a> {
    client: &'a Client,
    id: u64,
    latest: watch::Sender<Lease>,
    /// The attempt that was told to stop from here, after which there must be no other.
    interrupted: Cell<Option<(u32, Signal)>>,
    keys: Arc<Keys>,
}

impl Attached<'_> {
    fn remote(&self, attempt: u32, rank: u32) -> Remote<'_> {
        Remote { client: self.client, id: self.id, attempt, rank, process: 0 }
    }

    /// Keeps `latest` so, and tells of what the job's output does not.
    async fn track(&self) -> Result<Infallible, Failure> {
        let (mut lease, mut news) = (self.latest.borrow().clone(), News::default());
        let mut restarts = 0;
        while lease.status() != LeaseStatus::Ended {
            let is_next = |(attempt, _): &(u32, Signal)| lease.attempt != *attempt || !lease.is_held();
            if let Some((_, signal)) = self.interrupted.get().filter(is_next) {
                return Err(Failure::silent(signals::exit_code(signal)));
            }
            match lease.status() {
                LeaseStatus::Running if lease.attempt == 1 => {}
                // That is among the news.
                LeaseStatus::Paused => {}
                LeaseStatus::Running => output::note(format!(
                    "gpulease: job {} runs again, as attempt {}{}",
                    lease.id,
                    lease.attempt,
                    output::or_blank(restart_in_place(&lease, &mut restarts))
                )),
                status => output::note(format!(
                    "gpulease: job {} is {}: {}",
                    lease.id,
                    status.word(),
                    lease.reason()
                )),
            }
            let before = (lease.status, lease.attempt);
            while (lease.status, lease.attempt) == before {
                news.tell([&lease]);
                lease = patiently(async || self.client.next_state(&lease).await).await?;
            }
            if self.keys.has_interrupted.load(Relaxed) && self.interrupted.get().is_none() {
                self.interrupted.set(Some((before.1, Signal::SIGINT)));
            }
            self.latest.send_replace(lease.clone());
        }
        pending().await
    }

    async fn renew(&self) -> Infallible {
        let ttl =
            Duration::from_millis(self.latest.borrow().request.as_ref().map_or(0, api::Request::ttl_ms));
        loop {
            tokio::time::sleep(ttl / 4).await;
            while self.client.renew(self.id, None).await.is_err_and(|error| error.refusal().is_none()) {}
        }
    }

    async fn await_start(&self, limit: Option<Duration>) -> Failure {
        let (mut changes, limit) = (self.latest.subscribe(), limit.unwrap_or(Duration::MAX));
        let has_started = |lease: &Lease| lease.attempt > 0 || lease.status() == LeaseStatus::Ended;
        if tokio::time::timeout(limit, changes.wait_for(has_started)).await.is_ok() {
            return pending().await;
        }
        let message = format!(
            "not granted within {}, and withdrawn: {}",
            Span::from(limit),
            self.latest.borrow().reason()
        );
        Failure::refused(RefusalKind::NoRoom, message)
    }

    /// Each attempt gets all of stdin. Returns if one cannot, since it might succeed on a part.
    async fn give_input(&self, has_terminal: bool) -> Failure {
        let (mut changes, mut input) =
            (self.latest.subscribe(), Input::new(has_terminal.then(|| self.keys.clone())));
        loop {
            let Ok(attempt) = changes.wait_for(Lease::is_held).await.map(|lease| lease.attempt) else {
                return pending().await;
            };
            if !input.can_start_over() {
                let (id, most) = (self.id, terminal::KEPT_INPUT >> 20);
                return Failure::new(format!(
                    "job {id} is cancelled: over {most} MiB of input cannot be given again; have it read a file"
                ));
            }
            let _raw = has_terminal.then(Raw::enter);
            tokio::select! {
                () = async { input.forward(self.remote(attempt, 0)).await; pending().await } => {}
                _ = changes.wait_for(|lease| lease.attempt != attempt || !lease.is_held()) => {}
            }
        }
    }

    /// Returns when the job is to be cancelled.
    async fn pass_signals(&self, signals: &mut Signals) -> Failure {
        let (mut sending, mut last_interrupt) = (FuturesUnordered::new(), None::<Instant>);
        loop {
            let signal = tokio::select! {
                signal = signals.next() => signal,
                Some(_) = sending.next() => continue,
            };
            let lease = self.latest.borrow().clone();
            if signals::is_stopping(signal) {
                let insists = signal == Signal::SIGINT
                    && last_interrupt.replace(Instant::now()).is_some_and(|it| it.elapsed() < INSISTENCE);
                if insists || !lease.is_held() {
                    return Failure::silent(signals::exit_code(signal));
                }
                self.interrupted.set(Some((lease.attempt, signal)));
            }
            if let Some(action) = action_for(signal).filter(|_| lease.is_held()) {
                let ranks = 0..lease.slices.len() as u32;
                sending.push(join_all(
                    ranks.map(|rank| self.remote(lease.attempt, rank).insist(action.clone())),
                ));
            }
        }
    }
}

pub async fn exec(global: &Global, job: JobId, rank: u32, command: Vec<String>) -> Outcome {
    let (client, mut signals) = (global.client()?, catch_signals()?);
    let lease = follow::find(&client, job).await?;
    if !lease.is_held() {
        let state = news::explained(&lease.status().word(), &lease);
        return Err(Failure::new(format!("exec needs it running, and job {job} is {state}")));
    }
    let remote = Remote {
        client: &client,
        id: lease.id,
        attempt: lease.attempt,
        rank,
        process: random_number().max(1),
    };
    let terminal = terminal::size().filter(|_| !global.json);
    // The node chooses, since the job has its submitter's SHELL and a container may lack that one.
    let shell = || {
        ["sh", "-c", r#"exec "$(command -v "$SHELL" || command -v bash || echo sh)""#]
            .map(String::from)
            .into()
    };
    let command = if command.is_empty() { shell() } else { command };
    if let Some(problem) = remote.send(Action::Exec(errand::Exec { command, terminal })).await?.problem {
        return Err(Failure::new(problem));
    }
    let _raw = terminal.and_then(|_| Raw::enter());
    let keys = Arc::<Keys>::default();
    let give_input = async {
        match terminal::has_input() {
            true => Input::new(terminal.map(|_| keys.clone())).forward(remote).await,
            false => drop(
                remote.insist(Action::Write(errand::Write { is_last: true, ..Default::default() })).await,
            ),
        }
        pending::<Infallible>().await
    };
    let pass_signals = async {
        loop {
            let signal = tokio::time::timeout(KEEPALIVE, signals.next()).await.ok();
            let action = signal.and_then(action_for).unwrap_or(Action::Signal(errand::Signal::default()));
            // Ctrl-C must work also when the node cannot be reached.
            let is_sent =
                tokio::time::timeout(PARTING, remote.send(action)).await.is_ok_and(|sent| sent.is_ok());
            if let Some(signal) = signal.filter(|&signal| signals::is_stopping(signal) && !is_sent) {
                return signal;
            }
        }
    };
    let code = tokio::select! {
        code = remote.copy(Sink::attached(global), true, None, 0) => code,
        signal = pass_signals => Err(Failure::silent(signals::exit_code(signal))),
        () = keys.escape.notified() => Err(Failure::silent(signals::exit_code(Signal::SIGINT))),
        never = give_input => match never {},
    };
    if code.is_err() {
        let hang_up = Action::Signal(errand::Signal { number: Signal::SIGHUP as u32, key: random_number() });
        let _killed_in_a_minute = tokio::time::timeout(PARTING, remote.send(hang_up)).await;
    }
    let killed = || {
        Failure::new("the job has ended, and the command with it")
            .with_code(signals::exit_code(Signal::SIGKILL))
    };
    let code = code?.ok_or_else(killed)? as u8;
    if global.json {
        output::json_line(&json!({"id": lease.id, "job_id": lease.id, "exit_code": code}))?;
    }
    if code == 0 { Ok(()) } else { Err(Failure::silent(code)) }
}
