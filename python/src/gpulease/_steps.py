"""Steps: tasks on the nodes of a running job."""

import base64
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypedDict

from . import _inherited
from ._amounts import bad, whole
from ._config import StrPath
from ._errors import Conflict, Error, Invalid, NoRoom, NotFound, Unreachable
from ._follow import patiently
from ._records import Lease, lease_from
from ._request import flag, given, is_utf8, text, texts
from ._transport import Json, Transport

_WAIT_MS = 5000
_KEEPALIVE = 10
# Beyond the job's TTL, for which the caller's own node may be frozen.
_TIMEOUT_MARGIN_MS = 60_000
_LONGEST_TIMEOUT_MS = 86_400_000
_HELD = ("running", "stopping")


class StepOptions(TypedDict, total=False):
    """As the flags of `gpulease step`."""

    tasks: int | None
    nodes: int | None
    tasks_per_node: int | None
    on: str | Sequence[str] | None
    cpus_per_task: int | None
    gpus_per_task: int | None
    overlap: bool
    no_wait: bool
    kill_on_failure: bool
    env: Mapping[str, str] | None
    chdir: StrPath | None
    name: str | None


@dataclass(frozen=True)
class Task:
    """A task that is over. Its output is here only if it was captured."""

    rank: int
    node: str
    exit_code: int
    stdout: str = field(repr=False)
    stderr: str = field(repr=False)


@dataclass(frozen=True)
class Step:
    """A step as its job lists it. `exit_code` is the highest of its tasks', once it is over."""

    number: int
    name: str
    nodes: tuple[str, ...]
    task_count: int
    is_running: bool
    is_cancelled: bool
    exit_code: int | None
    tasks: tuple[Task, ...] = field(default=(), repr=False)


class StepFailed(Error):
    """A task of a step did not exit with 0."""

    def __init__(self, message: str, step: Step) -> None:
        super().__init__(message, step)
        self.step = step

    def __str__(self) -> str:
        return str(self.args[0])


def _step_from(job: Lease, raw: Json, tasks: tuple[Task, ...] = ()) -> Step:
    nodes = tuple(job.nodes[node["rank"]] for node in raw["nodes"])
    is_running = "ended_unix_ms" not in raw
    return Step(
        raw["number"], raw["name"], nodes, raw["tasks"], is_running, raw["is_cancelled"], raw.get("exit_code"), tasks
    )


class Caller:
    """Sends the actions of one step to the nodes of `job`."""

    def __init__(self, transport: Transport, timeout: float, job: Lease) -> None:
        self._transport, self._timeout, self.job, self._key = transport, timeout, job, secrets.randbits(52)

    def send(self, rank: int, action: Json) -> Json:
        place = {"id": self.job.id, "attempt": self.job.attempt, "rank": rank}
        call = {**place, "errand": {"process": self._key, "step": action}}
        answer = self._transport.call("Relay", call, self._timeout, _WAIT_MS / 1000 + 2)
        result: Json = answer.get("step", {"problem": answer.get("problem", "the job has ended")})
        return result

    def ask(self, rank: int, action: Json) -> Json:
        """Tries for as long as the attempt lasts, since the cluster or the node may come back."""
        while True:
            try:
                result = self.send(rank, action)
                break
            except (Unreachable, Conflict):
                now = lease_from(
                    patiently(lambda: self._transport.call("GetLease", {"id": self.job.id}, self._timeout))
                )
                if now.attempt != self.job.attempt or now.status not in _HELD:
                    raise Conflict(f"attempt {self.job.attempt} of job {self.job.id} is over") from None
                time.sleep(0.25)
        if "problem" in result:
            raise Conflict(result["problem"])
        return result

    def steps(self) -> list[Step]:
        listed = self.ask(0, {"list": {}})["steps"] if self.job.status in _HELD else []
        return [_step_from(self.job, raw) for raw in listed]

    def signal(self, number: int, step: int | None) -> None:
        running = [it for it in self.steps() if it.is_running and step in (None, it.number)]
        if step is not None and not running:
            raise NotFound(f"job {self.job.id} has no running step {step}")
        target = {"all_steps": True} if step is None else {"step": step}
        for node in {node for it in running for node in it.nodes}:
            self.ask(self.job.nodes.index(node), {"signal": {"number": number, "key": secrets.randbits(52), **target}})


