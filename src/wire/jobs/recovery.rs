//! What a job asks for in order to outlive hangs and faults, and what it shows of them.

use crate::model::{Invalid, Span, Stall, limits};
use crate::wire::{api, within};

pub(super) fn stall_from(sent: &api::Stall) -> Result<Stall, Invalid> {
    let span = |field, ms: Option<u64>| {
        ms.map(|ms| within(field, Span::millis(ms), limits::LEAST_STALL, limits::MAX_TERM)).transpose()
    };
    Ok(Stall { limit: span("stall", sent.limit_ms)?, start: span("stall-start", sent.start_ms)? })
}

pub(super) fn spares_from(call: &api::SubmitJobRequest, nodes: u32) -> Result<Option<u32>, Invalid> {
    let problem = match within("spares", call.spares, 0, limits::SPARES)? {
        0 => return Ok(None),
        _ if nodes < 2 => "is for a job on several nodes; a job that loses its only node is requeued",
        _ if call.no_requeue => "cannot go with no-requeue, since a job starts again to use a spare",
        spares => return Ok(Some(spares)),
    };
    Err(Invalid::new("spares", problem))
}
