"""What a client asks for, in no API's dialect, and the pieces in which an engine answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, ClassVar, Literal

Json = dict[str, Any]
# What some engines cannot do. `choices` is several replies, or a prompt that is not one text.
Feature = Literal["tools", "images", "choices", "schema", "grammar", "beams", "echo"]
Kind = Literal["chat", "embedding", "rerank"]  # of a model

UNSTATED = "unstated"  # the finish reason of a reply that ended properly but named none
ECHO_ONLY = "echo_only"  # an option: the prompt is to be echoed, and nothing added

_SCHEMA_OPTIONS = ("response_format", "structured_outputs", "json_schema")


@dataclass(slots=True)
class Generation:
    """A checked request. It has `messages`, or a `batch`, or else a raw `prompt`."""

    kind: ClassVar[Kind] = "chat"

    prompt: str = ""
    memory: str = ""  # stands before the prompt and survives trimming
    messages: list[Json] | None = None
    batch: list[str | list[int]] | None = None  # several prompts, or token ids
    model: str = ""
    max_tokens: int = 0  # 0 until the client or the server has named a length
    n: int = 1
    stop: tuple[str, ...] = ()
    samplers: Json = field(default_factory=dict)  # under the names in sampling.py
    options: Json = field(default_factory=dict)  # OpenAI fields that pass through as they are
    context_limit: int = 0  # the client's own, if it wants less than the model's
    trim: bool = False  # whether to cut a prompt that is too long instead of refusing it
    pinned: int = 0  # characters at the start of `memory` that are the admin's, and never cut
    names_stop: bool = False  # whether the client must be told which stop string ended the reply

    @property
    def choices(self) -> int:
        return self.n * (len(self.batch) if self.batch else 1)

    @property
    def uses_beams(self) -> bool:
        return self.samplers.get("num_beams", 1) > 1 or "use_beam_search" in self.options

    def copy(self) -> "Generation":
        """At a tenth of the cost of `dataclasses.replace`."""
        return Generation(*_FIELDS_OF(self))

    def features(self) -> frozenset[Feature]:
        """What an engine must have to do all that is asked."""
        uses: dict[Feature, object] = {
            "tools": "tools" in self.options,
            "images": self.messages and any(map(_has_image, self.messages)),
            "choices": self.n > 1 or self.batch,
            "schema": not self.options.keys().isdisjoint(_SCHEMA_OPTIONS),
            "grammar": "grammar" in self.samplers,
            "beams": self.uses_beams,
            "echo": "echo" in self.options,
        }
        return frozenset([feature for feature, is_used in uses.items() if is_used])

    def texts(self) -> Iterator[str]:
        """All the text that the model will read, without images."""
        if self.messages is not None:
            yield from map(message_text, self.messages)
        elif self.batch is not None:
            yield from map(str, self.batch)
        else:
            yield self.memory + self.prompt


_FIELDS_OF = attrgetter(*(it.name for it in fields(Generation)))


def _has_image(message: Json) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] == "image_url" for part in content)


def message_text(message: Json) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "\n".join(part["text"] for part in content if part["type"] == "text")
    calls = message.get("tool_calls")
    return f"{content}{calls}" if calls else content


@dataclass(slots=True)
class Delta:
    """A piece of one choice, as an engine sent it. Only the assembler looks into `extra`."""

    text: str
    index: int = 0
    extra: Json | None = None  # tool calls and reasoning, in the shape of OpenAI's chunks
    logprobs: Json | None = None
    finish_reason: str | None = None
    usage: Json | None = None
    stop_string: str | None = None  # at which the engine says that it stopped
    chunks: int = 1  # of the engine's, if several were joined
