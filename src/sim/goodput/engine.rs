//! Moves time from one event to the next, and plays the large job and the agents of its nodes.
//!
//! The agents report only what changes a decision or the ledger's timeline. So of an attempt's
//! checkpoints only the last is reported, and its steps are reported when it stops.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::others::Others;
use super::training::Position;
use super::{Fault, Recovery, Run, Scenario, Training};
use crate::model::{
    Activity, Cause, Command, Ending, EndingKind, FaultKind, FencingToken, Lease, LeaseId, NodeName, OnLost,
    Pace, Part, Phase, Policy, RecoveryPolicy, Shape, Span, Stall, Steps, Time, TracedJob, Unit, limits,
};
use crate::schedule::Planner;
use crate::sim::replay::cluster::Cluster;
use crate::sim::replay::{Setup, TimeLimits};

/// The reports, commits and process starts of one restart, which the simulated ledger takes no time for.
const START_LATENCY: Span = Span::secs(5);
/// Any date will do, but the ledger takes zero for none.
const START_UNIX_MS: u64 = 1_704_067_200_000;

pub struct Engine<'a> {
    scenario: &'a Scenario,
    /// The scenario's, with the latency of a start in its load time.
    training: Training,
    stall: Option<Stall>,
    cluster: Cluster,
    others: Others,
    /// Those that have yet to come.
    faults: &'a [Fault],
    /// The node in each of the places that faults come to, and the place of each node.
    places: Vec<NodeName>,
    place_of: BTreeMap<NodeName, usize>,
    /// The nodes that are lost or under repair.
    down: BTreeSet<NodeName>,
    /// Those of them that are lost, and have not been given up yet.
    silent: BTreeSet<NodeName>,
    node_events: BTreeSet<(Time, NodeEvent, NodeName)>,
    job: LeaseId,
    attempt: Option<Attempt>,
    /// The end of the job's last attempt.
    idle_since: Time,
    /// The steps that its last checkpoint holds.
    saved_steps: u64,
    run: Run,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum NodeEvent {
    TtlOver,
    Repaired,
}

#[derive(Clone, Copy)]
struct Attempt {
    token: FencingToken,
    start: Time,
    /// When a fault stopped its work.
    broken: Option<Time>,
    noticed: Option<Time>,
    next: Option<(Time, Action)>,
}

/// What the job or its agents do next.
#[derive(Clone, Copy)]
enum Action {
    ReportCheckpoint,
    ReportStall,
    /// The rank's own timeout ends its hang.
    TimeOut(usize),
    /// The other ranks wait in a collective, so they use all of the grace and save nothing.
    Kill,
}

pub(super) fn ending(kind: EndingKind, was_noticed: bool) -> Ending {
    Ending { kind, code: None, message: None, was_noticed, ran: None, used: None, killed: None }
}

impl Scenario {
    /// What the job's agents see of it: its start takes longer than its load time alone.
    pub fn training_under_agents(&self) -> Training {
        Training { load: Span(self.training.load.0 + START_LATENCY.0), ..self.training }
    }

    /// About how many jobs the other users submit in a run.
    pub fn other_jobs(&self) -> u64 {
        Others::expected_jobs(self)
    }
}

