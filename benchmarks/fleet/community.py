"""A scene's members and agents, at work on one gateway."""

import asyncio
import random
from collections.abc import Coroutine, Iterator
from typing import Any

from benchmarks.fleet import agents, chats
from benchmarks.fleet.scenes import Scene
from benchmarks.fleet.traces import Trace
from benchmarks.harness.client import Client, Reply

_STAGGER_SECONDS = 3
_RETRY_SECONDS = 1


class Community:
    def __init__(self, client: Client, scene: Scene, seed: int, traces: list[Trace]) -> None:
        self._client, self._scene, self._seed, self._traces = client, scene, seed, traces
        self.coders = chats.users(-seed, len(scene.coders))
        self.member_replies: list[Reply] = []
        self.agent_replies: list[Reply] = []

    def activities(self) -> Iterator[Coroutine[Any, Any, None]]:
        """Each goes on until it is cancelled."""
        agent, *members = chats.users(self._seed, 1 + self._scene.members)
        yield from map(self._chat, members)
        yield from (self._work(agent, lane) for lane in range(self._scene.agent_replies))
        for coder, sessions in zip(self.coders, self._scene.coders, strict=True):
            yield from (self._code(coder, lane) for lane in range(sessions))

    def agent_tokens(self) -> int:
        """So far. Words are counted, since a gateway may join several tokens in one event."""
        return sum(len(reply.text.split()) for reply in self.agent_replies)

    async def _chat(self, user: int) -> None:
        rng = random.Random(f"{self._seed} pauses {user}")
        scene = self._scene
        await asyncio.sleep(rng.uniform(0, scene.pause if scene.coders else _STAGGER_SECONDS))
        for turn in (agents if scene.coders else chats).member_turns(scene, self._seed, user):
            self.member_replies.append(reply := Reply(turn))
            await self._client.attempt(reply)
            await asyncio.sleep(self._scene.pause * rng.uniform(0.5, 1.5))

    async def _work(self, user: int, lane: int) -> None:
        for turn in chats.agent_turns(self._seed, user, lane):
            self.agent_replies.append(reply := Reply(turn))
            if not (await self._client.attempt(reply)).is_right:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _code(self, user: int, lane: int) -> None:
        for pause, turn in agents.session_turns(self._scene, self._traces, self._seed, user, lane):
            await asyncio.sleep(pause)
            self.agent_replies.append(reply := Reply(turn))
            if not (await self._client.attempt(reply)).is_right:
                await asyncio.sleep(_RETRY_SECONDS)
