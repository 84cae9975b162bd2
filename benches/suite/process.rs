//! What other processes use and say.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};

use crate::Result;

/// The sum of the fields that begin with `field` in a file of `/proc/PID`.
pub fn mib(pid: Pid, file: &str, field: &str) -> Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    let lines = text.lines().filter(|line| line.starts_with(field));
    Ok(lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok()).sum::<f64>() / 1024.0)
}

/// The most that any of them has had resident.
pub fn peak_mib(pids: impl IntoIterator<Item = Pid>) -> Result<f64> {
    pids.into_iter().try_fold(0.0, |most, pid| Ok(mib(pid, "status", "VmHWM:")?.max(most)))
}

pub fn cpu_seconds(pid: Pid) -> Result<f64> {
    Ok(Duration::from(nix::time::clock_getcpuclockid(pid)?.now()?).as_secs_f64())
}

pub fn pid_of(child: &Child) -> Result<Pid> {
    Ok(Pid::from_raw(child.id().ok_or("a process has exited")? as i32))
}

pub async fn stop(child: &mut Child, signal: Signal) -> Result<()> {
    // Waiting would close it, which ends a coordinator before it has handed over.
    let _stdin = child.stdin.take();
    kill(pid_of(child)?, signal)?;
    Ok(child.wait().await.map(drop)?)
}

/// What it prints, if it succeeds.
pub async fn output(command: &mut Command) -> Result<String> {
    let output = command.output().await?;
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout)?.trim().into()),
        false => Err(format!("{:?}: {}", command.as_std(), String::from_utf8_lossy(&output.stderr)).into()),
    }
}
