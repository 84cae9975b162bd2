//! Carries out the cluster's orders for the hardware: treatments, turning MIG on, and a reboot.
//! Each answer repeats them, so each is remembered for as long as it is asked for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::checks::about_gpus;
use super::command;
use super::monitors::Monitors;
use super::reset::{Blocked, Reset, ResetError};
use crate::agent::Settings;
use crate::agent::devices::inventory::Inventory;
use crate::agent::devices::usage::{self, Tenants};
use crate::agent::jobs::check_runner::CheckRunner;
use crate::agent::news::{News, NewsSender};
use crate::agent::stored::Stored;
use crate::device::{Action, Device};
use crate::wire::api;

const REBOOT_TIMEOUT: Duration = Duration::from_secs(300);
const MIG_AGAIN: Duration = Duration::from_secs(60);

enum Progress {
    Running,
    /// It is run again once the processes have let go of the GPU.
    Blocked(Blocked),
    Done(api::Treated),
}

pub struct Maintenance {
    treatments: BTreeMap<u64, Progress>,
    monitors: Arc<Monitors>,
    /// `None` while MIG is being turned on; then why that failed, and when to try again.
    enabling: BTreeMap<String, Option<(String, Instant)>>,
    is_reboot_begun: bool,
    reboot_failure: Option<String>,
    boot_file: PathBuf,
    boot: Option<u64>,
    pretended_boots: u64,
    pretended_file: Stored<u64>,
}

/// What an order is carried out with.
pub struct Means<'a> {
    pub settings: &'a Settings,
    pub inventory: &'a Inventory,
    pub tenants: &'a Tenants,
    pub check_runner: &'a CheckRunner,
    pub news: &'a NewsSender,
}

pub fn boot_in(file: &Path) -> Option<u64> {
    u64::from_str_radix(&crate::agent::tag(std::fs::read_to_string(file).ok()?.trim())[..16], 16).ok()
}

impl Means<'_> {
    fn is_idle(&self, uuid: &str) -> bool {
        usage::is_idle(self.tenants, uuid)
    }

    fn treat(&self, treatment: &api::Treatment, monitors: Arc<Monitors>) {
        let is_meant = |gpu: &&Device| treatment.gpu.as_ref().is_none_or(|uuid| *uuid == gpu.uuid);
        let meant = self.inventory.offered_gpus().filter(is_meant);
        let idle = meant.filter(|gpu| self.is_idle(&gpu.uuid)).map(|gpu| gpu.uuid.clone()).collect();
        let reset = treatment.gpu.as_ref().filter(|_| treatment.reset).map_or(Ok(None), |uuid| {
            Reset::of(self.inventory.offered(uuid).ok_or("its agent does not have it")?, self.settings)
        });
        let (id, check_runner) = (treatment.id, self.check_runner.clone());
        self.news.send_when_done(async move {
            let pause = check_runner.checks.pause().await;
            let result = match reset {
                Ok(Some(reset)) => reset.run(&check_runner, &monitors).await,
                Ok(None) => Ok(()),
                Err(why) => Err(ResetError::Failed(why)),
            };
            let failure = match result {
                Ok(()) => None,
                Err(ResetError::Failed(why)) => Some(why),
                Err(ResetError::Blocked(blocked)) => return News::ResetBlocked(id, blocked),
            };
            check_runner.driver.look_since(Instant::now()).await;
            check_runner.checks.run_round(pause, idle).await;
            News::Treated(vec![api::Treated { id, failure }])
        });
    }

    /// One run for them all, which also tests the links between their GPUs.
    fn diagnose(&self, treatments: &[&api::Treatment]) {
        let is_meant =
            |gpu: &&Device| !gpu.is_lost && treatments.iter().any(|it| it.gpu.as_ref() == Some(&gpu.uuid));
        let gpus: Vec<_> = self.inventory.offered_gpus().filter(is_meant).cloned().collect();
        let treated = treatments.iter().map(|it| api::Treated { id: it.id, failure: None }).collect();
        let check_runner = self.check_runner.clone();
        self.news.send_when_done(async move {
            let pause = check_runner.checks.pause().await;
            for gpu in &gpus {
                let _now_a_symptom = check_runner.daemons.clear(&gpu.uuid).await;
            }
            check_runner.diagnostic.run(&gpus).await;
            check_runner.driver.look_since(Instant::now()).await;
            check_runner.checks.run_round(pause, gpus.into_iter().map(|gpu| gpu.uuid).collect()).await;
            News::Treated(treated)
        });
    }

    /// An A100 or A30 is reset to turn MIG on, which the monitors prevent. They are stopped for the first
    /// attempt only, so that a GPU that can never have MIG does not interrupt them every minute.
    fn enable_mig(&self, uuid: String, monitors: Option<Arc<Monitors>>) {
        let driver = self.check_runner.driver.clone();
        let monitors = monitors.filter(|_| !self.settings.supply.is_simulated());
        self.news.send_when_done(async move {
            let enable = || driver.act(Action::EnableMig { uuid: uuid.clone() });
            let result = match (enable().await, monitors) {
                (Err(_), Some(monitors)) => monitors.stopped_for(enable()).await,
                (result, _) => result,
            };
            News::MigEnabled(uuid, result)
        });
    }
}

