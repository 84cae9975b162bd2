//! How long a user's latest jobs have run, and what those jobs were like. The scheduler predicts from these records.

use minicbor::{Decode, Encode};

use crate::model::{JobSpec, Ppm, Request, Span, limits};

/// What jobs that run for a similar time tend to have in common. Texts are kept only as hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct JobTraits {
    /// Without its digits, so that `sweep-1` and `sweep-2` are alike.
    #[n(0)]
    pub name: u32,
    /// The start of the command line, also without its digits.
    #[n(1)]
    pub command: u32,
    /// The whole command or script, exactly.
    #[n(2)]
    pub program: u32,
    #[n(3)]
    pub gpus: Ppm,
    #[n(4)]
    pub time_limit: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct PastRun {
    #[n(0)]
    pub traits: JobTraits,
    /// In all its attempts.
    #[n(1)]
    pub time: Span,
    /// How many of its user's records are newer.
    #[n(2)]
    pub newer: u8,
}

/// The records of one user.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct PastRuns {
    /// The shortest first.
    #[n(0)]
    runs: Vec<PastRun>,
    /// When the latest was added.
    #[n(1)]
    pub unix_ms: u64,
}

/// FNV-1a. The hashes are stored, so this must never change.
fn hash_without_digits(text: &str) -> u32 {
    let bytes = text.bytes().filter(|byte| !byte.is_ascii_digit());
    bytes.fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

impl JobTraits {
    /// `spec` is absent for a job that is still being admitted.
    pub fn of(request: &Request, spec: Option<&JobSpec>) -> JobTraits {
        JobTraits {
            name: hash_without_digits(request.name.as_deref().unwrap_or("")),
            command: hash_without_digits(spec.map_or("", |spec| &spec.summary)),
            program: spec
                .and_then(|spec| spec.program.0.first_chunk())
                .map_or(0, |id| u32::from_be_bytes(*id)),
            gpus: request.shape.least_gpus(),
            time_limit: request.time_limit,
        }
    }

    fn is_same_work(&self, other: &JobTraits) -> bool {
        (self.name, self.command, self.gpus) == (other.name, other.command, other.gpus)
    }
}

impl PastRuns {
    /// The shortest first.
    pub fn runs(&self) -> &[PastRun] {
        &self.runs
    }

    /// One kind of work has at most half of the records, so that an array does not push out all others.
    pub fn add(&mut self, traits: JobTraits, time: Span, unix_ms: u64) {
        let alike = || self.runs.iter().filter(|run| run.traits.is_same_work(&traits));
        let dropped = if alike().count() >= limits::PAST_RUNS / 2 {
            alike().map(|run| run.newer).max()
        } else {
            self.runs.iter().map(|run| run.newer).max().filter(|_| self.runs.len() >= limits::PAST_RUNS)
        };
        self.runs.retain(|run| Some(run.newer) != dropped);
        for run in self.runs.iter_mut().filter(|run| dropped.is_none_or(|dropped| run.newer < dropped)) {
            run.newer = run.newer.saturating_add(1);
        }
        let at = self.runs.partition_point(|run| run.time < time);
        self.runs.insert(at, PastRun { traits, time, newer: 0 });
        self.unix_ms = unix_ms;
    }

    /// How long the latest job of this name and command ran: 0 for under 8 minutes, and 1 more for each factor of 8.
    pub fn length_class(&self, traits: &JobTraits) -> Option<u8> {
        let alike = |run: &&PastRun| (run.traits.name, run.traits.command) == (traits.name, traits.command);
        let latest = self
            .runs
            .iter()
            .filter(alike)
            .min_by_key(|run| (run.traits.program != traits.program, run.newer))?;
        Some((latest.time.0 / Span::secs(60).0).max(1).ilog(8) as u8)
    }
}
