//! `sim`: the scheduler on a trace, without a cluster.

mod replay;

use super::args::Global;
use super::failure::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a trace of jobs in simulated time, and report waits, utilization and lost work
    Replay(replay::Args),
}

pub fn run(global: &Global, command: Command) -> Outcome {
    match command {
        Command::Replay(args) => replay::run(global, &args),
    }
}
