"""A modelled GPU with vLLM's paged memory.

Replies and the prefix cache share one pool of blocks, and a shared prefix is held once. The free
block that was used least recently goes first. A reply that finds no block pushes the newest out.
"""

import asyncio
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field

BLOCK = 32
_CHUNK_SECONDS = 0.1  # of reading prompts, in one step


@dataclass(eq=False)
class Sequence:
    words: list[str]
    script: list[str]  # the reply
    salt: str = ""
    hashes: list[int] = field(default_factory=list)
    held: int = 0  # how many of its hashes it holds
    spare: int = 0  # blocks that it holds and has not filled
    read: int = 0
    made: int = 0
    cached: int | None = None
    out: asyncio.Queue[str] = field(default_factory=asyncio.Queue)

    def rehash(self) -> None:
        for at in range(len(self.hashes) * BLOCK, len(self.words) - BLOCK + 1, BLOCK):
            before = self.hashes[-1] if self.hashes else self.salt
            self.hashes.append(hash((before, *self.words[at : at + BLOCK])))


@dataclass(kw_only=True)
class PagedGpu:
    step_ms: float  # one decoding step with an empty batch
    per_seq_ms: float  # and for each sequence in it
    prefill: float  # prompt tokens a second
    kv: int  # tokens of KV memory
    seqs: int = 256

    def __post_init__(self) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.hit = self.seen = self.served = 0
        self._has_work = asyncio.Event()
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._spare = 0

    @property
    def room(self) -> int:
        return self.kv // BLOCK - len(self._users) - self._spare

    def add(self, seq: Sequence) -> None:
        self.waiting.append(seq)
        self._has_work.set()

    def leave(self, seq: Sequence) -> None:
        if seq in self.waiting:
            self.waiting.remove(seq)
        if seq in self.running:
            self.running.remove(seq)
            for key in reversed(seq.hashes[: seq.held]):  # A prompt's tail goes before its start.
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    self._idle[key] = None
            self._reserve(seq, -seq.spare)
            seq.held = 0

    async def loop(self) -> None:
        while True:
            reads = self._plan_step()
            if not self.running:
                self._has_work.clear()
                await self._has_work.wait()
                continue
            decoding = (self.step_ms + self.per_seq_ms * len(reads)) / 1000
            await asyncio.sleep(decoding + sum(reads.values()) / self.prefill)
            for seq, read in reads.items():
                if seq in self.running:
                    self._advance(seq, read)

    def _plan_step(self) -> dict[Sequence, int]:
        """Returns the tokens that each sequence reads in the next step."""
        chunk = int(self.prefill * _CHUNK_SECONDS)
        reads: dict[Sequence, int] = {}
        for seq in list(self.running):
            while not seq.spare and not self.room and seq in self.running:
                self.leave(newest := self.running[-1])
                self.waiting.appendleft(newest)
            if seq in self.running:
                self._reserve(seq, int(not seq.spare))
                reads[seq] = min(len(seq.words) - seq.read, max(chunk - sum(reads.values()), 0))
        while self.waiting and len(self.running) < self.seqs and sum(reads.values()) < chunk:
            if not self._admit(seq := self.waiting[0]):
                break
            reads[seq] = min(len(seq.words) - seq.read, chunk - sum(reads.values()))
        return reads

    def _admit(self, seq: Sequence) -> bool:
        seq.rehash()
        is_kept = [key in self._users or key in self._idle for key in seq.hashes]
        found = min([*is_kept, False].index(False), (len(seq.words) - 1) // BLOCK)
        wanted = len(seq.words) // BLOCK + 1 - found
        if wanted + sum(key not in self._users for key in seq.hashes[:found]) > self.room:
            return False
        for key in seq.hashes[:found]:
            self._hold(seq, key)
        self._reserve(seq, wanted)
        seq.read = found * BLOCK
        if seq.cached is None:
            seq.cached = seq.read
            self.hit, self.seen = self.hit + seq.read, self.seen + len(seq.words)
        self.running.append(self.waiting.popleft())
        return True

    def _advance(self, seq: Sequence, read: int) -> None:
        seq.read += read
        seq.rehash()
        while seq.held < seq.read // BLOCK:
            self._hold(seq, seq.hashes[seq.held])
            self._reserve(seq, -1)
        if seq.read == len(seq.words):
            seq.words.append(word := seq.script[seq.made])
            seq.out.put_nowait(word)
            seq.made += 1
            if seq.made == len(seq.script):
                self.served += 1
                self.leave(seq)

    def _reserve(self, seq: Sequence, blocks: int) -> None:
        seq.spare, self._spare = seq.spare + blocks, self._spare + blocks
        while len(self._idle) > self.room:
            self._idle.popitem(last=False)

    def _hold(self, seq: Sequence, key: int) -> None:
        self._users[key] += 1
        self._idle.pop(key, None)
        seq.held += 1
