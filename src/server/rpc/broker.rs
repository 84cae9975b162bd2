//! The public service: checks each call, and shapes its answer.

use futures_util::stream::BoxStream;
use tonic::{Request, Response, Result};

use super::bundles::{AnswerStream, renewed};
use crate::config::unix_ms;
use crate::leader::{Answer, Call, Reply, SignInStep};
use crate::ledger::Ledger;
use crate::model::{
    Caller, Name, NodeName, Policy, Refusal, RefusalKind, Target, Unit, UserChange, UserName, limits,
};
use crate::schedule::{Survey, view};
use crate::server::Coordinator;
use crate::server::access::auth::bearer;
use crate::server::answers::{aside, respond};
use crate::server::tasks::groups;
use crate::server::views::{accounts, pages, preview};
use crate::wire::api::broker_server::Broker;
use crate::wire::api::bundled_call::Call as Bundled;
use crate::wire::{self, api, within};

fn released(lease: Option<api::Lease>) -> Result<Response<api::ReleaseResponse>> {
    Ok(Response::new(api::ReleaseResponse { lease }))
}

fn token(reply: Reply) -> Option<api::TokenInfo> {
    if let Reply::Credential(credential) = reply { Some(wire::credential_to(&credential)) } else { None }
}

fn user_change(reply: Reply) -> Option<api::UserChange> {
    let Reply::User(UserChange { was_disabled, revoked_tokens, ending }) = reply else { return None };
    Some(api::UserChange { was_disabled, revoked_tokens, ending })
}

/// It may wait for a directory service.
fn policy_in(sent: Option<api::Policy>, ledger: &Ledger) -> Result<Policy, Refusal> {
    let missing =
        || Refusal::new(RefusalKind::Invalid, "policy is missing; an empty one restores the defaults");
    let mut policy = wire::policy_from(&sent.ok_or_else(missing)?)?;
    policy.sharing.groups = groups::of_policy(&policy.sharing, ledger)?;
    Ok(policy)
}

impl Coordinator {
    /// Changes a lease that may be another user's, and answers with what the caller may see of it.
    pub(crate) async fn steer(&self, caller: Caller, call: Call) -> Result<Option<api::Lease>> {
        let Reply::Lease(view) = self.change(caller.clone(), call).await? else { return Ok(None) };
        let mut lease = wire::lease_to(view).for_reader(&caller);
        self.telemetry.add_to_lease(&mut lease);
        Ok(Some(lease))
    }

    /// Makes an operator's change, and answers with the node as it is after that.
    async fn keep_up(&self, caller: Caller, call: Call) -> Result<Response<api::UpkeepResponse>> {
        let Reply::Upkeep(unit) = self.change(caller, call).await? else { return respond(None) };
        let ledger = self.member.replica.applied().ledger;
        let mut node = ledger.node_of(&unit).map(|state| pages::node(&ledger, &Survey::of(&ledger), state));
        node.iter_mut().for_each(|node| self.telemetry.add_to_node(node));
        let gpu = if let Unit::Gpu(uuid) = unit { Some(uuid.to_string()) } else { None };
        Ok(Response::new(api::UpkeepResponse { node, gpu }))
    }
}

#[tonic::async_trait]
impl Broker for Coordinator {
    async fn acquire(&self, call: Request<api::AcquireRequest>) -> Result<Response<api::Lease>> {
        let caller = self.caller(call.metadata()).await?;
        respond(self.answer_one(caller, &Bundled::Acquire(call.into_inner())).await?)
    }

