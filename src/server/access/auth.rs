//! Who is calling, and the two ways in: a linearizable read, and a change through the leader's loop.

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tonic::codegen::http::HeaderMap;
use tonic::metadata::MetadataMap;
use tonic::{Result, Status};

use super::rules::{self, Load, Needs};
use crate::config::unix_ms;
use crate::leader::{Answer, Call, JOBS_PER_CALL, Reply};
use crate::ledger::Ledger;
use crate::model::{Allowance, AuditEntry, Caller, CallingJob, Refusal, RefusalKind, Role, UserName};
use crate::raft::Applied;
use crate::server::Coordinator;
use crate::server::driver::Submission;
use crate::wire::{Bearer, GENERATION_HEADER, JobToken, unavailable};

pub fn bearer(metadata: &MetadataMap) -> Result<Bearer, Refusal> {
    bearer_in(metadata.as_ref())
}

pub fn bearer_in(headers: &HeaderMap) -> Result<Bearer, Refusal> {
    let header = headers.get("authorization").and_then(|header| header.to_str().ok()?.split_once(' '));
    match header {
        Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => Ok(Bearer::of(secret.trim())),
        _ => Err(Refusal::new(RefusalKind::Unauthenticated, "send the header `authorization: Bearer TOKEN`")),
    }
}

/// The job's owner, with a user's rights, for as long as the attempt holds its resources.
fn identify_job(ledger: &Ledger, token: &JobToken) -> Option<Caller> {
    let lease = ledger.lease(token.job)?;
    let grant = lease.held().filter(|grant| grant.token == token.fencing_token)?;
    let issuer = ledger.credential_with_id(&token.issuer)?;
    let is_its_agent = |slice: &crate::model::Slice| match issuer.caller.role {
        Role::Agent => *issuer.caller.user == *slice.node,
        role => role == Role::Admin,
    };
    let is_good = issuer.is_valid(unix_ms())
        && issuer.sign_in.is_none()
        && grant.slices.iter().any(is_its_agent)
        && token.is_signed_by(&issuer.hash, lease.submitted_unix_ms)
        && ledger.disabled(&lease.user).is_none();
    let account = lease.request.shape.run_as.clone()?;
    let job = CallingJob { account, is_by_admin: lease.job.as_ref()?.spec.is_by_admin };
    is_good.then(|| Caller { user: lease.user.clone(), role: Role::User, job: Some(job) })
}

pub fn identify(applied: &Applied, bearer: &Bearer) -> Result<Caller, Refusal> {
    let problem = match applied.ledger.credential(&bearer.hash) {
        Some(credential) if credential.is_code() => "is a link's sign-in code, which only a browser can use",
        Some(credential) if credential.is_session() && !credential.is_valid(unix_ms()) => {
            let message = "the session has expired, was signed out, or its token was revoked; \
                           `gpulease dashboard` prints a link that signs in";
            return Err(Refusal::new(RefusalKind::Unauthenticated, message));
        }
        Some(credential) if credential.revoked => "has been revoked",
        Some(credential) if credential.has_expired(unix_ms()) => "has expired",
        Some(credential) => return Ok(credential.caller.clone()),
        None if let Some(token) = &bearer.job_token => {
            return identify_job(&applied.ledger, token).ok_or_else(|| {
                let message = format!(
                    "the credentials of job {} are no longer good: they end with its attempt, or with its agent's token",
                    token.job
                );
                Refusal::new(RefusalKind::Unauthenticated, message)
            });
        }
        None => "is not known to this cluster",
    };
    let message = format!(
        "the token {problem}; run `gpulease login`, or ask an admin for one from `gpulease token create`"
    );
    Err(Refusal::new(RefusalKind::Unauthenticated, message))
}

impl Coordinator {
    /// Lets a call in if its token has the role for it and its user has calls to spare. A user's heavy calls
    /// run one at a time, so that they take one core at most: the result is the turn of such a call.
    pub(crate) async fn admit(
        &self,
        path: &str,
        headers: &HeaderMap,
        (needs, load): (Needs, Load),
    ) -> Result<Option<OwnedSemaphorePermit>> {
        let known = headers.get(GENERATION_HEADER).and_then(|header| header.to_str().ok()?.parse().ok());
        // The admin of a halted cluster may have met a recovery that is among the lost changes.
        if known > Some(self.generation()) && self.halt().is_none() {
            return Err(unavailable(
                "this coordinator's cluster has been replaced by one restored from a backup; stop it",
            ));
        }
        if needs == Needs::OwnCheck {
            if let Some(caller) = self.known_caller(headers) {
                self.pace(&caller, load).await?;
            }
            return Ok(None);
        }
        let bearer = bearer_in(headers)?;
        let caller = self.holder_of(&bearer).await?;
        needs.check(&caller)?;
        match caller.job {
            Some(_) => rules::check_for_jobs(path)?,
            None => self.confine_session(&bearer, || rules::is_for_sessions(path))?,
        }
        self.pace(&caller, load).await?;
        let takes_turns = load == Load::Heavy && caller.role != Role::Admin;
        Ok(if takes_turns { Some(self.heavy_calls.take(&caller.user).await) } else { None })
    }

