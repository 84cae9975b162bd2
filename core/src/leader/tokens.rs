//! Makes and revokes bearer tokens.

use super::calls::{Answer, Reply, SignInStep, apply};
use crate::model::{
    Caller, Command, Credential, Refusal, RefusalKind, Role, SecretHash, Span, UserName, limits,
};
use crate::schedule::Planner;

fn show(planner: &Planner, hash: &SecretHash) -> Answer {
    Ok(planner.ledger().credential(hash).cloned().map_or(Reply::Done, Reply::Credential))
}

pub(super) fn create(planner: &mut Planner, hash: SecretHash, caller: Caller, life: Option<Span>) -> Answer {
    let ledger = planner.ledger();
    if caller.role.is_for_people() {
        ledger.check_enabled(&caller.user)?;
    }
    if !ledger
        .credential(&hash)
        .is_some_and(|known| known.caller == caller && !known.revoked && known.sign_in.is_none())
    {
        let command = match life.map(|life| ledger.unix_ms().saturating_add(life.as_millis())) {
            Some(expires_unix_ms) => Command::Issue { hash, caller, expires_unix_ms },
            None => Command::AddCredential { hash, caller },
        };
        apply(planner, command)?;
    }
    show(planner, &hash)
}

/// For `user`, whom a login node vouches for.
pub(super) fn login(planner: &mut Planner, hash: SecretHash, user: UserName, life: Span) -> Answer {
    let (ledger, forbidden) = (planner.ledger(), |why| Err(Refusal::new(RefusalKind::Forbidden, why)));
    let own = || {
        ledger.credentials().filter(|it| it.caller.user == user && it.hash != hash && it.sign_in.is_none())
    };
    // Jobs are owned by name, and an admin's may run as any account.
    if own().any(|it| it.caller.role == Role::Admin) {
        return forbidden(format!(
            "{user} is the name of an admin, who needs a token from `gpulease token create`"
        ));
    }
    if own().filter(|it| it.expires_unix_ms.is_some() && !it.has_expired(ledger.unix_ms())).count()
        >= limits::LOGINS
    {
        return forbidden(format!(
            "{user} has {} tokens that have yet to expire; use one of them",
            limits::LOGINS
        ));
    }
    let is_admin = ledger.rules().queues().any(|queue_node| ledger.rules().is_admin(&user, queue_node));
    create(planner, hash, Caller::new(user, if is_admin { Role::QueueAdmin } else { Role::User }), Some(life))
}

/// Each step is safe to repeat: one that has been taken is only answered again.
pub(super) fn sign_in(planner: &mut Planner, step: SignInStep) -> Answer {
    let known = |hash| planner.ledger().credential(&hash);
    let (hash, is_done, command) = match step {
        SignInStep::IssueCode { code, token } => {
            let is_done =
                known(code).is_some_and(|it| it.is_code() && it.sign_in.is_some_and(|it| it.token == token));
            (code, is_done, Command::IssueCode { code, token, life: limits::SIGN_IN_CODE_LIFE })
        }
        SignInStep::RedeemCode { code, session } => {
            let is_done = known(session).is_some_and(Credential::is_session);
            (session, is_done, Command::RedeemCode { code, session, life: limits::SESSION_LIFE })
        }
        SignInStep::SignOut { session } => {
            let is_open = known(session).is_some_and(|it| it.is_session() && !it.revoked);
            (session, !is_open, Command::Revoke(session))
        }
    };
    if !is_done {
        apply(planner, command)?;
    }
    show(planner, &hash)
}

pub(super) fn revoke(planner: &mut Planner, id: &str) -> Answer {
    let found = planner.ledger().credentials().find(|credential| credential.hash.id() == id);
    let Some(&Credential { hash, revoked, .. }) = found else {
        let message = format!("there is no token {id}; `gpulease token list` shows their ids");
        return Err(Refusal::new(RefusalKind::NotFound, message));
    };
    if !revoked {
        apply(planner, Command::Revoke(hash))?;
    }
    show(planner, &hash)
}
