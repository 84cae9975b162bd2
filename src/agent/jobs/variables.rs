//! The variables that tell a job, and the frameworks in it, what it has.

use std::path::Path;

use crate::agent::{devices_of, is_share, list, named};
use crate::device::Device;
use crate::model::DEFAULTS_VARIABLE;
use crate::shim::Variable;
use crate::wire::api;

/// What a process needs beside its framework's pool: its CUDA context, and the code and handles of libraries.
const CONTEXT_MIB: u64 = 768;
/// JAX refuses to start if this is set together with the older name, which all its versions read.
const NEWER_JAX_FRACTION: &str = "XLA_CLIENT_MEM_FRACTION";

/// The `defaults` that the job's `own` variables leave, and the list of their names.
pub fn listed_as_defaults(mut defaults: Vec<Variable>, own: &[Variable]) -> Vec<Variable> {
    defaults.retain(|(name, _)| own.iter().all(|(own_name, _)| own_name != name));
    let listed = defaults
        .iter()
        .filter(|(_, value)| !value.contains(' '))
        .map(|(name, value)| format!("{name}={value}"));
    let listed = (DEFAULTS_VARIABLE.into(), listed.collect::<Vec<_>>().join(" "));
    defaults.into_iter().chain([listed]).collect()
}

pub fn for_node(node: &str, tmp: &Path) -> Vec<Variable> {
    named([("HOSTNAME", node.into()), ("TMPDIR", tmp.to_string_lossy().into())])
}

/// A gang's command runs once on each node, as under `mpirun -npernode 1`, and these are the variables of that.
/// JAX and Accelerate know no other neutral way to learn a rank: Slurm's variables would make many programs expect Slurm.
fn for_gang(launch: &api::Launch, gpus: usize, host: &str) -> Vec<Variable> {
    let (nodes, rank) = (launch.nodes.len().to_string(), launch.rank.to_string());
    let always = [
        ("OMPI_COMM_WORLD_SIZE", nodes.clone()),
        ("OMPI_COMM_WORLD_RANK", rank.clone()),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "1".into()),
        ("OMPI_COMM_WORLD_LOCAL_RANK", "0".into()),
        // JAX only tests that this is there, and Open MPI takes an empty one for none.
        ("OMPI_MCA_orte_hnp_uri", String::new()),
        // Otherwise JAX would use only the GPU of its local rank.
        ("JAX_LOCAL_DEVICE_IDS", list(0..gpus.max(1))),
    ];
    // With one GPU on each node, `accelerate launch` starts no torchrun, which would set these.
    let without_launcher =
        [("WORLD_SIZE", nodes), ("RANK", rank), ("LOCAL_WORLD_SIZE", "1".into()), ("LOCAL_RANK", "0".into())];
    // With more, it gives its torchrun the port 29500, where the nodes could meet another user's job. This overrides that port.
    let endpoint = (gpus > 1).then(|| ("PET_RDZV_ENDPOINT", format!("{host}:{}", launch.first_port)));
    named(always.into_iter().chain(without_launcher.into_iter().filter(|_| gpus == 1)).chain(endpoint))
}

/// What OpenMP, torchrun, Lightning, Accelerate and JAX read.
pub fn for_frameworks(
    launch: &api::Launch,
    program: &api::Program,
    gpus: usize,
    cores: usize,
    own: &[Variable],
) -> Vec<Variable> {
    // Programs take these over what Slurm's variables say, and would count nodes where they should count tasks.
    if program.slurm_commands {
        return Vec::new();
    }
    let (nodes, rank) = (launch.nodes.len().to_string(), launch.rank.to_string());
    let address = if launch.nodes.len() > 1 { launch.first_address.clone() } else { "127.0.0.1".into() };
    let host = if address.contains(':') { format!("[{address}]") } else { address.clone() };
    let is_gang =
        launch.nodes.len() > 1 && !program.first_node_only && !super::slurm_variables::has_mark(own);
    let always = named([
        // Launchers start a process for each GPU, and each of those would start this many threads.
        ("OMP_NUM_THREADS", (cores / gpus.max(1)).max(1).to_string()),
        ("PET_NNODES", nodes.clone()),
        ("PET_NPROC_PER_NODE", gpus.max(1).to_string()),
        ("PET_NODE_RANK", rank.clone()),
        ("PET_MASTER_ADDR", address.clone()),
        ("PET_MASTER_PORT", launch.first_port.to_string()),
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", launch.grace_ms.div_ceil(1_000).to_string()),
        ("MASTER_ADDR", address),
        ("MASTER_PORT", launch.first_port.to_string()),
        ("NODE_RANK", rank.clone()),
        ("JAX_COORDINATOR_ADDRESS", format!("{host}:{}", launch.first_port + 1)),
        ("JAX_NUM_PROCESSES", nodes),
        ("JAX_PROCESS_ID", rank),
    ]);
    [always, if is_gang { for_gang(launch, gpus, &host) } else { Vec::new() }].concat()
}

pub fn about_the_job(launch: &api::Launch) -> Vec<Variable> {
    let always = [
        ("GPULEASE_ID", launch.id.to_string()),
        ("GPULEASE_TOKEN", launch.token.to_string()),
        ("GPULEASE_ATTEMPT", launch.attempt.to_string()),
        ("GPULEASE_NODES", list(&launch.nodes)),
        ("GPULEASE_NODE_RANK", launch.rank.to_string()),
    ];
    let array = launch.array.map(|id| {
        [("GPULEASE_ARRAY_ID", id.to_string()), ("GPULEASE_ARRAY_INDEX", launch.array_index().to_string())]
    });
    let memory = devices_of(launch).iter().map(|device| device.memory_mib).min();
    let memory = memory.map(|mib| ("GPULEASE_GPU_MEMORY_MIB", mib.to_string()));
    named(always.into_iter().chain(array.into_iter().flatten()).chain(memory))
}

/// JAX and TensorFlow take most of a GPU at their start unless they are told not to. The job's `own`
/// variables win over these.
pub fn for_share(leased: &api::Device, gpu: &Device, own: &[Variable]) -> Vec<Variable> {
    if !is_share(leased) {
        return Vec::new();
    }
    let pool_mib = (leased.memory_mib - CONTEXT_MIB.min(leased.memory_mib / 2)).max(1);
    // JAX's fraction is of all the GPU's memory, of which a lease's is not.
    let total_mib = gpu.total_mib.map_or(leased.memory_mib as f64 / leased.fraction, |mib| mib as f64);
    let fraction = ((pool_mib as f64 / total_mib * 1e4).floor() / 1e4).max(1e-4);
    let has_own_fraction = own.iter().any(|(name, _)| name == NEWER_JAX_FRACTION);
    let jax = (!has_own_fraction).then(|| ("XLA_PYTHON_CLIENT_MEM_FRACTION", fraction.to_string()));
    let tensorflow = [
        ("TF_FORCE_GPU_ALLOW_GROWTH", "true".into()),
        ("TF_PER_DEVICE_MEMORY_LIMIT_MB", pool_mib.to_string()),
    ];
    named(jax.into_iter().chain(tensorflow))
}
