//! The steps of a job, as its first node knows them: their numbers, and what each has of each node.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use prost::Message;

use super::placement::{JobSize, Placement, Taken};
use super::{Liveness, problem};
use crate::config::unix_ms;
use crate::shim::lock;
use crate::wire::api::step_errand::Finish;
use crate::wire::api::{Step, StepNode, StepRequest, StepResult};

const RUNNING: usize = 4_096;
const ENDED: usize = 1_000;
/// More callers than this are answered at once, since each that waits takes a place that running steps need.
const WAITING: usize = 32;
const LIST_BYTES: usize = 768 << 10;

#[derive(Default)]
pub struct Registry {
    state: Mutex<State>,
    freed: Condvar,
}

#[derive(Default)]
struct State {
    created: u32,
    waiting: usize,
    /// By their callers' keys.
    running: BTreeMap<u64, Entry>,
    /// By their numbers.
    ended: BTreeMap<u32, Step>,
}

struct Entry {
    step: Step,
    overlaps: bool,
    liveness: Liveness,
}

fn outline(step: &Step) -> Step {
    let nodes = step.nodes.iter().map(|node| StepNode { rank: node.rank, ..StepNode::default() }).collect();
    Step { nodes, ..step.clone() }
}

impl State {
    fn taken(&self, size: JobSize, overlaps: bool) -> Vec<Taken> {
        let mut taken = vec![Taken::default(); size.nodes as usize];
        let rivals = self.running.values().filter(|entry| !overlaps && !entry.overlaps);
        rivals.flat_map(|entry| &entry.step.nodes).for_each(|node| taken[node.rank as usize].add(node));
        taken
    }

    fn add(&mut self, key: u64, request: &StepRequest, nodes: Vec<StepNode>, size: JobSize) {
        let sum = |count: &dyn Fn(&StepNode) -> usize| nodes.iter().map(count).sum::<usize>() as u32;
        let step = Step {
            number: self.created,
            name: request.name.clone(),
            tasks: sum(&|node| node.tasks.len()),
            cpus: sum(&|node| if node.cpus.is_empty() { size.cpus as usize } else { node.cpus.len() }),
            gpus: sum(&|node| node.gpus.len()),
            nodes,
            started_unix_ms: unix_ms(),
            ..Step::default()
        };
        self.created += 1;
        self.running.insert(
            key,
            Entry { step, overlaps: request.overlaps, liveness: Liveness::on_trial(request.timeout_ms) },
        );
    }

    /// Returns whether any has ended.
    fn end_if(&mut self, is_cancelled: bool, mut has_ended: impl FnMut(&mut Entry) -> bool) -> bool {
        let before = self.running.len();
        for (_, Entry { step, .. }) in self.running.extract_if(.., |_, entry| has_ended(entry)) {
            self.ended
                .insert(step.number, Step { ended_unix_ms: Some(unix_ms()), is_cancelled, ..outline(&step) });
            if self.ended.len() > ENDED {
                self.ended.pop_first();
            }
        }
        self.running.len() < before
    }
}

impl Registry {
    pub fn create(&self, key: u64, request: &StepRequest, size: JobSize) -> StepResult {
        let placement = match Placement::new(request, size) {
            Ok(placement) => placement,
            Err((shortage, why)) => return StepResult { shortage: shortage.into(), ..problem(why) },
        };
        let (mut state, deadline) =
            (lock(&self.state), Instant::now() + Duration::from_millis(request.wait_ms.into()));
        loop {
            if !state.running.contains_key(&key)
                && state.running.len() < RUNNING
                && let Some(nodes) = placement.beside(&state.taken(size, request.overlaps))
            {
                state.add(key, request, nodes, size);
            }
            let (step, left) = (state.running.get(&key), deadline.saturating_duration_since(Instant::now()));
            if step.is_some() || left.is_zero() || state.waiting >= WAITING {
                return StepResult {
                    steps: step.map(|entry| entry.step.clone()).into_iter().collect(),
                    ..Default::default()
                };
            }
            state.waiting += 1;
            state = self.freed.wait_timeout(state, left).unwrap_or_else(|it| it.into_inner()).0;
            state.waiting -= 1;
        }
    }

    /// The result has the step, so that its caller learns whether another has cancelled it.
    pub fn finish(&self, finish: &Finish) -> StepResult {
        let mut state = lock(&self.state);
        state.end_if(finish.is_cancelled, |entry| entry.step.number == finish.step);
        self.freed.notify_all();
        let step = state.ended.get_mut(&finish.step).map(|step| {
            step.exit_code = step.exit_code.or(finish.exit_code);
            step.clone()
        });
        StepResult { steps: step.into_iter().collect(), ..Default::default() }
    }

    pub fn list(&self) -> StepResult {
        let (state, mut bytes) = (lock(&self.state), 0);
        let all = state
            .running
            .values()
            .map(|entry| outline(&entry.step))
            .chain(state.ended.values().rev().cloned());
        let fits = |step: &Step| {
            bytes += step.encoded_len();
            bytes <= LIST_BYTES
        };
        let mut steps: Vec<_> = all.take_while(fits).collect();
        steps.sort_by_key(|step| step.number);
        StepResult { steps, ..Default::default() }
    }

    pub fn renew(&self, key: u64) {
        lock(&self.state).running.get_mut(&key).into_iter().for_each(|entry| entry.liveness.renew());
    }

    pub fn expire(&self, is_reachable: bool) {
        if lock(&self.state).end_if(true, |entry| entry.liveness.has_expired(is_reachable)) {
            self.freed.notify_all();
        }
    }
}
