//! Runs jobs again under their own ids: a running job after its grace, and an ended job from its kept program.

use std::sync::Arc;

use super::bounds::{self, Addition};
use super::calls::{Answer, Reply, apply, show};
use super::jobs::{meant, part_size};
use super::update::{changed_request, rights_for};
use crate::access;
use crate::ledger::Ledger;
use crate::model::{
    Caller, Command, JobChange, JobUpdate, Lease, Leases, Outcome, Refusal, RefusalKind, Request, Requeue,
    RequeueOnly, Revival, Role, State, limits,
};
use crate::schedule::Planner;

pub(super) fn requeue(planner: &mut Planner, caller: &Caller, call: &Requeue, parts_done: usize) -> Answer {
    let (first, _) = meant(planner, caller, call.target)?;
    let ledger = planner.ledger().clone();
    let all = ledger.resolve(call.target, RefusalKind::NotFound)?;
    let known: Vec<_> =
        ledger.leases(all.first - 1, true).take_while(|lease| all.ids().contains(&lease.id)).collect();
    planner.spend(known.len() / 32);
    let is_done =
        |lease: &&Arc<Lease>| lease.job.as_ref().is_some_and(|job| job.change_key == Some(call.key));
    let is_meant = |lease: &&Arc<Lease>| match call.only {
        Some(RequeueOnly::Failed) => lease.outcome().is_some_and(Outcome::is_failure),
        Some(RequeueOnly::Running) => lease.is_running(),
        None => lease.is_running() || lease.outcome().is_some(),
    };
    let (done, rest): (Vec<_>, Vec<_>) = known.iter().copied().partition(is_done);
    let jobs: Vec<_> = rest.into_iter().filter(is_meant).collect();
    if done.is_empty() {
        check_target(&ledger, all, known[0], &jobs, call.only)?;
    }
    jobs.iter().try_for_each(|lease| check_job(&ledger, caller, lease))?;
    // The jobs that wait for an end must learn of that end first, which takes a batch or a few.
    if jobs.iter().any(|lease| lease.outcome().is_some() && ledger.has_dependents_to_update(lease)) {
        return Ok(Reply::Unfinished);
    }

    let (running, ended): (Vec<&Arc<Lease>>, Vec<_>) = jobs.iter().partition(|lease| lease.is_running());
    if let Some(lease) = running.first().filter(|_| call.change != JobChange::default()) {
        return Refusal::conflict(format!(
            "job {0} is running; change it with `gpulease update {0}`",
            lease.id
        ));
    }
    let throttle = call.change.throttle.unwrap_or_else(|| throttle_of(&ledger, known[0]));
    let begin_unix_ms = call.change.begin_unix_ms.flatten().filter(|&begin| begin > ledger.unix_ms());
    let groups = ended.chunk_by(|a, b| a.request == b.request);
    let admitted =
        groups.map(|group| Ok((group, admitted_request(planner, caller, group[0], &call.change)?)));
    let admitted = admitted.collect::<Result<Vec<_>, Refusal>>()?;
    if let Some((group, request)) = admitted.first() {
        check_bounds(&ledger, &rights_for(caller, group[0]), &ended, request)?;
    }
    let (mut left, by, key) = (part_size(parts_done), &caller.user, call.key);
    for lease in running.iter().take(left) {
        apply(planner, Command::Requeue { lease: lease.id, by: by.clone(), key })?;
        if call.is_held {
            apply(planner, Command::Pause { lease: lease.id, by: by.clone() })?;
        }
    }
    left = left.saturating_sub(running.len());
    for (group, request) in admitted {
        let jobs: Vec<_> = group.iter().take(left).map(|lease| lease.id).collect();
        left -= jobs.len();
        if !jobs.is_empty() {
            // The ledger goes through all of the owner's ended jobs.
            planner.spend(limits::ENDED_LEASES.per_user / 256);
            let update = JobUpdate { jobs, request, throttle, begin_unix_ms, key };
            apply(
                planner,
                Command::RequeueEnded(Box::new(Revival { update, by: by.clone(), is_held: call.is_held })),
            )?;
        }
    }
    // The owner has looked into the failures, so the program may try those places again.
    if let Some(program) = ended
        .first()
        .filter(|lease| !ledger.program_exclusions_of(lease).is_empty())
        .and_then(|lease| lease.program())
    {
        apply(planner, Command::ExcludeProgram { program, places: Vec::new() })?;
    }
    if jobs.len() > part_size(parts_done) {
        return Ok(Reply::Unfinished);
    }
    let requeued = done.iter().chain(&jobs).map(|lease| lease.id);
    let shown = show(planner, requeued.clone().min().unwrap_or(first))?;
    let Reply::Lease(first) = shown else { return Ok(shown) };
    Ok(Reply::Requeued { first, jobs: requeued.count() })
}

