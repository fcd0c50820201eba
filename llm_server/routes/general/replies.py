"""The shapes of health, figures and usage, for `/openapi.json`."""

from typing import Any, NotRequired, get_type_hints

from pydantic import create_model
from typing_extensions import TypedDict

from llm_server.database import keys


class Health(TypedDict):
    status: str
    reason: NotRequired[str]


class Queue(TypedDict):
    queued: int
    processing: int
    estimated_wait_sec: float


class ModelFigures(Queue):
    online: bool
    state: str
    lent: bool
    paid: bool
    kind: str
    aliases: list[str]
    context_size: int | None
    slots: int
    tokens_per_second: float


class ActiveUsers(TypedDict, total=False):
    last_5_minutes: int
    last_24_hours: int


class Figures(TypedDict):
    online: bool
    reason: str | None
    maintenance: str | None
    lenders: list[str]
    uptime_sec: int
    default_model: str | None
    queue: Queue
    models: dict[str, ModelFigures]
    active_users: ActiveUsers


class Used(TypedDict):
    uses: int
    tokens_today: int


class Remaining(TypedDict):
    uses: int | None
    tokens_today: int | None


class DailyUsage(TypedDict):
    day: str
    model: str
    requests: int
    prompt_tokens: int
    response_tokens: int


_KEY_FIELDS: dict[str, Any] = get_type_hints(keys.Key) | {"state": str}
Key = create_model("Key", **_KEY_FIELDS)


class OwnUsage(TypedDict):
    key: Key
    used: Used
    in_progress: Used
    remaining: Remaining
    renews_at: float
    usage: list[DailyUsage]
    lent: dict[str, int] | None
