"""OpenAI's replies with nothing added, for engines that differ mostly in what they take."""

from dataclasses import replace

from tests.support.engine import tokenizer
from tests.support.engine.flavours import compatible
from tests.support.engine.flavours.base import as_list, given, is_number
from tests.support.engine.flavours.compatible import Compatible, is_chat, stream_option
from tests.support.engine.generation import Job


class Plain(Compatible):
    def read(self, request):
        if not isinstance(request.body, dict):
            raise self.invalid("body", "JSON decode error")
        return given(request.body)

    def invalid(self, name, problem):
        return self.refusal(400, f"{name}: {problem}")

    def check_ranges(self, body, ranges):
        for name, (allows, rule) in ranges.items():
            if name in body and not (is_number(body[name]) and allows(body[name])):
                raise self.invalid(name, f"must be {rule}, got {body[name]}.")

    def prompt_of(self, request, body, continuing=False):
        needed = "messages" if is_chat(request) else "prompt"
        if not body.get(needed):
            raise self.invalid(needed, "Field required")
        if is_chat(request):
            return self.chat_prompt(body["messages"], continuing)
        return compatible.raw_prompts(body["prompt"])[0]

    def job(self, body, prompt, max_tokens, copies=1):
        return Job(
            prompts=[prompt] * copies,
            prompt_tokens=tokenizer.count(prompt),
            max_tokens=max_tokens,
            stream=bool(body.get("stream")),
            stops=[stop for stop in as_list(body.get("stop")) if stop],
        )

    def events(self, generation):
        begun = set()
        for step in generation.steps():
            if step.index not in begun and is_chat(generation.request):
                begun.add(step.index)
                yield from self.opening(step.index)
            if step.text or step.delta:
                yield self.event(generation, replace(step, finish_reason=None))
            if step.finish_reason:
                yield self.event(generation, replace(step, text="", delta=None, is_token=False))
        if stream_option(generation, "include_usage"):
            yield {"choices": [], "usage": generation.usage()}

    def opening(self, index):
        delta = {"role": "assistant", "content": ""}
        yield {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}

    def delta(self, step):
        return compatible.delta_of(step)

    def event(self, generation, step):
        chat = is_chat(generation.request)
        content = {"delta": self.delta(step)} if chat else {"text": step.text}
        return {"choices": [self._choice(generation, [step]) | content]}

    def whole(self, generation, choices):
        def content(steps):
            if is_chat(generation.request):
                return {"message": compatible.message_of(steps)}
            return {"text": compatible.text_of(steps)}

        return {
            "choices": [self._choice(generation, steps) | content(steps) for steps in choices],
            "usage": generation.usage(),
        }

    def _choice(self, generation, steps):
        choice = {"index": steps[-1].index, "finish_reason": steps[-1].finish_reason}
        logprobs = is_chat(generation.request) and compatible.chat_logprobs(generation, steps)
        return choice | ({"logprobs": logprobs} if logprobs else {})


def asked_tokens(body):
    return body.get("max_completion_tokens", body.get("max_tokens"))


def ends_with_assistant(messages):
    return bool(messages) and messages[-1].get("role") == "assistant"
