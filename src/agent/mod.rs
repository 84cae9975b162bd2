//! The daemon on a node. It offers the node's GPUs, makes what runs there match what the ledger
//! wants, and says what has ended.
//!
//! The decisions are `model::Steward`'s, and the jobs' processes are their shims', so an agent can
//! be killed at any point. Heartbeats come from the loop that reconciles: a stuck agent looks dead.

mod attempt;
mod errands;
mod home;
mod inventory;
mod machine;
mod plan;
mod reconcile;
mod state;
mod usage;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use inventory::{Inventory, Supply};
pub use machine::Machine;
pub use reconcile::run;

use crate::model::{Mib, MilliCpus, Span};
use crate::shim::cgroup;
use crate::shim::container::Runtime;

/// Appears in the agent's directory once the cluster has its hardware.
pub const READY_FILE: &str = "ready";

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
    pub max_processes: Option<u64>,
    /// For one attempt, and for all that are over.
    pub log_size: Mib,
    pub kept_logs_size: Mib,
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
