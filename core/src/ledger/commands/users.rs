//! Shuts a user out, and lets them in again. The scheduler ends the work of a disabled user.

use crate::ledger::{Effects, Ledger};
use crate::model::{Credential, Disabled, Refusal, RefusalKind, Role, UserName, limits};

impl Ledger {
    pub fn disabled(&self, user: &UserName) -> Option<&Disabled> {
        self.disabled.get(user)
    }

    pub fn disabled_users(&self) -> impl Iterator<Item = &UserName> {
        self.disabled.keys()
    }

    pub fn check_enabled(&self, user: &UserName) -> Result<(), Refusal> {
        let Some(Disabled { by, .. }) = self.disabled(user) else { return Ok(()) };
        let message =
            format!("{user} has been disabled by {by}; an admin can undo that with `gpulease user enable`");
        Err(Refusal::new(RefusalKind::Forbidden, message))
    }

    /// The user's tokens that have not been revoked. A machine of the same name is not the user.
    pub fn tokens_of(&self, user: &UserName) -> impl Iterator<Item = &Credential> {
        self.credentials()
            .filter(move |token| token.caller.user == *user && token.caller.role.is_for_people())
            .filter(|token| !token.revoked && token.sign_in.is_none())
    }

    pub(crate) fn disable(
        &mut self,
        user: &UserName,
        disabled: &Disabled,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let is_lasting_admin =
            |token: &Credential| token.caller.role == Role::Admin && token.is_valid(u64::MAX);
        if !self.credentials().any(|token| token.caller.user != *user && is_lasting_admin(token)) {
            return Refusal::conflict(format!(
                "{user} is the last admin whose token never expires; make another admin first"
            ));
        }
        if self.disabled.len() >= limits::CREDENTIALS && !self.disabled.contains_key(user) {
            return Err(Refusal::full(RefusalKind::Conflict, "disabled users", limits::CREDENTIALS));
        }
        for hash in self.tokens_of(user).map(|token| token.hash).collect::<Vec<_>>() {
            self.revoke(&hash, effects).expect("the token exists, and another admin remains");
        }
        self.disabled.insert(user.clone(), disabled.clone());
        Ok(())
    }
}