    async fn acquire_many(
        &self,
        call: Request<api::AcquireManyRequest>,
    ) -> Result<Response<api::AcquireManyResponse>> {
        let (caller, requests) = (self.caller(call.metadata()).await?, &call.get_ref().requests);
        within("the number of requests", requests.len(), 0, limits::REQUESTS_PER_CALL)?;
        let asks = requests.iter().map(|request| wire::ask_from(&caller.user, request));
        let asks = asks.collect::<Result<Vec<_>, _>>()?;
        // One lease can span thousands of GPUs, and all the answers must fit in one message.
        let devices =
            asks.iter().map(|ask| &ask.request.shape).map(|s| s.nodes as usize * s.gpus.devices().max(1));
        within("the number of GPUs in one call", devices.sum(), 0, limits::GPUS_PER_LEASE as usize)?;
        self.roll_call.wait().await;
        let pending: Vec<_> =
            asks.into_iter().map(|ask| self.submit(caller.clone(), Call::Acquire(ask))).collect();
        let mut results = Vec::new();
        for answer in pending {
            // That this one had no effect says nothing of the others.
            let answer: Answer = answer.await.map_err(wire::in_doubt)?;
            results.push(match answer {
                Ok(reply) => api::AcquireResult { lease: renewed(reply, &caller), refusal: None },
                Err(refusal) => api::AcquireResult { lease: None, refusal: Some(refusal.into()) },
            });
        }
        Ok(Response::new(api::AcquireManyResponse { results }))
    }

    async fn renew(&self, call: Request<api::RenewRequest>) -> Result<Response<api::Lease>> {
        let caller = self.caller(call.metadata()).await?;
        respond(self.answer_one(caller, &Bundled::Renew(call.into_inner())).await?)
    }

    async fn release(&self, call: Request<api::ReleaseRequest>) -> Result<Response<api::ReleaseResponse>> {
        let caller = self.caller(call.metadata()).await?;
        released(self.answer_one(caller, &Bundled::Release(call.into_inner())).await?)
    }

    async fn bundle(&self, call: Request<api::BundleRequest>) -> Result<Response<api::BundleResponse>> {
        let caller = self.caller(call.metadata()).await?;
        Ok(Response::new(api::BundleResponse {
            answers: self.answer_all(&caller, &call.get_ref().calls).await?,
        }))
    }

    type StreamBundlesStream = AnswerStream;

    async fn stream_bundles(
        &self,
        call: Request<tonic::Streaming<api::StreamedBundle>>,
    ) -> Result<Response<AnswerStream>> {
        Ok(Response::new(self.answer_stream(call)))
    }

    async fn submit_job(&self, call: Request<api::SubmitJobRequest>) -> Result<Response<api::Lease>> {
        let caller = self.caller(call.metadata()).await?;
        let mut job = Box::new(wire::job_from(&caller, call.get_ref())?);
        if let Some(notify) = &mut job.spec.notify {
            notify.to = self
                .config
                .notify
                .as_ref()
                .unwrap_or(&Default::default())
                .recipients(&caller.user, &notify.to)?;
        }
        self.secure_snapshot(&caller, call.get_ref()).await?;
        respond(renewed(self.change(caller.clone(), Call::Submit(job)).await?, &caller))
    }

    async fn upload_snapshot(
        &self,
        call: Request<api::UploadSnapshotRequest>,
    ) -> Result<Response<api::UploadSnapshotResponse>> {
        let caller = self.caller(call.metadata()).await?;
        self.receive_snapshot(&caller, call.into_inner()).await.map(Response::new)
    }

    async fn cancel(&self, call: Request<api::CancelRequest>) -> Result<Response<api::ReleaseResponse>> {
        let (caller, api::CancelRequest { id, with_array, now }) =
            (self.caller(call.metadata()).await?, *call.get_ref());
        let target = Target { id, with_array };
        released(self.steer(caller, if now { Call::Kill(target) } else { Call::Cancel(target) }).await?)
    }

    async fn pause(&self, call: Request<api::PauseRequest>) -> Result<Response<api::Lease>> {
        let (caller, api::PauseRequest { id, with_array }) =
            (self.caller(call.metadata()).await?, *call.get_ref());
        respond(self.steer(caller, Call::Pause(Target { id, with_array })).await?)
    }

    async fn resume(&self, call: Request<api::ResumeRequest>) -> Result<Response<api::Lease>> {
        let (caller, call) = (self.caller(call.metadata()).await?, call.get_ref());
        let target = Target { id: call.id, with_array: call.with_array };
        respond(self.steer(caller, Call::Resume(target, wire::resumed_need(call)?)).await?)
    }

