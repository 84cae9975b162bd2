//! One node's part of a step, as its caller sees it: events to read, and input to give.
//!
//! Events stay in memory until the caller has asked for later ones, and tasks wait while there are too many. So none
//! is lost or repeated, whatever happens to a call.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Write as _};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use prost::Message;

use super::Liveness;
use crate::model::limits::ERRAND_BYTES;
use crate::process::children::Exit;
use crate::shim::{Variable, lock, process};
use crate::wire::api::step_errand::{Read, Write};
use crate::wire::api::{StepEvent, StepResult, StepStart, StepTerminal};

const UNREAD_BYTES: usize = 2 * ERRAND_BYTES;
/// What an event takes in memory beside its data.
const EVENT_BYTES: usize = 64;
/// How many writes a task may be behind. Beyond that, input waits for the slowest task.
const PENDING_WRITES: usize = 8;
const WRITE_WAIT: Duration = Duration::from_secs(2);

pub struct Part {
    pub number: u32,
    pub task_count: usize,
    /// Each of its processes has this variable, unless it has cleared that.
    pub mark: Variable,
    state: Mutex<State>,
    changed: Condvar,
}

pub struct State {
    events: VecDeque<StepEvent>,
    /// The offset of the first of them.
    offset: u64,
    bytes: usize,
    pub inlets: Vec<Inlet>,
    /// How much has been taken for stdin, and for each task's channel.
    taken: BTreeMap<Option<u32>, u64>,
    /// Each task leads a session, which may outlive it.
    pub sessions: Vec<Pid>,
    /// The places among the node's tasks of those whose exits the pump has yet to see.
    pub exits: Vec<(usize, Exit)>,
    pub terminal: Option<Arc<File>>,
    /// A byte here wakes the pump. `None` once the step is over.
    waker: Option<File>,
    /// Input waits until all tasks are there to get it.
    pub is_starting: bool,
    pub is_killed: bool,
    is_abandoned: bool,
    /// The caller knows that the step is over, or will with the answer that is on its way.
    is_told: bool,
    liveness: Liveness,
}

/// A task's stdin or channel.
pub struct Inlet {
    pub task: u32,
    is_channel: bool,
    pub file: Arc<File>,
    /// An empty one closes the file.
    pending: VecDeque<Arc<[u8]>>,
    /// How much of the first has been written.
    written: usize,
}

impl State {
    /// Whether the tasks' output has to wait for the caller to read.
    pub fn is_full(&self) -> bool {
        self.bytes > UNREAD_BYTES && !self.is_abandoned
    }
}

impl Inlet {
    pub fn new(task: u32, is_channel: bool, file: Arc<File>) -> Inlet {
        Inlet { task, is_channel, file, pending: VecDeque::new(), written: 0 }
    }

    fn is_for(&self, write: &Write) -> bool {
        self.is_channel.then_some(self.task) == write.channel
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Writes what the task takes without waiting, and returns whether it stays open.
    pub fn flush(&mut self) -> bool {
        while let Some(data) = self.pending.front() {
            match (&*self.file).write(&data[self.written..]) {
                _ if data.is_empty() => return false,
                Ok(length) => self.written += length,
                Err(error) => {
                    return matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted);
                }
            }
            if self.written == data.len() {
                self.pending.pop_front();
                self.written = 0;
            }
        }
        true
    }
}

impl State {
    pub fn wake_pump(&self) {
        let _awake_already = self.waker.as_ref().map(|mut waker| waker.write(&[0]));
    }

    fn is_over(&self) -> bool {
        self.waker.is_none()
    }
}

fn size_of(event: &StepEvent) -> usize {
    event.encoded_len() + EVENT_BYTES
}

impl Part {
    pub fn new(key: u64, start: &StepStart, waker: File) -> Part {
        let state = State {
            events: VecDeque::new(),
            offset: 0,
            bytes: 0,
            inlets: Vec::new(),
            taken: BTreeMap::new(),
            sessions: Vec::new(),
            exits: Vec::new(),
            terminal: None,
            waker: Some(waker),
            is_starting: true,
            is_killed: false,
            is_abandoned: false,
            is_told: false,
            liveness: Liveness::new(start.timeout_ms),
        };
        Part {
            number: start.number,
            task_count: start.node.as_ref().map_or(0, |node| node.tasks.len()),
            mark: ("GPULEASE_STEP_KEY".into(), format!("{key:x}")),
            state: Mutex::new(state),
            changed: Condvar::new(),
        }
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.changed.notify_all();
        result
    }

