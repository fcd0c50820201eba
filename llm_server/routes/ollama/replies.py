"""The shapes of Ollama's replies, for `/openapi.json`."""

from typing import NotRequired

from typing_extensions import TypedDict

from llm_server.generation import Json


class _Line(TypedDict):
    """The last also has durations, in nanoseconds."""

    model: str
    created_at: str
    done: bool
    done_reason: NotRequired[str]
    prompt_eval_count: NotRequired[int]
    eval_count: NotRequired[int]
    total_duration: NotRequired[int]
    load_duration: NotRequired[int]
    prompt_eval_duration: NotRequired[int]
    eval_duration: NotRequired[int]


class OllamaChatLine(_Line):
    message: Json


class OllamaTextLine(_Line):
    response: str
    thinking: NotRequired[str]


class OllamaVectors(TypedDict):
    model: str
    embeddings: list[list[float]]
    prompt_eval_count: int
    total_duration: int


class OllamaVector(TypedDict):
    embedding: list[float]


class OllamaModel(TypedDict):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: Json


class OllamaModels(TypedDict):
    models: list[OllamaModel]


class OllamaShown(TypedDict):
    modified_at: str
    template: str
    details: Json
    model_info: Json
    capabilities: list[str]


class OllamaVersion(TypedDict):
    version: str


class OllamaError(TypedDict):
    """For a stream it also stands as the reply's text."""

    error: str
    message: NotRequired[Json]
    response: NotRequired[str]
