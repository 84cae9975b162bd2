//! An agent's calls.

use std::time::Duration;

use super::retry::{Kind, rpc};
use super::{Client, Result};
use crate::model::{Span, Time};
use crate::wire::api::{self, agents_client::AgentsClient};

/// What the cluster's last answer has asked of an agent, so that a large fleet does not flood it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pace {
    stagger: Duration,
    pub measure_gap: Duration,
}

impl Pace {
    pub fn of(answer: &api::ReportResponse) -> Pace {
        let [stagger, measure_gap] = [answer.stagger_ms, answer.measure_gap_ms].map(Duration::from_millis);
        Pace { stagger, measure_gap }
    }

    /// `interval` is that of the reports, which must not come late for this.
    pub fn for_report(self, client: &Client, interval: Duration) -> Client {
        client.with_stagger(self.stagger.min(interval / 4))
    }

    pub fn for_others(self, client: &Client) -> Client {
        client.with_stagger(self.stagger)
    }
}

impl Client {
    /// Returns the answer, and when the try that got it was sent.
    pub(crate) async fn report(&self, call: api::ReportRequest) -> Result<(api::ReportResponse, Time)> {
        rpc!(self, Kind::Change, AgentsClient<_>, report, call).await.map(|it| (it.answer, it.sent))
    }

    pub(crate) async fn poll(&self, call: api::PollRequest) -> Result<api::PollResponse> {
        let kind = Kind::Poll(Span::millis(call.wait_ms).into());
        Ok(rpc!(self, kind, AgentsClient<_>, poll, call).await?.answer)
    }

    pub(crate) async fn deliver(&self, call: api::DeliverRequest) -> Result<()> {
        rpc!(self, Kind::Read, AgentsClient<_>, deliver, call).await.map(drop)
    }

    pub(crate) async fn measure(&self, call: api::MeasureRequest) -> Result<()> {
        rpc!(self, Kind::Read, AgentsClient<_>, measure, call).await.map(drop)
    }
}
