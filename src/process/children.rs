//! Starts and collects the children of a process that adopts every orphan below it.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::libc;
use nix::unistd::Pid;

use super::tree::{self, Tree};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Code(u8),
    Signal(i32),
}

/// What processes that have ended have used, with the children that they collected.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu_time: Duration,
    /// The peak of the largest single process.
    pub max_resident_bytes: u64,
}

#[derive(Default)]
struct State {
    /// Those that someone will ask for, with their exit once they have one.
    exits: BTreeMap<Pid, Option<Exit>>,
    started: u64,
    has_any: bool,
    has_collector: bool,
    /// The kernel's own total would include the earlier jobs of a shim.
    usage: Usage,
}

impl State {
    /// Returns whether someone will ask for the exit.
    fn note_exit(&mut self, pid: Pid, exit: Exit, usage: Usage) -> bool {
        self.usage.cpu_time += usage.cpu_time;
        self.usage.max_resident_bytes = self.usage.max_resident_bytes.max(usage.max_resident_bytes);
        self.exits.get_mut(&pid).map(|slot| slot.get_or_insert(exit)).is_some()
    }
}

#[derive(Default)]
pub struct Children {
    state: Mutex<State>,
    changed: Condvar,
}

impl Exit {
    /// As a shell gives it.
    pub fn code(self) -> u8 {
        match self {
            Exit::Code(code) => code,
            Exit::Signal(number) => 128 + number as u8,
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes this process the parent of any descendant that loses its own, so that no daemon escapes.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(nix::sys::prctl::set_child_subreaper(true)?)
}

enum Waited {
    Ended(Pid, Exit, Usage),
    NoneYet,
    NoChild,
}

fn wait_for_any(flags: i32) -> Waited {
    let mut status = 0;
    // SAFETY: it has only numbers.
    let mut used: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: `status` and `used` outlive the call. nix's own `waitpid` cannot tell of a real-time signal.
    let waited = unsafe { libc::wait4(-1, &raw mut status, libc::__WALL | flags, &raw mut used) };
    let duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1_000);
    let usage = Usage {
        cpu_time: duration(used.ru_utime) + duration(used.ru_stime),
        max_resident_bytes: used.ru_maxrss as u64 * 1_024,
    };
    match waited {
        pid @ 1.. if libc::WIFEXITED(status) => {
            Waited::Ended(Pid::from_raw(pid), Exit::Code(libc::WEXITSTATUS(status) as u8), usage)
        }
        pid @ 1.. => Waited::Ended(Pid::from_raw(pid), Exit::Signal(libc::WTERMSIG(status)), usage),
        -1 if io::Error::last_os_error().raw_os_error() == Some(libc::ECHILD) => Waited::NoChild,
        _ => Waited::NoneYet,
    }
}

/// Collects the children that have ended, without waiting, and returns whether any is left.
pub fn reap(mut ended: impl FnMut(Pid, Exit)) -> bool {
    loop {
        match wait_for_any(libc::WNOHANG) {
            Waited::Ended(pid, exit, _) => ended(pid, exit),
            Waited::NoneYet => return true,
            Waited::NoChild => return false,
        }
    }
}

pub fn signal_descendants(number: i32) {
    Tree::read().below(Pid::this()).into_iter().for_each(|pid| tree::signal(pid, number));
}

/// Returns once no descendant is left.
pub async fn kill_descendants() {
    while reap(|_, _| ()) {
        signal_descendants(libc::SIGKILL);
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

impl Children {
    pub fn adopt_orphans() -> io::Result<Arc<Children>> {
        adopt_orphans()?;
        Ok(Arc::default())
    }

    /// From now on. `on_change` is called after an awaited child, or the last of all, has been collected.
    /// Only the first call has any effect.
    pub fn collect(self: &Arc<Self>, on_change: impl Fn() + Send + 'static) -> io::Result<()> {
        if std::mem::replace(&mut lock(&self.state).has_collector, true) {
            return Ok(());
        }
        let shared = self.clone();
        std::thread::Builder::new().spawn(move || {
            loop {
                if shared.collect_one() {
                    shared.changed.notify_all();
                    on_change();
                }
            }
        })?;
        Ok(())
    }

    /// For the time before [`Children::collect`]. Collects the children that have ended, and returns whether any is left.
    pub fn collect_ended(&self) -> bool {
        let mut state = lock(&self.state);
        while state.has_any {
            match wait_for_any(libc::WNOHANG) {
                Waited::Ended(pid, exit, usage) => _ = state.note_exit(pid, exit, usage),
                Waited::NoChild => state.has_any = false,
                Waited::NoneYet => break,
            }
        }
        state.has_any
    }

    fn collect_one(&self) -> bool {
        let waited = self.changed.wait_while(lock(&self.state), |state| !state.has_any);
        let started = waited.unwrap_or_else(|it| it.into_inner()).started;
        let waited = wait_for_any(0);
        let mut state = lock(&self.state);
        match waited {
            Waited::Ended(pid, exit, usage) => state.note_exit(pid, exit, usage),
            Waited::NoChild if state.started == started => {
                state.has_any = false;
                true
            }
            Waited::NoChild | Waited::NoneYet => false,
        }
    }

    /// `prepare` runs while no other child can be started, and what it returns is dropped before one can.
    pub fn spawn<T>(&self, mut command: Command, prepare: impl FnOnce() -> io::Result<T>) -> io::Result<Pid> {
        self.start(|| {
            let _prepared = prepare()?;
            Ok(Pid::from_raw(command.spawn()?.id() as i32))
        })
    }

    pub fn start(&self, start: impl FnOnce() -> io::Result<Pid>) -> io::Result<Pid> {
        let mut state = lock(&self.state);
        let pid = start()?;
        state.exits.insert(pid, None);
        (state.started, state.has_any) = (state.started + 1, true);
        self.changed.notify_all();
        Ok(pid)
    }

    /// Of all that have been collected.
    pub fn usage(&self) -> Usage {
        lock(&self.state).usage
    }

    pub fn exit_of(&self, pid: Pid) -> Option<Exit> {
        lock(&self.state).exits.get(&pid).copied().flatten()
    }

    /// Waits for the exit of `pid`, and forgets it.
    pub fn take_exit(&self, pid: Pid, patience: Duration) -> Option<Exit> {
        let is_running = |state: &mut State| state.exits.get(&pid) == Some(&None);
        let waited = self.changed.wait_timeout_while(lock(&self.state), patience, is_running);
        waited.unwrap_or_else(|it| it.into_inner()).0.exits.remove(&pid).flatten()
    }

    pub fn are_gone_within(&self, patience: Duration) -> bool {
        let waited = self.changed.wait_timeout_while(lock(&self.state), patience, |state| state.has_any);
        !waited.unwrap_or_else(|it| it.into_inner()).0.has_any
    }
}
