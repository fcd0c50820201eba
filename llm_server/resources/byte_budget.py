"""The bytes that requests hold in this process, from their first byte to the end of their reply."""

import contextlib
import gc
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal

import gevent
from gevent.lock import Semaphore

from llm_server.config.live import LiveConfig
from llm_server.errors import TooManyRequests, Unavailable
from llm_server.generation import Generation
from llm_server.text.openai_options import option_fields
from llm_server.util.deadlines import yield_to_loop

_LARGE = 256 << 10
_SHARE_FOR_LARGE = 7 / 8  # so that a flood of uploads leaves room for ordinary requests
_COSTLY = 1 << 20  # Other streams move on between the steps of a larger request.
_STANDSTILL_SECONDS = 1
_MAX_WAIT_SECONDS = 20
_POLL_SECONDS = 0.02
_AT_ONCE = contextlib.nullcontext()


# Of `max_process_bytes`. Callers who need a key and have shown none have room of their own.
Standing = Literal["member", "keyless", "stranger"]
_SHARES: dict[Standing, float] = {"member": 1, "keyless": 15 / 16, "stranger": 1 / 16}


def add_to(counts: Counter[str], name: str, change: int) -> int:
    """Returns the sum. A name at zero is forgotten."""
    if count := counts.pop(name, 0) + change:
        counts[name] = count
    return count


class ByteBudget:
    def __init__(self, config: LiveConfig) -> None:
        self.config = config
        # Only bytes that have come count, so that a mere announcement takes nothing.
        self.totals = {"admitted": 0, "strangers": 0}
        self.by_network: Counter[str] = Counter()  # of those announced too
        self.moves: Counter[str] = Counter()  # by network: how often a request's size has changed
        self.unsettled: Counter[str] = Counter()  # by network: large ones that we may yet trim
        self.parsing = Semaphore()
        self.stepping = Semaphore()
        self.counting_for_strangers = Semaphore()


class Reservation:
    __slots__ = ("_announced", "_budget", "_is_unsettled", "_network", "size", "standing")

    def __init__(self, budget: ByteBudget, network: str, standing: Standing) -> None:
        self.size = 0
        self.standing = standing
        self._announced = 0
        self._is_unsettled = False
        self._budget = budget
        self._network = network

    @property
    def is_large(self) -> bool:
        return self.size > min(_COSTLY, self._budget.config.settings.max_address_bytes / 4)

    @property
    def _pool(self) -> str:
        return "strangers" if self.standing == "stranger" else "admitted"

    def stand_as(self, standing: Standing) -> None:
        """A key may come only with the body."""
        self._budget.totals[self._pool] -= self.size
        self.standing = standing
        self._budget.totals[self._pool] += self.size

    def reserve(self, size: int, announced: int = 0) -> None:
        """Takes room for `size` bytes, or raises. Its address must have room for `announced`."""
        budget = self._budget
        if announced > self._announced:
            self._wait_for_address(announced)
        announced = max(size, announced, self._announced)
        if size > self.size:
            room = budget.config.settings.max_process_bytes * _SHARES[self.standing]
            room *= _SHARE_FOR_LARGE if announced > _LARGE else 1
            if (others := budget.totals[self._pool] - self.size) and others + size > room:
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
        if self.is_large:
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
            budget.totals[self._pool] += size - self.size
            if add_to(budget.by_network, self._network, announced - self._announced):
                budget.moves[self._network] += 1
            else:
                del budget.moves[self._network]
            self.size, self._announced = size, announced


_MANY = 10_000


def footprint(generation: Generation) -> int:
    parts: list[object] = [
        generation.prompt,
        generation.memory,
        generation.messages,
        generation.batch,
    ]
    parts += [option_fields(generation), generation.samplers, list(generation.stop)]
    return measure(parts)[0]


def measure(value: object, pause: Callable[[], None] = lambda: None) -> tuple[int, int]:
    """Returns the memory of parsed JSON, which can be forty times its text, and its depth."""
    size = depth = 0
    level: list[Any] = [value]
    while containers := [item for item in level if type(item) in (dict, list)]:
        size, depth = size + sum(map(sys.getsizeof, level)), depth + 1
        level = gc.get_referents(*containers)  # This lists their values far faster than a loop.
        if len(level) > _MANY:
            pause()
        names = set[str]().union(*[item for item in containers if type(item) is dict])
        size += sum(map(sys.getsizeof, names))  # The parsers share those that repeat.
    return size + sum(map(sys.getsizeof, level)), depth
