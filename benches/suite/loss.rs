//! The ways to lose a leader, which are the same for every system.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    /// SIGKILL. The kernel closes its connections, and refuses new ones.
    Kill,
    /// SIGSTOP. The kernel still acknowledges packets, and accepts connections.
    Stall,
    /// SIGSTOP, and its sockets drop every packet. Nothing at all comes from it, as when its machine loses power.
    Vanish,
}

/// Dropping it lets a process that was stopped go on.
pub struct Lost {
    stopped: Option<Pid>,
    deaf_sockets: Vec<OwnedFd>,
}

impl Loss {
    pub fn name(self) -> &'static str {
        match self {
            Loss::Kill => "kill -9",
            Loss::Stall => "stall",
            Loss::Vanish => "vanishing",
        }
    }

    /// `pid` must descend from this process, which may then borrow its sockets without root.
    pub fn inflict(self, pid: Pid) -> Result<Lost> {
        kill(pid, if self == Loss::Kill { Signal::SIGKILL } else { Signal::SIGSTOP })?;
        let mut lost = Lost { stopped: (self != Loss::Kill).then_some(pid), deaf_sockets: Vec::new() };
        // A signal takes a moment, in which the leader could still answer.
        while self != Loss::Kill && !has_stopped(pid)? {
            std::thread::yield_now();
        }
        if self == Loss::Vanish {
            let mut drop_all = [libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 }];
            let program = libc::sock_fprog { len: 1, filter: drop_all.as_mut_ptr() };
            for socket in
                sockets_of(pid).map_err(|error| format!("cannot borrow the sockets of {pid}: {error}"))?
            {
                set_option(&socket, libc::SO_ATTACH_FILTER, &program)?;
                lost.deaf_sockets.push(socket);
            }
        }
        Ok(lost)
    }
}

impl Drop for Lost {
    fn drop(&mut self) {
        for socket in self.deaf_sockets.drain(..) {
            set_option(&socket, libc::SO_DETACH_FILTER, &0_i32).expect("it has a filter");
        }
        let _gone = self.stopped.map(|pid| kill(pid, Signal::SIGCONT));
    }
}

fn has_stopped(pid: Pid) -> Result<bool> {
    let threads = procfs::process::Process::new(pid.as_raw())?.tasks()?;
    Ok(threads.filter_map(|thread| thread.ok()?.stat().ok()).all(|stat| stat.state == 'T'))
}

/// One descriptor for each socket.
fn sockets_of(pid: Pid) -> io::Result<Vec<OwnedFd>> {
    // SAFETY: both system calls take numbers alone, and return a new descriptor.
    let open = |call, first: i32, second: i32| unsafe {
        Errno::result(libc::syscall(call, first, second, 0)).map(|fd| OwnedFd::from_raw_fd(fd as i32))
    };
    let process = open(libc::SYS_pidfd_open, pid.as_raw(), 0)?;
    let mut sockets = std::collections::BTreeMap::new();
    for entry in std::fs::read_dir(format!("/proc/{pid}/fd"))? {
        let entry = entry?;
        if let Ok(name) = std::fs::read_link(entry.path())
            && name.to_string_lossy().starts_with("socket:")
            && let Ok(number) = entry.file_name().to_string_lossy().parse()
        {
            sockets.insert(name, open(libc::SYS_pidfd_getfd, process.as_raw_fd(), number)?);
        }
    }
    Ok(sockets.into_values().collect())
}

fn set_option<T>(socket: &OwnedFd, option: i32, value: &T) -> nix::Result<()> {
    let (value, size) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel copies the value, which has that size.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, value, size) })
        .map(drop)
}
