//! Makes and revokes invitations, and gives the agents that show one a token of their own.

use super::calls::{Answer, Reply, apply};
use crate::model::{
    Caller, Command, Invitation, Name, ROTATION_FORMAT, Refusal, RefusalKind, Role, SecretHash, Span,
};
use crate::schedule::Planner;

/// `coordinator` has the highest id that the caller knows of, and the new one's address.
pub(super) fn invite(
    planner: &mut Planner,
    caller: &Caller,
    hash: SecretHash,
    life: Span,
    coordinator: Option<(u64, Name)>,
) -> Answer {
    let ledger = planner.ledger();
    if let Ok(first) = ledger.invitation(&hash, ledger.unix_ms()) {
        return Ok(Reply::Invitation(first.clone()));
    }
    let coordinator =
        coordinator.map(|(id, address)| (id.max(ledger.last_coordinator()).saturating_add(1), address));
    let expires_unix_ms = ledger.unix_ms().saturating_add(life.as_millis());
    let uses = (ledger.format() >= ROTATION_FORMAT).then_some(0);
    let invitation = Invitation {
        hash,
        by: caller.user.clone(),
        expires_unix_ms,
        coordinator,
        uses,
        revoked_unix_ms: None,
    };
    apply(planner, Command::Invite(invitation.clone())).map(|()| Reply::Invitation(invitation))
}

/// Fails unless the invitation is still good.
pub(super) fn note_use(planner: &mut Planner, hash: &SecretHash) -> Answer {
    let ledger = planner.ledger();
    if ledger.invitation(hash, ledger.unix_ms())?.uses.is_some() {
        apply(planner, Command::UseInvitation(*hash))?;
    }
    Ok(Reply::Done)
}

pub(super) fn revoke(planner: &mut Planner, id: &str) -> Answer {
    let find = |planner: &Planner| {
        let found = planner.ledger().invitations().find(|invitation| invitation.hash.id() == id);
        found.cloned().ok_or_else(|| {
            let message =
                format!("there is no join token {id}; `gpulease cluster token list` shows their ids");
            Refusal::new(RefusalKind::NotFound, message)
        })
    };
    let invitation = find(planner)?;
    if invitation.revoked_unix_ms.is_none() {
        apply(planner, Command::RevokeInvitation(invitation.hash))?;
    }
    find(planner).map(Reply::Invitation)
}

/// `agent` is who the holder of `invitation` asks to be, under the token `hash`.
pub(super) fn enrol(
    planner: &mut Planner,
    agent: &Caller,
    invitation: &SecretHash,
    hash: SecretHash,
) -> Answer {
    let (ledger, node) = (planner.ledger(), &agent.user);
    let caller = Caller::new(node.clone(), Role::Agent);
    if ledger.invitation(invitation, ledger.unix_ms())?.coordinator.is_some() {
        let message = "this join token is for a coordinator; `gpulease cluster invite` makes one for agents";
        return Err(Refusal::new(RefusalKind::Forbidden, message));
    }
    // Otherwise whoever has the invitation could speak for a node that has jobs, and read them.
    let problem = match ledger
        .credentials()
        .filter(|it| it.caller == caller && it.is_valid(ledger.unix_ms()))
        .min_by_key(|it| it.hash != hash)
    {
        Some(own) if own.hash == hash => return Ok(Reply::Done),
        Some(other) => format!(
            "node {node} has a token already; end that with `gpulease token revoke {}`",
            other.hash.id()
        ),
        None if ledger.node(node).is_some_and(|state| state.session.is_some()) => {
            format!("node {node} has had another agent; forget that with `gpulease node remove {node}`")
        }
        None => {
            apply(planner, Command::AddCredential { hash, caller })?;
            return note_use(planner, invitation);
        }
    };
    Err(Refusal::new(RefusalKind::Conflict, format!("{problem}, or choose another --name")))
}
