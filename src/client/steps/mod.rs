//! Calls about the steps of a running job.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::{Client, Error, Result};
use crate::config::random_number;
use crate::model::{Refusal, RefusalKind};
use crate::wire::api::step_errand::signal::Target;
use crate::wire::api::step_errand::{self, Action};
use crate::wire::api::{self, Lease, Step, StepResult};

const SIGKILL: u32 = 9;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Who in a job gets a signal.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum SignalTarget {
    /// The tasks of the step with this number, and their children.
    Step(u32),
    /// Those of all steps.
    AllSteps,
    /// The job's own command on its first node, without its children.
    Command,
    /// That command, and its process group.
    CommandGroup,
}

/// The caller's side of one step. `proto/gpulease/v1/step.proto` says which actions to send, and in what order.
#[derive(Clone)]
pub struct StepHandle {
    client: Client,
    job: u64,
    attempt: u32,
    key: u64,
}

fn conflict(message: impl std::fmt::Display) -> Error {
    Refusal::new(RefusalKind::Conflict, message).into()
}

impl StepHandle {
    /// Sends `action` to the node with this rank. `None` if the job has ended there.
    pub async fn send(&self, rank: u32, action: Action) -> Result<Option<StepResult>> {
        let action = api::errand::Action::Step(api::StepErrand { action: Some(action) });
        let errand = Some(api::Errand { process: self.key, action: Some(action) });
        let result = self
            .client
            .relay(api::RelayRequest { id: self.job, attempt: self.attempt, rank, errand })
            .await?;
        match result.problem {
            Some(problem) => {
                Ok(Some(StepResult { problem: Some(problem), is_over: true, ..Default::default() }))
            }
            None => Ok(result.step),
        }
    }

    /// The same, tried for as long as the attempt lasts, since the cluster or the node may come back.
    pub async fn insist(&self, rank: u32, action: Action) -> Result<Option<StepResult>> {
        loop {
            match self.send(rank, action.clone()).await {
                Err(error) if matches!(error.refusal(), None | Some(RefusalKind::Conflict)) => {}
                answer => return answer,
            }
            match self.client.lease(self.job).await {
                Ok(job) if job.attempt != self.attempt || !job.is_held() => return Ok(None),
                Err(error) if error.refusal().is_some() => return Err(error),
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// For an action whose problem is an error.
    async fn ask(&self, rank: u32, action: Action) -> Result<StepResult> {
        let mut result = self.send(rank, action).await?.unwrap_or_default();
        result.problem.take().map_or(Ok(result), |problem| Err(conflict(problem)))
    }
}

impl Client {
    /// For a new step in the present attempt of `job`.
    pub fn step_handle(&self, job: &Lease) -> StepHandle {
        StepHandle { client: self.clone(), job: job.id, attempt: job.attempt, key: random_number() }
    }

    /// The steps of the job's present attempt by their numbers, or none if it does not run.
    pub async fn steps(&self, job: &Lease) -> Result<Vec<Step>> {
        if !job.is_held() {
            return Ok(Vec::new());
        }
        Ok(self.step_handle(job).ask(0, Action::List(step_errand::List {})).await?.steps)
    }

    /// Sends a signal to some of a running job's processes. It is refused for a step that does not run.
    pub async fn signal_job(&self, job: &Lease, target: SignalTarget, number: u32) -> Result<()> {
        if !job.is_held() {
            return Err(conflict(format!("job {} is not running", job.id)));
        }
        let (target, ranks): (_, Vec<u32>) = match target {
            SignalTarget::Step(step) => (Target::Step(step), self.nodes_of_step(job, step).await?),
            SignalTarget::AllSteps => (Target::AllSteps(true), (0..job.slices.len() as u32).collect()),
            SignalTarget::Command => (Target::Command(true), vec![0]),
            SignalTarget::CommandGroup => (Target::CommandGroup(true), vec![0]),
        };
        let signal =
            Action::Signal(step_errand::Signal { number, key: random_number(), target: Some(target) });
        let handle = self.step_handle(job);
        try_join_all(ranks.into_iter().map(|rank| handle.ask(rank, signal.clone()))).await.map(drop)
    }

    /// Kills a step's tasks, and frees its CPUs and GPUs. The job goes on.
    pub async fn cancel_step(&self, job: &Lease, step: u32) -> Result<()> {
        self.signal_job(job, SignalTarget::Step(step), SIGKILL).await?;
        let finish = step_errand::Finish { step, exit_code: None, is_cancelled: true };
        self.step_handle(job).ask(0, Action::Finish(finish)).await.map(drop)
    }

    async fn nodes_of_step(&self, job: &Lease, number: u32) -> Result<Vec<u32>> {
        let steps = self.steps(job).await?;
        let step = steps.iter().find(|step| step.number == number && step.ended_unix_ms.is_none());
        let missing =
            || Refusal::new(RefusalKind::NotFound, format!("job {} has no running step {number}", job.id));
        Ok(step.ok_or_else(missing)?.nodes.iter().map(|node| node.rank).collect())
    }
}
