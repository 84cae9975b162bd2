//! Admits, pauses and cancels jobs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::acquire::{admit, once};
use super::bounds::{self, Addition};
use super::calls::{Answer, Reply, apply, show};
use crate::access;
use crate::model::{
    Caller, Command, Condition, Dependency, GpuNeed, JobAsk, Lease, LeaseId, Leases, OnLost, Pause, Policy,
    Refusal, RefusalKind, Submission, Target, count, limits,
};
use crate::schedule::Planner;

/// A call changes so many jobs of an array in one batch, and the rest in later ones.
const JOBS_PER_PART: usize = 1_024;

/// The most jobs that a call changes in its next part. The part after the last that an array can need
/// takes all that are left, so that a pause and a resume cannot undo each other's parts for ever.
pub(super) fn part_size(parts_done: usize) -> usize {
    if parts_done * JOBS_PER_PART < limits::ARRAY_JOBS { JOBS_PER_PART } else { usize::MAX }
}

/// Applies the last part of `commands`, and says whether that was all. An array is stopped from its
/// end, or else the room of its running jobs would start the next ones.
fn stop_part(planner: &mut Planner, mut commands: Vec<Command>, parts_done: usize) -> Result<bool, Refusal> {
    let part = commands.split_off(commands.len().saturating_sub(part_size(parts_done)));
    part.into_iter().try_for_each(|command| apply(planner, command))?;
    Ok(commands.is_empty())
}

pub(super) fn submit(planner: &mut Planner, caller: &Caller, job: JobAsk) -> Answer {
    let JobAsk { mut ask, mut spec, mut blobs, indexes, after, is_held, begin_unix_ms } = job;
    // Until every member knows of freezing, waiting is what neither runs a job twice nor loses its work.
    if spec.on_lost == OnLost::Freeze && planner.ledger().format() < 6 {
        spec.on_lost = OnLost::Wait;
    }
    spec.directory.take_if(|_| planner.ledger().format() < crate::model::CHARGES_FORMAT);
    once(planner, caller, ask.key, |planner| {
        let ledger = planner.ledger();
        let after = after.iter().map(|&(condition, target)| {
            let on = match condition {
                // The ledger finds the jobs that it means.
                Condition::Singleton => Leases::one(0),
                _ => ledger.resolve(target, RefusalKind::NotFound)?,
            };
            Ok(Dependency { on, condition })
        });
        let mut after = after.collect::<Result<Vec<_>, Refusal>>()?;
        let mut seen = BTreeSet::new();
        after.retain(|&dependency| seen.insert(dependency));
        check_spares(planner.ledger().policy(), spec.spares.unwrap_or(0), ask.request.shape.nodes)?;
        admit(planner, caller, &mut ask)?;
        let jobs = indexes.len().max(1);
        let new = Addition {
            leases: jobs,
            is_for_client: false,
            queued: Some(&ask.request),
            is_throttled: spec.throttle.is_some() && !indexes.is_empty(),
            dependencies: jobs * after.len(),
            listed_bytes: jobs * ask.request.shape.listed_bytes(),
            blobs: &blobs,
        };
        bounds::check(planner.ledger(), caller, &new)?;
        blobs.retain(|blob| planner.ledger().blob(&blob.id).is_none());

        let first = planner.ledger().last_lease_id() + 1;
        let (user, request, key) = (caller.user.clone(), ask.request, ask.key);
        let begin_unix_ms = begin_unix_ms.filter(|&begin| begin > planner.ledger().unix_ms());
        let is_held = is_held.then_some(true);
        let new = Submission { user, request, key, spec, blobs, indexes, after, is_held, begin_unix_ms };
        apply(planner, Command::SubmitJobs(Box::new(new)))?;
        planner.advance(first);
        Ok(first)
    })
}

fn check_spares(policy: &Policy, spares: u32, nodes: u32) -> Result<(), Refusal> {
    let most = policy.recovery().most_spares(nodes);
    let message = || {
        let nodes = count(nodes, "node");
        format!("--spares {spares} is more than the {most} that recovery.max_spares allows a job on {nodes}")
    };
    if spares <= most { Ok(()) } else { Err(Refusal::new(RefusalKind::Forbidden, message())) }
}

/// The first lease of `target` that is still known, and those that are live.
pub(super) fn meant(
    planner: &mut Planner,
    caller: &Caller,
    target: Target,
) -> Result<(LeaseId, Vec<Arc<Lease>>), Refusal> {
    let ledger = planner.ledger();
    let leases = ledger.resolve(target, RefusalKind::NotFound)?;
    let known = ledger.leases(leases.first - 1, true).next().ok_or(Refusal::no_such_lease(target.id))?;
    if !access::oversees(ledger.rules(), caller, known) {
        access::check_owner(caller, known)?;
    }
    let (known, live) = (known.id, ledger.live_among(leases).cloned().collect::<Vec<_>>());
    // Reading an array is work even if none of its jobs is changed.
    planner.spend(live.len() / 32);
    Ok((known, live))
}

