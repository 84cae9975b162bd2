//! Carries a rotation of the CA through its stages, whichever coordinator leads.
//!
//! Every coordinator follows the stage in its own ledger, asks the others how far they are, and sends the new
//! key to those that lack it. The leader commits the next stage once all coordinators, and all agents that are
//! in touch, have reached this one. Clients and agents learn of each stage from the headers of any answer.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tonic::codegen::http::HeaderMap;

use crate::config::tls::KeyedCert;
use crate::config::{ca_id, ca_keys};
use crate::leader::Call;
use crate::ledger::Ledger;
use crate::model::{CaChange, NodeName, Rotation, RotationStage};
use crate::raft::pb::peer_keys_client::PeerKeysClient;
use crate::raft::{Lane, blocking, pb};
use crate::server::{Coordinator, Route};
use crate::wire::CA_REVISION_HEADER;

/// Between two rounds: during a rotation, and otherwise.
const BUSY_PAUSE: Duration = Duration::from_millis(200);
const QUIET_PAUSE: Duration = Duration::from_secs(1);
/// A coordinator that has not answered by now counts as down for this round.
const PATIENCE: Duration = Duration::from_secs(2);

/// What each member has last said of its keys.
#[derive(Default)]
pub struct MemberKeys(Mutex<BTreeMap<u64, pb::KeyState>>);

impl MemberKeys {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, pb::KeyState>> {
        self.0.lock().expect("a panic stops the process")
    }
}

/// The revision of the CAs that a caller trusts. A caller that names none cannot learn of others.
pub fn ca_revision_in(headers: &HeaderMap) -> Option<u64> {
    headers.get(CA_REVISION_HEADER)?.to_str().ok()?.parse().ok()
}

impl Coordinator {
    pub(crate) fn rotation(&self) -> Option<Rotation> {
        self.member.replica.peek(|applied| applied.ledger.rotation().cloned())
    }

    /// The removed coordinators that may have the CA's key.
    pub(crate) fn removed_with_ca_key(&self) -> Vec<u64> {
        let holders = self.member.replica.peek(|applied| applied.ledger.ca_key_holders().clone());
        let members = self.member.members().all;
        holders.into_iter().filter(|id| !members.contains_key(id)).collect()
    }

    /// Where browsers reach coordinator `id`, if it has a certificate of the admin's own.
    pub(crate) fn dashboard_origin(&self, id: u64) -> Option<String> {
        match id == self.config.id {
            true => self.keys.borrow().dashboard.as_ref().map(|dashboard| dashboard.origin.clone()),
            false => self.member_keys.lock().get(&id)?.dashboard_origin.clone(),
        }
    }

    pub(crate) fn note_agents_ca(&self, node: &NodeName, headers: &HeaderMap) {
        if self.member.replica.peek(|applied| applied.ledger.rotation().is_some()) {
            self.agent_ca_revisions.note(node, ca_revision_in(headers).unwrap_or(0));
        }
    }

    /// The members that are not known to have reached the rotation's stage.
    pub(crate) fn awaited_coordinators(&self, rotation: &Rotation) -> Vec<u64> {
        let (members, heard) = (self.member.members().all, self.member_keys.lock());
        let has_reached = |state: &pb::KeyState| state.revision >= rotation.revision && state.has_key;
        members.into_keys().filter(|id| !heard.get(id).is_some_and(has_reached)).collect()
    }

    /// The nodes whose agents are in touch and have not reached the rotation's stage. Agents trust the same
    /// CAs before and after the switch, so that stage waits for none.
    pub(crate) fn awaited_nodes(&self, ledger: &Ledger, rotation: &Rotation) -> Vec<NodeName> {
        if !rotation.waits_for_agents || rotation.stage == RotationStage::Switched {
            return Vec::new();
        }
        self.agent_ca_revisions.below(rotation.revision, ledger).into_iter().map(|(name, _)| name).collect()
    }

    /// `certificate` is that of the CA whose key is asked after.
    pub(crate) async fn key_state(&self, certificate: Option<String>) -> io::Result<pb::KeyState> {
        let has_key = match certificate {
            Some(certificate) => self.key_of(certificate).await?.is_some(),
            None => false,
        };
        let revision = self.keys.borrow().trust.revision();
        Ok(pb::KeyState { revision, has_key, dashboard_origin: self.dashboard_origin(self.config.id) })
    }

