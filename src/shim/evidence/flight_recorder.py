"""Has one rank dump PyTorch's flight recorder, and prints a summary of the dump as JSON.

The shim runs this with the rank's own Python and account. Its arguments are the rank's pipe, and each place where some
version of PyTorch would put the dump.
"""

from __future__ import annotations

import json
import os
import pickle
import sys
import time
from typing import Any, NoReturn

DEFAULT_GROUP = "0"
# PyTorch looks at the pipe once a second.
PATIENCE = 5


class DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def version(path: str) -> tuple[int, int] | None:
    try:
        file = os.stat(path)
    except OSError:
        return None
    return (file.st_mtime_ns, file.st_size) if file.st_uid == os.getuid() else None


def fresh_dump(pipe: str, places: list[str]) -> tuple[str, Any]:
    before = {path: version(path) for path in places}
    try:
        os.write(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), b"1\n")
    except OSError as error:
        sys.exit(f"{pipe}: {error.strerror}")
    deadline, problem = time.monotonic() + PATIENCE, f"the rank wrote no dump within {PATIENCE}s"
    while time.monotonic() < deadline:
        time.sleep(0.05)
        for path in places:
            if version(path) not in (None, before[path]):
                try:
                    with open(path, "rb") as file:
                        return path, DataOnly(file).load()
                except (EOFError, pickle.UnpicklingError) as error:  # It may be only half written.
                    problem = f"{path} cannot be read: {error}"
    sys.exit(problem)


def main() -> None:
    path, dump = fresh_dump(sys.argv[1], sys.argv[2:])
    entries = dump.get("entries", [])
    latest = {entry["process_group"][0]: entry for entry in entries}
    # Only the default group has all ranks, so only its numbers can be compared across the job.
    numbers = [entry["collective_seq_id"] for entry in entries if entry["process_group"][0] == DEFAULT_GROUP]
    groups = [
        f"group {group}: {entry['profiling_name']} number {entry['collective_seq_id']} is {entry['state']}"
        for group, entry in latest.items()
    ]
    json.dump({"path": path, "collective": max(numbers, default=None), "groups": groups}, sys.stdout)


if __name__ == "__main__":
    main()
