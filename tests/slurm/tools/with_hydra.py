"""A sweep of four runs through Hydra's launcher. Without arguments this starts the sweep, and with them it is the app."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import hydra


def app(config: Any) -> None:
    result = f"{config.rate * config.depth} on {os.environ['SLURM_GPUS_ON_NODE']} GPU"
    Path(f"result-{os.environ['SLURM_ARRAY_TASK_ID']}").write_text(result)


if __name__ == "__main__":
    if sys.argv[1:]:
        hydra.main(version_base=None)(app)()
    else:
        launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=1", "hydra.launcher.partition=main"]
        subprocess.run([sys.executable, __file__, "--multirun", *launcher, "+rate=1,10", "+depth=2,3"], check=True)
        results = [file.read_text() for file in sorted(Path().glob("result-*"))]
        assert results == [f"{product} on 1 GPU" for product in (2, 3, 20, 30)], results
