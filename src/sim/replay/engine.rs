//! Moves time from one event to the next, and plays the part of the jobs.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::Cluster;
use super::{Baseline, Fate, Record, Run, Setup, Stint, Why};
use crate::model::{
    CalendarState, Command, Ending, EndingKind, Grant, LeaseId, Outcome, Part, Policy, Rules, Slice, Span,
    Time, limits,
};
use crate::schedule::Basis;

pub struct Engine<'a> {
    setup: Setup<'a>,
    /// For the names of the queues, which a baseline's ledger lacks.
    rules: Rules,
    cluster: Cluster,
    run: Run,
    live: BTreeMap<LeaseId, Live>,
    /// When each attempt next checkpoints or ends.
    agenda: BTreeSet<(Time, LeaseId)>,
    /// When which node goes up or down, the last first. At one instant, all go down before any comes up.
    faults: Vec<(Time, bool, usize)>,
    /// How many outages each node is in.
    outages: Vec<usize>,
    /// When a job last came, went or saved its work.
    progressed: Time,
}

struct Live {
    job: usize,
    /// The work that no checkpoint holds.
    left: Span,
    queued: Time,
    attempt: Option<Attempt>,
}

struct Attempt {
    grant: Grant,
    /// Its start or its last checkpoint.
    saved: Time,
    checkpoints: u64,
    /// The end of its grace, once it has notice.
    stop: Option<Time>,
    /// One of its nodes has gone down, so the others do no more useful work.
    is_broken: bool,
    /// Its entry in the agenda.
    due: Time,
}

impl<'a> Engine<'a> {
    pub fn new(setup: Setup<'a>, policy: &Policy, baseline: Option<Baseline>) -> Result<Self, String> {
        let faults =
            setup.outages.iter().flat_map(|it| [(it.from, false, it.node), (it.until, true, it.node)]);
        let mut faults: Vec<_> = faults.collect();
        faults.sort_by(|a, b| b.cmp(a));
        Ok(Engine {
            setup,
            rules: Rules::new(policy, &CalendarState::default()),
            cluster: Cluster::new(setup, policy, baseline)?,
            run: Run::default(),
            live: BTreeMap::new(),
            agenda: BTreeSet::new(),
            faults,
            outages: vec![0; setup.nodes.len()],
            progressed: Time(0),
        })
    }

    pub fn run(mut self) -> Result<Run, String> {
        let longest = self.setup.jobs.iter().map(|job| job.run).max().unwrap_or_default();
        let between_saves = longest.min(self.setup.checkpoint);
        while let Some(now) = self.next_event(between_saves) {
            self.cluster.now = now;
            while let Some(&(_, id)) = self.agenda.first().filter(|(due, _)| *due <= now) {
                self.save_or_end(id)?;
            }
            while let Some((_, is_up, node)) = self.faults.pop_if(|(time, ..)| *time <= now) {
                self.switch(node, is_up)?;
            }
            self.settle()?;
            while self.next_submission() == Some(now) {
                self.submit()?;
            }
        }
        Ok(self.give_up())
    }

    fn next_submission(&self) -> Option<Time> {
        self.setup.jobs.get(self.run.jobs.len()).map(|job| job.submit.max(self.cluster.now))
    }

    /// `None` once all jobs have ended, or those that are left have made no progress for too long.
    fn next_event(&self, between_saves: Span) -> Option<Time> {
        let others =
            [self.agenda.first().map(|it| it.0), self.faults.last().map(|it| it.0), self.cluster.wake_at()];
        let next = others.into_iter().chain([self.next_submission()]).flatten().min()?;
        let has_hope =
            !self.live.is_empty() && next <= self.progressed + between_saves + limits::SIM_PATIENCE;
        (has_hope || self.next_submission().is_some()).then_some(next)
    }

    fn submit(&mut self) -> Result<(), String> {
        let (at, now) = (self.run.jobs.len(), self.cluster.now);
        let job = &self.setup.jobs[at];
        let queue = self.rules.queue_of(&job.user, job.queue.as_ref()).name.clone();
        let record = Record {
            fate: Fate::Stuck,
            queue,
            wait: Span(0),
            first_start: None,
            estimate: None,
            estimate_by_limits: None,
        };
        self.run.jobs.push(record);
        (self.run.end, self.progressed) = (now, now);
        match self.cluster.submit(job)? {
            Ok(id) => {
                self.live.insert(id, Live { job: at, left: job.run, queued: now, attempt: None });
                self.settle()?;
                if self.run.jobs[at].first_start.is_none() {
                    self.run.jobs[at].estimate = self.cluster.estimate(Basis::History, id);
                    self.run.jobs[at].estimate_by_limits = self.cluster.estimate(Basis::Limits, id);
                }
            }
            Err(why) => self.run.jobs[at].fate = Fate::Refused(why),
        }
        Ok(())
    }

