//! Turns what the ledger wants into what a shim needs: variables, limits and devices.

use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use prost::Message;

use super::check_runner::Setup;
use super::containers::ContainerBuilder;
use super::cores::CpuNeed;
use super::slurm_variables::for_slurm;
use super::variables::{about_the_job, for_frameworks, for_node, for_share, listed_as_defaults};
use crate::agent::devices::daemons::Need;
use crate::agent::devices::inventory::denied_instances;
use crate::agent::devices::usage::Tenants;
use crate::agent::home::Home;
use crate::agent::{Inventory, Machine, Settings, devices_of, list, named, overlap};
use crate::device::mps::{Control as MpsControl, Daemon, Tenant};
use crate::device::{Action, Device, MigInstance, Vendor};
use crate::shim::cgroup::{Control, Limits};
use crate::shim::container::Container;
use crate::shim::enter::ProcessLimits;
use crate::shim::output_file::Redirections;
use crate::shim::pinning::{CoreCharge, Pinning};
use crate::shim::record::{Blame, Ending};
use crate::shim::scratch::Scratch;
use crate::shim::snapshot::Snapshot;
use crate::shim::steps::JobSize;
use crate::shim::warning::{Target, Warning};
use crate::shim::{Desire, Encoded, Footprint, NodeVariables, Plan, Variable};
use crate::wire::api;

pub struct LaunchBuilder<'a> {
    pub settings: &'a Settings,
    pub machine: &'a Machine,
    pub mps: &'a MpsControl,
    pub inventory: &'a Inventory,
    pub home: &'a Home,
    pub client: &'a crate::client::Client,
}

/// The coordinator has checked its marks, unless it is of a later release.
fn expand(pattern: &str, launch: &api::Launch) -> PathBuf {
    crate::wire::file_name(pattern, launch).unwrap_or_else(|| pattern.into()).into()
}

