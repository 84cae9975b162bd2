//! Keeps a `run` from writing the output of two attempts into one pipe or file.
//!
//! A terminal's reader sees that a job has started again. A program would take the repeated output for
//! data. So before the first byte leaves, the cluster is told to end the job rather than requeue it.

use std::io::{self, IsTerminal};

use tokio::sync::Mutex;

use super::follow::{Remote, Sink};
use super::submit::patiently;
use crate::cli::failure::Failure;
use crate::cli::output;
use crate::model::RefusalKind;
use crate::wire::api::{LeaseStatus, Output};

pub const ADVICE: &str =
    "part of its output has gone to a pipe or a file, so it is not started again; --restart allows that";

#[derive(Clone, Copy, Default)]
enum Decision {
    #[default]
    NoOutputYet,
    /// This attempt was over before any of its output had left.
    Skips(u32),
    Writes(u32),
}

#[derive(Default)]
pub struct SinglePass(Mutex<Decision>);

fn goes_to_a_terminal(sink: Sink, output: &Output) -> bool {
    match output.is_stderr || sink == Sink::AttachedAside {
        true => io::stderr().is_terminal(),
        false => io::stdout().is_terminal(),
    }
}

impl SinglePass {
    /// Returns the part of an attempt's `output` that is to be written.
    pub async fn admit(
        &self,
        from: Remote<'_>,
        sink: Sink,
        mut output: Vec<Output>,
    ) -> Result<Vec<Output>, Failure> {
        if output.iter().all(|piece| goes_to_a_terminal(sink, piece)) {
            return Ok(output);
        }
        let mut decision = self.0.lock().await;
        match *decision {
            Decision::Writes(attempt) if attempt != from.attempt => {
                return Err(Failure::new(format!("job {} is cancelled: {ADVICE}", from.id)));
            }
            Decision::Writes(_) => {}
            Decision::Skips(attempt) if attempt == from.attempt => {}
            Decision::NoOutputYet | Decision::Skips(_) => *decision = decide(from).await?,
        }
        if matches!(*decision, Decision::Skips(_)) {
            output.retain(|piece| goes_to_a_terminal(sink, piece));
        }
        Ok(output)
    }
}

async fn decide(Remote { client, id, attempt, .. }: Remote<'_>) -> Result<Decision, Failure> {
    match patiently(async || client.forbid_restart(id, attempt).await).await {
        Ok(job) if job.attempt != attempt || !(job.is_held() || job.status() == LeaseStatus::Ended) => {
            output::note(format!(
                "gpulease: job {id} starts again, so the output of attempt {attempt} is left to `gpulease logs`"
            ));
            Ok(Decision::Skips(attempt))
        }
        // The cluster's upgrade is not complete, so a further attempt can only be cancelled.
        Err(error) if error.refusal() != Some(RefusalKind::Conflict) => Err(error.into()),
        _ => Ok(Decision::Writes(attempt)),
    }
}
