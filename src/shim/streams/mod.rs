//! The job's end of a stream: a connection to one of its ports, or a new process in it.
//!
//! The shim opens it and hands the descriptors to the agent, which moves the data. The connection on which the order
//! came stays open as the stream's lifeline. The shim sends on it a [`Reply`] with the process's exit code, or with
//! why the stream must end. The agent sends one byte when the input has come to its end. When the agent closes the
//! lifeline, the process is hung up.

pub mod port;
pub(super) mod ssh;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::libc;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::enter::{Entry, Line};
use super::orders::Running;
use super::process::pipe;
use super::watch::LOOK;
use super::{Reply, lock, start};
use crate::process::children::Exit;
use crate::process::descriptors;
use crate::process::tree::{self, Tree};

/// Streams to processes that one attempt may have at once on a node.
const PROCESSES: usize = 32;
/// A process that has not ended this long after its SIGHUP is killed.
const HANG_UP_GRACE: Duration = Duration::from_secs(5);
pub const ENDED: &str = "the job has ended";
pub const FROZEN: &str = "the job is frozen until its node has heard from the cluster";

#[derive(Serialize, Deserialize)]
pub enum Target {
    Port(u16),
    Command(Vec<String>),
    Ssh { host_key: String, authorized_key: String },
}

/// The streams that are open.
#[derive(Default)]
pub struct Streams(Mutex<Table>);

#[derive(Default)]
struct Table {
    opened: u64,
    lifelines: BTreeMap<u64, UnixStream>,
    /// Until each has exited, which may be after its stream has ended.
    processes: Vec<Pid>,
}

fn tell(mut lifeline: &UnixStream, reply: &Reply) {
    let _gone = lifeline.write_all((serde_json::to_string(reply).unwrap_or_default() + "\n").as_bytes());
}

fn problem(why: &str) -> Reply {
    Reply { problem: Some(why.into()), is_over: true, ..Reply::default() }
}

impl Streams {
    pub fn end_all(&self, why: &str) {
        lock(&self.0).lifelines.values().for_each(|lifeline| tell(lifeline, &problem(why)));
    }

    /// Sends SIGHUP to the streams' processes, and to all below them.
    pub fn hang_up_processes(&self) {
        self.all_processes().into_iter().for_each(|pid| tree::signal(pid, libc::SIGHUP));
    }

    /// The sessions of the streams' processes and of all below them. An SSH server makes one for each command.
    pub fn sessions(&self) -> Vec<i32> {
        self.all_processes().into_iter().filter_map(tree::stat).map(|stat| stat.session).collect()
    }

    fn all_processes(&self) -> Vec<Pid> {
        let processes = lock(&self.0).processes.clone();
        if processes.is_empty() {
            return Vec::new();
        }
        let tree = Tree::read();
        processes.iter().flat_map(|&pid| tree.below(pid).into_iter().chain([pid])).collect()
    }
}

/// What has been opened for a stream.
struct Opened {
    /// A socket, or a process's stdin, stdout and stderr.
    descriptors: Vec<OwnedFd>,
    process: Option<(Pid, Line)>,
    _files: Option<ssh::Files>,
}

impl Running {
    /// Returns when the stream has ended, and its process with it.
    pub(super) fn serve_stream(self: &Arc<Self>, target: Target, lifeline: &UnixStream) {
        let refuse = |why: &str| {
            let _gone = descriptors::send(lifeline, &[]);
            tell(lifeline, &problem(why));
        };
        let Opened { mut descriptors, process, _files } = match self.open(target) {
            Ok(opened) => opened,
            Err(why) => return refuse(&why),
        };
        let number = match self.hand_over(&descriptors, lifeline) {
            Ok(number) => Some(number),
            Err(why) => {
                refuse(&why);
                None
            }
        };
        // The shim keeps a process's pipes open too. Otherwise an SSH server whose stream is cut off would exit at
        // once, and leave its commands running where `hang_up` cannot find them.
        let await_close = |descriptors: &mut Vec<OwnedFd>| {
            if let Some(number) = number {
                if (&*lifeline).read_exact(&mut [0]).is_ok() {
                    descriptors.remove(0);
                }
                let _closed = io::copy(&mut &*lifeline, &mut io::sink());
                lock(&self.streams.0).lifelines.remove(&number);
            }
        };
        let Some((pid, line)) = process else { return await_close(&mut descriptors) };
        std::thread::scope(|scope| {
            let waiter =
                std::thread::Builder::new().spawn_scoped(scope, || self.report_exit(pid, &line, lifeline));
            if waiter.is_err() {
                tree::signal(pid, libc::SIGKILL);
                self.report_exit(pid, &line, lifeline);
            }
            await_close(&mut descriptors);
            self.hang_up(pid, descriptors);
        });
    }