/// The live jobs of `target` that are not being ended.
fn pausable(planner: &mut Planner, caller: &Caller, target: Target) -> Result<Vec<Arc<Lease>>, Refusal> {
    let (id, mut live) = meant(planner, caller, target)?;
    let problem = match live.first() {
        Some(lease) if lease.job.is_none() => "is held by a client, and only a job can be paused or resumed",
        Some(_) => "is being ended",
        None => "has ended",
    };
    live.retain(|lease| lease.job.as_ref().is_some_and(|job| job.pending_termination.is_none()));
    if live.is_empty() {
        Err(Refusal::new(RefusalKind::Conflict, format!("{} {problem}", planner.ledger().label(id))))
    } else {
        Ok(live)
    }
}

fn pause_of(lease: &Lease) -> Option<&Pause> {
    lease.job.as_ref()?.pause.as_ref()
}

pub(super) fn pause(planner: &mut Planner, caller: &Caller, target: Target, parts_done: usize) -> Answer {
    let jobs = pausable(planner, caller, target)?;
    // An admin's pause replaces one that the owner could end.
    let is_news = |lease: &&Arc<Lease>| match pause_of(lease) {
        Some(Pause::By(user)) if *user != lease.user => false,
        Some(_) => caller.user != lease.user,
        None => true,
    };
    let pause = |lease: &Arc<Lease>| Command::Pause { lease: lease.id, by: caller.user.clone() };
    if !stop_part(planner, jobs.iter().filter(is_news).map(pause).collect(), parts_done)? {
        return Ok(Reply::Unfinished);
    }
    show(planner, jobs[0].id)
}

pub(super) fn resume(
    planner: &mut Planner,
    caller: &Caller,
    target: Target,
    gpus: Option<GpuNeed>,
    parts_done: usize,
) -> Answer {
    let jobs = pausable(planner, caller, target)?;
    let paused: Vec<_> = jobs.iter().filter(|lease| pause_of(lease).is_some()).collect();
    // A retry finds the job resumed already, and asking for what it was to ask for.
    if paused.is_empty() && gpus.is_some_and(|gpus| jobs.iter().all(|it| it.request.shape.gpus != gpus)) {
        return Refusal::conflict(format!(
            "job {0} is not paused; `gpulease pause {0}` comes first",
            jobs[0].id
        ));
    }
    for lease in &paused {
        match pause_of(lease) {
            Some(Pause::By(admin))
                if *admin != lease.user && !access::oversees(planner.ledger().rules(), caller, lease) =>
            {
                let message =
                    format!("job {} was paused by {admin}, so only an admin may resume it", lease.id);
                return Err(Refusal::new(RefusalKind::Forbidden, message));
            }
            _ if gpus.is_some() && !lease.is_paused() => {
                return Refusal::conflict(format!(
                    "job {} is still stopping; try again once it is paused",
                    lease.id
                ));
            }
            _ => {}
        }
    }
    if let Some((lease, gpus)) = paused.first().zip(gpus) {
        let mut request = (*lease.request).clone();
        request.shape.gpus = gpus;
        request.shape.check_size()?;
        planner.check_possible(&lease.user, &request)?;
        if lease.user == caller.user {
            bounds::check(
                planner.ledger(),
                caller,
                &Addition { queued: Some(&request), ..Addition::default() },
            )?;
        }
    }
    for lease in paused.iter().take(part_size(parts_done)) {
        apply(planner, Command::Resume { lease: lease.id, gpus })?;
    }
    if paused.len() > part_size(parts_done) {
        return Ok(Reply::Unfinished);
    }
    show(planner, paused.first().filter(|_| parts_done == 0).map_or(jobs[0].id, |lease| lease.id))
}

/// Running leases get notice, or with `skips_grace` are killed, and the rest end at once.
pub(super) fn cancel(
    planner: &mut Planner,
    caller: &Caller,
    target: Target,
    skips_grace: bool,
    parts_done: usize,
) -> Answer {
    // A lease that is forgotten has ended, perhaps by an earlier try of this very call.
    if planner
        .ledger()
        .resolve(target, RefusalKind::Lost)
        .is_err_and(|refusal| refusal.kind == RefusalKind::Lost)
    {
        return Ok(Reply::Done);
    }
    let (shown, live) = meant(planner, caller, target)?;
    if skips_grace && live.iter().any(|lease| lease.job.is_none() && lease.held().is_some()) {
        let message = format!(
            "lease {shown} is held by a client, whose processes cannot be killed from here; if its work has \
             stopped, `gpulease release --force {shown}` ends it at once"
        );
        return Err(Refusal::new(RefusalKind::Conflict, message));
    }
    let commands = live.iter().filter_map(|lease| Command::to_cancel(lease, &caller.user, skips_grace));
    if !stop_part(planner, commands.collect(), parts_done)? {
        return Ok(Reply::Unfinished);
    }
    // Ending a large array can make the ledger forget its first job.
    show(planner, shown).or(Ok(Reply::Done))
}

pub(super) fn forbid_restart(planner: &mut Planner, caller: &Caller, id: LeaseId, attempt: u32) -> Answer {
    let lease = planner.ledger().find(id, RefusalKind::NotFound)?;
    access::check_owner(caller, lease)?;
    let may_restart = lease.job.as_ref().is_some_and(|job| job.is_last_attempt.is_none());
    if may_restart && lease.held().is_some_and(|grant| grant.attempt == attempt) {
        apply(planner, Command::ForbidRestart(id))?;
    }
    show(planner, id)
}
