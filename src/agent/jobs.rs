//! An attempt as the loop sees it: prepared, run by its shim, wound up, and ended. The slow steps
//! are skipped when there is nothing to do in them.

use std::io;
use std::sync::Arc;

use tokio::sync::watch;

use super::attempt::{self, Shim};
use super::crew::{ORPHANED, called_off};
use super::devices_of;
use super::news::News;
use super::occupancy::Idleness;
use super::past::{self, Exit};
use super::plan::Outfitter;
use super::state::State;
use super::usage::Tenant;
use crate::client::now;
use crate::device::mps::Daemon;
use crate::model::{Name, Span, Step, Time, Token};
use crate::shim::record::{Blame, Ending};
use crate::shim::{Desire, STOP_GRACE};
use crate::wire::api;

/// After failing to start a job, the node takes none for this long.
const REST: Span = Span::secs(5);

#[derive(Default)]
pub struct Attempt {
    desire: watch::Sender<Desire>,
    /// Its shim is from before [`Desire::stop`], so the agent stops it with a notice and a kill.
    has_old_shim: bool,
    /// When that kill is due.
    kill_at: Option<Time>,
    /// The first that one of its GPUs had while it ran: the code, and the GPU's index.
    pub xid: Option<(u32, u32)>,
    pub idleness: Idleness,
    pub checkpoints: u64,
    pub ending: Option<Ending>,
    exit: Option<Exit>,
}

/// What is needed of a launch once it has started.
fn outline(launch: &api::Launch) -> api::Launch {
    let (id, token, run_as, slice) = (launch.id, launch.token, launch.run_as.clone(), launch.slice.clone());
    api::Launch { id, token, run_as, slice, ..api::Launch::default() }
}

impl Attempt {
    /// The first reason counts.
    pub fn stop(&mut self, ending: Ending) {
        if self.desire.borrow().stop.is_none() {
            self.kill_at = self.has_old_shim.then(|| now() + STOP_GRACE);
            self.desire.send_modify(|desire| {
                desire.notice |= self.has_old_shim;
                desire.stop = Some(ending);
            });
        }
    }
}

impl State {
    pub(super) fn adopt(&mut self, token: Token) -> io::Result<()> {
        let Some(shim) = Shim::adopt(&self.home.paths, token)? else { return Ok(()) };
        tracing::info!("adopted the attempt with token {token}");
        let launch = attempt::launch(&self.home.paths, token).map(Arc::new);
        self.attempts.insert(token, Attempt { has_old_shim: launch.is_none(), ..Attempt::default() });
        self.tenants.send_modify(|tenants| drop(tenants.insert(token, Tenant { launch, footprint: None })));
        self.read_footprint(token);
        self.steward.adopt(token);
        self.follow(token, shim);
        Ok(())
    }

    /// Of an adopted attempt, whose shim may have yet to write it.
    fn read_footprint(&mut self, token: Token) {
        let Some(record) = attempt::record(&self.home.paths, token) else { return };
        let Some(footprint) = record.footprint else { return };
        // Otherwise it was wound up already, and its daemon has not died but been stopped.
        let is_client = |daemon: &&Daemon| record.ending.is_none() || self.crew.daemons.has(&daemon.uuid);
        footprint.mps.iter().filter(is_client).for_each(|daemon| self.crew.daemons.adopt(token, daemon));
        self.change_tenant(token, |tenant| tenant.footprint = Some(footprint.into()));
    }

    pub(super) fn describe(&mut self, launch: &api::Launch) {
        self.change_tenant(launch.token, |tenant| tenant.launch = Some(outline(launch).into()));
    }

    fn change_tenant(&self, token: Token, change: impl FnOnce(&mut Tenant)) {
        self.tenants.send_if_modified(|tenants| tenants.get_mut(&token).map(change).is_some());
    }

    fn follow(&mut self, token: Token, shim: Shim) {
        let desires = self.attempts.entry(token).or_default().desire.subscribe();
        self.news.send_when_done(async move { News::Gone(token, shim.follow(desires).await) });
    }

    pub fn act(&mut self) {
        for (token, step) in self.steward.steps(now()) {
            let mut desire = |change: &dyn Fn(&mut Desire)| {
                self.attempts.entry(token).or_default().desire.send_modify(change)
            };
            match step {
                Step::Notice => desire(&|desire| desire.notice = true),
                Step::Fence(time) => desire(&|desire| desire.fence = Some(time.0)),
                Step::Kill => desire(&|desire| desire.kill = true),
                Step::Start { fence } => {
                    desire(&|desire| desire.fence = fence.map(|time| time.0));
                    self.prepare(token);
                }
                Step::Skip => {
                    self.launches.remove(&token);
                    self.ended(token, called_off());
                }
                Step::Retire => {
                    let exit = self.attempts.remove(&token).and_then(|attempt| attempt.exit);
                    exit.into_iter().for_each(|exit| exit.write(&self.home, token));
                    self.home.retire(token);
                }
            }
        }
    }

