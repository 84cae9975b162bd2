//! Attempts on this node, from their preparation to their kept logs.

pub mod attempt;
pub mod check_runner;
mod containers;
pub mod cores;
pub mod kept_logs;
pub mod launch_builder;
pub mod lifecycle;
pub mod output_ends;
pub mod output_shares;
pub mod past;
pub mod relay;
mod slurm_variables;
pub mod snapshots;
pub mod streams;
pub mod variables;
