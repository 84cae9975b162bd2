//! Use over time. Each coordinator samples its own replica, so a new leader has the fleet's
//! past too. Only a leader hears the agents' measurements.

mod store;

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use minicbor::{Decode, Encode};
pub use store::THREAD_PREFIX;

use super::Coordinator;
use super::telemetry::Telemetry;
use super::views::census::gpus;
use crate::config::unix_ms;
use crate::ledger::Ledger;
use crate::model::{AccountOwner, Capacity, FencingToken, Lease, Retained, UserName};
use crate::wire::api::{self, FleetSample};

const STEP: Duration = Duration::from_secs(5);
const STEPS_IN_HOUR: usize = 720;
/// The week has the mean of so many steps, so many times.
const STEPS_IN_MEAN: usize = 120;
const MEANS_IN_WEEK: usize = 1_008;
const QUEUES: usize = 8;
const ATTEMPTS: usize = 20_000;
/// An attempt with so many loses every other one, and is sampled half as often from then on.
const POINTS: usize = 96;

#[derive(Clone, Copy, Encode, Decode)]
struct Point {
    #[n(0)]
    unix_s: u32,
    #[n(1)]
    utilization: Option<f32>,
    #[n(2)]
    used_mib: Option<u32>,
}

#[derive(Default, Encode, Decode)]
struct Series {
    /// Absent if the attempt was over before it was first sampled.
    #[n(0)]
    user: Option<UserName>,
    #[n(1)]
    points: Vec<Point>,
    #[n(2)]
    halvings: u32,
    #[n(3)]
    steps: u64,
}

#[derive(Default)]
struct Past {
    hour: VecDeque<FleetSample>,
    week: VecDeque<FleetSample>,
    steps: usize,
    attempts: BTreeMap<FencingToken, Series>,
}

#[derive(Default)]
pub struct Trends(Arc<Mutex<Past>>);

fn lock(past: &Mutex<Past>) -> MutexGuard<'_, Past> {
    past.lock().expect("a panic stops the process")
}

/// Without what is measured.
pub fn sample(ledger: &Ledger) -> FleetSample {
    let mut sample =
        FleetSample { unix_ms: unix_ms(), gpus: ledger.gpu_count() as f64, ..Default::default() };
    let mut queues = Vec::new();
    for queue_node in ledger.rules().queues().filter(|it| it.queue.parent.is_none()) {
        let tally = ledger.tally(&AccountOwner::Queue(queue_node.name.clone()));
        sample.leased += gpus(tally.held.total());
        sample.waiting += gpus(tally.wanted);
        queues.extend(
            (tally.held.total().0 > 0).then(|| (queue_node.name.to_string(), gpus(tally.held.total()))),
        );
    }
    FleetSample { queues: largest(queues), ..sample }
}

fn largest(mut queues: Vec<(String, f64)>) -> BTreeMap<String, f64> {
    queues.sort_by(|a, b| b.1.total_cmp(&a.1));
    queues.into_iter().take(QUEUES).collect()
}

