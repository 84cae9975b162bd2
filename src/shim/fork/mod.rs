//! New processes without `exec`. Loading this program takes several times as long as a short job does.

pub mod server;

use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::libc;
use nix::unistd::{ForkResult, Pid};

/// Runs `life` in a copy of this process, which then exits with that code.
///
/// # Safety
///
/// The process must have no other thread, whose locks would stay taken in the copy.
pub unsafe fn fork(life: impl FnOnce() -> u8) -> io::Result<Pid> {
    // SAFETY: by the caller's word. The child never returns, so nothing of the parent's is dropped twice.
    unsafe {
        match nix::unistd::fork()? {
            ForkResult::Parent { child } => Ok(child),
            ForkResult::Child => libc::_exit(catch_unwind(AssertUnwindSafe(life)).unwrap_or(1).into()),
        }
    }
}

/// Closes every descriptor but the first three and `kept`. Nothing may use them afterwards.
pub fn close_others(kept: Option<RawFd>) -> io::Result<()> {
    let close_range = |first: u32, last: u32| {
        // SAFETY: the call touches no memory.
        first > last || unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0
    };
    let kept_number = kept.map_or(2, |number| number.max(2) as u32);
    if close_range(3, kept_number - 1) && close_range(kept_number + 1, u32::MAX) {
        return Ok(());
    }
    // Linux has that call only from 5.9 on.
    let open =
        std::fs::read_dir("/proc/self/fd")?.filter_map(|item| item.ok()?.file_name().to_str()?.parse().ok());
    // The list is read to its end first, and one of these was its own.
    let others: Vec<RawFd> = open.filter(|&number| number > 2 && Some(number) != kept).collect();
    others.into_iter().for_each(|number| _ = nix::unistd::close(number));
    Ok(())
}
