//! One running member of the Raft group.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, Config, Instant, LinearizerOption, RaftMetrics, SnapshotPolicy};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::MissedTickBehavior;

use super::checkpoints::Checkpoints;
use super::digests::Digests;
use super::membership::rejoin;
use super::network::contact::Contact;
use super::store::data_dir::Storage;
use super::store::log::Log;
use super::store::snapshot::SnapshotFile;
use super::{Applied, DataDir, LogId, Peers, Raft, Replica, Threads, Types, Vote, pb};
use crate::config::{CoordinatorConfig, Tuning};
use crate::history::History;
use crate::model::Format;
use crate::model::planted::Bug;

/// How long a quorum has to confirm a leader, in heartbeats.
const CONFIRM_BEATS: u32 = 12;
/// The longest round trip between coordinators, in heartbeats. The answer to a heartbeat or a ballot counts for so long.
pub(super) const ROUND_TRIP_BEATS: u32 = 5;
/// For so many heartbeats after a quorum has answered a leader, openraft takes its writes and refuses votes for others.
/// A follower has one heartbeat at a time to answer, so the latest one answered may have been sent two round trips ago.
const LEASE_BEATS: u32 = 2 * ROUND_TRIP_BEATS;
const SNAPSHOT_TIMEOUT_MS: u64 = 600_000;
/// Entries kept behind a snapshot, so that a follower that is a moment behind does not need it.
const KEPT_ENTRIES: u64 = 256;

pub struct Member {
    pub raft: Raft,
    pub replica: Arc<Replica>,
    pub peers: Peers,
    pub history: Arc<History>,
    /// The latest that it agrees to.
    pub max_format: Format,
    /// See [`rejoin`].
    pub(super) floor: Option<LogId>,
    pub(super) snapshots: Arc<SnapshotFile>,
    /// Held for each change of the members.
    pub(super) changing: Mutex<()>,
    pub(super) id: u64,
    pub(super) log: Log,
    pub(super) checkpoints: Arc<Checkpoints>,
    /// Why it has stopped serving, if it has.
    pub(super) divergence: watch::Sender<Option<String>>,
    pub(super) scrub_through: Arc<AtomicU64>,
    scrub_within: Duration,
    snapshot_due: Arc<Notify>,
    pub(super) heartbeat: Duration,
    pub(super) contact: Contact,
    digests: Digests,
    pub(super) dir: DataDir,
}

fn raft_config(Tuning { heartbeat_ms, snapshot_entries, .. }: Tuning, may_stand: bool) -> io::Result<Config> {
    let round_trip_ms = u64::from(ROUND_TRIP_BEATS) * heartbeat_ms;
    let config = Config {
        // openraft waits one interval for a heartbeat's answer. So this is only that time, and `beat` sets the pace.
        heartbeat_interval: round_trip_ms,
        enable_heartbeat: false,
        // A follower waits out the leader's lease, which is the maximum, and then one random timeout.
        // `failover` mostly holds the election sooner.
        election_timeout_min: round_trip_ms + 1,
        election_timeout_max: u64::from(LEASE_BEATS) * heartbeat_ms,
        enable_elect: may_stand,
        enable_pre_vote: Some(true),
        enable_leader_restore: Some(false),
        // A member that has rejoined has fewer entries than the leader remembers.
        allow_log_reversion: Some(true),
        install_snapshot_timeout: SNAPSHOT_TIMEOUT_MS,
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: KEPT_ENTRIES.min(snapshot_entries / 4),
        ..Config::default()
    };
    config.validate().map_err(io::Error::other)
}

impl Member {
    pub async fn start(
        config: &CoordinatorConfig,
        dir: DataDir,
        peers: Peers,
        max_format: Format,
        threads: &Threads,
    ) -> io::Result<Member> {
        if dir.is_blank()? {
            dir.create(rejoin::safe_head(config.id, &peers).await.map_err(|error| dir.blame(error))?)?;
        }
        let Storage { log, mut machine, floor } = dir.open()?;
        machine.snapshot_entries = config.tuning.snapshot_entries;
        let (replica, snapshots, history) =
            (machine.replica.clone(), machine.file.clone(), machine.history.clone());
        let (snapshot_due, (vote, last)) = (machine.snapshot_due.clone(), log.position());
        let (checkpoints, scrub_through) = (machine.checkpoints.clone(), machine.scrub_through.clone());
        let divergence = dir.divergence()?;
        let settings = Arc::new(raft_config(config.tuning, last >= floor && divergence.is_none())?);
        let raft = threads.handle.spawn(Raft::new(config.id, settings, peers.clone(), log.clone(), machine));
        let raft = raft.await?.map_err(io::Error::other)?;
        if vote.is_none() && last.max(floor).is_none() {
            let members = config.members.iter().map(|member| (member.id, BasicNode::new(&member.address)));
            raft.initialize(members.collect::<BTreeMap<_, _>>()).await.map_err(io::Error::other)?;
        }
        let heartbeat = Duration::from_millis(config.tuning.heartbeat_ms);
        let (digests, changing) = Default::default();
        Ok(Member {
            raft,
            replica,
            peers,
            floor,
            snapshots,
            changing,
            id: config.id,
            log,
            checkpoints,
            divergence: watch::Sender::new(divergence),
            scrub_through,
            scrub_within: config.tuning.scrub_within(),
            snapshot_due,
            heartbeat,
            contact: Contact::default(),
            digests,
            history,
            max_format,
            dir,
        })
    }

