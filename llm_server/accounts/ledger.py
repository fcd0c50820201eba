"""The bytes that requests hold in this process, from their first byte to the end of their reply."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager

import gevent
from gevent.lock import Semaphore

from llm_server.accounts.counts import add_to
from llm_server.config.live import LiveConfig
from llm_server.deadlines import let_others_run
from llm_server.errors import TooManyRequests, Unavailable

LARGE = 256 << 10

_SHARE_FOR_LARGE = 7 / 8  # so that a flood of uploads leaves room for ordinary requests
_STANDSTILL_SECONDS = 1
_LONGEST_WAIT_SECONDS = 20
_LOOK_SECONDS = 0.02
_AT_ONCE = contextlib.nullcontext()


class Ledger:
    def __init__(self, config: LiveConfig) -> None:
        self.config = config
        self.total = 0  # of bytes that have come, so that a mere announcement takes none of it
        self.by_network: Counter[str] = Counter()  # of those announced too
        self.moves: Counter[str] = Counter()  # by network: how often a request's size has changed
        self.unsettled: Counter[str] = Counter()  # by network: large ones that we may yet trim
        self.parsing = Semaphore()
        self.stepping = Semaphore()


class Holding:
    """One request's part. Without a ledger it only knows its size."""

    __slots__ = ("_announced", "_is_unsettled", "_ledger", "_network", "size")

    def __init__(self, ledger: Ledger | None = None, network: str = "") -> None:
        self.size = 0
        self._announced = 0
        self._is_unsettled = False
        self._ledger = ledger
        self._network = network

    @property
    def is_large(self) -> bool:
        return self.size > LARGE

    def announce(self, size: int) -> None:
        """Make room at its address. That is waited for while the address's other requests move."""
        if not (ledger := self._ledger) or size <= self._announced:
            return
        limit = ledger.config.settings.max_address_bytes
        began = moved_at = time.monotonic()
        while (others := self._others(ledger)) and others + size > limit:
            moves = ledger.moves[self._network]
            gevent.sleep(_LOOK_SECONDS)
            now = time.monotonic()
            if ledger.unsettled[self._network] or ledger.moves[self._network] != moves:
                moved_at = now
            if now - moved_at > _STANDSTILL_SECONDS or now - began > _LONGEST_WAIT_SECONDS:
                message = f"Your address may have {int(limit)} bytes of requests here at once."
                raise TooManyRequests(message, limit=limit, retry_after=5)
        self._set(self.size, size)

    def grow_to(self, size: int) -> None:
        self.announce(size)
        self.swell_to(size)

    def swell_to(self, size: int) -> None:
        """Without waiting at its address, since the memory is taken already."""
        if (ledger := self._ledger) and size > self.size:
            limit = ledger.config.settings.max_process_bytes
            room = limit * _SHARE_FOR_LARGE if max(size, self._announced) > LARGE else limit
            if ledger.total > self.size and ledger.total - self.size + size > room:
                message = "The server holds too many large requests. Try again shortly."
                raise Unavailable(message, code="server_full", retry_after=5)
        self._set(size, max(size, self._announced))

    def settle(self, size: int) -> None:
        """What it has turned out to hold. Only later requests can be refused for that."""
        self._set(size, size)
        if self._is_unsettled and self._ledger:
            self._is_unsettled = False
            add_to(self._ledger.unsettled, self._network, -1)

    def release(self) -> None:
        self.settle(0)
        self._ledger = None

    def turn(self) -> AbstractContextManager[None]:
        """Large requests are parsed one at a time, since that takes several times their size."""
        return self._alone(self._ledger) if self._ledger and self.is_large else _AT_ONCE

    @contextlib.contextmanager
    def _alone(self, ledger: Ledger) -> Iterator[None]:
        if not self._is_unsettled:
            self._is_unsettled = True
            add_to(ledger.unsettled, self._network, 1)
        with ledger.parsing:
            self.breathe()
            yield
            self.breathe()

    def breathe(self) -> None:
        """Between two steps whose cost grows with the request. Every stream moves on between any
        two such steps, however many large requests there are."""
        if self.size > LARGE and self._ledger:
            with self._ledger.stepping:
                let_others_run()

    def _others(self, ledger: Ledger) -> int:
        return ledger.by_network.get(self._network, 0) - self._announced

    def _set(self, size: int, announced: int) -> None:
        if (ledger := self._ledger) and (size, announced) != (self.size, self._announced):
            ledger.total += size - self.size
            if add_to(ledger.by_network, self._network, announced - self._announced):
                ledger.moves[self._network] += 1
            else:
                del ledger.moves[self._network]
        self.size, self._announced = size, announced
