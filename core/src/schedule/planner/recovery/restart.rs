//! Starts a job again on the nodes that it has kept, and finds replacements for those that it has lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::ledger::{Ledger, NodeState};
use crate::model::planted::Bug;
use crate::model::{
    Cause, Claim, Command, Kept, Lease, LeaseId, Name, NodeName, Request, Shape, Shared, Slice, Span, Time,
};
use crate::schedule::backfill::reservation::Way;
use crate::schedule::place::filter;
use crate::schedule::place::free_slices::{Placement, usable_resources};
use crate::schedule::preempt::search::{self, Plan};
use crate::schedule::quota::caps;
use crate::schedule::{Candidate, Planner, spares};

/// How many replacements a gang takes one by one in a pass, while it cannot have all that it lacks.
const SINGLE_REPLACEMENTS: u32 = 16;

/// The nodes on which a gang can have replacements or spares, from the closest to its `own` to the farthest.
/// `None` stands for the whole fleet.
pub(super) fn neighbourhoods(
    planner: &Planner,
    gang: &Lease,
    own: &[Slice],
) -> Vec<Option<BTreeSet<NodeName>>> {
    let (ledger, shape) = (&planner.ledger, &gang.request.shape);
    let around = |key: &Name| -> BTreeSet<NodeName> {
        let values: BTreeSet<_> =
            own.iter().filter_map(|slice| ledger.node(&slice.node)?.node.labels.get(key)).collect();
        let domains = planner.free.domains(key).filter(|(value, _)| values.contains(value));
        domains.flat_map(|(_, nodes)| nodes).cloned().collect()
    };
    let within = shape.within.as_ref().filter(|_| !Bug::ReplaceAnywhere.is_planted());
    let widest = within.map(around);
    let levels =
        ledger.policy().sharing.topology.iter().take_while(|&key| Some(key) != shape.within.as_ref());
    let mut all: Vec<_> = levels.map(around).filter(|nodes| !nodes.is_empty()).collect();
    all.iter_mut().for_each(|nodes| nodes.retain(|node| widest.as_ref().is_none_or(|it| it.contains(node))));
    all.into_iter().map(Some).chain([widest]).collect()
}

/// The model of all the GPUs in `slices`, if they have one.
pub(super) fn only_model(ledger: &Ledger, slices: &[Slice]) -> Option<Name> {
    let gpus = ledger.gpus_in(slices);
    let mut models = gpus.iter().map(|(model, _)| model.clone());
    models.next().filter(|_| models.next().is_none())
}

/// What a gang asks for in the place of `count` nodes.
fn narrowed(
    gang: &Lease,
    own: &[Slice],
    count: u32,
    among: Option<&BTreeSet<NodeName>>,
    model: Option<&Name>,
) -> Request {
    let shape = &gang.request.shape;
    let listed = shape.excluded.iter().flat_map(|listed| listed.iter());
    let excluded = listed.chain(own.iter().map(|slice| &slice.node)).cloned().collect();
    let among =
        among.map(|nodes| Shared::new(nodes.iter().filter(|node| shape.allows(node)).cloned().collect()));
    let shape = Shape {
        nodes: count,
        within: None,
        among: among.or_else(|| shape.among.clone()),
        excluded: Some(Shared::new(excluded)),
        ..shape.narrowed_to(model)
    };
    Request { shape, ..Request::clone(&gang.request) }
}

/// The requests for more nodes, from the best to the least good.
struct Replacements {
    on_spares: Option<Request>,
    /// For ever farther nodes.
    elsewhere: Vec<Request>,
}

impl Replacements {
    fn all(&self) -> impl Iterator<Item = &Request> {
        self.on_spares.iter().chain(&self.elsewhere)
    }

    fn for_one_node(mut self) -> Replacements {
        self.on_spares.iter_mut().chain(&mut self.elsewhere).for_each(|request| request.shape.nodes = 1);
        self
    }
}

/// Puts each slice at the rank that its node had, so that the nodes which stay find their own files again.
fn in_former_order(gang: &Lease) -> Vec<Slice> {
    let former = gang.job.as_ref().and_then(|job| job.past.last()).map_or(&[][..], |last| &last.nodes);
    let mut by_node: BTreeMap<_, _> = gang.slices().iter().map(|slice| (&slice.node, slice)).collect();
    let stayed: Vec<_> = former.iter().map(|node| by_node.remove(node)).collect();
    let mut new = by_node.into_values();
    let mut slices: Vec<_> =
        stayed.into_iter().filter_map(|slice| slice.or_else(|| new.next())).cloned().collect();
    slices.extend(new.cloned());
    slices
}

