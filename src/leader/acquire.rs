//! Admits a request, once: a retry gets the first answer.

use super::calls::{Answer, apply, show};
use crate::ledger::Remembered;
use crate::model::{Ask, Caller, Command, LeaseId, Refusal, RefusalKind, RequestKey, Slice, limits};
use crate::schedule::Planner;

pub(super) fn acquire(planner: &mut Planner, caller: &Caller, ask: Ask) -> Answer {
    once(planner, ask.key, |planner| {
        let slices = admit(planner, caller, &ask, 1)?;
        apply(planner, Command::Submit { user: caller.user.clone(), request: ask.request, key: ask.key })?;
        let lease = planner.ledger().last_lease_id();
        match slices {
            Some(slices) => drop(planner.decide(Command::grant(lease, slices))),
            None => planner.advance(lease),
        }
        Ok(lease)
    })
}

/// Runs `submit` unless `key` has an answer already, and remembers a refusal too.
pub(super) fn once(
    planner: &mut Planner,
    key: Option<RequestKey>,
    submit: impl FnOnce(&mut Planner) -> Result<LeaseId, Refusal>,
) -> Answer {
    if let Some(key) = &key
        && let Some(first) = planner.ledger().remembered(key).cloned()
    {
        return repeat(planner, key, first);
    }
    let lease = submit(planner).inspect_err(|refusal| {
        if let Some(key) = key {
            planner.decide(Command::Refuse { key, refusal: refusal.clone() });
        }
    })?;
    show(planner, lease)
}

/// The slices that are free for the first of `copies` of the request, or `None` if it is to wait.
pub(super) fn admit(
    planner: &mut Planner,
    caller: &Caller,
    ask: &Ask,
    copies: usize,
) -> Result<Option<Vec<Slice>>, Refusal> {
    let (ledger, request) = (planner.ledger(), &ask.request);
    let (max_priority, max_grace) = (ledger.policy().max_priority_of(caller), ledger.policy().max_grace);
    if request.priority > max_priority {
        return Err(Refusal::priority_over_cap(request.priority, max_priority, &caller.user));
    }
    if let Some(grace) = request.grace.filter(|&grace| grace > max_grace) {
        return Err(Refusal::grace_over_cap(grace, max_grace));
    }
    if ledger.live_count() + copies > limits::LIVE_LEASES {
        return Err(Refusal::full(RefusalKind::NoRoom, "leases", limits::LIVE_LEASES));
    }
    let obstacle = match planner.place(&caller.user, request) {
        Ok(slices) => return Ok(Some(slices)),
        Err(obstacle) => obstacle,
    };
    planner.check_possible(&caller.user, request)?;
    match ask.wait {
        true => Ok(None),
        false => Err(Refusal::new(RefusalKind::NoRoom, obstacle.describe(&caller.user, &request.shape))),
    }
}

fn repeat(planner: &mut Planner, key: &RequestKey, first: Remembered) -> Answer {
    match first {
        Remembered::Refused(refused) if refused.0 == *key => Err(refused.1.clone()),
        Remembered::Refused(_) => Err(Refusal::request_id_reused()),
        Remembered::Lease(id) => {
            let lease = planner.ledger().find(id, RefusalKind::Lost)?;
            if lease.key != Some(*key) {
                return Err(Refusal::request_id_reused());
            }
            match (lease.outcome(), &lease.job) {
                // A short job may be done before its submitter has heard of it.
                (Some(_), Some(_)) => {}
                (Some(_), None) => return Err(Refusal::lost(lease, None)),
                // The caller counts its TTL from this call, not from the first.
                (None, _) => apply(planner, Command::Renew(id))?,
            }
            show(planner, id)
        }
    }
}
