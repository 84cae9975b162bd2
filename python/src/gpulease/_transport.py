"""Makes a call over HTTP and JSON, on one coordinator after another until one answers."""

import errno
import http.client
import itertools
import json
import os
import selectors
import socket
import ssl
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from ._clock import now
from ._config import Config
from ._endpoints import Endpoints
from ._errors import REFUSALS, Refused, Unreachable
from ._lookout import Lookout, Replaced
from ._trust import Trust, is_unknown_ca

Json = dict[str, Any]
T = TypeVar("T")

_COORDINATOR_NAME = "coordinator.gpulease.internal"
# How long the first try may take. It doubles with each round, so that a slow cluster is not flooded.
_PATIENCE = 1.0
# A try is slow after this long, or after a tenth of its time if that is more.
_QUIET = 0.1
# A stream has a line every second.
_SILENCE = 3.0
# A call ends after this long if no coordinator is trusted.
_UNKNOWN_CA_TIMEOUT = 1.0
_UNKNOWN_CA_ADVICE = (
    "if the cluster's CA has been replaced, get ca.pem from an admin "
    "and run `gpulease cluster trust ca.pem --config {}`"
)
_READS = ("Get", "List", "Watch", "Check", "Status", "Explain", "WhoAmI", "Preview", "Upload", "Find")
_BROKEN = (OSError, http.client.HTTPException, ValueError)


class _Unavailable(Exception):
    """A coordinator answered, but could not serve the call."""

    def __init__(self, message: str, may_have_taken_effect: bool, retry_after: float = 0) -> None:
        super().__init__(message)
        self.may_have_taken_effect, self.retry_after = may_have_taken_effect, retry_after


def _failure(response: http.client.HTTPResponse) -> Exception:
    try:
        error = json.loads(response.read())["error"]
        kind, message = error["kind"], error["message"]
    except (ValueError, LookupError, TypeError):
        return _Unavailable(f"HTTP {response.status} without JSON; it may be too old for this package", True)
    if kind in REFUSALS or response.status < 500:
        return REFUSALS.get(kind, Refused)(message)
    return _Unavailable(message, error.get("may_have_taken_effect", True), error.get("retry_after_ms", 0) / 1e3)


def _close_all(*pools: list[http.client.HTTPConnection]) -> None:
    for pool in pools:
        while connection := _take(pool):
            connection.close()


def _take(pool: list[http.client.HTTPConnection]) -> http.client.HTTPConnection | None:
    try:
        return pool.pop()
    except IndexError:
        return None


def _open_socket(host: str, port: int, lookout: Lookout, timeout: float) -> socket.socket:
    """Like `socket.create_connection`, but `lookout` does the waiting, and the socket does not block."""
    failure = OSError(f"{host} has no address")
    for family, kind, protocol, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with ExitStack() as unless_connected:
            try:
                sock = unless_connected.enter_context(socket.socket(family, kind, protocol))
                sock.setblocking(False)
                if (code := sock.connect_ex(address)) == errno.EINPROGRESS:
                    lookout.wait(sock, selectors.EVENT_WRITE, now() + timeout)
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code:
                    raise OSError(code, os.strerror(code))
            except Replaced:
                raise
            except OSError as error:
                failure = error
            else:
                unless_connected.pop_all()
                return sock
    raise failure


def _shake_hands(sock: ssl.SSLSocket, lookout: Lookout, until: float) -> None:
    while True:
        try:
            return sock.do_handshake()
        except ssl.SSLWantReadError:
            lookout.wait(sock, selectors.EVENT_READ, until)
        except ssl.SSLWantWriteError:
            lookout.wait(sock, selectors.EVENT_WRITE, until)


