//! How one task of a step is entered: its variables, cores, GPUs and files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::part::Part;
use crate::model::DEFAULTS_VARIABLE;
use crate::shim::enter::{Entry, ProcessLimits};
use crate::shim::orders::Running;
use crate::shim::pinning::{CpuList, Pinning};
use crate::shim::{Plan, Variable, start};
use crate::wire::api::{StepNode, StepStart, StepTask};

/// Each lists the job's GPUs on the node, in one order.
const GPU_LISTS: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPULEASE_GPU_UUIDS"];

/// What a task's process does for itself, with the job's rights.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskSetup {
    stdin: Option<PathBuf>,
    stdout: Option<PathBuf>,
    stderr: Option<PathBuf>,
    /// Those of its output files that it empties first.
    emptied: BTreeSet<PathBuf>,
    fallback_directory: Option<PathBuf>,
    pid_variable: Option<String>,
}

impl TaskSetup {
    /// For a process that could not enter `directory`.
    pub(in crate::shim) fn enter_fallback(
        task: Option<&TaskSetup>,
        directory: &Path,
        error: io::Error,
    ) -> io::Result<()> {
        let Some(fallback) = task.and_then(|task| task.fallback_directory.as_ref()) else {
            return Err(error);
        };
        let (from, to) = (directory.display(), fallback.display());
        let _unread = writeln!(
            io::stderr(),
            "gpulease: the directory {from} cannot be used: {error}; the task runs in {to}"
        );
        std::env::set_current_dir(fallback)
    }

    /// Fails with the file that cannot be opened.
    pub(in crate::shim) fn apply(&self, command: &mut Command) -> Result<(), (&Path, io::Error)> {
        let open = |path: &Path| {
            let file = File::options().create(true).append(true).open(path)?;
            if self.emptied.contains(path) && file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            Ok(file)
        };
        if let Some(path) = self.stdin.as_deref() {
            command.stdin(File::open(path).map_err(|error| (path, error))?);
        }
        if let Some(path) = self.stdout.as_deref() {
            command.stdout(open(path).map_err(|error| (path, error))?);
        }
        if let Some(path) = self.stderr.as_deref() {
            command.stderr(open(path).map_err(|error| (path, error))?);
        }
        command.envs(self.pid_variable.iter().map(|name| (name, std::process::id().to_string())));
        Ok(())
    }
}

fn split(variable: &str) -> Option<Variable> {
    variable.split_once('=').map(|(name, value)| (name.into(), value.into()))
}

/// The task's own among the step's `all`, if each task has so many.
fn own_part(all: &[u32], each: u32, place: usize) -> &[u32] {
    if each == 0 { all } else { all.chunks(each as usize).nth(place).unwrap_or_default() }
}

/// What frameworks read to learn a process's rank.
fn rank_variables(start: &StepStart, node: &StepNode, place: usize) -> Vec<Variable> {
    let (rank, tasks) = (node.tasks[place] as usize, start.task_count as usize);
    // Programs choose their GPU by their local rank, and this task sees only its own.
    let (local_rank, local_tasks) = if node.gpus_per_task > 0 { (0, 1) } else { (place, node.tasks.len()) };
    let all = [
        ("RANK", rank),
        ("WORLD_SIZE", tasks),
        ("LOCAL_RANK", local_rank),
        ("LOCAL_WORLD_SIZE", local_tasks),
        ("JAX_PROCESS_ID", rank),
        ("JAX_NUM_PROCESSES", tasks),
    ];
    all.map(|(name, value)| (name.into(), value.to_string())).into()
}

fn variables(
    plan: &Plan,
    start: &StepStart,
    node: &StepNode,
    place: usize,
    task: &StepTask,
) -> Vec<Variable> {
    let mut all =
        if start.replaces_variables { plan.node_variables.defaults.clone() } else { plan.variables.clone() };
    let ranks = match start.sets_rank_variables && node.gpus.len() <= node.tasks.len() {
        true => rank_variables(start, node, place),
        false => Vec::new(),
    };
    // What the caller's own node has set as defaults is true only there.
    let prefix = format!("{DEFAULTS_VARIABLE}=");
    let listed = start.variables.iter().rev().find_map(|variable| variable.strip_prefix(&prefix));
    let stale: BTreeSet<_> = listed.unwrap_or_default().split(' ').collect();
    let given = start.variables.iter().filter(|it| !stale.contains(it.as_str()) && !it.starts_with(&prefix));
    all.extend(given.filter_map(|variable| split(variable)));
    all.extend(ranks);
    all.extend(task.variables.iter().filter_map(|variable| split(variable)));
    all.extend(plan.node_variables.fixed.iter().cloned());
    let numbers = [
        ("GPULEASE_STEP_ID", start.number),
        ("GPULEASE_STEP_TASKS", start.task_count),
        ("GPULEASE_TASK_RANK", node.tasks[place]),
        ("GPULEASE_TASK_LOCAL_RANK", place as u32),
    ];
    all.extend(numbers.map(|(name, value)| (name.into(), value.to_string())));
    all
}

