"""The routes of Ollama's API."""

from flask import Blueprint, Response, request
from pydantic import BaseModel

from llm_server.errors import ServerError
from llm_server.routes.description import (
    JSON,
    Connection,
    Dialect,
    Operation,
    about_a_model,
    generating,
)
from llm_server.routes.http.body import read_object, validated
from llm_server.routes.http.context import json_response, services
from llm_server.routes.http.models import listed_models, model_in_question
from llm_server.routes.ollama import replies
from llm_server.routes.ollama.fields import OllamaChatFields, OllamaGenerateFields
from llm_server.routes.ollama.handler import (
    NDJSON,
    ChatHandler,
    EmbedFields,
    EmbedHandler,
    GenerateHandler,
    OldEmbedFields,
    OldEmbedHandler,
    ollama_error,
)
from llm_server.sampling import named

blueprint = Blueprint("ollama", __name__)
blueprint.register_error_handler(ServerError, ollama_error)


class ShowFields(BaseModel):
    model: str | None = named("model", "name")


@blueprint.post("/api/chat")
def chat() -> Response:
    """Answer a chat, as Ollama does."""
    return ChatHandler().handle()


@blueprint.post("/api/generate")
def generate() -> Response:
    """Answer a prompt, or with `raw` continue it, as Ollama does."""
    return GenerateHandler().handle()


@blueprint.post("/api/embed")
def embed() -> Response:
    """A vector for each text, as Ollama gives them."""
    return EmbedHandler().handle()


@blueprint.post("/api/embeddings")
def old_embed() -> Response:
    """One text's vector, as Ollama gave it first."""
    return OldEmbedHandler().handle()


@blueprint.get("/api/tags")
def tags() -> Response:
    """The models that are up, as Ollama lists them."""
    return json_response({"models": [replies.tag(seen) for seen in listed_models()]})


@blueprint.get("/api/ps")
def loaded() -> Response:
    """Always empty: no client can load or unload a model here."""
    return json_response({"models": []})


@blueprint.post("/api/show")
def show() -> Response:
    """What a model can do, and its context size."""
    name = validated(ShowFields, read_object(request.environ, services().settings)).model or ""
    return json_response(replies.shown(model_in_question(name, must_be_known=bool(name))))


@blueprint.get("/api/version")
def version() -> Response:
    """The Ollama release whose API this is."""
    return json_response({"version": "0.12.0"})


_ONCE = {"stream": False, "options": {"num_predict": 16}}

DIALECT = Dialect(
    blueprint,
    {
        "chat": generating(
            {JSON: replies.OllamaChatLine, NDJSON: replies.OllamaChatLine},
            OllamaChatFields,
            {"messages": [{"role": "user", "content": "Hello"}], **_ONCE},
        ),
        "generate": generating(
            {JSON: replies.OllamaTextLine, NDJSON: replies.OllamaTextLine},
            OllamaGenerateFields,
            {"prompt": "Hello", **_ONCE},
        ),
        "embed": generating({JSON: replies.OllamaVectors}, EmbedFields, {"input": "Hello"}),
        "old_embed": generating({JSON: replies.OllamaVector}, OldEmbedFields, {"prompt": "Hello"}),
        "tags": about_a_model(replies.OllamaModels),
        "loaded": Operation({JSON: replies.OllamaModels}),
        "show": Operation(
            {JSON: replies.OllamaShown}, (400, 404, 408, 413, 415, 503), ShowFields, example={}
        ),
        "version": Operation({JSON: replies.OllamaVersion}),
    },
    (Connection("Ollama clients", "The host, or OLLAMA_HOST", ""),),
    replies.OllamaError,
)
