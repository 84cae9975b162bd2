#!/bin/bash
# The steps of Ray's template for Slurm: a head and a worker as steps in the background, and then the driver.
set -eu
cat > driver.py <<'END'
import socket, time
import ray

ray.init(address="auto")
while ray.cluster_resources().get("GPU") != 2:
    time.sleep(0.5)

@ray.remote(num_gpus=1)
class Holder:
    def host(self):
        return socket.gethostname()

holders = [Holder.remote(), Holder.remote()]
print("hosts:", len(set(ray.get([holder.host.remote() for holder in holders]))))
END
sbatch --wait <<'END'
#!/bin/bash
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-task=1
#SBATCH --output=ray.out
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
address=$(srun --nodes=1 --ntasks=1 -w "${hosts[0]}" hostname --ip-address)
# These nodes share one machine's memory and /tmp.
export RAY_TMPDIR=$HOME
small=(--num-cpus=1 --num-gpus=1 --object-store-memory=100000000 --block)
srun --nodes=1 --ntasks=1 -w "${hosts[0]}" ray start --head --node-ip-address="$address" --port=6379 "${small[@]}" &
until grep -q 'Ray runtime started' ray.out; do sleep 1; done
for host in "${hosts[@]:1}"; do
    srun --nodes=1 --ntasks=1 -w "$host" ray start --address "$address:6379" "${small[@]}" &
done
python -u driver.py
END
grep -qx 'hosts: 2' ray.out
