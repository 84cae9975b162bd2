//! The other users, who always have jobs waiting for whatever the large job does not hold.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::Scenario;
use super::engine::ending;
use super::faults::exponential;
use crate::model::{
    Command, EndingKind, LeaseId, Part, RecoveryPolicy, Shape, Span, Time, TracedJob, UserName, count,
};
use crate::sim::replay::cluster::Cluster;

/// The first of them gives its jobs a grace that is short enough to borrow spares.
const USERS: usize = 4;
/// Each user keeps so many jobs waiting, until all together ask for `DEMAND` times the GPUs beside the large job.
const WAITING_JOBS: usize = 2;
const DEMAND: u64 = 2;
/// The sizes of their jobs in GPUs, which are equally likely.
const SIZES: [u32; 6] = [1, 2, 4, 8, 16, 32];
/// Their jobs end only at so many moments in each mean run time, which saves the scheduler most of its passes.
const MOMENTS: u64 = 16;

pub struct Others {
    rng: Rng,
    mean_run: Span,
    gpus_per_node: u32,
    /// The nodes beside the large job.
    nodes: u32,
    users: [User; USERS],
    jobs: BTreeMap<LeaseId, Job>,
    /// When each attempt ends.
    agenda: BTreeSet<(Time, LeaseId)>,
    /// In GPU-microseconds, of the attempts that are over.
    held: u128,
    pub preempted: u32,
}

#[derive(Clone, Copy, Default)]
struct User {
    waiting_jobs: usize,
    /// Of the jobs that wait or run.
    gpus: u64,
}

struct Job {
    user: usize,
    gpus: u64,
    /// These jobs lose no work when they are stopped.
    left: Span,
    attempt: Option<Attempt>,
}

#[derive(Clone, Copy)]
struct Attempt {
    start: Time,
    end: Time,
}

impl Others {
    pub fn new(scenario: &Scenario, seed: u64) -> Others {
        Others {
            // The faults are drawn from the seed itself.
            rng: Rng::with_seed(seed).fork(),
            mean_run: scenario.others_run,
            gpus_per_node: scenario.fleet[0].gpus.len() as u32,
            nodes: scenario.fleet.len() as u32 - scenario.job_nodes,
            users: Default::default(),
            jobs: BTreeMap::new(),
            agenda: BTreeSet::new(),
            held: 0,
            preempted: 0,
        }
    }

    /// About how many jobs they submit in a run.
    pub fn expected_jobs(scenario: &Scenario) -> u64 {
        let gpus = (scenario.fleet.len() - scenario.job_nodes as usize) * scenario.fleet[0].gpus.len();
        let at_once = gpus as f64 * SIZES.len() as f64 / f64::from(SIZES.iter().sum::<u32>());
        (at_once * (1.0 + scenario.duration.0 as f64 / scenario.others_run.0 as f64)) as u64
    }

    fn gpus(&self) -> u64 {
        u64::from(self.nodes) * u64::from(self.gpus_per_node)
    }

    fn between_moments(&self) -> Span {
        Span::millis(self.mean_run.as_millis() / MOMENTS)
    }

    pub fn next_end(&self) -> Option<Time> {
        self.agenda.first().map(|(end, _)| *end)
    }

    /// The part of the GPU time beside the large job that they have held so far.
    pub fn busy(&self, now: Time) -> f64 {
        let running = self.jobs.values().filter_map(|job| Some((job.gpus, now - job.attempt?.start)));
        let running: u128 = running.map(|(gpus, ran)| u128::from(gpus) * u128::from(ran.0)).sum();
        (self.held + running) as f64 / (self.gpus() as f64 * now.0 as f64).max(1.0)
    }

    /// Submits a job for each user who has too few waiting. Returns whether any had.
    pub fn submit(&mut self, cluster: &mut Cluster) -> Result<bool, String> {
        let (most_gpus, submitted) = ((DEMAND * self.gpus()).div_ceil(USERS as u64), self.jobs.len());
        for user in 0..USERS {
            if self.users[user].waiting_jobs < WAITING_JOBS && self.users[user].gpus < most_gpus {
                self.submit_for(user, cluster)?;
            }
        }
        Ok(self.jobs.len() > submitted)
    }

