//! Divides what was measured of the GPUs among the jobs, and those who are no job.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nix::unistd::Pid;

use crate::agent::{devices_of, is_share};
use crate::device::mps::Control;
use crate::device::{Device, Found, MemoryKind, Process};
use crate::model::{FencingToken, Mib};
use crate::process::tree;
use crate::shim::Footprint;
use crate::wire::api::{self, Usage};

/// The driver itself uses up to this much, which no process is listed for.
const OVERHEAD_MIB: u64 = 256;
/// In the flags of `/proc/PID/stat`. Such a process is no longer listed in its cgroup.
const EXITING: u32 = 0x4;

/// An attempt that may have processes.
#[derive(Clone, Default)]
pub struct Tenant {
    /// Without its program. `None` for one that an older agent started, until the ledger has said.
    pub launch: Option<Arc<api::Launch>>,
    pub footprint: Option<Arc<Footprint>>,
}

pub type Tenants = BTreeMap<FencingToken, Tenant>;

#[derive(Default)]
pub struct Uses {
    /// Empty while it is not known which GPUs some job has.
    pub gpus: BTreeMap<String, Outside>,
    pub attempts: BTreeMap<FencingToken, Use>,
}

/// What is no job's on one GPU.
#[derive(Default)]
pub struct Outside {
    /// Of processes that are alive and no job's.
    pub sure_mib: u64,
    /// What else is in use: by processes that are hidden or have just ended, whoever's they are.
    /// `None` if that was not measured.
    pub unsure_mib: Option<u64>,
    /// The UUIDs of the MIG instances that have processes of these two kinds.
    pub sure_instances: BTreeSet<String>,
    pub unsure_instances: BTreeSet<String>,
}

#[derive(Default)]
pub struct Use {
    pub usage: Usage,
    /// The utilization of its busiest GPU is at most this.
    pub peak: Option<f64>,
    /// How it is over its lease.
    pub excess: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Job(FencingToken),
    Mps,
    Outsider,
    Unknown,
}

/// A GPU, and the owner of each of its processes.
struct Divided<'a> {
    gpu: &'a Device,
    owners: Vec<Owner>,
}

/// Whether no attempt can be using the GPU. The ledger knows nothing of one that it has given up and that has yet to die.
pub fn is_idle(tenants: &Tenants, uuid: &str) -> bool {
    tenants.values().all(|tenant| tenant.launch.is_some() && tenant.on(uuid).is_none())
}

impl Tenant {
    pub fn devices(&self) -> &[api::Device] {
        self.launch.as_deref().map_or(&[], devices_of)
    }

    pub fn on(&self, uuid: &str) -> Option<&api::Device> {
        self.devices().iter().find(|device| device.uuid == uuid)
    }
}

fn known_mib<'a>(processes: impl Iterator<Item = &'a Process>) -> u64 {
    processes.filter_map(|process| process.used_mib).sum()
}

