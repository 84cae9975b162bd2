//! The replicated state: nodes, leases, policy and credentials.
//!
//! The ledger decides nothing. It takes the leader's decisions, checks that each is safe, and
//! applies it whole or not at all. It reads no clock and does no I/O, so every replica that applies
//! the same log holds the same ledger. Its maps are persistent: a clone costs the same at any size,
//! which is how the leader gets a copy to plan on and a snapshot gets a still image.
//!
//! Left out: where to place a lease and whom to preempt, which is `schedule`.

mod accounts;
mod audit;
mod availability;
mod changes;
mod charges;
mod commands;
mod footprints;
mod image;
mod index;
mod kept_programs;
mod outbox;
mod ranges;
mod retention;
mod run_times;
mod spares;

use std::cmp::Reverse;
use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, Vector};

pub use availability::{AvailabilityProfile, WhatIf};
pub use commands::recovery::counter_floor;
use commands::rotation::CaState;
pub use footprints::Footprint;
pub use image::Image;
use index::Indexes;
pub use index::{NodeState, Remembered};

use crate::model::planted::Bug;
use crate::model::{
    Account, AccountOwner, AuditEntry, Avoid, BASE_FORMAT, Batch, Blob, BlobId, CalendarState, Caller,
    Command, Credential, Dependency, Disabled, Epoch, Event, EventKind, FORMAT, FencingToken, Format, Halt,
    Invitation, Lease, LeaseId, Marks, NodeName, Policy, Ppm, Program, Proposal, Refusal, RefusalKind,
    RequestKey, Restore, Retained, Revision, Rules, SecretHash, Shared, Span, Time, Unit, UsageRecord,
    UserName, limits,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    clock: Clock,
    /// Once it is above the base.
    format: Option<Format>,
    restore: Option<Restore>,
    /// The latest that have had a batch, oldest first.
    epochs: Vector<Epoch>,
    halt: Option<Halt>,
    /// The last event that each webhook has had.
    deliveries: OrdMap<u64, u64>,
    outbox: outbox::Outbox,
    last_lease: LeaseId,
    last_token: FencingToken,
    last_stamp: Revision,
    policy: PolicyInForce,
    calendar_state: Option<CalendarState>,
    /// Derived from the two above.
    rules: Arc<Rules>,
    accounts: OrdMap<AccountOwner, Arc<Account>>,
    credentials: OrdMap<SecretHash, Credential>,
    disabled: OrdMap<UserName, Disabled>,
    invitations: OrdMap<SecretHash, Invitation>,
    /// The highest id that an invitation has given.
    last_coordinator: u64,
    ca: CaState,
    nodes: OrdMap<NodeName, Arc<NodeState>>,
    /// Only of the units that have any.
    marks: OrdMap<Unit, Arc<Marks>>,
    avoided_places: OrdMap<Program, Vec<Avoid>>,
    spares: OrdMap<crate::model::SpareOwner, Arc<crate::model::Spares>>,
    past_runs: OrdMap<UserName, Arc<crate::model::PastRuns>>,
    live: OrdMap<LeaseId, Arc<Lease>>,
    ended: OrdMap<LeaseId, Arc<Lease>>,
    /// The keys of `ended`, in the order in which each user's will be forgotten.
    ended_order: Retained<LeaseId>,
    refusals: Retained<Arc<(RequestKey, Refusal)>>,
    /// The dependencies that are decided, and for which some job has yet to be updated. Each says
    /// whether one of its leases has ended badly.
    decided: OrdMap<Dependency, bool>,
    blobs: OrdMap<BlobId, Shared<Blob>>,
    index: Indexes,
}

/// Until one is set or the format is raised, it is the policy that earlier builds begin with.
#[derive(Clone, Debug, PartialEq)]
struct PolicyInForce(Arc<Policy>);

impl Default for PolicyInForce {
    fn default() -> PolicyInForce {
        PolicyInForce(Arc::new(Policy::before_predictions()))
    }
}

impl std::ops::Deref for PolicyInForce {
    type Target = Policy;
    fn deref(&self) -> &Policy {
        &self.0
    }
}

/// What moves with every batch, even an empty one.
#[derive(Clone, Copy, Debug, Default, PartialEq, minicbor::Encode, minicbor::Decode)]
struct Clock {
    #[n(0)]
    epoch: u64,
    #[n(1)]
    sequence: u64,
    #[n(2)]
    now: Time,
    #[n(3)]
    unix_ms: u64,
}

