//! A machine's GPUs: what goes wrong with them, what its agent finds, and what it does about that.

use std::collections::BTreeMap;

use gpulease::model::{
    Abilities, Chores, Extent, Findings, GpuPart, GpuUuid, Host, Instance, Mib, Mig, Node, Profile, Remedy,
    Symptom, Text, Time, Unit,
};
use gpulease::wire;

use super::MS;
use super::check::Records;
use crate::Rng;
use crate::check::Fact;
use crate::witness::unit_of;

pub const GPU_MIB: u64 = 24_576;
pub const PLAIN_MODEL: &str = "L4";
pub const MIG_MODEL: &str = "A30";
pub const MIG_SLICES: u8 = 4;
/// Of no account, the job's fault, for a reset, and for a reboot.
const XIDS: [u32; 5] = [45, 13, 48, 48, 79];

#[derive(Clone, Copy, PartialEq)]
enum Ailment {
    FailsChecks,
    /// A GPU has vanished, or a node's probe hangs.
    Absent,
    /// Time does not cure it.
    NeedsReset,
    Broken,
    /// It shows nothing, and every job on it fails at once.
    BlackHole,
    /// An outsider uses so much of its memory, or with MIG on an instance.
    Intruder(u64),
}

pub struct Hardware {
    pub node: Node,
    /// Each with when it ends.
    ailments: BTreeMap<Unit, (Ailment, u64)>,
    /// Each with when the first report that had it was sent.
    xids: Vec<(GpuUuid, u32, Option<Time>)>,
    treated: BTreeMap<u64, Option<Text>>,
}

/// The one with so many slices.
pub fn profile(size: u8) -> Profile {
    Profile::parse("profile", &format!("{size}g.{}gb", 6 * size)).expect("valid")
}

/// With no instances yet.
fn partitioned() -> Box<Mig> {
    let placements =
        [1, 2, 4].into_iter().flat_map(|size| (0..MIG_SLICES / size).map(move |nth| (nth * size, size)));
    let possible = placements.map(|(start, size)| {
        let memory = Mib(GPU_MIB * u64::from(size) / u64::from(MIG_SLICES));
        Instance { profile: profile(size), memory, extent: Extent { start, size }, uuid: None }
    });
    Box::new(Mig { slices: MIG_SLICES, existing: Vec::new(), possible: possible.collect(), busy: Vec::new() })
}

/// In the place of those that it overlaps.
fn make(mig: &mut Mig, instance: &Instance) {
    let Extent { start, size } = instance.extent;
    mig.existing.retain(|other| !other.extent.overlaps(instance.extent));
    mig.existing
        .push(Instance { uuid: Some(format!("MIG-{start}-{size}").as_str().into()), ..instance.clone() });
    mig.existing.sort_by_key(|it| it.extent);
}

impl Ailment {
    fn symptom(self) -> Option<Symptom> {
        let (why, remedy) = match self {
            Ailment::FailsChecks => ("a check fails", Remedy::Checks),
            Ailment::Absent => ("it does not answer", Remedy::Checks),
            Ailment::NeedsReset => ("rows wait to be remapped", Remedy::Reset),
            Ailment::Broken => ("a row could not be remapped", Remedy::Operator),
            Ailment::BlackHole | Ailment::Intruder(_) => return None,
        };
        Some(Symptom { why: why.into(), remedy, is_absence: self == Ailment::Absent })
    }
}

