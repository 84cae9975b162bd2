"""The options that say what a job runs, and how."""

import itertools
import os
import pwd
import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, Literal

from . import _containers, _inherited
from ._amounts import Duration, bad, millis, whole
from ._config import StrPath
from ._records import Lease, id_of
from ._request import Request, flag, given, keyed_request, text, texts

_ARRAY_JOBS = 10_000
_DEFAULT_CONTINUATIONS = 10


class JobOptions(Request, total=False):
    """As the flags of `gpulease submit`."""

    after: Lease | int | str | Sequence[Lease | int | str] | None
    array: str | Iterable[int] | None
    begin: datetime | timedelta | None
    hold: bool
    first_node_only: bool
    retries: int | None
    stall: Duration | None
    stall_start: Duration | None
    spares: int | None
    no_requeue: bool
    exclusive: bool
    warn: str | None
    signal: int | str | None
    on_lost: Literal["freeze", "requeue", "wait", "fence"] | None
    on_timeout: str | None
    image: str | None
    mounts: Sequence[str] | None
    env: Mapping[str, str] | None
    clean_env: bool
    chdir: StrPath | None
    output: StrPath | None
    error: StrPath | None
    notify: str | Sequence[str] | None
    notify_to: str | Sequence[str] | None
    snapshot: bool
    user: str | None


def signal_from(value: object) -> signal.Signals:
    with suppress(KeyError, ValueError):
        if isinstance(value, int):
            return signal.Signals(value)
        return signal.Signals["SIG" + str(value).upper().removeprefix("SIG")]
    raise bad("signal", value, 'is not a signal; write it like "TERM" or signal.SIGUSR1')


def _dependencies(after: object) -> Iterable[dict[str, object]]:
    if isinstance(after, list | tuple):
        for item in after:
            yield from _dependencies(item)
    elif isinstance(after, Lease | int):
        yield {"condition": "ok", "id": id_of(after), "with_array": True}
    else:
        for item in re.split("[,?]", str(after).lower()):
            yield from _dependencies_of_one_kind(item.strip(), after)


def _dependencies_of_one_kind(item: str, after: object) -> Iterable[dict[str, object]]:
    if item == "singleton":
        yield {"condition": item}
    elif found := re.fullmatch(r"start:(\d{1,19})\+(\d{1,9})", item):
        yield {"condition": "start", "id": int(found[1]), "with_array": True, "delay_ms": int(found[2]) * 60_000}
    elif found := re.fullmatch(r"(?:(?:after)?(ok|any|notok|start|each):)?(\d{1,19}(?::\d{1,19})*)", item):
        for job in found[2].split(":"):
            yield {"condition": found[1] or "ok", "id": int(job), "with_array": True}
    else:
        raise bad("after", after, 'is not a dependency; give a job, or write "ok:12", "any:12" or "notok:12"')


def _needs_one(after: object) -> bool:
    items = after if isinstance(after, list | tuple) else [after]
    has_alternatives = any(isinstance(item, str) and "?" in item for item in items)
    if has_alternatives and (not isinstance(after, str) or "," in after):
        raise bad("after", after, "mixes alternatives with other dependencies; a job needs all of them, or any one")
    return has_alternatives


def _warning(warn: object) -> dict[str, object]:
    name, at, lead = text("warn", warn).partition("@")
    if not at:
        raise bad("warn", warn, 'is not a signal and a time; write it like "USR1@5m"')
    return {"signal": int(signal_from(name)), "lead_ms": millis("warn", lead)}


def _stall(options: Mapping[str, Any]) -> dict[str, int] | None:
    if "stall" not in options:
        if "stall_start" in options:
            raise bad("stall_start", options["stall_start"], "needs stall; without that, no job is stopped as hung")
        return None
    limit = options["stall"]
    is_learned = isinstance(limit, str) and limit.strip().lower() == "auto"
    stall = {} if is_learned else {"limit_ms": millis("stall", limit)}
    return stall | ({"start_ms": millis("stall_start", options["stall_start"])} if "stall_start" in options else {})


def _array(array: object) -> dict[str, object]:
    advice = 'write it like range(100), "0-99%8", "0-15:4" or "1,3,8"'
    ranges: list[Iterable[object]] = []
    throttle = None
    if isinstance(array, str):
        items, has_throttle, most = array.replace(" ", "").partition("%")
        throttle = whole("array", most) if has_throttle else None
        for item in items.split(","):
            found = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?(?::([1-9]\d{0,9}))?", item)
            if not found or int(found[1]) > int(found[2] or found[1]):
                raise bad("array", array, f"is not a list of indexes; {advice}")
            ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))
    elif isinstance(array, Iterable):
        ranges.append(array)
    indexes = {whole("array", index) for part in ranges for index in itertools.islice(part, _ARRAY_JOBS + 1)}
    if not 1 <= len(indexes) <= _ARRAY_JOBS:
        raise bad("array", array, f"must have from 1 to {_ARRAY_JOBS:,} indexes; {advice}")
    return {"array": sorted(indexes), "array_throttle": throttle}


