//! The planner's indexes, kept warm by a follower, so that a new leader need not read a million leases.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::health::exclusions;
use crate::calendar::Calendar;
use crate::ledger::Ledger;
use crate::model::Time;
use crate::model::planted::Bug;
use crate::schedule::Planner;

/// A planner that decides nothing.
#[derive(Default)]
pub struct Standby(Planner);

impl From<Planner> for Standby {
    /// Keeps the indexes, even of decisions that never commit, and forgets what was under way.
    fn from(
        Planner { ledger, calendar, capacity, free, tiers, pending_jobs, running, .. }: Planner,
    ) -> Standby {
        Standby(Planner {
            ledger,
            calendar,
            capacity,
            free,
            tiers,
            pending_jobs,
            running,
            ..Planner::default()
        })
    }
}

impl Standby {
    pub fn new(calendar: Calendar) -> Standby {
        Standby(Planner { calendar, ..Planner::default() })
    }

    /// Takes time in proportion to what has changed since the last call.
    pub fn follow(&mut self, ledger: Ledger) {
        self.note_changes(ledger);
        let planner = &mut self.0;
        planner.free.refresh(&planner.ledger);
        planner.tiers.refresh(&planner.ledger);
    }

    pub fn take_over(mut self, ledger: Ledger) -> Planner {
        self.note_changes(ledger.clone());
        let mut planner = self.0;
        planner.alarm.set(Time::NEVER);
        planner.drains = ledger.drains().map(|(name, _)| (Time(0), name.clone())).collect();
        planner.plan_to_end_disabled_work();
        let backfills = ledger.nodes("").flat_map(|state| ledger.backfills(state));
        let in_order: BTreeMap<_, _> =
            backfills.map(|it| ((Reverse(it.request.priority), it.id), it)).collect();
        in_order.into_values().for_each(|lease| planner.note_backfill_reservation(lease));
        planner
    }

    fn note_changes(&mut self, ledger: Ledger) {
        let planner = &mut self.0;
        let earlier = std::mem::replace(&mut planner.ledger, ledger.clone());
        for name in ledger.nodes_changed(&earlier) {
            planner.capacity.put(name, ledger.node(name).map(|state| &state.node));
            planner.touch(name);
        }
        if !ledger.has_rules_of(&earlier) {
            ledger.nodes("").for_each(|state| planner.touch(&state.node.name));
        }
        for (before, after) in ledger.leases_changed(&earlier) {
            for slice in before.into_iter().chain(after).flat_map(|lease| lease.slices()) {
                planner.touch(&slice.node);
            }
            if let Some(before) = before {
                planner.pending_jobs.remove(before);
                exclusions::entry_of(before).map(|entry| planner.running.remove(&entry));
            }
            if let Some(after) = after {
                if !Bug::ForgetWaiters.is_planted() {
                    planner.pending_jobs.replace(&ledger, None, after);
                }
                planner.running.extend(exclusions::entry_of(after));
            }
        }
    }
}
