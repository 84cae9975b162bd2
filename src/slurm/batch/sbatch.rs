//! The `sbatch` command.

use std::io::{self, Read, Write};
use std::time::Duration;

use super::Batch;
use crate::client::{self, Client};
use crate::input::Source;
use crate::model::limits;
use crate::slurm::allocation::{self, Error};
use crate::slurm::options::{Options, Rejection, Tool};
use crate::slurm::{Failure, Invocation, Outcome};
use crate::wire::api;

fn read_all(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limits::PROGRAM_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// The script's name and bytes: from `--wrap`, from the file that the first operand names, or from stdin.
fn script(options: &Options, operands: &[String]) -> Result<(String, Vec<u8>), Rejection> {
    let (name, bytes) = match (options.text("wrap"), operands.first()) {
        (Some(_), Some(_)) => {
            return Err(Rejection::new("Script arguments not permitted with --wrap option"));
        }
        // The first command ends the header, so nothing in the text is taken for an option.
        (Some(command), None) => return Ok(("wrap".into(), format!("#!/bin/sh\n:\n{command}\n").into())),
        (None, Some(path)) => (path.as_str(), std::fs::File::open(path).and_then(read_all)),
        (None, None) => ("sbatch", read_all(io::stdin())),
    };
    let bytes =
        bytes.map_err(|error| Rejection::new(format!("Unable to open file {name}")).because(error))?;
    // An archive at the end of a script may have any bytes.
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    if bytes.is_empty() {
        Err(Rejection::new("Batch script is empty!"))
    } else if bytes.trim_ascii().is_empty() {
        Err(Rejection::new("Batch script contains only whitespace!"))
    } else if bytes.len() > limits::PROGRAM_BYTES {
        Err(Rejection::new(format!("Batch script is over the limit of {} KiB", limits::PROGRAM_BYTES >> 10)))
    } else if text.len() == bytes.len() && text.windows(2).any(|pair| pair == b"\r\n") {
        let message =
            "Batch script contains DOS line breaks (\\r\\n)\ninstead of expected UNIX line breaks (\\n).";
        Err(Rejection::new(message).because("convert it with dos2unix, or give it to `gpulease submit`"))
    } else {
        Ok((name.into(), bytes))
    }
}

/// The highest exit code of the job or its array. As in Slurm, that of a job that was killed is 1.
async fn await_end(client: &Client, first: api::Lease) -> client::Result<u8> {
    let size = first.job.as_ref().and_then(|job| job.array_size).unwrap_or(1);
    let mut highest = 0;
    for id in first.id..first.id + u64::from(size) {
        let ended = loop {
            match async { client.await_end(client.lease(id).await?).await }.await {
                Err(client::Error::Unreachable { .. }) => tokio::time::sleep(Duration::from_secs(1)).await,
                answer => break answer?,
            }
        };
        let job = ended.job.clone().unwrap_or_default();
        let has_exited = job.past.last().is_some_and(|attempt| attempt.is_plain_exit);
        highest = highest.max(match (ended.outcome(), job.exit_code) {
            (api::Outcome::Succeeded, _) => 0,
            (api::Outcome::Failed, Some(code @ 1..)) if has_exited || code < 128 => code as u8,
            _ => 1,
        });
    }
    Ok(highest)
}

pub async fn main(invocation: &Invocation) -> Outcome {
    let refuse = |rejection: Rejection| rejection.failure(Tool::Sbatch);
    let words = Rejection::words(&invocation.args).map_err(refuse)?;
    let (options, operands) = Options::from_words(Tool::Sbatch, &words).map_err(refuse)?;
    if let Some(text) = options.information(Tool::Sbatch) {
        return Ok(io::stdout().write_all(text.as_bytes())?);
    }
    let (name, bytes) = script(&options, operands).map_err(refuse)?;
    let source = Source { path: name.into(), text: String::from_utf8_lossy(&bytes).into() };
    let batch = Batch::read(source, bytes, options).map_err(refuse)?;
    let (options, client) = (batch.options.clone(), invocation.client()?);
    let refuse = |error: Error| refuse(error.rejection(&options));
    let note = |text: String| {
        if !options.has("quiet") {
            invocation.note(text);
        }
    };

    let mut allocation = batch.plan(&client, operands.get(1..).unwrap_or_default()).await.map_err(refuse)?;
    std::mem::take(&mut allocation.notes).into_iter().for_each(note);
    if options.has("test-only") {
        invocation.note(allocation.forecast(&client).await.map_err(refuse)?);
        return Ok(());
    }
    let job =
        allocation::submit(&client, allocation.call, note).await.map_err(|error| refuse(error.into()))?;
    match (options.has("parsable"), options.has("quiet")) {
        (_, true) => {}
        (true, _) => writeln!(io::stdout(), "{}", job.id)?,
        (false, _) => writeln!(io::stdout(), "Submitted batch job {}", job.id)?,
    }
    match if options.has("wait") { await_end(&client, job).await? } else { 0 } {
        0 => Ok(()),
        code => Err(Failure::silent(code)),
    }
}
