//! The time limits that the jobs of a trace are submitted with.

use crate::model::{Span, TracedJob, limits};

/// The limits that people give when they do not know how long a job will run.
const COARSE_DAYS: [u64; 4] = [2, 7, 30, 120];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimeLimits {
    /// The job's own, or else twice its run time, rounded up to an hour.
    #[default]
    Trace,
    /// That limit, rounded up to 2, 7, 30 or 120 days.
    Coarse,
    None,
}

impl TimeLimits {
    pub const ALL: [TimeLimits; 3] = [TimeLimits::Trace, TimeLimits::Coarse, TimeLimits::None];

    pub fn as_str(self) -> &'static str {
        match self {
            TimeLimits::Trace => "trace",
            TimeLimits::Coarse => "coarse",
            TimeLimits::None => "none",
        }
    }

    pub fn of(self, job: &TracedJob) -> Option<Span> {
        const HOUR: u64 = Span::secs(3_600).0;
        let assumed = || Span(job.run.0.saturating_mul(2).div_ceil(HOUR).max(1).saturating_mul(HOUR));
        let limit = job.time_limit.unwrap_or_else(assumed).min(limits::MAX_TERM);
        let mut coarse = COARSE_DAYS.into_iter().map(|days| Span(days * 24 * HOUR));
        match self {
            TimeLimits::Trace => Some(limit),
            TimeLimits::Coarse => coarse.find(|&rounded| rounded >= limit).or(Some(limit)),
            TimeLimits::None => None,
        }
    }
}
