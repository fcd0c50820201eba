"""Turns whatever an engine sends for one choice into well-formed parts.

It alone opens and closes parts and numbers tool calls. An engine may interleave the arguments of
parallel calls, so a part waits unseen until those before it have ended.
"""

import secrets
from dataclasses import dataclass, field, replace

import orjson

from llm_server.errors import blaming_the_engine
from llm_server.events import (
    Logprobs,
    Part,
    PartDelta,
    PartEnd,
    PartStart,
    Piece,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
)
from llm_server.generation import Json

_REASONING_LABELS = ("reasoning", "reasoning_content")
_CALL_FIELDS = ("index", "id", "type", "function")
_DROPPED = -1  # in place of a call's part


@dataclass(slots=True)
class _Growing:
    head: Part
    texts: list[str] = field(default_factory=list)
    shown: int = -1  # how many of the texts; -1 until its start is
    judged: int = 0  # how many there were when it was last asked to end
    came_joined: bool = False  # a call whose name came with its first arguments

    def whole(self) -> Part:
        head, text = self.head, "".join(self.texts)
        if isinstance(head, ToolCall):
            return replace(head, arguments=text)
        return Reasoning(text, head.labels) if isinstance(head, Reasoning) else type(head)(text)

    @property
    def can_start(self) -> bool:
        """A call's name may come in pieces, and is whole only once its arguments begin."""
        return bool(self.texts)

    def is_followed_by(self, function: Json) -> bool:
        """Tells whether a piece with a name but no id begins another call, since this one is
        whole."""
        assert isinstance(self.head, ToolCall), "it was found among the calls"
        opens = str(function.get("arguments")).startswith("{")
        return (opens or function["name"] != self.head.name) and _is_object(self.texts)

    def can_end(self) -> bool:
        """A call can once its arguments are whole."""
        if not isinstance(self.head, ToolCall):
            return True
        is_new, self.judged = self.judged < len(self.texts), len(self.texts)
        return is_new and _is_object(self.texts)


class Assembler:
    """Raises BackendError for a piece that cannot be understood."""

    def __init__(self, choice: int, one_call: bool = False, shows_reasoning: bool = True) -> None:
        """Few engines can be told to make only `one_call` or to keep their reasoning back."""
        self._choice = choice
        self._one_call = one_call
        self._shows_reasoning = shows_reasoning
        self._parts: list[_Growing] = []
        self._ended = 0  # how many of the parts
        self._open_text: _Growing | None = None  # set while text can go straight out
        self._calls: dict[tuple[object, str], int] = {}  # the engine's index and id -> the part
        self._call_ids: set[str] = set()
        self.logprobs: Json = {}

    def add(self, text: str, extra: Json | None, logprobs: Json | None) -> list[Piece]:
        if (growing := self._open_text) and text and not extra and not logprobs:
            growing.texts.append(text)
            growing.shown += 1
            return [PartDelta(self._ended, growing.head, text, self._choice)]
        with blaming_the_engine():
            self._take(text, extra or {})
            for name, values in (logprobs or {}).items():
                if values is not None:
                    self.logprobs.setdefault(name, []).extend(values)
        pieces = self._show(closing=False)
        if logprobs:
            self._score(logprobs, pieces)
        return pieces

    def close(self) -> list[Piece]:
        return self._show(closing=True)

    def parts(self) -> list[Part]:
        return [growing.whole() for growing in self._parts]

    @property
    def text(self) -> str:
        return "".join(["".join(part.texts) for part in self._parts if isinstance(part.head, Text)])

    @property
    def size(self) -> int:
        return sum(sum(map(len, growing.texts)) for growing in self._parts)

    def _take(self, text: str, extra: Json) -> None:
        if self._shows_reasoning and (labels := tuple(filter(extra.get, _REASONING_LABELS))):
            self._extend(Reasoning("", labels), extra[labels[0]])
        if text:
            self._extend(Text(), text)
        if refusal := extra.get("refusal"):
            self._extend(Refusal(), refusal)
        for position, piece in enumerate(extra.get("tool_calls") or ()):
            self._take_call(piece, position)

    def _extend(self, head: Part, text: str) -> None:
        if len(self._parts) == self._ended or type(self._parts[-1].head) is not type(head):
            self._parts.append(_Growing(head))
        self._parts[-1].texts.append(_string(text))

    def _take_call(self, piece: Json, position: int) -> None:
        function = piece.get("function") or {}
        name, arguments = _string(function.get("name") or ""), function.get("arguments")
        at = self._place_of_call(piece, position, name)
        if at == _DROPPED:
            return
        growing = self._parts[at]
        head = growing.head
        assert isinstance(head, ToolCall), "it was found among the calls"
        if name and growing.shown < 0 and name != head.name:  # some engines repeat it each time
            head.name += name
            growing.came_joined = bool(arguments)
        head.extra |= {k: v for k, v in piece.items() if k not in _CALL_FIELDS and v is not None}
        if isinstance(arguments, dict):
            arguments = orjson.dumps(arguments).decode()
        if arguments and at >= self._ended:  # one that has ended was whole without this
            growing.texts.append(_string(arguments))

    def _place_of_call(self, piece: Json, position: int, name: str) -> int:
        """Engines number calls badly or not at all, so a name with a new id begins a new call."""
        index = position if piece.get("index") is None else piece["index"]
        given = _string(piece.get("id") or "")
        key = (piece.get("index"), given) if given else (index, "")
        at = self._calls.get(key)
        if at is None and not (given and name):
            at = self._calls.get((index, ""))
        is_new = (
            at is None
            or at == _DROPPED
            or (name and not given and self._parts[at].is_followed_by(piece["function"]))
        )
        if is_new and self._one_call and self._call_ids:
            at = _DROPPED
        elif is_new or at is None:
            at = len(self._parts)
            call_id = given if given and given not in self._call_ids else _new_call_id()
            self._parts.append(_Growing(ToolCall(call_id, "", number=len(self._call_ids))))
            self._call_ids.add(call_id)
        self._calls[key] = self._calls[index, ""] = at
        return at

    def _score(self, logprobs: Json, pieces: list[Piece]) -> None:
        if pieces and isinstance(last := pieces[-1], PartDelta):
            last.logprobs = logprobs
        else:
            pieces.append(Logprobs(logprobs, self._choice))

    def _show(self, closing: bool) -> list[Piece]:
        pieces: list[Piece] = []
        self._open_text = None
        for at in range(self._ended, len(self._parts)):
            growing = self._parts[at]
            joined = growing.shown < 0 and growing.came_joined
            if growing.shown < 0:
                if not (closing or growing.can_start):
                    break
                pieces.append(PartStart(at, growing.head, self._choice, joined))
                growing.shown = 0
            if text := "".join(growing.texts[growing.shown :]):
                pieces.append(PartDelta(at, growing.head, text, self._choice, joined=joined))
                growing.shown = len(growing.texts)
            is_last = at == len(self._parts) - 1
            if not closing and (is_last or not growing.can_end()):
                self._open_text = growing if is_last and isinstance(growing.head, Text) else None
                break
            pieces.append(PartEnd(at, growing.whole(), self._choice))
            self._ended += 1
        return pieces


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not a string")
    return value


def _is_object(texts: list[str]) -> bool:
    if not texts or not texts[-1].rstrip().endswith("}"):
        return False
    try:
        return isinstance(orjson.loads("".join(texts)), dict)
    except orjson.JSONDecodeError:
        return False


def _new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
