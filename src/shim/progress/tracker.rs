//! Turns the signs of an attempt's progress on this node into its [`Activity`]. It does no I/O and reads no clock.

use std::collections::{BTreeMap, VecDeque};

use super::lines::{Kind, Line};
use super::writes::Writes;
use crate::model::{Activity, Pace, Span, Stall, Steps, Time};

/// The lines of further ranks count as those of no rank.
const MOST_RANKS: usize = 1_024;
/// A rank's typical step is the median of so many, and is known once there are half as many.
const RECENT_STEPS: usize = 32;
/// Without `--stall`, a save is over once nothing has been written for this long.
const USUAL_WRITE_GAP: Span = Span::secs(60);
/// Ordinary steps write in bulk too, to sockets and pipes. So that counts as a save only once the job has been quiet
/// for this long, or for half its limit.
const QUIET_BEFORE_SAVE: Span = Span::secs(10);

/// Its times are on the attempt's own clock, which stands still while the job is kept from running.
#[derive(Default)]
pub struct Tracker {
    stall: Option<Stall>,
    clock: Time,
    progressed_at: Option<Time>,
    /// `None` until the first step.
    startup: Option<Span>,
    highest_step: u64,
    pace: Pace,
    stepped_at: Time,
    ranks: BTreeMap<Option<u32>, Rank>,
    /// The first and the latest of the bulk writes that have followed each other closely since the last progress.
    bulk_writes: Option<(Time, Time)>,
    /// The pause since the last step has had a save in it, and so teaches nothing.
    has_saved: bool,
}

#[derive(Default)]
struct Rank {
    steps: u64,
    number: Option<u64>,
    stepped_at: Time,
    step_times: VecDeque<Span>,
    saving_since: Option<Time>,
}

impl Rank {
    fn typical_step(&self) -> Option<Span> {
        let mut times = Vec::from(self.step_times.clone());
        times.sort_unstable();
        (2 * times.len() >= RECENT_STEPS).then(|| times[times.len() / 2])
    }
}

impl Tracker {
    pub fn new(stall: Option<Stall>, longest_pause: Span) -> Tracker {
        Tracker { stall, pace: Pace { steps: 0, longest_pause }, ..Tracker::default() }
    }

    /// The job has been free to run for so much longer.
    pub fn advance(&mut self, span: Span) {
        self.clock = self.clock + span;
    }

    fn note_progress(&mut self) {
        (self.progressed_at, self.bulk_writes) = (Some(self.clock), None);
    }

    pub fn note_output(&mut self) {
        if self.startup.is_none() {
            self.note_progress();
        }
    }

    pub fn note_checkpoint(&mut self) {
        self.has_saved |= self.bulk_writes.is_some();
        self.ranks.values_mut().for_each(|rank| rank.saving_since = None);
        self.note_progress();
    }

    pub fn note_writes(&mut self, writes: Writes) {
        let ongoing = self.bulk_writes.filter(|&(_, latest)| self.clock - latest < self.limit());
        if writes.has_bulk || (writes.is_blocked && ongoing.is_some()) {
            self.bulk_writes = Some((ongoing.map_or(self.clock, |(first, _)| first), self.clock));
        }
        if writes.has_output {
            self.note_output();
        }
    }

    /// `age` is the real time since the start.
    pub fn note_line(&mut self, line: Line, age: Span) {
        let key = line.rank.filter(|_| self.ranks.len() < MOST_RANKS || self.ranks.contains_key(&line.rank));
        let (clock, rank) = (self.clock, self.ranks.entry(key).or_default());
        match line.kind {
            Kind::Saving => {
                rank.saving_since.get_or_insert(clock);
                self.has_saved = true;
            }
            Kind::Saved => {
                rank.saving_since = None;
                self.note_progress();
            }
            // A thread that repeats the number is only a heartbeat. A lower number may be that of a new epoch.
            Kind::Step if line.number.is_some() && line.number == rank.number => {}
            Kind::Step => {
                let strides =
                    line.number.zip(rank.number).map_or(1, |(new, old)| new.saturating_sub(old).max(1));
                let measured = (rank.steps > 0).then(|| Span((clock - rank.stepped_at).0 / strides));
                rank.step_times.extend(line.work.or(measured));
                rank.step_times.drain(..rank.step_times.len().saturating_sub(RECENT_STEPS));
                rank.steps += 1;
                (rank.number, rank.stepped_at, rank.saving_since) = (line.number, clock, None);
                self.pace.steps = self.pace.steps.max(rank.steps);
                self.note_step(line.number, age);
            }
        }
    }

    fn note_step(&mut self, number: Option<u64>, age: Span) {
        if self.startup.is_some() && !self.has_saved {
            self.pace.longest_pause = self.pace.longest_pause.max(self.clock - self.stepped_at);
        }
        self.startup.get_or_insert(age);
        self.highest_step = self.highest_step.max(number.unwrap_or(0));
        (self.stepped_at, self.has_saved) = (self.clock, false);
        self.note_progress();
    }

    /// How long the job may be quiet, and how long a save may go without writing.
    pub fn limit(&self) -> Span {
        self.stall.map_or(USUAL_WRITE_GAP, |stall| stall.limit_at(self.pace))
    }

    fn quiet(&self) -> Span {
        self.clock - self.progressed_at.unwrap_or(Time(0))
    }

    pub fn is_stalled(&self) -> bool {
        self.stall.is_some_and(|stall| stall.is_exceeded(Span(self.clock.0), self.quiet(), self.pace))
    }

