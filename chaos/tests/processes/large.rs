//! Replication at sizes that have broken other systems.

use std::convert::Infallible;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use gpulease::{Client, api};
use gpulease_chaos::history::{Answer, Lease, MemberId, Micros, Op, SECOND, Want};
use gpulease_chaos::load::translate;
use gpulease_chaos::stage::Stage;
use gpulease_chaos::{message, wait};

use crate::{AT_ONCE, grant, places, play, release, unjudged};

const SELDOM: u64 = 1_000_000;
const MIB: u64 = 1 << 20;
const GPUS_PER_IMPORT: u64 = 2_048;
/// Each GPU of [`import_bulk`] takes at least its uuid and its model.
const BYTES_PER_IMPORT: u64 = GPUS_PER_IMPORT * (64 + 128);

/// Adds nodes of 64 GPUs in one log entry.
async fn import(stage: &Stage, number: u64, model: &str) -> Result<()> {
    let node = |node| {
        let gpu = |index| {
            let uuid = format!("{:x>64}", format!("{number}-{node}-{index}"));
            message!(Gpu { uuid, index, model: model.into(), memory_mib: 16_384 })
        };
        message!(Node { name: format!("bulk{number}-{node}"), gpus: (0..64).map(gpu).collect() })
    };
    let import = message!(ImportNodesRequest { nodes: (0..GPUS_PER_IMPORT / 64).map(node).collect() });
    stage.admin.retry("an import", async |mut stub| stub.import_nodes(import.clone()).await).await.map(drop)
}

/// Adds at least `bytes` to the log and to the ledger.
async fn import_bulk(stage: &Stage, bytes: u64) -> Result<()> {
    for number in 0..=bytes / BYTES_PER_IMPORT {
        import(stage, number, &"m".repeat(128)).await?;
    }
    Ok(())
}

/// Waits until `id` holds the same ledger as `other`, and returns how many GPUs are in it.
async fn matches(stage: &Stage, id: MemberId, other: MemberId) -> Result<u64> {
    // Hashing a large ledger takes a while, so each is asked about itself and given time.
    let own_account = async |id| {
        let status = stage.admin.stub(id).status(api::StatusRequest::default()).await.ok()?.into_inner();
        Some((status.coordinators.into_iter().find(|state| state.id == id)?.digest?, status.gpus))
    };
    wait::within(6 * wait::PATIENCE, &format!("coordinator {id} to catch up"), async || {
        wait::pause(200).await;
        let own = own_account(id).await?;
        (own == own_account(other).await?).then_some(own.1)
    })
    .await
}

fn snapshot_bytes(stage: &mut Stage, id: MemberId) -> u64 {
    stage.cluster.member(id).dir.join("data/snapshot").metadata().map_or(0, |metadata| metadata.len())
}

#[tokio::test]
async fn a_follower_more_than_4_mib_behind_catches_up_from_the_log() -> Result<()> {
    unjudged(SELDOM, async |stage| {
        stage.cluster.kill(&[3])?;
        import_bulk(stage, 6 * MIB).await?;
        stage.cluster.heal()?;
        let gpus = matches(stage, 3, 1).await?;
        ensure!(gpus > 6 * MIB / BYTES_PER_IMPORT * GPUS_PER_IMPORT, "it has only {gpus} GPUs");
        ensure!(snapshot_bytes(stage, 3) == 0, "it was sent a snapshot, not the log");
        Ok(())
    })
    .await
}

