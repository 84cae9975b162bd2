//! Calls about jobs.

use super::retry::{Kind, rpc};
use super::{Client, Result};
use crate::config::random_hex;
use crate::model::{Span, limits};
use crate::wire::api::{self, Lease, LeaseStatus, ResumeRequest, SubmitJobRequest};

impl SubmitJobRequest {
    /// A job that runs `command` with what `request` asks for. Every field can also be set directly.
    pub fn new(
        request: api::Request,
        command: impl IntoIterator<Item = impl Into<String>>,
    ) -> SubmitJobRequest {
        let program =
            api::Program { command: command.into_iter().map(Into::into).collect(), ..Default::default() };
        SubmitJobRequest { request: Some(request), program: Some(program), ..Default::default() }
    }
}

impl api::Stall {
    /// As `--stall DURATION`. The default value is `--stall auto`.
    pub fn after(limit: std::time::Duration) -> api::Stall {
        api::Stall { limit_ms: Some(limit.as_millis().try_into().unwrap_or(u64::MAX)), start_ms: None }
    }
}

impl ResumeRequest {
    /// For one job, which asks for what it did before. Every field can also be set directly.
    pub fn new(id: u64) -> ResumeRequest {
        ResumeRequest { id, ..Default::default() }
    }

    /// From now on the job asks for this much of one GPU's memory.
    pub fn with_gpu_memory_mib(self, mib: u64) -> ResumeRequest {
        ResumeRequest { gpu_memory_mib: Some(mib), ..self }
    }
}

impl Lease {
    /// Whether it has its resources, with or without notice.
    pub(crate) fn is_held(&self) -> bool {
        matches!(self.status(), LeaseStatus::Running | LeaseStatus::Stopping)
    }

    /// "job" or "lease".
    pub(crate) fn noun(&self) -> &'static str {
        if self.job.is_some() { "job" } else { "lease" }
    }
}

impl Client {
    /// Queues a job, or an array, and returns it, or the first of the array.
    pub async fn submit_job(&self, mut call: SubmitJobRequest) -> Result<Lease> {
        call.request_id.get_or_insert_with(|| random_hex(16));
        Ok(rpc!(self, Kind::Change, submit_job, call).await?.answer)
    }

    /// Ends a job or lease, after its grace if it is running. The first job of an array stands for
    /// all of it if `with_array` is set.
    pub async fn cancel(&self, id: u64, with_array: bool) -> Result<Option<Lease>> {
        Ok(rpc!(self, Kind::Change, cancel, api::CancelRequest { id, with_array, now: false })
            .await?
            .answer
            .lease)
    }

    /// The same without the grace. A running job has ended only once its agents have killed it.
    pub async fn cancel_now(&self, id: u64, with_array: bool) -> Result<Option<Lease>> {
        Ok(rpc!(self, Kind::Change, cancel, api::CancelRequest { id, with_array, now: true })
            .await?
            .answer
            .lease)
    }

    /// Keeps a job from running until it is resumed; one that runs gets its grace. `with_array` is as
    /// for [`Client::cancel`].
    pub async fn pause(&self, id: u64, with_array: bool) -> Result<Lease> {
        Ok(rpc!(self, Kind::Change, pause, api::PauseRequest { id, with_array }).await?.answer)
    }

    /// Puts a paused job back in the queue.
    pub async fn resume(&self, call: ResumeRequest) -> Result<Lease> {
        Ok(rpc!(self, Kind::Change, resume, call).await?.answer)
    }

    /// Changes what a job or an array asks for.
    pub async fn update_job(&self, mut call: api::UpdateJobRequest) -> Result<Lease> {
        call.request_id.get_or_insert_with(|| random_hex(16));
        Ok(rpc!(self, Kind::Change, update_job, call).await?.answer)
    }

    /// Runs a running or an ended job again, under the same id.
    pub async fn requeue(&self, mut call: api::RequeueRequest) -> Result<api::RequeueResponse> {
        call.request_id.get_or_insert_with(|| random_hex(16));
        Ok(rpc!(self, Kind::Change, requeue, call).await?.answer)
    }

    /// Makes `attempt` the job's last, unless it is over: where the job would be requeued, it ends.
    pub async fn forbid_restart(&self, id: u64, attempt: u32) -> Result<Lease> {
        Ok(rpc!(self, Kind::Change, forbid_restart, api::ForbidRestartRequest { id, attempt }).await?.answer)
    }

    /// The lease once its status or attempt differs from `seen`, or as it is after 30 s.
    pub async fn next_state(&self, seen: &Lease) -> Result<Lease> {
        self.lease_unless(seen.id, seen.status, Some(seen.attempt)).await
    }

    /// The lease once it has ended. A job that is paused has not.
    pub async fn await_end(&self, mut lease: Lease) -> Result<Lease> {
        while lease.status() != LeaseStatus::Ended {
            lease = self.next_state(&lease).await?;
        }
        Ok(lease)
    }

    /// The jobs of the array whose first has this id, as far as they are remembered.
    pub async fn array(&self, id: u64) -> Result<Vec<Lease>> {
        self.list(true, None, Some(id)).await
    }

    /// `after` as a call takes it, with the id of each array member that it names by its index.
    #[doc(hidden)]
    pub async fn dependencies(&self, after: &crate::input::After) -> Result<Vec<api::Dependency>> {
        let mut dependencies = Vec::new();
        for &crate::input::Awaited { condition, job, delay_minutes } in &after.all {
            dependencies.push(api::Dependency {
                condition: condition.into(),
                id: self.id_of(job).await?,
                with_array: job.index.is_none(),
                delay_ms: u64::from(delay_minutes) * 60_000,
            });
        }
        Ok(dependencies)
    }

    /// The id of the lease that `job` names.
    #[doc(hidden)]
    pub async fn id_of(&self, job: crate::input::JobId) -> Result<u64> {
        if job.index.is_none() {
            return Ok(job.id);
        }
        let is_it = |lease: &Lease| lease.job.as_ref().is_some_and(|it| it.array_index == job.index);
        let found = self.array(job.id).await?.into_iter().find(is_it).map(|lease| lease.id);
        let message = format!("there is no job {job}; `gpulease ls --all` lists them");
        found.ok_or_else(|| crate::model::Refusal::new(crate::model::RefusalKind::NotFound, message).into())
    }

    /// Reads a job's output, gives it input or a signal, or starts a command in it.
    pub async fn relay(&self, call: api::RelayRequest) -> Result<api::ErrandResult> {
        // The agent waits too, and the leader then has two seconds to say that it did not answer.
        let held_back = Span(limits::ERRAND_WAIT.0 + Span::secs(2).0);
        Ok(rpc!(self, Kind::Poll(held_back.into()), relay, call).await?.answer)
    }
}
