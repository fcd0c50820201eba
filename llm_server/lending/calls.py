"""Runs the server's calls on a lender's engine, no more at once than it has slots."""

import contextlib

import gevent

from llm_server.errors import MALFORMED, BackendError, InvalidRequest
from llm_server.features import Unsupported
from llm_server.lending.link import Link
from llm_server.lending.own_engine import OwnEngine
from llm_server.lending.protocol import MAX_SLOTS, CallError
from llm_server.lending.validation import validated_generation
from llm_server.util.deadlines import wait_until

_LINGERING_SECONDS = 1  # for which a reply that has ended or been cancelled may keep its slot
_NO_ROOM = CallError(reason="has no room")


class CallRunner:
    def __init__(self, own: OwnEngine) -> None:
        self.requests = self.tokens = 0  # served so far
        self._own = own
        self._open: dict[tuple[Link, str], gevent.Greenlet[..., None]] = {}
        self._running = 0

    def __len__(self) -> int:
        return len(self._open)

    def start(self, link: Link, name: str, asked: object) -> None:
        if len(self) >= 2 * self._slots:
            _end(link, name, _NO_ROOM)
        elif (link, name) not in self._open:
            self._open[link, name] = serving = gevent.spawn(self._serve, link, name, asked)
            serving.link(lambda _: self._open.pop((link, name)))

    def cancel(self, link: Link, name: str) -> None:
        if (serving := self._open.get((link, name))) is not None:
            serving.kill(block=False)

    def cancel_all(self, link: Link) -> None:
        gevent.killall([it for (its, _), it in self._open.items() if its is link])

    @property
    def _slots(self) -> int:
        return self._own.loan.slots or MAX_SLOTS

    def _serve(self, link: Link, name: str, asked: object) -> None:
        wait_until(lambda: self._running < self._slots, _LINGERING_SECONDS)
        if self._running >= self._slots:
            return _end(link, name, _NO_ROOM)
        self._running += 1
        ending = None
        try:
            self._generate(link, name, asked)
        except (BackendError, InvalidRequest) as error:
            ending = CallError.of(error)
        except MALFORMED:
            ending = CallError(reason="sent an event of the wrong shape")
        finally:
            self._running -= 1
        return _end(link, name, ending)

    def _generate(self, link: Link, name: str, asked: object) -> None:
        if not (engine := self._own.engine):
            raise BackendError("has not been found yet")
        generation, chunks, reported = validated_generation(asked, self._own.names), 0, 0
        if missing := generation.features() & engine.unsupported:
            raise Unsupported(missing)
        try:
            with contextlib.closing(engine.generate(generation)) as deltas:
                for delta in deltas:
                    link.send({"call": name, "delta": delta})
                    chunks += bool(delta.text or delta.extra)
                    reported = int((delta.usage or {}).get("completion_tokens") or reported)
        finally:
            self.requests += bool(chunks)
            self.tokens += reported or chunks


def _end(link: Link, name: str, ending: CallError | None) -> None:
    link.send({"call": name, "end": ending and ending.model_dump()})
