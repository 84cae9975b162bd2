//! The daemon on a node. It offers the node's GPUs, makes what runs there match what the ledger
//! wants, and says what has ended.
//!
//! The decisions are `model::Reconciler`'s, and the jobs' processes are their shims', so an agent can
//! be killed at any point. Heartbeats come from the loop that reconciles: a stuck agent looks dead.
//! Whatever is slow or can hang runs aside, and sends the loop its news.

mod devices;
mod findings;
mod home;
mod jobs;
mod machine;
mod maintenance;
mod news;
pub mod readiness;
mod reconcile;
mod shutdown;
mod state;
mod stored;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use devices::inventory::{Inventory, Supply};
pub use home::IDENTITY;
pub use jobs::variables::for_share;
pub use machine::Machine;
pub use maintenance::checks::{CheckSettings, Phase};
pub use maintenance::diagnostic::DiagnosticSettings;
pub use reconcile::run;

use crate::device::mps;
use crate::model::{Mib, MilliCpus, Span, Text};
use crate::shim::container::Runtime;
use crate::shim::{Variable, cgroup};
use crate::wire::api;

/// Appears in the agent's directory once the cluster has its hardware.
pub const READY_FILE: &str = "ready";
/// For each command to an MPS daemon.
const MPS_DEADLINE: Duration = Duration::from_secs(10);

/// What an admin says about the node.
#[derive(Clone)]
pub struct Settings {
    pub name: String,
    pub address: String,
    pub labels: BTreeMap<String, String>,
    pub supply: Supply,
    pub probe_timeout: Duration,
    pub dev_dir: PathBuf,
    pub cpus: Option<MilliCpus>,
    pub memory: Option<Mib>,
    pub ttl: Span,
    pub allows_root: bool,
    pub cgroups: cgroup::Version,
    pub runtime: Option<Runtime>,
    /// For every container.
    pub mounts: Vec<api::Mount>,
    /// Where attempts get their scratch directories.
    pub scratch_dir: PathBuf,
    pub fstab: PathBuf,
    pub max_processes: Option<u64>,
    /// For one attempt, and for all that are over.
    pub log_size: Mib,
    pub kept_logs_size: Mib,
    pub forgets_gpus: bool,
    /// `None` for the kernel's own, if there are real NVIDIA GPUs.
    pub kernel_log: Option<PathBuf>,
    pub checks: CheckSettings,
    pub diagnostic: DiagnosticSettings,
    /// For a shell.
    pub reset_command: Option<String>,
    pub reboot_command: Option<String>,
    pub boot_file: PathBuf,
    pub mps_program: PathBuf,
    pub mps_dir: Option<PathBuf>,
}

impl Settings {
    /// Its directory does not depend on the agent's, so that daemons are found even if that is deleted.
    pub fn mps_control(&self, cluster: &str) -> mps::Control {
        let usual = || {
            let parent = if nix::unistd::Uid::effective().is_root() { "/run" } else { "/tmp" };
            format!("{parent}/gpulease-mps-{}", tag(&format!("{cluster}/{}", self.name))).into()
        };
        let dir = self.mps_dir.clone().unwrap_or_else(usual);
        let control = mps::Control { program: self.mps_program.clone(), dir, deadline: MPS_DEADLINE };
        // A shim has none of the agent's variables to find it by.
        mps::Control { program: control.locate().unwrap_or(control.program), ..control }
    }
}

/// Why an agent stops.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Cluster(#[from] crate::client::Error),
}

/// A short, stable name for text of any length.
fn tag(text: &str) -> String {
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, text.as_bytes()).as_ref()[..10])
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

fn named(pairs: impl IntoIterator<Item = (&'static str, String)>) -> Vec<Variable> {
    pairs.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

fn devices_of(launch: &api::Launch) -> &[api::Device] {
    launch.slice.as_ref().map_or(&[], |slice| &slice.devices)
}

/// Whether only the agent keeps it to its part of the GPU's memory.
fn is_share(leased: &api::Device) -> bool {
    leased.fraction < 1.0 && leased.mig.is_none()
}

/// Of two MIG instances, each as its start and size.
fn overlap(one: (u32, u32), other: (u32, u32)) -> bool {
    one.0 < other.0 + other.1 && other.0 < one.0 + one.1
}

fn symptom(gpu: Option<&str>, kind: api::symptom::Kind, detail: &str) -> api::Symptom {
    api::Symptom { gpu: gpu.map(Into::into), kind: kind.into(), detail: Text::clip(detail).to_string() }
}
