"""Released functions and aliases that the core no longer needs."""

from collections.abc import Callable, Iterator
from typing import Literal

from llm_server.wire.answers import AnswerParser

Mode = Literal["vllm", "llamacpp", "openai", "vllm-legacy", "oobabooga"]


def dechunked(data: bytes, receive: Callable[[], bytes]) -> Iterator[bytes]:
    answer = AnswerParser()
    yield answer.feed(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + data)
    while not answer.is_whole:
        yield answer.feed(receive())
