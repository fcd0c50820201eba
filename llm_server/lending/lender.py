"""The lender's end: keeps a tunnel open, and runs what comes through it on the one engine.

Lenders' machines mostly run Windows, so nothing that this imports may need Linux.
"""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import gevent
import orjson
import requests
import simple_websocket
from gevent.lock import Semaphore

from llm_server.deadlines import wait_until
from llm_server.errors import MALFORMED, BackendError, InvalidRequest, SetupError
from llm_server.generation import Json
from llm_server.lending.own_engine import OwnEngine
from llm_server.lending.protocol import (
    LARGEST_REQUEST,
    MOST_SLOTS,
    OFFER_SECONDS,
    ROUTE,
    SILENCE_SECONDS,
    Ending,
)
from llm_server.lending.vetting import vetted

_CONNECT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 15
_LAST_CALLS_SECONDS = 1  # for those that were on their way when the server heard that we leave
_REPORT_SECONDS = 10
_FINAL_STATUSES = (400, 401, 403, 404, 405)
_BROKEN = (OSError, simple_websocket.ConnectionClosed, simple_websocket.ConnectionError)


class _Tunnel:
    def __init__(self, url: str, key: str) -> None:
        self.calls: dict[str, gevent.Greenlet[..., None]] = {}
        self.is_over = False  # it has closed, or another is to take over
        self.has_been_accepted = False
        self._sending = Semaphore()
        with gevent.Timeout(_CONNECT_SECONDS, TimeoutError()):
            self.websocket = simple_websocket.Client.connect(
                url.replace("http", "ws", 1),
                headers={"Authorization": f"Bearer {key}"},
                max_message_size=2 * LARGEST_REQUEST,
                receive_bytes=1 << 16,
            )
        self.websocket.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, frame: Json) -> None:
        """One that cannot be sent is followed by the tunnel's end."""
        with self._sending, contextlib.suppress(*_BROKEN):
            self.websocket.send(orjson.dumps(frame))


