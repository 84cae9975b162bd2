//! The ledger without its indexes, as snapshots store it.

use std::sync::Arc;

use minicbor::{Decode, Decoder, Encode, decode};

use super::outbox::{Outbox, StoredOutbox};
use super::ranges::{MAX_COUNT, node_in_range};
use super::{CaState, Clock, Ledger, Remembered};
use crate::model::planted::{self, Bug};
use crate::model::{
    Account, AccountOwner, Avoid, Blob, CalendarState, Credential, Dependency, Disabled, Epoch, FencingToken,
    Format, Halt, Invitation, Lease, LeaseId, Marks, Meter, Node, NodeName, Policy, Program, Refusal,
    RequestKey, Restore, Revision, Session, Shared, Tally, Time, Unit, UserName,
};

#[derive(Debug, Encode, Decode)]
pub struct Image {
    #[n(0)]
    clock: Clock,
    #[n(1)]
    last_lease: LeaseId,
    #[n(2)]
    last_token: FencingToken,
    #[n(3)]
    policy: Policy,
    #[n(4)]
    credentials: Vec<Credential>,
    #[n(5)]
    nodes: Vec<Shared<Node>>,
    /// The live ones by id, then the ended ones, each user's in the order in which they ended.
    #[cbor(n(6), decode_with = "decode_leases")]
    leases: Vec<Shared<Lease>>,
    #[n(7)]
    refusals: Vec<Shared<(RequestKey, Refusal)>>,
    #[n(8)]
    last_stamp: Revision,
    #[n(9)]
    sessions: Vec<(NodeName, Session)>,
    #[n(10)]
    blobs: Vec<Shared<Blob>>,
    #[n(11)]
    calendar_state: Option<CalendarState>,
    #[n(12)]
    #[cbor(default)]
    meters: Vec<(AccountOwner, Meter)>,
    #[n(13)]
    #[cbor(default)]
    marks: Vec<(Unit, Shared<Marks>)>,
    #[n(14)]
    #[cbor(default)]
    avoided_places: Vec<(Program, Vec<Avoid>)>,
    #[n(15)]
    #[cbor(default)]
    invitations: Vec<Invitation>,
    #[n(16)]
    #[cbor(default)]
    last_coordinator: u64,
    // Each later field is absent in a cluster of the base format, whose builds all give one digest.
    #[n(17)]
    format: Option<Format>,
    #[n(18)]
    restore: Option<Restore>,
    #[n(19)]
    deliveries: Option<Vec<(u64, u64)>>,
    #[n(20)]
    epochs: Option<Vec<Epoch>>,
    #[n(21)]
    halt: Option<Halt>,
    /// Whose each of `refusals` is.
    #[n(22)]
    refusal_owners: Option<Vec<UserName>>,
    #[n(23)]
    decided: Option<Vec<(Dependency, bool)>>,
    #[n(24)]
    disabled: Option<Vec<(UserName, Disabled)>>,
    #[n(25)]
    ca: Option<CaState>,
    #[n(26)]
    outbox: Option<StoredOutbox>,
    #[n(27)]
    spares: Option<Vec<(crate::model::SpareOwner, crate::model::Spares)>>,
    #[n(60)]
    past_runs: Option<Vec<(UserName, Shared<crate::model::PastRuns>)>>,
}

/// The jobs of an array share what they have in common, as they did before they were stored.
fn decode_leases<C>(decoder: &mut Decoder<'_>, _: &mut C) -> Result<Vec<Shared<Lease>>, decode::Error> {
    fn share<T: Clone + PartialEq>(own: &mut T, other: &T) {
        if own == other {
            own.clone_from(other);
        }
    }
    let mut leases = Vec::<Shared<Lease>>::new();
    for lease in decoder.array_iter::<Lease>()? {
        let mut lease = lease?;
        if let Some(last) = leases.last() {
            share(&mut lease.user, &last.user);
            share(&mut lease.request, &last.request);
            lease.job.iter_mut().zip(&last.job).for_each(|(job, last)| share(&mut job.spec, &last.spec));
        }
        leases.push(Shared::new(lease));
    }
    Ok(leases)
}

impl Image {
    /// Leaves out what changes with time alone, so that replicas a tick apart compare equal.
    pub fn timeless(mut self) -> Image {
        self.sessions.iter_mut().for_each(|(_, session)| session.heard = Time(0));
        Image { clock: Clock::default(), epochs: None, ..self }
    }
}

