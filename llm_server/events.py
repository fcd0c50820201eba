"""A reply as typed parts, and the events in which a handler gets it.

Within a choice, parts come in turn: PartStart, any PartDeltas, PartEnd, with `at` counting from 0.
A tool call is held back until it is whole, so its three events come together.
The last event is Finished or Failed. Before Failed, a part may have been left open.
"""

from array import array
from dataclasses import dataclass, field
from typing import Literal

from llm_server.errors import ServerError
from llm_server.generation import Json


@dataclass(slots=True)
class Text:
    text: str = ""


@dataclass(slots=True)
class Reasoning:
    text: str = ""


@dataclass(slots=True)
class Refusal:
    text: str = ""


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # JSON, unless the model erred
    number: int = 0  # among its choice's calls
    extra: Json = field(default_factory=dict)  # what the engine wants back, such as a signature


Part = Text | Reasoning | Refusal | ToolCall
Reason = Literal["stop", "length", "tool_calls", "content_filter"]


@dataclass(slots=True)
class Choice:
    index: int
    parts: list[Part]
    reason: Reason
    stop_string: str | None = None  # the one that ended it, where that is known
    logprobs: Json | None = None

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text)])


@dataclass(slots=True)
class Usage:
    input: int
    output: int
    cached: int = 0  # of the input
    reasoning: int = 0  # of the output
    details: Json = field(default_factory=dict)  # the engine's own, to be passed on unread


@dataclass(slots=True)
class PartStart:
    at: int
    part: Part  # with no text or arguments yet
    choice: int = 0


@dataclass(slots=True)
class PartDelta:
    at: int
    part: Part  # as it started
    text: str  # more of its text, or of a call's arguments
    choice: int = 0
    logprobs: Json | None = None


@dataclass(slots=True)
class PartEnd:
    at: int
    part: Part  # whole
    choice: int = 0


@dataclass(slots=True)
class Logprobs:
    """The logprobs of tokens that brought no text, or whose text is held back for now."""

    logprobs: Json
    choice: int = 0


@dataclass(frozen=True, slots=True)
class Queued:
    position: int
    wait: float


@dataclass(frozen=True, slots=True)
class Working:
    """A keep-alive: the request is running, but has nothing new."""


@dataclass(slots=True)
class Finished:
    choices: list[Choice]
    usage: Usage
    rows: "list[array[float]]" = field(default_factory=list)  # of a batch, which has no choices


@dataclass(frozen=True, slots=True)
class Failed:
    error: ServerError


Piece = PartStart | PartDelta | PartEnd | Logprobs
KeepAlive = Queued | Working
Content = Piece | Finished | Failed
Event = Content | KeepAlive
