//! For a job that was submitted as to Slurm: the variables that its submitter could not know. `slurm::allocation` sets the rest.

use crate::agent::{devices_of, list, named};
use crate::model::{SLURM_MARK, host_list};
use crate::shim::Variable;
use crate::wire::api;

/// Jobs that the last release made of Slurm scripts have the mark, and run on each node without Slurm's commands.
pub fn has_mark(own: &[Variable]) -> bool {
    own.iter().any(|(name, value)| (name.as_str(), value.as_str()) == SLURM_MARK)
}

pub fn for_slurm(launch: &api::Launch, program: &api::Program, own: &[Variable]) -> Vec<Variable> {
    if !has_mark(own) {
        return Vec::new();
    }
    let (node, gpus) =
        (launch.nodes.get(launch.rank as usize).cloned().unwrap_or_default(), devices_of(launch));
    let nodes = match program.slurm_commands {
        true => host_list::compress(launch.nodes.iter().map(String::as_str)),
        false => list(&launch.nodes),
    };
    let mut variables = vec![
        ("SLURM_JOBID", launch.id.to_string()),
        ("SLURM_JOB_NODELIST", nodes.clone()),
        ("SLURM_NODELIST", nodes),
        ("SLURMD_NODENAME", node.clone()),
    ];
    if program.slurm_commands {
        variables.extend([
            ("SLURM_JOB_ID", launch.id.to_string()),
            ("SLURM_JOB_USER", launch.run_as.clone()),
            ("SLURM_JOB_PARTITION", launch.queue.clone()),
            ("SLURM_TOPOLOGY_ADDR", node),
            ("SLURM_TOPOLOGY_ADDR_PATTERN", "node".into()),
        ]);
    } else {
        variables
            .extend([("SLURM_NODEID", launch.rank.to_string()), ("SLURM_PROCID", launch.rank.to_string())]);
    }
    if !gpus.is_empty() || !program.slurm_commands {
        let mut indexes: Vec<_> = gpus.iter().map(|gpu| gpu.index).collect();
        indexes.sort();
        variables.extend([("SLURM_GPUS_ON_NODE", gpus.len().to_string()), ("SLURM_JOB_GPUS", list(indexes))]);
    }
    if let Some(id) = launch.array {
        let index = launch.array_index().to_string();
        variables.extend([("SLURM_ARRAY_JOB_ID", id.to_string()), ("SLURM_ARRAY_TASK_ID", index)]);
    }
    variables.extend((launch.attempt > 1).then(|| ("SLURM_RESTART_COUNT", (launch.attempt - 1).to_string())));
    named(variables)
}
