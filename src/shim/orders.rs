//! Takes orders from the agent, on a thread for each connection.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::libc;
use nix::unistd::Pid;

use super::account::Account;
use super::log::Writer;
use super::process::{Process, Streams};
use super::progress::Progress;
use super::watch::Event;
use super::{Errand, Order, Plan, Reply, Size, lock, start, steps, streams};
use crate::model::frames::Stream;
use crate::process::children::{Children, Exit};
use crate::process::tree;

/// Execs that run at once.
const EXECS: usize = 32;
/// Those of one exec. All that are kept have together at most twice the size of the job's own log.
const EXEC_LOG_BYTES: u64 = 2 << 20;
/// An exec whose caller has sent nothing for this long is killed and forgotten.
const ABANDONED: Duration = Duration::from_secs(60);
const SIGNAL_KEYS: usize = 1_024;

/// A job that has started.
pub struct Running {
    pub plan: Plan,
    pub account: Account,
    pub children: Arc<Children>,
    pub own: Arc<Process>,
    pub events: Sender<Event>,
    /// `None` once the job is being ended.
    pub execs: Mutex<Option<BTreeMap<u64, Arc<Process>>>>,
    pub signal_keys: Mutex<VecDeque<u64>>,
    /// Nothing may be started or continued meanwhile. It is set while `execs` is locked.
    pub is_frozen: AtomicBool,
    /// How many execs were killed for want of memory, which is no failure of the job.
    pub exec_oom_kills: Arc<AtomicU64>,
    pub streams: streams::Streams,
    pub steps: steps::Steps,
    /// `None` if it is not watched.
    pub progress: Option<Progress>,
    pub _scratch_lock: Option<std::fs::File>,
}

fn problem(text: impl ToString) -> Reply {
    Reply { problem: Some(text.to_string()), is_over: true, ..Reply::default() }
}

impl Running {
    pub fn serve(self: Arc<Self>, orders: impl BufRead, mut replies: &UnixStream) {
        let mut agent_presence = None;
        for line in orders.lines().map_while(Result::ok) {
            let reply = match serde_json::from_str(&line) {
                Ok(Order::Errand { process, errand: Errand::Step(errand) }) => {
                    self.run_step_errand(process, &errand)
                }
                Ok(Order::Errand { process, errand }) => self.run(process, errand),
                Ok(Order::Stream(target)) => return self.serve_stream(target, replies),
                Ok(Order::Desire(desire)) => {
                    agent_presence.get_or_insert_with(|| {
                        self.progress.iter().for_each(|progress| progress.report_to(replies));
                        self.steps.agent_presence()
                    });
                    let _over = self.events.send(Event::Desire(desire));
                    continue;
                }
                _ => problem("the job was started by an older gpulease, which cannot do that"),
            };
            let _gone =
                replies.write_all((serde_json::to_string(&reply).unwrap_or_default() + "\n").as_bytes());
        }
    }

    fn run(&self, number: u64, errand: Errand) -> Reply {
        if let Errand::Exec { command, terminal } = errand {
            return self.exec(number, command, terminal).map_or_else(problem, |()| Reply::default());
        }
        let exec = || lock(&self.execs).as_ref()?.get(&number).cloned();
        let Some(process) = (if number == 0 { Some(self.own.clone()) } else { exec() }) else {
            return Reply { is_over: true, ..Reply::default() };
        };
        process.output().touched = Instant::now();
        match errand {
            Errand::Await { offset, wait_ms, acknowledge } => {
                return process.await_output(offset, Duration::from_millis(wait_ms), acknowledge);
            }
            Errand::Write { offset, data, is_last } => return process.write(offset, &data, is_last),
            Errand::Resize(size) => process.resize(size),
            Errand::Signal { number: signal @ 1.., key } if self.is_new(key) => match number {
                0 => drop(self.events.send(Event::Signal(signal))),
                _ if signal == libc::SIGCONT && self.is_frozen.load(SeqCst) => {}
                _ => signal_exec(&process, signal),
            },
            Errand::Signal { .. } | Errand::Exec { .. } | Errand::Step(_) => {}
        }
        Reply::default()
    }

