"""The Flask application."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from types import MappingProxyType
from typing import Any

from flask import Flask, Request, Response, request
from werkzeug.exceptions import HTTPException
from werkzeug.routing import MapAdapter

from llm_server.errors import InternalError, InvalidRequest, ServerError
from llm_server.routes.admin import api as admin_api
from llm_server.routes.description import Dialect
from llm_server.routes.dialects import DIALECTS
from llm_server.routes.http.callers import Addresses, addresses
from llm_server.routes.http.context import error_response
from llm_server.routes.http.paths import PrefixedRoutes
from llm_server.routes.http.receiving import hang_up_if_unread, release_reservation
from llm_server.routes.pages import add_pages
from llm_server.routes.pages.rendering import error_page, wants_page
from llm_server.services import Services

log = logging.getLogger(__name__)


class _Flask(Flask):
    """Skips two of Flask's steps that do nothing for us, and took 3% of a request's CPU."""

    posted: Mapping[str, MapAdapter] = MappingProxyType({})  # by path

    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func

    def create_url_adapter(self, request: Request | None) -> MapAdapter | None:
        known = self.posted.get(request.path) if request and request.method == "POST" else None
        return known or super().create_url_adapter(request)


def create_app(services: Services, dialects: Sequence[Dialect] = DIALECTS) -> Flask:
    app = _Flask(__name__, static_folder=None)
    app.extensions["llm_server"] = services
    app.extensions["llm_server.addresses"] = Addresses()
    app.extensions["llm_server.dialects"] = dialects
    for dialect in dialects:
        app.register_blueprint(dialect.blueprint)
    operations = chain.from_iterable(api.by_endpoint().items() for api in dialects)
    generating = {name for name, operation in operations if operation.generates}
    routes = {rule.rule for rule in app.url_map.iter_rules()}
    fetched = {rule.rule for rule in app.url_map.iter_rules() if "GET" in (rule.methods or ())}
    posted = routes - fetched
    app.wsgi_app = PrefixedRoutes(app.wsgi_app, routes, posted)  # type: ignore[method-assign]
    bind = partial(app.url_map.bind, "", default_method="POST")
    app.posted = {path: bind(path_info=path) for path in posted}
    app.register_blueprint(admin_api.blueprint)
    add_pages(app)

    @app.before_request
    def refuse_blocked_addresses() -> None:
        settings = services.settings
        has_blocks = settings.blocked_addresses or services.access.blocks
        if has_blocks and request.endpoint not in generating and request.endpoint != "pages.static":
            addresses().refuse_if_blocked(addresses().caller(request.environ, settings), settings)

    app.after_request(hang_up_if_unread)
    app.teardown_request(release_reservation)
    app.register_error_handler(ServerError, error_response)
    app.register_error_handler(HTTPException, _routing_error)
    app.register_error_handler(Exception, _unexpected_error)
    return app


def _routing_error(problem: HTTPException) -> Response:
    allowed = ", ".join(sorted(getattr(problem, "valid_methods", None) or ()))
    messages = {
        404: "There is no such route. /openapi.json lists them.",
        405: f"This route takes only {allowed}.",
    }
    status = problem.code or 400
    message = messages.get(status, problem.description or problem.name)
    error = InvalidRequest(message, code=problem.name.lower().replace(" ", "_"))
    error.status = status
    response = error_page(error) if wants_page() else error_response(error)
    if allowed:
        response.headers["Allow"] = allowed
    return response


def _unexpected_error(problem: Exception) -> Response:
    log.error("%s failed.", request.endpoint, exc_info=problem)
    return error_response(InternalError())
