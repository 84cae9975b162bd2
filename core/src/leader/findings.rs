//! Acts on what an agent has found of its hardware, and tells it what to do about that.

use crate::ledger::{Ledger, NodeState};
use crate::model::{
    Chores, Command, Findings, Gpu, GpuUuid, Job, Lease, Marks, Mib, Mode, NodeName, OnLost, Part, Remedy,
    Report, Span, Then, Time, Unit, Withdrawal,
};
use crate::schedule::Planner;

fn units(state: &NodeState) -> impl Iterator<Item = Unit> {
    state.node.gpus.iter().map(|gpu| Unit::Gpu(gpu.uuid.clone())).chain([Unit::Node(state.node.name.clone())])
}

/// Brings the verdicts on the node and its GPUs up to date. Returns the units that show a symptom.
pub(super) fn examine(planner: &mut Planner, name: &NodeName, findings: &Findings) -> Vec<Unit> {
    let all: Vec<_> = planner.ledger().node(name).into_iter().flat_map(units).collect();
    all.into_iter().filter(|unit| planner.examine(unit, findings)).collect()
}

/// An agent from before there were findings cannot be asked for checks, and a hold must still end.
pub(super) fn presumed(ledger: &Ledger, report: &Report) -> Option<Findings> {
    let state = ledger.node(&report.name).filter(|_| report.agent.boot.is_none())?;
    let checks = chores(ledger, state, &[]).treatments.into_iter().filter(|(.., is_reset)| !is_reset);
    Some(Findings { treated: checks.map(|(id, ..)| (id, None)).collect(), ..Findings::default() })
}

/// What follows from a report, once its endings and hardware are recorded.
pub(super) fn follow(planner: &mut Planner, report: &Report) {
    let ledger = planner.ledger();
    let Some(state) = ledger.node(&report.name) else { return };
    let seen = report.findings.iter().flat_map(|findings| &findings.outside);
    let commands: Vec<_> = seen
        .filter_map(|(uuid, seen)| outside(ledger, state, state.node.gpu(uuid)?, *seen))
        .chain(ledger.holders(state).filter_map(|lease| idleness(ledger, lease, report)))
        .chain(stuck(ledger, state, report))
        .chain(rebooted(ledger, report))
        .collect();
    commands.into_iter().for_each(|command| _ = planner.decide(command));
}

/// An agent cannot tell outsiders from the holders of clients' leases.
fn outside(ledger: &Ledger, state: &NodeState, gpu: &Gpu, seen: Mib) -> Option<Command> {
    let of_clients = ledger.holders(state).filter(|lease| lease.job.is_none());
    let parts = of_clients.filter_map(|lease| lease.slice_on(&state.node.name)?.part_of(&gpu.uuid));
    let unexplained = Mib(seen.0.saturating_sub(parts.map(|part| part.memory().0).sum()));
    // A client that has yet to use its lease explains nothing that was there before it.
    let amount = if gpu.mig.is_some() { Mib(0) } else { unexplained.max(seen.min(gpu.terms.outside)) };
    (amount != gpu.terms.outside).then(|| Command::Outside { gpu: gpu.uuid.clone(), amount })
}

fn idleness(ledger: &Ledger, lease: &Lease, report: &Report) -> Option<Command> {
    let (grant, node) = (lease.held().filter(|_| lease.is_running())?, &report.name);
    let of_gpu =
        |uuid: &GpuUuid| report.findings.as_ref()?.idle.iter().find(|it| it.0 == *uuid).map(|it| it.1);
    let span = || match lease.job {
        Some(_) => report.idle.iter().find(|(token, _)| *token == grant.token).map(|it| it.1),
        None => lease.slice_on(node)?.gpus.iter().map(|part| of_gpu(&part.uuid)).min()?,
    };
    let is_idle = ledger.policy().devices.idle_after.is_some_and(|after| {
        span().unwrap_or(Span(0)).min(ledger.now() - grant.at) >= after
            && lease.request.shape.gpus.devices() > 0
    });
    (is_idle != grant.idle.contains(node)).then(|| Command::Idle {
        lease: lease.id,
        node: node.clone(),
        is_idle,
    })
}

