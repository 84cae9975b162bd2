//! Predicts how much longer a job will run, from its user's past jobs.
//!
//! The prediction is a distribution. Each past job that ran for longer than this job has run so far is one possible
//! outcome, and weighs more the more recent it is and the more it resembles this job. One more outcome comes from
//! the time limit or, without a limit, from the time so far: a job that has run long will probably run on for long.
//!
//! Only a user's own jobs count, so nobody can spoil the predictions of another user.

use crate::ledger::Ledger;
use crate::model::{JobTraits, Lease, Request, Span, Time, UserName};

/// The weight of the latest past job, if it is the same in every trait.
const FULL_WEIGHT: u64 = 1 << 30;
/// A past job weighs half as much once this many later ones have ended.
const RECENT_JOBS: u64 = 8;
/// Work without a time limit, of which nothing else is known, is expected to run on for at least this long.
const LEAST_GUESS: Span = Span::secs(3_600);
/// Backfill goes by the time within which this percentage of the outcomes end.
const CAUTIOUS_PERCENT: u64 = 75;

/// Each time is what is left of the attempt under way, or else the length of the next.
#[derive(Clone, Copy)]
pub struct Prediction {
    pub mean: Span,
    pub median: Span,
    /// The job is unlikely to run for longer.
    pub cautious: Span,
    /// Whether it rests on past jobs.
    pub is_learned: bool,
}

/// How often a past job's weight is halved for being other work.
fn distance_by_work(ours: &JobTraits, theirs: &JobTraits) -> u32 {
    3 * u32::from(ours.name != theirs.name)
        + 3 * u32::from(ours.command != theirs.command)
        + 2 * u32::from(ours.program != theirs.program)
}

/// How often a past job's weight is halved for having asked for something else.
fn distance_by_request(ours: &JobTraits, theirs: &JobTraits) -> u32 {
    3 * u32::from(ours.gpus != theirs.gpus) + 8 * u32::from(ours.time_limit != theirs.time_limit)
}

impl Prediction {
    pub fn of(ledger: &Ledger, lease: &Lease) -> Prediction {
        Prediction::new(ledger, &lease.user, &lease.request, Some(lease))
    }

    /// A lease that a client holds has no past jobs to go by.
    pub fn new(ledger: &Ledger, user: &UserName, request: &Request, lease: Option<&Lease>) -> Prediction {
        let now = ledger.now();
        let so_far = lease.and_then(|lease| lease.run_time(now)).unwrap_or_default();
        let in_attempt = lease.and_then(Lease::held).map_or(Span(0), |grant| now - grant.at);
        let allowed = request.time_limit.map(|limit| Span(limit.0.saturating_sub(in_attempt.0)));
        let guess = so_far.max(LEAST_GUESS);
        let (likely, late) =
            allowed.map_or((guess, Span(guess.0.saturating_mul(2))), |left| (Span(left.0 / 2), left));

        let Some(past) = ledger.past_runs(user).filter(|_| request.shape.run_as.is_some()) else {
            let likely = allowed.unwrap_or(likely);
            return Prediction { mean: likely, median: likely, cautious: late, is_learned: false };
        };
        let traits = JobTraits::of(request, lease.and_then(|lease| Some(&*lease.job.as_ref()?.spec)));
        let mut outcomes = Vec::with_capacity(past.runs().len() + 2);
        let mut nearest = u32::MAX;
        for run in past.runs() {
            let by_work = distance_by_work(&traits, &run.traits);
            nearest = nearest.min(by_work);
            if run.time > so_far {
                let weight = FULL_WEIGHT * RECENT_JOBS / (RECENT_JOBS + u64::from(run.newer));
                let left = Span(run.time.0 - so_far.0).min(allowed.unwrap_or(Span(u64::MAX)));
                outcomes.push((left, weight >> (by_work + distance_by_request(&traits, &run.traits))));
            }
        }
        // Together a quarter of the nearest work's weight, so that a new name does not shake off a user's past.
        let twentieth = FULL_WEIGHT.checked_shr(nearest).unwrap_or(FULL_WEIGHT) / 20;
        for outcome in [(likely, 3 * twentieth), (late, 2 * twentieth)] {
            outcomes.insert(outcomes.partition_point(|(left, _)| *left < outcome.0), outcome);
        }
        Prediction::from_outcomes(&outcomes)
    }

    /// `outcomes` are the possible times with their weights, the shortest first. There is at least one.
    fn from_outcomes(outcomes: &[(Span, u64)]) -> Prediction {
        let total: u64 = outcomes.iter().map(|(_, weight)| weight).sum();
        let percentile = |percent: u64| {
            let (wanted, mut sum) = (total * percent / 100, 0);
            let reached = outcomes.iter().find(|(_, weight)| {
                sum += weight;
                sum > wanted
            });
            reached.expect("the weights add up to their total").0
        };
        let sum: u128 = outcomes.iter().map(|(left, weight)| u128::from(left.0) * u128::from(*weight)).sum();
        let mean = Span((sum / u128::from(total)) as u64);
        Prediction { mean, median: percentile(50), cautious: percentile(CAUTIOUS_PERCENT), is_learned: true }
    }
}

/// What the end of a job is judged by.
#[derive(Clone, Copy, PartialEq)]
pub enum Basis {
    /// Its time limit and grace. Without a limit, it never ends.
    Limits,
    /// Its user's past jobs if there are any, and else its limit.
    History,
    /// Like `History`, but a job without a limit or a past is expected to run for as long again as it has.
    BestGuess,
}

impl Basis {
    /// When `lease` will be gone, if it runs on from `from`. `by_limit` is when it is certain to be gone.
    pub fn end_of(self, ledger: &Ledger, lease: &Lease, from: Time, by_limit: Time) -> Time {
        if self == Basis::Limits || lease.notice().is_some() {
            return by_limit;
        }
        let prediction = Prediction::of(ledger, lease);
        let is_guessed = self == Basis::BestGuess && lease.request.time_limit.is_none();
        if prediction.is_learned || is_guessed { by_limit.min(from + prediction.median) } else { by_limit }
    }
}
