"""What the cluster answers, typed."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta, timezone
from typing import Any, Literal

from . import _amounts

Status = Literal["queued", "running", "stopping", "paused", "ended"]
Outcome = Literal["released", "cancelled", "expired", "preempted", "timed_out", "succeeded", "failed"]


def _word(name: str, prefix: str) -> Any:
    word = name.removeprefix(prefix).lower()
    return None if word == "unspecified" else word


def _moment(unix_ms: int) -> datetime:
    return datetime.fromtimestamp(unix_ms / 1000, timezone.utc)


def _span(ms: int | None) -> timedelta | None:
    return None if ms is None else timedelta(milliseconds=ms)


@dataclass(frozen=True)
class Device:
    """All or part of one GPU."""

    node: str
    index: int
    uuid: str
    memory_mib: int
    fraction: float
    mig_uuid: str | None


@dataclass(frozen=True)
class Attempt:
    """One grant of a job, which is over."""

    number: int
    token: int
    nodes: tuple[str, ...]
    exit_code: int | None
    reason: str


@dataclass(frozen=True)
class Used:
    """What a job's attempts were measured to use. Memory is the most on any one node. What was not measured is None."""

    max_memory_mib: int | None
    cpu_seconds: float | None
    max_gpu_memory_mib: int | None
    mean_gpu_utilization: float | None


@dataclass(frozen=True)
class Lost:
    """The time since a job's first start that did not go into work that it kept, by its cause."""

    detection: timedelta
    waiting: timedelta
    restart: timedelta
    redone: timedelta


@dataclass(frozen=True)
class Hang:
    """A job's latest hang. `rank` and `node` are those that stand out, if any does."""

    attempt: int
    diagnosis: str
    rank: int | None
    node: str | None


@dataclass(frozen=True)
class Recovery:
    """Of a job on several nodes, or with `stall`. `spares` says of each spare node whether it is ready."""

    restarts_in_place: int
    replaced_nodes: int
    hangs: int
    last_hang: Hang | None
    slow_node: str | None
    avoided_nodes: tuple[str, ...]
    kept_nodes: tuple[str, ...]
    spares: dict[str, bool] = field(hash=False)


@dataclass(frozen=True)
class Lease:
    """A lease or a job as it was at one moment. `raw` is the whole message of the API."""

    id: int
    name: str | None
    status: Status
    outcome: Outcome | None
    reason: str | None
    exit_code: int | None
    user: str = field(repr=False)
    queue: str = field(repr=False)
    project: str | None = field(repr=False)
    attempt: int = field(repr=False)
    token: int | None = field(repr=False)
    nodes: tuple[str, ...] = field(repr=False)
    devices: tuple[Device, ...] = field(repr=False)
    idle: bool = field(repr=False)
    submitted: datetime = field(repr=False)
    started: datetime | None = field(repr=False)
    ended: datetime | None = field(repr=False)
    elapsed: timedelta | None = field(repr=False, compare=False)
    time_limit: timedelta | None = field(repr=False)
    time_left: timedelta | None = field(repr=False, compare=False)
    directory: str | None = field(repr=False)
    used: Used | None = field(repr=False)
    is_job: bool = field(repr=False)
    array: int | None = field(repr=False)
    array_index: int | None = field(repr=False)
    past: tuple[Attempt, ...] = field(repr=False)
    checkpointed: datetime | None = field(repr=False)
    goodput: float | None = field(repr=False, compare=False)
    lost: Lost | None = field(repr=False, compare=False)
    quiet: bool = field(repr=False)
    recovery: Recovery | None = field(repr=False)
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Event:
    """Something that happened. `index` counts up from 1, the same on every coordinator."""

    index: int
    time: datetime
    kind: str
    lease: int | None
    user: str | None
    token: int | None
    detail: str


def _lost(timeline: dict[str, Any]) -> Lost:
    return Lost(*(timedelta(milliseconds=timeline[f"{cause.name}_ms"]) for cause in fields(Lost)))


def _recovery(raw: dict[str, Any]) -> Recovery:
    hang = raw.get("last_hang")
    return Recovery(
        restarts_in_place=raw["restarts_in_place"],
        replaced_nodes=raw["replaced_nodes"],
        hangs=raw["hangs"],
        last_hang=Hang(hang["attempt"], hang["diagnosis"], hang.get("rank"), hang.get("node")) if hang else None,
        slow_node=raw.get("slow_node", {}).get("node"),
        avoided_nodes=tuple(it["node"] for it in raw["avoided"]),
        kept_nodes=tuple(raw.get("kept", {}).get("nodes", ())),
        spares={it["node"]: it["is_ready"] for it in raw["spares"]},
    )


def lease_from(raw: dict[str, Any]) -> Lease:
    job = raw.get("job", {})
    return Lease(
        id=raw["id"],
        name=raw.get("request", {}).get("name"),
        status=_word(raw["status"], "LEASE_STATUS_"),
        outcome=_word(raw["outcome"], "OUTCOME_"),
        reason=raw.get("reason"),
        exit_code=job.get("exit_code"),
        user=raw["user"],
        queue=raw["queue"],
        project=raw["request"].get("project"),
        attempt=raw["attempt"],
        token=raw.get("token"),
        nodes=tuple(part["node"] for part in raw["slices"]),
        devices=tuple(
            Device(
                part["node"], it["index"], it["uuid"], it["memory_mib"], it["fraction"], it.get("mig", {}).get("uuid")
            )
            for part in raw["slices"]
            for it in part["devices"]
        ),
        idle=raw["idle"],
        submitted=_moment(raw["submitted_unix_ms"]),
        started=_moment(raw["started_unix_ms"]) if "started_unix_ms" in raw else None,
        ended=_moment(raw["ended_unix_ms"]) if "ended_unix_ms" in raw else None,
        elapsed=_span(raw.get("run_ms")),
        time_limit=_span(raw["request"].get("time_limit_ms")),
        time_left=_span(raw.get("time_left_ms")),
        directory=job.get("directory"),
        used=Used(*(job["used"].get(figure.name) for figure in fields(Used))) if "used" in job else None,
        is_job="job" in raw,
        array=job.get("array"),
        array_index=job.get("array_index"),
        past=tuple(
            Attempt(it["number"], it["token"], tuple(it["nodes"]), it.get("exit_code"), it["reason"])
            for it in job.get("past", [])
        ),
        checkpointed=_moment(job["checkpointed_unix_ms"]) if "checkpointed_unix_ms" in job else None,
        goodput=raw.get("goodput"),
        lost=_lost(job["timeline"]) if "timeline" in job else None,
        quiet=raw.get("quiet", False),
        recovery=_recovery(job["recovery"]) if "recovery" in job else None,
        raw=raw,
    )


def event_from(raw: dict[str, Any]) -> Event:
    when = _moment(raw["unix_ms"])
    return Event(raw["index"], when, raw["kind"], raw.get("lease"), raw.get("user"), raw.get("token"), raw["detail"])


def id_of(lease: Lease | int) -> int:
    return lease.id if isinstance(lease, Lease) else _amounts.whole("id", lease, bits=64)
