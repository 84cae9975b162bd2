//! Tries a call on one coordinator after another.

mod lookout;
mod patience;

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status};

use super::link::Link;
use super::{Client, Error, Result, clock};
use crate::config::{Trust, tls};
use crate::model::Time;
use crate::wire::{
    self, CA_HEADER, CA_REVISION_HEADER, GENERATION_HEADER, LEADER_HEADER, MEMBERS_HEADER, RECEIPT_HEADER,
};
pub(super) use lookout::Lookout;
use patience::Patience;

/// How long the first try may take.
const PATIENCE: Duration = Duration::from_secs(1);
/// A try is slow after this long, or after a tenth of its time if that is more. See [`lookout`].
const QUIET: Duration = Duration::from_millis(100);
/// A call ends after this long if no coordinator is trusted. It does not end at once, since daemons call again.
const UNKNOWN_CA_TIMEOUT: Duration = Duration::from_secs(1);
/// The agents of a fleet whose pace is this or less go straight to a leader that a follower names. In a larger fleet
/// they move over gradually, since a call that is passed on costs far less than a new connection.
const PACE_OF_MOVING_AT_ONCE: Duration = Duration::from_millis(500);
const MIN_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Change,
    Read,
    /// A read that the server may hold back for this long.
    Poll(Duration),
    /// A read that may take the whole timeout, and starts so many coordinators after the usual one.
    Slow(usize),
}

pub(super) struct Answered<T> {
    pub answer: T,
    /// When the try that was answered was sent.
    pub sent: Time,
}

