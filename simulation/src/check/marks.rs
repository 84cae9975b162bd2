//! What keeps hardware out of service, and a job from running.
//!
//! - `out-of-service`: nothing is granted or promised on a GPU or node that is offline, drained,
//!   silent or under a verdict in force.
//! - `marks`: each mark lasts until its own cause ends it. An operator's takes an operator, or the
//!   reboot that they asked for; a verdict takes an operator, or a time without symptoms.
//! - `job-order`: a job that is paused is not granted.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::books::Books;
use super::{Fact, Mark, Report, Totals, Unit};

#[derive(Default)]
pub struct Marks {
    /// Whether each sets the mark. They commit in this order, or never.
    orders: BTreeMap<(Unit, Mark), VecDeque<bool>>,
    /// The real reboots of each node that have ended no drain.
    boots: BTreeMap<usize, u32>,
    ailing: BTreeSet<Unit>,
    /// Those that have had a symptom ever since their verdict.
    uncured: BTreeSet<Unit>,
    paused: BTreeSet<u64>,
}

impl Marks {
    /// Before the books take the fact in.
    pub(super) fn observe(
        &mut self,
        books: &Books,
        fact: &Fact,
        report: &mut impl Report,
        totals: &mut Totals,
    ) {
        match *fact {
            Fact::Ordered { unit, mark, is_set } => {
                let is_with_gpus = matches!((unit, mark), (Unit::Node(_), Mark::Verdict));
                let all = books.fleet.iter().map(|part| part.0.unit());
                for unit in
                    all.filter(|it| *it != unit && is_with_gpus && it.node() == unit.node()).chain([unit])
                {
                    self.orders.entry((unit, mark)).or_default().push_back(is_set);
                }
            }
            Fact::Booted { node } => *self.boots.entry(node).or_default() += 1,
            Fact::Ails { unit, has_symptom: true } => _ = self.ailing.insert(unit),
            Fact::Ails { unit, has_symptom: false } => {
                self.ailing.remove(&unit);
                self.uncured.remove(&unit);
            }
            Fact::Marked { unit, mark, is_set, is_by_hand }
                if books.marks.contains(&(unit, mark)) != is_set =>
            {
                let has_cause = match is_by_hand {
                    true => self.was_ordered(unit, mark, is_set),
                    false => self.follows_by_itself(unit, mark, is_set, totals),
                };
                if !has_cause {
                    let verb = if is_set { "gets" } else { "loses" };
                    report("marks", format!("{unit:?} {verb} its {mark:?} without a cause"));
                }
                let is_under_another = books.marks.iter().any(|&(other, theirs)| {
                    ![mark, Mark::Verdict].contains(&theirs)
                        && [unit, Unit::Node(unit.node())].contains(&other)
                });
                totals.marks_lifted_under_others +=
                    u64::from(!is_set && mark != Mark::Verdict && is_under_another);
            }
            Fact::Shown(ref shown) => {
                for (unit, mark) in books.marks.iter().filter(|it| !shown.contains(it)) {
                    report("marks", format!("{unit:?} has lost its {mark:?} to something else"));
                }
            }
            Fact::Paused { lease, is_paused: true } => _ = self.paused.insert(lease),
            Fact::Ended { lease, .. } => _ = self.paused.remove(&lease),
            Fact::Paused { lease, is_paused: false } => {
                totals.jobs_resumed += u64::from(self.paused.remove(&lease))
            }
            Fact::Granted { lease, ref parts, .. } | Fact::Claimed { lease, ref parts, .. } => {
                if let Some((resource, _)) = parts.iter().find(|part| books.is_out(part.0)) {
                    report(
                        "out-of-service",
                        format!("lease {lease} gets {resource:?} under {:?}", books.marks),
                    );
                }
                if self.paused.contains(&lease) {
                    report("job-order", format!("job {lease} gets room while it is paused"));
                }
            }
            _ => {}
        }
    }

    fn was_ordered(&mut self, unit: Unit, mark: Mark, is_set: bool) -> bool {
        let orders = self.orders.entry((unit, mark)).or_default();
        std::iter::from_fn(|| orders.pop_front()).any(|sets| sets == is_set)
    }

    fn follows_by_itself(&mut self, unit: Unit, mark: Mark, is_set: bool, totals: &mut Totals) -> bool {
        match (mark, is_set) {
            (Mark::Withdrawal, _) => {
                totals.drains_ended_by_a_reboot += 1;
                let boots = self.boots.entry(unit.node()).or_default();
                std::mem::replace(boots, boots.saturating_sub(1)) > 0
            }
            (Mark::Verdict, true) => {
                self.uncured.extend(self.ailing.get(&unit));
                true
            }
            (Mark::Verdict, false) => {
                totals.recoveries += 1;
                !self.uncured.contains(&unit)
            }
            (Mark::VerdictInForce | Mark::Silence, _) => true,
        }
    }
}