fn mean(samples: &[&FleetSample]) -> FleetSample {
    let of = |field: fn(&FleetSample) -> Option<f64>| {
        let values: Vec<_> = samples.iter().filter_map(|it| field(it)).collect();
        (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
    };
    let mut queues = BTreeMap::<String, f64>::new();
    for (name, held) in samples.iter().flat_map(|it| &it.queues) {
        *queues.entry(name.clone()).or_default() += held / samples.len() as f64;
    }
    FleetSample {
        unix_ms: samples.last().map_or(0, |it| it.unix_ms),
        gpus: of(|it| Some(it.gpus)).unwrap_or(0.0),
        leased: of(|it| Some(it.leased)).unwrap_or(0.0),
        waiting: of(|it| Some(it.waiting)).unwrap_or(0.0),
        busy: of(|it| it.busy),
        queues: largest(queues.into_iter().collect()),
    }
}

fn push(ring: &mut VecDeque<FleetSample>, sample: FleetSample, most: usize) {
    ring.push_back(sample);
    ring.drain(..ring.len().saturating_sub(most));
}

impl Series {
    fn version(&self) -> u32 {
        self.points.last().map_or(0, |point| point.unix_s)
    }

    fn add(&mut self, point: Point) {
        if self.points.len() == POINTS {
            self.points = self.points.iter().copied().step_by(2).collect();
            self.halvings += 1;
        }
        if self.steps.is_multiple_of(1 << self.halvings) {
            self.points.push(point);
        }
        self.steps += 1;
    }
}

impl Past {
    /// Puts what was sampled before a restart in front of what has been sampled since.
    fn continue_from(&mut self, earlier: Past) {
        let since = std::mem::replace(self, Past { steps: self.steps, ..earlier });
        since.hour.into_iter().for_each(|sample| push(&mut self.hour, sample, STEPS_IN_HOUR));
        since.week.into_iter().for_each(|sample| push(&mut self.week, sample, MEANS_IN_WEEK));
    }

    /// Forgets attempts that are over, each time the oldest of the user who has the most.
    fn make_space_for(&mut self, running: &BTreeMap<FencingToken, Vec<api::Usage>>) {
        if self.attempts.len() + running.len() <= ATTEMPTS {
            return;
        }
        let (mut over, nobody) = (Retained::default(), UserName::from(""));
        for (&token, series) in self.attempts.iter().filter(|(token, _)| !running.contains_key(token)) {
            over.push(series.user.as_ref().unwrap_or(&nobody), token, 1);
        }
        let capacity = Capacity { per_user: ATTEMPTS, total: ATTEMPTS.saturating_sub(running.len()) };
        while let Some(token) = over.pop_excess(&nobody, capacity) {
            self.attempts.remove(&token);
        }
    }

    fn add(
        &mut self,
        sample: FleetSample,
        attempts: BTreeMap<FencingToken, Vec<api::Usage>>,
        users: &BTreeMap<FencingToken, UserName>,
    ) {
        let unix_s = (sample.unix_ms / 1_000) as u32;
        push(&mut self.hour, sample, STEPS_IN_HOUR);
        self.steps += 1;
        if self.steps.is_multiple_of(STEPS_IN_MEAN) {
            let mean = mean(&self.hour.range(self.hour.len() - STEPS_IN_MEAN..).collect::<Vec<_>>());
            push(&mut self.week, mean, MEANS_IN_WEEK);
        }
        self.make_space_for(&attempts);
        for (token, nodes) in attempts {
            let total: Option<f64> = nodes.iter().map(|it| it.utilization).sum();
            let used_mib: Option<u64> = nodes.iter().map(|it| it.used_mib).sum();
            if self.attempts.len() < ATTEMPTS || self.attempts.contains_key(&token) {
                let new = || Series { user: users.get(&token).cloned(), ..Series::default() };
                self.attempts.entry(token).or_insert_with(new).add(Point {
                    unix_s,
                    utilization: total.map(|total| (total / nodes.len() as f64) as f32),
                    used_mib: used_mib.map(|mib| mib.try_into().unwrap_or(u32::MAX)),
                });
            }
        }
    }
}

impl Trends {
    fn record(&self, ledger: &Ledger, telemetry: &Telemetry) {
        let (mut sample, mut measured) = (sample(ledger), Vec::new());
        telemetry.each(|node| {
            node.gpus
                .values()
                .filter_map(|it| it.utilization)
                .for_each(|it| *sample.busy.get_or_insert(0.0) += it);
            measured.extend(node.attempts.iter().map(|(&token, &usage)| (token, usage)));
        });
        let mut attempts = BTreeMap::<_, Vec<_>>::new();
        measured.into_iter().for_each(|(token, usage)| attempts.entry(token).or_default().push(usage));
        let holders = ledger.all_holders().take_while(|_| !attempts.is_empty());
        let users = holders.filter_map(|lease| Some((lease.held()?.token, lease.user.clone()))).collect();
        lock(&self.0).add(sample, attempts, &users);
    }

    pub fn of_fleet(&self, week: bool) -> api::Trend {
        let past = lock(&self.0);
        let (samples, steps) =
            if week { (&past.week, STEPS_IN_MEAN * MEANS_IN_WEEK) } else { (&past.hour, STEPS_IN_HOUR) };
        // Samples from before a long stop are still there.
        let since = unix_ms().saturating_sub(steps as u64 * STEP.as_millis() as u64);
        api::Trend {
            fleet: samples.iter().filter(|sample| sample.unix_ms >= since).cloned().collect(),
            job: Vec::new(),
        }
    }

    pub fn of_job(&self, lease: &Lease) -> api::Trend {
        let over = lease.job.iter().flat_map(|job| &job.past).map(|it| (it.number, it.token));
        let (past, mut job) = (lock(&self.0), Vec::new());
        for (attempt, token) in over.chain(lease.held().map(|grant| (grant.attempt, grant.token))) {
            job.extend(past.attempts.get(&token).iter().flat_map(|it| &it.points).map(|it| api::JobSample {
                unix_ms: u64::from(it.unix_s) * 1_000,
                attempt,
                gpu_utilization: it.utilization.map(f64::from),
                gpu_memory_used_mib: it.used_mib.map(u64::from),
            }));
        }
        api::Trend { fleet: Vec::new(), job }
    }
}

impl Coordinator {
    pub(super) async fn keep_trends(&self) -> Infallible {
        if let Err(error) = store::start(self.dir.clone(), self.trends.0.clone()) {
            tracing::warn!("the plots will not outlast a restart: {error}");
        }
        loop {
            tokio::time::sleep(STEP).await;
            // One that is catching up would sample the past.
            if self.is_current() {
                let own = self.clone();
                let record = move || own.trends.record(&own.member.replica.applied().ledger, &own.telemetry);
                let _stopping = tokio::task::spawn_blocking(record).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_life_is_kept_whole_within_the_limits() {
        let (mut past, usage) = (Past::default(), api::Usage { utilization: Some(0.5), used_mib: Some(8) });
        for step in 0..3_000 {
            let sample =
                FleetSample { unix_ms: step * 5_000, leased: (step % 2) as f64, ..Default::default() };
            // Each of the last 30 steps brings 1,000 short attempts.
            let tokens = step.checked_sub(2_970).map_or(0..0, |late| 2 + late * 1_000..1_002 + late * 1_000);
            let short = tokens.map(|token| (token, vec![usage]));
            past.add(
                sample,
                short.chain([(1, vec![usage, usage])]).collect(),
                &BTreeMap::from([(3, "ada".into())]),
            );
        }
        assert_eq!((past.hour.len(), past.week.len(), past.week[24].leased), (STEPS_IN_HOUR, 25, 0.5));
        assert_eq!(past.attempts.len(), ATTEMPTS);
        assert!(past.attempts.contains_key(&30_001) && !past.attempts.contains_key(&2));
        assert!(past.attempts.contains_key(&3), "the attempts of others have pushed out the only one of ada");
        let points = &past.attempts[&1].points;
        assert_eq!((points.len(), points[0].unix_s, points[93].unix_s), (94, 0, 93 * 32 * 5));
        assert_eq!((points[0].utilization, points[0].used_mib), (Some(0.5), Some(16)));

        let (dir, past) = (tempfile::tempdir().unwrap(), Mutex::new(past));
        let mut store = store::Store::open(dir.path()).unwrap();
        assert_eq!(store.save(&past).unwrap(), STEPS_IN_HOUR + 25 + ATTEMPTS);
        lock(&past).attempts.remove(&3);
        assert_eq!(store.save(&past).unwrap(), 0);
        let loaded = store.load().unwrap();
        assert_eq!((&loaded.hour, loaded.attempts.len()), (&lock(&past).hour, ATTEMPTS - 1));
        assert_eq!(loaded.attempts[&1].points.len(), 94);
    }
}
