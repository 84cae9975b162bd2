//! `gpulease slurm`. The commands themselves are in [`crate::slurm`].

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Subcommand;
use serde_json::json;

use super::args::Global;
use super::failure::{Failure, Outcome};
use super::output;
use crate::input::{Source, policy_json};
use crate::slurm::import::Import;
use crate::slurm::{self, COMMANDS, Invocation};

#[derive(Subcommand)]
pub enum Command {
    /// Link sbatch, srun, squeue and Slurm's other commands to this program
    Install {
        /// Where, such as ~/.local/bin
        dir: PathBuf,
    },
    /// Print a policy for the partitions, accounts and limits of a Slurm cluster, and name what it leaves out
    Import {
        /// Its slurm.conf, and perhaps a `sacctmgr dump` and the output of `sacctmgr -P show qos`
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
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
        Command::Import { files } => {
            let sources = files.iter().map(|file| Source::read(file)).collect::<Result<Vec<_>, _>>()?;
            let import = Import::read(&sources, &Source::read)?;
            global.print(
                json!({"policy": policy_json(&import.policy), "not_carried_over": import.notes}),
                || {
                    import.text().lines().try_for_each(output::line)?;
                    if !import.notes.is_empty() {
                        output::note(
                            "the comments at the end of the policy name what could not be carried over",
                        );
                    }
                    Ok(())
                },
            )
        }
        Command::Other(words) => {
            let name = words.first().map(|name| name.to_string_lossy()).unwrap_or_default();
            let known = COMMANDS.join(", ");
            Err(Failure::usage(format!("there is no `slurm {name}`; there are install, import, {known}")))
        }
    }
}