impl<'a> Engine<'a> {
    pub fn new(
        scenario: &'a Scenario,
        recovery: Recovery,
        faults: &'a [Fault],
        seed: u64,
    ) -> Result<Self, String> {
        let is_in_place = recovery == Recovery::InPlace;
        let policy = Policy {
            recovery: (!is_in_place)
                .then(|| Box::new(RecoveryPolicy { hold: Span(0), ..RecoveryPolicy::DEFAULT })),
            priority_over_others: scenario.preempts.then_some(true),
            ..Policy::default()
        };
        let nodes = &scenario.fleet;
        let setup = Setup {
            jobs: &[],
            nodes,
            outages: &[],
            checkpoint: Span(0),
            start_unix_ms: START_UNIX_MS,
            time_limits: TimeLimits::Trace,
        };
        let mut cluster = Cluster::new(setup, &policy, None)?;
        let job = TracedJob {
            name: "training".into(),
            user: "trainer".into(),
            submit: Time(0),
            run: scenario.duration,
            shape: Shape { nodes: scenario.job_nodes, ..Shape::default_job(nodes[0].gpus.len() as u32) },
            priority: scenario.preempts.into(),
            time_limit: None,
            queue: None,
            class: None,
        };
        let stall = Some(scenario.stall).filter(|_| recovery != Recovery::RequeueUnwatched);
        let job = cluster.submit_with(&job, |request, spec| {
            (request.time_limit, request.grace, request.ttl) = (None, Some(scenario.grace), scenario.ttl);
            (spec.on_lost, spec.stall) = (OnLost::Freeze, stall);
            spec.spares = Some(scenario.spares).filter(|&spares| is_in_place && spares > 0);
            // Requeueing is shown at its best, so it never fails for lack of retries.
            spec.retries = if is_in_place { scenario.retries } else { limits::RETRIES };
        })?;
        let places: Vec<_> = nodes.iter().map(|node| node.name.clone()).collect();
        Ok(Engine {
            scenario,
            training: scenario.training_under_agents(),
            stall,
            cluster,
            others: Others::new(scenario, seed),
            faults,
            place_of: places.iter().cloned().zip(0..).collect(),
            places,
            down: BTreeSet::new(),
            silent: BTreeSet::new(),
            node_events: BTreeSet::new(),
            job: job.map_err(|why| format!("the job is refused: {why}"))?,
            attempt: None,
            idle_since: Time(0),
            saved_steps: 0,
            run: Run::default(),
        })
    }

    pub fn run(mut self) -> Result<Run, String> {
        let end = Time(0) + self.scenario.duration;
        self.settle()?;
        while let Some(now) = self.next_event().filter(|&now| now < end && self.run.failed_at.is_none()) {
            self.cluster.now = now;
            self.others.end_due(&mut self.cluster)?;
            self.act_if_due()?;
            while let Some((fault, later)) = self.faults.split_first().filter(|(it, _)| it.at <= now) {
                self.faults = later;
                self.strike(fault)?;
                self.follow_job()?;
            }
            while let Some((_, event, node)) = self.node_events.first().filter(|it| it.0 <= now).cloned() {
                self.node_events.pop_first();
                self.on_node_event(event, node)?;
                self.follow_job()?;
            }
            self.settle()?;
        }
        self.run.others_busy = self.others.busy(self.run.failed_at.unwrap_or(end));
        self.run.others_preempted = self.others.preempted;
        self.close(end)
    }

    fn next_event(&self) -> Option<Time> {
        let times = [
            self.attempt.and_then(|attempt| attempt.next).map(|(time, _)| time),
            self.faults.first().map(|fault| fault.at),
            self.node_events.first().map(|(time, ..)| *time),
            self.others.next_end(),
            self.cluster.wake_at(),
        ];
        // The timeline counts whole milliseconds.
        times.into_iter().flatten().min().map(|time| Time(0) + Span::millis(time.0.div_ceil(1_000)))
    }

    /// Lets the scheduler decide, and the other users answer with new jobs, until neither has more to do.
    fn settle(&mut self) -> Result<(), String> {
        loop {
            self.cluster.settle()?;
            self.follow_job()?;
            for id in self.cluster.take_changed() {
                self.others.follow(&self.cluster, id);
            }
            if !self.others.submit(&mut self.cluster)? {
                return Ok(());
            }
        }
    }

    /// While a copy of this lives, each change of the job clones all its slices.
    fn lease(&self) -> &Arc<Lease> {
        self.cluster.ledger().lease(self.job).expect("its user has no other job to push it out")
    }

    /// The job's part on `node`, if it has processes there that the agent can report on.
    fn part_on(&self, node: &NodeName) -> Option<Part> {
        let token = self.lease().token_on(node).filter(|_| !self.silent.contains(node))?;
        Some(Part { lease: self.job, token, node: node.clone() })
    }

