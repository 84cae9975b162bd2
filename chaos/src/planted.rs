//! Switches on each planted bug in turn, to show that a checker catches it.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::check::{Counts, Demands};
use crate::cluster::Setup;
use crate::faults::Fault::{self, *};
use crate::run::{self, DEMANDS, Plan};

/// Real processes do not repeat themselves, so a bug gets this many seeds to show in.
const SEEDS: u64 = 8;

/// Bugs for real processes, with faults that bring each out.
const IN_PROCESSES: &[(&str, &[Fault])] = &[
    ("ack-before-commit", &[IsolateLeader; 4]),
    ("skip-sync", &[PowerLossAll; 3]),
    ("stale-read", &[IsolateLeader; 4]),
    ("reuse-token", &[KillLeader; 3]),
    ("early-eviction", &[Delay; 2]),
    ("double-grant", &[Delay; 2]),
    ("never-expire", &[Delay; 2]),
    ("ignore-grace", &[CutClients; 4]),
    ("ignore-marks", &[KillLeader; 3]),
    ("shared-records", &[Flood]),
];

/// On a busy machine, real processes let the first two slip.
const IN_SIMULATION: &[&str] = &[
    "refill-ttl",
    "forget-request-ids",
    "forget-waiters",
    "count-from-answer",
    "accept-stale-batch",
    "no-margin",
    "no-shield",
    "priority-for-all",
];

const IN_SIMULATED_AGENTS: &[&str] =
    &["reopen-at-once", "old-stamp", "no-fence", "no-freeze", "thaw-on-any-answer", "mix-sharers"];

const IN_A_GANG: &[&str] = &[
    "hang-on-one-node",
    "let-waiter-in",
    "restart-keeps-token",
    "restart-for-ever",
    "keep-nodes-for-ever",
    "replace-anywhere",
    "lend-spares-to-all",
    "drain-ignores-checkpoint",
];

const IN_SIMULATED_TRAINING: &[&str] = &["condemn-suspect"];

/// Where a bug is planted.
#[derive(Clone, Copy)]
pub enum Place {
    Processes(&'static [Fault]),
    Gang,
    /// With these flags.
    Simulation(&'static [&'static str]),
}

pub fn all() -> impl Iterator<Item = (&'static str, Place)> {
    let lists = [
        (IN_A_GANG, Place::Gang),
        (IN_SIMULATION, Place::Simulation(&[])),
        (IN_SIMULATED_AGENTS, Place::Simulation(&["--jobs"])),
        (IN_SIMULATED_TRAINING, Place::Simulation(&["--jobs", "--training"])),
    ];
    let in_processes = IN_PROCESSES.iter().map(|&(bug, faults)| (bug, Place::Processes(faults)));
    in_processes.chain(lists.into_iter().flat_map(|(bugs, place)| bugs.iter().map(move |&bug| (bug, place))))
}

pub async fn in_a_gang(bug: &str, binary: &Path, out: &Path) -> Result<Vec<String>> {
    let setup = Setup { plant: Some(bug.into()), ..Setup::new(binary.into(), 3) };
    let violations = crate::jobs::gangs::run(&setup, &out.join(bug), 1).await?.violations;
    let mut checkers: Vec<_> =
        violations.iter().filter_map(|violation| Some(violation.split_once(':')?.0.to_owned())).collect();
    checkers.dedup();
    Ok(checkers)
}

/// The checkers that object to `bug`, or none if it escaped.
pub async fn in_processes(bug: &str, faults: &[Fault], binary: &Path, out: &Path) -> Result<Vec<String>> {
    // Without quotas, only what the bug does can fail the run.
    let demands = Demands { at_least: Counts::default(), ..DEMANDS };
    let setup = Setup { plant: Some(bug.into()), ..Setup::new(binary.into(), 3) };
    let plan = Plan { setup, faults: faults.to_vec(), demands, out: out.join(bug), keep: false };
    for seed in 1..=SEEDS {
        let violations = run::run(&plan, seed).await?.violations;
        let mut checkers: Vec<_> = violations.iter().map(|violation| violation.checker.to_owned()).collect();
        checkers.dedup();
        if !checkers.is_empty() {
            return Ok(checkers);
        }
    }
    Ok(Vec::new())
}

pub fn in_simulation(bug: &str, flags: &[&str], simulation: &Path) -> Result<Vec<String>> {
    let output = Command::new(simulation).args(["--plant", bug]).args(flags).output();
    let output = output.with_context(|| format!("cannot run {}", simulation.display()))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let checkers =
        text.lines().filter_map(|line| Some(line.split_once("caught by ")?.1.split_once(':')?.0.into()));
    Ok(checkers.filter(|_| output.status.code() == Some(1)).collect())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_bug_that_can_be_planted_is_listed() {
        let source = include_str!("../../core/src/model/planted.rs");
        let declared = source.lines().filter_map(|line| line.split_once(" = \"")?.1.strip_suffix("\","));
        let listed = all().map(|(bug, _)| bug);
        assert_eq!(listed.collect::<BTreeSet<_>>(), declared.collect());
    }
}
