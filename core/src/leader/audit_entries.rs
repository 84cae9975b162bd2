//! What goes into the audit trail: each change that takes more than a user's rights.

use super::{Call, Reply};
use crate::ledger::Ledger;
use crate::model::{AuditEntry, CaChange, Caller, LeaseId, Order, RotationStage, Target, count};

/// What `call` amounts to if it changes anything. `ledger` is as it was before.
pub(super) fn of(ledger: &Ledger, caller: &Caller, call: &Call) -> Option<AuditEntry> {
    let of_another = |id: LeaseId, with_array: bool| {
        let lease = ledger.leases(id.saturating_sub(1), true).next().filter(|it| it.user != caller.user)?;
        let is_array =
            with_array && lease.job.as_ref().is_some_and(|job| job.array.is_some_and(|it| it.0.first == id));
        let noun = if is_array {
            "array"
        } else if lease.job.is_some() {
            "job"
        } else {
            "lease"
        };
        Some(format!("{noun} {id} of {}", lease.user))
    };
    let of_target = |target: &Target| of_another(target.id, target.with_array);
    let with_reason = |unit: &str, order: &Order| {
        order.reason.as_ref().map_or(unit.to_string(), |reason| format!("{unit}: {reason}"))
    };
    let (action, detail) = match call {
        Call::Acquire(_) | Call::Why(_) | Call::Report(_) | Call::Renew { .. } => return None,
        Call::Notified { .. } => return None,
        Call::Upgrade(_) | Call::Delivered { .. } | Call::SignIn(_) | Call::WhyIdle => return None,
        // Only the server knows whether the removal has come about.
        Call::Note(_) | Call::Uninvite(_) => return None,
        Call::Submit(job) => {
            let account = job.ask.request.shape.run_as.as_ref().filter(|account| **account != caller.user)?;
            ("submit", format!("as {account}"))
        }
        Call::Cancel(target) => ("cancel", of_target(target)?),
        Call::Kill(target) => ("cancel --now", of_target(target)?),
        Call::DisableUser { user, skips_grace: false } => ("user disable", user.to_string()),
        Call::DisableUser { user, skips_grace: true } => ("user disable --now", user.to_string()),
        Call::EnableUser(user) => ("user enable", user.to_string()),
        Call::ForbidRestart { lease, .. } => ("forbid restart", of_another(*lease, false)?),
        Call::Pause(target) => ("pause", of_target(target)?),
        Call::Resume(target, _) => ("resume", of_target(target)?),
        Call::Update(call) => ("update", of_target(&call.target)?),
        Call::Requeue(call) => ("requeue", of_target(&call.target)?),
        Call::Release { lease, force, .. } => {
            (if *force { "release --force" } else { "release" }, of_another(*lease, false)?)
        }
        Call::ImportNodes { nodes, .. } => ("node import", count(nodes.len(), "node")),
        Call::RemoveNode(node) => ("node remove", node.to_string()),
        Call::SetOffline(gpu, Some(order)) => ("gpu offline", with_reason(gpu, order)),
        Call::SetOffline(gpu, None) => ("gpu online", gpu.to_string()),
        Call::Drain(node, Some(order)) => ("node drain", with_reason(node, order)),
        Call::Drain(node, None) => ("node resume", node.to_string()),
        Call::ClearVerdict(unit) => ("health clear", unit.to_string()),
        Call::SetPolicy(policy) => ("policy apply", count(policy.sharing.queues.len(), "queue")),
        Call::SetGroups(_) => ("policy apply", "the members of a Unix group have changed".into()),
        Call::CreateToken { .. } => ("token create", String::new()),
        Call::Login { .. } => ("login", String::new()),
        Call::WeighEvidence { .. } if ledger.halt().is_some() => return None,
        Call::WeighEvidence { witness, .. } => ("halt", format!("on the evidence of {witness}")),
        Call::Recover(_) => ("cluster recover", String::new()),
        Call::RevokeToken { .. } => ("token revoke", String::new()),
        Call::Invite { coordinator: Some((_, address)), .. } => ("cluster add", address.to_string()),
        Call::Invite { life, .. } => ("cluster invite", format!("for {life}")),
        Call::UseInvitation(hash) => ("serve --join", format!("join token {}", hash.id())),
        Call::RevokeInvitation { id } => ("cluster token revoke", format!("join token {id}")),
        Call::ChangeCa(CaChange::Begin { wait, .. }) => {
            ("cluster rotate-ca", format!("begun, with a wait of {wait}"))
        }
        Call::ChangeCa(CaChange::Reschedule { wait: None, skips_agents: false, .. }) => return None,
        Call::ChangeCa(CaChange::Reschedule { wait, skips_agents, .. }) => (
            if *skips_agents { "cluster rotate-ca --skip-agents" } else { "cluster rotate-ca" },
            wait.map(|wait| format!("the wait is now {wait}")).unwrap_or_default(),
        ),
        Call::ChangeCa(CaChange::Advance(_)) if ledger.rotation()?.stage == RotationStage::Retired => {
            ("cluster rotate-ca", "finished".into())
        }
        Call::ChangeCa(CaChange::Advance(_) | CaChange::NoteKeyHolder(_)) => return None,
        Call::Enrol { hash, .. } => ("agent --join", format!("token {}", hash.id())),
    };
    Some(AuditEntry::new(caller, action, &detail))
}

/// Adds what only the answer says.
pub(super) fn complete(audit_entry: AuditEntry, reply: &Reply) -> AuditEntry {
    let detail = match reply {
        Reply::Credential(it) => {
            format!("token {} of {}, as {}", it.hash.id(), it.caller.user, it.caller.role.as_str())
        }
        Reply::Lease(view) if *audit_entry.action == *"submit" => {
            format!("job {} {}", view.lease.id, audit_entry.detail)
        }
        _ => return audit_entry,
    };
    AuditEntry::new(&audit_entry.by, &audit_entry.action, &detail)
}
