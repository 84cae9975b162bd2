//! Follows the progress of a watched attempt, on a thread of its own, and keeps the agent told of it.
//!
//! The state is here and not in the agent, so that it outlasts the agent. The leader decides what is a hang.

mod lines;
mod tracker;
mod writes;

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, send};
use prost::Message;
use serde::{Deserialize, Serialize};

use self::lines::ProgressPipe;
use self::tracker::Tracker;
use self::writes::Sampler;
use super::orders::Running;
use super::{Encoded, Plan, lock};
use crate::client::now;
use crate::config::files::{self, at};
use crate::model::{RankEvidence, Span, Time};
use crate::wire::{self, api};

/// In the attempt's directory: its last `Activity`, for an agent that was away when it ended.
pub const ACTIVITY_FILE: &str = "activity";
/// In [`super::Footprint::files`].
const PROGRESS_FILE: &str = "progress";
const LOOK_MS: u16 = 100;
/// Between two updates without news. Checkpoints and saves are news no more often, since news costs a log entry.
const UPDATE_EVERY: Span = Span::secs(1);
/// A longer gap between two looks counts only as this, since the whole machine may have stood still.
const LONGEST_TICK: Span = Span::secs(2);
/// A flood of lines is slowed to this.
const LINE_BYTES_PER_SECOND: f64 = (1 << 20) as f64;
/// Sampling the job's processes takes at most a hundredth of the time.
const SAMPLE_COST_FACTOR: u64 = 100;

/// A line from the shim, on the connection that brings it the agent's desires.
#[derive(Serialize, Deserialize)]
pub struct Update {
    /// An `Activity` of the API.
    pub activity: Encoded,
    /// The leader is to hear of it at once.
    pub is_news: bool,
}

pub struct Progress {
    started: Time,
    /// The pipe's, to wait on without the lock.
    readable: OwnedFd,
    state: Mutex<State>,
}

struct State {
    tracker: Tracker,
    pipe: ProgressPipe,
    looked_at: Time,
    output_bytes: u64,
    checkpoints: u64,
    /// The shim keeps the job waiting, since nobody reads its output.
    is_held_back: bool,
    evidence: Vec<RankEvidence>,
    agent: Option<UnixStream>,
    /// What the agent was last told as news, and when. `None` if it has been told nothing.
    told: Option<(Headline, Time)>,
    updated_at: Time,
}

/// The part of the state whose changes are news.
#[derive(Clone, Copy, PartialEq)]
struct Headline {
    is_stalled: bool,
    has_steps: bool,
    has_evidence: bool,
    is_saving: bool,
    checkpoints: u64,
}

/// The value of `GPULEASE_PROGRESS_FILE`. A job that is not watched can write its lines all the same.
pub(super) fn path_for(plan: &Plan) -> std::path::PathBuf {
    plan.monitoring.as_ref().map_or("/dev/null".into(), |_| plan.footprint.files.join(PROGRESS_FILE))
}

/// What the shim of the attempt in `dir` has left there.
pub fn last_activity(dir: &Path) -> Option<api::Activity> {
    api::Activity::decode(std::fs::read(dir.join(ACTIVITY_FILE)).ok()?.as_slice()).ok()
}

impl Progress {
    /// `None` if the attempt is not watched. The job's directory of files must exist.
    pub(super) fn create(plan: &Plan, owner: u32) -> io::Result<Option<Progress>> {
        let Some(Encoded(monitoring)) = &plan.monitoring else { return Ok(None) };
        let (stall, longest_pause) = wire::monitoring_from(&api::Monitoring::decode(monitoring.as_slice())?);
        let (path, started) = (path_for(plan), now());
        let pipe = ProgressPipe::create(&path, owner).map_err(at(&path))?;
        let readable = pipe.descriptor().try_clone_to_owned()?;
        let state = State {
            tracker: Tracker::new(stall, longest_pause),
            pipe,
            looked_at: started,
            output_bytes: 0,
            checkpoints: 0,
            is_held_back: false,
            evidence: Vec::new(),
            agent: None,
            told: None,
            updated_at: started,
        };
        Ok(Some(Progress { started, readable, state: Mutex::new(state) }))
    }

    /// From now on the updates go to this connection.
    pub(super) fn report_to(&self, agent: &UnixStream) {
        let mut state = lock(&self.state);
        (state.agent, state.told) = (agent.try_clone().ok(), None);
    }

    /// See [`Tracker::last_progress_of`].
    pub(super) fn last_progress_of(&self, rank: u32) -> (Option<u64>, Option<Span>) {
        lock(&self.state).tracker.last_progress_of(rank)
    }

    pub(super) fn keep_evidence(&self, evidence: Vec<RankEvidence>) {
        lock(&self.state).evidence = evidence;
    }

