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
use crate::wire::SnapshotName;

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

    /// Returns once this coordinator and those that succeed are a majority of the voters, or with the last failure.
    pub(super) async fn await_majority<T>(
        &self,
        mut answers: FuturesUnordered<impl Future<Output = (u64, Result<T>)>>,
    ) -> Result<()> {
        let mut failure = Status::unavailable("too few of them are known");
        let (voters, mut done) = (self.member.members().voters, BTreeSet::from([self.config.id]));
        while done.intersection(&voters).count() <= voters.len() / 2 {
            match answers.next().await {
                Some((id, Ok(_))) => drop(done.insert(id)),
                Some((_, Err(status))) => failure = status,
                None => return Err(failure),
            }
        }
        Ok(())
    }
}

fn name_from(text: &str) -> Result<SnapshotName> {
    SnapshotName::parse(text.as_bytes()).ok_or_else(|| Status::invalid_argument("that is no snapshot's name"))
}

fn no_snapshot() -> Status {
    Status::not_found("there is no such snapshot")
}

#[tonic::async_trait]
impl PeerData for Coordinator {
    async fn copy_code(&self, call: Request<pb::CopyCodeRequest>) -> Result<Response<pb::Blank>> {
        let pb::CopyCodeRequest { name, source } = call.into_inner();
        let is_here = self.obtain_snapshot(name_from(&name)?, Some(source)).await?;
        is_here.then(|| Response::new(pb::Blank {})).ok_or_else(no_snapshot)
    }

    async fn read_code(&self, call: Request<pb::ReadCodeRequest>) -> Result<Response<pb::CodePart>> {
        let pb::ReadCodeRequest { name, offset } = call.into_inner();
        let (data, size) =
            self.read_snapshot_part(name_from(&name)?, offset).await?.ok_or_else(no_snapshot)?;
        Ok(Response::new(pb::CodePart { data: data.into(), size }))
    }

    async fn list_code(&self, _: Request<pb::Blank>) -> Result<Response<pb::CodeNames>> {
        let names = self.snapshots.store.names().iter().map(ToString::to_string).collect();
        Ok(Response::new(pb::CodeNames { names }))
    }

    async fn store_output(&self, call: Request<pb::OutputPieces>) -> Result<Response<pb::Blank>> {
        self.output_ends.store.add(call.into_inner().pieces).await?;
        Ok(Response::new(pb::Blank {}))
    }

    async fn read_output(&self, call: Request<pb::ReadOutputRequest>) -> Result<Response<pb::OutputPieces>> {
        Ok(Response::new(pb::OutputPieces { pieces: self.output_ends.store.read(call.into_inner()).await? }))
    }
}
