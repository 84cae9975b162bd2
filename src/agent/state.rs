//! All that the agent knows, and what it tells the cluster. `jobs` and `findings` take in its news.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use tokio::sync::watch;

use super::devices::daemons::Daemons;
use super::devices::driver::Driver;
use super::devices::occupancy::Occupancy;
use super::devices::roster::Roster;
use super::devices::usage::Tenants;
use super::devices::xids::Xids;
use super::home::Home;
use super::jobs::check_runner::CheckRunner;
use super::jobs::lifecycle::Attempt;
use super::jobs::output_ends::OutputEnds;
use super::jobs::past::Recollection;
use super::jobs::snapshots::Snapshots;
use super::maintenance::checks::Checks;
use super::maintenance::diagnostic::Diagnostic;
use super::maintenance::remediation::{Maintenance, Means, boot_in};
use super::news::{News, NewsSender};
use super::readiness::{self, Readiness};
use super::shutdown::{self, Shutdown};
use super::{Inventory, Machine, Settings};
use crate::client::now;
use crate::device::mps::Control;
use crate::model::{FORMAT, FencingToken, Reconciler, Span, Time};
use crate::shim::record::{Blame, Ending};
use crate::wire::{self, api};

/// The hardware is sent this often even if the ledger has it, in case a late report has undone it.
const RESEND: Span = Span::secs(60);

pub struct State {
    pub settings: Settings,
    pub home: Home,
    pub reconciler: Reconciler,
    pub xids: Xids,
    pub output_ends: OutputEnds,
    /// There is news for the ledger.
    pub is_dirty: bool,
    pub readiness: Readiness,
    pub shutdown: Option<Shutdown>,
    /// From the last probe, if the GPUs have figures.
    pub(super) measured: Option<api::MeasureRequest>,
    /// Some image has been pulled, so the leader must hear when no pull is left.
    has_pulled: bool,
    pub(super) machine: Machine,
    pub(super) mps: Control,
    pub(super) roster: Roster,
    pub(super) inventory: Inventory,
    pub(super) occupancy: Occupancy,
    pub(super) maintenance: Maintenance,
    pub(super) check_runner: CheckRunner,
    pub(super) snapshots: Arc<Snapshots>,
    /// Only for making jobs' credentials.
    pub(super) client: crate::client::Client,
    pub(super) news: NewsSender,
    pub(super) attempts: BTreeMap<FencingToken, Attempt>,
    /// Those of `attempts` that have not ended.
    pub(super) tenants: watch::Sender<Tenants>,
    /// Of the attempts that are wanted and not started.
    pub(super) launches: BTreeMap<FencingToken, api::Launch>,
    pub(super) hardware: Option<api::Node>,
    pub(super) send_hardware_at: Time,
    /// `None` until the agent has looked at its GPUs and run its checks.
    pub(super) symptoms: Option<Vec<api::Symptom>>,
    /// Until when the node rests, and why.
    pub(super) fault: Option<(Time, String)>,
    objection: Option<String>,
    /// While the cluster recovers from a restore.
    recollection: Option<Recollection>,
}

impl State {
    pub fn new(
        settings: Settings,
        home: Home,
        cluster: &str,
        client: crate::client::Client,
        news: NewsSender,
    ) -> io::Result<State> {
        let (machine, dir, tenants) = (Machine::examine(&settings), home.dir(), watch::Sender::default());
        let mps = settings.mps_control(cluster);
        let snapshots = Snapshots::new(dir, &settings.name, client.clone());
        let driver = Arc::new(Driver::new(&settings, dir, mps.clone(), tenants.subscribe(), news.clone()));
        let check_runner = CheckRunner {
            checks: Checks::new(settings.checks.clone(), &settings.name, dir, news.clone()).into(),
            daemons: Daemons::new(mps.clone(), machine.cgroup.clone(), dir, driver.clone(), news.clone())
                .into(),
            diagnostic: Diagnostic::new(&settings, dir, news.clone()).into(),
            driver,
        };
        let mut state = State {
            inventory: Inventory::new(&settings, cluster, home.id),
            roster: Roster::open(&settings, dir),
            xids: Xids::new(dir, boot_in(&settings.boot_file).unwrap_or(0)),
            maintenance: Maintenance::new(&settings, dir),
            settings,
            home,
            reconciler: Reconciler::default(),
            output_ends: OutputEnds::default(),
            is_dirty: true,
            readiness: Readiness::Unknown,
            shutdown: None,
            measured: None,
            has_pulled: false,
            machine,
            mps,
            occupancy: Occupancy::default(),
            check_runner,
            snapshots: snapshots.into(),
            client,
            news,
            attempts: BTreeMap::new(),
            tenants,
            launches: BTreeMap::new(),
            hardware: None,
            send_hardware_at: Time(0),
            symptoms: None,
            fault: None,
            objection: None,
            recollection: None,
        };
        state.home.retired().for_each(|token| state.output_ends.follow(token));
        for token in state.home.attempts()? {
            state.adopt(token)?;
        }
        tokio::spawn(state.check_runner.driver.clone().look_forever());
        tokio::spawn(state.check_runner.checks.clone().run_forever());
        tokio::spawn(state.check_runner.daemons.clone().tidy_forever());
        let CheckRunner { diagnostic, checks, .. } = state.check_runner.clone();
        tokio::spawn(diagnostic.retest_forever(checks, state.tenants.subscribe()));
        tokio::spawn(state.snapshots.clone().tidy_forever());
        tokio::spawn(readiness::watch_until_ready(state.settings.clone(), state.news.clone()));
        Ok(state)
    }

