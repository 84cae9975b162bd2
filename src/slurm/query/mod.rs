//! The commands that look at jobs and nodes, or change them: all but `sbatch`, `srun` and `salloc`.
//!
//! Each reads its whole command line before it makes a call, so that [`check`] can try it without a cluster.

mod accounts;
mod args;
mod fleet;
mod format;
mod ids;
mod job;
mod sacct;
mod sacct_fields;
mod scancel;
mod scontrol;
mod sinfo;
mod sinfo_fields;
mod squeue;
mod squeue_fields;
mod sstat;
mod steps;

use std::io::{self, Write};
use std::time::Duration;

use super::{Failure, Invocation, Outcome, plain};
use crate::client;
use args::{Args, Syntax};

const SYNTAXES: [&Syntax; 8] = [
    &sacct::SYNTAX,
    &accounts::SACCTMGR,
    &scancel::SYNTAX,
    &scontrol::SYNTAX,
    &sinfo::SYNTAX,
    &squeue::SYNTAX,
    &accounts::SSHARE,
    &sstat::SYNTAX,
];

enum Query {
    /// The help, the version or a list of fields.
    Text(Vec<String>),
    Accounts(accounts::Query),
    Sacct(Box<sacct::Query>),
    Scancel(scancel::Query),
    Scontrol(scontrol::Query),
    Sinfo(sinfo::Query),
    Squeue(squeue::Query),
    Sstat(sstat::Query),
}

fn parse(name: &str, words: &[String]) -> Result<Query, Failure> {
    let syntax = SYNTAXES.into_iter().find(|syntax| syntax.name == name);
    let args = Args::parse(syntax.ok_or_else(|| Failure::new("no such command"))?, words)?;
    if let Some(lines) = args.information() {
        return Ok(Query::Text(lines));
    }
    Ok(match name {
        "sacct" if args.has("helpformat") => Query::Text(format::report::names(sacct_fields::FIELDS)),
        "sstat" if args.has("helpformat") => Query::Text(format::report::names(sstat::FIELDS)),
        "sacct" => Query::Sacct(Box::new(sacct::Query::parse(&args)?)),
        "sacctmgr" => Query::Accounts(accounts::Query::of_sacctmgr(&args)?),
        "scancel" => Query::Scancel(scancel::Query::parse(&args)?),
        "scontrol" => Query::Scontrol(scontrol::Query::parse(&args)?),
        "sinfo" => Query::Sinfo(sinfo::Query::parse(&args)?),
        "squeue" => Query::Squeue(squeue::Query::parse(&args)?),
        "sshare" => Query::Accounts(accounts::Query::of_sshare(&args)?),
        _ => Query::Sstat(sstat::Query::parse(&args)?),
    })
}

/// Reads a command line, and runs nothing.
pub fn check(name: &str, words: &[String]) -> Outcome {
    parse(name, words).map(drop)
}

pub async fn run(call: &Invocation) -> Outcome {
    let words: Vec<_> = call.args.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    match parse(call.name, &words)? {
        Query::Text(lines) => print(lines),
        Query::Accounts(query) => query.run(call).await,
        Query::Sacct(query) => query.run(call).await,
        Query::Scancel(query) => query.run(call).await,
        Query::Scontrol(query) => query.run(call).await,
        Query::Sinfo(query) => query.run(call).await,
        Query::Squeue(query) => query.run(call).await,
        Query::Sstat(query) => query.run(call).await,
    }
}

/// The lines are printed as they are, so users' text in them must have been through [`plain`].
fn print(lines: impl IntoIterator<Item = String>) -> Outcome {
    let mut out = io::BufWriter::new(io::stdout().lock());
    lines.into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
    Ok(out.flush()?)
}

/// Slurm starts the message with the name of its function that failed, and tools look for that.
fn failed_to_load(what: &'static str) -> impl Fn(client::Error) -> Failure {
    move |error| Failure::bare(format!("slurm_load_{what} error: {}", Failure::cause(&error)))
}

/// Prints a listing once, or again and again for `--iterate`.
async fn repeat(interval: Option<Duration>, listing: impl AsyncFn() -> Outcome) -> Outcome {
    loop {
        listing().await?;
        let Some(interval) = interval else { return Ok(()) };
        print([String::new()])?;
        tokio::time::sleep(interval).await;
    }
}

/// Whether a filter, which is empty if it was not given, lets `value` through.
fn allows(wanted: &[String], value: &str) -> bool {
    wanted.is_empty() || wanted.iter().any(|it| it == value)
}

/// The start of what a user has typed, for a message.
fn quoted(text: &str) -> String {
    plain(&text.chars().take(100).collect::<String>())
}
