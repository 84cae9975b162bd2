"""A handle on a cluster."""

from __future__ import annotations

import functools
import io
import itertools
import math
import os
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING

from . import _config, _follow, _snapshot, _steps
from ._amounts import Duration, bad, seconds, whole
from ._clock import now
from ._config import StrPath
from ._errors import JobFailed, Timeout
from ._held import Held
from ._hold import OnLost, hold
from ._job import JobOptions, signal_from, submit_call
from ._records import Event, Lease, event_from, id_of, lease_from
from ._request import Request, acquire_call
from ._selectors import Selection, Selectors
from ._steps import Step, StepOptions
from ._transport import Json, Transport
from ._update import JobChanges, update_call
from ._usage import Usage, When, usage_call, usage_from

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Clients with the same config share their connections, and what they know of the leader.
_transport_for = functools.lru_cache(maxsize=8)(Transport)


class Client:
    """Tries each call on one coordinator after another, for up to `timeout`. A retry never takes effect twice.

    `config` is a `client.toml`; by default it is found as the command line finds it.
    """

    def __init__(self, config: StrPath | None = None, *, timeout: Duration = 10) -> None:
        self._timeout = min(seconds("timeout", timeout), 365 * 86400)
        if not self._timeout:
            raise bad("timeout", timeout, "leaves no time for a call; leave it out for 10 seconds")
        self._transport = _transport_for(_config.find(config))
        self._named_config = self._transport.config.path if config else None

    def call(self, method: str, message: Json | None = None) -> Json:
        """Makes any call of the API but Watch, such as `call("Explain", {"id": 4})`."""
        if not (method.isascii() and method.isalpha()) or method == "Watch":
            raise bad("method", method, 'cannot be called; name one like "ListNodes", and use watch() for events')
        return self._transport.call(method, message or {}, self._timeout)

    def lease(
        self,
        *,
        timeout: Duration | None = None,
        on_lost: OnLost = "kill",
        export: bool = True,
        anywhere: bool = False,
        **request: Unpack[Request],
    ) -> AbstractContextManager[Held]:
        """Waits for a lease, for up to `timeout`, and holds it for the length of a `with` block.

        It takes this machine's GPUs, unless `node`, `nodes` or `anywhere` asks for others, which it cannot use.
        The device variables are set inside the block, unless `export` is false. If the lease is lost, `on_lost`
        acts before the GPUs can go to another: "kill" kills this process and those started in the block;
        "interrupt" raises `LeaseLost` out of the block; "continue" raises it only at the block's end.
        """
        patience = None if timeout is None else seconds("timeout", timeout)
        return hold(self._transport, acquire_call(request), self._timeout, patience, on_lost, export, anywhere)

    def submit(self, command: Sequence[StrPath], **options: Unpack[JobOptions]) -> Lease:
        """Queues a job, with this process's directory and variables. Of an array, it returns the first."""
        call = submit_call(command, options, self._named_config)
        if options.get("snapshot"):
            call["snapshot"] = _snapshot.upload(self._transport, self._timeout, _snapshot.pack(Path.cwd()))
        return lease_from(self.call("SubmitJob", call))

    def get(self, job: Lease | int) -> Lease:
        """A job or lease as it is now."""
        return lease_from(self.call("GetLease", {"id": id_of(job)}))

    def ls(self, *, all: bool = False, **selectors: Unpack[Selectors]) -> list[Lease]:
        """The live jobs and leases by id; with `all`, or if the selectors ask for them, the recently ended too."""
        chosen = Selection(selectors)
        leases = self._pages("ListLeases", "leases", {"all": bool(all) or chosen.means_ended, **chosen.call})
        return list(filter(chosen.admits, leases))

    def history(self, *, limit: int = 1000, **selectors: Unpack[Selectors]) -> list[Lease]:
        """The jobs that have ended, the latest first."""
        chosen = Selection(selectors)
        jobs = filter(chosen.admits, self._pages("ListHistory", "jobs", chosen.call))
        return list(itertools.islice(jobs, whole("limit", limit)))

    def wait(self, job: Lease | int, *, timeout: Duration | None = None, check: bool = False) -> Lease:
        """Returns the job once it has ended. With `check`, raises `JobFailed` unless it succeeded.

        The first job of an array means all of it, and the answer is the first that did not succeed, if any.
        """
        deadline = math.inf if timeout is None else now() + seconds("timeout", timeout)
        first = self.get(job)
        jobs = [first]
        while True:
            if first.array == first.id:
                jobs = _follow.patiently(lambda: self.ls(all=True, array=first), deadline) or jobs
            live = next((it for it in reversed(jobs) if it.status != "ended"), None)
            if not live:
                break
            if now() >= deadline:
                raise Timeout(f"job {live.id} is still {live.status} after timeout={timeout!r}, and goes on")
            jobs = [_follow.next_state(self._transport, self._timeout, live, deadline)]
        failed = next((it for it in jobs if it.outcome not in ("succeeded", "released")), None)
        if failed and check:
            raise JobFailed(f"job {failed.id} {failed.outcome}: {failed.reason}", failed)
        return failed or jobs[0]

    def cancel(self, job: Lease | int, *, with_array: bool = True, now: bool = False) -> None:
        """Ends a job or lease, after its grace if it runs. The first job of an array means all of it.

        With `now`, a running job is killed without its grace.
        """
        self.call("Cancel", {"id": id_of(job), "with_array": bool(with_array), "now": bool(now)})

    def update(self, job: Lease | int, *, with_array: bool = True, **changes: Unpack[JobChanges]) -> Lease:
        """Changes a job, which keeps its place in the queue. The first job of an array means all of it."""
        call = {"id": id_of(job), "with_array": bool(with_array), **update_call(changes)}
        return lease_from(self.call("UpdateJob", {**call, "request_id": os.urandom(16).hex()}))

    def requeue(
        self,
        job: Lease | int,
        *,
        with_array: bool = True,
        failed: bool = False,
        hold: bool = False,
        **changes: Unpack[JobChanges],
    ) -> int:
        """Runs a running or an ended job again under its id, and returns how many jobs that were.

        The first job of an array means all of it, or with `failed` those that have failed or timed out.
        Jobs that have ended take the `changes`, as in `update`.
        """
        call: Json = {"id": id_of(job), "with_array": bool(with_array), "only_failed": bool(failed)}
        call |= {"hold": bool(hold), "changes": update_call(changes)}
        return int(self.call("Requeue", {**call, "request_id": os.urandom(16).hex()})["jobs"])

    def pause(self, job: Lease | int, *, with_array: bool = True) -> Lease:
        """Keeps a job from running until it is resumed. One that runs gets its grace."""
        return lease_from(self.call("Pause", {"id": id_of(job), "with_array": bool(with_array)}))

    def resume(self, job: Lease | int, *, with_array: bool = True) -> Lease:
        """Puts a job back in the queue that was paused, or submitted with `hold`."""
        return lease_from(self.call("Resume", {"id": id_of(job), "with_array": bool(with_array)}))

    def logs(self, job: Lease | int, *, rank: int | None = None, tail: int | None = None) -> str:
        """The output so far of all attempts, with stderr, from every node or from one; or its last `tail` lines."""
        rank = None if rank is None else whole("rank", rank)
        tail = None if tail is None else whole("tail", tail)
        output = "".join(_follow.output(self._transport, self._timeout, self.get(job), rank, follow=False))
        return output if tail is None else "".join(deque(io.StringIO(output, newline="\n"), maxlen=tail))

    def follow(self, job: Lease | int, *, rank: int = 0) -> Iterator[str]:
        """One node's output from its start and as it comes, until the job has ended."""
        return _follow.output(self._transport, self._timeout, self.get(job), whole("rank", rank), follow=True)

    def step(
        self,
        command: Sequence[StrPath],
        *,
        job: Lease | int | None = None,
        capture: bool = False,
        check: bool = False,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Runs tasks on the nodes of a running job, by default the one that this runs in, and waits for them.

        Their output is printed, or with `capture` returned in `tasks`. With `check`, a failure raises `StepFailed`.
        """
        return _steps.run(self._caller_in(job), command, options, capture=capture, check=check)

    def steps(self, job: Lease | int | None = None) -> list[Step]:
        """The steps of a running job's present attempt."""
        return self._caller_in(job).steps()

    def signal_steps(self, signal: int | str, *, job: Lease | int | None = None, step: int | None = None) -> None:
        """Sends a signal to the tasks of one step, or of all."""
        self._caller_in(job).signal(int(signal_from(signal)), None if step is None else whole("step", step))

    def _caller_in(self, job: Lease | int | None) -> _steps.Caller:
        return _steps.Caller(self._transport, self._timeout, self.get(_steps.own_job() if job is None else job))

    def watch(self, *, after: int | None = None, follow: bool = True) -> Generator[Event, None, None]:
        """The events from this call on, or after an index, with none missed or repeated.

        Unless it is to `follow`, it ends at the present, and starts by default at the oldest that is kept.
        Raises `NotFound` if it has fallen so far behind that the next event is gone.
        """
        if after is not None:
            after = whole("after", after, bits=64)
        elif follow:
            after = self._event_index()

        def events() -> Generator[Event, None, None]:
            with closing(self._batches(after, follow)) as batches:
                for batch in batches:
                    yield from map(event_from, batch["events"])

        return events()

    def usage(
        self,
        *,
        by: str | Sequence[str] = "user,queue",
        since: When | None = None,
        until: When | None = None,
        month: str | None = None,
        user: str | None = None,
        queue: str | None = None,
        project: str | None = None,
    ) -> Usage:
        """GPU-hours over a range, as `gpulease usage` sums them. It warns if records may be missing."""
        options = {"since": since, "until": until, "month": month, "user": user, "queue": queue, "project": project}
        call = usage_call(by, options)
        usage = usage_from(self.call("SumUsage", call), call["by"])
        for why in usage.missing:
            warnings.warn(f"these figures may be too low: {why}", stacklevel=2)
        return usage

    def is_held(self, lease: Lease | int, token: int) -> bool:
        """Whether the lease is held under this fencing token right now."""
        return bool(self.call("Check", {"id": id_of(lease), "token": whole("token", token, bits=64)})["valid"])

    def _pages(self, method: str, field: str, call: Json) -> Iterator[Lease]:
        while True:
            page = self.call(method, call)
            yield from map(lease_from, page[field])
            if not page["next_page"]:
                return
            call = {**call, "page": {"token": page["next_page"]}}

    def _event_index(self) -> int:
        return int(self.call("ListLeases", {"page": {"size": 1}})["event_index"])

    def _batches(self, after: int | None, follow: bool) -> Generator[Json, None, None]:
        return _follow.batches(self._transport, self._timeout, after, follow)
