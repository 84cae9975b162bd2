//! One gang that crashes, hangs, loses nodes and is drained, while the leader is killed at random.
//!
//! Four nodes are in the gang's rack, of which it runs on three and has one as a spare. A fifth is in another rack.
//! An older job waits for a node of the rack all along, and another borrows the spare. Beside the journal's own:
//!
//! - `false-hang`: the gang is stopped as hung only when it has hung, though two of its ranks never print.
//! - `in-between`: a restart keeps every sound node at its rank, and the older job gets none of them.
//! - `spare`: that job, which has a long grace, does not get the spare.
//! - `recovery`: after each fault, the gang runs again.
//! - `tokens`: each attempt has a greater fencing token.
//! - `topology`: no replacement is in the other rack.
//! - `drain-late`: the gang leaves a drained node at its next checkpoint.
//! - `held-too-long`: without a replacement, it lets go of its nodes.
//! - `restart-loop`: crashes without a checkpoint end it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpulease::api;

use super::journal::{Hardware, Journal};
use super::{Fleet, Tally};
use crate::cluster::Setup;
use crate::{message, run, wait};

const AGENTS: [(&str, &str); 5] =
    [("1xT4", "rack=a"), ("1xT4", "rack=a"), ("1xT4", "rack=a"), ("1xT4", "rack=a"), ("1xT4", "rack=b")];
const OTHER_RACK: &str = "agent-4";
const RANKS: usize = 3;
const RETRIES: u32 = 2;
const STALL_MS: u64 = 3_000;
const HOLD_MS: u64 = 8_000;

/// It keeps the journal as the other jobs do, and obeys the files that appear beside that. Only its first rank prints.
const SCRIPT: &str = r#"
say() { echo "$1 $GPULEASE_ID $GPULEASE_TOKEN $GPULEASE_NODE_RANK freeze $GPULEASE_GPU_UUIDS $GPULEASE_GPU_MEMORY_MIB 0" >> "$journal"; }
journal=$1 told=$1.$GPULEASE_ID.$GPULEASE_ATTEMPT
say start
: > "$told.started.$GPULEASE_NODE_RANK"
while sleep 0.1; do
    say beat
    [ -e "$told.crash.$GPULEASE_NODE_RANK" ] && exit 1
    [ "$GPULEASE_NODE_RANK" = 0 ] && [ ! -e "$told.hang" ] || continue
    echo step
    [ -e "$told.save" ] && rm "$told.save" && echo >> "$GPULEASE_CHECKPOINT_FILE"
done
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Crash,
    Hang,
    LoseNode,
    Drain,
}

struct Play<'a> {
    fleet: &'a mut Fleet,
    /// As it was at the start of its latest attempt.
    gang: api::Lease,
    waiter: u64,
    hangs: usize,
}

/// A run that fails keeps its directory.
pub async fn run(setup: &Setup, out: &Path, seed: u64) -> Result<Tally> {
    let dir = run::new_dir(out, &format!("gangs-{seed}"))?;
    let policy = message!(Policy { recovery: Some(message!(RecoveryPolicy { hold_ms: Some(HOLD_MS) })) });
    let mut fleet = Fleet::start(&dir, setup, seed, policy, &AGENTS).await?;
    let played = play(&mut fleet).await;
    let text = fs::read_to_string(&fleet.journal).unwrap_or_default();
    fleet.tally.violations.extend(Journal::parse(&text, &fleet.hardware)?.judge(&[]));
    fleet.finish(played.err().map(|error| format!("{error:#}")), &dir, seed)
}

