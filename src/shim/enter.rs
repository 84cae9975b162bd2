//! The step between a shim and a job's command: a process that joins the cgroup, takes on the
//! account, and becomes the command. Whatever the job names is opened only after that, with the
//! job's rights, and if that hangs, the shim does not.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout};
use serde::{Deserialize, Serialize};

use super::Variable;
use super::account::Account;
use super::fork::{close_others, fork};
use super::pinning::Pinning;
use super::record::{Blame, Ending};
use crate::process::children::Children;

/// The submitter's soft limits. Each is capped at this machine's hard limit.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ProcessLimits {
    pub stack_bytes: Option<u64>,
    pub core_bytes: Option<u64>,
    pub open_files: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// A command to run first, with the agent's rights. If that fails, the job's own command will say what it lacks.
    pub preparation: Option<Vec<String>>,
    /// These must exist for the account. Docker would make a missing one, as an empty directory of root's.
    pub mount_sources: Vec<PathBuf>,
    pub pinning: Option<Pinning>,
    pub process_limits: ProcessLimits,
    pub cgroups: Vec<PathBuf>,
    pub account: Account,
    pub has_terminal: bool,
    pub directory: PathBuf,
    /// The snapshot of which `directory` is to be a copy.
    pub archive: Option<PathBuf>,
    pub output: Option<PathBuf>,
    pub redirections: super::output_file::Redirections,
    /// The command gets its own process id as `SLURM_TASK_PID`.
    pub tells_pid: bool,
    pub umask: Option<u32>,
    /// Its `fork` fails while its account has this many processes and threads on the machine.
    pub account_processes: Option<u64>,
    pub command: Vec<String>,
    pub variables: Vec<Variable>,
    /// In place of running the command, it connects to this port for a stream.
    pub port: Option<u16>,
    /// The command is an SSH server, which makes terminals.
    pub is_sshd: bool,
    /// In place of running the command, it waits to be killed.
    pub is_placeholder: bool,
    /// Set for a task of a step.
    pub task: Option<super::steps::TaskSetup>,
}

/// The shim's end of the line to a process that is entering.
pub struct Line(pub(super) UnixStream);

impl Entry {
    pub(super) fn spawn(&self, children: &Children, stdio: [File; 3]) -> io::Result<(Pid, Line)> {
        self.spawn_with(children, stdio, None)
    }

