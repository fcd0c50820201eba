"""Released functions and aliases that the core no longer needs."""

from collections.abc import Callable, Iterator
from typing import Literal

from llm_server.generation import Generation
from llm_server.text.fitting import Counter, fitted
from llm_server.wire.answers import AnswerParser

Mode = Literal["vllm", "llamacpp", "openai", "vllm-legacy", "oobabooga"]


def dechunked(data: bytes, receive: Callable[[], bytes]) -> Iterator[bytes]:
    answer = AnswerParser()
    yield answer.feed(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + data)
    while not answer.is_whole:
        yield answer.feed(receive())


def fit(generation: Generation, context: int, count: Counter, reserve: int) -> Generation:
    return fitted(generation, context, count, reserve).generation
