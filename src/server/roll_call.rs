//! After a cold start, new requests wait for a moment until the agents have been heard.
//!
//! A coordinator cannot tell by itself that its disk is an old copy. An agent's first call shows that, and
//! so halts the cluster before an id or a fencing token is given a second time.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;

use super::{Coordinator, Route};
use crate::model::NodeName;

/// An agent that has lost its coordinators tries again four times a second.
const PATIENCE: Duration = Duration::from_secs(3);

/// The nodes that have been heard, until the roll call is over.
pub struct RollCall(watch::Sender<Option<BTreeSet<NodeName>>>);

impl Default for RollCall {
    fn default() -> RollCall {
        RollCall(watch::Sender::new(Some(BTreeSet::new())))
    }
}

impl RollCall {
    fn is_over(&self) -> bool {
        self.0.borrow().is_none()
    }

    pub fn note(&self, node: &NodeName) {
        if !self.is_over() {
            self.0.send_if_modified(|heard| heard.as_mut().is_some_and(|heard| heard.insert(node.clone())));
        }
    }

    pub async fn wait(&self) {
        if !self.is_over() {
            let _never_closed = self.0.subscribe().wait_for(Option::is_none).await.is_ok();
        }
    }
}

impl Coordinator {
    /// A coordinator that has followed a leader since its start holds none, so a failover waits for nothing.
    pub(super) async fn call_the_roll(&self) -> Infallible {
        let first_route = self.route.clone().wait_for(|route| *route != Route::Unknown).await.map(|it| *it);
        if matches!(first_route, Ok(Route::Here)) {
            let ledger = self.member.replica.applied().ledger;
            let in_touch = ledger.nodes("").filter(|it| it.is_in_touch());
            let expected: BTreeSet<_> = in_touch.map(|state| state.node.name.clone()).collect();
            drop(ledger);
            let mut heard = self.roll_call.0.subscribe();
            let all = heard.wait_for(|heard| heard.as_ref().is_none_or(|heard| expected.is_subset(heard)));
            let _some_stay_away = tokio::time::timeout(PATIENCE, all).await;
        }
        self.roll_call.0.send_replace(None);
        std::future::pending().await
    }
}