impl LaunchBuilder<'_> {
    fn find(&self, leased: &api::Device) -> Result<&Device, Ending> {
        let missing = || Ending::new(Blame::Node, format!("GPU {} is not at hand", leased.uuid));
        let gpu = self.inventory.offered(&leased.uuid).ok_or_else(missing)?;
        let unready = |why| Ending::new(Blame::Loss, format!("was not started on GPU {}: {why}", gpu.index));
        gpu.why_not_ready().map(unready).map_or(Ok(gpu), Err)
    }

    fn no_root(&self, launch: &api::Launch) -> Option<&'static str> {
        match (self.settings.allows_root, launch.is_by_admin) {
            (false, _) => {
                Some("the node's agent lacks --allow-root; an admin can choose an account with --user")
            }
            (_, false) => Some("only an admin's job may"),
            _ => None,
        }
    }

    fn limits(&self, gpus: &[&Device], instance: Option<&MigInstance>) -> Limits {
        let mut denied = self.inventory.denied(self.settings, gpus);
        denied.extend(
            instance.into_iter().flat_map(|own| denied_instances(&self.settings.dev_dir, gpus[0], own)),
        );
        Limits { processes: self.machine.max_processes, denied, ..Limits::default() }
    }

    /// `others` are the node's other attempts. A share or an instance is a job's only GPU on its node.
    pub fn setup(&self, launch: &api::Launch, others: &Tenants) -> Result<Setup, Ending> {
        let [leased] = devices_of(launch) else { return Ok(Setup::default()) };
        let (gpu, uuid) = (self.find(leased)?, &leased.uuid);
        let mut setup = Setup::default();
        if leased.mps && !self.settings.supply.is_simulated() {
            let need = Need { uuid: uuid.clone(), limits: self.limits(&[gpu], None) };
            setup.mps = Some((need, self.no_root(launch)));
        }
        let can_partition = self.inventory.can_partition(self.settings, self.machine);
        if let Some(wanted) = leased.mig.as_ref().filter(|wanted| wanted.uuid.is_none() && can_partition) {
            // The driver guards only an instance that has a process, and a job's may have none yet.
            let mut held = others.values().filter_map(|other| other.on(uuid)?.mig.as_ref());
            if held.any(|held| overlap((held.start, held.size), (wanted.start, wanted.size))) {
                return Err(Ending::new(Blame::Node, "a MIG instance cannot be made where another job's is"));
            }
            let (uuid, profile) = (uuid.clone(), wanted.profile.clone());
            setup.instance = Some(Action::MakeInstance { uuid, profile, start: wanted.start });
        }
        Ok(setup)
    }

    fn instance(&self, leased: &api::Device) -> Result<Option<&MigInstance>, Ending> {
        let Some(wanted) = &leased.mig else { return Ok(None) };
        let is_it = |it: &&MigInstance| match &wanted.uuid {
            Some(uuid) => it.uuid == *uuid,
            None => it.profile == wanted.profile && it.start == wanted.start,
        };
        let missing =
            || format!("GPU {} has no {} instance at slice {}", leased.index, wanted.profile, wanted.start);
        self.find(leased)?.mig.iter().find(is_it).map(Some).ok_or_else(|| Ending::new(Blame::Node, missing()))
    }

    /// These come last, so that the job's submitted environment cannot lift its limits.
    fn for_part(
        &self,
        leased: &api::Device,
        instance: Option<&MigInstance>,
        daemon: Option<&Daemon>,
        is_in_container: bool,
    ) -> Vec<Variable> {
        if let Some(instance) = instance {
            return named([("CUDA_VISIBLE_DEVICES", instance.uuid.clone())]);
        }
        let own = Tenant { uid: self.machine.account.uid, gid: self.machine.account.gid };
        let pretended = (leased.mps && daemon.is_none()).then(|| self.mps.daemon(&leased.uuid, own));
        let threads = (leased.fraction * 100.0 - 1e-6).ceil() as u32;
        let mut variables = daemon
            .or(pretended.as_ref())
            .map(|it| it.variables(leased.memory_mib, threads))
            .unwrap_or_default();
        // Programs such as vLLM take only numbers here. The UUID stays where 0 could name another GPU.
        if daemon.is_none() || self.sees_only_its_own(is_in_container) {
            variables.retain(|(name, _)| name != "CUDA_VISIBLE_DEVICES");
        }
        variables
    }

    pub fn plan(
        &self,
        launch: &api::Launch,
        mps: Option<Daemon>,
        desire: Desire,
        freezes: bool,
        log_bytes: u64,
        others: &Tenants,
    ) -> Result<Plan, Ending> {
        let unreadable = |error| Ending::new(Blame::Job, format!("its program cannot be read: {error}"));
        let program = launch.held_program.as_ref().unwrap_or(&launch.program);
        let program = launch.snapshot.as_ref().map_or(program, |snapshot| &snapshot.program);
        let program = api::Program::decode(program.as_slice()).map_err(unreadable)?;
        let environment = api::Environment::decode(launch.environment.as_slice()).map_err(unreadable)?;
        let slice = launch.slice.clone().unwrap_or_default();
        let mut gpus = slice.devices.iter().map(|it| self.find(it)).collect::<Result<Vec<_>, _>>()?;
        gpus.sort_by_key(|gpu| self.ordinal(gpu));
        let first = slice.devices.first();
        let instance = first.map(|leased| self.instance(leased)).transpose()?.flatten();

        let name = format!("gpulease-{:016x}-{}", self.home.id, launch.token);
        let container =
            ContainerBuilder { settings: self.settings, machine: self.machine, gpus: &gpus, instance };
        let container = container.build(&name, &launch.run_as, &program, &environment)?;
        let shared =
            launch.scratch_key.as_ref().and_then(|key| Scratch::claim(&self.settings.scratch_dir, key));
        let scratch = shared.unwrap_or_else(|| Scratch::within(&self.settings.scratch_dir));
        let (core_charge, pinning) = self.cores(launch, &gpus, others);
        let own = environment.variables.iter().filter_map(|it| it.split_once('='));
        let own: Vec<Variable> = own.map(|(name, value)| (name.into(), value.into())).collect();
        let is_in_container = container.as_ref().is_some_and(Container::is_apart);
        let defaults = [
            for_node(&self.settings.name, &scratch.tmp()),
            for_frameworks(launch, &program, gpus.len(), core_charge.cores.0.len(), &own),
            first.map(|leased| for_share(leased, gpus[0], &own)).unwrap_or_default(),
        ];
        let defaults = listed_as_defaults(defaults.concat(), &own);
        let submitted_config = own.iter().rfind(|(name, _)| name == "GPULEASE_CONFIG");
        let fixed = [
            about_the_job(launch),
            named(submitted_config.map(|(_, path)| (crate::config::SUBMITTED_CONFIG_VARIABLE, path.clone()))),
            self.for_gpus(&gpus, is_in_container),
            first
                .map(|leased| self.for_part(leased, instance, mps.as_ref(), is_in_container))
                .unwrap_or_default(),
        ];
        let node_variables = NodeVariables { defaults, fixed: fixed.concat() };
        let variables = [
            node_variables.defaults.clone(),
            for_slurm(launch, &program, &own),
            own,
            node_variables.fixed.clone(),
        ];
        let limits = Limits {
            cpu_milli: if launch.has_default_cpus { 0 } else { slice.cpu_milli },
            charged_cpu_milli: slice.cpu_milli,
            memory_mib: slice.memory_mib,
            ..self.limits(&gpus, instance)
        };
        // Other accounts cannot enter the agent's directory.
        let is_shared = self.machine.is_root() && access("/run", AccessFlags::W_OK).is_ok();
        let files = if is_shared {
            Path::new("/run").join(&name)
        } else {
            self.home.paths.attempt(launch.token).join("job")
        };
        let api::ProcessLimits { stack_bytes, core_bytes, open_files } =
            environment.limits.unwrap_or_default();
        Ok(Plan {
            run_as: launch.run_as.clone(),
            no_root: self.no_root(launch).map(Into::into),
            variables: variables.concat(),
            node_variables,
            size: JobSize {
                rank: launch.rank,
                nodes: launch.nodes.len() as u32,
                cpus: slice.cpu_milli.div_ceil(1_000).max(1) as u32,
                gpus: gpus.len() as u32,
            },
            client_config: self.client.config_for_job(launch),
            has_slurm_commands: program.slurm_commands,
            is_held_only: program.first_node_only && launch.rank > 0,
            signal: program.signal.map_or(nix::libc::SIGTERM, |signal| signal as i32),
            command: program.command,
            script: program.script_bytes.or(program.script.map(String::into_bytes)).unwrap_or_default(),
            directory: program.directory.map(Into::into),
            output: program.output.map(|pattern| expand(&pattern, launch)),
            redirections: Redirections {
                error: program.error.map(|pattern| expand(&pattern, launch)),
                input: program.input_file.map(|pattern| expand(&pattern, launch)),
                truncates: program.truncates,
            },
            warning: program.warning.map(|warning| Warning {
                signal: warning.signal as i32,
                target: match warning.target() {
                    api::warning::Target::Unspecified => Target::Everyone,
                    api::warning::Target::Command => Target::Command,
                    api::warning::Target::Steps => Target::Steps,
                },
            }),
            snapshot: launch.snapshot.as_ref().map(|snapshot| Snapshot {
                archive: super::snapshots::archive_in(self.home.dir(), snapshot),
                directory: snapshot.directory.clone().into(),
            }),
            umask: program.umask,
            grace_ms: launch.grace_ms,
            has_input: program.input && launch.rank == 0,
            terminal: program.terminal.map(|size| (size.rows as u16, size.columns as u16)),
            is_attached: launch.is_attached,
            log_bytes,
            footprint: Footprint {
                cgroup: self.machine.cgroup.child(&name, &limits),
                files,
                container,
                mps,
                scratch: Some(scratch),
                core_charge,
            },
            process_limits: ProcessLimits { stack_bytes, core_bytes, open_files },
            pinning,
            limits,
            marks: gpus.iter().map(|gpu| self.inventory.mark(&gpu.uuid, launch.token)).collect(),
            freezes,
            account_processes: self.machine.account_processes,
            monitoring: launch.monitoring.map(|monitoring| Encoded(monitoring.encode_to_vec())),
            desire,
        })
    }

    /// Its number for a process that can open every GPU: CUDA counts those that answer, by PCI address.
    fn ordinal(&self, gpu: &Device) -> usize {
        match gpu
            .pci_address()
            .filter(|_| gpu.vendor == Vendor::Nvidia && !self.settings.supply.is_simulated())
        {
            Some(own) => self
                .inventory
                .gpus()
                .filter(|it| !it.is_lost && it.pci_address().is_some_and(|it| it < own))
                .count(),
            None => gpu.index as usize,
        }
    }

    /// A driver numbers only the GPUs that a process can open. Stand-ins have none, and keep their numbers.
    fn sees_only_its_own(&self, is_in_container: bool) -> bool {
        let can_deny = self.machine.cgroup.has(Control::Devices)
            && self.inventory.gpus().all(|gpu| gpu.minor.is_some() || gpu.is_lost);
        (can_deny || is_in_container) && !self.settings.supply.is_simulated()
    }

    fn for_gpus(&self, gpus: &[&Device], is_in_container: bool) -> Vec<Variable> {
        let from_zero = list(0..gpus.len());
        let visible = if self.sees_only_its_own(is_in_container) {
            from_zero.clone()
        } else {
            list(gpus.iter().map(|gpu| self.ordinal(gpu)))
        };
        let mut variables = vec![
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()),
            ("GPULEASE_GPU_UUIDS", list(gpus.iter().map(|gpu| &gpu.uuid))),
        ];
        match self.inventory.gpus().any(|gpu| gpu.vendor == Vendor::Amd) {
            // HIP chooses among those that ROCr has left.
            true => variables.extend([
                ("ROCR_VISIBLE_DEVICES", visible),
                ("HIP_VISIBLE_DEVICES", from_zero.clone()),
                ("CUDA_VISIBLE_DEVICES", from_zero),
            ]),
            false => variables.push(("CUDA_VISIBLE_DEVICES", visible)),
        }
        variables.push(("GPULEASE_SIMULATED", u8::from(self.settings.supply.is_simulated()).to_string()));
        // CUDA's images ask for every GPU, which a host whose default runtime is NVIDIA's would grant.
        if is_in_container && (gpus.is_empty() || self.settings.supply.is_simulated()) {
            variables.push(("NVIDIA_VISIBLE_DEVICES", "void".into()));
        }
        named(variables)
    }

    fn cores(
        &self,
        launch: &api::Launch,
        gpus: &[&Device],
        others: &Tenants,
    ) -> (CoreCharge, Option<Pinning>) {
        let need = CpuNeed {
            cpu_milli: launch.slice.as_ref().map_or(0, |slice| slice.cpu_milli),
            is_default: launch.has_default_cpus,
            numa_nodes: gpus.iter().filter_map(|gpu| gpu.numa_node).collect(),
            // Several simulated nodes share one machine, and must not all begin with its first core.
            first_choice: if self.settings.supply.is_simulated() { launch.token as usize } else { 0 },
        };
        let charges = others.values().filter_map(|other| Some(&other.footprint.as_ref()?.core_charge));
        self.machine.topology.assign(&need, charges)
    }
}
