//! Batch jobs: a script that runs once, on the job's first node. `sbatch` and `gpulease submit` both make them here.

pub mod environment;
mod files;
mod own_lines;
pub mod sbatch;

use super::allocation::{Allocation, Error};
use super::options::{Options, Rejection, Tool, script};
use crate::client::Client;
use crate::input::{RecoveryFlags, Source};
use crate::process::inherited;

const NO_INTERPRETER: &str = "This does not look like a batch script.  The first\n\
    line must start with #! followed by the path to an interpreter.\nFor instance: #!/bin/sh";

/// A script, with all that has been said of its job.
pub struct Batch {
    pub options: Options,
    /// From its `#GPULEASE` lines.
    pub recovery: RecoveryFlags,
    source: Source,
    /// The script as it reaches the node. `source` has U+FFFD for each byte that is not UTF-8.
    bytes: Vec<u8>,
}

impl Batch {
    /// `stronger` are the options of the command line. They win over the variables, which win over the script's lines.
    pub fn read(source: Source, bytes: Vec<u8>, stronger: Options) -> Result<Batch, Rejection> {
        if !bytes.starts_with(b"#!") {
            let late = source.text.lines().position(|line| line.starts_with("#!")).map(|at| at as u64 + 1);
            let detail = match late {
                Some(line) => {
                    source.error(line, "#! names the interpreter only on the first line; move it there")
                }
                None => source.error(
                    1,
                    "a batch script starts with its interpreter; add a first line such as #!/bin/bash",
                ),
            };
            return Err(Rejection::new(NO_INTERPRETER).because(detail));
        }
        let of_variables = Options::from_variables(Tool::Sbatch, |name| std::env::var(name).ok())?;
        let options = stronger.over(of_variables.over(Options::from_script(&source)?));
        if !options.has("ignore-pbs") {
            script::refuse_other_schedulers(&source)?;
        }
        script::refuse_unsupported_steps(&source)?;
        let exact = ["output", "error", "input", "chdir", "export"];
        match exact
            .into_iter()
            .find(|name| options.text(name).is_some_and(|it| it.contains(char::REPLACEMENT_CHARACTER)))
        {
            Some(name) => Err(Rejection::new(options.about(&[name], "this is not UTF-8; type it again"))),
            None => Ok(Batch { options, recovery: own_lines::read(&source)?, source, bytes }),
        }
    }

    /// The whole call for the job. The script gets `arguments`.
    pub async fn plan(self, client: &Client, arguments: &[String]) -> Result<Allocation, Error> {
        let (options, path) = (&self.options, &self.source.path);
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut allocation = Allocation::plan(client, options, &file_name).await?;
        allocation.notes.extend(script::unread_lines(&self.source));
        self.recovery.apply(&mut allocation.call).map_err(Rejection::new)?;

        let directory = std::path::absolute(options.text("chdir").unwrap_or(".")).map_err(|error| {
            Rejection::new(
                options.about(&["chdir"], format!("the working directory cannot be used: {error}")),
            )
        })?;
        let directory =
            directory.to_str().ok_or_else(|| Rejection::new("the working directory is not UTF-8"))?;
        let files = files::Files::of(options, &allocation.call)?;
        for (name, pattern) in [("stdout", &files.shown_output), ("stderr", &files.shown_error)] {
            allocation.annotate(name, &std::path::Path::new(directory).join(pattern).to_string_lossy());
        }
        if let Some(script) = std::path::absolute(path).ok().filter(|path| path.is_file()) {
            allocation.annotate("command", &script.to_string_lossy());
        }
        let truncates = !options.text("open-mode").is_some_and(|mode| mode.starts_with(['a', 'A']));

        let environment = allocation.call.environment.get_or_insert_default();
        let of_job = std::mem::replace(&mut environment.variables, environment::exported(options)?);
        environment
            .variables
            .extend(of_job.into_iter().chain(environment::of_batch_step(options, truncates)));
        environment.limits = Some(environment::limits(options));

        let program = allocation.call.program.get_or_insert_default();
        program.command =
            [path.to_string_lossy().into()].into_iter().chain(arguments.iter().cloned()).collect();
        program.set_script(self.bytes);
        program.directory = Some(directory.into());
        program.umask = inherited::umask();
        program.output = Some(files.output);
        program.error = files.error;
        program.input_file = files.input;
        program.truncates = truncates;
        Ok(allocation)
    }
}
