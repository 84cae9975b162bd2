//! Seeds with gangs that hang, crash and have spares, on a larger fleet in two racks.
//!
//! This file submits those jobs, and puts what the ledger does with them into the terms of `recovery`'s checkers.

use std::collections::BTreeSet;

use gpulease::leader::Call;
use gpulease::ledger::{Effects, Ledger};
use gpulease::model::{
    Cause, EndingKind, EventKind, GpuNeed, JobAsk, Lease, Marks, NodeName, Order, Ppm, RecoveryPolicy, Slice,
    Span, SpareOwner, SparePool, Stall, Unit,
};

use super::trainer::{HOPELESS, SOUND};
use crate::check::recovery::{Grant, HOLD, Recovery, SPARE_GRACE};
use crate::check::{Findings, Resource};
use crate::{Rng, Totals, witness};

const RACK: &str = "rack";

pub(super) struct Training {
    rng: Rng,
    has_pool: bool,
    drained: Option<NodeName>,
}

pub fn has_training(seed: u64) -> bool {
    seed % 7 == 3
}

/// The label of a node.
pub fn rack_of(node: u64) -> (gpulease::model::Name, gpulease::model::Name) {
    (RACK.into(), format!("r{}", node % 2).as_str().into())
}

/// In every seed, a gang waits for a replacement for less than the length of a fault.
pub fn recovery_policy(training: Option<&Training>, is_stormy: bool) -> RecoveryPolicy {
    let pool =
        training.filter(|it| it.has_pool && is_stormy).map(|_| SparePool { size: 1, ..SparePool::default() });
    RecoveryPolicy {
        hold: Span(HOLD),
        quiet_after: Span::millis(500),
        spare_grace: Span(SPARE_GRACE),
        max_spares: Ppm::WHOLE,
        pools: pool.map(|pool| ("all".into(), pool)).into_iter().collect(),
    }
}

impl Training {
    pub fn of(seed: u64) -> Option<Training> {
        let mut rng = Rng::new(seed ^ 0x7261_696e);
        has_training(seed).then(|| Training { has_pool: rng.percent(30), rng, drained: None })
    }

    /// Turns about half of the jobs into training jobs.
    pub fn choose(&mut self, job: &mut JobAsk) {
        let (rng, request) = (&mut self.rng, &mut job.ask.request);
        if rng.percent(50) || !job.indexes.is_empty() {
            return;
        }
        request.name = Some(if rng.percent(15) { HOPELESS } else { SOUND }.into());
        (request.shape.nodes, request.shape.gpus) =
            (rng.pick(&[2, 2, 3]), GpuNeed::Whole(rng.pick(&[1, 2, 2])));
        request.shape.within = (request.shape.nodes == 2 && rng.percent(40)).then(|| RACK.into());
        let stall = Stall { limit: Some(Span::millis(400)), start: Some(Span::millis(600)) };
        (job.spec.stall, job.spec.spares) = (rng.percent(70).then_some(stall), rng.percent(30).then_some(1));
        job.spec.retries = rng.pick(&[1, 2]);
    }

    /// Called once a second: drains a node with a deadline that is never reached, or ends that drain.
    pub fn drain(&mut self, is_stormy: bool, ledger: &Ledger) -> Option<Call> {
        if let Some(node) = self.drained.take_if(|_| !is_stormy || self.rng.percent(40)) {
            return Some(Call::Drain(node, None));
        }
        (is_stormy && self.drained.is_none() && ledger.node_count() > 0 && self.rng.percent(40))
            .then_some(())?;
        let node = ledger.nodes("").nth(self.rng.index(ledger.node_count()))?.node.name.clone();
        self.drained = Some(node.clone());
        Some(Call::Drain(node, Some(Order { deadline: Some(Span::secs(60)), ..Order::default() })))
    }
}

fn gpus_of<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> BTreeSet<Resource> {
    let parts = slices.into_iter().flat_map(|slice| witness::parts_of(std::slice::from_ref(slice)));
    parts.map(|part| part.0).filter(|resource| matches!(resource, Resource::Gpu { .. })).collect()
}

