"""Runs cases side by side. Each lane is a site of its own, on which a case has all the nodes to itself."""

import re
import shutil
import subprocess
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from casebook import Case, tidy
from sandbox import USER, Sandbox
from schedulers import site_with

HERE = Path(__file__).resolve().parent
# Whether these are printed depends on timing, or on the site's plugins.
NOISE = re.compile(
    r"^s(run|alloc): ([Jj]ob \d+ (queued and waiting for|has been allocated) resources|Pending job allocation"
    r"|Job \d+ step creation|Step created for|cluster configuration lacks support for cpu binding).*\n",
    re.MULTILINE,
)
CLEAN_UP = f'scancel -u {USER}; while [ "$(squeue -h -u {USER})" ]; do sleep 0.2; done'


def normalize(text: str, directory: Path) -> str:
    """Replaces what changes from run to run. Job ids become JOBa, JOBb and so on, which are as wide."""
    names: dict[str, str] = {}

    def name(job: re.Match[str]) -> str:
        return names.setdefault(job[0], f"JOB{chr(ord('a') + len(names))}")

    text = NOISE.sub("", text.replace(str(directory), "DIR"))
    text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "YYYY-MM-DDThh:mm:ss", text)
    return tidy(re.sub(r"(?<![1-9])1[1-4]\d\d(?!\d)", name, text))


def run_case(site: Sandbox, case: Case, patience: int) -> str:
    directory = site.user_directory(case.name)
    script, output = site.directory / "case.sh", site.directory / f"{case.name}.output"
    script.write_text((HERE / "prelude.sh").read_text() + case.script)
    limit = ["timeout", "--kill-after=5", str(patience + 90 * case.name.startswith("slow-"))]
    # A file and not a pipe, which a process that is left behind would keep open.
    with output.open("a") as file:
        command = site.enter_as_user([*limit, "bash", script], directory)
        if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, check=False).returncode in (
            124,
            137,
        ):
            file.write("[the case did not end]\n")
    answer = normalize(output.read_text(errors="replace"), directory)
    if subprocess.run(site.enter_as_user([*limit, "sh", "-c", CLEAN_UP]), capture_output=True, check=False).returncode:
        answer += "[its jobs could not be cancelled]\n"
    return answer


def run(scheduler: str, cases: list[Case], lanes: int, patience: int = 60) -> dict[str, str]:
    """Returns each case's answer by its name."""
    waiting = deque(sorted(cases, key=lambda case: not case.name.startswith("slow-")))
    answers = {}

    def lane() -> None:
        with site_with(scheduler) as site:
            helpers = shutil.copytree(HERE / "bin", site.directory / "helpers")
            site.variables["PATH"] += f":{helpers}"
            while True:
                try:
                    case = waiting.popleft()
                except IndexError:
                    return
                answers[case.name] = run_case(site, case, patience)

    with ThreadPoolExecutor(lanes) as pool:
        for started in [pool.submit(lane) for _ in range(min(lanes, len(cases)))]:
            started.result()
    return answers