async fn play(fleet: &mut Fleet) -> Result<()> {
    fleet.heal().await?;
    let gpus = fleet.client.nodes().await?.into_iter().flat_map(|node| node.gpus);
    fleet.hardware =
        Hardware { memory: gpus.map(|gpu| (gpu.uuid, gpu.memory_mib)).collect(), ..Hardware::default() };
    let mut waiter = job(fleet, 1, Duration::from_secs(30))?;
    waiter.hold = true;
    let waiter = fleet.client.submit_job(waiter).await?.id;
    let mut gang = job(fleet, RANKS as u32, Duration::from_millis(500))?;
    gang.request
        .iter_mut()
        .for_each(|request| (request.exclude, request.within) = (None, Some("rack".into())));
    gang.stall = Some(message!(Stall { limit_ms: Some(STALL_MS), start_ms: Some(STALL_MS) }));
    (gang.spares, gang.retries) = (1, Some(RETRIES));
    let gang = fleet.client.submit_job(gang).await?;
    let borrower = fleet.client.submit_job(job(fleet, 1, Duration::from_millis(500))?).await?.id;

    let mut play = Play { fleet, gang, waiter, hangs: 0 };
    play.gang = play.await_attempt(1).await?;
    play.fleet.client.resume(message!(ResumeRequest { id: waiter })).await?;
    // Long enough for the ranks that never print to count as stalled.
    wait::pause(STALL_MS + 1_000).await;
    let mut faults = [Fault::Crash, Fault::Hang, Fault::LoseNode, Fault::Drain];
    play.fleet.rng.shuffle(&mut faults);
    for fault in faults {
        let is_lent = async || is_running(&play.fleet.client.lease(borrower).await.ok()?).then_some(());
        let lent = wait::until("the spare to be lent", is_lent).await;
        play.check_waiter("spare").await?;
        lent.context("spare")?;
        play.survive(fault).await?;
    }
    // Until now the borrower has kept the older job from the spare in any case.
    play.fleet.client.cancel(borrower, false).await?;
    let has_left = async || {
        (play.fleet.client.lease(borrower).await.ok()?.status() == api::LeaseStatus::Ended).then_some(())
    };
    wait::until("the borrower to leave", has_left).await?;
    play.check_waiter("spare").await?;
    play.let_go().await?;
    play.crash_until_it_ends().await
}

/// For a GPU on each of some nodes in the gang's rack.
fn job(fleet: &Fleet, nodes: u32, grace: Duration) -> Result<api::SubmitJobRequest> {
    let request = message!(Request {
        gpus: Some(1.0),
        nodes: Some(nodes),
        ttl_ms: Some(super::JOB_TTL_MS),
        exclude: Some(OTHER_RACK.into()),
    });
    let command = ["sh", "-c", SCRIPT, "train", fleet.journal.to_str().context("a path")?];
    let mut job = api::SubmitJobRequest::new(request.with_grace(grace), command);
    job.login = Some(gpulease::shim::account::Account::own().name);
    Ok(job)
}

fn is_running(job: &api::Lease) -> bool {
    job.status() == api::LeaseStatus::Running
}

fn past(job: &api::Lease) -> &[api::Attempt] {
    job.job.as_ref().map_or(&[], |job| &job.past)
}

fn nodes_of(job: &api::Lease) -> Vec<String> {
    job.slices.iter().map(|slice| slice.node.clone()).collect()
}

