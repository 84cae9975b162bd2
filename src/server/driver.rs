//! Drives [`Leader`] for as long as this coordinator leads, and tells everyone else where calls go.

use std::collections::VecDeque;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::ClientWriteError;
use openraft::impls::ProgressResponder;
use openraft::metrics::RaftServerMetrics;
use openraft::type_config::alias::{CommittedLeaderIdOf, WatchReceiverOf};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, MissedTickBehavior, sleep, sleep_until};

use super::Route;
use super::intake::Admission;
use crate::config::{CoordinatorConfig, unix_ms};
use crate::leader::{Answer, Call, Leader, MAX_AHEAD};
use crate::ledger::Violation;
use crate::metrics::METRICS;
use crate::model::planted::Bug;
use crate::model::{BASE_FORMAT, Caller, Format, Proposal, SecretHash, Span, Time};
use crate::raft::{Member, Payload, Types};
use crate::schedule::Standby;
use crate::wire::unavailable;

/// The pause before a leader whose write failed opens a new epoch.
const REOPEN: Duration = Duration::from_millis(10);
/// So long it still takes calls for its own meanwhile. To send a whole fleet elsewhere costs far more.
const REOPEN_GRACE: Duration = Duration::from_millis(500);
/// How often a follower brings its standby up to date.
const FOLLOW: Duration = Duration::from_millis(500);
/// A large ledger's copy is offered to the replica after so many new leases.
const SHARE_EVERY: usize = 4_096;

/// Dropping one tells the caller that the call may or may not take effect.
type Ticket = (oneshot::Sender<tonic::Result<Answer>>, Option<Admission>);
type LeaderId = CommittedLeaderIdOf<Types>;

pub struct Submission {
    pub caller: Caller,
    pub call: Call,
    pub ticket: Ticket,
}

/// How a proposal fared.
enum Written {
    Applied { epoch: u64 },
    Never,
    Doubtful,
}

pub struct Driver {
    member: Arc<Member>,
    id: u64,
    founder: SecretHash,
    calls: mpsc::UnboundedReceiver<Submission>,
    route: watch::Sender<Route>,
    metrics: WatchReceiverOf<Types, RaftServerMetrics<Types>>,
    started: Instant,
    /// As a follower, it is brought up to date on another thread.
    standby: Option<JoinHandle<Standby>>,
}

fn turn_away(tickets: impl IntoIterator<Item = Ticket>, why: &str) {
    tickets.into_iter().for_each(|(ticket, _)| drop(ticket.send(Err(unavailable(why)))));
}

fn deliver(answers: Vec<(Ticket, Answer)>) {
    answers.into_iter().for_each(|((ticket, _), answer)| drop(ticket.send(Ok(answer))));
}

impl Driver {
    pub(super) fn new(
        member: Arc<Member>,
        config: &CoordinatorConfig,
        calls: mpsc::UnboundedReceiver<Submission>,
        route: watch::Sender<Route>,
    ) -> Driver {
        let (metrics, started) = (member.raft.server_metrics(), Instant::now());
        Driver {
            member,
            id: config.id,
            founder: config.founder(),
            calls,
            route,
            metrics,
            started,
            standby: None,
        }
    }

    /// Returns only if Raft has failed.
    pub async fn run(mut self) {
        self.drive().await;
        if let Some(divergence) = self.member.divergence() {
            self.set_route(Route::Unknown);
            while let Some(submission) = self.calls.recv().await {
                turn_away([submission.ticket], &divergence);
            }
        }
    }

