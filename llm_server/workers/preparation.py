"""Turns what a client asked for into what an engine will be asked, before a slot is taken."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from llm_server.accounts.caller import Caller
from llm_server.accounts.limits import limits_of, too_many_at_once
from llm_server.accounts.prompt_cache import PromptCache
from llm_server.cluster.capabilities import Requirements
from llm_server.cluster.model import Model
from llm_server.cluster.tokenizer import Tokenizer
from llm_server.config.schema import Settings
from llm_server.errors import ContextTooLong, InvalidRequest
from llm_server.generation import Generation
from llm_server.resources.byte_budget import add_to
from llm_server.tasks import Batch, Rerank, Task
from llm_server.text.fitting import DEFAULT_REPLY_TOKENS, cut_to, estimate_tokens, fitted, tokens_in
from llm_server.text.prompts import with_system_text, without_tool_images
from llm_server.workers.job import Job
from llm_server.workers.moderator import Moderator


@dataclass(slots=True)
class Plan:
    task: Task
    prompt_tokens: int
    requirements: Requirements
    max_charge: int  # the most tokens that the whole request may be charged
    choices: int = 1
    may_not_fit: bool = False  # The prompt looks too long, but no tokenizer could say.


def _plan_of(generation: Generation, tokens: int, requirements: Requirements) -> Plan:
    most = tokens + generation.max_tokens * generation.choices
    return Plan(generation, tokens, requirements, most, generation.choices)


def _beyond_tier(what: str, tokens: int, caller: Caller) -> ContextTooLong:
    who, allowed = "this key" if caller.key else "a caller without a key", caller.tier.max_context
    refusal = ContextTooLong(
        f"{what} takes about {tokens} tokens, but the tier {caller.tier_name} allows "
        f"{who} a context of {allowed}, any reply included."
    )
    refusal.tokens, refusal.context = tokens, allowed or 0
    return refusal


class Preparer:
    def __init__(self, tokenizer: Tokenizer, moderator: Moderator, prompts: PromptCache) -> None:
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._moderator = moderator
        self._in_progress: Counter[str] = Counter()

    def plan(self, job: Job, model: Model, settings: Settings) -> Plan:
        with self._counted(job.caller, settings):
            return self._plan(job, model, settings)

    def limit_inputs(self, batch: Batch, caller: Caller, model: Model, settings: Settings) -> Batch:
        allowed = caller.tier.max_context
        asked = batch.max_tokens_per_doc if isinstance(batch, Rerank) else None
        if not (limits := list(filter(None, (allowed, asked)))):
            return batch
        count = partial(self._tokenizer.count_prompt, model)
        with self._counted(caller, settings):
            if isinstance(batch, Rerank) and allowed:  # the query is read with each document
                query, _ = cut_to(batch.query, allowed // 2, count)
                limits.append(allowed - (count(Generation(query)) or tokens_in(query)))
                batch = replace(batch, query=query)
            inputs, limit = [], max(min(limits), 1)
            for given in batch.inputs:
                kept, tokens = (
                    cut_to(given, limit, count)
                    if isinstance(given, str)
                    else (given[:limit], len(given))
                )
                if kept != given and not batch.trim:
                    raise _beyond_tier("An input", tokens, caller)
                inputs.append(kept)
        return replace(batch, inputs=inputs)

    @contextmanager
    def _counted(self, caller: Caller, settings: Settings) -> Iterator[None]:
        """The queue has not counted this request yet, so one client could otherwise keep any
        number of calls to the tokenizer and the moderation service going."""
        limits = limits_of(caller, settings)
        holder = limits.holder
        if 0 < limits.held <= self._in_progress[holder]:
            raise too_many_at_once(limits, retry_after=1, caller=caller)
        self._in_progress[holder] += 1
        try:
            yield
        finally:
            add_to(self._in_progress, holder, -1)

    def _plan(self, job: Job, model: Model, settings: Settings) -> Plan:
        asked, preset = job.task, model.settings
        assert isinstance(asked, Generation), "a batch needs no preparing"
        usual = DEFAULT_REPLY_TOKENS if asked.messages is None else settings.max_new_tokens
        length = min(asked.max_tokens or usual, settings.max_new_tokens)
        generation = asked.copy()
        generation.model, generation.max_tokens = model.pool, job.caller.within_length(length)
        generation.samplers = preset.defaults.values | asked.samplers | preset.forced.values
        if "grammar" in generation.samplers and asked.options.output:
            if "grammar" in preset.forced.values or "grammar" in asked.samplers:
                message = "A reply can follow a grammar or another output format, but not both."
                raise InvalidRequest(message, field="grammar")
            del generation.samplers["grammar"]  # the request's format beats the model's default
        if generation.messages is not None:
            generation.options = preset.defaults.fill_in(generation.options)
            generation.options = preset.forced.impose_on(generation.options)
            is_admins = (
                generation.options.template_arguments and not asked.options.template_arguments
            )
            if is_admins and not model.regular.able(frozenset({"template_options"})):
                generation.options.template_arguments = {}  # As with a sampler that it lacks.
        features = generation.features()
        if "images" in features and not model.regular.able(frozenset({"images"})):
            generation = without_tool_images(generation)
            features = generation.features()
        model.check(features)
        if self._moderator.applies(job.caller, generation, settings):
            generation = self._moderator.moderate(generation, settings)
        if preset.system_prompt:
            if generation.has_token_ids:
                message = "This model has a system prompt, so it takes text and not token ids."
                raise InvalidRequest(message, field="prompt")
            generation = with_system_text(generation, preset.system_prompt)
        reserve = min(asked.max_tokens or DEFAULT_REPLY_TOKENS, generation.max_tokens)
        if allowed := job.caller.tier.max_context:
            generation = self._within_tier(generation, model, reserve, allowed, job)
        return self._fit(generation, model, reserve, job)

    def _count(
        self, job: Job, model: Model, contexts: list[int], generation: Generation
    ) -> int | None:
        """An engine is asked only if the count of the last turn leaves it open which contexts
        fit."""
        if generation.messages:
            job.fingerprint = self._prompts.fingerprint(job.caller, generation)
            if known := self._prompts.recall(job.fingerprint):
                possible = [size for size in contexts if size > known.least]
                if possible and known.most + generation.max_tokens <= min(possible):
                    return known.likely
        return self._tokenizer.count_prompt(model, generation)

    def _within_tier(
        self, generation: Generation, model: Model, reserve: int, allowed: int, job: Job
    ) -> Generation:
        """No engine will hold it to this limit, so here an estimate has to do."""
        if generation.batch:
            tokens = max(
                tokens_in(prompt) if isinstance(prompt, str) else len(prompt)
                for prompt in generation.batch
            )
            room = min(generation.max_tokens, allowed - tokens)
            generation = replace(generation, max_tokens=room)
        else:
            try:
                count = partial(self._count, job, model, [allowed])
                generation, tokens = fitted(generation, allowed, count, reserve)
            except ContextTooLong as error:
                tokens = error.tokens
        if tokens >= allowed:
            raise _beyond_tier("The prompt", tokens, job.caller)
        return generation

    def _fit(self, generation: Generation, model: Model, reserve: int, job: Job) -> Plan:
        """Fits it to the largest context. A story is trimmed to the backends that are up, but a
        chat that fits only one that is down should hear that, and not that it is too long."""
        features = generation.features()
        # Like any sampler, `num_beams` is left out where no backend has it.
        if generation.uses_beams and model.regular.able(features | {"beams"}):
            features |= {"beams"}
        if not (contexts := model.contexts(features, even_down=not generation.trim)):
            return _plan_of(generation, estimate_tokens(generation), Requirements(0, features))
        largest = min(max(contexts), generation.context_limit or max(contexts))
        # One that is down may return while this waits.
        sizes = [
            min(size, largest) for size in (*contexts, *model.contexts(features, even_down=True))
        ]
        count, smallest = partial(self._count, job, model, sizes), min(sizes)
        try:
            generation, tokens = fitted(generation, largest, count, reserve, smallest)
        except ContextTooLong:
            beyond = Requirements(largest + 1, features)
            roomier = model.regular.suited(beyond)
            if largest < max(contexts) or not any(backend.is_working for backend in roomier):
                raise
            return _plan_of(generation, estimate_tokens(generation), beyond)  # a context is unknown
        plan = _plan_of(generation, tokens, Requirements(min(tokens + reserve, largest), features))
        plan.may_not_fit = tokens >= largest
        return plan