    async fn key_of(&self, certificate: String) -> io::Result<Option<String>> {
        let dir = self.dir.clone();
        blocking(move || ca_keys::key_of(&dir, &certificate)).await
    }

    pub(crate) async fn store_offered_key(&self, ca: KeyedCert) -> io::Result<pb::KeyState> {
        let (own, certificate) = (self.clone(), ca.cert.clone());
        blocking(move || {
            let _turn = own.key_files.lock().expect("a panic stops the process");
            ca_keys::store_offered(&own.dir, &ca)
        })
        .await?;
        self.key_state(Some(certificate)).await
    }

    /// Gives the key to member `id`, which may be this one. `None` if the member has not stored it.
    pub(crate) async fn offer_key(&self, id: u64, ca: KeyedCert) -> Option<pb::KeyState> {
        if id == self.config.id {
            let stored = self.store_offered_key(ca).await;
            return stored
                .inspect_err(|error| tracing::error!("the new CA's key cannot be saved: {error}"))
                .ok();
        }
        let mut peer = PeerKeysClient::new(self.member.peers.channel(id, Lane::Questions)?);
        let offer = peer.offer_ca_key(pb::CaKey { certificate: ca.cert, key: ca.key });
        Some(timeout(PATIENCE, offer).await.ok()?.ok()?.into_inner())
    }

    async fn ask_after_keys(&self, id: u64, certificate: Option<String>) -> Option<pb::KeyState> {
        if id == self.config.id {
            return self.key_state(certificate).await.ok();
        }
        let mut peer = PeerKeysClient::new(self.member.peers.channel(id, Lane::Questions)?);
        let question = peer.describe_keys(pb::DescribeKeysRequest { certificate });
        Some(timeout(PATIENCE, question).await.ok()?.ok()?.into_inner())
    }

    /// Notes how far member `id` is, and sends it the key of the new CA if it lacks that.
    async fn survey_keys(&self, id: u64, certificate: Option<&String>) -> Option<()> {
        let state = self.ask_after_keys(id, certificate.cloned()).await?;
        let missing = certificate.filter(|_| !state.has_key);
        self.member_keys.lock().insert(id, state);
        let key = self.key_of(missing?.clone()).await.ok()??;
        self.offer_key(id, KeyedCert { cert: missing?.clone(), key }).await.map(drop)
    }

    async fn advance_if_all_are_ready(&self, rotation: &Rotation) {
        let is_ready = *self.route.borrow() == Route::Here
            && self.awaited_coordinators(rotation).is_empty()
            && self.awaited_nodes(&self.member.replica.applied().ledger, rotation).is_empty();
        // The ledger refuses this until the wait is over. Even a refusal moves the time of an idle cluster on.
        if is_ready && self.change_itself(Call::ChangeCa(CaChange::Advance(rotation.revision))).await.is_ok()
        {
            let stage = rotation.stage.next().map_or("finished", RotationStage::as_str);
            tracing::info!("the rotation to CA {} is now {stage}", ca_id(&rotation.certificate));
        }
    }

    pub(crate) async fn follow_rotations(&self) -> Infallible {
        loop {
            let rotation = self.rotation();
            let is_behind =
                rotation.as_ref().is_some_and(|it| it.revision > self.keys.borrow().trust.revision());
            if is_behind && let Err(error) = self.reload_keys().await {
                tracing::error!("the rotation of the CA is held up here: {error}");
                sleep(QUIET_PAUSE).await;
            }
            let members = self.member.members().all;
            let certificate = rotation.as_ref().map(|rotation| &rotation.certificate);
            join_all(members.keys().map(|&id| self.survey_keys(id, certificate))).await;
            match &rotation {
                Some(rotation) => self.advance_if_all_are_ready(rotation).await,
                None => self.agent_ca_revisions.clear(),
            }
            // A long wait for clients needs no haste.
            let now = self.member.replica.peek(|applied| applied.ledger.now());
            let is_soon = |rotation: Rotation| {
                rotation.stage != RotationStage::Announced
                    || Duration::from(rotation.switch_at - now) < QUIET_PAUSE
            };
            sleep(if rotation.is_some_and(is_soon) { BUSY_PAUSE } else { QUIET_PAUSE }).await;
        }
    }
}
