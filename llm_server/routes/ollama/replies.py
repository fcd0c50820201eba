"""The shapes of Ollama's replies, and a model as Ollama describes one."""

import hashlib
from typing import NotRequired

from typing_extensions import TypedDict

from llm_server.cluster.model import Model
from llm_server.features import Feature
from llm_server.generation import Json
from llm_server.routes.http.models import VisibleModel


class _Line(TypedDict):
    """The last line also has durations, in nanoseconds."""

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
    """In a stream, the error also stands as the reply's text."""

    error: str
    message: NotRequired[Json]
    response: NotRequired[str]


_NEVER = "1970-01-01T00:00:00Z"
_ARCHITECTURE = "llm-server"  # clients look up the context's length under it
_DETAILS = {
    **dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), ""),
    "family": _ARCHITECTURE,
    "families": [_ARCHITECTURE],
}
_ABILITIES: dict[str, Feature] = {"tools": "tools", "vision": "images"}


def tag(seen: VisibleModel) -> OllamaModel:
    name, model, _ = seen
    return {
        "name": name,
        "model": name,
        "modified_at": _NEVER,
        "size": 0,
        "digest": hashlib.sha256(model.name.encode()).hexdigest(),
        "details": _DETAILS,
    }


def shown(seen: VisibleModel) -> OllamaShown:
    _, model, size = seen
    context = {f"{_ARCHITECTURE}.context_length": size} if size else {}
    return {
        "modified_at": _NEVER,
        "template": "",
        "details": _DETAILS,
        "model_info": {"general.architecture": _ARCHITECTURE, **context},
        "capabilities": _capabilities(model),
    }


def _capabilities(model: Model) -> list[str]:
    if model.kind != "chat":
        return [model.kind]
    has = (name for name, feature in _ABILITIES.items() if model.able(frozenset({feature})))
    thinks = any(model.capabilities_of(backend).thinks for backend in model.backends)
    return ["completion", *has, *(["thinking"] if thinks else [])]
