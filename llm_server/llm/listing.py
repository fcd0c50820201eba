"""An engine's list of models, and whether each of them chats, embeds or ranks."""

import re
from typing import TYPE_CHECKING, Any

from llm_server.errors import MALFORMED, BackendError, InvalidRequest
from llm_server.generation import Json, Kind
from llm_server.wire.failures import ConnectError, RemoteDisconnected

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")


def listed_models(transport: "Transport") -> list[Json] | None:
    """Returns None if it has no list. Where the list is found settles the transport's
    `api_root`."""
    for root in (transport.api_root, transport.other_root):
        if (answer := transport.call_if_there(f"{root}/models")) is not None:
            transport.api_root = root
            return [_entry(entry) for entry in _entries(answer) or ()]
    return None


def context_sizes(listed: list[Json]) -> dict[str, int | None]:
    """An adapter has the context of the model that it adapts."""
    own = {
        model["id"]: next(map(int, filter(None, map(model.get, _CONTEXT_FIELDS))), None)
        for model in listed
    }
    return {model["id"]: own[model["id"]] or own.get(model.get("parent")) for model in listed}


def is_llama_swap(listed: list[Json]) -> bool:
    return any(model.get("owned_by") == "llama-swap" for model in listed)


def _entries(answer: Any) -> Any:
    return answer if isinstance(answer, list) else answer["data" if "data" in answer else "models"]


def _entry(entry: Any) -> Json:
    if isinstance(entry, str):
        return {"id": entry}
    return {**entry, "id": str(entry.get("id") or entry["name"])}


def kind_by_name(model: str) -> Kind:
    if "rerank" in model.lower():
        return "rerank"
    return "embedding" if re.search("embed(?!ded)", model, re.IGNORECASE) else "chat"


def may_pass(error: Exception) -> bool:
    """Tells whether the same question could get an answer later."""
    is_busy = isinstance(error, BackendError) and error.status in (408, 429, 502, 503, 504)
    return is_busy or isinstance(error, RemoteDisconnected | ConnectError)


def kind_by_trial(transport: "Transport", model: str, if_both: Kind) -> Kind | None:
    """Asks for one word's vector and score. None if the engine gives neither.

    Raises if either is left open: half an answer would make an embedding model of a reranker.
    """

    def answers(route: str, body: Json, field: str) -> bool:
        try:
            return bool(transport.call(transport.api_root + route, {"model": model, **body})[field])
        except (BackendError, InvalidRequest, *MALFORMED) as error:
            if may_pass(error):
                raise
        return False

    embeds = answers("/embeddings", {"input": "a"}, "data")
    ranks = answers("/rerank", {"query": "a", "documents": ["a"]}, "results")
    return if_both if embeds and ranks else "embedding" if embeds else "rerank" if ranks else None
