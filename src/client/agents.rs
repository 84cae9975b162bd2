//! An agent's calls.

use std::time::Duration;

use super::retry::{Kind, rpc};
use super::{Client, Result};
use crate::config::ClientConfig;
use crate::model::{Span, Time};
use crate::wire::api::{self, agents_client::AgentsClient};

/// Longer than the usual time between reports, so that a fleet sends no pings while its reports are answered.
const KEEPALIVE: Duration = Duration::from_secs(6);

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

    /// `interval` is that of the reports, which must not come late for this. If a large fleet gave up on
    /// a slow leader sooner than it reports, its retries would keep the leader slow for good.
    pub fn for_report(self, client: &Client, interval: Duration) -> Client {
        client.paced(self.stagger.min(interval / 4), self.stagger.min(interval))
    }

    pub fn for_others(self, client: &Client) -> Client {
        client.paced(self.stagger, self.stagger)
    }
}

/// The revision of the trusted CAs, and the coordinators' addresses.
pub(crate) type ConfigVersion = (u64, Vec<String>);

impl Client {
    #[doc(hidden)]
    pub fn for_agent(config: &ClientConfig) -> Result<Client> {
        Client::with_keepalive(config, KEEPALIVE)
    }

    pub(crate) fn config_version(&self) -> ConfigVersion {
        let endpoints = &self.shared.endpoints;
        (endpoints.trust().revision(), endpoints.list().iter().map(|link| link.address.clone()).collect())
    }

    /// The text of the config with which the attempt `launch` calls the cluster. This is its agent's client.
    pub(crate) fn config_for_job(&self, launch: &api::Launch) -> String {
        let endpoints = &self.shared.endpoints;
        let token = crate::wire::JobToken::issue(
            endpoints.token(),
            launch.id,
            launch.token,
            launch.submitted_unix_ms,
        );
        let (_, addresses) = self.config_version();
        let config = ClientConfig::new(addresses, token, endpoints.trust().text().into());
        toml::to_string(&config).expect("it has only text")
    }

    /// Returns the answer, and when the try that got it was sent.
    pub(crate) async fn report(&self, call: api::ReportRequest) -> Result<(api::ReportResponse, Time)> {
        rpc!(self, Kind::Change, AgentsClient<_>, report, call).await.map(|it| (it.answer, it.sent))
    }

    pub(crate) async fn poll(&self, call: api::PollRequest) -> Result<api::PollResponse> {
        let kind = Kind::Poll(Span::millis(call.wait_ms).into());
        let answer = rpc!(self, kind, AgentsClient<_>, poll, call).await?.answer;
        // Before the agent acts on it, so that a restart cannot make it forget what it has been told.
        if answer.stamp > 0 {
            self.shared.receipts.save();
        }
        Ok(answer)
    }

    pub(crate) async fn deliver(&self, call: api::DeliverRequest) -> Result<()> {
        rpc!(self, Kind::Read, AgentsClient<_>, deliver, call).await.map(drop)
    }

    pub(crate) async fn keep_output(&self, call: api::KeepOutputRequest) -> Result<api::KeepOutputResponse> {
        Ok(rpc!(self, Kind::Slow(0), AgentsClient<_>, keep_output, call).await?.answer)
    }

    pub(crate) async fn measure(&self, call: api::MeasureRequest) -> Result<()> {
        rpc!(self, Kind::Read, AgentsClient<_>, measure, call).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::config::ClientConfig;
    use crate::config::tls::Authority;

    #[tokio::test]
    async fn a_large_fleet_waits_for_a_slow_leader_and_does_not_call_again() {
        // It never connects.
        let ca = Authority::generate("test").unwrap().own.cert;
        let config = ClientConfig::new(vec!["localhost:1".into()], "token".into(), ca);
        let hasty = Client::new(&config).unwrap().with_timeout(Duration::from_millis(30));
        let pace = Pace::of(&api::ReportResponse { stagger_ms: 60_000, ..Default::default() });
        for client in [pace.for_report(&hasty, Duration::from_secs(50)), pace.for_others(&hasty)] {
            let tries = Cell::new(0);
            let slow = |_, _| async {
                tries.set(tries.get() + 1);
                tokio::time::sleep(Duration::from_millis(100)).await;
                Ok(tonic::Response::new(()))
            };
            assert!(client.call(Kind::Change, (), slow).await.is_ok());
            assert_eq!(tries.get(), 1);
        }
    }

    #[tokio::test]
    async fn a_large_fleet_moves_from_a_follower_to_the_leader_gradually() {
        let ca = Authority::generate("test").unwrap().own.cert;
        let config = ClientConfig::new(vec!["localhost:1".into(), "localhost:2".into()], "token".into(), ca);
        let passed_on = |link: std::sync::Arc<crate::client::link::Link>, _| async move {
            let mut response = tonic::Response::new(link.address == "localhost:2");
            response.metadata_mut().insert(crate::wire::LEADER_HEADER, "localhost:2".parse().unwrap());
            Ok(response)
        };
        fastrand::seed(1);
        for (stagger_ms, expected) in [(0, 50..=50), (500, 50..=50), (5_000, 1..=15)] {
            let (pace, mut moved) = (Pace::of(&api::ReportResponse { stagger_ms, ..Default::default() }), 0);
            for _ in 0..50 {
                let client = pace.for_others(&Client::new(&config).unwrap());
                client.call(Kind::Read, (), passed_on).await.unwrap();
                moved += u32::from(client.call(Kind::Read, (), passed_on).await.unwrap().answer);
            }
            assert!(expected.contains(&moved), "{moved} of 50 at a pace of {stagger_ms} ms");
        }
    }
}
