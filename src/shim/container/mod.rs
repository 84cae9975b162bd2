//! Runs a job's command through Docker, Podman or Apptainer.
//!
//! The runtime's own command runs as the job's account, so a job can do nothing through it that the
//! account could not do by itself. [`command`] builds that command, and [`files`] makes what it needs.
//!
//! Apptainer and Podman start the container themselves, so it stays in the job's cgroup. Docker's daemon gives each
//! container a cgroup of its own, so that container gets the job's limits as flags, and is found by its id.

mod command;
mod files;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::libc;
use nix::unistd::{Pid, Uid};
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::enter::Entry;
use super::{Footprint, Variable};
use crate::process::children::{Children, Exit};
use crate::process::signal_targets::SignalTargets;
use crate::process::systemd;
use crate::process::tree::{self, Tree};

pub(super) use files::await_pull;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Runtime {
    Docker,
    Podman,
    Apptainer,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Container {
    pub runtime: Runtime,
    pub program: PathBuf,
    pub name: String,
    pub run_as: String,
    /// The admin's settings for the runtime, such as DOCKER_HOST.
    pub settings: Vec<Variable>,
    /// Only needed to start it, and so not recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contents: Option<Contents>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub image: String,
    pub nvidia_uuids: Vec<String>,
    pub has_amd_gpus: bool,
    /// The files of its GPUs, their drivers and the InfiniBand adapters.
    pub devices: Vec<PathBuf>,
    /// The agent's, then the job's own. Of two with one target, the later counts.
    pub mounts: Vec<Mount>,
    pub login: Option<RegistryLogin>,
    /// `nvidia-ctk`, which describes the GPUs to Podman.
    pub cdi_generator: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegistryLogin {
    pub registry: String,
    /// USER:PASSWORD in Base64.
    pub auth: String,
}

impl Runtime {
    pub fn name(self) -> &'static str {
        match self {
            Runtime::Docker => "docker",
            Runtime::Podman => "podman",
            Runtime::Apptainer => "apptainer",
        }
    }
}

/// Where the runtime notes that it has made the container, in a directory that the account owns.
pub(super) fn id_file(footprint: &Footprint) -> PathBuf {
    footprint.files.join("runtime/id")
}

fn runtime_dir(account: &Account) -> PathBuf {
    format!("/run/user/{}", account.uid).into()
}

fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(Into::into).into()
}

impl Container {
    /// Whether the runtime keeps it under a name, apart from the command that has started it.
    pub fn is_apart(&self) -> bool {
        self.runtime != Runtime::Apptainer
    }

    fn is_local_podman(&self) -> bool {
        self.runtime == Runtime::Podman && self.settings.iter().all(|(name, _)| name != "CONTAINER_HOST")
    }

    /// As root, Podman makes a cgroup of its own unless it has crun.
    pub(super) fn is_in_job_cgroup(&self, account: &Account) -> bool {
        let has_crun = || which::which_in("crun", Some(super::account::PATH), "/").is_ok();
        !self.is_apart() || (self.is_local_podman() && (account.uid != 0 || has_crun()))
    }

    /// Podman keeps a container's state in its user's runtime directory, which logind deletes at a logout
    /// unless the user lingers. This must be called before the shim starts a thread that collects its children.
    pub(super) fn keep_runtime_dir(&self, account: &Account) {
        let is_kept = Path::new("/var/lib/systemd/linger").join(&account.name).exists()
            && runtime_dir(account).is_dir();
        if self.is_local_podman()
            && account.uid != 0
            && Uid::effective().is_root()
            && systemd::is_running()
            && !is_kept
        {
            systemd::enable_linger(&account.name, account.uid);
        }
    }

