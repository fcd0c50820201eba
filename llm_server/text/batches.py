"""Batches: their slices, which hold a slot only briefly, and what engines answer to them."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llm_server.errors import BackendError
from llm_server.generation import Json
from llm_server.tasks import Batch, Outputs, Rerank
from llm_server.text.fitting import tokens_in

_SLICE_INPUTS = 32
_SLICE_TOKENS = 8192
_MAX_CHARACTERS_PER_TOKEN = 8
_MIN_INPUT = 16  # an engine that refuses less has another reason


def sizes(batch: Batch) -> list[int]:
    shared = tokens_in(batch.query) if isinstance(batch, Rerank) else 0
    return [
        shared + (tokens_in(given) if isinstance(given, str) else len(given))
        for given in batch.inputs
    ]


def slices(batch: Batch) -> Iterator[Batch]:
    start = held = 0
    for at, size in enumerate(sizes(batch)):
        if at - start == _SLICE_INPUTS or (held and held + size > _SLICE_TOKENS):
            yield replace(batch, inputs=batch.inputs[start:at])
            start, held = at, 0
        held += size
    yield replace(batch, inputs=batch.inputs[start:])


def shortened(batch: Batch, context: int | None) -> Batch | None:
    """Returns a batch of one input with a little less of its end, or None at the minimum."""
    (only,) = batch.inputs
    if isinstance(batch, Rerank) and len(batch.query) > len(only):
        keep = _length_to_keep(len(batch.query), context)
        return replace(batch, query=batch.query[:keep]) if keep >= _MIN_INPUT else None
    keep = _length_to_keep(len(only), context)
    return replace(batch, inputs=[only[:keep]]) if keep >= _MIN_INPUT else None


def _length_to_keep(length: int, context: int | None) -> int:
    most = context * _MAX_CHARACTERS_PER_TOKEN if context else length * 3 // 4
    return min(length * 9 // 10, most)


def vectors_in(answer: Json) -> Outputs:
    entries = _in_order(answer["data"])
    return Outputs([array("d", entry["embedding"]) for entry in entries], _tokens(answer))


def scores_in(answer: Json | list[Json]) -> Outputs:
    """SGLang gives a bare list, and calls a score by another name."""
    whole = answer if isinstance(answer, dict) else {"results": answer}
    scores = (
        result.get("relevance_score", result.get("score")) for result in _in_order(whole["results"])
    )
    return Outputs([array("d", [score]) for score in scores], _tokens(whole))


def as_probabilities(logits: Outputs) -> Outputs:
    """Applies the logistic function, in a form that cannot overflow."""
    rows = [array("d", [(1 + math.tanh(score / 2)) / 2]) for (score,) in logits.rows]
    return Outputs(rows, logits.tokens)


def with_dimensions(vector: "array[float]", dimensions: int) -> "array[float]":
    """Keeps the vector's start, scaled to unit length, as engines that have the option do."""
    if len(vector) <= dimensions:
        return vector
    length = math.hypot(*vector[:dimensions]) or 1
    return array("d", [value / length for value in vector[:dimensions]])


def _in_order(entries: list[Any]) -> list[Any]:
    by_index = {entry.get("index", at): entry for at, entry in enumerate(entries)}
    if by_index.keys() != set(range(len(entries))):
        raise BackendError("numbered its results wrongly")
    return [by_index[at] for at in range(len(entries))]


def _tokens(answer: Json) -> int:
    usage = answer.get("usage") or {}
    return int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0)
