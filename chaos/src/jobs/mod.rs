//! Real agents and real jobs under faults. The verdict comes from the jobs' own records.

pub mod gangs;
mod gpus;
mod journal;

use std::collections::BTreeMap;
use std::fs;
use std::ops::AddAssign;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use gpulease::{Client, api};
use nix::sys::signal::Signal;

use crate::cluster::{Cluster, Process, Setup};
use crate::recorder::Recorder;
use crate::{message, run, wait};
use journal::{Hardware, Journal};

/// An agent's end of a link is its number and this.
const FIRST_AGENT: u64 = 100;
const JOB_TTL_MS: u64 = 3_000;
const RESTARTED: &str = "jobs restarted while their old node was silent";
/// Jobs are submitted while fewer are live.
const BACKLOG: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillAgent,
    PauseAgent,
    CutAgent,
    /// Its reports arrive, and it hears nothing.
    DeafenAgent,
    KillLeader,
    KillCoordinators,
    /// An operator takes a GPU offline under its jobs.
    Evict,
    /// The CA is replaced, and the leader and an agent are killed meanwhile.
    RotateCa,
}

const FAULTS: [Fault; 8] = [
    Fault::KillAgent,
    Fault::PauseAgent,
    Fault::CutAgent,
    Fault::DeafenAgent,
    Fault::KillLeader,
    Fault::KillCoordinators,
    Fault::Evict,
    Fault::RotateCa,
];

/// What runs have come to.
#[derive(Debug, Default)]
pub struct Tally {
    pub counts: BTreeMap<String, usize>,
    pub violations: Vec<String>,
}

impl Tally {
    fn count(&mut self, what: impl Into<String>, more: usize) {
        *self.counts.entry(what.into()).or_default() += more;
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Tally) {
        other.counts.into_iter().for_each(|(what, more)| self.count(what, more));
        self.violations.extend(other.violations);
    }
}

struct Fleet {
    agents: Vec<(Command, Option<Process>)>,
    cluster: Cluster,
    client: Client,
    journal: PathBuf,
    hardware: Hardware,
    rng: Rng,
    tally: Tally,
}

/// Every fault comes at least twice, and more until jobs have been preempted, lost and evicted, and
/// have run side by side on a GPU. A run that fails keeps its directory.
pub async fn run(setup: &Setup, out: &Path, seed: u64) -> Result<Tally> {
    let dir = run::new_dir(out, &format!("jobs-{seed}"))?;
    let agents = gpus::OF_AGENTS.map(|spec| (spec, "rack=a"));
    let mut fleet = Fleet::start(&dir, setup, seed, gpus::policy(), &agents).await?;
    let played = fleet.play().await;
    fleet.finish(played.err().map(|error| format!("recovery: {error:#}")), &dir, seed)
}

impl Fleet {
    /// Stops every process. `failure` is what has cut the run short.
    fn finish(mut self, failure: Option<String>, dir: &Path, seed: u64) -> Result<Tally> {
        let (mut tally, agents) = (std::mem::take(&mut self.tally), self.agents.len());
        drop(self);
        tally.violations.extend(failure);
        for number in 0..agents {
            // Which makes any shim that is left kill its job.
            fs::remove_dir_all(dir.join(format!("agent-{number}/attempts")))?;
        }
        match tally.violations.is_empty() {
            true => fs::remove_dir_all(dir)?,
            false => tally.violations.push(format!("seed {seed} is kept in {}", dir.display())),
        }
        Ok(tally)
    }

    /// Each of `nodes` is an agent's simulated GPUs and its label.
    async fn start(
        dir: &Path,
        setup: &Setup,
        seed: u64,
        policy: api::Policy,
        nodes: &[(&str, &str)],
    ) -> Result<Fleet> {
        let mut cluster = Cluster::start(dir, setup, Recorder::start(setup.members).clock).await?;
        let (client, mut agents) = (Client::new(&cluster.direct)?.with_timeout(wait::PATIENCE), Vec::new());
        client.set_policy(policy).await?;
        for (number, &(spec, label)) in (0..).zip(nodes) {
            let (name, mut config) = (format!("agent-{number}"), cluster.direct.clone());
            config.token = client.create_token(&name, "agent").await?.1;
            for (id, endpoint) in (1..).zip(&mut config.endpoints) {
                *endpoint =
                    cluster.network.connect(FIRST_AGENT + number, id, endpoint.parse()?).await?.to_string();
            }
            config.save(dir.join(format!("{name}.toml")))?;
            let mut command = Command::new(&setup.binary);
            command.args([
                "agent",
                "--exit-with-stdin",
                "--allow-root",
                "--simulate",
                spec,
                "--ttl=2s",
                "--name",
                &name,
            ]);
            command
                .args(["--label", label, "--dir", &name, "--config", &format!("{name}.toml")])
                .current_dir(dir);
            command.stderr(fs::File::create(dir.join(format!("{name}.log")))?);
            command.envs(setup.plant.iter().map(|bug| ("GPULEASE_PLANT", bug)));
            agents.push((command, None));
        }
        Ok(Fleet {
            agents,
            cluster,
            client,
            journal: dir.join("journal"),
            hardware: Hardware::default(),
            rng: Rng::with_seed(seed),
            tally: Tally::default(),
        })
    }

