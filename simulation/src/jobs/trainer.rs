//! What one process of a training job does: it works, saves, and then finishes, crashes or hangs.
//!
//! The processes of an attempt draw the same script from its fencing token, so they act together without talking.

use gpulease::model::{Activity, EndingKind, Lease, Pace, ProcessState, RankEvidence, Span, Stall};

use super::{MS, STEP};
use crate::Rng;

/// The name of a training job that saves its work.
pub const SOUND: &str = "train";
/// The name of one that crashes in every attempt, before its first checkpoint.
pub const HOPELESS: &str = "hopeless";
const SAVES_EVERY: u64 = 700 * MS;

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Finishes,
    Crashes,
    Hangs,
}

#[derive(Clone)]
pub struct Trainer {
    rank: usize,
    fate: Fate,
    works_for: u64,
    is_culprit: bool,
    /// In half of the jobs only the first rank prints.
    prints: bool,
    stall: Option<Stall>,
    /// Without the time that it was frozen.
    age: u64,
}

impl Trainer {
    pub fn of(lease: &Lease, token: u64, rank: usize) -> Option<Trainer> {
        let (name, stall) = (lease.request.name.as_deref()?, lease.job.as_ref()?.spec.stall);
        let mut rng = Rng::new(token ^ lease.id << 32);
        let (fate, longest) = match rng.index(10) {
            _ if name == HOPELESS => (Fate::Crashes, SAVES_EVERY / 2),
            0..3 if stall.is_some() => (Fate::Hangs, 3_000 * MS),
            0..5 => (Fate::Crashes, 3_000 * MS),
            _ => (Fate::Finishes, 5_000 * MS),
        };
        // Mostly the last rank, so that one node is often behind several failures.
        let culprit = if rng.percent(70) { lease.slices().len() - 1 } else { 0 };
        let (works_for, prints) = (rng.within(STEP..longest), rank == 0 || lease.id.is_multiple_of(2));
        Some(Trainer { rank, fate, works_for, is_culprit: rank == culprit, prints, stall, age: 0 })
    }

    /// How long it runs unless it is stopped, and how it then ends. The peers of one that crashes wait for it.
    pub fn end(&self) -> Option<(u64, EndingKind)> {
        match self.fate {
            Fate::Finishes => Some((self.works_for, EndingKind::Succeeded)),
            Fate::Crashes if self.is_culprit => Some((self.works_for, EndingKind::Failed)),
            Fate::Crashes => Some((self.works_for + 3_000 * MS, EndingKind::Failed)),
            Fate::Hangs => None,
        }
    }

    pub fn run(&mut self) {
        self.age += STEP;
    }

    pub fn shows_progress(&self) -> bool {
        self.prints && self.age <= self.works_for
    }

    pub fn checkpoints(&self) -> u64 {
        if self.prints { self.age.min(self.works_for) / SAVES_EVERY } else { 0 }
    }

    pub fn activity(&self, has_notice: bool) -> Activity {
        let age = Span(self.age);
        let quiet = Span(if self.prints { self.age.saturating_sub(self.works_for) } else { self.age });
        let state = if self.is_culprit { ProcessState::Stopped } else { ProcessState::Sleeping };
        let evidence = RankEvidence { rank: self.rank as u32, state, ..RankEvidence::default() };
        Activity {
            age,
            quiet,
            is_stalled: self.stall.is_some_and(|stall| stall.is_exceeded(age, quiet, Pace::default())),
            evidence: Vec::from_iter((has_notice && self.fate == Fate::Hangs).then_some(evidence)),
            ..Activity::default()
        }
    }
}
