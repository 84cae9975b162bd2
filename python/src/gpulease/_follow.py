"""Follows what goes on: a job's state, its output and the cluster's events, across failures."""

import base64
import codecs
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TypeVar

from ._clock import now
from ._errors import Conflict, Invalid, NotFound, Unreachable
from ._records import Lease, lease_from
from ._transport import Json, Transport

T = TypeVar("T")
_log = logging.getLogger("gpulease")
_POLL = 30.0
_ERRAND_WAIT = 5


def patiently(call: Callable[[], T], deadline: float = math.inf) -> T:
    """A job goes on without a quorum, and so do those who wait for it."""
    has_said = False
    while True:
        try:
            return call()
        except Unreachable as error:
            if now() >= deadline:
                raise
            if not has_said:
                _log.warning("still trying to reach the cluster: %s", error)
            has_said = True


def next_state(transport: Transport, timeout: float, seen: Lease, deadline: float = math.inf) -> Lease:
    """The lease once its status or attempt has changed, or as it is after a while."""

    def poll() -> Json:
        wait = max(0, min(_POLL, deadline - now()))
        call = {"id": seen.id, "while_status": seen.raw["status"], "while_attempt": seen.attempt}
        return transport.call("GetLease", {**call, "wait_ms": math.ceil(wait * 1000)}, timeout, wait)

    lease = lease_from(patiently(poll, deadline))
    if lease.status == "paused" and seen.status != "paused":
        _log.warning("job %d waits to be resumed: %s", lease.id, lease.reason)
    return lease


def batches(transport: Transport, timeout: float, after: int | None, follow: bool) -> Generator[Json, None, None]:
    """Each answer of Watch, also those that only show that the stream is alive."""
    while True:
        call = {"follow": follow} if after is None else {"follow": follow, "after": after}
        with closing(transport.stream("Watch", call, timeout)) as stream:
            try:
                while True:
                    batch = next(stream)
                    after = batch["index"]
                    yield batch
            except StopIteration as end:
                if end.value and not follow:
                    return
            except Unreachable as error:
                if not follow:
                    raise
                _log.warning("still trying to reach the cluster: %s", error)
        # If the stream broke for a refusal, the next call gets it too.
        time.sleep(0.02)


def _output_of(transport: Transport, timeout: float, place: Json, follow: bool) -> Iterator[str]:
    # A letter may be split between two answers.
    decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in ("stdout", "stderr")]
    read = {"offset": 0, "wait_ms": _ERRAND_WAIT * 1000 if follow else 0}
    while True:
        try:
            result = transport.call("Relay", {**place, "errand": {"read": read}}, timeout, _ERRAND_WAIT + 2)
        except (Unreachable, Conflict):
            if not follow:
                raise
            # Its node may come back for as long as the attempt lasts.
            job = lease_from(patiently(lambda: transport.call("GetLease", {"id": place["id"]}, timeout)))
            if job.attempt != place["attempt"] or job.status not in ("running", "stopping"):
                follow = False
            time.sleep(0.25)
            continue
        if "problem" in result:
            raise Conflict(result["problem"])
        if "kept_because" in result:
            kept = "%s; this is the end of the output of job %d that the coordinators have kept"
            _log.warning(kept, result["kept_because"], place["id"])
        elif result["dropped"]:
            _log.warning("%d bytes of the output of job %d are no longer kept", result["dropped"], place["id"])
        for output in result["output"]:
            yield decoders[output["is_stderr"]].decode(base64.b64decode(output["data"]))
        if result["is_over"] or not (follow or result["output"]):
            yield "".join(decoder.decode(b"", final=True) for decoder in decoders)
            return
        read["offset"] = max(read["offset"], result["offset"])


def output(transport: Transport, timeout: float, job: Lease, rank: int | None, follow: bool) -> Iterator[str]:
    """Attempt after attempt. Of a part whose node cannot serve it, it gives the kept end and a warning."""
    if not job.is_job:
        raise Invalid(f"lease {job.id} is held by a client, and is no job; only a job has logs")
    if rank is not None and rank >= (nodes := job.raw["request"].get("nodes", 1)):
        raise NotFound(f"job {job.id} has no rank {rank}; its ranks are 0 to {nodes - 1}")
    done = 0
    while True:
        attempts = {attempt.number: attempt.nodes for attempt in job.past}
        attempts |= {job.attempt: job.nodes} if job.status in ("running", "stopping") else {}
        for number in sorted(number for number in attempts if number > done):
            for each in range(len(attempts[number])) if rank is None else [rank]:
                place = {"id": job.id, "attempt": number, "rank": each}
                try:
                    yield from filter(None, _output_of(transport, timeout, place, follow))
                except Conflict as error:
                    _log.warning("attempt %d of job %d has output that cannot be read: %s", number, job.id, error)
            done = number
        if not follow or job.status == "ended":
            return
        job = next_state(transport, timeout, job)
