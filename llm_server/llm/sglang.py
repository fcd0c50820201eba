"""SGLang's OpenAI-compatible server."""

import math
from dataclasses import replace

from llm_server.generation import Json, Kind
from llm_server.llm.base import EngineInfo, Load
from llm_server.llm.listing import kind_by_name
from llm_server.llm.openai import OpenAIBackend
from llm_server.llm.vllm import VLLMLikeBackend
from llm_server.sampling import Rule, Rules, usual

RULES: Rules = {
    **OpenAIBackend.rules,
    **usual("temperature", "top_k", "min_p", "min_tokens", "ignore_eos", "skip_special_tokens"),
    **usual("stop_token_ids"),
    "repetition_penalty": Rule(0.01, 2),
    "grammar": Rule(name="ebnf"),
}
# Its own default is in the thousands, far more than its memory holds. Then slots are learned.
_MAX_BELIEVED_SLOTS = 64


class SGLangBackend(VLLMLikeBackend):
    mode = "sglang"
    rules = RULES
    # It ignores `suffix` unless it was started with a template for that, which it does not tell.
    supports = OpenAIBackend.supports - {"suffix"}
    supports |= {"video", "grammar", "prefill", "template_options"}
    max_stop_strings = math.inf

    def probe(self) -> EngineInfo:
        """SGLang's `/health` generates a token, so it is not used."""
        info, call = super().probe(), self.transport.call_if_there
        slots = sum(int(rank["max_running_requests"]) for rank in self._loads())
        kinds: dict[str, Kind] = {}
        if (about := call("/model_info") or call("/get_model_info")) and "is_generation" in about:
            for name in info.contexts:
                other: Kind = "rerank" if kind_by_name(name) == "rerank" else "embedding"
                kinds[name] = "chat" if about["is_generation"] else other
        return replace(info, slots=slots if 0 < slots <= _MAX_BELIEVED_SLOTS else None, kinds=kinds)

    def load(self) -> Load | None:
        if not (ranks := self._loads()):
            return None
        running, waiting = (
            sum(int(rank[f"num_{kind}_reqs"]) for rank in ranks) for kind in ("running", "waiting")
        )
        return Load(running, waiting)

    def _loads(self) -> list[Json]:
        return list((self.transport.call_if_there("/v1/loads") or {}).get("loads", ()))