    async fn heal(&mut self) -> Result<()> {
        self.cluster.heal()?;
        for (command, process) in &mut self.agents {
            let process = match process {
                Some(process) => process,
                none => none.insert(Process::spawn(command)?),
            };
            ensure!(process.exit_status().is_none(), "an agent has exited by itself");
            process.signal(Signal::SIGCONT);
        }
        let is_up = async || {
            let nodes = self.client.nodes().await.ok()?;
            (nodes.iter().filter(|node| node.state == "up").count() == self.agents.len()).then_some(())
        };
        wait::until("every node to be up", is_up).await
    }

    async fn play(&mut self) -> Result<()> {
        self.heal().await?;
        self.hardware =
            wait::until("MIG to be on", async || gpus::survey(&self.client.nodes().await.ok()?)).await?;
        for round in 0..8 {
            let mut faults = FAULTS;
            self.rng.shuffle(&mut faults);
            for fault in faults {
                self.submit().await?;
                wait::pause(self.rng.u64(100..600)).await;
                self.inject(fault).await?;
                self.heal().await?;
            }
            let (jobs, text) = (self.client.leases(true, None).await?, fs::read_to_string(&self.journal)?);
            let journal = Journal::parse(&text, &self.hardware)?;
            let is_covered = coverage(&jobs, &journal).iter().all(|(_, count)| *count > 0)
                && self.tally.counts.contains_key(RESTARTED);
            if (round > 0 && is_covered) || !journal.judge(&[]).is_empty() {
                break;
            }
        }
        let is_done = async || self.client.leases(false, None).await.ok()?.is_empty().then_some(());
        wait::within(2 * wait::PATIENCE, "every job to end", is_done).await?;
        self.judge().await
    }

    async fn submit(&mut self) -> Result<()> {
        for _ in self.client.leases(false, None).await?.len()..BACKLOG {
            let rng = &mut self.rng;
            let mut request = gpus::random_request(rng).with_priority(rng.u32(..3));
            request.ttl_ms = Some(JOB_TTL_MS);
            let chosen = [api::OnLost::Requeue, api::OnLost::Fence, api::OnLost::Wait].get(rng.usize(..8));
            let on_lost = chosen.copied().unwrap_or(api::OnLost::Unspecified);
            let (beats, trap) = (rng.u32(5..100).to_string(), ["-", "", "exit 0"][rng.usize(..3)]);
            let command = [
                "sh",
                "-c",
                journal::SCRIPT,
                "work",
                self.journal.to_str().context("a path")?,
                on_lost.word(),
                &beats,
                trap,
            ];
            let mut job = api::SubmitJobRequest::new(request.with_grace(Duration::from_millis(500)), command);
            job.set_on_lost(on_lost);
            job.login = Some(gpulease::shim::account::Account::own().name);
            self.client.submit_job(job).await?;
        }
        Ok(())
    }

    async fn inject(&mut self, fault: Fault) -> Result<()> {
        self.tally.count(format!("faults: {fault:?}"), 1);
        let number = self.rng.u64(..self.agents.len() as u64);
        let (agent, end) = (&mut self.agents[number as usize].1, FIRST_AGENT + number);
        match fault {
            Fault::KillAgent => *agent = None,
            Fault::PauseAgent => agent.iter_mut().for_each(|agent| agent.signal(Signal::SIGSTOP)),
            Fault::CutAgent => self.cluster.network.cut(|from, to| from == end || to == end),
            Fault::DeafenAgent => self.cluster.network.cut(|_, to| to == end),
            Fault::KillLeader => self
                .cluster
                .kill(&[wait::until("a leader", async || self.client.status().await.ok()?.leader).await?])?,
            Fault::KillCoordinators => self.cluster.kill(&self.cluster.ids())?,
            Fault::Evict => return self.evict().await,
            Fault::RotateCa => return self.rotate_ca(number).await,
        }
        let is_long = fault != Fault::KillLeader && self.rng.bool();
        let keeps_jobs_running = self.journal.with_extension(format!("agent-{number}"));
        fs::write(&keeps_jobs_running, "")?;
        wait::pause(if is_long { JOB_TTL_MS + self.rng.u64(..2_000) } else { self.rng.u64(..800) }).await;
        if is_long && fault != Fault::KillCoordinators {
            self.await_restart_away_from(&format!("agent-{number}")).await;
        }
        Ok(fs::remove_file(keeps_jobs_running)?)
    }

