"""What is running now, and the switches for it."""

from flask import Response, g

from llm_server.errors import NotFound
from llm_server.routes.admin import actions, community, members
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import services
from llm_server.routes.pages.admin.form_responses import ask, go_to, is_confirmed
from llm_server.routes.pages.admin.login import blueprint
from llm_server.routes.pages.rendering import page


@blueprint.get("/", strict_slashes=False)
def live() -> Response:
    return _live("admin/live.html")


@blueprint.get("/parts/activity")
def activity() -> Response:
    return _live("admin/activity.html")


def _live(template: str) -> Response:
    shown = {"live": actions.live(), "backends": actions.backends(), "names": members.key_names()}
    return page(template, None, maintenance=services().access.maintenance, **shown)


@blueprint.post("/cancel")
def cancel() -> Response:
    request_id = g.form.get("id", "")
    which = f"request {request_id} of {g.form.get('whose', 'a member')}"
    try:
        actions.cancel(request_id)
    except NotFound:
        return go_to("", f"Nothing was cancelled: {which} had already ended.")
    return go_to("", f"Cancelled {which}.")


@blueprint.post("/drain")
def drain() -> Response:
    backend_id, drained = g.form.get("id", ""), "drained" in g.form
    if drained and not is_confirmed() and (models := _served_only_by(backend_id)):
        danger = f"This is the last backend in service for {', '.join(models)}."
        return ask(f"{danger} Waiting and new requests will fail.", "Drain it", back="")
    actions.drain(backend_id, drained)
    return go_to("")


@blueprint.post("/disconnect")
def disconnect() -> Response:
    if not is_confirmed():
        effect = "Its replies go on elsewhere. It stays away until its member starts it again."
        return ask(effect, "Disconnect it", back="")
    try:
        actions.disconnect(g.form.get("id", ""))
    except NotFound:
        return go_to("", "That lender had already left.")
    return go_to("", "The lender is disconnected.")


def _served_only_by(backend_id: str) -> list[str]:
    models = services().cluster.models.values()
    backend = services().cluster.backends.get(backend_id)
    return [model.name for model in models if model.usable() == [backend]]


@blueprint.post("/maintenance")
def maintenance() -> Response:
    fields = {"on": "on" in g.form, "message": g.form.get("message", "")}
    is_on = community.switch_maintenance(validated(community.Maintenance, fields))["on"]
    return go_to("", "" if is_on else "Maintenance has ended.")
