"""A task and its result, as the text columns of their row. Media and vectors are never kept."""

import orjson

from llm_server.events import Choice, Finished
from llm_server.generation import Generation, Json, json_text
from llm_server.messages import Message, message_text
from llm_server.tasks import Embedding, Rerank, Task
from llm_server.text.openai_options import option_fields
from llm_server.text.openai_replies import beside_content
from llm_server.util.redaction import without_issued_keys

_ENDING_CHARACTERS = 1000
_CUT = {"role": "cut", "content": "The start was not stored."}
_MAX_TEXT = 2_000_000  # characters; a longer prompt keeps its end, which is what is answered


def numbers_of(task: Task) -> str:
    """Returns the parameters that hold no text."""
    if not isinstance(task, Generation):
        return json_text({"inputs": len(task.inputs)})
    return json_text(
        _sizes(task) | {k: v for k, v in task.samplers.items() if isinstance(v, int | float)}
    )


def parameters_of(task: Task) -> bytes:
    if isinstance(task, Generation):
        # The tools come first, since they stay the same from turn to turn.
        text = orjson.dumps(
            option_fields(task) | _sizes(task) | task.samplers | {"stop": task.stop}
        )
        if len(text) <= _MAX_TEXT:
            return text
    return numbers_of(task).encode()


def _sizes(generation: Generation) -> Json:
    return {"max_tokens": generation.max_tokens or None, "n": generation.n}


def prompt_of(task: Task) -> bytes:
    if isinstance(task, Rerank):
        text = orjson.dumps({"query": task.query, "documents": task.inputs})
    elif isinstance(task, Embedding):
        text = orjson.dumps(task.inputs)
    elif task.messages is not None:
        has_parts = (type(message.get("content")) is list for message in task.messages)
        text = orjson.dumps(
            list(map(_without_media, task.messages)) if any(has_parts) else task.messages
        )
    else:
        text = orjson.dumps(task.batch) if task.batch else (task.memory + task.prompt).encode()
    return text.decode()[-_MAX_TEXT:].encode() if len(text) > _MAX_TEXT else text


def ending_of(task: Task) -> str:
    """Returns what was last asked. A chat stays readable as one, after a message of the role
    `cut`."""
    if not (isinstance(task, Generation) and task.messages):
        return _scrubbed_end(prompt_of(task)[-8 * _ENDING_CHARACTERS :].decode(errors="ignore"))
    kept: list[Json] = []
    room = _ENDING_CHARACTERS
    for message in reversed(task.messages):
        if (room := room - 30) <= 0 or (len(text := message_text(message)) > room and kept):
            return json_text([_CUT, *kept])
        kept.insert(0, {"role": message["role"], "content": text[:room] + "…" * (len(text) > room)})
        room -= len(text)
    return json_text(kept)


def _scrubbed_end(text: str) -> str:
    """A key that has lost its start would not be recognised later."""
    return without_issued_keys(text)[-_ENDING_CHARACTERS:]


def response_of(task: Task, result: Finished | None) -> str | None:
    if result and isinstance(task, Rerank):
        return json_text([score for (score,) in result.rows])
    return _response(result.choices) if result and isinstance(task, Generation) else None


def _without_media(message: Message) -> object:
    if not isinstance(content := message.get("content"), list):
        return message
    parts = [part if part["type"] == "text" else {"type": part["type"]} for part in content]
    return message | {"content": parts}


def _response(choices: list[Choice]) -> str:
    stored = [{"text": choice.text, **beside_content(choice.parts)} for choice in choices]
    for fields in stored:
        fields.pop("reasoning_content", None)  # It is the same as `reasoning`.
    return choices[0].text if len(stored) == len(stored[0]) == 1 else json_text(stored)
