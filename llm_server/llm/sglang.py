"""SGLang's OpenAI-compatible server."""

from dataclasses import replace

from llm_server.features import Feature
from llm_server.generation import Generation, Json, Kind
from llm_server.llm.base import EngineInfo, Load
from llm_server.llm.chat_form import (
    ChatForm,
    with_think_tags,
)
from llm_server.llm.listing import kind_by_name
from llm_server.llm.openai import OpenAIBackend
from llm_server.llm.vllm import VLLMLikeBackend
from llm_server.messages import Message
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
# The fields of `/model_info` that are empty or false where it lacks a feature.
_TOLD: dict[Feature, str] = {
    "tools": "tool_call_parser",
    "images": "has_image_understanding",
    "audio": "has_audio_understanding",
}


class SGLangBackend(VLLMLikeBackend):
    mode = "sglang"
    rules = RULES
    # It ignores `suffix` unless it was started with a template for that, which it does not tell.
    supports = OpenAIBackend.supports - {"suffix"}
    supports |= {"video", "grammar", "prefill", "template_options"}
    max_stop_strings = 32
    chat_form = ChatForm(has_template_switch=True, mislabels_prefill=True)

    def probe(self) -> EngineInfo:
        """SGLang's `/health` generates a token, so it is not used."""
        info, call = super().probe(), self.transport.call_if_there
        ranks, about = self._loads(), call("/model_info") or call("/get_model_info") or {}
        slots = sum(int(rank["max_running_requests"]) for rank in ranks)
        # A request must also fit in the KV cache, which may be smaller than the model's context.
        memory = min((int(rank.get("max_total_num_tokens") or 0) for rank in ranks), default=0)
        contexts = {
            name: min(filter(None, (size, memory)), default=None)
            for name, size in info.contexts.items()
        }
        lacks = frozenset(feature for feature, field in _TOLD.items() if not about.get(field, True))
        return replace(
            info,
            contexts=contexts,
            slots=slots if 0 < slots <= _MAX_BELIEVED_SLOTS else None,
            memory=memory,
            kinds={name: _kind(name, about) for name in contexts if "is_generation" in about},
            unsupported=dict.fromkeys(contexts, lacks),
            thinkers=frozenset(contexts if about.get("reasoning_parser") else ()),
        )

    def request_body(self, generation: Generation) -> Json:
        body = super().request_body(generation)
        *earlier, last = generation.messages or [Message(role="")]
        if generation.options.prefill and last.get("reasoning_content"):  # It would drop that.
            body["messages"] = [*earlier, with_think_tags(last)]
        return body

    def load(self) -> Load | None:
        if not (ranks := self._loads()):
            return None
        running, waiting = (
            sum(int(rank[f"num_{kind}_reqs"]) for rank in ranks) for kind in ("running", "waiting")
        )
        return Load(running, waiting)

    def _loads(self) -> list[Json]:
        return list((self.transport.call_if_there("/v1/loads") or {}).get("loads", ()))


def _kind(name: str, about: Json) -> Kind:
    if about["is_generation"]:
        return "chat"
    return "rerank" if kind_by_name(name) == "rerank" else "embedding"
