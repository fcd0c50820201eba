"""Turns whatever engines send for one choice into well-formed parts.

It alone opens and closes parts, and numbers tool calls. A call is held back until it is whole, so
that another engine can write it anew. Whatever follows a held call waits behind it.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field, replace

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
from llm_server.generation import Json, json_text
from llm_server.text.charges import written_in
from llm_server.text.chats import arguments_of, is_whole

_CALL_FIELDS = ("index", "id", "type", "function")


@dataclass(slots=True, eq=False)
class _Growing:
    head: Part
    texts: list[str] = field(default_factory=list)
    shown: int = 0  # how many of the texts
    judged: int = 0  # how many there were when it was last found not to be whole
    chunks: int = 0  # of the engine's, for a call

    def whole(self) -> Part:
        head, text = self.head, "".join(self.texts)
        if isinstance(head, ToolCall):
            return replace(head, arguments=text or "{}")
        return type(head)(text)

    @property
    def tokens(self) -> int:
        return written_in(self.chunks or len(self.texts), sum(map(len, self.texts)))

    def is_whole(self) -> bool:
        """Only a call can be unfinished, and it is parsed again only once it has grown."""
        if not isinstance(self.head, ToolCall):
            return True
        if self.judged < len(self.texts) and self.texts[-1].rstrip().endswith("}"):
            if is_whole("".join(self.texts)):
                return True
            self.judged = len(self.texts)
        return False


class Assembler:
    """Raises BackendError for a piece that cannot be understood."""

    def __init__(
        self,
        choice: int,
        *,
        one_call: bool = False,
        shows_reasoning: bool = True,
        holds_calls: bool = False,
        taken_ids: Collection[str] = (),
    ) -> None:
        """Few engines can be told to make only `one_call` or to keep their reasoning back.
        With `holds_calls`, no call is shown before the end."""
        self.logprobs: Json = {}
        self.size = 0  # the characters that the engine has sent in this attempt
        self._choice = choice
        self._one_call = one_call
        self._shows_reasoning = shows_reasoning
        self._holds_calls = holds_calls
        self._taken_ids = set(taken_ids)
        self._shown: list[_Growing] = []
        self._open: _Growing | None = None  # the last of those, until it has ended
        self._held: list[_Growing] = []
        self._repeats: list[_Growing] = []  # what this attempt wrote that the client has already
        self._calls: dict[tuple[object, str], _Growing] = {}  # by the engine's index and id
        self._delivered: list[ToolCall] = []  # by earlier attempts
        self._unfinished = ""  # the arguments of the call at which the last attempt ended
        self._has_hidden_reasoning = False
        self._gap = ""  # between earlier reasoning and this attempt's

    def add(self, text: str, extra: Json | None, logprobs: Json | None) -> list[Piece]:
        growing = self._open
        is_plain = text and not (extra or logprobs or self._held or self._delivered)
        if is_plain and growing and isinstance(growing.head, Text):
            growing.texts.append(text)
            growing.shown += 1
            self.size += len(text)
            return [PartDelta(len(self._shown) - 1, growing.head, text, self._choice)]
        with blaming_the_engine():
            self._take(text, extra or {})
            for name, values in (logprobs or {}).items():
                if values is not None:
                    self.logprobs.setdefault(name, []).extend(values)
        pieces = self._show(closing=False)
        if logprobs and pieces and isinstance(last := pieces[-1], PartDelta):
            last.logprobs = logprobs
        elif logprobs:
            pieces.append(Logprobs(logprobs, self._choice))
        return pieces

    @property
    def ends_inside_call(self) -> bool:
        """Engines report that as an ordinary end too. Other broken JSON is the model's own work."""
        last = self._held[-1] if self._held else None
        arguments = "".join(last.texts).strip() if last and isinstance(last.head, ToolCall) else ""
        return (
            arguments.startswith("{")
            and arguments.count("{") > arguments.count("}")
            and not is_whole(arguments)
        )

    def close(self, is_cut_short: bool = False) -> list[Piece]:
        """Clients run every call that they get, so one that was cut short is left out."""
        if is_cut_short:
            self._held = [growing for growing in self._held if growing.is_whole()]
        if self._delivered:
            self._drop_repeated_calls()
        return self._show(closing=True) + self._end_open_part()

    def begin_attempt(self, thinks_afresh: bool) -> None:
        """Forgets what was held back, which the next engine will write again."""
        self._unfinished = "".join(self._held[0].texts) if self._held else ""
        self._held, self._repeats, self._calls, self.size = [], [], {}, 0
        self._delivered = [part for part in self.parts() if isinstance(part, ToolCall)]
        self._gap = "\n\n" if thinks_afresh and self._shown else ""

    def parts(self) -> list[Part]:
        """Returns those that have been shown."""
        return [growing.whole() for growing in self._shown]

    @property
    def text(self) -> str:
        return "".join(["".join(part.texts) for part in self._shown if isinstance(part.head, Text)])

    @property
    def held_tokens(self) -> int:
        return sum(growing.tokens for growing in self._held)

    @property
    def repeated_tokens(self) -> int:
        return sum(growing.tokens for growing in self._repeats)

    def tokens_to_redo(self, starts_over: bool) -> int:
        """Returns what the next attempt must write again, unseen, to pass the delivered calls."""
        redone = (part for part in self._shown if starts_over or isinstance(part.head, ToolCall))
        return sum(part.tokens for part in redone) if self._delivered else 0

    def _take(self, text: str, extra: Json) -> None:
        if thought := extra.get("reasoning") or extra.get("reasoning_content"):
            self._extend(Reasoning(), thought)
        if text:
            self._extend(Text(), text)
        if refusal := extra.get("refusal"):
            self._extend(Refusal(), refusal)
        for position, piece in enumerate(extra.get("tool_calls") or ()):
            self._take_call(piece, position)

    def _extend(self, head: Part, text: str) -> None:
        self.size += len(_string(text))
        last = self._held[-1] if self._held else self._open
        follows_reasoning = isinstance(last.head, Reasoning) if last else self._has_hidden_reasoning
        if self._delivered:  # The engine is on its way back to the calls.
            self._repeats.append(_Growing(head, [text]))
        elif isinstance(head, Reasoning) and not self._shows_reasoning:
            self._has_hidden_reasoning = True
        elif last and type(last.head) is type(head):
            last.texts.append(self._gap + text if isinstance(head, Reasoning) else text)
        # Some engines keep the line breaks that follow the reasoning's closing tag.
        elif text := text.lstrip("\n") if follows_reasoning else text:
            self._held.append(_Growing(head, [text]))
        self._gap = ""

    def _take_call(self, piece: Json, position: int) -> None:
        function = piece.get("function") or {}
        name, arguments = _string(function.get("name") or ""), function.get("arguments")
        arguments = json_text(arguments) if isinstance(arguments, dict) else arguments or ""
        growing = self._call_of(piece, position, name, _string(arguments))
        self.size += len(arguments)
        if growing.shown:  # It was whole without this piece.
            return
        head = growing.head
        assert isinstance(head, ToolCall), "it was found among the calls"
        if name != head.name and not growing.texts:  # Some engines repeat the name each time.
            head.name += name
        head.name = head.name or name
        head.extra |= {k: v for k, v in piece.items() if k not in _CALL_FIELDS and v is not None}
        growing.chunks += 1
        if arguments:
            growing.texts.append(arguments)

    def _call_of(self, piece: Json, position: int, name: str, arguments: str) -> _Growing:
        """Engines number calls badly or not at all, so a name with a new id begins a new call."""
        index = position if piece.get("index") is None else piece["index"]
        given = _string(piece.get("id") or "")
        key = (piece.get("index"), given) if given else (index, "")
        growing = self._calls.get(key)
        if growing is None and not (given and name):
            growing = self._calls.get((index, ""))
        if growing and name and isinstance(growing.head, ToolCall):
            is_another = arguments.startswith("{") or name != growing.head.name
            growing = None if is_another and not given and growing.is_whole() else growing
        if growing is None:
            self._held.append(growing := _Growing(ToolCall(given, "")))
        self._calls[key] = self._calls[index, ""] = growing
        return growing

    def _show(self, closing: bool) -> list[Piece]:
        pieces = self._grow_open_part()
        while self._held:
            growing = self._held[0]
            if isinstance(growing.head, ToolCall):
                # A signature may still follow the arguments, so a call waits for the next part.
                may_show = len(self._held) > 1 and growing.is_whole()
                may_show &= not (self._holds_calls or self._delivered)
                if not (closing or may_show):
                    break
            del self._held[0]
            if not isinstance(growing.head, ToolCall) or self._admit_call(growing, growing.head):
                pieces += self._end_open_part()
                pieces.append(PartStart(len(self._shown), growing.head, self._choice))
                self._shown.append(growing)
                self._open = growing
                pieces += self._grow_open_part()
                pieces += self._end_open_part() if isinstance(growing.head, ToolCall) else ()
        return pieces

    def _drop_repeated_calls(self) -> None:
        """A model may word the same call differently. So where none has a delivered call's
        arguments, the first other of that tool stands for it, unless it is the unfinished one."""
        written = {
            growing: call for growing in self._held if isinstance(call := growing.whole(), ToolCall)
        }

        def is_identical(call: ToolCall, earlier: ToolCall) -> bool:
            return arguments_of(call.arguments) == arguments_of(earlier.arguments)

        def may_be_reworded(call: ToolCall, earlier: ToolCall) -> bool:
            begun = self._unfinished
            return earlier.arguments.startswith(begun) or not call.arguments.startswith(begun)

        unmatched = list(self._delivered)
        for is_same in (is_identical, may_be_reworded):
            for earlier in list(unmatched):
                for growing, call in written.items():
                    if call.name == earlier.name and is_same(call, earlier):
                        del written[growing]
                        unmatched.remove(earlier)
                        self._held.remove(growing)
                        self._repeats.append(growing)
                        break

    def _admit_call(self, growing: _Growing, call: ToolCall) -> bool:
        """Numbers and names a call, unless the client is not to get it."""
        growing.texts = growing.texts or ["{}"]
        call.number = sum(isinstance(part.head, ToolCall) for part in self._shown)
        if not call.id or call.id in self._taken_ids:
            call.id = f"call_{secrets.token_hex(12)}"
        self._taken_ids.add(call.id)
        return not (self._one_call and call.number)

    def _grow_open_part(self) -> list[Piece]:
        if not (growing := self._open) or growing.shown == len(growing.texts):
            return []
        text, growing.shown = "".join(growing.texts[growing.shown :]), len(growing.texts)
        return [PartDelta(len(self._shown) - 1, growing.head, text, self._choice)]

    def _end_open_part(self) -> list[Piece]:
        growing, self._open = self._open, None
        return [PartEnd(len(self._shown) - 1, growing.whole(), self._choice)] if growing else []


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not a string")
    return value
