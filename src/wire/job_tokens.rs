//! A job's own bearer token.
//!
//! The job's agent makes it, by signing the attempt's name with the hash of the agent's own token. The ledger has
//! that hash, so any coordinator can check the token, and neither making nor ending it takes a log entry.

use ring::hmac;

use super::hash_secret;
use crate::model::{FencingToken, LeaseId, SecretHash};

const PREFIX: &str = "gpj_";

#[derive(Clone)]
pub struct JobToken {
    pub job: LeaseId,
    pub fencing_token: FencingToken,
    /// The id of the agent's token.
    pub issuer: [u8; 8],
    signature: Vec<u8>,
}

/// What a caller has presented.
#[derive(Clone)]
pub struct Bearer {
    pub hash: SecretHash,
    pub job_token: Option<JobToken>,
}

fn key(issuer: &SecretHash) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, &issuer.0)
}

/// With the time of submission, since coordinators whose disks were put back give the same ids again.
fn signed_text(job: LeaseId, fencing_token: FencingToken, submitted_unix_ms: u64) -> String {
    format!("job {job} {fencing_token} {submitted_unix_ms}")
}

impl JobToken {
    pub fn issue(
        agent_token: &str,
        job: LeaseId,
        fencing_token: FencingToken,
        submitted_unix_ms: u64,
    ) -> String {
        let issuer = hash_secret(agent_token);
        let signature =
            hmac::sign(&key(&issuer), signed_text(job, fencing_token, submitted_unix_ms).as_bytes());
        format!("{PREFIX}{job}_{fencing_token}_{}_{}", issuer.id(), hex::encode(signature))
    }

    fn parse(secret: &str) -> Option<JobToken> {
        let mut parts = secret.strip_prefix(PREFIX)?.splitn(4, '_');
        Some(JobToken {
            job: parts.next()?.parse().ok()?,
            fencing_token: parts.next()?.parse().ok()?,
            issuer: hex::decode(parts.next()?).ok()?.try_into().ok()?,
            signature: hex::decode(parts.next()?).ok()?,
        })
    }

    pub fn is_signed_by(&self, issuer: &SecretHash, submitted_unix_ms: u64) -> bool {
        let text = signed_text(self.job, self.fencing_token, submitted_unix_ms);
        hmac::verify(&key(issuer), text.as_bytes(), &self.signature).is_ok()
    }
}

impl Bearer {
    pub fn of(secret: &str) -> Bearer {
        Bearer { hash: hash_secret(secret), job_token: JobToken::parse(secret) }
    }
}
