//! What the services share in making their answers.

use tonic::{Response, Result, Status};

use crate::model::Refusal;

pub(super) fn wrong_answer() -> Status {
    Status::internal("the leader gave the wrong kind of answer")
}

pub(super) fn respond<T>(shaped: Option<T>) -> Result<Response<T>> {
    shaped.map(Response::new).ok_or_else(wrong_answer)
}

/// For work that grows with the policy or the fleet, and would hold up the heartbeats.
pub(super) async fn aside<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T> {
    Ok(tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| Status::unavailable("the coordinator is stopping"))??)
}
