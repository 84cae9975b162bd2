"""GPU-hours over a range of dates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from ._request import text, texts

When = str | date


@dataclass(frozen=True)
class Usage:
    """Each row has the keys of `by`, and `gpu_hours`. The figures are complete only if `missing` is empty."""

    rows: tuple[dict[str, Any], ...]
    gpu_hours: float
    missing: tuple[str, ...]


def usage_call(by: str | Sequence[str], options: Mapping[str, When | None]) -> dict[str, Any]:
    given = {option: value for option, value in options.items() if value is not None}
    as_text = {option: value.isoformat() if isinstance(value, date) else value for option, value in given.items()}
    columns = [column.strip().lower() for column in texts("by", by)]
    return {"by": columns, **{option: text(option, value) for option, value in as_text.items()}}


def usage_from(raw: dict[str, Any], columns: Sequence[str]) -> Usage:
    rows = ({key: row.get(key) for key in (*columns, "gpu_hours")} for row in raw["rows"])
    return Usage(tuple(rows), raw["gpu_hours"], tuple(raw["missing"]))
