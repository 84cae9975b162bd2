//! The one count of what is free: what a new job could have now.
//!
//! The new job asks for one GPU and nothing else, and is behind every pending job but those that `favor_short`
//! lets it pass for their size. It is placed
//! by the scheduler's own rules, again and again, until no more fit. Quotas are left out, since they
//! belong to a user or a queue and not to a GPU.

use std::collections::BTreeSet;

use super::filter;
use crate::ledger::{Ledger, NodeState};
use crate::model::{
    Availability, Gpu, GpuStatus, NodeStatus, Request, Resources, Shape, State, Time, Unit, UserName,
};
use crate::schedule::Candidate;
use crate::schedule::backfill::reservation::{self, BackfillReservation, SPARE_NODES};
use crate::schedule::queue::order;
use crate::schedule::quota::{caps, reserved};

/// Backfill reservations are foreseen for the first so many pending jobs, until so many kinds have had none.
const PENDING_JOBS: usize = 10_000;
const FAILED_REQUESTS: usize = 32;

/// Answers for any node of one ledger.
pub struct Survey<'a> {
    ledger: &'a Ledger,
    /// No user has the empty name, so it is in no queue's members and no reservation.
    nobody: UserName,
    plain_job: Request,
    backfills: Vec<BackfillReservation>,
}

/// Those that gather, and those that would start to before a new job could pass them.
fn foresee_backfill_reservations(new_job: &Candidate<'_>) -> Vec<BackfillReservation> {
    let ledger = new_job.ledger;
    let present = ledger.nodes("").flat_map(|state| ledger.backfills(state)).map(|lease| lease.id);
    let present = present.collect::<BTreeSet<_>>().into_iter().filter_map(|id| ledger.lease(id));
    let mut backfills: Vec<_> =
        present.filter_map(|lease| BackfillReservation::new(ledger, lease, 0)).collect();
    let mut failed = BTreeSet::new();
    for lease in
        ledger.queue().take(PENDING_JOBS).filter(|it| it.wants_resources() && it.any_claim().is_none())
    {
        if backfills.len() >= ledger.policy().sharing.gather_depth as usize || failed.len() >= FAILED_REQUESTS
        {
            break;
        }
        let (shape, kind) = (&lease.request.shape, (&lease.user, &lease.request.queue, &lease.request.shape));
        if shape.gpus.devices() == 0 || failed.contains(&kind) || caps::check_throttle(ledger, lease).is_err()
        {
            continue;
        }
        if order::passes_by_size(new_job, &Candidate::of(ledger, lease)) {
            continue;
        }
        let able = ledger.nodes("").filter(|state| Resources::of(&state.node).can_fit(&state.node, shape));
        let nodes: Vec<_> = able.take(shape.nodes as usize + SPARE_NODES).collect();
        match reservation::plan(&Candidate::of(ledger, lease), &nodes, &backfills) {
            Some(claim) => {
                let backfill_reservation =
                    lease.with_state(State::Queued { expires: Time::NEVER, claim: Some(claim) });
                backfills.extend(BackfillReservation::new(ledger, &backfill_reservation.into(), 0));
            }
            None => drop(failed.insert(kind)),
        }
    }
    backfills
}

fn status_of(state: &NodeState) -> NodeStatus {
    match &state.session {
        None => NodeStatus::NoAgent,
        Some(session) if session.is_silent => NodeStatus::Silent,
        Some(session) if session.problem.is_some() => NodeStatus::Blocked,
        Some(session) if session.closed.is_some() => NodeStatus::Joining,
        Some(_) => NodeStatus::Up,
    }
}

impl<'a> Survey<'a> {
    pub fn of(ledger: &'a Ledger) -> Survey<'a> {
        let plain_job = Request { shape: Shape::default_job(1), ..Request::default() };
        let nobody = UserName::from("");
        let backfills = foresee_backfill_reservations(&Candidate::new(ledger, &nobody, &plain_job, None));
        Survey { ledger, nobody, plain_job, backfills }
    }

    fn why_out(&self, state: &NodeState, gpu: &Gpu) -> Option<GpuStatus> {
        let units = [Unit::Gpu(gpu.uuid.clone()), Unit::Node(state.node.name.clone())];
        let marks = || units.iter().filter_map(|unit| self.ledger.marks(unit));
        match () {
            _ if gpu.is_in_service() && state.is_open() => None,
            _ if marks().any(|it| it.health.verdict.as_ref().is_some_and(|it| it.is_out)) => {
                Some(GpuStatus::Sick)
            }
            _ if marks().any(|it| it.withdrawal.is_some()) => Some(GpuStatus::Offline),
            _ => Some(GpuStatus::Unreachable),
        }
    }

    pub fn node(&self, state: &NodeState) -> Availability {
        let (ledger, node) = (self.ledger, &state.node);
        let mut candidate = Candidate::new(ledger, &self.nobody, &self.plain_job, None);
        // An agent that is not root runs one account's jobs, so its node is judged for that account.
        let account = node.host.as_ref().and_then(|host| host.only_account.clone());
        candidate.shape.to_mut().run_as = Some(account.unwrap_or(self.nobody.clone()));

        let mut unkept = ledger.free(state, None);
        let in_the_way = self.backfills.iter().filter(|it| it.way_for(&candidate).is_none());
        in_the_way.filter_map(|it| it.pledge_on(ledger, state)).for_each(|pledge| unkept.take(node, &pledge));
        if let Some((_, spare)) = candidate.barring_spare(state) {
            unkept.take(node, &reservation::pledge_of(ledger, state, &spare.slice));
        }
        let amounts = unkept.gpu_units.iter_mut().chain([&mut unkept.cpu_milli, &mut unkept.memory_mib]);
        amounts.for_each(|amount| *amount = (*amount).max(0));

        let is_usable = node.host.is_some() && filter::admits(&candidate, state);
        let mut free = if is_usable { unkept.clone() } else { Resources::none_of(node) };
        let mut rest = free.clone();
        while let Some(slice) = rest.fit(node, &candidate.shape) {
            rest.take(node, &slice);
        }
        let has_cpus_and_memory = {
            let least = candidate.shape.least_on(node);
            is_usable && free.cpu_milli >= least.cpus.0 as i64 && free.memory_mib >= least.memory.0 as i64
        };
        let held: BTreeSet<_> = ledger
            .holders(state)
            .filter_map(|lease| lease.slice_on(&node.name))
            .flat_map(|slice| slice.gpus.iter().map(|part| &part.uuid))
            .collect();
        let status = |(slot, gpu): (usize, &Gpu)| match self.why_out(state, gpu) {
            Some(status) => status,
            None if held.contains(&gpu.uuid) => GpuStatus::Leased,
            None if node.host.is_none() => GpuStatus::NoAgent,
            None if reserved::barring(&candidate, node).is_some() => GpuStatus::Reserved,
            None if unkept.gpu_units[slot] < gpu.units() as i64 => GpuStatus::Kept,
            None if rest.gpu_units[slot] < free.gpu_units[slot] => GpuStatus::Free,
            // It takes only jobs that ask for an instance.
            None if gpu.mig.is_some() && has_cpus_and_memory && !gpu.terms.is_intruded => GpuStatus::Free,
            None => GpuStatus::Stranded,
        };
        let gpus: Vec<_> = node.gpus.iter().enumerate().map(status).collect();
        for (units, _) in free.gpu_units.iter_mut().zip(&gpus).filter(|(_, status)| !status.is_in_service()) {
            *units = 0;
        }
        Availability { status: status_of(state), gpus, free }
    }
}
