"""A live cluster, and a real Chromium to look at it with."""

import copy
import getpass
import json
import os
import secrets
import shutil
import subprocess
import tempfile
import time
import tomllib
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Locator, Page, sync_playwright

PROGRAM = Path(os.environ.get("GPULEASE_BIN", Path(__file__).parents[2] / "target/debug/gpulease")).resolve()
CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
# An account that an ordinary user's jobs can run as.
ACCOUNT = "nobody" if os.geteuid() == 0 else getpass.getuser()


def until(look, patience=60):
    deadline = time.monotonic() + patience
    while not (found := look()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self, home, announced):
        self.home, self.first_link, self.endpoints = home, announced["dashboard"], announced["endpoints"]
        self.token = tomllib.loads((home / "cluster/client.toml").read_text())["token"]
        self.config, self.directory = home / "cluster/client.toml", home

    def as_user(self, name: str) -> "Cluster":
        """The same cluster, for an ordinary user whose jobs start in a directory that any account can enter."""
        user = copy.copy(self)
        user.token = f"gpl_{secrets.token_hex(32)}"
        user.config, user.directory = self.home / f"{secrets.token_hex(4)}.toml", "/"
        self.call("CreateToken", user=name, role="user", secret=user.token)
        user.config.touch(0o600)
        user.config.write_text(self.config.read_text().replace(self.token, user.token))
        return user

    def run(self, words, *more):
        command = [PROGRAM, "--json", "--timeout=60s", f"--config={self.config}", *words.split(), *more]
        return json.loads(subprocess.run(command, cwd=self.directory, check=True, stdout=subprocess.PIPE).stdout)

    def link(self) -> str:
        """A new one each time, since a link signs in once."""
        return self.run("dashboard")["url"]

    def call(self, method, token=None, **message):
        url, headers = f"http://{self.endpoints[0]}/api/v1/{method}", {"authorization": f"Bearer {token or self.token}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, json.dumps(message).encode(), headers)) as answer:
            return json.load(answer)

    def pid(self, coordinator):
        return int((self.home / f"cluster/coordinator-{coordinator}/pid").read_text())


@contextmanager
def cluster(*flags, env=None):
    """Deleting its directory ends its jobs."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        command = [PROGRAM, "up", "--json", "--port=0", f"--dir={home}/cluster", *flags]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as up:
            try:
                yield Cluster(Path(home), json.loads(up.stdout.readline()))
            finally:
                up.terminate()


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def measuring_agent(cluster: Cluster, name: str) -> Iterator[None]:
    """An agent with two GPUs of the stand-in for NVML. A job says what it uses: `echo $$ MIB PERCENT >> gpu0.processes`."""
    home, source = cluster.home, Path(__file__).parents[1] / "nvml/stand_in.rs"
    library = home / "libcuda.so.1"
    subprocess.run(
        ["rustc", "--edition=2024", "--crate-type=cdylib", source, "-o", library], cwd=source.parent, check=True
    )
    (home / "gpus").write_text("0 1")
    cluster.run(f"token create --role agent --user {name} --write-config {name}.toml")
    flags = f"--config {name}.toml --dir {name} --name {name} --address 127.0.0.1 --allow-root --cpus 8 --ttl 4s"
    command = [PROGRAM, "agent", "--exit-with-stdin", "--devices=nvml", f"--nvml-library={library}", *flags.split()]
    variables = dict.fromkeys(["STAND_IN", "LD_LIBRARY_PATH", "GPULEASE_KERNEL_ROOT"], str(home))
    env = {**os.environ, **variables, "STAND_IN_NAME": home.name.replace("_", "")}
    with subprocess.Popen(command, cwd=home, env=env, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL):
        until(lambda: [node["state"] for node in cluster.call("ListNodes", name=name)["nodes"]] == ["up"])
        yield


def go(page: Page, place: str) -> None:
    page.evaluate("place => { location.hash = place }", place)


def region(page: Page, name: str) -> Locator:
    return page.get_by_role("region", name=name, exact=True)


def fact(page: Page, name: str) -> Locator:
    """The value under a heading in a list of facts."""
    return page.locator("dl > div").filter(has=page.locator("dt").get_by_text(name, exact=True)).locator("dd")
