"""Keeps an engine's prefix cache from telling one caller about another's prompts.

An engine that takes a salt keeps callers apart itself. Whatever the engine, a caller is shown no
more cached tokens than their own earlier prompts explain. For that, Redis holds keyed hashes of
each caller's recent prompts, with the tokens that the engine counted in them.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator

import orjson

from llm_server.accounts.access_cache import AccessCache
from llm_server.accounts.caller import Caller
from llm_server.generation import Generation
from llm_server.messages import media_in
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.shared_store import SharedStore

_CLOSING_TOKENS = 16  # that a chat template may add after the last message
_MIN_TAIL = 32  # bytes


class PromptCache:
    def __init__(self, store: SharedStore, access: AccessCache) -> None:
        self._store = store
        self._access = access

    def salt_of(self, caller: Caller) -> str:
        """Returns a salt that nobody can guess, and that is the same on every node."""
        whose = f"{caller.client} {caller.user}".encode()
        return hashlib.blake2b(whose, key=self._access.secret, digest_size=16).hexdigest()

    def repeated_tokens(self, generation: Generation, tokens: int) -> int:
        """Remembers a prompt, and returns how many of its tokens repeat a recent one of that
        caller."""
        if tokens <= _CLOSING_TOKENS:  # it is not worth a call to Redis
            return 0
        text, salt = _serialised(generation), generation.cache_salt
        own = _checkpoints(len(text), tokens, is_text=not media_in(generation.messages or ()))
        entries = [f"{end} {mark} {own[end]}" for end, mark in _hashes(text, own, salt)]
        with contextlib.suppress(QueueUnavailable):
            name = hashlib.blake2b(salt.encode(), digest_size=8).hexdigest()
            earlier = [entry.split() for entry in self._store.remember_prompt(name, entries)]
            marks = dict(_hashes(text, {int(end) for end, _, _ in earlier}, salt))
            return max((int(n) for end, mark, n in earlier if marks[int(end)] == mark), default=0)
        return 0


def _serialised(generation: Generation) -> bytes:
    """A prompt that continues another begins with the other's bytes."""
    options = generation.options
    head = orjson.dumps(
        [generation.model, options.thinking, options.offered_tools, options.template_arguments]
    )
    if items := generation.messages or generation.batch:
        return head + orjson.dumps(items)[:-1]
    return head + (generation.memory + generation.prompt).encode()


def _checkpoints(size: int, tokens: int, is_text: bool) -> dict[int, int]:
    """Returns a lower bound on the tokens before each of some offsets. An estimate would not do,
    since a caller could skew it and so test a guess at another's prompt."""
    checkpoints, tail = {size: tokens}, _MIN_TAIL
    while is_text and tail < min(size, tokens - _CLOSING_TOKENS):
        checkpoints[size - tail] = tokens - _CLOSING_TOKENS - tail
        tail *= 2
    return checkpoints


def _hashes(text: bytes, ends: Iterable[int], salt: str) -> Iterator[tuple[int, str]]:
    """Returns the hash of the text up to each offset, in one pass."""
    running, start = hashlib.blake2b(key=salt.encode(), digest_size=8), 0
    for end in sorted(ends):
        running.update(memoryview(text)[start:end])
        start = end
        yield end, running.hexdigest()
