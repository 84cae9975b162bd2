//! Changes what live jobs ask for, within what could have been asked for at their submission.

use std::sync::Arc;

use super::bounds::{self, Addition};
use super::calls::{Answer, Reply, apply, show};
use super::jobs::{meant, part_size};
use crate::access;
use crate::ledger::Ledger;
use crate::model::{
    Caller, Cause, Command, Job, JobChange, JobUpdate, Lease, Refusal, RefusalKind, Request, Role, Span,
    Target,
};
use crate::schedule::Planner;

fn conflict<T>(message: String) -> Result<T, Refusal> {
    Err(Refusal::new(RefusalKind::Conflict, message))
}

fn job_of(lease: &Lease) -> &Job {
    lease.job.as_ref().expect("only jobs are updated")
}

/// Whose rights bound a change to `lease`: an admin's own, and for anyone else those of the owner.
pub(super) fn rights_for(caller: &Caller, lease: &Lease) -> Caller {
    Caller::new(lease.user.clone(), if caller.role == Role::Admin { Role::Admin } else { Role::User })
}

pub(super) fn update(
    planner: &mut Planner,
    caller: &Caller,
    target: Target,
    change: &JobChange,
    parts_done: usize,
) -> Answer {
    let (first, live) = meant(planner, caller, target)?;
    check_target(planner.ledger(), first, &live, change)?;
    // The members of an array mostly share one request, which is then checked once.
    let is_alike = |a: &Arc<Lease>, b: &Arc<Lease>| {
        let outline = |job: &Lease| (job.is_queued(), job_of(job).spec.throttle, job_of(job).begin_unix_ms);
        outline(a) == outline(b) && a.request == b.request
    };
    let (mut updates, mut listed_bytes) = (Vec::new(), 0);
    for jobs in live.chunk_by(is_alike) {
        let (lease, job) = (&jobs[0], job_of(&jobs[0]));
        let request = changed_request(planner, caller, lease, change)?;
        let throttle = change.throttle.unwrap_or(job.spec.throttle);
        let begin = change.begin_unix_ms.filter(|_| lease.is_queued());
        let begin = begin.map(|begin| begin.filter(|&unix_ms| unix_ms > planner.ledger().unix_ms()));
        let begin_unix_ms = begin.unwrap_or(job.begin_unix_ms);
        if (&request, throttle, begin_unix_ms) == (&lease.request, job.spec.throttle, job.begin_unix_ms) {
            continue;
        }
        jobs.iter().try_for_each(|job| check_time(planner.ledger(), job, request.time_limit))?;
        listed_bytes +=
            jobs.len() * request.shape.listed_bytes().saturating_sub(lease.request.shape.listed_bytes());
        let new = Addition {
            queued: Some(&request).filter(|_| lease.is_queued()),
            is_throttled: throttle.is_some() && job.spec.throttle.is_none(),
            listed_bytes,
            ..Addition::default()
        };
        bounds::check(planner.ledger(), &rights_for(caller, lease), &new)?;
        updates.push(JobUpdate {
            jobs: jobs.iter().map(|job| job.id).collect(),
            request,
            throttle,
            begin_unix_ms,
        });
    }
    planner.check_holders(&updates)?;

    let mut left = part_size(parts_done);
    for mut update in updates {
        let is_last = update.jobs.len() > left;
        update.jobs.truncate(left);
        left -= update.jobs.len();
        if !update.jobs.is_empty() {
            apply(planner, Command::UpdateJobs(Box::new(update)))?;
        }
        if is_last {
            return Ok(Reply::Unfinished);
        }
    }
    show(planner, live[0].id)
}

/// Refuses a change that none of the `live` jobs could have.
fn check_target(ledger: &Ledger, first: u64, live: &[Arc<Lease>], change: &JobChange) -> Result<(), Refusal> {
    let Some(lease) = live.first() else {
        return conflict(format!("{} has ended, so it cannot be updated", ledger.label(first)));
    };
    let (id, shape) = (lease.id, &lease.request.shape);
    let is_for_queued = change.reshape(shape) != *shape || change.begin_unix_ms.flatten().is_some();
    match &lease.job {
        None => conflict(format!("lease {id} is held by a client, and only a job can be updated")),
        Some(job) if change.throttle.is_some() && job.array.is_none() => {
            conflict(format!("job {id} is not in an array, so it has no throttle"))
        }
        Some(job)
            if change.throttle.is_some()
                && ledger.live_among(job.array.expect("in one").0).nth(live.len()).is_some() =>
        {
            let array = job.array.expect("in one").0.first;
            conflict(format!(
                "a throttle is that of a whole array; name array {array}, and not one of its jobs"
            ))
        }
        Some(_) if is_for_queued && !live.iter().any(|job| job.is_queued()) => conflict(format!(
            "job {id} has started, and only a queued job's resources and begin time can change; \
             `gpulease pause {id}` lets it save and stop first"
        )),
        Some(_) => Ok(()),
    }
}

fn changed_request(
    planner: &mut Planner,
    caller: &Caller,
    lease: &Lease,
    change: &JobChange,
) -> Result<Request, Refusal> {
    let mut request = change.applied_to(&lease.request, lease.is_queued());
    let is_admins_priority = caller.role == Role::Admin && change.priority.is_some();
    // A name gives no advantage, so it may change even if the policy has since become stricter.
    if !is_admins_priority
        && (Request { name: lease.request.name.clone(), ..request.clone() }) == *lease.request
    {
        return Ok(request);
    }
    request.shape.check_size()?;
    request.shape.check_nodes()?;
    access::admit(planner.ledger(), &rights_for(caller, lease), &mut request)?;
    // Only a priority that the admin has set counts against other users.
    if caller.role == Role::Admin && !is_admins_priority {
        request.is_unprivileged = lease.request.is_unprivileged;
    }
    if change.named_nodes.is_some() || change.excluded.is_some() {
        planner.check_node_names(&request)?;
    }
    if lease.is_queued() {
        planner.spend(1);
        planner.check_possible(&lease.user, &request)?;
    }
    Ok(request)
}

/// A mistyped limit must not stop a job, and no limit takes back a notice.
fn check_time(ledger: &Ledger, job: &Lease, limit: Option<Span>) -> Result<(), Refusal> {
    let Some((grant, limit)) = job.held().zip(limit).filter(|_| limit != job.request.time_limit) else {
        return Ok(());
    };
    let (id, ran) = (job.id, Span::secs((ledger.now() - grant.at).0 / Span::secs(1).0));
    match job.notice().map(|notice| &notice.cause) {
        Some(Cause::TimeLimit) => conflict(format!(
            "job {id} has reached its time limit, and has had its signal; once it has ended, `gpulease requeue {id}` runs it again"
        )),
        None if grant.at + limit <= ledger.now() => conflict(format!(
            "job {id} has run for {ran}, so a time limit of {limit} would stop it at once; `gpulease cancel {id}` does that"
        )),
        _ => Ok(()),
    }
}
