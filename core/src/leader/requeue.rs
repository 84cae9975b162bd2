//! Runs jobs again under their own ids: a running job after its grace, and an ended job from its kept program.

use std::sync::Arc;

use super::bounds::{self, Addition};
use super::calls::{Answer, Reply, apply, show};
use super::jobs::{meant, part_size};
use super::update::rights_for;
use crate::access;
use crate::ledger::Ledger;
use crate::model::{
    Caller, Command, Lease, Leases, Outcome, Refusal, RefusalKind, Request, Requeue, Role, State, limits,
};
use crate::schedule::Planner;

fn conflict<T>(message: String) -> Result<T, Refusal> {
    Err(Refusal::new(RefusalKind::Conflict, message))
}

fn has_failed(lease: &Lease) -> bool {
    lease.outcome().is_some_and(|outcome| !outcome.is_ok() && outcome != Outcome::Cancelled)
}

pub(super) fn requeue(planner: &mut Planner, caller: &Caller, call: Requeue, parts_done: usize) -> Answer {
    let (first, _) = meant(planner, caller, call.target)?;
    let ledger = planner.ledger().clone();
    let all = ledger.resolve(call.target, RefusalKind::NotFound)?;
    let known: Vec<_> =
        ledger.leases(all.first - 1, true).take_while(|lease| all.ids().contains(&lease.id)).collect();
    planner.spend(known.len() / 32);
    let is_done =
        |lease: &&Arc<Lease>| lease.job.as_ref().is_some_and(|job| job.requeue_key == Some(call.key));
    let is_meant = |lease: &&Arc<Lease>| match call.only_failed {
        true => has_failed(lease),
        false => lease.is_running() || lease.outcome().is_some(),
    };
    let (done, rest): (Vec<_>, Vec<_>) = known.iter().copied().partition(is_done);
    let jobs: Vec<_> = rest.into_iter().filter(is_meant).collect();
    if done.is_empty() {
        check_target(&ledger, all, known[0], &jobs, call.only_failed)?;
    }
    jobs.iter().try_for_each(|lease| check_job(&ledger, caller, lease))?;
    // The jobs that wait for an end must learn of that end first, which takes a batch or a few.
    if jobs.iter().any(|lease| lease.outcome().is_some() && ledger.has_dependents_to_update(lease)) {
        return Ok(Reply::Unfinished);
    }

    let (running, ended): (Vec<&Arc<Lease>>, Vec<_>) = jobs.iter().partition(|lease| lease.is_running());
    let groups = ended.chunk_by(|a, b| a.request == b.request);
    let admitted = groups.map(|group| Ok((group, admitted_request(planner, caller, group[0])?)));
    let admitted = admitted.collect::<Result<Vec<_>, Refusal>>()?;
    if let Some((group, request)) = admitted.first() {
        check_bounds(&ledger, &rights_for(caller, group[0]), &ended, request)?;
    }
    let (mut left, by, key) = (part_size(parts_done), &caller.user, call.key);
    for lease in running.iter().take(left) {
        apply(planner, Command::Requeue { lease: lease.id, by: by.clone(), key })?;
    }
    left = left.saturating_sub(running.len());
    for (group, request) in admitted {
        let jobs: Vec<_> = group.iter().take(left).map(|lease| lease.id).collect();
        left -= jobs.len();
        if !jobs.is_empty() {
            // The ledger goes through all of the owner's ended jobs.
            planner.spend(limits::ENDED_LEASES.per_user / 256);
            apply(planner, Command::RequeueEnded { jobs, request: Box::new(request), by: by.clone(), key })?;
        }
    }
    if jobs.len() > part_size(parts_done) {
        return Ok(Reply::Unfinished);
    }
    let requeued = done.iter().chain(&jobs).map(|lease| lease.id);
    let shown = show(planner, requeued.clone().min().unwrap_or(first))?;
    let Reply::Lease(first) = shown else { return Ok(shown) };
    Ok(Reply::Requeued { first, jobs: requeued.count() })
}

