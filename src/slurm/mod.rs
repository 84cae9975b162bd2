//! Slurm's commands, as clients of the public API.

pub mod allocation;
pub mod options;
