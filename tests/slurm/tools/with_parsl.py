"""A block of two nodes, whose workers `srun` starts, and its cancellation."""

import subprocess
import time

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


def square(number: int) -> tuple[int, str]:
    """Returns only once a task has started on each node."""
    import socket
    import time
    from pathlib import Path

    Path(f"host-{socket.gethostname()}").touch()
    while len(list(Path().glob("host-*"))) < 2:
        time.sleep(0.2)
    return number * number, socket.gethostname()


def main() -> None:
    provider = SlurmProvider("main", nodes_per_block=2, max_blocks=1, launcher=SrunLauncher())
    executor = HighThroughputExecutor(address="10.77.0.10", max_workers_per_node=1, provider=provider)
    with parsl.load(parsl.Config(executors=[executor])):
        results = [future.result() for future in [parsl.python_app(square)(number) for number in range(6)]]
        assert sum(value for value, _ in results) == 55
        assert len({host for _, host in results}) == 2
        while [status.state.name for status in provider.status(list(provider.resources))] != ["RUNNING"]:
            time.sleep(1)
    while subprocess.check_output(["squeue", "--noheader", "--me"]):
        time.sleep(1)


if __name__ == "__main__":
    main()
