//! The connection to one coordinator. Acquires, renewals and releases that are made at the same moment
//! share one gRPC call, since that costs both ends more than the lease does.

use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;
use tonic::{Request, Response, Result, Status};

use super::retry::Lookout;
use crate::model::limits;
use crate::wire::api::broker_client::BrokerClient;
use crate::wire::api::bundled_call::Call;
use crate::wire::{self, api};

/// A larger call goes alone, so that a full bundle fits in a message.
const CALL_BYTES: usize = limits::MESSAGE_BYTES / limits::REQUESTS_PER_CALL / 2;

type Answer = Result<Response<Option<api::Lease>>>;

/// With `None`, the call is to go alone.
type Waiting = (Call, oneshot::Sender<Option<Answer>>);

pub(super) struct Link {
    pub address: String,
    pub channel: Channel,
    pub lookout: Lookout,
    /// Renewals are apart, so that they never wait for the answer to a request.
    waiting: [Mutex<Vec<Waiting>>; 2],
    /// The channel's. A caller's own might end before a flush, which would leave all later calls waiting.
    runtime: Handle,
}

impl Link {
    pub fn new(address: &str, channel: Channel) -> Arc<Link> {
        Arc::new(Link {
            address: address.into(),
            channel,
            lookout: Lookout::default(),
            waiting: Default::default(),
            runtime: Handle::current(),
        })
    }

    fn waiting(&self, is_renewal: bool) -> MutexGuard<'_, Vec<Waiting>> {
        self.waiting[usize::from(is_renewal)].lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub async fn send(self: Arc<Link>, request: Request<Call>) -> Answer {
        if request.get_ref().encoded_len() <= CALL_BYTES {
            let (is_renewal, (ticket, answer)) =
                (matches!(request.get_ref(), Call::Renew(_)), oneshot::channel());
            {
                let mut waiting = self.waiting(is_renewal);
                if waiting.is_empty() {
                    self.runtime.spawn(self.clone().flush(is_renewal, request.metadata().clone()));
                }
                waiting.push((request.get_ref().clone(), ticket));
            }
            if let Some(answer) = answer.await.map_err(|_| Status::unavailable("the call was dropped"))? {
                return answer;
            }
        }
        Box::pin(self.send_alone(request)).await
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

    /// Waits for no timer, only for the tasks that are ready to run.
    async fn flush(self: Arc<Link>, is_renewal: bool, metadata: MetadataMap) {
        tokio::task::yield_now().await;
        let mut all = std::mem::take(&mut *self.waiting(is_renewal));
        all.retain(|(_, ticket)| !ticket.is_closed());
        let mut all = all.into_iter().peekable();
        let bundles = std::iter::from_fn(|| {
            all.peek()?;
            Some(all.by_ref().take(limits::REQUESTS_PER_CALL).collect())
        });
        let sending: Vec<_> = bundles.map(|bundle| self.send_together(bundle, metadata.clone())).collect();
        join_all(sending).await;
    }

    async fn send_together(&self, bundle: Vec<Waiting>, metadata: MetadataMap) {
        let (calls, mut tickets): (Vec<_>, Vec<_>) =
            bundle.into_iter().map(|(call, ticket)| (api::BundledCall { call: Some(call) }, ticket)).unzip();
        if calls.len() == 1 {
            return tickets.into_iter().for_each(|ticket| drop(ticket.send(None)));
        }
        let request = Request::from_parts(metadata, Default::default(), api::BundleRequest { calls });
        let (mut stub, mut gone) = (BrokerClient::new(self.channel.clone()), 0);
        let all_gone = async {
            while let Some(ticket) = tickets.get_mut(gone) {
                ticket.closed().await;
                gone += 1;
            }
        };
        let response = tokio::select! {
            response = Box::pin(stub.bundle(request)) => response,
            () = all_gone => return,
        };
        match response.map(Response::into_parts) {
            Ok((metadata, response, _)) => {
                for (ticket, answer) in tickets.into_iter().zip(response.answers) {
                    let answer = wire::unbundled(answer);
                    let answer =
                        answer.map(|it| Response::from_parts(metadata.clone(), it, Default::default()));
                    let _gone = ticket.send(Some(answer));
                }
            }
            Err(status) => {
                tickets.into_iter().for_each(|ticket| drop(ticket.send(Some(Err(status.clone())))))
            }
        }
    }
}
