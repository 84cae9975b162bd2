"""Steps, from inside a job and from outside it."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import until

import gpulease

DRIVER = """
import gpulease
step = gpulease.step(["sh", "-c", "echo $RANK $CUDA_VISIBLE_DEVICES"], tasks=4, gpus_per_task=1, capture=True)
print([task.stdout for task in step.tasks], step.exit_code)
gpulease.step(["echo", "printed"], tasks=1, check=True)
"""


def test_a_job_runs_steps_with_its_own_credentials(cluster):
    env = {"GPULEASE_CONFIG": "/absent.toml", "PYTHONPATH": os.pathsep.join(sys.path)}
    job = gpulease.submit([sys.executable, "-c", DRIVER], nodes=2, gpus=2, first_node_only=True, env=env, retries=0)
    gpulease.wait(job)
    assert gpulease.logs(job) == "['0 0\\n', '1 1\\n', '2 0\\n', '3 1\\n'] 0\nprinted\n"


def test_steps_wait_fail_and_get_signals(cluster, tmp_path):
    job = gpulease.submit(["sleep", "600"], nodes=2, first_node_only=True)
    until(lambda: gpulease.get(job).status == "running")
    with pytest.raises(gpulease.StepFailed, match=r"task 1 of step 0 .* code 5"):
        gpulease.step(
            ["sh", "-c", "[ $RANK = 0 ] || exit 5; exec sleep 600"], job=job, kill_on_failure=True, check=True
        )
    with pytest.raises(gpulease.Conflict, match="needs 3 nodes"):
        gpulease.step(["true"], job=job, nodes=3)
    with ThreadPoolExecutor() as threads:
        sleeping = threads.submit(gpulease.step, ["sh", "-c", "touch up$RANK; exec sleep 600"], job=job)
        until(lambda: len(list(tmp_path.glob("up?"))) == 2)
        with pytest.raises(gpulease.NoRoom):
            gpulease.step(["true"], job=job, no_wait=True)
        gpulease.signal_steps("TERM", job=job, step=1)
        assert sleeping.result().exit_code == 143
    assert [(step.name, step.exit_code) for step in gpulease.steps(job)] == [("sh", 5), ("sh", 143)]
