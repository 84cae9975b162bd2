//! Which GPUs this agent offers.
//!
//! It offers one only while it holds a name for it in the kernel's table of abstract sockets, which
//! needs no file and is freed when the agent dies. Shims hold names for the GPUs that their jobs
//! use, so a GPU stays taken while a dead agent's job runs on it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};

use super::memory;
use super::occupancy::Occupancy;
use crate::agent::{Machine, Settings, tag};
use crate::device::{Device, Fabric, Found, MemoryKind, MigInstance, MigProfile, Sources, Vendor, imex, mps};
use crate::input::{SIMULATED_CPU_MILLI, SIMULATED_MEMORY_MIB};
use crate::model::{FencingToken, Mib, limits};
use crate::wire::api;

const NVIDIA_MAJOR: u32 = 195;
const DRM_MAJOR: u32 = 226;
const USUAL_MIG_SLICES: u32 = 8;

#[derive(Clone)]
pub enum Supply {
    Probed(Sources),
    /// From a spec such as `8xH100`.
    StandIns(Found),
}

impl Supply {
    pub fn stand_ins(node: &api::Node) -> Supply {
        let device = |gpu: &api::Gpu| Device {
            uuid: gpu.uuid.clone(),
            index: gpu.index,
            model: gpu.model.clone(),
            minor: Some(gpu.index),
            total_mib: Some(gpu.memory_mib),
            capability: gpu.capability.clone(),
            ..Device::default()
        };
        Supply::StandIns(Found {
            source: "simulated".into(),
            gpus: node.gpus.iter().map(device).collect(),
            ..Found::default()
        })
    }

    pub fn is_simulated(&self) -> bool {
        !matches!(self, Supply::Probed(Sources { report: None, .. }))
    }
}

pub struct Inventory {
    /// `None` until a search has succeeded.
    pub found: Option<Found>,
    /// Why the last search did not.
    pub failure: Option<String>,
    offered: BTreeMap<String, UnixDatagram>,
    /// Stand-ins are taken only within their cluster, and real GPUs for all.
    scope: String,
    agent: u64,
    /// The admin's `--memory`.
    memory: Option<Mib>,
}

fn numbers_of(path: &Path) -> Option<(u32, u32)> {
    let device = fs::metadata(path).ok().filter(|file| file.file_type().is_char_device())?.rdev();
    Some((major(device) as u32, minor(device) as u32))
}

/// The major number of the files in `/dev/nvidia-caps`, which differs between machines.
fn caps_major() -> Option<u32> {
    let drivers = fs::read_to_string("/proc/devices").ok()?;
    drivers.lines().find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok())
}

/// The device numbers of every MIG instance of `gpu` except `own`, including those that are made later.
pub fn denied_instances(dev_dir: &Path, gpu: &Device, own: &MigInstance) -> Vec<(u32, u32)> {
    if own.caps.is_empty() {
        return Vec::new();
    }
    let major = caps_major();
    // A file is made only when it is first needed.
    let numbers = |&minor: &u32| {
        numbers_of(&dev_dir.join(format!("nvidia-caps/nvidia-cap{minor}")))
            .or(major.map(|major| (major, minor)))
    };
    gpu.mig_caps.iter().filter(|minor| !own.caps.contains(minor)).filter_map(numbers).collect()
}

fn describe_mig(gpu: &Device, occupancy: &Occupancy) -> api::Mig {
    let profile = |it: &MigProfile| {
        let MigProfile { name, memory_mib, size, starts } = it.clone();
        api::MigProfile { name, memory_mib, size, starts }
    };
    let instance = |it: &MigInstance| api::MigInstance {
        profile: it.profile.clone(),
        memory_mib: it.memory_mib,
        start: it.start,
        size: it.size,
        uuid: Some(it.uuid.clone()),
        busy: occupancy.is_busy(&gpu.uuid, &it.uuid),
        lease: None,
    };
    api::Mig {
        slices: gpu.mig_slices.unwrap_or(USUAL_MIG_SLICES),
        profiles: gpu.mig_profiles.iter().map(profile).collect(),
        instances: gpu.mig.iter().map(instance).collect(),
    }
}

fn nvidia_files(dir: &Path) -> BTreeMap<PathBuf, (u32, u32)> {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|rest| rest.parse::<u32>().is_ok());
    let items = fs::read_dir(dir).into_iter().flatten().flatten();
    items
        .filter(|item| item.file_name().to_str().is_some_and(is_gpu))
        .filter_map(|item| Some((item.path(), numbers_of(&item.path())?)))
        .collect()
}

