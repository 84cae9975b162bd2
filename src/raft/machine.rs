//! openraft's state machine: applies entries to the ledger, and takes and installs snapshots.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use tokio::sync::Notify;

use super::checkpoints::Checkpoints;
use super::store::snapshot::SnapshotFile;
use super::{Applied, LogId, Membership, Replica, Snapshot, SnapshotMeta, Types, blocking};
use crate::history::{History, rows_of};
use crate::ledger::{Effects, Ledger, Violation};
use crate::metrics::METRICS;
use crate::model::{Command, Proposal};

/// A snapshot is due once the log since the last one is this large, and larger than that one.
const LOG_BYTES: usize = 16 << 20;
/// How long entries are applied without a pause, and the weight of one that may take longer than that.
const STRETCH: Duration = Duration::from_millis(5);
const HEAVY: usize = 2_000;

fn is_heavy(proposal: &Proposal) -> bool {
    matches!(proposal, Proposal::Batch(batch) if batch.commands.iter().map(Command::weight).sum::<usize>() > HEAVY)
}

#[derive(Clone)]
pub struct Machine {
    pub(super) replica: Arc<Replica>,
    pub(super) history: Arc<History>,
    pub(super) file: Arc<SnapshotFile>,
    /// So many entries make a small snapshot due, and a large one takes as many for each `LOG_BYTES`.
    pub(super) snapshot_entries: u64,
    pub(super) snapshot_due: Arc<Notify>,
    pub(super) checkpoints: Arc<Checkpoints>,
    /// The entries up to this one may hold the secrets of jobs that are over.
    pub(super) scrub_through: Arc<AtomicU64>,
    snapshot_bytes: Arc<AtomicUsize>,
    /// Since the last snapshot.
    log_bytes: usize,
    log_entries: u64,
}

pub struct Builder {
    machine: Machine,
    applied: Applied,
}

impl Machine {
    /// Starts from the stored snapshot, if there is one. Writes nothing.
    pub(super) fn load(file: SnapshotFile, history: History) -> io::Result<Machine> {
        let (replica, bytes) = (Replica::default(), file.read()?);
        if let Some(bytes) = &bytes {
            replica.replace(file.decode(bytes)?);
        }
        Ok(Machine {
            checkpoints: Arc::default(),
            // The log keeps some entries from before its snapshot.
            scrub_through: Arc::new(replica.peek(Applied::index).into()),
            replica: Arc::new(replica),
            history: Arc::new(history),
            file: Arc::new(file),
            snapshot_due: Arc::default(),
            snapshot_bytes: Arc::new(bytes.map_or(0, |bytes| bytes.len()).into()),
            snapshot_entries: u64::MAX,
            log_bytes: 0,
            log_entries: 0,
        })
    }

    fn is_snapshot_due(&self) -> bool {
        let last = self.snapshot_bytes.load(Relaxed);
        self.log_bytes > LOG_BYTES.max(last)
            || self.log_entries / (1 + last / LOG_BYTES) as u64 >= self.snapshot_entries
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, Membership)> {
        Ok(self.replica.peek(|applied| (applied.meta.last_log_id, applied.meta.last_membership.clone())))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut rested = Instant::now();
        while let Some((entry, responder)) = entries.try_next().await? {
            let (proposal, membership) = match entry.payload {
                EntryPayload::Blank => (None, None),
                EntryPayload::Membership(membership) => (None, Some(membership)),
                EntryPayload::Normal(payload) => {
                    self.log_bytes += payload.0.len();
                    (Some(payload.decode()?), None)
                }
            };
            let (index, mut rows) = (entry.log_id.index, Vec::new());
            let mut ends_a_job = false;
            let observe = |ledger: &Ledger, effects: &Effects| {
                ends_a_job =
                    effects.leases.iter().any(|(_, lease)| lease.job.is_some() && lease.outcome().is_some());
                rows = rows_of(ledger, effects, index);
                // Only the leader that has proposed an entry answers for it.
                responder.iter().for_each(|_| METRICS.count(ledger, effects));
            };
            let apply = || {
                self.replica.apply(proposal.as_ref(), observe, |meta| {
                    meta.last_log_id = Some(entry.log_id);
                    if let Some(membership) = membership {
                        meta.last_membership = Membership::new(Some(entry.log_id), membership);
                    }
                })
            };
            let result = if proposal.as_ref().is_some_and(is_heavy) {
                tokio::task::block_in_place(apply)
            } else {
                apply()
            };
            self.history.push(rows, index);
            self.log_entries += 1;
            // A submission that was refused, or that a new leader has dropped, is in the journal all the same.
            let drops_a_program = match &proposal {
                Some(Proposal::Batch(batch)) => {
                    batch.commands.iter().any(|it| matches!(it, Command::DropProgram(_)))
                }
                Some(Proposal::Open { .. }) => true,
                None => false,
            };
            if ends_a_job || drops_a_program || result.is_err() {
                self.scrub_through.store(index, Relaxed);
            }
            if let Some(Proposal::Batch(batch)) = &proposal {
                self.checkpoints.note(&self.replica, batch.unix_ms);
            }
            if let Err(violation) = &result
                && *violation != Violation::StaleBatch
            {
                tracing::error!("the ledger refused entry {}: {violation}", entry.log_id.index);
            }
            if let Some(responder) = responder {
                responder.send(result);
            }
            // A long catch-up must leave room for heartbeats.
            if rested.elapsed() > STRETCH {
                tokio::task::yield_now().await;
                rested = Instant::now();
            }
        }
        if self.is_snapshot_due() {
            self.snapshot_due.notify_one();
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        (self.log_bytes, self.log_entries) = (0, 0);
        Builder { machine: self.clone(), applied: self.replica.applied() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, bytes: Bytes) -> io::Result<()> {
        (self.log_bytes, self.log_entries) = (0, 0);
        self.snapshot_bytes.store(bytes.len(), Relaxed);
        let (machine, snapshot) = (self.clone(), Snapshot { meta: meta.clone(), snapshot: bytes });
        blocking(move || {
            let applied = machine.file.decode(&snapshot.snapshot)?;
            machine.file.store(&snapshot)?;
            tracing::info!(
                "installed a snapshot of {} bytes at entry {}",
                snapshot.snapshot.len(),
                applied.index()
            );
            machine.history.skip_to(applied.index())?;
            machine.scrub_through.store(applied.index(), Relaxed);
            machine.checkpoints.forget();
            machine.replica.replace(applied);
            Ok(())
        })
        .await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let file = self.file.clone();
        blocking(move || file.read()?.map(|bytes| file.verify(bytes)).transpose()).await
    }
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (machine, applied) = (self.machine.clone(), std::mem::take(&mut self.applied));
        blocking(move || {
            let snapshot = machine.file.encode(&applied);
            drop(applied);
            machine.history.checkpoint()?;
            machine.file.store(&snapshot)?;
            machine.snapshot_bytes.store(snapshot.snapshot.len(), Relaxed);
            Ok(snapshot)
        })
        .await
    }
}
