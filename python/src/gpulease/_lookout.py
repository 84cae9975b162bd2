"""Finds out whether a try is slow because its coordinator has stalled or vanished.

To repeat each slow call elsewhere would add to the load that makes it slow. So a thread asks that same coordinator who
leads, which costs next to nothing. Only if that gets no answer does it ask the others.
"""

import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ._clock import now

# Takes the coordinator to ask, the leader that is no news, and a timeout. Returns the leader's address, "" if the
# coordinator is too old for the question, or None if it knows no leader or does not answer.
Ask = Callable[[str, str, float], str | None]

# How often a slow try looks whether the thread has found another leader.
_GLANCE = 0.005
# Between two rounds of questions to the others.
_PAUSE = 0.02
# A coordinator holds the question back for 0.25 s at most.
_OTHERS_TIMEOUT = 0.5


class Replaced(TimeoutError):
    """The coordinator does not answer, and `leader` serves."""

    def __init__(self, leader: str) -> None:
        super().__init__("timed out")
        self.leader = leader


class Lookout:
    """For one try at `address`, which counts as slow after `quiet` seconds."""

    def __init__(self, address: str, known: list[str], quiet: float, ask: Ask) -> None:
        self._address, self._quiet, self._ask = address, quiet, ask
        self._others = [other for other in known if other != address]
        self._slow_at = now() + quiet
        self._is_looking = self._is_over = False
        self._leader: str | None = None

    def wait(self, sock: socket.socket, event: int, until: float) -> None:
        """Returns once the socket is ready for `event`, one of `selectors`. Raises `Replaced` or `TimeoutError`."""
        with selectors.DefaultSelector() as selector:
            selector.register(sock, event)
            while not selector.select(min(max(self._slow_at - now(), _GLANCE), until - now())):
                if self._leader:
                    raise Replaced(self._leader)
                if now() >= until:
                    raise TimeoutError("timed out")
                if self._others and not self._is_looking and now() >= self._slow_at:
                    self._is_looking = True
                    # No thread can be started while the interpreter exits. The try then waits out its time.
                    with suppress(RuntimeError):
                        threading.Thread(target=self._look, name="gpulease-lookout", daemon=True).start()

    def close(self) -> None:
        self._is_over = True

    def _look(self) -> None:
        while not self._is_over:
            if self._ask(self._address, "", self._quiet) is not None:
                time.sleep(self._quiet)
                continue
            for other in self._others:
                leader = None if self._is_over else self._ask(other, self._address, _OTHERS_TIMEOUT)
                if leader and leader != self._address:
                    self._leader = leader if leader in self._others else other
                    return
            time.sleep(_PAUSE)
