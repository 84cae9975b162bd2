//! The flags that say what a job runs, and how.

mod registry;
mod script;
mod slurm;
mod snapshot;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

use crate::cli::args::Global;
use crate::cli::failure::Failure;
use crate::cli::{output, request, signals};
use crate::client::Client;
use crate::input::{
    After, RecoveryFlags, parse_array, parse_begin, parse_mount, parse_on_timeout, parse_warning,
};
use crate::model::{Caller, Invalid, limits};
use crate::process::inherited;
use crate::shim::account::Account;
use crate::slurm::allocation;
use crate::slurm::options::script::{has_directives, unread_lines};
use crate::wire::{self, api};
use script::Script;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "The job")]
pub struct Args {
    /// Start once another job has succeeded, ended, failed or started: ok:ID, any:ID, notok:ID or start:ID[+MINUTES].
    /// each:ARRAY waits for the member with the same index, and singleton for your earlier jobs of the same name.
    /// Join alternatives with a ?
    #[arg(long, value_name = "WHEN:ID")]
    after: Vec<String>,
    /// Start no sooner than this: now+2h, 22:00, tomorrow or "2027-01-11 09:00"
    #[arg(long, value_name = "WHEN")]
    begin: Option<String>,
    /// Keep it paused until `gpulease resume`
    #[arg(long)]
    hold: bool,
    #[command(flatten)]
    recovery: RecoveryFlags,
    /// What happens at its time limit. end: it times out. requeue, or requeue:N: it gets its signal and its grace, and goes
    /// on as a new attempt, 10 or N times at most [default: end]
    #[arg(long, value_name = "WHAT", value_parser = parse_on_timeout)]
    on_timeout: Option<u32>,
    /// Never run it a second time: if it is preempted or loses a node, it ends
    #[arg(long)]
    no_requeue: bool,
    /// Signal each of its processes so long before its time limit, and let it go on: USR1@5m
    #[arg(long, value_name = "SIGNAL@TIME", value_parser = parse_warning)]
    warn: Option<api::Warning>,
    /// Keep other jobs off its nodes: it takes all their CPUs, and all their memory unless --memory is given
    #[arg(long)]
    exclusive: bool,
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
    /// Append its output to this file on the node; %j is its id, %A its array's, %a its index, %r the node's rank, %N its name
    #[arg(long, value_name = "PATH")]
    output: Option<String>,
    /// Append its stderr to this file instead, with the marks of --output
    #[arg(long, value_name = "PATH")]
    error: Option<String>,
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
    after: After,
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
    let late = text
        .lines()
        .take_while(|line| line.trim().is_empty() || line.starts_with('#'))
        .position(|line| line.starts_with("#!"));
    if let Some(at @ 1..) = late.filter(|_| !has_directives(&script.source)) {
        let problem = "#! names the interpreter only on the first line, so /bin/sh runs this script";
        output::note(format!("gpulease: {}", script.source.error(at as u64 + 1, problem)));
    }
    if !has_directives(&script.source) {
        unread_lines(&script.source).iter().for_each(|note| output::note(format!("gpulease: {note}")));
    }
    Ok(script)
}

impl Args {
    /// Those that the flags name, each as NAME=VALUE.
    fn given_variables(&self, global: &Global) -> Result<Vec<String>, Failure> {
        let mut variables = Vec::new();
        if let Some(config) = global.config.as_ref().filter(|_| self.inherits_variables()) {
            variables.push(format!("GPULEASE_CONFIG={}", text_of("config", std::path::absolute(config)?)?));
        }
        for given in &self.env {
            let unset =
                |_| Invalid::value("env", given, "has no value, and is not set here; write NAME=VALUE");
            variables.push(if given.contains('=') {
                given.clone()
            } else {
                format!("{given}={}", std::env::var(given).map_err(unset)?)
            });
        }
        Ok(variables)
    }

    fn inherits_variables(&self) -> bool {
        !self.clean_env && self.image.is_none()
    }

    /// `program` has its command, and its script or terminal.
    pub fn draft(
        &self,
        global: &Global,
        request: &request::Args,
        program: api::Program,
        array: Option<&str>,
    ) -> Result<Draft, Failure> {
        let mut draft = self.unchecked_draft(request, program, array)?;
        self.recovery.apply(&mut draft.call)?;
        let inherited = if self.inherits_variables() { inherited::variables() } else { Vec::new() };
        draft.call.environment.get_or_insert_default().variables =
            [inherited, self.given_variables(global)?].concat();
        self.finish(draft)
    }

