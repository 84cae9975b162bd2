//! A request in search of room, whether or not it is a lease yet, and the room that is open to it.

use std::borrow::Cow;
use std::cell::OnceCell;

use super::backfill::reservation::{BackfillReservation, Way, pledge_of};
use super::prediction::Prediction;
use super::quota::guarantee;
use crate::ledger::{Ledger, NodeState};
use crate::model::{
    Avoid, EffectivePriority, Gpus, HostAmounts, Lease, LeaseId, Name, Node, Ppm, QueueNode, Request,
    Resources, Shape, Slice, Span, Spare, SpareOwner, UserName,
};

/// Kept from CPU-only jobs for each free GPU, unless the policy says.
const USUAL_CPU_MILLI_PER_GPU: u64 = 1_000;

#[derive(Clone)]
pub struct Candidate<'a> {
    pub ledger: &'a Ledger,
    pub user: &'a UserName,
    pub request: &'a Request,
    pub lease: Option<&'a Lease>,
    /// The request's, perhaps narrowed to one model.
    pub shape: Cow<'a, Shape>,
    /// The model that it was narrowed to.
    pub model: Option<&'a Name>,
    pub queue_node: &'a QueueNode,
    pub effective_priority: EffectivePriority,
    /// Orders it among its user's own requests of the same effective priority.
    pub own_priority: EffectivePriority,
    pub grace: Span,
    pub spread: bool,
    pub backfills: &'a [BackfillReservation],
    /// Only to find out whether it is a quota that holds it back.
    pub ignores_quotas: bool,
    pub caution: Caution,
    /// It is a gang in search of nodes in the place of those that it has lost.
    pub is_replacing: bool,
    /// Set if it stands for a group of jobs, and so must be kept from nothing that one of them may use.
    pub most_of_group: Option<HostAmounts>,
    /// Keeps the result of [`Candidate::prediction`], which is needed for each node.
    pub prediction: OnceCell<Prediction>,
}

/// How far a job keeps from where it last failed, and from where others of its program do.
#[derive(Clone, Copy, PartialEq)]
pub enum Caution {
    /// From those GPUs, for as long as it must.
    AsRequired,
    Gpus,
    Node,
}

