#!/bin/bash
# JAX finds its four processes on two nodes with no arguments.
set -eu
cat > total.py <<'END'
import jax
from jax.experimental import multihost_utils

jax.distributed.initialize()
total = multihost_utils.process_allgather(jax.numpy.array(jax.process_index() + 1)).sum()
print(f"rank {jax.process_index()} of {jax.process_count()} has the sum {total}")
END
sbatch --wait --nodes=2 --ntasks-per-node=2 --output=jax.out --wrap 'srun python total.py'
grep -o 'rank . of . has the sum [0-9]*' jax.out | sort | diff - <(printf 'rank %s of 4 has the sum 10\n' 0 1 2 3)
