//! The walk down the queue: each pending job in turn is granted room, or claims some, or is passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::skipping::Skipped;
use crate::model::{
    Command, EffectivePriority, GpuNeed, Gpus, GrantOrigin, Lease, LeaseId, Mib, MilliCpus, Name, Ppm,
    Request, Rules, Shape, Slice, Time, UserName,
};
use crate::schedule::place::free_slices::{self, Placement};
use crate::schedule::preempt::search;
use crate::schedule::queue::agenda::{Agenda, Item};
use crate::schedule::queue::order::{self, QueuePosition};
use crate::schedule::queue::ranked::RankedGroup;
use crate::schedule::quota::caps;
use crate::schedule::quota::caps::Ceiling;
use crate::schedule::{Candidate, Obstacle, Planner};

/// How many that want the same hardware are remembered as passed over, beyond those that may gather.
const SPARE_RESERVATIONS: usize = 4;

/// A pass tries each of so many lines. Above that it ranks and skips them in groups.
pub const FEW_LINES: usize = 128;

/// The kind of GPUs and nodes that a request wants, and the nearest queue above it that has nodes of its own.
pub type Hardware = (Shape, Option<Name>);

pub fn hardware_of(rules: &Rules, lease: &Lease) -> Hardware {
    let shape = &lease.request.shape;
    // Shares of all sizes count as one kind. They may need other GPUs than whole requests do.
    let gpus = if shape.gpus.is_share() { GpuNeed::Fraction(Ppm::WHOLE) } else { shape.gpus };
    let hardware = Shape { nodes: 0, gpus, cpus: MilliCpus(0), memory: Mib(0), ..shape.clone() };
    (hardware, rules.nearest_with_nodes(lease).cloned())
}

#[derive(Default)]
pub struct Pass {
    pub stage: Stage,
    /// Another is due, in the batch after this one ends, so that other calls get their turn.
    pub again: bool,
    pub agenda: Agenda,
    pub skipped: Skipped,
    /// Those that found no room. They start to gather when someone behind them is about to get some.
    pub passed_over: BTreeSet<QueuePosition>,
    /// How many of those want each kind of hardware.
    wanting: BTreeMap<Hardware, usize>,
    /// The first that waits under each quota, and its GPUs. Those behind it must leave it that much.
    first_under: BTreeMap<Ceiling, (QueuePosition, Gpus)>,
    /// Of all that it began with.
    highest_priority: Option<EffectivePriority>,
    /// How many grants and claims it has made.
    pub grants: usize,
    /// The pending jobs that have restarted a pass since the last was done.
    pub deferred: BTreeSet<LeaseId>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Stage {
    #[default]
    Due,
    UnderWay,
    Done,
}

impl Planner {
    /// Walks the queue, if anything has changed for it, until it is done or the batch is full.
    /// Returns whether it is done: until then a newcomer could take room owed to a pending job.
    pub fn serve_queue(&mut self) -> bool {
        while self.pass.stage != Stage::Done && self.has_budget() {
            if self.pass.stage == Stage::Due {
                self.start_pass();
            }
            self.retry_skipped_if_needed();
            match self.pass.agenda.pop() {
                Some(Item::Job(place)) => self.serve(place),
                Some(Item::Group(ranked)) => self.serve_group(ranked),
                None => (self.pass.stage, self.pass.deferred) = (Stage::Done, BTreeSet::new()),
            }
        }
        self.pass.stage == Stage::Done
    }

