"""oobabooga's websocket: `text_stream` frames, then always `stream_end`."""

from itertools import count

import orjson
from simple_websocket import Server

from llm_server.errors import ServerError
from llm_server.generation import Delta, Event, Failed, Finished, Json
from llm_server.routes.body import parse_object
from llm_server.routes.kobold.handler import KoboldHandler


class OobaHandler(KoboldHandler):
    api = "ooba-websocket"
    heartbeat = 1.0
    streaming = True

    def __init__(self, websocket: Server, frame: bytes | ServerError) -> None:
        super().__init__()
        self._websocket = websocket
        self._frame = frame
        self._numbers = count()

    def read(self) -> Json:
        if isinstance(self._frame, ServerError):
            raise self._frame
        body = parse_object(self._frame, self.settings)
        for name, value in body.items():
            if name.lower() == "x-api-key" and isinstance(value, str) and value.strip():
                self.secrets.insert(0, value.strip())
        return body

    def serve(self) -> None:
        self.submit()
        self._websocket.sock.on_close(self.abandon)
        try:
            while not self._forward(self.job.take_events()):
                pass
        finally:
            self.abandon()

    def _forward(self, events: list[Event]) -> bool:
        """Returns whether the reply has ended."""
        last = events[-1]
        text = "".join([event.text for event in events if isinstance(event, Delta)])
        if text or not isinstance(last, Finished | Failed):  # an empty one is the keep-alive
            self._send("text_stream", text=text)
        if isinstance(last, Failed):  # as text: clients ignore an error field
            self._send("text_stream", text=self.as_text(last.error))
        if ended := isinstance(last, Finished | Failed):
            self._send("stream_end", request_id=self.job.id)
        return ended

    def _send(self, event: str, **fields: str) -> None:
        frame = {"event": event, "message_num": next(self._numbers), **fields}
        self._websocket.send(orjson.dumps(frame).decode())
