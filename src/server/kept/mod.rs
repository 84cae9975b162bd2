//! What coordinators keep for jobs outside the Raft log.
//!
//! Each has its own copy, and they pass it to each other on a connection of its own, off Raft's threads.

pub mod output;
mod output_store;
mod peers;

use std::sync::{Mutex, MutexGuard};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic stops the process")
}
