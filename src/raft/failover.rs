//! Replaces a leader that is gone, without waiting for openraft's election timeout.
//!
//! A follower has **lost** its leader in either of two cases:
//!
//! - The leader's streams have closed and no new connection to it can be made, as after a crash.
//! - The leader has sent nothing for six heartbeats and answers no probe, as when it stalls or its machine vanishes.
//!
//! One follower may be wrong, so losing the leader changes nothing in Raft. The follower asks the other voters
//! whether they have lost that leader too. If a quorum has, the one with the latest log stands for election.
//! It does so as in a transfer of the lead, because only then do voters disregard the old leader's lease.
//!
//! That is an ordinary election, whose safety does not depend on when it is held: no read relies on the lease.
//! If it is not held or not won, as among members of a release that does not know the question, openraft's
//! timeout brings another.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{Fuse, FusedFuture, join_all};
use openraft::async_runtime::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, timeout};

use super::member::ROUND_TRIP_BEATS;
use super::network::contact::Heard;
use super::{Lane, LogId, Member, Vote, pb};
use crate::wire::never_connected;

/// Silence is counted in ticks, so that time in which the follower itself did not run is not held against the leader.
const TICKS_PER_BEAT: u32 = 4;
const PROBE_AFTER_TICKS: u64 = 3 * TICKS_PER_BEAT as u64;
const LOST_AFTER_TICKS: u64 = 6 * TICKS_PER_BEAT as u64;
/// A process that is dying may still break a probe or two before its port refuses.
const PROBE_TRIES: usize = 4;
/// A single connection can fail by a stray reset.
const FAILED_CONNECTIONS: usize = 2;

enum Probed {
    Answered(Vote),
    CannotConnect,
    Inconclusive,
}

/// A voter that has lost the leader.
#[derive(Clone, Copy)]
struct Witness {
    id: u64,
    last: Option<LogId>,
    may_stand: bool,
}

/// Whether `own` is the one to stand, and would get the votes of a majority of each set of voters.
/// Of two candidates, the loser could depose the winner, so all witnesses must choose the same one.
fn is_chosen(own: Witness, others: &[Witness], voter_sets: &[BTreeSet<u64>]) -> bool {
    let is_outranked =
        others.iter().any(|other| other.may_stand && (other.last, other.id) > (own.last, own.id));
    let supporters = || others.iter().chain([&own]).filter(|witness| witness.last <= own.last);
    let has_majority = |voters: &BTreeSet<u64>| {
        supporters().filter(|witness| voters.contains(&witness.id)).count() > voters.len() / 2
    };
    own.may_stand && !is_outranked && voter_sets.iter().all(has_majority)
}

impl Member {
    /// To be run on Raft's threads.
    pub async fn replace_lost_leaders(self: Arc<Member>) -> Infallible {
        tokio::select! {
            never = self.watch_leader() => never,
            never = self.stand_when_chosen() => never,
        }
    }

    /// The vote of the leader that this member follows, if the member has lost that leader.
    fn lost_leader(&self) -> Option<Vote> {
        let heard = self.contact.heard();
        self.followed(heard).filter(|_| heard.is_lost)
    }

    /// Whether this member lost the leader with `vote`, and has heard from no leader since.
    pub fn has_lost(&self, vote: Vote) -> bool {
        let heard = self.contact.heard();
        heard.is_lost && heard.leader == Some(vote)
    }

    /// Changes when the leader is lost or heard again, and at some other times.
    pub fn contact_changes(&self) -> watch::Receiver<Heard> {
        self.contact.subscribe()
    }

    /// The leader that was heard, unless this member has voted since, or has left Raft.
    fn followed(&self, heard: Heard) -> Option<Vote> {
        heard.leader.filter(|_| heard.leader == self.log.position().0 && self.divergence.borrow().is_none())
    }

    async fn watch_leader(&self) -> Infallible {
        let mut ticks = tokio::time::interval(self.heartbeat / TICKS_PER_BEAT);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut changes = self.contact.subscribe();
        let mut probe = pin!(Fuse::terminated());
        let (mut signs, mut silent_ticks) = (0, 0_u64);
        loop {
            let (mut may_probe, mut cannot_connect) = (false, false);
            tokio::select! {
                _ = ticks.tick() => {
                    silent_ticks += 1;
                    may_probe = silent_ticks.is_multiple_of(TICKS_PER_BEAT.into());
                }
                _ = changes.changed() => may_probe = true,
                probed = &mut probe => match probed {
                    Probed::Answered(leader) => self.contact.note_sign_of_life(leader),
                    Probed::CannotConnect => cannot_connect = true,
                    Probed::Inconclusive => {}
                },
            }
            let heard = self.contact.heard();
            let followed = self.followed(heard);
            if heard.signs != signs || followed.is_none() {
                (signs, silent_ticks, cannot_connect) = (heard.signs, 0, false);
                probe.set(Fuse::terminated());
            }
            let Some(leader) = followed else { continue };
            let has_crashed = cannot_connect && heard.streams == 0;
            if !heard.is_lost && (has_crashed || silent_ticks >= LOST_AFTER_TICKS) {
                let cause = if has_crashed { "it takes no connections" } else { "it is silent" };
                tracing::info!("lost the leader, coordinator {}: {cause}", leader.leader_id.node_id);
                self.contact.note_loss(heard);
            }
            let is_in_doubt = heard.streams == 0 || silent_ticks >= PROBE_AFTER_TICKS;
            if may_probe && is_in_doubt && probe.is_terminated() {
                probe.set(self.probe(leader).fuse());
            }
        }
    }

