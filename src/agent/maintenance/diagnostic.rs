//! The thorough test of GPUs that are under suspicion: the admin's own program, or `dcgmi diag`.
//!
//! Unlike a check, it needs its GPUs to itself. A failure is a symptom until the GPU has passed, and only the GPUs that
//! have failed are tested again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::checks::{Checks, about_gpus, blames};
use super::{command, dcgm};
use crate::agent::devices::usage::{Tenants, is_idle};
use crate::agent::news::{News, NewsSender};
use crate::agent::stored::Stored;
use crate::agent::{Settings, symptom};
use crate::device::Device;
use crate::wire::api::{self, symptom::Kind};

/// GPUs that have failed are tested again after so many times the pause between checks.
const PAUSE_FACTOR: u32 = 10;

#[derive(Clone)]
pub struct DiagnosticSettings {
    /// By default `dcgmi`, if it is installed and the GPUs are real.
    pub program: Option<PathBuf>,
    pub timeout: Duration,
}

/// Why each GPU has failed, by UUID.
type Failed = BTreeMap<String, String>;

pub struct Diagnostic {
    program: Option<PathBuf>,
    timeout: Duration,
    pause: Duration,
    node: String,
    failed: watch::Sender<Failed>,
    /// Why the last run could tell nothing.
    gap: watch::Sender<Option<String>>,
    file: Stored<Failed>,
    news: NewsSender,
}

impl Diagnostic {
    pub fn new(settings: &Settings, dir: &Path, news: NewsSender) -> Diagnostic {
        let usual =
            || crate::process::find_program(dcgm::PROGRAM).filter(|_| !settings.supply.is_simulated());
        let program = settings.diagnostic.program.clone().or_else(usual);
        let file = Stored::<Failed>::at(dir, "diagnostic.json");
        Diagnostic {
            // Without a program, nothing could show that a failure is over.
            failed: watch::Sender::new(program.as_ref().map(|_| file.load()).unwrap_or_default()),
            program,
            timeout: settings.diagnostic.timeout,
            pause: settings.checks.every.saturating_mul(PAUSE_FACTOR),
            node: settings.name.clone(),
            gap: watch::Sender::default(),
            file,
            news,
        }
    }

    pub fn exists(&self) -> bool {
        self.program.is_some()
    }

    pub fn symptoms(&self) -> Vec<api::Symptom> {
        self.failed.borrow().iter().map(|(uuid, why)| symptom(Some(uuid), Kind::Check, why)).collect()
    }

    pub fn gap(&self) -> Option<String> {
        self.gap.borrow().as_ref().map(|why| format!("GPUs under suspicion cannot be tested: {why}"))
    }

    /// No check and no other diagnostic may run meanwhile.
    pub async fn run(&self, gpus: &[Device]) {
        let Some(program) = self.program.as_ref().filter(|_| !gpus.is_empty()) else { return };
        tracing::info!(
            "running the diagnostic on GPUs {}",
            crate::agent::list(gpus.iter().map(|gpu| gpu.index))
        );
        let result = match program.ends_with(dcgm::PROGRAM) {
            true => dcgm::diagnose(program, gpus, self.timeout).await,
            false => Ok(self.run_own(program, gpus).await),
        };
        self.gap.send_replace(result.as_ref().err().cloned());
        if let Ok(blamed) = result {
            self.failed.send_modify(|failed| {
                failed.retain(|uuid, _| gpus.iter().all(|gpu| gpu.uuid != *uuid));
                failed.extend(blamed);
                self.file.save(failed);
            });
        }
        self.news.send(News::Symptoms);
    }

    /// A failure that names no GPU is that of all that were tested.
    async fn run_own(&self, program: &Path, gpus: &[Device]) -> Vec<(String, String)> {
        let mut variables = about_gpus(&self.node, &gpus.iter().collect::<Vec<_>>());
        variables.push(("GPULEASE_CHECK".into(), "diagnose".into()));
        let result = command::run(tokio::process::Command::new(program), &variables, self.timeout).await;
        let Err(failure) = result else { return Vec::new() };
        let blames = blames("diagnostic", program, &failure, gpus);
        let why =
            |gpu: &Device| blames.iter().find(|(uuid, _)| uuid.as_ref().is_none_or(|it| *it == gpu.uuid));
        gpus.iter().filter_map(|gpu| Some((gpu.uuid.clone(), why(gpu)?.1.clone()))).collect()
    }

    pub async fn retest_forever(self: Arc<Self>, checks: Arc<Checks>, tenants: watch::Receiver<Tenants>) {
        while self.failed.subscribe().wait_for(|failed| !failed.is_empty()).await.is_ok() {
            tokio::time::sleep(self.pause).await;
            let _pause = checks.pause().await;
            let is_due = |gpu: &Device| {
                self.failed.borrow().contains_key(&gpu.uuid)
                    && !gpu.is_lost
                    && is_idle(&tenants.borrow(), &gpu.uuid)
            };
            let due: Vec<_> = checks.gpus().into_iter().filter(is_due).collect();
            self.run(&due).await;
        }
    }
}
