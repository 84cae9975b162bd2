//! The state of each coordinator. It is wanted most when there is no quorum, so it needs none.

use std::time::Duration;

use futures_util::future::join_all;
use tonic::Result;

use crate::model::BASE_FORMAT;
use crate::raft::{Lane, pb};
use crate::server::Coordinator;
use crate::server::access::auth::identify;
use crate::wire::{Bearer, api, unavailable};

/// A coordinator that has not answered by now is reported as unreachable.
const PATIENCE: Duration = Duration::from_millis(1_500);

impl Coordinator {
    pub(crate) async fn survey(&self, bearer: &Bearer) -> Result<api::StatusResponse> {
        let is_allowed =
            self.member.replica.peek(|applied| match applied.ledger.credential(&bearer.hash) {
                Some(_) => identify(applied, bearer).map(|_| true),
                None => Ok(bearer.hash == self.config.founder() || identify(applied, bearer).is_ok()),
            })?;
        if !is_allowed {
            // A follower may not have heard of a new token yet, so only the leader calls one unknown.
            match self.member.raft.as_leader() {
                Ok(_) => self.read(bearer).await?,
                Err(_) => return Err(unavailable("this follower does not know the token")),
            };
        }
        let members = self.roll();
        let described = join_all(members.keys().map(|&id| self.describe(id))).await;
        let leaders = members.keys().zip(&described).filter_map(|(&id, description)| {
            description.as_ref().filter(|it| it.has_quorum).map(|it| (it.term, id))
        });
        let leader = leaders.max().map(|(_, id)| id);
        let serving = described.iter().flatten().filter(|it| it.divergence.is_none());
        let halt = serving.max_by_key(|it| (it.has_quorum, it.applied_index)).and_then(|it| it.halt.clone());
        let voters = self.member.members().voters;
        let coordinators = members.into_iter().zip(described).map(|((id, address), it)| api::Coordinator {
            id,
            address,
            is_learner: !voters.is_empty() && !voters.contains(&id),
            role: it.as_ref().map_or("unreachable", |it| &it.role).into(),
            term: it.as_ref().map(|it| it.term),
            applied_index: it.as_ref().map(|it| it.applied_index),
            snapshot_index: it.as_ref().and_then(|it| it.snapshot_index),
            version: it.as_ref().and_then(|it| it.version.clone()),
            format: it.as_ref().map(|it| it.format.unwrap_or(BASE_FORMAT.into())),
            divergence: it.as_ref().and_then(|it| it.divergence.clone()),
            dashboard_origin: self.dashboard_origin(id),
            digest: it.map(|it| it.digest).filter(|digest| !digest.is_empty()),
        });
        let ledger = self.member.replica.applied().ledger;
        let queued = ledger.queue().len();
        Ok(api::StatusResponse {
            leader,
            coordinators: coordinators.collect(),
            cluster_id: self.config.cluster_id.clone(),
            nodes: ledger.node_count() as u64,
            gpus: ledger.gpu_count() as u64,
            held: (ledger.live_count() - queued) as u64,
            queued: ledger.waiting_count(),
            format: ledger.format().into(),
            halt,
            is_rotating_ca: ledger.rotation().is_some(),
            removed_with_ca_key: self.removed_with_ca_key(),
            recovering_ms: ledger.recovery().map(|until| (until - ledger.now()).as_millis()),
        })
    }

    async fn describe(&self, id: u64) -> Option<pb::Description> {
        match self.member.peers.client(id, Lane::Questions) {
            None => Some(self.member.describe().await),
            Some(mut peer) => {
                let answer = tokio::time::timeout(PATIENCE, peer.describe(pb::DescribeRequest {})).await;
                Some(answer.ok()?.ok()?.into_inner())
            }
        }
    }
}
