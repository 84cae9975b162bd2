//! The slow work around a job, which runs aside from the loop: making its GPUs ready for it, and
//! for whatever comes after it.
//!
//! Each step can be repeated. An agent that dies in the middle has either left no trace of the
//! attempt, and starts it afresh, or adopts its ending and winds it up again.

use std::sync::Arc;

use tokio::sync::watch;

use crate::agent::devices::daemons::{Daemons, Need};
use crate::agent::devices::driver::Driver;
use crate::agent::devices_of;
use crate::agent::maintenance::checks::{Checks, Phase};
use crate::agent::maintenance::diagnostic::Diagnostic;
use crate::device::Action;
use crate::device::mps::{Daemon, Tenant};
use crate::shim::Desire;
use crate::shim::account::Account;
use crate::shim::record::{Blame, Ending};
use crate::wire::api;

pub const ORPHANED: &str = "was stopped, because its MPS daemon died or broke";

#[derive(Clone)]
pub struct CheckRunner {
    pub driver: Arc<Driver>,
    pub checks: Arc<Checks>,
    pub daemons: Arc<Daemons>,
    pub diagnostic: Arc<Diagnostic>,
}

/// What must be done to a job's GPU before it can start.
#[derive(Default)]
pub struct Setup {
    pub instance: Option<Action>,
    /// With why it may not run as root.
    pub mps: Option<(Need, Option<&'static str>)>,
}

/// As for a job that got notice before it began.
pub fn called_off() -> Ending {
    Ending { was_noticed: true, ran_ms: Some(0), ..Ending::default() }
}

pub fn has_failed(ending: &Ending) -> bool {
    matches!(ending.blame, Blame::Nobody | Blame::Job) && ending.code != Some(0) && !ending.was_noticed
}

impl CheckRunner {
    fn with_mps<'a>(&self, launch: &'a api::Launch) -> Vec<&'a str> {
        devices_of(launch).iter().map(|device| &*device.uuid).filter(|uuid| self.daemons.has(uuid)).collect()
    }

    pub fn must_prepare(&self, launch: &api::Launch, setup: &Setup) -> bool {
        let has_setup = setup.instance.is_some() || setup.mps.is_some();
        has_setup || self.checks.has(Phase::Before) || !self.with_mps(launch).is_empty()
    }

    /// A notice cuts the checks short. A change to the GPU is seen through, so that its state is known.
    pub async fn prepare(
        &self,
        launch: &api::Launch,
        setup: Setup,
        mut desires: watch::Receiver<Desire>,
    ) -> Result<Option<Daemon>, Ending> {
        let unready = |what: &str, why: String| Ending::new(Blame::Node, format!("{what}: {why}"));
        for uuid in self.with_mps(launch).into_iter().filter(|_| setup.mps.is_none()) {
            self.daemons.clear(uuid).await.map_err(|why| unready("a job cannot be started", why))?;
        }
        let veto = tokio::select! {
            veto = self.checks.run_for_job(Phase::Before, launch) => veto,
            _ = desires.wait_for(|desire| desire.notice || desire.kill) => return Err(called_off()),
        };
        if let Some(veto) = veto {
            // If the cluster keeps the unit in service, only the node's rest slows a round of requeues.
            let blame = if veto.was_known { Blame::Node } else { Blame::Loss };
            return Err(Ending::new(blame, format!("was not started: {}", veto.reason)));
        }
        if let Some(action) = setup.instance {
            self.driver.act(action).await.map_err(|why| unready("a MIG instance cannot be made", why))?;
        }
        let Some((need, no_root)) = setup.mps else { return Ok(None) };
        let name = launch.run_as.clone();
        let account = tokio::task::spawn_blocking(move || Account::for_job(&name, no_root)).await;
        let Account { uid, gid, .. } = account.map_err(|error| Ending::node_fault(error.into()))??;
        let joined = self.daemons.join(launch.token, Tenant { uid, gid }, need).await;
        joined.map(Some).map_err(|why| unready("MPS cannot be set up", why))
    }

    pub fn must_wind_up(&self, launch: &api::Launch, ending: &Ending, has_run: bool) -> bool {
        let may_be_the_gpu = has_failed(ending) && !devices_of(launch).is_empty();
        !self.with_mps(launch).is_empty() || (has_run && (may_be_the_gpu || self.checks.has(Phase::After)))
    }

    pub async fn wind_up(&self, launch: &api::Launch, mut ending: Ending, has_run: bool) -> Ending {
        for uuid in self.with_mps(launch) {
            // A client may fail of its daemon's death before the agent has seen that.
            if self.daemons.leave(launch.token, uuid).await && has_failed(&ending) {
                (ending.blame, ending.message) = (Blame::Loss, Some(ORPHANED.into()));
            }
        }
        let is_checked = has_run && self.checks.has(Phase::After);
        if is_checked {
            self.checks.run_for_job(Phase::After, launch).await;
        }
        // After a check too, whose own use of the GPU the last look may have seen.
        if has_run && (is_checked || has_failed(&ending)) && !devices_of(launch).is_empty() {
            self.driver.clone().look_briefly().await;
        }
        ending
    }
}