def _request(job: Lease, command: Sequence[str], options: Mapping[str, Any]) -> Json:
    names = texts("on", options.get("on", []))
    if strangers := [name for name in names if name not in job.nodes]:
        raise bad("on", strangers[0], f"is not a node of job {job.id}")
    counts = ("tasks", "tasks_per_node", "cpus_per_task", "gpus_per_task")
    return {
        **{option: whole(option, options[option]) for option in counts if option in options},
        **({"gpus_per_node": 0} if options.get("gpus_per_task") == 0 else {}),
        "name": text("name", options.get("name", os.path.basename(command[0])[:60])),
        "min_nodes": whole("nodes", options.get("nodes", len(names))),
        "required_nodes": [job.nodes.index(name) for name in names],
        "overlaps": flag("overlap", options.get("overlap", False)),
        "timeout_ms": min(job.raw["request"]["ttl_ms"] + _TIMEOUT_MARGIN_MS, _LONGEST_TIMEOUT_MS),
    }


def _start(job: Lease, command: Sequence[str], options: Mapping[str, Any]) -> Json:
    """What all nodes have in common."""
    is_inside, extra = os.environ.get("GPULEASE_ID") == str(job.id), options.get("env", {})
    if not isinstance(extra, Mapping) or not all(name and "=" not in text("env", name) for name in extra):
        raise bad("env", extra, 'does not map names to values; write it like {"NAME": "value"}')
    variables = [
        f"{name}={value}" for name, value in os.environ.items() if is_inside and name and is_utf8(name + value)
    ]
    variables += [f"{name}={text(f'env[{name!r}]', value)}" for name, value in extra.items()]
    start = {"command": command, "variables": variables, "replaces_variables": is_inside, "sets_rank_variables": True}
    if is_inside or "chdir" in options:
        start["directory"] = os.path.abspath(text("chdir", options.get("chdir", ".")))
    return {**start, **(_inherited.limits() if is_inside else {})}


class _Run:
    """A step from its creation on. Each of its nodes has a thread."""

    def __init__(self, caller: Caller, raw: Json, *, captures: bool, kills_on_failure: bool) -> None:
        self._caller, self._raw, self._captures, self._kills_on_failure = caller, raw, captures, kills_on_failure
        self._lock, self.is_killed = threading.Lock(), threading.Event()
        self.started: set[int] = set()
        self._output = {(rank, name): bytearray() for rank in range(raw["tasks"]) for name in ("stdout", "stderr")}
        self._codes: dict[int, int] = {}
        # Once the step is being killed for a task's failure, that is its result.
        self.verdict: int | None = None

    def signal(self, number: int, ranks: set[int]) -> None:
        for rank in ranks:
            with suppress(Error):
                self._caller.send(rank, {"signal": {"number": number, "key": secrets.randbits(52)}})

    def kill(self) -> None:
        if not self.is_killed.is_set():
            self.is_killed.set()
            self.signal(signal.SIGKILL, set(self.started))

    def _take(self, task: int, name: str, data: bytes, *, is_last: bool) -> None:
        """Prints only whole lines, so that those of different tasks do not mix."""
        kept = self._output[task, name]
        kept += data
        end = len(kept) if is_last else max(kept.rfind(b"\n"), kept.rfind(b"\r")) + 1
        if end and not self._captures:
            with self._lock:
                print(kept[:end].decode(errors="replace"), end="", file=getattr(sys, name), flush=True)
            del kept[:end]

    def follow(self, start: Json, node: Json) -> None:
        try:
            self._caller.ask(node["rank"], {"start": {**start, "node": node}})
            self.started.add(node["rank"])
            if self.is_killed.is_set():
                self.signal(signal.SIGKILL, {node["rank"]})
            result: Json = {"offset": 0, "is_over": False}
            while not result["is_over"]:
                result = self._caller.ask(node["rank"], {"read": {"offset": result["offset"], "wait_ms": _WAIT_MS}})
                for event in result["events"]:
                    self._note(event)
        except BaseException:
            self.kill()
            raise

    def _note(self, event: Json) -> None:
        task, ending = event["task"], event.get("exit")
        for name in ("stdout", "stderr"):
            problem = f"gpulease: {ending['problem']}\n" if ending and "problem" in ending and name == "stderr" else ""
            self._take(task, name, base64.b64decode(event.get(name, "")) + problem.encode(), is_last=bool(ending))
        if ending:
            self._codes[task] = ending["code"]
            if ending["code"] and self._kills_on_failure and self.verdict is None:
                self.verdict = ending["code"]
                self.kill()

    def tasks(self) -> tuple[Task, ...]:
        def task(rank: int, node: str) -> Task:
            stdout, stderr = (self._output[rank, name].decode(errors="replace") for name in ("stdout", "stderr"))
            return Task(rank, node, self._codes[rank], stdout, stderr)

        nodes = {rank: self._caller.job.nodes[node["rank"]] for node in self._raw["nodes"] for rank in node["tasks"]}
        return tuple(task(rank, node) for rank, node in sorted(nodes.items()))


