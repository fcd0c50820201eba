"""The request fields that every dialect has. Unknown fields are ignored, and never passed on."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, WithJsonSchema

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.generation import Generation
from llm_server.sampling import FAIL_FAST, INT32, Samplers, Whole, named
from llm_server.text.chats import Chat

Stops = Annotated[
    list[str | None],
    FAIL_FAST,
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "null"]}}),
]
TokenIds = Annotated[list[Annotated[int, Field(strict=True, ge=0, le=INT32)]], FAIL_FAST]
Prompts = str | Annotated[list[str], FAIL_FAST] | TokenIds | Annotated[list[TokenIds], FAIL_FAST]


class GenerationFields(Samplers):
    model: str = Field("", max_length=512)  # it may be repeated in every chunk
    max_tokens: Whole | None = named(
        "max_tokens",
        "max_completion_tokens",
        "max_new_tokens",
        "max_length",
        "n_predict",
        "num_predict",
    )
    stop: Stops | None = None
    stop_sequence: Stops | None = None
    stopping_strings: Stops | None = None

    def generation(self, settings: Settings) -> Generation:
        given = (self.stop, self.stop_sequence, self.stopping_strings)
        stop = tuple(dict.fromkeys(text for texts in given if texts for text in texts if text))
        listed = (stop, self.banned_strings or (), self.dry_sequence_breakers or ())
        fields = ("stop", "banned_strings", "dry_sequence_breakers")
        for field, texts in zip(fields, listed, strict=True):
            if texts:
                at_most(settings.max_stop_strings, len(texts), f"{field} strings", field)
                longest = max(map(len, texts))
                at_most(settings.max_stop_length, longest, f"characters in a {field} string", field)
        samplers = self.chosen()
        if "num_beams" in samplers:
            samplers["num_beams"] = min(samplers["num_beams"], settings.max_choices)
        # A negative length is how llama.cpp's clients say "no limit".
        length = 0 if self.max_tokens is None or self.max_tokens < 0 else max(self.max_tokens, 1)
        max_tokens = min(length, settings.max_new_tokens)
        return Generation(model=self.model, max_tokens=max_tokens, stop=stop, samplers=samplers)


def each_of(prompts: Prompts) -> list[Any]:
    is_one = not prompts or isinstance(prompts, str) or isinstance(prompts[0], int)
    return [prompts] if is_one else list(prompts)


def fill(generation: Generation, chat: Chat, field: str, may_continue: bool = True) -> None:
    chat.put_into(generation, may_continue)
    if not generation.messages:
        raise InvalidRequest(f"The field {field} holds nothing to answer.", field=field)


def needed(item: Mapping[str, object], name: str) -> str:
    if not isinstance(value := item.get(name), str):
        kind = f" of type {str(item['type'])[:64]}" if "type" in item else ""
        raise InvalidRequest(f"An item{kind} needs the field {name}.", field=name)
    return value


def refuse(fields: BaseModel, *names: str) -> None:
    """Refuses fields that would change the answer, and that no engine is given."""
    if name := next((name for name in names if getattr(fields, name)), None):
        message = f"This server does not support the field {name}. Leave it out."
        raise InvalidRequest(message, code="unsupported_parameter", field=name)


def at_most(limit: int, count: int, what: str, field: str) -> None:
    if count > limit:
        raise InvalidRequest(f"Too many {what}: {count}, and the limit is {limit}.", field=field)
