//! Snapshots of jobs' code: takes them from users, spreads them over the coordinators, and serves them to agents.
//!
//! An upload goes to the leader, which then tells the others to copy it. A job is accepted only once a majority
//! has its snapshot. Each coordinator copies by itself those that its ledger names and that it lacks, and
//! removes those that its ledger no longer names.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::{Code, Result};

use super::lock;
use super::snapshot_store::{Progress, SnapshotStore};
use crate::ledger::Ledger;
use crate::model::{Caller, Invalid, NodeName, Refusal, RefusalKind, limits};
use crate::raft::pb;
use crate::server::Coordinator;
use crate::server::answers::aside;
use crate::server::shares::Turns;
use crate::wire::{self, SnapshotName, api, come_back_after, unavailable, within};

/// How long a call waits for copies. The copying goes on afterwards.
const COPY_WAIT: Duration = Duration::from_secs(5);
/// For one answer of another coordinator.
const PATIENCE: Duration = Duration::from_secs(5);
/// What the leader sends to all agents together, and how many parts it reads at once.
const FLEET_BYTES_PER_SECOND: f64 = (128 << 20) as f64;
const READS_AT_ONCE: usize = 2;
/// An agent whose turn is further off than this is told to come back.
const TURN_WAIT: Duration = Duration::from_secs(5);
/// The least time for which a snapshot that no job needs is kept, since its job may be on its way.
const LEAST_GRACE: Duration = Duration::from_secs(5);

pub struct Snapshots {
    pub(super) store: SnapshotStore,
    /// By the snapshot's name, so that each is copied once.
    copying: Turns,
    reads: Semaphore,
    /// When the parts so far will have been paid for.
    paid_at: Mutex<Instant>,
}

impl Snapshots {
    pub fn open(dir: &Path) -> io::Result<Snapshots> {
        let (copying, reads, paid_at) =
            (Turns::new(1), Semaphore::new(READS_AT_ONCE), Mutex::new(Instant::now()));
        Ok(Snapshots { store: SnapshotStore::open(dir)?, copying, reads, paid_at })
    }

    /// Returns once it is the turn of one more part.
    async fn pace(&self) -> Result<()> {
        let turn = {
            let (mut paid_at, now) = (lock(&self.paid_at), Instant::now());
            let turn = now.max(*paid_at);
            if turn > now + TURN_WAIT {
                return Err(come_back_after(TURN_WAIT, "many nodes are fetching snapshots"));
            }
            *paid_at =
                turn + Duration::from_secs_f64(limits::SNAPSHOT_PART_BYTES as f64 / FLEET_BYTES_PER_SECOND);
            turn
        };
        sleep_until(turn).await;
        Ok(())
    }
}

fn is_needed(ledger: &Ledger, name: SnapshotName) -> bool {
    ledger.blob(&name.blob().id).is_some()
}

fn missing(message: &str) -> tonic::Status {
    Refusal::new(RefusalKind::NotFound, message).into()
}

impl Coordinator {
    pub(super) async fn read_snapshot_part(
        &self,
        name: SnapshotName,
        offset: u64,
    ) -> Result<Option<(Vec<u8>, u64)>> {
        let (own, _turn) = (self.clone(), self.snapshots.reads.acquire().await);
        aside(move || Ok(own.snapshots.store.read(name, offset))).await
    }

    /// Returns whether coordinator `id` has it.
    async fn copy_from(&self, id: u64, name: SnapshotName) -> Result<bool> {
        let silent =
            || unavailable(format!("coordinator {id}, which may have the snapshot, does not answer"));
        let (mut peer, mut offset) = (self.peer(id).ok_or_else(silent)?, 0);
        loop {
            let call = peer.read_code(pb::ReadCodeRequest { name: name.to_string(), offset });
            let pb::CodePart { data, size } = match timeout(PATIENCE, call).await {
                Ok(Ok(part)) => part.into_inner(),
                Ok(Err(status)) if status.code() == Code::NotFound => return Ok(false),
                Ok(Err(_)) | Err(_) => return Err(silent()),
            };
            let own = self.clone();
            match aside(move || own.snapshots.store.append(name, size, offset, &data)).await? {
                Progress::Whole => return Ok(true),
                Progress::Received(received) => offset = received,
            }
        }
    }

