"""For each line on stdin, runs a job of short tasks and prints the seconds from submit to all done."""

import sys
import time
from importlib.metadata import version
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def main(slots: int, tasks: int) -> None:
    with LocalCluster(Path.cwd(), WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        print(version("hyperqueue"), flush=True)
        for _ in sys.stdin:
            job = Job()
            for _ in range(tasks):
                job.program(["true"])
            started = time.monotonic()
            client.wait_for_jobs([client.submit(job)])
            print(time.monotonic() - started, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
