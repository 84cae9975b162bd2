//! Refusals and failures as gRPC statuses.

use std::error::Error;
use std::time::Duration;

use gpulease_core::grpc::REFUSAL_HEADER;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use crate::model::{Refusal, RefusalKind};
use crate::wire::api;

/// Is `none` on an UNAVAILABLE that is known to have changed nothing.
const EFFECT_HEADER: &str = "gpulease-effect";
/// In milliseconds. gRPC's own retries obey it too.
const RETRY_HEADER: &str = "grpc-retry-pushback-ms";

impl From<Refusal> for api::Refusal {
    fn from(refusal: Refusal) -> api::Refusal {
        api::Refusal { kind: refusal.kind.as_str().into(), message: refusal.message }
    }
}

impl From<api::Refusal> for Refusal {
    fn from(refusal: api::Refusal) -> Refusal {
        Refusal::new(RefusalKind::named(&refusal.kind), refusal.message)
    }
}

/// The refusal that `status` stands for, or `None` if another try may go better.
pub fn refusal_in(status: &Status) -> Option<Refusal> {
    // Like a call that needs a new format, a call of an unknown method works once the upgrade is complete.
    if status.code() == Code::Unimplemented && status.message().is_empty() {
        return Some(Refusal::new(
            RefusalKind::Conflict,
            "the coordinators are too old for this call; upgrade them",
        ));
    }
    let kind = match (status.metadata().get(REFUSAL_HEADER), status.code()) {
        (Some(name), _) => RefusalKind::named(name.to_str().unwrap_or_default()),
        // What gRPC itself says of an oversized message and of an unknown encoding.
        (None, Code::OutOfRange | Code::Unimplemented) => RefusalKind::Invalid,
        (None, _) => return None,
    };
    Some(Refusal::new(kind, status.message()))
}

/// A failure that is known to have changed nothing.
pub fn unavailable(message: impl Into<String>) -> Status {
    let mut status = Status::unavailable(message);
    status.metadata_mut().insert(EFFECT_HEADER, MetadataValue::from_static("none"));
    status
}

/// The same, for a call that another coordinator or a sooner try would not help.
pub fn come_back_after(wait: Duration, message: impl Into<String>) -> Status {
    let mut status = unavailable(message);
    status.metadata_mut().insert(RETRY_HEADER, (wait.as_millis() as u64).max(1).into());
    status
}

/// No longer says that nothing was changed.
pub fn in_doubt(mut status: Status) -> Status {
    status.metadata_mut().remove(EFFECT_HEADER);
    status
}

pub fn retry_after(status: &Status) -> Option<Duration> {
    status.metadata().get(RETRY_HEADER)?.to_str().ok()?.parse().ok().map(Duration::from_millis)
}

impl From<Status> for api::BundledAnswer {
    fn from(status: Status) -> api::BundledAnswer {
        let refusal = refusal_in(&status).map(api::Refusal::from);
        let unavailable = refusal.is_none().then(|| api::Unavailable {
            message: status.message().into(),
            may_have_taken_effect: !is_unapplied(&status),
            retry_after_ms: retry_after(&status).map(|wait| wait.as_millis() as u64),
        });
        api::BundledAnswer { lease: None, refusal, unavailable }
    }
}

/// As the call would have been answered by itself.
pub fn unbundled(answer: api::BundledAnswer) -> Result<Option<api::Lease>, Status> {
    match (answer.refusal, answer.unavailable) {
        (Some(refusal), _) => Err(Refusal::from(refusal).into()),
        (_, Some(it)) => Err(match (it.may_have_taken_effect, it.retry_after_ms) {
            (true, _) => Status::unavailable(it.message),
            (false, Some(ms)) => come_back_after(Duration::from_millis(ms), it.message),
            (false, None) => unavailable(it.message),
        }),
        (None, None) => Ok(answer.lease),
    }
}

/// Whether the failed call is known to have changed nothing.
pub fn is_unapplied(status: &Status) -> bool {
    status.metadata().contains_key(EFFECT_HEADER) || never_connected(status)
}

pub fn never_connected(error: &(dyn Error + 'static)) -> bool {
    causes(error).any(|error| error.is::<tonic::ConnectError>())
}

/// The innermost message, since the outer ones say only "transport error".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let root = causes(error).last().unwrap_or(error);
    root.downcast_ref::<Status>().map_or_else(|| root.to_string(), |status| status.message().into())
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
