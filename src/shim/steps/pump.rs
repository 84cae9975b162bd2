//! The thread of one node's part of a step. It starts the tasks, moves their output and input, and ends what they leave.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::part::{Inlet, Part};
use super::task;
use crate::process::children::Exit;
use crate::process::tree::{self, Tree};
use crate::shim::enter::Line;
use crate::shim::log::FRAME_BYTES;
use crate::shim::orders::Running;
use crate::shim::process::{open_terminal, pipe, resize};
use crate::shim::watch::LOOK;
use crate::wire::api::step_event::Kind;
use crate::wire::api::{StepEvent, StepStart, StepTask, TaskExit};

/// More than a pipe holds. What comes after so many reads, once a task has gone, is from another process.
const LAST_READS: usize = 64;
/// How long the tasks of a node wait for the first of them to empty a file that they share.
const OPENING_MS: u16 = 30_000;
const WAITER_STACK_BYTES: usize = 128 << 10;

struct Source {
    task: u32,
    kind: fn(Vec<u8>) -> Kind,
    file: Arc<File>,
}

struct Pump {
    job: Arc<Running>,
    part: Arc<Part>,
    sources: Vec<Source>,
    /// By their places among the node's tasks, with their ranks.
    running: BTreeMap<usize, (u32, Line)>,
    buffer: Vec<u8>,
}

fn nonblocking(file: impl Into<OwnedFd>) -> io::Result<File> {
    let file = File::from(file.into());
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(file)
}

pub fn start(job: Arc<Running>, key: u64, start: StepStart) -> io::Result<Arc<Part>> {
    let (wakings, waker) = pipe()?;
    let (wakings, part) = (nonblocking(wakings)?, Arc::new(Part::new(key, &start, nonblocking(waker)?)));
    let mut pump = Pump {
        job,
        part: part.clone(),
        sources: Vec::new(),
        running: BTreeMap::new(),
        buffer: vec![0; FRAME_BYTES],
    };
    std::thread::Builder::new().spawn(move || {
        pump.start_tasks(&start);
        while !pump.running.is_empty() {
            pump.turn(&wakings);
        }
        pump.finish();
    })?;
    Ok(part)
}

