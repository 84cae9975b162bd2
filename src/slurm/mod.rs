//! Slurm's commands, as clients of the public API. The program acts as one of them when it is started under
//! that name, and as `gpulease slurm NAME`. `docs/slurm.md` is the manual.

pub mod allocation;
pub mod batch;
mod failure;
pub mod import;
mod install;
pub mod options;
pub mod query;
mod steps;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

pub use failure::{Failure, Outcome};
pub use install::install;

use crate::client::Client;
use crate::config::ClientConfig;

/// The release of Slurm whose behaviour the commands follow. Tools choose their options by it.
pub const VERSION: &str = "22.05.8";

pub const CLUSTER: &str = crate::model::SLURM_MARK.1;

/// The commands that `install` links.
pub const COMMANDS: [&str; 12] = [
    "sacct", "sacctmgr", "salloc", "sbatch", "sbcast", "scancel", "scontrol", "sinfo", "squeue", "srun",
    "sshare", "sstat",
];

/// One call of one of Slurm's commands.
pub struct Invocation {
    /// One of [`COMMANDS`].
    pub name: &'static str,
    /// Without the command's name.
    pub args: Vec<OsString>,
    /// The client config, if `gpulease --config` has named one.
    pub config: Option<PathBuf>,
}

impl Invocation {
    /// `None` unless the last part of `program` is the name of one of Slurm's commands.
    pub fn new(program: &OsStr, args: impl IntoIterator<Item = OsString>) -> Option<Invocation> {
        let file_name = Path::new(program).file_name()?;
        let name = COMMANDS.into_iter().find(|name| file_name == *name)?;
        Some(Invocation { name, args: args.into_iter().collect(), config: None })
    }

    /// The call that this process was started for, if it was started under the name of one of Slurm's commands.
    pub fn of_process() -> Option<Invocation> {
        let mut args = std::env::args_os();
        Invocation::new(&args.next()?, args)
    }

    /// Runs the command on a runtime of its own, and prints its error if it fails.
    pub fn main(&self) -> ExitCode {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let outcome = runtime.map_err(Failure::from).and_then(|runtime| {
            let outcome = runtime.block_on(self.run());
            // A read of stdin must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
        outcome.map_or_else(|failure| failure.report(self.name), |()| ExitCode::SUCCESS)
    }

    async fn run(&self) -> Outcome {
        match self.name {
            "sbatch" => batch::sbatch::main(self).await,
            "salloc" => steps::salloc::main(self).await,
            "sbcast" => steps::sbcast::main(self).await,
            "srun" => steps::srun::main(self).await,
            _ => query::run(self).await,
        }
    }

    pub fn client_config(&self) -> Result<ClientConfig, Failure> {
        Ok(self.config.as_ref().map_or_else(ClientConfig::find, ClientConfig::load)?)
    }

    pub fn client(&self) -> Result<Client, Failure> {
        let config = self.client_config()?;
        let receipt_file = config.memory.as_ref().map(|memory| memory.with_added_extension("receipt"));
        Ok(Client::new(&ClientConfig { receipt_file, ..config })?)
    }

    /// Prints `NAME: TEXT` on stderr, as Slurm's commands print their warnings.
    pub fn note(&self, text: impl std::fmt::Display) {
        failure::print_line(&format!("{}: {text}", self.name));
    }
}

/// Spells out control characters, so that users' text stays text in a terminal.
pub fn plain(text: &str) -> String {
    let escape =
        |c: char| if crate::model::Name::is_control(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}
