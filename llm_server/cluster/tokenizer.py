"""The engines' tokenizers, behind a cache: some clients count every message on every turn."""

import contextlib
import hashlib
import random
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from cachetools import LRUCache
from gevent.lock import Semaphore

from llm_server.cluster.backend import Backend
from llm_server.cluster.model import RESTART_SECONDS, Model
from llm_server.errors import BackendError, ServerError, Unavailable
from llm_server.generation import Generation
from llm_server.llm.base import LLMBackend
from llm_server.text.fitting import estimate_tokens
from llm_server.text.prompts import flattened, without_media
from llm_server.util.fd_limits import for_questions
from llm_server.wire.failures import NoChatTemplate, ReadTimeout, read_timeout

T = TypeVar("T")

_TIMEOUT_SECONDS = 10
_CACHE_TOKENS = 1_000_000
_ENTRY_OVERHEAD_TOKENS = 64


class Tokenizer:
    def __init__(self) -> None:
        self._descriptors = Semaphore(for_questions())
        self._cache: LRUCache[bytes, array[int]] = LRUCache(
            _CACHE_TOKENS, getsizeof=lambda tokens: len(tokens) + _ENTRY_OVERHEAD_TOKENS
        )

    def tokenize(self, model: Model, text: str, before_asking: Callable[[], None]) -> list[int]:
        """Returns the ids of `text`. An engine with no tokenizer gives about as many zeros."""
        key = hashlib.blake2b(f"{model.name}\0{text}".encode(), digest_size=16).digest()
        if key in self._cache:
            return self._cache[key].tolist()
        if not text:
            return []
        before_asking()

        def ask(engine: LLMBackend, name: str) -> "array[int] | None":
            ids = engine.tokenize(name, text)
            return None if ids is None else array("q", ids)

        with self._descriptors:
            tokens = _ask(model, ask)
        if tokens is None:
            return [0] * estimate_tokens(Generation(prompt=text))
        with contextlib.suppress(ValueError):  # larger than the whole cache
            self._cache[key] = tokens
        return tokens.tolist()

    def count_prompt(self, model: Model, generation: Generation) -> int | None:
        """Returns None if no engine can count it. A bad request is refused later, when it runs."""

        def ask(engine: LLMBackend, name: str) -> int | None:
            named = replace(generation, model=name)
            try:
                return engine.count_prompt(without_media(named))
            except NoChatTemplate:
                return engine.count_prompt(flattened(named))

        with contextlib.suppress(ServerError), self._descriptors:
            return _ask(model, ask)
        return None


def retry_stalled(backend: Backend) -> None:
    """Retries a tokenizer that hung in the background, so that no member waits for it."""
    capabilities = next(iter(backend.capabilities.values()), None)
    if backend.tokenizer_stalled and backend.engine and capabilities:
        try:
            with read_timeout(_TIMEOUT_SECONDS):
                backend.engine.tokenize(capabilities.engine_model, "Hi")
        except ReadTimeout:
            return
        except (BackendError, ServerError):
            pass  # a quick failure costs nobody anything
        backend.tokenizer_stalled = False


def _ask(model: Model, question: Callable[[LLMBackend, str], T | None]) -> T | None:
    """Returns the first answer from any of our own engines; None if none has a tokenizer."""
    anywhere = model.usable()
    if not (model := model.own).usable() and anywhere:
        return None
    backends = [backend for backend in model.usable() if not backend.tokenizer_stalled]
    error = None
    if not backends:
        error = _failed("does not answer") if model.usable() else model.unavailable()
    backends = [backend for backend in backends if not _would_load(backend, model)]
    for backend in sorted(backends, key=lambda backend: (backend.is_circuit_open, random.random())):
        assert backend.engine, "a usable backend has been probed"
        try:
            with read_timeout(_TIMEOUT_SECONDS):
                answer = question(backend.engine, model.capabilities_of(backend).engine_model)
            if answer is not None:
                return answer
        except BackendError as failure:
            if isinstance(failure, ReadTimeout):
                backend.note_stalled_tokenizer()
            error = _failed(str(failure))
    if error:
        raise error
    return None


def _would_load(backend: Backend, model: Model) -> bool:
    """An engine that reports its loaded models avoids loading one for a count by itself."""
    is_at_hand = backend.info.loaded is not None or backend.stats.current_model == model.pool
    return backend.swaps_models and not is_at_hand


def _failed(how: str) -> Unavailable:
    return Unavailable(f"The tokenizer {how}.", retry_after=RESTART_SECONDS)
