//! Calls about what is over.

use super::retry::{Kind, rpc};
use super::{Client, Result};
use crate::wire::api;

impl Client {
    /// One page of the jobs that have ended, the latest first.
    pub async fn history(&self, call: api::ListHistoryRequest) -> Result<api::ListHistoryResponse> {
        Ok(rpc!(self, Kind::Read, list_history, call).await?.answer)
    }

    /// GPU-hours over a range of dates. The figures are complete only if the answer's `missing` is empty.
    pub async fn sum_usage(&self, call: api::SumUsageRequest) -> Result<api::SumUsageResponse> {
        Ok(rpc!(self, Kind::Slow(0), sum_usage, call).await?.answer)
    }

    /// One page of the audit trail, the latest first.
    pub async fn audit(&self, call: api::ListAuditRequest) -> Result<api::ListAuditResponse> {
        Ok(rpc!(self, Kind::Read, list_audit, call).await?.answer)
    }
}