    /// Like [`Engine::part_on`], for all its nodes.
    fn parts(&self) -> Vec<Part> {
        let lease = self.lease();
        let Some((job, grant)) = lease.job.as_ref().zip(lease.held()) else { return Vec::new() };
        let nodes = grant.slices.iter().map(|slice| &slice.node);
        let at_work = nodes.filter(|node| !job.progress.gone.contains(*node) && !self.silent.contains(*node));
        at_work.map(|node| Part { lease: self.job, token: grant.token, node: node.clone() }).collect()
    }

    /// Where the attempt's work stands now, or stood at its fault.
    fn position(&self, attempt: Attempt) -> Option<Position> {
        self.training.position(attempt.broken.unwrap_or(self.cluster.now) - attempt.start)
    }

    /// What each of the job's nodes would report now.
    fn activity(&self, attempt: Attempt) -> Activity {
        let (now, position) = (self.cluster.now, self.position(attempt));
        let age = now - attempt.start;
        let since_fault = now - attempt.broken.unwrap_or(now);
        let quiet = position.map_or(age, |position| Span(position.quiet.0 + since_fault.0));
        let pace = self.pace(position);
        let steps = position.map(|position| Steps {
            last: self.saved_steps + position.steps,
            pace,
            startup: self.training.load,
            typical: None,
        });
        let may_still_save = self.stall.is_some_and(|stall| quiet < stall.allowance());
        Activity {
            age,
            quiet,
            is_stalled: self.stall.is_some_and(|stall| stall.is_exceeded(age, quiet, pace)),
            is_saving: position.is_some_and(|position| position.is_saving) && may_still_save,
            steps,
            evidence: Vec::new(),
        }
    }

    /// The job reports the step that it has loaded, and then each that it takes.
    fn pace(&self, position: Option<Position>) -> Pace {
        let restarts = self.lease().job.as_ref().and_then(|job| job.restarts.as_ref());
        let earlier = restarts.map_or(Span(0), |restarts| restarts.longest_pause);
        let steps = position.map_or(0, |position| position.steps + 1);
        Pace { steps, longest_pause: if steps > 1 { earlier.max(self.training.step) } else { earlier } }
    }

    /// The first time at which the nodes of an attempt that hangs from now on all call it stalled.
    fn stalls_at(&self, attempt: Attempt, stall: Stall) -> Time {
        let position = self.position(attempt);
        let limit = stall.limit_at(self.pace(position));
        let Some(position) = position else { return attempt.start + limit.max(stall.allowance()) };
        let limit = if position.is_saving { limit.max(stall.allowance()) } else { limit };
        Time(self.cluster.now.0 - position.quiet.0) + limit
    }

    fn strike(&mut self, fault: &Fault) -> Result<(), String> {
        let (node, now) = (self.places[fault.place].clone(), self.cluster.now);
        if self.down.contains(&node) {
            return Ok(());
        }
        let part = self.part_on(&node);
        let is_silent = fault.kind == FaultKind::Lost && part.is_some();
        if let Some((part, mut attempt)) = part.zip(self.attempt) {
            if attempt.broken.is_none() {
                attempt.next = match (fault.kind, self.stall) {
                    (FaultKind::Hang, Some(stall)) => {
                        Some((self.stalls_at(attempt, stall), Action::ReportStall))
                    }
                    (FaultKind::Hang, None) => {
                        Some((now + self.scenario.hang_timeout, Action::TimeOut(fault.place)))
                    }
                    _ => None,
                };
                attempt.broken = Some(now);
                self.attempt = Some(attempt);
                self.report_steps(attempt, &part, false)?;
            }
            if fault.kind == FaultKind::Crash && attempt.noticed.is_none() {
                self.end_parts(attempt, vec![part], false)?;
            }
        }
        let Some(repair) = fault.repair else { return Ok(()) };
        self.down.insert(node.clone());
        let found = if is_silent { now + self.scenario.ttl } else { now };
        self.node_events.insert(((now + repair).max(found), NodeEvent::Repaired, node.clone()));
        if is_silent {
            self.silent.insert(node.clone());
            self.node_events.insert((found, NodeEvent::TtlOver, node.clone()));
            return self.cluster.apply([Command::Heartbeat(node)]);
        }
        self.take_out(node, fault.kind)
    }