impl Inventory {
    pub fn new(settings: &Settings, cluster: &str, agent: u64) -> Inventory {
        let scope = if settings.supply.is_simulated() { cluster.into() } else { String::new() };
        Inventory {
            found: None,
            failure: None,
            offered: BTreeMap::new(),
            scope,
            agent,
            memory: settings.memory,
        }
    }

    pub fn has_looked(&self) -> bool {
        self.found.is_some() || self.failure.is_some()
    }

    /// `None` unless the last search succeeded.
    pub fn current(&self) -> Option<&Found> {
        self.found.as_ref().filter(|_| self.failure.is_none())
    }

    pub fn gpus(&self) -> impl Iterator<Item = &Device> {
        self.found.iter().flat_map(|found| &found.gpus)
    }

    pub fn offered_gpus(&self) -> impl Iterator<Item = &Device> {
        self.gpus().filter(|gpu| self.offered.contains_key(&gpu.uuid))
    }

    pub fn offered(&self, uuid: &str) -> Option<&Device> {
        self.gpus().find(|gpu| gpu.uuid == uuid && self.offered.contains_key(uuid))
    }

    fn can_act(&self, machine: &Machine) -> bool {
        machine.is_root() && self.found.as_ref().is_some_and(|found| found.can_act)
    }

    pub fn can_partition(&self, settings: &Settings, machine: &Machine) -> bool {
        matches!(settings.supply, Supply::StandIns(_)) || self.can_act(machine)
    }

    fn name(&self, uuid: &str) -> String {
        format!("gpulease/{}", tag(&format!("{}/{uuid}", self.scope)))
    }

    /// For a shim to hold.
    pub fn mark(&self, uuid: &str, token: FencingToken) -> String {
        format!("{}/{:x}/{token}", self.name(uuid), self.agent)
    }

