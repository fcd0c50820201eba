"""What a client asks for, in no API's dialect, and the pieces in which an engine answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, ClassVar, Literal

import orjson

from llm_server.features import Feature
from llm_server.generation_options import Options
from llm_server.messages import Message, media_in, message_text

Json = dict[str, Any]
Kind = Literal["chat", "embedding", "rerank"]  # of a model

UNSTATED = "unstated"  # the finish reason of a reply that ended properly but named none
_MEDIA: dict[str, Feature] = {"image_url": "images", "video_url": "video"}  # the rest is audio


@dataclass(slots=True)
class Generation:
    """A checked request. It has `messages`, or a `batch`, or else a raw `prompt`."""

    kind: ClassVar[Kind] = "chat"

    prompt: str = ""
    memory: str = ""  # stands before the prompt and survives trimming
    messages: list[Message] | None = None
    batch: list[str | list[int]] | None = None  # several prompts, or token ids
    model: str = ""
    max_tokens: int = 0  # 0 until the client or the server has named a length
    n: int = 1
    stop: tuple[str, ...] = ()
    samplers: Json = field(default_factory=dict)  # under the names in sampling.py
    options: Options = field(default_factory=Options)
    context_limit: int = 0  # the client's own, if it wants less than the model's
    trim: bool = False  # whether to cut a prompt that is too long instead of refusing it
    pinned: int = 0  # characters at the start of `memory` that are the admin's, and never cut
    names_stop: bool = False  # whether the client must be told which stop string ended the reply
    cache_salt: str = ""  # only prompts with the same one may share an engine's prefix cache
    is_live: bool = False  # whether somebody needs each token as soon as it is made
    tool_images: frozenset[str] = frozenset()  # the URLs of the images that tools have returned
    workarounds: frozenset[str] = frozenset()  # the names of those that its engine is to apply

    @property
    def choices(self) -> int:
        return self.n * (len(self.batch) if self.batch else 1)

    @property
    def uses_beams(self) -> bool:
        return self.samplers.get("num_beams", 1) > 1 or self.options.beam_search

    @property
    def has_token_ids(self) -> bool:
        return bool(self.batch and not isinstance(self.batch[0], str))

    @property
    def is_resumable(self) -> bool:
        """No engine can take up a constrained reply, or several replies, from the middle."""
        is_constrained = self.options.output or "grammar" in self.samplers
        return not (is_constrained or self.options.echo or self.n > 1 or self.batch)

    def copy(self) -> "Generation":
        """This takes a tenth of the time of `dataclasses.replace`."""
        return Generation(*_FIELDS_OF(self))

    def features(self) -> frozenset[Feature]:
        """Returns what an engine must support to honour all that is asked."""
        found = self.options.features()
        found.update(_MEDIA.get(part["type"], "audio") for part in media_in(self.messages or ()))
        if self.n > 1 or self.batch:
            found.add("choices")
        if "grammar" in self.samplers:
            found.add("grammar")
        if self.options.echo and self.has_token_ids:
            found.add("echo")
        return frozenset(found)

    def texts(self) -> Iterator[str]:
        if self.messages is not None:
            yield from map(message_text, self.messages)
        elif self.batch is not None:
            yield from map(str, self.batch)
        else:
            yield self.memory + self.prompt


_FIELDS_OF = attrgetter(*(declared.name for declared in fields(Generation)))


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


def json_text(value: object) -> str:
    return orjson.dumps(value).decode()
