//! Keeps a retry from where it failed, and a program from where its jobs do.
//!
//! Without retries, nothing tells a black hole from a run of broken jobs before it has eaten the
//! queue. So a program that fails in one place, and runs in another, sends its next jobs elsewhere.

use std::collections::{BTreeMap, BTreeSet};

use super::black_holes::{is_on, jobs_in, started};
use super::failure_records::{CLEARED, FailureRecord};
use crate::ledger::Ledger;
use crate::model::{
    Avoid, Cause, Command, GpuUuid, Lease, LeaseId, NodeName, Program, Resources, Span, Time, Unit, UserName,
    limits,
};
use crate::schedule::Planner;

/// How many of a program's running jobs are looked at.
const MOST_SIBLINGS: usize = 16;

/// The jobs that hold room, by their program and then by their start.
pub type Running = BTreeSet<(Program, Time, LeaseId)>;

pub fn entry_of(lease: &Lease) -> Option<(Program, Time, LeaseId)> {
    lease.held().and_then(|_| Some((lease.program()?, started(lease), lease.id)))
}

impl Planner {
    /// The first few jobs of `program` that have started since `from`, and still hold their room.
    pub(crate) fn siblings(&self, program: &Program, from: Time) -> impl Iterator<Item = &Lease> {
        let all =
            self.running.range((program.clone(), from, 0)..=(program.clone(), Time::NEVER, LeaseId::MAX));
        all.take(MOST_SIBLINGS).filter_map(|(.., id)| self.ledger.lease(*id)).map(|lease| &**lease)
    }

    /// A retry waits for other room only if there is any, and other jobs can show how the place does.
    pub(crate) fn steer_retry(
        &mut self,
        lease: &Lease,
        node: &NodeName,
        gpus: Vec<GpuUuid>,
        counts_as_failure: bool,
    ) {
        let has_witnesses = self.pending_jobs.line_count() > 0 || jobs_in(self.failure_records.on(node)) > 1;
        let until = match counts_as_failure && has_witnesses && self.could_run_beside(lease, node, &gpus) {
            true => self.ledger.now() + self.ledger.policy().devices.health.avoid,
            false => Time(0),
        };
        self.decide(Command::Avoid { lease: lease.id, avoid: Avoid { node: node.clone(), gpus, until } });
    }

    /// Whether what is in service could hold `lease` without `gpus`, or with none of them without the node.
    fn could_run_beside(&self, lease: &Lease, node: &NodeName, gpus: &[GpuUuid]) -> bool {
        let shape = &lease.request.shape;
        let mut able = self.capacity.able(shape).filter_map(|name| self.ledger.node(name)).filter(|state| {
            let mut room = Resources::of(&state.node);
            gpus.iter().filter_map(|uuid| state.node.slot(uuid)).for_each(|slot| room.gpu_units[slot] = 0);
            state.is_open()
                && (state.node.name != *node || !gpus.is_empty())
                && room.can_fit(&state.node, shape)
        });
        able.nth(shape.nodes as usize - 1).is_some()
    }

    /// Moves the time until which those of `jobs` that keep from some of `node` must do so.
    pub(crate) fn set_waits(&mut self, node: &NodeName, jobs: Vec<LeaseId>, until: Time) {
        for id in jobs {
            let live = self.ledger.lease(id).filter(|lease| lease.outcome().is_none());
            let avoid = live.and_then(|lease| lease.job.as_ref()?.avoid.clone());
            if let Some(avoid) = avoid.filter(|it| it.node == *node && it.until > self.ledger.now()) {
                self.decide(Command::Avoid { lease: id, avoid: Avoid { until, ..*avoid } });
            }
        }
    }

