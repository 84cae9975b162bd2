//! The process from which an agent's shims are forked. It has one thread, and ends with its agent.
//!
//! A new process costs more than a short job does. So a shim that is left with no thread and no child offers itself
//! for another attempt: it sends the fork server one end of a new line, and exits if that line closes.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::{Pid, chdir, close, dup2_stdin, fchdir, setsid};

use super::{close_others, fork};
use crate::process::{children, descriptors, tree};
use crate::shim::account::Account;
use crate::shim::cgroup::scope;
use crate::shim::record::{Ending, Record};
use crate::shim::{life, signals};

/// The most shims that wait for another attempt, and for how long each does.
const IDLE_SHIMS: usize = 64;
const IDLE_TIME: Duration = Duration::from_secs(1);

/// An attempt's listening socket, its locked record and its directory.
type Attempt = [OwnedFd; 3];

/// The agent's end. The process is started on first use, and again if it has died or does not keep up.
pub struct ForkServer {
    line: Option<UnixStream>,
    is_in_scope: bool,
}

static FORK_SERVER: Mutex<ForkServer> = Mutex::new(ForkServer { line: None, is_in_scope: false });

impl ForkServer {
    pub fn get() -> MutexGuard<'static, ForkServer> {
        crate::shim::lock(&FORK_SERVER)
    }

    /// Starts it now in systemd's scope, so that all shims are born there.
    pub fn start_in_scope(&mut self) -> io::Result<()> {
        (self.line, self.is_in_scope) = (Some(spawn(true)?), true);
        Ok(())
    }

    /// The `record` stays locked all the way, since its descriptor does not close.
    pub fn start_shim(&mut self, listener: UnixListener, record: File, dir: &File) -> io::Result<()> {
        let descriptors = [listener.as_raw_fd(), record.as_raw_fd(), dir.as_raw_fd()];
        let send = |line: &UnixStream| {
            let (rights, flags) =
                ([ControlMessage::ScmRights(&descriptors)], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
            sendmsg::<()>(line.as_raw_fd(), &[IoSlice::new(&[0])], &rights, flags, None).map(drop)
        };
        if self.line.as_ref().is_some_and(|line| send(line).is_ok()) {
            return Ok(());
        }
        Ok(send(self.line.insert(spawn(self.is_in_scope)?))?)
    }
}

fn spawn(is_in_scope: bool) -> io::Result<UnixStream> {
    let ((ours, theirs), mut command) = (UnixStream::pair()?, crate::config::own_program("shim"));
    // A huge page or two would be most of a shim's memory.
    command.env_clear().env("MIMALLOC_ALLOW_THP", "0").current_dir("/");
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    let child = tokio::process::Command::from(command).spawn()?;
    child.id().filter(|_| is_in_scope).map(scope::admit).transpose()?;
    Ok(ours)
}

/// RDMA pins the memory that it sends from. The job's memory limit still counts that memory.
/// Returns the limit, which only root can raise beyond the hard one.
pub fn allow_locked_memory() -> u64 {
    let _not_root = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap_or_default();
    let _always_allowed = setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard);
    hard
}

/// `None` once the line has closed.
fn receive(line: impl AsFd) -> io::Result<Option<Attempt>> {
    Ok(descriptors::receive(line)?.try_into().ok())
}

extern "C" fn exit_at_once(_: libc::c_int) {
    // SAFETY: a signal handler may call this.
    unsafe { libc::_exit(0) }
}

fn on(number: Signal, action: SigHandler) -> io::Result<()> {
    // SAFETY: the only handler that is used here just exits.
    Ok(unsafe { signal(number, action) }.map(drop)?)
}

/// The life of a shim, from its `first` attempt on.
fn become_shim(first: Attempt, offers: &UnixStream) -> io::Result<()> {
    on(Signal::SIGCHLD, SigHandler::SigDfl)?;
    on(scope::STOP_SIGNAL, SigHandler::SigDfl)?;
    setsid()?;
    // In place of the line to the agent, which must break when the fork server dies.
    dup2_stdin(File::open("/dev/null")?)?;
    let mut next = Some(first);
    while let Some(attempt) = next {
        supervise(attempt)?;
        next = if is_reusable() { await_attempt(offers)? } else { None };
    }
    Ok(())
}

