//! Admits a request, once: a retry gets the first answer.

use super::bounds::{self, Addition};
use super::calls::{Answer, apply, show};
use crate::ledger::Remembered;
use crate::model::{Ask, Caller, Command, LeaseId, PER_USER_FORMAT, Refusal, RefusalKind, RequestKey};
use crate::schedule::{Placement, Planner};

pub(super) fn acquire(planner: &mut Planner, caller: &Caller, mut ask: Ask) -> Answer {
    once(planner, caller, ask.key, |planner| {
        let placement = admit(planner, caller, &mut ask)?;
        let queued = placement.is_none().then_some(&ask.request);
        let new = Addition {
            leases: 1,
            is_for_client: true,
            queued,
            listed_bytes: ask.request.shape.listed_bytes(),
            ..Addition::default()
        };
        bounds::check(planner.ledger(), caller, &new)?;
        apply(planner, Command::Submit { user: caller.user.clone(), request: ask.request, key: ask.key })?;
        let lease = planner.ledger().last_lease_id();
        match placement {
            Some(placement) => planner.grant(lease, placement, 0),
            None => planner.advance(lease),
        }
        Ok(lease)
    })
}

/// Runs `submit` unless `key` has an answer already, and remembers a refusal too.
pub(super) fn once(
    planner: &mut Planner,
    caller: &Caller,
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
            let user = (planner.ledger().format() >= PER_USER_FORMAT).then(|| caller.user.clone());
            planner.decide(Command::Refuse { key, refusal: refusal.clone(), user });
        }
    })?;
    show(planner, lease)
}

/// The room that is free for the request, or `None` if it is to wait.
pub(super) fn admit(
    planner: &mut Planner,
    caller: &Caller,
    ask: &mut Ask,
) -> Result<Option<Placement>, Refusal> {
    let ledger = planner.ledger();
    ledger.check_enabled(&caller.user)?;
    crate::access::admit(ledger, caller, &mut ask.request)?;
    let request = &ask.request;
    planner.check_node_names(request)?;
    let obstacle = match planner.place(&caller.user, request) {
        Ok(placement) => return Ok(Some(placement)),
        Err(obstacle) => obstacle,
    };
    planner.check_possible(&caller.user, request)?;
    match ask.wait {
        true => Ok(None),
        false => Err(Refusal::new(
            RefusalKind::NoRoom,
            obstacle.describe(planner.ledger(), &caller.user, &request.shape),
        )),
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
