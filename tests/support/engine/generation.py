"""One generation: makes the tokens that the script asks for, whatever the wire format."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.support.engine.script import WATCH_SECONDS
from tests.support.engine.wire import CallerLeft


@dataclass
class Job:
    """A request, as its flavour understood it."""

    prompts: list  # one a choice; a chat's is templated
    prompt_tokens: int
    max_tokens: int
    stream: bool
    stops: list = field(default_factory=list)
    keeps_stop_text: bool = False
    check: Callable | None = None  # before each token, gives a fault that is due now, or None


@dataclass
class Step:
    index: int
    text: str
    delta: dict | None = None  # scripted, to be sent as it is
    is_token: bool = True  # False for an end that comes by itself
    finish_reason: str | None = None
    stop_string: str | None = None


class FaultIsDue(Exception):
    pass


class Generation:
    """Also the record that tests read. `outcome` is finished, cancelled or failed."""

    def __init__(self, request, connection, job, reply, pace, gate, fault):
        self.request = request
        self.connection = connection
        self.job = job
        self.fault = fault
        self.prompt = job.prompts[0]
        self.body = request.body
        self.tokens = 0
        self.outcome = None
        self.ended_at = None
        self.stop_requested = False
        self._reply, self._pace, self._gate = reply, pace, gate
        self._texts = [[] for _ in job.prompts]
        self._tokens_of = [0] * len(job.prompts)

    def __repr__(self):
        return f"<Generation {self.prompt[-40:]!r}: {self.tokens} tokens, {self.outcome}>"

    @property
    def text(self):
        """What the first choice has given out so far."""
        return "".join(self._texts[0])

    def usage(self, choice=None):
        made = self.tokens if choice is None else self._tokens_of[choice]
        prompt, completion = self._reply.usage or (self.job.prompt_tokens, made)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }

    def end(self, outcome):
        if self.outcome is None:
            self.ended_at = time.monotonic()
            self.outcome = outcome

    def pause(self, seconds):
        deadline = time.monotonic() + seconds
        while not self.connection.caller_left():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return
            time.sleep(min(remaining, WATCH_SECONDS))
        raise CallerLeft

    def steps(self):
        """The choices' steps, interleaved. Each choice's last one has a finish reason."""
        choices = {index: self._choice(index) for index in range(len(self.job.prompts))}
        made = 0
        while choices:
            self._before_token(made)
            for index, choice in list(choices.items()):
                step = next(choice)
                self.tokens += step.is_token
                self._tokens_of[index] += step.is_token
                self._texts[index].append(step.text)
                if step.finish_reason:
                    del choices[index]
                if not choices:
                    # Before the caller can know, or its next request would seem to overlap.
                    self.end("finished")
                yield step
            made += 1

    def _before_token(self, made):
        if self._gate and self._gate.after == made:
            self._gate.pass_through(self.connection.caller_left)
        self.pause(self._pace.delay if made else self._pace.first_delay)
        if self.fault and self.fault.after == made:
            raise FaultIsDue
        if self.job.check and (fault := self.job.check(self)):
            self.fault = fault
            raise FaultIsDue

    def _choice(self, index):
        stops = StopStrings(self.job.stops, self.job.keeps_stop_text)
        natural_end = "stop"
        reply = self._reply
        pieces = (
            reply.script(self.body) if reply.script else reply.pieces_after(self.job.prompts[index])
        )
        for made, piece in enumerate(pieces, 1):
            if self.stop_requested:
                break
            if isinstance(piece, dict):
                step = Step(index, piece.get("content") or "", delta=piece)
                natural_end = "tool_calls" if piece.get("tool_calls") else natural_end
            else:
                step = Step(index, stops.feed(piece), stop_string=stops.found)
            if stops.found is not None:
                step.finish_reason = "stop"
            elif made >= self.job.max_tokens:
                step.text += stops.held
                step.finish_reason = "length"
            yield step
        reason = self._reply.finish_reason or natural_end
        yield Step(index, stops.held, is_token=False, finish_reason=reason)


class StopStrings:
    """Holds text back while it might be the start of a stop string."""

    def __init__(self, stops, keep_text):
        self.found = None
        self._pending = ""
        self._stops = stops
        self._keep_text = keep_text

    @property
    def held(self):
        return "" if self._keep_text else self._pending

    def feed(self, piece):
        text = self._pending + piece
        hits = [(text.index(stop), stop) for stop in self._stops if stop in text]
        if hits:
            cut, self.found = min(hits)
        else:
            starts = (at for at in range(len(text)) if self._begins_a_stop(text[at:]))
            cut = next(starts, len(text)) if self._stops else len(text)
        self._pending = text[cut:]
        return piece if self._keep_text else text[:cut]

    def _begins_a_stop(self, text):
        return any(stop.startswith(text) for stop in self._stops)
