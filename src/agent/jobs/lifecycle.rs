//! An attempt as the loop sees it: prepared, run by its shim, wound up, and ended. The slow steps
//! are skipped when there is nothing to do in them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use tokio::sync::watch;

use super::attempt::{self, Shim};
use super::check_runner::{ORPHANED, called_off, has_failed};
use super::launch_builder::LaunchBuilder;
use super::output_shares;
use super::past::{self, Exit};
use crate::agent::devices::occupancy::Idleness;
use crate::agent::devices::usage::Tenant;
use crate::agent::devices_of;
use crate::agent::home::identity_in;
use crate::agent::news::News;
use crate::agent::state::State;
use crate::client::now;
use crate::device::mps::Daemon;
use crate::model::{AttemptIdentity, FencingToken, Mib, Span, Step, Text, Time, Used};
use crate::shim::Desire;
use crate::shim::record::{Blame, Ending};
use crate::wire::{self, api};

/// After failing to start a job, the node takes none for this long.
const REST: Span = Span::secs(5);

#[derive(Default)]
pub struct Attempt {
    /// Its outline, which says whose it is. An agent of long ago kept none.
    launch: Option<Arc<api::Launch>>,
    desire: watch::Sender<Desire>,
    /// At its fence it is frozen, and not killed.
    freezes: bool,
    /// The most that its log can grow to.
    log_bytes: u64,
    /// Its shim has killed all its processes, and some have yet to die.
    pub is_killed: bool,
    pub is_pulling: bool,
    /// The first that one of its GPUs had while it ran: the code, and the GPU's index.
    pub xid: Option<(u32, u32)>,
    pub idleness: Idleness,
    pub checkpoints: u64,
    /// The latest word of its shim, if it is watched.
    pub activity: watch::Sender<Option<api::Activity>>,
    /// What this run of the agent has measured of its GPUs, and when it last did.
    gpu_use: Used,
    last_probe: Option<Time>,
    pub ending: Option<Ending>,
    exit: Option<Exit>,
    /// The cluster as the job's own config has it. That of an adopted attempt is not known.
    config_version: Option<crate::client::ConfigVersion>,
}

/// What is needed of a launch once it has started.
fn outline(launch: &api::Launch) -> api::Launch {
    let (id, token, run_as, slice) = (launch.id, launch.token, launch.run_as.clone(), launch.slice.clone());
    let (attempt, submitted_unix_ms) = (launch.attempt, launch.submitted_unix_ms);
    api::Launch { id, attempt, submitted_unix_ms, token, run_as, slice, ..api::Launch::default() }
}

impl Attempt {
    pub fn identity(&self) -> Option<AttemptIdentity> {
        self.launch.as_deref().map(wire::identity_of_launch)
    }

    /// A probe's utilization stands for the time since the probe before.
    pub fn note_gpu_use(&mut self, time: Time, usage: api::Usage) {
        let since = self
            .last_probe
            .replace(time)
            .filter(|_| usage.utilization.is_some())
            .map_or(Span(0), |last| time - last);
        self.gpu_use = self.gpu_use.with(Used {
            max_gpu_memory: usage.used_mib.map(Mib),
            gpu_measured: since,
            gpu_busy: Span((since.0 as f64 * usage.utilization()) as u64),
            ..Used::default()
        });
    }

    pub fn used(&self, ending: &Ending) -> Option<Used> {
        let (max_memory, cpu_time) =
            (ending.used.max_memory_mib.map(Mib), ending.used.cpu_ms.map(Span::millis));
        Some(Used { max_memory, cpu_time, ..self.gpu_use }).filter(|used| *used != Used::default())
    }

    pub fn tell_of_shutdown(&self) {
        self.desire.send_modify(|desire| desire.is_shutting_down = true);
    }

    /// A job that was frozen, or waits for its image, has not left its GPUs idle by choice.
    pub fn idle_ms(&self) -> u64 {
        if self.is_past_its_fence() || self.is_pulling { 0 } else { self.idleness.millis() }
    }

