//! `policy show`, `check` and `apply`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::args::Global;
use super::failure::{Failure, Outcome};
use super::{json, output};
use crate::input::{Source, parse_policy, policy_settings, policy_text};
use crate::wire::{self, api};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the policy in force, as a file that can be edited and applied
    Show,
    /// Check a policy file, without a cluster
    Check {
        /// A TOML file
        file: PathBuf,
    },
    /// Replace the policy; what the file leaves out takes its default
    Apply {
        /// A TOML file
        file: PathBuf,
        /// Only show what would change
        #[arg(long)]
        dry_run: bool,
    },
}

/// With its defaults filled in.
fn read(file: &Path) -> Result<api::Policy, Failure> {
    Ok(wire::policy_to(&wire::policy_from(&parse_policy(&Source::read(file)?)?)?))
}

fn print(global: &Global, policy: &api::Policy) -> Outcome {
    global.print(json::policy(policy), || writeln!(io::stdout(), "{}", policy_text(policy)))
}

pub async fn run(global: &Global, command: Command) -> Outcome {
    match command {
        Command::Show => print(global, &global.client()?.policy().await?),
        Command::Check { file } => print(global, &read(&file)?),
        Command::Apply { file, dry_run } => {
            let (policy, client) = (read(&file)?, global.client()?);
            let (before, after) = (policy_settings(&client.policy().await?), policy_settings(&policy));
            if !dry_run {
                client.set_policy(policy.clone()).await?;
            }
            global.print(json::policy(&policy), || {
                before
                    .iter()
                    .filter(|it| !after.contains(it))
                    .try_for_each(|it| output::line(format!("- {it}")))?;
                after
                    .iter()
                    .filter(|it| !before.contains(it))
                    .try_for_each(|it| output::line(format!("+ {it}")))?;
                output::line(match (before == after, dry_run) {
                    (true, _) => "no change",
                    (false, true) => "not applied (dry run)",
                    (false, false) => "applied",
                })
            })
        }
    }
}