    /// Does the member's upkeep until it fails, and says why it did.
    pub async fn run(&self) -> String {
        tokio::select! {
            biased;
            () = self.await_divergence() => {}
            fault = self.take_part() => return fault,
        }
        let Err(error) = self.leave_raft().await;
        error.to_string()
    }

    async fn take_part(&self) -> String {
        let upkeep = async {
            if self.raft.wait(None).metrics(|_| !self.is_below_floor(), "floor").await.is_ok() {
                self.raft.runtime_config().elect(true);
            }
            loop {
                self.snapshot_due.notified().await;
                let _stopped = self.raft.trigger().snapshot().await;
            }
        };
        tokio::select! {
            biased;
            fault = self.log.fault() => fault,
            fault = self.raft_fault() => fault,
            Err(error) = self.keep_history() => format!("the history cannot be written: {error}"),
            never = self.fill_history() => match never {},
            never = self.checkpoints.keep_hashing(&self.replica) => match never {},
            never = self.keep_scrubbing(self.scrub_within) => match never {},
            never = upkeep => never,
        }
    }

    /// Sends the heartbeats whenever this member leads. To be run on Raft's threads.
    pub async fn beat(self: Arc<Member>) -> Infallible {
        let mut beats = tokio::time::interval(self.heartbeat);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            beats.tick().await;
            let _stopped = self.raft.trigger().heartbeat().await;
        }
    }

    async fn raft_fault(&self) -> String {
        let mut metrics = self.raft.server_metrics();
        while metrics.changed().await.is_ok() {}
        match &self.raft.metrics().borrow_watched().running_state {
            Err(fatal) => format!("Raft has stopped: {fatal}"),
            Ok(()) => "Raft has stopped".into(),
        }
    }

    /// Whether this member still led at some time after the call, and has applied all that had committed.
    pub async fn confirm_leadership(&self) -> bool {
        if Bug::StaleRead.is_planted() {
            return self.raft.as_leader().is_ok();
        }
        let patience = self.heartbeat * CONFIRM_BEATS;
        // An acknowledgement of age zero is one that is sent after now: no clock is trusted.
        let read_index = LinearizerOption::new(Some(Duration::ZERO), true).with_wait_timeout(patience);
        matches!(
            tokio::time::timeout(2 * patience, self.raft.ensure_linearizable(read_index)).await,
            Ok(Ok(_))
        )
    }

    /// Whether this member leads, and a quorum has answered it lately. That trusts a clock, so no read may rely on it.
    pub fn has_quorum(&self) -> bool {
        self.shows_quorum(&self.raft.metrics().borrow_watched())
    }

    /// The same, but it waits for that for up to `limit`.
    pub async fn await_quorum(&self, limit: Duration) -> bool {
        self.raft.wait(Some(limit)).metrics(|metrics| self.shows_quorum(metrics), "quorum").await.is_ok()
    }

    fn shows_quorum(&self, metrics: &RaftMetrics<Types>) -> bool {
        let leads_alone = metrics.state.is_leader() && metrics.membership_config.voter_ids().eq([self.id]);
        leads_alone
            || metrics.last_quorum_acked.is_some_and(|acked| acked.elapsed() < self.heartbeat * LEASE_BEATS)
    }

    /// The vote, and the last entry that this member may have acknowledged.
    pub(super) fn position(&self) -> (Option<Vote>, Option<LogId>) {
        let (vote, last) = self.log.position();
        (vote, last.max(self.floor))
    }

    /// The last entry that it really has.
    pub(super) fn last_entry(&self) -> Option<LogId> {
        self.log.position().1
    }

    /// Whether it has lost its data, and has yet to get back all that it may have had.
    pub fn is_below_floor(&self) -> bool {
        self.last_entry() < self.floor
    }

    /// As a snapshot.
    pub fn encode(&self, applied: &Applied) -> bytes::Bytes {
        self.snapshots.encode(applied).snapshot
    }

    /// Notes on the disk that the cluster has come to be in `format`.
    pub fn mark(&self, format: Format) -> io::Result<()> {
        self.dir.mark(format)
    }

    pub async fn describe(&self) -> pb::Description {
        let has_quorum = self.raft.as_leader().is_ok() && self.confirm_leadership().await;
        let (applied_index, digest) = self.digests.of(&self.replica).await;
        let metrics = self.raft.metrics().borrow_watched().clone();
        let divergence = self.divergence();
        pb::Description {
            role: match divergence {
                Some(_) => "diverged".into(),
                None => format!("{:?}", metrics.state).to_lowercase(),
            },
            divergence,
            halt: self.replica.peek(|applied| applied.ledger.halt().map(ToString::to_string)),
            term: metrics.current_term,
            has_quorum,
            applied_index,
            digest,
            version: Some(env!("CARGO_PKG_VERSION").into()),
            format: Some(self.max_format.into()),
            snapshot_index: metrics.snapshot.map(|id| id.index),
        }
    }
}