class Transport:
    """Safe to share among threads, and across a fork."""

    def __init__(self, config: Config) -> None:
        self.config, self._endpoints = config, Endpoints(config)
        self._trust = Trust(config)
        # By process too: a fork that used its parent's connections would corrupt them.
        idle: defaultdict[tuple[int, str], list[http.client.HTTPConnection]] = defaultdict(list)
        self._idle = idle
        weakref.finalize(self, lambda: _close_all(*idle.values()))

    def call(self, method: str, message: Json, timeout: float, held_back: float = 0) -> Json:
        """`held_back` is how long the server may rightly wait before it answers."""
        return self.timed_call(method, message, timeout, held_back)[0]

    def timed_call(self, method: str, message: Json, timeout: float, held_back: float = 0) -> tuple[Json, float]:
        """Also returns when the try that was answered was sent."""
        return self._insist(method, message, timeout, held_back, self._read)

    def stream(self, method: str, message: Json, timeout: float) -> Generator[Json, None, bool]:
        """Each line of the answer. Returns whether the stream came to its end, rather than broke."""
        (address, connection, response), _ = self._insist(method, message, timeout, 0, lambda *opened: opened)
        with closing(connection), closing(response):
            try:
                if connection.sock:
                    connection.sock.settimeout(_SILENCE)
                rest = b""
                # Unlike readline, this tells a stream that was cut from one that has ended.
                while data := response.read1(1 << 16):
                    *lines, rest = (rest + data).split(b"\n")
                    for answer in map(json.loads, filter(None, lines)):
                        if "error" in answer:
                            raise ValueError(answer["error"])
                        yield answer
                return not rest
            except _BROKEN:
                self._endpoints.pass_over(address)
                return False

    def _read(self, address: str, connection: http.client.HTTPConnection, response: http.client.HTTPResponse) -> Json:
        answer: Json = json.loads(response.read())
        # A connection that was made under CAs that are no longer trusted is not used again.
        if isinstance(connection.sock, ssl.SSLSocket) and connection.sock.context is self._trust.current.tls:
            self._idle[os.getpid(), address].append(connection)
        else:
            connection.close()
        return answer

    def _learn(self, address: str, response: http.client.HTTPResponse) -> None:
        self._endpoints.learn(address, response.headers)
        if self._trust.learn(response.headers.get("gpulease-ca", "")):
            _close_all(*(pool for (pid, _), pool in list(self._idle.items()) if pid == os.getpid()))

    def _connect(self, address: str, timeout: float, lookout: Lookout) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(address)
        # It would do so without TLS.
        connection.auto_open = 0
        with _open_socket(connection.host, connection.port, lookout, timeout) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            tls = self._trust.current.tls
            connection.sock = tls.wrap_socket(plain, server_hostname=_COORDINATOR_NAME, do_handshake_on_connect=False)
        try:
            _shake_hands(connection.sock, lookout, now() + timeout)
        except BaseException:
            connection.close()
            raise
        return connection

    def _headers(self) -> dict[str, str]:
        headers = {"authorization": f"Bearer {self.config.token}", "content-type": "application/json"}
        headers["gpulease-ca-revision"] = str(self._trust.current.revision)
        if self._endpoints.generation:
            headers["gpulease-generation"] = str(self._endpoints.generation)
        if self._endpoints.receipt:
            headers["gpulease-receipt"] = self._endpoints.receipt
        return headers

    def _find_leader(self, address: str, stale: str, timeout: float) -> str | None:
        """The leader that the coordinator at `address` names, as `Ask` describes it."""
        connection = None
        try:
            alone = Lookout(address, [], timeout, self._find_leader)
            connection = _take(self._idle[os.getpid(), address]) or self._connect(address, timeout, alone)
            connection.sock.settimeout(timeout)
            connection.request("POST", "/api/v1/FindLeader", json.dumps({"except": stale}).encode(), self._headers())
            response = connection.getresponse()
            answer, connection = self._read(address, connection, response), None
            return "" if response.status == http.client.NOT_FOUND else str(answer["address"] or address)
        except (*_BROKEN, LookupError, TypeError):
            return None
        finally:
            if connection:
                connection.close()

    def _insist(
        self,
        method: str,
        message: Json,
        timeout: float,
        held_back: float,
        read: Callable[[str, http.client.HTTPConnection, http.client.HTTPResponse], T],
    ) -> tuple[T, float]:
        body, started = json.dumps(message, ensure_ascii=False).encode(), now()
        deadline, patience = started + timeout + held_back, min(_PATIENCE, timeout / 3)
        address, cause, may_have_taken_effect = self._endpoints.current, "", False
        untrusted: set[str] = set()
        for tries in itertools.count(1):
            headers, leader = self._headers(), None
            lookout = Lookout(address, self._endpoints.all(), max(_QUIET, patience / 10), self._find_leader)
            sent, pool, connection, pause = now(), self._idle[os.getpid(), address], None, 0.0
            limit = max(0.001, min(patience + held_back, deadline - sent))
            try:
                connection = _take(pool) or self._connect(address, max(0.001, min(patience, limit)), lookout)
                connection.sock.settimeout(limit)
                connection.request("POST", f"/api/v1/{method}", body, headers)
                # An answer that is held back is slow by nature.
                if not held_back:
                    lookout.wait(connection.sock, selectors.EVENT_READ, now() + limit)
                lookout.close()
                response = connection.getresponse()
                if response.status != 200 or "json" not in response.headers.get("content-type", ""):
                    raise _failure(response)
                self._learn(address, response)
                answer, connection = read(address, connection, response), None
                return answer, sent
            except Refused:
                self._learn(address, response)
                raise
            except _Unavailable as error:
                may_have_taken_effect |= error.may_have_taken_effect
                cause, pause = f"{address}: {error}", error.retry_after
            except _BROKEN as error:
                may_have_taken_effect |= connection is not None
                # What a coordinator said tells more than that another is down, or that time ran out.
                if not cause or isinstance(error, ssl.SSLCertVerificationError):
                    cause = f"{address}: {error}"
                if is_unknown_ca(error) and not self._trust.reload():
                    cause += f"; {_UNKNOWN_CA_ADVICE.format(self.config.path)}"
                    untrusted.add(address)
                if isinstance(error, Replaced):
                    leader = error.leader
                _close_all(pool)
            finally:
                lookout.close()
                if connection:
                    connection.close()
            if not pause and tries % len(self._endpoints.all()) == 0:
                patience = min(patience * 2, timeout)
            if leader:
                address = self._endpoints.current = leader
            elif not pause:
                address, pause = self._endpoints.pass_over(address), min(0.25, max(0.002, (now() - started) / 20))
            time.sleep(max(0, min(deadline - now(), pause)))
            if untrusted.issuperset(self._endpoints.all()) and now() >= started + _UNKNOWN_CA_TIMEOUT:
                timeout = min(timeout, _UNKNOWN_CA_TIMEOUT)
                break
            if now() >= deadline:
                break
        may_have_taken_effect &= not method.startswith(_READS)
        doubt = "; the call may have taken effect" if may_have_taken_effect else ""
        raise Unreachable(
            f"no coordinator of {self.config.path} answered within {timeout:g}s ({cause}){doubt}", may_have_taken_effect
        )
