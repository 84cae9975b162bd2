//! Jobs: the real ledger, leader and reconciler, with nodes that restart, pause, drift and are cut off.
//! In runs with an operator their GPUs are also shared, cut into instances, and fall sick.
//!
//! The log is one step here, since `world` covers it: a batch commits, or is lost with its leader.

mod changes;
mod check;
pub(crate) mod hardware;
mod node;
mod trainer;
mod training;

use std::collections::BTreeMap;
use std::hash::Hasher;

use gpulease::leader::{Call, Leader, Reply};
use gpulease::ledger::{Effects, Ledger};
use gpulease::model::{
    Caller, Command, FORMAT, FencingToken, Heard, Outcome, Policy, Proposal, Report, Revision, Role,
    SecretHash, Target, Time, limits,
};
use gpulease::wire::{self, api};

use crate::admin::{self, Admin, USERS};
use crate::check::{Fact, Findings, Moment, Resource, Scheduling};
use crate::operator::{self, Operator};
use crate::rng::Digest;
use crate::{Rng, Run, Totals, witness};
use changes::Changes;
use check::{Promise, Records};
use node::{Launch, Machine};
use training::Training;
pub use training::has_training;

const MS: u64 = 1_000;
const STEP: u64 = 20 * MS;
/// Until then there are faults and new jobs.
const STORM_ENDS: u64 = 30_000 * MS;
/// All jobs must have ended this long after the storm, or after the last of them had to keep from some place.
const TIME_TO_FINISH: u64 = 600_000 * MS;
/// A job keeps from a place for a day at most. This allows for two such days.
const LAST_EXCLUSION_ENDS: u64 = 2 * limits::RELAPSE.0;
/// A run is over once all is done and there has been no event for this long.
const QUIET: u64 = 1_500 * MS;

#[derive(Clone)]
enum Message {
    Report { sent: Time, report: Box<Report> },
    Heard { run: u64, sent: Time, heard: Heard },
    Desired(Revision, BTreeMap<FencingToken, Launch>),
}

struct World {
    rng: Rng,
    now: u64,
    ledger: Ledger,
    /// A report's ticket is its node, the agent's run, and when it was sent.
    leader: Leader<Option<(usize, u64, Time)>>,
    leaderless_until: u64,
    machines: Vec<Machine>,
    /// By when they arrive, with the node that they are from or for.
    in_flight: BTreeMap<(u64, u64), (usize, Message)>,
    sent: u64,
    admin: Admin,
    operator: Option<Operator>,
    changes: Option<Changes>,
    training: Option<Training>,
    records: Records,
    scheduling: Scheduling,
    totals: Totals,
}

/// With `trace`, prints every event.
pub fn simulate(seed: u64, trace: bool) -> Run {
    let mut rng = Rng::new(seed);
    let training = Training::of(seed);
    let nodes = rng.within(2..4) + if training.is_some() { 4 } else { 0 };
    let names: Vec<_> = (0..nodes).map(|number| format!("n{number}").as_str().into()).collect();
    let operator = Operator::of(seed, names.clone(), &mut rng);
    let machines: Vec<_> =
        (0..nodes).map(|number| Machine::new(number, operator.is_some(), &mut rng)).collect();
    let gpus_per_node = 2 + u32::from(operator.is_some());
    let admin = Admin::new(seed, names, u64::from(gpus_per_node) * nodes, STORM_ENDS, &mut rng);
    let totals = Totals {
        seeds: 1,
        seeds_with_training: training.is_some().into(),
        seeds_with_a_policy: admin.has_policy.into(),
        seeds_with_an_operator: operator.is_some().into(),
        seeds_with_sick_hardware: operator.is_some().into(),
        ..Totals::default()
    };
    let ledger = Ledger::default();
    let leader = Leader::new(ledger.clone(), Time(0));
    let (in_flight, records, scheduling) = Default::default();
    let mut world = World {
        rng,
        now: 0,
        ledger,
        leader,
        leaderless_until: 0,
        machines,
        in_flight,
        sent: 0,
        admin,
        operator,
        changes: Changes::of(seed),
        training,
        records,
        scheduling,
        totals,
    };
    let gpus = (0..nodes as usize)
        .flat_map(|node| (0..gpus_per_node).map(move |index| Resource::Gpu { node, index }));
    world.tell(Fact::Fleet(gpus.map(|gpu| (gpu, 1_000_000)).collect()));
    world.ledger.execute(&Command::Upgrade(FORMAT), &mut Effects::default()).expect("a new ledger");
    world.elect();
    let (mut digest, mut last_event, mut time_limit) = (Digest::default(), 0, STORM_ENDS + TIME_TO_FINISH);
    while world.now < last_event.max(STORM_ENDS) + QUIET || !world.is_done() {
        if world.now.is_multiple_of(1_000 * MS) {
            time_limit = time_limit.max(world.last_exclusion_ends() + TIME_TO_FINISH);
        }
        // A run that has failed already waits for no exclusion.
        let has_failed = !world.records.findings.0.is_empty();
        if world.now >= if has_failed { STORM_ENDS + TIME_TO_FINISH } else { time_limit } {
            let (jobs, has_marks) = (world.ledger.live_count(), operator::has_marks(&world.ledger));
            let marks = if has_marks { "some" } else { "no" };
            let complaint = format!("{jobs} jobs and {marks} marks are left long after the last fault");
            world.records.object("progress", complaint);
            break;
        }
        for event in world.step().events {
            last_event = world.now;
            let text = format!("{} ms: {:?} {:?}", world.now / MS, event.lease, event.kind);
            digest.write(text.as_bytes());
            if trace {
                println!("{text}");
            }
        }
    }
    (world.totals.thaws, world.totals.killed_frozen) = (world.records.thaws, world.records.killed_frozen);
    let findings: Findings = world.records.findings;
    Run {
        findings,
        totals: Totals { cluster_ms: world.now / MS, ..world.totals },
        trace_hash: digest.finish(),
    }
}

