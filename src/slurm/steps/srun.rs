//! The `srun` command: a step in the job that it runs in, in the one that `--jobid` names, or in a new one.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::files::{Files, Place};
use super::follow::Follower;
use super::held::{self, Held, patiently};
use super::pmi::Pmi;
use super::request::{self, GpuBinding, cannot_create, is_typed};
use super::{base_name, immediate, programs, variables};
use crate::client::Client;
use crate::config::ClientConfig;
use crate::launch::{self, Created, Destination, Guard, Output, Run, terminal};
use crate::process::inherited;
use crate::process::signals::Signals;
use crate::slurm::allocation::Allocation;
use crate::slurm::options::{Options, Rejection, Tool};
use crate::slurm::{Failure, Invocation, Outcome};
use crate::wire::api::step_result::Shortage;
use crate::wire::api::{Lease, Step, StepStart, StepTask, StepTerminal};

/// These have chosen a new job's nodes, and its one step runs on all of them.
const OF_JOB_ALONE: [&str; 8] =
    ["nodelist", "nodefile", "exclude", "exclusive", "time", "immediate", "gpus", "relative"];

fn refuse(rejection: Rejection) -> Failure {
    rejection.failure(Tool::Srun)
}

struct Srun<'a> {
    invocation: &'a Invocation,
    options: Options,
    command: &'a [String],
    config: ClientConfig,
    client: Client,
    binding: GpuBinding,
    has_pmi: bool,
}

