//! The calls that change something.

use super::{audit_entries, halt, maintenance, tokens, users};
use crate::access::{self, Needs};
use crate::ledger::Violation;
use crate::model::{
    Ask, AuditEntry, CaChange, Caller, Command, Credential, Evidence, FencingToken, FleetWhy, Format,
    GpuNeed, Groups, Heard, Invitation, JobAsk, Lease, LeaseId, LeaseView, Name, Node, NodeName, Order,
    Policy, Refusal, RefusalKind, Report, Requeue, SecretHash, Span, Target, Text, Unit, Update, UserChange,
    UserName, Why,
};
use crate::schedule::{Planner, view};

/// So many jobs of an array, or dependencies of a job, are as much work as one plain call.
pub const JOBS_PER_CALL: usize = 4;

#[derive(Clone, Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "the largest is the most frequent, and a box would cost it an allocation"
)]
pub enum Call {
    Acquire(Ask),
    Submit(Box<JobAsk>),
    Cancel(Target),
    /// Cancels jobs without their grace.
    Kill(Target),
    Pause(Target),
    /// With what the jobs are to ask for from now on.
    Resume(Target, Option<GpuNeed>),
    Update(Box<Update>),
    Requeue(Box<Requeue>),
    /// Makes this attempt the job's last, if it is under way.
    ForbidRestart {
        lease: LeaseId,
        attempt: u32,
    },
    /// Changes nothing, but only the leader has the planner.
    Why(LeaseId),
    WhyIdle,
    /// The server has checked that the caller speaks for the node.
    Report(Box<Report>),
    /// With a token, these two touch only the attempt that it belongs to.
    Renew {
        lease: LeaseId,
        token: Option<FencingToken>,
    },
    Release {
        lease: LeaseId,
        token: Option<FencingToken>,
        force: bool,
    },
    ImportNodes {
        nodes: Vec<Node>,
        dry_run: bool,
    },
    RemoveNode(NodeName),
    /// Without an order, these two put the GPU or node back in service.
    SetOffline(Name, Option<Order>),
    Drain(NodeName, Option<Order>),
    ClearVerdict(Name),
    SetPolicy(Box<Policy>),
    /// The members of the policy's Unix groups, as the leader's machine has them now.
    SetGroups(Groups),
    CreateToken {
        hash: SecretHash,
        caller: Caller,
        life: Option<Span>,
    },
    /// The server has checked that the caller may vouch for `user`.
    Login {
        hash: SecretHash,
        user: UserName,
        life: Span,
    },
    /// A step of a browser's sign-in. The server has checked that the caller has the token or code.
    SignIn(SignInStep),
    /// Something that the server does itself, for the audit trail.
    Note(AuditEntry),
    /// Halts the cluster if its ledger lacks what `witness` has seen.
    WeighEvidence {
        witness: Text,
        evidence: Evidence,
    },
    /// Ends a halt. Nothing is granted for so long, or for the policy's longest grace.
    Recover(Option<Span>),
    /// Every member can read this format.
    Upgrade(Format),
    /// These notifications have been sent, or given up.
    Notified {
        user: UserName,
        numbers: Vec<u64>,
    },
    Delivered {
        hook: u64,
        event: u64,
    },
    RevokeToken {
        id: String,
    },
    DisableUser {
        user: UserName,
        skips_grace: bool,
    },
    EnableUser(UserName),
    /// For a coordinator, with the highest id that is known to Raft, and the new one's address.
    Invite {
        hash: SecretHash,
        life: Span,
        coordinator: Option<(u64, Name)>,
    },
    /// Ends the invitation of this coordinator.
    Uninvite(u64),
    /// A new coordinator is about to get the CA's key. Only the invitation vouches for it.
    UseInvitation(SecretHash),
    RevokeInvitation {
        id: String,
    },
    ChangeCa(CaChange),
    /// The caller is the agent that it asks to become. Only the invitation vouches for it.
    Enrol {
        invitation: SecretHash,
        hash: SecretHash,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum SignInStep {
    IssueCode { code: SecretHash, token: SecretHash },
    RedeemCode { code: SecretHash, session: SecretHash },
    SignOut { session: SecretHash },
}

/// The order in which calls are served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Someone loses a lease if it is late.
    Renewal,
    /// It may free room.
    Change,
    Request,
}

impl Call {
    fn needs(&self) -> Needs {
        match self {
            Call::Acquire(_)
            | Call::Submit(_)
            | Call::Renew { .. }
            | Call::Release { .. }
            | Call::Cancel(_)
            | Call::Kill(_)
            | Call::Pause(_)
            | Call::Resume(..)
            | Call::Update(..)
            | Call::Requeue(_)
            | Call::ForbidRestart { .. } => Needs::User,
            Call::Why(_) | Call::WhyIdle => Needs::Viewer,
            Call::Report(_)
            | Call::Login { .. }
            | Call::SignIn(_)
            | Call::Enrol { .. }
            | Call::UseInvitation(_)
            | Call::Note(_) => Needs::OwnCheck,
            Call::SetOffline(..) | Call::Drain(..) | Call::ClearVerdict(_) | Call::RemoveNode(_) => {
                Needs::Operator
            }
            Call::ImportNodes { .. }
            | Call::SetPolicy(_)
            | Call::SetGroups(_)
            | Call::CreateToken { .. }
            | Call::RevokeToken { .. }
            | Call::DisableUser { .. }
            | Call::EnableUser(_)
            | Call::Invite { .. }
            | Call::Uninvite(_)
            | Call::RevokeInvitation { .. }
            | Call::ChangeCa(_)
            | Call::WeighEvidence { .. }
            | Call::Recover(_)
            | Call::Upgrade(_)
            | Call::Notified { .. }
            | Call::Delivered { .. } => Needs::Admin,
        }
    }