    fn wait_while(&self, patience: Duration, holds: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed
            .wait_timeout_while(lock(&self.state), patience, holds)
            .unwrap_or_else(|it| it.into_inner())
            .0
    }

    pub fn is_over(&self) -> bool {
        lock(&self.state).is_over()
    }

    pub fn is_read(&self) -> bool {
        lock(&self.state).is_told
    }

    pub fn sessions(&self) -> Vec<Pid> {
        lock(&self.state).sessions.clone()
    }

    pub fn start_no_more(&self) {
        lock(&self.state).is_killed = true;
    }

    pub fn renew(&self) {
        lock(&self.state).liveness.renew();
    }

    pub fn abandon_if_expired(&self, is_reachable: bool) -> bool {
        let has_expired = lock(&self.state).liveness.has_expired(is_reachable);
        if has_expired {
            self.change(|state| state.is_abandoned = true);
        }
        has_expired
    }

    /// Waits until there is room for the event.
    pub fn push(&self, event: StepEvent) {
        let mut state = self.wait_while(Duration::MAX, |state| state.is_full());
        if !state.is_abandoned {
            state.bytes += size_of(&event);
            state.events.push_back(event);
            self.changed.notify_all();
        }
    }

    /// No more events follow.
    pub fn close(&self) {
        self.change(|state| (state.waker, state.terminal, state.inlets, state.sessions) = Default::default());
    }

    pub fn read(&self, read: Read) -> StepResult {
        self.change(|state| {
            let seen = read.offset.saturating_sub(state.offset).min(state.events.len() as u64);
            state.bytes -= state.events.drain(..seen as usize).map(|event| size_of(&event)).sum::<usize>();
            state.offset += seen;
        });
        let wait = Duration::from_millis(read.wait_ms.into());
        let mut state = self.wait_while(wait, |state| state.events.is_empty() && !state.is_over());
        let mut bytes = 0;
        let fits = |event: &&StepEvent| {
            bytes += size_of(event);
            bytes <= ERRAND_BYTES
        };
        let events: Vec<_> = state.events.iter().take_while(fits).cloned().collect();
        // A caller confirms the last events too, so that they can be forgotten.
        state.is_told = state.is_over() && state.events.is_empty();
        self.changed.notify_all();
        StepResult {
            offset: state.offset + events.len() as u64,
            is_over: state.is_told,
            events,
            ..Default::default()
        }
    }

    pub fn await_reader(&self, deadline: Instant) {
        drop(self.wait_while(deadline.saturating_duration_since(Instant::now()), |state| !state.is_told));
    }

    pub fn write(&self, write: Write) -> StepResult {
        let is_full = |state: &mut State| {
            state.is_starting
                || state
                    .inlets
                    .iter()
                    .any(|inlet| inlet.is_for(&write) && inlet.pending.len() >= PENDING_WRITES)
        };
        let mut state = self.wait_while(WRITE_WAIT, is_full);
        let mut taken = state.taken.get(&write.channel).copied().unwrap_or(0);
        let is_open = state.inlets.iter().any(|inlet| inlet.is_for(&write));
        if taken == write.offset && is_open && !is_full(&mut state) {
            let data = (!write.data.is_empty()).then(|| Arc::from(write.data.as_slice()));
            let pieces: Vec<Arc<[u8]>> = data.into_iter().chain(write.is_last.then(Arc::default)).collect();
            let inlets = state.inlets.iter_mut().filter(|inlet| inlet.is_for(&write));
            inlets.for_each(|inlet| inlet.pending.extend(pieces.iter().cloned()));
            taken += write.data.len() as u64;
            state.taken.insert(write.channel, taken);
            state.wake_pump();
            return StepResult { offset: taken, is_over: write.is_last, ..Default::default() };
        }
        StepResult { offset: taken, is_over: !is_open && !state.is_starting, ..Default::default() }
    }

    pub fn resize(&self, size: StepTerminal) -> StepResult {
        let terminal = lock(&self.state).terminal.clone();
        terminal
            .iter()
            .for_each(|terminal| process::resize(terminal, (size.rows as u16, size.columns as u16)));
        StepResult::default()
    }
}
