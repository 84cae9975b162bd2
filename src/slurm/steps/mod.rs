//! `srun`, `salloc` and `sbcast`.
//!
//! [`srun`] finds its job, or has [`held`] make one. It turns its options into a [`request`] for a step, gives the
//! tasks their [`variables`], [`files`] and [`programs`], and then [`follow`]s them as Slurm does.

mod files;
mod follow;
mod held;
mod pmi;
mod programs;
mod request;
pub mod salloc;
pub mod sbcast;
pub mod srun;
mod variables;

use std::time::Duration;

use super::options::{Options, Rejection, values};

/// How long `--immediate` allows for a wait.
fn immediate(options: &Options) -> Result<Option<Duration>, Rejection> {
    let bad = || Rejection::bad_value(options.about(&["immediate"], "write a number of seconds"));
    let seconds = options.text("immediate").map_or(Some(1), values::number).ok_or_else(bad)?;
    Ok((options.has("immediate") && seconds > 0).then(|| Duration::from_secs(seconds.into())))
}

/// The last part of a command's path, by which Slurm names a job or a step.
fn base_name(command: &str) -> &str {
    command.rsplit('/').next().unwrap_or(command)
}
