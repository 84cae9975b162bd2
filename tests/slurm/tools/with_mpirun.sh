#!/bin/bash
# Open MPI's mpirun takes its nodes and slots from the job, and its ranks add up a number.
set -eu
cat > total.c <<'END'
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    int rank, size, sum;
    char host[64];
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    printf("rank %d of %d on %s has the sum %d\n", rank, size, host, sum);
    return MPI_Finalize();
}
END
mpicc total.c -o total
# The site's nodes claim more cores than the machine has.
export OMPI_MCA_hwloc_base_binding_policy=none
sbatch --wait -w 'n[1-3]' --ntasks-per-node=2 --output=mpi.out --wrap 'mpirun ./total'
grep ^rank mpi.out | sort | diff - <(printf 'rank %s of 6 on %s has the sum 15\n' 0 n1 1 n1 2 n2 3 n2 4 n3 5 n3)
