//! Keeps the coordinator's certificate current.

use std::convert::Infallible;
use std::time::Duration;

use tokio::signal::unix::Signal;

use super::Coordinator;
use crate::config::Keys;
use crate::raft::blocking;

/// The longest time between two looks at the certificate's files.
const LOOK: Duration = Duration::from_secs(60);

/// Renews the certificate when that is due, and takes up one that an admin has put in its place.
/// It looks now and then, and at a SIGHUP.
pub(super) async fn keep(coordinator: &Coordinator, mut hangups: Signal) -> Infallible {
    let pause = LOOK.min(Duration::from_secs(coordinator.config.tuning.certificate_seconds) / 12);
    loop {
        let _due_anyway = tokio::time::timeout(pause, hangups.recv()).await;
        let own = coordinator.clone();
        let loaded = blocking(move || Keys::load(&own.dir, &own.config)).await;
        let taken = loaded.and_then(|keys| {
            if keys.own.cert != coordinator.keys.borrow().own.cert {
                coordinator.member.peers.use_certificate(&keys.own)?;
                tracing::info!("has a new certificate");
            }
            coordinator.keys.send_replace(keys);
            Ok(())
        });
        taken.unwrap_or_else(|error| tracing::error!("the certificate cannot be renewed: {error}"));
    }
}