impl Srun<'_> {
    fn say(&self, text: impl std::fmt::Display) {
        if !self.options.has("quiet") {
            self.invocation.note(text);
        }
    }

    async fn find_job(&self, id: u64) -> Result<Lease, Failure> {
        let found = match is_typed(&self.options, "jobid") {
            true => self.client.lease(id).await,
            false => patiently(async || self.client.lease(id).await).await,
        };
        let why = match found {
            Ok(job) if job.is_held() && job.job.is_some() => return Ok(job),
            Ok(job) if job.status() == crate::wire::api::LeaseStatus::Ended => {
                "Job/step already completing or completed".into()
            }
            Ok(_) => "Job is pending execution".into(),
            Err(error) if error.refusal() == Some(crate::model::RefusalKind::NotFound) => {
                "Invalid job id specified".into()
            }
            Err(error) => Failure::cause(&error),
        };
        let failure = Failure::new(format!("Unable to confirm allocation for job {id}: {why}"));
        Err(failure
            .and_bare(format!("srun: Check SLURM_JOB_ID environment variable. Expired or invalid job {id}")))
    }

    async fn create(&self, job: &Lease, cpus: &[u32]) -> Result<Created, Failure> {
        let name = base_name(&self.command[0]);
        let request =
            request::of(&self.options, job, cpus, name, |warning| self.say(warning)).map_err(refuse)?;
        let deadline = immediate(&self.options).map_err(refuse)?.map(|patience| Instant::now() + patience);
        let mut has_waited = false;
        let is_patient = || {
            if deadline.is_none() && !std::mem::replace(&mut has_waited, true) {
                self.say(format!(
                    "Job {} step creation temporarily disabled, retrying (Requested nodes are busy)",
                    job.id
                ));
            }
            deadline.map_or(Some(Duration::MAX), |deadline| deadline.checked_duration_since(Instant::now()))
        };
        let created = launch::create(&self.client, job, request, is_patient).await.map_err(|error| {
            let words = match &error {
                launch::Error::Refused(Shortage::Cpus, _) => "More processors requested than permitted",
                launch::Error::Refused(Shortage::Gpus, _) => "Invalid generic resource (gres) specification",
                launch::Error::Refused(..) => request::UNAVAILABLE,
                launch::Error::Busy => "Requested nodes are busy",
                launch::Error::JobEnded => "Job/step already completing or completed",
                launch::Error::Client(_) => "Access/permission denied",
            };
            refuse(cannot_create(job, words).because(error))
        })?;
        if has_waited {
            self.say(format!("Step created for job {}", job.id));
        }
        Ok(created)
    }

    /// What to start on each node, and where each task's output goes.
    fn plan(
        &self,
        job: &Lease,
        step: &Step,
        common: StepStart,
        cpus: &[u32],
        files: &mut Files,
        pmi: Option<&Pmi>,
    ) -> Result<(Vec<StepStart>, Output), Rejection> {
        let directory = PathBuf::from(common.directory());
        let commands = match self.options.has("multi-prog") {
            true => programs::listed_in(&self.command[0], &self.command[1..], step.tasks, &directory)?,
            false => Vec::new(),
        };
        let size = terminal::size().unwrap_or_default();
        let terminal =
            self.options.has("pty").then_some(StepTerminal { rows: size.rows, columns: size.columns });
        let (mut starts, mut destinations) =
            (Vec::new(), vec![[Destination::Nowhere, Destination::Nowhere]; step.tasks as usize]);
        for (place, node) in step.nodes.iter().enumerate() {
            let mut start = common.clone();
            start.variables.extend(variables::of_node(job, node, place, cpus[node.rank as usize]));
            for (local, &rank) in node.tasks.iter().enumerate() {
                let mut task = StepTask {
                    command: commands.get(rank as usize).cloned().unwrap_or_default(),
                    variables: variables::of_task(rank, local),
                    terminal: terminal.filter(|_| rank == 0),
                    gpus: self.binding.gpus(node, local),
                    ..Default::default()
                };
                task.variables.extend(pmi.into_iter().flat_map(|pmi| pmi.variables(rank)));
                let node_name = &job.slices[node.rank as usize].node;
                destinations[rank as usize] = files.connect(
                    &Place { job, step: step.number, node: place, node_name, task: rank },
                    &mut task,
                )?;
                start.tasks.push(task);
            }
            starts.push(start);
        }
        let is_unbuffered = self.options.has("unbuffered") || self.options.has("pty");
        Ok((starts, Output { destinations, has_labels: self.options.has("label"), is_unbuffered }))
    }

    /// Returns the exit code. `of_new_job` has Slurm's variables if the job was made for this step.
    async fn run_step(&self, job: &Lease, of_new_job: &[String]) -> Result<u8, Failure> {
        let directory = std::path::absolute(self.options.text("chdir").unwrap_or("."))?;
        let cpus = variables::cpus_of(job, of_new_job);
        let mut created = self.create(job, &cpus).await?;
        let mut signals = Signals::catch(&launch::CAUGHT)?;
        let _guard = Guard::of_step(&self.config, job.id, created.step.number);
        if self
            .options
            .text("cpu-bind")
            .is_some_and(|text| text.split(',').any(|word| ["no", "none"].contains(&word)))
        {
            created.step.nodes.iter_mut().for_each(|node| node.cpus_per_task = 0);
        }
        let (mut files, step) = (Files::of(&self.options), &created.step);
        let exported = variables::exported(&self.options, job, of_new_job);
        let limits = crate::slurm::batch::environment::limits(&self.options);
        let common = StepStart {
            stack_bytes: limits.stack_bytes,
            core_bytes: limits.core_bytes,
            open_files: limits.open_files,
            command: programs::located(self.command.to_vec(), &directory),
            variables: [exported, variables::of_step(&self.options, &self.config, job, step)].concat(),
            replaces_variables: true,
            directory: Some(directory.to_string_lossy().into()),
            fallback_directory: Some("/tmp".into()),
            umask: inherited::umask(),
            appends: files.appends,
            pid_variable: Some("SLURM_TASK_PID".into()),
            channel_variable: self.has_pmi.then(|| "PMI_FD".into()),
            ..Default::default()
        };
        let pmi = self.has_pmi.then(|| Pmi::new(job.id, step));
        let (starts, output) = match self.plan(job, step, common, &cpus, &mut files, pmi.as_ref()) {
            Ok(planned) => planned,
            Err(rejection) => {
                created.abandon().await;
                return Err(refuse(rejection));
            }
        };
        let raw = self.options.has("pty").then(terminal::Raw::enter);
        let mut run = Run::start(created, starts, output, files.into_input());
        let code = Follower::new(self.invocation, &self.options, job, &self.command[0], &mut run, pmi)
            .follow(&mut signals)
            .await;
        drop(raw);
        if run.finish(code).await {
            self.say("Job step aborted");
        }
        Ok(code)
    }

    async fn run_in_job(&mut self, id: u64) -> Result<u8, Failure> {
        // What the job's own variables say was noted when it was submitted.
        let mut typed = self.options.clone();
        typed.retain(|given| is_typed(&self.options, given.spec.name));
        self.options.check().and(typed.check()).map_err(refuse)?.into_iter().for_each(|note| self.say(note));
        request::forget_inherited_gpus(&mut self.options);
        let job = self.find_job(id).await?;
        if self.options.has("test-only") { Ok(0) } else { self.run_step(&job, &[]).await }
    }

    async fn run_in_new_job(&mut self) -> Result<u8, Failure> {
        let (name, refusal) =
            (base_name(&self.command[0]), |error| held::refusal(Tool::Srun, &self.options, error));
        if self.options.has("test-only") {
            let allocation = Allocation::plan(&self.client, &self.options, name).await.map_err(refusal)?;
            self.invocation.note(allocation.forecast(&self.client).await.map_err(refusal)?);
            return Ok(0);
        }
        let cluster = (&self.config, &self.client);
        let held =
            Held::start(self.invocation, Tool::Srun, cluster, &self.options, name, self.command).await?;
        let result = async {
            self.options.retain(|given| !OF_JOB_ALONE.contains(&given.spec.name));
            self.options.set(Tool::Srun, "nodes", held.job.slices.len()).map_err(refuse)?;
            self.options.set(Tool::Srun, "ntasks", held.tasks).map_err(refuse)?;
            self.options.remove("ntasks-per-node");
            self.run_step(&held.job, &held.variables).await
        };
        let (result, id) = (result.await, held.job.id);
        let ended = held.release(*result.as_ref().unwrap_or(&1)).await;
        let is_own_end = |job: &Lease| {
            job.job.as_ref().and_then(|job| job.past.last()).is_some_and(|last| last.is_plain_exit)
        };
        if let Some(job) = ended.filter(|job| !is_own_end(job)) {
            self.say(format!("Force Terminated job {id}: {}", job.reason()));
        }
        result
    }
}