    async fn update_job(&self, call: Request<api::UpdateJobRequest>) -> Result<Response<api::Lease>> {
        let (caller, call) = (self.caller(call.metadata()).await?, call.get_ref());
        let update = wire::update_from(call, &crate::config::random_hex(16))?;
        respond(self.steer(caller, Call::Update(Box::new(update))).await?)
    }

    async fn requeue(&self, call: Request<api::RequeueRequest>) -> Result<Response<api::RequeueResponse>> {
        let caller = self.caller(call.metadata()).await?;
        let requeue = wire::requeue_from(call.get_ref(), &crate::config::random_hex(16))?;
        let Reply::Requeued { first, jobs } =
            self.change(caller.clone(), Call::Requeue(Box::new(requeue))).await?
        else {
            return respond(None);
        };
        let lease = Some(wire::lease_to(first).for_reader(&caller));
        Ok(Response::new(api::RequeueResponse { lease, jobs: jobs as u32 }))
    }

    async fn forbid_restart(&self, call: Request<api::ForbidRestartRequest>) -> Result<Response<api::Lease>> {
        let (caller, api::ForbidRestartRequest { id, attempt }) =
            (self.caller(call.metadata()).await?, *call.get_ref());
        respond(self.steer(caller, Call::ForbidRestart { lease: id, attempt }).await?)
    }

    async fn set_gpu_offline(
        &self,
        call: Request<api::SetGpuOfflineRequest>,
    ) -> Result<Response<api::UpkeepResponse>> {
        let (caller, (gpu, order)) =
            (self.caller(call.metadata()).await?, wire::offline_from(call.get_ref())?);
        self.keep_up(caller, Call::SetOffline(gpu, order)).await
    }

    async fn drain_node(
        &self,
        call: Request<api::DrainNodeRequest>,
    ) -> Result<Response<api::UpkeepResponse>> {
        let (caller, (node, order)) =
            (self.caller(call.metadata()).await?, wire::drain_from(call.get_ref())?);
        self.keep_up(caller, Call::Drain(node, order)).await
    }

    async fn clear_verdict(
        &self,
        call: Request<api::ClearVerdictRequest>,
    ) -> Result<Response<api::UpkeepResponse>> {
        let (caller, unit) =
            (self.caller(call.metadata()).await?, wire::unit_from("unit", &call.get_ref().unit)?);
        self.keep_up(caller, Call::ClearVerdict(unit)).await
    }

    async fn relay(&self, call: Request<api::RelayRequest>) -> Result<Response<api::ErrandResult>> {
        let (hash, errand) = (bearer(call.metadata())?, call.get_ref().errand.as_ref());
        let action = errand.and_then(|errand| errand.action.as_ref());
        self.confine_session(&hash, || matches!(action, Some(api::errand::Action::Read(_))))?;
        self.run_errand(&hash, call.into_inner()).await.map(Response::new)
    }

    async fn open_stream(
        &self,
        call: Request<api::OpenStreamRequest>,
    ) -> Result<Response<api::OpenStreamResponse>> {
        self.dispatch_stream(&bearer(call.metadata())?, call.into_inner()).await.map(Response::new)
    }

    async fn remove_node(
        &self,
        call: Request<api::RemoveNodeRequest>,
    ) -> Result<Response<api::RemoveNodeResponse>> {
        let (caller, name) =
            (self.caller(call.metadata()).await?, NodeName::parse("node", &call.get_ref().name)?);
        let removed = matches!(self.change(caller, Call::RemoveNode(name)).await?, Reply::Removed(true));
        Ok(Response::new(api::RemoveNodeResponse { removed }))
    }

