//! How a browser signs in. A link carries a code that works once, and the browser exchanges the code for
//! a session. Both are in the ledger, so any coordinator takes them, and both end with their token.

use tonic::Result;

use crate::config::unix_ms;
use crate::leader::{Call, Reply, SignInStep};
use crate::model::{Credential, Refusal, RefusalKind, SecretHash};
use crate::server::Coordinator;
use crate::wire::{Bearer, hash_secret, secret_from, unavailable};

impl Coordinator {
    /// Refuses a browser's session a call that is not the dashboard's.
    pub(crate) fn confine_session(
        &self,
        bearer: &Bearer,
        is_allowed: impl Fn() -> bool,
    ) -> Result<(), Refusal> {
        // One that has just been forgotten is confined too.
        let is_token = |credential: &Credential| credential.sign_in.is_none();
        let known = self.member.replica.peek(|applied| applied.ledger.credential(&bearer.hash).map(is_token));
        if known.unwrap_or(bearer.job_token.is_some()) || is_allowed() {
            return Ok(());
        }
        let message = "a browser's session can do only what the dashboard does; this call needs a token";
        Err(Refusal::new(RefusalKind::Forbidden, message))
    }

    /// Only a code that is good reaches the leader's loop, since anybody can make this call.
    pub(crate) async fn redeem(&self, code: SecretHash, secret: &str) -> Result<Reply> {
        // A deposed leader has not heard of the newest codes.
        if !self.member.confirm_leadership().await {
            return Err(unavailable("the leader cannot reach a quorum"));
        }
        let ledger = self.member.replica.applied().ledger;
        let session = hash_secret(secret);
        // The browser has not had the first answer.
        if let Some(made) = ledger.credential(&session).filter(|it| it.is_session() && it.is_valid(unix_ms()))
        {
            return Ok(Reply::Credential(made.clone()));
        }
        let caller = ledger.sign_in_code(&code, unix_ms())?.caller.clone();
        if ledger.credential(&secret_from(secret)?).is_some() {
            Err(Refusal::new(RefusalKind::Conflict, "this secret has been used before; generate a new one"))?;
        }
        self.change(caller, Call::SignIn(SignInStep::RedeemCode { code, session })).await
    }
}
