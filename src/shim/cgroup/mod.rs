//! A job's cgroup: one directory on v2, or one for each controller on v1.

mod device_filter;
mod parent;
pub mod scope;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::pinning::CpuList;
use crate::config::files::at;

/// The CPU quota is for so many microseconds.
const PERIOD: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Version {
    Auto,
    V1,
    V2,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Control {
    Cpu,
    Memory,
    Pids,
    Devices,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    /// Zero is no limit, in both.
    pub cpu_milli: u64,
    pub memory_mib: u64,
    /// On a busy node, jobs get CPU time in proportion to this. Zero leaves the kernel's own weight.
    #[serde(default)]
    pub charged_cpu_milli: u64,
    pub processes: u64,
    /// The major and minor number of each character device that cannot be opened.
    pub denied: Vec<(u32, u32)>,
}

impl Limits {
    /// In the units of v1's `cpu.shares`. Ten CPUs weigh as much as one of the node's own processes,
    /// so that jobs do not starve the agent.
    pub fn cpu_shares(&self) -> Option<u64> {
        (self.charged_cpu_milli > 0).then(|| (self.charged_cpu_milli / 10).clamp(2, 262_144))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cgroup {
    dirs: Vec<Dir>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Dir {
    path: PathBuf,
    is_v2: bool,
    controls: Vec<Control>,
}

/// Lets the children of a v2 cgroup have limits. A controller that the cgroup lacks is found out by trying.
fn enable_controllers(path: &Path) {
    for name in ["+memory", "+cpu", "+cpuset", "+pids"] {
        let _unavailable = fs::write(path.join("cgroup.subtree_control"), name);
    }
}

/// From a file such as `memory.stat`, which has a key and a number on each line.
fn value_in(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

fn pids_in(path: &Path) -> Vec<Pid> {
    let text = fs::read_to_string(path.join("cgroup.procs")).unwrap_or_default();
    // A process in another pid namespace is listed as zero, which to `kill` means our own group.
    text.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0).map(Pid::from_raw).collect()
}

/// `path` and the cgroups that a job has made in it, the deepest first.
fn with_children(path: &Path) -> Vec<PathBuf> {
    let items = fs::read_dir(path).into_iter().flatten().flatten();
    let children = items.filter(|item| item.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|child| with_children(&child.path())).chain([path.into()]).collect()
}

impl Dir {
    fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        self.write_each(file, [value])
    }

    /// The kernel takes one value in each write.
    fn write_each(&self, file: &str, values: impl IntoIterator<Item = impl ToString>) -> io::Result<()> {
        let path = self.path.join(file);
        let mut file = fs::OpenOptions::new().write(true).open(&path).map_err(at(&path))?;
        let write = |text: String| io::Write::write_all(&mut file, text.as_bytes());
        values.into_iter().map(|value| value.to_string()).try_for_each(write).map_err(at(&path))
    }

    fn apply(&self, control: Control, limits: &Limits) -> io::Result<()> {
        let (quota, bytes) = ((limits.cpu_milli * PERIOD / 1_000).max(1_000), limits.memory_mib << 20);
        if let Some(shares) = limits.cpu_shares().filter(|_| control == Control::Cpu) {
            match self.is_v2 {
                true => self.write("cpu.weight", (shares / 10).clamp(1, 10_000))?,
                false => self.write("cpu.shares", shares)?,
            }
        }
        match (control, self.is_v2) {
            (Control::Cpu, _) if limits.cpu_milli == 0 => Ok(()),
            (Control::Cpu, true) => self.write("cpu.max", format!("{quota} {PERIOD}")),
            (Control::Cpu, false) => match self.write("cpu.cfs_quota_us", quota) {
                // The agent's own quota is lower, and holds for the job too.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
                written => written,
            },
            (Control::Memory, _) if bytes == 0 => Ok(()),
            (Control::Memory, is_v2) => {
                self.write(if is_v2 { "memory.max" } else { "memory.limit_in_bytes" }, bytes)?;
                let _no_swap = if is_v2 {
                    self.write("memory.swap.max", 0)
                } else {
                    self.write("memory.memsw.limit_in_bytes", bytes)
                };
                Ok(())
            }
            (Control::Pids, _) => self.write("pids.max", limits.processes),
            (Control::Devices, _) if limits.denied.is_empty() => Ok(()),
            (Control::Devices, true) => device_filter::attach(&self.path, &limits.denied),
            (Control::Devices, false) => {
                let rules = limits.denied.iter().map(|(major, minor)| format!("c {major}:{minor} rwm"));
                self.write_each("devices.deny", rules)
            }
        }
    }
}

impl Cgroup {
    pub fn version(&self) -> Option<&'static str> {
        self.dirs.first().map(|dir| if dir.is_v2 { "v2" } else { "v1" })
    }

    pub fn has(&self, control: Control) -> bool {
        self.dirs.iter().any(|dir| dir.controls.contains(&control))
    }

    /// Only names it. A memory cgroup is costly, and made only for a limit.
    pub fn child(&self, name: &str, limits: &Limits) -> Cgroup {
        let is_needless = |dir: &&Dir| {
            !dir.is_v2 && dir.controls == [Control::Memory] && limits.memory_mib == 0 && self.dirs.len() > 1
        };
        let dirs = self.dirs.iter().filter(|dir| !is_needless(dir));
        Cgroup { dirs: dirs.map(|dir| Dir { path: dir.path.join(name), ..dir.clone() }).collect() }
    }

    pub fn create(&self, limits: &Limits) -> io::Result<()> {
        self.dirs.iter().try_for_each(|dir| {
            fs::create_dir(&dir.path).map_err(at(&dir.path))?;
            dir.controls.iter().try_for_each(|&control| dir.apply(control, limits))
        })
    }

    /// Whether its children can be kept to certain cores. Elsewhere a job has only its CPU affinity.
    pub fn has_cpusets(&self) -> bool {
        let enabled =
            |dir: &Dir| fs::read_to_string(dir.path.join("cgroup.subtree_control")).unwrap_or_default();
        self.dirs.iter().any(|dir| enabled(dir).contains("cpuset"))
    }

    pub fn confine(&self, cores: &CpuList) -> io::Result<()> {
        let mut with_cpuset =
            self.dirs.iter().filter(|dir| dir.is_v2 && dir.path.join("cpuset.cpus").exists());
        with_cpuset.try_for_each(|dir| dir.write("cpuset.cpus", cores))
    }

    /// The files through which a process with one thread joins. On v1, `tasks` spares a global lock.
    pub fn entrances(&self) -> Vec<PathBuf> {
        self.dirs.iter().map(|dir| dir.path.join(if dir.is_v2 { "cgroup.procs" } else { "tasks" })).collect()
    }

    pub fn pids(&self) -> Vec<Pid> {
        let all = self.dirs.iter().flat_map(|dir| with_children(&dir.path));
        all.flat_map(|path| pids_in(&path)).collect()
    }

    /// Lets no process fork, so that a kill of each one that is listed comes to an end.
    pub(super) fn seal(&self) {
        for dir in &self.dirs {
            let _without_controller = dir.write("pids.max", 0);
            let _old_kernel = dir.is_v2.then(|| dir.write("cgroup.kill", 1));
        }
    }

    /// Returns whether it has a freezer. On v1 a frozen process dies of SIGKILL only once it is thawed.
    pub(super) fn set_frozen(&self, is_frozen: bool) -> bool {
        self.dirs.iter().any(|dir| match dir.is_v2 {
            true => dir.write("cgroup.freeze", u8::from(is_frozen)).is_ok(),
            false => dir.write("freezer.state", if is_frozen { "FROZEN" } else { "THAWED" }).is_ok(),
        })
    }

    /// How many of its processes the kernel has killed for want of memory.
    pub(super) fn oom_kills(&self) -> u64 {
        let count = |file: PathBuf| value_in(&fs::read_to_string(file).ok()?, "oom_kill");
        // Only v2 counts those in the cgroups below.
        let files = |dir: &Dir| match dir.is_v2 {
            true => vec![dir.path.join("memory.events")],
            false => with_children(&dir.path).iter().map(|path| path.join("memory.oom_control")).collect(),
        };
        let with_memory = self.dirs.iter().filter(|dir| dir.controls.contains(&Control::Memory));
        with_memory.flat_map(files).filter_map(count).sum()
    }

    /// The sum of those `keys` in `file`, if it has the first.
    fn figure(&self, file: &str, keys: &[&str]) -> Option<u64> {
        self.dirs.iter().find_map(|dir| {
            let text = fs::read_to_string(dir.path.join(file)).ok()?;
            let value = |key: &&str| value_in(&text, key);
            value(keys.first()?).map(|_| keys.iter().filter_map(value).sum())
        })
    }

    /// In bytes, without the cached files that the kernel could drop.
    pub(super) fn memory_in_use(&self) -> Option<u64> {
        self.figure("memory.stat", &["anon", "shmem"])
            .or_else(|| self.figure("memory.stat", &["total_rss", "total_shmem"]))
    }

    /// Only v2 has it.
    pub(super) fn cpu_time(&self) -> Option<std::time::Duration> {
        self.figure("cpu.stat", &["usage_usec"]).map(std::time::Duration::from_micros)
    }

    /// Whether it is gone, which the kernel allows only once it is empty.
    pub fn remove(&self) -> bool {
        let remove = |path: &Path| fs::remove_dir(path).is_ok() || !path.exists();
        self.dirs
            .iter()
            .all(|dir| remove(&dir.path) || with_children(&dir.path).iter().all(|path| remove(path)))
    }
}