    async fn check(&self, call: Request<api::CheckRequest>) -> Result<Response<api::CheckResponse>> {
        let (applied, caller) = self.read(&bearer(call.metadata())?).await?;
        let (reason, mut lease) = match applied.ledger.check(call.get_ref().id, call.get_ref().token) {
            Ok(lease) => (None, Some(wire::lease_to(view(&applied.ledger, lease)).for_reader(&caller))),
            Err(refusal) => (Some(refusal.message), None),
        };
        lease.iter_mut().for_each(|lease| self.telemetry.add_to_lease(lease));
        Ok(Response::new(api::CheckResponse { valid: lease.is_some(), reason, lease }))
    }

    async fn get_lease(&self, call: Request<api::GetLeaseRequest>) -> Result<Response<api::Lease>> {
        self.await_lease(&bearer(call.metadata())?, call.get_ref()).await.map(Response::new)
    }

    async fn list_leases(
        &self,
        call: Request<api::ListLeasesRequest>,
    ) -> Result<Response<api::ListLeasesResponse>> {
        let (applied, caller) = self.read(&bearer(call.metadata())?).await?;
        let mut page = aside(move || Ok(pages::leases(&applied, &caller, call.get_ref())?)).await?;
        page.leases.iter_mut().for_each(|lease| self.telemetry.add_to_lease(lease));
        Ok(Response::new(page))
    }

    async fn list_nodes(
        &self,
        call: Request<api::ListNodesRequest>,
    ) -> Result<Response<api::ListNodesResponse>> {
        let (applied, _) = self.read(&bearer(call.metadata())?).await?;
        let mut page = aside(move || Ok(pages::nodes(&applied.ledger, call.into_inner())?)).await?;
        page.nodes.iter_mut().for_each(|node| self.telemetry.add_to_node(node));
        Ok(Response::new(page))
    }

    async fn find_local_nodes(
        &self,
        call: Request<api::FindLocalNodesRequest>,
    ) -> Result<Response<api::FindLocalNodesResponse>> {
        let (applied, _) = self.read(&bearer(call.metadata())?).await?;
        let machine = call.into_inner().machine.unwrap_or_default();
        aside(move || Ok(pages::local_nodes(&applied.ledger, &machine))).await.map(Response::new)
    }

    async fn get_overview(&self, call: Request<api::GetOverviewRequest>) -> Result<Response<api::Overview>> {
        let (_, caller) = self.read(&bearer(call.metadata())?).await?;
        self.overview(&caller, call.get_ref().with_map).await.map(Response::new)
    }

    async fn get_trend(&self, call: Request<api::GetTrendRequest>) -> Result<Response<api::Trend>> {
        let (applied, _) = self.read(&bearer(call.metadata())?).await?;
        Ok(Response::new(match call.get_ref().id {
            Some(id) => self.trends.of_job(applied.ledger.find(id, RefusalKind::NotFound)?),
            None => self.trends.of_fleet(call.get_ref().week),
        }))
    }

    type WatchStream = BoxStream<'static, Result<api::WatchResponse>>;

    async fn watch(&self, call: Request<api::WatchRequest>) -> Result<Response<Self::WatchStream>> {
        self.stream_events(bearer(call.metadata())?, call.into_inner()).await.map(Response::new)
    }

    async fn status(&self, call: Request<api::StatusRequest>) -> Result<Response<api::StatusResponse>> {
        self.survey(&bearer(call.metadata())?).await.map(Response::new)
    }

    async fn get_policy(&self, call: Request<api::GetPolicyRequest>) -> Result<Response<api::Policy>> {
        let (applied, _) = self.read(&bearer(call.metadata())?).await?;
        Ok(Response::new(wire::policy_to(applied.ledger.policy())))
    }

    async fn explain(&self, call: Request<api::ExplainRequest>) -> Result<Response<api::Explanation>> {
        let caller = self.caller(call.metadata()).await?;
        let reply = self.change(caller.clone(), Call::Why(call.get_ref().id)).await?;
        let mut why = if let Reply::Why(why) = reply { Some(wire::why_to(*why, &caller)) } else { None };
        why.iter_mut().flat_map(|why| &mut why.lease).for_each(|lease| self.telemetry.add_to_lease(lease));
        respond(why)
    }

