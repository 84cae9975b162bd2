//! An operator who takes hardware out of service, pauses jobs and changes how GPUs are shared.
//!
//! After the storm they put right only what cannot come right by itself.

use gpulease::leader::Call;
use gpulease::ledger::Ledger;
use gpulease::model::{
    DevicePolicy, GpuNeed, GpuRule, HealthPolicy, Lease, Mib, Mode, NodeName, Order, Ppm, Remedy, Span,
    Target, Then, Unit,
};

use crate::Rng;
use crate::jobs::hardware::{GPU_MIB, MIG_MODEL, PLAIN_MODEL};
use crate::witness::units_in;

/// A third of the seeds have one. In the others all hardware is well, and jobs take whole GPUs.
pub struct Operator {
    nodes: Vec<NodeName>,
    /// The policy for hardware that they want now.
    pub devices: DevicePolicy,
}

fn withdraw(unit: Unit, order: Option<Order>) -> Call {
    match unit {
        Unit::Node(name) => Call::Drain(name, order),
        Unit::Gpu(uuid) => Call::SetOffline((*uuid).into(), order),
    }
}

fn clear(unit: Unit) -> Call {
    Call::ClearVerdict(match unit {
        Unit::Node(name) => (*name).into(),
        Unit::Gpu(uuid) => (*uuid).into(),
    })
}

fn rule(model: &str, mode: Mode) -> GpuRule {
    GpuRule { models: [model.into()].into(), mode, on_demand: mode == Mode::Mig, ..GpuRule::default() }
}

/// Every job can run under it, and all that is sick is treated soon.
fn lenient() -> DevicePolicy {
    let usual = DevicePolicy::default();
    let health = HealthPolicy {
        max_out: Ppm::WHOLE,
        hold: Span::millis(200),
        black_hole_hold: Span::secs(1),
        quick: Span::secs(1),
        avoid: Span::secs(2),
        ..usual.health
    };
    DevicePolicy { rules: vec![rule(MIG_MODEL, Mode::Mig)], health, ..usual }
}

/// Whether an operator or a verdict has anything out of service, or under suspicion.
pub fn has_marks(ledger: &Ledger) -> bool {
    units_in(ledger).any(|unit| {
        ledger.marks(&unit).is_some_and(|marks| marks.withdrawal.is_some() || marks.health.verdict.is_some())
    })
}

impl Operator {
    pub fn of(seed: u64, nodes: Vec<NodeName>, rng: &mut Rng) -> Option<Operator> {
        let mut operator = (seed % 3 == 2).then(|| Operator { nodes, devices: lenient() })?;
        operator.devices = operator.random_devices(rng);
        Some(operator)
    }

    /// Called once a second.
    pub fn act(&mut self, is_stormy: bool, ledger: &Ledger, rng: &mut Rng) -> Vec<Call> {
        let paused =
            ledger.leases(0, false).filter(|it| it.job.as_ref().is_some_and(|job| job.pause.is_some()));
        let mut calls: Vec<_> = paused.filter_map(|job| resume(job, rng)).collect();
        if !is_stormy {
            self.devices = lenient();
            calls.extend(put_all_right(ledger));
            return calls;
        }
        if rng.percent(15) {
            self.devices = self.random_devices(rng);
        }
        let units: Vec<_> = units_in(ledger).collect();
        for unit in &units {
            let is_withdrawn = ledger.marks(unit).is_some_and(|marks| marks.withdrawal.is_some());
            calls.extend((is_withdrawn && rng.percent(35)).then(|| withdraw(unit.clone(), None)));
        }
        if !units.is_empty() && rng.percent(50) {
            let unit = units[rng.index(units.len())].clone();
            let has_agent = ledger.node_of(&unit).is_some_and(|state| state.session.is_some());
            calls.push(match rng.index(8) {
                0 => clear(unit),
                1 => withdraw(unit, None),
                _ => withdraw(unit.clone(), Some(random_order(&unit, has_agent, rng))),
            });
        }
        let jobs: Vec<_> = ledger.leases(0, false).filter(|it| it.job.is_some()).map(|it| it.id).collect();
        if !jobs.is_empty() && rng.percent(25) {
            calls.push(Call::Pause(Target { id: rng.pick(&jobs), with_array: rng.percent(50) }));
        }
        calls
    }

