"""Reads what engines answer to a batch."""

import math
from array import array
from typing import Any

from llm_server.errors import BackendError
from llm_server.generation import Json
from llm_server.tasks import Outputs


def vectors_in(answer: Json) -> Outputs:
    entries = _in_order(answer["data"])
    return Outputs([array("d", entry["embedding"]) for entry in entries], _tokens(answer))


def scores_in(answer: Json | list[Json]) -> Outputs:
    """SGLang gives a bare list, and calls a score by another name."""
    whole = answer if isinstance(answer, dict) else {"results": answer}
    scores = (it.get("relevance_score", it.get("score")) for it in _in_order(whole["results"]))
    return Outputs([array("d", [score]) for score in scores], _tokens(whole))


def as_probabilities(logits: Outputs) -> Outputs:
    """The logistic function, in a form that cannot overflow."""
    rows = [array("d", [(1 + math.tanh(score / 2)) / 2]) for (score,) in logits.rows]
    return Outputs(rows, logits.tokens)


def with_dimensions(vector: "array[float]", dimensions: int) -> "array[float]":
    """Its start, at unit length: what engines that have the option do."""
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
