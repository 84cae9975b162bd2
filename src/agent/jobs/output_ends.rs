//! Sends the end of each attempt's output to the coordinators, so that it outlasts this node.
//!
//! One call at a time has what is new in several logs, and its answer says when the next may come. The accounts
//! take turns, so that one user's flood delays no other's output.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use prost::Message;
use tokio::sync::Notify;

use crate::agent::home::{Paths, launch_in};
use crate::client::Client;
use crate::model::{FencingToken, limits};
use crate::shim::log;
use crate::wire::{self, api};

/// Beside a log whose end the coordinators have.
const SENT: &str = "sent";
/// Between two looks at the logs, and between two calls while more is waiting than fits in one.
const PAUSE: Duration = Duration::from_secs(1);
const BUSY_PAUSE: Duration = Duration::from_millis(50);
/// After a failure, as from coordinators that are too old, the pause doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(2);

struct Log {
    token: FencingToken,
    identity: api::AttemptIdentity,
    /// Up to where the coordinators have it.
    offset: u64,
}

struct Sender {
    paths: Paths,
    /// By account. Those that were sent last are at the back.
    logs: BTreeMap<String, VecDeque<Log>>,
}

/// The attempts that the sender has yet to hear of.
#[derive(Clone, Default)]
pub struct OutputEnds(Arc<Mutex<Vec<FencingToken>>>);

/// The sender at work.
pub struct Sending {
    stop: Arc<Notify>,
    task: tokio::task::JoinHandle<()>,
}

impl Sender {
    fn add(&mut self, token: FencingToken) {
        let Ok(place) = self.paths.find(token) else { return };
        let Some(launch) = launch_in(&place.path()).filter(|_| !place.path().join(SENT).exists()) else {
            return;
        };
        let identity = wire::identity_to(&wire::identity_of_launch(&launch));
        let logs = self.logs.entry(launch.run_as).or_default();
        logs.push_back(Log { token, identity, offset: 0 });
        logs.drain(..logs.len().saturating_sub(limits::KEPT_ATTEMPTS));
    }

    /// What is new in `log`, or `None` if nothing more is to be sent of it.
    fn news_of(paths: &Paths, log: &Log) -> Option<api::OutputEnd> {
        let (is_last, place) = (!paths.attempt(log.token).exists(), paths.find(log.token).ok()?);
        let chunk = log::read_end(&place.path(), 0, log.offset, limits::OUTPUT_END_BYTES).ok()?;
        let (token, identity) = (log.token, Some(log.identity.clone()));
        let is_empty = chunk.end() == 0;
        let end = api::OutputEnd { token, identity, offset: chunk.start, frames: chunk.frames, is_last };
        Some(end).filter(|_| !(is_last && is_empty))
    }

    fn gather(&mut self) -> Vec<api::OutputEnd> {
        let mut turns: VecDeque<_> = self.logs.values_mut().map(|logs| (logs.len(), logs)).collect();
        turns.rotate_left(fastrand::usize(..=turns.len()));
        let (mut ends, mut bytes) = (Vec::new(), 0);
        while bytes < limits::OUTPUT_CALL_BYTES
            && ends.len() < limits::OUTPUT_CALL_ENDS
            && let Some((unseen, logs)) = turns.pop_front()
        {
            if let Some(log) = logs.pop_front()
                && let Some(end) = Sender::news_of(&self.paths, &log)
            {
                if end.is_last || !end.frames.is_empty() {
                    bytes += end.encoded_len();
                    ends.push(end);
                }
                logs.push_back(log);
            }
            turns.extend((unseen > 1).then_some((unseen.saturating_sub(1), logs)));
        }
        self.logs.retain(|_, logs| !logs.is_empty());
        ends
    }

    fn note_kept(&mut self, ends: &[api::OutputEnd]) {
        let ends: BTreeMap<_, _> = ends.iter().map(|end| (end.token, end)).collect();
        for logs in self.logs.values_mut() {
            logs.retain_mut(|log| {
                let Some(end) = ends.get(&log.token) else { return true };
                log.offset = end.offset + end.frames.len() as u64;
                if end.is_last {
                    let _else_sent_again = std::fs::write(self.paths.log(log.token).join(SENT), "");
                }
                !end.is_last
            });
        }
    }
}

impl OutputEnds {
    fn lock(&self) -> MutexGuard<'_, Vec<FencingToken>> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn follow(&self, token: FencingToken) {
        self.lock().push(token);
    }

    pub fn start(&self, paths: Paths, client: Client, node: String) -> Sending {
        let (stop, sender) = (Arc::new(Notify::new()), Sender { paths, logs: BTreeMap::new() });
        Sending { task: tokio::spawn(self.clone().keep_sending(sender, client, node, stop.clone())), stop }
    }

    async fn keep_sending(self, mut sender: Sender, client: Client, node: String, stop: Arc<Notify>) {
        let (mut pause, mut kept) = (PAUSE, Vec::new());
        loop {
            let is_stopping = tokio::time::timeout(pause, stop.notified()).await.is_ok();
            let (new, noted) = (std::mem::take(&mut *self.lock()), std::mem::take(&mut kept));
            let gather = move || {
                sender.note_kept(&noted);
                new.into_iter().for_each(|token| sender.add(token));
                (sender.gather(), sender)
            };
            let Ok((ends, returned)) = tokio::task::spawn_blocking(gather).await else { return };
            sender = returned;
            let call = api::KeepOutputRequest { node: node.clone(), ends };
            pause = if call.ends.is_empty() {
                PAUSE
            } else if let Ok(answer) = client.keep_output(call.clone()).await {
                let is_full = call.encoded_len() >= limits::OUTPUT_CALL_BYTES
                    || call.ends.len() >= limits::OUTPUT_CALL_ENDS;
                let least = if is_full && answer.is_kept { BUSY_PAUSE } else { PAUSE };
                kept.extend(call.ends.into_iter().filter(|_| answer.is_kept));
                // At random, or the agents that a new leader has heard together would stay together.
                Duration::from_millis(answer.wait_ms).mul_f64(1.0 + fastrand::f64() / 4.0).max(least)
            } else {
                (2 * pause).min(LONGEST_PAUSE)
            };
            if is_stopping {
                return;
            }
        }
    }
}

impl Sending {
    /// Makes one last call, since a machine that shuts down may never be back.
    pub async fn finish(self) {
        self.stop.notify_one();
        let _best_effort = tokio::time::timeout(SHUTDOWN_PATIENCE, self.task).await;
    }
}
