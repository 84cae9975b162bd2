//! The API's messages, log entries and snapshots.

use gpulease::leader::{Call, Leader, MAX_AHEAD, Reply};
use gpulease::ledger::{Effects, Ledger};
use gpulease::model::{Ask, Caller, Invalid, Proposal, Role, Target, Time};
use gpulease::schedule::view;
use gpulease::wire::{self, api};
use prost::Message;

use super::{check_message, samples};

/// The first byte says which message the rest is. One that passes `wire` is safe to act on.
pub fn messages(bytes: &[u8]) -> bool {
    fn read<M: Message + Default>(
        bytes: &[u8],
        check: fn(&M) -> Result<Call, Invalid>,
    ) -> Option<Result<Call, Invalid>> {
        M::decode(bytes).ok().map(|message| check(&message))
    }
    let Some((kind, rest)) = bytes.split_first() else { return false };
    let call = match kind % 9 {
        0 => read(rest, |it| {
            Ok(Call::Acquire(Ask { request: wire::request_from(it)?, wait: true, key: None }))
        }),
        1 => read(rest, |it| Ok(Call::ImportNodes { nodes: vec![wire::node_from(it)?], dry_run: false })),
        2 => read(rest, |it| wire::policy_from(it).map(Box::new).map(Call::SetPolicy)),
        3 => read(rest, |it| {
            let job =
                wire::job_from(&samples::admin("admin"), it).map_err(|it| Invalid::new("job", it.message));
            Ok(Call::Submit(Box::new(job?)))
        }),
        4 => read(rest, |it| Ok(Call::Report(Box::new(wire::report_from(it)?)))),
        5 => read(rest, |it| wire::offline_from(it).map(|(gpu, order)| Call::SetOffline(gpu, order))),
        6 => read(rest, |it| wire::drain_from(it).map(|(node, order)| Call::Drain(node, order))),
        7 => read(rest, |it: &api::ClearVerdictRequest| {
            wire::unit_from("unit", &it.unit).map(Call::ClearVerdict)
        }),
        _ => read(rest, |it: &api::ResumeRequest| {
            Ok(Call::Resume(Target { id: it.id, with_array: it.with_array }, wire::resumed_need(it)?))
        }),
    };
    match call {
        Some(Ok(call)) => {
            lead(samples::busy_ledger(), Some(call));
            return true;
        }
        Some(Err(invalid)) => check_message(&invalid.to_string()),
        None => {}
    }
    false
}

/// Whatever a leader proposes, the ledger stays safe and can be led.
pub fn proposal(bytes: &[u8]) -> bool {
    let Ok(proposal) = minicbor::decode::<Proposal>(bytes) else { return false };
    assert_eq!(minicbor::decode(&minicbor::to_vec(&proposal).unwrap()).ok().as_ref(), Some(&proposal));
    let mut ledger = samples::busy_ledger();
    let is_applied = ledger.apply(&proposal, &mut Effects::default()).is_ok();
    lead(ledger, None);
    is_applied
}

/// A snapshot is either refused, or gives a ledger that is safe and can be led.
pub fn image(bytes: &[u8]) -> bool {
    let restored = minicbor::decode(bytes).ok().and_then(|image| Ledger::restore(image).ok());
    restored.map(|ledger| lead(ledger, None)).is_some()
}

/// Shows every lease, answers `call` and lets some deadlines pass, with a replica following.
fn lead(mut replica: Ledger, call: Option<Call>) {
    assert_eq!(replica.audit(), Ok(()));
    for lease in replica.leases(0, true) {
        assert_eq!(
            wire::renewed_to(view(&replica, lease), &gpulease::model::Caller::admin()).rely_for_ms.is_some(),
            lease.held().is_some() && lease.job.is_none()
        );
    }
    let mut leader = Leader::new(replica.clone(), Time(0));
    if let Some(call) = call {
        leader.submit(Caller::new("admin".into(), Role::Admin), call, ());
    }
    for step in 0..4 {
        let Some(batch) = leader.step(Time(step * MAX_AHEAD.0), 0) else { continue };
        assert_eq!(leader.take_mistakes(), []);
        replica.apply(&Proposal::Batch(batch), &mut Effects::default()).unwrap();
        for ((), answer) in leader.committed() {
            if let Ok(Reply::Lease(view)) = answer {
                let mut asked = (*view.lease.request).clone();
                (asked.grace, asked.shape.run_as) = (Some(view.lease.grace), None);
                assert_eq!(
                    wire::request_from(
                        &wire::lease_to(view).for_reader(&gpulease::model::Caller::admin()).request.unwrap()
                    ),
                    Ok(asked)
                );
            }
        }
    }
    assert_eq!(leader.planner().audit(), Ok(()));
    assert_eq!(leader.planner().ledger(), &replica);
}
