//! Passes verdicts on GPUs and nodes, and follows each to its end. `docs/health.md` has the rules.

use crate::model::planted::Bug;
use crate::model::{
    Cause, Command, Findings, GpuUuid, Health, HealthPolicy, Lease, Marks, Ppm, Remedy, Span, Symptom, Text,
    Time, Unit, Verdict, XidClass, limits,
};
use crate::schedule::Planner;

/// Each relapse makes a hold so many times as long.
const BACKOFF: u64 = 4;

/// The gravest that `findings` have on `unit`.
fn symptom_of(unit: &Unit, findings: &Findings, policy: &HealthPolicy) -> Option<Symptom> {
    let xids = findings.xids.iter().filter(|(uuid, _)| matches!(unit, Unit::Gpu(own) if own == uuid));
    let xids = xids.filter_map(|(_, code)| {
        let remedy = match policy.class_of(*code) {
            XidClass::Ignore | XidClass::Job => return None,
            XidClass::Reset => Remedy::Reset,
            XidClass::Reboot => Remedy::Reboot,
        };
        Some(Symptom { why: format!("Xid {code}").as_str().into(), remedy, is_absence: false })
    });
    // A switch can be reset only together with all the GPUs of its machine.
    let is_failure = |code: &&u32| matches!(unit, Unit::Node(_)) && policy.is_switch_failure(**code);
    let of_switches = findings.switch_xids.iter().filter(is_failure).map(|code| {
        let why = format!("SXid {code} from an NVSwitch");
        Symptom { why: why.as_str().into(), remedy: Remedy::Reboot, is_absence: false }
    });
    let seen = findings.symptoms.iter().filter(|(own, _)| own == unit).map(|(_, symptom)| symptom.clone());
    xids.chain(of_switches).chain(seen).reduce(|first, next| {
        let is_absence = first.is_absence || next.is_absence;
        Symptom { is_absence, ..if next.remedy > first.remedy { next } else { first } }
    })
}

impl Planner {
    fn health_of(&self, unit: &Unit) -> Health {
        self.ledger.marks(unit).map(|marks| marks.health.clone()).unwrap_or_default()
    }

    fn boot_of(&self, unit: &Unit) -> Option<u64> {
        self.ledger.node_of(unit)?.session.as_ref()?.agent.boot
    }

    /// Whether the GPUs that verdicts keep out would still be within `max_out` with those of `unit`.
    /// In a fleet too small for that, a symptom may take out one unit, and failing jobs may not.
    fn may_take_out(&self, unit: &Unit, is_black_hole: bool) -> bool {
        let (ledger, max_out) = (&self.ledger, self.ledger.policy().devices.health.max_out);
        let is_out = |uuid: &GpuUuid| {
            ledger
                .marks(&Unit::Gpu(uuid.clone()))
                .and_then(Marks::in_force)
                .is_some_and(|it| it.is_suspicion.is_none())
        };
        let more = match (unit, ledger.node_of(unit)) {
            (Unit::Node(_), Some(state)) if !state.node.gpus.is_empty() => {
                state.node.gpus.iter().filter(|gpu| !is_out(&gpu.uuid)).count()
            }
            _ => 1,
        };
        let fleet = ledger.gpu_count().max(ledger.node_count()) as u64;
        let is_first = !is_black_hole && ledger.judged() == 0 && max_out.0 > 0;
        is_first || Ppm::of_gpus((ledger.judged() + more) as u64).0 <= fleet * max_out.0
    }

    /// `health`, with a new verdict.
    fn sickened(&self, unit: &Unit, health: &Health, why: Text, remedy: Remedy) -> Health {
        let has_relapsed = health.came_back.is_some_and(|then| self.ledger.now() - then < limits::RELAPSE);
        let verdict = Verdict {
            id: self.ledger.next_verdict_id(),
            why,
            unix_ms: self.ledger.unix_ms(),
            remedy,
            is_out: self.may_take_out(unit, false),
            is_black_hole: false,
            boot: self.boot_of(unit),
            back_at: None,
            not_before: Time(0),
            is_suspicion: None,
        };
        let relapses = if has_relapsed { health.relapses.saturating_add(1) } else { 0 };
        Health { verdict: Some(verdict), relapses, came_back: None, suspected: health.suspected }
    }

    /// Passes a verdict on a unit on which jobs fail, unless it has one. Returns whether the unit is out.
    pub(crate) fn condemn(&mut self, unit: &Unit, why: &str) -> bool {
        let before = self.health_of(unit);
        if before.verdict.is_none() {
            let mut health = self.sickened(unit, &before, why.into(), Remedy::Checks);
            let is_out = self.may_take_out(unit, true);
            health.verdict = health.verdict.map(|verdict| Verdict { is_black_hole: true, is_out, ..verdict });
            self.decide(Command::SetHealth { unit: unit.clone(), health, by: None });
        }
        self.ledger.marks(unit).and_then(Marks::in_force).is_some()
    }

    /// Keeps a unit out until it has passed its agent's diagnostic. A user can bring this about, so it happens once a day at most.
    pub(crate) fn suspect(&mut self, unit: &Unit, why: &str) {
        let (before, now) = (self.health_of(unit), self.ledger.now());
        if before.verdict.is_none() && before.suspected.is_none_or(|then| now - then >= limits::RELAPSE) {
            let remedy = if Bug::CondemnSuspect.is_planted() { Remedy::Operator } else { Remedy::Checks };
            let verdict = self.sickened(unit, &before, why.into(), remedy).verdict;
            let verdict =
                verdict.map(|verdict| Verdict { is_out: true, is_suspicion: Some(true), ..verdict });
            let health = Health { verdict, suspected: Some(now), ..before };
            self.decide(Command::SetHealth { unit: unit.clone(), health, by: None });
        }
    }

