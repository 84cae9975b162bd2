//! Changes what live jobs ask for, within what could have been asked for at their submission.

use std::sync::Arc;

use super::bounds::{self, Addition};
use super::calls::{Answer, Reply, apply, show};
use super::jobs::{meant, part_size};
use crate::access;
use crate::ledger::Ledger;
use crate::model::{
    Caller, Cause, Command, Job, JobChange, JobUpdate, Lease, Refusal, Request, Role, Span, TimeChange,
    Update,
};
use crate::schedule::Planner;

fn job_of(lease: &Lease) -> &Job {
    lease.job.as_ref().expect("only jobs are updated")
}

/// Whose rights bound a change to `lease`: an admin's own, and for anyone else those of the owner.
pub(super) fn rights_for(caller: &Caller, lease: &Lease) -> Caller {
    Caller::new(lease.user.clone(), if caller.role == Role::Admin { Role::Admin } else { Role::User })
}

pub(super) fn update(planner: &mut Planner, caller: &Caller, call: &Update, parts_done: usize) -> Answer {
    let Update { target, change, key } = call;
    let (first, mut live) = meant(planner, caller, *target)?;
    check_target(planner.ledger(), first, &live, change)?;
    let shown = live[0].id;
    live.retain(|lease| job_of(lease).change_key != Some(*key));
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
            key: *key,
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
    show(planner, shown)
}

/// Refuses a change that none of the `live` jobs could have.
fn check_target(ledger: &Ledger, first: u64, live: &[Arc<Lease>], change: &JobChange) -> Result<(), Refusal> {
    let Some(lease) = live.first() else {
        return Refusal::conflict(format!(
            "{} has ended; `gpulease requeue {first}` takes the same flags, and runs a job again with them",
            ledger.label(first)
        ));
    };
    let (id, shape) = (lease.id, &lease.request.shape);
    let is_for_queued = change.reshape(shape) != *shape || change.begin_unix_ms.flatten().is_some();
    match &lease.job {
        None => Refusal::conflict(format!("lease {id} is held by a client, and only a job can be updated")),
        Some(job) if change.throttle.is_some() && job.array.is_none() => {
            Refusal::conflict(format!("job {id} is not in an array, so it has no throttle"))
        }
        Some(job)
            if change.throttle.is_some()
                && ledger.live_among(job.array.expect("in one").0).nth(live.len()).is_some() =>
        {
            let array = job.array.expect("in one").0.first;
            Refusal::conflict(format!(
                "a throttle is that of a whole array; name array {array}, and not one of its jobs"
            ))
        }
        Some(_) if is_for_queued && !live.iter().any(|job| job.is_queued()) => Refusal::conflict(format!(
            "job {id} has started, and only a queued job's resources and begin time can change; \
             `gpulease pause {id}` lets it save and stop first"
        )),
        Some(_)
            if matches!(change.time, Some(TimeChange::Add(_)))
                && live.iter().all(|job| job.request.time_limit.is_none()) =>
        {
            Refusal::conflict(format!("job {id} has no time limit to add to"))
        }
        Some(_) => Ok(()),
    }
}

pub(super) fn changed_request(
    planner: &mut Planner,
    caller: &Caller,
    lease: &Lease,
    change: &JobChange,
) -> Result<Request, Refusal> {
    let mut request = change.applied_to(&lease.request, lease.held().is_none());
    request.shape.check_size()?;
    request.shape.check_nodes()?;
    access::admit_change(planner.ledger(), &rights_for(caller, lease), &lease.request, &mut request)?;
    if caller.role == Role::Admin && change.priority.is_some() {
        request.is_unprivileged = None;
    }
    if lease.held().is_some() && change.time.is_none() && request.time_limit != lease.request.time_limit {
        return Refusal::conflict(format!(
            "job {} has no time limit, and that queue needs one; give --time too",
            lease.id
        ));
    }
    if change.named_nodes.is_some() || change.excluded.is_some() {
        planner.check_node_names(&request)?;
    }
    if lease.is_queued() && (&request.shape, &request.queue) != (&lease.request.shape, &lease.request.queue) {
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
        Some(Cause::TimeLimit) => Refusal::conflict(format!(
            "job {id} has reached its time limit, and has had its signal; once it has ended, `gpulease requeue {id}` runs it again"
        )),
        None if grant.at + limit <= ledger.now() => Refusal::conflict(format!(
            "job {id} has run for {ran}, so a time limit of {limit} would stop it at once; `gpulease cancel {id}` does that"
        )),
        _ => Ok(()),
    }
}
