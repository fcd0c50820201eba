"""The bytes that requests hold in this process, from their first byte to the end of their reply."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import gevent
from gevent.lock import Semaphore

from llm_server.config.live import LiveConfig
from llm_server.errors import TooManyRequests, Unavailable
from llm_server.generation import Generation
from llm_server.text.openai_options import option_fields
from llm_server.util.deadlines import yield_to_loop

_LARGE = 256 << 10
_SHARE_FOR_LARGE = 7 / 8  # so that a flood of uploads leaves room for ordinary requests
_STANDSTILL_SECONDS = 1
_MAX_WAIT_SECONDS = 20
_POLL_SECONDS = 0.02
_AT_ONCE = contextlib.nullcontext()


def add_to(counts: Counter[str], name: str, change: int) -> int:
    """Returns the sum. A name at zero is forgotten."""
    if count := counts.pop(name, 0) + change:
        counts[name] = count
    return count


class ByteBudget:
    def __init__(self, config: LiveConfig) -> None:
        self.config = config
        self.total = 0  # of bytes that have come, so that a mere announcement takes none of it
        self.by_network: Counter[str] = Counter()  # of those announced too
        self.moves: Counter[str] = Counter()  # by network: how often a request's size has changed
        self.unsettled: Counter[str] = Counter()  # by network: large ones that we may yet trim
        self.parsing = Semaphore()
        self.stepping = Semaphore()


class Reservation:
    __slots__ = ("_announced", "_budget", "_is_unsettled", "_network", "size")

    def __init__(self, budget: ByteBudget, network: str) -> None:
        self.size = 0
        self._announced = 0
        self._is_unsettled = False
        self._budget = budget
        self._network = network

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE

    def reserve(self, size: int, announced: int = 0) -> None:
        """Takes room for `size` bytes, or raises. Its address must have room for `announced`."""
        budget = self._budget
        if announced > self._announced:
            self._wait_for_address(announced)
        announced = max(size, announced, self._announced)
        if size > self.size:
            limit = budget.config.settings.max_process_bytes
            room = limit * _SHARE_FOR_LARGE if announced > _LARGE else limit
            if budget.total > self.size and budget.total - self.size + size > room:
                message = "The server holds too many large requests. Try again shortly."
                raise Unavailable(message, code="server_full", retry_after=5)
        self._set(size, announced)

    def resize(self, size: int) -> None:
        """Records what the request turned out to hold. Only later ones can be refused for it."""
        self._set(size, size)
        if self._is_unsettled:
            self._is_unsettled = False
            add_to(self._budget.unsettled, self._network, -1)

    def release(self) -> None:
        self.resize(0)

    def parsing(self) -> AbstractContextManager[None]:
        """Large requests are parsed one at a time, since that takes several times their size."""
        return self._parsing_alone() if self.is_large else _AT_ONCE

    @contextlib.contextmanager
    def _parsing_alone(self) -> Iterator[None]:
        if not self._is_unsettled:
            self._is_unsettled = True
            add_to(self._budget.unsettled, self._network, 1)
        with self._budget.parsing:
            self.yield_to_loop()
            yield
            self.yield_to_loop()

    def yield_to_loop(self) -> None:
        """Lets every stream move on between two costly steps of any large requests."""
        if self.size > _LARGE:
            with self._budget.stepping:
                yield_to_loop()

    def _wait_for_address(self, size: int) -> None:
        """Waits for room for as long as the address's other requests make progress."""
        budget, network = self._budget, self._network
        limit = budget.config.settings.max_address_bytes
        began = moved_at = time.monotonic()
        held = budget.by_network
        while (others := held.get(network, 0) - self._announced) and others + size > limit:
            moves = budget.moves[network]
            gevent.sleep(_POLL_SECONDS)
            now = time.monotonic()
            if budget.unsettled[network] or budget.moves[network] != moves:
                moved_at = now
            if now - moved_at > _STANDSTILL_SECONDS or now - began > _MAX_WAIT_SECONDS:
                message = f"Your address may have {int(limit)} bytes of requests here at once."
                raise TooManyRequests(message, limit=limit, retry_after=5)

    def _set(self, size: int, announced: int) -> None:
        if (size, announced) != (self.size, self._announced):
            budget = self._budget
            budget.total += size - self.size
            if add_to(budget.by_network, self._network, announced - self._announced):
                budget.moves[self._network] += 1
            else:
                del budget.moves[self._network]
            self.size, self._announced = size, announced


_MANY = 50_000


def footprint(generation: Generation) -> int:
    parts = [generation.prompt, generation.memory, generation.messages, generation.batch]
    return size_of([*parts, option_fields(generation), generation.samplers, list(generation.stop)])


def size_of(value: object, pause: Callable[[], None] = lambda: None) -> int:
    """Measures parsed JSON, which can take forty times the memory of its text."""
    size = 0
    level: list[Any] = [value]
    while level:
        objects = [item for item in level if type(item) is dict]
        arrays = [item for item in level if type(item) is list]
        names = set(chain.from_iterable(objects))  # the parsers share those that repeat
        size += sum(map(sys.getsizeof, chain(level, names)))
        level = list(chain.from_iterable(chain(arrays, map(dict.values, objects))))
        if len(level) > _MANY:
            pause()
    return size
