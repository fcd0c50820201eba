"""The Flask application."""

import logging

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException

from llm_server.errors import InternalError, InvalidRequest, ServerError
from llm_server.routes import kobold, openai, v1
from llm_server.routes.admin import api as admin_api
from llm_server.routes.general import openapi, operations, token_counts
from llm_server.routes.http.callers import Addresses, addresses
from llm_server.routes.http.context import error_response
from llm_server.routes.http.paths import PrefixedRoutes
from llm_server.routes.pages import add_pages
from llm_server.routes.pages.rendering import error_page, wants_page
from llm_server.services import Services

log = logging.getLogger(__name__)

# Their handlers refuse a blocked address themselves, in the client's dialect and with a row.
_GENERATING = frozenset(
    {
        "kobold.generate",
        "kobold.generate_stream",
        "ooba.stream",
        "openai.chat",
        "openai.completions",
    }
)


def create_app(services: Services) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.extensions["llm_server"] = services
    app.extensions["llm_server.addresses"] = Addresses()
    for api in (kobold, v1, openai, token_counts, operations, openapi):
        app.register_blueprint(api.blueprint)
    api_routes = [rule.rule for rule in app.url_map.iter_rules()]
    app.wsgi_app = PrefixedRoutes(app.wsgi_app, api_routes)  # type: ignore[method-assign]
    app.register_blueprint(admin_api.blueprint)
    add_pages(app)

    @app.before_request
    def refuse_blocked_addresses() -> None:
        settings = services.settings
        if settings.blocked_addresses and request.endpoint not in _GENERATING:
            addresses().refuse_if_blocked(addresses().caller(request.environ, settings), settings)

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
