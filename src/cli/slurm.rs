//! `gpulease slurm`. The commands themselves are in [`crate::slurm`].

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Subcommand;
use serde_json::json;

use super::args::Global;
use super::failure::{Failure, Outcome};
use super::output;
use crate::slurm::{self, COMMANDS, Invocation};

#[derive(Subcommand)]
pub enum Command {
    /// Link sbatch, srun, squeue and Slurm's other commands to this program
    Install {
        /// Where, such as ~/.local/bin
        dir: PathBuf,
    },
    #[command(external_subcommand)]
    Other(Vec<OsString>),
}

impl Command {
    /// The call of one of Slurm's own commands, as in `gpulease slurm squeue --me`.
    pub fn invocation(&self, global: &Global) -> Option<Invocation> {
        let Command::Other(words) = self else { return None };
        let (name, args) = words.split_first()?;
        Some(Invocation { config: global.config.clone(), ..Invocation::new(name, args.iter().cloned())? })
    }
}

pub fn run(global: &Global, command: Command) -> Outcome {
    match command {
        Command::Install { dir } => {
            slurm::install(&dir, &std::env::current_exe()?)?;
            global.print(json!({"directory": dir.to_string_lossy(), "commands": COMMANDS}), || {
                output::line(format!("linked {} in {}", COMMANDS.join(", "), dir.display()))
            })
        }
        Command::Other(words) => {
            let name = words.first().map(|name| name.to_string_lossy()).unwrap_or_default();
            let known = COMMANDS.join(", ");
            Err(Failure::usage(format!("there is no `slurm {name}`; there are install, import, {known}")))
        }
    }
}
