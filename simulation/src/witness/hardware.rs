//! Puts orders, marks and the sharing of GPUs into the checkers' terms.

use gpulease::leader::Call;
use gpulease::ledger::Ledger;
use gpulease::model::{self, Cause, Command, Extent, Gpu, GpuNeed, Isolation, Lease, Slice, Then, Time};

use super::{need_of, number_of, numbers_in};
use crate::Totals;
use crate::check::{Fact, Gear, GpuRule, Mark, Mode, Seat, Unit, Way};

fn gpu_named(uuid: &str) -> Unit {
    let (node, number) = numbers_in(uuid);
    Unit::Gpu(node, number)
}

pub fn unit_of(unit: &model::Unit) -> Unit {
    match unit {
        model::Unit::Node(name) => Unit::Node(number_of(name)),
        model::Unit::Gpu(uuid) => gpu_named(uuid),
    }
}

/// Every GPU and node.
pub fn units_in(ledger: &Ledger) -> impl Iterator<Item = model::Unit> {
    ledger.nodes("").flat_map(|state| {
        let gpus = state.node.gpus.iter().map(|gpu| model::Unit::Gpu(gpu.uuid.clone()));
        gpus.chain([model::Unit::Node(state.node.name.clone())])
    })
}

/// For a call that has reached a leader.
pub fn order_in(call: &Call) -> Option<Fact> {
    let (name, mark, is_set) = match call {
        Call::SetOffline(gpu, order) => (&**gpu, Mark::Withdrawal, order.is_some()),
        Call::Drain(node, order) => (&**node, Mark::Withdrawal, order.is_some()),
        Call::ClearVerdict(name) => (&**name, Mark::Verdict, false),
        _ => return None,
    };
    let unit = if name.contains('-') { gpu_named(name) } else { Unit::Node(number_of(name)) };
    Some(Fact::Ordered { unit, mark, is_set })
}

pub fn seats_of<'a>(lease: &Lease, slices: impl IntoIterator<Item = &'a Slice>) -> Vec<Seat> {
    let shape = &lease.request.shape;
    let seats = slices.into_iter().flat_map(|slice| &slice.gpus).map(|part| {
        let way = match (part.isolation.as_deref(), shape.gpus) {
            (Some(Isolation::Mig(instance)), _) => Way::Mig(slices_of(instance.extent)),
            (Some(Isolation::Mps(_)), _) => Way::Mps(shape.run_as.as_deref().unwrap_or_default().into()),
            (None, GpuNeed::Whole(_)) => Way::Whole,
            (None, _) => Way::TimeSliced,
        };
        let out_of = part.gpu_memory.0;
        Seat { gpu: gpu_named(&part.uuid), way, mib: need_of(shape).of_each_gpu * out_of / 1_000_000, out_of }
    });
    seats.collect()
}

fn slices_of(extent: Extent) -> std::ops::Range<u8> {
    extent.start..extent.start + extent.size
}