    /// Closes the node, and moves its jobs off it. A health check that finds a broken link does not stop a job.
    fn take_out(&mut self, node: NodeName, kind: FaultKind) -> Result<(), String> {
        let unit = Unit::Node(node.clone());
        let holders = self.cluster.ledger().holders_of(&unit).map(|lease| lease.id);
        let evicted: Vec<_> = holders.filter(|&id| id != self.job || kind != FaultKind::Hang).collect();
        let evict =
            |&lease: &LeaseId| Command::Evict { lease, cause: Cause::Fault("its node is sick".into()) };
        let close = Command::Blame { node, problem: "it is being repaired".into() };
        self.cluster.apply([close].into_iter().chain(evicted.iter().map(evict)))?;
        evicted.into_iter().for_each(|id| self.others.follow(&self.cluster, id));
        Ok(())
    }

    fn on_node_event(&mut self, event: NodeEvent, node: NodeName) -> Result<(), String> {
        match event {
            NodeEvent::TtlOver => {
                self.silent.remove(&node);
                self.cluster.apply([Command::Silence(node)])
            }
            NodeEvent::Repaired => {
                self.down.remove(&node);
                self.cluster.apply([Command::Open(node)])
            }
        }
    }

    fn act_if_due(&mut self) -> Result<(), String> {
        let now = self.cluster.now;
        let Some(current) = &mut self.attempt else { return Ok(()) };
        let Some((_, action)) = current.next.take_if(|(time, _)| *time <= now) else { return Ok(()) };
        let attempt = *current;
        match action {
            Action::ReportCheckpoint => {
                let count = self.position(attempt).map_or(0, |position| position.checkpoints);
                let part = self.part_on(&self.places[0]);
                self.cluster.apply(part.map(|part| Command::Checkpointed { part, count }))?;
            }
            Action::ReportStall => {
                let (activity, parts) = (self.activity(attempt), self.parts());
                self.cluster.report(|planner| {
                    parts.iter().for_each(|part| planner.follow_activity(part, &activity, false));
                })?;
                if self.lease().is_running() && self.silent.is_empty() {
                    return Err(format!(
                        "the leader did not find the job hung, {} into the run",
                        Span(now.0)
                    ));
                }
            }
            Action::TimeOut(rank) => {
                self.end_parts(attempt, self.part_on(&self.places[rank]).into_iter().collect(), false)?;
            }
            Action::Kill => self.end_parts(attempt, self.parts(), true)?,
        }
        self.follow_job()
    }

    /// All nodes know the same steps, so one of them tells the leader.
    fn report_steps(&mut self, attempt: Attempt, part: &Part, has_ended: bool) -> Result<(), String> {
        let activity = self.activity(attempt);
        self.cluster.report(|planner| planner.follow_activity(part, &activity, has_ended))
    }

    /// Reports that the job's processes have failed on these nodes.
    fn end_parts(&mut self, attempt: Attempt, parts: Vec<Part>, was_noticed: bool) -> Result<(), String> {
        let Some(first) = parts.first() else { return Ok(()) };
        self.report_steps(attempt, first, true)?;
        let ending = ending(EndingKind::Failed, was_noticed);
        let finish = |planner: &mut Planner, part: Part| {
            // Only a rank that fails by itself says something of its node.
            if !was_noticed {
                planner.weigh(&part, &ending, false);
            }
            planner.follow_ending(&part, &ending);
            planner.decide(Command::Finish { part, ending: ending.clone() });
        };
        self.cluster.report(|planner| parts.into_iter().for_each(|part| finish(planner, part)))
    }