    pub(super) fn is_new(&self, key: u64) -> bool {
        let mut keys = lock(&self.signal_keys);
        let is_new = !keys.contains(&key);
        keys.push_front(key);
        keys.truncate(SIGNAL_KEYS);
        is_new
    }

    fn exec(&self, number: u64, command: Vec<String>, terminal: Option<Size>) -> Result<(), String> {
        let mut execs = lock(&self.execs);
        let execs = execs.as_mut().ok_or("the job has ended")?;
        if execs.contains_key(&number) {
            return Ok(());
        }
        if self.is_frozen.load(SeqCst) {
            return Err("the job is frozen until its node has heard from the cluster; try again".into());
        }
        if execs.values().filter(|exec| exec.output().code.is_none()).count() >= EXECS {
            return Err(format!("the job has {EXECS} execs running, which is the limit"));
        }
        let finished = execs.iter().filter(|(_, exec)| exec.output().code.is_some());
        let oldest = finished.min_by_key(|(_, exec)| exec.output().touched).map(|(&number, _)| number);
        if let Some(oldest) =
            oldest.filter(|_| execs.len() >= 2 * EXECS).and_then(|number| execs.remove(&number))
        {
            oldest.output().log.delete();
        }
        let entry = start::entry(&self.plan, &self.account, command, terminal.is_some(), true)?;
        let log = Writer::new(".".as_ref(), number, EXEC_LOG_BYTES.min(self.plan.log_bytes / EXECS as u64));
        let cgroup = self.plan.footprint.cgroup.clone();
        let earlier_kills = cgroup.oom_kills();
        let streams = Streams { log, has_input: true, terminal, is_attached: true };
        let process = Process::spawn(entry, streams, |entry, stdio| entry.spawn(&self.children, stdio));
        let process = process.and_then(|(process, pump)| pump.start().map(|()| process));
        let process = process.map_err(|error| error.to_string())?;
        execs.insert(number, process.clone());
        let (children, oom_kills) = (self.children.clone(), self.exec_oom_kills.clone());
        let finish = move || {
            let exit = children.take_exit(process.pid, Duration::MAX);
            let was_killed = exit.is_some_and(|exit| exit.code() == Exit::Signal(libc::SIGKILL).code());
            oom_kills.fetch_add((was_killed && cgroup.oom_kills() > earlier_kills).into(), SeqCst);
            process.drain();
            let failure = process.line.failure().and_then(|failure| failure.message);
            process.change(|output| {
                failure.iter().for_each(|why| {
                    output.log.write(Stream::Stderr, format!("gpulease: {why}\n").as_bytes())
                });
                output.code = Some(exit.map_or(1, |exit| exit.code()));
            });
        };
        std::thread::Builder::new().spawn(finish).map(drop).map_err(|error| error.to_string())
    }

    /// A shell that is left open must not hold the GPUs for the rest of a grace.
    pub fn hang_up_execs(&self) {
        lock(&self.execs).iter().flatten().for_each(|(_, exec)| signal_exec(exec, libc::SIGHUP));
        self.streams.hang_up_processes();
    }

    pub fn forget_abandoned_execs(&self) {
        let mut execs = lock(&self.execs);
        let Some(execs) = execs.as_mut() else { return };
        for (_, exec) in execs.extract_if(.., |_, exec| exec.output().touched.elapsed() > ABANDONED) {
            signal_exec(&exec, libc::SIGKILL);
            exec.change(|output| output.acknowledged = None);
            exec.output().log.delete();
        }
    }
}

/// To its process group.
fn signal_exec(process: &Process, signal: i32) {
    if !process.output().has_exited {
        tree::signal(Pid::from_raw(-process.pid.as_raw()), signal);
    }
}