    fn is_past_its_fence(&self) -> bool {
        self.desire.borrow().fence.is_some_and(|fence| now().0 >= fence)
    }

    fn move_fence(&mut self, fence: Time) {
        if self.is_past_its_fence() {
            self.idleness = Idleness::default();
        }
        self.desire.send_modify(|desire| desire.fence = Some(fence.0));
    }

    /// `None` once it has ended.
    fn running_as(&self) -> Option<&str> {
        self.launch.as_deref().filter(|_| self.ending.is_none()).map(|launch| &*launch.run_as)
    }

    /// The first reason counts.
    pub fn stop(&mut self, ending: Ending) {
        if self.desire.borrow().stop.is_none() {
            self.desire.send_modify(|desire| desire.stop = Some(ending));
        }
    }
}

impl State {
    pub(crate) fn adopt(&mut self, token: FencingToken) -> io::Result<()> {
        let Some(shim) = Shim::adopt(&self.home.paths, token)? else { return Ok(()) };
        tracing::info!("adopted the attempt with token {token}");
        let launch = attempt::launch(&self.home.paths, token).map(Arc::new);
        let log_bytes = self.settings.log_size.0 << 20;
        self.attempts.insert(token, Attempt { launch: launch.clone(), log_bytes, ..Attempt::default() });
        self.tenants.send_modify(|tenants| drop(tenants.insert(token, Tenant { launch, footprint: None })));
        self.read_footprint(token);
        self.reconciler.adopt(token);
        self.follow(token, shim);
        Ok(())
    }

    /// Of an adopted attempt, whose shim may have yet to write it.
    fn read_footprint(&mut self, token: FencingToken) {
        let Some(record) = attempt::record(&self.home.paths, token) else { return };
        let Some(footprint) = record.footprint else { return };
        // Otherwise it was wound up already, and its daemon has not died but been stopped.
        let is_client =
            |daemon: &&Daemon| record.ending.is_none() || self.check_runner.daemons.has(&daemon.uuid);
        footprint
            .mps
            .iter()
            .filter(is_client)
            .for_each(|daemon| self.check_runner.daemons.adopt(token, daemon));
        self.change_tenant(token, |tenant| tenant.footprint = Some(footprint.into()));
    }

    pub(crate) fn describe(&mut self, launch: &api::Launch) {
        self.change_tenant(launch.token, |tenant| tenant.launch = Some(outline(launch).into()));
    }

    fn change_tenant(&self, token: FencingToken, change: impl FnOnce(&mut Tenant)) {
        self.tenants.send_if_modified(|tenants| tenants.get_mut(&token).map(change).is_some());
    }

    fn follow(&mut self, token: FencingToken, shim: Shim) {
        self.output_ends.follow(token);
        let attempt = self.attempts.entry(token).or_default();
        let (desires, latest, news) =
            (attempt.desire.subscribe(), attempt.activity.clone(), self.news.clone());
        let on_activity = move |activity: api::Activity, is_news: bool| {
            latest.send_replace(Some(activity));
            if is_news {
                news.send(News::Activity(token));
            }
        };
        self.news.send_when_done(async move { News::Gone(token, shim.follow(desires, on_activity).await) });
    }

    /// The news may be a checkpoint, which a drain is waiting for.
    pub(crate) fn note_activity(&mut self, token: FencingToken) {
        let count =
            self.tenants.borrow().get(&token).and_then(|it| Some(it.footprint.as_ref()?.checkpoints()));
        if let Some(attempt) = self.attempts.get_mut(&token) {
            attempt.checkpoints = attempt.checkpoints.max(count.unwrap_or(0));
            self.is_dirty = true;
        }
    }

