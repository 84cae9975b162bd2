//! The admin's own checks: periodic, and before and after each job.
//!
//! Exit 0 passes. A failure is the node's, unless lines of the output blame GPUs, as `UUID: reason`
//! or `INDEX: reason`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, MutexGuard, watch};

use super::command::{self, Failure};
use crate::agent::news::{News, NewsSender};
use crate::agent::stored::Stored;
use crate::agent::{devices_of, list, named, symptom};
use crate::device::Device;
use crate::shim::Variable;
use crate::wire::api::{self, symptom::Kind};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Periodic,
    Before,
    After,
}

#[derive(Clone)]
pub struct CheckSettings {
    pub programs: Vec<(Phase, PathBuf)>,
    pub every: Duration,
    pub timeout: Duration,
}

/// One check, as it is run. Only the same can show that what it found is over.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Trial {
    phase: Phase,
    program: PathBuf,
    /// The job's, by UUID. A periodic check has all that there are at the time, and none here.
    gpus: Vec<String>,
}

/// Each with whom it blames, a GPU or the node, and for what.
type Failed = Vec<(Trial, Vec<(Option<String>, String)>)>;

struct Board {
    /// The node's, once they have been looked for.
    gpus: Option<Vec<Device>>,
    failed: Failed,
    has_had_a_round: bool,
}

pub struct Checks {
    settings: CheckSettings,
    node: String,
    board: watch::Sender<Board>,
    file: Stored<Failed>,
    round: Mutex<()>,
    news: NewsSender,
}

/// Why a job must not start.
pub struct Veto {
    pub reason: String,
    /// The check was failing already, and the job was put there all the same.
    pub was_known: bool,
}

/// How an admin's program is told of the GPUs that it is about.
pub fn about_gpus(node: &str, gpus: &[&Device]) -> Vec<Variable> {
    named([
        ("GPULEASE_NODE", node.into()),
        ("GPULEASE_GPU_UUIDS", list(gpus.iter().map(|gpu| &gpu.uuid))),
        ("GPULEASE_GPU_INDEXES", list(gpus.iter().map(|gpu| gpu.index))),
    ])
}

/// Whom a failure blames, and for what: the GPUs that the output names, or else nobody in particular.
pub fn blames(
    role: &str,
    program: &Path,
    failure: &Failure,
    gpus: &[Device],
) -> Vec<(Option<String>, String)> {
    let check = format!("the {role} {}", program.file_name().unwrap_or_default().display());
    let of_gpu = |gpu: &Device| {
        let mut lines = failure.output.lines().filter_map(|line| line.trim().split_once(':'));
        let (_, reason) = lines.find(|(name, _)| *name == gpu.uuid || *name == gpu.index.to_string())?;
        Some((Some(gpu.uuid.clone()), format!("{check} failed: {}", reason.trim())))
    };
    let blamed: Vec<_> = gpus.iter().filter_map(of_gpu).collect();
    if blamed.is_empty() { vec![(None, format!("{check} {}", failure.describe()))] } else { blamed }
}

impl Checks {
    pub fn new(settings: CheckSettings, node: &str, dir: &Path, news: NewsSender) -> Checks {
        let file = Stored::<Failed>::at(dir, "checks.json");
        let mut failed = file.load();
        failed.retain(|(trial, _)| settings.programs.contains(&(trial.phase, trial.program.clone())));
        let has_had_a_round = settings.programs.iter().all(|(phase, _)| *phase != Phase::Periodic);
        let board = watch::Sender::new(Board { gpus: None, failed, has_had_a_round });
        Checks { settings, node: node.into(), board, file, round: Mutex::default(), news }
    }

    pub fn has(&self, phase: Phase) -> bool {
        self.settings.programs.iter().any(|(its, _)| *its == phase)
    }

    pub fn have_had_a_round(&self) -> bool {
        self.board.borrow().has_had_a_round
    }

    pub fn set_gpus(&self, gpus: impl Iterator<Item = Device>) {
        self.board.send_modify(|board| board.gpus = Some(gpus.collect()));
    }

    pub fn gpus(&self) -> Vec<Device> {
        self.board.borrow().gpus.clone().unwrap_or_default()
    }

    pub fn symptoms(&self) -> Vec<api::Symptom> {
        let board = self.board.borrow();
        let blames = board.failed.iter().flat_map(|(_, blames)| blames);
        blames.map(|(gpu, detail)| symptom(gpu.as_deref(), Kind::Check, detail)).collect()
    }

