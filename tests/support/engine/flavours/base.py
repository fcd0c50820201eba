"""What every flavour shares: routing and refusing."""

from dataclasses import dataclass

from tests.support.engine.wire import HangUp


class Refusal(Exception):
    def __init__(self, status, body):
        self.status = status
        self.body = body


class Flavour:
    """A route takes the request and its connection. It returns a 200's body, or answers itself."""

    unfinished_event = b'data: {"choices":[{"index":0,"text":"'

    @dataclass
    class Quirks:
        """The settings that only this flavour has."""

    def __init__(self, engine):
        self.engine = engine
        self.routes = {}  # by (method, path)

    def entry(self):
        """Where its entry in the config differs from the usual one."""
        return {}

    def path_of(self, request):
        return request.path

    def handle(self, request, connection):
        try:
            self.check_access(request)
            route = self.routes.get((request.method, self.path_of(request)), self.no_route)
            body = route(request, connection)
        except Refusal as refusal:
            connection.respond(refusal.status, refusal.body)
        else:
            if body is not None:
                connection.respond(200, body)

    def check_access(self, request):
        if not self.engine.healthy and not request.path.startswith("/stand-in/"):
            raise self.refusal(503, "Loading model")

    def has_key(self, request):
        key = self.engine.api_key
        return not key or request.headers.get("authorization") == f"Bearer {key}"

    def no_route(self, request, connection):
        if any(path == request.path for _, path in self.routes):
            raise Refusal(405, {"detail": "Method Not Allowed"})
        raise Refusal(404, {"detail": "Not Found"})

    def refusal(self, status, message, **details):
        return Refusal(status, self.error_body(status, message, **details))

    def error_body(self, status, message):
        return {"detail": message}

    def fail_stream(self, connection, status, message):
        """An engine with no error event just breaks off."""
        raise HangUp


def given(body):
    """The fields of a body that are not null."""
    return {name: value for name, value in body.items() if value is not None}


def as_list(stop):
    return [stop] if isinstance(stop, str) else list(stop or [])


def is_number(value):
    return isinstance(value, int | float)


def has_lone_surrogate(text):
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False
