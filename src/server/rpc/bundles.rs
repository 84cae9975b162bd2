//! The calls that clients make by the thousand: acquire, renew and release, alone, in a bundle or in a stream of bundles.

use std::future::ready;
use std::task::Poll;

use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use prost::Message;
use tokio::sync::mpsc;
use tonic::codegen::http::header::AUTHORIZATION;
use tonic::codegen::http::{HeaderMap, HeaderValue};
use tonic::{Code, Request, Result, Status, Streaming};

use crate::leader::{Call, Reply};
use crate::metrics::METRICS;
use crate::model::{Caller, Invalid, limits};
use crate::server::access::auth::bearer_in;
use crate::server::access::rules::{Load, Needs};
use crate::server::forward::count_answer;
use crate::server::tasks::rotation::ca_revision_in;
use crate::server::{Coordinator, Route};
use crate::wire::api::bundled_call::Call as Bundled;
use crate::wire::{self, api, within};

const BUNDLE_PATH: &str = "/gpulease.v1.Broker/Bundle";

pub(crate) type AnswerStream = BoxStream<'static, Result<api::StreamedAnswers>>;

pub(crate) fn renewed(reply: Reply, reader: &Caller) -> Option<api::Lease> {
    if let Reply::Lease(view) = reply { Some(wire::renewed_to(view, reader)) } else { None }
}

fn check_size(calls: &[api::BundledCall]) -> Result<usize, Invalid> {
    within("the number of calls", calls.len(), 1, limits::REQUESTS_PER_CALL)
}

/// In the metrics, a bundle of one call counts as that call.
fn method_of(calls: &[api::BundledCall]) -> &'static str {
    match calls {
        [api::BundledCall { call: Some(Bundled::Acquire(_)) }] => "Acquire",
        [api::BundledCall { call: Some(Bundled::Renew(_)) }] => "Renew",
        [api::BundledCall { call: Some(Bundled::Release(_)) }] => "Release",
        _ => "Bundle",
    }
}

impl Coordinator {
    pub(crate) async fn answer_one(&self, caller: Caller, call: &Bundled) -> Result<Option<api::Lease>> {
        let call = match *call {
            Bundled::Acquire(ref call) => Call::Acquire(wire::ask_from(&caller.user, call)?),
            Bundled::Renew(api::RenewRequest { id, token }) => Call::Renew { lease: id, token },
            Bundled::Release(api::ReleaseRequest { id, token, force }) => {
                return self.steer(caller, Call::Release { lease: id, token, force }).await;
            }
        };
        self.change(caller.clone(), call).await.map(|reply| renewed(reply, &caller))
    }

    pub(crate) async fn answer_all(
        &self,
        caller: &Caller,
        calls: &[api::BundledCall],
    ) -> Result<Vec<api::BundledAnswer>> {
        check_size(calls)?;
        let _timer = METRICS.calls.with_label_values(&[method_of(calls)]).start_timer();
        let answer = async |call: &api::BundledCall| {
            let call =
                call.call.as_ref().ok_or_else(|| Invalid::new("call", "is no acquire, renew or release"))?;
            self.pace(caller, if let Bundled::Renew(_) = call { Load::Renewal } else { Load::Light }).await?;
            self.answer_one(caller.clone(), call).await
        };
        let (answering, mut bytes): (Vec<_>, _) = (calls.iter().map(answer).collect(), 0);
        let answers = join_all(answering).await.into_iter().map(|mut answer| {
            // One lease can span thousands of GPUs. Making its call again gets it its answer.
            if bytes > limits::PAGE_BYTES && matches!(answer, Ok(Some(_))) {
                answer = Err(Status::unavailable("the answers do not fit in one message"));
            }
            count_answer(answer.as_ref().map_or_else(Status::code, |_| Code::Ok));
            answer.map_or_else(Into::into, |lease| {
                bytes += lease.as_ref().map_or(0, Message::encoded_len);
                api::BundledAnswer { lease, ..Default::default() }
            })
        });
        Ok(answers.collect())
    }

    /// When this coordinator stops leading, the stream ends after the answers to the bundles that it has read.
    pub(crate) fn answer_stream(&self, call: Request<Streaming<api::StreamedBundle>>) -> AnswerStream {
        let (own, mut route) = (self.clone(), self.route.clone());
        let token = call.metadata().as_ref().get(AUTHORIZATION).cloned();
        let deposed = async move { route.wait_for(|route| *route != Route::Here).map(drop).await };
        // A bad message ends the stream in the same way, and its error comes last.
        let (fault, mut faults) = mpsc::unbounded_channel();
        let checked = move |bundle: Result<api::StreamedBundle>| {
            let bundle = bundle.and_then(|bundle| Ok(check_size(&bundle.calls).map(|_| bundle)?));
            ready(bundle.map_err(|status| fault.send(status)).ok())
        };
        let bundles = call.into_inner().take_until(deposed).scan(checked, |checked, bundle| checked(bundle));
        let answering = bundles.map(move |bundle| own.clone().answer_streamed(token.clone(), bundle));
        let fault = stream::poll_fn(move |_| Poll::Ready(faults.try_recv().ok().map(Err)));
        answering.buffer_unordered(limits::OPEN_BUNDLES).map(Ok).chain(fault).boxed()
    }

    async fn answer_streamed(
        self,
        token: Option<HeaderValue>,
        api::StreamedBundle { number, calls, headers }: api::StreamedBundle,
    ) -> api::StreamedAnswers {
        let mut shown = wire::headers_from(headers);
        shown.extend(token.map(|token| (AUTHORIZATION, token)));
        let answers = async {
            self.check_call(BUNDLE_PATH, &shown, (Needs::User, Load::Bundle)).await?;
            self.answer_all(&self.holder_of(&bearer_in(&shown)?).await?, &calls).await
        };
        let answers = answers.await.unwrap_or_else(|status| {
            count_answer(status.code());
            vec![status.into(); calls.len()]
        });
        let mut told = HeaderMap::new();
        self.add_position(&mut told);
        self.add_news(ca_revision_in(&shown), &mut told);
        api::StreamedAnswers { number, answers, headers: wire::headers_to(&told) }
    }
}