    pub fn urgency(&self) -> Urgency {
        match self {
            Call::Renew { .. } | Call::Report(_) | Call::WeighEvidence { .. } => Urgency::Renewal,
            Call::Acquire(_) | Call::Submit(_) | Call::Why(_) | Call::SignIn(_) => Urgency::Request,
            Call::WhyIdle => Urgency::Request,
            _ => Urgency::Change,
        }
    }

    /// The jobs that it changes, if they may be a whole array.
    pub fn target(&self) -> Option<Target> {
        match *self {
            Call::Cancel(target) | Call::Kill(target) | Call::Pause(target) | Call::Resume(target, _) => {
                Some(target)
            }
            Call::Update(ref call) => Some(call.target),
            Call::Requeue(ref call) => Some(call.target),
            _ => None,
        }
    }

    /// How many plain calls it counts as while it waits, for its memory and the work that it brings.
    pub fn weight(&self) -> usize {
        1 + match self {
            Call::Submit(job) => {
                let bytes: usize = job.blobs.iter().map(|blob| blob.bytes.len()).sum();
                job.indexes.len().max(1) * (1 + job.after.len()) / JOBS_PER_CALL + bytes / 8_192
            }
            Call::Report(report) => (report.running.len() + report.ended.len() + report.recalled.len()) / 64,
            Call::ImportNodes { nodes, .. } => {
                nodes.iter().map(|node| 1 + node.gpus.len()).sum::<usize>() / 8
            }
            Call::SetPolicy(policy) => (policy.users.len() + policy.sharing.queues.len()) / 8,
            _ => 0,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Reply {
    Heard(Heard),
    /// False while a job that was on it still stops on its other nodes.
    Removed(bool),
    Lease(LeaseView),
    /// The first of so many jobs.
    Requeued {
        first: LeaseView,
        jobs: usize,
    },
    /// The one that the operator meant.
    Upkeep(Unit),
    Why(Box<Why>),
    FleetWhy(Box<FleetWhy>),
    Imported(Imported),
    Credential(Credential),
    Invitation(Invitation),
    User(UserChange),
    /// Part of an array has been changed, and the call is to be made again for the rest. No caller gets this.
    Unfinished,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Imported {
    pub added: usize,
    pub changed: usize,
    pub unchanged: usize,
}

pub type Answer = Result<Reply, Refusal>;

/// Carries out a call, or the first part of one on a large array.
pub fn answer(planner: &mut Planner, caller: &Caller, call: Call) -> Answer {
    answer_part(planner, caller, call, 0)
}

/// A change and its entry in the audit trail share a batch, so neither is ever without the other.
pub(super) fn answer_part(planner: &mut Planner, caller: &Caller, call: Call, parts_done: usize) -> Answer {
    if let Some(answer) = halt::intercept(planner.ledger(), &call) {
        return answer;
    }
    let (audit_entry, before) = (audit_entries::of(planner.ledger(), caller, &call), planner.decisions());
    // A retry of a submission renews its job, and changes nothing else.
    let is_retry = matches!(&call, Call::Submit(job) if job.ask.key.is_some_and(|key| planner.ledger().remembered(&key).is_some()));
    let reply = carry_out(planner, caller, call, parts_done)?;
    if let Some(audit_entry) =
        audit_entry.filter(|_| planner.decisions() > before && !is_retry && parts_done == 0)
    {
        note(planner, audit_entries::complete(audit_entry, &reply));
    }
    Ok(reply)
}

fn note(planner: &mut Planner, audit_entry: AuditEntry) {
    let _no_trail_in_older_formats = apply(planner, Command::Note(audit_entry));
}

fn carry_out(planner: &mut Planner, caller: &Caller, call: Call, parts_done: usize) -> Answer {
    call.needs().check(caller)?;
    match call {
        Call::Note(audit_entry) => {
            note(planner, audit_entry);
            Ok(Reply::Done)
        }
        Call::Login { hash, user, life } => tokens::login(planner, hash, user, life),
        Call::SignIn(step) => tokens::sign_in(planner, step),
        Call::Acquire(ask) => super::acquire::acquire(planner, caller, ask),
        Call::Submit(job) => super::jobs::submit(planner, caller, *job),
        Call::Cancel(target) => super::jobs::cancel(planner, caller, target, false, parts_done),
        Call::Kill(target) => super::jobs::cancel(planner, caller, target, true, parts_done),
        Call::Pause(target) => super::jobs::pause(planner, caller, target, parts_done),
        Call::Resume(target, gpus) => super::jobs::resume(planner, caller, target, gpus, parts_done),
        Call::Update(call) => super::update::update(planner, caller, &call, parts_done),
        Call::Requeue(call) => super::requeue::requeue(planner, caller, &call, parts_done),
        Call::ForbidRestart { lease, attempt } => {
            super::jobs::forbid_restart(planner, caller, lease, attempt)
        }
        Call::Why(id) => {
            let lease = planner.ledger().find(id, RefusalKind::NotFound)?.clone();
            Ok(Reply::Why(Box::new(planner.why(&lease))))
        }
        Call::WhyIdle => Ok(Reply::FleetWhy(Box::new(planner.why_idle()))),
        Call::Enrol { invitation, hash } => super::invitations::enrol(planner, caller, &invitation, hash),
        Call::Report(report) => super::agents::report(planner, *report),
        Call::Renew { lease, token } => renew(planner, caller, lease, token),
        Call::Release { lease, token, force } => release(planner, caller, lease, token, force),
        Call::SetOffline(gpu, order) => maintenance::set_offline(planner, caller, &gpu, order),
        Call::Drain(name, order) => maintenance::drain(planner, caller, name, order),
        Call::ClearVerdict(unit) => maintenance::clear(planner, caller, &unit),
        Call::RemoveNode(name) => {
            apply(planner, Command::RemoveNode(name.clone()))?;
            Ok(Reply::Removed(planner.ledger().node(&name).is_none()))
        }
        Call::ImportNodes { nodes, dry_run } => import(planner, nodes, dry_run),
        Call::Invite { hash, life, coordinator } => {
            super::invitations::invite(planner, caller, hash, life, coordinator)
        }
        Call::Uninvite(id) => apply(planner, Command::Uninvite(id)).map(|()| Reply::Done),
        Call::UseInvitation(hash) => super::invitations::note_use(planner, &hash),
        Call::RevokeInvitation { id } => super::invitations::revoke(planner, &id),
        Call::ChangeCa(CaChange::Begin { request_id, .. })
            if planner.ledger().is_rotation_retry(request_id) =>
        {
            Ok(Reply::Done)
        }
        Call::ChangeCa(change) => apply(planner, Command::ChangeCa(change)).map(|()| Reply::Done),
        Call::SetPolicy(policy) => apply(planner, Command::SetPolicy(policy)).map(|()| Reply::Done),
        Call::SetGroups(groups) => users::set_groups(planner, groups),
        Call::CreateToken { hash, caller, life } => tokens::create(planner, hash, caller, life),
        Call::RevokeToken { id } => tokens::revoke(planner, &id),
        Call::DisableUser { user, skips_grace } => users::disable(planner, caller, user, skips_grace),
        Call::EnableUser(user) => users::enable(planner, user),
        Call::WeighEvidence { witness, evidence } => halt::weigh_evidence(planner, &witness, &evidence),
        Call::Recover(wait) => halt::recover(planner, wait),
        Call::Upgrade(format) if format <= planner.ledger().format() => Ok(Reply::Done),
        Call::Upgrade(format) => apply(planner, Command::Upgrade(format)).map(|()| Reply::Done),
        Call::Notified { user, numbers } => {
            apply(planner, Command::Notified { user, numbers }).map(|()| Reply::Done)
        }
        Call::Delivered { hook, event } => {
            apply(planner, Command::Delivered { hook, event }).map(|()| Reply::Done)
        }
    }
}

/// Refuses what some member might not understand.
pub(super) fn apply(planner: &mut Planner, command: Command) -> Result<(), Refusal> {
    let ((needed, what), format) = (command.format(), planner.ledger().format());
    if needed > format {
        return Err(Refusal::needs_format(what, needed, format));
    }
    planner.apply(command).map_err(|violation| match violation {
        Violation::Refused(refusal) => refusal,
        other => Refusal::new(RefusalKind::Conflict, other),
    })
}

pub(super) fn show(planner: &Planner, id: LeaseId) -> Answer {
    let ledger = planner.ledger();
    Ok(Reply::Lease(view(ledger, ledger.find(id, RefusalKind::Lost)?)))
}

fn check_token(lease: &Lease, token: Option<FencingToken>) -> Result<(), Refusal> {
    if token.is_some() && token != lease.last_grant().map(|grant| grant.token) {
        return Err(Refusal::lost(lease, token));
    }
    Ok(())
}

fn renew(planner: &mut Planner, caller: &Caller, id: LeaseId, token: Option<FencingToken>) -> Answer {
    let lease = planner.ledger().find(id, RefusalKind::Lost)?;
    access::check_owner(caller, lease)?;
    check_token(lease, token)?;
    if lease.outcome().is_some() {
        return Err(Refusal::lost(lease, token));
    }
    apply(planner, Command::Renew(id))?;
    show(planner, id)
}

fn release(
    planner: &mut Planner,
    caller: &Caller,
    id: LeaseId,
    token: Option<FencingToken>,
    force: bool,
) -> Answer {
    let lease = match planner.ledger().find(id, RefusalKind::Lost) {
        Err(refusal) if refusal.kind == RefusalKind::Lost => return Ok(Reply::Done),
        found => found?,
    };
    if force || !access::oversees(planner.ledger().rules(), caller, lease) {
        access::check_owner(caller, lease)?;
    }
    check_token(lease, token)?;
    if lease.job.is_some() {
        return super::jobs::cancel(planner, caller, Target { id, with_array: false }, force, 0);
    }
    // Only the owner can say that the work has stopped. Anyone else has to wait out the grace.
    let at_once = lease.user == caller.user || force || lease.is_queued();
    if at_once && lease.outcome().is_none() {
        apply(planner, Command::Release(id))?;
    } else if lease.is_running() {
        apply(planner, Command::Cancel { lease: id, by: caller.user.clone() })?;
    }
    show(planner, id)
}

fn import(planner: &mut Planner, mut nodes: Vec<Node>, dry_run: bool) -> Answer {
    let (ledger, listed) = (planner.ledger(), nodes.len());
    // Before the unchanged are dropped, which would hide a name that is listed twice.
    ledger.check_nodes(&nodes)?;
    nodes.retain(|node| !ledger.has_node(node));
    let added = nodes.iter().filter(|node| ledger.node(&node.name).is_none()).count();
    let imported = Imported { added, changed: nodes.len() - added, unchanged: listed - nodes.len() };
    if !dry_run && !nodes.is_empty() {
        apply(planner, Command::PutNodes(nodes))?;
    }
    Ok(Reply::Imported(imported))
}
