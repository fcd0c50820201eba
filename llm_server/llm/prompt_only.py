"""What the two old APIs share: one raw prompt in, bare text out."""

from abc import abstractmethod
from collections.abc import Generator
from contextlib import closing, suppress

from llm_server import sampling
from llm_server.errors import MALFORMED, BackendError
from llm_server.generation import Delta, Generation, Json
from llm_server.llm.base import Deltas, LLMBackend
from llm_server.text.fitting import estimate_tokens
from llm_server.wire.failures import NoChatTemplate

Pieces = Generator[str, None, None]


class PromptOnlyBackend(LLMBackend):
    supports = frozenset({"beams", "prefill"})

    @abstractmethod
    def pieces(self, body: Json, max_tokens: int) -> Pieces:
        """Yields the new text a token at a time. `body` holds the prompt and the samplers."""

    def recognises(self, listed: list[Json] | None) -> bool:
        with suppress(BackendError, *MALFORMED):
            return listed is None and bool(self.probe())
        return False

    def count_prompt(self, generation: Generation) -> int | None:
        if generation.messages is not None:
            raise NoChatTemplate  # so that it is counted with its markers
        return super().count_prompt(generation)

    def generate(self, generation: Generation) -> Deltas:
        if generation.messages is not None:
            raise NoChatTemplate
        body = sampling.translate(generation.samplers, self.rules)
        body["prompt"] = generation.memory + generation.prompt
        count = 0
        with closing(self.pieces(body, generation.max_tokens)) as pieces:
            for piece in pieces:
                count += 1
                yield Delta(piece)
        if count == 1:  # a reply that could not be streamed comes in one piece
            count = min(estimate_tokens(Generation(piece)), generation.max_tokens)
        reason = "length" if count >= generation.max_tokens else "stop"
        yield Delta("", finish_reason=reason, usage={"completion_tokens": count})
