"""Any server that speaks OpenAI's API. Only standard fields are sent: some refuse all others."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from llm_server.errors import BackendError, InvalidRequest
from llm_server.generation import Generation, Json, Kind
from llm_server.llm.base import Deltas, EngineInfo, LLMBackend
from llm_server.llm.chunks import is_reasoning, read_chunks
from llm_server.llm.listing import context_sizes, is_llama_swap, kind_by_trial, listed_models
from llm_server.llm.workarounds import STOPS_CUT_REASONING, WORKAROUNDS
from llm_server.sampling import ANY, INT64, Rule, Rules, translate
from llm_server.tasks import Batch, Embedding, Outputs, Rerank
from llm_server.text.batches import as_probabilities, scores_in, vectors_in
from llm_server.text.openai_options import option_fields
from llm_server.wire.endpoint import EngineSettings
from llm_server.wire.failures import EngineRefusal

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

_MANY_MODELS = 24

RULES: Rules = {
    "temperature": Rule(0, 2),
    "top_p": Rule(1e-6, 1),
    "presence_penalty": Rule(-2, 2),
    "frequency_penalty": Rule(-2, 2),
    "seed": Rule(0, INT64),
    "logit_bias": ANY,
}


class OpenAIBackend(LLMBackend):
    mode = "openai"
    rules = RULES
    # What OpenAI's API has. An engine that lacks one of these is taken to refuse it.
    supports = frozenset({"tools", "forced_tool", "images", "audio", "choices", "schema"})
    supports |= {"logprobs", "echo", "suffix"}
    max_stop_strings: ClassVar[float] = 4
    stream_options: ClassVar[Json] = {"include_usage": True}
    trimming: ClassVar[Json] = {}  # the fields that have it cut a batch's long inputs itself
    workarounds = WORKAROUNDS

    def __init__(self, settings: EngineSettings, transport: "Transport") -> None:
        super().__init__(settings, transport)
        self._kinds: dict[str, Kind | None] = {}
        self._gives_logits: set[str] = set()
        self._has_sought_root = False
        self._is_hosted: bool | None = None

    def probe(self) -> EngineInfo:
        listed = self.list_models()
        if self._is_hosted is None:
            self._is_hosted = self.mode == "openai" and self._seems_hosted(listed)
        is_vendors = len(listed) >= (2 if self.settings.api_key else _MANY_MODELS)
        is_own = is_llama_swap(listed) or self.settings.swaps_models
        return EngineInfo(
            context_sizes(listed),
            swaps_models=is_llama_swap(listed),
            is_hosted=self._is_hosted,
            is_catalogue=self._is_hosted and is_vendors and not is_own,
            api_root=self.transport.api_root,
        )

    def list_models(self) -> list[Json]:
        listed = listed_models(self.transport)
        if listed is None and not self.settings.model:
            raise BackendError("has no list of models, so `model` must name one")
        if listed is None and not self._has_sought_root:
            self._seek_root()
        return listed or []

    def _seek_root(self) -> None:
        """With no list, the chat route tells: it refuses an empty body, but not with 404."""
        for root in (self.transport.api_root, self.transport.other_root):
            try:
                self.transport.call(f"{root}/chat/completions", {})
            except BackendError as error:
                if error.status in (None, 401, 403):
                    raise
                if error.status in (404, 405):
                    continue
            except InvalidRequest:
                pass
            self.transport.api_root = root
            break
        self._has_sought_root = True

    def _seems_hosted(self, listed: list[Json]) -> bool:
        """An engine of one's own has a health route, as a rule, and few models."""
        if self.settings.api_key or len(listed) >= _MANY_MODELS:
            return True
        try:
            self.transport.read("/health")
        except (BackendError, InvalidRequest):
            return True
        return False

    def kinds_of(self, info: EngineInfo, if_both: Kind) -> dict[str, Kind]:
        """Each model is tried until it has answered, unless the engine would have to load it."""
        models = info.contexts
        for model in () if self.settings.swaps_models or info.swaps_models else models:
            if model not in self._kinds:
                with suppress(BackendError):
                    self._kinds[model] = kind_by_trial(self.transport, model, if_both)
        return {model: kind for model in models if (kind := self._kinds.get(model))}

    def stops_itself(self, generation: Generation) -> bool:
        in_force = self.workarounds_in_force(generation)
        if "no stop" in in_force or ("no stop in chats" in in_force and generation.messages):
            return False
        return self._takes_stop(generation)

    def _takes_stop(self, generation: Generation) -> bool:
        # It gets all or none: if it stopped at one, it could leave us the first half of another.
        # And to tell a client which one matched, we may have to be the ones who find it.
        can_tell = self.names_stop or not generation.names_stop
        return can_tell and len(generation.stop) <= self.max_stop_strings

    def generate(self, generation: Generation) -> Deltas:
        body = self.adapted_body(generation)
        pace = self.transport.pacer.pace_of(generation, engine_stops="stop" in body)
        may_cut_reasoning = "stop" in body and "messages" in body
        try:
            with self.transport.stream(self.route(generation), body, pace) as chunks:
                for delta in read_chunks(chunks, generation.choices, self.transport.failure, pace):
                    if may_cut_reasoning and (delta.text.strip() or delta.extra):
                        if is_reasoning(delta):
                            raise EngineRefusal(STOPS_CUT_REASONING)
                        may_cut_reasoning = False
                    yield delta
        except (BackendError, InvalidRequest) as error:
            raise self.error_patterns.classify(error) from None

    def embed(self, batch: Embedding) -> Outputs:
        body: Json = {"input": batch.inputs, "encoding_format": "float"}
        body |= {"dimensions": batch.dimensions} if batch.dimensions else {}
        body |= {"input_type": batch.input_type} if batch.input_type else {}
        return vectors_in(self._pool("/embeddings", batch, body))

    def rerank(self, batch: Rerank) -> Outputs:
        body = {"query": batch.query, "documents": batch.inputs, "top_n": len(batch.inputs)}
        scores = scores_in(self._pool("/rerank", batch, body))
        if not all(0 <= score <= 1 for (score,) in scores.rows):
            self._gives_logits.add(batch.model)
        return as_probabilities(scores) if self.gives_logits(batch.model) else scores

    def gives_logits(self, model: str) -> bool:
        """Tells whether its scores are raw. Clients' thresholds expect 0 to 1."""
        return model in self._gives_logits

    def _pool(self, route: str, batch: Batch, body: Json) -> Any:
        body |= {"model": batch.model, **(self.trimming if batch.trim else {})}
        try:
            return self.transport.call(self.transport.api_root + route, body)
        except (BackendError, InvalidRequest) as error:
            raise self.error_patterns.classify(error) from None

    def needs_do_sample(self, generation: Generation) -> bool:
        return self.settings.do_sample

    def route(self, generation: Generation) -> str:
        route = "/completions" if generation.messages is None else "/chat/completions"
        return self.transport.api_root + route

    def request_body(self, generation: Generation) -> Json:
        body = translate(generation.samplers, self.rules)
        body["model"] = generation.model
        body["max_tokens"] = generation.max_tokens
        # Even for a blocking client: only a stream can be watched, cancelled and continued.
        body["stream"] = True
        body["stream_options"] = self.stream_options
        if generation.messages is None:
            body["prompt"] = generation.batch or generation.memory + generation.prompt
        else:
            body["messages"] = generation.messages
        if self.needs_do_sample(generation):
            body["generation_config"] = '{"do_sample": true}'
        if generation.n > 1:
            body["n"] = generation.n
        if generation.stop and self._takes_stop(generation):
            body["stop"] = generation.stop
        body |= option_fields(generation)
        if generation.messages is not None:
            self.chat_form.apply(body, generation)
        if "min_tokens" in body:
            body["min_tokens"] = min(body["min_tokens"], generation.max_tokens)
        return body
