"""Finds out which kind of engine is behind a URL."""

import contextlib
from collections.abc import Mapping

from llm_server.config.schema import BackendSettings
from llm_server.errors import MALFORMED, BackendError
from llm_server.llm.base import LLMBackend
from llm_server.llm.llamacpp import LlamaCppBackend
from llm_server.llm.oobabooga import OobaboogaBackend
from llm_server.llm.openai import OpenAIBackend
from llm_server.llm.vllm import VLLMBackend
from llm_server.llm.vllm_legacy import LegacyVLLMBackend
from llm_server.wire.transport import Transport

BACKENDS: Mapping[str, type[LLMBackend]] = {
    "vllm": VLLMBackend,
    "llamacpp": LlamaCppBackend,
    "openai": OpenAIBackend,
    "vllm-legacy": LegacyVLLMBackend,
    "oobabooga": OobaboogaBackend,
}


def connect(settings: BackendSettings, transport: Transport) -> LLMBackend:
    return BACKENDS[settings.mode or _detect(settings, transport)](settings, transport)


def _detect(settings: BackendSettings, transport: Transport) -> str:
    try:
        owners = {model.get("owned_by") for model in transport.call("/v1/models")["data"]}
        return next((mode for mode in ("vllm", "llamacpp") if mode in owners), "openai")
    except BackendError as error:
        if error.status != 404:
            raise
    for mode in ("oobabooga", "vllm-legacy"):
        with contextlib.suppress(BackendError, *MALFORMED):
            BACKENDS[mode](settings, transport).probe()
            return mode
    raise BackendError("is no kind of engine that this server knows, or has no model loaded")