impl World {
    fn is_stormy(&self) -> bool {
        self.now < STORM_ENDS
    }

    fn last_exclusion_ends(&self) -> u64 {
        let pending = self.ledger.queue().map(|lease| witness::excluded_until(&self.ledger, lease));
        pending.max().unwrap_or_default().0.min(LAST_EXCLUSION_ENDS)
    }

    fn is_done(&self) -> bool {
        self.ledger.live_count() == 0
            && self.machines.iter().all(Machine::is_idle)
            && !operator::has_marks(&self.ledger)
    }

    fn step(&mut self) -> Effects {
        self.now += STEP;
        if self.is_stormy() {
            self.disturb();
        }
        if self.now.is_multiple_of(1_000 * MS) {
            self.administer();
        }
        while let Some(arrived) = self.in_flight.first_entry().filter(|it| it.key().0 <= self.now) {
            match arrived.remove() {
                (node, Message::Report { sent, report }) if self.now >= self.leaderless_until => {
                    let ticket = Some((node, report.agent.run, sent));
                    self.leader.submit(admin(), Call::Report(report), ticket);
                }
                (node, message) => self.machines[node].receive(message),
            }
        }
        for node in 0..self.machines.len() {
            if let Some(report) = self.machines[node].step(self.now, &mut self.rng, &mut self.records) {
                self.send(node, report);
            }
        }
        std::mem::take(&mut self.records.untold).into_iter().for_each(|fact| self.tell(fact));
        if self.now >= self.leaderless_until { self.commit() } else { Effects::default() }
    }

    fn send(&mut self, node: usize, message: Message) {
        let is_stormy = self.is_stormy();
        let copies = if is_stormy { self.rng.pick(&[0, 1, 1, 1, 1, 1, 1, 1, 2]) } else { 1 };
        for _ in (0..copies).filter(|_| self.now >= self.machines[node].cut_until) {
            let most = if is_stormy && self.rng.percent(5) { 4_000 } else { 30 };
            self.sent += 1;
            self.in_flight
                .insert((self.now + self.rng.within(0..most * MS), self.sent), (node, message.clone()));
        }
    }

