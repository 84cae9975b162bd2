//! Tests on real coordinators. They mostly wait, so two fit a small machine at once.

mod failover;
mod large;
mod replication;
mod seeded;

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use gpulease::config::Tuning;
use gpulease_chaos::check::{self, Counts, Demands};
use gpulease_chaos::cluster::Setup;
use gpulease_chaos::history::{Answer, Lease, Op, Want};
use gpulease_chaos::stage::Stage;
use gpulease_chaos::{binaries, run};
use tokio::sync::{Semaphore, SemaphorePermit};

const AT_ONCE: u32 = 2;
static PLACES: Semaphore = Semaphore::const_new(AT_ONCE as usize);
static BINARY: LazyLock<PathBuf> = LazyLock::new(|| binaries::built("gpulease").unwrap());

/// With all the places, a test runs alone.
async fn places(count: u32) -> SemaphorePermit<'static> {
    PLACES.acquire_many(count).await.expect("it is never closed")
}

/// Where a test that fails leaves its logs.
fn out() -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("chaos")
}

fn setup(members: u64) -> Setup {
    Setup::new(BINARY.clone(), members)
}

/// Plays `script` on three new coordinators, and then has every checker judge what was recorded.
async fn judged(snapshot_entries: u64, script: impl AsyncFnOnce(&mut Stage) -> Result<()>) -> Result<()> {
    judged_with(Tuning { snapshot_entries, ..Tuning::default() }, script).await
}

async fn judged_with(tuning: Tuning, script: impl AsyncFnOnce(&mut Stage) -> Result<()>) -> Result<()> {
    let _place = places(1).await;
    let (dir, mut stage) = start(tuning).await?;
    stage.observe();
    let played = script(&mut stage).await;
    let history = stage.finish(played).await;
    let violations = check::judge(&history, Demands { at_least: Counts::default(), ..run::DEMANDS });
    if !violations.is_empty() {
        run::keep(&dir, "A scenario", &history, &violations)?;
        bail!("see {}: {violations:#?}", dir.display());
    }
    Ok(std::fs::remove_dir_all(dir)?)
}

/// For a script that goes beyond the fleet that the checkers know, and so checks for itself.
async fn unjudged(snapshot_entries: u64, script: impl AsyncFnOnce(&mut Stage) -> Result<()>) -> Result<()> {
    let _place = places(1).await;
    play(snapshot_entries, script).await
}

async fn play(snapshot_entries: u64, script: impl AsyncFnOnce(&mut Stage) -> Result<()>) -> Result<()> {
    let (dir, mut stage) = start(Tuning { snapshot_entries, ..Tuning::default() }).await?;
    let played = script(&mut stage).await;
    stage.cluster.heal().and(played).map_err(|error| error.context(format!("see {}", dir.display())))?;
    drop(stage);
    Ok(std::fs::remove_dir_all(dir)?)
}

async fn start(tuning: Tuning) -> Result<(PathBuf, Stage)> {
    let (dir, setup) = (run::new_dir(&out(), "scenario")?, Setup { tuning, ..setup(3) });
    Ok((dir.clone(), Stage::start(&dir, &setup).await?))
}

async fn grant(stage: &Stage, name: &str, want: Want) -> Result<Lease> {
    match stage.user.insist(Op::Acquire { name: name.into(), want, wait: false }).await? {
        Answer::Lease(lease) if lease.phase.is_held() => Ok(lease),
        other => bail!("{name} was not granted: {other:?}"),
    }
}

fn check_of(lease: &Lease) -> Op {
    Op::Check { id: lease.id, token: lease.token.unwrap_or_default() }
}

async fn is_valid(stage: &Stage, lease: &Lease) -> Result<bool> {
    Ok(stage.user.insist(check_of(lease)).await? == Answer::Valid(true))
}

/// Fails unless the lease was held until now.
async fn release(stage: &Stage, lease: &Lease) -> Result<()> {
    ensure!(is_valid(stage, lease).await?, "{} was lost", lease.name);
    stage.user.insist(Op::Release { id: lease.id, token: lease.token }).await.map(drop)
}
