"""A `concurrent.futures` executor that runs each call as a job."""

from __future__ import annotations

import concurrent.futures
import logging
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, get_args

from ._amounts import bad
from ._client import Client
from ._config import StrPath
from ._errors import Error, Invalid, JobFailed, NotFound
from ._files import read_private
from ._follow import patiently
from ._job import JobOptions, submit_call
from ._pickles import dumps
from ._processes import running
from ._records import Lease, Outcome
from ._request import text
from ._worker import CALL, result_file, result_files

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")
_log = logging.getLogger("gpulease")


class RemoteTraceback(Exception):
    """The cause of an exception that a job raised."""


class JobFuture(concurrent.futures.Future[T]):
    """The result of job `id`. Unlike other futures, it can be cancelled while it runs."""

    def __init__(self, client: Client, job: Lease, directory: Path) -> None:
        super().__init__()
        self.id = job.id
        self._client, self._directory, self._is_granted = client, directory, job.status == "running"
        # Taken for good by whoever settles it.
        self._claim = threading.Lock()

    def running(self) -> bool:
        return self._is_granted and not self.done()

    def cancel(self) -> bool:
        if not self.done():
            with suppress(NotFound):
                self._client.cancel(self.id)
            self._set_cancelled()
        return self.cancelled()

    def _set_cancelled(self) -> None:
        if super().cancel() and self._claim.acquire(blocking=False):
            # Without this, `wait` and `as_completed` would not see it.
            self.set_running_or_notify_cancel()

    def _fail(self, error: BaseException) -> None:
        with suppress(concurrent.futures.InvalidStateError):
            self.set_exception(error)

    def _settle(self, job: Lease) -> None:
        if job.outcome == "cancelled":
            return self._set_cancelled()
        try:
            value = self._result_of(job)
        except BaseException as error:
            return self._fail(error)
        with suppress(concurrent.futures.InvalidStateError):
            self.set_result(value)

    def _settle_without_record(self, error: NotFound) -> None:
        """The cluster has forgotten the job, but what an attempt returned is still there."""
        with suppress(Exception):
            for file in result_files(self._directory):
                trace, value = pickle.loads(read_private(file))
                if trace is None:
                    return self.set_result(pickle.loads(value))
        self._fail(error)

    def _result_of(self, job: Lease) -> Any:
        file = result_file(self._directory, job.attempt)
        if job.outcome not in ("succeeded", "failed") or not file.exists():
            tail = ""
            with suppress(Error):
                tail = self._client.logs(job)[-2000:]
            raise JobFailed(f"job {job.id} left no result; it {job.outcome}: {job.reason}\n{tail}".rstrip(), job)
        trace, value = pickle.loads(read_private(file))
        if trace is None:
            return pickle.loads(value)
        try:
            error = pickle.loads(value)
        except Exception:
            error = JobFailed(f"job {job.id} raised what cannot be pickled: {trace.splitlines()[-1]}", job)
        raise error from RemoteTraceback(f"in job {job.id}:\n{trace.rstrip()}")


class Executor(concurrent.futures.Executor):
    """Runs each call as a job with these options. A call that is preempted runs again from its start.

    Calls and results go through `directory`, which the nodes must see at the same path, as they must `python`.
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        client: Client | None = None,
        python: StrPath = sys.executable,
        **options: Unpack[JobOptions],
    ) -> None:
        for option in ("array", "nodes", "request_id"):
            if options.get(option) not in (None, 1):
                raise bad(option, options.get(option), "is not for an executor, where each call is one job on one node")
        if options.get("snapshot"):
            raise bad("snapshot", True, "is not for an executor, whose calls use this process's sys.path")
        submit_call([python], options, None)
        self._client, self._python, self._options = client or Client(), python, options
        self._directory = Path(text("directory", directory)).absolute()
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise bad("directory", directory, f"cannot be made: {error.strerror}") from None
        # By job, until the job has ended, which for one that is cancelled is later than its future.
        self._live: dict[int, JobFuture[Any]] = {}
        self._changed = threading.Condition()
        self._is_watching = self._is_shut = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        try:
            call = dumps((fn, args, kwargs))
        except Exception as error:
            raise Invalid(f"the call cannot be pickled: {error}") from error
        name = getattr(fn, "__name__", type(fn).__name__).encode()[:128].decode(errors="ignore")
        options: JobOptions = {"name": name, **self._options}
        # Held until the job is listed, so that the watcher does not pass over its events.
        with self._changed:
            if self._is_shut:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not self._is_watching:
                after = self._client._event_index()
                threading.Thread(target=self._watch, args=[after], name="gpulease-executor", daemon=True).start()
                self._is_watching = True
            # Only its owner can write in it, as must be for what is unpickled.
            directory = Path(tempfile.mkdtemp(prefix="call-", dir=self._directory))
            try:
                with (directory / CALL).open("xb") as file:
                    pickle.dump(([*map(os.path.abspath, sys.path)], call), file)
                job = self._client.submit([self._python, *running("_worker"), directory], **options)
            except BaseException:
                shutil.rmtree(directory, ignore_errors=True)
                raise
            future: JobFuture[T] = JobFuture(self._client, job, directory)
            self._live[job.id] = future
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """`cancel_futures` cancels the jobs that do not run."""
        with self._changed:
            self._is_shut = True
        for future in self._futures() if cancel_futures else []:
            if not future.running():
                future.cancel()
        with self._changed:
            self._changed.wait_for(lambda: not (wait and self._live))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> Literal[False]:
        """Waits for every job. On Ctrl-C it cancels them all, since nobody would read their results."""
        try:
            if not isinstance(error, KeyboardInterrupt):
                self.shutdown()
        finally:
            for future in self._futures():
                future.cancel()
        self.shutdown()
        return False

    def _futures(self) -> list[JobFuture[Any]]:
        """The latest first, so that cancelling one does not start the next."""
        with self._changed:
            return list(reversed(self._live.values()))

    def _watch(self, after: int) -> None:
        """One stream of events serves all the jobs, for as long as there are any."""
        try:
            while not self._follow(after):
                after = patiently(self._client._event_index)
                for future in self._futures():
                    self._look_at(future)
        except Exception as error:
            with self._changed:
                orphans, self._is_watching = self._futures(), False
            for future in orphans:
                future._fail(error)
                self._forget(future)

    def _follow(self, after: int) -> bool:
        """Returns False if events were missed."""
        with suppress(NotFound), closing(self._client._batches(after, follow=True)) as batches:
            for batch in batches:
                for event in batch["events"]:
                    with self._changed:
                        future = self._live.get(event.get("lease"))
                    if future and event["kind"] in ("granted", "requeued", "paused", *get_args(Outcome)):
                        self._look_at(future)
                with self._changed:
                    if not self._live:
                        self._is_watching = False
                        return True
        return False

    def _look_at(self, future: JobFuture[Any]) -> None:
        try:
            job = patiently(lambda: self._client.get(future.id))
        except NotFound as error:
            future._settle_without_record(error)
            return self._forget(future)
        future._is_granted = job.status in ("running", "stopping")
        if job.status == "paused":
            _log.warning("job %d waits to be resumed: %s", job.id, job.reason)
        if job.status == "ended":
            future._settle(job)
            self._forget(future)

    def _forget(self, future: JobFuture[Any]) -> None:
        shutil.rmtree(future._directory, ignore_errors=True)
        with self._changed:
            self._live.pop(future.id, None)
            self._changed.notify_all()
