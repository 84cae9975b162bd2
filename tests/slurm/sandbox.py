"""A small site in Linux namespaces: a login node, four nodes with host names of their own, and the user ada.

Nothing in it can reach the machine's network, and every process in it dies when it is closed.
"""

import contextlib
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

USER = "ada"
USER_ID = 61000
IS_ROOT = os.geteuid() == 0
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
NAMESPACES = ["--net", "--mount", "--uts", "--ipc", "--pid"]
UNSHARE = ["unshare", *([] if IS_ROOT else ["--map-root-user"]), *NAMESPACES, "--kill-child", "--mount-proc"]

IMPOSSIBLE = "this account may not make namespaces, or iproute2 is missing"

Words = Sequence[str | Path]


@dataclass(frozen=True)
class Node:
    name: str
    address: str
    model: str
    cpus: int = 16
    memory_mib: int = 65536
    gpus: int = 4


LOGIN_ADDRESS = "10.77.0.10"
NODES = [Node(f"n{n}", f"10.77.0.1{n}", "v100" if n == 4 else "a100") for n in range(1, 5)]


def is_possible() -> bool:
    """Whether this account may make the namespaces."""
    return (
        subprocess.run([*UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, check=False).returncode
        == 0
    )


def until(what: str, holds: Callable[[], object], patience: float = 120) -> None:
    deadline = time.monotonic() + patience
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.2)


def as_user(words: Words) -> Words:
    if IS_ROOT:
        return ["setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups", *words]
    return ["unshare", f"--map-user={USER_ID}", f"--map-group={USER_ID}", *words]


def on_node(node: Node, words: Words) -> Words:
    return ["unshare", "--uts", "sh", "-c", f'hostname {node.name} && exec "$@"', "sh", *words]


class Sandbox:
    def __init__(self, directory: Path, first_process: int) -> None:
        self.directory = directory
        self.home = directory / "home"
        self.variables = {"PATH": SYSTEM_PATH, "HOME": str(directory), "LANG": "C.UTF-8", "TZ": "UTC"}
        self.daemons: list[subprocess.Popen[bytes]] = []
        user_namespace = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        self._nsenter = ["nsenter", f"--target={first_process}", *user_namespace, *NAMESPACES]

    def enter(self, words: Words, where: Path | None = None) -> Words:
        """The command that runs `words` inside, as root."""
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        return [*self._nsenter, "env", "-i", f"--chdir={where or self.directory}", *variables, *words]

    def enter_as_user(self, words: Words, where: Path | None = None) -> Words:
        login = [f"HOME={self.home}", f"USER={USER}", f"LOGNAME={USER}", "SHELL=/bin/bash"]
        return self.enter(as_user(["env", *login, *words]), where or self.home)

    def call(self, *words: str | Path) -> str:
        done = subprocess.run(self.enter(words), stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{shlex.join(map(str, words))}: {done.stdout}{done.stderr}")
        return done.stdout.strip()

    def succeeds(self, *words: str | Path) -> bool:
        return (
            subprocess.run(self.enter(words), stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode
            == 0
        )

    def start(self, name: str, words: Words) -> None:
        with (self.directory / f"{name}.log").open("w") as log:
            self.daemons.append(subprocess.Popen(self.enter(words), stdin=subprocess.DEVNULL, stdout=log, stderr=log))

    def give_to_user(self, *paths: Path) -> None:
        for path in paths if IS_ROOT else []:
            os.chown(path, USER_ID, USER_ID)

    def user_directory(self, name: str) -> Path:
        directory = self.home / name
        directory.mkdir()
        self.give_to_user(directory)
        return directory

    def _furnish(self) -> None:
        hosts = [("127.0.0.1", "localhost"), (LOGIN_ADDRESS, "login"), *((node.address, node.name) for node in NODES)]
        files = {
            "hosts": "".join(f"{address} {name}\n" for address, name in hosts),
            "passwd": f"root:x:0:0::/root:/bin/bash\n{USER}:x:{USER_ID}:{USER_ID}::{self.home}:/bin/bash\n",
            "group": f"root:x:0:\n{USER}:x:{USER_ID}:\n",
        }
        steps = ["hostname login", "ip link set lo up", "mount -t tmpfs none /dev/shm", "mount -t tmpfs none /var/tmp"]
        # Open MPI refuses a machine that has only a loopback.
        steps += ["ip link add site up type veth peer name other", "ip link set other up"]
        steps += [f"ip address add {address}/24 dev site" for address, _ in hosts[1:]]
        # A mount on /etc/passwd alone would vanish when someone on the machine adds an account.
        etc, real_etc = self.directory / "etc", self.directory / "real-etc"
        etc.mkdir()
        real_etc.mkdir()
        for name, text in files.items():
            (etc / name).write_text(text)
        for entry in Path("/etc").iterdir():
            if entry.name not in (*files, "slurm", "gpulease"):
                (etc / entry.name).symlink_to(entry.readlink() if entry.is_symlink() else real_etc / entry.name)
        steps += ["mount --rbind /etc real-etc", "mount --bind etc /etc"]
        self.call("sh", "-ec", "\n".join(steps))
        self.home.mkdir()
        self.give_to_user(self.home)


@contextlib.contextmanager
def sandbox() -> Iterator[Sandbox]:
    # Directly under /tmp, since the user must reach it and the paths of sockets must be short.
    with tempfile.TemporaryDirectory(prefix="site-", dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        # The first process reaps orphans, and ends when its stdin does, which it does even if we are killed.
        first = [*UNSHARE, "bash", "-c", "echo; cat; true"]
        with subprocess.Popen(first, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdin and holder.stdout
            holder.stdout.readline()
            child = subprocess.check_output(["pgrep", "--parent", str(holder.pid)])
            site = Sandbox(Path(directory), int(child))
            try:
                site._furnish()
                yield site
            finally:
                holder.stdin.close()
                for daemon in site.daemons:
                    daemon.wait()
