//! Leases and jobs: what is asked for, what is granted, and the states in between.

pub mod change;
pub mod charge;
pub mod constraint;
pub mod defaults;
pub mod goodput;
pub mod hang;
pub mod holder;
pub mod job;
pub mod notification;
pub mod past_runs;
pub mod reliance;
pub mod request;
pub mod restart;
pub mod slice;
mod slice_index;
pub mod stall;
pub mod state;
pub mod usage;
pub mod used;
