"""`echo` on an engine that has none, and `echo` with no token added, which few engines allow."""

from contextlib import closing
from dataclasses import replace

from llm_server.generation import ECHO_ONLY, Delta, Generation, Json
from llm_server.llm.base import Deltas, LLMBackend
from llm_server.wire.failures import LacksFeature


def echoing(engine: LLMBackend, generation: Generation) -> Deltas:
    options = generation.options
    prompts = [
        it
        for it in generation.batch or [generation.memory + generation.prompt]
        for _ in range(generation.n)
    ]
    is_text = all(isinstance(prompt, str) for prompt in prompts)
    if "echo" in engine.lacks:
        if "logprobs" in options or not is_text:
            raise LacksFeature("This model's engine cannot echo logprobs or token ids.", "echo")
        yield from (Delta(str(prompt), index) for index, prompt in enumerate(prompts))
    if ECHO_ONLY not in options:
        yield from engine.generate(generation)
        return
    # The engine makes one token, which is then taken off.
    echoes = [
        Delta("", index, logprobs={}, finish_reason="length") for index in range(len(prompts))
    ]
    asked = options if is_text else {"logprobs": 0} | options  # only they tell the token's text
    with closing(engine.generate(replace(generation, options=asked))) as deltas:
        for delta in deltas:
            _gather(echoes[delta.index], delta)
            echoes[-1].usage = delta.usage or echoes[-1].usage
    for echo, prompt in zip(echoes, prompts, strict=True):
        scores = {name: values[:-1] for name, values in (echo.logprobs or {}).items()}
        text = prompt if isinstance(prompt, str) else "".join(scores.get("tokens", ()))
        echo.text = "" if "echo" in engine.lacks else text
        echo.logprobs = scores if "logprobs" in options else None
        yield echo


def _gather(echo: Delta, delta: Delta) -> None:
    scores: Json = echo.logprobs or {}
    for name, values in (delta.logprobs or {}).items():
        scores.setdefault(name, []).extend(values or ())
    echo.logprobs = scores
