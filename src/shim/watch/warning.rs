//! The signal that tells a job that its time limit is near. Unlike a notice, it starts no grace.

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::process::tree::Tree;
use crate::shim::orders::Running;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Warning {
    pub signal: i32,
    pub target: Target,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Target {
    Everyone,
    /// The process of the job's own command, without its children.
    Command,
    /// The tasks of the job's steps, with their children.
    Steps,
}

impl Warning {
    pub(super) fn targets(self, job: &Running) -> Vec<Pid> {
        match self.target {
            Target::Everyone => job.plan.footprint.processes(&Tree::read()).into_iter().collect(),
            Target::Command => {
                job.children.exit_of(job.own.pid).is_none().then_some(job.own.pid).into_iter().collect()
            }
            Target::Steps => job.in_steps(&Tree::read()).into_iter().collect(),
        }
    }
}