    fn administer(&mut self) {
        let (fact, change) = self.admin.act(self.now, &self.ledger, &mut self.rng);
        fact.into_iter().for_each(|fact| self.tell(fact));
        let lacks_one =
            self.admin.has_policy && self.is_stormy() && self.ledger.policy().sharing.queues.is_empty();
        let mut change = change.or_else(|| lacks_one.then(|| self.admin.policy(&mut self.rng)));
        let (is_stormy, mut calls) = (self.is_stormy(), Vec::new());
        if let Some(operator) = &mut self.operator {
            calls = operator.act(is_stormy, &self.ledger, &mut self.rng);
            let (current, devices) = (self.ledger.policy(), operator.devices.clone());
            let base = change.or_else(|| (current.devices != devices).then(|| current.clone()));
            change = base.map(|policy| Policy { devices, ..policy });
        } else if !is_stormy {
            calls = operator::put_all_right(&self.ledger);
        }
        let recovery = Some(Box::new(training::recovery_policy(self.training.as_ref(), is_stormy)));
        let current = self.ledger.policy();
        let base = change.or_else(|| (current.recovery != recovery).then(|| current.clone()));
        let change = base.map(|policy| Policy { recovery, ..policy });
        calls.extend(self.training.as_mut().and_then(|training| training.drain(is_stormy, &self.ledger)));
        for call in change.map(Box::new).map(Call::SetPolicy).into_iter().chain(calls) {
            witness::order_in(&call).into_iter().for_each(|order| self.tell(order));
            self.leader.submit(admin(), call, None);
        }
    }

    fn tell(&mut self, fact: Fact) {
        let at = Moment { real: self.now, ..Moment::default() };
        self.scheduling.observe(at, &fact, &mut self.records.findings, &mut self.totals);
    }

    fn disturb(&mut self) {
        if self.rng.per_mille(30) && self.now > 1_000 * MS {
            let (user, mut job) = (self.rng.index(USERS), self.random_job());
            self.changes.iter_mut().for_each(|changes| changes.choose(&mut job, self.ledger.unix_ms()));
            let caller = Caller { user: admin::user(user), ..admin() };
            let mut job = wire::job_from(&caller, &job).expect("valid");
            if self.admin.has_policy {
                (job.ask.request.queue, job.ask.request.class) = Admin::choices(user, &mut self.rng);
            }
            self.training.iter_mut().for_each(|training| training.choose(&mut job));
            self.leader.submit(caller, Call::Submit(Box::new(job)), None);
        }
        if let Some(call) = self.changes.as_mut().and_then(|changes| changes.act(&self.ledger)) {
            self.leader.submit(admin(), call, None);
        }
        if self.rng.per_mille(2) {
            let id = self.rng.within(0..self.ledger.last_lease_id() + 1) + 1;
            self.leader.submit(admin(), Call::Cancel(Target { id, with_array: self.rng.percent(50) }), None);
        }
        if self.rng.per_mille(8) {
            self.totals.faults += 1;
            let node = self.rng.index(self.machines.len());
            self.machines[node].suffer(self.now, &mut self.rng, &mut self.records);
        }
        if self.operator.is_some() && self.rng.per_mille(10) {
            self.totals.faults += 1;
            let node = self.rng.index(self.machines.len());
            self.machines[node].sicken(self.now, &mut self.rng, &mut self.records);
        }
    }

    fn random_job(&mut self) -> api::SubmitJobRequest {
        let rng = &mut self.rng;
        let mut request = api::Request::default()
            .with_gpus(rng.pick(&[1.0, 1.0, 2.0]))
            .with_priority(rng.pick(&[0, 0, 1, 2]));
        (request.ttl_ms, request.grace_ms) = (Some(rng.pick(&[1_500, 2_500])), Some(rng.pick(&[500, 1_500])));
        (request.nodes, request.time_limit_ms) =
            (Some(rng.pick(&[1, 1, 1, 2])), rng.percent(10).then_some(1_000));
        if self.operator.is_some() && rng.percent(75) {
            let quarters = rng.pick(&[1, 1, 1, 2, 2, 4]);
            (request.gpus, request.nodes) = (None, Some(1));
            match rng.index(3) {
                0 => request.mig = Some(hardware::profile(quarters).to_string()),
                1 => request.gpus = Some(f64::from(quarters.min(3)) / 4.0),
                _ => request.gpu_memory_mib = Some(u64::from(quarters.min(3)) * hardware::GPU_MIB / 4),
            }
        }
        let mut job = api::SubmitJobRequest::new(request, ["work"]);
        let chosen = rng.pick(&[api::OnLost::Requeue, api::OnLost::Wait, api::OnLost::Fence]);
        job.set_on_lost(if rng.percent(50) { chosen } else { api::OnLost::Unspecified });
        job.retries = Some(rng.pick(&[0, 2]));
        if rng.percent(15) {
            (job.array, job.array_throttle) = (vec![0, 1, 2], Some(rng.pick(&[1, 2])));
        }
        if rng.percent(20) && self.ledger.last_lease_id() > 0 {
            let mut after = api::Dependency::default();
            (after.condition, after.with_array) = (rng.pick(&["ok", "any", "notok"]).into(), true);
            after.id = self.ledger.last_lease_id().saturating_sub(rng.within(0..4)).max(1);
            job.after.push(after);
        }
        job
    }

