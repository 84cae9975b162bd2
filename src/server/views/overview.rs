//! The fleet at a glance. However many look, making it takes a bounded part of the leader's time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tonic::Result;

use super::census;
use crate::config::unix_ms;
use crate::leader::{Call, Reply};
use crate::model::{Caller, LeaseId};
use crate::schedule::view;
use crate::server::answers::aside;
use crate::server::{Coordinator, trends};
use crate::wire::{self, LeaseMessage, api};

const LEASES: usize = 50;
const EVENTS: u64 = 20;
/// One is kept for at least this long, and for so many times as long as it took to make.
const KEPT: (Duration, u32) = (Duration::from_millis(250), 10);
/// The same for the estimates, which take their time from the leader's loop.
const ESTIMATES_KEPT: (Duration, u32) = (Duration::from_secs(2), 50);
/// An estimate looks at every node, so a large fleet gets fewer in a round.
const NODES_PER_ROUND: usize = 20_000;

/// With when it is stale.
type Kept = (Instant, Arc<Shared>);

/// What all viewers share. The leases are apart, since each viewer may see different parts of them.
struct Shared {
    rest: api::Overview,
    /// Each with its estimated start.
    waiters: Vec<(LeaseMessage, Option<u64>)>,
    stopping: Vec<LeaseMessage>,
}

#[derive(Default)]
pub struct Overviews {
    latest: Arc<tokio::sync::Mutex<Option<Kept>>>,
    /// When each pending job is to start, in Unix milliseconds.
    starts: Mutex<BTreeMap<LeaseId, u64>>,
    /// Held from the start of a round of estimates until the next is allowed.
    estimating: Arc<tokio::sync::Mutex<()>>,
    pub(super) why_idle: super::why_idle::Latest,
}

fn kept_for((least, times): (Duration, u32), began: Instant) -> Duration {
    least.max(began.elapsed() * times)
}

impl Coordinator {
    pub(crate) async fn overview(&self, caller: &Caller, with_map: bool) -> Result<api::Overview> {
        let mut latest = self.overviews.latest.clone().lock_owned().await;
        let shared = match latest.clone().filter(|(stale_at, _)| Instant::now() < *stale_at) {
            Some((_, fresh)) => fresh,
            None => {
                // The lock goes with the work, which goes on if this caller leaves.
                let (own, began) = (self.clone(), Instant::now());
                let make = move || {
                    let made = Arc::new(own.make_overview());
                    *latest = Some((Instant::now() + kept_for(KEPT, began), made.clone()));
                    Ok(made)
                };
                aside(make).await?
            }
        };
        let shown = |message: &LeaseMessage| {
            let mut lease = message.clone().for_reader(caller);
            self.telemetry.add_to_lease(&mut lease);
            lease
        };
        let waiters = shared.waiters.iter().map(|(lease, start_unix_ms)| api::Explanation {
            lease: Some(shown(lease)),
            start_unix_ms: *start_unix_ms,
            ..Default::default()
        });
        Ok(api::Overview {
            unix_ms: shared.rest.unix_ms,
            totals: shared.rest.totals,
            map: with_map.then(|| shared.rest.map.clone()).flatten(),
            waiters: waiters.collect(),
            stopping: shared.stopping.iter().map(shown).collect(),
            events: shared.rest.events.clone(),
        })
    }

    fn make_overview(&self) -> Shared {
        let applied = self.member.replica.applied();
        let ledger = &applied.ledger;
        let (totals, map) = census::take(ledger, &self.telemetry);
        let stopping: Vec<_> = ledger.all_holders().filter(|it| it.notice().is_some()).collect();
        let waiters: Vec<_> = ledger.queue().filter(|it| !it.is_paused()).take(LEASES).collect();
        if let Ok(turn) = self.overviews.estimating.clone().try_lock_owned()
            && !waiters.is_empty()
        {
            let most = NODES_PER_ROUND.div_ceil(ledger.node_count().max(1));
            let (own, ids) = (self.clone(), waiters.iter().take(most).map(|it| it.id).collect());
            tokio::spawn(async move {
                own.estimate(ids).await;
                drop(turn);
            });
        }
        let starts = self.overviews.starts.lock().expect("a panic stops the process").clone();
        let events = applied.events.after(applied.last_event.saturating_sub(EVENTS));
        let mut events: Vec<_> = events.map(|(index, event)| wire::event_to(index, event)).collect();
        events.reverse();
        let rest = api::Overview {
            unix_ms: unix_ms(),
            totals: Some(api::Totals {
                running: (ledger.live_count() - ledger.queue().len()) as u64,
                stopping: stopping.len() as u64,
                waiting: ledger.waiting_count(),
                paused: ledger.paused_count(),
                waiting_gpus: trends::sample(ledger).waiting,
                ..totals
            }),
            map: Some(map),
            events,
            ..Default::default()
        };
        let message = |lease| wire::lease_to(view(ledger, lease));
        Shared {
            rest,
            waiters: waiters
                .into_iter()
                .map(|lease| (message(lease), starts.get(&lease.id).copied()))
                .collect(),
            // A lease on thousands of nodes would fill the message.
            stopping: stopping
                .into_iter()
                .take(LEASES)
                .map(|lease| message(lease).without_slices())
                .collect(),
        }
    }

    /// Returns once the next round is allowed.
    async fn estimate(&self, ids: Vec<LeaseId>) {
        let (began, mut starts) = (Instant::now(), BTreeMap::new());
        let asked: Vec<_> = ids.iter().map(|&id| self.submit(Caller::coordinator(), Call::Why(id))).collect();
        for (id, answer) in ids.into_iter().zip(asked) {
            if let Ok(Ok(Reply::Why(why))) = answer.await {
                starts.extend(
                    wire::why_to(*why, &Caller::coordinator()).start_unix_ms.map(|start| (id, start)),
                );
            }
        }
        *self.overviews.starts.lock().expect("a panic stops the process") = starts;
        tokio::time::sleep(kept_for(ESTIMATES_KEPT, began)).await;
    }
}