pub async fn main(invocation: &Invocation) -> Outcome {
    let words = Rejection::words(&invocation.args).map_err(refuse)?;
    let (options, command) = Options::from_words(Tool::Srun, &words).map_err(refuse)?;
    let kinds =
        (options.text("mpi") == Some("list")).then(|| "MPI plugin types are...\n\tnone\n\tpmi2\n".into());
    if let Some(text) = options.information(Tool::Srun).or(kinds) {
        return Ok(std::io::stdout().write_all(text.as_bytes())?);
    }
    if command.is_empty() {
        return Err(Failure::bare("srun: fatal: No command given to execute."));
    }
    let options =
        options.over(Options::from_variables(Tool::Srun, |name| std::env::var(name).ok()).map_err(refuse)?);
    let bad_id = |text| Rejection::bad_value(format!("Invalid numeric value \"{text}\" for --jobid."));
    let id = options
        .text("jobid")
        .map(|text| text.parse().map_err(|_| bad_id(text)))
        .transpose()
        .map_err(refuse)?;
    let config = match id.filter(|_| invocation.config.is_none()) {
        Some(id) => ClientConfig::find_for_job(id)?,
        None => invocation.client_config()?,
    };
    let (binding, has_pmi) = (GpuBinding::of(&options).map_err(refuse)?, options.has_pmi().map_err(refuse)?);
    let mut srun =
        Srun { invocation, options, command, client: Client::new(&config)?, config, binding, has_pmi };
    if srun.options.text("cpu-bind").is_some_and(|text| text.contains("map_") || text.contains("mask_")) {
        srun.say(
            srun.options
                .about(&["cpu-bind"], "this is dropped: each task gets its cores from among the job's"),
        );
    }
    match if let Some(id) = id { srun.run_in_job(id).await? } else { srun.run_in_new_job().await? } {
        0 => Ok(()),
        code => Err(Failure::silent(code)),
    }
}