    /// The next leader starts from a snapshot.
    fn elect(&mut self) {
        let image =
            minicbor::decode(&minicbor::to_vec(self.ledger.image()).expect("encodes")).expect("decodes");
        match self.leader.planner().audit().and(Ledger::restore(image)) {
            Ok(restored) if restored == self.ledger => {}
            Ok(_) => self.records.object("replicas", "a snapshot restores to another ledger".into()),
            Err(problem) => self.records.object("audit", problem),
        }
        let open = Proposal::Open { founder: SecretHash([0; 32]), unix_ms: 0 };
        self.ledger.apply(&open, &mut Effects::default()).expect("an epoch can always be opened");
        self.leader = Leader::new(self.ledger.clone(), Time(self.leaderless_until));
        self.totals.elections += 1;
    }

    fn commit(&mut self) -> Effects {
        let mut effects = Effects::default();
        let Some(batch) = self.leader.step(Time(self.now), self.admin.wall(self.now)) else { return effects };
        let dies = self.is_stormy() && self.rng.per_mille(15);
        let is_applied = !dies || self.rng.percent(50);
        if is_applied {
            let facts = witness::testify(self.ledger.clone(), &batch, self.now, &mut self.totals);
            // A job may also wait for another, or for a node, so `progress` judges only a stalled cluster.
            facts.into_iter().filter(|fact| !matches!(fact, Fact::Settled)).for_each(|fact| self.tell(fact));
        }
        let earlier = self.ledger.clone();
        let refused =
            is_applied.then(|| self.ledger.apply(&Proposal::Batch(batch), &mut effects).err()).flatten();
        for mistake in self.leader.take_mistakes().into_iter().chain(refused) {
            self.records.object("audit", mistake.to_string());
        }
        self.totals.log_entries += 1;
        self.note(&effects);
        let checkers = (&mut self.records.recovery, &mut self.records.findings);
        training::testify((&earlier, &self.ledger), &effects, checkers, &mut self.totals);
        if dies {
            self.leaderless_until = self.now + self.rng.pick(&[400, 400, 4_000]) * MS;
            self.elect();
            return effects;
        }
        for (ticket, answer) in self.leader.committed() {
            self.totals.answers += 1;
            if let (Some((node, run, sent)), Ok(Reply::Heard(heard))) = (ticket, answer) {
                self.send(node, Message::Heard { run, sent, heard });
            }
        }
        for node in 0..self.machines.len() {
            if let Some(desired) = self.machines[node].poll(&self.ledger) {
                self.send(node, desired);
            }
        }
        effects
    }

    /// Tells the checkers what users were promised and told.
    fn note(&mut self, effects: &Effects) {
        for (before, lease) in &effects.leases {
            let Some(job) = &lease.job else { continue };
            if before.is_none() {
                let after =
                    job.awaits.iter().map(|it| (it.on.ids(), format!("{:?}", it.condition))).collect();
                let runs_once = job.spec.on_lost != gpulease::model::OnLost::Requeue;
                let nodes = lease.request.shape.nodes as usize;
                self.records
                    .submitted(lease.id, Promise { runs_once, nodes, after, throttle: job.throttle() });
            }
            let was_held = before.as_ref().is_some_and(|it| it.held().is_some());
            if lease.held().is_some() && !was_held {
                self.records.granted(lease.id);
            } else if was_held && lease.held().is_none() {
                self.records.released(lease.id);
                let why = job.past.last().map(ToString::to_string).unwrap_or_default();
                self.totals.expiries += u64::from(why.contains("lost") || why.contains("fenced"));
            }
            lease
                .outcome()
                .into_iter()
                .for_each(|outcome| self.records.ended(lease.id, outcome == Outcome::Succeeded));
        }
    }
}

fn admin() -> Caller {
    Caller::new("admin".into(), Role::Admin)
}
