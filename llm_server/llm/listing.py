"""An engine's list of models in OpenAI's form, wherever it keeps it and however it shapes it."""

from typing import TYPE_CHECKING, Any

from llm_server.generation import Json

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")


def listed_models(transport: "Transport") -> list[Json] | None:
    """None if it has no list. Where the list is found settles the transport's `api_root`."""
    for root in (transport.api_root, transport.other_root):
        if (answer := transport.call_if_there(f"{root}/models")) is not None:
            transport.api_root = root
            return [_entry(it) for it in _entries(answer) or ()]
    return None


def context_sizes(listed: list[Json]) -> dict[str, int | None]:
    """An adapter has the context of the model that it adapts."""
    own = {
        it["id"]: next(map(int, filter(None, map(it.get, _CONTEXT_FIELDS))), None) for it in listed
    }
    return {it["id"]: own[it["id"]] or own.get(it.get("parent")) for it in listed}


def is_llama_swap(listed: list[Json]) -> bool:
    return any(model.get("owned_by") == "llama-swap" for model in listed)


def _entries(answer: Any) -> Any:
    return answer if isinstance(answer, list) else answer["data" if "data" in answer else "models"]


def _entry(entry: Any) -> Json:
    if isinstance(entry, str):
        return {"id": entry}
    return {**entry, "id": str(entry.get("id") or entry["name"])}
