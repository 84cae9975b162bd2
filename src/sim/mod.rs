//! Tries the real ledger and scheduler on a trace, without a cluster.

pub mod goodput;
pub mod pack;
pub mod replay;