    /// The process inherits `extra` too, under the number that it has here.
    pub(super) fn spawn_with(
        &self,
        children: &Children,
        [stdin, stdout, stderr]: [File; 3],
        extra: Option<UnixStream>,
    ) -> io::Result<(Pid, Line)> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let mut command = crate::config::own_program("enter");
        command.arg(theirs.as_raw_fd().to_string()).stdin(stdin).stdout(stdout).stderr(stderr);
        let pid = children.spawn(command, || {
            for end in extra.iter().chain([&theirs]) {
                fcntl(end, FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            Ok((theirs, extra))
        })?;
        let _killed_already = ours.write_all((serde_json::to_string(self)? + "\n").as_bytes());
        Ok((pid, Line(ours)))
    }

    /// The same, without loading this program again.
    ///
    /// # Safety
    ///
    /// As for [`fork`].
    pub(super) unsafe fn fork(
        &self,
        children: &Children,
        [stdin, stdout, stderr]: [File; 3],
    ) -> io::Result<(Pid, Line)> {
        let (ours, theirs) = UnixStream::pair()?;
        let life = || {
            let wired = dup2_stdin(&stdin).and(dup2_stdout(&stdout)).and(dup2_stderr(&stderr));
            // One that hangs must not keep the record locked, nor a job reach it through /proc/self/fd.
            let closed = wired.map_err(io::Error::from).and_then(|()| close_others(Some(theirs.as_raw_fd())));
            let Err(failure) = closed.map_err(Ending::node_fault).and_then(|()| self.enter(&theirs));
            tell(&theirs, &failure)
        };
        // SAFETY: by the caller's word.
        Ok((children.start(|| unsafe { fork(life) })?, Line(ours)))
    }

    fn enter(&self, line: &UnixStream) -> Result<Infallible, Ending> {
        let archive = self.archive.as_ref().map(File::open).transpose().map_err(Ending::node_fault)?;
        self.leave_the_shim().map_err(Ending::node_fault)?;
        self.umask.map(Mode::from_bits_truncate).map(umask);
        if let Some(port) = self.port {
            super::streams::port::connect_for_shim(port).map_err(|why| Ending::new(Blame::Job, why))?;
            std::process::exit(0);
        }
        let wrong = |what: &str, path: &dyn std::fmt::Display, error: io::Error| {
            let cause = error.to_string();
            Ending::new(
                Blame::Job,
                format!("{what} {path} cannot be used: {}", cause.split(" (os").next().unwrap_or_default()),
            )
        };
        if let Some(archive) = archive {
            let copy = self.directory.display();
            super::snapshot::make_copy(archive, &self.directory).map_err(|error| {
                let advice = "--chdir chooses another place";
                Ending::new(
                    Blame::Job,
                    format!("its snapshot cannot be unpacked in {copy}: {error}; {advice}"),
                )
            })?;
            say(&format!("the job runs in {copy}"));
            // The snapshot lacks a directory of logs that `.gitignore` names.
            if let Some(logs) =
                self.output.as_ref().filter(|path| path.is_relative()).and_then(|path| path.parent())
            {
                let _said_when_the_file_is_opened = fs::create_dir_all(self.directory.join(logs));
            }
        }
        if self.is_placeholder {
            // Steps wait for this, as they do for a command's line to close.
            let _the_shim_has_gone = line.shutdown(std::net::Shutdown::Both);
            return wait_to_be_killed().map_err(|error| Ending::node_fault(error.into()));
        }
        std::env::set_current_dir(&self.directory)
            .or_else(|error| {
                super::steps::TaskSetup::enter_fallback(self.task.as_ref(), &self.directory, error)
            })
            .map_err(|it| wrong("the directory", &self.directory.display(), it))?;
        for source in &self.mount_sources {
            fs::metadata(source).map_err(|error| wrong("the mount's source", &source.display(), error))?;
        }
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env_clear().envs(self.variables.iter().cloned());
        if self.tells_pid {
            command.env("SLURM_TASK_PID", std::process::id().to_string());
        }
        let redirected = self.redirections.apply(self.output.as_deref(), &mut command, line);
        redirected.map_err(|(what, path, error)| wrong(what, &path.display(), error))?;
        for (what, path) in [("the output goes", &self.output), ("errors go", &self.redirections.error)] {
            if let Some(path) = path {
                say(&format!("{what} to {}", self.directory.join(path).display()));
            }
        }
        if let Some(task) = &self.task {
            task.apply(&mut command).map_err(|(path, error)| wrong("the file", &path.display(), error))?;
        }
        self.process_limits.apply().map_err(|error| wrong("the limits", &"of its submitter", error))?;
        let error = command.exec();
        Err(match error.kind() {
            io::ErrorKind::NotFound => Ending {
                code: Some(127),
                ..Ending::new(Blame::Job, format!("the command {} was not found", self.command[0]))
            },
            _ => Ending { code: Some(126), ..wrong("the command", &self.command[0], error) },
        })
    }

    fn leave_the_shim(&self) -> io::Result<()> {
        if let Some([program, arguments @ ..]) = self.preparation.as_deref() {
            let mut command = Command::new(program);
            command.args(arguments).env("PATH", super::account::PATH);
            let _failed = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
        }
        for entrance in &self.cgroups {
            fs::write(entrance, "0").map_err(crate::config::files::at(entrance))?;
        }
        self.pinning.iter().for_each(Pinning::apply);
        nix::unistd::setsid()?;
        // SAFETY: neither call touches memory, and the default action runs no code of ours.
        unsafe {
            // What the agent was started to ignore, as under nohup, the job must not.
            (1..=64).for_each(|signal| _ = libc::signal(signal, libc::SIG_DFL));
            if self.has_terminal && libc::ioctl(0, libc::TIOCSCTTY, 0) != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        SigSet::empty().thread_set_mask()?;
        let _optional = nix::sys::prctl::set_thp_disable(false);
        // When the machine runs out of memory, jobs go before their agent.
        let _optional = fs::write("/proc/self/oom_score_adj", "500");
        if self.is_sshd {
            let _sshd_will_say = super::streams::ssh::provide_terminals();
        }
        self.account.assume()?;
        if let Some(most) = self.account_processes {
            let (soft, hard) = getrlimit(Resource::RLIMIT_NPROC)?;
            setrlimit(Resource::RLIMIT_NPROC, soft.min(most), hard.min(most))?;
        }
        Ok(())
    }
}

/// No signal of the job's ends it. It has none of the job's variables to be found by, so it dies with its shim.
fn wait_to_be_killed() -> nix::Result<Infallible> {
    SigSet::all().thread_block()?;
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
    nix::sys::prctl::set_name(c"gpulease-held")?;
    loop {
        nix::unistd::pause();
    }
}

impl ProcessLimits {
    fn apply(self) -> io::Result<()> {
        let all = [
            (Resource::RLIMIT_STACK, self.stack_bytes),
            (Resource::RLIMIT_CORE, self.core_bytes),
            (Resource::RLIMIT_NOFILE, self.open_files),
        ];
        for (resource, soft) in all.into_iter().filter_map(|(resource, soft)| Some((resource, soft?))) {
            let (_, hard) = getrlimit(resource)?;
            setrlimit(resource, soft.min(hard), hard)?;
        }
        Ok(())
    }
}

impl Line {
    /// Why the process, which has exited, never became the command.
    pub(super) fn failure(&self) -> Option<Ending> {
        let mut text = Vec::new();
        self.0.set_nonblocking(true).ok()?;
        let _all_that_there_is = (&self.0).take(4_096).read_to_end(&mut text);
        serde_json::from_slice(&text).ok()
    }
}

/// The life of `gpulease enter FD`, which returns only if it fails.
pub fn main(descriptor: &str) -> io::Result<()> {
    let descriptor =
        descriptor.parse().ok().filter(|&number| number > 2).ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: the shim has left this descriptor open for us, and nothing else here uses it.
    let line = unsafe { UnixStream::from_raw_fd(descriptor) };
    fcntl(&line, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    let mut text = String::new();
    BufReader::new(&line).read_line(&mut text)?;
    let Err(failure) = serde_json::from_str::<Entry>(&text)?.enter(&line);
    std::process::exit(tell(&line, &failure).into())
}

/// Returns the code to exit with.
fn tell(mut line: &UnixStream, failure: &Ending) -> u8 {
    let _the_shim_has_gone = line.write_all(&serde_json::to_vec(failure).unwrap_or_default());
    failure.code.unwrap_or(1)
}

/// In one write, so that the job's own output cannot come in the middle of the line.
fn say(text: &str) {
    let _unread = io::stderr().write_all(format!("gpulease: {text}\n").as_bytes());
}