    pub fn act(&mut self) {
        for (token, step) in self.reconciler.steps(now()) {
            let mut desire = |change: &dyn Fn(&mut Desire)| {
                self.attempts.entry(token).or_default().desire.send_modify(change)
            };
            match step {
                Step::Notice => desire(&|desire| desire.notice = true),
                Step::Kill => {
                    let is_cancelled = self.reconciler.is_cancelled(token);
                    desire(&|desire| (desire.kill, desire.is_cancelled) = (true, is_cancelled));
                }
                Step::Fence(time) => self.attempts.entry(token).or_default().move_fence(time),
                Step::Start { fence, freezes } => {
                    desire(&|desire| desire.fence = fence.map(|time| time.0));
                    self.attempts.entry(token).or_default().freezes = freezes;
                    self.prepare(token);
                }
                Step::Skip => {
                    self.take_launch(token);
                    self.ended(token, called_off());
                }
                Step::Retire => {
                    let Attempt { exit, launch, .. } = self.attempts.remove(&token).unwrap_or_default();
                    exit.into_iter().for_each(|exit| exit.write(&self.home, token));
                    self.home.retire(token, launch.as_deref());
                }
            }
        }
    }

    fn take_launch(&mut self, token: FencingToken) -> Option<api::Launch> {
        let launch = self.launches.remove(&token)?;
        self.attempts.entry(token).or_default().launch = Some(outline(&launch).into());
        Some(launch)
    }

