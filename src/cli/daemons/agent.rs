//! `agent`: the daemon on a node, and the flags that describe a node.

use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, access};

use super::serve;
use crate::agent::{self, CheckSettings, DiagnosticSettings, Fault, Phase, Settings, Supply};
use crate::cli::admin::{join, join_token};
use crate::cli::args::{Global, positive_duration};
use crate::cli::failure::{Failure, Outcome};
use crate::cli::signals::Signals;
use crate::config::machine::{BOOT_ID_FILE, host_name};
use crate::device::{Finder, Method, Sources, mps};
use crate::input::{amounts, parse_labels, parse_mount, simulated_node};
use crate::model::{Invalid, Mib, MilliCpus, Name, Span, limits};
use crate::process::systemd;
use crate::shim::cgroup;
use crate::shim::container::Runtime;
use crate::wire::{self, within};

#[derive(clap::Args)]
pub struct Args {
    /// Where it keeps its state and the jobs' logs [default: /var/lib/gpulease/agent for root, else ~/.local/state/gpulease-agent]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// First join the cluster, with the token from `cluster invite`, unless that is done; - reads it from stdin
    #[arg(
        long,
        value_name = "TOKEN",
        env = "GPULEASE_JOIN",
        hide_env_values = true,
        conflicts_with = "config"
    )]
    join: Option<String>,
    #[command(flatten)]
    node: NodeArgs,
    /// Exit when stdin is closed, as it is when the parent dies
    #[arg(long, hide = true)]
    exit_with_stdin: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The node")]
pub struct NodeArgs {
    /// The node's name [default: the host's]
    #[arg(long)]
    name: Option<String>,
    /// Where the other nodes of a job reach this one [default: the host's name]
    #[arg(long, value_name = "HOST")]
    address: Option<String>,
    /// Where it stands, such as rack=r1; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// Offer stand-in GPUs: 8xH100, 2x12GiB, or the path of a saved `nvidia-smi -q -x`
    #[arg(long, value_name = "SPEC", conflicts_with_all = ["devices", "discovery_script"])]
    simulate: Option<String>,
    /// How to find the GPUs
    #[arg(long, value_name = "HOW", default_value = "auto")]
    devices: Method,
    /// Offer the GPUs that this prints, as {"name": "gpu", "addresses": ["0", "1"]}
    #[arg(long, value_name = "FILE")]
    discovery_script: Option<PathBuf>,
    /// NVIDIA's management library
    #[arg(long, value_name = "FILE", default_value = "libnvidia-ml.so.1")]
    nvml_library: PathBuf,
    /// AMD's topology
    #[arg(long, value_name = "DIR", default_value = "/sys/class/kfd/kfd/topology")]
    kfd_dir: PathBuf,
    /// Where the GPUs' device files are
    #[arg(long, value_name = "DIR", default_value = "/dev")]
    dev_dir: PathBuf,
    /// Holds the proc/driver and sys in which the kernel describes the GPUs
    #[arg(long, value_name = "DIR", default_value = "/", env = "GPULEASE_KERNEL_ROOT", hide = true)]
    kernel_root: PathBuf,
    /// Give up on a search for GPUs after this long, and try again
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = positive_duration)]
    probe_timeout: Duration,
    /// The CPUs to offer [default: all]
    #[arg(long, value_name = "N", value_parser = cpus)]
    cpus: Option<MilliCpus>,
    /// The memory to offer [default: 95% of it]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<Mib>,
    /// The node gets no new work once its agent has been silent for this long
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = positive_duration)]
    ttl: Duration,
    /// Let admins' jobs run as root
    #[arg(long)]
    allow_root: bool,
    /// Which cgroups to put jobs in
    #[arg(long, value_name = "VERSION", default_value = "auto")]
    cgroups: cgroup::Version,
    /// What runs --image [default: the first of these that is installed]
    #[arg(long, value_name = "NAME")]
    container_runtime: Option<Runtime>,
    /// Mount this in every container, as SOURCE:TARGET or SOURCE:TARGET:ro; may be repeated
    #[arg(long, value_name = "SOURCE:TARGET", value_parser = parse_mount)]
    mount: Vec<wire::api::Mount>,
    /// The local disk on which each attempt gets a private TMPDIR, which is removed afterwards [default: /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch_dir: Option<PathBuf>,
    /// No job starts until the network file systems in this file are mounted
    #[arg(long, value_name = "FILE", default_value = "/etc/fstab")]
    fstab: PathBuf,
    /// The most processes and threads of one job [default: 16384, or a quarter of the kernel's limit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=4_194_304))]
    max_processes: Option<u64>,
    /// The most output that is kept of one attempt: its end
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = size)]
    log_size: Mib,
    /// The most that is kept of all attempts that are over
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size)]
    kept_logs_size: Mib,
    /// The control program of NVIDIA's MPS
    #[arg(long, value_name = "FILE", default_value = mps::PROGRAM)]
    mps_control: PathBuf,
    /// Where the MPS daemons have their pipes: a short path, for this agent alone [default: in /run]
    #[arg(long, value_name = "DIR")]
    mps_dir: Option<PathBuf>,
    #[command(flatten)]
    health: HealthArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Its health")]
