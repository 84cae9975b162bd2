"""For code that runs in a job, under `gpulease hold` or under `lease()`. It needs no config."""

import logging
import math
import operator
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, SupportsIndex

from . import _amounts
from ._clock import now
from ._job import signal_from

DEFAULT_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def has_notice() -> bool:
    """Whether the job or lease that this process runs under has been told to checkpoint and stop."""
    return os.path.exists(os.environ.get("GPULEASE_NOTICE_FILE", ""))


def checkpointed() -> None:
    """Tells the cluster that this job has just saved its work. Outside a job, it does nothing."""
    if path := os.environ.get("GPULEASE_CHECKPOINT_FILE"):
        try:
            with open(path, "ab") as file:
                file.write(b"\n")
        except OSError as error:
            logging.getLogger("gpulease").warning("the cluster was not told of the checkpoint: %s", error)


def _report(words: str, rank: int | None) -> None:
    if path := os.environ.get("GPULEASE_PROGRESS_FILE"):
        own = os.environ.get("RANK") if rank is None else rank
        line = words if own is None else f"{words} rank={own}"
        # Training must neither wait nor fail for a report, and the next one makes up for it.
        with suppress(OSError):
            file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
            try:
                os.write(file, f"{line}\n".encode())
            finally:
                os.close(file)


def progress(step: SupportsIndex | None = None, *, work: float | None = None, rank: int | None = None) -> None:
    """Tells the cluster that this job has done a step. From then on, only steps and checkpoints count as its progress.

    `work` is how many seconds the step took without its waits for other ranks, by which a slow node is found. `rank` is
    by default `$RANK`. Outside a job, it does nothing.
    """
    words = []
    if step is not None:
        if not hasattr(step, "__index__") or operator.index(step) < 0:
            raise _amounts.bad("step", step, "must be a whole number from 0 up")
        words.append(str(operator.index(step)))
    if work is not None:
        if not isinstance(work, int | float) or not 0 <= work < math.inf:
            raise _amounts.bad("work", work, "must be a number of seconds from 0 up")
        words.append(f"work={work:.6f}")
    _report(" ".join(words), rank)


@contextmanager
def saving(*, rank: int | None = None) -> Iterator[None]:
    """Keeps a long save from being taken for a hang, for as long as `--stall-start` allows."""
    _report("saving", rank)
    try:
        yield
    finally:
        _report("saved", rank)


class Trigger:
    """Says when to save: on a notice, by its signal or its file, and at intervals."""

    def __init__(self, every: _amounts.Duration | None, signals: Iterable[int | str]) -> None:
        self._interval = float("inf") if every is None else _amounts.seconds("every", every)
        self._signals = [*map(signal_from, [signals] if isinstance(signals, int | str) else signals)]
        self._handlers: dict[int, Any] = {}
        self._pid, self._is_signalled, self._saved_at = 0, False, now()

    def start(self) -> None:
        self._pid, self._is_signalled, self._saved_at = os.getpid(), False, now()
        if not self._signals:
            return
        if threading.current_thread() is not threading.main_thread():
            advice = "can be caught only in the main thread; train there, or pass signals=[] and catch them yourself"
            raise _amounts.bad("signals", self._signals, advice)
        for number in self._signals:
            self._handlers.setdefault(number, signal.signal(number, self._handle))

    def stop(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self._is_signalled = True
        # A fork inherits this handler, and a pool could then not end its workers.
        if os.getpid() != self._pid:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def must_stop(self) -> bool:
        return self._is_signalled or has_notice()

    def is_due(self) -> bool:
        return now() - self._saved_at >= self._interval

    def note_saved(self) -> None:
        self._saved_at = now()
