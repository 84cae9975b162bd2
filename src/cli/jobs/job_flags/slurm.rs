//! `submit` of a script with `#SBATCH` lines: the job that sbatch would make, in which our own flags win.

use super::script::Script;
use super::{Args, Draft};
use crate::cli::args::Global;
use crate::cli::failure::Failure;
use crate::cli::{output, request};
use crate::client::Client;
use crate::slurm::allocation::Error;
use crate::slurm::batch::Batch;
use crate::slurm::options::{Options, Rejection, Tool};
use crate::wire::api;

/// Puts the flags from which Slurm derives other amounts and variables among the script's options.
fn give_flags(
    options: &mut Options,
    call: &api::SubmitJobRequest,
    array: Option<&str>,
) -> Result<(), Rejection> {
    let request = call.request.clone().unwrap_or_default();
    let has_gpus = request.gpus.is_some() || request.gpu_memory_mib.is_some() || request.mig.is_some();
    let gpu_options = ["gres", "gpus", "gpus-per-node", "gpus-per-task"];
    // The number is the flag's, and the type is still the script's.
    let gpu_type = crate::slurm::allocation::demand::Demand::read(options).ok().and_then(|it| it.gpu_type);
    let gpu_type = gpu_type.filter(|gpu_type| !gpu_type.contains("g.")).map_or(String::new(), |it| it + ":");
    let replaced = [
        (has_gpus, &gpu_options[..]),
        (request.node.is_some(), &["nodelist", "nodefile"]),
        (request.class.is_some(), &["qos"]),
        (request.cpu_milli.is_some(), &["cpus-per-gpu"]),
        (call.retries() > 0 || call.continuations > 0, &["no-requeue"]),
    ];
    replaced
        .into_iter()
        .filter(|(is_given, _)| *is_given)
        .flat_map(|(_, names)| names)
        .for_each(|name| options.remove(name));
    let given = [
        ("gpus-per-node", has_gpus.then(|| format!("{gpu_type}{}", request.gpus.unwrap_or(1.0).ceil()))),
        ("nodes", request.nodes.map(|nodes| nodes.to_string())),
        ("mincpus", request.cpu_milli.map(|milli| milli.div_ceil(1_000).max(1).to_string())),
        ("mem", request.memory_mib.map(|mib| mib.to_string())),
        ("time", request.time_limit_ms.map(|ms| ms.div_ceil(60_000).to_string())),
        ("job-name", request.name),
        ("partition", request.queue),
        ("account", request.project),
        ("constraint", request.constraint),
        ("exclude", request.exclude),
        ("array", array.map(Into::into)),
    ];
    given
        .into_iter()
        .try_for_each(|(name, value)| value.map_or(Ok(()), |it| options.set(Tool::Sbatch, name, it)))
}

impl Args {
    /// Also says whether the script asks to be waited for.
    pub async fn draft_for_slurm(
        &self,
        global: &Global,
        client: &Client,
        request: &request::Args,
        script: Script,
        command: Vec<String>,
        array: Option<&str>,
    ) -> Result<(Draft, bool), Failure> {
        let mut batch =
            Batch::read(script.source, script.bytes, Options::default()).map_err(Failure::usage)?;
        batch.recovery = self.recovery.clone().over(batch.recovery);
        let arguments = command[1..].to_vec();
        let mut draft =
            self.unchecked_draft(request, api::Program { command, ..Default::default() }, array)?;
        let options = &mut batch.options;
        if let Some(given) = options.last_of(&["test-only", "wrap"]) {
            return Err(Failure::usage(format!("{given} is only for sbatch; remove it")));
        }
        give_flags(options, &draft.call, array).map_err(Failure::usage)?;
        if !self.after.is_empty() {
            options.remove("dependency");
        }
        if self.clean_env || self.image.is_some() {
            let items =
                crate::slurm::batch::environment::export_items(options.text("export").unwrap_or_default());
            let named = items.into_iter().filter(|item| !item.eq_ignore_ascii_case("all"));
            let list = ["NIL"].into_iter().chain(named).collect::<Vec<_>>().join(",");
            options.set(Tool::Sbatch, "export", list).map_err(Failure::usage)?;
        }
        // Our own --output appends.
        if (self.output.is_some() || self.error.is_some()) && !options.has("open-mode") {
            options.set(Tool::Sbatch, "open-mode", "append").map_err(Failure::usage)?;
        }
        let (waits, has_directory) = (options.has("wait"), options.has("chdir"));
        let allocation = batch.plan(client, &arguments).await.map_err(|error| match error {
            Error::Rejected(rejection) => Failure::usage(rejection),
            Error::Client(error) => error.into(),
        })?;
        allocation.notes.iter().for_each(|note| output::note(format!("gpulease: {note}")));

        let (flags, script) = (draft.call, allocation.call);
        let (own, mut program) =
            (flags.program.clone().unwrap_or_default(), script.program.unwrap_or_default());
        if self.chdir.is_some() || !has_directory {
            program.directory = own.directory;
        }
        program.output = own.output.or(program.output);
        program.error = own.error.or(program.error);
        program.warning = own.warning.or(program.warning);
        let mut environment = script.environment.unwrap_or_default();
        // As in any job with --clean-env, its steps inherit what the job itself sets.
        environment.variables.retain(|it| !it.starts_with("SLURM_EXPORT_ENV=NIL"));
        environment.variables.extend(self.given_variables(global)?);
        environment.registry_login = flags.environment.clone().and_then(|it| it.registry_login);
        draft.is_mail_optional = flags.notify.is_empty() && flags.notify_to.is_empty();
        let or = |flag: &Vec<String>, line: Vec<String>| if flag.is_empty() { line } else { flag.clone() };
        draft.call = api::SubmitJobRequest {
            request: flags
                .request
                .clone()
                .map(|flags| request::over(flags, script.request.unwrap_or_default())),
            program: Some(api::Program {
                image: own.image,
                mounts: own.mounts,
                signal: own.signal,
                ..program
            }),
            environment: Some(environment),
            array: script.array,
            array_throttle: script.array_throttle,
            after: script.after,
            after_any_one: script.after_any_one || flags.after_any_one,
            retries: script.retries,
            stall: script.stall,
            spares: script.spares,
            no_requeue: flags.no_requeue || script.no_requeue,
            hold: flags.hold || script.hold,
            begin_unix_ms: flags.begin_unix_ms.or(script.begin_unix_ms),
            notify: or(&flags.notify, script.notify),
            notify_to: or(&flags.notify_to, script.notify_to),
            annotations: script.annotations,
            ..flags
        };
        Ok((self.finish(draft)?, waits))
    }
}
