//! Calls about leases.

use std::time::Duration;

use super::link::Link;
use super::retry::{Answered, Kind, rpc};
use super::{Client, Error, Result};
use crate::model::{Refusal, Span, limits};
use crate::wire::api::bundled_call::Call;
use crate::wire::api::{self, AcquireRequest, Lease, LeaseStatus};

impl Client {
    async fn change(&self, call: Call) -> Result<Answered<Option<Lease>>> {
        self.call(Kind::Change, call, Link::send).await
    }

    /// Asks for a lease and returns at once: it is running or, if the call may wait, perhaps queued.
    /// Nothing renews it. [`Client::hold`] does all of that.
    pub async fn submit(&self, call: impl Into<AcquireRequest>) -> Result<Lease> {
        Ok(self.change(Call::Acquire(call.into().keyed())).await?.answer.unwrap_or_default())
    }

    /// Up to 256 requests in one call, decided in order.
    pub async fn submit_many(
        &self,
        calls: impl IntoIterator<Item = AcquireRequest>,
    ) -> Result<Vec<std::result::Result<Lease, Refusal>>> {
        let call =
            api::AcquireManyRequest { requests: calls.into_iter().map(AcquireRequest::keyed).collect() };
        let results = rpc!(self, Kind::Change, acquire_many, call).await?.answer.results.into_iter();
        Ok(results
            .map(|result| result.lease.ok_or_else(|| result.refusal.unwrap_or_default().into()))
            .collect())
    }

    /// Keeps a queued lease alive until it is granted, and returns it just renewed.
    pub async fn await_grant(&self, mut lease: Lease) -> Result<Lease> {
        let ttl = lease
            .request
            .as_ref()
            .and_then(|request| request.ttl_ms)
            .map_or(limits::DEFAULT_TTL, Span::millis);
        let interval = Duration::from(ttl) / 3;
        while matches!(lease.status(), LeaseStatus::Queued | LeaseStatus::Paused) {
            // Only the renewal's answer counts: a poll that hangs must not cost the place in the queue.
            let _changed = tokio::time::timeout(interval, self.await_change(lease.id, lease.status())).await;
            lease = self.renew(lease.id, None).await?;
        }
        Ok(lease)
    }

    /// Restarts a lease's TTL. With a token, only if the lease is held under it.
    pub async fn renew(&self, id: u64, token: Option<u64>) -> Result<Lease> {
        Ok(self.renew_timed(id, token).await?.answer)
    }

    pub(super) async fn renew_timed(&self, id: u64, token: Option<u64>) -> Result<Answered<Lease>> {
        let Answered { answer, sent } = self.change(Call::Renew(api::RenewRequest { id, token })).await?;
        Ok(Answered { answer: answer.unwrap_or_default(), sent })
    }

    /// Ends a lease; with a token, only that attempt. An admin's release of another user's running
    /// lease gives it notice. Returns `None` if the lease ended too long ago to be remembered.
    pub async fn release(&self, id: u64, token: Option<u64>) -> Result<Option<Lease>> {
        Ok(self.change(Call::Release(api::ReleaseRequest { id, token, force: false })).await?.answer)
    }

    /// Ends anyone's lease at once, without its grace. The admin vouches that the work has stopped.
    pub async fn force_release(&self, id: u64, token: Option<u64>) -> Result<Option<Lease>> {
        Ok(self.change(Call::Release(api::ReleaseRequest { id, token, force: true })).await?.answer)
    }

    /// Whether a lease is held under a fencing token right now.
    pub async fn check(&self, id: u64, token: u64) -> Result<api::CheckResponse> {
        Ok(rpc!(self, Kind::Read, check, api::CheckRequest { id, token }).await?.answer)
    }

    /// One lease, live or recently ended.
    pub async fn lease(&self, id: u64) -> Result<Lease> {
        let call = api::GetLeaseRequest { id, ..Default::default() };
        Ok(rpc!(self, Kind::Read, get_lease, call).await?.answer)
    }

    /// The lease once it is not at this status and attempt, or as it is after 30 s.
    pub(super) async fn lease_unless(
        &self,
        id: u64,
        while_status: i32,
        while_attempt: Option<u32>,
    ) -> Result<Lease> {
        const WAIT: Span = Span::secs(30);
        let call = api::GetLeaseRequest { id, while_status, while_attempt, wait_ms: WAIT.as_millis() };
        Ok(rpc!(self, Kind::Poll(WAIT.into()), get_lease, call).await?.answer)
    }

    /// Returns once the lease's status is not `status`, or the cluster refuses to say.
    pub(super) async fn await_change(&self, id: u64, status: LeaseStatus) {
        loop {
            match self.lease_unless(id, status.into(), None).await {
                Ok(answer) if answer.status() == status => {}
                Err(Error::Unreachable { .. }) => {}
                _ => return,
            }
        }
    }

    /// The live leases in the order of their ids; with `all`, the recently ended too.
    pub async fn leases(&self, all: bool, user: Option<&str>) -> Result<Vec<Lease>> {
        self.list(all, user, None).await
    }

    /// One page of the leases that `call` asks for.
    pub async fn page_of_leases(&self, call: api::ListLeasesRequest) -> Result<api::ListLeasesResponse> {
        Ok(rpc!(self, Kind::Read, list_leases, call).await?.answer)
    }

    pub(super) async fn list(&self, all: bool, user: Option<&str>, array: Option<u64>) -> Result<Vec<Lease>> {
        super::admin::every_page(|page| async move {
            let call =
                api::ListLeasesRequest { page, all, user: user.map(Into::into), array, ..Default::default() };
            let listed = self.page_of_leases(call).await?;
            Ok((listed.leases, listed.next_page))
        })
        .await
    }
}