async fn catches_up_from_a_snapshot_of(bytes: u64, snapshot_entries: u64) -> Result<()> {
    unjudged(snapshot_entries, async |stage| {
        stage.cluster.kill(&[3])?;
        import_bulk(stage, bytes).await?;
        wait::within(6 * wait::PATIENCE, "large snapshots", async || {
            for _ in 0..snapshot_entries {
                stage.admin.write().await.ok()?;
            }
            [1, 2].into_iter().all(|id| snapshot_bytes(stage, id) > bytes).then_some(())
        })
        .await?;
        stage.cluster.heal()?;
        let installed = async || Some(snapshot_bytes(stage, 3)).filter(|&size| size > bytes);
        wait::within(6 * wait::PATIENCE, "the snapshot to arrive", installed).await?;
        matches(stage, 3, 1).await?;
        ensure!(stage.cluster.member(3).log().contains("installed a snapshot"), "it was sent the log");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_follower_catches_up_from_a_snapshot_larger_than_any_message() -> Result<()> {
    catches_up_from_a_snapshot_of(6 * MIB, 20).await
}

#[tokio::test]
#[ignore = "takes minutes in a debug build"]
async fn a_follower_catches_up_from_a_snapshot_of_100_mib() -> Result<()> {
    catches_up_from_a_snapshot_of(100 * MIB, 300).await
}

#[tokio::test]
async fn a_power_cut_on_all_members_loses_nothing_acknowledged_however_large() -> Result<()> {
    unjudged(SELDOM, async |stage| {
        let (mut rng, mut leases) = (Rng::with_seed(9), Vec::new());
        for round in 0..3 {
            leases.push(grant(stage, &format!("round{round}"), Want::one_gpu(0, 600 * SECOND)).await?);
            import(stage, round, &"m".repeat(128)).await?;
            stage.cluster.cut_power(&stage.cluster.ids(), &mut rng)?;
            stage.cluster.heal()?;
        }
        let nodes = Client::new(&stage.cluster.direct)?.with_timeout(wait::PATIENCE).nodes().await?;
        let gpus =
            nodes.iter().filter(|node| node.name.starts_with("bulk")).flat_map(|node| &node.gpus).count();
        ensure!(gpus as u64 == 3 * GPUS_PER_IMPORT, "only {gpus} of the imported GPUs are left");
        for lease in &leases {
            release(stage, lease).await?;
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn others_renew_in_time_while_ten_thousand_leases_expire_together() -> Result<()> {
    const CROWD: usize = 10_000;
    let _alone = places(AT_ONCE).await;
    play(SELDOM, async |stage| {
        for number in 0..=CROWD as u64 / GPUS_PER_IMPORT {
            import(stage, number, "pool9").await?;
        }
        let bystander = Want { grace: 3 * SECOND, ..Want::one_gpu(0, 3 * SECOND) };
        // The admin holds the crowd, which is as many leases as a user may have.
        let due = stage.recorder.now() + 6 * SECOND;
        for first in (0..CROWD).step_by(250) {
            let want = Want::one_gpu(9, (due - stage.recorder.now()).max(2 * SECOND));
            let acquire = |number| translate::acquire(&format!("crowd{number}"), want, false);
            let many = message!(AcquireManyRequest { requests: (first..first + 250).map(acquire).collect() });
            let answers = stage
                .admin
                .retry("the crowd", async |mut stub| stub.acquire_many(many.clone()).await)
                .await?;
            ensure!(answers.results.iter().all(|result| result.lease.is_some()), "the crowd was refused");
        }

        let lease = grant(stage, "bystander", bystander).await?;
        let keep_renewing = async || -> Result<Infallible> {
            let mut stop_at = Micros::MAX;
            loop {
                let sent = stage.recorder.now();
                let answer = stage.user.insist(Op::Renew { id: lease.id, token: lease.token }).await?;
                let Answer::Lease(Lease { rely_for: Some(rely_for), .. }) = answer else {
                    bail!("lost: {answer:?}")
                };
                ensure!(
                    stage.recorder.now() < stop_at,
                    "a renewal was answered after its holder had to stop"
                );
                stop_at = sent + rely_for;
                wait::pause(50).await;
            }
        };
        // A list of one, from the start, shows the oldest live lease.
        let oldest = message!(ListLeasesRequest { page: Some(message!(Page { size: 1 })) });
        let is_alone = async || {
            let listed = stage.admin.stub(1).list_leases(oldest.clone()).await.ok()?.into_inner();
            (listed.leases.first()?.id == lease.id).then_some(())
        };
        ensure!(is_alone().await.is_none(), "the crowd had gone before the bystander came");
        tokio::select! {
            Err(error) = keep_renewing() => Err(error),
            expired = wait::until("the crowd to expire", is_alone) => expired,
        }
    })
    .await
}
