//! Follows a step's tasks as `srun` does: its messages, what it makes of signals and bad exits, and its exit code.

use std::collections::BTreeMap;
use std::time::Duration;

use nix::libc;
use nix::sys::signal::Signal;
use tokio::time::{Instant, sleep_until};

use super::pmi::Pmi;
use crate::launch::{News, Run};
use crate::process::signals::Signals;
use crate::shim::pinning::CpuList;
use crate::slurm::Invocation;
use crate::slurm::options::{Options, values};
use crate::wire::api::{Lease, TaskExit};

/// Slurm's default `KillWait`: the time between TERM and KILL.
const KILL_WAIT: Duration = Duration::from_secs(30);
/// Tasks of a node that fail alike within this long share a message.
const GATHERING: Duration = Duration::from_millis(200);
const INSISTENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Report,
    /// That of `--wait`.
    Stragglers,
    TimeLimit,
    Kill,
}

pub struct Follower<'a> {
    invocation: &'a Invocation,
    options: &'a Options,
    job: &'a Lease,
    program: &'a str,
    run: &'a mut Run,
    pmi: Option<Pmi>,
    timers: BTreeMap<Timer, Instant>,
    /// By node and message, the tasks whose failures are yet to be told.
    failures: BTreeMap<(usize, String), CpuList>,
    last_interrupt: Option<Instant>,
    is_ending: bool,
    code: u8,
}

fn signal_words(number: u32) -> String {
    // SAFETY: the C library returns a string that lasts until its next such call, and only this thread makes one.
    unsafe { std::ffi::CStr::from_ptr(libc::strsignal(number as i32)) }.to_string_lossy().into()
}