    async fn probe(&self, leader: Vote) -> Probed {
        let mut failed_connections = 0;
        for _ in 0..PROBE_TRIES {
            let Some(mut peer) = self.peers.client(leader.leader_id.node_id, Lane::Questions) else { break };
            match peer.get_position(pb::GetPositionRequest {}).await {
                Ok(_) => return Probed::Answered(leader),
                Err(status) => failed_connections += usize::from(never_connected(&status)),
            }
            if failed_connections == FAILED_CONNECTIONS {
                return Probed::CannotConnect;
            }
        }
        Probed::Inconclusive
    }

    async fn stand_when_chosen(&self) -> Infallible {
        let mut changes = self.contact.subscribe();
        loop {
            let Some(leader) = self.lost_leader() else {
                let _never_closed = changes.changed().await;
                continue;
            };
            let next_round = tokio::time::sleep(self.heartbeat);
            if self.is_chosen_to_replace(leader).await && self.lost_leader() == Some(leader) {
                tracing::info!(
                    "a quorum has lost coordinator {}; standing for election",
                    leader.leader_id.node_id
                );
                let takeover = TransferLeaderRequest::new(leader, self.id, None);
                let _left_to_the_timeout = self.raft.handle_transfer_leader(takeover).await;
            }
            next_round.await;
        }
    }

    async fn is_chosen_to_replace(&self, leader: Vote) -> bool {
        if !self.may_stand() {
            return false;
        }
        let membership = self.raft.server_metrics().borrow_watched().membership_config.clone();
        let ask = async |id| {
            let mut peer = self.peers.client(id, Lane::Questions)?;
            let question = peer.check_leader(pb::CheckLeaderRequest { leader: Some(leader.into()) });
            let answer =
                timeout((ROUND_TRIP_BEATS + 1) * self.heartbeat, question).await.ok()?.ok()?.into_inner();
            answer.is_lost.then(|| Witness {
                id,
                last: answer.last.map(Into::into),
                may_stand: answer.may_stand,
            })
        };
        let asked = membership.voter_ids().filter(|&id| id != self.id && id != leader.leader_id.node_id);
        let others: Vec<_> = join_all(asked.map(ask)).await.into_iter().flatten().collect();
        is_chosen(self.as_witness().await, &others, membership.membership().get_joint_config())
    }

    fn may_stand(&self) -> bool {
        !self.is_below_floor() && self.members().voters.contains(&self.id)
    }

    async fn as_witness(&self) -> Witness {
        // Raft is asked, and not the log, since the leader's last appends may still be in Raft's queue.
        let last = self.raft.with_raft_state(|state| state.log_ids.last().copied()).await;
        Witness { id: self.id, last: last.ok().flatten().max(self.floor), may_stand: self.may_stand() }
    }

    /// Followers lose a leader at slightly different times, so this waits a heartbeat before it says no.
    pub(super) async fn check_leader(&self, leader: Vote) -> pb::CheckLeaderResponse {
        let mut changes = self.contact.subscribe();
        let loss = async { while self.lost_leader() != Some(leader) && changes.changed().await.is_ok() {} };
        let _still_in_touch = timeout(self.heartbeat, loss).await;
        let Witness { last, may_stand, .. } = self.as_witness().await;
        pb::CheckLeaderResponse {
            is_lost: self.lost_leader() == Some(leader),
            last: last.map(Into::into),
            may_stand,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn witness(id: u64, index: u64) -> Witness {
        Witness { id, last: Some(pb::LogId { term: 1, node: 1, index }.into()), may_stand: true }
    }

    /// Those that stand, if each hears from all the others.
    fn candidates(witnesses: &[Witness], voter_sets: &[&[u64]]) -> Vec<u64> {
        let voter_sets: Vec<BTreeSet<u64>> =
            voter_sets.iter().map(|ids| ids.iter().copied().collect()).collect();
        let stands = |own: &&Witness| {
            let others: Vec<_> = witnesses.iter().copied().filter(|other| other.id != own.id).collect();
            is_chosen(**own, &others, &voter_sets)
        };
        witnesses.iter().filter(stands).map(|witness| witness.id).collect()
    }

    #[test]
    fn only_the_witness_with_the_latest_log_stands_and_only_with_a_quorum() {
        let (three, five): (&[u64], &[u64]) = (&[1, 2, 3], &[1, 2, 3, 4, 5]);
        assert_eq!(candidates(&[witness(2, 9), witness(3, 8)], &[three]), [2]);
        assert_eq!(candidates(&[2, 3, 4, 5].map(|id| witness(id, 9)), &[five]), [5]);
        assert!(candidates(&[witness(2, 9)], &[three]).is_empty());
        assert!(candidates(&[witness(2, 9), witness(3, 9)], &[five]).is_empty());
        assert!(candidates(&[witness(2, 9), witness(3, 9)], &[three, &[1, 2, 4]]).is_empty());
    }

    #[test]
    fn a_witness_that_has_lost_its_data_neither_stands_nor_supports_a_log_below_its_floor() {
        let wiped = |floor| Witness { may_stand: false, ..witness(3, floor) };
        assert_eq!(candidates(&[witness(2, 9), wiped(9)], &[&[1, 2, 3]]), [2]);
        assert!(candidates(&[witness(2, 8), wiped(9)], &[&[1, 2, 3]]).is_empty());
    }
}