/// Processes on a sick GPU may never die, and their job must not wait for a reboot.
fn stuck(ledger: &Ledger, state: &NodeState, report: &Report) -> Vec<Command> {
    let may_run_elsewhere = |job: &Job, part: &Part| match job.spec.on_lost {
        OnLost::Requeue => true,
        // A process that has been killed runs no more, however long it stays in the driver.
        OnLost::Freeze => report.killed.contains(&part.token),
        OnLost::Wait | OnLost::Fence => false,
    };
    let is_stuck = |part: &Part, lease: &Lease| {
        lease.notice().is_some_and(|notice| notice.evict_at == Time::NEVER)
            && lease
                .job
                .as_ref()
                .is_some_and(|job| job.progress.fault.is_some() && may_run_elsewhere(job, part))
    };
    let all = ledger.at_work(state).filter(|(part, lease)| is_stuck(part, lease));
    all.map(|(part, _)| Command::GiveUp(part)).collect()
}

fn rebooted(ledger: &Ledger, report: &Report) -> Vec<Command> {
    let unit = Unit::Node(report.name.clone());
    let Some(drain @ Withdrawal { then: Some(Then::Reboot { boot, resumes }), by, .. }) =
        ledger.marks(&unit).and_then(|marks| marks.withdrawal.as_ref())
    else {
        return Vec::new();
    };
    let steps = [Some(Withdrawal { then: Some(Then::Rebooted), ..drain.clone() }), None];
    let count =
        if report.agent.boot.is_none_or(|now| Some(now) == *boot) { 0 } else { 1 + usize::from(*resumes) };
    let command = |withdrawal| Command::Withdraw { unit: unit.clone(), withdrawal, by: by.clone() };
    steps.into_iter().take(count).map(command).collect()
}

/// `ailing` are the units that still show a symptom.
pub(super) fn chores(ledger: &Ledger, state: &NodeState, ailing: &[Unit]) -> Chores {
    // On a closed node, attempts that were given up may still be at work.
    let is_settled = state.session.as_ref().is_some_and(|session| session.closed.is_none());
    let is_unused = |unit: &Unit| is_settled && ledger.holders_of(unit).next().is_none();
    let treatment = |unit: Unit| {
        let verdict = ledger.marks(&unit)?.health.verdict.as_ref()?;
        let is_due = match verdict.remedy {
            Remedy::Checks if verdict.is_suspicion.is_some() => is_unused(&unit),
            Remedy::Checks => verdict.back_at.is_none() && !ailing.contains(&unit),
            Remedy::Reset => ledger.policy().devices.health.reset && verdict.is_out && is_unused(&unit),
            Remedy::Reboot | Remedy::Operator => false,
        };
        is_due.then_some((verdict.id, unit, verdict.remedy == Remedy::Reset))
    };
    let then = |marks: &Marks| marks.withdrawal.as_ref()?.then;
    let then = ledger.marks(&Unit::Node(state.node.name.clone())).and_then(then);
    let lacks_mig = |gpu: &&Gpu| {
        let unit = Unit::Gpu(gpu.uuid.clone());
        let is_left_alone =
            || ledger.marks(&unit).is_some_and(|it| it.withdrawal.is_some() || it.in_force().is_some());
        gpu.terms.mode == Mode::Mig
            && gpu.terms.on_demand
            && gpu.mig.is_none()
            && !is_left_alone()
            && is_unused(&unit)
    };
    let treatments: Vec<_> = units(state).filter_map(treatment).collect();
    let is_suspected = |unit: &Unit| ledger.marks(unit).and_then(Marks::in_force)?.is_suspicion;
    Chores {
        diagnoses: treatments.iter().filter_map(|(id, unit, _)| is_suspected(unit).map(|_| *id)).collect(),
        treatments,
        reboot: matches!(then, Some(Then::Reboot { .. })) && ledger.holders(state).next().is_none(),
        enable_mig: state.node.gpus.iter().filter(lacks_mig).map(|gpu| gpu.uuid.clone()).collect(),
    }
}