    /// Returns once Raft has stopped, or is about to.
    async fn drive(&mut self) {
        let mut ticks = tokio::time::interval(FOLLOW);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut grace_end, mut contact) = (Instant::now(), self.member.contact_changes());
        while self.member.divergence().is_none() {
            let leading = self.leading();
            let leader = self.followed();
            if leading.is_none() || Instant::now() >= grace_end {
                self.set_route(leader.map_or(Route::Unknown, Route::Leader));
            }
            if let Some(leading) = leading {
                // Raft refuses a new leader's writes until a quorum has answered it.
                let had_quorum = self.member.await_quorum(REOPEN).await;
                if let Some(leader) = self.open(leading, grace_end).await {
                    self.set_route(Route::Here);
                    self.lead(leader, leading).await;
                    grace_end = Instant::now() + REOPEN_GRACE;
                    if self.leading().is_none() {
                        continue;
                    }
                }
                if had_quorum {
                    sleep(REOPEN).await;
                }
                while let Ok(submission) = self.calls.try_recv() {
                    turn_away([submission.ticket], "the leader has lost its quorum");
                }
                continue;
            }
            tokio::select! {
                changed = self.metrics.changed() => if changed.is_err() { return },
                // The standby catches up during the election, and not after it.
                _ = contact.changed() => if leader.is_some() && self.followed().is_none() { ticks.reset_immediately() },
                Some(submission) = self.calls.recv() => turn_away([submission.ticket], "the leader has changed"),
                _ = ticks.tick() => if self.standby.as_ref().is_none_or(JoinHandle::is_finished) {
                    let (mut standby, ledger) = (self.take_standby().await, self.member.replica.applied().ledger);
                    self.standby = Some(spawn_blocking(move || {
                        standby.follow(ledger);
                        standby
                    }));
                },
            }
        }
    }

    async fn take_standby(&mut self) -> Standby {
        let cold = || Standby::new(crate::calendar::system());
        let Some(following) = self.standby.take() else { return cold() };
        following.await.unwrap_or_else(|_| cold())
    }

    fn leading(&self) -> Option<LeaderId> {
        let metrics = self.metrics.borrow_watched();
        (metrics.state.is_leader() && metrics.vote.committed).then_some(metrics.vote.leader_id)
    }

    /// The other coordinator that leads. Calls are not sent to one that is lost: they wait for its successor.
    fn followed(&self) -> Option<u64> {
        let metrics = self.metrics.borrow_watched();
        // The metrics lag, so they may still name a lost leader when this member has already voted for another.
        let is_lost = self.member.has_lost(metrics.vote);
        metrics.current_leader.filter(|&leader| leader != self.id && !is_lost)
    }

    fn set_route(&self, route: Route) {
        if self.route.send_if_modified(|known| std::mem::replace(known, route) != route) {
            METRICS.leader_changes.inc_by(u64::from(route != Route::Unknown));
            match route {
                Route::Here => tracing::info!("leading"),
                Route::Leader(id) => tracing::info!("following coordinator {id}"),
                Route::Unknown => tracing::info!("no leader"),
            }
        }
    }

    fn now(&self) -> Time {
        Time(Span::from(self.started.elapsed()).0)
    }

    /// Hands `proposal` to Raft, in order. The result says how it fared.
    async fn propose(
        &self,
        proposal: &Proposal,
        format: Format,
        leading: LeaderId,
    ) -> BoxFuture<'static, Written> {
        let (responder, result) = ProgressResponder::complete_only();
        // If Raft has stopped, the responder is dropped, which reads as doubt.
        let write = self.member.raft.write(Payload::encode(proposal, format));
        let timer = METRICS.commit.start_timer();
        let _stopped = write.responder(responder).with_leader(leading).await;
        let written = result.map(|result| match result.map(|written| written.map(|done| done.data)) {
            Ok(Ok(Ok(epoch))) => Written::Applied { epoch },
            Ok(Ok(Err(Violation::StaleBatch)) | Err(ClientWriteError::ForwardToLeader(_))) => Written::Never,
            _ => Written::Doubtful,
        });
        written.inspect(|_| timer.observe_duration()).boxed()
    }

    /// Starts an epoch. Once that is applied, so is every entry of earlier leaders that ever will be.
    async fn open(&mut self, leading: LeaderId, grace_end: Instant) -> Option<Leader<Ticket>> {
        let format = self.member.replica.peek(|applied| applied.ledger.format());
        let mut written = self
            .propose(&Proposal::Open { founder: self.founder, unix_ms: unix_ms() }, format, leading)
            .await;
        let epoch = loop {
            let has_grace = *self.route.borrow() == Route::Here;
            tokio::select! {
                () = sleep_until(grace_end), if has_grace => self.set_route(Route::Unknown),
                written = &mut written => match written {
                    Written::Applied { epoch } => break epoch,
                    Written::Never | Written::Doubtful => return None,
                },
                changed = self.metrics.changed() => if changed.is_err() || self.leading() != Some(leading) {
                    return None;
                },
                Some(submission) = self.calls.recv() => turn_away([submission.ticket], "there is no leader yet"),
            }
        };
        let (standby, ledger) = (self.take_standby().await, self.member.replica.applied().ledger);
        // A new cluster's first leader may be replaced before it has committed a batch.
        let (now, is_new) = (self.now(), ledger.format() == BASE_FORMAT && ledger.now() == Time(0));
        // Indexing a large fleet takes longer than a heartbeat.
        let index = move || (ledger.epoch() == epoch).then(|| Leader::from_standby(standby, ledger, now));
        let mut leader = spawn_blocking(index).await.ok()??;
        // The founders of a cluster are of one build, and may not all have started yet.
        if is_new {
            leader.submit(
                Caller::coordinator(),
                Call::Upgrade(self.member.max_format),
                (oneshot::channel().0, None),
            );
        }
        Some(leader)
    }

    /// Returns when the epoch is over: a write has failed, or another coordinator leads.
    async fn lead(&mut self, mut leader: Leader<Ticket>, leading: LeaderId) {
        let (mut writes, mut shared) = (VecDeque::<BoxFuture<'static, Written>>::new(), 0);
        loop {
            let wake_at = leader.wake_at().map(|at| self.started + Duration::from_micros(at.0));
            let is_due = wake_at.is_some_and(|at| at <= Instant::now());
            let oldest =
                async { if let Some(write) = writes.front_mut() { write.await } else { pending().await } };
            tokio::select! {
                biased;
                written = oldest => match written {
                    Written::Applied { .. } => {
                        writes.pop_front();
                        deliver(leader.committed());
                    }
                    Written::Never => {
                        // Those behind it are out of sequence, and the ledger will refuse them.
                        turn_away(leader.abandon(), "the leader has lost its quorum");
                        break;
                    }
                    Written::Doubtful => break,
                },
                changed = self.metrics.changed() => if changed.is_err() || self.leading() != Some(leading) { break },
                () = async {}, if is_due => {}
                Some(submission) = self.calls.recv() => admit(&mut leader, submission),
                () = sleep_until(wake_at.unwrap_or(self.started)), if wake_at.is_some() => {}
            }
            // Under load, the calls that are being decoded share this batch.
            if leader.backlog() > 1 || !writes.is_empty() {
                tokio::task::yield_now().await;
            }
            while let Ok(submission) = self.calls.try_recv() {
                admit(&mut leader, submission);
            }
            let now = self.now();
            if leader.waiting_since().is_some_and(|since| now - since > MAX_AHEAD) {
                turn_away(leader.shed(), "the leader cannot commit: no quorum, or a stalled disk");
            }
            if let Some(batch) = leader.step(now, unix_ms()) {
                let ledger = leader.planner().ledger();
                if ledger.live_count() > SHARE_EVERY && ledger.last_lease_id() > shared + SHARE_EVERY as u64 {
                    shared = ledger.last_lease_id();
                    self.member.replica.expect(ledger.clone());
                }
                let format = ledger.format();
                writes.push_back(self.propose(&Proposal::Batch(batch), format, leading).await);
                for mistake in leader.take_mistakes() {
                    tracing::error!("the ledger refused a decision of the planner: {mistake}");
                }
                if Bug::AckBeforeCommit.is_planted() {
                    deliver(leader.committed());
                }
            }
        }
        turn_away(leader.shed(), "the leader has changed");
        self.standby = Some(spawn_blocking(move || leader.retire()));
    }
}

fn admit(leader: &mut Leader<Ticket>, Submission { caller, call, ticket }: Submission) {
    leader.submit(caller, call, ticket);
}
