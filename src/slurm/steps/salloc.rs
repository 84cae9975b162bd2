//! The `salloc` command: a job's nodes, held while a command or a shell runs here.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::held::{Held, signal_named};
use super::{base_name, variables};
use crate::process::signals::Signals;
use crate::slurm::options::{Options, Rejection, Tool};
use crate::slurm::{Failure, Invocation, Outcome};

/// A terminal sends the first two to the command itself.
const CAUGHT: [Signal; 6] =
    [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];

/// What `--kill-command` sends if the job ends first.
fn kill_signal(options: &Options, is_shell: bool) -> Result<Option<Signal>, Rejection> {
    let usual = if is_shell { Signal::SIGHUP } else { Signal::SIGTERM };
    let bad = || Rejection::bad_value(options.about(&["kill-command"], "write a signal, such as TERM"));
    let signal = options.text("kill-command").map_or(Some(usual), signal_named).ok_or_else(bad)?;
    Ok(options.has("kill-command").then_some(signal))
}

/// Returns the command's exit code.
async fn run_command(
    invocation: &Invocation,
    held: &Held,
    mut command: tokio::process::Command,
    on_end: Option<Signal>,
) -> std::io::Result<u8> {
    let (mut signals, mut child) = (Signals::catch(&CAUGHT)?, command.spawn()?);
    let pid = Pid::from_raw(child.id().expect("it has not been waited for") as i32);
    let (mut revocation, mut is_revoked) = (std::pin::pin!(held.await_revocation()), false);
    loop {
        let signal = tokio::select! {
            status = child.wait() => {
                return status.map(|status| status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8);
            }
            signal = signals.next() => Some(signal).filter(|signal| !CAUGHT[..2].contains(signal)),
            job = &mut revocation, if !is_revoked => {
                is_revoked = true;
                invocation.note(format!("Job allocation {} has been revoked: {}", job.id, job.reason()));
                on_end
            }
        };
        let _gone = signal.map(|signal| kill(pid, signal));
    }
}

pub async fn main(invocation: &Invocation) -> Outcome {
    let refuse = |rejection: Rejection| rejection.failure(Tool::Salloc);
    let words = Rejection::words(&invocation.args).map_err(refuse)?;
    let (options, operands) = Options::from_words(Tool::Salloc, &words).map_err(refuse)?;
    if let Some(text) = options.information(Tool::Salloc) {
        return Ok(std::io::stdout().write_all(text.as_bytes())?);
    }
    let options =
        options.over(Options::from_variables(Tool::Salloc, |name| std::env::var(name).ok()).map_err(refuse)?);
    let on_end = kill_signal(&options, operands.is_empty()).map_err(refuse)?;
    let shell = [std::env::var("SHELL").unwrap_or_else(|_| "/bin/sh".into())];
    let words = if operands.is_empty() { &shell } else { operands };
    let name = match operands.first() {
        Some(program) => base_name(program),
        None if options.has("no-shell") => "no-shell",
        None => "interactive",
    };
    let (config, client) = (invocation.client_config()?, invocation.client()?);
    let held = Held::start(invocation, Tool::Salloc, (&config, &client), &options, name, operands).await?;
    let (id, say) = (held.job.id, |text: String| (!options.has("quiet")).then(|| invocation.note(text)));
    say(format!("Granted job allocation {id}"));
    if options.has("no-shell") {
        return Ok(());
    }
    let mut command = tokio::process::Command::new(&words[0]);
    command.args(&words[1..]).current_dir(options.text("chdir").unwrap_or("."));
    let of_job = [held.variables.clone(), variables::of_running_job(&held.job)].concat();
    command.envs(of_job.iter().filter_map(|variable| variable.split_once('=')));
    command.envs(
        invocation
            .config
            .iter()
            .filter_map(|path| Some(("GPULEASE_CONFIG", std::path::absolute(path).ok()?))),
    );
    let ran = run_command(invocation, &held, command, on_end).await;
    say(format!("Relinquishing job allocation {id}"));
    held.release(*ran.as_ref().unwrap_or(&1)).await;
    match ran {
        Ok(0) => Ok(()),
        Ok(code) => Err(Failure::silent(code)),
        Err(error) => Err(Failure::new(format!("Unable to exec command \"{}\": {error}", words[0]))),
    }
}
