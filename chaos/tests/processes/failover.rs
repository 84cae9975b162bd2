//! The followers replace a lost leader early, and only when a quorum of them has lost it.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpulease::config::Tuning;
use gpulease_chaos::history::{MemberId, SECOND, Want};
use gpulease_chaos::load::observers;
use gpulease_chaos::stage::Stage;
use gpulease_chaos::wait;
use nix::sys::signal::Signal;

use crate::{grant, judged_with, release};

const LOST: &str = "lost the leader";
const STOOD: &str = "standing for election";

/// With these heartbeats, a busy machine does not bring an election by itself.
fn unhurried() -> Tuning {
    Tuning { heartbeat_ms: 150, ..Tuning::default() }
}

fn times_logged(stage: &mut Stage, ids: &[MemberId], words: &str) -> usize {
    ids.iter().map(|&id| stage.cluster.member(id).log().matches(words).count()).sum()
}

async fn terms(stage: &Stage) -> Result<Vec<Option<u64>>> {
    let status = wait::until("the status", async || observers::status(&stage.admin, 1).await).await?;
    Ok(status.coordinators.iter().map(|coordinator| coordinator.term).collect())
}

/// Ends every fault. Returns the leader and its followers, once each of those has got a new entry from it.
async fn await_replication(stage: &mut Stage) -> Result<(MemberId, Vec<MemberId>)> {
    stage.recover().await?;
    let leader = stage.leader().await?;
    let followers: Vec<_> = stage.cluster.ids().into_iter().filter(|&id| id != leader).collect();
    for &follower in &followers {
        stage.caught_up(follower).await?;
    }
    Ok((leader, followers))
}

#[tokio::test]
async fn one_bad_link_deposes_no_leader_and_a_leader_that_all_have_lost_is_replaced_early() -> Result<()> {
    judged_with(unhurried(), async |stage| {
        let (leader, followers) = await_replication(stage).await?;
        let terms_before = terms(stage).await?;
        // Each in turn, so that a follower that has once lost the leader must not go on saying so.
        for (follower, refuses) in [(followers[0], true), (followers[1], true), (followers[0], false)] {
            await_replication(stage).await?;
            let is_bad = |from, to| [(leader, follower), (follower, leader)].contains(&(from, to));
            let losses = times_logged(stage, &[follower], LOST);
            match refuses {
                true => stage.cluster.network.refuse(is_bad),
                false => stage.cluster.network.cut(is_bad),
            }
            let has_lost = async || (times_logged(stage, &[follower], LOST) > losses).then_some(());
            wait::until("the follower to lose the leader", has_lost).await?;
            // It has the time to ask the other twice.
            wait::pause(3 * unhurried().heartbeat_ms).await;
        }
        await_replication(stage).await?;
        for _ in 0..10 {
            let is_bad = |from, to| [(leader, followers[0]), (followers[0], leader)].contains(&(from, to));
            stage.cluster.network.change(|from, to, link| link.resets += u64::from(is_bad(from, to)));
            wait::pause(20).await;
        }
        await_replication(stage).await?;
        // Every connection breaks at once, as when a firewall restarts, but new ones can be made.
        stage.cluster.network.change(|_, _, link| link.resets += 1);
        await_replication(stage).await?;
        // The followers cannot call the leader, but still hear it.
        stage.cluster.network.refuse(|from, to| followers.contains(&from) && to == leader);
        wait::pause(2 * unhurried().heartbeat_ms).await;
        await_replication(stage).await?;
        let terms_after = terms(stage).await?;
        ensure!(terms_after == terms_before, "the terms went from {terms_before:?} to {terms_after:?}");

        let lease = grant(stage, "held", Want::one_gpu(0, 600 * SECOND)).await?;
        for loss in ["kill", "stall", "refusal"] {
            let (leader, followers) = await_replication(stage).await?;
            let candidacies = times_logged(stage, &followers, STOOD);
            match loss {
                "kill" => stage.cluster.kill(&[leader])?,
                "stall" => stage.cluster.member(leader).signal(Signal::SIGSTOP),
                _ => stage.cluster.network.refuse_peers_of(leader),
            }
            let has_stood = async || (times_logged(stage, &followers, STOOD) > candidacies).then_some(());
            wait::until(&format!("an early election after a {loss}"), has_stood).await?;
        }
        stage.recover().await?;
        release(stage, &lease).await
    })
    .await
}

#[tokio::test]
async fn a_new_leader_serves_over_links_whose_round_trip_takes_three_heartbeats() -> Result<()> {
    let tuning = Tuning::default();
    judged_with(tuning, async |stage| {
        let (leader, followers) = await_replication(stage).await?;
        let delay = Duration::from_millis(3 * tuning.heartbeat_ms / 2);
        let is_between_members =
            |from, to| [from, to].iter().all(|id| *id == leader || followers.contains(id));
        stage.cluster.network.change(|from, to, link| {
            link.delay = if is_between_members(from, to) { delay } else { Duration::ZERO };
        });
        stage.cluster.kill(&[leader])?;
        stage.admin.write().await?;
        // With nothing to replicate, only the answers to heartbeats keep the leader's lease.
        wait::pause(15 * tuning.heartbeat_ms).await;
        let lease = grant(stage, "far", Want::one_gpu(0, 600 * SECOND)).await?;
        release(stage, &lease).await
    })
    .await
}
