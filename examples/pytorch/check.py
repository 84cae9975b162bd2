"""Shows, on a throwaway cluster, that train.py loses nothing to preemption or to a lost node.

It needs `gpulease` and `torchrun` on the PATH, and must be run by a Python that has PyTorch.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from harness import cluster, gpulease, show, until

TRAIN = str(Path(__file__).resolve().with_name("train.py"))
PATIENCE = 300


def await_checkpoint(job: str, attempt: int) -> None:
    def has_saved() -> bool:
        return "saved step" in gpulease("logs", job, "--rank", "0").partition(f"attempt {attempt},")[2]

    until(f"attempt {attempt} has saved", has_saved, PATIENCE, pause=0.1)


def weights(job: str, attempts: int) -> str:
    gpulease("wait", job, "--timeout", f"{PATIENCE}s")
    log = subprocess.run(["gpulease", "logs", job], check=False, capture_output=True, text=True).stdout
    print(*(f"  {line}" for line in log.splitlines() if line.startswith(("attempt", "weights"))), sep="\n")
    if show(job)["attempt"] != attempts:
        sys.exit(f"expected {attempts} attempts: {show(job)['job']['past']}")
    return log.rpartition("weights ")[2].split()[0]


def preempted_twice() -> bool:
    def train(name: str) -> str:
        print(f"{name}:")
        return gpulease("submit", "--node", "sim-1", "--", "sh", "-c", f'"$0" "$1" {name}; true', sys.executable, TRAIN)

    expected = weights(train("undisturbed"), attempts=1)
    job = train("preempted")
    for attempt in (1, 2):
        await_checkpoint(job, attempt)
        gpulease("submit", "--wait", "--node", "sim-1", "--priority", "1", "--", "true")
    return weights(job, attempts=3) == expected


def processes_of(job: str, rank: int) -> list[int]:
    """All that are below the shim of that node."""
    found = [int(gpulease("exec", job, "--rank", str(rank), "--", "sh", "-c", "echo $PPID"))]
    for pid in found:
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += map(int, children.read_text().split())
    return found[1:]


def power_off(node: str, job: str) -> int:
    """Stops the agent of the job's second node, and kills its part of the job. Returns the agent's pid."""
    doomed = processes_of(job, 1)
    agent = int(Path(f"cluster/agent-{node.removeprefix('sim-')}/pid").read_text())
    os.kill(agent, signal.SIGSTOP)
    for pid in doomed:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return agent


def node_lost() -> bool:
    def train(name: str) -> str:
        print(f"{name}:")
        return gpulease("submit", "--nodes", "2", "--ttl", "10s", "--retries", "0", "--", "torchrun", TRAIN, name)

    expected = weights(train("two-nodes"), attempts=1)
    job = train("one-of-them-lost")
    await_checkpoint(job, 1)
    agent = power_off(show(job)["slices"][1]["node"], job)
    try:
        return weights(job, attempts=2) == expected
    finally:
        os.kill(agent, signal.SIGCONT)


def main() -> None:
    with cluster(*["1xT4"] * 3, coordinators=3):
        are_same = [preempted_twice(), node_lost()]
    if not all(are_same):
        sys.exit("the weights differ")
    print("Both ended with the same weights as their undisturbed runs.")


if __name__ == "__main__":
    main()
