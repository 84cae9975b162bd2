//! The marks on GPUs and nodes, and the terms that follow from them and from the policy.

use std::sync::Arc;

use crate::ledger::{Effects, Ledger, NodeState, Violation, WhatIf};
use crate::model::planted::Bug;
use crate::model::{
    Avoid, EffectiveGpuConfig, EventKind, Gpu, GpuUuid, Health, Lease, Marks, Mib, Node, NodeName, Program,
    Refusal, RefusalKind, Revision, Then, Unit, Upkeep, UserName, Verdict, Withdrawal, limits,
};

impl Ledger {
    pub fn marks(&self, unit: &Unit) -> Option<&Marks> {
        self.marks.get(unit).map(|marks| &**marks)
    }

    /// The nodes that are drained.
    pub fn drains(&self) -> impl Iterator<Item = (&NodeName, &Withdrawal)> {
        let of_nodes = self.marks.iter().map_while(|(unit, marks)| match unit {
            Unit::Node(name) => Some((name, marks)),
            Unit::Gpu(_) => None,
        });
        of_nodes.filter_map(|(name, marks)| Some((name, marks.withdrawal.as_ref()?)))
    }

    /// How many GPUs verdicts keep out of service. A node without any counts as one. Those that
    /// are only under suspicion do not count, or a user could fill `max_out` and so keep sick GPUs in service.
    pub fn judged(&self) -> usize {
        self.index.judged
    }

    /// The id for a verdict that is about to be passed or changed.
    pub fn next_verdict_id(&self) -> Revision {
        self.last_stamp + 1
    }

    pub fn avoided_places(&self) -> impl ExactSizeIterator<Item = (&Program, &Vec<Avoid>)> {
        self.avoided_places.iter()
    }

    /// Where the jobs of this one's program are not to run.
    pub fn program_exclusions_of(&self, lease: &Lease) -> &[Avoid] {
        let places = if self.avoided_places.is_empty() {
            None
        } else {
            lease.program().and_then(|it| self.avoided_places.get(&it))
        };
        places.map_or(&[], Vec::as_slice)
    }

    /// Stands for all the user's programs. No real program has this hash.
    pub fn every_program_of(user: &UserName) -> Program {
        (user.clone(), crate::model::BlobId([u8::MAX; 32]))
    }

    /// Where no job of this user is to run, whatever its program.
    pub fn exclusions_of(&self, user: &UserName) -> &[Avoid] {
        let places = if self.avoided_places.is_empty() {
            None
        } else {
            self.avoided_places.get(&Ledger::every_program_of(user))
        };
        places.map_or(&[], Vec::as_slice)
    }

    /// The node that is the unit, or has it.
    pub fn node_of(&self, unit: &Unit) -> Option<&NodeState> {
        match unit {
            Unit::Node(name) => self.node(name),
            Unit::Gpu(uuid) => self.node(self.home_of(uuid)?),
        }
    }

    /// The leases that hold any of it.
    pub fn holders_of<'a>(&'a self, unit: &'a Unit) -> impl Iterator<Item = &'a Arc<Lease>> {
        self.node_of(unit).into_iter().flat_map(move |state| {
            self.holders(state).filter(move |lease| match unit {
                Unit::Node(_) => true,
                Unit::Gpu(uuid) => {
                    lease.slice_on(&state.node.name).is_some_and(|it| it.part_of(uuid).is_some())
                }
            })
        })
    }

    /// "node n1" or "GPU n1/3".
    pub fn name_of(&self, unit: &Unit) -> String {
        match (unit, self.node_of(unit)) {
            (Unit::Node(name), _) => format!("node {name}"),
            (Unit::Gpu(uuid), Some(state)) if let Some(gpu) = state.node.gpu(uuid) => {
                format!("GPU {}/{}", state.node.name, gpu.index)
            }
            (Unit::Gpu(uuid), _) => uuid.to_string(),
        }
    }

