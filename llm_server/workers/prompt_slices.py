"""Has an engine read a long cold prompt in slices, so that other requests get in between.

Each slice asks for one token after a longer start of the prompt, and the engine's prefix cache
keeps what it has read. Slices are not charged, logged or moderated on their own.
"""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

import gevent

from llm_server.errors import BackendError, InvalidRequest, blaming_the_engine
from llm_server.generation import Generation
from llm_server.llm.base import LLMBackend
from llm_server.text.reply import Reply
from llm_server.text.slicing import prompt_starts
from llm_server.wire.failures import ReadTimeout, read_timeout
from llm_server.workers.cancel_scope import CancelScope

_MAX_UNPROVEN = 4  # After so many slices with no sign that they are kept, the rest goes whole.
_REST_SHARE, _MAX_REST_SHARE = 0.6, 2  # of a slice's time, for each person's reply and for all
_COUNTER_SECONDS = 2


class _Slice(NamedTuple):
    tokens: int
    cached: int | None  # None if the engine did not say
    seconds: float


class PromptSlices:
    def __init__(
        self,
        on_slice: Callable[[], int],
        on_end: Callable[[bool | None], object],
        cached: int,
        size: int,
    ) -> None:
        """`cached` and `size` are tokens: those that need no reading, and those of a slice.
        `on_slice` returns how many people are being answered beside them. `on_end` is told whether
        the engine was seen to keep them, unless they were interrupted."""
        self._on_slice, self._on_end = on_slice, on_end
        self._cached, self._size = cached, size
        self.rested = 0.0  # seconds
        self._slices: list[_Slice] = []
        self._are_kept: bool | None = None

    @property
    def tokens_read(self) -> int | None:
        """The tokens that the slices did not find cached, if the engine has said."""
        told = [it.tokens - it.cached for it in self._slices if it.cached is not None]
        return sum(told) if len(told) == len(self._slices) else None

    def read(
        self,
        engine: LLMBackend,
        request: Generation,
        tokens: int,
        timeout: float,
        scope: CancelScope,
    ) -> None:
        starts = prompt_starts(request, self._cached / tokens, self._size / tokens)
        try:
            for start in () if request.batch else starts:
                with scope:
                    scope.deadline = time.monotonic() + timeout
                    self._send(engine, start)
                if self._are_kept is False:
                    break
                rest = self._rest_seconds(people=self._on_slice())
                with scope:
                    gevent.sleep(rest)
                self.rested += rest
        except InvalidRequest:
            pass  # A template may refuse a part of a chat, and still take the whole.
        except BackendError as error:
            if not error.status:  # An engine that still answers may take the whole too.
                raise
        except TimeoutError:
            raise ReadTimeout(f"sent no token for {timeout:g} s") from None
        self._on_end(self._are_kept)

    def _rest_seconds(self, people: int) -> float:
        """During a rest people's replies are written at full speed. Agents' replies earn none,
        since agents as a whole would lose more by that than they gain."""
        if len(self._slices) < 2:  # Any one slice may have waited behind another prompt.
            return 0
        share = min(_REST_SHARE * people, _MAX_REST_SHARE)
        return share * min(it.seconds for it in self._slices)

    def _send(self, engine: LLMBackend, start: Generation) -> None:
        needs_counter = len(self._slices) == 1 and self._slices[0].cached is None
        hits_before = _cache_hits(engine) if needs_counter else None
        began, reply = time.monotonic(), Reply(start)
        with blaming_the_engine(), contextlib.closing(engine.generate(start)) as deltas:
            for delta in deltas:
                reply.add(delta)
        usage = reply.usage()
        cached = usage.cached if "prompt_tokens_details" in usage.details else None
        self._slices.append(_Slice(usage.input, cached, time.monotonic() - began))
        if hits_before is not None and (hits := _cache_hits(engine)) is not None:
            cached = int(hits - hits_before)
        if self._are_kept is None and len(self._slices) > 1:
            self._are_kept = self._judge(cached)

    def _judge(self, cached: int | None) -> bool | None:
        *earlier, latest = self._slices
        if cached is not None:
            return 2 * cached >= earlier[-1].tokens
        # Without a count, time tells: a slice that is read from its start takes longer each time.
        if any(
            latest.tokens > 2.5 * it.tokens and latest.seconds < 1.5 * it.seconds for it in earlier
        ):
            return True
        has_grown = latest.tokens > 2.5 * earlier[0].tokens
        return False if has_grown and len(self._slices) >= _MAX_UNPROVEN else None


def _cache_hits(engine: LLMBackend) -> float | None:
    """Returns the prompt tokens that the engine has ever found cached, if it counts them."""
    with contextlib.suppress(BackendError, InvalidRequest), read_timeout(_COUNTER_SECONDS):
        if (load := engine.load()) and load.prompt_tokens:
            return load.cached_tokens
    return None
