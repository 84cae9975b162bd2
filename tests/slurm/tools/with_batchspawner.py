"""A JupyterHub whose SlurmSpawner starts a user's server as a job, reaches it on its node, and stops it."""

import json
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

TOKEN = "a-token-for-this-check"
CONFIG = f"""
import json, pathlib
import batchspawner
from jupyterhub.proxy import Proxy

class Routes(Proxy):
    # The usual proxy needs Node.js. The check reads the routes, and calls their targets itself.
    should_start = False
    table = {{}}
    async def add_route(self, routespec, target, data):
        self.table[routespec] = dict(routespec=routespec, target=target, data=data)
        pathlib.Path("routes.json").write_text(json.dumps(self.table))
    async def delete_route(self, routespec):
        self.table.pop(routespec, None)
    async def get_all_routes(self):
        return self.table

c.JupyterHub.proxy_class = Routes
c.JupyterHub.hub_ip = "login"
c.JupyterHub.authenticator_class = "null"
c.Authenticator.allowed_users = ["ada"]
c.JupyterHub.services = [dict(name="check", api_token="{TOKEN}")]
c.JupyterHub.load_roles = [dict(name="check", services=["check"], scopes=["admin:users", "servers", "access:servers"])]
c.JupyterHub.spawner_class = "batchspawner.SlurmSpawner"
c.Spawner.start_timeout = c.Spawner.http_timeout = 180
c.Spawner.env_keep = ["PATH"]
c.SlurmSpawner.exec_prefix = ""  # The hub runs as the user, and needs no sudo.
c.SlurmSpawner.req_partition = "short"
c.SlurmSpawner.req_runtime = "00:10:00"
c.SlurmSpawner.req_memory = "1G"
c.SlurmSpawner.req_gres = "gpu:1"
"""


def call(method: str, url: str) -> Any:
    request = urllib.request.Request(url, method=method, headers={"Authorization": f"token {TOKEN}"})
    with urllib.request.urlopen(request) as response:
        return json.loads(response.read() or "null")


def main() -> None:
    Path("jupyterhub_config.py").write_text(CONFIG)
    (Path.home() / "note.txt").write_text("hello")
    user = "http://login:8081/hub/api/users/ada"
    with open("hub.log", "w") as log:
        hub = subprocess.Popen(["jupyterhub"], stdout=log, stderr=log)
    while "JupyterHub is now running" not in Path("hub.log").read_text():
        assert hub.poll() is None, "the hub has stopped"
        time.sleep(0.5)
    call("POST", f"{user}/server")
    while (model := call("GET", user))["pending"]:
        time.sleep(1)
    assert model["server"], "the server has not started"
    server = json.loads(Path("routes.json").read_text())["/user/ada/"]["target"]
    assert server.startswith(("http://n3:", "http://n4:")), server
    assert call("GET", f"{server}/user/ada/api/contents/note.txt")["content"] == "hello"
    call("DELETE", f"{user}/server")
    while subprocess.check_output(["squeue", "--noheader", "--me"]):
        time.sleep(1)
    hub.terminate()


if __name__ == "__main__":
    main()