impl Hardware {
    /// Two plain GPUs, and `with_mig` a third that can be cut up, and mostly is.
    pub fn new(number: u64, with_mig: bool, rng: &mut Rng) -> Hardware {
        let spec = format!("{}x{GPU_MIB}MiB", 2 + u8::from(with_mig));
        let node = gpulease::input::simulated_node(&format!("n{number}"), &spec).expect("valid");
        let mut node = wire::node_from(&node).expect("valid");
        let can = Abilities { mps: true, partition: true, reboot: true, diagnose: Some(true) };
        node.host = Some(Host { can, ..Host::at("host".into()) });
        node.labels.extend([super::training::rack_of(number)]);
        for gpu in &mut node.gpus {
            gpu.uuid = format!("GPU-{number}-{}", gpu.index).as_str().into();
            gpu.kind.model = if gpu.index < 2 { PLAIN_MODEL } else { MIG_MODEL }.into();
        }
        if with_mig && rng.percent(70) {
            let mig = node.gpus[2].mig.insert(partitioned());
            for _ in 0..4 {
                let instance = mig.possible[rng.index(mig.possible.len() - 1)].clone();
                make(mig, &instance);
            }
        }
        Hardware { node, ailments: BTreeMap::new(), xids: Vec::new(), treated: BTreeMap::new() }
    }

    /// Returns the GPU, if that makes the processes on it crash.
    pub fn suffer(
        &mut self,
        now: u64,
        is_idle: impl Fn(&GpuUuid) -> bool,
        rng: &mut Rng,
        records: &mut Records,
    ) -> Option<GpuUuid> {
        use Ailment::*;
        let uuid = self.node.gpus[rng.index(self.node.gpus.len())].uuid.clone();
        let (gpu, node) = (Unit::Gpu(uuid.clone()), Unit::Node(self.node.name.clone()));
        let intruder = Intruder(rng.pick(&[GPU_MIB / 16, GPU_MIB / 4, GPU_MIB / 2]));
        let (unit, ailment) = match rng.index(10) {
            0 => (node, rng.pick(&[FailsChecks, Absent])),
            1..4 => {
                self.xids.push((uuid.clone(), rng.pick(&XIDS), None));
                return rng.percent(50).then_some(uuid);
            }
            _ => (
                gpu,
                rng.pick(&[FailsChecks, Absent, Absent, NeedsReset, Broken, BlackHole, intruder, intruder]),
            ),
        };
        let has_mig = self.node.gpu(&uuid).is_some_and(|gpu| gpu.mig.is_some());
        if ailment == intruder && has_mig && !is_idle(&uuid) {
            return None;
        }
        let length = if ailment.symptom().is_some() { 100 * MS..4_000 * MS } else { 3_000 * MS..10_000 * MS };
        let until = if ailment == NeedsReset { u64::MAX } else { now + rng.within(length) };
        let crashes = ailment == Absent && matches!(unit, Unit::Gpu(_));
        self.set(unit, Some((ailment, until)), records);
        crashes.then_some(uuid)
    }

    fn set(&mut self, unit: Unit, state: Option<(Ailment, u64)>, records: &mut Records) {
        let ailment = state.map(|it| it.0);
        records.tell(Fact::Ails {
            unit: unit_of(&unit),
            has_symptom: ailment.and_then(Ailment::symptom).is_some(),
        });
        if let Some(gpu) = self.node.gpus.iter_mut().find(|gpu| Unit::Gpu(gpu.uuid.clone()) == unit) {
            gpu.fault = (ailment == Some(Ailment::Absent)).then(|| "the driver has lost it".into());
            if let Some(mig) = &mut gpu.mig {
                let taken = mig.existing.first().filter(|_| matches!(ailment, Some(Ailment::Intruder(_))));
                mig.busy = Vec::from_iter(taken.map(|it| it.extent));
            }
        }
        match state {
            Some(state) => self.ailments.insert(unit, state),
            None => self.ailments.remove(&unit),
        };
    }

    /// Ends the ailments that are over by `now`.
    pub fn heal(&mut self, now: u64, records: &mut Records) {
        while let Some(unit) = self.ailments.iter().find(|(_, it)| it.1 <= now).map(|it| it.0.clone()) {
            self.set(unit, None, records);
        }
    }

    pub fn is_well(&self) -> bool {
        self.ailments.is_empty() && self.xids.is_empty()
    }

