//! What coordinators keep for jobs outside the Raft log: the ends of their output, and snapshots of their code.
//!
//! Each has its own copy, and they pass it to each other on a connection of its own, off Raft's threads.

pub mod output;
mod output_store;
mod peers;
mod snapshot_store;
pub mod snapshots;

use std::sync::{Mutex, MutexGuard};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic stops the process")
}
