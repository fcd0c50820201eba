"""Shapes of load. Every reply is checked."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any

from benchmarks.harness.client import Client, Reply
from benchmarks.harness.engine import Engine
from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.jobs import Job
from benchmarks.harness.processes import wait_until


class Crowd:
    """Requests in flight. Leaving the block disconnects those that remain."""

    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[Any]] = []

    async def __aenter__(self) -> "Crowd":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.disconnect()

    def add(self, requests: Iterable[Coroutine[Any, Any, object]]) -> None:
        self._tasks.extend(map(asyncio.create_task, requests))

    async def until(self, condition: Callable[[], bool], what: str, seconds: float = 180) -> None:
        async def met() -> bool:
            self.raise_any_failure()
            return condition()

        if not await wait_until(met, seconds):
            raise BenchmarkFailed(f"Waited {seconds} s for {what}.")

    def raise_any_failure(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks)

    async def disconnect(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def another(job: Job) -> Job:
    """The same request under a new id, hence with a different reply."""
    return dataclasses.replace(job)


async def closed_loop(client: Client, like: Job, at_once: int, seconds: float) -> list[Reply]:
    """`at_once` users each ask again as soon as they are answered, at least once."""
    replies: list[Reply] = []
    deadline = time.monotonic() + seconds

    async def user() -> None:
        while True:
            replies.append(await client.ask(another(like)))
            if time.monotonic() >= deadline:
                return

    async with Crowd() as crowd:
        crowd.add(user() for _ in range(at_once))
        await crowd.finish()
    return replies


async def open_streams(crowd: Crowd, client: Client, replies: list[Reply]) -> None:
    """Returns once each has its first text."""
    crowd.add(map(client.require, replies))
    await crowd.until(lambda: all(reply.pieces for reply in replies), "the streams to open")


@contextlib.asynccontextmanager
async def held_streams(
    client: Client, engine: Engine, like: Job, count: int
) -> AsyncIterator[None]:
    """Inside, all streams are open and paused after their first tokens. Leaving runs them out."""
    replies = [Reply(dataclasses.replace(like, hold=True)) for _ in range(count)]
    async with Crowd() as crowd:
        for start in range(0, count, 100):  # in waves, or a short listen backlog would overflow
            await open_streams(crowd, client, replies[start : start + 100])
        await asyncio.sleep(0.2 + like.pace_ms / 100)  # for the last ones to reach their pause
        yield
        await engine.release_held_streams()
        await crowd.finish()