    fn ailment_of(&self, uuid: &GpuUuid) -> Option<Ailment> {
        self.ailments.get(&Unit::Gpu(uuid.clone())).map(|it| it.0)
    }

    pub fn has_symptom(&self, part: &GpuPart) -> bool {
        self.ailment_of(&part.uuid).and_then(Ailment::symptom).is_some()
    }

    pub fn fails_at_once(&self, part: &GpuPart) -> bool {
        matches!(self.ailment_of(&part.uuid), Some(Ailment::Absent | Ailment::BlackHole))
    }

    /// The agent has restarted, and may find the GPUs in another order.
    pub fn rediscover(&mut self, rng: &mut Rng) {
        self.treated.clear();
        let by = rng.index(self.node.gpus.len());
        self.node.gpus.rotate_left(by);
        self.node.gpus.iter_mut().zip(0..).for_each(|(gpu, index)| gpu.index = index);
    }

    /// Finds or makes the instance for `part`. Fails if the GPU is no longer as the ledger took it to be.
    pub fn prepare(&mut self, part: &GpuPart) -> bool {
        let gpu = self.node.gpus.iter_mut().find(|gpu| gpu.uuid == part.uuid).expect("one of its own");
        match (part.instance(), &mut gpu.mig) {
            (Some(instance), Some(mig)) if mig.busy.iter().all(|it| !it.overlaps(instance.extent)) => {
                if instance.uuid.is_none() {
                    make(mig, instance);
                }
                mig.existing.iter().any(|it| it.extent == instance.extent)
            }
            (instance, mig) => instance.is_none() && mig.is_none(),
        }
    }

    /// For a report that is sent at `sent`.
    pub fn findings(&mut self, sent: Time) -> Findings {
        self.xids.iter_mut().for_each(|(.., first)| _ = first.get_or_insert(sent));
        let symptoms = self.ailments.iter().filter_map(|(unit, it)| Some((unit.clone(), it.0.symptom()?)));
        let outside = self.node.gpus.iter().map(|gpu| match self.ailment_of(&gpu.uuid) {
            Some(Ailment::Intruder(mib)) => (gpu.uuid.clone(), Mib(mib)),
            _ => (gpu.uuid.clone(), Mib(0)),
        });
        Findings {
            symptoms: symptoms.collect(),
            xids: self.xids.iter().map(|(uuid, code, _)| (uuid.clone(), *code)).collect(),
            switch_xids: Vec::new(),
            treated: self.treated.clone().into_iter().collect(),
            outside: outside.collect(),
            idle: Vec::new(),
        }
    }

    /// Takes in the answer to the report that was sent at `sent`, but for a reboot.
    pub fn obey(
        &mut self,
        sent: Time,
        chores: &Chores,
        is_idle: impl Fn(&GpuUuid) -> bool,
        rng: &mut Rng,
        records: &mut Records,
    ) {
        self.xids.retain(|(.., first)| first.is_none_or(|first| first > sent));
        self.treated.retain(|id, _| chores.treatments.iter().any(|it| it.0 == *id));
        for (id, unit, resets) in &chores.treatments {
            let failure = match unit {
                _ if self.treated.contains_key(id) => continue,
                Unit::Gpu(uuid) if *resets && !is_idle(uuid) => continue,
                Unit::Gpu(_) if *resets && rng.percent(20) => Some("the GPU is in use".into()),
                Unit::Gpu(uuid) if *resets && self.ailment_of(uuid) == Some(Ailment::NeedsReset) => {
                    self.set(unit.clone(), None, records);
                    None
                }
                _ => None,
            };
            self.treated.insert(*id, failure);
        }
        for gpu in self
            .node
            .gpus
            .iter_mut()
            .filter(|gpu| chores.enable_mig.contains(&gpu.uuid) && is_idle(&gpu.uuid))
        {
            gpu.mig.get_or_insert_with(partitioned);
        }
    }
}