impl<'a> Candidate<'a> {
    pub fn new(
        ledger: &'a Ledger,
        user: &'a UserName,
        request: &'a Request,
        lease: Option<&'a Lease>,
    ) -> Candidate<'a> {
        let queue_node = ledger.rules().queue_of(user, request.queue.as_ref());
        let priorities = ledger.rules().priorities(user, queue_node, request);
        Candidate {
            ledger,
            user,
            request,
            lease,
            shape: Cow::Borrowed(&request.shape),
            model: None,
            queue_node,
            effective_priority: priorities.effective,
            own_priority: priorities.own,
            grace: request
                .grace
                .or(lease.map(|lease| lease.grace))
                .unwrap_or_else(|| ledger.grace_for(request)),
            spread: request.spread || ledger.policy().spreads(user),
            backfills: &[],
            ignores_quotas: false,
            caution: Caution::AsRequired,
            is_replacing: false,
            most_of_group: None,
            prediction: OnceCell::new(),
        }
    }

    pub fn of(ledger: &'a Ledger, lease: &'a Lease) -> Candidate<'a> {
        Candidate::new(ledger, &lease.user, &lease.request, Some(lease))
    }

    pub fn among(self, backfills: &'a [BackfillReservation]) -> Candidate<'a> {
        Candidate { backfills, ..self }
    }

    pub fn id(&self) -> Option<LeaseId> {
        self.lease.map(|lease| lease.id)
    }

    /// What it has claimed for certain.
    pub fn claimed(&self) -> &'a [Slice] {
        self.lease.map_or(&[], Lease::slices)
    }

    /// The least that it would hold. Of no model in particular, unless it was narrowed to one.
    pub fn gpus(&self) -> Gpus {
        // Any amount of GPU memory is some part of a GPU.
        let least = Ppm(self.shape.least_gpus().0.max(self.shape.gpus.devices().min(1) as u64));
        Gpus::one(self.model.unwrap_or(self.ledger.rules().any_model()), least)
    }

    /// Itself. Where quotas count by model, itself on each model that it accepts, those of its
    /// guarantee first, and only then on a mix.
    pub fn by_model(&self) -> Vec<Candidate<'a>> {
        if !self.ledger.rules().counts_models || self.shape.gpus.devices() == 0 {
            return vec![self.clone()];
        }
        let accepted = self.ledger.pool().iter().filter(|(model, _)| self.shape.accepts_model(model));
        let narrowed = accepted.map(|(model, _)| Candidate {
            shape: Cow::Owned(self.request.shape.narrowed_to(Some(model))),
            model: Some(model),
            ..self.clone()
        });
        let mut ways: Vec<_> = narrowed.collect();
        ways.sort_by_cached_key(|way| std::cmp::Reverse(guarantee::owed_on(way)));
        if ways.is_empty() || (ways.len() > 1 && self.shape.gpus.devices() * self.shape.nodes as usize > 1) {
            ways.push(self.clone());
        }
        ways
    }

    /// Where it stands in the queue before any ageing: its effective priority, less its `nice`.
    pub fn rank(&self) -> EffectivePriority {
        self.effective_priority - EffectivePriority::from(self.request.nice.unwrap_or(0))
    }

    /// The queue, its own or one above, whose list of nodes lacks `node`.
    pub fn queue_barring(&self, node: &Node) -> Option<&'a Name> {
        self.ledger.rules().queue_barring(self.queue_node, node)
    }

    /// Whether it could have its part of the node if the node were idle.
    pub fn could_use(&self, node: &Node) -> bool {
        Resources::of(node).can_fit(node, &self.shape) && self.queue_barring(node).is_none()
    }

    /// Whether it could be preempted once it runs.
    pub fn can_yield(&self) -> bool {
        self.ledger.can_yield(self.request, self.lease.and_then(|lease| lease.job.as_deref()))
    }

    /// The longest that it can hold its room.
    pub fn longest(&self) -> Option<Span> {
        self.request.time_limit.map(|limit| Span(limit.0.saturating_add(self.grace.0)))
    }

    pub fn prediction(&self) -> Prediction {
        *self.prediction.get_or_init(|| Prediction::new(self.ledger, self.user, self.request, self.lease))
    }

    /// A time for which it is unlikely to hold its resources. Nothing is ever learned of a lease that a client holds.
    pub fn likely_longest(&self) -> Option<Span> {
        match self.prediction() {
            prediction if prediction.is_learned => Some(prediction.cautious),
            guess => self.longest().or(self.shape.run_as.as_ref().map(|_| guess.cautious)),
        }
    }

    /// The least time in which it could be made to leave again.
    pub fn shortest(&self) -> Option<Span> {
        self.can_yield().then(|| Span(self.ledger.policy().sharing.min_run.0.saturating_add(self.grace.0)))
    }

    /// The places that it keeps from.
    pub fn avoided_places(&self) -> impl Iterator<Item = &'a Avoid> {
        let own = self.lease.and_then(|lease| lease.job.as_ref()?.avoid.as_deref());
        let restarts = self.lease.and_then(|lease| lease.job.as_ref()?.restarts.as_deref());
        let program = self.lease.filter(|_| self.most_of_group.is_none());
        let all = own
            .into_iter()
            .chain(restarts.into_iter().flat_map(|restarts| &restarts.avoided))
            .chain(program.map_or(&[][..], |lease| self.ledger.program_exclusions_of(lease)));
        let is_job = self.shape.run_as.is_some();
        let all = all.chain(if is_job { self.ledger.exclusions_of(self.user) } else { &[] });
        all.filter(|avoid| self.caution != Caution::AsRequired || avoid.until > self.ledger.now())
    }

    /// Whether it keeps from all of the node.
    pub fn excludes_all_of(&self, node: &Node) -> bool {
        self.avoided_places()
            .any(|it| it.node == node.name && (it.gpus.is_empty() || self.caution == Caution::Node))
    }

    /// The slots of the GPUs that it keeps from.
    pub fn excluded_slots(&self, node: &Node) -> Vec<usize> {
        let uuids =
            self.avoided_places().filter(|avoid| avoid.node == node.name).flat_map(|avoid| &avoid.gpus);
        uuids.filter_map(|uuid| node.slot(uuid)).collect()
    }

    /// The spare on the node, unless the candidate may use it.
    pub fn barring_spare(&self, state: &NodeState) -> Option<(&'a SpareOwner, &'a Spare)> {
        self.ledger.spare_on(&state.node.name).filter(|(owner, _)| !super::spares::is_open_to(self, owner))
    }

    /// What it must leave alone on the node, if it gets past jobs with a backfill reservation in ways up to `way`.
    pub fn bounds<'s>(&'s self, state: &'s NodeState, way: Way) -> Bounds<'s> {
        let mut pledged = Vec::new();
        if state.has_backfill_reservations() {
            let in_the_way = self.backfills.iter().filter(|it| it.way_for(self).is_none_or(|its| its > way));
            pledged.extend(in_the_way.filter_map(|backfill| backfill.pledge_on(self.ledger, state)));
        }
        pledged
            .extend(self.barring_spare(state).map(|(_, spare)| pledge_of(self.ledger, state, &spare.slice)));
        let mut bounds = Bounds {
            node: &state.node,
            shape: &self.shape,
            pledged,
            excluded: self.excluded_slots(&state.node),
            cpu_milli_per_gpu: self.kept_for_a_gpu(&state.node),
            memory_mib_per_gpu: self.memory_kept_for_a_gpu(&state.node),
        };
        if self.most_of_group.is_some() && bounds.cpu_milli_per_gpu + bounds.memory_mib_per_gpu > 0 {
            self.loosen_for_group(&mut bounds, state, way);
        }
        bounds
    }

    /// A CPU-only job keeps nothing for a GPU that it must stay away from. So a longer job of the group, which cannot
    /// backfill, or one of a program that is excluded from GPUs, may have more of the node than the least request has.
    fn loosen_for_group(&self, bounds: &mut Bounds<'_>, state: &NodeState, way: Way) {
        let mut exclusions = self.ledger.avoided_places().filter(|((user, _), _)| user == self.user);
        if exclusions
            .any(|(_, places)| places.iter().any(|it| it.node == state.node.name && !it.gpus.is_empty()))
        {
            (bounds.cpu_milli_per_gpu, bounds.memory_mib_per_gpu) = (0, 0);
        }
        let passed = self.backfills.iter().filter(|it| it.way_for(self).is_some_and(|its| its <= way));
        for mut pledge in passed.filter_map(|backfill| backfill.pledge_on(self.ledger, state)) {
            let free = self.ledger.free(state, None);
            let is_idle = |slot: usize| free.gpu_units[slot] == state.node.gpus[slot].units() as i64;
            let whole = pledge.gpus.iter().filter(|part| part.fraction() == Ppm::WHOLE);
            let idle = whole.filter(|part| state.node.slot(&part.uuid).is_some_and(is_idle)).count() as u64;
            pledge.cpus.0 = pledge.cpus.0.min(idle * bounds.cpu_milli_per_gpu);
            pledge.memory.0 = pledge.memory.0.min(idle * bounds.memory_mib_per_gpu);
            bounds.pledged.push(pledge);
        }
    }

    /// A CPU-only job leaves each free GPU the least memory with which a job starts by default, unless
    /// the job is so large that the node could never spare that.
    fn memory_kept_for_a_gpu(&self, node: &Node) -> u64 {
        if self.shape.gpus.devices() > 0 || self.shape.run_as.is_none() {
            return 0;
        }
        let kept = Shape::default_job(1).least_on(node).memory.0;
        let could_ever_spare =
            self.largest().least_on(node).memory.0 + kept * node.gpus.len() as u64 <= node.memory.0;
        if could_ever_spare { kept } else { 0 }
    }

    /// Its shape, with the most CPUs and memory of the group that it stands for.
    fn largest(&self) -> Cow<'_, Shape> {
        self.most_of_group.map_or(Cow::Borrowed(&*self.shape), |HostAmounts { cpus, memory }| {
            Cow::Owned(Shape { cpus, memory, ..(*self.shape).clone() })
        })
    }

    fn kept_for_a_gpu(&self, node: &Node) -> u64 {
        let could_ever_spare =
            || self.largest().cpus.0 + USUAL_CPU_MILLI_PER_GPU * node.gpus.len() as u64 <= node.cpus.0;
        match self.ledger.policy().sharing.cpus_per_gpu {
            _ if self.shape.gpus.devices() > 0 || self.shape.cpus.0 == 0 => 0,
            _ if self.shape.is_exclusive.is_some() => 0,
            Some(cpus) => cpus.0,
            None => USUAL_CPU_MILLI_PER_GPU * u64::from(could_ever_spare() && self.shape.run_as.is_some()),
        }
    }
}

