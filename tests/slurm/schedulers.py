"""Starts Slurm or gpulease in a sandbox, with the same nodes and partitions."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from sandbox import IS_ROOT, NODES, SYSTEM_PATH, USER, Sandbox, as_user, on_node, sandbox, until

# Under both, ids start here, so that an id can be told from every other number in an answer.
FIRST_JOB_ID = 1101
BINARY = Path(os.environ.get("GPULEASE_BIN") or Path(__file__).resolve().parents[2] / "target/debug/gpulease")

SLURM_CONF = """
ClusterName=lab
SlurmctldHost=login
SlurmUser=root
# A requeued job waits for cred_expire, which is two minutes by default.
AuthInfo=socket={dir}/munge.socket,cred_expire=8
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool-%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/%n.pid
FirstJobId={first_id}
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/linux
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStoragePass={dir}/munge.socket
AccountingStorageTRES=gres/gpu
AccountingStoreFlags=job_comment
MailProg=/bin/true
MpiDefault=none
GresTypes=gpu
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
PartitionName=main Nodes=n[1-4] Default=YES
PartitionName=short Nodes=n[3-4] MaxTime=30
EnforcePartLimits=ANY
"""

SLURMDBD_CONF = """
DbdHost=login
SlurmUser=root
AuthInfo=socket={dir}/munge.socket
PidFile={dir}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""

POLICY = f"""
[queues.main]
members = ["{USER}"]

[queues.short]
nodes = ["n[3-4]"]
max_time = "30m"
"""


def start_accounting(site: Sandbox) -> None:
    options = ["--no-defaults", f"--datadir={site.directory}/database", "--innodb-flush-log-at-trx-commit=0"]
    (site.directory / "database").mkdir()
    socket = f"--socket={site.directory}/database.socket"
    site.start("mariadb", ["mariadbd", *options, socket, "--user=root", "--skip-grant-tables"])
    until("MariaDB answers", lambda: site.succeeds("mariadb-admin", "--no-defaults", socket, "ping"))
    config = site.directory / "etc/slurm/slurmdbd.conf"
    config.write_text(SLURMDBD_CONF.format(dir=site.directory))
    config.chmod(0o600)
    site.start("slurmdbd", ["slurmdbd", "-D"])
    until("slurmdbd answers", lambda: site.succeeds("sacctmgr", "-i", "add", "cluster", "lab"))


def start_slurm(site: Sandbox) -> None:
    if not IS_ROOT or not shutil.which("slurmdbd", path=SYSTEM_PATH):
        raise SystemExit("Slurm needs root, and Debian's slurmctld, slurmd, slurmdbd, slurm-client and mariadb-server")
    directory = site.directory
    config, gres = SLURM_CONF.format(dir=directory, first_id=FIRST_JOB_ID), ""
    for port, node in enumerate(NODES, 7001):
        config += f"NodeName={node.name} Port={port} CPUs={node.cpus} RealMemory={node.memory_mib} "
        config += f"Gres=gpu:{node.model}:{node.gpus} Features={node.model}\n"
        gres += f"NodeName={node.name} Name=gpu Type={node.model} File={directory}/gpu[0-{node.gpus - 1}]"
        gres += " Flags=nvidia_gpu_env\n"
    (directory / "etc/slurm").mkdir()
    (directory / "etc/slurm/slurm.conf").write_text(config)
    (directory / "etc/slurm/gres.conf").write_text(gres)
    for index in range(NODES[0].gpus):
        site.call("mknod", f"gpu{index}", "c", "1", "3")
    site.call("mungekey", "--create", "--keyfile=munge.key")
    files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
    site.start("munged", ["munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files])
    start_accounting(site)
    site.start("slurmctld", ["slurmctld", "-D", "-c"])
    for node in NODES:
        site.start(node.name, on_node(node, ["slurmd", "-D", "-N", node.name]))
    until("Slurm's nodes are idle", lambda: site.succeeds("sh", "-c", 'test "$(sinfo -h -o %T)" = idle'))


def start_gpulease(site: Sandbox) -> None:
    directory = site.directory
    programs = directory / "bin"
    programs.mkdir()
    # The user may be unable to reach the directory in which it was built.
    (programs / "gpulease").touch()
    site.call("mount", "--bind", BINARY.resolve(), programs / "gpulease")
    site.variables["PATH"] = f"{programs}:{SYSTEM_PATH}"
    admin_config = directory / "cluster/client.toml"
    admin = ["gpulease", f"--config={admin_config}"]
    site.start("coordinator", ["gpulease", "up", "--dir=cluster", "--port=0", "--coordinators=1", "--no-agent"])
    until("the coordinator is up", admin_config.exists)
    for node in NODES:
        config = f"--config={node.name}.toml"
        site.call(*admin, "token", "create", "--role=agent", f"--user={node.name}", f"--write-config={node.name}.toml")
        agent = ["gpulease", "agent", config, f"--dir={directory / node.name}", "--cgroups=off"]
        agent += [f"--simulate={node.gpus}x{node.model}", f"--cpus={node.cpus}", f"--memory={node.memory_mib}MiB"]
        # Without root there is only one account, so the agent runs as the user.
        site.start(node.name, on_node(node, agent if IS_ROOT else as_user(agent)))

    def nodes_are_up() -> bool:
        return [node["state"] for node in json.loads(site.call(*admin, "nodes", "--json"))] == ["up"] * len(NODES)

    until("the agents have joined", nodes_are_up)
    site.call(*admin, "submit", "--hold", f"--user={USER}", "--gpus=0", f"--array=2-{FIRST_JOB_ID}", "--", "true")
    site.call(*admin, "cancel", "--timeout=2m", "1")
    (directory / "policy.toml").write_text(POLICY)
    site.call(*admin, "policy", "apply", "policy.toml")
    # Where `gpulease login` leaves it, so that it is also found by a tool that clears the environment.
    config_file = site.home / ".config/gpulease/client.toml"
    config_file.parent.mkdir(parents=True)
    site.call(*admin, "token", "create", f"--user={USER}", f"--write-config={config_file}")
    site.give_to_user(config_file, *config_file.parents[:2])
    site.call("gpulease", "slurm", "install", programs)


SCHEDULERS = {"slurm": start_slurm, "gpulease": start_gpulease}


@contextlib.contextmanager
def site_with(scheduler: str) -> Iterator[Sandbox]:
    with sandbox() as site:
        try:
            SCHEDULERS[scheduler](site)
        except (RuntimeError, TimeoutError) as error:
            for log in sorted(site.directory.glob("*.log")):
                error.add_note("\n  ".join([log.name, *log.read_text().splitlines()[-8:]]))
            raise
        yield site
