//! The first moment of a job, which its shim sees through without threads.
//!
//! A shim's threads cost more than a short job does, and a shim that has any cannot take another attempt. So the shim
//! starts them only once the job turns out to need them. Until then the agent's desires wait in their socket.

use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixListener;

use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::Pid;

use super::orders::Running;
use super::process::Pump;
use super::watch::IDLE;
use super::{Plan, signals};
use crate::client::now;
use crate::model::{Span, Time};
use crate::process::children::Exit;

/// A notice or a kill reaches a job that has just started at most this late.
const MOST_TIME: Span = Span::millis(100);
/// More output than this must keep to the account's rate.
const MOST_OUTPUT_BYTES: u64 = 64 << 10;

/// Whether the job can do without threads from its start, and be cleared away without them.
fn may_be_short(plan: &Plan) -> bool {
    let has_helpers = plan.footprint.container.is_some() || plan.footprint.mps.is_some();
    let is_followed = plan.is_attached || plan.monitoring.is_some();
    let is_near_fence = plan.desire.fence.is_some_and(|fence| Time(fence) < now() + MOST_TIME + IDLE);
    !(has_helpers || is_followed || is_near_fence || plan.is_held_only)
}

/// A descriptor that can be read once the child has exited. Linux has them from 5.3 on.
fn exit_descriptor(child: Pid) -> io::Result<OwnedFd> {
    // SAFETY: the call touches no memory.
    match unsafe { libc::syscall(libc::SYS_pidfd_open, child.as_raw(), 0) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the call has just made this descriptor, and nothing else owns it.
        number => Ok(unsafe { OwnedFd::from_raw_fd(number as i32) }),
    }
}

/// Returns true if the job has exited by itself and left no process, and false as soon as it needs the threads.
pub fn ends_at_once(job: &Running, pump: &mut Pump, listener: &UnixListener) -> bool {
    if !may_be_short(&job.plan) {
        return false;
    }
    let (Ok(exit), Ok(shutdown)) = (exit_descriptor(job.own.pid), signals::descriptor()) else {
        return false;
    };
    let deadline = now() + MOST_TIME;
    loop {
        let all = [exit.as_fd(), shutdown.as_fd(), listener.as_fd()].into_iter().chain(pump.sources());
        let mut polled: Vec<_> = all.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        let ready = poll(&mut polled, (deadline - now()).as_millis() as u16);
        let [has_exited, has_signal, has_caller] = [0, 1, 2].map(|index| polled[index].any() == Some(true));
        // Here and not by the thread, or the job's exit could be seen before the shutdown that caused it.
        if (has_signal && signals::forward_pending(&shutdown, &job.events)) || has_caller {
            return false;
        }
        if has_exited {
            let is_any_left = job.children.collect_ended();
            // After a TERM, the shim waits to see whether it gets one too.
            let is_term = |exit: Exit| exit.code() == Exit::Signal(libc::SIGTERM).code();
            return !is_any_left && job.children.exit_of(job.own.pid).is_some_and(|exit| !is_term(exit));
        }
        if !matches!(ready, Ok(1..)) || job.own.output().stored_bytes > MOST_OUTPUT_BYTES {
            return false;
        }
        pump.copy_once(0, false);
        if now() >= deadline {
            return false;
        }
    }
}