    /// Returns once this coordinator has the snapshot, or with `false` once all the others have said that they
    /// lack it too. It asks `first` before the others, and goes on if the caller gives up.
    pub(super) async fn obtain_snapshot(&self, name: SnapshotName, first: Option<u64>) -> Result<bool> {
        if self.snapshots.store.keep(name) {
            return Ok(true);
        }
        let own = self.clone();
        let copy = async move {
            let _turn = own.snapshots.copying.take(&name.to_string().as_str().into()).await;
            let mut others: Vec<_> =
                own.member.members().all.into_keys().filter(|&id| id != own.config.id).collect();
            others.sort_by_key(|&id| Some(id) != first);
            let mut outcome = Ok(false);
            for id in others {
                if own.snapshots.store.keep(name) {
                    break;
                }
                outcome = outcome.and(own.copy_from(id, name).await);
            }
            if own.snapshots.store.keep(name) { Ok(true) } else { outcome }
        };
        tokio::spawn(copy).await.map_err(|_| unavailable("the coordinator is stopping"))?
    }

    async fn obtain_in_time(&self, name: SnapshotName) -> Result<bool> {
        let late = |_| come_back_after(Duration::ZERO, "the leader is still copying the snapshot");
        timeout(COPY_WAIT, self.obtain_snapshot(name, None)).await.map_err(late)?
    }

    /// For a snapshot that is here. Returns whether a majority has it, or `false` if they are still copying.
    async fn spread_snapshot(&self, name: SnapshotName) -> Result<bool> {
        let call = pb::CopyCodeRequest { name: name.to_string(), source: self.config.id };
        let copies = self.ask_peers(2 * COPY_WAIT, |mut peer| {
            let call = call.clone();
            async move { peer.copy_code(call).await }
        });
        match timeout(COPY_WAIT, self.await_majority(copies)).await {
            Ok(Ok(())) => Ok(true),
            Ok(Err(status)) => {
                let cause = wire::root_cause(&status);
                Err(unavailable(format!(
                    "the snapshot cannot be stored on a majority of the coordinators: {cause}"
                )))
            }
            Err(_) => Ok(false),
        }
    }

    pub(in crate::server) async fn receive_snapshot(
        &self,
        caller: &Caller,
        call: api::UploadSnapshotRequest,
    ) -> Result<api::UploadSnapshotResponse> {
        let api::UploadSnapshotRequest { sha256, size, offset, data } = call;
        let name = SnapshotName::of(&caller.user, &sha256)?;
        within("the size in bytes of the snapshot's archive", size, 1, limits::SNAPSHOT_ARCHIVE_BYTES)?;
        within("the size in bytes of data", data.len(), 0, limits::SNAPSHOT_PART_BYTES)?;
        if offset.saturating_add(data.len() as u64) > size {
            return Err(Invalid::new("data", "ends after the archive's size").into());
        }
        let own = self.clone();
        let store = move || {
            own.snapshots.store.admit(name, size)?;
            own.snapshots.store.append(name, size, offset, &data)
        };
        Ok(match aside(store).await? {
            Progress::Received(received) => api::UploadSnapshotResponse { received, is_stored: false },
            Progress::Whole => {
                api::UploadSnapshotResponse { received: size, is_stored: self.spread_snapshot(name).await? }
            }
        })
    }

    /// Returns once a majority has the snapshot that `call` names, and will keep it until the job has committed.
    pub(in crate::server) async fn secure_snapshot(
        &self,
        caller: &Caller,
        call: &api::SubmitJobRequest,
    ) -> Result<()> {
        let Some(digest) = &call.snapshot else { return Ok(()) };
        let name = SnapshotName::of(&caller.user, digest)?;
        if !self.obtain_in_time(name).await? {
            return Err(missing(
                "you have no snapshot with this SHA-256; upload it, and submit its job at once",
            ));
        }
        match self.spread_snapshot(name).await? {
            true => Ok(()),
            false => Err(come_back_after(Duration::ZERO, "the coordinators are still copying the snapshot")),
        }
    }

