"""Finds how much of a prompt repeats one of its caller's recent prompts.

That part costs a tenth in quotas, and a caller is shown no more cached tokens than that, so an
engine's prefix cache tells nobody about another's prompts. An engine that takes a salt also keeps
callers apart itself. Counts that are remembered also spare the engine from tokenizing an agent's
every turn. Redis holds only keyed hashes of the prompts' starts, with their tokens.
"""

import contextlib
import hashlib
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import gevent
import orjson

from llm_server.accounts.access_cache import AccessCache
from llm_server.accounts.caller import Caller
from llm_server.generation import Generation
from llm_server.messages import media_in
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.shared_store import SharedStore

WAIVED_SHARE = 0.9  # of the repeated tokens

MIN_TOKENS = 32  # A shorter prompt is not worth a call to Redis.
_CLOSING_TOKENS = 16  # that a chat template may add after the last message
_MIN_STEP = 32  # bytes
_MAX_BYTES_PER_TOKEN = 8
_MAX_ENDS = 24


class Repeated(NamedTuple):
    likely: int = 0
    # A caller could skew an estimate, and so test a guess at another's prompt. This is a bound.
    surely: int = 0


class Recalled(NamedTuple):
    """The tokens of a prompt that goes on from an earlier one."""

    least: int
    likely: int
    most: int


class Fingerprint(NamedTuple):
    caller: str
    size: int  # in bytes
    hashes: dict[int, str]  # of the prompt up to each offset, shortest first
    stored: set[int]  # the offsets that are to be remembered
    is_text: bool
    messages: object  # from which it was made


class _Start(NamedTuple):
    """What is remembered of a prompt's start, which ends at `offset`."""

    likely: int
    surely: int
    offset: int
    counted: int  # the whole prompt's tokens, or 0 if no engine has counted them
    size: int


class PromptCache:
    def __init__(self, store: SharedStore, access: AccessCache) -> None:
        self._store = store
        self._access = access

    def salt_of(self, caller: Caller) -> str:
        """Returns a salt that nobody can guess, and that is the same on every node."""
        whose = f"{caller.client} {caller.user}".encode()
        return hashlib.blake2b(whose, key=self._access.secret, digest_size=16).hexdigest()

    def fingerprint(self, caller: Caller, generation: Generation) -> Fingerprint:
        text, ends = _serialised(generation)
        size, salt = len(text), self.salt_of(caller)
        stored = {ends[0], *_round_offsets(size), size}
        hashes = _hashes(text, stored.union(ends[-_MAX_ENDS:]), salt)
        name = hashlib.blake2b(salt.encode(), digest_size=8).hexdigest()
        is_text = not media_in(generation.messages or ())
        return Fingerprint(name, size, hashes, stored, is_text, generation.messages)

    def recall(self, prompt: Fingerprint) -> Recalled | None:
        """Returns what an engine's count of an earlier prompt says about this one."""
        # Not in the caller's greenlet, which may be interrupted in the middle of a word with Redis.
        found = gevent.spawn(self._exchange, prompt, {}).get() if prompt.is_text else None
        if not (found and found.counted):
            return None
        new_bytes = prompt.size - found.offset
        likely = found.likely + new_bytes * found.counted // found.size
        return Recalled(found.surely, likely, found.counted + new_bytes + _CLOSING_TOKENS)

    def repeated(self, prompt: Fingerprint, tokens: int, is_counted: bool) -> Repeated:
        """Remembers a prompt that has been charged for, and returns its repeated tokens."""
        size = prompt.size

        def known_at(offset: int) -> str:
            tail = size - offset
            # With padding or media, the bytes say nothing of where the tokens stand.
            is_padded = size > _MAX_BYTES_PER_TOKEN * tokens
            likely = tokens - (tail if is_padded else tail * tokens // size)
            is_sure = is_counted and (prompt.is_text or not tail)
            surely = is_sure * (tokens - tail - _CLOSING_TOKENS * bool(tail))
            return f"{max(likely, 0)} {max(surely, 0)} {offset} {tokens * is_counted} {size}"

        found = self._exchange(prompt, {prompt.hashes[at]: known_at(at) for at in prompt.stored})
        return (
            Repeated(min(found.likely, tokens), min(found.surely, tokens)) if found else Repeated()
        )

    def _exchange(self, prompt: Fingerprint, entries: dict[str, str]) -> _Start | None:
        with contextlib.suppress(QueueUnavailable):
            wanted = [*reversed(prompt.hashes.values())]
            if found := self._store.remember_prompt(prompt.caller, wanted, entries):
                return _Start(*map(int, found.split()))
        return None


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