    pub async fn run_forever(self: Arc<Self>) {
        while !self.settings.programs.is_empty() {
            self.run_round(self.pause().await, Vec::new()).await;
            tokio::time::sleep(self.settings.every).await;
        }
    }

    /// Waits for a round that is under way, whose results would be from before a treatment, and holds off the next.
    pub async fn pause(&self) -> MutexGuard<'_, ()> {
        self.round.lock().await
    }

    /// The periodic checks, each other that has failed, and all others on the GPUs in `idle`.
    pub async fn run_round(&self, _pause: MutexGuard<'_, ()>, idle: Vec<String>) {
        let mut trials = self.trials(Phase::Periodic, &[]);
        let failed: Vec<_> = self.board.borrow().failed.iter().map(|(trial, _)| trial.clone()).collect();
        let around_jobs = [Phase::Before, Phase::After].into_iter().filter(|_| !idle.is_empty());
        for trial in around_jobs.flat_map(|phase| self.trials(phase, &idle)).chain(failed) {
            if !trials.contains(&trial) {
                trials.push(trial);
            }
        }
        // One at a time: two that each need a GPU to themselves would fail each other.
        for trial in trials {
            self.run(trial, Vec::new()).await;
        }
        self.board.send_modify(|board| board.has_had_a_round = true);
        self.news.send(News::Symptoms);
    }

    pub async fn run_for_job(&self, phase: Phase, launch: &api::Launch) -> Option<Veto> {
        let devices = devices_of(launch);
        let about_job = named([
            ("GPULEASE_ID", launch.id.to_string()),
            ("GPULEASE_ACCOUNT", launch.run_as.clone()),
            ("GPULEASE_GPU_SHARED", u8::from(devices.iter().any(|it| it.fraction < 1.0)).to_string()),
        ]);
        let uuids: Vec<_> = devices.iter().map(|device| device.uuid.clone()).collect();
        let runs = self.trials(phase, &uuids).into_iter().map(|trial| self.run(trial, about_job.clone()));
        join_all(runs).await.into_iter().flatten().next()
    }

    fn trials(&self, phase: Phase, gpus: &[String]) -> Vec<Trial> {
        let programs = self.settings.programs.iter().filter(|(its, _)| *its == phase);
        programs.map(|(_, program)| Trial { phase, program: program.clone(), gpus: gpus.into() }).collect()
    }

    async fn run(&self, trial: Trial, mut variables: Vec<Variable>) -> Option<Veto> {
        // A job that ended while the agent was down is wound up before the first look is in.
        let gpus = self.board.subscribe().wait_for(|board| board.gpus.is_some()).await.ok()?.gpus.clone()?;
        let is_meant = |gpu: &&Device| trial.phase == Phase::Periodic || trial.gpus.contains(&gpu.uuid);
        // One that is lost is out of service already, and would only make the check blame the node.
        let meant: Vec<_> = gpus.iter().filter(is_meant).filter(|gpu| !gpu.is_lost).collect();
        variables.extend(about_gpus(&self.node, &meant));
        variables.push(("GPULEASE_CHECK".into(), format!("{:?}", trial.phase).to_lowercase()));
        let result =
            command::run(tokio::process::Command::new(&trial.program), &variables, self.settings.timeout)
                .await;
        let blames = result.err().map(|failure| blames("check", &trial.program, &failure, &gpus));
        let is_own = |gpu: &Option<String>| gpu.as_ref().is_none_or(|gpu| trial.gpus.contains(gpu));
        let reason = blames.iter().flatten().find(|(gpu, _)| is_own(gpu)).map(|(_, reason)| reason.clone());
        let was_known = self.record(trial, blames);
        reason.map(|reason| Veto { reason, was_known })
    }

    /// Returns whether it had failed before.
    fn record(&self, trial: Trial, blames: Option<Vec<(Option<String>, String)>>) -> bool {
        let mut failed = self.board.borrow().failed.clone();
        let at = failed.iter().position(|(other, _)| *other == trial);
        match (at, blames) {
            (Some(at), Some(blames)) => failed[at].1 = blames,
            (Some(at), None) => drop(failed.remove(at)),
            (None, blames) => failed.extend(blames.map(|blames| (trial, blames))),
        }
        if failed != self.board.borrow().failed {
            self.file.save(&failed);
            self.board.send_modify(|board| board.failed = failed);
            self.news.send(News::Symptoms);
        }
        at.is_some()
    }
}
