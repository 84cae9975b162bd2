//! A short seeded set, and proof that the harness fails a cluster that deserves it.

use anyhow::Result;
use clap::ValueEnum;
use gpulease_chaos::cluster::Setup;
use gpulease_chaos::faults::Fault::{self, *};
use gpulease_chaos::report::Report;
use gpulease_chaos::run::{self, DEMANDS, Plan};

use crate::{out, places, setup};

async fn passes(members: u64, faults: &[Fault], seed: u64) -> Result<()> {
    let _place = places(1).await;
    let plan =
        Plan { setup: setup(members), faults: faults.into(), demands: DEMANDS, out: out(), keep: false };
    let mut report = Report::default();
    report.add(run::run(&plan, seed).await?);
    assert!(report.failures.is_empty(), "{report}");
    assert!(faults.iter().all(|fault| report.faults.contains_key(&fault.name())), "{report}");
    assert!(report.library_holds > 0 && report.outage_ms.is_some(), "{report}");
    Ok(())
}

/// Tests start in the order of their names, and this is the longest.
#[tokio::test]
async fn a_cluster_of_three_keeps_every_rule_under_every_fault() -> Result<()> {
    passes(3, Fault::value_variants(), 1).await
}

#[tokio::test]
async fn five_coordinators_keep_every_rule_under_kills_and_partitions() -> Result<()> {
    let faults = [
        KillLeader,
        KillFollower,
        RefuseLeader,
        IsolateLeader,
        Partition,
        BridgePartition,
        PowerLossAll,
        WipeFollower,
    ];
    passes(5, &faults, 2).await
}

#[tokio::test]
async fn no_part_of_a_gpu_is_used_twice_while_agents_are_killed_paused_and_cut_off() -> Result<()> {
    let _place = places(1).await;
    let tally = gpulease_chaos::jobs::run(&setup(3), &out(), 1).await?;
    assert!(tally.violations.is_empty() && tally.counts["processes"] > 20, "{tally:#?}");
    Ok(())
}

#[tokio::test]
async fn a_gang_keeps_its_nodes_through_a_crash_a_hang_a_lost_node_and_a_drain() -> Result<()> {
    let _place = places(1).await;
    let tally = gpulease_chaos::jobs::gangs::run(&setup(3), &out(), 1).await?;
    assert!(tally.violations.is_empty() && tally.counts["restarts in place"] == 4, "{tally:#?}");
    Ok(())
}

#[cfg(debug_assertions)]
#[tokio::test]
async fn agents_that_freeze_nothing_are_caught_running_a_job_twice() -> Result<()> {
    let _place = places(1).await;
    let (setup, out) = (Setup { plant: Some("no-freeze".into()), ..setup(3) }, tempfile::tempdir()?);
    let tally = gpulease_chaos::jobs::run(&setup, out.path(), 1).await?;
    assert!(tally.violations.iter().any(|violation| violation.starts_with("ran-twice")), "{tally:#?}");
    Ok(())
}

#[tokio::test]
async fn no_gpu_is_given_twice_and_no_token_repeats_across_a_restore() -> Result<()> {
    let _place = places(1).await;
    let violations =
        gpulease_chaos::restore::run(&setup(3), &out(), 1, gpulease_chaos::restore::WAIT).await?;
    assert!(violations.is_empty(), "{violations:#?}");
    Ok(())
}

#[cfg(debug_assertions)]
#[tokio::test]
async fn a_cluster_that_skips_its_syncs_fails_and_leaves_a_timeline() -> Result<()> {
    let _place = places(1).await;
    let (setup, out) = (Setup { plant: Some("skip-sync".into()), ..setup(3) }, tempfile::tempdir()?);
    // A cluster that forgets its log would take long to meet any quota.
    let demands = gpulease_chaos::check::Demands { at_least: Default::default(), ..DEMANDS };
    let faults = vec![Delay, PowerLossAll];
    let run = run::run(&Plan { setup, faults, demands, out: out.path().into(), keep: false }, 3).await?;
    assert!(!run.violations.is_empty());

    let kept = run.kept.expect("a failing run is kept");
    let read = |name| std::fs::read_to_string(kept.join(name));
    assert!(read("verdict.txt")?.starts_with("Seed 3,"));
    assert!(read("timeline.html")?.contains("power-loss-all"));
    assert!(read("coordinator-1.log")?.contains("started at"));
    Ok(())
}
