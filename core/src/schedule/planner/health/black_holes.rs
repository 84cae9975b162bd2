//! Finds the GPUs and nodes on which jobs fail quickly that do well elsewhere. `docs/health.md` has the rules.
//!
//! A verdict is passed only at a failure that comes after the evidence. So an outage that hit the
//! whole fleet, and is over, condemns nothing.
//!
//! Any user can write a job that fails on one node alone. So the evidence of one user only keeps that
//! user's jobs from the place, and a verdict needs the evidence of two.

use std::collections::BTreeSet;

use super::failure_records::{CLEARED, FailureRecord};
use crate::model::{
    Ending, EndingKind, GpuKind, GpuUuid, Lease, NodeName, Part, Slice, Time, Unit, count, limits,
};
use crate::schedule::Planner;

/// What the failure records on a GPU or node show.
struct Finding {
    why: String,
    /// The jobs of several users fail there.
    is_for_everyone: bool,
}

fn uuids(slice: Option<&Slice>) -> Vec<GpuUuid> {
    slice.into_iter().flat_map(|slice| &slice.gpus).map(|part| part.uuid.clone()).collect()
}

pub(crate) fn started(lease: &Lease) -> Time {
    lease.held().map_or(Time::NEVER, |grant| grant.at)
}

/// Whether `lease` holds any of `gpus`, or with none of them any of the node.
pub(crate) fn is_on(lease: &Lease, node: &NodeName, gpus: &[GpuUuid]) -> bool {
    lease
        .slice_on(node)
        .is_some_and(|slice| gpus.is_empty() || gpus.iter().any(|it| slice.part_of(it).is_some()))
}

pub(crate) fn jobs_in<'a>(failure_records: impl IntoIterator<Item = &'a FailureRecord>) -> usize {
    failure_records.into_iter().map(|failure_record| failure_record.job).collect::<BTreeSet<_>>().len()
}

impl Planner {
    /// Learns from an ending that is about to be recorded. `is_own_fault` if an Xid has shown that.
    pub fn weigh(&mut self, part: &Part, ending: &Ending, is_own_fault: bool) {
        let Some(lease) = self.ledger.lease(part.lease).cloned() else { return };
        let (Some(job), Some(program), node) = (&lease.job, lease.program(), &part.node) else { return };
        // That a node was held without a fault proves nothing of the node or the program.
        if lease.only_holds(node) && (ending.kind == EndingKind::Succeeded || lease.is_command_over()) {
            return;
        }
        let (gpus, kind) = (uuids(lease.slice_on(node)), self.kind_of(&lease).cloned());
        let excuse = |planner: &mut Planner| {
            let mut units = gpus.iter().cloned().map(Unit::Gpu).chain([Unit::Node(node.clone())]);
            units.any(|unit| planner.excuse(&lease, &unit)) || planner.excuse_for_exclusion(&lease, node)
        };
        let ending = Some(ending.kind).filter(|_| !ending.was_noticed);
        let has_failed = matches!(ending, Some(EndingKind::Failed | EndingKind::NotStarted));
        if (has_failed && excuse(self)) || job.progress.fault.is_some() {
            return;
        }
        let has_lasted = self.has_lasted(&lease);
        if ending == Some(EndingKind::Succeeded) || has_lasted {
            let acquitted = self.failure_records.acquit(node, &gpus);
            self.set_waits(
                node,
                acquitted.iter().map(|failure_record| failure_record.job).collect(),
                Time(0),
            );
            if job.progress.gone.len() + 1 == lease.slices().len() || lease.command_node() == Some(node) {
                self.failure_records.vouch(lease.id, &program, kind.as_ref(), started(&lease));
            }
        }
        // Of a gang, only the first to fail counts: the others follow it.
        let is_quick = has_failed && lease.is_running() && !has_lasted;
        let counts_as_failure =
            is_quick && !is_own_fault && self.ledger.policy().devices.health.black_hole_jobs > 0;
        if counts_as_failure {
            let (at, gpus, has_started) =
                (self.ledger.now(), gpus.clone(), ending == Some(EndingKind::Failed));
            let (job, program) = (lease.id, program.clone());
            self.failure_records.add(
                node,
                FailureRecord { job, program, gpus, kind, has_started, at, evidence: 0, is_on_node: true },
            );
        }
        let is_excused = counts_as_failure && self.try_to_condemn(&lease, node, &gpus) && excuse(self);
        let is_retried = ending == Some(EndingKind::Failed) && job.retries_used < job.spec.retries;
        // A gang keeps its nodes after a crash, and leaves one only if it crashes there again.
        let is_steered = is_retried && !self.ledger.may_restart_in_place(&lease, None);
        if (is_steered || ending == Some(EndingKind::Lost)) && lease.is_running() && !is_excused {
            self.steer_retry(&lease, node, gpus, counts_as_failure);
        }
        self.review_exclusions(&lease, &program, counts_as_failure.then_some(node));
    }

