//! The supervisor of one attempt on one node. It owns the job's processes, cgroup, output and
//! deadlines, and outlives its agent.
//!
//! It runs in the attempt's directory. It is given a listening socket, on which it takes orders as
//! lines of JSON, and the attempt's record, already locked: the lock, and not a pid,
//! shows that it is alive. A newer agent must be able to talk to an older shim, so orders and
//! records are only ever added to.
//!
//! It uses threads and no runtime, to stay small. A [short job](short_job) needs no thread, and its shim then goes back
//! to the [`fork_server`] for another attempt. So whatever belongs to one attempt must be dropped with it.

pub mod account;
pub mod cgroup;
pub mod container;
pub mod enter;
mod evidence;
pub mod fork;
mod leftovers;
mod life;
pub mod log;
pub mod members;
pub mod meter;
pub mod mps;
mod orders;
pub mod output_file;
pub mod pinning;
mod process;
pub mod progress;
pub mod record;
pub mod scratch;
mod short_job;
mod signals;
pub mod snapshot;
mod start;
pub mod steps;
pub mod streams;
mod watch;

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

pub use watch::warning;

use crate::device::mps::Daemon;
use crate::model::Span;
use crate::process::tree;

pub const SOCKET: &str = "socket";
/// In [`Footprint::files`]. The job adds a byte to it for each checkpoint.
pub const CHECKPOINT_FILE: &str = "checkpoints";
const NOTICE_FILE: &str = "notice";
/// In [`Footprint::files`], until the container has been made.
const PULLING_FILE: &str = "pulling";
/// The most grace after [`Desire::stop`]: meanwhile the job takes what is its neighbours'.
pub const STOP_GRACE: Span = Span::secs(5);
/// A flood of output is slowed to this, so that it takes neither a core nor the disk.
pub const OUTPUT_BYTES_PER_SECOND: u64 = 32 << 20;

/// A variable's name and value.
pub type Variable = (String, String);
/// Rows and columns.
pub type Size = (u16, u16);

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The first order is this one or the next.
    Start(Box<Plan>),
    /// Removes what a shim that was killed has left.
    Sweep,
    /// The shim of a watched attempt sends each [`progress::Update`] to the connection that has last brought one.
    Desire(Desire),
    /// These get a [`Reply`]. `process` is zero for the job's own command.
    Errand { process: u64, errand: Errand },
    /// The connection is from then on that stream's. See [`streams`].
    Stream(streams::Target),
}

/// Only ever moves on, so it is harmless to repeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Desire {
    pub notice: bool,
    pub kill: bool,
    /// Why it is to be killed, if it has not been given up.
    #[serde(default)]
    pub is_cancelled: bool,
    /// When to kill it, or with [`Plan::freezes`] to freeze it, in microseconds since the machine started.
    pub fence: Option<u64>,
    /// The agent itself stops it, and this is then its ending, whatever its code.
    #[serde(default)]
    pub stop: Option<record::Ending>,
    /// Its part of the rate at which its account may write output on this node. This one can also fall.
    #[serde(default)]
    pub output_bytes_per_second: Option<u64>,
    /// The machine is shutting down. That is a notice too, after which the job is requeued.
    #[serde(default)]
    pub is_shutting_down: bool,
    /// The warning of its time limit is due.
    #[serde(default)]
    pub is_warned: bool,
    /// Its notice is for its time limit.
    #[serde(default)]
    pub is_timed_out: bool,
    /// Its notice is for a hang, whose evidence is gathered first.
    #[serde(default)]
    pub is_hung: bool,
    /// The node was only held for steps, and the job's command has ended on another.
    #[serde(default)]
    pub is_released: bool,
    /// In place of [`Plan::client_config`], once the coordinators, their CA or the agent's token may have changed.
    #[serde(default)]
    pub client_config: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Waits until the log has grown past `offset`, or never will.
    Await {
        offset: u64,
        wait_ms: u64,
        acknowledge: bool,
    },
    Write {
        offset: u64,
        #[serde(with = "hex")]
        data: Vec<u8>,
        is_last: bool,
    },
    Signal {
        number: i32,
        key: u64,
    },
    Resize(Size),
    Exec {
        command: Vec<String>,
        terminal: Option<Size>,
    },
    /// A `StepErrand` of the API. `process` is the step's key.
    Step(Encoded),
}