    fn launch_builder(&self) -> LaunchBuilder<'_> {
        let State { settings, machine, mps, inventory, home, client, .. } = self;
        LaunchBuilder { settings, machine, mps, inventory, home, client }
    }

    fn check_ready(&self) -> Result<(), Ending> {
        let not_started =
            |why| Ending::new(Blame::Loss, format!("was not started on {}: {why}", self.settings.name));
        self.why_not_ready().map(not_started).map_or(Ok(()), Err)
    }

    fn prepare(&mut self, token: FencingToken) {
        let launch = self.take_launch(token).expect("a desired state is taken only with all its launches");
        let setup =
            self.check_ready().and_then(|()| self.launch_builder().setup(&launch, &self.tenants.borrow()));
        let tenant = Tenant { launch: self.attempts[&token].launch.clone(), footprint: None };
        self.tenants.send_modify(|tenants| drop(tenants.insert(token, tenant)));
        match setup {
            Ok(setup) if launch.snapshot.is_some() || self.check_runner.must_prepare(&launch, &setup) => {
                let (check_runner, snapshots) = (self.check_runner.clone(), self.snapshots.clone());
                let mut desires = self.attempts[&token].desire.subscribe();
                self.news.send_when_done(async move {
                    let result = async {
                        snapshots.fetch(&launch, &mut desires).await?;
                        let daemon = check_runner.prepare(&launch, setup, desires.clone()).await?;
                        // Slow checks may have outlasted the archive.
                        snapshots.fetch(&launch, &mut desires).await.map(|()| daemon)
                    };
                    let result = result.await;
                    News::Prepared(launch.into(), result)
                });
            }
            setup => self.prepared(&launch, setup.map(|_| None)),
        }
    }

    pub(crate) fn prepared(&mut self, launch: &api::Launch, result: Result<Option<Daemon>, Ending>) {
        if let Err(ending) = result.and_then(|daemon| self.start(launch, daemon)) {
            self.gone(launch.token, ending, false);
        }
    }

    fn start(&mut self, launch: &api::Launch, daemon: Option<Daemon>) -> Result<(), Ending> {
        // As it is now: a notice may have come, or the fence have moved, while it was prepared.
        let (token, desire) = (launch.token, self.attempts[&launch.token].desire.borrow().clone());
        if desire.notice || desire.kill || desire.is_released {
            return Err(called_off());
        }
        desire.stop.clone().map_or(Ok(()), Err)?;
        self.check_ready()?;
        self.home.make_room();
        let siblings = self.attempts.values().filter(|other| other.running_as() == Some(&launch.run_as));
        let (usual, promised) = (self.settings.log_size.0 << 20, siblings.map(|other| other.log_bytes).sum());
        let log_bytes = output_shares::log_bytes(usual, promised, self.home.free_for_logs());
        let freezes = self.attempts[&token].freezes;
        let plan =
            self.launch_builder().plan(launch, daemon, desire, freezes, log_bytes, &self.tenants.borrow())?;
        let attempt = self.attempts.entry(token).or_default();
        (attempt.log_bytes, attempt.config_version) = (log_bytes, Some(self.client.config_version()));
        self.change_tenant(token, |tenant| tenant.footprint = Some(plan.footprint.clone().into()));
        let shim = Shim::start(&self.home.paths, &outline(launch), plan).map_err(Ending::node_fault)?;
        self.follow(token, shim);
        Ok(())
    }

    pub(crate) fn gone(&mut self, token: FencingToken, ending: Ending, has_run: bool) {
        let launch = self.tenants.borrow().get(&token).and_then(|tenant| tenant.launch.clone());
        match launch.filter(|launch| self.check_runner.must_wind_up(launch, &ending, has_run)) {
            Some(launch) => {
                let check_runner = self.check_runner.clone();
                self.news.send_when_done(async move {
                    News::Ended(token, check_runner.wind_up(&launch, ending, has_run).await)
                })
            }
            None => self.ended(token, ending),
        }
    }

    pub(crate) fn ended(&mut self, token: FencingToken, mut ending: Ending) {
        if ending.blame == Blame::Node {
            let why = ending.message.clone().unwrap_or_default();
            tracing::warn!("{why}");
            self.fault = Some((now() + REST, why));
        }
        self.drain_kernel_log();
        let mut tenant = None;
        self.tenants.send_modify(|tenants| tenant = tenants.remove(&token));
        for device in tenant.iter().flat_map(|tenant| tenant.launch.as_deref()).flat_map(devices_of) {
            self.occupancy.vacate(&device.uuid, now());
            let why_not_ready = self.inventory.offered(&device.uuid).and_then(|gpu| gpu.why_not_ready());
            if let Some(why) = why_not_ready.filter(|_| has_failed(&ending)) {
                ending.blame = Blame::Loss;
                ending.message = Some(format!("failed on GPU {}: {why}", device.index));
            }
        }
        let attempt = self.attempts.entry(token).or_default();
        if let Some(((xid, index), code @ 1..)) = attempt.xid.zip(ending.code) {
            let how = ending.message.unwrap_or(format!("exited with code {code}"));
            ending.message =
                Some(Text::clip(&format!("{how}; GPU {index} had Xid {xid} while it ran")).to_string());
        }
        let is_own_end =
            ending.blame == Blame::Nobody && !ending.was_noticed && !attempt.desire.borrow().kill;
        let job = tenant.and_then(|tenant| Some(tenant.launch?.id));
        attempt.exit = job.zip(ending.code).filter(|_| is_own_end).map(|(job, code)| Exit { job, code });
        (attempt.checkpoints, attempt.idleness) = (ending.checkpoints, Idleness::default());
        (attempt.ending, attempt.is_pulling) = (Some(ending), false);
        self.reconciler.ended(token);
        self.is_dirty = true;
    }

    /// Squares an attempt that the ledger wants with what has been here under its token. Only a ledger
    /// that was restored, or whose disks were put back, can want a token that was used for anything else.
    pub(crate) fn recognize(&mut self, wanted: &api::Wanted, is_from_backup: bool, is_recovering: bool) {
        let (token, meant) = (wanted.token, wanted.identity.as_ref().map(wire::identity_from));
        let is_same = |here: Option<AttemptIdentity>| Some(here?.is_same(meant.as_ref()?));
        if let Some(attempt) = self.attempts.get(&token) {
            if is_same(attempt.identity()) == Some(false) {
                tracing::warn!(
                    "the cluster has given token {token} to another job, so its attempt here is killed"
                );
                self.reconciler.disown(token);
            }
            return;
        }
        let log = self.home.paths.log(token);
        let has_log = log.exists();
        let has_been_here = has_log && is_same(identity_in(&log)).unwrap_or(is_from_backup);
        if has_log && !has_been_here {
            self.home.delete_log(token);
        }
        // During a recovery none is started, since a client that the ledger has not heard of may have the GPUs.
        if has_been_here || (is_from_backup && is_recovering) {
            self.take_launch(token);
            self.ended(token, past::ending(&self.home, token));
        }
    }

    /// Passes on the warning of a time limit, and what a notice is for.
    pub(crate) fn follow_causes(&self, wanted: &api::Wanted) {
        let has_any = wanted.is_warned || wanted.is_timed_out || wanted.is_hung;
        if let Some(attempt) = self.attempts.get(&wanted.token).filter(|_| has_any) {
            attempt.desire.send_modify(|desire| {
                desire.is_warned |= wanted.is_warned;
                desire.is_timed_out |= wanted.is_timed_out;
                desire.is_hung |= wanted.is_hung;
            });
        }
    }

    /// The job's command has ended on another node, and this one was only held for its steps.
    pub(crate) fn release(&mut self, token: FencingToken) {
        match self.attempts.get(&token) {
            Some(attempt) => attempt.desire.send_modify(|desire| desire.is_released = true),
            None => {
                self.take_launch(token);
                self.ended(token, called_off());
            }
        }
    }

    /// A job may outlast the cluster's CA, its coordinators and this agent's token.
    fn renew_job_configs(&mut self) {
        let version = Some(self.client.config_version());
        for attempt in
            self.attempts.values_mut().filter(|it| it.ending.is_none() && it.config_version != version)
        {
            if let Some(launch) = &attempt.launch {
                attempt
                    .desire
                    .send_modify(|desire| desire.client_config = Some(self.client.config_for_job(launch)));
                attempt.config_version = version.clone();
            }
        }
    }

    fn share_output_rate(&self) {
        let mut running = BTreeMap::<&str, u64>::new();
        self.attempts
            .values()
            .filter_map(Attempt::running_as)
            .for_each(|it| *running.entry(it).or_default() += 1);
        for attempt in self.attempts.values() {
            let rate = attempt.running_as().map(|account| output_shares::bytes_per_second(running[account]));
            attempt.desire.send_if_modified(|desire| {
                std::mem::replace(&mut desire.output_bytes_per_second, rate) != rate
            });
        }
    }

    /// What no news tells of: checkpoints, pulls, and daemons that have died.
    pub fn look_after_jobs(&mut self) {
        let is_unread = |token: &FencingToken, tenant: &Tenant| {
            tenant.footprint.is_none() && self.home.paths.attempt(*token).exists()
        };
        let unread: Vec<_> =
            self.tenants.borrow().iter().filter(|(token, it)| is_unread(token, it)).map(|it| *it.0).collect();
        unread.into_iter().for_each(|token| self.read_footprint(token));
        self.share_output_rate();
        self.renew_job_configs();
        let orphans = self.check_runner.daemons.orphans();
        for (token, tenant) in self.tenants.borrow().iter() {
            let attempt = self.attempts.entry(*token).or_default();
            let count = tenant.footprint.as_ref().map_or(0, |footprint| footprint.checkpoints());
            self.is_dirty |= count > attempt.checkpoints;
            attempt.checkpoints = attempt.checkpoints.max(count);
            let is_pulling = tenant.footprint.as_ref().is_some_and(|footprint| footprint.is_pulling());
            if std::mem::replace(&mut attempt.is_pulling, is_pulling) {
                attempt.idleness = Idleness::default();
            }
            if (attempt.desire.borrow().notice || self.shutdown.is_some()) && !attempt.is_killed {
                attempt.is_killed = attempt::record(&self.home.paths, *token).is_some_and(|it| it.is_killed);
            }
            if orphans.contains(token) {
                attempt.stop(Ending::new(Blame::Loss, ORPHANED));
            }
        }
    }
}
