"""A modelled GPU behind vLLM's completions API.

It runs continuous batching: first come first served while sequences and KV memory last, prompts
read in chunks between decoding steps, and a prefix cache in whatever memory is free. A token is a
word. A reply is " w0 w1 ...", or counts on from the prompt's last word if that is such a one.
"""

import asyncio
import re
import zlib
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from aiohttp import web

from benchmarks.fleet.vllm_api import event, listen, metrics_page

CONTEXT, BLOCK = 16384, 64


@dataclass(eq=False)
class Sequence:
    blocks: list[int]
    prompt: int
    limit: int
    unread: int = 0
    cached: int = 0
    made: int = 0
    out: asyncio.Queue[int] = field(default_factory=asyncio.Queue)


@dataclass
class Gpu:
    port: int
    step_ms: float  # one decoding step with an empty batch
    per_seq_ms: float  # and for each sequence in it
    prefill: float  # prompt tokens a second
    seqs: int
    kv: int  # tokens of KV memory

    def __post_init__(self) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.cache: OrderedDict[int, None] = OrderedDict()
        self.work = asyncio.Event()
        self.hit = self.seen = self.served = 0

    @property
    def held(self) -> int:
        return sum(seq.prompt + seq.limit for seq in self.running)

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.seqs:
            seq = self.waiting[0]
            if self.running and self.held + seq.prompt + seq.limit > self.kv:
                return
            self.waiting.popleft()
            misses = (at for at, block in enumerate(seq.blocks) if block not in self.cache)
            seq.cached = BLOCK * next(misses, len(seq.blocks))
            seq.unread = seq.prompt - seq.cached
            self.hit, self.seen = self.hit + seq.cached, self.seen + seq.prompt
            self.running.append(seq)
            self.remember(seq)

    def remember(self, seq: Sequence) -> None:
        for block in reversed(seq.blocks):  # so that a prompt's tail is evicted before its start
            self.cache[block] = None
            self.cache.move_to_end(block)
        while len(self.cache) * BLOCK > self.kv:
            self.cache.popitem(last=False)

    def leave(self, seq: Sequence) -> None:
        if seq in self.running:
            self.running.remove(seq)
            self.remember(seq)
        elif seq in self.waiting:
            self.waiting.remove(seq)

    async def loop(self) -> None:
        while True:
            self.admit()
            if not self.running:
                self.work.clear()
                await self.work.wait()
                continue
            budget = chunk = int(self.prefill * 0.1)
            for seq in self.running:
                read = min(seq.unread, budget)
                seq.unread, budget = seq.unread - read, budget - read
            batch = [seq for seq in self.running if not seq.unread]
            decoding = (self.step_ms + self.per_seq_ms * len(batch)) / 1000
            await asyncio.sleep(decoding + (chunk - budget) / self.prefill)
            for seq in batch:
                seq.made += 1
                seq.out.put_nowait(seq.made)
                if seq.made == seq.limit:
                    self.served += 1
                    self.leave(seq)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        words = body["prompt"].split()
        last = re.fullmatch(r"w(\d+)", words[-1])
        first = int(last[1]) + 1 if last else 0
        seq = Sequence(_blocks(words), len(words), body["max_tokens"])
        options = body.get("stream_options") or {}
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.waiting.append(seq)
        self.work.set()
        try:
            await response.prepare(request)
            made = 0
            while made < seq.limit:
                made = await seq.out.get()
                reason = "length" if made == seq.limit else None
                choice = {"index": 0, "text": f" w{first + made - 1}", "finish_reason": reason}
                usage = (seq.prompt, made) if options.get("continuous_usage_stats") else None
                await response.write(event("text_completion", [choice], usage))
            if options.get("include_usage"):
                await response.write(event("text_completion", [], (seq.prompt, made)))
            await response.write(b"data: [DONE]\n\n")
        except ConnectionError:
            pass
        finally:
            self.leave(seq)
        return response

    async def metrics(self, _: web.Request) -> web.Response:
        return metrics_page(self, self.held / self.kv, self.kv)

    async def tokenize(self, request: web.Request) -> web.Response:
        """Different words get different ids, since a router may compare them."""
        words = (await request.json())["prompt"].encode().split()
        ids = [zlib.crc32(word) % 100_000 for word in words]
        return web.json_response({"count": len(ids), "max_model_len": CONTEXT, "tokens": ids})

    async def serve(self) -> None:
        routes = [
            web.post("/v1/completions", self.complete),
            web.post("/tokenize", self.tokenize),
            web.get("/metrics", self.metrics),
        ]
        await listen(self, CONTEXT, routes)
        await self.loop()


def _blocks(words: list[str]) -> list[int]:
    """Each key covers everything before it too, so only a common prefix can hit."""
    blocks, key = [], 0
    for at in range(0, len(words) - BLOCK + 1, BLOCK):
        blocks.append(key := hash((key, *words[at : at + BLOCK])))
    return blocks
