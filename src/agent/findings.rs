//! What the agent makes of its probes, its checks and the kernel's log. It only states facts, and
//! stops a job that is over its lease; the leader decides what is unhealthy.

use std::path::Path;

use super::devices::driver::Sight;
use super::devices::usage;
use super::devices::xids::Xid;
use super::state::State;
use super::symptom;
use crate::device::xid::Event;
use crate::device::{Device, Symptom, Vendor};
use crate::model::limits;
use crate::model::{Time, count};
use crate::shim::record::{Blame, Ending};
use crate::wire::api::{self, symptom::Kind};

const KERNEL_LOG: &str = "/dev/kmsg";
const MOST_GAPS: usize = 16;

fn symptoms_of(gpu: &Device) -> impl Iterator<Item = api::Symptom> {
    let kind = |symptom| match symptom {
        Symptom::NeedsReset => Kind::NeedsReset,
        Symptom::NeedsReboot => Kind::NeedsReboot,
        Symptom::Broken => Kind::Broken,
    };
    let own = gpu.symptoms().into_iter().map(move |(symptom, detail)| (kind(symptom), detail));
    let all = gpu.why_lost().map(|why| (Kind::Absent, why)).into_iter().chain(own);
    all.map(|(kind, detail)| symptom(Some(&gpu.uuid), kind, &detail))
}

impl State {
    pub(super) fn saw(&mut self, Sight { began, found, uses }: Sight) {
        self.inventory.update(found.and_then(|found| self.roster.complete(found)));
        self.check_runner.checks.set_gpus(self.inventory.offered_gpus().cloned());
        let (found, mut uses) = (self.inventory.current(), uses.unwrap_or_default());
        self.is_dirty |= self.occupancy.note(began, found, &uses, &self.tenants.borrow());
        let has_figures = |gpu: &Device| gpu.used_mib.is_some() || gpu.utilization.is_some();
        self.measured = found
            .filter(|found| found.gpus.iter().any(has_figures))
            .map(|found| usage::measurements(self.settings.name.clone(), found, &uses));
        for (token, attempt) in self.attempts.iter_mut().filter(|(_, attempt)| attempt.ending.is_none()) {
            let used = uses.attempts.remove(token).unwrap_or_default();
            attempt.note_gpu_use(began, used.usage);
            attempt.idleness.note(began, used.peak, self.occupancy.idle_utilization);
            if let Some(excess) = used.excess {
                attempt.stop(Ending::new(Blame::Excess, excess));
            }
        }
        let has_xids = !self.settings.supply.is_simulated()
            && self.inventory.gpus().any(|gpu| gpu.vendor == Vendor::Nvidia && gpu.bus.is_some());
        let log = self.settings.kernel_log.as_deref().or(has_xids.then_some(Path::new(KERNEL_LOG)));
        if let Some(log) = log.filter(|_| self.inventory.found.is_some()) {
            self.xids.follow(log);
            self.drain_kernel_log();
        }
    }

    pub(super) fn drain_kernel_log(&mut self) {
        let events = self.xids.drain();
        self.note_xids(&events);
    }

    pub fn note_xids(&mut self, events: &[Event]) {
        for event in events {
            if event.is_of_switch {
                self.xids.add(Xid { gpu: None, code: event.code });
                self.is_dirty = true;
                continue;
            }
            let Some(gpu) = self.inventory.offered_gpus().find(|gpu| event.is_of(gpu)) else { continue };
            for (&token, _) in self.tenants.borrow().iter().filter(|(_, it)| it.on(&gpu.uuid).is_some()) {
                self.attempts.entry(token).or_default().xid.get_or_insert((event.code, gpu.index));
            }
            self.xids.add(Xid { gpu: Some(gpu.uuid.clone()), code: event.code });
            self.is_dirty = true;
        }
    }

    /// Notices what has changed in the hardware and its symptoms.
    pub fn review(&mut self) {
        let hardware = self.describe_node();
        if let Some(node) = hardware.as_ref().filter(|_| hardware != self.hardware) {
            let source = self.inventory.found.as_ref().map_or("", |found| &found.source);
            tracing::info!("node {} offers {} (source: {source})", node.name, count(node.gpus.len(), "GPU"));
            node.host.iter().flat_map(|host| &host.gaps).for_each(|gap| tracing::warn!("{gap}"));
            (self.hardware, self.send_hardware_at, self.is_dirty) = (hardware, Time(0), true);
        }
        let is_ready = self.inventory.has_looked() && self.check_runner.checks.have_had_a_round();
        let symptoms = is_ready.then(|| self.gather_symptoms());
        if symptoms != self.symptoms {
            let fresh =
                symptoms.iter().flatten().filter(|it| !self.symptoms.iter().flatten().any(|old| old == *it));
            fresh.for_each(|it| {
                tracing::warn!("{}: {}", it.gpu.as_ref().unwrap_or(&self.settings.name), it.detail)
            });
            (self.symptoms, self.is_dirty) = (symptoms, true);
        }
    }

    fn describe_node(&self) -> Option<api::Node> {
        let mut node = self.inventory.describe(&self.settings, &self.machine, &self.mps, &self.occupancy)?;
        if let Some(host) = &mut node.host {
            let diagnostic = &self.check_runner.diagnostic;
            host.can_diagnose = diagnostic.exists();
            host.gaps
                .extend(self.xids.gap().into_iter().chain(self.maintenance.gaps()).chain(diagnostic.gap()));
            host.gaps.truncate(MOST_GAPS);
        }
        Some(node)
    }

    fn gather_symptoms(&self) -> Vec<api::Symptom> {
        let blind = self.inventory.failure.iter().map(|why| symptom(None, Kind::Blind, why));
        let of_gpus = self.inventory.offered_gpus().flat_map(symptoms_of);
        let runner = &self.check_runner;
        let others = [runner.checks.symptoms(), runner.diagnostic.symptoms()].concat();
        let others = others.into_iter().chain(runner.daemons.symptoms());
        let is_here =
            |it: &api::Symptom| it.gpu.as_ref().is_none_or(|uuid| self.inventory.offered(uuid).is_some());
        blind.chain(of_gpus).chain(others.filter(is_here)).take(limits::FINDINGS).collect()
    }

    pub fn has_findings(&self) -> bool {
        self.symptoms.is_some()
    }

    pub(super) fn findings(&mut self) -> Option<api::Findings> {
        let finding = |gpu: &Device| Some((gpu.uuid.clone(), self.occupancy.finding(&gpu.uuid)?));
        let (symptoms, mut xids, mut switch_xids) = (self.symptoms.clone()?, Vec::new(), Vec::new());
        for Xid { gpu, code } in self.xids.for_report() {
            match gpu {
                Some(gpu) => xids.push(api::Xid { gpu, code }),
                None => switch_xids.push(code),
            }
        }
        Some(api::Findings {
            symptoms,
            gpus: self.inventory.offered_gpus().filter_map(finding).collect(),
            xids,
            switch_xids,
            treated: self.maintenance.treated(),
        })
    }
}