    fn random_devices(&self, rng: &mut Rng) -> DevicePolicy {
        use Mode::*;
        let mut devices = lenient();
        let own = self.nodes[rng.index(self.nodes.len())].clone();
        devices.rules = vec![
            GpuRule {
                nodes: [(*own).into()].into(),
                ..rule(PLAIN_MODEL, rng.pick(&[Exclusive, TimeSliced, Mps]))
            },
            rule(PLAIN_MODEL, rng.pick(&[TimeSliced, Mps])),
            rule(MIG_MODEL, rng.pick(&[Mig, Mig, Mig, TimeSliced])),
        ];
        for rule in devices.rules.iter_mut().filter(|rule| rule.mode != Exclusive) {
            rule.max_jobs = rng.pick(&[None, None, Some(1), Some(2), Some(2), Some(3)]);
            rule.on_demand &= rng.percent(70);
        }
        let health = &mut devices.health;
        (health.max_out, health.reset) = (Ppm(rng.pick(&[100_000, 300_000, 1_000_000])), rng.percent(85));
        health.black_hole_jobs = rng.pick(&[0, 1, 2]);
        devices
    }
}

fn random_order(unit: &Unit, has_agent: bool, rng: &mut Rng) -> Order {
    match unit {
        Unit::Gpu(_) => Order { evicts: rng.percent(50), ..Order::default() },
        Unit::Node(_) => Order {
            deadline: rng.percent(60).then(|| Span::millis(rng.within(0..2_500))),
            reboot: rng.pick(&[None, None, Some(false), Some(true), Some(true)]).filter(|_| has_agent),
            ..Order::default()
        },
    }
}

/// Now and then, and sometimes with half a GPU for one that had a share.
fn resume(job: &Lease, rng: &mut Rng) -> Option<Call> {
    let has_share = matches!(job.request.shape.gpus, GpuNeed::Fraction(_) | GpuNeed::Memory(_));
    let gpus = (has_share && rng.percent(50)).then_some(GpuNeed::Memory(Mib(GPU_MIB / 2)));
    rng.percent(50).then_some(Call::Resume(Target { id: job.id, with_array: false }, gpus))
}

/// Also without an operator, since failures by chance can make a GPU seem a black hole, for an hour.
pub fn put_all_right(ledger: &Ledger) -> Vec<Call> {
    units_in(ledger).filter_map(|unit| put_right(unit, ledger)).collect()
}

fn put_right(unit: Unit, ledger: &Ledger) -> Option<Call> {
    let (marks, node) = (ledger.marks(&unit)?, Unit::Node(ledger.node_of(&unit)?.node.name.clone()));
    let then = |unit| ledger.marks(unit)?.withdrawal.as_ref()?.then;
    let awaits_reboot = |unit| matches!(then(unit), Some(Then::Reboot { .. }));
    if marks.withdrawal.is_some() && !awaits_reboot(&unit) {
        return Some(withdraw(unit, None));
    }
    let verdict = marks.health.verdict.as_ref()?;
    match verdict.remedy {
        Remedy::Reboot if !awaits_reboot(&node) => Some(withdraw(
            node,
            Some(Order { deadline: Some(Span(0)), reboot: Some(true), ..Order::default() }),
        )),
        _ if verdict.is_suspicion.is_some() => None,
        Remedy::Operator => Some(clear(unit)),
        // After several relapses a hold would outlast the run.
        _ => verdict.back_at.filter(|&time| time - ledger.now() > Span::secs(15)).map(|_| clear(unit)),
    }
}
