//! The command line and the variables with which a runtime starts a job's container.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::files::{ACCOUNT_FILES, LOGIN_FILE};
use super::{Container, Contents, Mount, Runtime, id_file, words};
use crate::device::mps::Daemon;
use crate::shim::account::Account;
use crate::shim::enter::{Entry, ProcessLimits};
use crate::shim::scratch::Scratch;
use crate::shim::{Plan, Variable};

/// Variables that would change how the runtime itself works.
const RUNTIME_VARIABLES: [&str; 11] = [
    "PATH=",
    "HOME=",
    "USER=",
    "LOGNAME=",
    "TMPDIR=",
    "DOCKER_",
    "CONTAINERS_",
    "CONTAINER_",
    "REGISTRY_AUTH_FILE=",
    "XDG_",
    "LD_",
];
/// Podman reads this in preference to `/etc/cdi`, and NVIDIA's own service for refreshing it writes there too.
const CDI_SPEC: &str = "/var/run/cdi/nvidia.yaml";

impl Mount {
    fn in_place(path: PathBuf) -> Mount {
        Mount { source: path.clone(), target: path, is_read_only: false }
    }

    fn flag_value(&self) -> Result<String, String> {
        let (source, target) = (self.source.display(), self.target.display());
        if source.to_string().contains([':', ',']) {
            return Err(format!(
                "the directory {source} has a colon or comma, so it cannot be mounted in a container"
            ));
        }
        Ok(format!("{source}:{target}{}", if self.is_read_only { ":ro" } else { "" }))
    }
}

/// For a container that is outside the job's cgroup.
fn limit_flags(plan: &Plan) -> Vec<String> {
    let limits = &plan.limits;
    let mut flags = vec![format!("--pids-limit={}", limits.processes)];
    flags.extend(limits.cpu_shares().map(|shares| format!("--cpu-shares={shares}")));
    if limits.cpu_milli > 0 {
        flags.extend([
            "--cpu-period=100000".into(),
            format!("--cpu-quota={}", (limits.cpu_milli * 100).max(1_000)),
        ]);
    }
    flags.extend(plan.pinning.iter().map(|pinning| format!("--cpuset-cpus={}", pinning.cores)));
    if limits.memory_mib > 0 {
        flags.extend(["memory", "memory-swap"].map(|flag| format!("--{flag}={}m", limits.memory_mib)));
    }
    let ProcessLimits { stack_bytes, core_bytes, open_files } = plan.process_limits;
    let process_limits = [
        ("memlock", Resource::RLIMIT_MEMLOCK, Some(RLIM_INFINITY)),
        ("stack", Resource::RLIMIT_STACK, stack_bytes),
        ("core", Resource::RLIMIT_CORE, core_bytes),
        ("nofile", Resource::RLIMIT_NOFILE, open_files),
    ];
    for (name, resource, soft) in process_limits {
        let amount = |number: u64| if number == RLIM_INFINITY { "-1".into() } else { number.to_string() };
        let both = soft.zip(getrlimit(resource).ok());
        flags.extend(
            both.map(|(soft, (_, hard))| {
                format!("--ulimit={name}={}:{}", amount(soft.min(hard)), amount(hard))
            }),
        );
    }
    flags
}

/// The flags that pass on the variables of `inner`, and the variables that the runtime needs for that.
fn variable_flags(inner: &Entry) -> (Vec<String>, Vec<Variable>) {
    let mut flags = Vec::new();
    let mut variables = Vec::new();
    for (name, value) in &inner.variables {
        // By name alone where that is safe, which keeps the value out of `ps`.
        if RUNTIME_VARIABLES.iter().any(|start| format!("{name}=").starts_with(start)) {
            flags.push(format!("--env={name}={value}"));
        } else {
            flags.push(format!("--env={name}"));
            variables.push((name.clone(), value.clone()));
        }
    }
    (flags, variables)
}

fn shared_memory_flag(plan: &Plan) -> String {
    match (&plan.footprint.mps, plan.limits.memory_mib) {
        // An MPS client talks to its server through the host's.
        (Some(_), _) => "--ipc=host".into(),
        // Data loaders need far more than the usual 64 MiB. It counts as the job's memory when used.
        (None, 0) => "--shm-size=8192m".into(),
        (None, mib) => format!("--shm-size={mib}m"),
    }
}

impl Container {
    /// Apptainer brings the account along by itself, and root is in every image.
    pub(super) fn needs_account_files(&self, account: &Account) -> bool {
        self.is_apart() && account.uid != 0
    }

