"""The pages for people: the status page, an invite's, a member's own, and the admin pages."""

from flask import Blueprint, Flask

from llm_server.errors import ServerError
from llm_server.routes.pages import admin, formats, idempotency, join, login, me, status
from llm_server.routes.pages.rendering import error_page

blueprint = Blueprint(
    "pages", __name__, "static", static_url_path="/static", template_folder="templates"
)
blueprint.register_blueprint(status.blueprint)
blueprint.register_blueprint(join.blueprint)
blueprint.register_blueprint(login.blueprint)
blueprint.register_blueprint(me.blueprint)
blueprint.register_blueprint(admin.blueprint)
blueprint.register_error_handler(ServerError, error_page)


def add_pages(app: Flask) -> None:
    app.register_blueprint(blueprint)
    jinja = app.jinja_env
    jinja.trim_blocks = jinja.lstrip_blocks = True
    jinja.filters.update({function.__name__: function for function in formats.FILTERS})
    jinja.globals.update(chart=formats.chart, new_form_id=idempotency.new_form_id)
