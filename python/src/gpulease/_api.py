"""The names of the package."""

import functools
import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from ._client import Client
from ._errors import (
    ConfigError,
    Conflict,
    Error,
    Forbidden,
    Invalid,
    JobFailed,
    LeaseLost,
    NeverFits,
    NoRoom,
    NotFound,
    Refused,
    Stopped,
    Timeout,
    Unauthenticated,
    Unreachable,
)
from ._executor import Executor, JobFuture
from ._held import Held, Notice
from ._inside import checkpointed, has_notice, progress, saving
from ._job import JobOptions
from ._records import Attempt, Device, Event, Lease
from ._request import Request
from ._steps import Step, StepFailed, StepOptions, Task
from ._update import JobChanges
from ._usage import Usage

__all__ = [
    "Attempt", "Client", "ConfigError", "Conflict", "Device", "Error", "Event", "Executor", "Forbidden", "Held",
    "Invalid", "JobChanges", "JobFailed", "JobFuture", "JobOptions", "Lease", "LeaseLost", "NeverFits", "NoRoom",
    "NotFound", "Notice", "Refused", "Request", "Step", "StepFailed", "StepOptions", "Stopped", "Task", "Timeout",
    "Unauthenticated", "Unreachable", "Usage", "cancel", "checkpointed", "follow", "get", "has_notice", "history",
    "is_held", "lease", "logs", "ls", "pause", "progress", "requeue", "resume", "saving", "signal_steps", "step",
    "steps", "submit", "update", "usage", "wait", "watch",
]  # fmt: skip

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _with_default_client(method: Callable[Concatenate[Client, _P], _T]) -> Callable[_P, _T]:
    def function(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return method(Client(), *args, **kwargs)

    functools.update_wrapper(function, method, assigned=("__name__", "__doc__"))
    function.__qualname__ = function.__name__
    signature = inspect.signature(method)
    vars(function)["__signature__"] = signature.replace(parameters=[*signature.parameters.values()][1:])
    return function


lease = _with_default_client(Client.lease)
submit = _with_default_client(Client.submit)
get = _with_default_client(Client.get)
ls = _with_default_client(Client.ls)
history = _with_default_client(Client.history)
wait = _with_default_client(Client.wait)
cancel = _with_default_client(Client.cancel)
update = _with_default_client(Client.update)
requeue = _with_default_client(Client.requeue)
pause = _with_default_client(Client.pause)
resume = _with_default_client(Client.resume)
logs = _with_default_client(Client.logs)
follow = _with_default_client(Client.follow)
step = _with_default_client(Client.step)
steps = _with_default_client(Client.steps)
signal_steps = _with_default_client(Client.signal_steps)
watch = _with_default_client(Client.watch)
usage = _with_default_client(Client.usage)
is_held = _with_default_client(Client.is_held)