    async fn explain_fleet(
        &self,
        call: Request<api::ExplainFleetRequest>,
    ) -> Result<Response<api::FleetExplanation>> {
        self.read(&bearer(call.metadata())?).await?;
        self.why_idle().await.map(Response::new)
    }

    async fn search_jobs(
        &self,
        call: Request<api::SearchJobsRequest>,
    ) -> Result<Response<api::SearchJobsResponse>> {
        let (applied, caller) = self.read(&bearer(call.metadata())?).await?;
        self.find_jobs(applied.ledger, caller, call.into_inner()).await.map(Response::new)
    }

    async fn list_queues(
        &self,
        call: Request<api::ListQueuesRequest>,
    ) -> Result<Response<api::ListQueuesResponse>> {
        let (applied, _) = self.read(&bearer(call.metadata())?).await?;
        let page = call.into_inner().page.unwrap_or_default();
        aside(move || Ok(accounts::queues(&accounts::as_of(applied.ledger, unix_ms()), &page)?))
            .await
            .map(Response::new)
    }

    async fn list_usage(
        &self,
        call: Request<api::ListUsageRequest>,
    ) -> Result<Response<api::ListUsageResponse>> {
        let ((applied, _), call) = (self.read(&bearer(call.metadata())?).await?, call.into_inner());
        aside(move || accounts::usage(&accounts::as_of(applied.ledger, unix_ms()), &call))
            .await
            .map(Response::new)
    }

    async fn sum_usage(
        &self,
        call: Request<api::SumUsageRequest>,
    ) -> Result<Response<api::SumUsageResponse>> {
        let (applied, _) = self.read(&bearer(call.metadata())?).await?;
        self.bill(applied, call.get_ref()).await.map(Response::new)
    }

    async fn import_nodes(
        &self,
        call: Request<api::ImportNodesRequest>,
    ) -> Result<Response<api::ImportNodesResponse>> {
        let (caller, import) = (self.caller(call.metadata()).await?, call.get_ref());
        within("the number of nodes in one call", import.nodes.len(), 0, limits::NODES_PER_IMPORT)?;
        let gpus = import.nodes.iter().map(|node| node.gpus.len()).sum();
        within("the number of GPUs in one call", gpus, 0, limits::GPUS_PER_IMPORT)?;
        let nodes = import.nodes.iter().map(wire::node_from).collect::<Result<_, _>>()?;
        respond(match self.change(caller, Call::ImportNodes { nodes, dry_run: import.dry_run }).await? {
            Reply::Imported(counts) => Some(api::ImportNodesResponse {
                added: counts.added as u32,
                changed: counts.changed as u32,
                unchanged: counts.unchanged as u32,
            }),
            _ => None,
        })
    }

    async fn set_policy(&self, call: Request<api::SetPolicyRequest>) -> Result<Response<api::Policy>> {
        let caller = self.caller(call.metadata()).await?;
        let ledger = self.member.replica.applied().ledger;
        let policy = aside(move || policy_in(call.into_inner().policy, &ledger)).await?;
        let shown = wire::policy_to(&policy);
        self.change(caller, Call::SetPolicy(Box::new(policy))).await.map(|_| Response::new(shown))
    }

    async fn preview_policy(
        &self,
        call: Request<api::PreviewPolicyRequest>,
    ) -> Result<Response<api::PreviewPolicyResponse>> {
        let (applied, _) = self.read(&bearer(call.metadata())?).await?;
        let api::PreviewPolicyRequest { policy, only_warnings } = call.into_inner();
        let preview = move || {
            let policy = policy_in(policy, &applied.ledger)?;
            Ok(preview::of(applied.ledger, policy, unix_ms(), only_warnings))
        };
        aside(preview).await.map(Response::new)
    }

    async fn create_token(&self, call: Request<api::CreateTokenRequest>) -> Result<Response<api::TokenInfo>> {
        let admin = self.caller(call.metadata()).await?;
        let (hash, caller, life) = wire::credential_from(call.get_ref())?;
        respond(token(self.change(admin, Call::CreateToken { hash, caller, life }).await?))
    }