    fn take(&self, uuid: &str) -> Option<UnixDatagram> {
        let name = self.name(uuid);
        let held = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).ok()?).ok()?;
        let (sockets, in_use, own) =
            (fs::read("/proc/net/unix").ok()?, format!("@{name}/"), format!("{:x}/", self.agent));
        let is_foreign =
            |line: &str| line.split_once(&in_use).is_some_and(|(_, rest)| !rest.starts_with(&own));
        (!String::from_utf8_lossy(&sockets).lines().any(is_foreign)).then_some(held)
    }

    /// Takes in the result of a search. One that failed changes nothing.
    pub fn update(&mut self, result: Result<Found, String>) {
        self.failure = result.as_ref().err().cloned();
        let Ok(mut found) = result else { return };
        memory::size_gpus_that_share(&mut found, self.memory);
        let wanted = found.gpus.iter().filter(|gpu| !gpu.is_withheld).take(limits::GPUS_PER_NODE as usize);
        let mut before = std::mem::take(&mut self.offered);
        let hold = |gpu: &Device| {
            Some((gpu.uuid.clone(), before.remove(&gpu.uuid).or_else(|| self.take(&gpu.uuid))?))
        };
        self.offered = wanted.filter_map(hold).collect();
        self.found = Some(found);
    }

    /// The device numbers that a job with `leased` must not open.
    pub fn denied(&self, settings: &Settings, leased: &[&Device]) -> Vec<(u32, u32)> {
        let listed = nvidia_files(&settings.dev_dir);
        let numbers = |gpu: &Device| {
            let usual = (if gpu.vendor == Vendor::Amd { DRM_MAJOR } else { NVIDIA_MAJOR }, gpu.minor?);
            let file = gpu.file(&settings.dev_dir)?;
            let found =
                if gpu.vendor == Vendor::Amd { numbers_of(&file) } else { listed.get(&file).copied() };
            Some(found.unwrap_or(usual))
        };
        let mut denied: BTreeSet<_> = self.gpus().filter_map(numbers).collect();
        // Otherwise any of these files may be its own.
        if leased.iter().all(|gpu| gpu.minor.is_some()) {
            denied.extend(listed.values());
        }
        for own in leased.iter().filter_map(|gpu| numbers(gpu)) {
            denied.remove(&own);
        }
        // A stand-in gives no right to a real GPU that happens to have its number.
        if settings.supply.is_simulated() {
            let real_dir = Path::new("/dev");
            denied
                .extend(if settings.dev_dir == real_dir { listed } else { nvidia_files(real_dir) }.values());
        }
        denied.into_iter().collect()
    }

    fn gaps(&self, settings: &Settings) -> Vec<String> {
        let indexes = |is_meant: &dyn Fn(&Device) -> bool| {
            self.gpus()
                .filter(|gpu| !gpu.is_withheld && is_meant(gpu))
                .map(|gpu| gpu.index.to_string())
                .collect::<Vec<_>>()
                .join(",")
        };
        let of_gpus = [
            (
                indexes(&|gpu| self.offered(&gpu.uuid).is_none()),
                "is not offered: another agent on this host has it",
            ),
            (
                indexes(&|gpu| gpu.minor.is_none() && !gpu.is_lost),
                "has no known device file, so any job can open it",
            ),
            (
                indexes(&|gpu| gpu.minor.is_none() && gpu.total_mib.is_none() && !gpu.is_lost),
                "has no known size; give memory_mib in the script",
            ),
            (
                indexes(&|gpu| gpu.memory_kind == MemoryKind::Shared && gpu.usable_mib().is_none()),
                "shares the machine's memory, of which --memory leaves it none; give less",
            ),
        ];
        let of_gpus = of_gpus
            .into_iter()
            .filter(|(list, _)| !list.is_empty())
            .map(|(list, gap)| format!("GPU {list} {gap}"));
        let notes =
            self.found.iter().filter(|found| !found.gpus.is_empty()).flat_map(|found| &found.notes).take(4);
        let needs_imex = self.gpus().any(|gpu| gpu.health.fabric == Some(Fabric::MultiNode));
        let of_imex =
            (needs_imex && !settings.supply.is_simulated()).then(|| imex::problem(&settings.dev_dir));
        of_gpus.chain(of_imex.flatten()).chain(notes.chain(&self.failure).cloned()).collect()
    }

    fn describe_gpu(&self, gpu: &Device, occupancy: &Occupancy) -> api::Gpu {
        let sibling = || self.gpus().filter(|other| other.model == gpu.model).find_map(Device::usable_mib);
        // With MIG on, the size of the whole GPU takes privileges to read.
        let of_instances =
            Some(gpu.mig.iter().map(|instance| instance.memory_mib).sum()).filter(|&mib| mib > 0);
        let memory = gpu.usable_mib().or_else(sibling).or(of_instances);
        api::Gpu {
            uuid: gpu.uuid.clone(),
            index: gpu.index,
            model: gpu.model.clone(),
            memory_mib: memory.unwrap_or(1),
            capability: gpu.capability.clone(),
            minor: gpu.minor,
            bus: gpu.bus.clone(),
            numa_node: gpu.numa_node,
            links: gpu
                .links
                .iter()
                .map(|(index, kind)| api::Link { index: *index, kind: kind.clone() })
                .collect(),
            fault: gpu.why_lost().or(gpu.why_not_ready().map(Into::into)),
            mig: (gpu.mig_mode == Some(true)).then(|| describe_mig(gpu, occupancy)),
            ..api::Gpu::default()
        }
    }

    /// The node as the ledger is to know it.
    pub fn describe(
        &self,
        settings: &Settings,
        machine: &Machine,
        mps: &mps::Control,
        occupancy: &Occupancy,
    ) -> Option<api::Node> {
        let found = self.found.as_ref()?;
        let count = found.gpus.len().max(1) as u64;
        let simulated = settings.supply.is_simulated();
        let (cpu_milli, memory_mib) = match simulated {
            true => (count * SIMULATED_CPU_MILLI, count * SIMULATED_MEMORY_MIB),
            false => (
                std::thread::available_parallelism().map_or(1, |it| it.get() as u64) * 1_000,
                memory::for_processes_mib(found, self.memory),
            ),
        };
        Some(api::Node {
            name: settings.name.clone(),
            cpu_milli: settings.cpus.map_or(cpu_milli, |cpus| cpus.0),
            memory_mib: settings.memory.map_or(memory_mib, |memory| memory.0),
            gpus: self.offered_gpus().map(|gpu| self.describe_gpu(gpu, occupancy)).collect(),
            simulated,
            labels: settings.labels.clone(),
            host: Some(api::Host {
                address: settings.address.clone(),
                only_account: (!machine.is_root()).then(|| machine.account.name.clone()),
                gaps: [machine.gaps(), self.gaps(settings)].concat(),
                can_mps: simulated || (self.can_act(machine) && mps.locate().is_some()),
                can_partition: self.can_partition(settings, machine),
                can_reboot: simulated || settings.reboot_command.is_some(),
                can_diagnose: false,
                machine: Some(crate::config::machine::this_machine(&settings.boot_file)),
            }),
            ..api::Node::default()
        })
    }
}