    pub fn take_in(&mut self, news: News) {
        match news {
            News::Prepared(launch, result) => return self.prepared(&launch, result),
            News::Activity(token) => return self.note_activity(token),
            News::Gone(token, ending) => return self.gone(token, ending, true),
            News::Ended(token, ending) => return self.ended(token, ending),
            News::Saw(sight) => self.saw(sight),
            News::Readiness(readiness) if readiness == self.readiness => return,
            News::Readiness(readiness) => {
                if let Readiness::Waiting(obstacle) = &readiness {
                    tracing::info!("no job starts yet: {obstacle}");
                }
                (self.readiness, self.is_dirty) = (readiness, true);
            }
            News::Symptoms => {}
            News::MigEnabled(uuid, result) => self.maintenance.note_enabled(uuid, result),
            News::Treated(all) => {
                self.drain_kernel_log();
                all.into_iter().for_each(|treated| self.maintenance.note_treated(treated));
                self.is_dirty = true;
            }
            News::ResetBlocked(id, blocked) => self.maintenance.note_blocked(id, blocked),
            News::Rebooted(result) => {
                self.maintenance.note_rebooted(result);
                self.is_dirty = true;
            }
        }
        self.review();
    }

    /// The attempts that the ledger need not describe.
    pub fn known(&self) -> Vec<FencingToken> {
        let tenants = self.tenants.borrow();
        let described =
            self.attempts.keys().filter(|it| tenants.get(it).is_none_or(|it| it.launch.is_some()));
        described.chain(self.launches.keys()).copied().collect()
    }

    pub fn desired(&mut self, response: api::PollResponse) {
        let api::PollResponse { stamp, mut wanted, backup_token, is_recovering, .. } = response;
        for launch in wanted.iter_mut().filter_map(|wanted| wanted.launch.take()) {
            match self.attempts.contains_key(&launch.token) {
                true => self.describe(&launch),
                false => drop(self.launches.insert(launch.token, launch)),
            }
        }
        for (token, meant) in wanted.iter().filter_map(|it| Some((it.token, it.identity.as_ref()?))) {
            let is_another =
                |launch: &api::Launch| !wire::identity_of_launch(launch).is_same(&wire::identity_from(meant));
            if self.launches.get(&token).is_some_and(is_another) {
                self.launches.remove(&token);
            }
        }
        // Otherwise the response was full, and the next brings more.
        let is_whole = wanted
            .iter()
            .all(|it| self.attempts.contains_key(&it.token) || self.launches.contains_key(&it.token));
        let wants: BTreeMap<_, _> = wanted.iter().map(|it| (it.token, wire::want_from(it))).collect();
        if is_whole && self.reconciler.desire(stamp, wants.clone()) {
            self.launches.retain(|token, _| wants.contains_key(token));
            for wanted in &wanted {
                self.recognize(wanted, Some(wanted.token) <= backup_token, is_recovering);
                self.follow_causes(wanted);
                if wanted.is_released {
                    self.release(wanted.token);
                }
            }
            self.recollection = backup_token.filter(|_| is_recovering).map(Recollection::after);
        }
    }

    /// What the leader is to show of this node, if there is anything.
    pub fn measurements(&mut self) -> Option<api::MeasureRequest> {
        let pulling: Vec<_> =
            self.attempts.iter().filter(|(_, attempt)| attempt.is_pulling).map(|(&token, _)| token).collect();
        self.has_pulled |= !pulling.is_empty();
        let blank = || api::MeasureRequest { node: self.settings.name.clone(), ..Default::default() };
        let measured = self.measured.clone().or_else(|| self.has_pulled.then(blank))?;
        Some(api::MeasureRequest { pulling, ..measured })
    }