impl Planner {
    /// At the start of a pass, so that no pending job gets in between.
    pub(crate) fn restart_gangs(&mut self) {
        for id in self.ledger.keeping_nodes().collect::<Vec<_>>() {
            self.free.refresh(&self.ledger);
            self.drop_unfit_nodes(id);
            self.replace_lost_nodes(id);
            self.start_if_ready(id);
        }
    }

    fn keeper(&self, id: LeaseId) -> Option<(Arc<Lease>, Kept)> {
        let gang = self.pending_job(id).filter(|gang| self.ledger.disabled(&gang.user).is_none())?;
        gang.kept().map(|kept| (gang, kept))
    }

    /// The ledger has let go of what is out of service. This lets go of what the scheduler's own rules bar.
    fn drop_unfit_nodes(&mut self, id: LeaseId) {
        let Some((gang, _)) = self.keeper(id) else { return };
        let candidate = Candidate::of(&self.ledger, &gang);
        let is_fit = |slice: &&Slice| {
            self.ledger.node(&slice.node).is_some_and(|state| {
                let excluded = candidate.excluded_slots(&state.node);
                let is_excluded = |uuid| state.node.slot(uuid).is_some_and(|slot| excluded.contains(&slot));
                filter::admits(&candidate, state) && !slice.gpus.iter().any(|part| is_excluded(&part.uuid))
            })
        };
        let slices: Vec<_> = gang.slices().iter().filter(is_fit).cloned().collect();
        self.spent += 1 + gang.slices().len() / 16;
        if let Some(claim) = gang.claim().filter(|_| slices.len() < gang.slices().len()) {
            let claim = Claim { slices, ..claim.clone() };
            self.decide(Command::Claim { lease: id, claim, victims: vec![], displaced: vec![], right: None });
        }
    }

    fn replace_lost_nodes(&mut self, id: LeaseId) {
        for _ in 0..SINGLE_REPLACEMENTS {
            let Some((gang, kept)) = self.keeper(id) else { return };
            let (own, missing) = (gang.slices(), gang.missing_nodes());
            if missing == 0 || !self.is_within_quotas(&gang, None) {
                return;
            }
            let requests = self.requests_for(&gang, own, missing);
            let plan = self.plan_replacement(&gang, &requests).or_else(|| {
                let one = (missing > 1).then(|| self.free_replacement(&gang, &requests.for_one_node()))??;
                Some(Plan::without_victims(one))
            });
            let Some(Plan { claim: new, victims, displaced, right }) = plan else { return };
            // Victims stop for this claim, so it outlasts their grace.
            let until = match victims.is_empty() {
                true => kept.until,
                false => kept.until.max(new.due + crate::model::limits::OVERDUE),
            };
            let claim = Claim {
                slices: own.iter().cloned().chain(new.slices).collect(),
                due: gang.claim().map_or(new.due, |claim| claim.due.max(new.due)),
                is_backfill_reservation: false,
                bound: None,
                kept: Some(Kept { until, ..kept }),
            };
            // A quota of one model is known to hold only now.
            let has_room = self.is_within_quotas(&gang, Some(&claim.slices));
            if !has_room || !self.decide(Command::Claim { lease: id, claim, victims, displaced, right }) {
                return;
            }
        }
    }

    /// On these slices, or else on GPUs of no model in particular.
    fn is_within_quotas(&self, gang: &Lease, slices: Option<&[Slice]>) -> bool {
        let candidate = Candidate::of(&self.ledger, gang);
        let gpus = slices.map_or_else(|| candidate.gpus(), |slices| self.ledger.gpus_in(slices));
        caps::check(&candidate, &gpus).is_ok()
    }

    fn start_if_ready(&mut self, id: LeaseId) {
        let Some((gang, _)) = self.keeper(id).filter(|(gang, _)| gang.missing_nodes() == 0) else { return };
        let is_ready = |slice: &Slice| {
            let state = self.ledger.node(&slice.node);
            state.is_some_and(|state| self.ledger.free(state, Some(id)).holds(&state.node, slice))
        };
        if gang.slices().iter().all(is_ready) && !caps::awaits_leavers(&Candidate::of(&self.ledger, &gang)) {
            self.grant(id, Placement { slices: in_former_order(&gang), lenders: Vec::new() }, 0);
        }
    }