/// `ledger` has yet to execute the command.
pub(super) fn facts_of(ledger: &Ledger, command: &Command, decided: u64, totals: &mut Totals) -> Vec<Fact> {
    let marked = |unit, mark, is_set, is_by_hand| Fact::Marked { unit, mark, is_set, is_by_hand };
    let silence = |node, is_set| vec![marked(Unit::Node(number_of(node)), Mark::Silence, is_set, false)];
    let job = |id: &u64| ledger.lease(*id).filter(|lease| lease.job.is_some());
    match command {
        Command::Withdraw { unit, withdrawal, .. } => {
            let then = ledger.marks(unit).and_then(|marks| marks.withdrawal.as_ref()?.then);
            totals.withdrawals += u64::from(withdrawal.is_some());
            match (withdrawal.as_ref().and_then(|it| it.then), then) {
                (Some(Then::Rebooted), Some(Then::Reboot { resumes: true, .. })) => {
                    vec![marked(unit_of(unit), Mark::Withdrawal, false, false)]
                }
                _ => vec![marked(unit_of(unit), Mark::Withdrawal, withdrawal.is_some(), true)],
            }
        }
        Command::SetHealth { unit, health, by } => {
            let (unit, verdict) = (unit_of(unit), health.verdict.as_ref());
            totals.black_hole_verdicts +=
                u64::from(verdict.is_some_and(|it| it.is_black_hole && it.back_at.is_none()));
            vec![
                marked(unit, Mark::Verdict, verdict.is_some(), by.is_some()),
                marked(unit, Mark::VerdictInForce, verdict.is_some_and(|it| it.is_out), false),
            ]
        }
        Command::Silence(node) => silence(node, true),
        Command::Open(node) => silence(node, false),
        Command::Join { node, .. } => {
            let known = |gpu: &Gpu| ledger.node(&node.name)?.node.gpu(&gpu.uuid).map(|it| it.index);
            totals.renumberings +=
                u64::from(node.gpus.iter().any(|gpu| known(gpu).is_some_and(|it| it != gpu.index)));
            node.gpus
                .iter()
                .map(|gpu| Fact::Fitted { gpu: gpu_named(&gpu.uuid), gear: gear_of(gpu) })
                .collect()
        }
        Command::Outside { gpu, amount } => vec![Fact::Outside { gpu: gpu_named(gpu), mib: amount.0 }],
        Command::SetPolicy(policy) => vec![Fact::Modes(policy.devices.rules.iter().map(rule_of).collect())],
        Command::Grant { lease, slices, .. } => {
            Vec::from_iter(job(lease).map(|job| Fact::Seated { lease: *lease, seats: seats_of(job, slices) }))
        }
        Command::Evict { lease, cause } => Vec::from_iter(ledger.lease(*lease).and_then(|it| {
            let (token, is_fault) = (it.held()?.token, matches!(cause, Cause::Fault(_)));
            // The grace of a notice that it had already began earlier.
            let grace = if it.is_running() { it.grace.0 } else { 0 };
            Some(Fact::Expelled { lease: *lease, token, grace, is_fault, decided })
        })),
        Command::GiveUp(_) => {
            totals.stuck_jobs_given_up += 1;
            Vec::new()
        }
        Command::Pause { lease, .. } => vec![Fact::Paused { lease: *lease, is_paused: true }],
        Command::Resume { lease, gpus } => {
            let shape =
                job(lease).zip(*gpus).map(|(job, gpus)| model::Shape { gpus, ..job.request.shape.clone() });
            let resized = shape.map(|shape| Fact::Resized { lease: *lease, need: need_of(&shape) });
            resized.into_iter().chain([Fact::Paused { lease: *lease, is_paused: false }]).collect()
        }
        _ => Vec::new(),
    }
}

/// The marks that the ledger has.
pub(super) fn shown(ledger: &Ledger) -> Fact {
    let of_unit = |unit: model::Unit| {
        let marks = ledger.marks(&unit);
        let session = ledger.node_of(&unit).and_then(|state| state.session.as_ref());
        let all = [
            (Mark::Withdrawal, marks.is_some_and(|it| it.withdrawal.is_some())),
            (Mark::Verdict, marks.is_some_and(|it| it.health.verdict.is_some())),
            (Mark::VerdictInForce, marks.is_some_and(|it| it.in_force().is_some())),
            (Mark::Silence, session.is_some_and(|it| it.closed.is_some())),
        ];
        all.into_iter().filter(|it| it.1).map(move |(mark, _)| (unit_of(&unit), mark))
    };
    Fact::Shown(units_in(ledger).flat_map(of_unit).collect())
}

fn gear_of(gpu: &Gpu) -> Gear {
    let instances = gpu.mig.as_ref().map(|mig| {
        mig.existing.iter().map(|it| (slices_of(it.extent), mig.busy.contains(&it.extent))).collect()
    });
    Gear {
        model: gpu.kind.model.to_string(),
        mib: gpu.kind.memory.0,
        is_lost: gpu.fault.is_some(),
        instances,
    }
}

/// Copies what an [`Operator`](crate::operator::Operator) wrote, whose rules name one model each.
fn rule_of(rule: &model::GpuRule) -> GpuRule {
    GpuRule {
        node: rule.nodes.first().map(|name| number_of(name)),
        model: rule.models.iter().map(|name| &**name).collect(),
        mode: match rule.mode {
            model::Mode::Exclusive => Mode::Exclusive,
            model::Mode::TimeSliced => Mode::TimeSliced,
            model::Mode::Mps => Mode::Mps,
            model::Mode::Mig => Mode::Mig,
        },
        max_jobs: rule.max_jobs,
        on_demand: rule.on_demand,
    }
}

/// Until when a job must keep from some GPU or node, for its own failures or those of its program or user.
pub fn excluded_until(ledger: &Ledger, lease: &Lease) -> Time {
    let Some(job) = &lease.job else { return Time(0) };
    let own = job.avoid.as_deref().into_iter().chain(job.restarts.iter().flat_map(|it| &it.avoided));
    let all = own.chain(ledger.program_exclusions_of(lease)).chain(ledger.exclusions_of(&lease.user));
    all.map(|place| place.until).max().unwrap_or_default()
}