    pub(crate) fn withdraw(
        &mut self,
        unit: &Unit,
        withdrawal: Option<&Withdrawal>,
        by: &UserName,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        self.mark(unit, |marks| marks.withdrawal = withdrawal.cloned(), effects)?;
        let kind = match (unit, withdrawal) {
            (Unit::Gpu(_), Some(_)) => Upkeep::GpuOffline,
            (Unit::Gpu(_), None) => Upkeep::GpuOnline,
            (Unit::Node(_), Some(it)) if it.then == Some(Then::Rebooted) => Upkeep::NodeRebooted,
            (Unit::Node(_), Some(_)) => Upkeep::NodeDrained,
            (Unit::Node(_), None) => Upkeep::NodeResumed,
        };
        self.announce_upkeep(kind, unit, withdrawal.and_then(|it| it.reason.as_deref()), Some(by), effects);
        Ok(())
    }

    pub(crate) fn judge(
        &mut self,
        unit: &Unit,
        health: &Health,
        by: Option<&UserName>,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let id = health.verdict.as_ref().map_or(0, |verdict| verdict.id);
        if id > self.next_verdict_id() {
            return Err(Refusal::new(RefusalKind::Conflict, "the verdict's id is out of turn"));
        }
        let news = |verdict: &Verdict| match verdict.is_out {
            true => verdict.why.to_string(),
            false => format!("{}; it stays in service, since max_out is reached", verdict.why),
        };
        let before = self.marks(unit).and_then(|marks| marks.health.verdict.as_ref()).map(news);
        self.mark(unit, |marks| marks.health = health.clone(), effects)?;
        self.last_stamp = self.last_stamp.max(id);
        match health.verdict.as_ref().map(news) {
            same if same == before => {}
            Some(why) => self.announce_upkeep(Upkeep::Sick, unit, Some(&why), by, effects),
            None => self.announce_upkeep(Upkeep::Well, unit, None, by, effects),
        }
        Ok(())
    }

    pub(crate) fn set_outside(
        &mut self,
        gpu: &GpuUuid,
        amount: Mib,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        self.mark(&Unit::Gpu(gpu.clone()), |marks| marks.outside = amount, effects)
    }

    pub(crate) fn shun(&mut self, program: &Program, places: &[Avoid]) -> Result<(), Violation> {
        match places {
            [] => self.avoided_places.remove(program),
            _ if self.avoided_places.len() >= limits::EXCLUDED_PROGRAMS
                && !self.avoided_places.contains_key(program) =>
            {
                return Err(Refusal::full(
                    RefusalKind::Conflict,
                    "shunned places",
                    limits::EXCLUDED_PROGRAMS,
                )
                .into());
            }
            _ => self.avoided_places.insert(program.clone(), places.into()),
        };
        Ok(())
    }

    fn announce_upkeep(
        &self,
        kind: Upkeep,
        unit: &Unit,
        why: Option<&str>,
        by: Option<&UserName>,
        effects: &mut Effects,
    ) {
        let detail = self.name_of(unit) + &why.map_or(String::new(), |why| format!(": {why}"));
        self.announce(EventKind::Upkeep(kind, detail.as_str().into()), by, effects);
    }

    fn mark(
        &mut self,
        unit: &Unit,
        edit: impl FnOnce(&mut Marks),
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let node = self.node_of(unit).map(|state| state.node.name.clone());
        if node.is_none() && !self.marks.contains_key(unit) {
            return Err(Refusal::new(RefusalKind::NotFound, format!("there is no {}", self.name_of(unit))));
        }
        self.edit_marks(unit, edit);
        node.iter().for_each(|name| self.retune(name, effects));
        Ok(())
    }

    fn edit_marks(&mut self, unit: &Unit, edit: impl FnOnce(&mut Marks)) {
        let mut marks = self.marks.remove(unit).map(Arc::unwrap_or_clone).unwrap_or_default();
        edit(&mut marks);
        self.marks.extend((marks != Marks::default()).then(|| (unit.clone(), Arc::new(marks))));
    }