impl Ledger {
    pub fn image(&self) -> Image {
        let ended = self.ended_order.iter().filter_map(|(_, id)| self.ended.get(id));
        Image {
            clock: self.clock,
            last_lease: self.last_lease,
            last_token: self.last_token,
            policy: Policy::clone(&self.policy),
            credentials: self.credentials().cloned().collect(),
            nodes: self.nodes.values().map(|state| Shared(state.hardware.clone())).collect(),
            leases: self.live.values().chain(ended).cloned().map(Shared).collect(),
            refusals: self.refusals.iter().map(|(_, refused)| Shared(refused.clone())).collect(),
            refusal_owners: self.refusal_owners(),
            decided: (!self.decided.is_empty()).then(|| self.decided.clone().into_iter().collect()),
            last_stamp: self.last_stamp,
            sessions: self
                .nodes
                .iter()
                .filter_map(|(name, it)| Some((name.clone(), it.session.clone()?)))
                .collect(),
            blobs: self.blobs.values().cloned().collect(),
            calendar_state: self.calendar_state.clone(),
            meters: self
                .accounts
                .iter()
                .map(|(account_owner, account)| (account_owner.clone(), account.meter.clone()))
                .collect(),
            marks: self.marks.iter().map(|(unit, marks)| (unit.clone(), Shared(marks.clone()))).collect(),
            avoided_places: self.avoided_places.clone().into_iter().collect(),
            invitations: self.invitations.values().cloned().collect(),
            last_coordinator: self.last_coordinator,
            ca: Some(self.ca.clone()).filter(|ca| *ca != CaState::default()),
            outbox: self.outbox.stored(),
            spares: (!self.spares.is_empty())
                .then(|| self.spares.iter().map(|(owner, it)| (owner.clone(), (**it).clone())).collect()),
            past_runs: (!self.past_runs.is_empty()).then(|| {
                self.past_runs.iter().map(|(user, runs)| (user.clone(), Shared(runs.clone()))).collect()
            }),
            format: self.format,
            restore: self.restore,
            epochs: (!self.epochs.is_empty()).then(|| self.epochs.iter().copied().collect()),
            halt: self.halt.clone(),
            disabled: (!self.disabled.is_empty()).then(|| self.disabled.clone().into_iter().collect()),
            deliveries: (!self.deliveries.is_empty()).then(|| self.deliveries.clone().into_iter().collect()),
        }
    }

    /// Counts every index afresh, and fails if the image breaks a rule of safety.
    pub fn restore(image: Image) -> Result<Ledger, String> {
        let counts =
            [image.clock.epoch, image.clock.sequence, image.last_lease, image.last_token, image.last_stamp];
        if counts.iter().any(|&count| count > MAX_COUNT)
            || !image.nodes.iter().all(|node| node_in_range(&node.0))
        {
            return Err("a counter or a node's size is out of range".into());
        }
        let mut ledger = Ledger {
            clock: image.clock,
            last_lease: image.last_lease,
            last_token: image.last_token,
            last_stamp: image.last_stamp,
            policy: super::PolicyInForce(Arc::new(image.policy)),
            credentials: image
                .credentials
                .into_iter()
                .map(|credential| (credential.hash, credential))
                .collect(),
            calendar_state: image.calendar_state,
            marks: image.marks.into_iter().map(|(unit, marks)| (unit, marks.0)).collect(),
            avoided_places: image.avoided_places.into_iter().collect(),
            invitations: image.invitations.into_iter().map(|it| (it.hash, it)).collect(),
            last_coordinator: image.last_coordinator,
            ca: image.ca.unwrap_or_default(),
            outbox: image.outbox.map(Outbox::restore).unwrap_or_default(),
            past_runs: image.past_runs.into_iter().flatten().map(|(user, runs)| (user, runs.0)).collect(),
            format: image.format,
            restore: image.restore,
            epochs: image.epochs.into_iter().flatten().collect(),
            halt: image.halt,
            disabled: image.disabled.into_iter().flatten().collect(),
            deliveries: image.deliveries.into_iter().flatten().collect(),
            decided: image.decided.into_iter().flatten().collect(),
            ..Ledger::default()
        };
        ledger.derive_rules();
        ledger.credentials.values().for_each(|credential| ledger.index.sign_ins.add(credential));
        for (account_owner, meter) in image.meters {
            ledger.accounts.insert(account_owner, Arc::new(Account { tally: Tally::default(), meter }));
        }
        for Shared(node) in image.nodes {
            ledger.refit(node);
        }
        image.blobs.into_iter().for_each(|blob| ledger.insert_blob(blob));
        for Shared(lease) in image.leases {
            ledger.audit_lease(&lease)?;
            ledger.index_lease(&lease);
            ledger.index_dependencies(None, Some(&lease));
            if let Some(key) = lease.key.filter(|_| !Bug::ForgetRequestIds.is_planted()) {
                ledger.index.requests.insert(key.id, Remembered::Lease(lease.id));
            }
            if lease.outcome().is_some() {
                ledger.push_ended(&lease);
                ledger.count_kept_program(&lease, 1);
                ledger.ended.insert(lease.id, lease);
            } else {
                ledger.index_footprint(None, &lease);
                lease.job.iter().for_each(|job| ledger.count_blobs(&lease.user, &job.spec, 1));
                ledger.live.insert(lease.id, lease);
            }
        }
        for (name, session) in image.sessions {
            if ledger.node(&name).is_none() || session.stamp > ledger.last_stamp {
                return Err(format!("the session of node {name} does not belong to this ledger"));
            }
            ledger.node_mut(&name).session = Some(session);
            ledger.time_silence(&name);
        }
        for (owner, spares) in image.spares.into_iter().flatten() {
            let is_known = !matches!(owner, crate::model::SpareOwner::Job(id) if !ledger.index.wanting_spares.contains(&id));
            if !is_known || spares.all.iter().any(|spare| ledger.spare_on(&spare.slice.node).is_some()) {
                return Err(format!("the spares of {owner} do not belong to this ledger"));
            }
            ledger.put_spares(&owner, spares);
        }
        let owners = image.refusal_owners.unwrap_or_default();
        for (at, Shared(refused)) in image.refusals.into_iter().enumerate() {
            ledger.push_refusal(owners.get(at), refused);
        }
        if !planted::any() {
            ledger.audit_safety()?;
        }
        Ok(ledger)
    }
}
