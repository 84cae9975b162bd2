//! Adds up the states of all GPUs, and lays them out as a map.

use std::collections::BTreeMap;

use crate::ledger::{Ledger, NodeState};
use crate::model::{GpuStatus, Lease, Name, Ppm, UserName};
use crate::schedule::{Survey, spare_readiness};
use crate::server::telemetry::Telemetry;
use crate::wire::{self, api};

const UNMEASURED: u8 = 255;
const MOST_RESERVATIONS: usize = 32;
/// Of the owners of one GPU, and of the users of one reservation.
const MOST_NAMED: usize = 8;

pub fn gpus(amount: Ppm) -> f64 {
    amount.0 as f64 / Ppm::WHOLE.0 as f64
}

struct Census<'a> {
    ledger: &'a Ledger,
    survey: Survey<'a>,
    owners: BTreeMap<(&'a UserName, &'a Name), usize>,
    totals: api::Totals,
    map: api::FleetMap,
}

/// The totals have no counts of leases yet.
pub fn take(ledger: &Ledger, telemetry: &Telemetry) -> (api::Totals, api::FleetMap) {
    let totals = api::Totals {
        nodes: ledger.node_count() as u64,
        gpus: ledger.gpu_count() as u64,
        ..Default::default()
    };
    let mut census = Census {
        ledger,
        survey: Survey::of(ledger),
        owners: BTreeMap::new(),
        totals,
        map: Default::default(),
    };
    ledger.nodes("").for_each(|state| census.add_node(state, telemetry));
    census.map.reservations = reservations(ledger);
    for (owner, _) in ledger.all_spares() {
        let spares = spare_readiness(ledger, owner);
        census.map.spares.extend(spares.map(|(node, is_ready)| wire::spare_to(owner, &node, is_ready)));
    }
    (census.totals, census.map)
}

fn reservations(ledger: &Ledger) -> Vec<api::ReservedNodes> {
    let all = ledger.policy().sharing.reservations.iter();
    let mut pending: Vec<_> =
        all.filter(|(_, it)| !it.nodes.is_empty() && it.end_unix_ms > ledger.unix_ms()).collect();
    pending.sort_by_key(|(_, reservation)| reservation.start_unix_ms);
    let shown = pending.into_iter().take(MOST_RESERVATIONS).map(|(name, reservation)| {
        let covered = (0..).zip(ledger.nodes("")).filter(|(_, state)| reservation.covers(&state.node));
        api::ReservedNodes {
            name: name.to_string(),
            start_unix_ms: reservation.start_unix_ms,
            end_unix_ms: reservation.end_unix_ms,
            nodes: covered.map(|(place, _)| place).collect(),
            users: reservation.users.iter().take(MOST_NAMED).map(ToString::to_string).collect(),
            user_count: reservation.users.len() as u32,
            queue: reservation.queue.as_ref().map(ToString::to_string),
        }
    });
    shown.collect()
}

/// Sums the `parts` of one GPU by their owners, and puts the largest first.
fn by_owner(parts: &[(usize, f64)]) -> Vec<(usize, f64)> {
    let mut sums = BTreeMap::new();
    parts.iter().for_each(|&(owner, part)| *sums.entry(owner).or_default() += part);
    let mut sums: Vec<(usize, f64)> = sums.into_iter().collect();
    sums.sort_by(|a, b| b.1.total_cmp(&a.1));
    sums
}

impl<'a> Census<'a> {
    /// Its place in the map's owners.
    fn charge(&mut self, lease: &'a Lease, part: f64) -> usize {
        let (user, queue) = (&lease.user, &self.ledger.rules().queue_node_of(lease).name);
        let at = *self.owners.entry((user, queue)).or_insert_with(|| {
            self.map.owners.push(api::Owner { user: user.to_string(), queue: queue.to_string(), gpus: 0.0 });
            self.map.owners.len() - 1
        });
        self.map.owners[at].gpus += part;
        at
    }

    fn add_node(&mut self, state: &'a NodeState, telemetry: &Telemetry) {
        let (ledger, node) = (self.ledger, &state.node);
        let slices: Vec<_> =
            ledger.holders(state).filter_map(|it| Some((&**it, it.slice_on(&node.name)?))).collect();
        let idle_below = gpus(ledger.policy().devices.idle_utilization);
        self.map.nodes.push(node.name.to_string());
        self.map.gpu_counts.push(node.gpus.len() as u32);
        for (gpu, status) in node.gpus.iter().zip(self.survey.node(state).gpus) {
            let measured = telemetry.of(&node.name, |all| all.gpus.get(&*gpu.uuid)?.utilization);
            let (mut leased, mut idle, mut has_notice, mut parts) = (0.0, 0.0, false, Vec::new());
            for (lease, part) in
                slices.iter().filter_map(|(lease, slice)| Some((*lease, slice.part_of(&gpu.uuid)?)))
            {
                let part = part.units as f64 / gpu.units() as f64;
                let owner = self.charge(lease, part) + 1;
                leased += part;
                idle +=
                    if lease.is_idle() || measured.is_some_and(|it| it <= idle_below) { part } else { 0.0 };
                has_notice |= lease.notice().is_some();
                parts.push((owner, part));
            }
            let owners = by_owner(&parts);
            if parts.len() > 1 {
                let named = owners.iter().take(MOST_NAMED);
                self.map.shared.push(api::SharedGpu {
                    gpu: self.map.indexes.len() as u32,
                    leases: parts.len() as u32,
                    holders: named.clone().map(|&(owner, _)| owner as u32).collect(),
                    percents: named.map(|(_, part)| (part * 100.0).round() as u8).collect(),
                });
            }
            let totals = &mut self.totals;
            totals.leased += leased;
            totals.idle += idle;
            let (sum, letter) = match status {
                GpuStatus::Sick => (&mut totals.out, 'x'),
                GpuStatus::Offline => (&mut totals.out, 'o'),
                GpuStatus::Unreachable => (&mut totals.out, 'u'),
                GpuStatus::Leased if has_notice => (&mut totals.leftover, 'n'),
                GpuStatus::Leased if idle == leased => (&mut totals.leftover, 'i'),
                GpuStatus::Leased => (&mut totals.leftover, 'l'),
                GpuStatus::NoAgent => (&mut totals.no_agent, 'a'),
                GpuStatus::Reserved => (&mut totals.reserved, 'r'),
                GpuStatus::Kept => (&mut totals.kept, 'k'),
                GpuStatus::Stranded => (&mut totals.stranded, 's'),
                GpuStatus::Free => (&mut totals.free, 'f'),
            };
            *sum += (1.0 - leased).max(0.0);
            self.map.states.push(letter);
            self.map.indexes.push(gpu.index);
            self.map.holders.push(owners.first().map_or(0, |&(owner, _)| owner as u32));
            self.map.leased_percent.push((leased * 100.0 - 1e-9).ceil() as u8);
            self.map.use_percent.push(measured.map_or(UNMEASURED, |it| (it * 100.0).round() as u8));
        }
    }
}
