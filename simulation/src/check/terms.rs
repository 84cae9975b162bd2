//! A TTL, a grace and a time limit each last as long as they should, in real time.
//!
//! - `cut-short`: from the leader's decision to start a term to its decision to end it, at least the
//!   term passes, less the 1% by which its clock may be fast.
//! - `overstay`: from the commit that starts a term to the commit that ends it, the steady time is
//!   at most the term, plus 1%, plus [`TO_COMMIT`], plus [`PER_INTERRUPTION`] for each outage.

use std::collections::BTreeMap;

use super::{Ending, Fact, Moment, Report, Terms, seconds};

/// A leader notices a deadline, waits for its turn in the pipeline, and commits.
const TO_COMMIT: u64 = 50_000;
/// What a leader has measured and not committed dies with it: one tick, and the writes in flight.
const PER_INTERRUPTION: u64 = 150_000;
/// Clocks count whole microseconds.
const ROUNDING: u64 = 2;

#[derive(Default)]
pub struct Deadlines {
    live: BTreeMap<u64, Running>,
}

struct Running {
    terms: Terms,
    ttl: Term,
    time_limit: Option<Term>,
    grace: Option<Term>,
}

#[derive(Clone, Copy)]
struct Term {
    name: &'static str,
    length: u64,
    decided: u64,
    committed: Moment,
}

/// Whether less than `length` lies between two decisions, even by a clock that is fast.
pub(super) fn is_cut_short(started: u64, length: u64, ended: u64) -> bool {
    (ended.saturating_sub(started) + ROUNDING) * 101 < length * 100
}

impl Term {
    fn is_overstayed(&self, at: Moment) -> bool {
        let interruptions = at.interruptions - self.committed.interruptions;
        at.steady - self.committed.steady
            > self.length * 100 / 99 + TO_COMMIT + interruptions * PER_INTERRUPTION
    }
}

impl Deadlines {
    pub(super) fn observe(&mut self, at: Moment, fact: &Fact, report: &mut impl Report) {
        let term = |name, length, decided| Term { name, length, decided, committed: at };
        match *fact {
            Fact::Submitted { lease, ref terms, decided, .. } => {
                let ttl = term("TTL", terms.ttl, decided);
                self.live.insert(lease, Running { terms: terms.clone(), ttl, time_limit: None, grace: None });
            }
            Fact::Granted { lease, decided, .. } | Fact::Renewed { lease, decided } => {
                let Some(running) = self.checked(at, lease, report) else { return };
                running.ttl = term("TTL", running.terms.ttl, decided);
                if let Fact::Granted { .. } = fact {
                    running.time_limit =
                        running.terms.time_limit.map(|limit| term("time limit", limit, decided));
                }
            }
            Fact::Updated { lease, ref terms } => {
                let Some(running) = self.checked(at, lease, report) else { return };
                running.time_limit =
                    running.time_limit.zip(terms.time_limit).map(|(term, length)| Term { length, ..term });
                running.terms = terms.clone();
            }
            Fact::Notice { lease, decided } => {
                let Some(running) = self.checked(at, lease, report) else { return };
                running.time_limit = None;
                running.grace.get_or_insert(term("grace", running.terms.grace, decided));
            }
            Fact::Ended { lease, how, decided } => {
                let Some(running) = self.checked(at, lease, report) else { return };
                let ended = match how {
                    Ending::GivenUp => None,
                    Ending::Expired => Some(running.ttl),
                    Ending::Evicted => running.grace.or(Some(term("grace", running.terms.grace, decided))),
                };
                if let Some(term) = ended.filter(|term| is_cut_short(term.decided, term.length, decided)) {
                    let (had, of) = (seconds(decided.saturating_sub(term.decided)), seconds(term.length));
                    report("cut-short", format!("lease {lease} had {had} of its {} of {of}", term.name));
                }
                self.live.remove(&lease);
            }
            Fact::Finished { .. } => {
                for lease in self.live.keys().copied().collect::<Vec<_>>() {
                    self.checked(at, lease, report);
                }
            }
            _ => {}
        }
    }

    /// The lease, once it is checked for having outlived any of its terms.
    fn checked(&mut self, at: Moment, lease: u64, report: &mut impl Report) -> Option<&mut Running> {
        let running = self.live.get_mut(&lease)?;
        let terms = [Some(running.ttl), running.time_limit, running.grace];
        if let Some(term) = terms.iter().flatten().find(|term| term.is_overstayed(at)) {
            let (had, of) = (seconds(at.steady - term.committed.steady), seconds(term.length));
            report("overstay", format!("lease {lease} had {had} of steady time for a {} of {of}", term.name));
        }
        Some(running)
    }
}
