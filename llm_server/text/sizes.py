"""How much memory a request takes while it waits."""

import sys
from itertools import chain
from typing import Any

from llm_server.generation import Generation


def footprint(generation: Generation) -> int:
    size = sum(map(sys.getsizeof, (generation.prompt, generation.memory)))
    level: list[Any] = [generation.messages, generation.batch, generation.options]
    level += [generation.samplers, list(generation.stop)]
    while level:
        size += sum(map(sys.getsizeof, level))
        containers = [
            it.values() if type(it) is dict else it for it in level if type(it) in (dict, list)
        ]
        level = list(chain.from_iterable(containers))
    return size
