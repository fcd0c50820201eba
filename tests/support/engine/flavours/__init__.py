"""One module for each engine's wire behaviour, keyed by the `mode` that talks to it."""

from tests.support.engine.flavours.hosted import Hosted
from tests.support.engine.flavours.koboldcpp import KoboldCpp
from tests.support.engine.flavours.llamacpp import LlamaCpp
from tests.support.engine.flavours.ollama import Ollama
from tests.support.engine.flavours.oobabooga import Oobabooga
from tests.support.engine.flavours.sglang import Sglang
from tests.support.engine.flavours.tabbyapi import TabbyApi
from tests.support.engine.flavours.transformers import Transformers
from tests.support.engine.flavours.vllm import Vllm
from tests.support.engine.flavours.vllm_legacy import VllmLegacy

FLAVOURS = {
    "vllm": Vllm,
    "llamacpp": LlamaCpp,
    "transformers": Transformers,
    "openai": Transformers,  # in the general mode
    "vllm-legacy": VllmLegacy,
    "oobabooga": Oobabooga,
    "ollama": Ollama,
    "sglang": Sglang,
    "tabbyapi": TabbyApi,
    "koboldcpp": KoboldCpp,
    "hosted": Hosted,  # in mode `openai`
}