    fn failure_records_of<'a>(
        &'a self,
        program: &'a Program,
        node: &NodeName,
    ) -> impl Iterator<Item = &'a FailureRecord> {
        self.failure_records.on(node).iter().filter(move |failure_record| failure_record.program == *program)
    }

    /// As an attempt of `program` ends, which may be a failure record on some node. A place is shunned only
    /// while the program runs where it has not failed, and until that has cleared its jobs: then the
    /// next failure there will settle it.
    pub(crate) fn review_exclusions(&mut self, ending: &Lease, program: &Program, struck: Option<&NodeName>) {
        let before = self.ledger.program_exclusions_of(ending);
        if before.is_empty() && struck.is_none() {
            return;
        }
        let (now, policy) = (self.ledger.now(), &self.ledger.policy().devices.health);
        let is_unstruck = |lease: &&Lease| {
            let node = lease.slices().first().map(|slice| &slice.node);
            lease.id != ending.id
                && node.is_some_and(|node| {
                    self.failure_records_of(program, node).all(|it| !is_on(lease, node, &it.gpus))
                })
        };
        let runs_well = !self.failure_records.is_flaky(program)
            && self.siblings(program, Time(0)).any(|it| is_unstruck(&it));
        let is_open_question =
            |place: &&Avoid| self.failure_records_of(program, &place.node).any(|it| it.evidence < CLEARED);
        let kept = before.iter().filter(|it| runs_well && it.until > now && Some(&it.node) != struck);
        let mut places: Vec<_> = kept.filter(is_open_question).cloned().collect();

        let own: Vec<_> =
            struck.into_iter().flat_map(|node| self.failure_records_of(program, node)).collect();
        let extra = jobs_in(own.iter().copied()).checked_sub(policy.black_hole_jobs as usize);
        let new = struck.zip(extra).filter(|_| runs_well && places.len() < limits::EXCLUDED_NODES);
        if let Some((node, extra)) = new {
            // Each job that is let through after that may be lost, so they come ever more rarely.
            let span = Span(policy.avoid.0.saturating_mul(1 << extra.min(16)))
                .min(limits::RELAPSE.max(policy.avoid));
            let gpus =
                own.iter().flat_map(|failure_record| failure_record.gpus.clone()).collect::<BTreeSet<_>>();
            places.push(Avoid { node: node.clone(), gpus: gpus.into_iter().collect(), until: now + span });
        }
        let (jobs, has_changed) =
            (own.iter().map(|failure_record| failure_record.job).collect(), places != before);
        // Those that are let through must be others than the ones that have failed there.
        if let Some((node, _)) = new {
            self.set_waits(node, jobs, now + limits::RELAPSE);
        }
        if has_changed {
            self.set_program_exclusions(program, places);
        }
    }

    /// Keeps all the user's jobs from `gpus`, or with none of them from the node, for `black_hole_hold`.
    pub(crate) fn exclude_user(&mut self, user: &UserName, node: &NodeName, gpus: &[GpuUuid]) {
        let now = self.ledger.now();
        let until = now + self.ledger.policy().devices.health.black_hole_hold;
        let mut places = self.ledger.exclusions_of(user).to_vec();
        places.retain(|place| place.until > now && (&place.node, &*place.gpus) != (node, gpus));
        places.push(Avoid { node: node.clone(), gpus: gpus.into(), until });
        places.drain(..places.len().saturating_sub(limits::EXCLUDED_NODES));
        self.set_program_exclusions(&Ledger::every_program_of(user), places);
    }

    /// If `lease` has failed in a place that its user's jobs now avoid, requeues it at no cost, and returns true.
    pub(crate) fn excuse_for_exclusion(&mut self, lease: &Lease, node: &NodeName) -> bool {
        let (now, user) = (self.ledger.now(), &lease.user);
        let covers =
            |place: &&Avoid| place.node == *node && place.until > now && is_on(lease, node, &place.gpus);
        let Some(place) = self.ledger.exclusions_of(user).iter().find(covers) else { return false };
        let unit = place.gpus.first().map_or(Unit::Node(node.clone()), |uuid| Unit::Gpu(uuid.clone()));
        let why = format!(
            "{user}'s jobs fail quickly on {} and do well elsewhere, so they avoid it for now",
            self.ledger.name_of(&unit)
        );
        if self
            .ledger
            .lease(lease.id)
            .and_then(|it| it.job.as_ref())
            .is_some_and(|job| job.progress.fault.is_none())
        {
            self.decide(Command::Evict { lease: lease.id, cause: Cause::Fault(why.as_str().into()) });
        }
        true
    }

    fn set_program_exclusions(&mut self, program: &Program, places: Vec<Avoid>) {
        let now = self.ledger.now();
        let over = self.ledger.avoided_places().filter(|(_, places)| places.iter().all(|it| it.until <= now));
        for program in over.map(|(program, _)| program.clone()).collect::<Vec<_>>() {
            self.decide(Command::ExcludeProgram { program, places: Vec::new() });
        }
        let is_new = !places.is_empty() && self.ledger.avoided_places().all(|(known, _)| known != program);
        if is_new && self.ledger.avoided_places().len() >= limits::EXCLUDED_PROGRAMS {
            self.drop_a_shun_of_the_greediest();
        }
        self.decide(Command::ExcludeProgram { program: program.clone(), places });
    }

    /// So that one user's many failing programs push out only that user's own.
    fn drop_a_shun_of_the_greediest(&mut self) {
        let mut by_user = BTreeMap::<_, Vec<_>>::new();
        self.ledger
            .avoided_places()
            .for_each(|(program, _)| by_user.entry(&program.0).or_default().push(program));
        if let Some(program) = by_user.values().max_by_key(|all| all.len()).map(|all| all[0].clone()) {
            self.decide(Command::ExcludeProgram { program, places: Vec::new() });
        }
    }
}
