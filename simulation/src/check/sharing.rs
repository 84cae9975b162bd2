//! Each grant of a job keeps to the way in which its GPUs are shared at that moment.
//!
//! - `sharing`: the GPU's mode and `max_jobs` allow it, MIG instances do not overlap, and no GPU is
//!   shared in two ways, or under MPS by two accounts.
//! - `over-commit`: its memory is there, beside that of other holders and of outsiders.
//! - `out-of-service`: the GPU is not known to be lost.

use std::collections::BTreeMap;

use super::hardware::overlap;
use super::{Fact, Gear, GpuRule, Mode, Report, Seat, Totals, Unit, Way};

#[derive(Default)]
pub struct Sharing {
    rules: Vec<GpuRule>,
    gear: BTreeMap<Unit, Gear>,
    outside: BTreeMap<Unit, u64>,
    held: BTreeMap<u64, Vec<Seat>>,
}

impl Sharing {
    pub(super) fn observe(&mut self, fact: &Fact, report: &mut impl Report, totals: &mut Totals) {
        match fact {
            Fact::Modes(rules) => self.rules.clone_from(rules),
            Fact::Fitted { gpu, gear } => _ = self.gear.insert(*gpu, gear.clone()),
            Fact::Outside { gpu, mib } => _ = self.outside.insert(*gpu, *mib),
            Fact::Seated { lease, seats } => {
                for seat in seats {
                    self.check(seat, &mut |checker, why| {
                        report(checker, format!("job {lease} gets {seat:?}, {why}"))
                    });
                    self.count(seat, totals);
                }
                self.held.insert(*lease, seats.clone());
            }
            Fact::Waits { lease, .. } | Fact::Keeps { lease, .. } | Fact::Ended { lease, .. } => {
                _ = self.held.remove(lease)
            }
            _ => {}
        }
    }

    fn rule_of(&self, gpu: Unit) -> GpuRule {
        let matches = |rule: &&GpuRule| {
            rule.node.is_none_or(|it| it == gpu.node()) && rule.model == self.gear[&gpu].model
        };
        self.rules.iter().find(matches).cloned().unwrap_or_default()
    }

    fn holders_of(&self, gpu: Unit) -> impl Iterator<Item = &Seat> {
        self.held.values().flatten().filter(move |seat| seat.gpu == gpu)
    }

    fn outside_on(&self, gpu: Unit) -> u64 {
        self.outside.get(&gpu).copied().unwrap_or(0)
    }

    fn check(&self, seat: &Seat, report: &mut impl Report) {
        let (gear, rule) = (&self.gear[&seat.gpu], self.rule_of(seat.gpu));
        let beside: Vec<_> = self.holders_of(seat.gpu).collect();
        if let Some(checker) = seat.clash(beside.iter().copied()) {
            report(checker, format!("beside {beside:?}"));
        }
        let is_allowed = match (&seat.way, &gear.instances) {
            (Way::Mig(slices), Some(instances)) => {
                (rule.on_demand || instances.iter().any(|(other, _)| other == slices))
                    && instances.iter().all(|(other, is_busy)| !is_busy || !overlap(other, slices))
            }
            (Way::Mig(_), None) | (_, Some(_)) => false,
            (Way::Whole, None) => rule.mode != Mode::Mig,
            (Way::TimeSliced, None) => rule.mode == Mode::TimeSliced,
            (Way::Mps(_), None) => rule.mode == Mode::Mps,
        };
        if !is_allowed || rule.max_jobs.is_some_and(|most| beside.len() >= most as usize) {
            report("sharing", format!("as job {} on {gear:?} under {rule:?}", beside.len() + 1));
        }
        let outside = self.outside_on(seat.gpu);
        let has_room = match seat.way {
            Way::Whole => outside * 10 <= gear.mib,
            Way::Mig(_) => true,
            _ => outside + seat.mib + beside.iter().map(|it| it.mib).sum::<u64>() <= gear.mib,
        };
        if !has_room {
            report("over-commit", format!("of which outsiders use {outside} MiB"));
        }
        if gear.is_lost {
            report("out-of-service", "which is lost".into());
        }
    }

    fn count(&self, seat: &Seat, totals: &mut Totals) {
        let beside = self.holders_of(seat.gpu).count() as u32;
        let mut existing = self.gear[&seat.gpu].instances.iter().flatten();
        let is_shared = u64::from(beside > 0);
        match &seat.way {
            Way::Whole => return,
            Way::TimeSliced => totals.time_sliced_neighbours += is_shared,
            Way::Mps(_) => totals.mps_neighbours += is_shared,
            Way::Mig(slices) => {
                totals.mig_neighbours += is_shared;
                totals.instances_made += u64::from(existing.all(|(other, _)| other != slices));
            }
        }
        totals.last_seats_taken += u64::from(self.rule_of(seat.gpu).max_jobs == Some(beside + 1));
        totals.shares_beside_outsiders += u64::from(self.outside_on(seat.gpu) > 0);
    }
}
