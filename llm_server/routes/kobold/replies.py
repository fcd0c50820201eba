"""The shapes of Kobold's replies, for `/openapi.json`."""

from typing import NotRequired

from typing_extensions import TypedDict


class KoboldText(TypedDict):
    text: str


class KoboldResult(KoboldText):
    finish_reason: str
    prompt_tokens: NotRequired[int]
    completion_tokens: NotRequired[int]


class KoboldReply(TypedDict):
    results: list[KoboldResult]


class TextSoFar(TypedDict):
    results: list[KoboldText]


class AbortReply(TypedDict):
    success: bool
    done: bool


class ApiVersion(TypedDict):
    result: str


class KoboldCppVersion(ApiVersion):
    version: str


class KoboldModel(TypedDict):
    result: str
    id: str


class Length(TypedDict):
    value: int
