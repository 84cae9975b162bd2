//! A stream of bundles to one coordinator. A gRPC call costs both ends more than a lease does, so one call
//! stays open, and the acquires, renewals and releases of each moment go as one message in it.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use futures_util::stream;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tonic::codegen::http::HeaderMap;
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;
use tonic::{Request, Response, Result, Status};

use crate::model::limits;
use crate::wire::api::broker_client::BrokerClient;
use crate::wire::api::bundled_call::Call;
use crate::wire::{self, LEADER_HEADER, api};

pub(super) type Answer = Result<Response<Option<api::Lease>>>;
type Ticket = oneshot::Sender<Answer>;

/// When this is dropped, the calls that were made still get their answers, and then the stream ends.
pub(super) struct BundleStream(Arc<Calls>);

#[derive(Default)]
struct Calls(Mutex<State>);

#[derive(Default)]
struct State {
    unsent: VecDeque<(Call, Ticket)>,
    /// Those of the latest call.
    headers: MetadataMap,
    /// By the number of their bundle.
    unanswered: BTreeMap<u64, Vec<Ticket>>,
    sent: u64,
    /// Wakes the task that sends.
    sender: Option<Waker>,
    is_closed: bool,
}

impl BundleStream {
    /// `first` is queued before the stream can fail, so it is told why if the stream does.
    pub fn open(
        channel: Channel,
        runtime: &Handle,
        first: Request<Call>,
    ) -> (Self, oneshot::Receiver<Answer>) {
        let (calls, headers) = (Arc::<Calls>::default(), first.metadata().clone());
        let answer = calls.lock().queue(first);
        let own = calls.clone();
        runtime.spawn(async move {
            let Err(status) = own.exchange(channel, headers).await;
            own.fail(&status);
        });
        (BundleStream(calls), answer)
    }

    /// Gives the request back if the stream has ended or is stuck.
    pub fn send(&self, request: Request<Call>) -> Result<oneshot::Receiver<Answer>, Box<Request<Call>>> {
        let mut state = self.0.lock();
        // A follower may be passing the stream on to a leader that is gone.
        let is_stuck = state.unanswered.values().next().is_some_and(|all| all.iter().all(Ticket::is_closed));
        if state.is_closed || is_stuck { Err(request.into()) } else { Ok(state.queue(request)) }
    }
}

impl Drop for BundleStream {
    fn drop(&mut self) {
        self.0.lock().close();
    }
}

impl State {
    fn queue(&mut self, request: Request<Call>) -> oneshot::Receiver<Answer> {
        let ((headers, _, call), (ticket, answer)) = (request.into_parts(), oneshot::channel());
        self.headers = headers;
        self.unsent.push_back((call, ticket));
        self.wake_sender();
        answer
    }

    fn close(&mut self) {
        self.is_closed = true;
        self.wake_sender();
    }

    fn wake_sender(&mut self) {
        self.sender.take().into_iter().for_each(Waker::wake);
    }

    fn take_tickets(&mut self, number: u64) -> Vec<Ticket> {
        if self.unanswered.len() >= limits::OPEN_BUNDLES {
            self.wake_sender();
        }
        self.unanswered.remove(&number).unwrap_or_default()
    }

    fn poll_bundle(&mut self, cx: &Context<'_>) -> Poll<Option<api::StreamedBundle>> {
        self.sender = Some(cx.waker().clone());
        // Here the calls still gather into larger bundles, as they would not in the coordinator's buffer.
        if self.unanswered.len() >= limits::OPEN_BUNDLES {
            return Poll::Pending;
        }
        let wanted = std::iter::from_fn(|| self.unsent.pop_front()).filter(|(_, ticket)| !ticket.is_closed());
        let (calls, tickets): (Vec<_>, Vec<_>) = wanted
            .take(limits::REQUESTS_PER_CALL)
            .map(|(call, ticket)| (api::BundledCall { call: Some(call) }, ticket))
            .unzip();
        if calls.is_empty() {
            return if self.is_closed { Poll::Ready(None) } else { Poll::Pending };
        }
        self.sent += 1;
        self.unanswered.insert(self.sent, tickets);
        let headers = wire::headers_to(self.headers.as_ref());
        Poll::Ready(Some(api::StreamedBundle { number: self.sent, calls, headers }))
    }
}

impl Calls {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    async fn exchange(self: &Arc<Calls>, channel: Channel, headers: MetadataMap) -> Result<Infallible> {
        let calls = self.clone();
        let bundles = stream::poll_fn(move |cx| calls.lock().poll_bundle(cx));
        let request = Request::from_parts(headers, Default::default(), bundles);
        let (opened, mut answers, _) = BrokerClient::new(channel).stream_bundles(request).await?.into_parts();
        let leader = opened.into_headers().remove(LEADER_HEADER);
        while let Some(answered) = answers.message().await? {
            let mut headers = wire::headers_from(answered.headers);
            leader.iter().for_each(|leader| drop(headers.insert(LEADER_HEADER, leader.clone())));
            let tickets = self.lock().take_tickets(answered.number);
            for (ticket, answer) in tickets.into_iter().zip(answered.answers) {
                let _given_up = ticket.send(with_headers(wire::unbundled(answer), headers.clone()));
            }
        }
        Err(Status::unavailable("the leader changed during the call"))
    }

    fn fail(&self, status: &Status) {
        let mut state = self.lock();
        state.close();
        let (unanswered, unsent) = (std::mem::take(&mut state.unanswered), std::mem::take(&mut state.unsent));
        for ticket in unanswered.into_values().flatten().chain(unsent.into_iter().map(|(_, ticket)| ticket)) {
            let _given_up = ticket.send(Err(status.clone()));
        }
    }
}

fn with_headers(answer: Result<Option<api::Lease>>, mut headers: HeaderMap) -> Answer {
    match answer {
        Ok(lease) => Ok(Response::from_parts(MetadataMap::from_headers(headers), lease, Default::default())),
        Err(mut status) => {
            headers.extend(std::mem::take(status.metadata_mut()).into_headers());
            *status.metadata_mut() = MetadataMap::from_headers(headers);
            Err(status)
        }
    }
}
