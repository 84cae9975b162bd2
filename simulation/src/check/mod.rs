//! The checkers. They see only [`Fact`]s, and share no code or type with gpulease.

mod answers;
mod books;
mod coverage;
mod expulsions;
mod facts;
mod hardware;
mod marks;
mod policy;
mod progress;
pub mod recovery;
mod replicas;
mod room;
mod rules;
mod sharing;
mod terms;
mod totals;

use std::collections::BTreeMap;

pub use facts::{Ending, Fact, Moment, Need, Part, Resource, Terms};
pub use hardware::{Gear, GpuRule, Mark, Mode, Seat, Unit, Way};
pub use rules::{Class, Queue, Reservation, Rules};
pub use totals::Totals;

/// Every name that a finding can have. The last two are gpulease's own alarms.
pub const CHECKERS: [&str; 29] = [
    "ran-twice",
    "job-order",
    "over-commit",
    "token-order",
    "acknowledged",
    "request-id",
    "cut-short",
    "overstay",
    "limit",
    "protected",
    "guarantee",
    "no-right",
    "passed",
    "sharing",
    "out-of-service",
    "marks",
    "retries",
    "false-hang",
    "in-between",
    "restart-loop",
    "held-too-long",
    "topology",
    "spare",
    "condemned",
    "drain-late",
    "progress",
    "replicas",
    "audit",
    "panic",
];

/// The first complaint of each checker.
#[derive(Debug, Default, PartialEq)]
pub struct Findings(pub BTreeMap<&'static str, String>);

impl Findings {
    pub fn add(&mut self, checker: &'static str, at: Moment, complaint: String) {
        self.0.entry(checker).or_insert_with(|| format!("at {}, {complaint}", seconds(at.real)));
    }
}

pub fn seconds(micros: u64) -> String {
    format!("{}.{:06}s", micros / 1_000_000, micros % 1_000_000)
}

#[derive(Default)]
pub struct Checkers {
    room: room::Believed,
    answers: answers::Answers,
    terms: terms::Deadlines,
    scheduling: Scheduling,
    replicas: replicas::Replicas,
    pub findings: Findings,
}

impl Checkers {
    pub fn observe(&mut self, at: Moment, fact: &Fact, totals: &mut Totals) {
        let mut report = |checker, complaint| self.findings.add(checker, at, complaint);
        self.room.observe(fact, &mut report);
        self.answers.observe(fact, &mut report);
        self.terms.observe(at, fact, &mut report);
        self.replicas.observe(fact, &mut report);
        self.scheduling.observe(at, fact, &mut self.findings, totals);
    }
}

/// The checkers of who gets room, which judge jobs as well as leases.
#[derive(Default)]
pub struct Scheduling {
    books: books::Books,
    progress: progress::Progress,
    sharing: sharing::Sharing,
    marks: marks::Marks,
    expulsions: expulsions::Expulsions,
}

impl Scheduling {
    pub fn observe(&mut self, at: Moment, fact: &Fact, findings: &mut Findings, totals: &mut Totals) {
        let mut report = |checker, complaint| findings.add(checker, at, complaint);
        policy::observe(&self.books, fact, &mut report);
        self.sharing.observe(fact, &mut report, totals);
        self.marks.observe(&self.books, fact, &mut report, totals);
        self.expulsions.observe(at, fact, &mut report, totals);
        coverage::count(&self.books, fact, totals);
        self.books.observe(fact);
        self.progress.observe(at, &self.books, fact, &mut report);
    }
}

/// Takes the name of a checker and its complaint.
trait Report: FnMut(&'static str, String) {}

impl<F: FnMut(&'static str, String)> Report for F {}
