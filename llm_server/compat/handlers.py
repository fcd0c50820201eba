"""The released `render` hooks of handlers.

A subclass that defines one gets an `encode` hook that calls it. Called on one of our own handlers,
as by `super()`, each leads to that handler's `encode` hook.
"""

from collections.abc import Callable
from typing import Any

from llm_server import events
from llm_server.compat import replies
from llm_server.compat.replies import Choice, Finished
from llm_server.generation import Delta, Json
from llm_server.routes.http.sse import ServerSentEvents


def _encode(self: Any, event: events.Content) -> Any:
    old = replies.old_event(event)
    return b"" if old is None else self.render_event(old)


def _encode_reply(self: Any, result: events.Finished) -> Any:
    return self.render(replies.old_event(result))


def _encode_choice(self: Any, choice: events.Choice) -> Any:
    return self.render_choice(replies.old_choice(choice))


def _encode_change(self: Any, index: int, change: Json) -> Any:
    return self.render_delta(replies.old_delta(index, change))


_ADAPTERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "render": ("encode_reply", _encode_reply),
    "render_event": ("encode", _encode),
    "render_choice": ("encode_choice", _encode_choice),
    "render_delta": ("encode_change", _encode_change),
}


def _ours(handler: object, old_name: str) -> Any:
    """The nearest `encode` hook that is no adapter."""
    name, adapter = _ADAPTERS[old_name]
    for base in type(handler).__mro__:
        if (hook := vars(base).get(name, adapter)) is not adapter:
            return hook.__get__(handler)
    raise NotImplementedError(f"{type(handler).__name__} has no method {name}.")


class OldRequestHandler:
    encode, encode_reply = _encode, _encode_reply
    encode_keep_alive = ServerSentEvents.encode_keep_alive  # all streams were SSE

    def __init__(self: Any) -> None:
        for old_name, ours in _GRAFTED.items():  # a program may have assigned to one of our classes
            if getattr(type(self), old_name, ours) is not ours:
                name, adapter = _ADAPTERS[old_name]
                setattr(self, name, adapter.__get__(self))
        self._new_init()

    def __init_subclass__(cls: Any) -> None:
        for old_name, (name, adapter) in _ADAPTERS.items():
            is_defined = getattr(getattr(cls, old_name, None), "__module__", __name__) != __name__
            if is_defined and name not in vars(cls):
                setattr(cls, name, adapter)
        if not hasattr(cls, "stream_type"):
            cls.stream_type = ServerSentEvents.stream_type

    def render(self, result: Finished) -> Any:
        return _ours(self, "render")(replies.new_result(result))

    def render_event(self, event: Delta | Finished | events.Failed) -> bytes:
        return b"".join(map(_ours(self, "render_event"), replies.new_events(event)))


class OldOpenAIHandler:
    encode_choice, encode_change = _encode_choice, _encode_change

    def render_choice(self, choice: Choice) -> Any:
        return _ours(self, "render_choice")(replies.new_choice(choice))

    def render_delta(self, delta: Delta) -> Any:
        change = ({"content": delta.text} if delta.text else {}) | (delta.extra or {})
        return _ours(self, "render_delta")(delta.index, change)


_GRAFTED = {
    name: vars(OldRequestHandler).get(name) or vars(OldOpenAIHandler)[name] for name in _ADAPTERS
}
