//! Lets any coordinator be asked: a follower passes each call on to the leader as it is. There it
//! is let in by its rule, and counted.

use std::convert::Infallible;
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::Body as _;
use tokio::sync::OwnedSemaphorePermit;
use tonic::body::Body;
use tonic::codegen::http::{HeaderMap, HeaderValue, Request, Response};
use tonic::server::NamedService;
use tonic::{Code, Status};
use tower_service::Service;

use super::access::rules::{self, Load, Needs};
use super::tasks::rotation::ca_revision_in;
use super::{Coordinator, Route};
use crate::metrics::METRICS;
use crate::model::{Caller, Role};
use crate::raft::Lane;
use crate::wire::{
    CA_HEADER, GENERATION_HEADER, LEADER_HEADER, MEMBERS_HEADER, RECEIPT_HEADER, never_connected, root_cause,
    unavailable,
};

/// Marks a call that has been passed on once, so that two followers never pass it back and forth.
const FORWARDED: &str = "gpulease-forwarded";
/// How long a call waits for an election to end.
const ELECTION_WAIT: Duration = Duration::from_millis(250);
const NO_LEADER: &str = "there is no leader: a majority of the coordinators must be up and in touch";
/// Each coordinator answers these for itself.
const NEVER_PASSED_ON: [&str; 2] = ["/Status", "/FindLeader"];

#[derive(Clone)]
pub struct Forward<S> {
    coordinator: Coordinator,
    local: S,
}

type Answering = BoxFuture<'static, Result<Response<Body>, Infallible>>;

/// A service that tonic has generated.
pub trait Local:
    Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future = Answering>
    + Clone
    + Send
    + Sync
    + 'static
{
}

impl<S> Local for S where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future = Answering>
        + Clone
        + Send
        + Sync
        + 'static
{
}

impl<S: NamedService> NamedService for Forward<S> {
    const NAME: &'static str = S::NAME;
}

impl<S: Local> Service<Request<Body>> for Forward<S> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Answering;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let own = &self.coordinator;
        own.connections.claim(request.extensions(), || own.known_caller(request.headers()));
        let ca_revision = ca_revision_in(request.headers());
        let is_local = *self.coordinator.route.borrow() == Route::Here
            || NEVER_PASSED_ON.iter().any(|method| request.uri().path().ends_with(method));
        let answering = match is_local {
            true => self.clone().answer(request).map(Ok).boxed(),
            false => {
                self.clone().route(request).map(|routed| Ok(routed.unwrap_or_else(Status::into_http))).boxed()
            }
        };
        let coordinator = self.coordinator.clone();
        let with_news = move |mut response: Response<Body>| {
            coordinator.add_news(ca_revision, response.headers_mut());
            response
        };
        answering.map_ok(with_news).boxed()
    }
}

fn until(end: BoxFuture<'static, ()>, body: Body) -> Body {
    // An answer that is all in its headers must stay so.
    if body.is_end_stream() {
        body
    } else {
        Body::new(StreamBody::new(BodyStream::new(body).take_until(end)))
    }
}

pub(super) fn count_answer(code: Code) {
    let result = match code {
        Code::Ok => "ok",
        Code::Unauthenticated | Code::PermissionDenied => "denied",
        Code::Unavailable => "unavailable",
        _ => "refused",
    };
    METRICS.answers.with_label_values(&[result]).inc();
}

impl Coordinator {
    /// The result is the call's turn among its user's heavy calls, if it is one.
    pub(super) async fn check_call(
        &self,
        path: &str,
        headers: &HeaderMap,
        rule: (Needs, Load),
    ) -> tonic::Result<Option<OwnedSemaphorePermit>> {
        self.check_receipt(headers).await?;
        let turn = self.admit(path, headers, rule).await?;
        self.check_halt(path)?;
        Ok(turn)
    }

    /// Tells the caller how far the ledger has come.
    pub(super) fn add_position(&self, headers: &mut HeaderMap) {
        if let generation @ 1.. = self.generation() {
            headers.insert(GENERATION_HEADER, generation.into());
        }
        if let Some(receipt) = self.receipt() {
            headers.insert(RECEIPT_HEADER, receipt);
        }
    }

    /// Tells the caller of the members, and of CAs later than `ca_revision`. What the leader has told is newer, and stays.
    pub(super) fn add_news(&self, ca_revision: Option<u64>, headers: &mut HeaderMap) {
        if let Some(members) = self.members.borrow().clone() {
            headers.entry(MEMBERS_HEADER).or_insert(members);
        }
        let trust = &self.keys.borrow().trust;
        if ca_revision.is_some_and(|known| known < trust.revision())
            && let Ok(cas) = HeaderValue::from_str(&trust.to_header())
        {
            headers.entry(CA_HEADER).or_insert(cas);
        }
    }

