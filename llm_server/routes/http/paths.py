"""Lets every API route answer under whichever prefix a user typed, and to browsers anywhere.

Model names contain slashes, and `openai/gpt-oss-20b` is one, so Flask's router cannot do this.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import Model

PREFIX = "llm_server.prefix"  # what stood before the route, without any key
PATH_KEY = "llm_server.key"
FORCE_CLOSE = "llm_server.force_close"  # has gunicorn say that the connection ends

_BEFORE_ENDPOINT = "llm_server.before_endpoint"  # the same, if a whole endpoint was the base URL
_FILLER = ("api", "openai", "v1")
_MAX_FILLER = 3
_MAX_ROUTE = 4  # segments
_ONE_MODEL = re.compile(r"(.*?)(?:/v1)?/models/(.+)")
_CORS = (("Access-Control-Allow-Origin", "*"), ("Access-Control-Expose-Headers", "*"))


class PrefixedRoutes:
    def __init__(
        self, app: WSGIApplication, routes: Collection[str], posted: Collection[str] = ()
    ) -> None:
        self._app = app
        self._posted = frozenset(posted)
        self._routes = frozenset(routes)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        response = getattr(start_response, "__self__", None)
        environ[FORCE_CLOSE] = getattr(response, "force_close", None)
        segments = [segment for segment in environ["PATH_INFO"].split("/") if segment]
        if segments[:1] == ["key"] and len(segments) > 1:
            environ[PATH_KEY], segments = segments[1], segments[2:]
        if segments[:1] in (["admin"], ["static"]):
            return self._app(environ, start_response)
        if environ["REQUEST_METHOD"] == "OPTIONS":
            return _preflight(environ, start_response)
        prefix, environ["PATH_INFO"] = self._split(segments, environ["REQUEST_METHOD"])
        environ[PREFIX] = prefix = prefix.encode("latin-1").decode(errors="replace")
        environ[_BEFORE_ENDPOINT] = self._before_endpoint(prefix)

        def with_cors(
            status: str, headers: list[tuple[str, str]], *error: Any
        ) -> Callable[..., Any]:
            return start_response(status, [*headers, *_CORS], *error)

        return self._app(environ, with_cors)

    def _before_endpoint(self, prefix: str) -> str:
        segments = prefix.removesuffix("/v1").removesuffix("/api").split("/")
        for at in range(max(len(segments) - _MAX_ROUTE, 0), len(segments)):
            if "/" + "/".join(segments[at:]) in self._routes:
                return "/".join(segments[:at])
        return prefix

    def _split(self, segments: list[str], method: str) -> tuple[str, str]:
        path = "/" + "/".join(segments)
        for at in range(max(len(segments) - _MAX_ROUTE, 0), len(segments)):
            if (route := "/" + "/".join(segments[at:])) in self._routes:
                if method == "GET" and route in self._posted and _ONE_MODEL.fullmatch(path):
                    break  # a model may be called "rerank"
                return "/".join(segments[:at]), route
        if match := _ONE_MODEL.fullmatch(path):
            return match[1].lstrip("/"), f"/v1/models/{match[2]}"
        return "", path


def _preflight(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    has_body = environ.get("CONTENT_LENGTH", "0") != "0" or "HTTP_TRANSFER_ENCODING" in environ
    if has_body and environ[FORCE_CLOSE]:  # or gunicorn would read it, whatever its size
        environ[FORCE_CLOSE]()
    asked = environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "")
    names = re.findall(r"[\w-]+", asked, re.ASCII) or ["authorization", "content-type", "x-api-key"]
    # With these, a page could pass for our own one behind a proxy.
    names = [name for name in names if not name.lower().startswith("x-forwarded-")]
    headers = [
        *_CORS,
        ("Access-Control-Allow-Methods", "GET, POST, OPTIONS"),
        ("Access-Control-Allow-Headers", ", ".join(names)),
        ("Access-Control-Allow-Private-Network", "true"),  # a hosted client, a server at home
        ("Access-Control-Max-Age", "86400"),
    ]
    start_response("204 No Content", headers)
    return []


def model_in_url(environ: WSGIEnvironment, cluster: Cluster) -> Model | None:
    """Returns None if the URL names no model. Raises if it names one that is unknown."""
    prefix: str = environ.get(PREFIX, "")
    for name in chain(_readings(prefix), _readings(environ.get(_BEFORE_ENDPOINT, prefix))):
        if not name:
            return None
        if model := cluster.find(name):
            return model
    raise cluster.unknown_model()


def _readings(prefix: str) -> Iterator[str]:
    yield prefix
    segments = prefix.split("/")
    for dropped in range(1, min(len(segments), _MAX_FILLER) + 1):
        for start in range(dropped + 1):
            end = len(segments) - (dropped - start)
            if all(segment in _FILLER for segment in segments[:start] + segments[end:]):
                yield "/".join(segments[start:end])
