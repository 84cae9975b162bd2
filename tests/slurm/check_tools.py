#!/usr/bin/env python3
"""Installs tools that were written for Slurm, each in a virtual environment, and gives each real work on a test site.

The work is in tools/. It uses no GPU. GPULEASE_BIN names the program; the default is the debug build.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from schedulers import SCHEDULERS, site_with

WORK = Path(__file__).resolve().parent / "tools"
# The site's user can run this one, unlike a Python in someone's home.
PYTHON = "/usr/bin/python3"
PATIENCE = 420

# For each tool, its packages and the command that checks it.
TOOLS = {
    "submitit": ("submitit==1.5.4", "python with_submitit.py"),
    "hydra": ("hydra-core==1.3.8 hydra-submitit-launcher==1.2.0", "python with_hydra.py"),
    "dask": ("dask-jobqueue==0.9.0", "python with_dask.py"),
    "snakemake": ("snakemake==9.27.2 snakemake-executor-plugin-slurm==2.8.0", "bash with_snakemake.sh"),
    "parsl": ("parsl==2026.11.30", "python with_parsl.py"),
    "batchspawner": ("batchspawner==1.3.0 jupyterhub==6.1.1 jupyter-server==2.21.3", "python with_batchspawner.py"),
    "lightning": ("lightning==2.6.6", "bash with_lightning.sh"),
    "ray": ("ray==2.60.0", "bash with_ray.sh"),
    "jax": ("jax==0.10.2", "bash with_jax.sh"),
    # Debian's openmpi-bin and libopenmpi-dev.
    "mpirun": ("", "bash with_mpirun.sh"),
}


def check(name: str, environments: Path, scheduler: str) -> bool:
    packages, command = TOOLS[name]
    programs = environments / name / "bin"
    if packages:
        if not programs.exists():
            subprocess.run([PYTHON, "-m", "venv", programs.parent], check=True)
        subprocess.run([programs / "pip", "install", "--quiet", *packages.split()], check=True)
    with site_with(scheduler) as site:
        directory = site.user_directory(name)
        for file in WORK.glob("*.*"):
            shutil.copy(file, directory)
        site.variables["PATH"] = f"{programs}:{site.variables['PATH']}"
        started = time.monotonic()
        words = site.enter_as_user(["timeout", "--kill-after=5", str(PATIENCE), *command.split()], directory)
        passed = subprocess.run(words, stdin=subprocess.DEVNULL, check=False).returncode == 0
        if not passed:
            for log in sorted(path for path in site.home.rglob("*") if path.suffix in (".out", ".err", ".log")):
                lines = log.read_text(errors="replace").splitlines()[-15:]
                print(log.relative_to(site.home), *lines, sep="\n    ")
            subprocess.run(site.enter_as_user(["sacct"]), check=False)
    print(f"{name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TOOL", help=f"any of {', '.join(TOOLS)}; the default is all")
    parser.add_argument("--under", choices=SCHEDULERS, default="gpulease")
    parser.add_argument("--environments", type=Path, help="keep the environments here, where everyone can read")
    args = parser.parse_args()
    if unknown := set(args.names) - set(TOOLS):
        parser.error(f"there is no check of {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        Path(scratch).chmod(0o755)
        environments = (args.environments or Path(scratch)).resolve()
        results = [check(name, environments, args.under) for name in args.names or TOOLS]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
