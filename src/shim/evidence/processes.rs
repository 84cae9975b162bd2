//! A hung job's processes on this node, and the ranks that they belong to.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::mpsc;
use std::time::Duration;

use nix::unistd::Pid;

use crate::client::now;
use crate::model::{ProcessState, Span, Text};
use crate::process::tree::{self, Tree};
use crate::shim::Footprint;

/// The first of these that any process has says which rank each belongs to.
const RANK_VARIABLES: [&str; 2] = ["RANK", "GPULEASE_TASK_RANK"];
/// The starts of the names of the variables that are of use here.
const KEPT_VARIABLES: [&str; 6] = ["RANK", "GPULEASE_TASK_RANK", "PATH", "HOME", "XDG_CACHE_HOME", "TORCH"];
const MOST_PROCESSES: usize = 4_096;
/// A process counts as blocked only if it still is after this long.
const SECOND_LOOK: Duration = Duration::from_millis(100);
const MEMORY_WAIT: Span = Span::secs(1);

pub struct Process {
    pub pid: Pid,
    pub name: Text,
    pub state: ProcessState,
    /// The kernel's function in which it waits.
    pub waits_in: Option<Text>,
    /// Its program, if that is Python.
    pub python: Option<String>,
    /// It has run no program of its own, like a data loader's worker.
    pub is_forked_only: bool,
    pub cpu_ticks: u64,
    /// `None` for a launcher, and where ranks have no numbers.
    pub rank: Option<u32>,
    pub command: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

fn state_of(letter: char) -> Option<ProcessState> {
    match letter {
        'Z' | 'X' => None,
        'R' => Some(ProcessState::Running),
        'D' => Some(ProcessState::Blocked),
        'T' | 't' => Some(ProcessState::Stopped),
        _ => Some(ProcessState::Sleeping),
    }
}

fn words_in(pid: Pid, file: &str) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(Into::into).collect()
}

impl Process {
    fn read(pid: Pid) -> Option<Process> {
        let (stat, program) =
            (tree::stat(pid)?, fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default());
        let is_python = program.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python"));
        let waits_in = fs::read_to_string(format!("/proc/{pid}/wchan")).ok();
        Some(Process {
            pid,
            name: Text::clip(&stat.comm),
            state: state_of(stat.state)?,
            waits_in: waits_in.filter(|name| name.len() > 1).map(|name| Text::clip(&name)),
            python: is_python.then(|| program.to_string_lossy().into()),
            is_forked_only: stat.flags & tree::FORKED_ONLY != 0,
            cpu_ticks: stat.utime + stat.stime,
            rank: None,
            command: Vec::new(),
            variables: BTreeMap::new(),
        })
    }

    /// Its id inside its container.
    pub fn inner_pid(&self) -> i32 {
        tree::status(self.pid).and_then(|status| status.nspid?.pop()).unwrap_or(self.pid.as_raw())
    }
}

/// Adds commands and variables. Those are in a process's memory, which a stuck driver can keep locked for ever.
fn read_memory(processes: &mut [Process]) {
    let (found, inbox) = mpsc::channel();
    let mut order: Vec<_> =
        processes.iter().enumerate().map(|(index, it)| (it.state, index, it.pid)).collect();
    order.sort_by_key(|&(state, ..)| state == ProcessState::Blocked);
    let _else_without = std::thread::Builder::new().spawn(move || {
        for (_, index, pid) in order {
            let variables = words_in(pid, "environ");
            let pairs = variables.iter().filter_map(|variable| variable.split_once('='));
            let kept = pairs.filter(|(name, _)| KEPT_VARIABLES.iter().any(|start| name.starts_with(start)));
            let kept: BTreeMap<_, _> = kept.map(|(name, value)| (name.into(), value.into())).collect();
            let command: Vec<_> =
                words_in(pid, "cmdline").iter().take(8).map(|word| Text::clip(word).to_string()).collect();
            let _too_late = found.send((index, command, kept));
        }
    });
    let deadline = now() + MEMORY_WAIT;
    while let Ok((index, command, variables)) = inbox.recv_timeout((deadline - now()).into()) {
        (processes[index].command, processes[index].variables) = (command, variables);
    }
}

fn assign_ranks(processes: &mut [Process], tree: &Tree) {
    let is_used = |name: &&str| processes.iter().any(|process| process.variables.contains_key(*name));
    let Some(name) = RANK_VARIABLES.into_iter().find(is_used) else { return };
    let rank_of = |process: &Process| Some((process.pid, process.variables.get(name)?.parse().ok()?));
    let ranks: BTreeMap<Pid, u32> = processes.iter().filter_map(rank_of).collect();
    // A launcher may have inherited a rank that is not its own.
    let launchers: BTreeSet<_> = ranks
        .iter()
        .filter(|&(&pid, own)| {
            tree.below(pid).iter().any(|below| ranks.get(below).is_some_and(|it| it != own))
        })
        .map(|(&pid, _)| pid)
        .collect();
    for process in processes.iter_mut().filter(|process| !launchers.contains(&process.pid)) {
        process.rank = ranks.get(&process.pid).copied();
    }
}

pub fn list(footprint: &Footprint) -> Vec<Process> {
    let tree = Tree::read();
    let pids = footprint.all_processes(&tree).into_iter().take(MOST_PROCESSES);
    let mut processes: Vec<_> = pids.filter_map(Process::read).collect();
    read_memory(&mut processes);
    assign_ranks(&mut processes, &tree);
    if processes.iter().any(|process| process.state == ProcessState::Blocked) {
        std::thread::sleep(SECOND_LOOK);
        for process in processes.iter_mut().filter(|process| process.state == ProcessState::Blocked) {
            process.state = tree::stat(process.pid).and_then(|stat| state_of(stat.state)).unwrap_or_default();
        }
    }
    processes
}
