//! Processes, as `/proc` shows them.

use std::collections::BTreeMap;
use std::fs;

use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{Stat, Status};

/// In the flags of `/proc/PID/stat`: it has run no program of its own since it was forked.
pub const FORKED_ONLY: u32 = 0x40;

pub fn every_pid() -> impl Iterator<Item = Pid> {
    let items = fs::read_dir("/proc").into_iter().flatten().flatten();
    items.filter_map(|item| Some(Pid::from_raw(item.file_name().to_str()?.parse().ok()?)))
}

pub fn stat(pid: Pid) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

pub fn status(pid: Pid) -> Option<Status> {
    // A process chooses its own name, which need not be UTF-8.
    let text = fs::read(format!("/proc/{pid}/status")).ok()?;
    Status::from_read(String::from_utf8_lossy(&text).as_bytes()).ok()
}

pub fn is_alive(pid: Pid) -> bool {
    stat(pid).is_some_and(|stat| !matches!(stat.state, 'Z' | 'X'))
}

pub fn parent(pid: Pid) -> Option<Pid> {
    Some(Pid::from_raw(stat(pid)?.ppid))
}

/// The real user id.
pub fn user(pid: Pid) -> Option<u32> {
    Some(status(pid)?.ruid)
}

/// Whether one of the kernel's `PF_` flags is set, or `None` if there is no such process.
pub fn has_flag(pid: Pid, flag: u32) -> Option<bool> {
    Some(stat(pid)?.flags & flag != 0)
}

/// Who is whose child, at one moment.
pub struct Tree(BTreeMap<Pid, Vec<Pid>>);

impl Tree {
    pub fn read() -> Tree {
        let mut children = BTreeMap::<Pid, Vec<Pid>>::new();
        for pid in every_pid() {
            if let Some(parent) = parent(pid) {
                children.entry(parent).or_default().push(pid);
            }
        }
        Tree(children)
    }

    /// Only what is below this process, at a cost that does not grow with the machine's other processes.
    /// `None` if the kernel does not list children. Its lists may miss a process while a sibling exits.
    pub fn read_own() -> Option<Tree> {
        fs::metadata("/proc/thread-self/children").ok()?;
        let (mut tree, mut unread) = (BTreeMap::new(), vec![Pid::this()]);
        while let Some(parent) = unread.pop() {
            let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
            let lists: String = threads
                .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
                .collect();
            let children: Vec<_> =
                lists.split_whitespace().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw).collect();
            if !children.is_empty() && !tree.contains_key(&parent) {
                unread.extend(&children);
                tree.insert(parent, children);
            }
        }
        Some(Tree(tree))
    }

    pub fn children(&self, pid: Pid) -> &[Pid] {
        self.0.get(&pid).map_or(&[], Vec::as_slice)
    }

    pub fn has_children(&self, pid: Pid) -> bool {
        self.0.contains_key(&pid)
    }

    /// Parents before their children.
    pub fn below(&self, root: Pid) -> Vec<Pid> {
        let (mut found, mut next) = (vec![root], 0);
        while let Some(parent) = found.get(next) {
            found.extend(self.0.get(parent).into_iter().flatten().filter(|&&pid| pid != root));
            next += 1;
        }
        found.split_off(1)
    }
}

fn has_signal(pid: Pid, mask: fn(Status) -> u64, signal: i32) -> bool {
    status(pid).is_some_and(|status| mask(status) >> (signal - 1) & 1 == 1)
}

pub fn catches(pid: Pid, signal: i32) -> bool {
    has_signal(pid, |status| status.sigcgt, signal)
}

pub fn blocks(pid: Pid, signal: i32) -> bool {
    has_signal(pid, |status| status.sigblk, signal)
}

pub fn ignores(pid: Pid, signal: i32) -> bool {
    has_signal(pid, |status| status.sigign, signal)
}

/// Whether it was started with this variable.
pub fn has_variable(pid: Pid, (name, value): &(String, String)) -> bool {
    let (all, wanted) =
        (fs::read(format!("/proc/{pid}/environ")).unwrap_or_default(), format!("{name}={value}"));
    all.split(|&byte| byte == 0).any(|variable| variable == wanted.as_bytes())
}

/// By its number, since real-time signals have no name. One that has gone needs none.
pub fn signal(pid: Pid, number: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { nix::libc::kill(pid.as_raw(), number) };
}