struct HealthArgs {
    /// Run this program now and then; may be repeated. Exit 0 passes. A failure takes the node out
    /// of service, or just the GPUs for which it prints "UUID: reason" or "INDEX: reason"
    #[arg(long, value_name = "FILE")]
    check: Vec<PathBuf>,
    /// Run this check before each job, which is requeued if it fails; may be repeated
    #[arg(long, value_name = "FILE")]
    check_before: Vec<PathBuf>,
    /// Run this check after each job, before its GPUs get another; may be repeated
    #[arg(long, value_name = "FILE")]
    check_after: Vec<PathBuf>,
    /// The pause between rounds of --check, and of other checks that have failed
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = positive_duration)]
    check_every: Duration,
    /// A check that takes longer is killed, and has failed
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = positive_duration)]
    check_timeout: Duration,
    /// Run this check on idle GPUs where a job has hung or crashed repeatedly [default: dcgmi diag, if installed]
    #[arg(long, value_name = "FILE")]
    diagnose: Option<PathBuf>,
    /// A diagnostic that takes longer is killed, and has failed
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = positive_duration)]
    diagnose_timeout: Duration,
    /// Where Xid events are read [default: /dev/kmsg, if there are real NVIDIA GPUs]
    #[arg(long, value_name = "FILE")]
    kernel_log: Option<PathBuf>,
    /// A shell command that resets the GPU in $GPULEASE_GPU_UUIDS [default: nvidia-smi --gpu-reset]
    #[arg(long, value_name = "COMMAND", value_parser = shell_command)]
    reset_command: Option<String>,
    /// A shell command that reboots the machine, such as "systemctl reboot". Without one it never is
    #[arg(long, value_name = "COMMAND", value_parser = shell_command)]
    reboot_command: Option<String>,
    /// No longer list as lost the GPUs that have been removed
    #[arg(long)]
    forget_gpus: bool,
    /// Holds what differs after each start of the machine
    #[arg(long, value_name = "FILE", default_value = BOOT_ID_FILE, hide = true)]
    boot_id_file: PathBuf,
}

/// An empty one would succeed, and so pass for a reset or a reboot.
fn shell_command(text: &str) -> Result<String, Invalid> {
    if text.trim().is_empty() { Err(Invalid::new("it", "is empty")) } else { Ok(text.into()) }
}

impl HealthArgs {
    fn checks(&self) -> Result<CheckSettings, Failure> {
        let lists = [
            (Phase::Periodic, &self.check),
            (Phase::Before, &self.check_before),
            (Phase::After, &self.check_after),
        ];
        let mut programs = Vec::new();
        for (phase, path) in
            lists.into_iter().flat_map(|(phase, list)| list.iter().map(move |it| (phase, it)))
        {
            programs.push((phase, runnable("check", path)?));
        }
        Ok(CheckSettings { programs, every: self.check_every, timeout: self.check_timeout })
    }

    fn diagnostic(&self) -> Result<DiagnosticSettings, Failure> {
        let program = self.diagnose.as_ref().map(|path| runnable("diagnostic", path)).transpose()?;
        Ok(DiagnosticSettings { program, timeout: self.diagnose_timeout })
    }
}

/// A slip here would take the node out of service.
fn runnable(role: &str, path: &std::path::Path) -> Result<PathBuf, Failure> {
    match crate::process::find_program(std::path::Path::new(".").join(path)) {
        Some(_) => Ok(std::path::absolute(path)?),
        None => Err(Failure::usage(format!("the {role} {} is not a file that can be run", path.display()))),
    }
}

fn size(text: &str) -> Result<Mib, Invalid> {
    within("it", amounts::size("the value", text)?, Mib(1), limits::NODE_MEMORY)
}

fn cpus(text: &str) -> Result<MilliCpus, Invalid> {
    within("it", amounts::cpus("the value", text)?, MilliCpus(1), limits::NODE_CPUS)
}

