"""What a request cost, in tokens. An engine's count stands as far as it can be true."""

from itertools import accumulate

import orjson

from llm_server.generation import Generation
from llm_server.tasks import Batch
from llm_server.text.batches import sizes
from llm_server.text.fitting import estimate_tokens

_TEMPLATE_TOKENS = 256
_TOKENS_PER_MESSAGE = 16
_TOKENS_PER_IMAGE = 4096
_LONGEST_USUAL_TOKEN = 7  # characters, on average; longer chunks hold several
_CHARACTERS_PER_TOKEN = 4


def prompt_charge(generation: Generation, reported: int) -> int:
    """`reported` is 0 if the engine gave no count."""
    is_sound = reported and (
        _is_plainly_within(generation, reported) or reported <= _most(generation)
    )
    return reported if is_sound else estimate_tokens(generation)


def batch_charge(batch: Batch, reported: int) -> int:
    most = _TEMPLATE_TOKENS + sum(len(it.encode()) + _TOKENS_PER_MESSAGE for it in batch.texts())
    return reported if 0 < reported <= most else sum(sizes(batch))


def reply_charge(most: int, reported: int, estimate: int) -> int:
    """`most` is `max_tokens` for each choice."""
    return reported if 0 < reported <= most else min(estimate, most)


def written_in(chunks: int, characters: int) -> int:
    """The estimate for a reply. Most engines send a token to a chunk."""
    is_packed = characters > (chunks + 2) * _LONGEST_USUAL_TOKEN
    return max(characters // _CHARACTERS_PER_TOKEN, chunks) if is_packed else chunks


def _is_plainly_within(generation: Generation, tokens: int) -> bool:
    """Most counts are, after a look at only the first few messages."""
    sizes_so_far = accumulate(map(len, generation.texts()), initial=_TEMPLATE_TOKENS)
    return any(map(tokens.__le__, sizes_so_far))


def _most(generation: Generation) -> int:
    """No token is shorter than a byte."""
    most = _TEMPLATE_TOKENS + sum(len(text.encode()) for text in generation.texts())
    if generation.options:
        most += len(orjson.dumps(generation.options))
    for message in generation.messages or ():
        thought = message.get("reasoning") or message.get("reasoning_content") or ""
        parts = message["content"] if isinstance(message.get("content"), list) else ()
        media = sum([part["type"] != "text" for part in parts])
        most += _TOKENS_PER_MESSAGE + len(thought.encode()) + _TOKENS_PER_IMAGE * media
    return most
