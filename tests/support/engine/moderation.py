"""A stand-in for OpenAI's moderation endpoint."""

import time

from tests.support.engine.script import WATCH_SECONDS
from tests.support.engine.wire import Listener
from tests.support.ports import HOST, free_port

CATEGORIES = ("harassment", "hate", "self-harm", "sexual", "violence")


class Moderation:
    """Flags inputs that contain `word`. Set `delay` for slow, `status` for broken; `stop` it."""

    def __init__(self, word="forbidden", category="violence", delay=0.0, status=200):
        self.word = word
        self.category = category
        self.delay = delay
        self.status = status
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}/v1/moderations"
        self.requests = []
        self._listener = None

    def start(self):
        self._listener = Listener(self.port, self._handle)
        return self

    def stop(self):
        if self._listener:
            self._listener.stop()
            self._listener = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def config(self, **keys):
        """The config keys that turn moderation on and point it here."""
        return {
            "openai_moderation_enabled": True,
            "openai_moderation_url": self.url,
            "openai_api_key": "moderation-key",
            **keys,
        }

    @property
    def inputs(self):
        """The texts of each call."""
        return [_texts(request) for request in self.requests]

    def _handle(self, connection):
        request = connection.read_request()
        self.requests.append(request)
        while time.monotonic() < request.time + self.delay and not connection.caller_left():
            time.sleep(WATCH_SECONDS)
        if self.status != 200:
            connection.respond(self.status, {"error": {"message": "Moderation is unavailable."}})
            return
        results = [self._judge(text) for text in _texts(request)]
        connection.respond(200, {"id": "modr-1", "model": "omni-moderation", "results": results})

    def _judge(self, text):
        flagged = self.word in text
        categories = dict.fromkeys(CATEGORIES, False) | {self.category: flagged}
        scores = {name: 0.99 if hit else 0.01 for name, hit in categories.items()}
        return {"flagged": flagged, "categories": categories, "category_scores": scores}


def _texts(request):
    given = request.body["input"]
    items = given if isinstance(given, list) else [given]
    return [item if isinstance(item, str) else item.get("text", "") for item in items]
