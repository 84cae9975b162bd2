//! Calls about how the fleet is shared.

use super::admin::every_page;
use super::retry::{Kind, rpc};
use super::{Client, Result};
use crate::wire::api;

impl Client {
    /// Why a lease waits, when it may start, and what would start it now.
    pub async fn explain(&self, id: u64) -> Result<api::Explanation> {
        Ok(rpc!(self, Kind::Read, explain, api::ExplainRequest { id }).await?.answer)
    }

    /// Why GPUs are free while jobs wait, and what an admin could change.
    pub async fn explain_fleet(&self) -> Result<api::FleetExplanation> {
        Ok(rpc!(self, Kind::Read, explain_fleet, api::ExplainFleetRequest {}).await?.answer)
    }

    /// The fleet at a glance, without its map.
    pub async fn overview(&self) -> Result<api::Overview> {
        Ok(rpc!(self, Kind::Read, get_overview, api::GetOverviewRequest::default()).await?.answer)
    }

    /// Every queue in the order of their names, with the windows and reservations in force.
    pub async fn queues(&self) -> Result<api::ListQueuesResponse> {
        let pages = every_page(|page| async move {
            let mut listed =
                rpc!(self, Kind::Read, list_queues, api::ListQueuesRequest { page }).await?.answer;
            let next_page = std::mem::take(&mut listed.next_page);
            Ok((vec![listed], next_page))
        });
        let join = |mut all: api::ListQueuesResponse, page: api::ListQueuesResponse| {
            all.queues.extend(page.queues);
            all
        };
        Ok(pages.await?.into_iter().reduce(join).unwrap_or_default())
    }

    /// GPU-hours, from every page. The default query lists each user in each queue.
    pub async fn usage(&self, query: &api::ListUsageRequest) -> Result<Vec<api::Account>> {
        every_page(|page| async move {
            let call = api::ListUsageRequest { page, ..query.clone() };
            let listed = rpc!(self, Kind::Read, list_usage, call).await?.answer;
            Ok((listed.usage, listed.next_page))
        })
        .await
    }

    /// Whom a policy would preempt if it were set now, and its [warnings](Client::policy_warnings). For admins.
    pub async fn preview_policy(&self, policy: api::Policy) -> Result<api::PreviewPolicyResponse> {
        let call = api::PreviewPolicyRequest { policy: Some(policy), only_warnings: false };
        Ok(rpc!(self, Kind::Slow(0), preview_policy, call).await?.answer)
    }

    /// Where a policy does not match the fleet or its jobs. For admins.
    pub async fn policy_warnings(&self, policy: api::Policy) -> Result<Vec<String>> {
        let call = api::PreviewPolicyRequest { policy: Some(policy), only_warnings: true };
        Ok(rpc!(self, Kind::Read, preview_policy, call).await?.answer.warnings)
    }
}
