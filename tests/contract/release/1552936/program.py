"""Extends release 1552936 as its docs/architecture.md describes. It stands for code that others
have written, so it never changes: if it stops working, mend the server.

    gunicorn -k gevent program:app
"""

from contextlib import closing
from dataclasses import replace

import orjson
from flask import Blueprint, Response
from llm_server.routes.body import validated
from llm_server.routes.context import json_response
from llm_server.routes.fields import GenerationFields

from llm_server import sampling
from llm_server.generation import Choice, Delta, Failed, Finished, Generation
from llm_server.llm import detection
from llm_server.llm.base import LLMBackend
from llm_server.llm.vllm import VLLMBackend
from llm_server.routes.kobold.handler import KoboldHandler
from llm_server.routes.openai.chat import ChatHandler
from llm_server.routes.openai.completions import CompletionHandler
from llm_server.routes.request_handler import RequestHandler
from llm_server.runtime.hosted import hosted_app

DETAILS = {
    "prompt_tokens_details": {"cached_tokens": 2, "audio_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 1},
}


def shouted(delta):
    """A new Delta, made from every field of the engine's."""
    assert isinstance(delta, Delta), delta
    extra = delta.extra
    if extra and "reasoning" in extra:
        extra = extra | {"reasoning": extra["reasoning"].upper()}
    usage = delta.usage and delta.usage | DETAILS
    return Delta(delta.text.upper(), delta.index, extra, delta.logprobs, delta.finish_reason, usage)


class ShoutingVLLM(VLLMBackend):
    def generate(self, generation):
        with closing(super().generate(generation)) as deltas:
            yield from map(shouted, deltas)


class ShoutingWrapper(LLMBackend):
    mode = "openai"
    rules = sampling.VLLM

    def __init__(self, settings, transport):
        super().__init__(settings, transport)
        self.inner = VLLMBackend(settings, transport)

    def probe(self):
        return self.inner.probe()

    def generate(self, generation):
        with closing(self.inner.generate(replace(generation, stop=()))) as deltas:
            yield from map(shouted, deltas)


class StoryFields(GenerationFields):
    prompt: str
    live: bool = False
    takes: int = 1
    odds: bool = False


class StoryHandler(RequestHandler):
    api = "story"
    heartbeat = 0.1

    def parse(self, body) -> Generation:
        fields = validated(StoryFields, body)
        self.streaming = fields.live
        generation = fields.generation(self.settings)
        generation.messages = [{"role": "user", "content": fields.prompt}]
        generation.n = fields.takes
        if fields.odds:
            generation.options |= {"logprobs": True, "top_logprobs": 0}
        return generation

    def render(self, result):
        assert isinstance(result, Finished), result
        assert all(isinstance(choice, Choice) for choice in result.choices), result
        assert type(result.usage) is dict, result
        job = self.job
        return {
            "kind": "finished",
            "takes": [
                {
                    "index": choice.index,
                    "text": choice.text,
                    "finish_reason": choice.finish_reason,
                    "extra": choice.extra,
                    "logprobs": choice.logprobs,
                }
                for choice in result.choices
            ],
            "usage": result.usage,
            "job": {
                "id": job.id,
                "api": job.api,
                "url": job.url,
                "model": job.model,
                "address": job.caller.address,
                "max_tokens": job.generation.max_tokens,
                "text": job.reply.text,
                "tokens": job.reply.tokens,
                "ended": job.ended,
                "cancellation": job.cancellation,
                "position": job.position,
                "backend_label": job.backend_label,
                "backend_url": job.backend_url,
                "backend_status": job.backend_status,
            },
            "times": {
                "received": job.received,
                "started": job.started,
                "first_token": job.reply.first_token,
                "queue_time": job.queue_time,
                "estimated_wait": job.estimated_wait,
            },
        }

    def render_event(self, event):
        if isinstance(event, Delta):
            data = {
                "kind": "delta",
                "index": event.index,
                "text": event.text,
                "extra": event.extra,
                "logprobs": event.logprobs,
            }
        elif isinstance(event, Finished):
            data = self.render(event)
        elif isinstance(event, Failed):
            data = {"kind": "failed", "code": event.error.code, "so_far": self.job.reply.text}
        else:
            data = {"kind": repr(event)}
        return b"data: %b\n\n" % orjson.dumps(data)

    def render_error(self, error) -> Response:
        return json_response({"sorry": error.code, "field": error.field}, error.status)

    def success_headers(self):
        return {"X-Wait": f"{self.job.estimated_wait:.0f}"}


def _stamping(render):
    return lambda self, result: render(self, result) | {"stamp": result.choices[0].finish_reason}


CompletionHandler.render = _stamping(CompletionHandler.render)


class SignedKobold(KoboldHandler):
    def parse(self, body):
        self.streaming = body.get("live", False)
        return super().parse(body)

    def render(self, result):
        return super().render(result) | {"signed": result.choices[0].text}

    def render_event(self, event):
        if isinstance(event, Delta):
            event = replace(event, text=f"<{event.text}>")
        elif isinstance(event, Finished):
            signature = Delta(f" ({event.usage['completion_tokens']} tokens)")
            return super().render_event(signature) + super().render_event(event)
        return super().render_event(event)


class SignedChat(ChatHandler):
    def render_delta(self, delta):
        assert isinstance(delta, Delta), delta
        return super().render_delta(delta) | {"signed": [delta.text, delta.extra or {}]}

    def render_choice(self, choice):
        assert isinstance(choice, Choice), choice
        return super().render_choice(choice) | {"signed": [choice.text, choice.extra]}


blueprint = Blueprint("program", __name__)


@blueprint.post("/story")
def story():
    return StoryHandler().handle()


@blueprint.post("/signed-kobold")
def signed_kobold():
    return SignedKobold().handle()


@blueprint.post("/signed-chat")
def signed_chat():
    return SignedChat().handle()


# The config takes only the release's own modes, so these stand in for two of them.
detection.BACKENDS["vllm"] = ShoutingVLLM
detection.BACKENDS["openai"] = ShoutingWrapper

app = hosted_app()
app.register_blueprint(blueprint)
