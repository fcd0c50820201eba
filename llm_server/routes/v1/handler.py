"""oobabooga's websocket: `text_stream` frames, then always `stream_end`."""

import contextlib
from itertools import count

import orjson
from simple_websocket import ConnectionClosed, Server

from llm_server.errors import ServerError, Unavailable
from llm_server.events import Event, Failed, Finished, PartDelta, Text
from llm_server.generation import Json
from llm_server.routes.http.body import parse_held
from llm_server.routes.kobold.handler import KoboldHandler
from llm_server.routes.v1.websocket import text_frame
from llm_server.workers.job import as_server_error


class OobaHandler(KoboldHandler):
    api = "ooba-websocket"
    heartbeat = 1.0
    streaming = True

    def __init__(self, websocket: Server, frame: bytes | ServerError) -> None:
        super().__init__()
        self._websocket = websocket
        self._frame = frame
        self._numbers = count()

    def check_before_reading(self) -> None:
        """The key may be in the frame, so it cannot be checked yet."""
        with contextlib.suppress(Unavailable):
            self._identify()
        self._refuse_if_blocked()

    def read(self) -> Json:
        frame, self._frame = self._frame, b""
        if isinstance(frame, ServerError):
            raise frame
        self.reservation.resize(len(frame))
        body = parse_held(frame, self.reservation, self.settings)
        for name, value in body.items():
            if name.lower() == "x-api-key" and isinstance(value, str) and value.strip():
                self.secrets.insert(0, value.strip())
        return body

    def serve(self) -> None:
        self.submit()
        client = self._websocket.sock
        client.on_close(self.abandon)
        try:
            while not self._send(self.job.mailbox.take(self._offer if client.is_plain else None)):
                pass
        except (ConnectionClosed, OSError):
            raise
        except Exception as problem:
            self.job.cancel(error := as_server_error(problem, self.job))
            self._send([Failed(error)])
        finally:
            client.on_close(lambda: None)  # or an idle socket would keep its last request
            self.abandon()

    def _offer(self, events: list[Event]) -> bool:
        websocket = self._websocket
        frame = text_frame(self._message("text_stream", text=_text_of(events)))
        return bool(websocket.connected and websocket.sock.offer(frame))

    def _send(self, events: list[Event]) -> bool:
        """Returns whether the reply has ended."""
        text, last = _text_of(events), events[-1]
        ended = isinstance(last, Finished | Failed)
        if text or not ended:  # an empty one is the keep-alive
            self._tell("text_stream", text=text)
        if isinstance(last, Failed):  # as text: clients ignore an error field
            self._tell("text_stream", text=self.as_text(last.error))
        if ended:
            self._tell("stream_end", request_id=self.job.id)
        return ended

    def _tell(self, event: str, **fields: str) -> None:
        self._websocket.send(self._message(event, **fields).decode())

    def _message(self, event: str, **fields: str) -> bytes:
        return orjson.dumps({"event": event, "message_num": next(self._numbers), **fields})


def _text_of(events: list[Event]) -> str:
    deltas = [event for event in events if isinstance(event, PartDelta)]
    return "".join([delta.text for delta in deltas if isinstance(delta.part, Text)])
