"""A lender's websocket, and the calls that arrive on it for the lender's engine."""

import contextlib
from collections.abc import Iterator
from urllib.parse import SplitResult

import gevent
import orjson
from websockets.exceptions import ConnectionClosed

from llm_server.errors import MALFORMED, BackendError, InvalidRequest
from llm_server.features import Unsupported
from llm_server.generation import Generation, Json
from llm_server.lending.own_engine import OwnEngine
from llm_server.lending.protocol import MAX_REQUEST_BYTES, MAX_SLOTS, SILENCE_SECONDS, CallError
from llm_server.lending.validation import validated_task
from llm_server.llm.base import LLMBackend
from llm_server.tasks import Embedding
from llm_server.util.deadlines import wait_until, yield_to_loop
from llm_server.wire.connect import drop, open_websocket

_LINGERING_SECONDS = 1  # for which a reply that has ended or been cancelled may keep its slot
_NO_ROOM = CallError(reason="has no room")


_CONNECT_SECONDS = 10


class Link:
    def __init__(self, url: SplitResult, key: str) -> None:
        """Raises HandshakeRefused, or another BackendError if there is no answer."""
        headers = {"Authorization": f"Bearer {key}"}
        self._websocket = open_websocket(url, _CONNECT_SECONDS, 2 * MAX_REQUEST_BYTES, headers)

    def send(self, frame: Json) -> None:
        # It is sent apart from the caller, which may be cancelled: nothing can follow half a frame.
        gevent.spawn(self._send, orjson.dumps(frame)).join()

    def _send(self, frame: bytes) -> None:
        with contextlib.suppress(ConnectionClosed):  # then `frames` ends
            self._websocket.send(frame)

    def frames(self) -> Iterator[str | bytes]:
        """Yields until the server closes, falls silent or sends too much at once."""
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            while True:
                yield self._websocket.recv(SILENCE_SECONDS)
                yield_to_loop()

    def say_goodbye(self) -> None:
        """Waits for the server to close in answer, so that our last frames are not lost."""
        self._websocket.close()

    def close(self) -> None:
        drop(self._websocket)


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
            self.refuse(link, name)
        elif (link, name) not in self._open:
            self._open[link, name] = serving = gevent.spawn(self._serve, link, name, asked)
            serving.link(lambda _: self._open.pop((link, name)))

    def refuse(self, link: Link, name: str) -> None:
        _end(link, name, _NO_ROOM)

    def cancel(self, link: Link, name: str) -> None:
        if (serving := self._open.get((link, name))) is not None:
            serving.kill(block=False)

    def cancel_all(self, link: Link) -> None:
        gevent.killall([call for (its, _), call in self._open.items() if its is link])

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
            self._run(link, name, asked)
        except (BackendError, InvalidRequest) as error:
            ending = CallError.of(error)
        except MALFORMED:
            ending = CallError(reason="sent an event of the wrong shape")
        finally:
            self._running -= 1
        return _end(link, name, ending)

    def _run(self, link: Link, name: str, asked: object) -> None:
        if not (engine := self._own.engine):
            raise BackendError("has not been found yet")
        if isinstance(task := validated_task(asked, self._own.names), Generation):
            return self._generate(link, name, engine, task)
        outputs = engine.embed(task) if isinstance(task, Embedding) else engine.rerank(task)
        for row in outputs.rows:
            link.send({"call": name, "delta": {"row": row.tolist(), "tokens": outputs.tokens}})
        self.requests += 1
        return None

    def _generate(self, link: Link, name: str, engine: LLMBackend, generation: Generation) -> None:
        chunks = reported = 0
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