    fn submit_for(&mut self, user: usize, cluster: &mut Cluster) -> Result<(), String> {
        let size = SIZES[self.rng.u32(..SIZES.len() as u32) as usize];
        // A job that needed most of a small fleet would keep it idle.
        let nodes = size.div_ceil(self.gpus_per_node).min(self.nodes.div_ceil(USERS as u32));
        let gpus = size.min(self.gpus_per_node);
        let job = TracedJob {
            name: "other".into(),
            user: UserName::from(format!("other-{user}").as_str()),
            submit: cluster.now,
            run: Span(exponential(&mut self.rng, self.mean_run).0 + self.between_moments().0),
            shape: Shape { nodes, ..Shape::default_job(gpus) },
            priority: 0,
            time_limit: None,
            queue: None,
            class: None,
        };
        let grace = (user == 0).then_some(RecoveryPolicy::DEFAULT.spare_grace);
        let id = cluster.submit_with(&job, |request, _| request.grace = grace)?;
        let id =
            id.map_err(|why| format!("another user's job on {} was refused: {why}", count(nodes, "node")))?;
        let gpus = u64::from(nodes * gpus);
        self.jobs.insert(id, Job { user, gpus, left: job.run, attempt: None });
        self.users[user].waiting_jobs += 1;
        self.users[user].gpus += gpus;
        Ok(())
    }

    /// Ends the attempts whose work is done, or whose grace is over.
    pub fn end_due(&mut self, cluster: &mut Cluster) -> Result<(), String> {
        while let Some(&(_, id)) = self.agenda.first().filter(|(end, _)| *end <= cluster.now) {
            self.agenda.pop_first();
            let job = self.jobs.get_mut(&id).expect("only live jobs are on the agenda");
            let ran = cluster.now - job.attempt.take().expect("only attempts are on the agenda").start;
            self.held += u128::from(job.gpus) * u128::from(ran.0);
            job.left.0 -= ran.0;

            let lease = cluster.ledger().lease(id).expect("an attempt's lease is live").clone();
            let is_done = job.left.0 == 0;
            let ending = ending(if is_done { EndingKind::Succeeded } else { EndingKind::Failed }, !is_done);
            let token = lease.held().expect("an attempt has a grant").token;
            let parts = lease.slices().iter().map(|it| Part { lease: id, token, node: it.node.clone() });
            cluster.apply(parts.map(|part| Command::Finish { part, ending: ending.clone() }))?;

            self.preempted += u32::from(lease.notice().is_some_and(|notice| notice.cause.is_preemption()));
            if cluster.ledger().lease(id).is_some_and(|lease| lease.is_queued()) {
                self.users[job.user].waiting_jobs += 1;
            } else {
                self.users[job.user].gpus -= job.gpus;
                self.jobs.remove(&id);
            }
        }
        Ok(())
    }

    /// Starts the job if it has been granted, and plans its end.
    pub fn follow(&mut self, cluster: &Cluster, id: LeaseId) {
        let between_moments = self.between_moments();
        let lease = cluster.ledger().lease(id).filter(|lease| lease.held().is_some());
        let Some((job, lease)) = self.jobs.get_mut(&id).zip(lease) else { return };
        let start = match job.attempt {
            Some(attempt) => {
                self.agenda.remove(&(attempt.end, id));
                attempt.start
            }
            None => {
                self.users[job.user].waiting_jobs -= 1;
                cluster.now
            }
        };
        // A job gives up the part of its work that would pass the last moment before its end.
        let done = Time((start + job.left).0 / between_moments.0 * between_moments.0).max(cluster.now);
        job.left = done - start;
        let end = done.min(lease.notice().map_or(Time::NEVER, |notice| notice.evict_at));
        job.attempt = Some(Attempt { start, end });
        self.agenda.insert((end, id));
    }
}