/// A message of the API, in protobuf's encoding.
#[derive(Serialize, Deserialize)]
pub struct Encoded(#[serde(with = "hex")] pub Vec<u8>);

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    pub offset: u64,
    pub is_over: bool,
    pub code: Option<u8>,
    pub problem: Option<String>,
    /// A `StepResult`.
    #[serde(default)]
    pub step: Option<Encoded>,
}

/// All that a shim needs.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub run_as: String,
    /// Why it may not run as root.
    pub no_root: Option<String>,
    pub command: Vec<String>,
    /// Empty if it has none.
    #[serde(with = "hex")]
    pub script: Vec<u8>,
    pub directory: Option<PathBuf>,
    pub output: Option<PathBuf>,
    pub redirections: output_file::Redirections,
    pub warning: Option<warning::Warning>,
    pub snapshot: Option<snapshot::Snapshot>,
    pub umask: Option<u32>,
    /// Of two with one name, the later counts.
    pub variables: Vec<Variable>,
    pub node_variables: NodeVariables,
    pub size: steps::JobSize,
    /// The text of the config that has the job's own credentials.
    pub client_config: String,
    pub has_slurm_commands: bool,
    /// The command runs on another node. Here a placeholder waits in its stead.
    pub is_held_only: bool,
    pub signal: i32,
    pub grace_ms: u64,
    pub has_input: bool,
    pub terminal: Option<Size>,
    pub is_attached: bool,
    pub log_bytes: u64,
    pub limits: cgroup::Limits,
    pub process_limits: enter::ProcessLimits,
    /// `None` if it may use every core.
    pub pinning: Option<pinning::Pinning>,
    pub footprint: Footprint,
    /// Names to hold, which tell other agents on the host that the GPUs are in use.
    pub marks: Vec<String>,
    /// At its fence it is frozen and not killed, and it thaws when the fence moves on.
    pub freezes: bool,
    /// For all the processes of its account on this machine.
    pub account_processes: u64,
    /// A `Monitoring` of the API, if its progress is to be followed.
    pub monitoring: Option<Encoded>,
    pub desire: Desire,
}

/// Those among [`Plan::variables`] that the agent has set. A step's tasks get their own node's, and not their caller's.
#[derive(Serialize, Deserialize)]
pub struct NodeVariables {
    /// The job's own win over these.
    pub defaults: Vec<Variable>,
    pub fixed: Vec<Variable>,
}

/// What an attempt has outside its directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Footprint {
    pub cgroup: cgroup::Cgroup,
    /// The directory of the files that the job itself sees.
    pub files: PathBuf,
    pub container: Option<container::Container>,
    /// The daemon whose clients its processes are.
    #[serde(default)]
    pub mps: Option<Daemon>,
    #[serde(default)]
    pub scratch: Option<scratch::Scratch>,
    #[serde(default)]
    pub core_charge: pinning::CoreCharge,
}

impl Footprint {
    pub fn is_pulling(&self) -> bool {
        self.container.is_some() && self.files.join(PULLING_FILE).exists()
    }

    pub fn checkpoints(&self) -> u64 {
        self.files.join(CHECKPOINT_FILE).symlink_metadata().map_or(0, |file| file.len())
    }

    /// Asked by the shim: all that are below it, or in the job's cgroup.
    fn processes(&self, tree: &tree::Tree) -> std::collections::BTreeSet<nix::unistd::Pid> {
        tree.below(nix::unistd::Pid::this()).into_iter().chain(self.cgroup.pids()).collect()
    }

    /// The same, with those of a Docker or Podman container.
    fn all_processes(&self, tree: &tree::Tree) -> std::collections::BTreeSet<nix::unistd::Pid> {
        self.processes(tree).into_iter().chain(self.in_container(tree)).collect()
    }

    fn is_apart(&self) -> bool {
        self.container.as_ref().is_some_and(container::Container::is_apart)
    }

    fn marks(&self, pid: nix::unistd::Pid) -> bool {
        tree::has_variable(pid, &self.mark())
    }

    /// Every process of the job has this in its environment, unless it has cleared that.
    fn mark(&self) -> Variable {
        ("GPULEASE_NOTICE_FILE".into(), self.files.join(NOTICE_FILE).to_string_lossy().into())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}
