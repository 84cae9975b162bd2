//! What this machine can enforce, found by trying.

use std::path::PathBuf;

use super::Settings;
use super::jobs::cores::Topology;
use crate::shim::account::Account;
use crate::shim::cgroup::{Cgroup, Control, scope};
use crate::shim::container::Runtime;
use crate::shim::fork::server::ForkServer;

/// Threads count too, and a large training job has thousands.
const MAX_PROCESSES: u64 = 16_384;

pub struct Machine {
    pub account: Account,
    pub cgroup: Cgroup,
    /// Why jobs are not in systemd's scope, on a machine where they should be.
    pub scope_failure: Option<String>,
    pub(super) topology: Topology,
    pub runtime: Option<(Runtime, PathBuf)>,
    pub max_processes: u64,
    /// For all the jobs of one account: half of what the kernel has, or what one job may have if that is more.
    pub account_processes: u64,
}

/// The most processes and threads that the kernel allows.
fn kernel_processes() -> u64 {
    use procfs::sys::kernel::{pid_max, threads_max};
    let limits =
        [pid_max().ok().and_then(|most| u64::try_from(most).ok()), threads_max().ok().map(u64::from)];
    limits.into_iter().flatten().min().unwrap_or(u64::MAX)
}

impl Machine {
    pub fn examine(settings: &Settings) -> Machine {
        let runtimes = settings
            .runtime
            .map_or(vec![Runtime::Docker, Runtime::Podman, Runtime::Apptainer], |only| vec![only]);
        // A quarter, so that a fork bomb leaves most to others.
        let max_processes = settings.max_processes.unwrap_or(MAX_PROCESSES.min(kernel_processes() / 4));
        let in_scope = scope::is_needed(settings.cgroups).then(|| ForkServer::get().start_in_scope());
        Machine {
            scope_failure: in_scope.and_then(Result::err).map(|error| error.to_string()),
            topology: Topology::read(),
            account: Account::own(),
            cgroup: Cgroup::parent(settings.cgroups),
            runtime: runtimes
                .into_iter()
                .find_map(|runtime| Some((runtime, crate::process::find_program(runtime.name())?))),
            max_processes,
            account_processes: max_processes.max(kernel_processes() / 2),
        }
    }

    pub fn is_root(&self) -> bool {
        self.account.uid == 0
    }

    /// What is not enforced, each as a phrase.
    pub fn gaps(&self) -> Vec<String> {
        let controls = [
            (Control::Cpu, "--cpus is not enforced"),
            (Control::Memory, "--memory is not enforced"),
            (Control::Pids, "a job's processes are not limited"),
            (Control::Devices, "a job can open GPUs that it has not leased"),
        ];
        let lacking =
            controls.into_iter().filter(|(control, _)| !self.cgroup.has(*control)).map(|(_, gap)| gap.into());
        let shared = format!("runs only {}'s jobs, which can read the agent's files", self.account.name);
        lacking.chain((!self.is_root()).then_some(shared)).chain(self.scope_failure.clone()).collect()
    }
}