fn supervise([listener, record, dir]: Attempt) -> io::Result<()> {
    nix::sys::prctl::set_name(c"gpulease-shim")?;
    fchdir(dir)?;
    let (listener, record) = (UnixListener::from(listener), File::from(record));
    let agent = life::main(&listener, &record)?;
    // In this order, so that the agent finds the record unlocked.
    drop((record, listener, agent));
    Ok(())
}

fn is_reusable() -> bool {
    tree::stat(Pid::this()).is_some_and(|stat| stat.num_threads == 1) && !children::reap(|_, _| ())
}

/// `None` if the fork server has no use for this shim, or has gone.
fn await_attempt(offers: &UnixStream) -> io::Result<Option<Attempt>> {
    nix::sys::prctl::set_name(c"gpulease-idle")?;
    chdir("/")?;
    // A signal that came for the last attempt, or comes now, must not reach the next.
    signals::blocked().thread_unblock()?;
    // Here, where a directory server that hangs holds up no attempt.
    Account::load_group_libraries();
    let (ours, theirs) = UnixStream::pair()?;
    descriptors::send(offers, &[theirs.into()])?;
    receive(ours)
}

/// The lines to the shims that wait for an attempt, oldest first, each with the end of its wait.
#[derive(Default)]
struct IdleShims(VecDeque<(OwnedFd, Instant)>);

impl IdleShims {
    fn add(&mut self, line: OwnedFd) {
        self.0.push_back((line, Instant::now() + IDLE_TIME));
    }

    /// Returns how long it is until the next is to be dismissed.
    fn dismiss_unneeded(&mut self) -> PollTimeout {
        let now = Instant::now();
        let expired = self.0.partition_point(|&(_, until)| until <= now);
        self.0.drain(..expired.max(self.0.len().saturating_sub(IDLE_SHIMS)));
        self.0.front().map(|&(_, until)| (until - now).as_millis() as u16 + 1).into()
    }

    /// Returns whether a shim has got it. If not, no line is left for a new shim to inherit.
    fn hand_over(&mut self, attempt: &Attempt) -> bool {
        std::iter::from_fn(|| self.0.pop_back()).any(|(line, _)| descriptors::send(line, attempt).is_ok())
    }
}

/// Shims write their offers to `offers`, and the fork server alone may hold the end that is `offered`.
fn fork_shim(attempt: Attempt, offers: &UnixStream, offered: &UnixStream) -> io::Result<()> {
    let mut attempt = Some(attempt);
    let life = || {
        let _open_until_now = close(offered.as_raw_fd());
        attempt.take().is_none_or(|first| become_shim(first, offers).is_err()).into()
    };
    // SAFETY: this process starts no thread.
    if let (Err(error), Some([_listener, record, _])) = (unsafe { fork(life) }, attempt) {
        let record = File::from(record);
        if Record::read(&record)?.footprint.is_none() {
            Record { ending: Some(Ending::node_fault(error)), ..Record::blank() }.write(&record)?;
        }
    }
    Ok(())
}

/// The life of `gpulease shim`.
pub fn main() -> io::Result<()> {
    // What the agent was left open by whoever started it is not for jobs.
    close_others(None)?;
    on(Signal::SIGCHLD, SigHandler::SigIgn)?;
    // No job may start in a scope that is being stopped.
    on(scope::STOP_SIGNAL, SigHandler::Handler(exit_at_once))?;
    allow_locked_memory();
    let (agent, mut idle) = (io::stdin(), IdleShims::default());
    let (offers, offered) = UnixStream::pair()?;
    loop {
        let mut polled = [offered.as_fd(), agent.as_fd()].map(|line| PollFd::new(line, PollFlags::POLLIN));
        let _interrupted = poll(&mut polled, idle.dismiss_unneeded());
        let [has_offer, has_attempt] = polled.map(|line| line.any() == Some(true));
        if has_offer {
            descriptors::receive(&offered)?.into_iter().for_each(|line| idle.add(line));
        }
        if has_attempt {
            let Some(attempt) = receive(&agent)? else { return Ok(()) };
            if !idle.hand_over(&attempt) {
                fork_shim(attempt, &offers, &offered)?;
            }
        }
    }
}
