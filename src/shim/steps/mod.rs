//! A job's steps. `proto/gpulease/v1/step.proto` has the protocol.
//!
//! The step's caller drives it, through the leader and the agents, which keep nothing of it. The shim of the first node
//! has the [`registry`] of all steps, and each shim runs its node's [`part`] of a step. So a step outlives a leader
//! and an agent, and it never outlives its job.

mod part;
mod placement;
mod pump;
mod registry;
mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::libc;
use nix::unistd::Pid;
use prost::Message;

use super::orders::Running;
use super::{Encoded, Reply, lock};
use crate::process::tree::{self, Tree};
use crate::wire::api::step_errand::signal::Target;
use crate::wire::api::step_errand::{self, Action};
use crate::wire::api::{StepErrand, StepResult, StepStart};
use part::Part;
pub use placement::JobSize;
use registry::Registry;
pub use task::TaskSetup;

const USUAL_TIMEOUT: Duration = Duration::from_secs(120);
const FIRST_TIMEOUT: Duration = Duration::from_secs(15);
/// On one node: steps that run or have unread output, and their tasks together.
const STEPS: usize = 256;
const TASKS: usize = 1_024;
/// Steps that are over are remembered, so that a late copy of a call does not start one again.
const REMEMBERED: usize = 4_096;
/// How long an ending job waits for callers to read their steps' last output.
const LAST_READ: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Steps {
    /// How much all tasks have written to the pipes of their output.
    pub output_bytes: std::sync::atomic::AtomicU64,
    registry: Registry,
    /// By the key that the caller has chosen.
    parts: Mutex<BTreeMap<u64, Arc<Part>>>,
    /// Each connection of the agent holds a clone.
    agent: Arc<()>,
}

/// The steps that ran at one moment.
#[derive(Default)]
pub struct StepSet(Vec<Arc<Part>>);

/// When a step's caller is taken for dead.
struct Liveness {
    heard_at: Instant,
    timeout: Duration,
}

impl Liveness {
    fn new(timeout_ms: u64) -> Liveness {
        let timeout = if timeout_ms == 0 { USUAL_TIMEOUT } else { Duration::from_millis(timeout_ms) };
        Liveness { heard_at: Instant::now(), timeout }
    }

    /// The caller may have died while its call waited, so it has less time to be heard of first.
    fn on_trial(timeout_ms: u64) -> Liveness {
        let Liveness { heard_at, timeout } = Liveness::new(timeout_ms);
        Liveness {
            heard_at: heard_at.checked_sub(timeout.saturating_sub(FIRST_TIMEOUT)).unwrap_or(heard_at),
            timeout,
        }
    }

    fn renew(&mut self) {
        self.heard_at = Instant::now();
    }

    /// Silence counts only while the caller could have been heard.
    fn has_expired(&mut self, is_reachable: bool) -> bool {
        if !is_reachable {
            self.renew();
        }
        self.heard_at.elapsed() > self.timeout
    }
}

fn problem(text: impl ToString) -> StepResult {
    StepResult { problem: Some(text.to_string()), is_over: true, ..StepResult::default() }
}

impl Steps {
    pub fn agent_presence(&self) -> Arc<()> {
        self.agent.clone()
    }

    fn running(&self) -> Vec<Arc<Part>> {
        lock(&self.parts).values().filter(|part| !part.is_over()).cloned().collect()
    }

    /// Whether the tasks of some step wait for their output to be read.
    pub fn is_held_back(&self) -> bool {
        self.running().iter().any(|part| part.change(|state| state.is_full()))
    }

    /// To be called once the job has no process left.
    pub fn await_readers(&self) {
        let (parts, deadline): (Vec<_>, _) =
            (lock(&self.parts).values().cloned().collect(), Instant::now() + LAST_READ);
        parts.iter().for_each(|part| part.await_reader(deadline));
    }
}

impl Running {
    pub(super) fn run_step_errand(self: &Arc<Self>, key: u64, errand: &Encoded) -> Reply {
        let action = StepErrand::decode(errand.0.as_slice()).ok().and_then(|errand| errand.action);
        let result = match action {
            Some(action) => self.run_step_action(key, action),
            None => problem("the job was started by an older gpulease, which cannot do that"),
        };
        Reply { step: Some(Encoded(result.encode_to_vec())), ..Reply::default() }
    }

    fn run_step_action(self: &Arc<Self>, key: u64, action: Action) -> StepResult {
        let (registry, part) = (&self.steps.registry, lock(&self.steps.parts).get(&key).cloned());
        registry.renew(key);
        part.iter().for_each(|part| part.renew());
        match (action, part) {
            (Action::Create(_) | Action::Finish(_) | Action::List(_), _) if self.plan.size.rank > 0 => {
                problem("only the job's first node knows all its steps")
            }
            (Action::Create(request), _) => registry.create(key, &request, self.plan.size),
            (Action::Finish(finish), _) => registry.finish(&finish),
            (Action::List(_), _) => registry.list(),
            (Action::Start(start), _) => {
                self.start_part(key, *start).map_or_else(problem, |()| StepResult::default())
            }
            (Action::Signal(signal), part) => self.pass_signal(signal, part),
            (Action::Read(read), Some(part)) => part.read(read),
            (Action::Write(write), Some(part)) => part.write(write),
            (Action::Resize(size), Some(part)) => part.resize(size),
            (_, None) => problem("the step is over: its node has not heard from its caller for too long"),
        }
    }