    fn save_or_end(&mut self, id: LeaseId) -> Result<(), String> {
        let now = self.cluster.now;
        let Some(Live { left, attempt: Some(attempt), .. }) = self.live.get_mut(&id) else {
            unreachable!("only attempts are on the agenda")
        };
        let lease = self.cluster.ledger().lease(id).expect("an attempt's lease is live").clone();
        let mut parts = attempt.grant.slices.iter().filter_map(|slice| {
            Some(Part { lease: id, token: lease.token_on(&slice.node)?, node: slice.node.clone() })
        });
        let is_done = !attempt.is_broken && attempt.saved + *left <= now;
        if is_done || attempt.stop.is_some() {
            let kind = if is_done { EndingKind::Succeeded } else { EndingKind::Failed };
            let ending = Ending { was_noticed: !is_done, ..Ending::of(kind) };
            self.cluster.apply(parts.map(|part| Command::Finish { part, ending: ending.clone() }))?;
        } else {
            *left = Span(left.0 - (now - attempt.saved).0);
            (attempt.saved, attempt.checkpoints, self.progressed) = (now, attempt.checkpoints + 1, now);
            let count = attempt.checkpoints;
            self.cluster.apply(parts.next().map(|part| Command::Checkpointed { part, count }))?;
            self.plan(id);
        }
        self.follow_ledger();
        Ok(())
    }

    fn switch(&mut self, node: usize, is_up: bool) -> Result<(), String> {
        let (name, outages) = (self.setup.nodes[node].name.clone(), &mut self.outages[node]);
        *outages = if is_up { *outages - 1 } else { *outages + 1 };
        match (is_up, *outages) {
            (true, 0) => self.cluster.apply([Command::Open(name)])?,
            (false, 1) => {
                let ledger = self.cluster.ledger();
                let at_work = ledger.node(&name).into_iter().flat_map(|state| ledger.at_work(state));
                let mut commands = vec![Command::Blame { node: name, problem: "it is down".into() }];
                for (part, _) in at_work {
                    let attempt = self.live.get_mut(&part.lease).and_then(|live| live.attempt.as_mut());
                    attempt.expect("a job at work has an attempt").is_broken = true;
                    commands.push(Command::Finish { part, ending: Ending::lost("its node went down") });
                }
                self.cluster.apply(commands)?;
            }
            _ => {}
        }
        self.follow_ledger();
        Ok(())
    }

    fn settle(&mut self) -> Result<(), String> {
        self.cluster.settle()?;
        self.follow_ledger();
        Ok(())
    }

    /// Starts, warns and ends the jobs that the last batches have touched, as their agents would.
    fn follow_ledger(&mut self) {
        let now = self.cluster.now;
        for id in self.cluster.take_changed() {
            let lease = self.cluster.ledger().lease(id).expect("it has only just changed").clone();
            let Some(live) = self.live.get_mut(&id) else { continue };
            let Some(grant) = lease.held() else {
                let is_broken = live.attempt.as_ref().is_some_and(|attempt| attempt.is_broken);
                let why = match lease.outcome() {
                    Some(Outcome::Succeeded) => Why::Completed,
                    Some(Outcome::TimedOut) => Why::TimedOut,
                    Some(_) => Why::Unfinished,
                    None if is_broken => Why::NodeDown,
                    None => Why::Preempted,
                };
                self.close(id, why);
                continue;
            };
            let attempt = live.attempt.get_or_insert_with(|| {
                let record = &mut self.run.jobs[live.job];
                record.wait.0 += (now - live.queued).0;
                record.first_start.get_or_insert(now);
                let grant = grant.clone();
                Attempt { grant, saved: now, checkpoints: 0, stop: None, is_broken: false, due: now }
            });
            attempt.stop = attempt.stop.or(lease.notice().map(|notice| notice.evict_at));
            self.plan(id);
        }
    }

    /// Puts the attempt's next step on the agenda, in place of the last.
    fn plan(&mut self, id: LeaseId) {
        let Some(Live { left, attempt: Some(attempt), .. }) = self.live.get_mut(&id) else { return };
        self.agenda.remove(&(attempt.due, id));
        let done = if attempt.is_broken { Time::NEVER } else { attempt.saved + *left };
        attempt.due = done.min(attempt.stop.unwrap_or(attempt.saved + self.setup.checkpoint));
        self.agenda.insert((attempt.due, id));
    }

    /// Records the job's attempt, and forgets the job unless it is requeued.
    fn close(&mut self, id: LeaseId, why: Why) {
        let (now, is_requeued) = (self.cluster.now, matches!(why, Why::Preempted | Why::NodeDown));
        let Some(live) = self.live.get_mut(&id) else { return };
        if let Some(Attempt { grant, saved, due, .. }) = live.attempt.take() {
            self.agenda.remove(&(due, id));
            self.run.stints.push(Stint {
                job: live.job,
                attempt: grant.attempt,
                start: grant.at,
                end: now,
                nodes: grant.slices.iter().map(|slice| slice.node.clone()).collect(),
                gpus: Slice::total_gpus(&grant.slices),
                why,
                lost: if is_requeued { now - saved } else { Span(0) },
            });
            (live.queued, self.run.end) = (now, now);
        }
        let record = &mut self.run.jobs[live.job];
        record.fate = match why {
            Why::Preempted | Why::NodeDown => return,
            Why::Completed => Fate::Completed,
            Why::TimedOut => Fate::TimedOut,
            Why::Unfinished => Fate::Stuck,
        };
        record.wait.0 += (self.run.end - live.queued).0;
        self.live.remove(&id);
        self.progressed = now;
    }

    /// The jobs that are left count as stuck, and as having waited to the end.
    fn give_up(mut self) -> Run {
        if self.live.values().any(|live| live.attempt.is_some()) {
            self.run.end = self.cluster.now;
        }
        while let Some((&id, _)) = self.live.first_key_value() {
            self.close(id, Why::Unfinished);
        }
        self.run
    }
}
