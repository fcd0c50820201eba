"""Turns what a client asked for into what an engine will be asked, before a slot is taken."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llm_server.accounts.caller import Caller
from llm_server.accounts.counts import add_to
from llm_server.accounts.limits import holder_of, limits_of, too_many_at_once
from llm_server.cluster.model import Model
from llm_server.cluster.offers import Needs
from llm_server.cluster.tokenizer import Tokenizer
from llm_server.config.schema import Settings
from llm_server.errors import ContextTooLong
from llm_server.generation import Generation
from llm_server.tasks import Batch, Task
from llm_server.text.batches import sizes
from llm_server.text.fitting import DEFAULT_REPLY_TOKENS, estimate_tokens, fitted, tokens_in
from llm_server.text.prompts import with_system_text
from llm_server.workers.job import Job
from llm_server.workers.moderator import Moderator


class Plan(NamedTuple):
    task: Task
    prompt_tokens: int
    needs: Needs
    most_tokens: int  # that the whole request may come to be charged
    may_not_fit: bool = False  # it looks too long, but no tokenizer could say


def plan_of_slice(batch: Batch, model: Model, total: int) -> Plan:
    each = sizes(batch)
    return Plan(batch, sum(each), Needs(min(max(each), model.context_size or 0)), total)


def _plan_of(generation: Generation, tokens: int, needs: Needs, may_not_fit: bool = False) -> Plan:
    most = tokens + generation.max_tokens * generation.choices
    return Plan(generation, tokens, needs, most, may_not_fit)


class Preparer:
    def __init__(self, tokenizer: Tokenizer, moderator: Moderator | None = None) -> None:
        self._tokenizer = tokenizer
        self._moderator = moderator or Moderator()
        self._in_progress: Counter[str] = Counter()

    def plan(self, job: Job, model: Model, settings: Settings) -> Plan:
        # The queue has not counted this request yet, so one client could otherwise keep any number
        # of calls to the tokenizer and the moderation service going.
        holder, limits = holder_of(job.caller), limits_of(job.caller, settings)
        if 0 < limits.held <= self._in_progress[holder]:
            raise too_many_at_once(limits.held, retry_after=1, caller=job.caller)
        self._in_progress[holder] += 1
        try:
            return self._plan(job, model, settings)
        finally:
            add_to(self._in_progress, holder, -1)

    def _plan(self, job: Job, model: Model, settings: Settings) -> Plan:
        asked, its = job.task, model.settings
        assert isinstance(asked, Generation), "a batch needs no preparing"
        usual = DEFAULT_REPLY_TOKENS if asked.messages is None else settings.max_new_tokens
        length = min(asked.max_tokens or usual, settings.max_new_tokens)
        generation = asked.copy()
        generation.model, generation.max_tokens = model.name, job.caller.within_length(length)
        generation.samplers = its.defaults.values | asked.samplers | its.forced.values
        if self._moderator.applies(job.caller, generation, settings):
            generation = self._moderator.moderate(generation, settings)
        if its.system_prompt:
            generation = with_system_text(generation, its.system_prompt)
        reserve = min(asked.max_tokens or DEFAULT_REPLY_TOKENS, generation.max_tokens)
        if allowed := job.caller.tier.max_context:
            generation = self._within_tier(generation, model, reserve, allowed, job.caller)
        return self._fit(generation, model, reserve)

    def _within_tier(
        self, generation: Generation, model: Model, reserve: int, allowed: int, caller: Caller
    ) -> Generation:
        """No engine will hold it to this limit, so here an estimate has to do."""
        if generation.batch:
            tokens = max(
                tokens_in(it) if isinstance(it, str) else len(it) for it in generation.batch
            )
            generation = replace(
                generation, max_tokens=min(generation.max_tokens, allowed - tokens)
            )
        else:
            try:
                count = partial(self._tokenizer.count_prompt, model)
                generation, tokens = fitted(generation, allowed, count, reserve)
            except ContextTooLong as error:
                tokens = error.tokens
        if tokens >= allowed:
            who = "this key" if caller.key else "a caller without a key"
            refusal = ContextTooLong(
                f"The prompt takes about {tokens} tokens, but the tier {caller.tier_name} allows "
                f"{who} a context of {allowed}, reply included."
            )
            refusal.tokens, refusal.context = tokens, allowed
            raise refusal
        return generation

    def _fit(self, generation: Generation, model: Model, reserve: int) -> Plan:
        """To the largest context. A story is cut to what is up; a chat that fits only a backend
        that is down should hear that, and not that it is too long."""
        features = generation.features()
        if not (contexts := model.contexts(features, even_down=not generation.trim)):
            return _plan_of(generation, estimate_tokens(generation), Needs(0, features))
        largest = min(max(contexts), generation.context_limit or max(contexts))
        # One that is down may return while this waits.
        smallest = min(largest, *contexts, *model.contexts(features, even_down=True))
        count = partial(self._tokenizer.count_prompt, model)
        try:
            generation, tokens = fitted(generation, largest, count, reserve, smallest)
        except ContextTooLong:
            beyond = Needs(largest + 1, features)
            roomier = model.regular.suited(beyond)
            if largest < max(contexts) or not any(it.is_working for it in roomier):
                raise
            return _plan_of(generation, estimate_tokens(generation), beyond)  # a context is unknown
        needs = Needs(min(tokens + reserve, largest), features)
        return _plan_of(generation, tokens, needs, may_not_fit=tokens >= largest)
