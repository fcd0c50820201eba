"""The engine's routes, on a bare protocol: a web framework would cost more than nginx does."""

import asyncio
import re
from typing import cast

import orjson

from benchmarks.standin.framing import json_response
from benchmarks.standin.generation import Generation, count_tokens, prompt_of
from benchmarks.standin.records import Recorder
from benchmarks.standin.script import MODEL

CONTEXT_TOKENS = 262_144
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_MODEL_CARD = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": CONTEXT_TOKENS}
_FIXED_REPLIES = {
    b"/health": json_response(None),
    b"/version": json_response({"version": "0.32.0"}),
    b"/v1/models": json_response({"object": "list", "data": [_MODEL_CARD]}),
}


class Connection(asyncio.Protocol):
    def __init__(self, recorder: Recorder, held: list[Generation]) -> None:
        self._recorder, self._held = recorder, held
        self._buffer = bytearray()
        self._generation: Generation | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._generation:
            self._generation.cancel()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        head_end = self._buffer.find(b"\r\n\r\n")
        if head_end < 0:
            return
        length = _CONTENT_LENGTH.search(self._buffer, 0, head_end)
        body_start = head_end + 4
        body_end = body_start + (int(length[1]) if length else 0)
        if len(self._buffer) < body_end:
            return
        request, self._buffer = self._buffer, self._buffer[body_end:]
        path = bytes(request[:head_end].split(b" ", 2)[1])
        try:
            is_last = b"\r\nconnection: close" in request[:head_end].lower()
            self._route(path, request[body_start:body_end], is_last)
        except (ValueError, KeyError, TypeError) as error:
            problem = {"error": {"message": repr(error), "type": "Bad Request", "code": 400}}
            self._transport.write(json_response(problem, b"400 Bad Request"))

    def _route(self, path: bytes, body: bytearray, is_last: bool) -> None:
        if path in (b"/v1/completions", b"/v1/chat/completions"):
            fields = orjson.loads(body)
            self._generation = Generation(
                fields, self._transport, self._recorder, self._held, is_last
            )
            self._generation.start()
        elif path == b"/tokenize":
            count = count_tokens(prompt_of(orjson.loads(body)))
            tokens = {"count": count, "max_model_len": CONTEXT_TOKENS, "tokens": [1] * count}
            self._transport.write(json_response(tokens))
        elif path == b"/release":
            self._release()
            self._transport.write(json_response(None))
        elif path in _FIXED_REPLIES:
            self._transport.write(_FIXED_REPLIES[path])
        else:
            self._transport.write(json_response({"detail": "Not Found"}, b"404 Not Found"))

    def _release(self) -> None:
        # Out of step, as tokens that all came at once would spare a gateway most of its wake-ups.
        for place, generation in enumerate(self._held):
            generation.resume(place / len(self._held))
        self._held.clear()


async def serve(port: int, recorder: Recorder) -> None:
    held: list[Generation] = []
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(recorder, held), "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()
