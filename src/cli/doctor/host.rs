//! The faults of a host that would break or slow its jobs, each with its remedy.

use std::path::Path;

use nix::sys::resource::RLIM_INFINITY;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use serde::Serialize;

use crate::agent::{Machine, Settings, readiness};
use crate::device::{Found, Vendor};
use crate::model::Mib;
use crate::process::{find_program, systemd};
use crate::shim::container::Runtime;
use crate::shim::fork::server::allow_locked_memory;
use crate::shim::scratch::Scratch;

#[derive(Serialize)]
pub struct HostFault {
    pub check: &'static str,
    pub fault: String,
    pub remedy: String,
}

struct Host<'a> {
    settings: &'a Settings,
    machine: &'a Machine,
    found: &'a Found,
}

fn fault(check: &'static str, fault: impl Into<String>, remedy: impl Into<String>) -> HostFault {
    HostFault { check, fault: fault.into(), remedy: remedy.into() }
}

pub fn faults(settings: &Settings, machine: &Machine, found: &Found) -> Vec<HostFault> {
    let host = Host { settings, machine, found };
    let checks = [
        Host::scope,
        Host::cpusets,
        Host::boot,
        Host::shared_memory,
        Host::locked_memory,
        Host::scratch,
        Host::container_toolkit,
        Host::rootless_podman,
    ];
    checks.into_iter().filter_map(|check| check(&host)).collect()
}

impl Host<'_> {
    fn scope(&self) -> Option<HostFault> {
        let remedy = "until that works, jobs' cgroups are outside systemd's care; `systemd-run --scope true` must succeed as root";
        self.machine.scope_failure.as_ref().map(|failure| fault("scope", failure, remedy))
    }

    fn cpusets(&self) -> Option<HostFault> {
        let remedy = match self.machine.cgroup.version()? {
            "v1" => "boot with systemd.unified_cgroup_hierarchy=1",
            _ => "run the agent as root, under systemd 244 or later",
        };
        (!self.machine.cgroup.has_cpusets())
            .then(|| fault("cpusets", "a job starts on its own cores, but could move to others", remedy))
    }

    fn boot(&self) -> Option<HostFault> {
        readiness::obstacle(self.settings).map(|obstacle| {
            fault("boot", obstacle, "an agent that starts now takes no job until that is done")
        })
    }

    fn shared_memory(&self) -> Option<HostFault> {
        (systemd::is_running() && systemd::removes_ipc()).then(|| {
            fault(
                "shared_memory",
                "logind deletes the shared memory of a user's jobs when that user logs out",
                "set RemoveIPC=no in /etc/systemd/logind.conf, and run `systemctl kill --signal=HUP systemd-logind`",
            )
        })
    }

    fn locked_memory(&self) -> Option<HostFault> {
        let limit = allow_locked_memory();
        (limit != RLIM_INFINITY && self.settings.dev_dir.join("infiniband").exists()).then(|| {
            fault(
                "locked_memory",
                format!("a job can lock only {} of memory, so NCCL cannot use InfiniBand", Mib(limit >> 20)),
                "run the agent as root, or give it LimitMEMLOCK=infinity",
            )
        })
    }

    fn scratch(&self) -> Option<HostFault> {
        let dir = Some(&self.settings.scratch_dir).filter(|dir| dir.exists())?;
        let scratch = Scratch::within(dir);
        let made = scratch.create(&self.machine.account);
        scratch.remove_if_empty();
        let is_in_memory = statfs(dir).is_ok_and(|disk| disk.filesystem_type() == TMPFS_MAGIC);
        let problem = match made {
            Err(error) => format!("no scratch directory can be made: {error}"),
            Ok(_) if is_in_memory => format!(
                "{} is in memory, so a job's temporary files count against its --memory",
                dir.display()
            ),
            Ok(_) => return None,
        };
        Some(fault("scratch", problem, "give the agent a --scratch-dir on a local disk"))
    }

    fn runtime(&self) -> Option<Runtime> {
        self.machine.runtime.as_ref().map(|(runtime, _)| *runtime)
    }

    fn container_toolkit(&self) -> Option<HostFault> {
        let runtime = self.runtime().filter(|&runtime| runtime != Runtime::Apptainer)?;
        let has_nvidia = !self.settings.supply.is_simulated()
            && self.found.gpus.iter().any(|gpu| gpu.vendor == Vendor::Nvidia);
        (has_nvidia && find_program("nvidia-ctk").is_none()).then(|| {
            let problem =
                format!("{} cannot give a container its GPUs, since there is no nvidia-ctk", runtime.name());
            fault("container_toolkit", problem, "install NVIDIA's Container Toolkit")
        })
    }

    fn rootless_podman(&self) -> Option<HostFault> {
        self.runtime().filter(|&runtime| runtime == Runtime::Podman)?;
        let (problem, remedy) = if find_program("newuidmap").is_none() || !Path::new("/etc/subuid").exists() {
            (
                "Podman cannot run users' containers",
                "install newuidmap, and give each user a range in /etc/subuid and /etc/subgid",
            )
        } else if find_program("crun").is_none() {
            ("without crun, a container loses its user's further groups", "install crun")
        } else {
            return None;
        };
        Some(fault("rootless_podman", problem, remedy))
    }
}
