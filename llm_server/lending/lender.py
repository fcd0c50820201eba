"""The lender's end: keeps a tunnel open, and says what is going on.

Lenders' machines mostly run Windows, so nothing that this imports may need Linux.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, quote

import gevent
import orjson

from llm_server.errors import MALFORMED, BackendError, SetupError
from llm_server.generation import Json
from llm_server.lending.calls import CallRunner, Link
from llm_server.lending.own_engine import OwnEngine
from llm_server.lending.pausing import Schedule
from llm_server.lending.protocol import OFFER_SECONDS, ROUTE, Pause
from llm_server.util.deadlines import wait_until
from llm_server.wire.connect import HandshakeRefused

_MIN_PAUSE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 15
_LAST_CALLS_SECONDS = 1  # for those that were on their way when the server heard that we leave
_REPORT_SECONDS = 5
_MAX_TUNNELS = 4  # each reload leaves one behind, until its last reply


@dataclass(eq=False)
class _Tunnel:
    link: Link
    is_over: bool = False  # it has closed, or another is to take over
    has_been_accepted: bool = False


class Lender:
    def __init__(
        self,
        server: SplitResult,
        key: str,
        own: OwnEngine,
        schedule: Schedule,
        say: Callable[[str], None],
    ) -> None:
        self.is_leaving = False
        self._url = server._replace(path=quote(server.path.rstrip("/"), "/%") + ROUTE)
        self._key = key
        self._own = own
        self._schedule = schedule
        self._paused: Pause | None = None
        self._must_unload = False
        self._credit = ""
        self._calls = CallRunner(own)
        self._say = say
        self._said: dict[str, str] = {}
        self._tunnels: list[_Tunnel] = []
        self._goodbye: str | None = None
        self._has_connected = False

    def run(self) -> None:
        """Lends until `is_leaving` is set. Raises SetupError if the server refuses the loan."""
        self._probe()
        self._follow_schedule()
        tasks: list[Any] = [gevent.spawn(self._watch_engine), gevent.spawn(self._report)]
        try:
            pause = 0.0
            while not self.is_leaving:
                has_served = self._lend_through_one_tunnel(tasks)
                pause = 0 if has_served else min(2 * pause + 0.5, _MAX_PAUSE_SECONDS)
                wait_until(lambda: self.is_leaving, pause or _MIN_PAUSE_SECONDS)
            self._leave()
        finally:
            gevent.killall(tasks)
            if self._has_connected:
                self._say(f"{self._totals()} {self._credit}".strip())

    def _lend_through_one_tunnel(self, tasks: list[Any]) -> bool:
        if tunnel := self._connect():
            gevent.spawn(self._listen, tunnel)
            wait_until(
                lambda: tunnel.is_over or self.is_leaving or any(task.dead for task in tasks)
            )
        for task in tasks:
            if isinstance(task.value, SetupError):
                raise task.value
        if self._goodbye:
            raise SetupError(f"The server has ended the loan: {self._goodbye}")
        return bool(tunnel and tunnel.has_been_accepted)

    def _connect(self) -> _Tunnel | None:
        try:
            tunnel = _Tunnel(Link(self._url, self._key))
        except HandshakeRefused as refused:
            self._take_refusal(refused)
        except BackendError as error:
            self._tell("server", f"The server {error.in_full()}. Trying again.")
        else:
            if not self._has_connected:
                self._tell("server", "Connected. Waiting for the server to take a model.")
            self._has_connected = True
            self._tunnels.append(tunnel)
            for old in self._tunnels[:-_MAX_TUNNELS]:
                old.link.close()
            return tunnel
        return None

    def _take_refusal(self, refused: HandshakeRefused) -> None:
        """Where it has worked before, a proxy's refusal may only mean that the server is away."""
        status, own_words = refused.status or 0, None
        with contextlib.suppress(*MALFORMED):
            own_words = str(orjson.loads(refused.body)["error"]["message"])
        hint = "Is that its address" + (", and does it pass websockets?" if status == 200 else "?")
        reason = own_words or f"It answers with status {status}. {hint}"
        if status < 500 and status not in (408, 429) and (own_words or not self._has_connected):
            raise SetupError(f"The server has refused the loan: {_printable(reason)}")
        self._tell("server", f"The server is not ready: {reason} Trying again.")

    def _listen(self, tunnel: _Tunnel) -> None:
        offering = gevent.spawn(self._keep_offering, tunnel)
        try:
            with contextlib.suppress(*MALFORMED):
                for frame in tunnel.link.frames():
                    self._take(tunnel, orjson.loads(frame))
        finally:
            if not (tunnel.is_over or self.is_leaving or self._goodbye):
                self._tell("server", "The connection was lost. Reconnecting.")
            tunnel.is_over = True
            self._tunnels.remove(tunnel)
            tunnel.link.close()
            offering.kill()
            self._calls.cancel_all(tunnel.link)

    def _take(self, tunnel: _Tunnel, frame: Json) -> None:
        match frame:
            case {"call": str(call), "generation": _} if self._paused:
                self._calls.refuse(tunnel.link, call)
            case {"call": str(call), "generation": asked}:
                self._calls.start(tunnel.link, call, asked)
            case {"call": str(call), "cancel": _}:
                self._calls.cancel(tunnel.link, call)
            case {"accepted": list(names)}:
                tunnel.has_been_accepted = True
                if credit := frame.get("credit"):
                    self._credit = (
                        "Credit: {balance:,} tokens left, of {earned:,} earned.".format_map(credit)
                    )
                if names and not (self.is_leaving or tunnel.is_over or self._paused):
                    idle = f" Your GPU {frame['notice']}." if frame.get("notice") else ""
                    lent = f"Lending {', '.join(map(str, names))[:500]}."
                    self._tell("server", idle.strip() if frame.get("is_set_aside") else lent + idle)
            case {"move": _}:
                tunnel.is_over = True
            case {"goodbye": reason} if not tunnel.is_over:
                self._goodbye, tunnel.is_over = _printable(str(reason)), True

    def _keep_offering(self, tunnel: _Tunnel) -> None:
        while True:
            self._offer(tunnel)
            gevent.sleep(OFFER_SECONDS)

    def _offer(self, tunnel: _Tunnel) -> None:
        paused = {"state": "down", "paused": self._paused} if self._paused else {}
        leaving = {"state": "leaving"} if self.is_leaving else {}
        tunnel.link.send({"offer": self._own.loan.model_dump() | paused | leaving})

    def _watch_engine(self) -> SetupError:
        while True:
            gevent.sleep(OFFER_SECONDS)
            try:
                self._probe()
            except SetupError as error:
                return error
            self._follow_schedule()

    def _follow_schedule(self) -> None:
        pause, reason = self._schedule.pause() or (None, "")
        if pause:
            self._tell("pause", f"Paused, since {reason}. Lending will resume by itself.")
        if pause != self._paused:
            self._paused, self._must_unload = pause, bool(pause)
            for subject in () if pause else ("pause", "server"):
                self._said.pop(subject, None)
            for tunnel in list(self._tunnels):
                self._offer(tunnel)
        elif self._must_unload and not self._calls:  # By now no call is on its way any more.
            self._must_unload, is_free = False, self._own.unload()
            self._say(
                "The GPU's memory is free." if is_free else "The engine cannot unload its model."
            )

    def _probe(self) -> None:
        own, before = self._own, self._own.loan
        own.probe()
        if own.problem:
            self._tell("engine", f"Waiting for the engine, which {own.problem}.")
        else:
            names = (
                served if served == name else f"{served} as {name}"
                for name, served in own.names.items()
            )
            self._tell("engine", f"Found {own.loan.mode} with {', '.join(names)}.")
        for tunnel in list(self._tunnels) if own.loan != before else ():
            self._offer(tunnel)

    def _leave(self) -> None:
        if self._calls:
            self._say(f"Finishing the running replies ({len(self._calls)}). Ctrl-C stops at once.")
        for tunnel in list(self._tunnels):
            self._offer(tunnel)
        wait_until(lambda: not self._tunnels, _LAST_CALLS_SECONDS)
        wait_until(lambda: not self._calls)
        for tunnel in list(self._tunnels):
            tunnel.link.say_goodbye()
        wait_until(lambda: not self._tunnels, _LAST_CALLS_SECONDS)

    def _report(self) -> None:
        while True:
            gevent.sleep(_REPORT_SECONDS if "totals" in self._said else 1)
            if self._calls.requests:
                self._tell("totals", self._totals())
            if self._credit:
                self._tell("credit", self._credit)

    def _totals(self) -> str:
        return f"Requests served: {self._calls.requests}. Tokens written: {self._calls.tokens}."

    def _tell(self, subject: str, news: str) -> None:
        if self._said.get(subject) != news:
            self._said[subject] = news
            self._say(_printable(news))


def _printable(text: str) -> str:
    """The server's words must not steer the lender's terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:1000])