    fn start_pass(&mut self) {
        self.order.forget();
        self.alarm.set(Time::NEVER);
        self.restart_gangs();
        self.review_spares();
        self.review_backfill_reservations();
        let deferred = std::mem::take(&mut self.pass.deferred);
        self.pass = Pass { stage: Stage::UnderWay, again: self.pass.again, deferred, ..Pass::default() };
        let mut work = self.pending_jobs.learn(&self.ledger);
        let (ledger, pending_jobs, agenda) = (&self.ledger, &self.pending_jobs, &mut self.pass.agenda);
        for lease in pending_jobs.claimants() {
            agenda.push(self.order.place_of(
                pending_jobs,
                &Candidate::of(ledger, lease),
                pending_jobs.ages_from(lease),
            ));
            work += 1;
        }
        let uses_groups = pending_jobs.line_count() > self.few_lines.unwrap_or(FEW_LINES);
        for family in pending_jobs.families() {
            if uses_groups && family.halves.is_some() {
                let parts = RankedGroup::all(&mut self.order, pending_jobs, ledger, family);
                parts.into_iter().flatten().for_each(|ranked| agenda.push_group(ranked));
            } else {
                for line in family.lines() {
                    let since = pending_jobs.group_ages_from(line);
                    agenda.push(self.order.place_of(
                        pending_jobs,
                        &Candidate::of(ledger, &line.oldest),
                        since,
                    ));
                }
            }
            work += 1;
        }
        self.pass.highest_priority = agenda.iter().map(QueuePosition::effective_priority).max();
        self.spent += work / 16;
    }

    fn serve(&mut self, place: QueuePosition) {
        let Some(lease) = self.pending_job(place.id) else { return };
        // A grant puts its user and its queue further back.
        if self.pass.grants > 0
            && let now = self.place_of(&lease)
            && now != place
        {
            self.spent += 1;
            return self.pass.agenda.push(now);
        }
        self.try_pending(&lease, place);
        let has_left_its_line = self.pending_job(lease.id).is_none_or(|now| now.claim().is_some());
        if has_left_its_line && lease.any_claim().is_none() {
            self.call_next_like(&lease);
        }
        // What keeps one program from a place does not keep the rest of its line.
        let has_exclusions = !has_left_its_line && !self.ledger.program_exclusions_of(&lease).is_empty();
        if has_exclusions && let Some((next, since)) = self.pending_jobs.next_unlike(&lease) {
            self.pass.agenda.push(self.order.place_of(
                &self.pending_jobs,
                &Candidate::of(&self.ledger, next),
                since,
            ));
        }
    }

    /// Puts the next in the line of `lease` on the agenda.
    pub(crate) fn call_next_like(&mut self, lease: &Lease) {
        if let Some((next, since)) = self.pending_jobs.first_like(lease) {
            self.pass.agenda.push(self.order.place_of(
                &self.pending_jobs,
                &Candidate::of(&self.ledger, next),
                since,
            ));
        }
    }

    pub(crate) fn pending_job(&self, id: LeaseId) -> Option<Arc<Lease>> {
        self.ledger.lease(id).filter(|lease| lease.wants_resources()).cloned()
    }

    pub(crate) fn place_of(&mut self, lease: &Arc<Lease>) -> QueuePosition {
        self.order.place_of(
            &self.pending_jobs,
            &Candidate::of(&self.ledger, lease),
            self.pending_jobs.ages_from(lease),
        )
    }

    /// Tries a pending job that has just come, when all the others have been tried.
    pub fn advance(&mut self, id: LeaseId) {
        if let Some(lease) = self.pending_job(id) {
            let place = self.place_of(&lease);
            self.try_pending(&lease, place);
        }
    }

    /// Free slices for a new request, which is granted them at once or not at all.
    pub fn place(&mut self, user: &UserName, request: &Request) -> Result<Placement, Obstacle> {
        self.spent += 1;
        self.free.observe(&request.shape);
        if self.pass.passed_over.is_empty()
            && !self.pass.skipped.may_reserve()
            && self.pass.first_under.is_empty()
        {
            return self.find_placement(user, request, None);
        }
        let place = self.order.place_of(
            &self.pending_jobs,
            &Candidate::new(&self.ledger, user, request, None),
            self.ledger.now(),
        );
        self.find_placement_in_turn(user, request, None, &place)
    }

