//! Talks to a cluster: finds its leader, retries safely, and keeps leases alive.

mod admin;
mod agents;
mod bundles;
mod clock;
mod cluster;
mod endpoints;
mod error;
mod held;
mod jobs;
mod leases;
mod link;
mod maintenance;
mod past;
mod receipts;
mod request;
mod retry;
mod sharing;
mod snapshots;
mod steps;
mod streams;
mod watch;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;

pub(crate) use admin::every_page;
pub(crate) use agents::{ConfigVersion, Pace};
#[doc(hidden)]
pub use clock::now;
pub use error::{Error, Result};
pub use held::{Held, Notice};
pub use steps::{SignalTarget, StepHandle};
pub(crate) use streams::Connection as StreamConnection;
pub use streams::JobStream;
pub use watch::Watch;

use crate::config::{ClientConfig, tls};
use endpoints::Endpoints;
use receipts::Receipts;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// So that adding a timeout to the present cannot overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);

/// A handle on a cluster. Clones share their connections.
///
/// Each call is tried on one coordinator after another until it is answered or the timeout has
/// passed. A retry never takes effect twice. Acquires, renewals and releases that are made at the same
/// moment travel together, so one client for a whole program is the fastest.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    timeout: Duration,
    /// A retry waits at least a random part of this.
    stagger: Duration,
    /// No try is given up sooner than this.
    least_patience: Duration,
}

struct Shared {
    endpoints: Endpoints,
    receipts: Receipts,
    /// The endpoint to try first: the leader, as far as is known.
    current: AtomicUsize,
    authorization: AsciiMetadataValue,
}

impl Client {
    /// Connects on first use. Must be called within a Tokio runtime.
    pub fn new(config: &ClientConfig) -> Result<Client> {
        Client::with_keepalive(config, tls::KEEPALIVE)
    }

    /// A connection that has been silent for `keepalive` is pinged, and has as long again to answer.
    fn with_keepalive(config: &ClientConfig, keepalive: Duration) -> Result<Client> {
        config.check().map_err(Error::Config)?;
        let mut authorization: AsciiMetadataValue =
            format!("Bearer {}", config.token).parse().expect("checked to be printable");
        authorization.set_sensitive(true);
        let receipts = Receipts::new(config.receipt_file.clone());
        let shared = Shared {
            endpoints: Endpoints::new(config, keepalive)?,
            receipts,
            current: 0.into(),
            authorization,
        };
        let (stagger, least_patience) = Default::default();
        Ok(Client { shared: Arc::new(shared), timeout: DEFAULT_TIMEOUT, stagger, least_patience })
    }

    /// A clone whose calls each give up after `timeout`. The default is 10 s.
    pub fn with_timeout(&self, timeout: Duration) -> Client {
        Client { timeout: timeout.min(MAX_TIMEOUT), ..self.clone() }
    }

    /// For calls that thousands of agents would else retry at one moment.
    fn paced(&self, stagger: Duration, least_patience: Duration) -> Client {
        Client { stagger, least_patience, timeout: self.timeout.max(least_patience), ..self.clone() }
    }
}