/// `/tmp` is in memory on many systems, so it serves only where `/var/tmp` cannot be written.
fn default_scratch_dir() -> PathBuf {
    if access("/var/tmp", AccessFlags::W_OK).is_ok() { "/var/tmp" } else { "/tmp" }.into()
}

/// What `--simulate SPEC` gives, checked.
pub fn simulated(node: &str, spec: &str) -> Result<Supply, Failure> {
    let path = std::path::Path::new(spec);
    if !path.is_file() && !spec.contains('/') && !spec.ends_with(".xml") {
        return Ok(Supply::stand_ins(&simulated_node(node, spec)?));
    }
    let (nvml_library, kfd_dir, kernel_root, script) = Default::default();
    let sources = Sources {
        method: Method::None,
        nvml_library,
        kfd_dir,
        kernel_root,
        script,
        report: Some(std::path::absolute(path)?),
    };
    Finder::default().look(&sources).map_err(Failure::usage)?;
    Ok(Supply::Probed(sources))
}

impl NodeArgs {
    pub fn settings(self) -> Result<Settings, Failure> {
        let (name, address) = (self.name.unwrap_or_else(host_name), self.address.unwrap_or_else(host_name));
        wire::node_from(&wire::api::Node { name: name.clone(), ..Default::default() })?;
        Name::parse("address", &address)?;
        let script = self.discovery_script.map(std::path::absolute).transpose()?;
        if let Some(missing) = script.as_ref().filter(|path| !path.is_file()) {
            return Err(Failure::usage(format!("the discovery script {} is not a file", missing.display())));
        }
        let mps_dir = self.mps_dir.map(std::path::absolute).transpose()?;
        if mps_dir.as_ref().is_some_and(|dir| dir.as_os_str().len() > mps::DIR_BYTES) {
            return Err(Failure::usage(format!("--mps-dir is longer than {} bytes", mps::DIR_BYTES)));
        }
        within("the number of mounts", self.mount.len(), 0, limits::MOUNTS)?;
        let real = Sources {
            method: self.devices,
            nvml_library: self.nvml_library,
            kfd_dir: self.kfd_dir,
            kernel_root: self.kernel_root,
            script,
            report: None,
        };
        Ok(Settings {
            supply: self.simulate.map_or(Ok(Supply::Probed(real)), |spec| simulated(&name, &spec))?,
            name,
            address,
            labels: parse_labels(&self.label)?,
            probe_timeout: self.probe_timeout,
            dev_dir: self.dev_dir,
            cpus: self.cpus,
            memory: self.memory,
            ttl: wire::term("ttl", Span::from(self.ttl).as_millis())?,
            allows_root: self.allow_root,
            cgroups: self.cgroups,
            runtime: self.container_runtime,
            mounts: self.mount,
            scratch_dir: std::path::absolute(self.scratch_dir.unwrap_or_else(default_scratch_dir))?,
            fstab: self.fstab,
            max_processes: self.max_processes,
            log_size: self.log_size,
            kept_logs_size: self.kept_logs_size,
            checks: self.health.checks()?,
            diagnostic: self.health.diagnostic()?,
            forgets_gpus: self.health.forget_gpus,
            kernel_log: self.health.kernel_log,
            reset_command: self.health.reset_command,
            reboot_command: self.health.reboot_command,
            boot_file: self.health.boot_id_file,
            mps_program: self.mps_control,
            mps_dir,
        })
    }
}

pub async fn run(global: &Global, args: Args) -> Outcome {
    // Huge pages would be most of its memory. Jobs get them back.
    let _optional = nix::sys::prctl::set_thp_disable(true);
    let (settings, dir) = (args.node.settings()?, join::dir_of("agent", args.dir.as_ref())?);
    let token = args.join.as_deref().map(join_token::read).transpose()?;
    let config = join::agent(global, &dir, &settings.name, token).await?;
    serve::become_daemon(args.exit_with_stdin)?;
    serve::exit_on_panic();
    let mut signals = Signals::catch(&[Signal::SIGINT, Signal::SIGTERM])?;
    let shutdown = tokio::sync::Notify::new();
    // An ordinary stop leaves the jobs to the next agent. A second signal cuts a shutdown short.
    let stopped = async {
        if signals.next().await == Signal::SIGTERM && systemd::is_shutting_down() {
            shutdown.notify_one();
            signals.next().await;
        }
    };
    tokio::select! {
        result = agent::run(&dir, settings, &config, serve::say_ready, shutdown.notified()) => result.map_err(|fault| match fault {
            Fault::Io(error) => Failure::new(error),
            Fault::Cluster(error) => error.into(),
        }),
        () = stopped => Ok(()),
    }
}
