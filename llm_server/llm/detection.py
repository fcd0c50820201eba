"""The table of engines, and which of them is behind a URL.

Detection, the values of the `mode` setting and the sampler table in the docs all follow from it.
"""

from typing import TYPE_CHECKING

from llm_server.errors import BackendError
from llm_server.generation import Json
from llm_server.llm.base import EngineSettings, LLMBackend
from llm_server.llm.llamacpp import LlamaCppBackend
from llm_server.llm.oobabooga import OobaboogaBackend
from llm_server.llm.openai import OpenAIBackend
from llm_server.llm.vllm import VLLMBackend
from llm_server.llm.vllm_legacy import LegacyVLLMBackend

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

BACKENDS: dict[str, type[LLMBackend]] = {
    "vllm": VLLMBackend,
    "llamacpp": LlamaCppBackend,
    "openai": OpenAIBackend,
    "vllm-legacy": LegacyVLLMBackend,
    "oobabooga": OobaboogaBackend,
}


def connect(settings: EngineSettings, transport: "Transport") -> LLMBackend:
    if settings.mode:
        return BACKENDS[settings.mode](settings, transport)
    listed = _listed_models(transport)
    owners = {model.get("owned_by") for model in listed or ()} - {"openai"}  # which many claim
    for mode, kind in BACKENDS.items():
        engine = kind(settings, transport)
        if mode in owners or engine.recognises(listed):
            return engine
    if listed is None:
        raise BackendError("is no kind of engine that this server knows, or has no model loaded")
    return BACKENDS["openai"](settings, transport)


def _listed_models(transport: "Transport") -> list[Json] | None:
    try:
        return list(transport.call("/v1/models")["data"])
    except BackendError as error:
        if error.status != 404:
            raise
    return None