def run(caller: Caller, command: Sequence[StrPath], options: Mapping[str, Any], *, capture: bool, check: bool) -> Step:
    options, job = given(options, StepOptions.__optional_keys__), caller.job
    if isinstance(command, str | bytes) or not isinstance(command, Sequence) or not command:
        raise bad("command", command, 'is not a list of words; write ["python", "train.py"] or ["sh", "-c", LINE]')
    if job.status not in _HELD:
        raise Conflict(f"a step needs it running, and job {job.id} is {job.status}")
    words = [text(f"command[{place}]", word) for place, word in enumerate(command)]
    request, start = _request(job, words, options), _start(job, words, options)
    no_wait, kills = (flag(option, options.get(option, False)) for option in ("no_wait", "kill_on_failure"))
    while not (created := caller.ask(0, {"create": {**request, "wait_ms": 0 if no_wait else _WAIT_MS}})["steps"]):
        if no_wait:
            raise NoRoom("other steps have the CPUs or GPUs that the step needs")
        time.sleep(0.5)
    raw, finish = created[0], {"step": created[0]["number"], "is_cancelled": True}
    start |= {"number": raw["number"], "task_count": raw["tasks"], "timeout_ms": request["timeout_ms"]}
    running = _Run(caller, raw, captures=capture, kills_on_failure=kills)
    threads = ThreadPoolExecutor(len(raw["nodes"]))
    try:
        parts = [threads.submit(running.follow, start, node) for node in raw["nodes"]]
        running.signal(0, {0})
        while wait(parts, _KEEPALIVE).not_done:
            running.signal(0, {0})
        for part in parts:
            part.result()
    except BaseException:
        running.kill()
        with suppress(Error):
            caller.send(0, {"finish": finish})
        raise
    finally:
        threads.shutdown(wait=False)
    tasks = running.tasks()
    code = running.verdict or max(task.exit_code for task in tasks)
    ended = caller.ask(0, {"finish": {**finish, "is_cancelled": False, "exit_code": code}})["steps"]
    step = _step_from(job, ended[0] if ended else {**raw, "exit_code": code, "ended_unix_ms": 0}, tasks)
    if check and code:
        failed = next(task for task in tasks if task.exit_code == code)
        raise StepFailed(f"task {failed.rank} of step {step.number} on {failed.node} exited with code {code}", step)
    return step


def own_job() -> int:
    if not os.environ.get("GPULEASE_ID", "").isdigit():
        raise Invalid("this is not inside a job; name a running one with job=")
    return int(os.environ["GPULEASE_ID"])
