"""Cuts a stream of bytes into records, wherever the network happened to split it."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from llm_server.errors import BackendError

MAX_RECORD_BYTES = 16 << 20


def lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Non-empty lines. Split as bytes: as text, U+2028 inside a token would end a line too."""
    unfinished = bytearray()
    for chunk in chunks:
        *whole, rest = chunk.split(b"\n")
        if unfinished and whole:
            whole[0] = bytes(unfinished) + whole[0]
            unfinished.clear()
        yield from filter(None, whole)
        if rest:
            unfinished += rest
            if len(unfinished) > MAX_RECORD_BYTES:
                raise BackendError("sent a line with no end")
    if unfinished:
        yield bytes(unfinished)


def sse_events(chunks: Iterable[bytes]) -> Iterator[Any]:
    """The JSON of each `data:` line. Comments and the closing `[DONE]` say nothing new."""
    for line in lines(chunks):
        if line.startswith(b"data:"):
            try:
                yield orjson.loads(line[5:])
            except orjson.JSONDecodeError:
                if line[5:].strip() not in (b"[DONE]", b""):
                    raise BackendError("sent a broken event") from None


def json_records(chunks: Iterable[bytes]) -> Iterator[Any]:
    """JSON values, each followed by a NUL or a newline."""
    return map(parse, lines(chunk.replace(b"\0", b"\n") for chunk in chunks))


def parse(record: bytes | str) -> Any:
    try:
        return orjson.loads(record)
    except orjson.JSONDecodeError:
        raise BackendError("sent something other than JSON") from None