    /// Gives a job that was frozen on `node` some time to start again elsewhere. Only then could it run twice.
    async fn await_restart_away_from(&mut self, node: &str) {
        let is_restarted = |lease: &api::Lease| {
            let job = lease.job.as_ref().filter(|job| job.on_lost() == api::OnLost::Freeze);
            let last = job.and_then(|job| job.past.last());
            lease.status() == api::LeaseStatus::Running
                && last.is_some_and(|last| last.nodes == [node] && last.reason.contains("was lost"))
        };
        let any = async || self.client.leases(false, None).await.ok()?.iter().any(is_restarted).then_some(());
        if wait::within(Duration::from_millis(JOB_TTL_MS), "a job to start again", any).await.is_ok() {
            self.tally.count(RESTARTED, 1);
            wait::pause(500).await;
        }
    }

    async fn rotate_ca(&mut self, agent: u64) -> Result<()> {
        let wait_for = |ms| message!(RotateCaRequest { wait_ms: Some(ms) });
        self.client.rotate_ca(wait_for(3_600_000)).await?;
        // An agent that is killed before it has learned of the new CA is shut out, and rightly so.
        let have_learned = async || {
            let ca = self.client.ca().await.ok()?;
            (ca.rotation?.awaited_nodes?.count + ca.silent_nodes?.count == 0).then_some(())
        };
        wait::until("every agent to learn of the new CA", have_learned).await?;
        self.client.rotate_ca(wait_for(0)).await?;
        wait::pause(self.rng.u64(..1_500)).await;
        self.agents[agent as usize].1 = None;
        self.cluster
            .kill(&[wait::until("a leader", async || self.client.status().await.ok()?.leader).await?])?;
        self.heal().await?;
        let has_finished = async || self.client.ca().await.ok()?.rotation.is_none().then_some(());
        wait::until("the rotation to finish", has_finished).await
    }

    async fn evict(&mut self) -> Result<()> {
        let jobs = self.client.leases(false, None).await?;
        let in_use: Vec<_> = jobs.iter().flat_map(|job| job.devices()).map(|(_, gpu)| &gpu.uuid).collect();
        if let Some(gpu) = self.rng.choice(in_use) {
            self.client.set_gpu_offline(gpu, None, true).await?;
            wait::pause(self.rng.u64(..300)).await;
            self.client.set_gpu_online(gpu).await?;
        }
        Ok(())
    }

    async fn judge(&mut self) -> Result<()> {
        let (jobs, text) = (self.client.leases(true, None).await?, fs::read_to_string(&self.journal)?);
        let (succeeded, failed): (Vec<_>, Vec<_>) =
            jobs.iter().partition(|job| job.outcome() == api::Outcome::Succeeded);
        let journal = Journal::parse(&text, &self.hardware)?;
        self.tally.violations = journal
            .judge(&succeeded.iter().map(|job| (job.id, job.token(), job.slices.len())).collect::<Vec<_>>());
        self.tally.violations.extend(
            failed.iter().map(|job| format!("durability: job {} did not succeed: {}", job.id, job.reason())),
        );
        self.tally.count("jobs", jobs.len());
        self.tally.count("processes", journal.processes());
        for (what, count) in coverage(&jobs, &journal) {
            self.tally.count(what, count);
            self.tally.violations.extend((count == 0).then(|| format!("coverage: no {what}")));
        }
        if !self.tally.counts.contains_key(RESTARTED) {
            self.tally.violations.push(format!("coverage: no {RESTARTED}"));
        }
        Ok(())
    }
}

fn coverage(jobs: &[api::Lease], journal: &Journal<'_>) -> [(&'static str, usize); 6] {
    let (shares, instances) = journal.neighbours();
    let count = |words: &[&str]| {
        let past = jobs.iter().flat_map(|lease| &lease.job).flat_map(|job| &job.past);
        past.filter(|attempt| words.iter().any(|word| attempt.reason.contains(word))).count()
    };
    let by_default =
        jobs.iter().flat_map(|lease| &lease.job).filter(|job| job.on_lost() == api::OnLost::Freeze);
    let frozen = by_default.flat_map(|job| &job.past).filter(|attempt| attempt.reason.contains("was lost"));
    [
        ("frozen attempts given up", frozen.count()),
        ("attempts preempted", count(&["preempted"])),
        ("attempts lost or fenced", count(&["was lost", "was fenced"])),
        ("attempts evicted by an operator", count(&["taken offline"])),
        ("shares beside others", shares),
        ("MIG instances beside others", instances),
    ]
}
