//! Runs one of the admin's programs: a check, a reset or a reboot.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::process::Command;

use crate::model::Span;
use crate::shim::Variable;

/// So much of the end of its output is kept.
const OUTPUT_BYTES: usize = 32 << 10;
/// How long the output may stay open after the program has gone, as a daemon that it started keeps it.
const LAST_OUTPUT: Duration = Duration::from_millis(100);

pub struct Failure {
    /// Such as "exited with code 1".
    pub how: String,
    pub output: String,
    /// It ran, and ended by itself.
    pub has_exited: bool,
    pub is_timeout: bool,
}

impl Failure {
    /// With its last words, which usually say why.
    pub fn describe(&self) -> String {
        match self.output.lines().map(str::trim).rfind(|line| !line.is_empty()) {
            Some(last) => format!("{}: {last}", self.how),
            None => self.how.clone(),
        }
    }
}

/// Kills a process group, also if the wait for it is dropped.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _gone = killpg(self.0, Signal::SIGKILL);
    }
}

pub fn shell(text: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", text]);
    command
}

/// Nothing is left of its process group afterwards.
pub async fn run(command: Command, variables: &[Variable], timeout: Duration) -> Result<(), Failure> {
    output_of(command, variables, timeout).await.map(drop)
}

/// The same, with the end of its output.
pub async fn output_of(
    mut command: Command,
    variables: &[Variable],
    timeout: Duration,
) -> Result<String, Failure> {
    command.env_remove("GPULEASE_JOIN").envs(variables.iter().cloned());
    let mut output = Vec::new();
    let result = supervise(command, timeout, &mut output).await;
    let has_exited = matches!(&result, Ok(Some(status)) if status.code().is_some());
    let is_timeout = matches!(result, Ok(None));
    let output = String::from_utf8_lossy(&output).into();
    let how = match result {
        Ok(Some(status)) if status.success() => return Ok(output),
        Ok(Some(status)) => {
            status.code().map_or("was killed".into(), |code| format!("exited with code {code}"))
        }
        Ok(None) => format!("did not end within {}", Span::from(timeout)),
        Err(error) => format!("cannot be run ({error})"),
    };
    Err(Failure { how, output, has_exited, is_timeout })
}

async fn supervise(
    mut command: Command,
    timeout: Duration,
    output: &mut Vec<u8>,
) -> io::Result<Option<std::process::ExitStatus>> {
    let (reader, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
    // SAFETY: one system call, which touches no memory. Without its agent, nothing would end a hung one.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let mut child = command.spawn()?;
    drop(command);
    let group = child.id().map(|id| Group(Pid::from_raw(id as i32)));
    let mut reader = Receiver::from_owned_fd(OwnedFd::from(reader))?;
    let flood = async {
        read_tail(&mut reader, output).await;
        std::future::pending().await
    };
    let status = tokio::select! {
        status = tokio::time::timeout(timeout, child.wait()) => status.ok().transpose()?,
        never = flood => never,
    };
    drop(group);
    let _still_open = tokio::time::timeout(LAST_OUTPUT, read_tail(&mut reader, output)).await;
    Ok(status)
}

async fn read_tail(reader: &mut Receiver, tail: &mut Vec<u8>) {
    let mut buffer = vec![0; OUTPUT_BYTES];
    while let Ok(length @ 1..) = reader.read(&mut buffer).await {
        tail.extend(&buffer[..length]);
        tail.drain(..tail.len().saturating_sub(OUTPUT_BYTES));
        // The agent has one thread, and a flood must not take it.
        tokio::task::yield_now().await;
    }
}
