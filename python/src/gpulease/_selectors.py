"""The options that choose jobs, as the command line's selectors do."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, get_args

from ._amounts import bad
from ._records import Lease, Outcome, Status, id_of
from ._request import given, text, texts


class Selectors(TypedDict, total=False):
    """In `name`, `*` stands for any text. A `queue` includes the queues below it."""

    user: str | None
    array: Lease | int | None
    queue: str | None
    project: str | None
    name: str | None
    status: str | Sequence[str] | None
    outcome: str | Sequence[str] | None


def _words(option: str, options: Mapping[str, Any], known: tuple[str, ...]) -> list[str]:
    words = texts(option, options[option]) if option in options else []
    if not set(words) <= set(known):
        raise bad(option, options[option], f"is unknown; write {', '.join(known)}")
    return words


class Selection:
    def __init__(self, selectors: Mapping[str, Any]) -> None:
        options = given(selectors, Selectors.__optional_keys__)
        self.call: dict[str, Any] = {key: text(key, options[key]) for key in ("user", "queue") if key in options}
        self.call |= {"array": id_of(options["array"])} if "array" in options else {}
        self._project = text("project", options["project"]) if "project" in options else None
        self._name = re.compile(".*".join(map(re.escape, text("name", options.get("name", "*")).split("*"))))
        self._statuses = _words("status", options, get_args(Status))
        self._outcomes = _words("outcome", options, get_args(Outcome))
        self.means_ended = bool(self._outcomes) or "ended" in self._statuses

    def admits(self, lease: Lease) -> bool:
        return (
            self._name.fullmatch(lease.name or "") is not None
            and self._project in (None, lease.project)
            and (not self._statuses or lease.status in self._statuses)
            and (not self._outcomes or lease.outcome in self._outcomes)
        )