impl Client {
    /// `rpc` must be harmless to repeat.
    pub(super) async fn call<M: Clone, T, F>(
        &self,
        kind: Kind,
        message: M,
        rpc: impl Fn(Arc<Link>, Request<M>) -> F,
    ) -> Result<Answered<T>>
    where
        F: Future<Output = tonic::Result<Response<T>>>,
    {
        let started = Instant::now();
        let held_back = if let Kind::Poll(wait) = kind { wait } else { Duration::ZERO };
        let deadline = started + self.timeout + held_back;
        let mut patience =
            Patience::new(PATIENCE.min(self.timeout / 3).max(self.least_patience), self.timeout);
        let (mut may_have_taken_effect, mut cause) = (false, None);
        let (mut waited, mut untrusted) = (self.timeout, BTreeSet::new());
        let mut at = self.shared.current.load(Relaxed);
        if let Kind::Slow(skipped) = kind {
            (patience.time, at) = (self.timeout, at + skipped);
        }
        for tries in 1.. {
            let endpoints = self.shared.endpoints.list();
            let link = &endpoints[at % endpoints.len()];
            let address = &link.address;
            let request = self.request(message.clone());
            let (sent, sent_at) = (clock::now(), Instant::now());
            let give_up = deadline.min(sent_at + patience.time + held_back);
            let quiet = QUIET.max(patience.time / 10).max(self.least_patience).max(link.lookout.usual_wait());
            // The other kinds are slow by nature, so their silence is no reason to ask.
            let is_prompt = matches!(kind, Kind::Change | Kind::Read);
            let mut is_replaced = false;
            let ended = 'ended: {
                let mut answer = pin!(rpc(link.clone(), request));
                if let Ok(ended) = timeout_at(give_up.min(sent_at + quiet), &mut answer).await {
                    break 'ended Some(ended);
                }
                tokio::select! {
                    biased;
                    ended = timeout_at(give_up, answer) => ended.ok(),
                    () = Box::pin(self.await_replacement(link, is_prompt.then_some(quiet))) => {
                        is_replaced = true;
                        None
                    }
                }
            };
            let status = match ended {
                Some(Ok(response)) => {
                    if is_prompt {
                        link.lookout.note_answer(sent_at.elapsed());
                    }
                    self.note_leader(address, response.metadata());
                    if matches!(kind, Kind::Change) {
                        self.shared.receipts.save_after_first_change();
                    }
                    return Ok(Answered { answer: response.into_inner(), sent });
                }
                Some(Err(status)) => status,
                None => Status::deadline_exceeded("timed out"),
            };
            if let Some(refusal) = wire::refusal_in(&status) {
                self.note_leader(address, status.metadata());
                return Err(refusal.into());
            }
            may_have_taken_effect |= matches!(kind, Kind::Change) && !wire::is_unapplied(&status);
            // What a coordinator said tells more than that another is down, or that time ran out.
            let is_telling =
                !wire::never_connected(&status) && status.code() != tonic::Code::DeadlineExceeded;
            if tls::is_unknown_ca(&status) && !self.shared.endpoints.reload_cas() {
                let advice = self.shared.endpoints.advice_on_unknown_ca();
                cause = Some(format!("{address} has a certificate from an unknown CA; {advice}"));
                untrusted.insert(address.clone());
                if untrusted.len() >= endpoints.len() && started.elapsed() >= UNKNOWN_CA_TIMEOUT {
                    waited = UNKNOWN_CA_TIMEOUT.min(waited);
                    break;
                }
            } else if is_telling || cause.is_none() {
                cause = Some(format!("{address}: {}", wire::root_cause(&status)));
            }
            patience.note_failure(&status, endpoints.len());
            let pause = wire::retry_after(&status).unwrap_or_else(|| {
                if is_replaced {
                    at = self.shared.current.load(Relaxed);
                    return Duration::ZERO;
                }
                let next = (at + 1) % endpoints.len();
                // Others need not wait on this one too, unless one of them has already found the leader.
                at = self
                    .shared
                    .current
                    .compare_exchange(at, next, Relaxed, Relaxed)
                    .map_or_else(|found| if tries == 1 { found } else { next }, |_| next);
                (started.elapsed() / 20).clamp(MIN_PAUSE, MAX_PAUSE)
            });
            let (staggered, known) =
                (self.stagger.mul_f64(fastrand::f64()), self.shared.current.load(Relaxed));
            sleep_until(deadline.min(Instant::now() + pause.min(self.timeout).max(staggered))).await;
            // Another call may have found the leader meanwhile.
            at = Some(self.shared.current.load(Relaxed))
                .filter(|&now| staggered > pause && now != known)
                .unwrap_or(at);
            if Instant::now() >= deadline {
                break;
            }
        }
        Err(Error::Unreachable {
            waited,
            met_unknown_ca: !untrusted.is_empty(),
            cause: cause.unwrap_or_default(),
            may_have_taken_effect,
        })
    }

    fn request<M>(&self, message: M) -> Request<M> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("authorization", self.shared.authorization.clone());
        request.metadata_mut().insert(CA_REVISION_HEADER, self.shared.endpoints.ca_revision().into());
        if let generation @ 1.. = self.shared.endpoints.generation() {
            request.metadata_mut().insert(GENERATION_HEADER, generation.into());
        }
        if let Some(receipt) = self.shared.receipts.latest() {
            request.metadata_mut().insert(RECEIPT_HEADER, receipt);
        }
        request
    }

    fn note_leader(&self, answered: &str, metadata: &MetadataMap) {
        metadata.get(RECEIPT_HEADER).into_iter().for_each(|receipt| self.shared.receipts.learn(receipt));
        let named = |header| metadata.get(header)?.to_str().ok();
        let generation = named(GENERATION_HEADER).and_then(|text| text.parse().ok()).unwrap_or(0);
        named(MEMBERS_HEADER)
            .into_iter()
            .for_each(|members| self.shared.endpoints.learn(members, generation));
        if let Some(trust) = named(CA_HEADER).and_then(Trust::from_header) {
            self.shared.endpoints.learn_cas(trust);
        }
        let endpoints = self.shared.endpoints.list();
        let place_of = |wanted: &str| endpoints.iter().position(|link| link.address == wanted);
        let leader = named(LEADER_HEADER).and_then(place_of);
        if leader.is_none() || self.least_patience.mul_f64(fastrand::f64()) <= PACE_OF_MOVING_AT_ONCE {
            self.shared.current.store(leader.or(place_of(answered)).unwrap_or(0), Relaxed);
        }
    }
}

/// Calls a method of the stub through [`Client::call`].
macro_rules! rpc {
    ($client:expr, $kind:expr, $method:ident, $message:expr) => {
        rpc!($client, $kind, crate::wire::api::broker_client::BrokerClient<_>, $method, $message)
    };
    ($client:expr, $kind:expr, $stub:ty, $method:ident, $message:expr) => {
        $client.call($kind, $message, |link, request| async move {
            <$stub>::new(link.channel.clone()).$method(request).await
        })
    };
}
pub(super) use rpc;
