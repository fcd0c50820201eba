"""Server-sent events, in which most dialects stream."""

from typing import ClassVar

import orjson
from typing_extensions import TypedDict

from llm_server.events import KeepAlive, Queued
from llm_server.generation import Json

EVENT_STREAM = "text/event-stream"


class StreamEvent(TypedDict):
    data: str


class ServerSentEvents:
    """It must stand before RequestHandler among a handler's bases."""

    stream_type: ClassVar[str] = f"{EVENT_STREAM}; charset=utf-8"

    def encode_keep_alive(self, event: KeepAlive) -> bytes:
        if isinstance(event, Queued):
            return b": queued position=%d wait=%ds\n\n" % (event.position, round(event.wait))
        return b": working\n\n"


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), orjson.dumps(data))
