"""Cuts a batch into slices that hold a slot only briefly, and its inputs to fit a context."""

from collections.abc import Iterator
from dataclasses import replace

from llm_server.tasks import Batch, Rerank
from llm_server.text.fitting import tokens_in

_SLICE_INPUTS = 32
_SLICE_TOKENS = 8192
_MAX_CHARACTERS_PER_TOKEN = 8
_MIN_INPUT = 16  # an engine that refuses less has another reason


def sizes(batch: Batch) -> list[int]:
    """About the tokens that each input takes."""
    shared = tokens_in(batch.query) if isinstance(batch, Rerank) else 0
    return [shared + (tokens_in(it) if isinstance(it, str) else len(it)) for it in batch.inputs]


def slices(batch: Batch) -> Iterator[Batch]:
    start = held = 0
    for at, size in enumerate(sizes(batch)):
        if at - start == _SLICE_INPUTS or (held and held + size > _SLICE_TOKENS):
            yield replace(batch, inputs=batch.inputs[start:at])
            start, held = at, 0
        held += size
    yield replace(batch, inputs=batch.inputs[start:])


def shortened(batch: Batch, context: int | None) -> Batch | None:
    """A batch of one input, with a little less of its end. None at the minimum."""
    (only,) = batch.inputs
    if isinstance(batch, Rerank) and len(batch.query) > len(only):
        keep = _length_to_keep(len(batch.query), context)
        return replace(batch, query=batch.query[:keep]) if keep >= _MIN_INPUT else None
    keep = _length_to_keep(len(only), context)
    return replace(batch, inputs=[only[:keep]]) if keep >= _MIN_INPUT else None


def _length_to_keep(length: int, context: int | None) -> int:
    return min(
        length * 9 // 10, context * _MAX_CHARACTERS_PER_TOKEN if context else length * 3 // 4
    )
