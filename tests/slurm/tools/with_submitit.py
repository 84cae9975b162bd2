"""An array, a job on two nodes, a failure, a cancel, and a job that checkpoints and requeues itself."""

import socket
import time
from pathlib import Path
from typing import Any

import submitit


def executor(**parameters: object) -> Any:
    made = submitit.AutoExecutor(folder="logs")
    assert made.cluster == "slurm", "submitit has not found Slurm"
    made.update_parameters(timeout_min=10, **parameters)
    return made


def place() -> tuple[int, int, int, str]:
    job = submitit.JobEnvironment()
    assert job.hostnames[job.node] == socket.gethostname()
    return job.global_rank, job.local_rank, job.node, socket.gethostname()


class Training:
    def __init__(self) -> None:
        self.saves = 0

    def __call__(self) -> int:
        Path("training").touch()
        time.sleep(0 if self.saves else 600)
        return self.saves

    def checkpoint(self) -> Any:
        self.saves += 1
        return submitit.helpers.DelayedSubmission(self)


def main() -> None:
    array = executor(slurm_array_parallelism=2, gpus_per_node=1, mem_gb=1).map_array(pow, [2, 3, 4], [2, 2, 2])
    assert [job.result() for job in array] == [4, 9, 16]

    places = executor(nodes=2, tasks_per_node=2, gpus_per_node=2, cpus_per_task=2).submit(place).results()
    assert [it[:3] for it in places] == [(0, 0, 0), (1, 1, 0), (2, 0, 1), (3, 1, 1)], places
    assert len({it[3] for it in places}) == 2, places

    assert "ZeroDivisionError" in str(executor().submit(divmod, 1, 0).exception())

    sleeper = executor().submit(time.sleep, 600)
    sleeper.cancel()
    while not sleeper.get_info("force").get("State", "").startswith("CANCELLED"):
        time.sleep(1)

    training = executor().submit(Training())
    while not Path("training").exists():
        time.sleep(0.2)
    training._interrupt(timeout=True)  # submitit's own way to try the signal of a time limit.
    assert training.result() == 1
    while training.get_info("force")["State"] != "COMPLETED":
        time.sleep(1)


if __name__ == "__main__":
    main()
