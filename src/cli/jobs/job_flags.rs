//! The flags that say what a job runs, and how.

mod inherited;
mod registry;
mod script;
mod snapshot;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::submit;
use crate::cli::args::Global;
use crate::cli::failure::Failure;
use crate::cli::{output, request, signals};
use crate::client::{self, Client};
use crate::input::{
    Batch, JobId, amounts, parse_after, parse_array, parse_begin, parse_mount, parse_on_timeout,
};
use crate::model::{Caller, Invalid, RefusalKind, limits};
use crate::process::tree;
use crate::shim::account::Account;
use crate::wire::{self, api};
use script::Script;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "The job")]
pub struct Args {
    /// Start once another job has succeeded, ended or failed: ok:ID, any:ID or notok:ID
    #[arg(long, value_name = "WHEN:ID")]
    after: Vec<String>,
    /// Start no sooner than this: now+2h, 22:00, tomorrow or "2027-01-11 09:00"
    #[arg(long, value_name = "WHEN")]
    begin: Option<String>,
    /// Keep it paused until `gpulease resume`
    #[arg(long)]
    hold: bool,
    /// Requeue it this often if it fails [default: 0, or 1 on several nodes]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    retries: Option<String>,
    /// What happens at its time limit. end: it times out. requeue, or requeue:N: it gets its signal and its grace, and goes
    /// on as a new attempt, 10 or N times at most [default: end]
    #[arg(long, value_name = "WHAT", value_parser = parse_on_timeout)]
    on_timeout: Option<u32>,
    /// What each of its processes gets on a notice [default: TERM]
    #[arg(long, value_parser = signals::parse)]
    signal: Option<Signal>,
    /// What happens when its node is silent for --ttl. freeze: the node freezes it first, and it is requeued.
    /// fence: the node kills it first. wait: it waits for the node. requeue: it may run twice [default: freeze]
    #[arg(long, value_parser = ["freeze", "requeue", "wait", "fence"], ignore_case = true)]
    on_lost: Option<String>,
    /// Run the command on its first node alone. It reaches its other nodes with `gpulease step`
    #[arg(long)]
    first_node_only: bool,
    /// Run it in a container of this image
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// Mount a path of the node in the container, as SOURCE:TARGET or SOURCE:TARGET:ro; may be repeated
    #[arg(long, value_name = "SOURCE:TARGET", value_parser = parse_mount)]
    mount: Vec<api::Mount>,
    /// Set a variable; a name alone passes on its value here
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Pass on none of this shell's variables, as with --image
    #[arg(long)]
    clean_env: bool,
    /// Its working directory on the node [default: the one here]
    #[arg(long, value_name = "DIR")]
    chdir: Option<PathBuf>,
    /// Run the files of this directory as they are now, without those that git ignores. The node needs no shared file system.
    /// The job runs in a copy, in gpulease-runs below its home or --chdir, and its results stay there
    #[arg(long)]
    snapshot: bool,
    /// Append its output to this file on the node; %j is its id, %A its array's, %a its index, %r the node's rank
    #[arg(long, value_name = "PATH")]
    output: Option<String>,
    /// Tell you when it, or its array as a whole, does one of these: start, end, fail, preempt, all or none [default with --notify-to: end]
    #[arg(long, value_name = "EVENTS", value_delimiter = ',')]
    notify: Vec<String>,
    /// Where to tell you: a mail address, or chat:NAME for a chat that an admin has listed [default: your own address]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    notify_to: Vec<String>,
    /// For admins: the account to run it as [default: yours]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

/// A call that has been checked, and whose dependencies may still have to be looked up.
pub struct Draft {
    pub call: api::SubmitJobRequest,
    after: Vec<JobId>,
    /// Only a Slurm script asks for mail, and such a script runs on a cluster without mail too.
    is_mail_optional: bool,
    /// The archive for `--snapshot`.
    snapshot: Option<Vec<u8>>,
}

fn text_of(field: &str, path: PathBuf) -> Result<String, Invalid> {
    path.into_os_string()
        .into_string()
        .map_err(|odd| Invalid::value(field, &odd.to_string_lossy(), "is not UTF-8"))
}

/// Reads a script as it is now, so that later edits do not change a job that waits.
pub fn read_script(path: &Path) -> Result<Script, Failure> {
    let refuse = |why: &str| Failure::usage(format!("{} {why}", path.display()));
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(4 * limits::PROGRAM_BYTES as u64).read_to_end(&mut bytes));
    read.map_err(|error| refuse(&format!("cannot be read: {error}; to run a command, put -- before it")))?;
    let script = Script::decode(path, &bytes).map_err(|error| refuse(&error.problem))?;
    let text = &script.source.text;
    if text.trim().is_empty() {
        return Err(refuse("is empty"));
    }
    if !text.starts_with("#!") && path.extension().is_some_and(|it| it == "py") {
        return Err(refuse(&format!("has no #! line; write `gpulease submit -- python {}`", path.display())));
    }
    Ok(script)
}

impl Args {
    fn environment(&self, global: &Global, batch: &Batch) -> Result<api::Environment, Failure> {
        let mut variables = Vec::new();
        if !self.clean_env && !batch.is_clean && self.image.is_none() {
            variables = inherited::variables();
            if let Some(config) = &global.config {
                variables
                    .push(format!("GPULEASE_CONFIG={}", text_of("config", std::path::absolute(config)?)?));
            }
        }
        let (exported, unset): (Vec<_>, Vec<_>) =
            batch.variables.iter().partition(|it| it.contains('=') || std::env::var(it).is_ok());
        for name in unset {
            output::note(format!(
                "gpulease: --export leaves out {name}, which is not set here; a comma ends a value"
            ));
        }
        for given in exported.into_iter().chain(&self.env) {
            let unset =
                |_| Invalid::value("env", given, "has no value, and is not set here; write NAME=VALUE");
            variables.push(if given.contains('=') {
                given.clone()
            } else {
                format!("{given}={}", std::env::var(given).map_err(unset)?)
            });
        }
        // Another account could read the password.
        let registry_login =
            self.image.as_deref().filter(|_| self.user.is_none()).and_then(registry::login_for);
        Ok(api::Environment { variables, limits: Some(inherited::limits()), registry_login })
    }

