"""Floods and large requests against one worker with default bounds: their CPU, their memory, and
how long they hold up a neighbour's stream. The `most_` cases try to fill the memory."""

import argparse
import asyncio
import contextlib
import functools
import itertools
import re
import resource
import sqlite3
import time
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import orjson

from benchmarks.harness.bench import Bench, run
from benchmarks.harness.client import Client, Reply
from benchmarks.harness.engine import start_engine
from benchmarks.harness.gateways import Gateway, backend, launch_lender, launch_ours
from benchmarks.harness.jobs import Api, Job
from benchmarks.harness.processes import wait_until
from benchmarks.standin.script import MODEL, Script
from llm_server.config.schema import Settings
from llm_server.database.keys import KeyChanges, issue_key
from llm_server.database.migrations import open_database
from llm_server.resources.connections import MAX_WEBSOCKETS
from llm_server.util import fd_limits

KIB, MIB = 1 << 10, 1 << 20
BLOCKED = "10.0.113.9"
LENT = "lent"
CHAT, KOBOLD = Api.CHAT.path, Api.GENERATE.path
HOLD = Script(0, hold=True).tag()
FILLER = "".join(f"X-Filler-{number}: {'x' * 690}\r\n" for number in range(90))  # 62 KiB
HANDSHAKE = (
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    "Sec-WebSocket-Extensions: permessage-deflate\r\n"
)


