"""text-generation-webui's API of 2023, from its source: there is no recording."""

import json
from dataclasses import replace

from tests.support.engine import tokenizer
from tests.support.engine.flavours.base import Flavour, Refusal, as_list
from tests.support.engine.generation import Job
from tests.support.engine.websocket import WebSocket
from tests.support.engine.wire import HangUp


class Oobabooga(Flavour):
    unfinished_event = b'{"event": "text_stream", "text": "'

    def __init__(self, engine):
        super().__init__(engine)
        self.routes = {
            ("GET", "/api/v1/model"): self.model,
            ("GET", "/api/v1/stream"): self.stream,
            ("POST", "/api/v1/generate"): self.generate,
            ("POST", "/api/v1/token-count"): self.token_count,
            ("POST", "/api/v1/stop-stream"): self.stop_stream,
        }

    def check_access(self, request):
        """There is no key, and an unloaded model shows only in the answers."""

    def no_route(self, request, connection):
        raise Refusal(404, "<html><body><h1>Error response</h1></body></html>")

    def model(self, request, connection):
        return {"result": self.engine.model if self.engine.healthy else "None"}

    def token_count(self, request, connection):
        return {"results": [{"tokens": tokenizer.count(request.body["prompt"])}]}

    def stop_stream(self, request, connection):
        for generation in self.engine.running:
            generation.stop_requested = True
        return {"results": "success"}

    def generate(self, request, connection):
        job = self._parse(request.body, stream=False)
        if job is None:
            return ""  # the 200 goes out before any work
        if not self.engine.healthy:
            return {"results": [{"text": ""}]}
        return self.engine.generate(request, connection, job, self._send_whole)

    def stream(self, request, connection):
        on_stream_port = connection.local_port == self.engine.stream_port
        if not on_stream_port or "sec-websocket-key" not in request.headers:
            self.no_route(request, connection)
        websocket = WebSocket(connection)
        while True:
            message = replace(request, method="WEBSOCKET", raw=websocket.receive())
            self.engine.requests.append(message)
            job = self._parse(message.body, stream=True)
            if job is None:
                raise HangUp
            if self.engine.healthy:
                self.engine.generate(message, websocket, job, self._send_frames)
            else:
                _send_frame(websocket, event="stream_end", message_num=0)

    def _parse(self, body, stream):
        if not isinstance(body, dict) or not isinstance(body.get("prompt"), str):
            return None
        limit = body.get("max_new_tokens", 200)
        room = max(body.get("truncation_length", 2048) - limit, 1)
        kept = tokenizer.split(body["prompt"])[-room:]  # a long prompt silently loses its start
        return Job(["".join(kept)], len(kept), limit, stream, as_list(body.get("stopping_strings")))

    def _send_whole(self, generation):
        text = "".join(step.text for step in generation.steps())
        generation.connection.respond(200, {"results": [{"text": text}]})

    def _send_frames(self, generation):
        websocket, sent = generation.connection, 0
        for step in generation.steps():
            if step.text:
                _send_frame(websocket, event="text_stream", message_num=sent, text=step.text)
                sent += 1
        _send_frame(websocket, event="stream_end", message_num=sent)


def _send_frame(websocket, **frame):
    websocket.send_chunk(json.dumps(frame).encode())
