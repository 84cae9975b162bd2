//! Raft's calls to the other coordinators.

use std::future::pending;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;

use crate::raft::pb::peer_client::PeerClient;
use crate::raft::{Lane, Peers, Snapshot, Types, Vote, convert, pb};

const CHUNK_BYTES: usize = 1 << 20;
/// openraft leaves it to the network to end a stream that makes no progress, and gives `soft_ttl` as the measure.
/// That is three quarters of the longest round trip, 150 ms by default, and a sync on a busy disk can take longer. So a
/// follower has this many of them for an answer.
const SOFT_TTLS_PER_ANSWER: u32 = 8;
/// The time doubles with each stall in a row, so that a slow follower still catches up. It stops at this.
const LONGEST_STALL: Duration = Duration::from_secs(10);
/// News of a commit waits this long for the next entries, so that a follower is woken once for both.
const COMMIT_LAG: Duration = Duration::from_millis(3);

/// The way to one coordinator. Its connection is looked up for each call, since a renewed
/// certificate replaces that.
pub struct Link {
    peers: Peers,
    target: u64,
    lane: Lane,
    /// How many streams have stalled since the last prompt answer.
    stalls: Arc<AtomicU32>,
}

impl Peers {
    fn link(&self, target: u64, node: &BasicNode, lane: Lane) -> Link {
        if let Err(error) = self.learn(target, &node.addr) {
            tracing::error!("coordinator {target} cannot be reached: {error}");
        }
        Link { peers: self.clone(), target, lane, stalls: Arc::default() }
    }
}

impl RaftNetworkFactory<Types> for Peers {
    type Network = Link;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Link {
        self.link(target, node, Lane::Bulk)
    }

    async fn new_heartbeat_client(&mut self, target: u64, node: &BasicNode) -> Link {
        self.link(target, node, Lane::Control)
    }
}

fn unreachable(error: impl std::error::Error + 'static) -> Unreachable<Types> {
    Unreachable::new(&error)
}

impl Link {
    fn client(&self) -> Result<PeerClient<Channel>, Unreachable<Types>> {
        self.peers
            .client(self.target, self.lane)
            .ok_or_else(|| unreachable(io::Error::other("it has no address")))
    }
}

impl NetBackoff<Types> for Link {
    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new([10, 20, 50].into_iter().chain(std::iter::repeat(100)).map(Duration::from_millis)))
    }
}

type Appended = Result<StreamAppendResult<Types>, RPCError<Types>>;

impl NetStreamAppend<Types> for Link {
    fn stream_append<'s, S>(
        &'s mut self,
        mut input: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Appended>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        Box::pin(async move {
            let mut client = self.client()?;
            let (requests, body) = mpsc::channel(4);
            let (note_sent, sent) = mpsc::unbounded_channel();
            // Fed from the response stream, so that nothing goes on reading `input` once that is dropped.
            let feed = async move {
                let mut is_open = true;
                while is_open && let Some(first) = input.next().await {
                    let mut second = None;
                    if first.entries.is_empty()
                        && let Ok(next) = tokio::time::timeout(COMMIT_LAG, input.next()).await
                    {
                        (is_open, second) = (next.is_some(), next);
                    }
                    for request in [first].into_iter().chain(second) {
                        let _stream_has_ended = note_sent.send(Instant::now());
                        is_open &= requests.send(convert::append_to(request)).await.is_ok();
                    }
                }
                drop((input, requests));
                pending::<()>().await;
            };
            let call = async move { client.append(ReceiverStream::new(body)).await.map(|r| r.into_inner()) };
            let responses = stream::once(call).try_flatten().map_ok(convert::appended_from);
            let watched = unless_stalled(responses.boxed(), sent, option.soft_ttl(), self.stalls.clone());
            Ok(watched.take_until(feed).boxed())
        })
    }
}

