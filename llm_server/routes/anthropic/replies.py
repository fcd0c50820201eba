"""The shapes of Anthropic's replies, for `/openapi.json`."""

from typing import NotRequired

from typing_extensions import TypedDict

from llm_server.generation import Json


class AnthropicUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int


class AnthropicMessage(TypedDict):
    id: str
    type: str
    role: str
    model: str
    content: list[Json]
    stop_reason: str | None
    stop_sequence: str | None
    usage: AnthropicUsage


class AnthropicCount(TypedDict):
    input_tokens: int


class AnthropicProblem(TypedDict):
    type: str
    message: str
    details: NotRequired[Json]


class AnthropicError(TypedDict):
    type: str
    error: AnthropicProblem
