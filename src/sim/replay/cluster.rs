//! The ledger and whoever decides on it, with agents that are never late and never silent.

use std::collections::BTreeSet;

use super::baseline::{Baseline, Decider};
use super::{Setup, TimeLimits};
use crate::leader::{self, Call};
use crate::ledger::{Ledger, Violation};
use crate::model::{
    Abilities, Agent, Ask, Blob, BlobId, Caller, Command, FORMAT, Host, JobAsk, JobSpec, LeaseId, Node,
    OnLost, Policy, RecoveryPolicy, Request, Role, Shape, Shared, Span, Submission, Time, TracedJob, limits,
};
use crate::schedule::{Basis, Planner};

/// A scheduler that needs more batches than this at one instant will never be quiet.
const BATCHES_PER_INSTANT: usize = 100_000;
const NO_PROGRAM: BlobId = BlobId([0; 32]);

pub struct Cluster {
    planner: Planner,
    baseline: Option<Decider>,
    start_unix_ms: u64,
    time_limits: TimeLimits,
    /// The next batch brings the ledger's clock up to this.
    pub now: Time,
    /// The leases that batches may have granted, given notice or taken back.
    changed: BTreeSet<LeaseId>,
}

impl Cluster {
    pub fn new(setup: Setup<'_>, policy: &Policy, baseline: Option<Baseline>) -> Result<Cluster, String> {
        let with_agent = |node: &Node| {
            let can = Abilities { mps: true, ..Abilities::default() };
            let host = Host { can, ..Host::at((*node.name).into()) };
            Node { host: Some(host), ..node.clone() }
        };
        let nodes: Vec<_> = setup.nodes.iter().map(with_agent).collect();
        let mut cluster = Cluster {
            planner: Planner::new(Ledger::default()),
            baseline: baseline.map(|baseline| Decider::new(baseline, &nodes)),
            start_unix_ms: setup.start_unix_ms,
            time_limits: setup.time_limits,
            now: Time(0),
            changed: BTreeSet::new(),
        };
        let policy = match baseline {
            Some(_) => {
                let recovery = Some(Box::new(RecoveryPolicy { hold: Span(0), ..RecoveryPolicy::DEFAULT }));
                Policy { default_grace: policy.default_grace, recovery, ..Policy::default() }
            }
            None => policy.clone(),
        };
        // A trace has what its cluster accepted, so only the bounds that the policy itself sets refuse a job.
        let mut allowance = policy.allowance.unwrap_or_default();
        allowance.queued.get_or_insert(limits::ALLOWANCE);
        allowance.distinct_requests.get_or_insert(limits::ALLOWANCE);
        let policy = Policy { allowance: Some(allowance), ..policy };
        let joins = nodes.into_iter().zip(1..).flat_map(|(node, id)| {
            let open = Command::Open(node.name.clone());
            [Command::Join { agent: Agent { id, run: 1, ttl: Span(u64::MAX), boot: None }, node }, open]
        });
        cluster.apply(
            [Command::Upgrade(FORMAT)].into_iter().chain(joins).chain([Command::SetPolicy(Box::new(policy))]),
        )?;
        Ok(cluster)
    }

    pub fn ledger(&self) -> &Ledger {
        self.planner.ledger()
    }

    pub fn take_changed(&mut self) -> BTreeSet<LeaseId> {
        std::mem::take(&mut self.changed)
    }

    fn batch<T>(&mut self, plan: impl FnOnce(&mut Planner, Option<&mut Decider>) -> T) -> Result<T, String> {
        let elapsed = self.now - self.ledger().now();
        let unix_ms = self.start_unix_ms + Span(self.now.0).as_millis();
        let mut result = None;
        let batch =
            self.planner.batch(elapsed, unix_ms, |it| result = Some(plan(it, self.baseline.as_mut())));
        for command in &batch.commands {
            match command {
                Command::Grant { lease, .. }
                | Command::Timeout(lease)
                | Command::EvictForReservation { lease, .. } => {
                    self.changed.insert(*lease);
                }
                Command::Claim { victims, .. } => self.changed.extend(victims),
                Command::Finish { part, .. } => _ = self.changed.insert(part.lease),
                _ => {}
            }
            self.baseline.iter_mut().for_each(|it| it.observe(self.planner.ledger(), command));
        }
        match self.planner.take_mistakes().first() {
            Some(mistake) => Err(self.refused(mistake)),
            None => Ok(result.expect("a batch runs its plan")),
        }
    }

    fn refused(&self, violation: &Violation) -> String {
        format!("the ledger refused a decision {} into the trace: {violation}", Span(self.now.0))
    }

    /// Runs the leader's own handling of what agents report.
    pub fn report<T>(&mut self, handle: impl FnOnce(&mut Planner) -> T) -> Result<T, String> {
        self.batch(|planner, _| handle(planner))
    }

    /// Applies what agents would report, and decides nothing.
    pub fn apply(&mut self, commands: impl IntoIterator<Item = Command>) -> Result<(), String> {
        let result = self.batch(|planner, _| commands.into_iter().try_for_each(|it| planner.apply(it)))?;
        result.map_err(|violation| self.refused(&violation))
    }

