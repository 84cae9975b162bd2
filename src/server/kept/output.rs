//! The end of each attempt's output, for when its node cannot serve it.
//!
//! Agents send what is new in their logs, and the leader passes each piece on to the other coordinators. One that
//! was down has gaps, so a read joins the pieces of all that answer.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use prost::Message;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::lock;
use super::output_store::OutputStore;
use crate::config::unix_ms;
use crate::ledger::Ledger;
use crate::model::{AttemptIdentity, FencingToken, Invalid, Lease, NodeName, frames, limits};
use crate::raft::pb::{OutputPiece, OutputPieces, ReadOutputRequest};
use crate::server::Coordinator;
use crate::wire::{self, api, within};

/// What the whole fleet may send. A call counts as at least so many bytes, and each end as so many more.
const FLEET_BYTES_PER_SECOND: u64 = 4 << 20;
const LEAST_CALL_BYTES: usize = 16 << 10;
const END_BYTES: usize = 1 << 10;
/// Further calls are told to come again, so that a fleet that starts together cannot fill the leader's memory.
const CALLS_AT_ONCE: usize = 32;
/// How long a coordinator's store may take.
const PATIENCE: Duration = Duration::from_millis(800);

pub struct OutputEnds {
    pub(super) store: OutputStore,
    calls: Semaphore,
    /// When each node's calls so far will have been paid for.
    paid_at: Mutex<BTreeMap<NodeName, Instant>>,
}

/// The node's part of the fleet's rate gives it `bytes` in this time.
fn time_for(bytes: usize, nodes: usize) -> Duration {
    Duration::from_micros(bytes as u64 * nodes as u64 * 1_000_000 / FLEET_BYTES_PER_SECOND)
}

impl OutputEnds {
    pub fn open(dir: &Path) -> io::Result<OutputEnds> {
        let (calls, paid_at) = (Semaphore::new(CALLS_AT_ONCE), Mutex::default());
        Ok(OutputEnds { store: OutputStore::start(dir)?, calls, paid_at })
    }

    /// Returns whether the node may send `bytes` now, and how long it must wait afterwards. One call may
    /// come early, as the last before a shutdown does.
    fn charge(&self, node: &NodeName, bytes: usize, nodes: usize, now: Instant) -> (bool, Duration) {
        let mut all = lock(&self.paid_at);
        if all.len() > 2 * nodes {
            all.retain(|_, paid_at| *paid_at > now);
        }
        let paid_at = all.entry(node.clone()).or_insert(now);
        let is_in_turn = *paid_at <= now + time_for(2 * limits::OUTPUT_CALL_BYTES, nodes);
        if is_in_turn {
            *paid_at = now.max(*paid_at) + time_for(bytes.max(LEAST_CALL_BYTES), nodes);
        }
        (is_in_turn, *paid_at - now)
    }
}

/// Names one node's part of an attempt. A ledger that was restored or put back gives ids and tokens again.
pub fn key_of(lease: &Lease, token: FencingToken, rank: usize) -> Bytes {
    [token, lease.id, lease.submitted_unix_ms, rank as u64].map(u64::to_be_bytes).concat().into()
}

/// `None` unless the ledger knows that attempt, and has put it on `node`.
fn piece_from(ledger: &Ledger, node: &NodeName, end: api::OutputEnd) -> Option<OutputPiece> {
    let identity = wire::identity_from(end.identity.as_ref()?);
    let lease = ledger.lease(identity.job)?;
    let past = lease.job.as_ref()?.past.iter().find(|attempt| attempt.token == end.token);
    let (number, rank) = match (past, lease.held()) {
        (Some(attempt), _) => (attempt.number, attempt.nodes.iter().position(|name| name == node)?),
        (_, Some(grant)) if grant.token == end.token => {
            (grant.attempt, grant.slices.iter().position(|slice| slice.node == *node)?)
        }
        _ => return None,
    };
    identity.is_same(&AttemptIdentity::of(lease, number)).then(|| OutputPiece {
        attempt: key_of(lease, end.token, rank),
        user: lease.user.to_string(),
        unix_ms: unix_ms(),
        offset: end.offset,
        frames: end.frames.into(),
        is_last: end.is_last,
    })
}

fn check_end(end: &api::OutputEnd) -> Result<(), Invalid> {
    within("the size of the output's end", end.frames.len(), 0, limits::OUTPUT_END_BYTES)?;
    within("offset", end.offset, 0, u64::MAX / 2)?;
    match frames::ends(&end.frames).last().unwrap_or(0) == end.frames.len() {
        true => Ok(()),
        false => Err(Invalid::new("frames", "are not whole")),
    }
}

