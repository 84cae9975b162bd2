//! Keeps large jobs running. `docs/recovery.md` has the rules.
//!
//! `hangs` turns what the nodes report into flags, and into a notice when a job has hung. `suspects` deals with
//! the node behind a hang or a crash. When the attempt is over, the ledger leaves the job its sound nodes, and
//! `restart` starts it there ahead of the queue, with replacements for the rest. `spares` keeps those ready.

pub mod hangs;
mod restart;
pub mod spares;
mod suspects;
