//! The variables that Slurm gives a step and each of its tasks.

use std::net::UdpSocket;

use super::request::is_typed;
use crate::config::ClientConfig;
use crate::launch;
use crate::model::{DEFAULTS_VARIABLE, SLURM_MARK, host_list, limits};
use crate::process::inherited;
use crate::slurm::allocation::layout::compress_counts;
use crate::slurm::batch::environment::export_items;
use crate::slurm::options::Options;
use crate::wire::api::{Lease, Step, StepNode};

/// A step without GPUs must not have those of the step that has started it.
const OF_GPUS: [&str; 2] = ["SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"];
const OF_OPTIONS: [(&str, &str); 6] = [
    ("SLURM_JOB_NAME", "job-name"),
    ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
    ("SLURM_NTASKS_PER_GPU", "ntasks-per-gpu"),
    ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
    ("SLURM_CPUS_PER_GPU", "cpus-per-gpu"),
];

fn assigned(pairs: impl IntoIterator<Item = (&'static str, String)>) -> Vec<String> {
    pairs.into_iter().map(|(name, value)| format!("{name}={value}")).collect()
}

fn listed(numbers: impl IntoIterator<Item = u32>) -> String {
    numbers.into_iter().map(|number| number.to_string()).collect::<Vec<_>>().join(",")
}

/// Whether this process has the variables of `job`.
fn is_described(job: &Lease) -> bool {
    std::env::var("SLURM_JOB_ID").is_ok_and(|id| id == job.id.to_string())
}

/// The job's CPUs on each of its nodes. Its variable can have fewer than it holds, since it holds the same on each.
pub fn cpus_of(job: &Lease, of_new_job: &[String]) -> Vec<u32> {
    let run = |item: &str| {
        let (cpus, times) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        Some(vec![cpus.parse().ok()?; times.parse::<u32>().ok()?.min(limits::NODES_PER_LEASE) as usize])
    };
    let planned = of_new_job.iter().find_map(|variable| variable.strip_prefix("SLURM_JOB_CPUS_PER_NODE="));
    let told = std::env::var("SLURM_JOB_CPUS_PER_NODE")
        .ok()
        .filter(|_| is_described(job))
        .or(planned.map(Into::into));
    let told =
        told.and_then(|list| list.split(',').map(run).collect::<Option<Vec<_>>>()).map(|runs| runs.concat());
    let held = || job.slices.iter().map(|slice| slice.cpu_milli.div_ceil(1_000).max(1) as u32).collect();
    told.filter(|cpus: &Vec<u32>| cpus.len() == job.slices.len()).unwrap_or_else(held)
}

/// Those that describe a job to a process outside it.
pub fn of_running_job(job: &Lease) -> Vec<String> {
    let (id, nodes) =
        (job.id.to_string(), host_list::compress(job.slices.iter().map(|slice| slice.node.as_str())));
    let request = job.request.clone().unwrap_or_default();
    assigned([
        (SLURM_MARK.0, SLURM_MARK.1.into()),
        ("SLURM_JOB_ID", id.clone()),
        ("SLURM_JOBID", id),
        ("SLURM_JOB_NAME", request.name().into()),
        ("SLURM_JOB_USER", job.job.as_ref().map(|job| job.run_as.clone()).unwrap_or_default()),
        ("SLURM_JOB_PARTITION", job.queue.clone()),
        ("SLURM_JOB_NUM_NODES", job.slices.len().to_string()),
        ("SLURM_JOB_NODELIST", nodes.clone()),
        ("SLURM_NODELIST", nodes),
    ])
}

/// What the tasks take over from this process. `of_new_job` has Slurm's variables for a job that it has just made.
pub fn exported(options: &Options, job: &Lease, of_new_job: &[String]) -> Vec<String> {
    let items = export_items(options.text("export").unwrap_or("ALL"));
    let takes_all = items.iter().any(|item| item.eq_ignore_ascii_case("ALL"));
    let is_on_its_node = std::env::var("GPULEASE_ID").is_ok_and(|id| id == job.id.to_string());
    let is_wanted = |name: &str| match name.starts_with("SLURM_") || items.contains(&name) {
        true => !OF_GPUS.contains(&name),
        // It tells each node which of the others are true only here.
        false if name == DEFAULTS_VARIABLE => is_on_its_node,
        false => takes_all && (is_on_its_node || crate::slurm::batch::environment::is_exported(name)),
    };
    let mut variables = launch::own_variables();
    variables.retain(|variable| variable.split_once('=').is_some_and(|(name, _)| is_wanted(name)));
    variables.extend(
        items.iter().filter(|item| item.find('=').is_some_and(|at| at > 0)).map(|item| item.to_string()),
    );
    if !is_described(job) {
        variables.push(format!("SLURM_JOB_CPUS_PER_NODE={}", compress_counts(&cpus_of(job, of_new_job))));
        variables.extend(of_new_job.iter().cloned().chain(of_running_job(job)));
    }
    variables
}

/// The address from which this machine reaches the cluster. Connecting a datagram socket sends nothing.
fn own_address(config: &ClientConfig) -> Option<String> {
    let through = |any| {
        UdpSocket::bind(any).and_then(|socket| socket.connect(&config.endpoints[0]).and(socket.local_addr()))
    };
    through("0.0.0.0:0").or_else(|_| through("[::]:0")).ok().map(|address| address.ip().to_string())
}

pub fn of_step(options: &Options, config: &ClientConfig, job: &Lease, step: &Step) -> Vec<String> {
    let names = step.nodes.iter().map(|node| job.slices[node.rank as usize].node.as_str());
    let counts = compress_counts(&step.nodes.iter().map(|node| node.tasks.len() as u32).collect::<Vec<_>>());
    let (tasks, nodes) = (step.tasks.to_string(), step.nodes.len().to_string());
    let usual = if step.tasks as usize > step.nodes.len() { "block" } else { "cyclic" };
    let mut variables = vec![
        ("SLURM_STEP_ID", step.number.to_string()),
        ("SLURM_STEPID", step.number.to_string()),
        ("SLURM_STEP_NODELIST", host_list::compress(names)),
        ("SLURM_STEP_NUM_NODES", nodes.clone()),
        ("SLURM_STEP_NUM_TASKS", tasks.clone()),
        ("SLURM_STEP_TASKS_PER_NODE", counts.clone()),
        ("SLURM_DISTRIBUTION", options.text("distribution").unwrap_or(usual).into()),
        ("SLURM_TOPOLOGY_ADDR_PATTERN", "node".into()),
    ];
    if !options.has("preserve-env") {
        variables.extend([("SLURM_NTASKS", tasks.clone()), ("SLURM_NPROCS", tasks)]);
        variables.extend([("SLURM_NNODES", nodes), ("SLURM_TASKS_PER_NODE", counts)]);
    }
    let is_repeated = |option| is_typed(options, option) || option == "cpus-per-task";
    let repeated = OF_OPTIONS.into_iter().filter(|(_, option)| is_repeated(option));
    variables.extend(repeated.filter_map(|(name, option)| Some((name, options.text(option)?.into()))));
    variables.extend(inherited::umask().map(|umask| ("SLURM_UMASK", format!("{umask:04o}"))));
    if let Some(address) = own_address(config) {
        variables
            .extend(["SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"].map(|name| (name, address.clone())));
    }
    assigned(variables)
}

/// For the node at `place` among the step's. `cpus` are the job's there.
pub fn of_node(job: &Lease, node: &StepNode, place: usize, cpus: u32) -> Vec<String> {
    let slice = &job.slices[node.rank as usize];
    let mut indexes: Vec<_> = slice.devices.iter().map(|device| device.index).collect();
    indexes.sort_unstable();
    let mut variables = vec![
        ("SLURMD_NODENAME", slice.node.clone()),
        ("SLURM_TOPOLOGY_ADDR", slice.node.clone()),
        ("SLURM_NODEID", place.to_string()),
        ("SLURM_GTIDS", listed(node.tasks.iter().copied())),
        ("SLURM_CPUS_ON_NODE", if node.cpus.is_empty() { cpus } else { node.cpus.len() as u32 }.to_string()),
    ];
    if !node.gpus.is_empty() {
        let own = listed(node.gpus.iter().filter_map(|&gpu| indexes.get(gpu as usize).copied()));
        variables.extend(OF_GPUS.into_iter().zip([own, node.gpus.len().to_string()]));
    }
    assigned(variables)
}

pub fn of_task(rank: u32, place: usize) -> Vec<String> {
    assigned([("SLURM_PROCID", rank.to_string()), ("SLURM_LOCALID", place.to_string())])
}
