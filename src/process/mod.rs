//! Process trees, for the shim and for `hold`.
//!
//! Both make themselves the parent of every orphan below them, so a command is over when they have no child left.
//! [`tree`] reads who is whose child, [`children`] collects those that have ended, and [`signal_targets`] chooses
//! which processes get a notice's signal first. [`systemd`] asks the service manager about the machine.
//! [`descriptors`] passes open files between processes, and [`sockets`] finds the account that has a port.
//! [`inherited`] reads what a job takes over from the process that submits it.

pub mod children;
pub mod descriptors;
pub mod inherited;
pub mod signal_targets;
pub mod signals;
pub mod sockets;
pub mod systemd;
pub mod tree;

use std::ffi::OsStr;
use std::path::PathBuf;

/// The absolute path of a program that is given by a path, or by its name in `PATH`.
pub fn find_program(name: impl AsRef<OsStr>) -> Option<PathBuf> {
    std::path::absolute(which::which(name).ok()?).ok()
}

/// Threads for bulk data, which give way to the rest of the process when cores are short.
pub fn background_runtime(name: &str) -> std::io::Result<tokio::runtime::Runtime> {
    const NICENESS: i32 = 10;
    let threads = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 4));
    // SAFETY: the call touches no memory. On Linux it concerns only the calling thread.
    let give_way = || _ = unsafe { nix::libc::nice(NICENESS) };
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(threads).thread_name(name).on_thread_start(give_way).enable_all().build()
}
