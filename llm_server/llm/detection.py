"""The table of engines, and which of them is behind a URL.

Detection, the values of the `mode` setting and the sampler table in the docs all follow from it.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

from llm_server.errors import MALFORMED, BackendError, InvalidRequest
from llm_server.llm.base import LLMBackend
from llm_server.llm.koboldcpp import KoboldCppBackend
from llm_server.llm.listing import listed_models
from llm_server.llm.llamacpp import LlamaCppBackend
from llm_server.llm.ollama import OllamaBackend
from llm_server.llm.oobabooga import OobaboogaBackend
from llm_server.llm.openai import OpenAIBackend
from llm_server.llm.sglang import SGLangBackend
from llm_server.llm.tabbyapi import TabbyAPIBackend
from llm_server.llm.transformers import TransformersBackend
from llm_server.llm.vllm import VLLMBackend
from llm_server.llm.vllm_legacy import LegacyVLLMBackend
from llm_server.wire.endpoint import EngineSettings

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

BACKENDS: dict[str, type[LLMBackend]] = {
    "vllm": VLLMBackend,
    "llamacpp": LlamaCppBackend,
    "ollama": OllamaBackend,
    "sglang": SGLangBackend,
    "tabbyapi": TabbyAPIBackend,
    "koboldcpp": KoboldCppBackend,
    "transformers": TransformersBackend,
    "openai": OpenAIBackend,
    "vllm-legacy": LegacyVLLMBackend,
    "oobabooga": OobaboogaBackend,
}


def connect(settings: EngineSettings, transport: "Transport") -> LLMBackend:
    if settings.mode:
        return BACKENDS[settings.mode](settings, transport)
    listed = listed_models(transport)
    if listed is None and settings.address.endswith("/api") and _is_ollamas_api(transport):
        raise BackendError("is Ollama, so its URL must not end in /api")
    # Many call themselves "openai". The owner goes first, since engines copy each other's routes.
    owners = {str(model.get("owned_by")).lower() for model in listed or ()} - {"openai", ""}
    for mode, kind in BACKENDS.items():
        if (mode if kind.owned_by is None else kind.owned_by) in owners:
            return kind(settings, transport)
    for kind in BACKENDS.values():
        if (engine := kind(settings, transport)).recognises(listed):
            return engine
    if listed is None and not settings.model:
        raise BackendError(
            "is no kind of engine that this server knows, or has no model loaded",
            "if it speaks OpenAI's API but lists no models, set `model`",
        )
    return BACKENDS["openai"](settings, transport)


def _is_ollamas_api(transport: "Transport") -> bool:
    """Ollama's docs give a URL under which its /generate would pass for old vLLM's."""
    with suppress(BackendError, InvalidRequest, *MALFORMED):
        return "models" in transport.call("/tags")
    return False
