//! Answers the other coordinators.

use std::future::ready;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use openraft::raft::{TransferLeaderRequest, VoteRequest, VoteResponse};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::interceptor::{InterceptedService, Interceptor};
use tonic::{Request, Response, Result, Status, Streaming};

use crate::config::tls;
use crate::raft::pb::peer_server::{Peer, PeerServer};
use crate::raft::{Member, Members, Types, blocking, convert, pb};

const MESSAGE_BYTES: usize = 16 << 20;
const SNAPSHOT_BYTES: usize = 8 << 30;

pub struct PeerService(Arc<Member>);

/// Lets through only this cluster's coordinators. It has the name that their certificates give it.
#[derive(Clone)]
pub struct Gate(Arc<str>);

impl Gate {
    pub fn of(cluster_id: &str) -> Gate {
        Gate(tls::cluster_name(cluster_id).into())
    }
}

impl Interceptor for Gate {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>> {
        match request
            .peer_certs()
            .is_some_and(|chain| chain.first().is_some_and(|it| tls::is_coordinator(it, &self.0)))
        {
            true => Ok(request),
            false => Err(Status::unauthenticated(
                "this service needs the certificate of a coordinator of this cluster",
            )),
        }
    }
}

fn failed(error: impl std::fmt::Display) -> Status {
    Status::unavailable(error.to_string())
}

impl PeerService {
    pub fn serve(member: Arc<Member>, cluster_id: &str) -> InterceptedService<PeerServer<PeerService>, Gate> {
        let server = PeerServer::new(PeerService(member)).max_decoding_message_size(MESSAGE_BYTES);
        InterceptedService::new(server, Gate::of(cluster_id))
    }

    fn check_serving(&self) -> Result<()> {
        self.0.divergence().map_or(Ok(()), |divergence| Err(failed(divergence)))
    }

    /// A candidate without all that this member acknowledged before it lost its data gets no vote.
    fn refusal(&self, ballot: &VoteRequest<Types>) -> Option<VoteResponse<Types>> {
        let (vote, last) = self.0.position();
        Some(VoteResponse::new(vote.filter(|_| ballot.last_log_id < self.0.floor)?, last, false))
    }
}

#[tonic::async_trait]
impl Peer for PeerService {
    type AppendStream = BoxStream<'static, Result<pb::AppendResponse>>;

    async fn append(
        &self,
        call: Request<Streaming<pb::AppendRequest>>,
    ) -> Result<Response<Self::AppendStream>> {
        let mut stream = self.0.contact.new_stream();
        let acceptable = move |member: &mut Arc<Member>, request: Result<_>| {
            let request = request.ok().and_then(|request| convert::append_from(request).ok());
            if let Some(request) = &request {
                stream.note_append(request.vote);
            }
            ready(request.filter(|request| member.accepts_append(request)))
        };
        self.check_serving()?;
        let responses = self.0.raft.stream_append(call.into_inner().scan(self.0.clone(), acceptable));
        Ok(Response::new(responses.map(|result| result.map(convert::appended_to).map_err(failed)).boxed()))
    }

    async fn request_vote(&self, call: Request<pb::VoteRequest>) -> Result<Response<pb::VoteResponse>> {
        let ballot = convert::ballot_from(call.into_inner())?;
        let response = match self.refusal(&ballot) {
            Some(refusal) => refusal,
            None => self.0.raft.vote(ballot).await.map_err(failed)?,
        };
        Ok(Response::new(convert::voted_to(response)))
    }

    async fn pre_vote(&self, call: Request<pb::VoteRequest>) -> Result<Response<pb::VoteResponse>> {
        let ballot = convert::ballot_from(call.into_inner())?;
        let response = match self.refusal(&ballot) {
            Some(refusal) => refusal,
            None => self.0.raft.pre_vote(ballot).await.map_err(failed)?,
        };
        Ok(Response::new(convert::voted_to(response)))
    }

    async fn install_snapshot(
        &self,
        call: Request<Streaming<pb::SnapshotChunk>>,
    ) -> Result<Response<pb::Vote>> {
        self.check_serving()?;
        let (mut chunks, mut bytes, mut vote) = (call.into_inner(), Vec::new(), None);
        while let Some(chunk) = chunks.message().await? {
            if bytes.len() + chunk.data.len() > SNAPSHOT_BYTES {
                return Err(Status::out_of_range(format!(
                    "the snapshot is over {} GiB",
                    SNAPSHOT_BYTES >> 30
                )));
            }
            bytes.extend_from_slice(&chunk.data);
            vote = chunk.vote;
        }
        let file = self.0.snapshots.clone();
        let snapshot = blocking(move || file.verify(bytes.into())).await?;
        let vote = convert::required(vote)?;
        if !self.0.accepts(&vote, snapshot.meta.last_log_id) {
            self.check_serving()?;
        }
        let response = self.0.raft.install_full_snapshot(vote, snapshot).await;
        Ok(Response::new(response.map_err(failed)?.vote.into()))
    }

    async fn transfer_leader(
        &self,
        call: Request<pb::TransferRequest>,
    ) -> Result<Response<pb::TransferResponse>> {
        let pb::TransferRequest { from, to, last } = call.into_inner();
        let request = TransferLeaderRequest::new(convert::required(from)?, to, last.map(Into::into));
        self.0.raft.handle_transfer_leader(request).await.map_err(failed)?.map_err(failed)?;
        Ok(Response::new(pb::TransferResponse {}))
    }

    async fn check_leader(
        &self,
        call: Request<pb::CheckLeaderRequest>,
    ) -> Result<Response<pb::CheckLeaderResponse>> {
        let leader = convert::required(call.into_inner().leader)?;
        Ok(Response::new(self.0.check_leader(leader).await))
    }

    async fn describe(&self, _: Request<pb::DescribeRequest>) -> Result<Response<pb::Description>> {
        Ok(Response::new(self.0.describe().await))
    }

    async fn get_digests(&self, _: Request<pb::GetDigestsRequest>) -> Result<Response<pb::Digests>> {
        Ok(Response::new(self.0.digests()))
    }

    async fn confirm(&self, _: Request<pb::ConfirmRequest>) -> Result<Response<pb::ConfirmResponse>> {
        match self.0.confirm_leadership().await {
            true => {
                let members =
                    self.0.replica.peek(|it| it.meta.last_membership.nodes().map(|(&id, _)| id).collect());
                Ok(Response::new(pb::ConfirmResponse { members }))
            }
            false => Err(failed("it does not lead a quorum")),
        }
    }

    type CopyHistoryStream = ReceiverStream<Result<pb::HistoryPart>>;

    async fn copy_history(
        &self,
        call: Request<pb::CopyHistoryRequest>,
    ) -> Result<Response<Self::CopyHistoryStream>> {
        self.check_serving()?;
        Ok(Response::new(self.0.send_history(call.get_ref().since_unix_ms).into()))
    }

    async fn get_position(&self, _: Request<pb::GetPositionRequest>) -> Result<Response<pb::Position>> {
        let ((vote, last), Members { all, voters, set_at, .. }) = (self.0.position(), self.0.members());
        let voters = all.into_iter().filter(|(id, _)| voters.contains(id));
        Ok(Response::new(pb::Position {
            vote: vote.map(Into::into),
            last: last.map(Into::into),
            last_index: self.0.last_entry().map(|id| id.index).filter(|_| self.0.divergence().is_none()),
            format: Some(self.0.max_format.into()),
            membership_id: set_at.map(Into::into),
            voters: voters.map(|(id, address)| pb::Member { id, address }).collect(),
        }))
    }
}