    /// The caller as far as this replica knows. It says whose share a request uses, and lets nobody in.
    pub(crate) fn known_caller(&self, headers: &HeaderMap) -> Option<Caller> {
        let bearer = bearer_in(headers).ok()?;
        self.member.replica.peek(|applied| identify(applied, &bearer)).ok()
    }

    /// The same as a name. All callers who are not known share the empty one.
    pub(crate) fn known_user(&self, headers: &HeaderMap) -> UserName {
        self.known_caller(headers).map_or_else(|| "".into(), |caller| caller.user)
    }

    /// Counts a call that was the work of so many more against its user's rate.
    pub(crate) fn charge(&self, caller: &Caller, calls: usize) {
        if calls > 0
            && let Some(per_second) = self.allowance_of(caller).calls
        {
            self.throttle.charge(&caller.user, calls, per_second);
        }
    }

    pub(crate) async fn pace_watcher(&self, caller: &Caller, events: usize) {
        if let Some(per_second) = self.allowance_of(caller).calls {
            self.throttle.pace_watcher(&caller.user, events, per_second).await;
        }
    }

    /// How many plain calls the work of `call` comes to, beyond one.
    fn extra_work(&self, call: &Call) -> usize {
        let Some(target) = call.target().filter(|target| target.with_array) else { return call.weight() - 1 };
        let ledger = self.member.replica.applied().ledger;
        let array = ledger.resolve(target, RefusalKind::NotFound);
        array.map_or(0, |array| array.count as usize / JOBS_PER_CALL)
    }

    pub(crate) fn generation(&self) -> u64 {
        self.member.replica.peek(|applied| applied.ledger.generation())
    }

    pub(crate) fn allowance_of(&self, caller: &Caller) -> Allowance {
        self.member.replica.peek(|applied| applied.ledger.policy().allowance_of(caller))
    }

    pub(crate) async fn pace(&self, caller: &Caller, load: Load) -> Result<()> {
        match self.allowance_of(caller).calls {
            Some(per_second) => self.throttle.pace(&caller.user, load, per_second).await,
            None => Ok(()),
        }
    }

    /// The state as of some moment during the call, and who is asking.
    pub(crate) async fn read(&self, bearer: &Bearer) -> Result<(Applied, Caller)> {
        if !self.member.confirm_leadership().await {
            return Err(unavailable("the leader cannot reach a quorum"));
        }
        let applied = self.member.replica.applied();
        let caller = identify(&applied, bearer)?;
        Ok((applied, caller))
    }

    /// For a change, whose commit will prove that this state was current.
    pub(crate) async fn caller(&self, metadata: &MetadataMap) -> Result<Caller> {
        self.holder_of(&bearer(metadata)?).await
    }

    pub(crate) async fn holder_of(&self, bearer: &Bearer) -> Result<Caller> {
        match self.member.replica.peek(|applied| identify(applied, bearer)) {
            Ok(caller) => Ok(caller),
            // A deposed leader has not heard of the newest tokens, and must not call them unknown.
            Err(_) => Ok(self.read(bearer).await?.1),
        }
    }

    /// Puts something that the server does itself in the audit trail.
    pub(crate) async fn note(&self, caller: Caller, action: &str, detail: &str) -> Result<()> {
        let audit_entry = AuditEntry::new(&caller, action, detail);
        self.change(caller, Call::Note(audit_entry)).await.map(drop)
    }

    /// A change that the coordinator makes for no caller.
    pub(crate) async fn change_itself(&self, call: Call) -> Result<Reply> {
        self.change(Caller::coordinator(), call).await
    }

    /// Queues the call at once, so that calls keep their order. The result is its answer.
    pub(crate) fn submit(&self, caller: Caller, call: Call) -> impl Future<Output = Result<Answer>> + use<> {
        let (ticket, answer) = oneshot::channel();
        let queued = self.intake.admit(&caller.user, &call).map(|admission| {
            let _stopped = self.calls.send(Submission { caller, call, ticket: (ticket, Some(admission)) });
        });
        async move {
            queued?;
            answer.await.map_err(|_| Status::unavailable("the leader changed during the call"))?
        }
    }

    pub(crate) async fn change(&self, caller: Caller, call: Call) -> Result<Reply> {
        if matches!(call, Call::Acquire(_) | Call::Submit(_)) {
            self.roll_call.wait().await;
        }
        let work = self.extra_work(&call);
        let answer = self.submit(caller.clone(), call).await?;
        // A refusal is little work, whatever was asked for.
        self.charge(&caller, if answer.is_ok() { work } else { 0 });
        Ok(answer?)
    }
}