    /// Brings the verdict on `unit` up to what its agent has found. Returns whether it shows a symptom.
    pub fn examine(&mut self, unit: &Unit, findings: &Findings) -> bool {
        let symptom = symptom_of(unit, findings, &self.ledger.policy().devices.health);
        let before = self.health_of(unit);
        let mut health = match (&before.verdict, &symptom) {
            (None, None) => return false,
            (None, Some(symptom)) => self.sickened(unit, &before, symptom.why.clone(), symptom.remedy),
            (Some(verdict), _) => {
                let verdict =
                    self.reviewed(unit, verdict.clone(), before.relapses, symptom.as_ref(), findings);
                Health { verdict: Some(verdict), ..before.clone() }
            }
        };
        let now = self.ledger.now();
        let over = health.verdict.take_if(|verdict| verdict.back_at.is_some_and(|time| time <= now));
        if over.is_some_and(|verdict| verdict.is_suspicion.is_none()) {
            health.came_back = Some(now);
        }
        // One that is well again is not taken out only because the cap now allows it.
        if let Some(verdict) = health.verdict.as_mut().filter(|it| it.back_at.is_none() || it.is_black_hole) {
            verdict.is_out |= symptom.as_ref().is_some_and(|it| it.is_absence)
                || self.may_take_out(unit, verdict.is_black_hole);
        }
        if health != before {
            self.decide(Command::SetHealth { unit: unit.clone(), health, by: None });
            self.clear_sick_gpu(unit);
        }
        symptom.is_some()
    }

    /// One step on: through a reset or a reboot, to the checks, and then the hold.
    fn reviewed(
        &self,
        unit: &Unit,
        mut verdict: Verdict,
        relapses: u32,
        symptom: Option<&Symptom>,
        findings: &Findings,
    ) -> Verdict {
        let (policy, boot) = (&self.ledger.policy().devices.health, self.boot_of(unit));
        let treated = findings.treated.iter().find(|(id, _)| *id == verdict.id).map(|(_, failure)| failure);
        let anew = |verdict: Verdict, remedy| Verdict {
            id: self.ledger.next_verdict_id(),
            remedy,
            boot,
            back_at: None,
            not_before: verdict.back_at.unwrap_or(verdict.not_before),
            ..verdict
        };
        let has_rebooted = verdict.boot.zip(boot).is_some_and(|(then, now)| then != now);
        verdict = match (verdict.remedy, treated) {
            (Remedy::Reset | Remedy::Reboot, _) if has_rebooted => anew(verdict, Remedy::Checks),
            (Remedy::Reset, Some(failure))
                if failure.is_some() || symptom.is_some_and(|it| it.remedy == Remedy::Reset) =>
            {
                let how = failure.as_ref().map_or("did not help".into(), |why| format!("failed: {why}"));
                let why = Text::clip(&format!("{}; a reset {how}", verdict.why));
                anew(Verdict { why, ..verdict }, Remedy::Reboot)
            }
            (Remedy::Reset, Some(_)) => Verdict { remedy: Remedy::Checks, ..verdict },
            _ => verdict,
        };
        let is_treated = findings.treated.iter().any(|(id, _)| *id == verdict.id);
        let has_passed = verdict.remedy == Remedy::Checks && (is_treated || verdict.back_at.is_some());
        match symptom {
            Some(symptom)
                if symptom.remedy > verdict.remedy || has_passed || verdict.is_suspicion.is_some() =>
            {
                let found = Verdict {
                    why: symptom.why.clone(),
                    is_black_hole: false,
                    is_suspicion: None,
                    is_out: verdict.is_out && verdict.is_suspicion.is_none(),
                    ..verdict
                };
                anew(found, symptom.remedy)
            }
            None if has_passed && verdict.is_suspicion.is_some() => {
                Verdict { back_at: Some(self.ledger.now()), ..verdict }
            }
            None if has_passed && verdict.back_at.is_none() => {
                let least = if verdict.is_black_hole { policy.black_hole_hold } else { policy.hold };
                let hold = Span(least.0.saturating_mul(BACKOFF.saturating_pow(relapses)));
                let back_at = self.ledger.now() + hold.min(limits::RELAPSE.max(least));
                Verdict { back_at: Some(back_at.max(verdict.not_before)), ..verdict }
            }
            _ => verdict,
        }
    }

    /// What is wrong with a node may not touch its jobs, and what runs on a black hole is doing well.
    fn clear_sick_gpu(&mut self, unit: &Unit) {
        let verdict = self.ledger.marks(unit).and_then(Marks::in_force);
        if matches!(unit, Unit::Gpu(_)) && verdict.is_some_and(|verdict| !verdict.is_black_hole) {
            let holders: Vec<_> = self.ledger.holders_of(unit).cloned().collect();
            holders.iter().for_each(|lease| _ = self.excuse(lease, unit));
        }
    }

    /// If a verdict keeps `unit` out of service, moves `lease` off it at no cost, and returns true.
    pub(crate) fn excuse(&mut self, lease: &Lease, unit: &Unit) -> bool {
        let Some(verdict) = self.ledger.marks(unit).and_then(Marks::in_force) else { return false };
        if verdict.is_suspicion.is_some() {
            return false;
        }
        let cause =
            Cause::Fault(format!("{} is sick: {}", self.ledger.name_of(unit), verdict.why).as_str().into());
        if lease.job.as_ref().map_or(lease.is_running(), |job| job.progress.fault.is_none()) {
            self.decide(Command::Evict { lease: lease.id, cause });
        }
        true
    }
}