    pub fn grant(&mut self, lease: LeaseId, Placement { slices, lenders }: Placement, aged: u32) {
        let job = self.ledger.lease(lease).filter(|lease| lease.job.is_some());
        let is_short =
            job.is_some_and(|job| order::is_short(&Candidate::of(&self.ledger, job))).then_some(true);
        let origin = GrantOrigin { lenders, aged, is_short };
        let origin = (origin != GrantOrigin::default()).then(|| Box::new(origin));
        self.pass.grants += 1;
        self.give_up_own_reservation(lease, &slices);
        self.decide(Command::Grant { lease, slices, origin });
        if self.ledger.lease(lease).and_then(|it| it.job.as_ref()?.spec.spares).is_some() {
            self.choose_spares(&crate::model::SpareOwner::Job(lease));
        }
    }

    /// By how much the highest-priority of those whom ageing has put behind `place` is stronger.
    fn outranked_by(&self, place: &QueuePosition) -> u32 {
        if place.rank() <= place.effective_priority()
            || self.pass.highest_priority <= Some(place.effective_priority())
        {
            return 0;
        }
        let behind = self.pass.agenda.iter().map(QueuePosition::effective_priority);
        let highest_priority =
            behind.chain(self.highest_skipped_behind(place)).map(|it| it.min(place.rank())).max();
        highest_priority
            .and_then(|highest_priority| u32::try_from(highest_priority - place.effective_priority()).ok())
            .unwrap_or(0)
    }

    /// Grants a pending job if it fits, or else claims room for it if it can have any.
    fn try_pending(&mut self, lease: &Arc<Lease>, place: QueuePosition) {
        self.spent += 1;
        // A later batch cancels the first, and the second has had its turn at the start of the pass.
        if self.ledger.disabled(&lease.user).is_some() || lease.kept().is_some() {
            return;
        }
        let found = caps::check_throttle(&self.ledger, lease)
            .and_then(|()| self.find_placement_in_turn(&lease.user, &lease.request, Some(lease), &place));
        let obstacle = match found {
            Ok(placement) if self.defers_to_a_new_pass(lease, &placement.slices) => return,
            Ok(placement) => return self.grant(lease.id, placement, self.outranked_by(&place)),
            Err(_) if lease.claim().is_some() => return,
            Err(obstacle) => obstacle,
        };
        let excluded_until =
            Candidate::of(&self.ledger, lease).avoided_places().map(|avoid| avoid.until).min();
        self.alarm.set(self.alarm.get().min(excluded_until.unwrap_or(Time::NEVER)));
        if obstacle.may_yield_to_a_claim() && self.try_claim(lease, &place) {
            // A claim that displaced another may be complete already.
            if let Some(claimant) = self.pending_job(lease.id) {
                self.try_pending(&claimant, place);
            }
            return;
        }
        if obstacle.keeps_its_turn() {
            self.pass_over(lease, place, obstacle.is_about_resources());
        }
    }

    /// Notes what those behind a pending job must leave to it.
    fn pass_over(&mut self, lease: &Lease, place: QueuePosition, lacks_resources: bool) {
        for way in Candidate::of(&self.ledger, lease).by_model() {
            let gpus = way.gpus();
            for ceiling in caps::ceilings(&way, &gpus) {
                if self.is_first_under(&ceiling, &place) {
                    self.pass.first_under.insert(ceiling, (place.clone(), gpus.clone()));
                }
            }
        }
        if lacks_resources && lease.backfill_reservation().is_none() {
            let wanting = self.pass.wanting.entry(hardware_of(self.ledger.rules(), lease)).or_default();
            *wanting += 1;
            if *wanting <= self.most_wanting() {
                self.pass.passed_over.insert(place);
            }
        }
    }

    /// How many that want the same hardware are remembered as passed over.
    pub(super) fn most_wanting(&self) -> usize {
        self.ledger.policy().sharing.gather_depth as usize + SPARE_RESERVATIONS
    }