    fn outfitter(&self) -> Outfitter<'_> {
        let State { settings, machine, mps, inventory, home, .. } = self;
        Outfitter { settings, machine, mps, inventory, home }
    }

    fn prepare(&mut self, token: Token) {
        let launch =
            self.launches.remove(&token).expect("a desired state is taken only with all its launches");
        let setup = self.outfitter().setup(&launch, &self.tenants.borrow());
        let tenant = Tenant { launch: Some(outline(&launch).into()), footprint: None };
        self.tenants.send_modify(|tenants| drop(tenants.insert(token, tenant)));
        match setup {
            Ok(setup) if self.crew.must_prepare(&launch, &setup) => {
                let (crew, desires) = (self.crew.clone(), self.attempts[&token].desire.subscribe());
                self.news.send_when_done(async move {
                    let result = crew.prepare(&launch, setup, desires).await;
                    News::Prepared(launch.into(), result)
                });
            }
            setup => self.prepared(&launch, setup.map(|_| None)),
        }
    }

    pub(super) fn prepared(&mut self, launch: &api::Launch, result: Result<Option<Daemon>, Ending>) {
        if let Err(ending) = result.and_then(|daemon| self.start(launch, daemon)) {
            self.gone(launch.token, ending, false);
        }
    }

    fn start(&mut self, launch: &api::Launch, daemon: Option<Daemon>) -> Result<(), Ending> {
        // As it is now: a notice may have come, or the fence have moved, while it was prepared.
        let (token, desire) = (launch.token, self.attempts[&launch.token].desire.borrow().clone());
        if desire.notice || desire.kill {
            return Err(called_off());
        }
        desire.stop.clone().map_or(Ok(()), Err)?;
        let plan = self.outfitter().plan(launch, daemon, desire)?;
        self.change_tenant(token, |tenant| tenant.footprint = Some(plan.footprint.clone().into()));
        self.home.make_room();
        let shim = Shim::start(&self.home.paths, &outline(launch), plan).map_err(Ending::node_fault)?;
        self.follow(token, shim);
        Ok(())
    }

    pub(super) fn gone(&mut self, token: Token, mut ending: Ending, has_run: bool) {
        let attempt = self.attempts.entry(token).or_default();
        let was_cut_short = attempt.kill_at.take().is_some() && ending.was_noticed;
        if let Some(stop) = attempt.desire.borrow().stop.clone().filter(|_| was_cut_short) {
            ending = Ending { code: ending.code, checkpoints: ending.checkpoints, ..stop };
        }
        let launch = self.tenants.borrow().get(&token).and_then(|tenant| tenant.launch.clone());
        match launch.filter(|launch| self.crew.must_wind_up(launch, &ending, has_run)) {
            Some(launch) => {
                let crew = self.crew.clone();
                self.news.send_when_done(async move {
                    News::Ended(token, crew.wind_up(&launch, ending, has_run).await)
                })
            }
            None => self.ended(token, ending),
        }
    }

    pub(super) fn ended(&mut self, token: Token, mut ending: Ending) {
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
        }
        let attempt = self.attempts.entry(token).or_default();
        if let Some(((xid, index), code @ 1..)) = attempt.xid.zip(ending.code) {
            let how = ending.message.unwrap_or(format!("exited with code {code}"));
            ending.message =
                Some(Name::clip(&format!("{how}; GPU {index} had Xid {xid} while it ran")).to_string());
        }
        let is_own_end =
            ending.blame == Blame::Nobody && !ending.was_noticed && !attempt.desire.borrow().kill;
        let job = tenant.and_then(|tenant| Some(tenant.launch?.id));
        attempt.exit = job.zip(ending.code).filter(|_| is_own_end).map(|(job, code)| Exit { job, code });
        (attempt.checkpoints, attempt.idleness) = (ending.checkpoints, Idleness::default());
        attempt.ending = Some(ending);
        self.steward.ended(token);
        self.is_dirty = true;
    }

    /// If the attempt has been here and is over, says so again. Only a restored ledger can want one such.
    /// While that recovers none is started, since a client that it has not heard of may have the GPUs.
    pub(super) fn recall(&mut self, token: Token, is_recovering: bool) {
        if !self.attempts.contains_key(&token) && (is_recovering || self.home.paths.log(token).exists()) {
            self.launches.remove(&token);
            self.ended(token, past::ending(&self.home, token));
        }
    }

    /// What no news tells of: checkpoints, and daemons that have died.
    pub fn look_after_jobs(&mut self) {
        let is_unread = |token: &Token, tenant: &Tenant| {
            tenant.footprint.is_none() && self.home.paths.attempt(*token).exists()
        };
        let unread: Vec<_> =
            self.tenants.borrow().iter().filter(|(token, it)| is_unread(token, it)).map(|it| *it.0).collect();
        unread.into_iter().for_each(|token| self.read_footprint(token));
        let orphans = self.crew.daemons.orphans();
        for (token, tenant) in self.tenants.borrow().iter() {
            let attempt = self.attempts.entry(*token).or_default();
            let count = tenant.footprint.as_ref().map_or(0, |footprint| footprint.checkpoints());
            self.is_dirty |= count > attempt.checkpoints;
            attempt.checkpoints = attempt.checkpoints.max(count);
            if orphans.contains(token) {
                attempt.stop(Ending::new(Blame::Loss, ORPHANED));
            }
            if attempt.kill_at.is_some_and(|time| now() >= time) {
                attempt.desire.send_modify(|desire| desire.kill = true);
            }
        }
    }
}
