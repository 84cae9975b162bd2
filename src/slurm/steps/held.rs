//! The job that `salloc` makes, and `srun` outside a job. It only holds its nodes for steps, for as long as its maker runs.

use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::task::JoinSet;

use super::immediate;
use crate::client::{self, Client};
use crate::config::ClientConfig;
use crate::launch::Guard;
use crate::process::inherited;
use crate::process::signals::{self, Signals};
use crate::slurm::allocation::{self, Allocation};
use crate::slurm::options::{Options, Rejection, Tool};
use crate::slurm::{Failure, Invocation};
use crate::wire::api::errand::{Action, Write};
use crate::wire::api::{self, Lease, LeaseStatus};

/// The job's own command. It is sent the code to exit with, so that the job ends as its maker does.
const SCRIPT: &str = "#!/bin/sh\nread -r code\nexit \"$code\"\n";
/// After this, the job is left to end at its TTL.
const PARTING: Duration = Duration::from_secs(15);

pub struct Held {
    pub job: Lease,
    /// Slurm's variables, as far as they were known at its submission.
    pub variables: Vec<String>,
    pub tasks: u32,
    client: Client,
    _renewals: JoinSet<()>,
    _guard: Option<Guard>,
}

/// A job goes on without a quorum, and so do those who wait for it.
pub async fn patiently<T>(call: impl AsyncFn() -> client::Result<T>) -> client::Result<T> {
    loop {
        match call().await {
            Err(client::Error::Unreachable { .. }) => tokio::time::sleep(Duration::from_secs(1)).await,
            answer => return answer,
        }
    }
}

async fn renew(client: Client, id: u64, ttl: Duration) {
    loop {
        tokio::time::sleep(ttl / 4).await;
        while client.renew(id, None).await.is_err_and(|error| error.refusal().is_none()) {}
    }
}

/// Slurm has other words for this where the job is no batch job.
pub fn refusal(tool: Tool, options: &Options, error: allocation::Error) -> Failure {
    let words =
        if tool == Tool::Srun { "Unable to allocate resources" } else { "Job submit/allocate failed" };
    let mut rejection = error.rejection(options);
    rejection.headline = rejection.headline.replace("Batch job submission failed", words);
    rejection.failure(tool)
}

impl Held {
    /// Returns once the job runs. `command` is only shown.
    pub async fn start(
        invocation: &Invocation,
        tool: Tool,
        (config, client): (&ClientConfig, &Client),
        options: &Options,
        usual_name: &str,
        command: &[String],
    ) -> Result<Held, Failure> {
        let patience = immediate(options).map_err(|rejection| rejection.failure(tool))?;
        let say = |text: String| {
            if !options.has("quiet") {
                invocation.note(text);
            }
        };
        let planned = Allocation::plan(client, options, usual_name).await;
        let Allocation { mut call, notes, layout } =
            planned.map_err(|error| refusal(tool, options, error))?;
        notes.into_iter().for_each(say);
        let environment = call.environment.get_or_insert_default();
        let variables = std::mem::replace(&mut environment.variables, inherited::variables());
        environment.variables.extend(variables.iter().cloned());
        environment.limits = Some(crate::slurm::batch::environment::limits(options));
        let program = call.program.get_or_insert_default();
        program.command = [invocation.name.into()].into_iter().chain(command.iter().cloned()).collect();
        (program.script, program.input, program.umask) = (Some(SCRIPT.into()), true, inherited::umask());
        // Its steps have been run from here, and would not be run again.
        (call.attached, call.no_requeue) = (!options.has("no-shell"), true);

        let (is_attached, mut signals) = (call.attached, Signals::catch(&signals::STOPPING)?);
        let job = allocation::submit(client, call, say)
            .await
            .map_err(|error| refusal(tool, options, error.into()))?;
        let (id, mut renewals) = (job.id, JoinSet::new());
        if is_attached {
            let ttl = Duration::from_millis(job.request.as_ref().map_or(0, api::Request::ttl_ms));
            renewals.spawn(renew(client.clone(), id, ttl));
        }
        let guard = Guard::of_job(config, id);
        let mut held = Held {
            job,
            variables,
            tasks: layout.tasks.iter().sum(),
            client: client.clone(),
            _renewals: renewals,
            _guard: guard,
        };
        if held.job.is_held() {
            return Ok(held);
        }
        if patience.is_none() {
            (tool == Tool::Salloc).then(|| say(format!("Pending job allocation {id}")));
            say(format!("job {id} queued and waiting for resources"));
        }
        let failure = tokio::select! {
            started = held.await_start() => match started {
                Ok(()) if held.job.is_held() => {
                    patience.is_none().then(|| say(format!("job {id} has been allocated resources")));
                    return Ok(held);
                }
                Ok(()) => Failure::new(format!("Job allocation {id} has been revoked")).and(held.job.reason()),
                Err(error) => error.into(),
            },
            () = tokio::time::sleep(patience.unwrap_or(Duration::MAX)) => {
                Rejection::new("Unable to allocate resources: Requested nodes are busy").because(held.job.reason()).failure(tool)
            }
            _ = signals.next() => Failure::bare(format!("{tool}: Job allocation {id} has been revoked")),
        };
        let _ends_at_its_ttl = client.with_timeout(PARTING).cancel_now(id, false).await;
        Err(failure)
    }

    async fn await_start(&mut self) -> client::Result<()> {
        while !self.job.is_held() && self.job.status() != LeaseStatus::Ended {
            self.job = patiently(async || self.client.next_state(&self.job).await).await?;
        }
        Ok(())
    }

    /// The job, once it has had notice or has ended.
    pub async fn await_revocation(&self) -> Lease {
        let mut job = self.job.clone();
        while job.status() == LeaseStatus::Running {
            match patiently(async || self.client.next_state(&job).await).await {
                Ok(later) => job = later,
                Err(_) => std::future::pending().await,
            }
        }
        job
    }

    /// Ends the job with this code, and returns it as it has ended.
    pub async fn release(self, code: u8) -> Option<Lease> {
        let write = Write { offset: 0, data: format!("{code}\n").into(), is_last: true };
        let errand = Some(api::Errand { process: 0, action: Some(Action::Write(write)) });
        let call = api::RelayRequest { id: self.job.id, attempt: self.job.attempt, rank: 0, errand };
        let end = async {
            // It may have yet to start on its node.
            while !self.client.relay(call.clone()).await?.is_over {}
            self.client.await_end(self.job.clone()).await
        };
        let ended = tokio::time::timeout(PARTING, end).await.ok().and_then(Result::ok);
        if ended.is_none() {
            let _ends_at_its_ttl = self.client.cancel(self.job.id, false).await;
        }
        ended
    }
}

/// `SIGTERM`, `TERM` or 15.
pub fn signal_named(text: &str) -> Option<Signal> {
    crate::input::amounts::signal("", text).ok()
}
