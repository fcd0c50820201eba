"""What a test tells the engine to do, and for which requests."""

import itertools
import threading
from dataclasses import dataclass

from tests.support.engine.wire import CallerLeft
from tests.support.waiting import wait_until

WATCH_SECONDS = 0.02  # how soon a waiting generation notices that its caller has left


def words(count, start=0):
    """The default reply: " w0 w1 w2 ...", one token a word."""
    return "".join(f" w{number}" for number in range(start, start + count))


@dataclass(frozen=True)
class Reply:
    pieces: list | None = None  # a token each: text, or a dict that is a raw chat delta
    length: int | None = None  # where the default reply ends by itself
    finish_reason: str | None = None
    usage: tuple | None = None  # (prompt, completion) to report instead of the true counts
    script: object = None  # gives the pieces from the request's body

    def pieces_after(self, prompt):
        """The default reply goes on from wherever the prompt leaves it, even mid-word."""
        if self.pieces is not None:
            yield from self.pieces
            return
        _, first_word, rest = prompt.rpartition(" w0")
        so_far = first_word + rest if first_word else ""
        begun = so_far.count(" ")
        if not words(begun).startswith(so_far):
            so_far, begun = "", 0
        if rest_of_word := words(begun)[len(so_far) :]:
            yield rest_of_word
        numbers = itertools.count(begun) if self.length is None else range(begun, self.length)
        yield from (f" w{number}" for number in numbers)


@dataclass(frozen=True)
class Pace:
    delay: float = 0.0  # between tokens
    first_delay: float = 0.0


class Gate:
    """Holds generations once they have made `after` tokens."""

    def __init__(self, after):
        self.after = after
        self._held = []
        self._is_open = False
        self._lock = threading.Lock()

    @property
    def held(self):
        return len(self._held)

    def wait(self, count=1, timeout=10.0):
        """Wait until at least `count` generations are held."""
        wait_until(
            lambda: self.held >= count,
            timeout,
            lambda: f"{count} generations at the gate, which holds {self.held}",
        )

    def release(self):
        """Open for good."""
        with self._lock:
            self._is_open = True
            while self._held:
                self._held.pop(0).set()

    def release_one(self):
        """Let the longest-held generation go on, waiting for one if need be."""
        self.wait()
        with self._lock:
            self._held.pop(0).set()

    def pass_through(self, caller_left):
        turn = threading.Event()
        with self._lock:
            if self._is_open:
                return
            self._held.append(turn)
        while not turn.wait(WATCH_SECONDS):
            if caller_left():
                with self._lock:
                    self._held = [other for other in self._held if other is not turn]
                raise CallerLeft


@dataclass
class _Rule:
    value: object
    times: int | None
    when: str | None


class Rules:
    """Picks a value for a prompt: counted rules in turn, then by word, then the newest for all."""

    def __init__(self, default=None):
        self._default = default
        self._rules = []
        self._lock = threading.Lock()

    def add(self, value, times, when):
        with self._lock:
            self._rules.append(_Rule(value, times, when))

    def clear(self):
        with self._lock:
            self._rules.clear()

    def take(self, prompt):
        with self._lock:
            matching = [rule for rule in self._rules if rule.when is None or rule.when in prompt]
            for rule in matching:
                if rule.times:
                    rule.times -= 1
                    return rule.value
            standing = [rule for rule in matching if rule.times is None]
            best = [rule for rule in standing if rule.when] or standing
            return best[-1].value if best else self._default
