//! Admits and cancels jobs.

use super::acquire::{admit, once};
use super::calls::{Answer, Reply, apply, check_access, show};
use crate::model::{Caller, Command, Dependency, JobAsk, Refusal, RefusalKind, Submission, Target, limits};
use crate::schedule::Planner;

pub(super) fn submit(planner: &mut Planner, caller: &Caller, job: JobAsk) -> Answer {
    let JobAsk { mut ask, spec, mut blobs, indexes, after } = job;
    once(planner, ask.key, |planner| {
        let ledger = planner.ledger();
        let after = after.iter().map(|&(condition, target)| {
            Ok(Dependency { on: ledger.resolve(target, RefusalKind::NotFound)?, condition })
        });
        let after = after.collect::<Result<_, Refusal>>()?;
        blobs.retain(|blob| ledger.blob(&blob.id).is_none());
        if ledger.blob_bytes() + blobs.iter().map(|blob| blob.bytes.len()).sum::<usize>() > limits::BLOB_BYTES
        {
            let what = "MiB of commands, scripts and environments in live jobs";
            return Err(Refusal::full(RefusalKind::NoRoom, what, limits::BLOB_BYTES >> 20));
        }
        admit(planner, caller, &mut ask, indexes.len().max(1))?;

        let first = planner.ledger().last_lease_id() + 1;
        let (user, request, key) = (caller.user.clone(), ask.request, ask.key);
        let new = Submission { user, request, key, spec, blobs, indexes, after };
        apply(planner, Command::SubmitJobs(Box::new(new)))?;
        planner.advance(first);
        Ok(first)
    })
}

/// Running leases get notice, and the rest end at once.
pub(super) fn cancel(planner: &mut Planner, caller: &Caller, target: Target) -> Answer {
    let ledger = planner.ledger();
    let leases = ledger.resolve(target, RefusalKind::NotFound)?;
    let known = ledger.leases(leases.first - 1, true).next().ok_or(Refusal::no_such_lease(target.id))?;
    check_access(known, caller, None)?;
    let shown = known.id;
    let commands = ledger.live_among(leases).filter_map(|lease| {
        let cancel = Command::Cancel { lease: lease.id, by: caller.user.clone() };
        match &lease.job {
            Some(job) => job.doom.is_none().then_some(cancel),
            None if lease.is_queued() => Some(Command::Release(lease.id)),
            None => lease.is_running().then_some(cancel),
        }
    });
    for command in commands.collect::<Vec<_>>() {
        apply(planner, command)?;
    }
    // Ending a large array can make the ledger forget its first job.
    show(planner, shown).or(Ok(Reply::Done))
}
