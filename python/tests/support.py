import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import gpulease

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("GPULEASE_BIN") or ROOT / "target/debug/gpulease").absolute()
# A request for all of one node, so that a second such request must wait or preempt.
WHOLE_NODE = {"gpus": 2, "node": "sim-1"}


def until(condition, patience=30):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting at line {condition.__code__.co_firstlineno}")
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def keeper_of(pid):
    def is_keeper(process):
        with contextlib.suppress(OSError):
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            return parent == pid and b"gpulease._keeper" in (process / "cmdline").read_bytes()

    return next((int(process.name) for process in Path("/proc").glob("[0-9]*") if is_keeper(process)), None)


def numbers_from(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return [int(word) for word in line.split()]


def preempt(**request):
    """Takes the GPUs for a moment, and returns once it has."""
    return gpulease.wait(gpulease.submit(["true"], priority=1, **(request or WHOLE_NODE)), check=True)


class Cluster:
    def __init__(self, directory):
        self.directory, self.config = directory, directory / "client.toml"

    def cli(self, *words):
        return subprocess.run([BINARY, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout

    def _pid(self, coordinator):
        return int((self.directory / f"coordinator-{coordinator}/pid").read_text())

    def _leaders_pid(self):
        def leader_of_all():
            status = gpulease.Client().call("Status")
            return all(it["role"] in ("leader", "follower") for it in status["coordinators"]) and status.get("leader")

        return self._pid(until(leader_of_all))

    def kill_leader(self):
        os.kill(self._leaders_pid(), signal.SIGKILL)

    @contextlib.contextmanager
    def stalled_leader(self):
        pid = self._leaders_pid()
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    @contextlib.contextmanager
    def frozen(self):
        """Every coordinator takes connections, and answers nothing."""
        until(lambda: all(is_alive(self._pid(number)) for number in (1, 2, 3)))
        pids = [self._pid(number) for number in (1, 2, 3)]
        try:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