    pub(in crate::server) async fn serve_snapshot(
        &self,
        node: &NodeName,
        call: &api::FetchSnapshotRequest,
    ) -> Result<api::SnapshotPart> {
        let name = self.member.replica.peek(|applied| {
            let lease = applied.ledger.lease(call.id).filter(|lease| lease.token_on(node).is_some())?;
            SnapshotName::parse(applied.ledger.blob(&lease.job.as_ref()?.spec.snapshot?)?)
        });
        let elsewhere = || format!("job {} has no snapshot, or is not to run on node {node}", call.id);
        let name = name.ok_or_else(|| Refusal::new(RefusalKind::Forbidden, elsewhere()))?;
        self.snapshots.pace().await?;
        if !self.obtain_in_time(name).await? {
            return Err(missing(
                "no coordinator has its snapshot, as after a restore from a backup; submit it again",
            ));
        }
        let part = self.read_snapshot_part(name, call.offset).await?;
        let (data, size) =
            part.ok_or_else(|| come_back_after(Duration::ZERO, "the leader cannot read the snapshot"))?;
        Ok(api::SnapshotPart { is_last: call.offset.saturating_add(data.len() as u64) >= size, data })
    }

    /// The coordinators that have each snapshot that a job needs, as far as they answer.
    async fn holders_of_snapshots(&self) -> BTreeMap<SnapshotName, BTreeSet<u64>> {
        let mut lists = vec![(self.config.id, self.snapshots.store.names())];
        let mut answers =
            self.ask_peers(PATIENCE, |mut peer| async move { peer.list_code(pb::Blank {}).await });
        while let Some((id, answer)) = answers.next().await {
            let names = answer.into_iter().flat_map(|list| list.names);
            lists.push((id, names.filter_map(|name| SnapshotName::parse(name.as_bytes())).collect()));
        }
        let (ledger, mut holders) = (self.member.replica.applied().ledger, BTreeMap::<_, BTreeSet<_>>::new());
        for (id, names) in lists {
            names.into_iter().for_each(|name| _ = holders.entry(name).or_default().insert(id));
        }
        holders.retain(|&name, _| is_needed(&ledger, name));
        holders
    }

    /// Refuses to remove coordinator `leaving` while it has the only copy of a snapshot, as it may just after
    /// the others have joined. Those fetch their copies meanwhile.
    pub(in crate::server) async fn check_snapshots_outlast(&self, leaving: u64) -> Result<()> {
        let holders = self.holders_of_snapshots().await;
        let mut at_risk = holders.iter().filter(|(_, holders)| holders.iter().eq([&leaving])).peekable();
        if self.member.members().all.len() == 1 || at_risk.peek().is_none() {
            return Ok(());
        }
        for (name, _) in at_risk.take(READS_AT_ONCE) {
            let (own, name) = (self.clone(), *name);
            tokio::spawn(async move {
                own.obtain_snapshot(name, Some(leaving)).await.and(own.spread_snapshot(name).await)
            });
        }
        let message =
            format!("the other coordinators are still copying jobs' snapshots from coordinator {leaving}");
        Err(come_back_after(Duration::from_millis(250), message))
    }

    pub(in crate::server) async fn keep_snapshots(self) -> Infallible {
        let grace = self.config.tuning.scrub_within().max(LEAST_GRACE);
        loop {
            // A ledger that is catching up may not name all that is needed.
            while !self.is_current() {
                sleep(Duration::from_millis(250)).await;
            }
            let (own, ledger) = (self.clone(), self.member.replica.applied().ledger);
            let sweep = move || own.snapshots.store.sweep(|name| is_needed(&ledger, name), grace);
            let _stopping = tokio::task::spawn_blocking(sweep).await;
            for (name, holders) in self.holders_of_snapshots().await {
                if let Err(status) = self.obtain_snapshot(name, holders.first().copied()).await {
                    tracing::warn!("a job's snapshot cannot be copied: {}", status.message());
                    break;
                }
            }
            sleep((grace / 20).min(Duration::from_secs(30))).await;
        }
    }
}