    /// Queues the job, or says why it is refused.
    pub fn submit(&mut self, job: &TracedJob) -> Result<Result<LeaseId, String>, String> {
        self.submit_with(job, |_, _| {})
    }

    /// Like [`Cluster::submit`], with the options that a trace does not have.
    pub fn submit_with(
        &mut self,
        job: &TracedJob,
        set_options: impl FnOnce(&mut Request, &mut JobSpec),
    ) -> Result<Result<LeaseId, String>, String> {
        let (user, is_ours, rules) = (job.user.clone(), self.baseline.is_none(), self.ledger().rules());
        let mut request = Request {
            shape: Shape { run_as: Some(user.clone()), ..job.shape.clone() },
            priority: job.priority,
            ttl: limits::DEFAULT_JOB_TTL,
            spread: false,
            name: None,
            grace: None,
            time_limit: self.time_limits.of(job),
            queue: job.queue.clone().filter(|queue| rules.queue(queue).is_some()),
            class: job.class.clone().filter(|_| is_ours),
            is_unprivileged: None,
            project: None,
            nice: None,
        };
        // A job is not refused for a limit that it never asked for.
        if let Some(most) = rules.class_of(&request).and_then(|class| class.time_limit) {
            let own = job.time_limit.filter(|_| self.time_limits == TimeLimits::Trace);
            request.time_limit = own.or(request.time_limit.min(Some(most)));
        }
        let mut spec = JobSpec {
            notify: None,
            directory: None,
            continuations: None,
            snapshot: None,
            first_node_only: None,
            annotations: None,
            runs_once: None,
            warning_lead: None,
            needs_one_dependency: None,
            start_delays: None,
            stall: None,
            spares: None,
            program: NO_PROGRAM,
            environment: NO_PROGRAM,
            summary: (*job.name).into(),
            on_lost: OnLost::Wait,
            retries: 0,
            is_attached: false,
            is_by_admin: false,
            throttle: None,
        };
        set_options(&mut request, &mut spec);
        let blobs = vec![Shared::new(Blob { id: NO_PROGRAM, bytes: Vec::new() })];
        let (indexes, key) = (Vec::new(), None);
        self.batch(|planner, baseline| {
            if is_ours {
                let ask = JobAsk {
                    ask: Ask { request, wait: true, key },
                    spec,
                    blobs,
                    indexes,
                    after: vec![],
                    is_held: false,
                    begin_unix_ms: None,
                };
                let caller = Caller::new(user, Role::User);
                leader::answer(planner, &caller, Call::Submit(Box::new(ask))).map_err(|it| it.message)?;
            } else {
                planner.check_possible(&user, &request).map_err(|it| it.message)?;
                let new = Submission {
                    user,
                    request,
                    key,
                    spec,
                    blobs,
                    indexes,
                    after: vec![],
                    is_held: None,
                    begin_unix_ms: None,
                };
                planner.apply(Command::SubmitJobs(Box::new(new))).map_err(|it| it.to_string())?;
                baseline.into_iter().for_each(|it| it.reveal(planner.ledger().last_lease_id(), job.run));
            }
            Ok(planner.ledger().last_lease_id())
        })
    }

    /// Acts on the deadlines that have passed, and serves the queue until it is quiet.
    pub fn settle(&mut self) -> Result<(), String> {
        for _ in 0..BATCHES_PER_INSTANT {
            self.batch(|planner, baseline| {
                if !planner.is_mid_pass() {
                    // These agents send no heartbeats, so only the deadlines of leases count.
                    while leader::time_out_lease(planner) {}
                    planner.refill_budget();
                }
                match baseline {
                    Some(baseline) => baseline.serve_queue(planner),
                    None => _ = planner.serve_queue(),
                }
            })?;
            let is_quiet = self.baseline.is_some() || self.planner.is_quiet();
            if is_quiet && self.next_deadline().is_none_or(|deadline| deadline > self.now) {
                return Ok(());
            }
        }
        Err(format!("the scheduler never came to rest, {} into the trace", Span(self.now.0)))
    }

    fn next_deadline(&self) -> Option<Time> {
        self.ledger().next_deadline().map(|(time, _)| time)
    }

    /// When time alone next calls for a batch.
    pub fn wake_at(&self) -> Option<Time> {
        let is_at_work = self.baseline.is_none() && self.ledger().live_count() > 0;
        let alarm = is_at_work.then(|| self.planner.next_alarm()).flatten();
        let alarm = alarm.map(|pause| self.now + pause.max(leader::TICK));
        alarm.into_iter().chain(self.next_deadline()).min()
    }

    /// When the scheduler says that a pending job will start. A baseline is not asked.
    pub fn estimate(&mut self, basis: Basis, id: LeaseId) -> Option<Option<Time>> {
        self.baseline.is_none().then(|| self.planner.estimate_by(basis, id).map(|wait| self.now + wait))
    }
}