class Scene:
    """One fresh server, and the connections that a case has opened to it."""

    def __init__(self, bench: Bench, gateway: Gateway, key: str) -> None:
        self.gateway = gateway
        self.key = key
        self.client = Client(bench.http, gateway.port, key)
        (self.worker,) = gateway.tree.workers(gateway.port)
        self.statuses: Counter[str] = Counter()
        self.note = ""
        self._addresses = (f"10.128.{n >> 8}.{n & 255}" for n in itertools.count())
        self._writers: list[asyncio.StreamWriter] = []
        self._listeners: list[asyncio.Task[None]] = []

    def head(
        self, path: str, size: int | None, ip: str = "", key: str = "", more: str = ""
    ) -> bytes:
        """From a new address, unless one is named. With no size, the body comes in chunks."""
        framing = "Transfer-Encoding: chunked" if size is None else f"Content-Length: {size}"
        return (
            f"{'GET' if size == 0 else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\n"
            f"{framing}\r\nX-Forwarded-For: {ip or next(self._addresses)}\r\n"
            f"Authorization: Bearer {key or self.key}\r\n{more}\r\n"
        ).encode()

    async def send(self, *parts: bytes) -> None:
        """On a new connection, which stays open. Its answers are counted as they come."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.gateway.port)
        self._writers.append(writer)
        self._listeners.append(asyncio.create_task(self._listen(reader)))
        with contextlib.suppress(ConnectionError, RuntimeError):  # it was refused meanwhile
            for part in map(memoryview, parts):
                for start in range(0, len(part), 256 * KIB):
                    writer.write(part[start : start + 256 * KIB])
                    await writer.drain()
                    await asyncio.sleep(0)

    async def post(self, path: str, content: bytes, count: int = 1, **caller: str) -> None:
        await together(
            self.send(self.head(path, len(content), **caller), content) for _ in range(count)
        )

    def write_to_all(self, data: bytes) -> None:
        for writer in self._writers:
            if not writer.is_closing():
                writer.write(data)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(64 * KIB):
                self.statuses.update(re.findall(r"HTTP/1.1 (\d+)", data.decode("latin-1")))

    async def answers(self, count: int) -> None:
        async def have_come() -> bool:
            return self.statuses.total() >= count

        await wait_until(have_come, 30, 0.005)

    async def rest(self) -> None:
        """Until the worker has nothing more to do."""

        async def is_quiet() -> bool:
            before = self.cpu()
            await asyncio.sleep(1)
            return self.cpu() - before < 0.15

        await wait_until(is_quiet, 20)

    def cpu(self) -> float:
        return float(sum(self.worker.cpu_times()[:2]))

    def mib(self, name: str) -> float:
        status = Path(f"/proc/{self.worker.pid}/status").read_text()
        return int(re.findall(rf"{name}:\s*(\d+)", status)[0]) / KIB

    async def note_rows(self) -> None:
        await asyncio.sleep(2)  # for the journal to be written out
        with contextlib.closing(sqlite3.connect(self.gateway.folder / "llm-server.db")) as database:
            rows = database.execute("SELECT * FROM prompts").fetchall()
        self.note += f"{len(rows)} rows of {len(orjson.dumps(rows)) / MIB:.2f} MiB in all"

    def close(self) -> None:
        for writer in self._writers:
            writer.transport.abort()


async def together(calls: Iterable[Awaitable[object]]) -> None:
    await asyncio.gather(*calls)


@functools.cache
def many_parts() -> bytes:
    parts = [{"type": "text", "text": "a"}] * 160_000
    return orjson.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 2})


def story(text: bytes, times: int, end: str = "") -> bytes:
    opening = b'{"max_length":8,"max_context_length":16384,"prompt":"'
    return b'%b%b%b"}' % (opening, text * times, end.encode())


def chat_with(schema: object) -> bytes:
    """It waits or runs until the case ends, and nothing of it can be trimmed."""
    messages = [{"role": "user", "content": HOLD}]
    return orjson.dumps({"messages": messages, "max_tokens": 8, "json_schema": {"a": schema}})


async def wrong_key(scene: Scene) -> None:
    await scene.post(CHAT, many_parts(), 20, key="wrong")
    await scene.answers(20)


async def unfinished_uploads(scene: Scene) -> None:
    head, most = scene.head(KOBOLD, 31 * MIB, "10.0.2.1"), bytes(30 * MIB)
    await together(scene.send(head, most) for _ in range(30))
    await scene.answers(27)


async def chat_of_many_parts(scene: Scene) -> None:
    await scene.post(CHAT, many_parts())
    await scene.answers(1)


async def half_an_emoji(scene: Scene) -> None:
    await scene.post(KOBOLD, story(b"word ", 6_000_000, r"\ud83d"))
    await scene.answers(1)


async def only_half_emojis(scene: Scene) -> None:
    await scene.post(KOBOLD, story(rb"\ud83d", 5_000_000))
    await scene.answers(1)


async def one_byte_chunks(scene: Scene) -> None:
    await scene.send(scene.head(KOBOLD, None), b"1\r\n \r\n" * MIB, b"0\r\n\r\n")
    await scene.answers(1)


async def waiting_prompts(scene: Scene) -> None:
    await scene.post(KOBOLD, story(b"word ", 1_600_000, HOLD), 30, ip="10.0.2.1")
    await scene.rest()
    scene.note = f"{scene.mib('VmRSS'):.0f} MiB while they wait; "
    scene.close()
    await scene.note_rows()


async def repeated_refusals(scene: Scene) -> None:
    filler = "".join(FILLER.splitlines(keepends=True)[:29])
    request = scene.head(KOBOLD, 2, BLOCKED, more=filler) + b"{}"
    reader, writer = await asyncio.open_connection("127.0.0.1", scene.gateway.port)
    end = time.monotonic() + 4
    while time.monotonic() < end:
        writer.write(request)
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        await reader.readexactly(int(re.findall(r"Content-Length: (\d+)", head)[0]))
        scene.statuses[head.split()[1]] += 1
    writer.close()
    await scene.note_rows()


async def idle_connections(scene: Scene) -> None:
    for _ in range(1100):
        await scene.send()
    reply = await scene.client.ask(Job())
    scene.note = f"a member is served in {reply.ended_at - reply.sent_at:.2f} s"


async def many_streams(scene: Scene) -> None:
    await together(scene.client.ask(Job(Api.CHAT_STREAM, 20, pace_ms=50)) for _ in range(750))
    scene.statuses["200"] = 750
    await scene.note_rows()


async def most_uploads(scene: Scene) -> None:
    most = bytes(30 * MIB)
    await together(scene.send(scene.head(KOBOLD, 31 * MIB), most) for _ in range(60))
    await scene.rest()


async def fill_with(scene: Scene, content: bytes, count: int, at_once: int) -> None:
    for _ in range(count // at_once):
        await scene.post(CHAT, content, at_once)
    await scene.rest()


async def most_wide_text(scene: Scene) -> None:
    await fill_with(scene, chat_with("🦙" + "a" * 31 * MIB), 51, 17)


async def most_plain_text(scene: Scene) -> None:
    await fill_with(scene, chat_with("a" * 31 * MIB), 40, 4)


async def most_small_objects(scene: Scene) -> None:
    await fill_with(scene, chat_with([{"": {"": {}}}] * 15_000), 400, 20)


async def most_compressed_frames(scene: Scene) -> None:
    packer = zlib.compressobj(wbits=-15)
    packed = packer.compress(b" " * 15 * MIB) + packer.flush(zlib.Z_SYNC_FLUSH)
    frame = b"\x41\xfe" + len(packed).to_bytes(2) + bytes(4) + packed  # the first of several
    for _ in range(300):
        await scene.send(scene.head(Api.WEBSOCKET.path, 0, more=HANDSHAKE))
    await scene.answers(300)
    scene.write_to_all(frame)
    await scene.rest()


async def most_connections(scene: Scene) -> None:
    """All the websockets that are let in, each with an answer to compress, and unfinished uploads
    on the other connections. The first ones use up the room for large headers."""
    ordinary = "".join(FILLER.splitlines(keepends=True)[:5])
    frame = b"\x81\x82" + bytes(4) + b"{}"
    for opened in range(1, MAX_WEBSOCKETS + 1):
        more = HANDSHAKE + (FILLER if opened <= 500 else ordinary)
        await scene.send(scene.head(Api.WEBSOCKET.path, 0, more=more))
        if not opened % 500:
            await scene.answers(opened)
    scene.write_to_all(frame)
    for _ in range(fd_limits.for_clients() - MAX_WEBSOCKETS - 100):
        await scene.send(scene.head(KOBOLD, 100, more=ordinary), b"{")
    await scene.rest()
    scene.note = f"{scene.worker.num_fds():,} descriptors at the end"


async def most_of_both(scene: Scene) -> None:
    await most_connections(scene)
    await most_wide_text(scene)


Case = Callable[[Scene], Awaitable[None]]
CASES: tuple[Case, ...] = (
    *(wrong_key, unfinished_uploads, chat_of_many_parts, half_an_emoji, only_half_emojis),
    *(one_byte_chunks, waiting_prompts, repeated_refusals, idle_connections, many_streams),
    *(most_uploads, most_wide_text, most_plain_text, most_small_objects),
    *(most_compressed_frames, most_connections, most_of_both),
)
FILE_LIMITS: dict[Case, int] = {idle_connections: 1024, many_streams: 1024}


class Neighbour(Reply):
    longest_gap = 0.0
    _heard_at = 0.0

    def add(self, text: str | None) -> None:
        now = time.monotonic()
        self.longest_gap = max(self.longest_gap, now - (self._heard_at or now))
        self._heard_at = now


async def start(bench: Bench, case: Case, lent: bool) -> Scene:
    folder = bench.new_folder("strain")
    database = open_database(Settings(data_dir=folder))
    key = database.run(issue_key, KeyChanges(simultaneous=10_000, lent=True))[0]
    lender_key = database.run(issue_key, KeyChanges(lender=True, models=[LENT]))[0]
    database.close()
    engine = await start_engine(bench)
    cluster = [backend(engine.url, 1000 if case is many_streams else 32)]
    gateway = launch_ours(
        bench,
        cluster,
        folder=folder,
        auth_required=True,
        blocked_addresses=[BLOCKED],
    )
    if limit := FILE_LIMITS.get(case):  # while Python is still starting
        gateway.tree.members()[0].rlimit(resource.RLIMIT_NOFILE, (limit, limit))
    await gateway.tree.wait_ready(lambda: bench.is_ok(f"{gateway.client.url}/health"))
    scene = Scene(bench, gateway, key)
    await scene.client.ask(Job())
    if lent:
        lender = launch_lender(bench, gateway, engine, lender_key, LENT)
        await lender.wait_ready(lambda: bench.is_ok(f"{gateway.client.url}/{LENT}/v1/model"))
    return scene


async def report(bench: Bench, case: Case, lent: bool) -> str:
    scene = await start(bench, case, lent)
    neighbour = Neighbour(Job(Api.CHAT_STREAM, 8000, pace_ms=20, model=LENT if lent else MODEL))
    listening = asyncio.create_task(scene.client.attempt(neighbour))
    await asyncio.sleep(0.3)
    cpu, idle = scene.cpu(), scene.mib("VmRSS")
    try:
        await case(scene)
        cpu = scene.cpu() - cpu
        neighbour.add(None)  # a gap that no token has ended counts too
        if listening.done():
            scene.note += " The neighbour's stream ended early."
    finally:
        listening.cancel()
        scene.close()
    answers = ", ".join(f"{count} of {status}" for status, count in sorted(scene.statuses.items()))
    figures = (cpu * 1000, neighbour.longest_gap * 1000, idle, scene.mib("VmHWM"))
    cells = (case.__name__, *(f"{it:,.0f}" for it in figures), answers, scene.note)
    return f"| {' | '.join(cells)} |"


async def measure(names: list[str], lent: bool, bench: Bench) -> bool:
    many_parts()  # making it would show as a gap
    print(f"File limit: {resource.getrlimit(resource.RLIMIT_NOFILE)[0]:,}\n")
    print("| Case | CPU, ms | Longest gap, ms | Idle, MiB | Peak, MiB | Answers | |")
    print("|---|--:|--:|--:|--:|---|---|")
    for case in CASES:
        if not names or case.__name__.startswith(tuple(names)):
            async with bench.scope():
                print(await report(bench, case, lent), flush=True)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="how their names begin; by default all")
    parser.add_argument("--lent", action="store_true", help="the neighbour's GPU is a lent one")
    options = parser.parse_args()
    run(functools.partial(measure, options.cases, options.lent))
