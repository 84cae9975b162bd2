//! Watches over a running job: its notice, its signals and its deadlines.

pub mod freezer;
pub mod warning;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use nix::libc;
use warning::Target;

use self::freezer::Frozen;
use super::evidence::Gathering;
use super::meter::Meter;
use super::orders::Running;
use super::record::Ending;
use super::{Desire, STOP_GRACE, lock, mps, start, streams};
use crate::client::now;
use crate::model::{Span, Time};
use crate::process::children::Exit;
use crate::process::signal_targets::SignalTargets;
use crate::process::tree::{self, Tree};

/// The longest sleep before a deadline, since timers stand still during a suspend.
pub const LOOK: Span = Span::millis(50);
pub const IDLE: Span = Span::secs(1);
/// A job that ends within this long of a TERM to its shim was cut off by a shutdown: systemd's patience.
const SHUTDOWN: Span = Span::secs(90);
/// How long after the job that TERM may reach the shim.
const SHUTDOWN_LAG: Duration = Duration::from_millis(200);
const FENCED: &str = "was fenced: its node could not reach the cluster";
const SHUT_DOWN: &str = "its node was shut down";
/// Signals that wait for a frozen job. More are dropped.
const HELD_SIGNALS: usize = 64;

pub enum Event {
    Desire(Desire),
    /// From the job's owner.
    Signal(i32),
    Collected,
    /// The shim itself got TERM, as every process does when the machine shuts down.
    Shutdown,
}

/// What has happened to a job, up to the moment when what is left of it is to be killed.
#[derive(Default)]
pub struct Watch {
    /// After this the cluster may give the job up, and start it elsewhere.
    fence: Option<Time>,
    frozen: Option<Frozen>,
    /// What has come while it was frozen. A signal could wake it, and it could not use a grace.
    held_desire: Option<Desire>,
    held_signals: Vec<i32>,
    /// The end of its grace.
    kill_at: Option<Time>,
    pub was_noticed: bool,
    /// While the notice of a hang waits for its evidence. The grace starts afterwards.
    pub gathering: Option<Gathering>,
    pub is_timed_out: bool,
    was_warned: bool,
    /// Why its agent has stopped it.
    pub stop: Option<Ending>,
    /// After a signal, a shell may have died of it while its child saves its work.
    lingers: bool,
    shutdown_at: Option<Time>,
    /// It has got notice because the machine shuts down.
    is_shutting_down: bool,
    /// It had no container yet when it was told to stop, and so nothing to save.
    pub was_pulling: bool,
    /// While some have yet to get the notice.
    signal_targets: Option<SignalTargets>,
    /// The same among the steps' tasks. They are apart, since their caller waits for them, and they save nothing for it.
    task_targets: Option<SignalTargets>,
    /// A step that is started later is there to save the job's work.
    noticed_steps: super::steps::StepSet,
    /// The job's command has ended on another node.
    is_released: bool,
    /// As it was last replaced.
    client_config: Option<String>,
    pub cut_off: Option<&'static str>,
    pub meter: Meter,
}

impl Watch {
    pub fn keep(job: &Arc<Running>, inbox: &Receiver<Event>, record: &File) -> Watch {
        let mut watch = Watch::until_the_end(job, inbox, record);
        // Without the cluster's notice, only this ending gets the job requeued.
        if watch.is_shutting_down && !watch.was_noticed {
            watch.cut_off.get_or_insert(SHUT_DOWN);
        }
        watch
    }

