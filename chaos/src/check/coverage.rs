//! A run in which too little happened proves nothing.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Findings;
use super::log::first_sightings;
use crate::history::{Change, History, Outcome};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    pub grants: usize,
    /// Evictions for a stronger lease, at the end of a whole grace.
    pub preemptions: usize,
    pub expiries: usize,
    /// New leaders, or new terms of the same one, that were seen.
    pub elections: usize,
    /// Waiters that started to gather room.
    pub gathers: usize,
    /// Notices by which a queue took back its guarantee.
    pub reclaims: usize,
}

impl Counts {
    pub fn of(history: &History) -> Counts {
        let events = first_sightings(history);
        let changes = || events.values().filter_map(|sighting| Some(sighting.event.change?.1));
        let ended = |outcome| changes().filter(|&change| change == Change::Ended(outcome)).count();
        let leaders = history.samples.iter().filter(|sample| sample.leads);
        Counts {
            grants: changes().filter(|change| matches!(change, Change::Granted(_))).count(),
            preemptions: ended(Outcome::Preempted),
            expiries: ended(Outcome::Expired),
            elections: leaders
                .map(|sample| (sample.term, sample.member))
                .collect::<BTreeSet<_>>()
                .len()
                .saturating_sub(1),
            gathers: changes().filter(|&change| change == Change::Gathering).count(),
            reclaims: events.values().filter(|sighting| sighting.event.is_reclaim).count(),
        }
    }

    /// Each count that is below its quota, in words.
    pub fn short_of(self, quota: Counts) -> Vec<String> {
        let pairs = [
            ("grants", self.grants, quota.grants),
            ("preemptions", self.preemptions, quota.preemptions),
            ("expiries", self.expiries, quota.expiries),
            ("elections", self.elections, quota.elections),
            ("gathers", self.gathers, quota.gathers),
            ("reclaims", self.reclaims, quota.reclaims),
        ];
        let short = pairs.into_iter().filter(|(_, count, quota)| count < quota);
        short.map(|(what, count, quota)| format!("{what}: {count}, of at least {quota}")).collect()
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Counts) {
        self.grants += other.grants;
        self.preemptions += other.preemptions;
        self.expiries += other.expiries;
        self.elections += other.elections;
        self.gathers += other.gathers;
        self.reclaims += other.reclaims;
    }
}

pub fn check(history: &History, quota: Counts) -> Findings {
    let at = history.ending.as_ref().map_or(0, |ending| ending.at);
    Counts::of(history).short_of(quota).into_iter().map(|what| (at, what)).collect()
}
