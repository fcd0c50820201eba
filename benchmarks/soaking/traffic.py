"""Users and agents who mix every API on either node, and sometimes hang up."""

import asyncio
import random
import time

from benchmarks.harness.client import Reply
from benchmarks.harness.jobs import Api, Job
from benchmarks.soaking.cluster import Cluster

USERS = 32  # more than there are slots, so that some always wait
PATIENCE_SECONDS = 120
HANG_UP_SHARE = 0.15


class Traffic:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self._cluster = cluster
        self._seed = seed
        self.replies: list[Reply] = []
        self.hung: list[Reply] = []
        self.hang_ups = 0
        self.stopping = False

    async def user(self, number: int) -> None:
        dice = random.Random(f"{self._seed}/{number}")
        while not self.stopping:
            reply = Reply(_random_job(dice, number))
            self.replies.append(reply)
            hangs_up = dice.random() < HANG_UP_SHARE
            try:
                async with asyncio.timeout(dice.uniform(0, 1.5) if hangs_up else PATIENCE_SECONDS):
                    await dice.choice(self._cluster.nodes).client.attempt(reply)
            except TimeoutError:
                if hangs_up:
                    self.hang_ups += 1
                else:
                    self.hung.append(reply)
            if not reply.is_right:
                await asyncio.sleep(max(0, reply.sent_at + 0.5 - time.monotonic()))

    async def probe(self) -> list[Reply]:
        """One request on each API of each node."""
        probes = [
            await node.client.attempt(Reply(Job(api)))
            for node in self._cluster.nodes
            for api in Api
        ]
        self.replies += probes
        return probes


def _random_job(dice: random.Random, user: int) -> Job:
    if user % 4 == 0:  # An agent, whose replies reason and call a tool.
        api = dice.choice((Api.CHAT, Api.CHAT_STREAM, Api.MESSAGES_STREAM, Api.RESPONSES_STREAM))
        rounds = range(dice.randrange(2, 30))
        return Job(api, pace_ms=dice.choice((5, 20)), rounds=rounds, calls=True, user=user // 2)
    return Job(
        dice.choice(list(Api)),
        tokens=dice.choice((1, 16, 60, 150)),
        pace_ms=dice.choice((0, 5, 20)),
        prompt_chars=dice.choice((80, 2000, 32_000)),
        messages=dice.choice((1, 9)),
        stop_strings=dice.choice((0, 3, 20)),
        genkey=dice.random() < 0.5,
        user=user // 2,  # two to an address, so a count that leaks soon shows as refusals
    )
