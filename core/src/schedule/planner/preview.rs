//! Tries a policy on a copy of the ledger, to see whom it would preempt.

use std::collections::BTreeMap;

use crate::calendar::Calendar;
use crate::ledger::Ledger;
use crate::model::{Cause, Command, Lease, Policy, Span, Time, Victim};
use crate::schedule::Standby;
use crate::schedule::quota::reserved;

/// How many ends of minimum run times it looks ahead to.
const MOST_STEPS: usize = 256;

/// Those who would get notice for the pending jobs that there are, at once or after their minimum run
/// time, and those who are in the way of a reservation.
pub fn preview(ledger: Ledger, policy: Policy, calendar: Calendar, unix_ms: u64) -> Vec<Victim> {
    let (before, mut planner) = (ledger.clone(), Standby::new(calendar).take_over(ledger));
    let horizon = before.now() + policy.sharing.min_run;
    planner.batch(Span(0), unix_ms, |planner| _ = planner.decide(Command::SetPolicy(Box::new(policy))));
    let victim = |ledger: &Ledger, lease: &Lease, cause, after| {
        let queue = ledger.rules().queue_node_of(lease).name.clone();
        (lease.id, Victim { lease: lease.id, user: lease.user.clone(), queue, cause, after })
    };
    let (mut victims, mut elapsed) = (BTreeMap::new(), Span(0));
    for (after, id, name) in reserved::notices(planner.ledger()) {
        victims.extend(
            planner.ledger().lease(id).map(|it| victim(planner.ledger(), it, Cause::Reserved(name), after)),
        );
    }
    for _ in 0..MOST_STEPS {
        let wall = unix_ms + Span((planner.ledger().now() - before.now()).0 + elapsed.0).as_millis();
        planner.batch(elapsed, wall, |planner| {
            while !planner.serve_queue() {
                planner.refill_budget();
            }
        });
        let (ledger, alarm) = (planner.ledger(), planner.alarm.get());
        for lease in ledger.all_holders() {
            let is_new = before.lease(lease.id).is_some_and(|it| it.is_running());
            if let Some(notice) = lease.notice().filter(|_| is_new) {
                let (id, new) = victim(ledger, lease, notice.cause.clone(), ledger.now() - before.now());
                if victims.get(&id).is_none_or(|known: &Victim| new.after < known.after) {
                    victims.insert(id, new);
                }
            }
        }
        elapsed = match planner.is_quiet() {
            true if alarm == Time::NEVER || alarm > horizon => break,
            true => alarm - ledger.now(),
            false => Span(0),
        };
    }
    victims.into_values().collect()
}