    /// `program` has its command, and its script or terminal. The flags win over what `batch` says.
    pub fn draft(
        &self,
        global: &Global,
        request: &request::Args,
        program: api::Program,
        array: Option<&str>,
        mut batch: Batch,
    ) -> Result<Draft, Failure> {
        let asked = request.unchecked()?;
        let directory = std::path::absolute(
            self.chdir.as_deref().unwrap_or(batch.directory.as_deref().unwrap_or(".").as_ref()),
        );
        let directory =
            directory.map_err(|error| Failure::usage(format!("chdir cannot be used: {error}")))?;
        // The directory here need not exist on the node.
        let has_directory = !self.snapshot || self.chdir.is_some() || batch.directory.is_some();
        let after = match batch.after.take().filter(|_| self.after.is_empty()) {
            Some(after) => after.map_err(Failure::usage)?,
            None => self.after.iter().map(|text| parse_after(text)).collect::<Result<Vec<_>, _>>()?.concat(),
        };
        let dependency = |&(condition, job): &(&str, JobId)| api::Dependency {
            condition: condition.into(),
            id: job.id,
            with_array: job.index.is_none(),
        };
        let retries = |text| amounts::whole_within(0, limits::RETRIES)("retries", text);
        let on_lost = |word: &str| api::OnLost::from_str_name(&format!("ON_LOST_{}", word.to_uppercase()));
        let (array, array_throttle) =
            array.map(parse_array).transpose()?.or(batch.array.take()).unwrap_or_default();
        let is_mail_optional =
            self.notify.is_empty() && self.notify_to.is_empty() && !batch.notify.is_empty();
        let notify = if self.notify.is_empty() { &batch.notify } else { &self.notify };
        // In Slurm, --mail-user alone asks for nothing.
        let notify_to =
            if self.notify_to.is_empty() && !notify.is_empty() { &batch.notify_to } else { &self.notify_to };
        let begin = self.begin.as_deref().map(|text| parse_begin("begin", text, &jiff::ZonedDateTime::now()));
        let mut call = api::SubmitJobRequest {
            request: asked.request.map(|flags| request::over(flags, batch.request.clone())),
            program: Some(api::Program {
                directory: has_directory.then(|| text_of("chdir", directory)).transpose()?,
                output: self.output.clone(),
                image: self.image.clone(),
                mounts: self.mount.clone(),
                first_node_only: self.first_node_only || program.first_node_only,
                signal: Some(self.signal.or(batch.signal).unwrap_or(Signal::SIGTERM) as u32),
                umask: tree::status(Pid::this()).and_then(|status| status.umask),
                ..program
            }),
            environment: Some(self.environment(global, &batch)?),
            request_id: asked.request_id,
            no_wait: !asked.wait,
            array,
            array_throttle,
            after: after.iter().map(dependency).collect(),
            retries: self.retries.as_deref().map(retries).transpose()?,
            on_lost: self.on_lost.as_deref().and_then(on_lost).unwrap_or_default().into(),
            continuations: self.on_timeout.unwrap_or(0),
            hold: self.hold || batch.is_held,
            begin_unix_ms: begin.transpose()?.or(batch.begin_unix_ms),
            attached: false,
            notify: notify.clone(),
            notify_to: notify_to.clone(),
            snapshot: None,
            run_as: self.user.clone(),
            login: Some(Account::own().name),
        };
        if batch.is_for_slurm() {
            batch.furnish(&mut call, &text_of("the working directory", std::env::current_dir()?)?);
        }
        batch.notes.iter().for_each(|note| output::note(format!("gpulease: {note}")));
        wire::job_from(&Caller::admin(), &call)?;
        let snapshot = self.snapshot.then(|| snapshot::pack(&std::env::current_dir()?)).transpose()?;
        Ok(Draft { call, snapshot, is_mail_optional, after: after.into_iter().map(|(_, job)| job).collect() })
    }
}

impl Draft {
    pub async fn submit(mut self, client: &Client) -> Result<api::Lease, Failure> {
        for (dependency, job) in self.call.after.iter_mut().zip(self.after) {
            dependency.id = submit::resolve(client, job).await?;
        }
        if let Some(archive) = &self.snapshot {
            self.call.snapshot = Some(client.upload_snapshot(archive).await?);
        }
        match client.submit_job(self.call.clone()).await {
            Err(client::Error::Refused(refusal))
                if self.is_mail_optional && refusal.kind == RefusalKind::Forbidden =>
            {
                let without_mail =
                    api::SubmitJobRequest { notify: Vec::new(), notify_to: Vec::new(), ..self.call };
                // If the refusal had another cause, the cluster remembers it under the request's id.
                let job = client.submit_job(without_mail).await.map_err(|error| match error {
                    client::Error::Refused(second) if second.kind == RefusalKind::Conflict => {
                        refusal.clone().into()
                    }
                    other => Failure::from(other),
                })?;
                output::note(format!("gpulease: --mail-type is not honoured: {}", refusal.message));
                Ok(job)
            }
            answer => Ok(answer?),
        }
    }
}
