"""Callers who ask too much of a node, for a while. The others should not notice."""

import asyncio
import contextlib
import io
import itertools
import time
from collections.abc import Awaitable, Callable

import aiohttp
import orjson

from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.gateways import Gateway
from benchmarks.harness.jobs import Api

SECONDS = 6
FLOODERS = 16
MOST_REPEATS = 500  # by each caller
IDLE_CONNECTIONS = 300
UPLOADS, UPLOAD_BYTES = 12, 16 << 20
CHAT_PARTS = 100_000

_ADDRESS = "10.0.2.1"  # only ever named in a forwarding header


async def flood(node: Gateway) -> None:
    """Bad requests with large headers from one address, beside idle connections."""
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(IDLE_CONNECTIONS):
            await _connect(node, stack)
        padding = {f"X-Padding-{number}": "x" * 5000 for number in range(4)}
        await _repeat(FLOODERS, lambda: _be_refused(node, b"{", padding))


async def large_bodies(node: Gateway) -> None:
    """Uploads that never end, beside legal chats that are too long for any context."""
    parts = [{"type": "text", "text": "word " * 14}] * CHAT_PARTS
    chat = orjson.dumps({"messages": [{"role": "user", "content": parts}]})
    head = (
        f"POST {Api.CHAT.path} HTTP/1.1\r\nHost: node\r\nX-Forwarded-For: 10.0.2.2\r\n"
        f"Content-Length: {UPLOAD_BYTES + 1}\r\n\r\n"
    )
    upload = head.encode() + b" " * UPLOAD_BYTES
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(UPLOADS):
            (await _connect(node, stack)).write(upload)
        await _repeat(2, lambda: _be_refused(node, chat, {}))


async def _connect(node: Gateway, stack: contextlib.AsyncExitStack) -> asyncio.StreamWriter:
    _, writer = await asyncio.open_connection("127.0.0.1", node.port)
    stack.callback(writer.transport.abort)
    return writer


async def _repeat(callers: int, call: Callable[[], Awaitable[None]]) -> None:
    end = time.monotonic() + SECONDS

    async def caller() -> None:
        for _ in itertools.takewhile(lambda _: time.monotonic() < end, range(MOST_REPEATS)):
            await call()

    await asyncio.gather(*(caller() for _ in range(callers)))


async def _be_refused(node: Gateway, body: bytes, headers: dict[str, str]) -> None:
    url, headers = node.client.url + Api.CHAT.path, headers | {"X-Forwarded-For": _ADDRESS}
    with contextlib.suppress(aiohttp.ClientConnectionError):  # a refusal may close it
        async with node.client.http.post(url, data=io.BytesIO(body), headers=headers) as response:
            if response.status not in (400, 413, 429, 503):
                raise BenchmarkFailed(f"A bad request got status {response.status}.")
            await response.read()
