"""Usage for any dates, on a page and as CSV."""

from flask import Response

from llm_server.database.browsing import MAX_TIMED
from llm_server.errors import InvalidRequest
from llm_server.generation import Json
from llm_server.routes.admin import actions, members
from llm_server.routes.pages.admin.form_responses import reworded
from llm_server.routes.pages.admin.login import blueprint
from llm_server.routes.pages.rendering import page


@blueprint.get("/usage")
def usage() -> Response:
    wanted, names = _wanted(), members.key_names()
    try:
        report = actions.usage(wanted, also_by=["model"])
    except InvalidRequest as error:
        worded = reworded(error, {"since": "From", "until": "Until"})
        return page("admin/usage.html", worded, usage=None, wanted=wanted, names=names)
    return page(
        "admin/usage.html",
        usage=report,
        wanted=wanted,
        groups=actions.usage_filter(wanted).by,
        names=names,
        most_timed=MAX_TIMED,
    )


@blueprint.get("/usage.csv")
def usage_csv() -> Response:
    try:
        return actions.usage_csv(_wanted())
    except InvalidRequest:
        return usage()


def _wanted() -> Json:
    return {"by": "member"} | actions.query()
