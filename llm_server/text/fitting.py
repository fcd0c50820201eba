"""Makes a request fit the model's context, with room for the reply."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import orjson

from llm_server.errors import ContextTooLong
from llm_server.generation import Generation
from llm_server.messages import media_in
from llm_server.text.openai_options import option_fields

# The tokens that a request takes up, or None where no tokenizer can say.
Counter = Callable[[Generation], int | None]

DEFAULT_REPLY_TOKENS = 512

_BYTES_PER_TOKEN = 3.5  # a little below English, so that estimates err on the safe side
_MAX_CHARACTERS_PER_TOKEN = 32  # on average; longer text is not worth sending to a tokenizer
_TEMPLATE_TOKENS = 256
_TOKENS_PER_MESSAGE = 16
_TOKENS_PER_CALL = 64
_TOKENS_PER_IMAGE = 4096
_OTHER_TEXTS = ("name", "tool_call_id", "reasoning_content")
_CLOSE_ENOUGH = 0.98
_MAX_MEASUREMENTS = 10


class Sized(NamedTuple):
    generation: Generation
    tokens: int  # of its prompt: counted if that mattered, else estimated


def estimate_tokens(generation: Generation) -> int:
    tools = generation.options.offered_tools
    size = sum(map(_bytes_in, generation.texts())) + (len(orjson.dumps(tools)) if tools else 0)
    return int(size / _BYTES_PER_TOKEN) + 4 * len(generation.messages or ()) + 1


def max_prompt_tokens(generation: Generation, per_medium: int = _TOKENS_PER_IMAGE) -> int:
    """Returns a bound on the prompt's tokens that needs no tokenizer: no token is shorter than a
    byte."""
    if generation.messages is None:
        prompts = generation.batch or [generation.memory + generation.prompt]
        sizes = (
            _bytes_in(prompt) if isinstance(prompt, str) else len(prompt) for prompt in prompts
        )
        most = sum(sizes) + 2 * len(prompts)
    else:
        most = _TEMPLATE_TOKENS + sum(map(_bytes_in, generation.texts()))
        most += per_medium * len(media_in(generation.messages))
        most += _TOKENS_PER_MESSAGE * len(generation.messages)
        others = [
            text for it in generation.messages for name in _OTHER_TEXTS if (text := it.get(name))
        ]
        most += _bytes_in("".join(map(str, others))) + _TOKENS_PER_CALL * sum(
            [len(message.get("tool_calls") or ()) for message in generation.messages]
        )
    fields = option_fields(generation)
    return most + (len(orjson.dumps(fields)) if fields else 0)


def tokens_in(text: str) -> int:
    return int(_bytes_in(text) / _BYTES_PER_TOKEN) + 1


def roughly_trimmed(generation: Generation, context: int) -> Generation:
    """Drops what could not fit the context under any tokenizer."""
    longest = context * _MAX_CHARACTERS_PER_TOKEN
    if generation.trim and len(generation.prompt) + len(generation.memory) > longest:
        prompt, memory = generation.prompt[-longest:], _memory_keeping(generation, longest)
        return replace(generation, prompt=prompt, memory=memory)
    return generation


def fitted(
    generation: Generation, context: int, count: Counter, reserve: int, smallest: int = 0
) -> Sized:
    """Trims or refuses a prompt that is too long, and shortens the reply to the room that is left.
    A trimmed prompt leaves `reserve` tokens, or half the context if that is less. A prompt that
    might not fit the `smallest` context is counted, so that it can be kept from that backend."""
    longest, generation = context * _MAX_CHARACTERS_PER_TOKEN, roughly_trimmed(generation, context)
    likely = estimate_tokens(generation)
    spare = (smallest or context) - generation.max_tokens
    if 2 * likely <= spare and max_prompt_tokens(generation) <= spare:
        return Sized(generation, likely)
    if generation.batch:  # each prompt has its own room, which the engine will judge
        return Sized(replace(generation, max_tokens=min(generation.max_tokens, context)), likely)

    whole = generation

    def exact(candidate: Generation) -> int | None:
        estimate = likely if candidate is whole else estimate_tokens(candidate)
        is_hopeless = estimate > context and sum(map(len, candidate.texts())) > longest
        return estimate if is_hopeless else count(candidate)

    def measure(candidate: Generation) -> int:
        return exact(candidate) or estimate_tokens(candidate)

    known = exact(generation)
    tokens = known or likely
    budget = context - min(reserve, max(context // 2, 1))
    if generation.trim and tokens > budget:
        generation, tokens = _trimmed(generation, tokens, budget, measure)
    if tokens >= context and known:
        error = ContextTooLong(
            f"The prompt takes about {tokens} tokens, but this model's context holds {context}, "
            "reply included.",
            field="prompt" if generation.messages is None else "messages",
        )
        error.tokens, error.context = tokens, context
        raise error
    # On a mere estimate nothing is refused: the engine will know better.
    room = context - tokens if tokens < context else max(context // 8, 1)
    return Sized(replace(generation, max_tokens=min(generation.max_tokens, room)), tokens)


def cut_to(text: str, limit: int, count: Counter) -> tuple[str, int]:
    """Returns the longest start of `text` within `limit` tokens, and about the tokens of the
    whole."""
    if (most := _bytes_in(text)) <= limit:
        return text, most

    def measure(candidate: Generation) -> int:
        return count(candidate) or estimate_tokens(candidate)

    start = text[: (limit + 1) * _MAX_CHARACTERS_PER_TOKEN]
    tokens = measure(Generation(start))
    kept, _ = _keep_most(lambda end: Generation(start[:end]), len(start), tokens, limit, measure)
    return kept.prompt, tokens * len(text) // len(start)


def shortened(generation: Generation) -> Generation | None:
    """Cuts a quarter off a prompt that an engine has refused. Returns None at the minimum."""
    if generation.batch:
        return None
    tokens = estimate_tokens(generation)
    shorter, left = _trimmed(generation, tokens, tokens * 3 // 4, estimate_tokens)
    return shorter if left < tokens else None


def _bytes_in(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _trimmed(
    generation: Generation, tokens: int, budget: int, measure: Callable[[Generation], int]
) -> tuple[Generation, int]:
    if generation.messages is not None:
        starts = _turn_starts(generation)
        if len(starts) < 2:
            return generation, tokens
        return _keep_most(
            lambda kept: _from_turn(generation, starts[-kept]), len(starts), tokens, budget, measure
        )
    loose = len(generation.memory) - generation.pinned
    if loose and (alone := measure(replace(generation, prompt=""))) > budget * 0.9:
        # Memory alone would crowd out the story, so it gives up its own start.
        whole = generation
        pinned = replace(whole, prompt="", memory=whole.memory[: whole.pinned])
        fixed = measure(pinned) if whole.pinned else 0
        memory, _ = _keep_most(
            lambda kept: replace(whole, prompt="", memory=_memory_keeping(whole, kept)),
            loose,
            alone,
            (budget + fixed) // 2,
            measure,
        )
        generation = replace(generation, memory=memory.memory)
        tokens = measure(generation)
    prompt = generation.prompt

    def keeping(characters: int) -> Generation:
        return replace(generation, prompt=prompt[-characters:])

    return _keep_most(keeping, len(prompt), tokens, budget, measure)


def _memory_keeping(generation: Generation, characters: int) -> str:
    memory, pinned = generation.memory, generation.pinned
    return memory[:pinned] + memory[pinned:][-characters:]


def _keep_most(
    keeping: Callable[[int], Generation],
    total: int,
    tokens: int,
    budget: int,
    measure: Callable[[Generation], int],
) -> tuple[Generation, int]:
    """Finds roughly how many of `total` parts fit, at least one, in few measurements."""
    if tokens <= budget or total <= 1:
        return keeping(total), tokens
    fits, fits_tokens = 1, measure(keeping(1))
    overflows, overflow_tokens = total, tokens
    for attempt in range(_MAX_MEASUREMENTS):
        if overflows - fits <= 1 or fits_tokens >= budget * _CLOSE_ENOUGH:
            break
        share = (budget * 0.995 - fits_tokens) / (overflow_tokens - fits_tokens)
        if attempt % 3 == 2:  # interpolation alone creeps where the text's density is uneven
            share = 0.5
        guess = min(max(fits + int((overflows - fits) * share), fits + 1), overflows - 1)
        if (measured := measure(keeping(guess))) <= budget:
            fits, fits_tokens = guess, measured
        else:
            overflows, overflow_tokens = guess, measured
    return keeping(fits), fits_tokens


def _turn_starts(generation: Generation) -> list[int]:
    """A turn opens with a user's message, so a tool call always stays with its result. The last
    turn may be an agent's whole task, so it can also be cut after each round of results."""
    roles = [message["role"] for message in generation.messages or ()]
    starts = []
    following = ""
    for at in reversed(range(len(roles))):
        if roles[at] == "user" and following != "tool":
            starts.append(at)
        elif roles[at] in ("tool", "assistant"):
            following = roles[at]
    first_spoken = next((at for at, role in enumerate(roles) if role != "system"), 0)
    last_turn = range(max(starts, default=first_spoken) + 1, len(roles))
    rounds = (at for at in last_turn if roles[at - 1 : at + 1] == ["tool", "assistant"])
    return sorted({first_spoken, *starts, *rounds})


def _from_turn(generation: Generation, start: int) -> Generation:
    messages = generation.messages or []
    roles = [message["role"] for message in messages]
    is_mid_task = start > 0 and roles[start - 1 : start + 1] == ["tool", "assistant"]
    asked_at = (at for at in range(start) if roles[at] == "user")
    task = max(asked_at, default=-1) if is_mid_task else -1
    kept = [messages[at] for at in range(start) if roles[at] == "system" or at == task]
    return replace(generation, messages=kept + messages[start:])
