//! The figures of a run. Times are in seconds.

use std::collections::BTreeMap;

use super::{Audit, Fate, Record, Run, Setup, Stint, Why};
use crate::model::{GpuNeed, Ppm, Shape, Span, Time, UserName};

/// The classes of jobs by their GPUs. Part of a GPU counts as one.
pub const SIZES: [&str; 5] = ["0", "1", "2-7", "8-63", "64+"];

#[derive(Debug)]
pub struct Figures {
    pub jobs: usize,
    pub completed: usize,
    pub timed_out: usize,
    pub refused: usize,
    pub stuck: usize,
    /// Of all jobs but the refused.
    pub waits: Waits,
    /// In the order of [`SIZES`].
    pub waits_by_size: [Waits; 5],
    pub waits_by_queue: BTreeMap<String, Waits>,
    pub waits_by_user: BTreeMap<String, Waits>,
    /// From the first submission to the last end.
    pub makespan: f64,
    /// The part of the fleet's GPU time that jobs held, over the makespan.
    pub utilization: f64,
    /// The same up to the last submission, which leaves out the tail in which the fleet drains.
    pub utilization_while_arriving: Option<f64>,
    /// Jain's index over users, of the GPU time that each held over that which they held or waited for.
    pub fairness: Option<f64>,
    pub preemptions: usize,
    /// Attempts that ended because a node went down.
    pub interruptions: usize,
    /// All that jobs held, with what was lost.
    pub gpu_hours: f64,
    pub gpu_hours_lost_to_preemption: f64,
    pub gpu_hours_lost_to_faults: f64,
    pub estimates: Errors,
    /// Of the same starts, had they been estimated from time limits alone.
    pub estimates_by_limits: Errors,
    pub audit: Audit,
}

/// A distribution of lengths of time.
#[derive(Clone, Debug, Default)]
pub struct Waits {
    sorted: Vec<f64>,
}

/// How good the estimated starts were.
#[derive(Debug)]
pub struct Errors {
    /// The jobs that did not start at once.
    pub asked: usize,
    /// Those that got no estimate.
    pub unanswered: usize,
    /// Of those that got one and started.
    pub absolute: Waits,
    /// The part of those that started no later than told.
    pub kept: Option<f64>,
}

fn seconds(span: Span) -> f64 {
    span.0 as f64 / 1e6
}

fn gpus(amount: Ppm) -> f64 {
    amount.0 as f64 / 1e6
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

fn size_class(shape: &Shape) -> usize {
    let devices = shape.gpus.devices() * shape.nodes as usize;
    [1, 2, 8, 64].iter().filter(|&&least| devices >= least).count()
}

fn grouped<'a>(waits: impl Iterator<Item = (&'a str, Span)>) -> BTreeMap<String, Waits> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    waits.for_each(|(name, wait)| groups.entry(name).or_default().push(wait));
    groups.into_iter().map(|(name, waits)| (name.to_string(), Waits::from_iter(waits))).collect()
}

impl FromIterator<Span> for Waits {
    fn from_iter<T: IntoIterator<Item = Span>>(spans: T) -> Waits {
        let mut sorted: Vec<_> = spans.into_iter().map(seconds).collect();
        sorted.sort_by(f64::total_cmp);
        Waits { sorted }
    }
}

impl Waits {
    pub fn count(&self) -> usize {
        self.sorted.len()
    }

    pub fn mean(&self) -> Option<f64> {
        ratio(self.sorted.iter().sum(), self.count() as f64)
    }

    /// The least value that `percent` in a hundred do not exceed.
    pub fn percentile(&self, percent: usize) -> Option<f64> {
        self.sorted.get((self.count() * percent).div_ceil(100).saturating_sub(1)).copied()
    }

    pub fn max(&self) -> Option<f64> {
        self.sorted.last().copied()
    }

    /// The part that is no longer than `seconds`.
    pub fn part_within(&self, seconds: f64) -> Option<f64> {
        ratio(self.sorted.partition_point(|&it| it <= seconds) as f64, self.count() as f64)
    }
}