impl Play<'_> {
    fn attempt(&self) -> usize {
        past(&self.gang).len() + 1
    }

    fn file(&self, attempt: usize, what: &str) -> PathBuf {
        self.fleet.journal.with_extension(format!("{}.{attempt}.{what}", self.gang.id))
    }

    fn tell(&self, what: &str) -> Result<()> {
        Ok(fs::write(self.file(self.attempt(), what), "")?)
    }

    fn kill_agent_of(&mut self, node: &str) -> Result<()> {
        self.fleet.agents[node.trim_start_matches("agent-").parse::<usize>()?].1 = None;
        Ok(())
    }

    async fn check_waiter(&self, checker: &str) -> Result<()> {
        let waiter = self.fleet.client.lease(self.waiter).await?;
        ensure!(!is_running(&waiter), "{checker}: the waiting job runs on {:?}", nodes_of(&waiter));
        Ok(())
    }

    /// Until all ranks of that attempt have started, or the gang has ended.
    async fn await_attempt(&self, attempt: usize) -> Result<api::Lease> {
        let is_new = attempt > self.attempt();
        let has_started = async || {
            let gang = self.fleet.client.lease(self.gang.id).await.ok()?;
            let all_run = (0..RANKS).all(|rank| self.file(attempt, &format!("started.{rank}")).exists());
            let is_there = is_running(&gang) && past(&gang).len() + 1 == attempt;
            let has_gone_wrong =
                past(&gang).len() >= attempt || (is_there && gang.token() <= self.gang.token() && is_new);
            ((is_there && all_run) || has_gone_wrong || gang.status() == api::LeaseStatus::Ended)
                .then_some(gang)
        };
        let gang = wait::until(&format!("attempt {attempt}"), has_started).await.context("recovery")?;
        let hangs = past(&gang).iter().filter(|attempt| attempt.reason.starts_with("hung")).count();
        ensure!(hangs <= self.hangs, "false-hang: the gang was stopped while its first rank printed");
        if is_running(&gang) && is_new {
            ensure!(gang.token() > self.gang.token(), "tokens: attempt {attempt} has token {}", gang.token());
            ensure!(!nodes_of(&gang).contains(&OTHER_RACK.into()), "topology: the gang has left its rack");
        }
        Ok(gang)
    }

    async fn save(&self) -> Result<()> {
        let saved_at = async || self.fleet.client.lease(self.gang.id).await.ok()?.job?.checkpointed_unix_ms;
        let before = saved_at().await;
        self.tell("save")?;
        wait::until("a checkpoint", async || saved_at().await.filter(|&time| Some(time) != before))
            .await
            .map(drop)
    }

    async fn survive(&mut self, fault: Fault) -> Result<()> {
        self.await_attempt(self.attempt()).await?;
        self.fleet.tally.count(format!("faults: {fault:?}"), 1);
        let (before, rank) = (nodes_of(&self.gang), self.fleet.rng.usize(..RANKS));
        if fault == Fault::Drain {
            let name = before[rank].clone();
            self.fleet
                .client
                .drain_node(message!(DrainNodeRequest { name, drain: true, deadline_ms: Some(3_600_000) }))
                .await?;
        }
        self.save().await?;
        match fault {
            Fault::Crash => self.tell(&format!("crash.{rank}"))?,
            Fault::Hang => {
                self.hangs += 1;
                self.tell("hang")?;
            }
            Fault::LoseNode => self.kill_agent_of(&before[rank])?,
            Fault::Drain => {
                let gang = self.fleet.client.lease(self.gang.id).await?;
                let stays = is_running(&gang) && gang.token() == self.gang.token();
                ensure!(!stays, "drain-late: the gang has saved its work, and stays on {}", before[rank]);
            }
        }
        if self.fleet.rng.bool() {
            wait::pause(self.fleet.rng.u64(..400)).await;
            self.fleet.inject(super::Fault::KillLeader).await?;
            self.fleet.cluster.heal()?;
        }
        let restarted = self.await_attempt(self.attempt() + 1).await;
        self.check_waiter("in-between").await?;
        self.gang = restarted?;
        let (after, is_replaced) = (nodes_of(&self.gang), matches!(fault, Fault::LoseNode | Fault::Drain));
        let is_right = |at: usize| (after[at] != before[at]) == (is_replaced && at == rank);
        ensure!(
            is_running(&self.gang),
            "durability: after {fault:?} the gang is not running: {}",
            self.gang.reason()
        );
        ensure!(
            (0..RANKS).all(is_right),
            "in-between: after {fault:?} of rank {rank}, {before:?} became {after:?}"
        );
        self.fleet.tally.count("restarts in place", 1);
        if fault == Fault::Drain {
            self.fleet.client.resume_node(&before[rank]).await?;
        }
        self.fleet.heal().await
    }

    /// With two nodes lost, the rack has too few.
    async fn let_go(&mut self) -> Result<()> {
        nodes_of(&self.gang)[..2].iter().try_for_each(|node| self.kill_agent_of(node))?;
        let has_moved_on = async || {
            let (waiter, gang) =
                (self.fleet.client.lease(self.waiter), self.fleet.client.lease(self.gang.id));
            let (waiter, gang) = (waiter.await.ok()?, gang.await.ok()?);
            (is_running(&waiter) || (is_running(&gang) && gang.token() > self.gang.token())).then_some(())
        };
        wait::until("the gang to let go of its nodes", has_moved_on).await.context("held-too-long")?;
        self.fleet.tally.count("gangs that let go", 1);
        self.fleet.client.cancel(self.waiter, false).await?;
        self.fleet.heal().await?;
        self.gang = self.await_attempt(self.attempt() + 1).await?;
        Ok(())
    }

    /// One more failure than its retries, and one that may be put down to a node.
    async fn crash_until_it_ends(&mut self) -> Result<()> {
        for crashes in 1..=RETRIES as usize + 2 {
            self.tell(&format!("crash.{}", crashes % RANKS))?;
            self.gang = self.await_attempt(self.attempt() + 1).await?;
            if self.gang.status() == api::LeaseStatus::Ended {
                ensure!(crashes > RETRIES as usize, "durability: the gang has ended with retries left");
                return Ok(());
            }
        }
        bail!("restart-loop: the gang runs on, though it has made no progress")
    }
}
