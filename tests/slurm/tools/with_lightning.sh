#!/bin/bash
# Lightning finds its two nodes, saves on SIGUSR1, requeues its own job, and resumes.
set -eu
id=$(sbatch --parsable <<'END'
#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=1:00:00
#SBATCH --signal=SIGUSR1@90
#SBATCH --output=train.out
#SBATCH --open-mode=append
srun python lightning_training.py
END
)
until [[ -e training || ! $(squeue -h -j "$id") ]]; do sleep 1; done
scancel --signal=USR1 "$id"
while [[ $(squeue -h -j "$id") ]]; do sleep 1; done
grep -o 'rank . of . resumed: \w*' train.out | sort | diff - <(printf 'rank %s of 2 resumed: True\n' 0 1)