    /// Who the job is in its container.
    pub(in crate::shim) fn identity(&self, plan: &Plan, account: &Account) -> Vec<Variable> {
        if !self.is_apart() {
            return Vec::new();
        }
        let mut variables: Vec<Variable> =
            ["USER", "LOGNAME"].map(|name| (name.into(), account.name.clone())).into();
        if self.needs_account_files(account) {
            variables.push(("HOME".into(), self.home(plan, account).to_string_lossy().into()));
        }
        variables
    }

    /// The account's own home is not mounted unasked, since its packages and settings would be mixed with the image's.
    /// The working directory stands in for it, so that what the job saves under `~` is kept.
    pub(super) fn home(&self, plan: &Plan, account: &Account) -> PathBuf {
        let directory = plan.directory.as_ref().filter(|path| *path != Path::new("/"));
        let asked = self.contents.iter().flat_map(|contents| &contents.mounts).map(|mount| &mount.target);
        let has_own = asked.chain(directory).any(|target| account.home.starts_with(target));
        let other = directory.cloned().or_else(|| plan.footprint.scratch.as_ref().map(Scratch::tmp));
        other.filter(|_| !has_own).unwrap_or_else(|| account.home.clone())
    }

    /// Each as SOURCE:TARGET, with parents before what is below them.
    fn mounts(&self, plan: &Plan, contents: &Contents, account: &Account) -> Result<Vec<String>, String> {
        let footprint = &plan.footprint;
        let directory = plan.directory.clone().filter(|path| path != Path::new("/"));
        let mut all: Vec<_> = directory.map(Mount::in_place).into_iter().collect();
        if self.needs_account_files(account) {
            all.extend(ACCOUNT_FILES.map(|name| Mount {
                source: footprint.files.join(name),
                target: Path::new("/etc").join(name),
                is_read_only: true,
            }));
        }
        all.extend(contents.mounts.iter().cloned());
        let (pipes, tmp) =
            (footprint.mps.as_ref().map(Daemon::pipe_dir), footprint.scratch.as_ref().map(Scratch::tmp));
        all.extend([Some(footprint.files.clone()), pipes, tmp].into_iter().flatten().map(Mount::in_place));
        let by_target: BTreeMap<_, _> = all.iter().map(|mount| (&mount.target, mount)).collect();
        by_target.into_values().map(Mount::flag_value).collect()
    }

    /// Makes `inner` run in the container, which is new unless this is for an exec.
    pub(in crate::shim) fn wrap(
        &self,
        plan: &Plan,
        inner: Entry,
        has_terminal: bool,
        is_exec: bool,
    ) -> Result<Entry, String> {
        let contents = self.contents.as_ref().ok_or("the container has no image")?;
        let mounts = self.mounts(plan, contents, &inner.account)?;
        let mut streams = Vec::new();
        streams.extend(
            (is_exec || plan.has_input || has_terminal || inner.redirections.input.is_some())
                .then(|| "--interactive".into()),
        );
        streams.extend(has_terminal.then(|| "--tty".into()));
        let (arguments, variables) = match (self.runtime, is_exec) {
            (Runtime::Apptainer, _) => for_apptainer(contents, &inner, &mounts),
            (_, true) if inner.task.is_some() => {
                let (mut flags, variables) = variable_flags(&inner);
                flags.extend(
                    plan.directory.is_some().then(|| format!("--workdir={}", inner.directory.display())),
                );
                ([words(["exec"]), streams, flags, words([&self.name])].concat(), variables)
            }
            (_, true) => ([words(["exec"]), streams, words([&self.name])].concat(), Vec::new()),
            (_, false) => {
                let (flags, variables) = self.for_run(plan, contents, &inner, &mounts);
                ([words(["run"]), streams, flags, words([&contents.image])].concat(), variables)
            }
        };
        let outer = self.entry(&inner.account, [arguments, inner.command.clone()].concat());
        // MIG instances come and go, and a new driver has other libraries, so the description is made afresh.
        let describe_gpus = |generator: &PathBuf| {
            let naming = ["index", "uuid"].map(|strategy| format!("--device-name-strategy={strategy}"));
            words([
                &generator.to_string_lossy(),
                "cdi",
                "generate",
                &naming[0],
                &naming[1],
                "--output",
                CDI_SPEC,
            ])
        };
        Ok(Entry {
            preparation: contents.cdi_generator.as_ref().filter(|_| !is_exec).map(describe_gpus),
            mount_sources: contents.mounts.iter().map(|mount| mount.source.clone()).collect(),
            command: outer.command,
            variables: [outer.variables, variables].concat(),
            ..inner
        })
    }

