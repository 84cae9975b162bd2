"""Two workers as two jobs, a sum on them, and their cancellation."""

import os
import subprocess
import time

from dask_jobqueue import SLURMCluster
from distributed import Client


def main() -> None:
    options = {"host": "login", "dashboard_address": None}
    with SLURMCluster(
        cores=1, memory="1GB", queue="main", walltime="00:10:00", log_directory="logs", scheduler_options=options
    ) as cluster:
        cluster.scale(jobs=2)
        with Client(cluster) as client:
            client.wait_for_workers(2)
            assert len(set(client.run(lambda: os.environ["SLURM_JOB_ID"]).values())) == 2
            assert client.submit(sum, client.map(lambda n: n * n, range(100))).result() == 328350
    while subprocess.check_output(["squeue", "--noheader", "--me"]):
        time.sleep(1)


if __name__ == "__main__":
    main()