    pub(super) fn is_first_under(&self, ceiling: &Ceiling, place: &QueuePosition) -> bool {
        self.pass.first_under.get(ceiling).is_none_or(|(first, _)| place < first)
    }

    fn try_claim(&mut self, lease: &Arc<Lease>, place: &QueuePosition) -> bool {
        loop {
            let Some(plan) = self.plan_claim(&lease.request, lease) else { return false };
            if self.check_turn(&Candidate::of(&self.ledger, lease), &plan.claim.slices, place).is_err() {
                return false;
            }
            if !plan.displaced.is_empty() && !self.takeovers.allows(lease.id) {
                return false;
            }
            if !self.reserve_ahead_of(place, &plan.claim.slices) {
                if !plan.displaced.is_empty() {
                    self.takeovers.count(lease.id);
                }
                let search::Plan { claim, victims, displaced, right } = plan;
                self.pass.grants += 1;
                return self.decide(Command::Claim { lease: lease.id, claim, victims, displaced, right });
            }
        }
    }

    /// `request` may differ from the lease's own, to see what would be.
    pub(crate) fn plan_claim(&mut self, request: &Request, lease: &Lease) -> Option<search::Plan> {
        self.free.refresh(&self.ledger);
        self.tiers.refresh(&self.ledger);
        let candidate =
            Candidate::new(&self.ledger, &lease.user, request, Some(lease)).among(&self.backfills);
        let before = self.tiers.probes();
        let plan = search::plan(&self.free, &self.tiers, &candidate, &self.alarm);
        // Shielded leases can make it look at every node.
        self.spent += (self.tiers.probes() - before) as usize / 8;
        plan
    }

    pub(crate) fn find_placement(
        &mut self,
        user: &UserName,
        request: &Request,
        lease: Option<&Lease>,
    ) -> Result<Placement, Obstacle> {
        self.free.refresh(&self.ledger);
        free_slices::place(
            &self.free,
            &Candidate::new(&self.ledger, user, request, lease).among(&self.backfills),
        )
    }

    /// Room that those who are ahead of `place` can spare.
    fn find_placement_in_turn(
        &mut self,
        user: &UserName,
        request: &Request,
        lease: Option<&Lease>,
        place: &QueuePosition,
    ) -> Result<Placement, Obstacle> {
        loop {
            let placement = self.find_placement(user, request, lease)?;
            if lease.is_some_and(|lease| lease.claim().is_some()) {
                return Ok(placement);
            }
            self.check_turn(&Candidate::new(&self.ledger, user, request, lease), &placement.slices, place)?;
            if !self.reserve_ahead_of(place, &placement.slices) {
                return Ok(placement);
            }
        }
    }

    /// Small requests must not keep a quota so full that a large one never fits.
    pub(crate) fn check_turn(
        &self,
        candidate: &Candidate<'_>,
        slices: &[Slice],
        place: &QueuePosition,
    ) -> Result<(), Obstacle> {
        // One that gathers may hold the very room that the first waits for.
        if self.pass.first_under.is_empty()
            || candidate.lease.is_some_and(|lease| lease.backfill_reservation().is_some())
        {
            return Ok(());
        }
        let ours = self.ledger.gpus_in(slices);
        for ceiling in caps::ceilings(candidate, &ours) {
            let Some((first, theirs)) = self.pass.first_under.get(&ceiling) else { continue };
            // Otherwise it waits for something else, perhaps for ever.
            let needs_it =
                || !ceiling.is_unused(&self.ledger) || self.backfills.iter().any(|it| it.id == first.id);
            let is_ahead = first < place && first.id != place.id;
            if is_ahead && needs_it() && caps::crowds_out(candidate, &ceiling, &ours, theirs) {
                return Err(Obstacle::Behind { ceiling, lease: first.id });
            }
        }
        Ok(())
    }
}
