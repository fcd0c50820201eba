"""Forms that make a secret, which a double click or a reload must not make twice.

A browser shows only the answer to its last click, so a repeat gets the first one's answer. That is
stored encrypted with the form's random id, which only the browser keeps.
"""

import base64
import hashlib
import secrets
import time
from collections.abc import Callable, Mapping

import orjson
from cryptography.fernet import Fernet
from flask import request

from llm_server.database import switches
from llm_server.errors import InvalidRequest
from llm_server.generation import Json
from llm_server.routes.http.context import services
from llm_server.util.redaction import digest

_REPEAT_SECONDS = 60
_POLL_SECONDS = 0.1


def new_form_id() -> str:
    return secrets.token_urlsafe(32)


def only_once(form: Mapping[str, str], make: Callable[[], Json]) -> Json:
    if "once" not in form:
        return make()
    database, sent = services().database, f"{request.path} {sorted(form.items())}"
    if not database.run(switches.claim_form, digest(sent)):
        return _first_answer(sent)
    try:
        answer = make()
    except Exception:
        database.run(switches.release_form, digest(sent))
        raise
    database.run(switches.keep_answer, digest(sent), _cipher(sent).encrypt(orjson.dumps(answer)))
    return answer


def _first_answer(sent: str) -> Json:
    database = services().database
    while (stored := database.run(switches.load_answer, digest(sent), _REPEAT_SECONDS)) == b"":
        time.sleep(_POLL_SECONDS)
    if stored is None:
        raise InvalidRequest("This form has been sent already, and its answer is not shown again.")
    return dict(orjson.loads(_cipher(sent).decrypt(stored)))


def _cipher(sent: str) -> Fernet:
    # The row is named by the form's SHA-256, so the key must come from another hash.
    return Fernet(base64.urlsafe_b64encode(hashlib.shake_256(sent.encode()).digest(32)))
