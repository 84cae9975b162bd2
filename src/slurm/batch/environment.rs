//! What a job takes over from its submitter: `--export`, `--export-file`, `--get-user-env` and `--propagate`.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, Uid, User};

use crate::model::limits::ENVIRONMENT_BYTES;
use crate::process::inherited;
use crate::slurm::options::{Options, Rejection};
use crate::wire::api;

/// How long the login shell may take. Slurm then goes on without its variables.
const LOGIN_PATIENCE: Duration = Duration::from_secs(20);
/// A profile may print anything before this.
const LOGIN_MARK: &str = "gpulease-variables";
/// Other jobs do not inherit these, since their agent or their machine sets them. Under Slurm they are the user's
/// own, and may mean anything: `RANK=16` is as likely the rank of an adapter, and `TEMP=0.7` a temperature.
const USERS_OWN: &str = "MASTER_ADDR MASTER_PORT WORLD_SIZE RANK LOCAL_RANK NODE_RANK LOCAL_WORLD_SIZE \
    JAX_COORDINATOR_ADDRESS JAX_NUM_PROCESSES JAX_PROCESS_ID HOST TEMP TMP";

/// Whether `--export=ALL` takes a variable that is not Slurm's own to another machine.
pub fn is_exported(name: &str) -> bool {
    inherited::is_passed_on(name) || name.starts_with("PET_") || USERS_OWN.split(' ').any(|own| own == name)
}

/// The items of an `--export` list. A comma between quotes ends none, and as in Slurm the quotes stay.
pub fn export_items(list: &str) -> Vec<&str> {
    let mut quote = None;
    let items = list.split(|c: char| {
        match quote {
            Some(open) if c == open => quote = None,
            None if c == '"' || c == '\'' => quote = Some(c),
            _ => {}
        }
        c == ',' && quote.is_none()
    });
    items.filter(|item| !item.is_empty()).collect()
}

/// The variables of a new login of this account, which has what the user's profile sets.
fn of_login() -> Option<Vec<String>> {
    let user = User::from_uid(Uid::current()).ok()??;
    let mut shell = Command::new(&user.shell);
    shell.arg0(format!("-{}", user.shell.file_name()?.display()));
    shell.args(["-c", &format!("echo {LOGIN_MARK}; /usr/bin/env -0")]).env_clear();
    shell.env("HOME", &user.dir).env("SHELL", &user.shell).env("USER", &user.name).env("LOGNAME", &user.name);
    shell.env("PATH", "/usr/local/bin:/usr/bin:/bin").process_group(0);
    let mut shell = shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let (stdout, (sender, printed)) = (shell.stdout.take()?, std::sync::mpsc::channel());
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let _all_that_there_is = stdout.take(ENVIRONMENT_BYTES as u64).read_to_end(&mut bytes);
        sender.send(bytes)
    });
    let printed = printed.recv_timeout(LOGIN_PATIENCE);
    if printed.is_err() {
        let _gone_already = killpg(Pid::from_raw(shell.id() as i32), Signal::SIGKILL);
    }
    let _reaped = shell.kill().and_then(|()| shell.wait());
    let printed = String::from_utf8_lossy(&printed.ok()?).into_owned();
    let variables = printed.split_once(&format!("{LOGIN_MARK}\n"))?.1.split('\0');
    let is_wanted =
        |variable: &&str| variable.split_once('=').is_some_and(|(name, _)| inherited::is_passed_on(name));
    Some(variables.filter(is_wanted).map(Into::into).collect())
}

/// `--export-file` names a file or a descriptor, in which each variable ends with a NUL.
fn of_file(options: &Options, name: &str) -> Result<Vec<String>, Rejection> {
    let path = if name.parse::<u32>().is_ok() { format!("/dev/fd/{name}") } else { name.into() };
    let mut text = String::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(2 * ENVIRONMENT_BYTES as u64).read_to_string(&mut text));
    read.map_err(|error| {
        Rejection::new(options.about(&["export-file"], format!("this cannot be read: {error}")))
    })?;
    Ok(text.split('\0').filter(|variable| variable.contains('=')).map(Into::into).collect())
}

/// Each as NAME=VALUE. A later one wins over an earlier one.
pub fn exported(options: &Options) -> Result<Vec<String>, Rejection> {
    if let Some(name) = options.text("export-file") {
        return of_file(options, name);
    }
    let items = export_items(options.text("export").unwrap_or("ALL"));
    let has = |word: &str| items.iter().any(|item| item.eq_ignore_ascii_case(word));
    let takes_login = options.has("get-user-env") || !(has("ALL") || has("NIL"));
    let mut variables = takes_login.then(of_login).flatten().unwrap_or_default();
    // Inside a job, Slurm's variables describe that job, and would mislead the new one.
    let is_in_job = std::env::var_os("SLURM_JOB_ID").is_some();
    let is_slurms = |name: &str| name.starts_with("SLURM_") && !is_in_job;
    variables.extend(inherited::variables_where(|name| match has("ALL") {
        true => is_exported(name) || is_slurms(name),
        false => is_slurms(name) || items.contains(&name),
    }));
    variables.extend(
        items.iter().filter(|item| item.find('=').is_some_and(|at| at > 0)).map(|item| item.to_string()),
    );
    Ok(variables)
}

/// Those that Slurm gives the script as the one task of its own step.
pub(super) fn of_batch_step(options: &Options, truncates: bool) -> Vec<String> {
    let always =
        ["ENVIRONMENT=BATCH", "SLURM_NODEID=0", "SLURM_PROCID=0", "SLURM_LOCALID=0", "SLURM_GTIDS=0"];
    let optional = [
        options.text("export").map(|list| format!("SLURM_EXPORT_ENV={list}")),
        options.has("open-mode").then(|| format!("SLURM_OPEN_MODE={}", if truncates { 't' } else { 'a' })),
    ];
    always.into_iter().map(Into::into).chain(optional.into_iter().flatten()).collect()
}

pub fn limits(options: &Options) -> api::ProcessLimits {
    let listed = options.text("propagate").unwrap_or("ALL").to_uppercase();
    let has = |name: &str| listed.split(',').any(|item| item == "ALL" || item == name);
    let all = inherited::limits();
    api::ProcessLimits {
        stack_bytes: all.stack_bytes.filter(|_| has("STACK")),
        core_bytes: all.core_bytes.filter(|_| has("CORE")),
        open_files: all.open_files.filter(|_| has("NOFILE")),
    }
}

#[test]
fn a_users_own_variables_are_exported_and_those_of_the_login_session_are_not() {
    assert!(["RANK", "TEMP", "JAX_COORDINATOR_ADDRESS", "PET_NNODES", "LR"].into_iter().all(is_exported));
    assert!(!["SSH_AUTH_SOCK", "GPULEASE_JOB_CONFIG"].into_iter().any(is_exported));
}
