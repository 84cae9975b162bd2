"""The commands in docs/slurm.md print what it says, on nodes with host names of their own."""

import re
import subprocess
from pathlib import Path

import pytest
import sandbox
from schedulers import site_with

PAGE = Path(__file__).resolve().parents[2] / "docs/slurm.md"


def agrees(expected, printed):
    """`...` stands for any text, and a run of spaces for any other."""
    parts = [re.escape(" ".join(part.split())) for part in expected.split("...")]
    return re.fullmatch(".*".join(parts), " ".join(printed.split()))


def test_the_guide_goes_as_written():
    if not sandbox.is_possible():
        pytest.skip(sandbox.IMPOSSIBLE)
    page = PAGE.read_text()
    sessions = "".join(re.findall(r"(?ms)^```console\n(.*?)^```", page))
    commands = re.findall(r"(?ms)^(ada|)\$ (.*?)\n(.*?)(?=^(?:ada)?\$ |\Z)", sessions)
    assert len(commands) > 5
    with site_with("gpulease") as site:
        directory = site.user_directory("guide")
        for name, text in re.findall(r"(?ms)^```\w+ (\S+)\n(.*?)^```", page):
            (directory / name).write_text(text)
        as_admin = ["env", f"GPULEASE_CONFIG={site.directory}/cluster/client.toml"]
        for user, line, expected in commands:
            shell = ["bash", "-c", f"exec 2>&1; {line}"]
            words = site.enter_as_user(shell, directory) if user else site.enter([*as_admin, *shell], directory)
            printed = subprocess.run(words, capture_output=True, text=True, timeout=120, check=False).stdout
            assert agrees(expected, printed), f"`{line}` printed:\n{printed}"
