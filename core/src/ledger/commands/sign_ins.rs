//! The credentials of browsers: a link's code, and the session that the code is exchanged for.
//!
//! Any user can make these, so they are bounded for each user, take no room from tokens, cause no
//! event, and are found through an index and never by a scan of all credentials.

use imbl::OrdSet;

use crate::ledger::Ledger;
use crate::model::{
    Credential, Refusal, RefusalKind, SecretHash, SignIn, SignInStage, Span, UserName, limits,
};

/// Each new code or session makes the ledger forget up to so many that have expired.
const FORGOTTEN_AT_ONCE: usize = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SignInIndex {
    by_user: OrdSet<(UserName, SecretHash)>,
    by_expiry: OrdSet<(Option<u64>, SecretHash)>,
}

impl SignInIndex {
    /// Leaves tokens out.
    pub fn add(&mut self, credential: &Credential) {
        if credential.sign_in.is_some() {
            self.by_user.insert((credential.caller.user.clone(), credential.hash));
            self.by_expiry.insert((credential.expires_unix_ms, credential.hash));
        }
    }

    fn remove(&mut self, credential: &Credential) {
        self.by_user.remove(&(credential.caller.user.clone(), credential.hash));
        self.by_expiry.remove(&(credential.expires_unix_ms, credential.hash));
    }

    pub fn len(&self) -> usize {
        self.by_user.len()
    }
}

impl Ledger {
    /// The sign-in code with this hash, if it can still be exchanged at `unix_ms`.
    pub fn sign_in_code(&self, hash: &SecretHash, unix_ms: u64) -> Result<&Credential, Refusal> {
        self.credential(hash).filter(|code| code.is_code() && code.is_valid(unix_ms)).ok_or_else(|| {
            let message = format!(
                "the link has been used, is older than {}, or is not of this cluster; `gpulease dashboard` prints a new one",
                limits::SIGN_IN_CODE_LIFE
            );
            Refusal::new(RefusalKind::Unauthenticated, message)
        })
    }

    pub(crate) fn issue_code(
        &mut self,
        code: SecretHash,
        token: &SecretHash,
        life: Span,
    ) -> Result<(), Refusal> {
        self.add_sign_in(code, SignIn { token: *token, stage: SignInStage::Code }, life)
    }

    pub(crate) fn redeem_code(
        &mut self,
        code: &SecretHash,
        session: SecretHash,
        life: Span,
    ) -> Result<(), Refusal> {
        let code = self.sign_in_code(code, self.unix_ms())?.clone();
        let SignIn { token, .. } = code.sign_in.expect("a code comes from a token");
        self.add_sign_in(session, SignIn { token, stage: SignInStage::Session }, life)?;
        // The code is kept, so that a late copy of the call that made it cannot bring it back.
        self.credentials.insert(code.hash, Credential { revoked: true, ..code });
        Ok(())
    }

    /// Revokes the codes and sessions that have come from `token`.
    pub(crate) fn end_sign_ins_of(&mut self, token: &Credential) {
        let is_from_token = |other: &&Credential| other.sign_in.is_some_and(|it| it.token == token.hash);
        let ended: Vec<_> = self.sign_ins_of(&token.caller.user).filter(is_from_token).cloned().collect();
        for credential in ended {
            self.credentials.insert(credential.hash, Credential { revoked: true, ..credential });
        }
    }

    fn sign_ins_of(&self, user: &UserName) -> impl Iterator<Item = &Credential> {
        let all_hashes = (user.clone(), SecretHash([0; 32]))..=(user.clone(), SecretHash([u8::MAX; 32]));
        self.index.sign_ins.by_user.range(all_hashes).map(|(_, hash)| &self.credentials[hash])
    }

    fn add_sign_in(&mut self, hash: SecretHash, sign_in: SignIn, life: Span) -> Result<(), Refusal> {
        let now = self.unix_ms();
        let token = self.credential(&sign_in.token).filter(|it| it.sign_in.is_none() && it.is_valid(now));
        let Some(token) = token else {
            return Err(Refusal::new(
                RefusalKind::Unauthenticated,
                "only a valid token can sign a browser in",
            ));
        };
        if self.credentials.contains_key(&hash) {
            return Refusal::conflict("this secret has been used before; generate a new one");
        }
        let expires = now.saturating_add(life.as_millis()).min(token.expires_unix_ms.unwrap_or(u64::MAX));
        let new = Credential {
            hash,
            caller: token.caller.clone(),
            created_unix_ms: now,
            revoked: false,
            expires_unix_ms: Some(expires),
            sign_in: Some(sign_in),
        };
        self.make_room_for(&new);
        self.index.sign_ins.add(&new);
        self.credentials.insert(hash, new);
        Ok(())
    }

    /// Forgets some that have expired. At the user's limit it also forgets their oldest, and one
    /// that has ended before one that has not.
    fn make_room_for(&mut self, new: &Credential) {
        let now = self.unix_ms();
        let expired = self.index.sign_ins.by_expiry.iter().take_while(|(expires, _)| *expires <= Some(now));
        let mut forgotten: Vec<_> = expired.take(FORGOTTEN_AT_ONCE).map(|(_, hash)| *hash).collect();
        let alike = || self.sign_ins_of(&new.caller.user).filter(|it| it.is_code() == new.is_code());
        if alike().count() >= limits::SIGN_INS_PER_USER {
            forgotten
                .extend(alike().min_by_key(|it| (it.is_valid(now), it.created_unix_ms)).map(|it| it.hash));
        }
        for hash in forgotten {
            if let Some(credential) = self.credentials.remove(&hash) {
                self.index.sign_ins.remove(&credential);
            }
        }
    }
}
