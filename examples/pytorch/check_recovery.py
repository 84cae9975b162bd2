"""Shows, on a throwaway cluster, that train.py on four nodes survives a stopped rank, a killed rank and a lost node.

Nobody acts on the job, and it ends with the weights of an undisturbed run. It needs `gpulease` and `torchrun` on the
PATH, and checks the Python stacks too if `py-spy` is there.
"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from check import TRAIN, await_checkpoint, power_off, processes_of, weights

from harness import cluster, expect, gpulease, show


def train(name: str) -> str:
    print(f"{name}:", flush=True)
    flags = ["--nodes=4", "--stall=20s", "--stall-start=5m", "--ttl=20s", "--grace=20s"]
    return gpulease("submit", *flags, "--", "torchrun", TRAIN, name)


def nodes_of(job: str) -> list[str]:
    return [str(part["node"]) for part in show(job)["slices"]]


def signal_rank(job: str, rank: int, number: signal.Signals) -> None:
    """Signals the trainer, and not the torchrun above it."""
    for pid in processes_of(job, rank):
        if b"TORCHELASTIC_RUN_ID=" in Path(f"/proc/{pid}/environ").read_bytes():
            os.kill(pid, number)
            return
    sys.exit(f"rank {rank} has no trainer")


def check_evidence(job: str, node: str) -> None:
    expect("the stopped rank is named", f"rank 2 on {node} was stopped" in str(show(job)), True)
    log = subprocess.run(["gpulease", "logs", job, "--rank=2"], check=True, capture_output=True, text=True)
    evidence = (log.stdout + log.stderr).partition("the job has hung")[2]
    expect("its log has its state", "rank 2: stopped" in evidence, True)
    if shutil.which("py-spy"):
        expect("its log has its stack", "main (train.py:" in evidence, True)


def main() -> None:
    with cluster(*["1xT4"] * 5):
        expected = weights(train("undisturbed"), attempts=1)
        job = train("disturbed")
        await_checkpoint(job, 1)
        first = nodes_of(job)
        signal_rank(job, 2, signal.SIGSTOP)

        await_checkpoint(job, 2)
        expect("after the hang, it has the same nodes", nodes_of(job), first)
        check_evidence(job, first[2])
        signal_rank(job, 3, signal.SIGKILL)

        await_checkpoint(job, 3)
        expect("after the crash, it has the same nodes", nodes_of(job), first)
        agent = power_off(first[1], job)
        try:
            await_checkpoint(job, 4)
            expect("after the loss, it lacks only", set(first) - set(nodes_of(job)), {first[1]})
            expect("the weights", weights(job, attempts=4), expected)
        finally:
            os.kill(agent, signal.SIGCONT)


if __name__ == "__main__":
    main()
