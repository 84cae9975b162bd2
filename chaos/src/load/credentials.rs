//! Adds to each call its access token and the latest receipt, as the client libraries do. So a cluster that
//! takes an honest receipt for one from its future halts, and fails its run.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use anyhow::Result;
use tonic::body::Body;
use tonic::codegen::http::{HeaderMap, HeaderValue, Request, Response};
use tonic::codegen::{BoxFuture, Service};
use tonic::transport::{Channel, Error};

const HEADER: &str = "gpulease-receipt";

/// The latest that one client has had from any coordinator.
#[derive(Clone, Default)]
pub struct Receipt(Arc<Mutex<Option<HeaderValue>>>);

/// Receipts are ordered by their first three numbers.
fn place_of(receipt: &HeaderValue) -> Vec<u64> {
    receipt.to_str().unwrap_or_default().split('.').take(3).filter_map(|number| number.parse().ok()).collect()
}

/// The epoch of the leader that gave an answer, which is the second number of its receipt.
pub fn epoch_in(headers: &HeaderMap) -> Option<u64> {
    place_of(headers.get(HEADER)?).get(1).copied()
}

#[derive(Clone)]
pub struct Credentials {
    channel: Channel,
    bearer: HeaderValue,
    receipt: Receipt,
}

impl Credentials {
    pub fn new(channel: Channel, token: &str, receipt: &Receipt) -> Result<Credentials> {
        Ok(Credentials { channel, bearer: format!("Bearer {token}").parse()?, receipt: receipt.clone() })
    }
}

impl Service<Request<Body>> for Credentials {
    type Response = Response<Body>;
    type Error = Error;
    type Future = BoxFuture<Response<Body>, Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.channel.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let latest = self.receipt.0.clone();
        request.headers_mut().insert("authorization", self.bearer.clone());
        if let Some(receipt) = latest.lock().expect("nothing panics under it").clone() {
            request.headers_mut().insert(HEADER, receipt);
        }
        let answering = self.channel.call(request);
        Box::pin(async move {
            let response = answering.await?;
            let (given, mut latest) =
                (response.headers().get(HEADER), latest.lock().expect("nothing panics under it"));
            if given.map(place_of) > latest.as_ref().map(place_of) {
                *latest = given.cloned();
            }
            Ok(response)
        })
    }
}