    fn start_part(self: &Arc<Self>, key: u64, start: StepStart) -> Result<(), String> {
        let mut parts = lock(&self.steps.parts);
        if parts.contains_key(&key) {
            return Ok(());
        }
        let tasks = start.node.as_ref().map_or(0, |node| node.tasks.len());
        let open: Vec<_> =
            parts.values().filter(|part| !part.is_read()).map(|part| part.task_count).collect();
        if open.len() >= STEPS || open.iter().sum::<usize>() + tasks > TASKS {
            return Err(format!(
                "a job may have {STEPS} steps and {TASKS} tasks on a node at once; wait for some to end"
            ));
        }
        let oldest = || parts.iter().filter(|(_, part)| part.is_read()).min_by_key(|(_, part)| part.number);
        if let Some(oldest) = (parts.len() >= REMEMBERED).then(oldest).flatten().map(|(&key, _)| key) {
            parts.remove(&oldest);
        }
        parts.insert(key, pump::start(self.clone(), key, start).map_err(|error| error.to_string())?);
        Ok(())
    }

    fn pass_signal(&self, signal: step_errand::Signal, own: Option<Arc<Part>>) -> StepResult {
        let parts: Vec<_> = match signal.target {
            None => own.into_iter().collect(),
            Some(Target::Step(number)) => {
                self.steps.running().into_iter().filter(|part| part.number == number).collect()
            }
            Some(Target::AllSteps(_)) => self.steps.running(),
            Some(Target::Command(_) | Target::CommandGroup(_)) => Vec::new(),
        };
        let number = signal.number as i32;
        if number > 0 && self.is_new(signal.key) {
            match signal.target {
                Some(Target::Command(_)) => self.signal_command(number, false),
                Some(Target::CommandGroup(_)) => self.signal_command(number, true),
                _ => self.signal_parts(&parts, number),
            }
        }
        StepResult { is_over: parts.is_empty(), ..StepResult::default() }
    }

    fn may_send(&self, signal: i32) -> bool {
        signal != libc::SIGCONT || !self.is_frozen.load(SeqCst)
    }

    fn signal_command(&self, signal: i32, with_group: bool) {
        let footprint = &self.plan.footprint;
        let command = match footprint.is_apart() {
            true => footprint.in_container(&Tree::read()).first().copied(),
            false => Some(self.own.pid).filter(|&pid| self.children.exit_of(pid).is_none()),
        };
        if let Some(pid) = command.filter(|_| self.may_send(signal)) {
            tree::signal(if with_group { Pid::from_raw(-pid.as_raw()) } else { pid }, signal);
        }
    }

    fn signal_parts(&self, parts: &[Arc<Part>], signal: i32) {
        if signal == libc::SIGKILL {
            parts.iter().for_each(|part| part.start_no_more());
        }
        if !parts.is_empty() && self.may_send(signal) {
            self.processes_of(parts, &Tree::read()).into_iter().for_each(|pid| tree::signal(pid, signal));
        }
    }

    /// The tasks and all that they have started, also what has left them to run as a daemon.
    fn processes_of(&self, parts: &[Arc<Part>], tree: &Tree) -> BTreeSet<Pid> {
        if parts.is_empty() {
            return BTreeSet::new();
        }
        let footprint = &self.plan.footprint;
        let sessions: BTreeSet<_> = parts.iter().flat_map(|part| part.sessions()).collect();
        let is_theirs = |&pid: &Pid| {
            sessions.contains(&pid)
                || tree::stat(pid).is_some_and(|stat| sessions.contains(&Pid::from_raw(stat.session)))
                || parts.iter().any(|part| tree::has_variable(pid, &part.mark))
        };
        let all = footprint.all_processes(tree).into_iter();
        all.filter(is_theirs).flat_map(|pid| tree.below(pid).into_iter().chain([pid])).collect()
    }

    pub(super) fn running_steps(&self) -> StepSet {
        StepSet(self.steps.running())
    }

    pub(super) fn in_these_steps(&self, steps: &StepSet, tree: &Tree) -> BTreeSet<Pid> {
        self.processes_of(&steps.0, tree)
    }

    pub(super) fn in_steps(&self, tree: &Tree) -> BTreeSet<Pid> {
        self.in_these_steps(&self.running_steps(), tree)
    }

    pub(super) fn outside_steps(&self, tree: &Tree) -> BTreeSet<Pid> {
        &self.plan.footprint.processes(tree) - &self.in_steps(tree)
    }

    /// To be called often.
    pub(super) fn end_abandoned_steps(&self) {
        let is_reachable = Arc::strong_count(&self.steps.agent) > 1 && !self.is_frozen.load(SeqCst);
        self.steps.registry.expire(is_reachable);
        let mut parts = lock(&self.steps.parts);
        let abandoned = parts.extract_if(.., |_, part| part.abandon_if_expired(is_reachable));
        let running: Vec<_> = abandoned.map(|(_, part)| part).filter(|part| !part.is_over()).collect();
        drop(parts);
        self.signal_parts(&running, libc::SIGKILL);
    }
}
