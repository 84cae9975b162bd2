//! Finds out whether a call is slow because its coordinator has stalled or vanished.
//!
//! To repeat each slow call elsewhere would add to the load that makes it slow. So the client asks that same
//! coordinator who leads, which costs next to nothing. Only if that gets no answer does it ask the others. The calls
//! are given up once one of the others names another leader.

use std::future::pending;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, sleep_until};

use crate::client::Client;
use crate::client::link::Link;
use crate::wire::api::cluster_client::ClusterClient;
use crate::wire::{self, api};

/// Between two questions to one of the others.
const PAUSE: Duration = Duration::from_millis(20);

/// All slow calls on a connection share one.
#[derive(Default)]
pub(in crate::client) struct Lookout {
    /// When the coordinator was last asked. It is locked by the call that does the asking.
    asked_at: Mutex<Option<Instant>>,
    replaced: Notify,
    /// How long the latest answer took, in milliseconds.
    latest_ms: AtomicU64,
}

impl Lookout {
    pub(super) fn note_answer(&self, took: Duration) {
        self.latest_ms.store(took.as_millis() as u64, Relaxed);
    }

    /// While a busy coordinator answers all calls late, so much silence is no reason to ask.
    pub(super) fn usual_wait(&self) -> Duration {
        Duration::from_millis(2 * self.latest_ms.load(Relaxed))
    }
}

impl Client {
    /// Returns once the calls on `link` should be tried again at the coordinator that is then the current one.
    /// With `quiet`, it asks `link` at that interval. Without, it relies on other calls to do so.
    pub(super) async fn await_replacement(&self, link: &Link, quiet: Option<Duration>) {
        let look = async {
            let Some(quiet) = quiet else { return pending().await };
            let mut asked_at = link.lookout.asked_at.lock().await;
            let place = loop {
                if let Some(asked_at) = *asked_at {
                    sleep_until(asked_at + quiet).await;
                }
                *asked_at = Some(Instant::now());
                let endpoints = self.shared.endpoints.list();
                let addresses: Vec<_> = endpoints.iter().map(|link| link.address.as_str()).collect();
                let ask = |place: usize, except: String| self.find_leader(&endpoints[place], except);
                if let Some(place) = find_replacement(&link.address, &addresses, quiet, ask).await {
                    break place;
                }
            };
            self.shared.current.store(place, Relaxed);
            link.lookout.replaced.notify_waiters();
        };
        tokio::select! {
            biased;
            () = link.lookout.replaced.notified() => {}
            () = look => {}
        }
    }

    async fn find_leader(&self, link: &Link, except: String) -> tonic::Result<String> {
        let request = self.request(api::FindLeaderRequest { except });
        Ok(ClusterClient::new(link.channel.clone()).find_leader(request).await?.into_inner().address)
    }
}

/// The place among `addresses` at which to go on, or `None` if the coordinator at `slow` is in order.
/// `ask` calls `FindLeader` at a place.
async fn find_replacement<F: Future<Output = tonic::Result<String>>>(
    slow: &str,
    addresses: &[&str],
    quiet: Duration,
    ask: impl Fn(usize, String) -> F,
) -> Option<usize> {
    let (ask, place_of) = (&ask, |wanted: &str| addresses.iter().position(|address| *address == wanted));
    let is_in_order = async {
        // A coordinator that is too old for the question has answered all the same.
        if let Some(place) = place_of(slow)
            && ask(place, String::new())
                .await
                .map_or_else(|status| wire::refusal_in(&status).is_some(), |_| true)
        {
            return;
        }
        pending().await
    };
    let ask_other = |place: usize| async move {
        sleep(quiet).await;
        loop {
            match ask(place, slow.into()).await {
                Ok(leader) if leader != slow => return place_of(&leader).unwrap_or(place),
                Err(status) if wire::refusal_in(&status).is_some() => return pending().await,
                _ => sleep(PAUSE).await,
            }
        }
    };
    let mut others: FuturesUnordered<_> =
        (0..addresses.len()).filter(|&place| addresses[place] != slow).map(ask_other).collect();
    tokio::select! {
        biased;
        () = is_in_order => None,
        place = others.next() => place,
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use tonic::Status;

    use super::*;

    /// A call at "a" is slow. Each coordinator gives its answers in turn, and then none. Also returns who was asked.
    async fn look(answers: [Vec<tonic::Result<&str>>; 3]) -> (Option<usize>, Vec<usize>) {
        let (answers, asked) = (RefCell::new(answers.map(Vec::into_iter)), RefCell::new(Vec::new()));
        let ask = |place: usize, _| {
            asked.borrow_mut().push(place);
            let answer = answers.borrow_mut()[place].next();
            async move { if let Some(answer) = answer { answer.map(String::from) } else { pending().await } }
        };
        (find_replacement("a", &["a", "b", "c"], Duration::from_millis(1), ask).await, asked.take())
    }

    #[tokio::test]
    async fn a_slow_call_stays_unless_its_coordinator_is_mute_or_cut_off_and_another_leads() {
        for answer in [Ok(""), Ok("c"), Err(Status::unimplemented(""))] {
            assert_eq!(look([vec![answer], vec![Ok("")], vec![]]).await, (None, vec![0]));
        }
        let no_leader = || Err(Status::unavailable("there is no leader"));
        assert_eq!(look([vec![], vec![Ok("a"), no_leader(), Ok("c")], vec![]]).await.0, Some(2));
        assert_eq!(look([vec![no_leader()], vec![], vec![Ok("a"), Ok("")]]).await.0, Some(2));
        assert_eq!(look([vec![], vec![Ok("not in the config")], vec![]]).await.0, Some(1));
    }
}