/// A decision that the ledger will not apply. Every replica refuses it alike.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("the batch is from another epoch or out of sequence")]
    StaleBatch,
    #[error("lease {0}: {1}")]
    Lease(LeaseId, &'static str),
    #[error("node {0} {1}")]
    Node(NodeName, &'static str),
    #[error("the request id already has an answer")]
    RequestIdTaken,
    #[error(transparent)]
    Refused(#[from] Refusal),
}

/// What applying commands changed. A renewal leaves no trace here.
#[derive(Debug, Default)]
pub struct Effects {
    pub events: Vec<Event>,
    /// Each lease before and after.
    pub leases: Vec<(Option<Arc<Lease>>, Arc<Lease>)>,
    /// Nodes whose hardware, state or wanted jobs have changed.
    pub nodes: Vec<NodeName>,
    pub audit_entries: Vec<AuditEntry>,
    /// What the attempts and leases that are over have used.
    pub usage: Vec<UsageRecord>,
    /// Records of use begin with this entry, and some work has ended before.
    pub has_unrecorded_past: bool,
    /// The cluster goes on without what happened after this time.
    pub lost_since_unix_ms: Option<u64>,
}

impl Ledger {
    /// Applies one log entry and returns the epoch that it belongs to.
    pub fn apply(&mut self, proposal: &Proposal, effects: &mut Effects) -> Result<u64, Violation> {
        match proposal {
            Proposal::Open { founder, unix_ms } => {
                self.clock.unix_ms = *unix_ms;
                self.next_epoch();
                self.run_planted_election_bugs();
                if self.credentials.is_empty() {
                    self.add_credential(*founder, &Caller::admin(), None, effects)?;
                }
            }
            Proposal::Batch(batch) => self.apply_batch(batch, effects)?,
        }
        Ok(self.clock.epoch)
    }

    fn apply_batch(&mut self, batch: &Batch, effects: &mut Effects) -> Result<(), Violation> {
        let is_next = (batch.epoch, batch.sequence) == (self.clock.epoch, self.clock.sequence + 1);
        if !is_next && !Bug::AcceptStaleBatch.is_planted() {
            return Err(Violation::StaleBatch);
        }
        self.begin_batch(batch.elapsed, batch.unix_ms);
        let result = batch.commands.iter().try_for_each(|command| self.execute(command, effects));
        // The leader's copy took this command, so it differs from us: trust nothing more planned on it.
        result.inspect_err(|_| self.next_epoch())
    }

    fn next_epoch(&mut self) {
        self.clock.epoch += 1;
        self.clock.sequence = 0;
    }

    fn run_planted_election_bugs(&mut self) {
        if Bug::RefillTtl.is_planted() {
            self.live.clone().keys().for_each(|&id| _ = self.renew(id));
        }
        if Bug::ReuseToken.is_planted() {
            self.last_token = self.last_token.saturating_sub(1);
        }
    }

    /// Moves on to the next batch and returns its header, for the leader to fill.
    pub fn begin_batch(&mut self, elapsed: Span, unix_ms: u64) -> Batch {
        let Clock { epoch, sequence, now, .. } = self.clock;
        self.clock = Clock { epoch, sequence: sequence + 1, now: now + elapsed, unix_ms };
        self.note_batch();
        Batch { epoch, sequence: sequence + 1, elapsed, unix_ms, commands: Vec::new() }
    }

    /// Applies one command, or changes nothing.
    pub fn execute(&mut self, command: &Command, effects: &mut Effects) -> Result<(), Violation> {
        match command {
            Command::Submit { user, request, key } => {
                self.submit(user, Shared::new(request.clone()), *key, None, effects)
            }
            Command::Refuse { key, refusal, user } => self.remember_refusal(user.as_ref(), *key, refusal),
            Command::UpdateDependent(lease) => self.update_dependent(*lease, effects),
            Command::Grant { lease, slices, origin } => self.grant(*lease, slices, origin.clone(), effects),
            Command::Claim { lease, claim, victims, displaced, right } => {
                self.claim(*lease, claim, WhatIf { victims, displaced }, *right, effects)
            }
            Command::Renew(lease) => self.renew(*lease),
            Command::Release(lease) => self.release(*lease, effects),
            Command::Cancel { lease, by } => self.cancel(*lease, by, effects),
            Command::ForbidRestart(lease) => self.forbid_restart(*lease, effects),
            Command::UpdateJobs(update) => self.update_jobs(update, effects),
            Command::Observe { lease, observation } => self.observe(*lease, observation, effects),
            Command::SetSpares { owner, spares } => self.set_spares(owner, spares, effects),
            Command::Begin(lease) => self.begin(*lease, effects),
            Command::Requeue { lease, by, key } => self.requeue(*lease, by, *key, effects),
            Command::RequeueEnded(revival) => self.requeue_ended(revival, effects),
            Command::DropProgram(lease) => self.drop_program(*lease),
            Command::Kill { lease, by } => self.kill(*lease, by, effects),
            Command::Disable { user, disabled } => Ok(self.disable(user, disabled, effects)?),
            Command::Enable(user) => {
                self.disabled.remove(user);
                Ok(())
            }
            Command::Timeout(lease) => self.timeout(*lease, effects),
            Command::PutNodes(nodes) => Ok(self.put_nodes(nodes, effects)?),
            Command::SetPolicy(policy) => {
                self.charge_all_spares(effects);
                self.read_all_meters();
                let before = std::mem::replace(&mut self.policy.0, Arc::new(Policy::clone(policy)));
                let earlier_rules = self.rules.clone();
                self.derive_rules();
                self.keep_past_use_in_place(&earlier_rules, effects);
                self.recount_accounts();
                if before.devices != policy.devices {
                    self.nodes.clone().keys().for_each(|name| self.retune(name, effects));
                }
                self.announce(EventKind::PolicySet, None, effects);
                Ok(())
            }
            Command::AddCredential { hash, caller } => Ok(self.add_credential(*hash, caller, None, effects)?),
            Command::Issue { hash, caller, expires_unix_ms } => {
                Ok(self.issue(*hash, caller, *expires_unix_ms, effects)?)
            }
            Command::IssueCode { code, token, life } => Ok(self.issue_code(*code, token, *life)?),
            Command::RedeemCode { code, session, life } => Ok(self.redeem_code(code, *session, *life)?),
            Command::Revoke(hash) => Ok(self.revoke(hash, effects)?),
            Command::SubmitJobs(new) => self.submit_jobs(new, effects),
            Command::Finish { part, ending } => self.finish(part, ending, effects),
            Command::Checkpointed { part, count } => self.checkpointed(part, *count),
            Command::Join { agent, node } => Ok(self.join(*agent, node, effects)?),
            Command::Heartbeat(node) => self.heartbeat(node),
            Command::Open(node) => self.open(node, effects),
            Command::Blame { node, problem } => self.blame(node, problem, effects),
            Command::Silence(node) => self.silence(node, effects),
            Command::RemoveNode(node) => self.remove_node(node, effects),
            Command::SetCalendar(calendar_state) => {
                self.turn(calendar_state);
                Ok(())
            }
            Command::Gather { lease, claim } => self.gather(*lease, claim.as_ref(), effects),
            Command::EvictForReservation { lease, reservation } => self.evict(*lease, reservation, effects),
            Command::Evict { lease, cause } => self.expel(*lease, cause, effects),
            Command::Withdraw { unit, withdrawal, by } => {
                Ok(self.withdraw(unit, withdrawal.as_ref(), by, effects)?)
            }
            Command::SetHealth { unit, health, by } => Ok(self.judge(unit, health, by.as_ref(), effects)?),
            Command::Outside { gpu, amount } => Ok(self.set_outside(gpu, *amount, effects)?),
            Command::Pause { lease, by } => self.pause(*lease, by, effects),
            Command::Resume { lease, gpus } => self.resume(*lease, *gpus, effects),
            Command::Idle { lease, node, is_idle } => self.flag_idle(*lease, node, *is_idle, effects),
            Command::Avoid { lease, avoid } => self.avoid(*lease, avoid, effects),
            Command::ExcludeProgram { program, places } => self.shun(program, places),
            Command::Invite(invitation) => Ok(self.invite(invitation, effects)?),
            Command::Uninvite(id) => {
                self.uninvite(*id);
                Ok(())
            }
            Command::UseInvitation(hash) => Ok(self.use_invitation(hash)?),
            Command::RevokeInvitation(hash) => Ok(self.revoke_invitation(hash)?),
            Command::ChangeCa(change) => Ok(self.change_ca(change)?),
            Command::GiveUp(part) => self.give_up_on(part, effects),
            Command::Upgrade(format) => Ok(self.upgrade(*format, effects)?),
            Command::Note(audit_entry) => {
                effects.audit_entries.push(audit_entry.clone());
                Ok(())
            }
            Command::Halt(halt) => {
                self.enter_halt(halt, effects);
                Ok(())
            }
            Command::Recover { wait } => self.leave_halt(*wait, effects),
            Command::Recovered => Ok(self.end_recovery(effects)?),
            Command::Recall { node, attempt } => self.recall(node, attempt, effects),
            Command::Notified { user, numbers } => {
                self.outbox.remove(user, numbers);
                Ok(())
            }
            Command::Delivered { hook, event } => {
                self.note_delivery(*hook, *event);
                Ok(())
            }
        }
    }

    fn upgrade(&mut self, format: Format, effects: &mut Effects) -> Result<(), Refusal> {
        if !(self.format() + 1..=FORMAT).contains(&format) {
            return Refusal::conflict(format!("format {format} is not a later one that this build knows"));
        }
        let kept_charges = self.keeps_charges();
        if (self.format() + 1..=format).contains(&crate::model::PREDICTION_FORMAT) {
            self.adopt_default_policy();
        }
        self.format = Some(format);
        effects.has_unrecorded_past =
            !kept_charges && self.keeps_charges() && self.leases(0, true).any(|lease| lease.ran.is_some());
        self.regroup_ended();
        // A new cluster has nothing to tell of.
        if self.clock.epoch > 1 {
            self.announce(EventKind::Upgraded(format), None, effects);
        }
        Ok(())
    }

    /// "job 7", or "lease 7" for one that a client holds or that has been forgotten.
    pub fn label(&self, id: LeaseId) -> String {
        self.lease(id).map_or_else(|| format!("lease {id}"), |lease| lease.label())
    }

    /// "2 jobs", or "2 leases" if a client holds any of `ids`.
    pub fn counted(&self, ids: &[LeaseId]) -> String {
        crate::model::count(ids.len(), self.noun_for(ids))
    }

    /// "job", or "lease" if a client holds any of `ids`.
    pub fn noun_for(&self, ids: &[LeaseId]) -> &'static str {
        let is_job = |id: &LeaseId| self.lease(*id).is_some_and(|lease| lease.job.is_some());
        if ids.iter().all(is_job) { "job" } else { "lease" }
    }

    pub fn format(&self) -> Format {
        self.format.unwrap_or(BASE_FORMAT)
    }

    /// Webhooks that are in no config any more stay behind, and so are the first to be forgotten.
    fn note_delivery(&mut self, hook: u64, event: u64) {
        self.deliveries.insert(hook, event);
        if self.deliveries.len() > limits::COORDINATORS * limits::WEBHOOKS
            && let Some((_, oldest)) = self.deliveries.iter().map(|(&hook, &event)| (event, hook)).min()
        {
            self.deliveries.remove(&oldest);
        }
    }

    pub fn delivered(&self, hook: u64) -> Option<u64> {
        self.deliveries.get(&hook).copied()
    }

    fn announce(&self, kind: EventKind, user: Option<&UserName>, effects: &mut Effects) {
        effects.events.push(Event { unix_ms: self.clock.unix_ms, kind, lease: None, user: user.cloned() });
    }

    pub fn epoch(&self) -> u64 {
        self.clock.epoch
    }

    /// Cluster time: the sum of what leaders have measured. It stands still without one.
    pub fn now(&self) -> Time {
        self.clock.now
    }

    /// The leader's wall clock at the last batch.
    pub fn unix_ms(&self) -> u64 {
        self.clock.unix_ms
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn last_lease_id(&self) -> LeaseId {
        self.last_lease
    }

    /// A live lease, or one of the last to end.
    pub fn lease(&self, id: LeaseId) -> Option<&Arc<Lease>> {
        self.live.get(&id).or_else(|| self.ended.get(&id))
    }

    /// Like [`Ledger::lease`], with a refusal of kind `if_forgotten` for one that ended long ago.
    pub fn find(&self, id: LeaseId, if_forgotten: RefusalKind) -> Result<&Arc<Lease>, Refusal> {
        self.lease(id).ok_or_else(|| match (1..=self.last_lease).contains(&id) {
            true => Refusal::forgotten(if_forgotten, id),
            false => Refusal::no_such_lease(id),
        })
    }

    /// The lease, if it is held under `token` right now.
    pub fn check(&self, id: LeaseId, token: FencingToken) -> Result<&Arc<Lease>, Refusal> {
        let lease = self.find(id, RefusalKind::Lost)?;
        match lease.held() {
            Some(grant) if grant.token == token => Ok(lease),
            _ => Err(Refusal::lost(lease, Some(token))),
        }
    }

    /// Leases with ids above `after`, in order.
    pub fn leases(&self, after: LeaseId, with_ended: bool) -> impl Iterator<Item = &Arc<Lease>> {
        let range = (Bound::Excluded(after), Bound::Unbounded);
        let mut live = self.live.range(range).peekable();
        let mut ended = self.ended.range(range).take_while(move |_| with_ended).peekable();
        std::iter::from_fn(move || match (live.peek(), ended.peek()) {
            (Some(a), Some(b)) if a.0 < b.0 => live.next(),
            (_, Some(_)) => ended.next(),
            (_, None) => live.next(),
        })
        .map(|(_, lease)| lease)
    }

    /// The live leases with ids below `id`, the newest first.
    pub fn live_below(&self, id: LeaseId) -> impl Iterator<Item = &Arc<Lease>> {
        self.live.range(..id).rev().map(|(_, lease)| lease)
    }

    pub fn live_count(&self) -> usize {
        self.live.len()
    }

    /// The pending jobs: highest-priority first, then oldest.
    pub fn queue(&self) -> impl ExactSizeIterator<Item = &Arc<Lease>> {
        self.index.queue.iter().map(|(Reverse(_), id)| &self.live[id])
    }

    /// The earliest deadline, and whose it is.
    pub fn next_deadline(&self) -> Option<(Time, LeaseId)> {
        self.index.deadlines.get_min().copied()
    }

    pub fn remembered(&self, key: &RequestKey) -> Option<&Remembered> {
        self.index.requests.get(&key.id)
    }

    /// The GPUs that `user` holds or has claimed.
    pub fn usage(&self, user: &UserName) -> Ppm {
        self.index.usage.get(user).copied().unwrap_or_default()
    }

    pub fn node(&self, name: &str) -> Option<&NodeState> {
        self.nodes.get(name).map(|state| &**state)
    }

    /// Nodes with names after `after`, in order.
    pub fn nodes(&self, after: &str) -> impl Iterator<Item = &NodeState> {
        self.nodes
            .range::<_, NodeName>((Bound::Excluded(NodeName::from(after)), Bound::Unbounded))
            .map(|(_, state)| &**state)
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn gpu_count(&self) -> usize {
        self.index.gpus.len()
    }

    /// The leases that hold part of the node.
    pub fn holders<'a>(&'a self, node: &'a NodeState) -> impl Iterator<Item = &'a Arc<Lease>> {
        node.holders.iter().map(|id| &self.live[id])
    }

    /// Every lease that holds room, once.
    pub fn all_holders(&self) -> impl Iterator<Item = &Arc<Lease>> {
        // A gang is counted on its first node only.
        self.nodes("")
            .flat_map(|state| self.holders(state).filter(|it| it.slices()[0].node == state.node.name))
    }

    /// The pending jobs that have claimed part of the node.
    pub fn claimants<'a>(&'a self, node: &'a NodeState) -> impl Iterator<Item = &'a Arc<Lease>> {
        node.claimants.iter().map(|id| &self.live[id])
    }

    /// The pending jobs that gather room on the node.
    pub fn backfills<'a>(&'a self, node: &'a NodeState) -> impl Iterator<Item = &'a Arc<Lease>> {
        node.backfills.iter().map(|id| &self.live[id])
    }

    pub fn credential(&self, hash: &SecretHash) -> Option<&Credential> {
        self.credentials.get(hash)
    }

    /// By the start of its hash, which is its public id.
    pub fn credential_with_id(&self, id: &[u8; 8]) -> Option<&Credential> {
        let mut least = SecretHash([0; 32]);
        least.0[..8].copy_from_slice(id);
        self.credentials.get_next(&least).map(|(_, found)| found).filter(|found| found.hash.0.starts_with(id))
    }

    pub fn credential_count(&self) -> usize {
        self.credentials.len()
    }

    /// In the order of their ids.
    pub fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.credentials.values()
    }
}
