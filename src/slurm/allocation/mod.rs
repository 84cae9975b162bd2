//! Turns the options of `sbatch`, `salloc` or `srun` into a request for a job.

pub mod demand;
pub mod layout;