/// Whether nothing but priorities and sound hardware bears on where the job may run, and on whether it keeps nodes.
fn is_plain(ledger: &Ledger, lease: &Lease) -> bool {
    let avoids = lease.job.iter().flat_map(|job| &job.restarts).any(|restarts| !restarts.avoided.is_empty());
    ledger.policy().sharing.queues.is_empty()
        && ledger.policy().sharing.reservations.is_empty()
        && ledger.policy().recovery.is_some()
        && lease.request.time_limit.is_none()
        && lease.held().is_none_or(|grant| grant.origin.is_none())
        && lease.job.as_ref().is_some_and(|job| job.is_ready())
        && ledger.program_exclusions_of(lease).is_empty()
        && ledger.exclusions_of(&lease.user).is_empty()
        && !avoids
}

fn is_sound(ledger: &Ledger, node: &NodeName) -> bool {
    ledger.node(node).is_some_and(|state| {
        state.is_open() && state.node.gpus.iter().all(|gpu| gpu.is_in_service() && !gpu.terms.is_intruded)
    })
}

/// Tells the checkers what one batch has done. `earlier` is the ledger before it.
pub(super) fn testify(
    (earlier, ledger): (&Ledger, &Ledger),
    effects: &Effects,
    (checkers, findings): (&mut Recovery, &mut Findings),
    totals: &mut Totals,
) {
    let is_calm = |lease: &Lease| is_plain(earlier, lease) && is_plain(ledger, lease);
    // Claims end on a node that is back with other hardware, or with its GPUs in another order.
    let has_changed = |node: &NodeName| {
        earlier.node(node).map(|state| &state.hardware) != ledger.node(node).map(|state| &state.hardware)
    };
    // One batch may both drain a node and resume it.
    let had_upkeep = |node: &NodeName| {
        effects
            .events
            .iter()
            .any(|it| matches!(&it.kind, EventKind::Upkeep(_, what) if what.contains(&**node)))
    };
    let is_unchanged = |node: &NodeName| {
        is_sound(earlier, node) && is_sound(ledger, node) && !has_changed(node) && !had_upkeep(node)
    };
    totals.quiet_flags +=
        effects.events.iter().filter(|it| matches!(it.kind, EventKind::Quiet(_))).count() as u64;
    let is_release = |kind: &EventKind| {
        matches!(
            kind,
            EventKind::Displaced { .. } | EventKind::Updated | EventKind::Paused(_) | EventKind::Ended(_)
        )
    };
    let released: Vec<_> =
        effects.events.iter().filter(|it| is_release(&it.kind)).filter_map(|it| it.lease).collect();
    released.iter().for_each(|&job| checkers.released(job));
    let unsound = ledger.nodes("").filter(|state| !is_unchanged(&state.node.name));
    unsound.for_each(|state| {
        checkers.out_of_service(witness::unit_of(&Unit::Node(state.node.name.clone())).node())
    });
    for (before, after) in &effects.leases {
        let (Some(job), id) = (&after.job, after.id) else { continue };
        let Some(before) = before else {
            checkers
                .submitted(id, (after.request.name.as_deref() == Some(HOPELESS)).then_some(job.spec.retries));
            continue;
        };
        let cause = after.notice().or(before.notice()).map(|notice| &notice.cause);
        match (before.held(), after.held()) {
            (Some(grant), Some(_)) if before.is_running() && matches!(cause, Some(Cause::Hung(_))) => {
                totals.hangs += 1;
                checkers.found_hung(id, grant.token, findings);
            }
            (Some(grant), None) => {
                let kind = job.past.last().map(|last| last.ending.kind);
                let has_failed = kind == Some(EndingKind::Failed)
                    && matches!(
                        job.past.last().and_then(|last| last.cause.as_ref()),
                        Some(Cause::FailedOn(_) | Cause::Hung(_))
                    )
                    && matches!(cause, Some(Cause::FailedOn(_) | Cause::Hung(_)));
                let is_sound = |slice: &&Slice| is_unchanged(&slice.node);
                let is_owed = has_failed
                    && after.is_queued()
                    && is_calm(before)
                    && is_calm(after)
                    && grant.slices.len() > 1
                    && !released.contains(&id);
                let owed = gpus_of(grant.slices.iter().filter(is_sound).filter(|_| is_owed));
                checkers.attempt_ended(
                    id,
                    has_failed,
                    (after.request.priority, owed),
                    ledger.now().0,
                    findings,
                );
            }
            (None, Some(grant)) => {
                totals.restarts_in_place += u64::from(before.kept().is_some());
                let replaced =
                    |lease: &Lease| lease.job.as_ref()?.restarts.as_ref().map(|it| it.replaced_nodes);
                totals.replacements += u64::from(replaced(after) > replaced(before));
                let racks = grant.slices.iter().filter_map(|it| ledger.node(&it.node)?.node.labels.get(RACK));
                let is_ordinary = is_calm(after) && before.claim().is_none();
                let spares = earlier.all_spares().filter(|_| is_ordinary).flat_map(|(owner, spares)| {
                    let priority = match owner {
                        SpareOwner::Job(id) => ledger.lease(*id).map_or(0, |job| job.request.priority),
                        SpareOwner::Pool(_) => u32::MAX,
                    };
                    let lasting = spares.all.iter().filter(|spare| ledger.spares_of(owner).contains(spare));
                    gpus_of(lasting.map(|spare| &spare.slice)).into_iter().map(move |gpu| (gpu, priority))
                });
                let grant = Grant {
                    job: id,
                    token: grant.token,
                    priority: after.request.priority,
                    grace: after.grace.0,
                    gpus: gpus_of(&grant.slices),
                    racks: after.request.shape.within.as_ref().map(|_| racks.collect::<BTreeSet<_>>().len()),
                    spares: spares.collect(),
                };
                totals.spares_lent += u64::from(grant.spares.keys().any(|gpu| grant.gpus.contains(gpu)));
                checkers.granted(&grant, ledger.now().0, findings);
            }
            _ => {}
        }
    }
    for lease in ledger.leases(0, false).filter(|lease| lease.job.is_some()) {
        if !is_calm(lease) {
            checkers.released(lease.id);
        }
        // A claim on victims outlasts their grace.
        let lacks_nodes = lease.missing_nodes() > 0 && lease.claim().is_some_and(|claim| claim.due.0 == 0);
        checkers.waits(lease.id, lacks_nodes, ledger.now().0, findings);
        if could_have_moved(earlier, lease) && could_have_moved(ledger, lease) && is_calm(lease) {
            let saves = |lease: &Lease| lease.job.as_ref().map(|job| job.progress.checkpoints);
            let before = earlier
                .lease(lease.id)
                .filter(|it| it.held().map(|it| it.token) == lease.held().map(|it| it.token));
            if before.is_some_and(|before| saves(before) < saves(lease)) {
                checkers.saved_and_stayed(lease.id, findings);
            }
        }
    }
    let is_suspected = |unit: &Unit| {
        ledger.marks(unit).and_then(Marks::in_force).is_some_and(|it| it.is_suspicion.is_some())
    };
    let suspected = witness::units_in(ledger).filter(is_suspected).map(|unit| witness::unit_of(&unit));
    totals.suspicions += checkers.suspected(suspected.collect(), ledger.now().0, findings);
}

/// Whether `gang` runs with one node under a drain with a deadline, and a whole node is there for anyone to take.
fn could_have_moved(ledger: &Ledger, gang: &Lease) -> bool {
    let mut unsound = gang.slices().iter().filter(|slice| !is_sound(ledger, &slice.node));
    let is_drained =
        |slice: &Slice| ledger.drains().any(|(node, it)| *node == slice.node && it.deadline.is_some());
    let is_idle = |state: &gpulease::ledger::NodeState| {
        is_sound(ledger, &state.node.name)
            && state.lease_count() == 0
            && ledger.spare_on(&state.node.name).is_none()
    };
    gang.is_running()
        && gang.slices().len() > 1
        && gang.request.shape.within.is_none()
        && ledger.policy().devices.rules.is_empty()
        && unsound.next().is_some_and(is_drained)
        && unsound.next().is_none()
        && ledger.nodes("").any(is_idle)
}