    /// Ends, starts and warns the job's attempts as the ledger has decided.
    fn follow_job(&mut self) -> Result<(), String> {
        let (now, lease) = (self.cluster.now, self.lease().clone());
        let token = lease.held().map(|grant| grant.token);
        if let Some(attempt) = self.attempt.take_if(|attempt| Some(attempt.token) != token) {
            self.count_broken_attempt(attempt);
            self.run.failed_at = lease.outcome().map(|_| now);
            self.check_against_ledger()?;
        }
        if let Some(token) = token.filter(|_| self.attempt.is_none()) {
            self.start_attempt(&lease, token);
        }
        let unwarned = self.attempt.as_mut().filter(|attempt| attempt.noticed.is_none());
        if let Some((attempt, notice)) = unwarned.zip(lease.notice()) {
            attempt.broken.get_or_insert(now);
            (attempt.noticed, attempt.next) = (Some(now), Some((notice.evict_at, Action::Kill)));
        }
        Ok(())
    }

    fn start_attempt(&mut self, lease: &Lease, token: FencingToken) {
        let now = self.cluster.now;
        self.run.times.waiting.0 += (now - self.idle_since).0;
        for (rank, slice) in lease.slices().iter().enumerate() {
            if self.places[rank] != slice.node {
                let from = self.place_of.insert(slice.node.clone(), rank).expect("it is in the fleet");
                self.places.swap(rank, from);
                self.place_of.insert(self.places[from].clone(), from);
            }
        }
        let next_fault = self.faults.iter().find(|fault| self.scenario.is_hit_by(fault));
        let last_checkpoint = next_fault.and_then(|fault| {
            let position = self.training.position(fault.at - now).filter(|it| it.checkpoints > 0)?;
            Some((Time(fault.at.0 - position.unsaved.0), Action::ReportCheckpoint))
        });
        self.attempt =
            Some(Attempt { token, start: now, broken: None, noticed: None, next: last_checkpoint });
    }

    fn count_broken_attempt(&mut self, attempt: Attempt) {
        let now = self.cluster.now;
        let (broken, noticed) = (attempt.broken.unwrap_or(now), attempt.noticed.unwrap_or(now));
        let checkpoints = self.position(attempt).map_or(0, |position| position.checkpoints);
        self.saved_steps += checkpoints * self.training.steps_per_checkpoint;
        self.training.count_lost_attempt(&mut self.run.times, broken - attempt.start);
        self.run.times.detection.0 += (noticed - broken).0;
        self.run.times.restart.0 += (now - noticed).0;
        self.run.interruptions += 1;
        self.idle_since = now;
    }

    /// After each attempt, both must have counted the same kept work and the same waiting. They may divide the rest
    /// differently, since the ledger does not know when in a step, a save or a load the fault came.
    fn check_against_ledger(&self) -> Result<(), String> {
        let timeline = self.lease().timeline(self.cluster.ledger().unix_ms()).unwrap_or_default();
        let times = &self.run.times;
        let own = [(Phase::Kept, Span(times.kept.0 + times.saving.0)), (Phase::Waiting, times.waiting)];
        match own.into_iter().find(|&(phase, own)| timeline.total_ms(phase) != own.as_millis()) {
            Some((phase, own)) => Err(format!(
                "{} into the run, the ledger has counted {} as {}, and the simulator {own}",
                Span(self.cluster.now.0),
                Span::millis(timeline.total_ms(phase)),
                phase.as_str(),
            )),
            None => Ok(()),
        }
    }

    fn close(mut self, end: Time) -> Result<Run, String> {
        self.cluster.now = end;
        match self.attempt {
            Some(attempt) if attempt.broken.is_some() => self.count_broken_attempt(attempt),
            Some(attempt) => {
                self.training.count_last_attempt(&mut self.run.times, end - attempt.start);
                self.parts().first().map(|part| self.report_steps(attempt, part, false)).transpose()?;
            }
            None => self.run.times.waiting.0 += (end - self.idle_since).0,
        }
        let lease = self.lease().clone();
        let job = lease.job.as_ref().expect("it was submitted as a job");
        // Each attempt that is over was followed by a restart in place, the queue, or the job's end.
        let in_place = job.restarts.as_ref().map_or(0, |restarts| restarts.in_place);
        let is_undecided_or_over = lease.kept().is_some() || lease.outcome().is_some();
        self.run.requeues = job.attempts_over() - in_place - u32::from(is_undecided_or_over);
        self.run.timeline = lease.timeline(START_UNIX_MS + Span(end.0).as_millis());
        Ok(self.run)
    }
}