    async fn disable_user(
        &self,
        call: Request<api::DisableUserRequest>,
    ) -> Result<Response<api::UserChange>> {
        let admin = self.caller(call.metadata()).await?;
        let user = UserName::parse("user", &call.get_ref().user)?;
        respond(user_change(
            self.change(admin, Call::DisableUser { user, skips_grace: call.get_ref().now }).await?,
        ))
    }

    async fn enable_user(&self, call: Request<api::EnableUserRequest>) -> Result<Response<api::UserChange>> {
        let admin = self.caller(call.metadata()).await?;
        let user = UserName::parse("user", &call.get_ref().user)?;
        respond(user_change(self.change(admin, Call::EnableUser(user)).await?))
    }

    async fn login(&self, call: Request<api::LoginRequest>) -> Result<Response<api::TokenInfo>> {
        let (voucher, (hash, user, life)) =
            (self.caller(call.metadata()).await?, wire::login_from(call.get_ref())?);
        respond(token(self.change(voucher, Call::Login { hash, user, life }).await?))
    }

    async fn create_sign_in_code(
        &self,
        call: Request<api::SignInRequest>,
    ) -> Result<Response<api::TokenInfo>> {
        let caller = self.caller(call.metadata()).await?;
        let code = wire::secret_from(&call.get_ref().secret)?;
        let step = SignInStep::IssueCode { code, token: bearer(call.metadata())?.hash };
        respond(token(self.change(caller, Call::SignIn(step)).await?))
    }

    async fn sign_in(&self, call: Request<api::SignInRequest>) -> Result<Response<api::TokenInfo>> {
        let code = bearer(call.metadata())?.hash;
        respond(token(self.redeem(code, &call.get_ref().secret).await?))
    }

    async fn sign_out(&self, call: Request<api::SignOutRequest>) -> Result<Response<api::TokenInfo>> {
        let caller = self.caller(call.metadata()).await?;
        let step = SignInStep::SignOut { session: bearer(call.metadata())?.hash };
        respond(token(self.change(caller, Call::SignIn(step)).await?))
    }

    async fn who_am_i(&self, call: Request<api::WhoAmIRequest>) -> Result<Response<api::TokenInfo>> {
        let bearer = bearer(call.metadata())?;
        let (applied, caller) = self.read(&bearer).await?;
        let of_job = bearer.job_token.map(|token| api::TokenInfo {
            id: format!("job-{}", token.job),
            user: caller.user.to_string(),
            role: caller.role.as_str().into(),
            created_unix_ms: applied.ledger.lease(token.job).map_or(0, |lease| lease.submitted_unix_ms),
            ..Default::default()
        });
        respond(applied.ledger.credential(&bearer.hash).map(wire::credential_to).or(of_job))
    }

    async fn list_history(
        &self,
        call: Request<api::ListHistoryRequest>,
    ) -> Result<Response<api::ListHistoryResponse>> {
        let (_, caller) = self.read(&bearer(call.metadata())?).await?;
        self.ended_jobs(&caller, call.get_ref()).await.map(Response::new)
    }

    async fn list_audit(
        &self,
        call: Request<api::ListAuditRequest>,
    ) -> Result<Response<api::ListAuditResponse>> {
        self.read(&bearer(call.metadata())?).await?;
        self.audit_trail(call.get_ref()).await.map(Response::new)
    }

    async fn list_tokens(
        &self,
        call: Request<api::ListTokensRequest>,
    ) -> Result<Response<api::ListTokensResponse>> {
        let (applied, _) = self.read(&bearer(call.metadata())?).await?;
        Ok(Response::new(pages::tokens(&applied.ledger, &call.into_inner().page.unwrap_or_default())?))
    }

    async fn revoke_token(&self, call: Request<api::RevokeTokenRequest>) -> Result<Response<api::TokenInfo>> {
        let admin = self.caller(call.metadata()).await?;
        let id = Name::parse("id", &call.get_ref().id)?.to_string();
        respond(token(self.change(admin, Call::RevokeToken { id }).await?))
    }
}