/// "Does it fit" for one candidate on one node.
pub struct Bounds<'a> {
    pub node: &'a Node,
    shape: &'a Shape,
    pledged: Vec<Slice>,
    excluded: Vec<usize>,
    cpu_milli_per_gpu: u64,
    memory_mib_per_gpu: u64,
}

impl Bounds<'_> {
    /// The part of `room` that the candidate may use.
    pub fn within(&self, mut room: Resources) -> Resources {
        if self.is_plain() {
            return room;
        }
        self.pledged.iter().for_each(|slice| room.take(self.node, slice));
        self.excluded.iter().for_each(|&slot| room.gpu_units[slot] = 0);
        let gpus = self.node.gpus.iter().zip(&room.gpu_units);
        let idle = gpus.filter(|&(gpu, &left)| gpu.is_in_service() && left == gpu.units() as i64).count();
        room.cpu_milli -= (idle as u64 * self.cpu_milli_per_gpu) as i64;
        room.memory_mib -= (idle as u64 * self.memory_mib_per_gpu) as i64;
        let amounts = room.gpu_units.iter_mut().chain([&mut room.cpu_milli, &mut room.memory_mib]);
        amounts.for_each(|amount| *amount = (*amount).max(0));
        room
    }

    pub fn fits(&self, room: &Resources) -> bool {
        room.can_fit(self.node, self.shape)
            && (self.is_plain() || self.within(room.clone()).can_fit(self.node, self.shape))
    }

    pub fn fit(&self, room: Resources) -> Option<Slice> {
        self.within(room).fit(self.node, self.shape)
    }

    fn is_plain(&self) -> bool {
        self.pledged.is_empty()
            && self.excluded.is_empty()
            && self.cpu_milli_per_gpu + self.memory_mib_per_gpu == 0
    }
}
