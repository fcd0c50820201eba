"""What is running now, and the switches for it."""

from flask import Response, g

from llm_server.config.backend_names import backend_name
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
        danger = f"{_name_of(backend_id)} is the last backend in service for {', '.join(models)}."
        return ask(f"{danger} Waiting and new requests will fail.", "Drain it", back="")
    name = actions.drain(backend_id, drained)["name"]
    return go_to("", f"{name} is {'drained' if drained else 'back in service'}.")


@blueprint.post("/disconnect")
def disconnect() -> Response:
    name = _name_of(backend_id := g.form.get("id", ""))
    if not is_confirmed():
        effect = "Its replies go on elsewhere. It stays away until its member starts it again."
        return ask(f"{name} will be disconnected. {effect}", "Disconnect it", back="")
    try:
        actions.disconnect(backend_id)
    except NotFound:
        return go_to("", f"{name} had already left.")
    return go_to("", f"{name} is disconnected.")


def _name_of(backend_id: str) -> str:
    name = backend_name(backend_id, services().settings)
    backend = services().cluster.backends.get(backend_id)
    return f"The GPU {name} of {backend.lender}" if backend and backend.lender else name


def _served_only_by(backend_id: str) -> list[str]:
    models = services().cluster.models.values()
    backend = services().cluster.backends.get(backend_id)
    return [model.name for model in models if model.usable() == [backend]]


@blueprint.post("/maintenance")
def maintenance() -> Response:
    fields = {"on": "on" in g.form, "message": g.form.get("message", "")}
    now = community.maintenance()["message"]
    if "on" in g.form and g.form.get("was") != now and not is_confirmed():
        change = f"Maintenance is on, with the message “{now}”" if now else "Maintenance has ended"
        return ask(
            f"Things have changed since this page was opened. {change}.",
            "Begin maintenance",
            back="",
        )
    is_on = community.switch_maintenance(validated(community.Maintenance, fields))["on"]
    return go_to("", "" if is_on else "Maintenance has ended.")


@blueprint.post("/backup")
def backup() -> Response:
    return go_to("", actions.backup()["message"])
