"""Trains a small network on the CPU, and ends with the same weights however often it is stopped.

    gpulease submit -- python train.py DIR
    gpulease submit --nodes 4 --stall 1m -- torchrun train.py DIR

DIR holds the checkpoint, so every node must see it.
"""

import argparse
import hashlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

SAVE_EVERY = 50


def batch(step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points and their ring. They depend on the step alone, so a resumed run sees the same."""
    points = torch.randn(64, 2, generator=torch.Generator().manual_seed(step * 1000 + rank))
    return points, (points.norm(dim=1) * 1.5).long().clamp(max=3)


def save(path: Path, state: dict[str, object]) -> None:
    """Replaces the checkpoint in one step, since the job may be killed at any time."""
    draft = path.with_suffix(f".{os.getpid()}")
    with draft.open("wb") as file:
        torch.save(state, file)
        os.fsync(file.fileno())
    draft.replace(path)
    if "GPULEASE_ID" in os.environ:
        subprocess.run(["gpulease", "checkpointed"], check=True)


def report(step: int, rank: int) -> None:
    """With `--stall`, the job counts as hung once these lines stop."""
    with open(os.environ.get("GPULEASE_PROGRESS_FILE", os.devnull), "a") as file:
        file.write(f"{step} rank={rank}\n")


def agree(flag: bool) -> bool:
    """Whether any rank has it set, so that all stop after the same step."""
    flags = torch.tensor(int(flag))
    if dist.is_initialized():
        dist.all_reduce(flags)
    return bool(flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pause", type=float, default=0.02, help="seconds after each step")
    args = parser.parse_args()
    notice = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: notice.set())

    torch.set_num_threads(1)
    torch.manual_seed(0)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank = int(os.environ.get("RANK", "0"))
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    args.dir.mkdir(parents=True, exist_ok=True)
    checkpoint, step = args.dir / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    print(f"attempt {os.environ.get('GPULEASE_ATTEMPT')}, rank {rank}: from step {step}", flush=True)

    network = model
    if dist.is_initialized():
        # Otherwise DDP regroups the gradients after its first step, and a resumed run would sum them in another order.
        network = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    while step < args.steps:
        points, rings = batch(step, rank)
        loss = nn.functional.cross_entropy(network(points), rings)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        report(step, rank)
        must_stop = agree(notice.is_set())
        if rank == 0 and (must_stop or step % SAVE_EVERY == 0):
            save(checkpoint, {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
            print(f"saved step {step}, loss {loss.item():.3f}", flush=True)
        if must_stop:
            break
        time.sleep(args.pause)

    if step == args.steps and rank == 0:
        weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
        print("weights", hashlib.sha256(repr(weights).encode()).hexdigest())
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
