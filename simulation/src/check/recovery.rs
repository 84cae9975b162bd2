//! Judges hangs, restarts, replacements and spares. Times are the cluster's.
//!
//! - `false-hang`: no attempt is stopped as hung while one of its processes shows progress.
//! - `in-between`: the sound GPUs of a gang that has failed go to no job of its priority or less while it may restart.
//! - `token-order`: each attempt of a job has a greater fencing token than the one before.
//! - `restart-loop`: a job that never makes progress fails once more than its retries, and once more for a suspect node.
//! - `held-too-long`: a gang that lacks a node lets go of the others after the policy's hold.
//! - `topology`: a gang that asked for one rack is in one rack, also after a replacement.
//! - `spare`: a spare goes only to a job with a short grace, to a replacement, or to a higher priority than its owner's.
//! - `condemned`: a GPU that is only under suspicion comes back without an operator.
//! - `drain-late`: a gang that could leave a drained node does so at its next checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use super::{Findings, Moment, Resource, Unit};

const MS: u64 = 1_000;
/// The longest grace of a job that may borrow a spare.
pub const SPARE_GRACE: u64 = 500 * MS;
pub const HOLD: u64 = 1_000 * MS;
/// A deadline is acted on in the first batch after it, and a batch may be this much later than the one before.
const LATENESS: u64 = 1_100 * MS;
/// Longer than any run of faults keeps a node from answering.
const SUSPICION: u64 = 60_000 * MS;

pub struct Grant {
    pub job: u64,
    pub token: u64,
    pub priority: u32,
    pub grace: u64,
    pub gpus: BTreeSet<Resource>,
    /// How many racks it is in, if it asked for one.
    pub racks: Option<usize>,
    /// The GPUs of spares that it must respect, each with its owner's priority.
    pub spares: BTreeMap<Resource, u32>,
}

/// The GPUs on which a gang is to restart.
struct Owed {
    priority: u32,
    gpus: BTreeSet<Resource>,
    until: u64,
}

#[derive(Default)]
pub struct Recovery {
    /// The tokens and nodes of the processes that show progress.
    progressing: BTreeSet<(u64, u64)>,
    owed: BTreeMap<u64, Owed>,
    tokens: BTreeMap<u64, u64>,
    /// How many more times each hopeless job may fail.
    failures_left: BTreeMap<u64, u32>,
    lacking_since: BTreeMap<u64, u64>,
    suspected_since: BTreeMap<Unit, u64>,
    now: u64,
}

impl Recovery {
    fn object(&self, findings: &mut Findings, checker: &'static str, complaint: String) {
        findings.add(checker, Moment { real: self.now, ..Moment::default() }, complaint);
    }

    pub fn process_is(&mut self, token: u64, node: u64, is_progressing: bool) {
        match is_progressing {
            true => self.progressing.insert((token, node)),
            false => self.progressing.remove(&(token, node)),
        };
    }

    /// `retries` are given for a job that never makes progress.
    pub fn submitted(&mut self, job: u64, retries: Option<u32>) {
        self.failures_left.extend(retries.map(|retries| (job, retries + 2)));
    }

    pub fn found_hung(&mut self, job: u64, token: u64, findings: &mut Findings) {
        if let Some((_, node)) = self.progressing.range((token, 0)..(token + 1, 0)).next() {
            self.object(
                findings,
                "false-hang",
                format!("job {job} is taken for hung, and works on node {node}"),
            );
        }
    }

    pub fn attempt_ended(
        &mut self,
        job: u64,
        has_failed: bool,
        (priority, gpus): (u32, BTreeSet<Resource>),
        now: u64,
        findings: &mut Findings,
    ) {
        self.now = now;
        self.owed.insert(job, Owed { priority, gpus, until: now + HOLD });
        match self.failures_left.get_mut(&job).filter(|_| has_failed) {
            Some(0) => {
                self.object(findings, "restart-loop", format!("job {job} has failed more often than it may"))
            }
            Some(left) => *left -= 1,
            None => {}
        }
    }

    /// The gang has lost its right to restart in place.
    pub fn released(&mut self, job: u64) {
        self.owed.remove(&job);
    }

    pub fn out_of_service(&mut self, node: usize) {
        self.owed.values_mut().for_each(|owed| owed.gpus.retain(|gpu| gpu.node() != node));
    }

    pub fn granted(&mut self, grant: &Grant, now: u64, findings: &mut Findings) {
        let job = grant.job;
        self.now = now;
        self.owed.retain(|other, owed| *other != job && owed.until > now);
        let is_taken = |owed: &Owed| grant.priority <= owed.priority && !owed.gpus.is_disjoint(&grant.gpus);
        if let Some((gang, _)) = self.owed.iter().find(|(_, owed)| is_taken(owed)) {
            self.object(
                findings,
                "in-between",
                format!("job {job} gets the GPUs on which job {gang} is to restart"),
            );
        }
        if self.tokens.insert(job, grant.token) >= Some(grant.token) {
            self.object(findings, "token-order", format!("job {job} has had token {} before", grant.token));
        }
        if grant.racks > Some(1) {
            self.object(findings, "topology", format!("job {job} asked for one rack, and is in several"));
        }
        let is_barred = |gpu| grant.spares.get(gpu).is_some_and(|&owner| grant.priority <= owner);
        if grant.grace > SPARE_GRACE && grant.gpus.iter().any(is_barred) {
            self.object(findings, "spare", format!("job {job} gets a spare, and could not leave it quickly"));
        }
    }

    pub fn waits(&mut self, job: u64, lacks_nodes: bool, now: u64, findings: &mut Findings) {
        self.now = now;
        if !lacks_nodes {
            self.lacking_since.remove(&job);
        } else if now > *self.lacking_since.entry(job).or_insert(now) + HOLD + LATENESS {
            self.object(findings, "held-too-long", format!("job {job} still keeps nodes, and lacks others"));
        }
    }

    pub fn saved_and_stayed(&mut self, job: u64, findings: &mut Findings) {
        self.object(
            findings,
            "drain-late",
            format!("job {job} has saved its work, and stays on a drained node"),
        );
    }

    /// Returns how many of `units` are new.
    pub fn suspected(&mut self, units: BTreeSet<Unit>, now: u64, findings: &mut Findings) -> u64 {
        self.now = now;
        self.suspected_since.retain(|unit, _| units.contains(unit));
        let new = units.len() - self.suspected_since.len();
        for unit in units {
            if now > *self.suspected_since.entry(unit).or_insert(now) + SUSPICION {
                self.object(
                    findings,
                    "condemned",
                    format!("{unit:?} is still out for the failures of one job"),
                );
            }
        }
        new as u64
    }
}