/// An update changes only the live jobs of an array, so its throttle is theirs, or else that of the last to end.
fn throttle_of(ledger: &Ledger, lease: &Lease) -> Option<u32> {
    let (array, _) = lease.job.as_ref()?.array?;
    let members =
        || ledger.leases(array.first - 1, true).take_while(|member| array.ids().contains(&member.id));
    let end_of =
        |member: &&Arc<Lease>| if let State::Ended { unix_ms, .. } = member.state { unix_ms } else { None };
    ledger.live_among(array).next().or_else(|| members().max_by_key(end_of))?.job.as_ref()?.spec.throttle
}

/// Refuses a call that would requeue nothing, or only some of what it means.
fn check_target(
    ledger: &Ledger,
    all: Leases,
    first: &Lease,
    jobs: &[&Arc<Lease>],
    only: Option<RequeueOnly>,
) -> Result<(), Refusal> {
    let (id, only_failed) = (all.first, only == Some(RequeueOnly::Failed));
    match (jobs.is_empty(), all.count) {
        _ if first.job.is_none() => {
            Refusal::conflict(format!("lease {id} is held by a client, and only a job can be requeued"))
        }
        _ if !ledger.knows_all_of(all) => Refusal::conflict(format!(
            "some jobs of array {id} ended too long ago to be remembered; \
             `gpulease requeue --array {id} --outcome failed` requeues the failed ones that are"
        )),
        (false, _) => Ok(()),
        (true, 1) if only_failed => Refusal::conflict(format!("job {id} has not failed")),
        (true, _) if only_failed => Refusal::conflict(format!("no job of array {id} has failed")),
        (true, 1) if only.is_some() => Refusal::conflict(format!("job {id} is not running")),
        (true, 1) if first.notice().is_some() => {
            Refusal::conflict(format!("job {id} is stopping; try again once it has stopped"))
        }
        (true, 1) => Refusal::conflict(format!("job {id} is in the queue already")),
        (true, _) => Refusal::conflict(format!("no job of array {id} is running or has ended")),
    }
}

fn check_job(ledger: &Ledger, caller: &Caller, lease: &Lease) -> Result<(), Refusal> {
    let (id, job) = (lease.id, lease.job.as_ref().expect("only jobs are requeued"));
    if job.spec.runs_once.is_some() {
        return Refusal::conflict(format!("job {id} was submitted with --no-requeue"));
    }
    let State::Ended { outcome, unix_ms, .. } = lease.state else {
        return match job.is_last_attempt {
            Some(_) => Refusal::conflict(format!(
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
        return Refusal::conflict(format!(
            "job {id} ran in the foreground; start it again with `gpulease run`"
        ));
    }
    if job.requeue_until_unix_ms.is_none() {
        let (outcome, kept) = (outcome.as_str(), ledger.policy().requeue_time(outcome));
        let advice = match job.array {
            Some((array, _)) if outcome == "succeeded" => {
                format!("submit it again, or use `gpulease requeue --failed {}`", array.first)
            }
            _ => "submit it again".into(),
        };
        return Refusal::conflict(format!(
            "job {id} can no longer be requeued: its command and environment are kept for at most {kept} \
             after it has ended as {outcome}; {advice}"
        ));
    }
    // The history tells a job's rows apart by the time of their ends.
    if unix_ms == Some(ledger.unix_ms()) {
        return Refusal::conflict(format!("job {id} has ended this very moment; try again"));
    }
    ledger.dependencies_to_requeue(lease, job).map(drop)
}

/// The job is admitted again, as if it were submitted now.
fn admitted_request(
    planner: &mut Planner,
    caller: &Caller,
    lease: &Lease,
    change: &JobChange,
) -> Result<Request, Refusal> {
    let mut request = changed_request(planner, caller, lease, change)?;
    let is_unprivileged = request.is_unprivileged;
    access::admit(planner.ledger(), &rights_for(caller, lease), &mut request)?;
    if caller.role == Role::Admin {
        request.is_unprivileged = is_unprivileged;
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
        listed_bytes: ended
            .iter()
            .map(|lease| lease.request.shape.listed_bytes().max(request.shape.listed_bytes()))
            .sum(),
        blobs: &ledger.blobs_for(&first.spec),
    };
    bounds::check(ledger, owner, &new)
}
