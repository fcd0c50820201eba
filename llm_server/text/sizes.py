"""How much memory a request takes while it waits."""

import sys
from collections.abc import Callable
from itertools import chain
from typing import Any

from llm_server.generation import Generation
from llm_server.text.openai_options import option_fields

_MANY = 50_000


def footprint(generation: Generation) -> int:
    parts = [generation.prompt, generation.memory, generation.messages, generation.batch]
    return size_of([*parts, option_fields(generation), generation.samplers, list(generation.stop)])


def size_of(value: object, pause: Callable[[], None] = lambda: None) -> int:
    """Of parsed JSON. That can be forty times its text, and one emoji quadruples a string."""
    size = 0
    level: list[Any] = [value]
    while level:
        objects = [it for it in level if type(it) is dict]
        arrays = [it for it in level if type(it) is list]
        names = set(chain.from_iterable(objects))  # the parsers share those that repeat
        size += sum(map(sys.getsizeof, chain(level, names)))
        level = list(chain.from_iterable(chain(arrays, map(dict.values, objects))))
        if len(level) > _MANY:
            pause()
    return size