    pub fn is_saving(&self) -> bool {
        let allowance = self.stall.unwrap_or(Stall { limit: None, start: None }).allowance();
        let is_long_quiet = self.quiet() >= QUIET_BEFORE_SAVE.min(Span(self.limit().0 / 2));
        let seen =
            self.bulk_writes.filter(|&(_, latest)| is_long_quiet && self.clock - latest < self.limit());
        let announced = self.ranks.values().filter_map(|rank| rank.saving_since);
        announced.chain(seen.map(|(first, _)| first)).any(|since| self.clock - since < allowance)
    }

    pub fn has_steps(&self) -> bool {
        self.startup.is_some()
    }

    pub fn activity(&self, age: Span) -> Activity {
        // The node's slowest rank holds up all the others.
        let typical = self.ranks.values().filter_map(Rank::typical_step).max();
        Activity {
            age,
            quiet: self.quiet(),
            is_stalled: self.is_stalled(),
            is_saving: self.is_saving(),
            steps: self.startup.map(|startup| Steps {
                last: self.highest_step,
                pace: self.pace,
                startup,
                typical,
            }),
            evidence: Vec::new(),
        }
    }

    /// The rank's last step, and the time since its last progress. For a rank that has not named itself, those of
    /// the node's rank that stopped first.
    pub fn last_progress_of(&self, rank: u32) -> (Option<u64>, Option<Span>) {
        let stepping = self.ranks.iter().filter(|(_, rank)| rank.steps > 0);
        match stepping.min_by_key(|(key, it)| (**key != Some(rank), it.stepped_at)) {
            Some((_, rank)) => (rank.number, Some(self.clock - rank.stepped_at)),
            None => (None, self.progressed_at.map(|_| self.quiet())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BULK: Writes = Writes { has_output: false, has_bulk: true, is_blocked: false };

    fn with_limit(seconds: Option<u64>) -> Tracker {
        Tracker::new(Some(Stall { limit: seconds.map(Span::secs), start: None }), Span(0))
    }

    fn after(tracker: &mut Tracker, seconds: u64, line: &str) {
        tracker.advance(Span::secs(seconds));
        tracker.note_line(Line::parse(line), Span(0));
    }

    /// How many seconds pass until it counts as hung, with `each_second` happening meanwhile.
    fn hangs_after(mut tracker: Tracker, mut each_second: impl FnMut(&mut Tracker, u64)) -> Option<u64> {
        (1..=10_000).find(|&second| {
            tracker.advance(Span::secs(1));
            each_second(&mut tracker, second);
            tracker.is_stalled() && !tracker.is_saving()
        })
    }

    fn stepping() -> Tracker {
        let mut tracker = with_limit(Some(10));
        after(&mut tracker, 1, "1");
        tracker
    }

    #[test]
    fn output_counts_until_there_are_steps_and_a_repeated_step_never_does() {
        assert_eq!(hangs_after(with_limit(Some(10)), |_, _| ()), Some(50));
        assert_eq!(hangs_after(with_limit(Some(10)), |tracker, _| tracker.note_output()), None);
        assert_eq!(hangs_after(stepping(), |tracker, _| tracker.note_output()), Some(10));
        assert_eq!(hangs_after(stepping(), |tracker, _| after(tracker, 0, "1")), Some(10));
        assert_eq!(hangs_after(stepping(), |tracker, _| after(tracker, 0, "")), None);
        assert_eq!(hangs_after(stepping(), |tracker, _| tracker.note_checkpoint()), None);
        assert_eq!(hangs_after(Tracker::new(None, Span(0)), |_, _| ()), None);
    }

    #[test]
    fn a_save_is_allowed_for_but_not_for_ever() {
        let writes_for = |seconds: u64, afterwards: Writes| {
            hangs_after(stepping(), |tracker, second| {
                tracker.note_writes(if second <= seconds { BULK } else { afterwards })
            })
        };
        let blocked = Writes { is_blocked: true, ..Writes::default() };
        assert_eq!(writes_for(20, Writes::default()), Some(30));
        assert_eq!(writes_for(u64::MAX, BULK), Some(51));
        assert_eq!((writes_for(2, blocked), writes_for(0, blocked)), (Some(51), Some(10)));
        assert_eq!(hangs_after(stepping(), |tracker, _| after(tracker, 0, "saving")), Some(51));

        let mut tracker = stepping();
        after(&mut tracker, 0, "saving rank=0");
        after(&mut tracker, 1, "1 rank=1");
        assert!(tracker.is_saving(), "another rank's step does not end it");
        after(&mut tracker, 40, "saved rank=0");
        assert_eq!(hangs_after(tracker, |_, _| ()), Some(10));
    }

    #[test]
    fn the_limit_is_learned_from_pauses_without_saves() {
        let mut tracker = with_limit(None);
        after(&mut tracker, 900, "0");
        (1..20).for_each(|step| after(&mut tracker, if step == 5 { 40 } else { 1 }, &step.to_string()));
        after(&mut tracker, 0, "saving");
        after(&mut tracker, 600, "20");
        assert_eq!(hangs_after(tracker, |_, _| ()), Some(120));
    }

    #[test]
    fn the_typical_step_is_that_of_the_slowest_rank() {
        let mut tracker = with_limit(None);
        let typical = |tracker: &Tracker| tracker.activity(Span(0)).steps.unwrap().typical;
        for step in 0..40 {
            after(&mut tracker, 20, &format!("{} rank=0", 10 * step));
            after(&mut tracker, 0, &format!("{step} rank=1 work={}", if step % 8 == 0 { 99 } else { 3 }));
            assert_eq!(typical(&tracker), (step >= 15).then_some(Span::secs(3)));
        }
        assert_eq!(tracker.ranks[&Some(0)].typical_step(), Some(Span::secs(2)));
        assert_eq!(tracker.last_progress_of(1), (Some(39), Some(Span(0))));
    }
}
