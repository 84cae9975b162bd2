//! Turns the options of `sbatch`, `salloc` or `srun` into a call that submits a job.
//!
//! [`demand`] reads the amounts, [`layout`] derives them from each other, and [`fleet`] chooses among the layouts
//! by the cluster's nodes. [`site`] has what the policy decides, and [`variables`] what the job is told.

pub mod demand;
mod fleet;
pub mod layout;
mod site;
mod timing;
mod variables;

use demand::Demand;
use layout::Layout;

use super::options::{Options, Rejection};
use crate::client::{self, Client};
use crate::model::{Name, RefusalKind, limits};
use crate::wire::api;

/// The annotations of one job share [`limits::ANNOTATION_BYTES`].
const ANNOTATION_BYTES: usize = 240;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Rejected(Rejection),
    #[error(transparent)]
    Client(#[from] client::Error),
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Error {
        Error::Rejected(rejection)
    }
}

impl Error {
    /// In Slurm's words, for a job that was asked for with `options`.
    pub fn rejection(self, options: &Options) -> Rejection {
        let error = match self {
            Error::Rejected(rejection) => return rejection,
            Error::Client(error) => error,
        };
        let words = match &error {
            client::Error::Refused(refusal) => match refusal.kind {
                RefusalKind::NeverFits => fleet::UNAVAILABLE,
                RefusalKind::NotFound if options.has("dependency") => timing::BAD_DEPENDENCY,
                RefusalKind::NoRoom => "Requested nodes are busy",
                RefusalKind::Forbidden | RefusalKind::Unauthenticated => "Access/permission denied",
                _ => "Unspecified error",
            },
            _ => "Unable to contact slurm controller (connect failure)",
        };
        failed(words, error)
    }
}

/// Slurm takes longer names than we do. The job's `SLURM_JOB_NAME` has all of it.
fn short_name(name: &str) -> String {
    let most = if name.len() > limits::NAME_BYTES { limits::NAME_BYTES - "...".len() } else { name.len() };
    Name::clip_to(name, most).to_string()
}

/// A refusal of the kind that Slurm's controller makes.
fn failed(words: &str, detail: impl std::fmt::Display) -> Rejection {
    Rejection::new(format!("Batch job submission failed: {words}")).because(detail)
}

/// A job that is ready to be submitted once it has a command, a directory and its submitter's variables.
pub struct Allocation {
    /// Its environment has the `SLURM_*` variables that are known before it starts.
    pub call: api::SubmitJobRequest,
    pub layout: Layout,
    /// One for each option that is dropped.
    pub notes: Vec<String>,
}

impl Allocation {
    /// Asks the cluster only about what the options leave open. `usual_name` is for a job without `--job-name`.
    pub async fn plan(client: &Client, options: &Options, usual_name: &str) -> Result<Allocation, Error> {
        let mut notes = options.check()?;
        let mut demand = Demand::read(options)?;
        let name = options.text("job-name").filter(|name| !name.is_empty()).unwrap_or(usual_name);
        let mut request = api::Request {
            name: Some(short_name(name)),
            project: options.text("account").filter(|name| !name.is_empty()).map(Into::into),
            time_limit_ms: timing::time_limit_ms(options),
            nice: timing::nice(options)?,
            ..api::Request::default()
        };
        let mut call = timing::call(client, options, &mut notes).await?;
        let partitions =
            site::read(client, options, &mut request, &mut call.begin_unix_ms, &mut notes).await?;
        let layout =
            fleet::choose(client, options, &mut demand, &partitions, &mut request, &mut notes).await?;
        if layout.tasks.len() > 1 && options.has("no-kill") && options.text("no-kill") != Some("off") {
            let problem = "cannot be honoured on several nodes: a job that loses one of them is requeued";
            return Err(Rejection::new(options.about(&["no-kill"], problem)).into());
        }
        call.environment = Some(api::Environment {
            variables: variables::of_job(options, &demand, &layout, &request, &call.array),
            ..api::Environment::default()
        });
        call.program = Some(api::Program {
            first_node_only: true,
            slurm_commands: true,
            warning: timing::warning(options),
            ..api::Program::default()
        });
        call.request = Some(request);
        let mut allocation = Allocation { call, layout, notes };
        for name in ["comment", "wckey", "qos", "dependency", "constraint"] {
            options.text(name).into_iter().for_each(|value| allocation.annotate(name, value));
        }
        allocation.annotate("ntasks", &allocation.layout.tasks.iter().sum::<u32>().to_string());
        allocation.annotate("cpus_per_task", &demand.cpus_per_task.unwrap_or(1).to_string());
        Ok(allocation)
    }

    /// Leaves a note for Slurm's other commands, as `slurm.NAME`. A long one is cut short.
    pub fn annotate(&mut self, name: &str, value: &str) {
        self.call
            .annotations
            .insert(format!("slurm.{name}"), Name::clip_to(value, ANNOTATION_BYTES).to_string());
    }

    /// What `--test-only` prints. Nothing is submitted, so the job has no id.
    pub async fn forecast(&self, client: &Client) -> Result<String, Error> {
        fleet::forecast(client, self.call.request.as_ref().expect("it has been planned"), &self.layout).await
    }
}

/// Submits the job. If the cluster cannot send the mail that it asks for, it goes without, and `note` is told.
pub async fn submit(
    client: &Client,
    call: api::SubmitJobRequest,
    note: impl FnOnce(String),
) -> client::Result<api::Lease> {
    match client.submit_job(call.clone()).await {
        Err(client::Error::Refused(refusal))
            if !call.notify.is_empty() && refusal.kind == RefusalKind::Forbidden =>
        {
            let without_mail = api::SubmitJobRequest { notify: Vec::new(), notify_to: Vec::new(), ..call };
            // If the refusal had another cause, the cluster remembers it under the request's id.
            let job = client.submit_job(without_mail).await.map_err(|error| match error {
                client::Error::Refused(second) if second.kind == RefusalKind::Conflict => {
                    refusal.clone().into()
                }
                other => other,
            })?;
            note(format!("--mail-type is dropped: {}", refusal.message));
            Ok(job)
        }
        answer => answer,
    }
}