impl Maintenance {
    pub fn new(settings: &Settings, dir: &Path) -> Maintenance {
        let pretended_file = Stored::at(dir, "pretended-boots.json");
        let monitors = Arc::new(Monitors::new(dir));
        let left_stopped = monitors.clone();
        tokio::spawn(async move { left_stopped.recover().await });
        Maintenance {
            treatments: BTreeMap::new(),
            monitors,
            enabling: BTreeMap::new(),
            is_reboot_begun: false,
            reboot_failure: None,
            boot_file: settings.boot_file.clone(),
            boot: boot_in(&settings.boot_file),
            pretended_boots: pretended_file.load(),
            pretended_file,
        }
    }

    pub fn boot(&self) -> Option<u64> {
        self.boot.map(|boot| boot.wrapping_add(self.pretended_boots))
    }

    pub fn treated(&self) -> Vec<api::Treated> {
        let result = |progress: &Progress| match progress {
            Progress::Done(treated) => Some(treated.clone()),
            Progress::Running | Progress::Blocked(_) => None,
        };
        self.treatments.values().filter_map(result).collect()
    }

    pub fn gaps(&self) -> impl Iterator<Item = String> {
        let of_mig = self.enabling.iter().find_map(|(uuid, state)| {
            state.as_ref().map(|(why, _)| format!("MIG cannot be turned on for {uuid}: {why}"))
        });
        let of_resets = self.treatments.values().filter_map(|progress| match progress {
            Progress::Blocked(blocked) => Some(blocked.to_string()),
            Progress::Running | Progress::Done(_) => None,
        });
        self.reboot_failure.clone().into_iter().chain(of_mig).chain(of_resets)
    }

    pub fn obey(&mut self, orders: &api::ReportResponse, means: &Means<'_>) {
        self.treatments.retain(|&id, progress| match progress {
            Progress::Running => true,
            Progress::Blocked(blocked) if blocked.is_over() => false,
            Progress::Blocked(_) | Progress::Done(_) => orders.treatments.iter().any(|it| it.id == id),
        });
        let mut diagnoses = Vec::new();
        for treatment in &orders.treatments {
            let must_wait = (treatment.reset || treatment.diagnose)
                && treatment.gpu.as_ref().is_some_and(|uuid| !means.is_idle(uuid));
            if !must_wait && !self.treatments.contains_key(&treatment.id) {
                self.treatments.insert(treatment.id, Progress::Running);
                match treatment.diagnose {
                    true => diagnoses.push(treatment),
                    false => means.treat(treatment, self.monitors.clone()),
                }
            }
        }
        if !diagnoses.is_empty() {
            means.diagnose(&diagnoses);
        }
        let is_due =
            |state: &Option<(_, Instant)>| state.as_ref().is_some_and(|(_, again)| Instant::now() >= *again);
        self.enabling.retain(|uuid, state| state.is_none() || orders.enable_mig.contains(uuid));
        for uuid in orders.enable_mig.iter().filter(|uuid| means.is_idle(uuid)) {
            let is_off = means.inventory.offered(uuid).is_some_and(|gpu| gpu.mig_mode != Some(true));
            if is_off && self.enabling.get(uuid).is_none_or(is_due) {
                let is_first_attempt = self.enabling.insert(uuid.clone(), None).is_none();
                means.enable_mig(uuid.clone(), is_first_attempt.then(|| self.monitors.clone()));
            }
        }
        if !orders.reboot {
            (self.is_reboot_begun, self.reboot_failure) = (false, None);
        } else if !std::mem::replace(&mut self.is_reboot_begun, true) {
            // Any attempt that is still here has been given up, and may die of nothing else.
            self.reboot(means);
        }
    }

    fn reboot(&mut self, means: &Means<'_>) {
        if let Some(text) = &means.settings.reboot_command {
            tracing::info!("rebooting, as the cluster has asked");
            let (command, variables) = (command::shell(text), about_gpus(&means.settings.name, &[]));
            means.news.send_when_done(async move {
                let result = command::run(command, &variables, REBOOT_TIMEOUT).await;
                News::Rebooted(result.map_err(|failure| format!("the reboot command {}", failure.describe())))
            });
        } else if means.settings.supply.is_simulated() {
            self.pretended_boots += 1;
            self.pretended_file.save(&self.pretended_boots);
            means.news.send(News::Rebooted(Ok(())));
        }
    }

    pub fn note_treated(&mut self, treated: api::Treated) {
        treated.failure.iter().for_each(|why| tracing::warn!("{why}"));
        self.treatments.insert(treated.id, Progress::Done(treated));
    }

    pub fn note_blocked(&mut self, id: u64, blocked: Blocked) {
        self.treatments.insert(id, Progress::Blocked(blocked));
    }

    pub fn note_enabled(&mut self, uuid: String, result: Result<(), String>) {
        match result {
            Ok(()) => self.enabling.remove(&uuid),
            Err(why) => self.enabling.insert(uuid, Some((why, Instant::now() + MIG_AGAIN))),
        };
    }

    pub fn note_rebooted(&mut self, result: Result<(), String>) {
        (self.boot, self.reboot_failure) = (boot_in(&self.boot_file), result.err());
    }
}