    /// Empty if this coordinator leads. Waits a moment for a leader whose address is not `except`.
    pub(super) async fn leaders_address(&self, except: &str) -> tonic::Result<String> {
        let address_of = |route: Route| match route {
            Route::Here => self.member.has_quorum().then(String::new),
            Route::Leader(id) => self.member.peers.address(id),
            Route::Unknown => None,
        };
        let is_news =
            |route: &Route| *route == Route::Here || address_of(*route).is_some_and(|it| it != except);
        let mut routes = self.route.clone();
        let _no_news = tokio::time::timeout(ELECTION_WAIT, routes.wait_for(is_news).map(drop)).await;
        let route = *routes.borrow();
        address_of(route).ok_or_else(|| unavailable(NO_LEADER))
    }
}

impl<S: Local> Forward<S> {
    pub(super) fn new(coordinator: &Coordinator, local: S) -> Forward<S> {
        Forward { coordinator: coordinator.clone(), local }
    }

    async fn answer(mut self, request: Request<Body>) -> Response<Body> {
        let (path, started) = (request.uri().path(), Instant::now());
        let Some(rule) = rules::of(path) else { return Status::unimplemented("").into_http() };
        let is_timed_here = !matches!(rule.1, Load::Waiting | Load::Probe | Load::Bundle);
        let method = path.rsplit('/').next().filter(|_| is_timed_here);
        let timing = method.map(|method| METRICS.calls.with_label_values(&[method]));
        let Ok(mut response) = match self.coordinator.check_call(path, request.headers(), rule).await {
            Ok(_turn) => self.local.call(request).await,
            Err(status) => Ok(status.into_http()),
        };
        timing.iter().for_each(|timing| timing.observe(started.elapsed().as_secs_f64()));
        let code =
            response.headers().get("grpc-status").map_or(Code::Ok, |it| Code::from_bytes(it.as_bytes()));
        // The calls in a bundle are counted one by one.
        if (rule.1, code) != (Load::Bundle, Code::Ok) {
            count_answer(code);
        }
        self.coordinator.add_position(response.headers_mut());
        response
    }

    async fn route(self, request: Request<Body>) -> tonic::Result<Response<Body>> {
        if let Some(divergence) = self.coordinator.member.divergence() {
            return Err(unavailable(divergence));
        }
        let mut routes = self.coordinator.route.clone();
        let known = routes.wait_for(|route| *route != Route::Unknown).map(|route| route.map(|route| *route));
        match tokio::time::timeout(ELECTION_WAIT, known).await {
            Ok(Ok(Route::Here)) => Ok(self.answer(request).await),
            Ok(Ok(Route::Leader(id))) if !request.headers().contains_key(FORWARDED) => {
                let stays_open = request.uri().path().ends_with("/StreamBundles");
                // A leader that is cut off would keep the caller waiting for nothing.
                let mut changed = async move { drop(routes.changed().await) }.boxed();
                let response = tokio::select! {
                    response = self.pass_on(request, id) => response?,
                    () = &mut changed => return Err(Status::unavailable("the leader changed during the call")),
                };
                Ok(if stays_open { response.map(|body| until(changed, body)) } else { response })
            }
            Ok(Ok(Route::Leader(_))) => Err(unavailable("the leader has changed")),
            _ => Err(unavailable(NO_LEADER)),
        }
    }

    async fn pass_on(&self, mut request: Request<Body>, leader: u64) -> tonic::Result<Response<Body>> {
        let peers = &self.coordinator.member.peers;
        // A user who fills a connection's calls or its window, as by not reading a stream, stalls only their own.
        let channel = match self.coordinator.known_caller(request.headers()) {
            Some(Caller { role: Role::Admin | Role::Agent, .. }) | None => peers.channel(leader, Lane::Users),
            Some(caller) => peers.channel_of_user(leader, &caller.user),
        };
        let Some((address, mut channel)) = peers.address(leader).zip(channel) else {
            return Err(unavailable(format!(
                "the address of the leader, coordinator {leader}, is not known yet"
            )));
        };
        let failed = |error: tonic::transport::Error| {
            let message = format!("the leader, coordinator {leader}, did not answer: {}", root_cause(&error));
            if never_connected(&error) { unavailable(message) } else { Status::unavailable(message) }
        };
        request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1"));
        poll_fn(|cx| channel.poll_ready(cx)).await.map_err(failed)?;
        let mut response = channel.call(request).await.map_err(failed)?;
        if let Ok(address) = HeaderValue::from_str(&address) {
            response.headers_mut().insert(LEADER_HEADER, address);
        }
        Ok(response)
    }
}
