//! The programs that look into a hung rank: py-spy, and a reader of PyTorch's flight recorder.
//!
//! They run as the job does, in its cgroup and container, since the job chooses them and what they read.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::{Pid, Uid};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::processes::Process;
use crate::client::now;
use crate::model::{Text, Time};
use crate::process::children::Exit;
use crate::process::tree;
use crate::shim::account::{Account, PATH};
use crate::shim::enter::Entry;
use crate::shim::orders::Running;
use crate::shim::process::pipe;
use crate::shim::start;

const OUTPUT_BYTES: usize = 1 << 20;
const LOOK_MS: u16 = 50;
const NOT_FOUND: Exit = Exit::Code(127);
const RECORDER_SCRIPT: &str = include_str!("flight_recorder.py");
const DUMP_VARIABLES: [&str; 2] = ["TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"];

#[derive(Deserialize)]
pub struct Thread {
    pub thread_name: Option<String>,
    /// The innermost first.
    pub frames: Vec<Frame>,
}

#[derive(Deserialize)]
pub struct Frame {
    name: String,
    filename: String,
    short_filename: Option<String>,
    line: i64,
}

#[derive(Deserialize)]
pub struct Recording {
    pub path: String,
    pub collective: Option<u64>,
    /// The latest collective of each process group, in words.
    pub groups: Vec<String>,
}

impl Frame {
    pub fn describe(&self) -> String {
        format!("{} ({}:{})", self.name, self.short_filename.as_ref().unwrap_or(&self.filename), self.line)
    }
}

pub struct Tools<'a> {
    pub job: &'a Running,
    pub deadline: Time,
}