    fn requests_for(&mut self, gang: &Lease, own: &[Slice], count: u32) -> Replacements {
        self.free.refresh(&self.ledger);
        let (ledger, places) = (&self.ledger, neighbourhoods(self, gang, own));
        let widest = places.last().and_then(Option::as_ref);
        let usable = ledger.all_spares().filter(|(owner, _)| spares::serves(ledger, owner, gang));
        let spare_nodes: BTreeSet<_> = usable
            .flat_map(|(_, spares)| &spares.all)
            .map(|spare| spare.slice.node.clone())
            .filter(|node| widest.is_none_or(|nodes| nodes.contains(node)))
            .collect();
        let model = only_model(ledger, own).filter(|_| ledger.pool().iter().count() > 1);
        let request = |among, model| narrowed(gang, own, count, among, model);
        let on_spares = (!spare_nodes.is_empty()).then(|| request(Some(&spare_nodes), model.as_ref()));
        let alike = places.iter().map(|among| request(among.as_ref(), model.as_ref()));
        let elsewhere: Vec<_> = alike.chain(model.as_ref().map(|_| request(widest, None))).collect();
        self.spent += elsewhere.len() * own.len() / 16;
        Replacements { on_spares, elsewhere }
    }

    fn replacing<'a>(&'a self, gang: &'a Lease, request: &'a Request) -> Candidate<'a> {
        let candidate = Candidate::new(&self.ledger, &gang.user, request, Some(gang)).among(&self.backfills);
        Candidate { is_replacing: true, ..candidate }
    }

    /// A backfill reservation is used only if nothing else is free.
    fn free_replacement(&mut self, gang: &Lease, requests: &Replacements) -> Option<Vec<Slice>> {
        self.spent += 1;
        let (ledger, levels) = (&self.ledger, &self.ledger.policy().sharing.topology);
        [Way::InTime, Way::ByRight].into_iter().find_map(|way| {
            requests.all().find_map(|request| {
                let candidate = self.replacing(gang, request);
                let room = |state: &NodeState| usable_resources(&candidate, state, way);
                self.free.choose(ledger, &request.shape, levels, &[], room)
            })
        })
    }

    /// Free nodes, or else borrowed spares, or else what the gang may preempt by its usual rights.
    fn plan_replacement(&mut self, gang: &Lease, requests: &Replacements) -> Option<Plan> {
        if let Some(slices) = self.free_replacement(gang, requests) {
            return Some(Plan::without_victims(slices));
        }
        self.tiers.refresh(&self.ledger);
        let Replacements { on_spares, elsewhere } = requests;
        let recalled = on_spares
            .as_ref()
            .and_then(|it| search::plan_on_named_nodes(&self.replacing(gang, it), &self.alarm));
        recalled.or_else(|| {
            let mut requests = elsewhere.iter();
            requests
                .find_map(|it| search::plan(&self.free, &self.tiers, &self.replacing(gang, it), &self.alarm))
        })
    }

    /// Moves a gang that has just saved its work off the nodes that are drained with a deadline. It stays if it
    /// could not have replacements, unless this is likely to be its last checkpoint before the deadline.
    pub fn move_off_drained_nodes(&mut self, id: LeaseId, since_last_save: Span) {
        if self.ledger.drains().all(|(_, drain)| drain.deadline.is_none())
            || Bug::DrainIgnoresCheckpoint.is_planted()
        {
            return;
        }
        let Some(gang) = self.ledger.lease(id).filter(|gang| gang.is_running()).cloned() else { return };
        let drains =
            self.ledger.drains().filter(|(node, it)| it.deadline.is_some() && gang.slice_on(node).is_some());
        let Some((node, drain)) = drains.min_by_key(|(_, drain)| drain.deadline) else { return };
        let cause = Cause::Maintenance(format!("node {node} is drained {drain}").as_str().into());
        let is_last_save =
            self.ledger.now() + since_last_save + gang.grace >= drain.deadline.unwrap_or(Time::NEVER);
        if !self.ledger.may_restart_in_place(&gang, Some(&cause)) {
            return;
        }
        let is_open = |slice: &&Slice| self.ledger.node(&slice.node).is_some_and(NodeState::is_open);
        let own: Vec<_> = gang.slices().iter().filter(is_open).cloned().collect();
        let missing = (gang.slices().len() - own.len()) as u32;
        let requests = self.requests_for(&gang, &own, missing);
        if is_last_save || self.plan_replacement(&gang, &requests).is_some() {
            self.decide(Command::Evict { lease: id, cause });
        }
    }
}
