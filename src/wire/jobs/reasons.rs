//! Why a job waits, stops or ended, as one word for programs. `Job.reason_code` in job.proto lists the words.

use crate::model::{Cause, Condition, Dependency, EndingKind, Job, Killed, Lease, Pause, UserName};
use crate::wire::api;

fn of_cause(cause: &Cause) -> (&'static str, Option<&UserName>) {
    match cause {
        Cause::CancelledBy(user) | Cause::KilledBy(user) => ("cancelled", Some(user)),
        Cause::PausedBy(user) => ("paused", Some(user)),
        Cause::RequeuedBy(user) => ("requeued", Some(user)),
        Cause::ClaimOf(_) | Cause::RightOf(..) | Cause::RightOfJob(..) | Cause::Reserved(_) => {
            ("preempted", None)
        }
        Cause::TimeLimit => ("time_limit", None),
        Cause::Abandoned => ("abandoned", None),
        Cause::FailedOn(_) => ("failed", None),
        Cause::Hung(_) => ("hung", None),
        Cause::Unmet(_) => ("dependency_unmet", None),
        Cause::Fault(_) => ("fault", None),
        Cause::Maintenance(_) => ("maintenance", None),
    }
}

/// The word, and the user whose doing it is. `obstacle` is the scheduler's word for a job that waits for resources.
pub(super) fn reason_of<'a>(
    lease: &'a Lease,
    job: &'a Job,
    obstacle: Option<&'static str>,
) -> Option<(&'static str, Option<&'a UserName>)> {
    let last = job.past.last().filter(|_| lease.outcome().is_some());
    // Where one node has failed, its ending says more than the notice that the others got.
    let is_telling = |cause: &&Cause| last.is_none() || !matches!(cause, Cause::FailedOn(_));
    let notice = lease.notice().map(|notice| &notice.cause).or(last.and_then(|last| last.cause.as_ref()));
    if let Some(cause) = job.pending_termination.as_ref().or(notice).filter(is_telling) {
        return Some(of_cause(cause));
    }
    let word = match (last.map(|last| &last.ending), &job.pause) {
        (Some(ending), _) => match (ending.kind, ending.killed) {
            (EndingKind::Succeeded, _) => return None,
            (EndingKind::NotStarted, _) => "not_started",
            (EndingKind::Lost, _) => "node_lost",
            (EndingKind::OverLease, _) => "over_lease",
            (EndingKind::Failed, Some(Killed::OutOfMemory)) => "out_of_memory",
            (EndingKind::Failed, _) => "failed",
        },
        _ if !lease.is_queued() => return None,
        (_, Some(Pause::By(user))) => return Some(("paused", Some(user))),
        (_, Some(Pause::OverLease)) => "over_lease",
        (_, Some(Pause::InDoubt)) => "in_doubt",
        _ if lease.kept().is_some() => "replacement",
        _ if job.begin_unix_ms.is_some() => "begin_time",
        _ if !job.awaits.is_empty() => "dependency",
        _ => obstacle.unwrap_or("resources"),
    };
    Some((word, None))
}

pub(super) fn dependency_to(dependency: &Dependency) -> api::Dependency {
    let condition = match dependency.condition {
        Condition::Ok | Condition::SameIndex => "ok",
        Condition::Any => "any",
        Condition::NotOk => "notok",
        Condition::Started => "start",
        Condition::Singleton => "singleton",
    };
    api::Dependency {
        condition: condition.into(),
        id: dependency.on.first,
        with_array: dependency.on.count > 1,
        delay_ms: 0,
    }
}