    /// The flags of `docker run` or `podman run`, and the variables of that command.
    fn for_run(
        &self,
        plan: &Plan,
        contents: &Contents,
        inner: &Entry,
        mounts: &[String],
    ) -> (Vec<String>, Vec<Variable>) {
        // Without --rm, since only a container that is still there can say that it ran out of memory.
        let mut flags =
            words(["--sig-proxy=false", "--stop-timeout=0", "--network=host", "--name", &self.name]);
        flags.push(format!("--cidfile={}", id_file(&plan.footprint).display()));
        // SELinux would deny the GPUs and the mounts, and relabelling a shared directory would harm its other users.
        flags.push("--security-opt=label=disable".into());
        match (self.is_in_job_cgroup(&inner.account), inner.account.uid) {
            (true, 0) => flags.extend(words(["--runtime=crun", "--cgroups=disabled"])),
            (true, _) => {}
            (false, _) => flags.extend(limit_flags(plan)),
        }
        flags.push(shared_memory_flag(plan));
        flags.extend(self.account_flags(&inner.account));
        flags.extend(self.device_flags(contents));
        flags.extend(mounts.iter().map(|mount| format!("--volume={mount}")));
        flags.extend(plan.directory.is_some().then(|| format!("--workdir={}", inner.directory.display())));
        let (passed, mut variables) = variable_flags(inner);
        flags.extend(passed);
        if let Some(dir) = contents.login.as_ref().and(plan.footprint.scratch.as_ref()).map(Scratch::login) {
            variables.push(match self.runtime {
                Runtime::Docker => ("DOCKER_CONFIG".into(), dir.to_string_lossy().into()),
                _ => ("REGISTRY_AUTH_FILE".into(), dir.join(LOGIN_FILE).to_string_lossy().into()),
            });
        }
        (flags, variables)
    }

    fn account_flags(&self, account: &Account) -> Vec<String> {
        let mut flags = vec![format!("--user={}:{}", account.uid, account.gid)];
        match (self.runtime, account.uid) {
            (_, 0) => {}
            // The user namespace has no numbers for the account's other groups, so the process keeps those that it has.
            (Runtime::Podman, _) => flags.extend(words(["--userns=keep-id", "--group-add=keep-groups"])),
            _ => flags.extend(account.groups().iter().map(|gid| format!("--group-add={gid}"))),
        }
        flags
    }

    fn device_flags(&self, contents: &Contents) -> Vec<String> {
        let uuids = &contents.nvidia_uuids;
        let gpus = match self.runtime {
            _ if uuids.is_empty() => Vec::new(),
            // The inner quotes keep the commas from ending the field.
            Runtime::Docker => vec![format!("--gpus=\"device={}\"", uuids.join(","))],
            _ => uuids.iter().map(|uuid| format!("--device=nvidia.com/gpu={uuid}")).collect(),
        };
        gpus.into_iter()
            .chain(contents.devices.iter().map(|path| format!("--device={}", path.display())))
            .collect()
    }
}

/// The arguments of `apptainer`, and its variables. It shares the machine's devices, groups and shared memory.
fn for_apptainer(contents: &Contents, inner: &Entry, mounts: &[String]) -> (Vec<String>, Vec<Variable>) {
    let mut arguments =
        words(["exec", "--cleanenv", "--no-eval", "--pwd", &inner.directory.to_string_lossy()]);
    arguments.extend(mounts.iter().map(|mount| format!("--bind={mount}")));
    arguments.extend((!contents.nvidia_uuids.is_empty()).then(|| "--nv".into()));
    arguments.extend(contents.has_amd_gpus.then(|| "--rocm".into()));
    let image = &contents.image;
    let is_named = image.contains("://") || image.starts_with(['/', '.']) || image.ends_with(".sif");
    arguments.push(format!("{}{image}", if is_named { "" } else { "docker://" }));

    let passed = inner.variables.iter().map(|(name, value)| (format!("APPTAINERENV_{name}"), value.clone()));
    let mut variables: Vec<Variable> = passed.collect();
    let login = contents.login.as_ref().and_then(|login| {
        String::from_utf8(base64::engine::general_purpose::STANDARD.decode(&login.auth).ok()?).ok()
    });
    if let Some((user, password)) = login.as_ref().and_then(|login| login.split_once(':')) {
        variables.push(("APPTAINER_DOCKER_USERNAME".into(), user.into()));
        variables.push(("APPTAINER_DOCKER_PASSWORD".into(), password.into()));
    }
    (arguments, variables)
}