fn show_only(gpus: &[u32], variables: &mut BTreeMap<String, String>) {
    for (_, list) in variables.iter_mut().filter(|(name, _)| GPU_LISTS.contains(&name.as_str())) {
        let all: Vec<_> = list.split(',').collect();
        *list =
            gpus.iter().filter_map(|&index| all.get(index as usize).copied()).collect::<Vec<_>>().join(",");
    }
    // HIP chooses among those that ROCr has left.
    if variables.contains_key("ROCR_VISIBLE_DEVICES") {
        let from_zero = (0..gpus.len()).map(|index| index.to_string()).collect::<Vec<_>>().join(",");
        variables.extend(
            ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"].map(|name| (name.into(), from_zero.clone())),
        );
    }
}

/// `None` unless the job has a core for each of its CPUs. Otherwise tasks would crowd some cores and leave others idle.
fn pinning(plan: &Plan, cpus: &[u32]) -> Option<Pinning> {
    let cores: Vec<_> = plan.footprint.core_charge.cores.0.iter().copied().collect();
    let own = CpuList(cpus.iter().filter_map(|&index| cores.get(index as usize).copied()).collect());
    let memory_node = plan.pinning.as_ref()?.memory_node;
    (cores.len() >= plan.size.cpus as usize && !own.0.is_empty())
        .then_some(Pinning { cores: own, memory_node })
}

/// For the task at `place` among the node's.
pub fn entry(
    job: &Running,
    part: &Part,
    start: &StepStart,
    place: usize,
    task: &StepTask,
    emptied: BTreeSet<String>,
    channel: Option<RawFd>,
) -> Result<Entry, String> {
    let (plan, node) = (&job.plan, start.node.as_ref().ok_or("the step has no node")?);
    let command = if task.command.is_empty() { &start.command } else { &task.command };
    let (given, has_terminal) = (variables(plan, start, node, place, task), task.terminal.is_some());
    let mut entry = start::outside_container(plan, &job.account, &given, command.clone(), has_terminal, true);
    let mut variables: BTreeMap<_, _> = std::mem::take(&mut entry.variables).into_iter().collect();
    show_only(
        if task.gpus.is_empty() { own_part(&node.gpus, node.gpus_per_task, place) } else { &task.gpus },
        &mut variables,
    );
    variables.extend([part.mark.clone()]);
    variables.extend(start.directory.clone().map(|path| ("PWD".into(), path)));
    variables.extend(start.channel_variable.clone().zip(channel.map(|number| number.to_string())));
    let path = |text: &Option<String>| text.as_ref().map(PathBuf::from);
    let setup = TaskSetup {
        stdin: path(&task.stdin),
        stdout: path(&task.stdout),
        stderr: path(&task.stderr),
        emptied: emptied.into_iter().map(Into::into).collect(),
        fallback_directory: path(&start.fallback_directory),
        pid_variable: start.pid_variable.clone(),
    };
    let entry = Entry {
        variables: variables.into_iter().collect(),
        directory: path(&start.directory).unwrap_or(entry.directory),
        umask: start.umask.or(entry.umask),
        pinning: pinning(plan, own_part(&node.cpus, node.cpus_per_task, place)).or(entry.pinning),
        process_limits: ProcessLimits {
            stack_bytes: start.stack_bytes.or(plan.process_limits.stack_bytes),
            core_bytes: start.core_bytes.or(plan.process_limits.core_bytes),
            open_files: start.open_files.or(plan.process_limits.open_files),
        },
        task: Some(setup),
        ..entry
    };
    match &plan.footprint.container {
        Some(container) => container.wrap(plan, entry, has_terminal, true),
        None => Ok(entry),
    }
}