/// The latest output from `offset` on that has no gap.
fn join(mut pieces: Vec<OutputPiece>, offset: u64) -> Option<api::ErrandResult> {
    pieces.sort_by_key(|piece| piece.offset);
    let is_over = pieces.iter().any(|piece| piece.is_last);
    let (mut start, mut frames) = (pieces.first().map(|_| offset)?, Vec::new());
    for piece in pieces {
        if piece.offset > start + frames.len() as u64 {
            (start, frames) = (piece.offset, Vec::new());
        }
        let known = start + frames.len() as u64 - piece.offset;
        frames.extend(piece.frames.get(known as usize..).unwrap_or_default());
    }
    Some(api::ErrandResult {
        output: wire::output_from(&frames, false),
        offset: start + frames.len() as u64,
        dropped: start - offset,
        is_over,
        ..Default::default()
    })
}

impl Coordinator {
    pub(in crate::server) async fn keep_output_ends(
        &self,
        node: &NodeName,
        call: api::KeepOutputRequest,
    ) -> tonic::Result<api::KeepOutputResponse> {
        within("the number of ends", call.ends.len(), 0, limits::OUTPUT_CALL_ENDS)?;
        within("the size of the call", call.encoded_len(), 0, 2 * limits::OUTPUT_CALL_BYTES)?;
        call.ends.iter().try_for_each(check_end)?;
        let (ledger, bytes) =
            (self.member.replica.applied().ledger, call.encoded_len() + call.ends.len() * END_BYTES);
        let (is_in_turn, wait) = self.output_ends.charge(node, bytes, ledger.node_count(), Instant::now());
        let answer = |is_kept| Ok(api::KeepOutputResponse { is_kept, wait_ms: wait.as_millis() as u64 });
        let Some(_place) = self.output_ends.calls.try_acquire().ok().filter(|_| is_in_turn) else {
            return answer(false);
        };
        let pieces: Vec<_> = call.ends.into_iter().filter_map(|end| piece_from(&ledger, node, end)).collect();
        drop(ledger);
        let copies = self.ask_peers(PATIENCE, |mut peer| {
            let pieces = pieces.clone();
            async move { peer.store_output(OutputPieces { pieces }).await }
        });
        let own = timeout(PATIENCE, self.output_ends.store.add(pieces.clone())).await;
        answer(matches!(own, Ok(Ok(()))) && self.await_majority(copies).await.is_ok())
    }

    /// What the coordinators have of an attempt's output from `offset` on. `None` if that is past all of it.
    pub(in crate::server) async fn kept_output(
        &self,
        attempt: Bytes,
        offset: u64,
    ) -> Option<api::ErrandResult> {
        let call = ReadOutputRequest { attempt, offset };
        let mut answers = self.ask_peers(PATIENCE, |mut peer| {
            let call = call.clone();
            async move { peer.read_output(call).await }
        });
        let own = timeout(PATIENCE, self.output_ends.store.read(call.clone())).await;
        let mut pieces = own.ok().and_then(Result::ok).unwrap_or_default();
        while let Some((_, answer)) = answers.next().await {
            pieces.extend(answer.into_iter().flat_map(|answer| answer.pieces));
        }
        join(pieces, offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::frames::Stream;

    #[test]
    fn pieces_that_overlap_are_joined_and_those_before_a_gap_are_left_out() {
        // Each letter is a frame of 5 bytes.
        let piece = |first: u64, letters: &str| OutputPiece {
            offset: 5 * first,
            frames: letters.bytes().flat_map(|letter| frames::encode(Stream::Stdout, &[letter])).collect(),
            ..Default::default()
        };
        let pieces = vec![piece(5, "fg"), piece(0, "ab"), piece(3, "def"), piece(4, "e")];
        let read = |offset| {
            join(pieces.clone(), offset).map(|it| (it.dropped, it.output[0].data.clone(), it.offset))
        };
        assert_eq!([read(0), read(25)], [Some((15, b"defg".into(), 35)), Some((0, b"fg".into(), 35))]);
    }

    #[test]
    fn agents_that_ignore_their_pace_get_no_more_than_their_part_of_the_fleets_rate() {
        let dir = tempfile::tempdir().unwrap();
        let (ends, start, nodes) = (OutputEnds::open(dir.path()).unwrap(), Instant::now(), 12_500);
        let taken = |node: &str, bytes| {
            let times = (0..100_000).map(|second| start + Duration::from_secs(second));
            times.filter(|&now| ends.charge(&node.into(), bytes, nodes, now).0).count() * nodes / 100_000
        };
        assert!((250..=262).contains(&taken("small", 10)), "calls a second");
        assert!((15..=17).contains(&taken("large", 256 << 10)), "calls a second");
    }
}
