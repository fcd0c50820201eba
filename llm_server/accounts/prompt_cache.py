"""Finds how much of a prompt repeats one of its caller's recent prompts.

That part costs a tenth in quotas, and a caller is shown no more cached tokens than that, so an
engine's prefix cache tells nobody about another's prompts. An engine that takes a salt also keeps
callers apart itself. Redis holds only keyed hashes of the prompts' starts, with their tokens.
"""

import contextlib
import hashlib
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import orjson

from llm_server.accounts.access_cache import AccessCache
from llm_server.accounts.caller import Caller
from llm_server.generation import Generation
from llm_server.messages import media_in
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.shared_store import SharedStore

WAIVED_SHARE = 0.9  # of the repeated tokens

_MIN_TOKENS = 32  # A shorter prompt is not worth a call to Redis.
_CLOSING_TOKENS = 16  # that a chat template may add after the last message
_MIN_STEP = 32  # bytes
_MAX_BYTES_PER_TOKEN = 8
_MAX_ENDS = 24


class Repeated(NamedTuple):
    likely: int = 0
    # A caller could skew an estimate, and so test a guess at another's prompt. This is a bound.
    surely: int = 0


class PromptCache:
    def __init__(self, store: SharedStore, access: AccessCache) -> None:
        self._store = store
        self._access = access

    def salt_of(self, caller: Caller) -> str:
        """Returns a salt that nobody can guess, and that is the same on every node."""
        whose = f"{caller.client} {caller.user}".encode()
        return hashlib.blake2b(whose, key=self._access.secret, digest_size=16).hexdigest()

    def repeated(
        self, caller: Caller, generation: Generation, tokens: int, is_counted: bool
    ) -> Repeated:
        """Remembers a prompt that has been charged for, and returns its repeated tokens."""
        if tokens <= _MIN_TOKENS:
            return Repeated()
        text, ends = _serialised(generation)
        size, salt = len(text), self.salt_of(caller)
        stored = {ends[0], *_round_offsets(size), size}
        hashes = _hashes(text, stored.union(ends[-_MAX_ENDS:]), salt)
        is_text = not media_in(generation.messages or ())

        def known_at(offset: int) -> str:
            tail = size - offset
            likely = tokens - max(tail * tokens // size, tail // _MAX_BYTES_PER_TOKEN)
            surely = tokens - tail - _CLOSING_TOKENS * bool(tail)
            return (
                f"{max(likely, 0)} {max(surely, 0) if is_counted and (is_text or not tail) else 0}"
            )

        entries = {hashes[offset]: known_at(offset) for offset in stored}
        name = hashlib.blake2b(salt.encode(), digest_size=8).hexdigest()
        with contextlib.suppress(QueueUnavailable):
            if found := self._store.remember_prompt(name, [*reversed(hashes.values())], entries):
                return Repeated(*(min(int(count), tokens) for count in found.split()))
        return Repeated()


def _serialised(generation: Generation) -> tuple[bytes, list[int]]:
    """Returns bytes with which those of a longer prompt begin too, and where its messages end."""
    options = generation.options
    head = [generation.model, options.thinking, options.offered_tools, options.template_arguments]
    items = generation.messages or generation.batch
    pieces = (
        list(map(orjson.dumps, items))
        if items
        else [(generation.memory + generation.prompt).encode()]
    )
    pieces[0] = orjson.dumps(head) + pieces[0]
    return b"".join(pieces), list(accumulate(map(len, pieces)))


def _round_offsets(size: int) -> set[int]:
    """Returns the last multiples of each power of two. Two prompts that part near their ends have
    one of these in common just before that point."""
    steps = (_MIN_STEP << doublings for doublings in range((size // _MIN_STEP).bit_length()))
    return {(size // step - back) * step for step in steps for back in range(min(size // step, 4))}


def _hashes(text: bytes, offsets: Iterable[int], salt: str) -> dict[int, str]:
    """Returns the hash of the text up to each offset, shortest first, in one pass."""
    running, start, view, hashes = hashlib.sha256(salt.encode()), 0, memoryview(text), {}
    for end in sorted(offsets):
        running.update(view[start:end])
        hashes[start := end] = running.hexdigest()[:16]
    return hashes
