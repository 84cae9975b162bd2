//! Sets up what a job needs, and says how its commands are to be entered.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use super::account::Account;
use super::enter::Entry;
use super::{CHECKPOINT_FILE, NOTICE_FILE, Plan, Variable};
use crate::config::files::{self, at};

const CONFIG_FILE: &str = "client.toml";
const SLURM_DIR: &str = "gpulease-slurm-links";
const SLURM_COMMANDS: [&str; 12] = [
    "sacct", "sacctmgr", "salloc", "sbatch", "sbcast", "scancel", "scontrol", "sinfo", "squeue", "srun",
    "sshare", "sstat",
];
/// Keeps a container alive for steps, whatever signal the job gets.
const HOLD_CONTAINER: &str =
    "trap : HUP INT QUIT TERM USR1 USR2 ALRM XCPU; while :; do sleep 86400 & wait; done";

fn link_slurm_commands(dir: &Path) -> io::Result<()> {
    let program = crate::config::own_path()?;
    fs::create_dir(dir)?;
    fs::set_permissions(dir, fs::Permissions::from_mode(0o755))?;
    SLURM_COMMANDS.iter().try_for_each(|name| std::os::unix::fs::symlink(&program, dir.join(name)))
}

/// Puts this attempt's links first, if it has any. Those that another job or node has left on the path are not for it.
fn set_slurm_links_on_path(variables: &mut BTreeMap<String, String>, plan: &Plan) {
    if let Some(path) = variables.get_mut("PATH") {
        let own = plan
            .has_slurm_commands
            .then(|| plan.footprint.files.join(SLURM_DIR).to_string_lossy().into_owned());
        let others = path.split(':').filter(|dir| !Path::new(dir).ends_with(SLURM_DIR));
        *path = own.as_deref().into_iter().chain(others).collect::<Vec<_>>().join(":");
    }
}

/// Whether these words of a `#!` line start a login shell, such as `/bin/bash -l`.
fn is_login_shell(words: &[String]) -> bool {
    let [shell, flags] = words else { return false };
    ["bash", "dash", "ksh", "sh", "zsh"].iter().any(|name| Path::new(shell).ends_with(name))
        && (flags == "--login" || (flags.starts_with('-') && !flags.starts_with("--") && flags.contains('l')))
}

/// Makes the job's cgroup and files. Their directory stays the shim's, so the job can put no link in it.
/// Returns the lock on the scratch directory.
pub fn prepare(plan: &Plan, account: &Account) -> io::Result<Option<fs::File>> {
    let dir = &plan.footprint.files;
    fs::DirBuilder::new().mode(0o700).create(dir).map_err(at(dir))?;
    let give = |name: &str, bytes: &[u8]| {
        let mut file = files::private().create_new(true).open(dir.join(name))?;
        std::os::unix::fs::fchown(&file, Some(account.uid), None)?;
        file.write_all(bytes)
    };
    give(CHECKPOINT_FILE, &[]).map_err(at(dir))?;
    give(CONFIG_FILE, plan.client_config.as_bytes()).map_err(at(dir))?;
    if plan.has_slurm_commands {
        link_slurm_commands(&dir.join(SLURM_DIR)).map_err(at(dir))?;
    }
    if !plan.script.is_empty() {
        give("script", &plan.script).map_err(at(dir))?;
    }
    let lock = plan.footprint.scratch.as_ref().map(|scratch| scratch.create(account)).transpose()?;
    if let Some(container) = &plan.footprint.container {
        container.prepare(plan, account)?;
    }
    fs::set_permissions(dir, fs::Permissions::from_mode(0o711))?;
    plan.footprint.cgroup.create(&plan.limits)?;
    plan.pinning.iter().try_for_each(|pinning| plan.footprint.cgroup.confine(&pinning.cores))?;
    Ok(lock)
}

/// A command that reads the job's config meanwhile gets the old one or the new one, whole.
pub fn replace_config(dir: &Path, account: &Account, text: &str) -> io::Result<()> {
    let draft = dir.join("client.new");
    let _absent = fs::remove_file(&draft);
    let mut file = files::private().create_new(true).open(&draft)?;
    std::os::unix::fs::fchown(&file, Some(account.uid), None)?;
    file.write_all(text.as_bytes())?;
    fs::rename(draft, dir.join(CONFIG_FILE))
}

/// Makes the notice file appear, whole, with the deadline in Unix seconds.
pub fn write_notice(dir: &Path, grace: std::time::Duration) -> io::Result<()> {
    let (draft, deadline) =
        (dir.join("notice.new"), std::time::UNIX_EPOCH.elapsed().unwrap_or_default() + grace);
    fs::write(&draft, format!("{}\n", deadline.as_secs()))?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o644))?;
    fs::rename(draft, dir.join(NOTICE_FILE))
}

