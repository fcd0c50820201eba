"""The sizes and pauses of coding agents' sessions, in tokens and seconds.

The figures are those of 488 Claude Code sessions that WEKA captured and published in
callanjfox/kv-cache-tester, each up to where its prompt passes 128,000 tokens.
"""

import gzip
import json
import random
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

_LONGEST_PROMPT = 128_000
_CALLING, _REASONING = 0.85, 0.32  # shares of the replies
# Each has the values at these percentiles.
_PERCENTILES = (0, 10, 25, 50, 75, 90, 99, 100)
_FIRST_PROMPT = (9800, 14_500, 18_100, 20_300, 45_200, 89_500, 113_900, 120_000)
_GROWTH = (90, 177, 304, 582, 1392, 3306, 16_610, 30_000)
_REPLY = (50, 102, 133, 204, 391, 812, 3819, 5000)
_TURNS = (10, 15, 25, 42, 65, 95, 150, 200)
_PAUSE_AFTER_CALL = (2, 4, 5, 8, 16, 62, 600, 600)
_PAUSE_AFTER_ANSWER = (0, 14, 33, 115, 412, 600, 600, 600)


class Step(NamedTuple):
    pause: float  # since the last reply
    prompt: int
    repeated: int  # how many of its tokens began the last prompt too
    reply: int
    calls: bool
    reasons: bool


Trace = list[Step]


def read_traces(path: str) -> list[Trace]:
    """The file is gzipped JSON: a list of {"turns": [...]}, each turn with the fields of Step."""
    sessions = json.loads(gzip.decompress(Path(path).read_bytes()))
    return [[Step(*turn) for turn in session["turns"]] for session in sessions]


def drawn_traces(count: int = 500) -> list[Trace]:
    rng = random.Random(0)
    return [trace for _ in range(count) if len(trace := _draw_trace(rng)) >= _TURNS[0]]


def _draw_trace(rng: random.Random) -> Trace:
    trace: Trace = []
    prompt, repeated, calls = int(_draw(rng, _FIRST_PROMPT)), 0, True
    for _ in range(int(_draw(rng, _TURNS))):
        pause = _draw(rng, _PAUSE_AFTER_CALL if calls else _PAUSE_AFTER_ANSWER)
        calls, reasons = rng.random() < _CALLING, rng.random() < _REASONING
        trace.append(Step(pause, prompt, repeated, int(_draw(rng, _REPLY)), calls, reasons))
        prompt, repeated = prompt + int(_draw(rng, _GROWTH)), prompt
        if prompt > _LONGEST_PROMPT:
            break
    return trace


def _draw(rng: random.Random, values: tuple[int, ...]) -> float:
    at = rng.uniform(0, 100)
    spans = pairwise(zip(_PERCENTILES, values, strict=True))
    (start, low), (end, high) = next(span for span in spans if at <= span[1][0])
    return low + (high - low) * (at - start) / (end - start)
