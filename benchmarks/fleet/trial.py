"""One gateway before fresh GPUs, under one scene's load."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass

from benchmarks.fleet.agents import asking
from benchmarks.fleet.chats import Turn, users
from benchmarks.fleet.community import Community
from benchmarks.fleet.figures import Figures, Window, has_failed, is_wrong, mean, percentile, ratio
from benchmarks.fleet.gpus import Gpus, start_gpus
from benchmarks.fleet.lateness import watch_lateness
from benchmarks.fleet.lineup import PEERS, Lineup
from benchmarks.fleet.scenes import Scene
from benchmarks.fleet.traces import Trace
from benchmarks.harness.bench import Bench
from benchmarks.harness.gateways import Gateway
from benchmarks.harness.load import Crowd
from benchmarks.harness.processes import wait_until

OVERTIME_SECONDS = 30


@dataclass(frozen=True)
class Trial:
    scene: Scene
    gpus: Gpus
    gateway: Gateway

    async def run(
        self, seed: int, warm_up: float | None, seconds: float | None, traces: list[Trace]
    ) -> Figures:
        seconds = seconds or self.scene.seconds
        community = Community(self.gateway.client, self.scene, seed, traces)
        members = community.member_replies
        load_lateness: list[tuple[float, float]] = []

        async def window_is_served() -> bool:
            return all(reply.ended_at for reply in members if reply.sent_at < window.end)

        async with Crowd() as crowd:
            crowd.add([watch_lateness(lambda at, late: load_lateness.append((at, late)))])
            crowd.add(community.activities())
            await asyncio.sleep(self.scene.warm_up if warm_up is None else warm_up)
            before = await self.gpus.counters()
            start, tokens_before = time.monotonic(), community.agent_tokens()
            await asyncio.sleep(seconds)
            window, tokens_after = Window(start, time.monotonic()), community.agent_tokens()
            after = await self.gpus.counters()
            # The load stays on, or the last requests would find an emptying fleet.
            await wait_until(window_is_served, OVERTIME_SECONDS)
            crowd.raise_any_failure()

        replies = members + community.agent_replies
        timed = [reply for reply in members if not has_failed(reply) and reply.sent_at < window.end]
        times = window.waits((reply.sent_at, reply.ended_at) for reply in timed)
        firsts = window.waits((r.sent_at, r.first_text_at or r.ended_at) for r in timed)
        agents = community.agent_replies
        turns = Counter(r.job.user for r in agents if r.is_right and window.has(r.ended_at))
        by_gpu = [late - early for early, late in zip(before, after, strict=True)]
        total = sum(by_gpu, Counter[str]())
        return Figures(
            mean=mean(times),
            p95=percentile(times, 95),
            first_token_p95=percentile(firsts, 95),
            finished=sum(r.is_right and window.has(r.ended_at) for r in timed),
            cut_off=sum(not reply.answered for reply in timed),
            cache_hit_rates=[ratio(gpu["hit"], gpu["seen"]) for gpu in by_gpu],
            cache_hit_rate=ratio(total["hit"], total["seen"]),
            shares=[ratio(gpu["served"], total["served"]) for gpu in by_gpu],
            agent_tokens=tokens_after - tokens_before,
            agent_turns=turns.total() / seconds,
            least_served=min((turns[coder] / seconds for coder in community.coders), default=0),
            longest_wait=max(
                ((r.first_text_at or r.ended_at) - r.sent_at for r in agents), default=0
            ),
            errors=[reply.describe() for reply in replies if has_failed(reply)],
            wrong=[reply.describe() for reply in replies if is_wrong(reply)],
            gpus_late=window.lateness(self.gpus.lateness()),
            load_late=window.lateness(load_lateness),
        )


async def set_up(bench: Bench, lineup: Lineup, name: str, scene: Scene, seed: int) -> Trial:
    gpus = await start_gpus(bench, scene.gpus)
    gateway = lineup.launch(bench, name, scene, gpus.urls)
    await gateway.first_answer(asking([], "Hello", 0, 2) if scene.coders else Turn(tokens=2))
    if name not in PEERS:  # Without a key, an address may have only three requests in progress.
        await gateway.add_keys([users(seed, 1)[0], *users(-seed, len(scene.coders))])
    return Trial(scene, gpus, gateway)