/// The job's own command. A script is given to its interpreter, since its disk may allow no programs.
pub fn own_command(plan: &Plan) -> Vec<String> {
    if plan.is_held_only && plan.footprint.container.is_some() {
        return ["sh", "-c", HOLD_CONTAINER].map(Into::into).into();
    }
    if plan.script.is_empty() {
        return plan.command.clone();
    }
    let script = String::from_utf8_lossy(&plan.script);
    let first_line = script.lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim);
    let interpreter = first_line.filter(|line| !line.is_empty()).unwrap_or("/bin/sh");
    let path = plan.footprint.files.join("script").to_string_lossy().into_owned();
    let mut words: Vec<String> = interpreter.splitn(2, [' ', '\t']).map(|word| word.trim().into()).collect();
    // The system's profile may set the path afresh, so the links are put back before the script is read.
    if plan.has_slurm_commands && is_login_shell(&words) {
        words.extend(["-c".into(), format!(r#"PATH="${{0%/*}}/{SLURM_DIR}:$PATH"; . "$0""#)]);
    }
    words.into_iter().chain([path]).chain(plan.command.iter().skip(1).cloned()).collect()
}

pub fn entry(
    plan: &Plan,
    account: &Account,
    command: Vec<String>,
    has_terminal: bool,
    is_exec: bool,
) -> Result<Entry, String> {
    let entry = outside_container(plan, account, &plan.variables, command, has_terminal, is_exec);
    match &plan.footprint.container {
        Some(container) => container.wrap(plan, entry, has_terminal, is_exec),
        None => Ok(entry),
    }
}

/// The entry as it would be without a container, with `given` in place of the plan's variables.
pub fn outside_container(
    plan: &Plan,
    account: &Account,
    given: &[Variable],
    command: Vec<String>,
    has_terminal: bool,
    is_exec: bool,
) -> Entry {
    let (footprint, container) = (&plan.footprint, plan.footprint.container.as_ref());
    let directory = plan
        .directory
        .clone()
        .unwrap_or_else(|| if account.home.is_dir() { account.home.clone() } else { "/".into() });
    let mut variables =
        container.map_or_else(|| account.variables(), |container| container.identity(plan, account));
    // What the submitter's shell says of who they are is no use to another account.
    let user = given.iter().find(|(name, _)| name == "USER");
    let is_another = user.is_some_and(|(_, user)| *user != account.name);
    let mut personal =
        if is_another { vec!["HOME", "USER", "LOGNAME", "XDG_RUNTIME_DIR"] } else { Vec::new() };
    // Only the first of each: one that was given on purpose comes later.
    let mut is_personal = |name: &str| personal.extract_if(.., |it| *it == name).count() > 0;
    variables.extend(given.iter().filter(|(name, _)| !is_personal(name)).cloned());
    variables.extend(plan.directory.as_ref().map(|path| ("PWD".into(), path.to_string_lossy().into())));
    let checkpoints = footprint.files.join(CHECKPOINT_FILE).to_string_lossy().into();
    variables.extend([footprint.mark(), ("GPULEASE_CHECKPOINT_FILE".into(), checkpoints)]);
    variables
        .push(("GPULEASE_PROGRESS_FILE".into(), super::progress::path_for(plan).to_string_lossy().into()));
    let config = footprint.files.join(CONFIG_FILE).to_string_lossy().into();
    variables.push((crate::config::JOB_CONFIG_VARIABLE.into(), config));
    let mut variables: BTreeMap<_, _> = variables.into_iter().collect();
    set_slurm_links_on_path(&mut variables, plan);
    Entry {
        task: None,
        is_placeholder: plan.is_held_only && !is_exec && container.is_none(),
        preparation: None,
        mount_sources: Vec::new(),
        pinning: plan.pinning.clone(),
        process_limits: plan.process_limits,
        cgroups: footprint.cgroup.entrances(),
        account: account.clone(),
        has_terminal,
        directory,
        umask: plan.umask,
        account_processes: Some(plan.account_processes),
        output: plan.output.clone().filter(|_| !is_exec && !plan.is_held_only),
        redirections: if is_exec || plan.is_held_only {
            Default::default()
        } else {
            plan.redirections.clone()
        },
        tells_pid: plan.has_slurm_commands,
        archive: plan.snapshot.as_ref().filter(|_| !is_exec).map(|snapshot| snapshot.archive.clone()),
        command,
        port: None,
        is_sshd: false,
        variables: variables.into_iter().collect(),
    }
}
