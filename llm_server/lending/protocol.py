"""What passes through a tunnel: a JSON object in each websocket message.

    from the lender                        from the server
    {"offer": Loan}, every two seconds     {"accepted": [names], "notice": why it is idle,
                                            "is_set_aside": bool, "credit": its member's}
    {"call": id, "delta": Delta}           {"call": id, "generation": Generation}
    {"call": id, "end": CallError or null} {"call": id, "cancel": true}
                                           {"move": true}: open a new tunnel, and keep this one
                                           {"goodbye": reason}: do not come back

A batch takes the place of a Generation, with its `kind`. Each of its deltas is {"row", "tokens"}.

The server sends generations and never HTTP, so it can reach nothing on the lender's machine but
what the lender's own engine class calls. Neither end trusts the other's fields.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from llm_server.errors import BackendError, ContextTooLong, InvalidRequest
from llm_server.features import Feature, Unsupported
from llm_server.generation import Kind
from llm_server.wire.failures import EngineRefusal, NoChatTemplate, ReplyTooLong, SharedContextFull

ROUTE = "/v1/lend"
VERSION = 2  # The lenders of 0.2.0 name none, and would drop tools in silence.
OFFER_SECONDS = 2
SILENCE_SECONDS = 8  # after which either end takes the other for gone
LASTING_SECONDS = 3 * OFFER_SECONDS  # for which a loan stays listed without being renewed
MAX_SLOTS = 64
MAX_MODELS = 32
MAX_REQUEST_BYTES = 8 << 20  # Redis cuts off a subscriber that falls much further behind
MAX_ANSWER_BYTES = 1 << 20

NEVER_LENT: frozenset[Feature] = frozenset({"audio", "video"})
_MAX_REASON = 300

Pause = Literal["hours", "program"]
Name = Annotated[str, Field(min_length=1, max_length=200)]


class LentModel(BaseModel):
    context: Annotated[int, Field(ge=1, le=2**24)] | None = None
    lacks: list[Feature] = Field([], max_length=16)  # beyond what its mode lacks
    kind: Kind = "chat"


class Loan(BaseModel):
    instance: str = Field(pattern="^[0-9a-f]{8}$")  # the same for every tunnel to one engine
    state: Literal["up", "down", "leaving"] = "up"
    paused: Pause | None = None  # why it is down, if its owner wants that
    version: int = 1
    mode: str = Field("openai", max_length=32)
    models: dict[Name, LentModel] = Field({}, max_length=MAX_MODELS)
    slots: Annotated[int, Field(ge=1, le=MAX_SLOTS)] | None = None  # else they are learned
    swaps_models: bool = False
    loaded: Annotated[list[Name], Field(max_length=MAX_MODELS)] | None = None


class CallError(BaseModel):
    kind: str = Field("failed", max_length=32)
    reason: str = Field("", max_length=_MAX_REASON)
    feature: Feature | None = None

    @classmethod
    def of(cls, error: Exception) -> "CallError":
        kind = next(
            (name for name, error_type in _KINDS.items() if isinstance(error, error_type)), "failed"
        )
        feature = error.features[0] if isinstance(error, Unsupported) else None
        return cls(kind=kind, reason=str(error)[:_MAX_REASON], feature=feature)

    def error(self) -> Exception:
        if self.kind == "no_template":
            return NoChatTemplate()
        if self.feature:
            return Unsupported([self.feature])
        if self.kind in ("reply_too_long", "too_long", "refused"):
            return (EngineRefusal if self.kind == "refused" else _KINDS[self.kind])(self.reason)
        failure = SharedContextFull if self.kind == "overfull" else BackendError
        return failure("is lent, and its engine failed", self.reason, 500)


_KINDS: dict[str, type[Exception]] = {  # the more special first
    "no_template": NoChatTemplate,
    "reply_too_long": ReplyTooLong,
    "too_long": ContextTooLong,
    "refused": InvalidRequest,
    "overfull": SharedContextFull,
}
