//! What a policy allows each user, and how much history it keeps. One that sets nothing of either is
//! absent, so that the policy stays within the base format.

use crate::model::{Allowance, Invalid, Retention, Span, limits};
use crate::wire::{api, within};

pub(super) fn allowance_from(sent: Option<api::Allowance>) -> Result<Option<Allowance>, Invalid> {
    let Some(sent) = sent.filter(|sent| *sent != api::Allowance::default()) else { return Ok(None) };
    let read = |field, value: Option<u32>, least| {
        value.map(|it| within(field, it, least, limits::ALLOWANCE)).transpose()
    };
    Ok(Some(Allowance {
        queued: read("max_queued", sent.max_queued, 0)?,
        calls: read("max_calls", sent.max_calls, 1)?,
        watchers: read("max_watchers", sent.max_watchers, 0)?,
        leases: read("max_leases", sent.max_leases, 0)?,
        distinct_requests: read("max_distinct_requests", sent.max_distinct_requests, 1)?,
        submitted_mib: read("max_submitted_mib", sent.max_submitted_mib, 1)?,
    }))
}

pub(super) fn allowance_to(it: Allowance) -> api::Allowance {
    api::Allowance {
        max_queued: it.queued,
        max_calls: it.calls,
        max_watchers: it.watchers,
        max_leases: it.leases,
        max_distinct_requests: it.distinct_requests,
        max_submitted_mib: it.submitted_mib,
    }
}

pub(super) fn retention_from(sent: Option<api::Retention>) -> Result<Option<Retention>, Invalid> {
    let Some(sent) = sent.filter(|sent| *sent != api::Retention::default()) else { return Ok(None) };
    let span = |field, ms: Option<u64>| {
        ms.map(|ms| within(field, Span::millis(ms), Span::secs(1), limits::MOST_KEPT)).transpose()
    };
    let max_jobs = sent.max_jobs.map(|most| within("history.max_jobs", most, 0, limits::MOST_HISTORY_JOBS));
    Ok(Some(Retention {
        keep: span("history.keep", sent.keep_ms)?,
        max_jobs: max_jobs.transpose()?,
        keep_audit: span("history.keep_audit", sent.keep_audit_ms)?,
        requeue_for: sent
            .requeue_for_ms
            .map(|ms| within("history.requeue_for", Span::millis(ms), Span(0), limits::MAX_TERM))
            .transpose()?,
    }))
}

pub(super) fn retention_to(it: Retention) -> api::Retention {
    let (keep_ms, keep_audit_ms) = (it.keep.map(Span::as_millis), it.keep_audit.map(Span::as_millis));
    api::Retention {
        keep_ms,
        max_jobs: it.max_jobs,
        keep_audit_ms,
        requeue_for_ms: it.requeue_for.map(Span::as_millis),
    }
}
