"""The options that change a job."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, TypedDict

from ._amounts import Duration, Size, time_limit, whole
from ._job import begin_unix_ms
from ._request import FIELDS, given, joined


class JobChanges(TypedDict, total=False):
    """As the flags of `gpulease update`, where `time` may be "+2h". Those from `begin` on leave a running job alone."""

    time: Duration | None
    priority: int | None
    name: str | None
    queue: str | None
    project: str | None
    throttle: int | None
    begin: datetime | timedelta | None
    gpus: float | str | None
    gpu_memory: Size | None
    mig: str | None
    nodes: int | None
    cpus: float | str | None
    memory: Size | None
    model: str | Sequence[str] | None
    node: str | Sequence[str] | None
    exclude: str | Sequence[str] | None


_CHANGES = FIELDS | {
    "throttle": ("array_throttle", whole),
    "begin": ("begin_unix_ms", lambda _option, value: begin_unix_ms(value)),
    "model": ("models", joined),
}


def update_call(changes: Mapping[str, object]) -> dict[str, Any]:
    chosen = given(changes, JobChanges.__optional_keys__)
    call: dict[str, Any] = {}
    if isinstance(time := chosen.get("time"), str) and time.startswith("+"):
        call["add_time_ms"] = time_limit("time", chosen.pop("time")[1:])
    return call | {
        field: read(option, chosen[option]) for option, (field, read) in _CHANGES.items() if option in chosen
    }
