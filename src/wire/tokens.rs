//! Bearer tokens, and what their holders have done.

use ring::digest::{SHA256, digest};

use super::{api, within};
use crate::model::{
    AuditEntry, Caller, Credential, Invalid, Invitation, Role, SecretHash, Span, UserName, limits,
};

/// A secret is long and random, so a plain hash is enough to keep it out of the log.
pub fn hash_secret(secret: &str) -> SecretHash {
    SecretHash(digest(&SHA256, secret.as_bytes()).as_ref().try_into().expect("SHA-256 has 32 bytes"))
}

/// With how long it is good for, unless for ever.
pub fn credential_from(
    call: &api::CreateTokenRequest,
) -> Result<(SecretHash, Caller, Option<Span>), Invalid> {
    let word = if call.role.is_empty() { "user".into() } else { call.role.to_lowercase().replace('_', "-") };
    let role = Role::named(&word).ok_or_else(|| {
        let known = Role::ALL.map(Role::as_str).join(", ");
        Invalid::value("role", &call.role, format!("is unknown; the roles are {known}"))
    })?;
    let life = call.valid_ms.map(|ms| life_from(ms, limits::TOKEN_LIFE)).transpose()?;
    Ok((secret_from(&call.secret)?, Caller::new(UserName::parse("user", &call.user)?, role), life))
}

pub fn login_from(call: &api::LoginRequest) -> Result<(SecretHash, UserName, Span), Invalid> {
    Ok((
        secret_from(&call.secret)?,
        UserName::parse("user", &call.user)?,
        life_from(call.valid_ms, limits::LOGIN_LIFE)?,
    ))
}

fn life_from(ms: u64, most: Span) -> Result<Span, Invalid> {
    within("valid-for", Span::millis(ms), Span::millis(1), most)
}

/// A secret that its caller has made.
pub fn secret_from(secret: &str) -> Result<SecretHash, Invalid> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    match (32..=128).contains(&secret.len()) && secret.chars().all(is_plain) {
        true => Ok(hash_secret(secret)),
        false => Err(Invalid::new("secret", "must be 32 to 128 random letters, digits, '-' and '_'")),
    }
}

pub fn credential_to(credential: &Credential) -> api::TokenInfo {
    api::TokenInfo {
        id: credential.hash.id(),
        user: credential.caller.user.to_string(),
        role: credential.caller.role.as_str().into(),
        created_unix_ms: credential.created_unix_ms,
        revoked: credential.revoked,
        expires_unix_ms: credential.expires_unix_ms,
        session_of: credential.sign_in.map(|sign_in| sign_in.token.id()),
    }
}

pub fn invitation_to(invitation: &Invitation) -> api::Invitation {
    api::Invitation {
        id: invitation.hash.id(),
        by: invitation.by.to_string(),
        expires_unix_ms: invitation.expires_unix_ms,
        coordinator_id: invitation.coordinator.as_ref().map(|(id, _)| *id),
        coordinator_address: invitation.coordinator.as_ref().map(|(_, address)| address.to_string()),
        uses: invitation.uses,
        revoked: invitation.revoked_unix_ms.is_some(),
        endpoints: Vec::new(),
    }
}

pub fn audit_entry_to(AuditEntry { by, action, detail }: &AuditEntry, unix_ms: u64) -> api::AuditEntry {
    let (user, role) = (by.user.to_string(), by.role.as_str().into());
    api::AuditEntry { unix_ms, user, role, action: action.to_string(), detail: detail.to_string() }
}
