//! The process from which an agent's shims are forked. It has one thread and no state, and ends with its agent.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;
use std::sync::{Mutex, MutexGuard};

use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::{dup2_stdin, fchdir};

use super::cgroup::scope;
use super::fork::{close_others, fork};
use super::life;
use super::record::{Ending, Record};

/// The agent's end. The process is started on first use, and again if it has died or does not keep up.
pub struct ForkServer {
    line: Option<UnixStream>,
    is_in_scope: bool,
}

static FORK_SERVER: Mutex<ForkServer> = Mutex::new(ForkServer { line: None, is_in_scope: false });

impl ForkServer {
    pub fn get() -> MutexGuard<'static, ForkServer> {
        super::lock(&FORK_SERVER)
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

/// `None` once the agent has gone.
fn receive() -> io::Result<Option<[OwnedFd; 3]>> {
    Ok(crate::process::descriptors::receive(io::stdin())?.try_into().ok())
}

extern "C" fn exit_at_once(_: libc::c_int) {
    // SAFETY: a signal handler may call this.
    unsafe { libc::_exit(0) }
}

fn on(number: Signal, action: SigHandler) -> io::Result<()> {
    // SAFETY: the only handler that is used here just exits.
    Ok(unsafe { signal(number, action) }.map(drop)?)
}

fn become_shim(listener: &UnixListener, record: &File, dir: &OwnedFd) -> io::Result<()> {
    nix::sys::prctl::set_name(c"gpulease-shim")?;
    on(Signal::SIGCHLD, SigHandler::SigDfl)?;
    on(scope::STOP_SIGNAL, SigHandler::SigDfl)?;
    fchdir(dir)?;
    // In place of the line to the agent, which must break when the fork server dies.
    dup2_stdin(File::open("/dev/null")?)?;
    life::main(listener.try_clone()?, record)
}

/// The life of `gpulease shim`.
pub fn main() -> io::Result<()> {
    // What the agent was left open by whoever started it is not for jobs.
    close_others(None)?;
    on(Signal::SIGCHLD, SigHandler::SigIgn)?;
    // No job may start in a scope that is being stopped.
    on(scope::STOP_SIGNAL, SigHandler::Handler(exit_at_once))?;
    allow_locked_memory();
    while let Some([listener, record, dir]) = receive()? {
        let (listener, record) = (UnixListener::from(listener), File::from(record));
        // SAFETY: this process starts no thread.
        if let Err(error) = unsafe { fork(|| become_shim(&listener, &record, &dir).is_err().into()) }
            && Record::read(&record)?.footprint.is_none()
        {
            Record { ending: Some(Ending::node_fault(error)), ..Record::blank() }.write(&record)?;
        }
    }
    Ok(())
}
