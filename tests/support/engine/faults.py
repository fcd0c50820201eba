"""Ways for a generation to go wrong. Hand one to `Engine.fail`.

Those with `after` strike once that many tokens are out; the others take the place of the answer.
"""

from dataclasses import dataclass

from tests.support.engine.wire import HangUp

ENGINE_DIED = "EngineCore encountered an issue. See stack trace (above) for the root cause."


class Fault:
    after = None
    lasts = False  # whether the generation counts as running until the caller leaves

    def strike(self, generation, flavour):
        raise NotImplementedError


@dataclass
class Status(Fault):
    """Answer with a status. `message` goes in the engine's own error shape; `body` replaces it."""

    status: int = 500
    body: object = None
    message: str = "The engine failed."
    headers: dict | None = None

    def strike(self, generation, flavour):
        body = flavour.error_body(self.status, self.message) if self.body is None else self.body
        generation.connection.respond(self.status, body, self.headers)


@dataclass
class Html(Fault):
    """Answer with a page, as a proxy in front of the engine would."""

    status: int = 200

    def strike(self, generation, flavour):
        page = f"<html><body><h1>Bad Gateway</h1><p>{flavour.engine.url}</p></body></html>"
        generation.connection.respond(self.status, page, {"Content-Type": "text/html"})


@dataclass
class Redirect(Fault):
    """Point to `/redirected` on this engine, so that `Engine.requests` shows who followed."""

    status: int = 307

    def strike(self, generation, flavour):
        location = f"{flavour.engine.url}/redirected"
        generation.connection.respond(self.status, "", {"Location": location})


class Reset(Fault):
    """Read the request, then reset the connection."""

    def strike(self, generation, flavour):
        generation.connection.reset()


@dataclass
class Die(Fault):
    """Close the connection in the middle of the response."""

    after: int = 0

    def strike(self, generation, flavour):
        raise HangUp


@dataclass
class EndEarly(Fault):
    """End the response properly, but with no finish reason."""

    after: int = 0

    def strike(self, generation, flavour):
        generation.connection.end_stream()


@dataclass
class Silence(Fault):
    """Make no more tokens until the caller leaves; with `comments`, keep bytes flowing."""

    after: int = 0
    comments: bool = False
    lasts = True

    def strike(self, generation, flavour):
        while True:
            generation.pause(0.2)
            if self.comments:
                generation.connection.send_chunk(b": keep-alive\n\n")


@dataclass
class ErrorEvent(Fault):
    """Report an error inside the 200 stream, the way this engine does."""

    after: int = 0
    message: str = ENGINE_DIED
    status: int = 500

    def strike(self, generation, flavour):
        if generation.job.stream:
            flavour.fail_stream(generation.connection, self.status, self.message)
        else:
            Status(self.status, message=self.message).strike(generation, flavour)


@dataclass
class CutOff(Fault):
    """Send half an event, then end the response."""

    after: int = 0

    def strike(self, generation, flavour):
        generation.connection.send_chunk(flavour.unfinished_event)
        generation.connection.end_stream()


@dataclass
class EndlessLine(Fault):
    """Send an event that never ends."""

    after: int = 0
    mebibytes: int = 256  # then silence, so that a reader with no limit cannot sink the machine
    lasts = True

    def strike(self, generation, flavour):
        generation.connection.send_chunk(flavour.unfinished_event)
        for _ in range(self.mebibytes * 16):
            generation.connection.send_chunk(b"x" * 2**16)
        Silence().strike(generation, flavour)