    /// Why the machine cannot start a job, though it may have been granted one.
    pub(super) fn why_not_ready(&self) -> Option<String> {
        match &self.readiness {
            _ if self.shutdown.is_some() => Some(shutdown::PROBLEM.into()),
            Readiness::Unknown => Some("its agent is checking its mounts and accounts".into()),
            Readiness::Waiting(obstacle) => Some(obstacle.clone()),
            Readiness::Ready => None,
        }
    }

    fn problem(&mut self) -> Option<String> {
        if !self.home.has_room() {
            self.home.make_room();
        }
        let resting = self.fault.as_ref().filter(|(until, _)| now() < *until).map(|(_, why)| why.clone());
        let blind = || self.inventory.failure.clone().unwrap_or("its agent is looking for its GPUs".into());
        let checking = || self.symptoms.is_none().then(|| "its agent is running its checks".into());
        let disk = || (!self.home.has_room()).then(|| "the disk of its agent's directory is full".into());
        self.why_not_ready()
            .or_else(|| self.hardware.is_none().then(blind))
            .or_else(checking)
            .or_else(disk)
            .or(resting)
    }

    pub fn report(&mut self) -> api::ReportRequest {
        self.is_dirty = false;
        let (problem, findings) = (self.problem(), self.findings());
        // A failure waits for the first round of checks, since the findings may have its cause.
        let is_checking = findings.is_none() && self.inventory.has_looked();
        let is_due = |ending: &&Ending| !is_checking || ending.code == Some(0);
        let attempts = self.attempts.iter().map(|(&token, attempt)| api::AttemptState {
            token,
            checkpoints: attempt.checkpoints,
            ending: attempt.ending.as_ref().filter(is_due).map(|ending| ending_to(attempt, ending)),
            idle_ms: attempt.idle_ms(),
            identity: attempt.identity().as_ref().map(wire::identity_to),
            is_killed: attempt.is_killed,
            xid: attempt.xid.map(|(code, _)| code),
            activity: attempt.activity.borrow().clone(),
        });
        api::ReportRequest {
            node: self.settings.name.clone(),
            agent: self.home.id,
            run: self.home.run,
            ttl_ms: self.settings.ttl.as_millis(),
            hardware: self.hardware.clone().filter(|_| now() >= self.send_hardware_at),
            stamp: self.reconciler.stamp(),
            attempts: attempts.collect(),
            problem,
            is_shutting_down: self.shutdown.is_some(),
            format: Some(FORMAT.into()),
            boot: self.maintenance.boot(),
            findings,
            recalled: self.recollection.as_mut().map(|it| it.list(&self.home)).unwrap_or_default(),
        }
    }

    /// `hardware` is what the report carried.
    pub fn heard(&mut self, sent: Time, hardware: Option<api::Node>, response: api::ReportResponse) {
        if response.stamp > 0 {
            self.obey(&response);
        }
        let heard = wire::heard_from(response);
        self.reconciler.heard(sent, &heard);
        if heard.stamp == 0 {
            self.send_hardware_at = Time(0);
            self.is_dirty |= hardware.is_none() && self.hardware.is_some();
        } else if hardware.is_some() && hardware == self.hardware {
            if let Some(objection) = heard.objection.as_ref().filter(|_| heard.objection != self.objection) {
                tracing::warn!("the cluster did not take all of this node: {objection}");
            }
            let _only_a_hint = crate::config::files::private().open(self.home.dir().join(super::READY_FILE));
            self.objection = heard.objection.clone();
            self.send_hardware_at = if self.objection.is_some() { Time(0) } else { now() + RESEND };
        }
    }

    fn obey(&mut self, orders: &api::ReportResponse) {
        self.occupancy.idle_utilization = orders.idle_utilization;
        // Until then no GPU is known, and the next answer has the same orders.
        if self.symptoms.is_some() {
            self.is_dirty |= self.xids.were_heard();
            let (settings, inventory, tenants) = (&self.settings, &self.inventory, &self.tenants.borrow());
            self.maintenance.obey(
                orders,
                &Means { settings, inventory, tenants, check_runner: &self.check_runner, news: &self.news },
            );
        }
    }
}

fn ending_to(attempt: &Attempt, ending: &Ending) -> api::Ending {
    let kind = match ending.blame {
        Blame::Nobody => api::ending::Kind::Exited,
        Blame::Job => api::ending::Kind::NotStarted,
        Blame::Loss | Blame::Node => api::ending::Kind::Lost,
        Blame::Excess => api::ending::Kind::OverLease,
    };
    api::Ending {
        kind: kind.into(),
        code: ending.code.map(Into::into),
        message: ending.message.clone(),
        was_noticed: ending.was_noticed,
        ran_ms: ending.ran_ms,
        was_killed: ending.was_killed,
        was_out_of_memory: ending.was_out_of_memory,
        used: attempt.used(ending).as_ref().map(wire::used_to),
    }
}
