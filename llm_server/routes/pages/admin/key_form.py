"""Between a key and the texts in its form."""

from collections.abc import Mapping
from types import MappingProxyType
from urllib.parse import parse_qsl

from llm_server.database.keys import KeyChanges, model_names
from llm_server.generation import Json
from llm_server.routes.http.body import validated
from llm_server.routes.pages.formats import moment

# Where the form's word is not the field's name.
LABELS = MappingProxyType(
    {
        "max_uses": "Uses",
        "daily_tokens": "Tokens a day",
        "requests_per_minute": "Requests a minute",
        "simultaneous": "Requests at once",
        "expires_at": "Expires",
        "user_header": "User header",
    }
)

_OPTIONAL = (*LABELS, "priority", "tier", "lent")
_TICKED = ("moderated", "admin", "no_log", "lender")


def texts_of(key: Json) -> dict[str, str]:
    """As a browser would send them back untouched."""
    expiry = key["expires_at"]
    values = {name: key[name] for name in ("name", *_OPTIONAL)} | {
        "priority": key["priority"] if key["has_own_priority"] else None,
        "models": ", ".join(key["models"]),
        "expires_at": expiry if expiry is None else moment(expiry, "%FT%T").removesuffix(":00"),
    }
    texts = {name: str(value).strip() for name, value in values.items() if value is not None}
    return texts | {name: "on" for name in _TICKED if key[name]}


def changes_in(form: Mapping[str, str]) -> KeyChanges:
    """An empty field removes its limit. One that is still as in `opened` is left out, since someone
    else may have changed it meanwhile."""
    fields: Json = {
        "name": form.get("name", ""),
        "models": model_names(form.get("models")),
        **{name: form.get(name) for name in _OPTIONAL},
        **{name: name in form for name in _TICKED},
    }
    if "opened" in form:
        opened = dict(parse_qsl(form["opened"]))
        fields = {name: it for name, it in fields.items() if form.get(name) != opened.get(name)}
    return validated(KeyChanges, fields)