impl Tools<'_> {
    /// The threads of a Python process, the main one first.
    pub fn stacks(&self, process: &Process) -> Result<Vec<Thread>, String> {
        // It only reads the process's memory, so it works on one that is stopped or stuck.
        let dump =
            |pid: i32| ["dump", "--nonblocking", "--json", "--pid", &pid.to_string()].map(String::from);
        let beside_python = process.command.first().and_then(|program| Path::new(program).parent()?.to_str());
        let own_path = process.variables.get("PATH").map(String::as_str);
        let dirs = [beside_python.filter(|dir| dir.starts_with('/')), own_path, Some(PATH)];
        let path = format!("PATH={}", dirs.into_iter().flatten().collect::<Vec<_>>().join(":"));
        let command =
            ["/usr/bin/env".into(), path, "py-spy".into()].into_iter().chain(dump(process.inner_pid()));
        let mut result = self.run::<Vec<Thread>>(self.as_job(command.collect()));
        // Yama may keep an account from reading its own processes, and an image may lack py-spy.
        if result.is_err()
            && let Ok(program) = which::which_in("py-spy", Some(PATH), "/")
            && self.may_read_from_outside(process.pid)
        {
            let command = [program.to_string_lossy().into()].into_iter().chain(dump(process.pid.as_raw()));
            let dumped = self.run(Ok(self.as_shim(command.collect())));
            // The process may have become another account's meanwhile.
            if self.may_read_from_outside(process.pid) {
                result = dumped;
            }
        }
        let mut threads = result?;
        threads.sort_by_key(|thread| thread.thread_name.as_deref() != Some("MainThread"));
        Ok(threads)
    }

    /// Root must not show the job's owner another account's process, such as one that `sudo` has started.
    fn may_read_from_outside(&self, pid: Pid) -> bool {
        let uid = self.job.account.uid;
        let is_own = tree::status(pid).is_some_and(|it| [it.ruid, it.euid, it.suid] == [uid; 3]);
        is_own && (Uid::effective().is_root() || self.job.plan.footprint.container.is_some())
    }

    /// `None` if the rank has no pipe through which to ask for a dump.
    pub fn flight_recorder(&self, process: &Process, rank: u32) -> Option<Result<Recording, String>> {
        let variable = |name: &str| process.variables.get(name).filter(|value| !value.is_empty()).cloned();
        let pipe = format!("{}{rank}.pipe", variable("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")?);
        let caches = [variable("XDG_CACHE_HOME"), variable("HOME").map(|home| home + "/.cache")];
        let usual = caches.into_iter().flatten().map(|cache| cache + "/torch/comm_lib_trace_rank_");
        let stems = DUMP_VARIABLES.into_iter().filter_map(variable).chain(usual);
        let dumps = stems.chain(["/tmp/nccl_trace_rank_".into()]).map(|stem| format!("{stem}{rank}"));
        let from_its_directory = |path: String| match path.starts_with('/') {
            true => path,
            false => format!("/proc/{}/cwd/{path}", process.inner_pid()),
        };
        let python = [process.python.as_deref()?, "-I", "-S", "-c", RECORDER_SCRIPT].map(String::from);
        let command = python.into_iter().chain([pipe].into_iter().chain(dumps).map(from_its_directory));
        Some(self.run(self.as_job(command.collect())))
    }

    /// It stays out of the job's directory, whose file system may be what hangs.
    fn as_job(&self, command: Vec<String>) -> Result<Entry, String> {
        let entry = start::entry(&self.job.plan, &self.job.account, command, false, true)?;
        Ok(Entry { directory: "/".into(), ..entry })
    }

    /// With nothing that the job has chosen.
    fn as_shim(&self, command: Vec<String>) -> Entry {
        let entry = start::outside_container(&self.job.plan, &Account::own(), &[], command, false, true);
        Entry {
            variables: vec![("PATH".into(), PATH.into())],
            directory: "/".into(),
            process_limits: Default::default(),
            account_processes: None,
            umask: None,
            ..entry
        }
    }

    /// Returns what it has printed as JSON, or else why it has failed.
    fn run<T: DeserializeOwned>(&self, entry: Result<Entry, String>) -> Result<T, String> {
        let (entry, children) = (entry?, &self.job.children);
        let (pid, readers) = self.job.while_running(|| {
            let (out, err) = (pipe()?, pipe()?);
            let (pid, _line) = entry.spawn(children, [File::open("/dev/null")?, out.1, err.1])?;
            Ok((pid, [out.0, err.0]))
        })?;
        let output = self.read_all(readers);
        let exit = children
            .take_exit(pid, if output.is_ok() { self.deadline - now() } else { Default::default() }.into());
        if exit.is_none() {
            // It leads a session, unless it has yet to get that far.
            [pid, Pid::from_raw(-pid.as_raw())].into_iter().for_each(|pid| tree::signal(pid, libc::SIGKILL));
        }
        let [stdout, stderr] = output.map_err(|error| error.to_string())?;
        let stderr = String::from_utf8_lossy(&stderr);
        match exit {
            Some(Exit::Code(0)) => {
                serde_json::from_slice(&stdout).map_err(|_| "its output cannot be read".into())
            }
            Some(NOT_FOUND) => Err("it is not installed".into()),
            _ => Err(Text::clip(stderr.lines().find(|line| !line.is_empty()).unwrap_or("it has failed"))
                .to_string()),
        }
    }

    fn read_all(&self, mut readers: [File; 2]) -> io::Result<[Vec<u8>; 2]> {
        let (mut texts, mut open, mut buffer) = ([Vec::new(), Vec::new()], vec![0, 1], [0; 8 << 10]);
        while !open.is_empty() {
            if now() >= self.deadline {
                return Err(io::Error::other("it took too long"));
            }
            if texts.iter().any(|text| text.len() > OUTPUT_BYTES) {
                return Err(io::Error::other("it printed too much"));
            }
            let mut polled: Vec<_> =
                open.iter().map(|&index| PollFd::new(readers[index].as_fd(), PollFlags::POLLIN)).collect();
            let _interrupted = poll(&mut polled, LOOK_MS);
            let Some(place) = polled.iter().position(|polled| polled.any() == Some(true)) else { continue };
            match readers[open[place]].read(&mut buffer)? {
                0 => _ = open.remove(place),
                length => texts[open[place]].extend(&buffer[..length]),
            }
        }
        Ok(texts)
    }
}
