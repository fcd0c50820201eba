"""`echo` on an engine that has none, and `echo` with no token added, which few engines allow."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from llm_server.generation import Delta, Generation, Json
from llm_server.llm.base import Deltas, LLMBackend
from llm_server.text.stop_strings import StopFilter


def echoing(engine: LLMBackend, generation: Generation) -> Deltas:
    options = generation.options
    given = generation.batch or [generation.memory + generation.prompt]
    prompts = [prompt for prompt in given for _ in range(generation.n)]
    is_text = all(isinstance(prompt, str) for prompt in prompts)
    if is_text and options.logprobs is None:  # ours to do: some engines ignore it in silence
        options = replace(options, echo=False)
        prompts = [prompt[generation.pinned :] for prompt in prompts]  # without the admin's text
    if not options.echo_only:
        deltas = engine.generate(replace(generation, options=options))
        yield from deltas if options.echo else _after(prompts, deltas, generation.stop)
        return
    # The engine makes one token, which is then taken off.
    echoes = [Delta("", at, logprobs={}, finish_reason="length") for at in range(len(prompts))]
    # Only logprobs tell the text of a prompt that was given as token ids.
    asked = options if is_text else replace(options, logprobs=options.logprobs or 0)
    with closing(engine.generate(replace(generation, options=asked))) as deltas:
        for delta in deltas:
            _gather(echoes[delta.index], delta)
            echoes[-1].usage = delta.usage or echoes[-1].usage
    for echo, prompt in zip(echoes, prompts, strict=True):
        scores = {name: values[:-1] for name, values in (echo.logprobs or {}).items()}
        echo.text = prompt if isinstance(prompt, str) else "".join(scores.get("tokens", ()))
        echo.logprobs = None if options.logprobs is None else scores
        yield echo


def _after(prompts: Sequence[object], deltas: Deltas, stop: tuple[str, ...]) -> Deltas:
    """Each prompt waits for its first token, so that until then the request can still be refused
    or moved. Stop strings are enforced here, where the reply is still apart from the prompt."""
    unsent = dict(enumerate(prompts))
    filters = {index: StopFilter(stop) for index in unsent} if stop else {}
    with closing(deltas):
        for delta in deltas:
            has_begun = delta.text or delta.finish_reason
            if (stops := filters.get(delta.index)) and not stops.stopped:
                delta.text = stops.feed(delta.text) + (stops.flush() if delta.finish_reason else "")
                if stops.stopped:
                    delta.finish_reason, delta.stop_string = "stop", stops.matched
            if has_begun and delta.index in unsent:
                delta.text = f"{unsent.pop(delta.index)}{delta.text}"
            yield delta


def _gather(echo: Delta, delta: Delta) -> None:
    scores: Json = echo.logprobs or {}
    for name, values in (delta.logprobs or {}).items():
        scores.setdefault(name, []).extend(values or ())
    echo.logprobs = scores
