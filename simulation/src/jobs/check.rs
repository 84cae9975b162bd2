//! Judges what really ran, in real time, with no code or type from gpulease.
//!
//! - `over-commit`: the processes on a GPU have leased no more of it than there is.
//! - `sharing`: they share it in one way, under one account of MPS, or in instances that do not overlap.
//! - `ran-twice`: no attempt starts twice on a node. Unless a job has asked for `requeue`, no two of its
//!   attempts run together, and none is thawed once a later one has started.
//! - `job-order`: dependencies and an array's limit hold, and a job that succeeded ran to its end.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::check::{Fact, Findings, Seat};

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub job: u64,
    pub token: u64,
    pub node: u64,
    pub seats: Vec<Seat>,
}

pub struct Promise {
    pub runs_once: bool,
    pub nodes: usize,
    pub after: Vec<(Range<u64>, String)>,
    /// Its array, and the most of that at once.
    pub throttle: Option<(u64, u32)>,
}

#[derive(Default)]
pub struct Records {
    pub findings: Findings,
    /// For the checkers of the log, who have yet to hear them.
    pub untold: Vec<Fact>,
    /// How many frozen attempts have gone on, and how many have been killed.
    pub thaws: u64,
    pub killed_frozen: u64,
    pub recovery: crate::check::recovery::Recovery,
    promises: BTreeMap<u64, Promise>,
    running: Vec<Process>,
    /// The tokens and nodes of those that have their GPUs and do nothing: frozen, or killed and not yet dead.
    halted: BTreeSet<(u64, u64)>,
    /// The greatest token with which each job has started.
    latest: BTreeMap<u64, u64>,
    started: BTreeSet<(u64, u64)>,
    /// How many nodes of each job's each token ran to the end.
    completed: BTreeMap<(u64, u64), usize>,
    held: BTreeSet<u64>,
    /// Each job that has ended, and whether with success. One that was requeued may have ended in both ways.
    ends: BTreeSet<(u64, bool)>,
}

impl Records {
    pub fn object(&mut self, checker: &'static str, complaint: String) {
        self.findings.0.entry(checker).or_insert(complaint);
    }

    pub fn tell(&mut self, fact: Fact) {
        self.untold.push(fact);
    }

    pub fn submitted(&mut self, job: u64, promise: Promise) {
        self.promises.insert(job, promise);
    }

    pub fn granted(&mut self, job: u64) {
        self.held.insert(job);
        let promise = &self.promises[&job];
        let is_met = |(jobs, condition): &(Range<u64>, String)| {
            let has_succeeded = |job| self.ends.contains(&(job, true));
            let has_failed = |job| self.ends.contains(&(job, false));
            match condition.as_str() {
                "Ok" => jobs.clone().all(has_succeeded),
                other => {
                    jobs.clone().all(|job| has_succeeded(job) || has_failed(job))
                        && (other == "Any" || jobs.clone().any(has_failed))
                }
            }
        };
        let siblings =
            self.held.iter().filter(|other| self.promises[other].throttle == promise.throttle).count();
        if !promise.after.iter().all(is_met)
            || promise.throttle.is_some_and(|(_, most)| siblings > most as usize)
        {
            self.object("job-order", format!("job {job} was granted out of turn"));
        }
    }

    pub fn released(&mut self, job: u64) {
        self.held.remove(&job);
    }

    pub fn ended(&mut self, job: u64, has_succeeded: bool) {
        self.ends.insert((job, has_succeeded));
        let is_complete = self
            .completed
            .range((job, 0)..(job + 1, 0))
            .any(|(_, &nodes)| nodes == self.promises[&job].nodes);
        if has_succeeded && !is_complete {
            self.object("job-order", format!("job {job} succeeded without running to its end"));
        }
    }

    pub fn started(&mut self, new: &Process) {
        let seats = || self.running.iter().flat_map(|other| &other.seats);
        if let Some(checker) = new.seats.iter().find_map(|seat| seat.clash(seats())) {
            let beside: Vec<_> = self.running.iter().filter(|other| other.node == new.node).collect();
            self.object(checker, format!("{new:?} started beside {beside:?}"));
        }
        let is_at_work = |other: &&Process| !self.halted.contains(&(other.token, other.node));
        let has_twin = self
            .running
            .iter()
            .filter(is_at_work)
            .any(|other| other.job == new.job && other.token != new.token);
        let latest = self.latest.entry(new.job).or_default();
        *latest = new.token.max(*latest);
        if !self.started.insert((new.token, new.node)) || (has_twin && self.promises[&new.job].runs_once) {
            self.object("ran-twice", format!("{new:?}"));
        }
        self.running.push(new.clone());
    }

    pub fn halted(&mut self, process: &Process) {
        self.halted.insert((process.token, process.node));
    }

    pub fn thawed(&mut self, process: &Process) {
        self.halted.remove(&(process.token, process.node));
        self.thaws += 1;
        if self.latest[&process.job] > process.token {
            self.object("ran-twice", format!("{process:?} was thawed after a later attempt had started"));
        }
    }

    pub fn stopped(&mut self, process: &Process, is_complete: bool) {
        self.running.retain(|other| other != process);
        self.recovery.process_is(process.token, process.node, false);
        *self.completed.entry((process.job, process.token)).or_default() += usize::from(is_complete);
    }
}
