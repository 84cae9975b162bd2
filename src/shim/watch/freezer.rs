//! Freezes a job's processes, and thaws them.
//!
//! The cgroup freezer is used where there is one: it takes all processes in one step, and the job can
//! neither see it nor undo it. All other processes get SIGSTOP, as do those of a Docker or Podman
//! container, whose daemon might be too slow to ask.

use std::collections::BTreeSet;

use nix::libc;
use nix::unistd::Pid;

use super::{IDLE, LOOK};
use crate::client::now;
use crate::model::{Span, Time};
use crate::process::tree::{self, Tree};
use crate::shim::Footprint;

pub struct Frozen {
    pub since: Time,
    has_freezer: bool,
    /// Those that got SIGSTOP from here, parents first. A process that was stopped already stays so.
    stopped: Vec<Pid>,
    /// When to look again for a process that has appeared, or that somebody has continued.
    pub look_at: Time,
}

impl Frozen {
    pub fn freeze(footprint: &Footprint) -> Frozen {
        let has_freezer = footprint.cgroup.set_frozen(true);
        let mut frozen = Frozen { since: now(), has_freezer, stopped: Vec::new(), look_at: now() };
        frozen.hold(footprint);
        frozen
    }

    /// To be called again at `look_at`.
    pub fn hold(&mut self, footprint: &Footprint) {
        if now() < self.look_at {
            return;
        }
        if !self.has_freezer || footprint.is_apart() {
            let fresh = stop_all(|tree| {
                let mut all = if self.has_freezer { Vec::new() } else { tree.below(Pid::this()) };
                all.extend(footprint.in_container(tree));
                all
            });
            let known: BTreeSet<_> = self.stopped.iter().copied().collect();
            self.stopped.extend(fresh.into_iter().filter(|pid| !known.contains(pid)));
        }
        self.look_at = now() + Span((now() - self.since).0 / 4).clamp(LOOK, IDLE);
    }

    pub fn thaw(self, footprint: &Footprint) {
        footprint.cgroup.set_frozen(false);
        if self.stopped.is_empty() {
            return;
        }
        // A process that was killed meanwhile may have left its pid to a stranger.
        let tree = Tree::read();
        let ours: BTreeSet<_> =
            tree.below(Pid::this()).into_iter().chain(footprint.in_container(&tree)).collect();
        // Children first, or a shell with job control would see them stopped and go on without them.
        for &pid in self.stopped.iter().rev().filter(|pid| ours.contains(pid)) {
            tree::signal(pid, libc::SIGCONT);
        }
    }
}

/// For a job that has got notice. A process that somebody has stopped would not act on its signal, and use up the grace.
pub fn continue_stopped(footprint: &Footprint) {
    let own = if footprint.is_apart() { None } else { Tree::read_own() };
    let all = footprint.all_processes(&own.unwrap_or_else(Tree::read));
    for pid in all.into_iter().filter(|&pid| tree::stat(pid).is_some_and(|stat| stat.state == 'T')) {
        tree::signal(pid, libc::SIGCONT);
    }
}

/// For a container that is about to be removed, and must do nothing more while its daemon takes its time.
pub fn stop_container(footprint: &Footprint) {
    if footprint.is_apart() {
        stop_all(|tree| footprint.in_container(tree));
    }
}

/// Lists the processes again until none is new, since one may fork before its signal arrives.
/// Returns those that were running.
fn stop_all(list: impl Fn(&Tree) -> Vec<Pid>) -> Vec<Pid> {
    let (mut seen, mut stopped) = (BTreeSet::new(), Vec::new());
    loop {
        let before = stopped.len();
        for pid in list(&Tree::read()) {
            if seen.insert(pid) && tree::stat(pid).is_some_and(|stat| stat.state != 'T') {
                tree::signal(pid, libc::SIGSTOP);
                stopped.push(pid);
            }
        }
        if stopped.len() == before {
            return stopped;
        }
    }
}