def _variables(options: Mapping[str, Any], config: str | None) -> list[str]:
    variables, extra = {}, options.get("env", {})
    if not flag("clean_env", options.get("clean_env", False)) and "image" not in options:
        variables = _inherited.variables()
        variables |= {"GPULEASE_CONFIG": config} if config else {}
    if not isinstance(extra, Mapping) or not all(name and "=" not in text("env", name) for name in extra):
        raise bad("env", extra, 'does not map names to values; write it like {"NAME": "value"}')
    variables |= {name: text(f"env[{name!r}]", value) for name, value in extra.items()}
    return [f"{name}={value}" for name, value in variables.items()]


def _continuations(on_timeout: object) -> int:
    found = re.fullmatch(r"(end)|requeue(?::([0-9]{1,9}))?", text("on_timeout", on_timeout))
    if not found:
        raise bad("on_timeout", on_timeout, 'is unknown; write "end", "requeue", or "requeue:20" for twenty times')
    return 0 if found[1] else int(found[2] or _DEFAULT_CONTINUATIONS)


def begin_unix_ms(begin: object) -> int:
    if isinstance(begin, timedelta):
        begin = datetime.now(timezone.utc) + begin
    if not isinstance(begin, datetime):
        raise bad("begin", begin, "is not a time; give a datetime, or a timedelta from now")
    return max(0, int(begin.timestamp() * 1000))


def _umask() -> int | None:
    """`os.umask` can only read it by changing it, for every thread."""
    with suppress(OSError):
        if found := re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE):
            return int(found[1], 8)
    return None


def _login() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def _present(message: dict[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in message.items() if value is not None}


def submit_call(command: Sequence[StrPath], options: Mapping[str, Any], config: str | None) -> dict[str, Any]:
    """`config` is the file that the caller named, which the job is to use too."""
    options = given(options, JobOptions.__optional_keys__)
    if isinstance(command, str | bytes) or not isinstance(command, Sequence) or not command:
        raise bad("command", command, 'is not a list of words; write ["python", "train.py"] or ["sh", "-c", LINE]')
    on_lost = options.get("on_lost")
    if on_lost not in (None, "freeze", "requeue", "wait", "fence"):
        raise bad("on_lost", on_lost, 'is not for a job; write "freeze", "requeue", "wait" or "fence"')
    # With a snapshot, the directory here need not exist on the node.
    has_directory = not flag("snapshot", options.get("snapshot", False)) or "chdir" in options
    program = {
        "command": [text(f"command[{place}]", word) for place, word in enumerate(command)],
        "directory": os.path.abspath(text("chdir", options.get("chdir", "."))) if has_directory else None,
        "signal": int(signal_from(options.get("signal", "TERM"))),
        "umask": _umask(),
        "first_node_only": flag("first_node_only", options.get("first_node_only", False)) or None,
        "warning": _warning(options["warn"]) if "warn" in options else None,
        "mounts": _containers.mounts(options["mounts"]) if "mounts" in options else None,
        **{option: text(option, options[option]) for option in ("output", "error", "image") if option in options},
    }
    # Another account could read the password.
    sends_login = "image" in options and "user" not in options
    environment = {
        "variables": _variables(options, config),
        "limits": _inherited.limits(),
        "registry_login": _containers.login_for(text("image", options["image"])) if sends_login else None,
    }
    call = {
        **keyed_request(options),
        **(_array(options["array"]) if "array" in options else {}),
        "program": _present(program),
        "environment": _present(environment),
        "no_wait": flag("no_wait", options.get("no_wait", False)),
        "after": list(_dependencies(options.get("after", []))),
        "after_any_one": _needs_one(options.get("after")) or None,
        "no_requeue": flag("no_requeue", options.get("no_requeue", False)) or None,
        "begin_unix_ms": begin_unix_ms(options["begin"]) if "begin" in options else None,
        "hold": flag("hold", options.get("hold", False)) or None,
        "retries": whole("retries", options["retries"]) if "retries" in options else None,
        "stall": _stall(options),
        "spares": whole("spares", options["spares"]) if "spares" in options else None,
        "continuations": _continuations(options["on_timeout"]) if "on_timeout" in options else None,
        "on_lost": on_lost and f"ON_LOST_{on_lost.upper()}",
        "run_as": text("user", options["user"]) if "user" in options else None,
        "login": _login(),
        **{option: texts(option, options[option]) for option in ("notify", "notify_to") if option in options},
    }
    if flag("exclusive", options.get("exclusive", False)):
        call["request"] = {**call["request"], "exclusive": True}
    return _present(call)