    fn until_the_end(job: &Arc<Running>, inbox: &Receiver<Event>, record: &File) -> Watch {
        let mut watch = Watch { fence: job.plan.desire.fence.map(Time), ..Watch::default() };
        let (grace, is_apart) = (Span::millis(job.plan.grace_ms), job.plan.footprint.is_apart());
        loop {
            if let Some(exit) = job.children.exit_of(job.own.pid) {
                let is_done = exit == Exit::Code(0) && !watch.was_told() && watch.shutdown_at.is_none();
                if !watch.lingers || is_done || is_apart || job.children.are_gone_within(Duration::ZERO) {
                    return watch.after_exit(exit, inbox);
                }
                job.hang_up_execs();
                watch.kill_at.get_or_insert(now() + grace);
            }
            // No agent could ever adopt it, or know that its GPUs are in use.
            if record.metadata().is_ok_and(|file| file.nlink() == 0) {
                watch.cut_off = Some("its agent's directory was deleted");
            }
            if watch.cut_off.is_none() {
                watch.keep_fence(job);
            }
            // A frozen job could not save its work, and would only hold up the shutdown.
            let is_held_up = watch.held_desire.as_ref().is_some_and(|desire| desire.is_shutting_down);
            if watch.frozen.is_some() && (watch.is_shutting_down || is_held_up) {
                watch.cut_off.get_or_insert(SHUT_DOWN);
            }
            let is_grace_over = watch.frozen.is_none() && watch.kill_at.is_some_and(|time| now() >= time);
            if watch.cut_off.is_some() || is_grace_over || watch.is_released {
                return watch;
            }
            if watch.frozen.is_none() && watch.gathering.take_if(|gathering| gathering.is_over()).is_some() {
                watch.give_notice(job);
            }
            watch.meter.sample(job);
            job.end_abandoned_steps();
            let wait = match &watch.frozen {
                Some(frozen) => frozen.look_at - now(),
                None => {
                    let (others, tasks) = (
                        |tree: &Tree| job.outside_steps(tree),
                        |tree: &Tree| job.in_these_steps(&watch.noticed_steps, tree),
                    );
                    watch.signal_targets = watch.signal_targets.and_then(|it| it.tell_the_rest(others));
                    watch.task_targets = watch.task_targets.and_then(|it| it.tell_the_rest(tasks));
                    let soon = watch.gathering.as_ref().map(|_| now() + LOOK);
                    let next = watch.fence.into_iter().chain(watch.kill_at).chain(soon).min();
                    next.map_or(IDLE, |time| (time - now()).min(LOOK))
                }
            };
            match inbox.recv_timeout(wait.into()) {
                Ok(Event::Desire(desire)) => watch.follow(job, desire),
                Ok(Event::Signal(number)) if watch.frozen.is_some() => {
                    watch.held_signals.push(number);
                    watch.held_signals.truncate(HELD_SIGNALS);
                }
                Ok(Event::Signal(number)) => watch.signal(job, number, false),
                // It could not save its work, and would only hold up the shutdown.
                Ok(Event::Shutdown) if watch.frozen.is_some() => watch.cut_off = Some(SHUT_DOWN),
                Ok(Event::Shutdown) => (watch.shutdown_at, watch.lingers) = (Some(now()), true),
                Ok(Event::Collected) | Err(_) => job.forget_abandoned_execs(),
            }
        }
    }

    /// Until when its processes may run, or `None` if nothing bounds that or they are frozen already.
    pub fn runs_until(&self) -> Option<Time> {
        self.fence.filter(|_| self.frozen.is_none())
    }

    /// No process of the job runs past its fence.
    fn keep_fence(&mut self, job: &Arc<Running>) {
        let (footprint, is_past) = (&job.plan.footprint, self.fence.is_some_and(|fence| now() >= fence));
        match (&mut self.frozen, is_past) {
            (None, false) => {}
            (None, true) if job.plan.freezes => {
                let execs = lock(&job.execs);
                job.is_frozen.store(true, SeqCst);
                drop(execs);
                self.frozen = Some(Frozen::freeze(footprint));
                job.streams.end_all(streams::FROZEN);
                job.own.note("the job is frozen, since its node has not heard from the cluster");
            }
            (None, true) => {
                // Its kill has to wait for the MPS server.
                self.frozen = footprint.mps.is_some().then(|| Frozen::freeze(footprint));
                self.cut_off = Some(FENCED);
            }
            (Some(frozen), true) => frozen.hold(footprint),
            (Some(_), false) => self.thaw(job),
        }
    }

    fn thaw(&mut self, job: &Arc<Running>) {
        let Some(frozen) = self.frozen.take() else { return };
        let (files, span) = (&job.plan.footprint.files, now() - frozen.since);
        // Its grace has stood still with it.
        self.kill_at = self.kill_at.map(|time| time + span);
        if let Some(kill_at) = self.kill_at.filter(|_| self.was_told()) {
            let _only_a_hint = start::write_notice(files, (kill_at - now()).into());
        }
        job.own.note(&format!(
            "the job goes on, after {} in which it was frozen",
            Span::millis(span.as_millis())
        ));
        frozen.thaw(&job.plan.footprint);
        job.is_frozen.store(false, SeqCst);
        if let Some(desire) = self.held_desire.take() {
            self.follow(job, desire);
        }
        std::mem::take(&mut self.held_signals).into_iter().for_each(|number| self.signal(job, number, false));
    }

    /// A job that a shutdown has stopped has neither failed nor, whatever its code, succeeded.
    fn after_exit(mut self, exit: Exit, inbox: &Receiver<Event>) -> Watch {
        let is_unexplained = !self.lingers && exit.code() == Exit::Signal(libc::SIGTERM).code();
        let lag = if is_unexplained { SHUTDOWN_LAG } else { Duration::ZERO };
        let mut late = std::iter::from_fn(|| inbox.recv_timeout(lag).ok()).take(16);
        if self.shutdown_at.is_some_and(|at| now() < at + SHUTDOWN)
            || late.any(|event| matches!(event, Event::Shutdown))
        {
            self.cut_off = Some(SHUT_DOWN);
        }
        self
    }

