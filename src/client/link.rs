//! The connection to one coordinator.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use super::bundles::{Answer, BundleStream};
use super::retry::Lookout;
use crate::model::limits;
use crate::wire::api::broker_client::BrokerClient;
use crate::wire::api::bundled_call::Call;
use crate::wire::unavailable;

/// A larger call goes alone, so that a full bundle fits in a message.
const CALL_BYTES: usize = limits::MESSAGE_BYTES / limits::REQUESTS_PER_CALL / 2;
/// Calls go alone for this long after a stream was refused.
const REFUSAL_HOLDS: Duration = Duration::from_secs(60);

pub(super) struct Link {
    pub address: String,
    pub channel: Channel,
    pub lookout: Lookout,
    /// Renewals have a stream of their own, so that they never wait behind requests.
    streams: [Mutex<Option<BundleStream>>; 2],
    /// When the leader last refused a stream of bundles, as one that has yet to be upgraded does.
    stream_refused_at: Mutex<Option<Instant>>,
    /// The channel's. A caller's own might end before a stream does, which would leave all later calls waiting.
    runtime: Handle,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

impl Link {
    pub fn new(address: &str, channel: Channel) -> Arc<Link> {
        Arc::new(Link {
            address: address.into(),
            channel,
            lookout: Lookout::default(),
            streams: Default::default(),
            stream_refused_at: Mutex::default(),
            runtime: Handle::current(),
        })
    }

    pub async fn send(self: Arc<Link>, request: Request<Call>) -> Answer {
        let is_refused = lock(&self.stream_refused_at).is_some_and(|at| at.elapsed() < REFUSAL_HOLDS);
        if is_refused || request.get_ref().encoded_len() > CALL_BYTES {
            return Box::pin(self.send_alone(request)).await;
        }
        match self.stream(request).await.map_err(|_| Status::unavailable("the call was dropped"))? {
            Err(status) if status.code() == Code::Unimplemented => {
                *lock(&self.stream_refused_at) = Some(Instant::now());
                Err(unavailable("the leader takes no stream of bundles"))
            }
            answer => answer,
        }
    }

    fn stream(&self, request: Request<Call>) -> oneshot::Receiver<Answer> {
        let is_renewal = matches!(request.get_ref(), Call::Renew(_));
        let mut open = lock(&self.streams[usize::from(is_renewal)]);
        let request = match open.as_ref() {
            Some(stream) => match stream.send(request) {
                Ok(answer) => return answer,
                Err(request) => *request,
            },
            None => request,
        };
        let (stream, answer) = BundleStream::open(self.channel.clone(), &self.runtime, request);
        *open = Some(stream);
        answer
    }

    async fn send_alone(&self, request: Request<Call>) -> Answer {
        let ((metadata, more, call), mut stub) =
            (request.into_parts(), BrokerClient::new(self.channel.clone()));
        Ok(match call {
            Call::Acquire(call) => stub.acquire(Request::from_parts(metadata, more, call)).await?.map(Some),
            Call::Renew(call) => stub.renew(Request::from_parts(metadata, more, call)).await?.map(Some),
            Call::Release(call) => {
                stub.release(Request::from_parts(metadata, more, call)).await?.map(|it| it.lease)
            }
        })
    }
}
