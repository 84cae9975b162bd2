//! The service through which machines join and coordinators leave, and the upkeep of the members.

use std::convert::Infallible;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::http::HeaderValue;
use tonic::{Request, Response, Result};

use crate::config::{CoordinatorConfig, Roll, check_address, unix_ms};
use crate::leader::{Call, Reply};
use crate::model::{
    BASE_FORMAT, CaChange, Caller, Invitation, Name, ROTATION_FORMAT, Refusal, RefusalKind, Role, Span,
    limits,
};
use crate::server::access::auth::bearer;
use crate::server::{Coordinator, Route};
use crate::wire::api::cluster_server::Cluster;
use crate::wire::{self, api, unavailable, within};

const USUAL_LIFE: Span = Span::secs(3_600);
/// How often the leader looks whether a learner has caught up.
const SETTLING: Duration = Duration::from_millis(200);

fn refuse<T>(kind: RefusalKind, message: impl std::fmt::Display) -> Result<T> {
    Err(Refusal::new(kind, message).into())
}

impl Coordinator {
    /// Where this coordinator reaches each member, and is reached itself.
    pub(crate) fn roll(&self) -> Roll {
        let listed = self.config.members.iter().map(|member| (member.id, member.address.clone()));
        let all =
            Some(self.member.members().all).filter(|all| !all.is_empty()).unwrap_or_else(|| listed.collect());
        let reached = |(id, address)| match id == self.config.id {
            true => (id, self.config.address().into()),
            false => (id, self.member.peers.address(id).unwrap_or(address)),
        };
        all.into_iter().map(reached).collect()
    }

    fn endpoints(&self) -> Vec<String> {
        let voters = self.member.members().voters;
        self.roll().into_iter().filter(|(id, _)| voters.contains(id)).map(|(_, address)| address).collect()
    }

    /// The trusted CAs, and the key of the one that signs.
    fn ca_with_key(&self) -> Result<(String, String)> {
        let message = "the members of this cluster are fixed: its leader has no ca-key.pem, as under `gpulease up`; \
                       `gpulease cluster init` makes one that can grow";
        let keys = self.keys.borrow();
        let key = keys.ca_key.clone().ok_or_else(|| Refusal::new(RefusalKind::Conflict, message))?;
        Ok((keys.trust.text().into(), key))
    }

    /// The highest id that Raft or the config knows of.
    fn highest_id(&self) -> u64 {
        self.roll().into_keys().chain(self.config.members.iter().map(|member| member.id)).max().unwrap_or(0)
    }

    fn check_newcomer(&self, address: &str) -> Result<(u64, Name)> {
        self.ca_with_key()?;
        check_address("the address", address).or_else(|problem| refuse(RefusalKind::Invalid, problem))?;
        self.member.members().check_room_for(None, address)?;
        Ok((self.highest_id(), Name::parse("the address", address)?))
    }

    fn welcome(&self, invitation: &Invitation) -> Result<api::JoinResponse> {
        let (members, tuning) = (self.member.members(), self.config.tuning);
        let id = match invitation.coordinator {
            Some((id, _)) if members.all.contains_key(&id) && !members.voters.contains(&id) => id,
            // With the data of its first use lost, it could vote twice.
            Some((id, _)) => {
                let message = format!(
                    "this join token has been used by coordinator {id}; `gpulease cluster add` makes another"
                );
                return refuse(RefusalKind::Forbidden, message);
            }
            None => {
                let message =
                    "this join token is for agents; `gpulease cluster add` makes one for a coordinator";
                return refuse(RefusalKind::Forbidden, message);
            }
        };
        let (ca, ca_key) = self.ca_with_key()?;
        Ok(api::JoinResponse {
            cluster_id: self.config.cluster_id.clone(),
            id,
            members: self.roll(),
            ca,
            ca_key,
            founder: self.config.founder.into(),
            heartbeat_ms: tuning.heartbeat_ms,
            snapshot_entries: tuning.snapshot_entries,
            certificate_seconds: tuning.certificate_seconds,
        })
    }

