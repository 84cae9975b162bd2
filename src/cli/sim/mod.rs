//! `sim`: the scheduler on a trace, without a cluster.

mod goodput;
mod pack;
mod replay;

use std::path::{Path, PathBuf};

use super::args::Global;
use super::failure::Outcome;
use crate::input::FileError;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a trace of jobs in simulated time, and report waits, utilization and lost work
    Replay(replay::Args),
    /// Place requests that never leave, and report how much of the GPUs they fill
    Pack(pack::Args),
    /// Simulate one large job under faults, and advise its checkpoint interval and its spares
    Goodput(Box<goodput::Args>),
}

pub fn run(global: &Global, command: Command) -> Outcome {
    match command {
        Command::Replay(args) => replay::run(global, &args),
        Command::Pack(args) => pack::run(global, &args),
        Command::Goodput(args) => goodput::run(global, &args),
    }
}

/// Before the runs, which may be long, and without changing what is there.
fn check_outputs<'a>(
    inputs: impl IntoIterator<Item = &'a PathBuf>,
    outputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<(), FileError> {
    let mut taken: Vec<_> = inputs.into_iter().filter_map(|file| file.canonicalize().ok()).collect();
    for file in outputs {
        let opened = std::fs::File::options().append(true).create(true).open(file);
        let real = opened.and_then(|_| file.canonicalize()).map_err(|error| unwritable(file, error))?;
        if taken.contains(&real) {
            return Err(FileError::new(file, "is named twice, and would be overwritten"));
        }
        taken.push(real);
    }
    Ok(())
}

fn unwritable(file: &Path, error: impl std::fmt::Display) -> FileError {
    FileError::new(file, format!("cannot be written: {error}"))
}