    /// For a node that has gone or changed. A GPU that has left stays offline or sick, wherever it turns up.
    pub(crate) fn forget_marks(&mut self, old: &Node) {
        if self.node(&old.name).is_none() {
            self.marks.remove(&Unit::Node(old.name.clone()));
        }
        for uuid in old.gpus.iter().map(|gpu| &gpu.uuid) {
            if self.home_of(uuid).is_none() {
                let has_room = self.marks.len() < limits::NODES;
                self.edit_marks(&Unit::Gpu(uuid.clone()), |marks| {
                    marks.outside = Mib(0);
                    if marks.health.verdict.is_none() || !has_room {
                        marks.health = Health::default();
                    }
                });
            }
        }
    }

    /// Derives all that the node's marks and the policy say of it. Returns whether that has changed.
    pub(crate) fn derive_gpu_configs(&mut self, name: &NodeName) -> bool {
        let state = &self.nodes[name];
        let (hardware, mut judged) = (&state.hardware, 0);
        let mut gpu_config_of = |gpu: &Gpu| {
            let marks = self.marks(&Unit::Gpu(gpu.uuid.clone()));
            judged +=
                usize::from(marks.and_then(Marks::in_force).is_some_and(|it| it.is_suspicion.is_none()));
            let terms =
                self.policy.devices.gpu_config_of(hardware, gpu, marks.map_or(Mib(0), |it| it.outside));
            let out =
                marks.and_then(|it| it.why_out("taken offline")).filter(|_| !Bug::IgnoreMarks.is_planted());
            EffectiveGpuConfig { out: out.or(terms.out.clone()), ..terms }
        };
        let terms: Vec<_> = hardware.gpus.iter().map(&mut gpu_config_of).collect();
        let mut node = hardware.clone();
        if terms.iter().any(|terms| *terms != EffectiveGpuConfig::default()) {
            Arc::make_mut(&mut node).gpus.iter_mut().zip(terms).for_each(|(gpu, terms)| gpu.terms = terms);
        }
        let marks = self.marks(&Unit::Node(name.clone()));
        if marks.and_then(Marks::in_force).is_some() {
            judged = node.gpus.len().max(1);
        }
        let out = marks.and_then(|marks| marks.why_out("drained"));
        let out = out.or_else(|| self.held_back().map(Into::into));
        if (&node, &out, judged) == (&state.node, &state.out, state.judged) {
            return false;
        }
        self.index.judged = self.index.judged - state.judged + judged;
        let state = self.node_mut(name);
        (state.node, state.out, state.judged) = (node, out, judged);
        true
    }

    /// Follows a change of the node's marks, its MIG instances or the policy. Its holders stay, and so
    /// do the claims that can still be met.
    pub(crate) fn retune(&mut self, name: &NodeName, effects: &mut Effects) {
        if !self.derive_gpu_configs(name) {
            return;
        }
        effects.nodes.push(name.clone());
        let state = &self.nodes[name];
        // The newest first, since an older one may still fit once that has gone.
        let mut waiters: Vec<_> = self.claimants(state).chain(self.backfills(state)).cloned().collect();
        waiters.reverse();
        for lease in waiters {
            let (state, Some(claim)) = (&self.nodes[name], lease.any_claim()) else { continue };
            let room = || {
                self.availability_profile(state, WhatIf { victims: &[], displaced: &[lease.id] })
                    .from(claim.due)
            };
            let still_holds = claim.slices.iter().filter(|slice| slice.node == *name).all(|slice| {
                slice.can_run(&state.node, &lease.request.shape)
                    && (claim.is_backfill_reservation || room().holds(&state.node, slice))
            });
            if !state.is_open() || !still_holds {
                self.drop_claim(lease, name, effects);
            }
        }
    }
}