    /// Tells the others' addresses to the peers, the disk and the clients, whenever they change.
    pub(crate) async fn follow_members(&self) -> Infallible {
        let (mut metrics, mut saved) =
            (self.member.raft.server_metrics(), CoordinatorConfig::load_roll(&self.dir));
        loop {
            let (is_behind, members) = (self.member.is_below_floor(), self.member.members());
            let mut result =
                members.all.iter().try_for_each(|(&id, address)| self.member.peers.learn(id, address));
            // A learner, or one that has lost its data, goes through the members of old as it catches up.
            if members.have_changed && members.all.contains_key(&self.config.id) && !is_behind {
                self.members.send_replace(HeaderValue::from_str(&self.endpoints().join(",")).ok());
                if members.all != saved {
                    saved = members.all;
                    let (dir, roll) = (self.dir.clone(), saved.clone());
                    result = result
                        .and(crate::raft::blocking(move || CoordinatorConfig::save_roll(&dir, &roll)).await);
                }
            }
            result.unwrap_or_else(|error| tracing::error!("the members cannot be noted: {error}"));
            if is_behind {
                tokio::time::sleep(SETTLING).await;
            } else if metrics.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    pub(crate) async fn settle_members(&self) -> Infallible {
        loop {
            tokio::time::sleep(SETTLING).await;
            if *self.route.borrow() == Route::Here {
                let _tried_again = self.member.settle_members().await;
            }
        }
    }
}

#[tonic::async_trait]
impl Cluster for Coordinator {
    async fn invite(&self, call: Request<api::InviteRequest>) -> Result<Response<api::Invitation>> {
        let ((applied, caller), call) = (self.read(&bearer(call.metadata())?).await?, call.into_inner());
        let life = call.valid_ms.map_or(USUAL_LIFE, Span::millis);
        let (hash, life) = (
            wire::secret_from(&call.secret)?,
            within("valid-for", life, Span::millis(1), limits::INVITATION_LIFE)?,
        );
        // A retry would find its own address taken.
        let address = call.coordinator.filter(|_| applied.ledger.invitation(&hash, unix_ms()).is_err());
        let coordinator = address.map(|address| self.check_newcomer(&address)).transpose()?;
        let Reply::Invitation(invitation) =
            self.change(caller, Call::Invite { hash, life, coordinator }).await?
        else {
            return Err(crate::server::answers::wrong_answer());
        };
        if let Some((id, address)) = &invitation.coordinator {
            self.member.add_learner(*id, address).await?;
        }
        Ok(Response::new(api::Invitation { endpoints: self.endpoints(), ..wire::invitation_to(&invitation) }))
    }

    async fn list_invitations(
        &self,
        call: Request<api::ListInvitationsRequest>,
    ) -> Result<Response<api::ListInvitationsResponse>> {
        let (applied, _) = self.read(&bearer(call.metadata())?).await?;
        let open = applied.ledger.invitations().filter(|invitation| invitation.expires_unix_ms > unix_ms());
        let mut invitations: Vec<_> = open.map(wire::invitation_to).collect();
        invitations.sort_by_key(|invitation| invitation.expires_unix_ms);
        Ok(Response::new(api::ListInvitationsResponse { invitations }))
    }

    async fn revoke_invitation(
        &self,
        call: Request<api::RevokeInvitationRequest>,
    ) -> Result<Response<api::Invitation>> {
        let caller = self.caller(call.metadata()).await?;
        let id = Name::parse("id", &call.get_ref().id)?.to_string();
        match self.change(caller, Call::RevokeInvitation { id }).await? {
            Reply::Invitation(invitation) => Ok(Response::new(wire::invitation_to(&invitation))),
            _ => Err(crate::server::answers::wrong_answer()),
        }
    }

    async fn find_leader(
        &self,
        call: Request<api::FindLeaderRequest>,
    ) -> Result<Response<api::FindLeaderResponse>> {
        let address = self.leaders_address(&call.get_ref().except).await?;
        Ok(Response::new(api::FindLeaderResponse { address }))
    }

    async fn get_ca(&self, call: Request<api::GetCaRequest>) -> Result<Response<api::Ca>> {
        self.read(&bearer(call.metadata())?).await?;
        Ok(Response::new(self.describe_ca()))
    }

    async fn rotate_ca(&self, call: Request<api::RotateCaRequest>) -> Result<Response<api::Ca>> {
        let (_, caller) = self.read(&bearer(call.metadata())?).await?;
        self.begin_rotation(caller, call.into_inner()).await?;
        Ok(Response::new(self.describe_ca()))
    }

    async fn join(&self, call: Request<api::JoinRequest>) -> Result<Response<api::JoinResponse>> {
        let (hash, call) = (bearer(call.metadata())?.hash, call.into_inner());
        if !self.member.confirm_leadership().await {
            return Err(unavailable("the leader cannot reach a quorum"));
        }
        let invitation =
            self.member.replica.peek(|applied| applied.ledger.invitation(&hash, unix_ms()).cloned())?;
        let Some(node) = call.node else {
            let (theirs, ours) =
                (call.format.max(BASE_FORMAT.into()), self.member.replica.peek(|it| it.ledger.format()));
            if theirs < ours.into() {
                let message = format!(
                    "the cluster is in format {ours}, and this gpulease reads up to {theirs}; upgrade this machine"
                );
                return refuse(RefusalKind::Conflict, message);
            }
            let welcome = self.welcome(&invitation)?;
            // The key leaves only once the ledger says so, or a removal could miss that a rotation is due.
            self.change(Caller::coordinator(), Call::UseInvitation(hash)).await?;
            return Ok(Response::new(welcome));
        };
        let agent = Caller::new(wire::identifier("node name", &node)?, Role::Agent);
        self.change(agent, Call::Enrol { invitation: hash, hash: wire::secret_from(&call.secret)? }).await?;
        Ok(Response::new(api::JoinResponse::default()))
    }

    async fn remove_coordinator(
        &self,
        call: Request<api::RemoveCoordinatorRequest>,
    ) -> Result<Response<api::RemoveCoordinatorResponse>> {
        let ((applied, caller), id) = (self.read(&bearer(call.metadata())?).await?, call.get_ref().id);
        self.ca_with_key()?;
        if !(1..=self.highest_id().max(applied.ledger.last_coordinator())).contains(&id) {
            return refuse(
                RefusalKind::NotFound,
                format!("there is no coordinator {id}; `gpulease status` lists them"),
            );
        }
        let is_member = self.member.members().all.contains_key(&id);
        self.check_snapshots_outlast(id).await?;
        let may_have_key = is_member && applied.ledger.may_have_joined(id);
        if may_have_key && applied.ledger.format() >= ROTATION_FORMAT {
            self.change(caller.clone(), Call::ChangeCa(CaChange::NoteKeyHolder(id))).await?;
        }
        // Otherwise a late retry of its invitation would add it again.
        self.change(caller.clone(), Call::Uninvite(id)).await?;
        self.member.remove(id).await?;
        self.note(caller, "cluster remove", &format!("coordinator {id}")).await?;
        Ok(Response::new(api::RemoveCoordinatorResponse {
            voters: self.member.members().voters.into_iter().collect(),
            is_rotation_due: may_have_key || self.removed_with_ca_key().contains(&id),
        }))
    }

    async fn transfer_leader(
        &self,
        call: Request<api::TransferLeaderRequest>,
    ) -> Result<Response<api::TransferLeaderResponse>> {
        let (_, caller) = self.read(&bearer(call.metadata())?).await?;
        let to = call.get_ref().to;
        self.member.transfer(to).await?;
        self.note(caller, "cluster transfer", &format!("to coordinator {to}")).await?;
        Ok(Response::new(api::TransferLeaderResponse {}))
    }

    async fn recover(&self, call: Request<api::RecoverRequest>) -> Result<Response<api::RecoverResponse>> {
        let caller = self.caller(call.metadata()).await?;
        let wait = call
            .get_ref()
            .wait_ms
            .map(|ms| within("wait", Span::millis(ms), Span::millis(1), limits::MAX_TERM));
        self.change(caller, Call::Recover(wait.transpose()?)).await?;
        let left = self.member.replica.peek(|it| it.ledger.recovery().map(|until| until - it.ledger.now()));
        Ok(Response::new(api::RecoverResponse { wait_ms: left.map_or(0, Span::as_millis) }))
    }

    type BackupStream = ReceiverStream<Result<api::BackupPart>>;

    async fn backup(&self, call: Request<api::BackupRequest>) -> Result<Response<Self::BackupStream>> {
        let caller = self.caller(call.metadata()).await?;
        let header = self.backup_header().or_else(|error| refuse(RefusalKind::Conflict, error))?;
        // Once this has committed, the replica has all that came before the call.
        self.note(caller, "cluster backup", "").await?;
        Ok(Response::new(self.stream_backup(header).into()))
    }
}
