"""Real JupyterLab in a job, reached through `gpulease port-forward` as a browser would."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BINARY, until

import gpulease

pytest.importorskip("jupyterlab")
websocket = pytest.importorskip("websocket")

TOKEN = uuid.uuid4().hex
HEADERS = {"Authorization": f"token {TOKEN}"}


def fetch(address, path, body=None):
    request = urllib.request.Request(f"http://{address}{path}", body, HEADERS)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=90) as response:
        return response.read()


def is_up(address):
    with contextlib.suppress(OSError):
        return fetch(address, "/api/status")


def run_cell(channel, code):
    """Returns what the cell has printed."""
    header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "test", "version": "5.3"}
    content = {"code": code, "silent": False}
    channel.send(
        json.dumps({"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content})
    )
    printed = ""
    while True:
        message = json.loads(channel.recv())
        if message["parent_header"].get("msg_id") == header["msg_id"]:
            printed += message["content"].get("text", "")
            if message["content"].get("execution_state") == "idle":
                return printed


def test_a_cell_runs_in_the_job_over_its_websocket(cluster, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    lab = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", f"--port={port}", "--port-retries=0"]
    variables = {"HOME": str(tmp_path), "JUPYTER_TOKEN": TOKEN}
    job = gpulease.submit(lab, gpus=1, grace="1s", env=variables)

    command = [BINARY, "port-forward", "--json", str(job.id), f"0:{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as forward:
        try:
            address = json.loads(forward.stdout.readline())["forwards"][0]["local"]
            until(lambda: is_up(address), patience=120)
            with ThreadPoolExecutor(8) as browser:
                pages = list(browser.map(lambda _: fetch(address, "/lab"), range(16)))
            assert all(b"JupyterLab" in page and b"</html>" in page for page in pages)

            kernel = json.loads(fetch(address, "/api/kernels", b"{}"))["id"]
            host, local_port = address.split(":")
            channel = websocket.create_connection(
                f"ws://{address}/api/kernels/{kernel}/channels",
                header=HEADERS,
                socket=socket.create_connection((host, int(local_port)), timeout=90),
            )
            with contextlib.closing(channel):
                assert run_cell(channel, "import os; print(os.environ['GPULEASE_ID'], 6 * 7)") == f"{job.id} 42\n"
                assert run_cell(channel, "print('x' * 500_000)") == "x" * 500_000 + "\n"

            cluster.cli("token", "create", "--user", "other", "--write-config", tmp_path / "other.toml")
            as_other = os.environ | {"GPULEASE_CONFIG": str(tmp_path / "other.toml")}
            refused = subprocess.run(command, env=as_other, capture_output=True, check=False, timeout=60)
            assert json.loads(refused.stdout)["error"]["kind"] == "forbidden"

            gpulease.cancel(job)
            assert forward.wait(60) == 0
        finally:
            forward.kill()