impl<'a> Follower<'a> {
    pub fn new(
        invocation: &'a Invocation,
        options: &'a Options,
        job: &'a Lease,
        program: &'a str,
        run: &'a mut Run,
        pmi: Option<Pmi>,
    ) -> Follower<'a> {
        let limit = options.text("time").and_then(values::time_limit).flatten();
        let timers =
            limit.map(|limit| (Timer::TimeLimit, Instant::now() + limit.into())).into_iter().collect();
        let failures = BTreeMap::new();
        Follower {
            invocation,
            options,
            job,
            program,
            run,
            pmi,
            timers,
            failures,
            last_interrupt: None,
            is_ending: false,
            code: 0,
        }
    }

    /// Returns the exit code once the step is over.
    pub async fn follow(mut self, signals: &mut Signals) -> u8 {
        loop {
            let next = self.timers.iter().min_by_key(|(_, due)| **due).map(|(&timer, &due)| (timer, due));
            tokio::select! {
                news = self.run.next() => match news {
                    Some(news) => self.take(news),
                    None => return self.code,
                },
                signal = signals.next() => if !self.run.absorbs(signal) {
                    self.on_signal(signal);
                },
                () = sleep_until(next.map_or_else(Instant::now, |(_, due)| due)), if next.is_some() => {
                    next.into_iter().for_each(|(timer, _)| self.on_timer(timer));
                }
            }
        }
    }

    fn say(&self, text: impl std::fmt::Display) {
        if !self.options.has("quiet") {
            self.invocation.note(text);
        }
    }

    fn step_id(&self) -> String {
        format!("{}.{}", self.job.id, self.run.step.number)
    }

    fn node_name(&self, place: usize) -> &str {
        &self.job.slices[self.run.step.nodes[place].rank as usize].node
    }

    fn take(&mut self, news: News) {
        match news {
            News::Exited { node, task, exit } => self.on_exit(node, task, exit),
            News::Channel { node, task, data } => {
                let Some(pmi) = &mut self.pmi else { return };
                match pmi.take(node, task, &data) {
                    Ok(answers) => answers
                        .into_iter()
                        .for_each(|(node, task, data)| self.run.write_channel(node, task, data)),
                    Err(why) => {
                        self.invocation.note(format!("error: task {task}: {why}"));
                        self.end(Signal::SIGKILL, "");
                    }
                }
            }
            News::Trouble(why) if !std::mem::replace(&mut self.is_ending, true) => {
                self.invocation.note(format!("error: {why}"));
                self.code = self.code.max(1);
            }
            News::OutputClosed => self.is_ending = true,
            News::NodeDone(_) => self.report_failures(),
            News::GaveUp => {
                self.invocation.note("error: Timed out waiting for job step to complete");
                self.code = self.code.max(crate::launch::KILLED);
            }
            News::Trouble(_) => {}
        }
    }

    fn on_exit(&mut self, node: usize, task: u32, mut exit: TaskExit) {
        if let Some(problem) = &exit.problem {
            // Slurm's task exits with the number of the error.
            let (code, why) = match exit.code {
                127 => {
                    (libc::ENOENT as u32, format!("execve(): {}: No such file or directory", self.program))
                }
                126 => (libc::EACCES as u32, format!("execve(): {problem}")),
                code => (code, problem.clone()),
            };
            crate::slurm::failure::print_line(&format!("slurmstepd: error: {why}"));
            exit.code = code;
        }
        self.code = self.code.max(exit.code as u8);
        if let Some(seconds) = self.options.number("wait").filter(|&seconds| seconds > 0 && !self.is_ending) {
            self.timers
                .entry(Timer::Stragglers)
                .or_insert(Instant::now() + Duration::from_secs(seconds.into()));
        }
        if exit.code == 0 {
            return;
        }
        let how = exit.signal.map_or(format!("Exited with exit code {}", exit.code), signal_words);
        self.failures.entry((node, how)).or_default().0.insert(task as usize);
        self.timers.entry(Timer::Report).or_insert(Instant::now() + GATHERING);
        if self.options.has("kill-on-bad-exit")
            && self.options.text("kill-on-bad-exit") != Some("0")
            && !self.is_ending
        {
            self.report_failures();
            self.say(format!("Terminating StepId={}", self.step_id()));
            self.end(Signal::SIGTERM, "");
        }
    }

    fn report_failures(&mut self) {
        for ((node, how), tasks) in std::mem::take(&mut self.failures) {
            let noun = if tasks.0.len() > 1 { "tasks" } else { "task" };
            self.invocation.note(format!("error: {}: {noun} {tasks}: {how}", self.node_name(node)));
        }
    }

    fn end(&mut self, signal: Signal, cause: &str) {
        if !std::mem::replace(&mut self.is_ending, true) {
            let (step, node, time) =
                (self.step_id(), self.node_name(0), jiff::ZonedDateTime::now().strftime("%Y-%m-%dT%H:%M:%S"));
            crate::slurm::failure::print_line(&format!(
                "slurmstepd: error: *** STEP {step} ON {node} CANCELLED AT {time}{cause} ***"
            ));
            self.timers.insert(Timer::Kill, Instant::now() + KILL_WAIT);
        }
        self.run.signal(signal);
    }

    fn on_timer(&mut self, timer: Timer) {
        self.timers.remove(&timer);
        match timer {
            Timer::Report => self.report_failures(),
            Timer::Stragglers => {
                self.say(format!("First task exited {}s ago", self.options.text("wait").unwrap_or_default()));
                self.end(Signal::SIGKILL, "");
            }
            Timer::TimeLimit => self.end(Signal::SIGTERM, " DUE TO TIME LIMIT"),
            Timer::Kill => self.run.signal(Signal::SIGKILL),
        }
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::SIGINT if !self.options.has("quit-on-interrupt") => {
                let insists =
                    self.last_interrupt.replace(Instant::now()).is_some_and(|at| at.elapsed() < INSISTENCE);
                if !insists && !self.options.has("disable-status") {
                    return self.say("interrupt (one more within 1 sec to abort)");
                }
                self.say(format!("sending Ctrl-C to StepId={}", self.step_id()));
                self.end(if self.is_ending { Signal::SIGKILL } else { Signal::SIGINT }, "");
            }
            Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT => {
                self.say("forcing job termination");
                self.end(Signal::SIGKILL, "");
            }
            _ => self.run.signal(signal),
        }
    }
}
