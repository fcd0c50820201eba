"""The shapes of OpenAI's replies, for `/openapi.json`."""

from typing import NotRequired

from typing_extensions import TypedDict

from llm_server.generation import Json


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[Json]
    completion_tokens_details: NotRequired[Json]


class _Choice(TypedDict):
    index: int
    logprobs: Json | None
    finish_reason: str


class _Reply(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage


class AssistantMessage(TypedDict):
    role: str
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    refusal: NotRequired[str]
    tool_calls: NotRequired[list[Json]]


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatReply(_Reply):
    choices: list[ChatChoice]


class CompletionChoice(_Choice):
    text: str


class CompletionReply(_Reply):
    choices: list[CompletionChoice]


class ListedModel(TypedDict):
    id: str
    object: str
    created: int
    owned_by: str
    max_model_len: int | None
    kind: str
    type: str
    display_name: str
    lifecycle: str
    max_input_tokens: int | None
    created_at: str


class ModelList(TypedDict):
    object: str
    data: list[ListedModel]
    has_more: bool
    first_id: str | None
    last_id: str | None