/// Refuses a call that would requeue nothing, or only some of what it means.
fn check_target(
    ledger: &Ledger,
    all: Leases,
    first: &Lease,
    jobs: &[&Arc<Lease>],
    only_failed: bool,
) -> Result<(), Refusal> {
    let id = all.first;
    match (jobs.is_empty(), all.count) {
        _ if first.job.is_none() => {
            conflict(format!("lease {id} is held by a client, and only a job can be requeued"))
        }
        _ if !ledger.knows_all_of(all) => conflict(format!(
            "some jobs of array {id} ended too long ago to be remembered; \
             `gpulease requeue --array {id} --outcome failed` requeues the failed ones that are"
        )),
        (false, _) => Ok(()),
        (true, 1) if only_failed => conflict(format!("job {id} has not failed")),
        (true, _) if only_failed => conflict(format!("no job of array {id} has failed")),
        (true, 1) if first.notice().is_some() => {
            conflict(format!("job {id} is stopping; try again once it has stopped"))
        }
        (true, 1) => conflict(format!("job {id} is in the queue already")),
        (true, _) => conflict(format!("no job of array {id} is running or has ended")),
    }
}

fn check_job(ledger: &Ledger, caller: &Caller, lease: &Lease) -> Result<(), Refusal> {
    let (id, job) = (lease.id, lease.job.as_ref().expect("only jobs are requeued"));
    if job.spec.runs_once.is_some() {
        return conflict(format!("job {id} was submitted with --no-requeue"));
    }
    let State::Ended { outcome, unix_ms, .. } = lease.state else {
        return match job.is_last_attempt {
            Some(_) => conflict(format!(
                "job {id} cannot start again, since its output has gone to a pipe or a file"
            )),
            None => Ok(()),
        };
    };
    // A queue's admin may stop other users' work, but not run their commands again.
    access::check_owner(caller, lease)?;
    ledger.check_enabled(&lease.user)?;
    if job.spec.is_by_admin && !access::may_run_as_root(caller) {
        return Err(Refusal::new(
            RefusalKind::Forbidden,
            format!("job {id} is an admin's, so only an admin may requeue it"),
        ));
    }
    if job.spec.is_attached {
        return conflict(format!("job {id} ran in the foreground; start it again with `gpulease run`"));
    }
    if job.requeue_until_unix_ms.is_none() {
        let (outcome, kept) = (outcome.as_str(), ledger.policy().requeue_time(outcome));
        let advice = match job.array {
            Some((array, _)) if outcome == "succeeded" => {
                format!("submit it again, or use `gpulease requeue --failed {}`", array.first)
            }
            _ => "submit it again".into(),
        };
        return conflict(format!(
            "job {id} can no longer be requeued: its command and environment are kept for at most {kept} \
             after it has ended as {outcome}; {advice}"
        ));
    }
    // The history tells a job's rows apart by the time of their ends.
    if unix_ms == Some(ledger.unix_ms()) {
        return conflict(format!("job {id} has ended this very moment; try again"));
    }
    ledger.dependencies_to_requeue(lease, job).map(drop)
}

/// The job is admitted again, under today's policy.
fn admitted_request(planner: &mut Planner, caller: &Caller, lease: &Lease) -> Result<Request, Refusal> {
    let mut request = Request::clone(&lease.request);
    access::admit(planner.ledger(), &rights_for(caller, lease), &mut request)?;
    if caller.role == Role::Admin {
        request.is_unprivileged = lease.request.is_unprivileged;
    }
    planner.spend(1);
    planner.check_possible(&lease.user, &request).map(|()| request)
}

fn check_bounds(
    ledger: &Ledger,
    owner: &Caller,
    ended: &[&Arc<Lease>],
    request: &Request,
) -> Result<(), Refusal> {
    let jobs = || ended.iter().filter_map(|lease| lease.job.as_deref());
    let Some(first) = jobs().next() else { return Ok(()) };
    let new = Addition {
        leases: ended.len(),
        is_for_client: false,
        queued: Some(request),
        is_throttled: first.throttle().is_some(),
        dependencies: jobs().map(|job| job.awaits.len()).sum(),
        listed_bytes: ended.iter().map(|lease| lease.request.shape.listed_bytes()).sum(),
        blobs: &ledger.blobs_for(&first.spec),
    };
    bounds::check(ledger, owner, &new)
}
