//! Asks the other coordinators for what they keep, and answers them.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tonic::transport::Channel;
use tonic::{Request, Response, Result, Status};

use crate::raft::pb::peer_data_client::PeerDataClient;
use crate::raft::pb::peer_data_server::PeerData;
use crate::raft::{Lane, pb};
use crate::server::Coordinator;

const ANSWER_BYTES: usize = 16 << 20;

impl Coordinator {
    pub(super) fn peer(&self, id: u64) -> Option<PeerDataClient<Channel>> {
        let channel = self.member.peers.channel(id, Lane::Data)?;
        Some(PeerDataClient::new(channel).max_decoding_message_size(ANSWER_BYTES))
    }

    /// Asks every other member at once, and yields each one's id and answer as they come. The calls go on if
    /// the result is dropped.
    pub(super) fn ask_peers<T: Send + 'static, F>(
        &self,
        patience: Duration,
        ask: impl Fn(PeerDataClient<Channel>) -> F,
    ) -> FuturesUnordered<impl Future<Output = (u64, Result<T>)>>
    where
        F: Future<Output = Result<Response<T>>> + Send + 'static,
    {
        let others = self.member.members().all.into_keys().filter_map(|id| Some((id, self.peer(id)?)));
        let calls = others.map(|(id, peer)| (id, tokio::spawn(tokio::time::timeout(patience, ask(peer)))));
        let answers = calls.map(|(id, call)| async move {
            let silent = || Err(Status::unavailable(format!("coordinator {id} did not answer")));
            (id, call.await.ok().and_then(Result::ok).unwrap_or_else(silent).map(Response::into_inner))
        });
        answers.collect()
    }

    /// Whether this coordinator and those that succeed are a majority of the voters. It waits for no further one.
    pub(super) async fn reaches_majority<T>(
        &self,
        mut answers: FuturesUnordered<impl Future<Output = (u64, Result<T>)>>,
    ) -> bool {
        let (voters, mut done) = (self.member.members().voters, BTreeSet::from([self.config.id]));
        while done.intersection(&voters).count() <= voters.len() / 2 {
            let Some((id, answer)) = answers.next().await else { return false };
            done.extend(answer.is_ok().then_some(id));
        }
        true
    }
}

#[tonic::async_trait]
impl PeerData for Coordinator {
    async fn store_output(&self, call: Request<pb::OutputPieces>) -> Result<Response<pb::Blank>> {
        self.output_ends.store.add(call.into_inner().pieces).await?;
        Ok(Response::new(pb::Blank {}))
    }

    async fn read_output(&self, call: Request<pb::ReadOutputRequest>) -> Result<Response<pb::OutputPieces>> {
        Ok(Response::new(pb::OutputPieces { pieces: self.output_ends.store.read(call.into_inner()).await? }))
    }
}
