"""Cuts a stream of bytes into records, wherever the network happened to split it."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from llm_server.errors import BackendError

MAX_RECORD_BYTES = 16 << 20
DONE = object()
LULL = object()  # the next event has yet to arrive

_MAX_SPREAD_BYTES = 1 << 14  # of an event in several lines, which is parsed again at each


def lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the non-empty lines. They are split as bytes, since U+2028 would end one as text."""
    return filter(None, _lines_and_lulls(chunks))


def _lines_and_lulls(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """An empty line follows those that came together."""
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
        yield b""
    if unfinished:
        yield from (bytes(unfinished), b"")


def sse_stream(chunks: Iterable[bytes]) -> Iterator[Any]:
    """Yields each event's JSON, DONE and LULL. An event may take several lines, and an engine that
    was asked to stream may answer with one bare object instead."""
    unfinished = bytearray()
    is_bare = False
    rest = _lines_and_lulls(chunks)
    for line in rest:
        if not line:
            yield LULL
            continue
        if not line.startswith(b"data:"):
            line = line.removeprefix(codecs.BOM_UTF8)
            is_bare = is_bare or line.lstrip().startswith(b"{")
            if is_bare:
                _gather(unfinished, line)
            elif line.startswith(b"error:"):  # older llama.cpp, which still says [DONE] after it
                yield _as_error(line[6:])
            elif line.startswith(b"event:") and line[6:].strip() == b"error":
                told = next((later[5:] for later in rest if later.startswith(b"data:")), b"")
                yield _as_error(told)
            if is_bare or not line.startswith(b"data:"):
                continue
        if not unfinished:
            try:
                if isinstance(event := orjson.loads(line[5:]), dict | list):
                    yield event
                continue
            except orjson.JSONDecodeError:
                pass
        if (data := line[5:].strip()) == b"[DONE]" and not unfinished:
            yield DONE
        elif data and (unfinished or data.startswith((b"{", b"["))):  # The rest are keep-alives.
            _gather(unfinished, data)
            if event := _if_whole(unfinished, data):
                unfinished.clear()
                yield event
    if is_bare:
        yield from (parse(bytes(unfinished)), DONE)
    elif unfinished:
        raise BackendError("sent a broken event")


def _as_error(data: bytes) -> Any:
    try:
        said = orjson.loads(data)
    except orjson.JSONDecodeError:
        said = data.decode(errors="replace").strip()
    return {"error": said or "no reason given"}


def _gather(unfinished: bytearray, line: bytes) -> None:
    unfinished += line
    if len(unfinished) > MAX_RECORD_BYTES:
        raise BackendError("sent an event with no end")


def _if_whole(unfinished: bytearray, last_line: bytes) -> Any:
    """Going on past a broken event would leave a gap in the text."""
    is_too_long = len(unfinished) > _MAX_SPREAD_BYTES
    if is_too_long or not unfinished.startswith(b"{") or last_line == b"[DONE]":
        raise BackendError("sent a broken event")
    try:
        return orjson.loads(unfinished)
    except orjson.JSONDecodeError:
        return None


def json_records(chunks: Iterable[bytes]) -> Iterator[Any]:
    return map(parse, lines(chunk.replace(b"\0", b"\n") for chunk in chunks))


def parse(record: bytes | str) -> Any:
    try:
        return orjson.loads(record)
    except orjson.JSONDecodeError:
        raise BackendError("sent something other than JSON") from None