    fn follow(&mut self, job: &Arc<Running>, desire: Desire) {
        self.fence = self.fence.max(desire.fence.map(Time));
        self.is_released |= desire.is_released;
        if let Some(text) =
            desire.client_config.as_ref().filter(|_| desire.client_config != self.client_config)
            && start::replace_config(&job.plan.footprint.files, &job.account, text).is_ok()
        {
            self.client_config = Some(text.clone());
        }
        if let Some(rate) = desire.output_bytes_per_second {
            job.own.output().bytes_per_second = rate.max(1);
        }
        if desire.kill {
            self.cut_off = Some(if desire.is_cancelled {
                "was killed"
            } else {
                "was given up while its node was silent"
            });
        } else if self.frozen.is_some() {
            self.held_desire = Some(desire);
        } else if self.lingers || job.children.exit_of(job.own.pid).is_none() {
            let grace = Span::millis(job.plan.grace_ms);
            self.is_timed_out |= desire.is_timed_out;
            if desire.is_warned && !std::mem::replace(&mut self.was_warned, true) && !self.was_told() {
                self.warn(job);
            }
            if desire.stop.is_some() && self.stop.is_none() {
                self.tell(job, grace.min(STOP_GRACE));
                self.stop = desire.stop.clone();
            }
            if desire.notice && !self.was_noticed && self.gathering.is_none() {
                match desire.is_hung && !self.was_told() {
                    true => self.gathering = Some(Gathering::start(job)),
                    false => self.give_notice(job),
                }
            }
            if desire.is_shutting_down && !self.is_shutting_down {
                self.tell(job, grace);
                self.is_shutting_down = true;
            }
        }
    }

    fn give_notice(&mut self, job: &Arc<Running>) {
        self.tell(job, Span::millis(job.plan.grace_ms));
        self.was_noticed = true;
    }

    fn warn(&mut self, job: &Arc<Running>) {
        match job.plan.warning {
            // A runtime can signal only a whole container.
            Some(warning) if warning.target == Target::Everyone || job.plan.footprint.is_apart() => {
                self.signal(job, warning.signal, true);
            }
            Some(warning) => {
                warning.targets(job).into_iter().for_each(|pid| tree::signal(pid, warning.signal))
            }
            None => {}
        }
    }

    fn was_told(&self) -> bool {
        self.was_noticed || self.stop.is_some() || self.is_shutting_down
    }

    /// A job gets one signal, however many reasons there are to stop it, and the earliest deadline.
    fn tell(&mut self, job: &Arc<Running>, grace: Span) {
        let footprint = &job.plan.footprint;
        self.was_pulling =
            footprint.is_apart() && footprint.is_pulling() && footprint.container_id().is_none();
        let (was_told, deadline) = (self.was_told(), if self.was_pulling { now() } else { now() + grace });
        if was_told && self.kill_at.is_some_and(|earlier| earlier <= deadline) {
            return;
        }
        self.kill_at = Some(deadline);
        // A reader that has gone must not keep it from saving its work.
        job.own.change(|output| output.acknowledged = None);
        let _the_signal_still_tells = start::write_notice(&job.plan.footprint.files, grace.into());
        if !was_told && !self.was_pulling {
            self.signal(job, job.plan.signal, true);
            freezer::continue_stopped(footprint);
        }
    }

    /// One from the job's owner goes to all at once, as from a terminal.
    fn signal(&mut self, job: &Arc<Running>, number: i32, is_notice: bool) {
        self.lingers = true;
        if number == libc::SIGKILL {
            mps::detach(&job.plan.footprint, &job.children, self.fence);
        }
        let job = job.clone();
        match job.plan.footprint.container.clone().filter(|it| it.is_apart()) {
            None => {
                let tree = Tree::read();
                if is_notice {
                    self.noticed_steps = job.running_steps();
                    let (others, tasks) =
                        (job.outside_steps(&tree), job.in_these_steps(&self.noticed_steps, &tree));
                    self.signal_targets = SignalTargets::of(&others, &tree, number).tell();
                    self.task_targets = SignalTargets::of(&tasks, &tree, number).tell();
                } else {
                    job.plan.footprint.processes(&tree).into_iter().for_each(|pid| tree::signal(pid, number));
                }
            }
            // The runtime may be slow to answer, or still be fetching the image.
            Some(container) => drop(std::thread::Builder::new().spawn(move || {
                while lock(&job.execs).is_some()
                    && (job.is_frozen.load(SeqCst)
                        || !container.signal(&job.children, &job.account, number, is_notice))
                {
                    std::thread::sleep(Duration::from(IDLE) / 4);
                }
            })),
        }
    }
}