    /// `arguments` start with the runtime's subcommand.
    fn entry(&self, account: &Account, mut arguments: Vec<String>) -> Entry {
        let mut variables = account.variables();
        let dir = Some(runtime_dir(account)).filter(|dir| dir.is_dir());
        variables.extend(dir.map(|dir| ("XDG_RUNTIME_DIR".into(), dir.to_string_lossy().into())));
        variables.extend(self.settings.iter().cloned());
        if self.is_local_podman() && self.is_in_job_cgroup(account) {
            // Otherwise Podman moves into the account's systemd session, which has none of the job's limits.
            // It warns when it cannot move its pause process there, which would pass for the cause of a failure.
            arguments.splice(1..1, words(["--cgroup-manager=cgroupfs", "--log-level=error"]));
        }
        Entry {
            preparation: None,
            mount_sources: Vec::new(),
            pinning: None,
            process_limits: Default::default(),
            cgroups: Vec::new(),
            account: account.clone(),
            has_terminal: false,
            directory: "/".into(),
            output: None,
            redirections: Default::default(),
            tells_pid: false,
            archive: None,
            umask: None,
            account_processes: None,
            command: [vec![self.program.to_string_lossy().into()], arguments].concat(),
            variables,
            port: None,
            is_sshd: false,
            task: None,
            is_placeholder: false,
        }
    }

    /// Whether the runtime's exit means that the command never ran.
    pub(super) fn did_not_start(&self, exit: Exit, stderr: &str) -> bool {
        match (self.is_apart(), exit) {
            (true, Exit::Code(125)) => true,
            (true, Exit::Code(126 | 127)) => stderr.contains("OCI"),
            (false, Exit::Code(255)) => stderr.contains("FATAL"),
            _ => false,
        }
    }

    /// Whether the runtime succeeded, and what it printed.
    fn ask(&self, children: &Children, account: &Account, arguments: Vec<String>) -> Option<(bool, String)> {
        let (reader, writer) = super::process::pipe().ok()?;
        let stdio = [File::open("/dev/null").ok()?, writer.try_clone().ok()?, writer];
        let (pid, _line) = self.entry(account, arguments).spawn(children, stdio).ok()?;
        let Some(exit) = children.take_exit(pid, ANSWER_TIMEOUT) else {
            tree::signal(pid, libc::SIGKILL);
            return None;
        };
        nix::fcntl::fcntl(&reader, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).ok()?;
        let mut text = Vec::new();
        let _all_that_there_is = reader.take(8_192).read_to_end(&mut text);
        Some((exit == Exit::Code(0), String::from_utf8_lossy(&text).into()))
    }

    /// Returns whether the container was there to get it.
    ///
    /// A container ends with its first process. So a shell that would die of the signal is left out,
    /// and lives until the child that it waits for has saved its work.
    pub(super) fn signal(
        &self,
        children: &Children,
        account: &Account,
        number: i32,
        is_notice: bool,
    ) -> bool {
        let answer = self.ask(children, account, words(["inspect", "--format={{.State.Pid}}", &self.name]));
        let pid = answer.filter(|it| it.0).and_then(|(_, text)| text.lines().last()?.trim().parse().ok());
        let Some(first) = pid.filter(|&pid| pid > 1).map(Pid::from_raw) else { return false };
        let tree = Tree::read();
        // The runtime ran as the account, so what it said gives no right to others' processes.
        let is_theirs = |pid: &Pid| account.uid == 0 || tree::user(*pid) == Some(account.uid);
        let all = [first].into_iter().chain(tree.below(first)).filter(is_theirs).collect();
        for pid in if is_notice { SignalTargets::of(&all, &tree, number).first } else { all } {
            match (tree::catches(pid, number), tree.has_children(pid)) {
                (false, true) if number != libc::SIGKILL => {}
                // The first process is spared what would end any other.
                (false, _) if pid == first && !tree::ignores(pid, number) => tree::signal(pid, libc::SIGKILL),
                _ => tree::signal(pid, number),
            }
        }
        true
    }

    /// Whether the kernel has killed one of its processes for want of memory.
    pub(super) fn has_run_out_of_memory(&self, children: &Children, account: &Account) -> bool {
        let answer =
            self.ask(children, account, words(["inspect", "--format={{.State.OOMKilled}}", &self.name]));
        answer.is_some_and(|(is_done, text)| is_done && text.lines().last() == Some("true"))
    }

    /// Whether the container is known to be gone.
    pub(super) fn remove(&self, children: &Children) -> bool {
        let Ok(Some(account)) = Account::find(&self.run_as) else { return false };
        let answer = self.ask(children, &account, words(["rm", "--force", &self.name, "--volumes"]));
        answer.is_some_and(|(is_done, text)| is_done || text.to_lowercase().contains("no such container"))
    }
}
