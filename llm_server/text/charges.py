"""What a request cost, in tokens. An engine's count stands as far as it can be true."""

from llm_server.generation import Generation
from llm_server.tasks import Batch, Task
from llm_server.text.batches import sizes
from llm_server.text.fitting import max_prompt_tokens

_MAX_USUAL_TOKEN = 7  # characters, on average; longer chunks hold several
_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_MEDIUM = 65_536  # Vendors count up to about 48,000 for an image.
_TOKENS_PER_INPUT = 16  # of a batch, beside its text
_LARGEST_CONTEXT = 1 << 21  # stands in where an engine does not tell its own


def max_input_tokens(task: Task) -> int:
    """Returns a bound on the input that a vendor may bill."""
    if isinstance(task, Generation):
        return max_prompt_tokens(task, _TOKENS_PER_MEDIUM)
    return sum(len(text.encode()) + _TOKENS_PER_INPUT for text in task.texts())


def prompt_charge(reported: int, context: int | None, prompts: int = 1) -> int:
    """A template or an image can make a prompt far longer than its text, so only the context
    bounds the count."""
    return min(reported, (context or _LARGEST_CONTEXT) * prompts)


def batch_charge(batch: Batch, reported: int, context: int | None) -> int:
    """`reported` is 0 if the engine gave no count."""
    return prompt_charge(max(reported, 0), context, len(batch.inputs)) or sum(sizes(batch))


def reply_charge(most: int, reported: int, estimate: int) -> int:
    return reported if 0 < reported <= most else min(estimate, most)


def written_in(chunks: int, characters: int) -> int:
    """Estimates a reply's tokens. Most engines send one token in each chunk."""
    is_packed = characters > (chunks + 2) * _MAX_USUAL_TOKEN
    return max(characters // _CHARACTERS_PER_TOKEN, chunks) if is_packed else chunks
