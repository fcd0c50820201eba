"""A model as Ollama describes one."""

import hashlib

from llm_server.cluster.model import Model
from llm_server.features import Feature
from llm_server.routes.http.models import VisibleModel
from llm_server.routes.ollama.replies import OllamaModel, OllamaShown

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
    capabilities = [model.capabilities_of(backend) for backend in model.backends]
    has = (
        name
        for name, it in _ABILITIES.items()
        if any(it not in o.unsupported for o in capabilities)
    )
    return ["completion", *has]
