//! Advises a job's checkpoint interval and its number of spares.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Fault, FaultSource, Scenario, Training};
use crate::model::{RecoveryPolicy, Span, limits};

/// How many histories of faults the advice is drawn from.
const HISTORIES: u64 = 100;

/// The time of work between two saves that loses the least to saving and redoing together.
///
/// Young's estimate is the root of 2 × save × MTBF ("A first order approximation to the optimum checkpoint
/// interval", 1974). The further terms are Daly's ("A higher order estimate of the optimum checkpoint interval
/// for restart dumps", 2006), and matter when a save takes a good part of the time between faults.
pub fn advised_interval(save: Span, mtbf: Span) -> Span {
    let (save, mtbf) = (save.0 as f64, mtbf.0 as f64);
    let ratio = save / (2.0 * mtbf);
    let interval = match ratio < 1.0 {
        true => (2.0 * save * mtbf).sqrt() * (1.0 + ratio.sqrt() / 3.0 + ratio / 9.0) - save,
        false => mtbf,
    };
    Span(interval as u64)
}

/// Their seeds count down from the highest, so that the advice knows nothing of the faults of the runs.
fn histories<'a>(scenario: &'a Scenario, source: &'a FaultSource) -> impl Iterator<Item = Vec<Fault>> + 'a {
    (0..HISTORIES).map(|history| scenario.faults(source, u64::MAX - history))
}

/// Half the interval of `training`, that interval and twice that, each with its mean goodput at the limit.
pub fn try_intervals(scenario: &Scenario, source: &FaultSource, training: Training) -> [(Span, f64); 3] {
    let interval = training.interval().0;
    let mut trials = [interval / 2, interval, interval * 2].map(|it| (training.saving_every(Span(it)), 0.0));
    for faults in histories(scenario, source) {
        for (training, sum) in &mut trials {
            *sum += scenario.limit(*training, &faults).times.goodput();
        }
    }
    trials.map(|(training, sum)| (training.interval(), sum / HISTORIES as f64))
}

/// The fewest spares with which the job finds one ready at every fault, in 99 of 100 runs. They are no more
/// than the fleet has and the default policy allows.
///
/// The histories are drawn, since a formula would miss the faults of a log that come together.
pub fn advised_spares(scenario: &Scenario, source: &FaultSource) -> u32 {
    let mut needed: Vec<_> =
        histories(scenario, source).map(|faults| most_spares_in_use(scenario, &faults)).collect();
    needed.sort_by_key(|&count| Reverse(count));
    let allowed = RecoveryPolicy::DEFAULT.most_spares(scenario.job_nodes).min(limits::SPARES);
    needed[1].min(allowed).min(scenario.fleet.len() as u32 - scenario.job_nodes)
}

/// A spare that was used is there again once the failed node is repaired, or another node's jobs have ended.
fn most_spares_in_use(scenario: &Scenario, faults: &[Fault]) -> u32 {
    let (mut back_at, mut most) = (BinaryHeap::new(), 0);
    for fault in faults.iter().filter(|fault| scenario.is_hit_by(fault)) {
        let Some(repair) = fault.repair else { continue };
        while back_at.peek().is_some_and(|&Reverse(time)| time < fault.at) {
            back_at.pop();
        }
        back_at.push(Reverse(fault.at + repair.min(scenario.others_run)));
        most = most.max(back_at.len() as u32);
    }
    most
}
