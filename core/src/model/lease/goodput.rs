//! Where a job's time has gone since its first start. `docs/goodput.md` says what is assumed.
//!
//! The times are those of the leader's wall clock, since a job works on while the cluster has no leader.

use minicbor::{Decode, Encode};

use crate::model::{Job, Lease, Outcome, Ppm, State, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Phase {
    /// Work that the job has kept, or has not lost so far.
    #[n(0)]
    Kept,
    /// Work after the last checkpoint of an attempt that was cut short.
    #[n(1)]
    Redone,
    /// From a hang, or the loss of a node, until that was noticed.
    #[n(2)]
    Detection,
    /// From the end of one attempt to the grant of the next.
    #[n(3)]
    Waiting,
    /// Stopping under notice, and starting up to the first step.
    #[n(4)]
    Restart,
}

impl Phase {
    pub const ALL: [Phase; 5] =
        [Phase::Kept, Phase::Redone, Phase::Detection, Phase::Waiting, Phase::Restart];

    pub fn as_str(self) -> &'static str {
        ["kept", "redone", "detection", "waiting", "restart"][self as usize]
    }
}

/// One stretch of a timeline. It ends where the next begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Stretch {
    #[n(0)]
    pub phase: Phase,
    #[n(1)]
    pub from_unix_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Timeline {
    /// Since the first start, in the order of [`Phase::ALL`].
    #[n(0)]
    totals_ms: [u64; 5],
    /// The latest, up to [`limits::TIMELINE_STRETCHES`].
    #[n(1)]
    pub stretches: Vec<Stretch>,
    /// The end of the last stretch.
    #[n(2)]
    pub until_unix_ms: u64,
}

/// What became of the work that an attempt did after its last checkpoint.
#[derive(Clone, Copy, PartialEq)]
enum Tail {
    Kept,
    Lost,
}

impl Timeline {
    fn starting(unix_ms: u64) -> Timeline {
        Timeline { until_unix_ms: unix_ms, ..Timeline::default() }
    }

    pub fn total_ms(&self, phase: Phase) -> u64 {
        self.totals_ms[phase as usize]
    }

    /// Since the job's first start.
    pub fn elapsed_ms(&self) -> u64 {
        self.totals_ms.iter().fold(0, |sum, &total| sum.saturating_add(total))
    }

    /// The part of that which went into kept work, once any time has passed.
    pub fn goodput(&self) -> Option<Ppm> {
        self.total_ms(Phase::Kept).saturating_mul(Ppm::WHOLE.0).checked_div(self.elapsed_ms()).map(Ppm)
    }

    /// Gives `phase` the time from the end of the timeline to `unix_ms`, if there is any.
    fn extend(&mut self, phase: Phase, unix_ms: u64) {
        let Some(length @ 1..) = unix_ms.checked_sub(self.until_unix_ms) else { return };
        self.totals_ms[phase as usize] = self.total_ms(phase).saturating_add(length);
        if self.stretches.last().is_none_or(|last| last.phase != phase) {
            self.stretches.push(Stretch { phase, from_unix_ms: self.until_unix_ms });
            self.stretches.drain(..self.stretches.len().saturating_sub(limits::TIMELINE_STRETCHES));
        }
        self.until_unix_ms = unix_ms;
    }

    /// The timeline of `job` with its attempt under way, from `granted` to `end`.
    fn with_attempt(job: &Job, granted: u64, end: u64, tail: Tail) -> Timeline {
        let mut timeline = job.timeline.as_deref().cloned().unwrap_or_else(|| Timeline::starting(granted));
        let observed = job.observed();
        let mut extend = |phase, until: Option<u64>| timeline.extend(phase, until.unwrap_or(0).min(end));
        extend(Phase::Waiting, Some(granted));
        let startup = observed.and_then(|it| it.startup);
        extend(Phase::Restart, startup.map(|startup| granted.saturating_add(startup.as_millis())));
        // A checkpoint that a hung job writes on its notice has only the work from before the hang.
        let stalled = observed.and_then(|it| it.stalled_unix_ms);
        let saved = job.saved_unix_ms().map(|saved| saved.min(stalled.unwrap_or(saved)));
        extend(Phase::Kept, if tail == Tail::Kept { Some(end) } else { saved });
        let noticed = observed.and_then(|it| it.noticed_unix_ms).unwrap_or(end);
        extend(Phase::Redone, Some(stalled.unwrap_or(noticed).min(noticed)));
        extend(Phase::Detection, Some(noticed));
        extend(Phase::Restart, Some(end));
        timeline
    }

    /// What `job` is to remember once its attempt is over. A job that has run undisturbed needs no record.
    pub fn after_attempt(job: &Job, granted: u64, end: u64, outcome: Option<Outcome>) -> Option<Timeline> {
        // A job that reports no checkpoints, and is stopped for good, may have got all that it was run for.
        let is_done = outcome.is_some_and(|outcome| {
            outcome.is_ok()
                || (job.checkpointed_unix_ms.is_none()
                    && !matches!(outcome, Outcome::Failed | Outcome::Preempted))
        });
        let is_plain =
            is_done && job.timeline.is_none() && job.observed().is_none_or(|it| it.startup.is_none());
        let tail = if is_done { Tail::Kept } else { Tail::Lost };
        (!is_plain).then(|| Timeline::with_attempt(job, granted, end, tail))
    }
}

impl Lease {
    /// Of a job that has started, up to `unix_ms` or its end. A job with attempts from before timelines were kept
    /// has one from its next attempt on.
    pub fn timeline(&self, unix_ms: u64) -> Option<Timeline> {
        let job = self.job.as_deref()?;
        let granted = self.last_grant().and_then(|grant| grant.unix_ms).map(u64::from);
        let end = match &self.state {
            State::Running { .. } => return Some(Timeline::with_attempt(job, granted?, unix_ms, Tail::Kept)),
            State::Stopping { notice, .. } => {
                let has_failed = notice.cause.outcome() == Outcome::Failed;
                let tail = if has_failed { Tail::Lost } else { Tail::Kept };
                return Some(Timeline::with_attempt(job, granted?, unix_ms, tail));
            }
            State::Queued { .. } => unix_ms,
            State::Ended { unix_ms, .. } => (*unix_ms)?,
        };
        let (mut timeline, phase) = match job.timeline.as_deref() {
            Some(timeline) => (timeline.clone(), Phase::Waiting),
            None => (Timeline::starting(granted?), Phase::Kept),
        };
        timeline.extend(phase, end);
        Some(timeline)
    }
}
