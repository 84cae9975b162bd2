"""The options that say what is wanted."""

import difflib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from . import _amounts
from ._amounts import Duration, Size, bad
from ._errors import Invalid


class Request(TypedDict, total=False):
    """As the command line's flags. A number is bytes for a size, and seconds for a duration."""

    gpus: float | str | None
    gpu_memory: Size | None
    mig: str | None
    nodes: int | None
    node: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    constraint: str | None
    within: str | None
    cpus: float | str | None
    memory: Size | None
    model: str | Sequence[str] | None
    min_gpu_memory: Size | None
    min_capability: str | None
    max_capability: str | None
    priority: int | None
    queue: str | None
    class_: str | None
    project: str | None
    grace: Duration | None
    time: Duration | None
    ttl: Duration | None
    spread: bool
    name: str | None
    no_wait: bool
    request_id: str | None


def is_utf8(value: str) -> bool:
    return value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)


def text(option: str, value: object) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str):
        raise bad(option, value, "is not a string; put it in quotes, or pass it through str()")
    if not is_utf8(value):
        raise bad(option, value, "is not UTF-8")
    return value


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise bad(option, value, "is neither True nor False")
    return value


def texts(option: str, value: object) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [text(option, name) for name in value]
    return text(option, value).split(",")


def joined(option: str, value: object) -> str:
    """Text as it is, or the items of a list with commas between them."""
    return ",".join(texts(option, value))


def priority(option: str, value: object) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and value < 0:
        return -_amounts.whole(option, -value, bits=31)
    return _amounts.whole(option, value)


FIELDS: dict[str, tuple[str, Callable[[str, object], object]]] = {
    "gpus": ("gpus", _amounts.gpus),
    "gpu_memory": ("gpu_memory_mib", _amounts.mib),
    "mig": ("mig", text),
    "nodes": ("nodes", _amounts.whole),
    "node": ("node", joined),
    "exclude": ("exclude", joined),
    "constraint": ("constraint", text),
    "within": ("within", text),
    "cpus": ("cpu_milli", _amounts.milli),
    "memory": ("memory_mib", _amounts.mib),
    "model": ("models", texts),
    "min_gpu_memory": ("min_gpu_memory_mib", _amounts.mib),
    "min_capability": ("min_capability", text),
    "max_capability": ("max_capability", text),
    "priority": ("priority", priority),
    "queue": ("queue", text),
    "class_": ("class", text),
    "project": ("project", text),
    "grace": ("grace_ms", _amounts.millis),
    "time": ("time_limit_ms", _amounts.time_limit),
    "ttl": ("ttl_ms", _amounts.millis),
    "spread": ("spread", flag),
    "name": ("name", text),
}


def given(options: Mapping[str, object], known: Collection[str]) -> dict[str, Any]:
    """The options that are not None."""
    for option in options:
        if option not in known:
            near = difflib.get_close_matches(option, known, n=1)
            advice = f"did you mean {near[0]}?" if near else f"the options are {', '.join(sorted(known))}"
            raise Invalid(f"{option} is not an option here; {advice}")
    return {option: value for option, value in options.items() if value is not None}


def keyed_request(options: Mapping[str, object]) -> dict[str, Any]:
    """What Acquire and SubmitJob have in common. The id makes their retries safe."""
    request = {field: read(option, options[option]) for option, (field, read) in FIELDS.items() if option in options}
    if isinstance(level := request.get("priority"), int) and level < 0:
        request |= {"priority": 0, "nice": -level}
    return {"request": request, "request_id": text("request_id", options.get("request_id", os.urandom(16).hex()))}


def acquire_call(options: Mapping[str, object]) -> dict[str, Any]:
    options = given(options, Request.__optional_keys__)
    return {**keyed_request(options), "wait": not flag("no_wait", options.get("no_wait", False))}
