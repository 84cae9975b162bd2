//! The variables that Slurm gives a job, as far as they are known at its submission. The agent sets the rest.

use super::demand::{Demand, Memory};
use super::layout::{Layout, compress_counts};
use crate::model::SLURM_MARK;
use crate::shim::account::Account;
use crate::slurm::options::Options;
use crate::wire::api;

/// These repeat an option as it was given, so that `srun` inherits it.
const OF_OPTIONS: [(&str, &str); 14] = [
    ("SLURM_JOB_DEPENDENCY", "dependency"),
    ("SLURM_JOB_RESERVATION", "reservation"),
    ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_CPUS_PER_GPU", "cpus-per-gpu"),
    ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
    ("SLURM_NTASKS_PER_GPU", "ntasks-per-gpu"),
    ("SLURM_NTASKS_PER_CORE", "ntasks-per-core"),
    ("SLURM_NTASKS_PER_SOCKET", "ntasks-per-socket"),
    ("SLURM_THREADS_PER_CORE", "threads-per-core"),
    ("SLURM_GPUS", "gpus"),
    ("SLURM_GPUS_PER_NODE", "gpus-per-node"),
    ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
    ("SLURM_GPU_BIND", "gpu-bind"),
    ("SLURM_DISTRIBUTION", "distribution"),
];

fn of_array(indexes: &[u32]) -> Option<[(&'static str, String); 4]> {
    let steps: Vec<_> = indexes.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let step = steps.first().filter(|first| steps.iter().all(|step| step == *first)).unwrap_or(&1);
    Some([
        ("SLURM_ARRAY_TASK_COUNT", indexes.len().to_string()),
        ("SLURM_ARRAY_TASK_MIN", indexes.first()?.to_string()),
        ("SLURM_ARRAY_TASK_MAX", indexes.last()?.to_string()),
        ("SLURM_ARRAY_TASK_STEP", step.to_string()),
    ])
}

/// Each as NAME=VALUE.
pub fn of_job(
    options: &Options,
    demand: &Demand,
    layout: &Layout,
    request: &api::Request,
    array: &[u32],
) -> Vec<String> {
    let cpus_for = |&tasks: &u32| match request.exclusive {
        true => layout.each_node.cpus as u32,
        false => demand.cpus_for(tasks, layout.each_node.gpus) as u32,
    };
    let cpus: Vec<_> = layout.tasks.iter().map(cpus_for).collect();
    // Without a number of tasks, Slurm lists how many would fit.
    let room = cpus.iter().map(|cpus| (cpus / demand.cpus_per_task.unwrap_or(1)).max(1));
    let tasks = match demand.tasks_per_node {
        Some(each) => vec![each; cpus.len()],
        None if demand.counts_tasks() => layout.tasks.clone(),
        None => room.collect(),
    };
    let (nodes, account) = (layout.tasks.len().to_string(), Account::own());
    let host = nix::unistd::gethostname().unwrap_or_default();
    let always = [
        (SLURM_MARK.0, SLURM_MARK.1.into()),
        (
            "SLURM_JOB_NAME",
            options.text("job-name").filter(|name| !name.is_empty()).unwrap_or(request.name()).into(),
        ),
        ("SLURM_JOB_QOS", options.text("qos").unwrap_or("normal").into()),
        ("SLURM_JOB_UID", account.uid.to_string()),
        ("SLURM_JOB_GID", account.gid.to_string()),
        ("SLURM_SUBMIT_DIR", std::env::current_dir().unwrap_or_default().to_string_lossy().into()),
        ("SLURM_SUBMIT_HOST", host.to_string_lossy().into()),
        ("SLURM_NNODES", nodes.clone()),
        ("SLURM_JOB_NUM_NODES", nodes),
        ("SLURM_TASKS_PER_NODE", compress_counts(&tasks)),
        ("SLURM_JOB_CPUS_PER_NODE", compress_counts(&cpus)),
        ("SLURM_CPUS_ON_NODE", cpus[0].to_string()),
        ("SLURM_PRIO_PROCESS", "0".into()),
    ];
    let total = (demand.counts_tasks() || demand.gpus_per_task.is_some())
        .then(|| layout.tasks.iter().sum::<u32>().to_string());
    let memory = demand.memory.and_then(|memory| match memory {
        Memory::PerNode(mib) => Some(("SLURM_MEM_PER_NODE", mib.to_string())),
        Memory::PerCpu(mib) => Some(("SLURM_MEM_PER_CPU", mib.to_string())),
        Memory::PerGpu(mib) => Some(("SLURM_MEM_PER_GPU", mib.to_string())),
        Memory::All => None,
    });
    let optional = [
        total.clone().map(|total| ("SLURM_NTASKS", total)),
        total.map(|total| ("SLURM_NPROCS", total)),
        request.project.clone().map(|name| ("SLURM_JOB_ACCOUNT", name)),
        demand.overcommits.then(|| ("SLURM_OVERCOMMIT", "1".into())),
        memory,
    ];
    let repeated =
        OF_OPTIONS.into_iter().filter_map(|(name, option)| Some((name, options.text(option)?.into())));
    let all = always.into_iter().chain(optional.into_iter().flatten()).chain(repeated);
    all.chain(of_array(array).into_iter().flatten()).map(|(name, value)| format!("{name}={value}")).collect()
}
