"""What the OpenAI-compatible engines share. Subclasses hold the differences."""

import time
import uuid

from tests.support.engine import tokenizer
from tests.support.engine.flavours.base import Flavour
from tests.support.engine.wire import to_json

DONE = b"data: [DONE]\n\n"
NO_TEMPLATE = (
    "As of transformers v4.44, default chat template is no longer allowed, so you must provide "
    "a chat template if the tokenizer does not define one."
)
SYSTEM_NOT_FIRST = "System message must be at the beginning."
NO_MESSAGES = "Cannot apply chat template to an empty conversation. Provide at least one message."
JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


class Compatible(Flavour):
    stream_type = "text/event-stream; charset=utf-8"
    sends_headers_early = True
    sends_done = True

    def __init__(self, engine):
        super().__init__(engine)
        self.routes = {
            ("GET", "/health"): lambda *_: {"status": "ok"},
            ("GET", "/v1/models"): lambda *_: self.models(),
            ("POST", "/v1/completions"): self.complete,
            ("POST", "/v1/chat/completions"): self.complete,
        }

    def models(self):
        raise NotImplementedError

    def parse(self, request):
        """The `Job` of a completion or chat request; raises the engine's refusals."""
        raise NotImplementedError

    def events(self, generation):
        """The stream's events, without their envelope."""
        raise NotImplementedError

    def whole(self, generation, choices):
        """The blocking reply, without its envelope, from each choice's steps."""
        raise NotImplementedError

    def reported_model(self):
        return self.engine.model

    def model_of(self, generation):
        return self.reported_model()

    def complete(self, request, connection):
        job = self.parse(request)
        self.engine.generate(request, connection, job, self._stream if job.stream else self._block)

    def fail_stream(self, connection, status, message):
        connection.send_chunk(sse(self.error_body(status, message)))
        self._end(connection)

    def chat_prompt(self, messages, continuing=False):
        if not self.engine.has_chat_template:
            raise self.refusal(400, NO_TEMPLATE)
        late_system = any(message.get("role") == "system" for message in messages[1:])
        if late_system and self.engine.system_must_be_first:
            raise self.refusal(400, SYSTEM_NOT_FIRST)
        return tokenizer.apply_template(messages, continuing)

    def _stream(self, generation):
        connection = generation.connection
        connection.stream_type = self.stream_type
        if self.sends_headers_early:
            connection.start_stream()
        envelope = self._envelope(generation, "chat.completion.chunk")
        for event in self.events(generation):
            connection.send_chunk(sse(envelope | event))
        self._end(connection)

    def _end(self, connection):
        if self.sends_done:
            connection.send_chunk(DONE)
        connection.end_stream()

    def _block(self, generation):
        choices = [[] for _ in generation.job.prompts]
        for step in generation.steps():
            choices[step.index].append(step)
        envelope = self._envelope(generation, "chat.completion")
        generation.connection.respond(200, envelope | self.whole(generation, choices))

    def _envelope(self, generation, chat_object):
        chat = is_chat(generation.request)
        return {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex[:16]}",
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": self.model_of(generation),
        }


def sse(event):
    return b"data: %b\n\n" % to_json(event)


def is_chat(request):
    return request.route.endswith("/chat/completions")


def stream_option(generation, name):
    return bool((generation.body.get("stream_options") or {}).get(name))


def raw_prompts(prompt):
    """`prompt` may be text, token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    if prompt and isinstance(prompt[0], int):
        return [tokenizer.decode(prompt)]
    return [text for item in prompt for text in raw_prompts(item)]


def has_image(messages):
    lists = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return any(part.get("type") == "image_url" for parts in lists for part in parts)


def unknown_schema_type(body):
    wrapper = (body.get("response_format") or {}).get("json_schema") or {}
    kind = (wrapper.get("schema") or {}).get("type", "object")
    return kind if isinstance(kind, str) and kind not in JSON_TYPES else None


def delta_of(step):
    if step.delta is not None:
        return step.delta
    return {"content": step.text} if step.is_token or step.text else {}


def text_of(steps):
    return "".join(step.text for step in steps)


def message_of(steps):
    """The message that a choice's deltas add up to."""
    message = {"role": "assistant", "content": text_of(steps)}
    calls = {}
    for delta in (step.delta for step in steps if step.delta):
        for name in ("reasoning", "reasoning_content", "refusal"):
            if delta.get(name):
                message[name] = message.get(name, "") + delta[name]
        for part in delta.get("tool_calls", []):
            empty = {"id": part.get("id"), "type": "function", "function": {}}
            function = calls.setdefault(part["index"], empty)["function"]
            for name, text in part.get("function", {}).items():
                function[name] = function.get(name, "") + text
    return message | ({"tool_calls": list(calls.values())} if calls else {})


def logprobs_wanted(generation):
    """How many alternatives to list for each token; None for no logprobs at all."""
    body = generation.body
    if is_chat(generation.request):
        return (body.get("top_logprobs") or 0) if body.get("logprobs") else None
    return body.get("logprobs")


def alternatives(token, count):
    return {token + "'" * rank: -0.5 - rank for rank in range(count)}


def chat_logprobs(generation, steps):
    count = logprobs_wanted(generation)
    tokens = [step.text for step in steps if step.is_token]
    if count is None or not tokens:
        return None

    def entry(token, logprob):
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    def top(token):
        return [entry(*alternative) for alternative in alternatives(token, count).items()]

    return {"content": [entry(token, -0.5) | {"top_logprobs": top(token)} for token in tokens]}
