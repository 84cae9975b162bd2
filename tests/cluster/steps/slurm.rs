//! MPI programs, `sbcast` and login shells in Slurm scripts. `tests/slurm` compares the rest of `srun` with Slurm's own.

use std::process::Command;

use super::Lab;
use crate::harness::{Cluster, Run, skip};

const SUM: &str = r#"#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
    int rank, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d on node %s: %d\n", rank, getenv("GPULEASE_NODE_RANK"), sum);
    return MPI_Finalize();
}"#;

const EXCHANGE: &str = r#"#include <slurm/pmi2.h>
#include <stdio.h>
int main(void) {
    int spawned, size, rank, application, length, found;
    char job[64], key[64], value[64], nodes[256];
    if (PMI2_Init(&spawned, &size, &rank, &application) || PMI2_Job_GetId(job, sizeof job)) return 1;
    sprintf(key, "key%d", rank);
    sprintf(value, "from %d", rank);
    if (PMI2_KVS_Put(key, value) || PMI2_KVS_Fence()) return 2;
    sprintf(key, "key%d", (rank + 1) % size);
    if (PMI2_KVS_Get(job, PMI2_ID_NULL, key, value, sizeof value, &length)) return 3;
    if (PMI2_Info_GetJobAttr("PMI_process_mapping", nodes, sizeof nodes, &found)) return 4;
    printf("%d of %d: %s %s\n", rank, size, value, nodes);
    return PMI2_Finalize();
}"#;

/// What `launcher` prints, in order, as it runs the program on two nodes. `None` if that cannot be compiled here.
fn output_of(launcher: &str, compile: &str, source: &str) -> Option<String> {
    let lab = Lab::new(Cluster::single("2x1xH100"));
    lab.cluster.write("work/program.c", source);
    if Command::new("sh").args(["-c", compile]).current_dir(lab.cluster.file("work")).run().code != 0 {
        skip(&format!("`{compile}` fails"));
        return None;
    }
    let script =
        format!("#!/bin/sh\n#SBATCH -N2 --ntasks-per-node=2 -o out -e err\n{launcher} ./program | sort\n");
    lab.cluster.write("work/job.sh", &script);
    lab.command("slurm sbatch --wait job.sh").env("HOME", lab.cluster.file("work")).run().exits(0);
    eprintln!("{}", lab.read("err"));
    Some(lab.read("out"))
}

#[test]
fn mpirun_starts_its_ranks_across_the_jobs_nodes() {
    // Simulated nodes share a machine, and so its cores and its shared memory.
    let mpirun = "mpirun.openmpi --bind-to none --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo";
    let Some(out) = output_of(mpirun, "mpicc.openmpi program.c -o program", SUM) else { return };
    assert_eq!(out, "rank 0 on node 0: 6\nrank 1 on node 0: 6\nrank 2 on node 1: 6\nrank 3 on node 1: 6\n");
}

#[test]
fn tasks_exchange_values_through_pmi2() {
    let Some(out) = output_of("srun --mpi=pmi2", "cc program.c -lpmi2 -o program", EXCHANGE) else { return };
    let expected = (0..4).map(|rank| format!("{rank} of 4: from {} (vector,(0,2,2))\n", (rank + 1) % 4));
    assert_eq!(out, expected.collect::<String>());
}

#[test]
fn a_login_shell_keeps_slurms_commands_and_tasks_lie_as_the_job_says() {
    let lab = Lab::new(Cluster::single("2x1xH100"));
    let script = "#!/bin/bash -l\n#SBATCH -N2 -n4 -o out -e err\n\
        echo $1 $SLURM_TASKS_PER_NODE; srun printenv SLURM_NODEID | sort | xargs; exit 3\n";
    lab.cluster.write("work/job.sh", script);
    lab.command("slurm sbatch --wait job.sh word").env("HOME", lab.cluster.file("work")).run().exits(3);
    assert_eq!(lab.read("out"), "word 3,1\n0 0 0 1\n", "{}", lab.read("err"));
}

#[test]
fn sbcast_copies_a_file_whole_and_replaces_one_only_if_forced() {
    let lab = Lab::new(Cluster::single("2x1xH100"));
    let script = "#!/bin/sh\n#SBATCH -N2 -o out -e err\nseq 200000 > source; chmod 750 source; echo old > copy\n\
        sbcast source copy || cat copy; sbcast -f source copy && cmp source copy && stat -c %a copy*\n";
    lab.cluster.write("work/job.sh", script);
    lab.command("slurm sbatch --wait job.sh").run().exits(0);
    assert_eq!(lab.read("out"), "old\n750\n", "{}", lab.read("err"));
    assert!(lab.read("err").contains("File exists"));
}