    /// Runs `step` unless the job is frozen or being ended, and keeps it from becoming so meanwhile.
    pub(super) fn while_running<T>(&self, step: impl FnOnce() -> io::Result<T>) -> Result<T, String> {
        match lock(&self.execs).as_ref() {
            None => Err(ENDED.into()),
            Some(_) if self.is_frozen.load(SeqCst) => Err(FROZEN.into()),
            Some(_) => step().map_err(|error| error.to_string()),
        }
    }

    fn open(&self, target: Target) -> Result<Opened, String> {
        let (entry, files) = match target {
            Target::Port(port) => {
                return Ok(Opened { descriptors: vec![self.connect(port)?], process: None, _files: None });
            }
            Target::Command(command) => {
                (start::entry(&self.plan, &self.account, command, false, true)?, None)
            }
            Target::Ssh { host_key, authorized_key } => {
                let (entry, files) = ssh::prepare(&self.plan, &self.account, &host_key, &authorized_key)?;
                (entry, Some(files))
            }
        };
        let (descriptors, process) = self.while_running(|| self.spawn_on_pipes(&entry))?;
        Ok(Opened { descriptors, process: Some(process), _files: files })
    }

    fn spawn_on_pipes(&self, entry: &Entry) -> io::Result<(Vec<OwnedFd>, (Pid, Line))> {
        if lock(&self.streams.0).processes.len() >= PROCESSES {
            let limit =
                format!("the job has {PROCESSES} ssh connections and commands open, which is the limit");
            return Err(io::Error::other(limit));
        }
        let (stdin, stdout, stderr) = (pipe()?, pipe()?, pipe()?);
        let theirs = [stdin.0, stdout.1, stderr.1];
        // So that the process can open /dev/stdout.
        theirs.iter().try_for_each(|end| std::os::unix::fs::fchown(end, Some(self.account.uid), None))?;
        let (pid, line) = entry.spawn(&self.children, theirs)?;
        lock(&self.streams.0).processes.push(pid);
        Ok((vec![stdin.1.into(), stdout.0.into(), stderr.0.into()], (pid, line)))
    }

    /// Returns the number of the stream.
    fn hand_over(&self, ends: &[OwnedFd], lifeline: &UnixStream) -> Result<u64, String> {
        self.while_running(|| {
            let (kept, mut table) = (lifeline.try_clone()?, lock(&self.streams.0));
            descriptors::send(lifeline, ends)?;
            table.opened += 1;
            let number = table.opened;
            table.lifelines.insert(number, kept);
            Ok(number)
        })
    }

    fn report_exit(&self, pid: Pid, line: &Line, lifeline: &UnixStream) {
        let cgroup = &self.plan.footprint.cgroup;
        let earlier_kills = cgroup.oom_kills();
        let code = self.children.take_exit(pid, Duration::MAX).map_or(1, Exit::code);
        let was_killed = code == Exit::Signal(libc::SIGKILL).code();
        self.exec_oom_kills.fetch_add((was_killed && cgroup.oom_kills() > earlier_kills).into(), SeqCst);
        lock(&self.streams.0).processes.retain(|&other| other != pid);
        let problem = line.failure().and_then(|failure| failure.message);
        tell(lifeline, &Reply { code: Some(code), problem, is_over: true, ..Reply::default() });
    }

    /// What has detached itself, as with `tmux`, is no longer below the process, and runs until the job ends.
    fn hang_up(&self, pid: Pid, mut pipes: Vec<OwnedFd>) {
        let is_running = || lock(&self.streams.0).processes.contains(&pid);
        for signal in [libc::SIGHUP, libc::SIGKILL] {
            // When a parent dies, the kernel may continue its stopped children.
            while self.is_frozen.load(SeqCst) && is_running() {
                std::thread::sleep(LOOK.into());
            }
            if is_running() {
                Tree::read().below(pid).into_iter().chain([pid]).for_each(|each| tree::signal(each, signal));
            }
            pipes.clear();
            let signalled = Instant::now();
            while is_running() && signalled.elapsed() < HANG_UP_GRACE {
                std::thread::sleep(LOOK.into());
            }
        }
    }
}