/// Fails once the oldest request has gone unanswered for too long. `sent` has the time of each request.
fn unless_stalled(
    responses: BoxStream<'static, tonic::Result<StreamAppendResult<Types>>>,
    sent: mpsc::UnboundedReceiver<Instant>,
    soft_ttl: Duration,
    stalls: Arc<AtomicU32>,
) -> impl Stream<Item = Appended> {
    let prompt = (soft_ttl * SOFT_TTLS_PER_ANSWER).min(LONGEST_STALL);
    let earlier_stalls = stalls.load(Relaxed);
    let patience = prompt.saturating_mul(2u32.saturating_pow(earlier_stalls)).min(LONGEST_STALL);
    stream::unfold((responses, sent, stalls), move |(mut responses, mut sent, stalls)| async move {
        let waiting_since = Instant::now();
        let mut owed_since = waiting_since;
        let stall = async {
            let Some(sent_at) = sent.recv().await else { return pending().await };
            // A request that has stood behind others has its time from their last answer.
            owed_since = sent_at.max(waiting_since);
            tokio::time::sleep_until(owed_since + patience).await;
        };
        // The stall is polled first, so that each answer takes the time of one request from `sent`.
        let response = tokio::select! {
            biased;
            () = stall => None,
            response = responses.next() => Some(response?),
        };
        match response {
            None => stalls.store(earlier_stalls.saturating_add(1), Relaxed),
            Some(Ok(_)) if owed_since.elapsed() < prompt => stalls.store(0, Relaxed),
            Some(_) => {}
        }
        let response = response.unwrap_or_else(|| Err(tonic::Status::deadline_exceeded("no answer")));
        Some((response.map_err(|status| unreachable(status).into()), (responses, sent, stalls)))
    })
}

type Voted = Result<VoteResponse<Types>, RPCError<Types>>;

fn voted(response: tonic::Result<tonic::Response<pb::VoteResponse>>) -> Voted {
    Ok(convert::voted_from(response.map_err(unreachable)?.into_inner()).map_err(unreachable)?)
}

impl NetVote<Types> for Link {
    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Voted {
        voted(self.client()?.request_vote(convert::ballot_to(request)).await)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Voted {
        voted(self.client()?.pre_vote(convert::ballot_to(request)).await)
    }
}

impl NetSnapshot<Types> for Link {
    type SnapshotData = Bytes;

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        Snapshot { snapshot: bytes, .. }: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let chunks = (0..bytes.len()).step_by(CHUNK_BYTES).map(move |at| pb::SnapshotChunk {
            vote: Some(vote.into()),
            data: bytes.slice(at..bytes.len().min(at + CHUNK_BYTES)),
        });
        let mut client = self.client()?;
        tokio::select! {
            closed = cancel => Err(closed.into()),
            sent = tokio::time::timeout(option.hard_ttl(), client.install_snapshot(stream::iter(chunks))) => {
                Ok(SnapshotResponse::new(sent.map_err(unreachable)?.map_err(unreachable)?.into_inner().into()))
            }
        }
    }
}

impl NetTransferLeader<Types> for Link {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = pb::TransferRequest {
            from: Some((*request.from_leader()).into()),
            to: *request.to_node_id(),
            last: request.last_log_id().copied().map(Into::into),
        };
        self.client()?.transfer_leader(request).await.map_err(unreachable)?;
        Ok(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With this, a follower has 64 ms for an answer at first.
    const SOFT_TTL: Duration = Duration::from_millis(8);

    /// Sends one request after `idle`, which is answered after `delay`. Returns whether the answer was awaited.
    async fn is_awaited(idle: u64, delay: u64, stalls: &Arc<AtomicU32>) -> bool {
        let (note_sent, sent) = mpsc::unbounded_channel();
        let answer = async move {
            tokio::time::sleep(Duration::from_millis(idle)).await;
            note_sent.send(Instant::now()).unwrap();
            if delay > 0 {
                tokio::time::sleep(Duration::from_millis(delay)).await;
            }
            Ok(Ok(None))
        };
        let watched = unless_stalled(stream::once(answer).boxed(), sent, SOFT_TTL, stalls.clone());
        std::pin::pin!(watched).next().await.unwrap().is_ok()
    }

    #[tokio::test]
    async fn a_stalled_follower_is_given_up_on_by_the_soft_ttl_and_a_slow_one_gets_more_time() {
        let stalls = Arc::default();
        assert!(is_awaited(200, 0, &stalls).await, "a stream without requests owes nothing");
        assert!(!is_awaited(0, 5_000, &stalls).await);
        let mut tries = 1;
        while !is_awaited(0, 400, &stalls).await {
            tries += 1;
            assert!(tries <= 3, "the time does not grow");
        }
        assert!(stalls.load(Relaxed) > 0);
        assert!(is_awaited(0, 0, &stalls).await);
        assert!(!is_awaited(0, 400, &stalls).await, "a prompt answer brings back the short time");
    }
}
