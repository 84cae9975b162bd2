"""For each line on stdin, runs a job of short tasks and prints the seconds from submit to the last."""

import os
import sys
import time
from importlib.metadata import version
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def main(slots: int, tasks: int) -> None:
    # The server writes to stdout too.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with LocalCluster(os.getcwd(), WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        print(version("hyperqueue"), file=answers)
        for _ in sys.stdin:
            job = Job()
            for _ in range(tasks):
                job.program(["true"])
            started = time.time()
            client.wait_for_jobs([client.submit(job)])
            # That looks only once a second. A task's output file is made just before it starts.
            print(max(path.stat().st_mtime for path in Path().glob("*.stdout")) - started, file=answers)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
