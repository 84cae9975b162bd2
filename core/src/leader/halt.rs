//! The calls that halt a cluster and let it go on, and what the others get while it is halted.

use super::calls::{Answer, Call, Reply, apply};
use crate::ledger::Ledger;
use crate::model::{Command, Evidence, Heard, Refusal, RefusalKind, Span, Text};
use crate::schedule::Planner;

/// Evidence is judged here, on the leader's own copy: the batch commits only if that copy had all that
/// had committed before. A replica that merely lags, as a deposed leader does, can halt nothing.
pub(super) fn weigh_evidence(planner: &mut Planner, witness: &Text, evidence: &Evidence) -> Answer {
    match planner.ledger().halt_for(witness, evidence) {
        Some(halt) => apply(planner, Command::Halt(halt)).map(|()| Reply::Done),
        None => Ok(Reply::Done),
    }
}

pub(super) fn recover(planner: &mut Planner, wait: Option<Span>) -> Answer {
    let ledger = planner.ledger();
    let is_retry = ledger.halt().is_none() && ledger.recovery().is_some();
    if !is_retry {
        let wait = wait.unwrap_or(ledger.safe_recovery_wait());
        apply(planner, Command::Recover { wait })?;
    }
    Ok(Reply::Done)
}

/// The answer to `call` if a halt keeps it from being carried out.
pub(super) fn intercept(ledger: &Ledger, call: &Call) -> Option<Answer> {
    let halt = ledger.halt()?;
    match call {
        Call::Acquire(_) | Call::Submit(_) | Call::Requeue(_) => {
            Some(Err(Refusal::new(RefusalKind::Conflict, halt)))
        }
        // Somebody in the lost changes may hold a lease with the same id and token.
        Call::Renew { lease, .. } if ledger.lease(*lease)?.held()?.token > halt.at_fork.token => {
            Some(Err(Refusal::new(RefusalKind::Lost, halt)))
        }
        // The ledger cannot tell what a report's tokens stand for, so it takes none of it in. Nothing is
        // granted, so all that runs may run on: the newer data may yet be brought back.
        Call::Report(report) => Some(Ok(Reply::Heard(Heard {
            stamp: report.stamp.max(1),
            renewed: report.running.iter().map(|&(token, _)| token).collect(),
            ..Heard::default()
        }))),
        _ => None,
    }
}