    fn has_lasted(&self, lease: &Lease) -> bool {
        self.ledger.now() - started(lease) > self.ledger.policy().devices.health.quick
    }

    /// Of the first GPU that it holds.
    fn kind_of(&self, lease: &Lease) -> Option<&GpuKind> {
        let slice = lease.held()?.slices.first()?;
        Some(&self.ledger.node(&slice.node)?.node.gpu(&slice.gpus.first()?.uuid)?.kind)
    }

    /// Acts on the node, or on those of `gpus`, that the failure records show to be black holes. Returns whether any is.
    fn try_to_condemn(&mut self, lease: &Lease, node: &NodeName, gpus: &[GpuUuid]) -> bool {
        let (ledger, failure_records) = (&self.ledger, &self.failure_records);
        let needed = ledger.policy().devices.health.black_hole_jobs as usize;
        if failure_records.on(node).len() <= needed {
            return false;
        }
        let is_cleared = |failure_record: &&FailureRecord| {
            let thrives =
                |it: &Lease| self.has_lasted(it) && self.kind_of(it) == failure_record.kind.as_ref();
            let since =
                self.siblings(&failure_record.program, failure_record.at).filter(|it| thrives(it)).count();
            let is_thriving = ledger.lease(failure_record.job).is_some_and(|it| thrives(it));
            (is_thriving || usize::from(failure_record.evidence) + since >= CLEARED.into())
                && failure_record.has_started
                && failure_record.at <= started(lease)
                && !failure_records.is_flaky(&failure_record.program)
        };
        let verdict_on = |all: Vec<&FailureRecord>, place: &[GpuUuid]| {
            let users =
                all.iter().map(|failure_record| &failure_record.program.0).collect::<BTreeSet<_>>().len();
            let is_general = users > needed
                && failure_records.is_beyond_chance(users)
                && all[0].at <= failure_records.last_good_start;
            let mut holders = ledger.holders(ledger.node(node)?);
            let is_in_use =
                holders.any(|it| it.job.is_some() && self.has_lasted(it) && is_on(it, node, place));
            let cleared: Vec<_> = all.iter().copied().filter(is_cleared).collect();
            let witnesses: BTreeSet<_> =
                cleared.iter().map(|failure_record| &failure_record.program.0).collect();
            let is_for_everyone = is_general || witnesses.len() > 1;
            let is_proved = is_general
                || (jobs_in(cleared.iter().copied()) >= needed
                    && (is_for_everyone || witnesses.contains(&lease.user)));
            let why = format!(
                "{} failed quickly on it while others did well elsewhere",
                count(jobs_in(all), "job")
            );
            (is_proved && !is_in_use).then_some(Finding { why, is_for_everyone })
        };
        let recent = || {
            failure_records
                .on(node)
                .iter()
                .filter(|failure_record| ledger.now() - failure_record.at < limits::RELAPSE)
        };
        let on_node: Vec<_> = recent().filter(|failure_record| failure_record.is_on_node).collect();
        let is_one_gpu =
            gpus.iter().any(|uuid| on_node.iter().all(|failure_record| failure_record.gpus.contains(uuid)));
        let verdicts: Vec<_> = match verdict_on(on_node, &[]).filter(|_| !is_one_gpu) {
            Some(finding) => vec![(Unit::Node(node.clone()), finding)],
            None => gpus
                .chunks(1)
                .filter_map(|gpu| {
                    let finding = verdict_on(
                        recent().filter(|failure_record| failure_record.gpus.contains(&gpu[0])).collect(),
                        gpu,
                    )?;
                    Some((Unit::Gpu(gpu[0].clone()), finding))
                })
                .collect(),
        };
        for (unit, finding) in &verdicts {
            let gpu = if let Unit::Gpu(uuid) = unit { Some(std::slice::from_ref(uuid)) } else { None };
            if finding.is_for_everyone && self.condemn(unit, &finding.why) {
                self.failure_records.remove(node, gpu);
            } else {
                // The failure records stay, so that another user's can complete the evidence.
                self.exclude_user(&lease.user, node, gpu.unwrap_or_default());
            }
        }
        !verdicts.is_empty()
    }
}