impl Pump {
    /// This node may still be unpacking the job's snapshot or pulling its image, while another runs the job's command.
    fn await_job(&self) {
        let (job, footprint) = (&self.job, &self.job.plan.footprint);
        let is_ready = || {
            poll(&mut [PollFd::new(job.own.line.0.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(0)
                && !footprint.is_pulling()
                && !(footprint.is_apart() && footprint.in_container(&Tree::read()).is_empty())
        };
        while !is_ready()
            && job.children.exit_of(job.own.pid).is_none()
            && !self.part.change(|state| state.is_killed)
        {
            std::thread::sleep(LOOK.into());
        }
    }

    fn start_tasks(&mut self, start: &StepStart) {
        self.await_job();
        let (usual, mut opened, mut failed) = (StepTask::default(), BTreeSet::new(), Vec::new());
        let files_of =
            |task: &StepTask| task.stdout.iter().chain(&task.stderr).cloned().collect::<BTreeSet<_>>();
        for (place, &rank) in start.node.iter().flat_map(|node| &node.tasks).enumerate() {
            while self.job.is_frozen.load(SeqCst) {
                std::thread::sleep(LOOK.into());
            }
            let task = start.tasks.get(place).unwrap_or(&usual);
            // Only the first to open a file empties it, and the others must not write before that.
            let emptied = if start.appends { BTreeSet::new() } else { &files_of(task) - &opened };
            let is_shared = !emptied.is_empty()
                && start.tasks.iter().skip(place + 1).any(|it| !files_of(it).is_disjoint(&emptied));
            opened.extend(emptied.iter().cloned());
            match self.start_task(start, place, rank, task, emptied) {
                _ if !self.running.contains_key(&place) && self.part.change(|state| state.is_killed) => {
                    failed.push((rank, exit_to(Exit::Signal(libc::SIGKILL), None)));
                }
                Err(why) => failed.push((rank, exit_to(Exit::Code(1), Some(why)))),
                Ok(()) if is_shared => {
                    let line = &self.running[&place].1.0;
                    let _opened_or_stuck =
                        poll(&mut [PollFd::new(line.as_fd(), PollFlags::POLLIN)], OPENING_MS);
                }
                Ok(()) => {}
            }
        }
        self.part.change(|state| state.is_starting = false);
        failed
            .into_iter()
            .for_each(|(task, exit)| self.part.push(StepEvent { task, kind: Some(Kind::Exit(exit)) }));
    }

    fn start_task(
        &mut self,
        start: &StepStart,
        place: usize,
        rank: u32,
        task: &StepTask,
        emptied: BTreeSet<String>,
    ) -> Result<(), String> {
        if self.part.change(|state| state.is_killed) {
            return Err("the step has been killed".into());
        }
        let failed = |error: io::Error| format!("the task cannot be started: {error}");
        let stdio = self.open_stdio(rank, task).map_err(failed)?;
        let channel =
            start.channel_variable.as_ref().map(|_| self.open_channel(rank)).transpose().map_err(failed)?;
        let entry = task::entry(
            &self.job,
            &self.part,
            start,
            place,
            task,
            emptied,
            channel.as_ref().map(AsRawFd::as_raw_fd),
        )?;
        let (pid, line) = self.job.while_running(|| entry.spawn_with(&self.job.children, stdio, channel))?;
        let is_killed = self.part.change(|state| {
            state.sessions.push(pid);
            state.is_killed
        });
        let (children, part) = (self.job.children.clone(), self.part.clone());
        let waiter = std::thread::Builder::new().stack_size(WAITER_STACK_BYTES).spawn(move || {
            let exit = children.take_exit(pid, Duration::MAX).unwrap_or(Exit::Code(1));
            part.change(|state| {
                state.exits.push((place, exit));
                state.wake_pump();
            });
        });
        if is_killed || waiter.is_err() {
            tree::signal(pid, libc::SIGKILL);
        }
        waiter.map_err(failed)?;
        self.running.insert(place, (rank, line));
        Ok(())
    }

    /// Returns the task's ends.
    fn open_stdio(&mut self, rank: u32, task: &StepTask) -> io::Result<[File; 3]> {
        let owner = self.job.account.uid;
        if let Some(size) = task.terminal {
            let (ours, theirs) = open_terminal(owner)?;
            resize(&ours, (size.rows as u16, size.columns as u16));
            let file = Arc::new(nonblocking(ours)?);
            self.sources.push(Source { task: rank, kind: Kind::Stdout, file: file.clone() });
            self.part.change(|state| {
                state.inlets.push(Inlet::new(rank, false, file.clone()));
                state.terminal = Some(file);
            });
            return Ok([theirs.try_clone()?, theirs.try_clone()?, theirs]);
        }
        // The task must own its pipes to open /dev/stdout.
        let owned_pipe =
            || pipe().and_then(|ends| std::os::unix::fs::fchown(&ends.0, Some(owner), None).map(|()| ends));
        let mut output = |kind| {
            let (ours, theirs) = owned_pipe()?;
            self.sources.push(Source { task: rank, kind, file: nonblocking(ours)?.into() });
            io::Result::Ok(theirs)
        };
        let (stdout, stderr) = (output(Kind::Stdout as fn(Vec<u8>) -> Kind)?, output(Kind::Stderr)?);
        if !task.has_input {
            return Ok([File::open("/dev/null")?, stdout, stderr]);
        }
        let (stdin, ours) = owned_pipe()?;
        let inlet = Inlet::new(rank, false, nonblocking(ours)?.into());
        self.part.change(|state| state.inlets.push(inlet));
        Ok([stdin, stdout, stderr])
    }

    fn open_channel(&mut self, rank: u32) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let file = Arc::new(nonblocking(ours)?);
        self.sources.push(Source { task: rank, kind: Kind::Channel, file: file.clone() });
        self.part.change(|state| state.inlets.push(Inlet::new(rank, true, file)));
        Ok(theirs)
    }

    /// Waits until there is something to do, and does it.
    fn turn(&mut self, mut wakings: &File) {
        let blocked: Vec<_> = self.part.change(|state| {
            state.inlets.retain_mut(Inlet::flush);
            state.inlets.iter().filter(|inlet| inlet.has_pending()).map(|inlet| inlet.file.clone()).collect()
        });
        let readable = self.sources.iter().map(|source| &*source.file).chain([wakings]);
        let mut polled: Vec<_> = readable.map(|file| PollFd::new(file.as_fd(), PollFlags::POLLIN)).collect();
        polled.extend(blocked.iter().map(|file| PollFd::new(file.as_fd(), PollFlags::POLLOUT)));
        let _interrupted = poll(&mut polled, PollTimeout::NONE);
        let are_ready: Vec<_> = polled.iter().map(|polled| polled.any() == Some(true)).collect();
        let _none = wakings.read(&mut self.buffer);
        self.copy_output(1, |index, _| are_ready[index]);
        for (place, exit) in self.part.change(|state| std::mem::take(&mut state.exits)) {
            let Some((task, line)) = self.running.remove(&place) else { continue };
            self.part.change(|state| state.inlets.retain(|inlet| inlet.task != task));
            self.copy_output(LAST_READS, |_, source| source.task == task);
            let problem = line.failure().and_then(|failure| failure.message);
            self.part.push(StepEvent { task, kind: Some(Kind::Exit(exit_to(exit, problem))) });
        }
    }

    /// Reads up to so many times from each source that `is_meant`, and drops those that have come to their end.
    fn copy_output(&mut self, reads: usize, is_meant: impl Fn(usize, &Source) -> bool) {
        let mut indexes = 0..;
        self.sources.retain(|source| {
            if !indexes.next().is_some_and(|index| is_meant(index, source)) {
                return true;
            }
            for _ in 0..reads {
                match (&*source.file).read(&mut self.buffer) {
                    Ok(0) => return false,
                    Ok(length) => {
                        let kind = Some((source.kind)(self.buffer[..length].to_vec()));
                        if !matches!(kind, Some(Kind::Channel(_))) {
                            self.job.steps.output_bytes.fetch_add(length as u64, SeqCst);
                        }
                        self.part.push(StepEvent { task: source.task, kind });
                    }
                    Err(error) => {
                        return matches!(
                            error.kind(),
                            io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                        );
                    }
                }
            }
            true
        });
    }

    /// The next step may get this one's GPUs, so nothing of this one may be left.
    fn finish(&mut self) {
        loop {
            let own = if self.job.plan.footprint.is_apart() { None } else { Tree::read_own() };
            let mut left =
                self.job.processes_of(std::slice::from_ref(&self.part), &own.unwrap_or_else(Tree::read));
            left.retain(|&pid| tree::is_alive(pid));
            if left.is_empty() {
                break;
            }
            left.into_iter().for_each(|pid| tree::signal(pid, libc::SIGKILL));
            std::thread::sleep(LOOK.into());
        }
        self.copy_output(LAST_READS, |_, _| true);
        self.part.close();
    }
}

fn exit_to(exit: Exit, problem: Option<String>) -> TaskExit {
    let signal = if let Exit::Signal(number) = exit { Some(number as u32) } else { None };
    TaskExit { code: exit.code().into(), signal, problem }
}