class Lender:
    def __init__(self, server: str, key: str, own: OwnEngine, say: Callable[[str], None]) -> None:
        self.is_leaving = False
        self._url = server.rstrip("/") + ROUTE
        self._key = key
        self._own = own
        self._say = say
        self._said: dict[str, str] = {}
        self._tunnels: list[_Tunnel] = []
        self._goodbye: str | None = None
        self._requests = self._tokens = 0

    def run(self) -> None:
        """Until `is_leaving` is set. Raises SetupError if the server will not have this loan."""
        self._knock()
        self._probe()
        duties: list[Any] = [gevent.spawn(self._watch_engine), gevent.spawn(self._report)]
        try:
            pause = 0.0
            while not self.is_leaving:
                has_served = self._lend_through_one_tunnel(duties)
                pause = 0 if has_served else min(2 * pause + 0.5, _LONGEST_PAUSE_SECONDS)
                wait_until(lambda: self.is_leaving, pause)
            self._leave()
        finally:
            gevent.killall(duties)
            self._say(self._totals())

    def _lend_through_one_tunnel(self, duties: list[Any]) -> bool:
        if not self._knock():
            return False
        try:
            tunnel = _Tunnel(self._url, self._key)
        except _BROKEN as error:
            self._tell(
                "server", f"No tunnel could be opened ({type(error).__name__}). Trying again."
            )
            return False
        self._tunnels.append(tunnel)
        gevent.spawn(self._listen, tunnel)
        wait_until(lambda: tunnel.is_over or self.is_leaving or any(it.dead for it in duties))
        for duty in duties:
            if isinstance(duty.value, SetupError):
                raise duty.value
        if self._goodbye:
            raise SetupError(f"The server has ended the loan: {self._goodbye}")
        return tunnel.has_been_accepted

    def _knock(self) -> bool:
        """A refused websocket gives no reason, so the key is tried with a plain request first."""
        headers = {"Authorization": f"Bearer {self._key}"}
        try:
            with gevent.Timeout(_CONNECT_SECONDS, TimeoutError()):
                answer = requests.get(
                    self._url, headers=headers, allow_redirects=False, stream=True
                )
                with answer:
                    content = next(answer.iter_content(4096), b"")
        except OSError as error:
            self._tell(
                "server", f"The server cannot be reached ({type(error).__name__}). Trying again."
            )
            return False
        if answer.status_code == 200:
            return True
        reason = f"It answers with status {answer.status_code}. Is that its address?"
        with contextlib.suppress(*MALFORMED):
            reason = str(orjson.loads(content)["error"]["message"])
        if answer.status_code in _FINAL_STATUSES or (answer.is_redirect and not self._requests):
            raise SetupError(f"The server has refused the loan: {_printable(reason)}")
        self._tell("server", f"The server is not ready: {reason} Trying again.")
        return False

    def _listen(self, tunnel: _Tunnel) -> None:
        offering = gevent.spawn(self._keep_offering, tunnel)
        try:
            with contextlib.suppress(*_BROKEN, *MALFORMED):
                while (frame := tunnel.websocket.receive(SILENCE_SECONDS)) is not None:
                    self._take(tunnel, orjson.loads(frame))
        finally:
            if not (tunnel.is_over or self.is_leaving or self._goodbye):
                self._tell("server", "The connection was lost. Reconnecting.")
            tunnel.is_over = True
            self._tunnels.remove(tunnel)
            gevent.killall([offering, *tunnel.calls.values()])
            with contextlib.suppress(OSError):
                tunnel.websocket.sock.shutdown(socket.SHUT_RDWR)

    def _take(self, tunnel: _Tunnel, frame: Json) -> None:
        match frame:
            case {"call": str(call), "generation": asked} if call not in tunnel.calls:
                tunnel.calls[call] = serving = gevent.spawn(self._serve, tunnel, call, asked)
                serving.link(lambda _: tunnel.calls.pop(call, None))
            case {"call": str(call), "cancel": _} if call in tunnel.calls:
                tunnel.calls[call].kill(block=False)
            case {"accepted": list(names)}:
                tunnel.has_been_accepted = True
                if names and not self.is_leaving:
                    self._tell("server", f"Lending {', '.join(map(str, names))[:1000]}.")
            case {"move": _}:
                tunnel.is_over = True
            case {"goodbye": reason} if not tunnel.is_over:
                self._goodbye, tunnel.is_over = _printable(str(reason)), True

    def _serve(self, tunnel: _Tunnel, call: str, asked: object) -> None:
        ending, chunks, reported = None, 0, 0
        try:
            engine, most = self._own.engine, self._own.loan.slots or MOST_SLOTS
            # A reply that has just ended or been cancelled may linger for a moment.
            wait_until(lambda: self._running <= most, _LAST_CALLS_SECONDS)
            if not engine or self._running > most:
                raise BackendError("has no room")
            with contextlib.closing(engine.generate(vetted(asked, self._own.names))) as deltas:
                for delta in deltas:
                    tunnel.send({"call": call, "delta": delta})
                    chunks += bool(delta.text or delta.extra)
                    reported = int((delta.usage or {}).get("completion_tokens") or reported)
        except (BackendError, InvalidRequest) as error:
            ending = Ending.of(error).model_dump()
        except MALFORMED:
            ending = Ending(reason="sent an event of the wrong shape").model_dump()
        finally:
            self._requests, self._tokens = (
                self._requests + bool(chunks),
                self._tokens + (reported or chunks),
            )
        tunnel.send({"call": call, "end": ending})

    @property
    def _running(self) -> int:
        return sum(len(tunnel.calls) for tunnel in self._tunnels)

    def _keep_offering(self, tunnel: _Tunnel) -> None:
        while True:
            self._offer(tunnel)
            gevent.sleep(OFFER_SECONDS)

    def _offer(self, tunnel: _Tunnel) -> None:
        leaving = {"state": "leaving"} if self.is_leaving else {}
        tunnel.send({"offer": self._own.loan.model_dump() | leaving})

    def _watch_engine(self) -> SetupError:
        while True:
            gevent.sleep(OFFER_SECONDS)
            try:
                self._probe()
            except SetupError as error:
                return error

    def _probe(self) -> None:
        own, before = self._own, self._own.loan
        own.probe()
        if own.problem:
            self._tell("engine", f"Waiting for the engine, which {own.problem}.")
        else:
            self._tell("engine", f"Found {own.loan.mode} with {', '.join(own.names)}.")
        for tunnel in list(self._tunnels) if own.loan != before else ():
            self._offer(tunnel)

    def _leave(self) -> None:
        self._say(f"Finishing the running replies ({self._running}). Ctrl-C again stops at once.")
        for tunnel in list(self._tunnels):
            self._offer(tunnel)
        wait_until(lambda: not self._tunnels, _LAST_CALLS_SECONDS)
        wait_until(lambda: not self._running)
        for tunnel in list(self._tunnels):
            with contextlib.suppress(*_BROKEN):
                tunnel.websocket.close()
        wait_until(lambda: not self._tunnels, _LAST_CALLS_SECONDS)

    def _report(self) -> None:
        while True:
            wait_until(lambda: self._requests > 0 and self._said.get("totals") != self._totals())
            self._tell("totals", self._totals())
            gevent.sleep(_REPORT_SECONDS)

    def _totals(self) -> str:
        return f"Requests served: {self._requests}. Tokens written: {self._tokens}."

    def _tell(self, subject: str, news: str) -> None:
        if self._said.get(subject) != news:
            self._said[subject] = news
            self._say(_printable(news))


def _printable(text: str) -> str:
    """The server's words must not steer the lender's terminal."""
    return "".join(it if it.isprintable() else " " for it in text[:1000])
