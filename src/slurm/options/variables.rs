//! The environment variables that stand for options.

use super::Tool;

// `NAME` is the option of the same name, and `NAME=option` another. A later one wins over an earlier one.
const FOR_ALL: &str = "ACCOUNT ACCTG_FREQ BURST_BUFFER=bb CLUSTERS CONSTRAINT CORE_SPEC CPUS_PER_GPU DELAY_BOOT \
    EXCLUSIVE GPU_BIND GPU_FREQ GPUS GPUS_PER_NODE GPUS_PER_TASK GRES GRES_FLAGS HINT MEM_BIND MEM_PER_CPU \
    MEM_PER_GPU MEM_PER_NODE=mem NETWORK NO_KILL OVERCOMMIT PARTITION POWER PROFILE QOS REQ_SWITCH=switches \
    RESERVATION SIGNAL SPREAD_JOB THREAD_SPEC THREADS_PER_CORE TIMELIMIT=time USE_MIN_NODES WCKEY";
const FOR_SBATCH: &str = "ARRAY_INX=array BATCH CONTAINER DISTRIBUTION ERROR EXPORT GET_USER_ENV IGNORE_PBS INPUT \
    JOB_NAME NO_REQUEUE OPEN_MODE OUTPUT REQUEUE WAIT WAIT_ALL_NODES";
const FOR_SALLOC: &str = "BELL CONTAINER IMMEDIATE KILL_CMD=kill-command NO_BELL WAIT_ALL_NODES";
const FOR_SRUN: &str = "BCAST BCAST_EXCLUDE COMPRESS CPU_BIND CPU_FREQ_REQ=cpu-freq DEPENDENCY DISABLE_STATUS \
    DISTRIBUTION EPILOG EXACT EXPORT_ENV=export IMMEDIATE JOB_ID=jobid JOB_NAME NNODES=nodes JOB_NUM_NODES=nodes \
    KILL_BAD_EXIT=kill-on-bad-exit LABELIO=label MPI_TYPE=mpi NPROCS=ntasks NTASKS NTASKS_PER_CORE NTASKS_PER_GPU \
    NTASKS_PER_NODE OPEN_MODE OVERLAP PROLOG REMOTE_CWD=chdir RESV_PORTS SEND_LIBS STDERRMODE=error \
    STDINMODE=input STDOUTMODE=output STEP_GRES=gres TASK_EPILOG TASK_PROLOG THREADS UNBUFFEREDIO=unbuffered WAIT \
    WHOLE WORKING_DIR=chdir";

/// Each variable that `tool` reads, with its option.
pub fn variables_of(tool: Tool) -> Vec<(String, String)> {
    let lists: &[(&str, &str)] = match tool {
        Tool::Sbatch => &[("SLURM", "CLUSTERS HINT"), ("SBATCH", FOR_ALL), ("SBATCH", FOR_SBATCH)],
        Tool::Salloc => &[("SLURM", "CLUSTERS HINT"), ("SALLOC", FOR_ALL), ("SALLOC", FOR_SALLOC)],
        Tool::Srun => {
            &[("SLURM", FOR_ALL), ("SLURM", FOR_SRUN), ("SRUN", "CONTAINER CPUS_PER_TASK EXPORT_ENV=export")]
        }
    };
    let entries = lists.iter().flat_map(|(prefix, list)| list.split(' ').map(move |entry| (prefix, entry)));
    let named = entries.map(|(prefix, entry)| match entry.split_once('=') {
        Some((name, option)) => (format!("{prefix}_{name}"), option.into()),
        None => (format!("{prefix}_{entry}"), entry.to_lowercase().replace('_', "-")),
    });
    named.collect()
}

/// Whether this value of its variable turns on an option that takes no argument.
pub fn turns_on(value: &str) -> bool {
    value.is_empty()
        || value.eq_ignore_ascii_case("yes")
        || value.parse::<i64>().is_ok_and(|number| number != 0)
}