    /// What the flags say, but for the job's variables, its stall and its spares.
    fn unchecked_draft(
        &self,
        request: &request::Args,
        program: api::Program,
        array: Option<&str>,
    ) -> Result<Draft, Failure> {
        let asked = request.unchecked()?;
        let directory = std::path::absolute(self.chdir.as_deref().unwrap_or(".".as_ref()));
        let directory =
            directory.map_err(|error| Failure::usage(format!("chdir cannot be used: {error}")))?;
        // The directory here need not exist on the node.
        let has_directory = !self.snapshot || self.chdir.is_some();
        let mut after = After::default();
        for text in &self.after {
            let one = After::parse(text, "ok")?;
            if one.needs_one && self.after.len() > 1 {
                return Err(Invalid::value(
                    "after",
                    text,
                    "has alternatives, so it must be the only --after",
                )
                .into());
            }
            after.needs_one = one.needs_one;
            after.all.extend(one.all);
        }
        let on_lost = |word: &str| api::OnLost::from_str_name(&format!("ON_LOST_{}", word.to_uppercase()));
        let (array, array_throttle) = array.map(parse_array).transpose()?.unwrap_or_default();
        let begin = self.begin.as_deref().map(|text| parse_begin("begin", text, &jiff::ZonedDateTime::now()));
        // Another account could read the password.
        let registry_login =
            self.image.as_deref().filter(|_| self.user.is_none()).and_then(registry::login_for);
        let call = api::SubmitJobRequest {
            request: asked.request.map(|request| api::Request { exclusive: self.exclusive, ..request }),
            program: Some(api::Program {
                directory: has_directory.then(|| text_of("chdir", directory)).transpose()?,
                output: self.output.clone(),
                error: self.error.clone(),
                image: self.image.clone(),
                mounts: self.mount.clone(),
                first_node_only: self.first_node_only || program.first_node_only,
                signal: Some(self.signal.unwrap_or(Signal::SIGTERM) as u32),
                warning: self.warn,
                umask: inherited::umask(),
                ..program
            }),
            environment: Some(api::Environment {
                variables: Vec::new(),
                limits: Some(inherited::limits()),
                registry_login,
            }),
            request_id: asked.request_id,
            no_wait: !asked.wait,
            array,
            array_throttle,
            after: Vec::new(),
            after_any_one: after.needs_one,
            retries: self.recovery.retries()?,
            stall: None,
            spares: 0,
            no_requeue: self.no_requeue,
            on_lost: self.on_lost.as_deref().and_then(on_lost).unwrap_or_default().into(),
            continuations: self.on_timeout.unwrap_or(0),
            hold: self.hold,
            begin_unix_ms: begin.transpose()?,
            attached: false,
            notify: self.notify.clone(),
            notify_to: self.notify_to.clone(),
            annotations: Default::default(),
            snapshot: None,
            run_as: self.user.clone(),
            login: Some(Account::own().name),
        };
        Ok(Draft { call, after, is_mail_optional: false, snapshot: None })
    }

    /// Checks the call as the cluster will, and packs its snapshot.
    fn finish(&self, draft: Draft) -> Result<Draft, Failure> {
        let unresolved = draft.after.all.iter().map(|awaited| api::Dependency {
            condition: awaited.condition.into(),
            id: awaited.job.id,
            ..api::Dependency::default()
        });
        let mut call = draft.call.clone();
        call.after.extend(unresolved);
        wire::job_from(&Caller::admin(), &call)?;
        let snapshot = self.snapshot.then(|| snapshot::pack(&std::env::current_dir()?)).transpose()?;
        Ok(Draft { snapshot, ..draft })
    }
}

impl Draft {
    pub async fn submit(mut self, client: &Client) -> Result<api::Lease, Failure> {
        self.call.after.extend(client.dependencies(&self.after).await?);
        if let Some(archive) = &self.snapshot {
            self.call.snapshot = Some(client.upload_snapshot(archive).await?);
        }
        let note = |text| output::note(format!("gpulease: {text}"));
        Ok(match self.is_mail_optional {
            true => allocation::submit(client, self.call, note).await?,
            false => client.submit_job(self.call).await?,
        })
    }
}
