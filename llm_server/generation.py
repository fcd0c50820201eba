"""What a client asks for, in no API's dialect, and the pieces in which an engine answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, ClassVar, Literal

from llm_server.features import Feature

Json = dict[str, Any]
Kind = Literal["chat", "embedding", "rerank"]  # of a model

UNSTATED = "unstated"  # the finish reason of a reply that ended properly but named none
ECHO_ONLY = "echo_only"  # an option: the prompt is to be echoed, and nothing added

CONSTRAINT_OPTIONS = frozenset({"response_format", "json_schema", "structured_outputs"})
_MEDIA: dict[str, Feature] = {"image_url": "images", "video_url": "video"}  # the rest is audio
_CONSTRAINTS: dict[str, Feature] = {"regex": "regex", "choice": "choice"}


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
    cache_salt: str = ""  # only prompts with the same one may share an engine's prefix cache

    @property
    def choices(self) -> int:
        return self.n * (len(self.batch) if self.batch else 1)

    @property
    def uses_beams(self) -> bool:
        return self.samplers.get("num_beams", 1) > 1 or "use_beam_search" in self.options

    @property
    def has_media(self) -> bool:
        return bool(_media_in(self.messages or []))

    def copy(self) -> "Generation":
        """At a tenth of the cost of `dataclasses.replace`."""
        return Generation(*_FIELDS_OF(self))

    def features(self) -> frozenset[Feature]:
        """What an engine must support to honour all that is asked."""
        found = {_MEDIA.get(kind, "audio") for kind in _media_in(self.messages or [])}
        if self.n > 1 or self.batch:
            found.add("choices")
        if "grammar" in self.samplers:
            found.add("grammar")
        if self.options:
            found.update(self._features_of_options())
        return frozenset(found)

    def _features_of_options(self) -> Iterator[Feature]:
        options = self.options
        choice = options.get("tool_choice", "auto")
        form = options.get("response_format", {}).get("type")
        has_ids = self.batch and not isinstance(self.batch[0], str)
        is_continued = options.get("continue_final_message")
        uses: dict[Feature, object] = {
            "tools": "tools" in options and choice != "none",
            "forced_tool": choice not in ("auto", "none"),
            "schema": "json_schema" in options or form in ("json_object", "json_schema"),
            "structured_outputs": form not in (None, "json_object", "json_schema"),
            "allowed_token_ids": "allowed_token_ids" in options,
            "beams": "use_beam_search" in options,
            "logprobs": "logprobs" in options,
            "echo": "echo" in options and (has_ids or "logprobs" in options),  # else we do it
            "suffix": "suffix" in options,
            "prefill": is_continued,
            "template_options": options.get("chat_template_kwargs", {}).keys() - {"enable_thinking"}
            or (options.get("add_generation_prompt") is False and not is_continued),
            "thinking_budget": "thinking_token_budget" in options,
        }
        yield from (feature for feature, is_used in uses.items() if is_used)
        for name in options.get("structured_outputs", ()):
            yield _CONSTRAINTS.get(name, "structured_outputs")

    def texts(self) -> Iterator[str]:
        """All the text that the model will read, without images."""
        if self.messages is not None:
            yield from map(message_text, self.messages)
        elif self.batch is not None:
            yield from map(str, self.batch)
        else:
            yield self.memory + self.prompt


_FIELDS_OF = attrgetter(*(it.name for it in fields(Generation)))


def _media_in(messages: list[Json]) -> set[str]:
    """The types of the content parts that are not text."""
    contents = (it["content"] for it in messages if it.get("content").__class__ is list)
    return {part["type"] for content in contents for part in content} - {"text"}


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