impl Figures {
    pub fn of(setup: Setup<'_>, run: &Run) -> Figures {
        let admitted = || setup.jobs.iter().zip(&run.jobs).filter(|(_, record)| record.was_admitted());
        let with_fate = |fate: Fate| run.jobs.iter().filter(|record| record.fate == fate).count();
        let ended = |why: Why| run.stints.iter().filter(move |stint| stint.why == why);
        let lost = |why| ended(why).fold(0.0, |sum, it| sum + gpus(it.gpus) * seconds(it.lost)) / 3_600.0;
        let held_until = |time: Time| run.stints.iter().fold(0.0, |sum, stint| sum + stint.held_until(time));
        let fleet: usize = setup.nodes.iter().map(|node| node.gpus.len()).sum();
        let first = setup.jobs.first().map_or(Time(0), |job| job.submit);
        let utilization = |time: Time| ratio(held_until(time), fleet as f64 * seconds(time - first));

        let of_size = |class| admitted().filter(move |(job, _)| size_class(&job.shape) == class);
        Figures {
            jobs: run.jobs.len(),
            completed: with_fate(Fate::Completed),
            timed_out: with_fate(Fate::TimedOut),
            refused: run.jobs.len() - admitted().count(),
            stuck: with_fate(Fate::Stuck),
            waits: admitted().map(|(_, record)| record.wait).collect(),
            waits_by_size: std::array::from_fn(|class| of_size(class).map(|(_, it)| it.wait).collect()),
            waits_by_queue: grouped(admitted().map(|(_, record)| (&*record.queue, record.wait))),
            waits_by_user: grouped(admitted().map(|(job, record)| (&*job.user, record.wait))),
            makespan: seconds(run.end - first),
            utilization: utilization(run.end).unwrap_or(0.0),
            utilization_while_arriving: setup.jobs.last().and_then(|job| utilization(job.submit)),
            fairness: fairness(setup, run),
            preemptions: ended(Why::Preempted).count(),
            interruptions: ended(Why::NodeDown).count(),
            gpu_hours: held_until(Time::NEVER) / 3_600.0,
            gpu_hours_lost_to_preemption: lost(Why::Preempted),
            gpu_hours_lost_to_faults: lost(Why::NodeDown),
            estimates: Errors::of(&run.jobs, |record| record.estimate),
            estimates_by_limits: Errors::of(&run.jobs, |record| record.estimate_by_limits),
            audit: Audit::of(setup, run),
        }
    }

    pub fn lost_gpu_hours(&self) -> f64 {
        self.gpu_hours_lost_to_preemption + self.gpu_hours_lost_to_faults
    }

    pub fn lost_percent(&self) -> f64 {
        100.0 * ratio(self.lost_gpu_hours(), self.gpu_hours).unwrap_or(0.0)
    }
}

impl Record {
    pub fn was_admitted(&self) -> bool {
        !matches!(self.fate, Fate::Refused(_))
    }
}

impl Stint {
    /// In GPU-seconds.
    fn held_until(&self, time: Time) -> f64 {
        gpus(self.gpus) * seconds(self.end.min(time) - self.start)
    }
}

impl Errors {
    fn of(jobs: &[Record], estimate: fn(&Record) -> Option<Option<Time>>) -> Errors {
        let pairs = || jobs.iter().filter_map(|record| estimate(record).flatten().zip(record.first_start));
        Errors {
            asked: jobs.iter().filter(|record| estimate(record).is_some()).count(),
            unanswered: jobs.iter().filter(|record| estimate(record) == Some(None)).count(),
            absolute: pairs().map(|(told, start)| Span(told.0.abs_diff(start.0))).collect(),
            kept: ratio(pairs().filter(|(told, start)| start <= told).count() as f64, pairs().count() as f64),
        }
    }
}

fn fairness(setup: Setup<'_>, run: &Run) -> Option<f64> {
    let mut users = BTreeMap::<&UserName, (f64, f64)>::new();
    for stint in &run.stints {
        users.entry(&setup.jobs[stint.job].user).or_default().0 += stint.held_until(Time::NEVER);
    }
    for (job, record) in setup.jobs.iter().zip(&run.jobs) {
        let size = if let GpuNeed::Memory(_) = job.shape.gpus { Ppm::WHOLE } else { job.shape.least_gpus() };
        users.entry(&job.user).or_default().1 += gpus(size) * seconds(record.wait);
    }
    let served: Vec<_> = users.values().filter_map(|(held, waited)| ratio(*held, held + waited)).collect();
    let squares: f64 = served.iter().map(|part| part * part).sum();
    ratio(served.iter().sum::<f64>().powi(2), served.len() as f64 * squares)
}
