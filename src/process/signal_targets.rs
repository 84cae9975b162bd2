//! Who gets a notice's signal at once, and who later.
//!
//! The trainer must get it however deep it is. But if the `tee` behind it or its data loaders die
//! of it, the trainer fails before it has saved. So while a program that handles the signal is at
//! work, its likely helpers are spared.

use std::collections::BTreeSet;
use std::fs;

use nix::unistd::Pid;

use super::tree::{self, Tree};
use crate::client::now;
use crate::model::{Span, Time};

/// Helpers get this long to finish by themselves, once those whom they help have gone.
const FLUSH: Span = Span::millis(300);
/// A shell's trap waits for its children, so it is no reason to spare them.
const SHELLS: [&str; 9] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "busybox", "tcsh"];
/// The names of torchrun's process. Before PyTorch 2.12, torchrun kills its workers 30 s after it has
/// got a signal itself, whatever the grace. So it gets the signal only once its workers have saved.
const IMPATIENT_LAUNCHERS: [&str; 2] = ["torchrun", "pt_elastic"];

pub struct SignalTargets {
    pub first: BTreeSet<Pid>,
    /// The rest get it once these have gone. If there are none, there is no rest.
    savers: Vec<Pid>,
    /// Those that were there at the notice, and did not get it.
    spared: BTreeSet<Pid>,
    signal: i32,
    due: Time,
}

fn is_shell(pid: Pid) -> bool {
    fs::read_link(format!("/proc/{pid}/exe"))
        .is_ok_and(|program| SHELLS.iter().any(|shell| program.ends_with(shell)))
}

fn is_impatient_launcher(pid: Pid) -> bool {
    tree::stat(pid).is_some_and(|stat| IMPATIENT_LAUNCHERS.contains(&stat.comm.as_str()))
}

fn is_forked_only(pid: Pid) -> bool {
    tree::has_flag(pid, tree::FORKED_ONLY) == Some(true)
}

impl SignalTargets {
    pub fn of(all: &BTreeSet<Pid>, tree: &Tree, signal: i32) -> SignalTargets {
        let handles = |pid: Pid| tree::catches(pid, signal);
        let mut savers: Vec<_> = all.iter().copied().filter(|&pid| handles(pid) && !is_shell(pid)).collect();
        let workers: BTreeSet<_> =
            savers.iter().flat_map(|&saver| tree.below(saver)).filter(|&pid| is_forked_only(pid)).collect();
        savers.retain(|pid| !workers.contains(pid));
        // A wrapper is stopped too, or it would go on to its next line.
        let is_wrapper = |pid: Pid| tree.below(pid).iter().any(|below| savers.contains(below));
        let launchers: BTreeSet<_> =
            all.iter().copied().filter(|&pid| is_impatient_launcher(pid) && is_wrapper(pid)).collect();
        let listens = |pid: Pid| handles(pid) || tree::blocks(pid, signal);
        let is_first =
            |&pid: &Pid| savers.is_empty() || is_wrapper(pid) || (listens(pid) && !workers.contains(&pid));
        let first: BTreeSet<_> = all.difference(&launchers).copied().filter(is_first).collect();
        savers.retain(|pid| !launchers.contains(pid));
        let spared = all - &first;
        SignalTargets { first, savers, spared, signal, due: now() + FLUSH }
    }

    /// Signals the first. Returns itself if others are left for [`SignalTargets::tell_the_rest`].
    pub fn tell(self) -> Option<SignalTargets> {
        self.first.iter().for_each(|&pid| tree::signal(pid, self.signal));
        (!self.savers.is_empty()).then_some(self)
    }

    /// To be called often, for as long as it returns itself.
    pub fn tell_the_rest(mut self, all: impl FnOnce(&Tree) -> BTreeSet<Pid>) -> Option<SignalTargets> {
        if self.savers.iter().any(|&pid| tree::is_alive(pid)) {
            self.due = now() + FLUSH;
        }
        if now() < self.due {
            return Some(self);
        }
        let tree = Tree::read();
        all(&tree).difference(&self.told(&tree)).for_each(|&pid| tree::signal(pid, self.signal));
        None
    }

    /// Those that have had the signal, and what they have started since, such as a script's `cp` of the checkpoint.
    fn told(&self, tree: &Tree) -> BTreeSet<Pid> {
        let is_new = |pid: &Pid| !self.first.contains(pid) && !self.spared.contains(pid);
        let started = self.first.iter().flat_map(|&pid| tree.children(pid)).copied().filter(is_new);
        started.flat_map(|pid| tree.below(pid).into_iter().chain([pid])).chain(self.first.clone()).collect()
    }
}
