"""One module for each engine's wire behaviour, keyed by the `mode` that talks to it."""

from tests.support.engine.flavours.llamacpp import LlamaCpp
from tests.support.engine.flavours.oobabooga import Oobabooga
from tests.support.engine.flavours.transformers import Transformers
from tests.support.engine.flavours.vllm import Vllm
from tests.support.engine.flavours.vllm_legacy import VllmLegacy

FLAVOURS = {
    "vllm": Vllm,
    "llamacpp": LlamaCpp,
    "openai": Transformers,
    "vllm-legacy": VllmLegacy,
    "oobabooga": Oobabooga,
}
