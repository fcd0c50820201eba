"""The engines' tokenizers, behind a cache: some clients count every message on every turn."""

import contextlib
import hashlib
import random
from array import array
from collections.abc import Callable
from typing import TypeVar

from cachetools import LRUCache

from llm_server.cluster.backend import answered_within
from llm_server.cluster.model import RECHECK_SECONDS, Model
from llm_server.errors import BackendError, ServerError, Unavailable
from llm_server.generation import Generation
from llm_server.llm.base import LLMBackend
from llm_server.text.fitting import estimate_tokens
from llm_server.text.prompts import flattened, without_media
from llm_server.wire.failures import NoChatTemplate

T = TypeVar("T")

_PATIENCE_SECONDS = 10
_CACHE_TOKENS = 1_000_000
_ENTRY_OVERHEAD_TOKENS = 64


class Tokenizer:
    def __init__(self) -> None:
        self._cache: LRUCache[bytes, array[int]] = LRUCache(
            _CACHE_TOKENS, getsizeof=lambda tokens: len(tokens) + _ENTRY_OVERHEAD_TOKENS
        )

    def tokenize(self, model: Model, text: str, before_asking: Callable[[], None]) -> list[int]:
        """The ids of `text`. An engine with no tokenizer gives zeros, about as many."""
        key = hashlib.blake2b(f"{model.name}\0{text}".encode(), digest_size=16).digest()
        if key in self._cache:
            return self._cache[key].tolist()
        if not text:
            return []
        before_asking()

        def ask(engine: LLMBackend) -> "array[int] | None":
            ids = engine.tokenize(model.name, text)
            return None if ids is None else array("q", ids)

        if (tokens := _ask(model, ask)) is None:
            return [0] * estimate_tokens(Generation(prompt=text))
        with contextlib.suppress(ValueError):  # larger than the whole cache
            self._cache[key] = tokens
        return tokens.tolist()

    def count_prompt(self, model: Model, generation: Generation) -> int | None:
        """None if no engine can say. Whatever is wrong with the request, generating will tell."""

        def ask(engine: LLMBackend) -> int | None:
            try:
                return engine.count_prompt(without_media(generation))
            except NoChatTemplate:
                return engine.count_prompt(flattened(generation))

        with contextlib.suppress(ServerError):
            return _ask(model, ask)
        return None


def _ask(model: Model, question: Callable[[LLMBackend], T | None]) -> T | None:
    """The first answer from any of the model's engines; None if none has a tokenizer."""
    engines = [backend.engine for backend in model.usable() if backend.engine]
    error = None if engines else model.unavailable()
    for engine in random.sample(engines, len(engines)):
        try:
            with answered_within(_PATIENCE_SECONDS):
                if (answer := question(engine)) is not None:
                    return answer
        except BackendError as failure:
            error = Unavailable(f"The tokenizer {failure}.", retry_after=RECHECK_SECONDS)
    if error:
        raise error
    return None