    /// Runs for as long as the shim does.
    pub(super) fn follow(&self, job: &Arc<Running>) {
        let (mut sampler, mut sample_at) = (Sampler::new(self.started), self.started);
        loop {
            let _interrupted = poll(&mut [PollFd::new(self.readable.as_fd(), PollFlags::POLLIN)], LOOK_MS);
            let mut state = lock(&self.state);
            let read_bytes = state.look(job, self.started);
            // A write since the last sample may be all that keeps the job from being stopped.
            let was_hung = state.told.is_some_and(|(told, _)| told.is_stalled && !told.is_saving);
            let is_newly_hung = !was_hung && state.tracker.is_stalled() && !state.is_saving();
            if now() >= sample_at || (is_newly_hung && state.agent.is_some()) {
                let usual_gap = Span(state.tracker.limit().0 / 8).min(UPDATE_EVERY);
                drop(state);
                let began = now();
                let writes = sampler.sample(&job.plan.footprint, began);
                state = lock(&self.state);
                // However costly, it must see a save several times within the limit.
                let affordable = Span((now() - began).0 * SAMPLE_COST_FACTOR);
                sample_at = began + affordable.min(Span(state.tracker.limit().0 / 4)).max(usual_gap);
                state.tracker.note_writes(writes);
            }
            state.update_agent(self.started);
            drop(state);
            let for_flood = Duration::from_secs_f64(read_bytes as f64 / LINE_BYTES_PER_SECOND);
            std::thread::sleep(for_flood.max(Duration::from_millis(1)));
        }
    }

    /// To be called once the job has no process left.
    pub(super) fn finish(&self, job: &Running) {
        let mut state = lock(&self.state);
        state.look(job, self.started);
        state.told = None;
        state.update_agent(self.started);
        let bytes = state.activity(self.started).encode_to_vec();
        let _the_disk_is_full =
            files::private().open(ACTIVITY_FILE).and_then(|mut file| io::Write::write_all(&mut file, &bytes));
    }
}

impl State {
    /// Takes in the signs that cost little to look for. Returns how much was read from the pipe.
    fn look(&mut self, job: &Running, started: Time) -> usize {
        let (time, footprint) = (now(), &job.plan.footprint);
        let elapsed = time - std::mem::replace(&mut self.looked_at, time);
        let (own_bytes, is_own_held) = {
            let output = job.own.output();
            (output.stored_bytes, output.is_held_back)
        };
        self.is_held_back = is_own_held || job.steps.is_held_back();
        if !(self.is_held_back || job.is_frozen.load(SeqCst) || footprint.is_pulling()) {
            self.tracker.advance(elapsed.min(LONGEST_TICK));
        }
        let output_bytes = own_bytes + job.steps.output_bytes.load(SeqCst);
        if std::mem::replace(&mut self.output_bytes, output_bytes) != output_bytes {
            self.tracker.note_output();
        }
        let (lines, read_bytes) = self.pipe.read(time);
        lines.into_iter().for_each(|line| self.tracker.note_line(line, time - started));
        let checkpoints = footprint.checkpoints();
        if checkpoints > self.checkpoints {
            self.checkpoints = checkpoints;
            self.tracker.note_checkpoint();
        }
        read_bytes
    }

    /// The job's other nodes wait for one that is held back, so that must excuse them as a save does.
    fn is_saving(&self) -> bool {
        self.is_held_back || self.tracker.is_saving()
    }

    fn activity(&self, started: Time) -> api::Activity {
        let mut activity = self.tracker.activity(now() - started);
        (activity.is_saving, activity.evidence) = (self.is_saving(), self.evidence.clone());
        wire::activity_to(&activity)
    }

    fn update_agent(&mut self, started: Time) {
        let Some(agent) = &self.agent else { return };
        let headline = Headline {
            is_stalled: self.tracker.is_stalled(),
            has_steps: self.tracker.has_steps(),
            has_evidence: !self.evidence.is_empty(),
            is_saving: self.is_saving(),
            checkpoints: self.checkpoints,
        };
        let is_news = self.told.is_none_or(|(told, told_at)| {
            let urgent = Headline { is_saving: told.is_saving, checkpoints: told.checkpoints, ..headline };
            urgent != told || (headline != told && now() >= told_at + UPDATE_EVERY)
        });
        if !is_news && now() < self.updated_at + UPDATE_EVERY {
            return;
        }
        let update = Update { activity: Encoded(self.activity(started).encode_to_vec()), is_news };
        let line = serde_json::to_string(&update).unwrap_or_default() + "\n";
        // An agent that has stopped reading connects again when it wakes.
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        if send(agent.as_raw_fd(), line.as_bytes(), flags) != Ok(line.len()) {
            let _gone_already = agent.shutdown(Shutdown::Both);
            self.agent = None;
        }
        self.updated_at = now();
        if is_news {
            self.told = Some((headline, now()));
        }
    }
}