impl<'a> Divided<'a> {
    fn new(gpu: &'a Device, tenants: &Tenants, is_mps: &impl Fn(u32) -> bool) -> Divided<'a> {
        let here =
            tenants.iter().filter(|(_, tenant)| !gpu.processes.is_empty() && tenant.on(&gpu.uuid).is_some());
        let jobs: Vec<_> =
            here.filter_map(|(&token, it)| Some((token, it.footprint.as_ref()?.members()))).collect();
        let owner = |process: &Process| {
            let pid = Pid::from_raw(process.pid as i32);
            let sure = jobs.iter().find(|(_, members)| members.has(pid));
            match sure.or_else(|| jobs.iter().find(|(_, members)| members.seems_to_have(pid))) {
                Some(&(token, _)) => Owner::Job(token),
                None if is_mps(process.pid) => Owner::Mps,
                // Asked last: a job's process that ended since the look is in no cgroup any more.
                None if tree::has_flag(pid, EXITING) == Some(false) => Owner::Outsider,
                None => Owner::Unknown,
            }
        };
        Divided { gpu, owners: gpu.processes.iter().map(owner).collect() }
    }

    fn of(&self, owner: Owner) -> impl Iterator<Item = &Process> {
        self.gpu.processes.iter().zip(&self.owners).filter(move |(_, it)| **it == owner).map(|(it, _)| it)
    }

    /// `None` where the kernel manages the memory: its figure includes caches, which it frees on demand.
    fn unlisted_mib(&self) -> Option<u64> {
        let used_mib = self.gpu.used_mib.filter(|_| self.gpu.memory_kind == MemoryKind::Separate)?;
        let unlisted = used_mib.saturating_sub(known_mib(self.gpu.processes.iter()));
        Some(if unlisted > OVERHEAD_MIB { unlisted } else { 0 })
    }

    fn outside(&self) -> Outside {
        let instances = |owner| {
            let used = self.gpu.mig.iter().filter(|it| self.of(owner).any(|process| it.may_hold(process)));
            used.map(|instance| instance.uuid.clone()).collect()
        };
        // Where the GPU has no usable figure of its own, its processes still have theirs.
        let unlisted = self.unlisted_mib().or(self.gpu.lists_processes.then_some(0));
        Outside {
            sure_mib: known_mib(self.of(Owner::Outsider)),
            unsure_mib: unlisted.map(|mib| mib + known_mib(self.of(Owner::Unknown))),
            sure_instances: instances(Owner::Outsider),
            unsure_instances: instances(Owner::Unknown),
        }
    }

    /// A job has all that is measured of a GPU that it holds whole, and otherwise its own processes' part.
    fn part(&self, token: FencingToken, leased: &api::Device) -> Use {
        let gpu = self.gpu;
        if !is_share(leased) && leased.mig.is_none() {
            let usage = Usage { utilization: gpu.utilization, used_mib: gpu.used_mib };
            return Use { usage, peak: gpu.utilization, excess: None };
        }
        let own: Vec<_> = self.of(Owner::Job(token)).collect();
        // Memory that nobody accounts for may be this job's, as when the agent is in a container.
        let is_seen = !own.is_empty() || self.outside().unsure_mib == Some(0);
        let utilization =
            own.iter().map(|it| it.utilization).try_fold(0.0, |sum, part| Some(f64::min(sum + part?, 1.0)));
        let usage = Usage {
            // The driver puts its clients' work down to the MPS server.
            utilization: utilization.filter(|_| is_seen && !leased.mps),
            used_mib: own.iter().map(|it| it.used_mib).sum::<Option<u64>>().filter(|_| is_seen),
        };
        let used = known_mib(own.iter().copied());
        let excess = (is_share(leased) && used > leased.memory_mib).then(|| {
            let processes =
                if own.len() == 1 { "1 process".into() } else { format!("{} processes", own.len()) };
            let (used, leased) = (Mib(used), Mib(leased.memory_mib));
            format!("used {used} of GPU {} in {processes}, and had leased {leased}", gpu.index)
        });
        Use { usage, peak: usage.utilization.or(gpu.utilization), excess }
    }
}

fn sum(parts: Vec<Use>) -> Use {
    let utilization = parts.iter().map(|it| it.usage.utilization).sum::<Option<f64>>();
    Use {
        usage: Usage {
            utilization: utilization.map(|sum| sum / parts.len() as f64),
            used_mib: parts.iter().map(|it| it.usage.used_mib).sum(),
        },
        peak: parts.iter().try_fold(0.0, |peak, it| Some(f64::max(peak, it.peak?))),
        excess: parts.into_iter().find_map(|it| it.excess),
    }
}

/// Reads `/proc`, which can hang on a process that is stuck in the driver.
pub fn divide(found: &Found, tenants: &Tenants, mps: &Control) -> Uses {
    let daemons = LazyCell::new(|| mps.daemons());
    let is_mps = |pid| daemons.iter().any(|daemon| daemon.owns(pid));
    let gpus = found.gpus.iter().filter(|gpu| !gpu.is_withheld && !gpu.is_lost);
    let gpus: BTreeMap<_, _> = gpus.map(|gpu| (&gpu.uuid, Divided::new(gpu, tenants, &is_mps))).collect();
    let of_tenant = |(&token, tenant): (&FencingToken, &Tenant)| {
        let part = |leased: &api::Device| Some(gpus.get(&leased.uuid)?.part(token, leased));
        (token, sum(tenant.devices().iter().map(|leased| part(leased).unwrap_or_default()).collect()))
    };
    let started = tenants.iter().filter(|(_, it)| !it.devices().is_empty() && it.footprint.is_some());
    let are_all_known = tenants.values().all(|tenant| tenant.launch.is_some());
    Uses {
        gpus: gpus.iter().filter(|_| are_all_known).map(|(&uuid, it)| (uuid.clone(), it.outside())).collect(),
        attempts: started.map(of_tenant).collect(),
    }
}

/// For telemetry.
pub fn measurements(node: String, found: &Found, uses: &Uses) -> api::MeasureRequest {
    let gpus = found.gpus.iter().filter(|gpu| !gpu.is_withheld);
    api::MeasureRequest {
        node,
        gpus: gpus
            .map(|gpu| (gpu.uuid.clone(), Usage { utilization: gpu.utilization, used_mib: gpu.used_mib }))
            .collect(),
        attempts: uses.attempts.iter().map(|(&token, it)| (token, it.usage)).collect(),
        pulling: Vec::new(),
    }
}
