"""A task and its result, as the text columns of their row. Media and vectors are never kept."""

from llm_server.events import Choice, Finished
from llm_server.generation import Generation, Json, json_text
from llm_server.messages import Message, message_text
from llm_server.tasks import Embedding, Rerank, Task
from llm_server.text.openai_options import option_fields
from llm_server.text.openai_replies import beside_content

_REFUSED_CHARACTERS = 1000
_CUT = {"role": "cut", "content": "The rest was not stored."}
_MAX_TEXT = 2_000_000  # characters; a longer prompt keeps its end, which is what is answered


def parameters_of(task: Task, with_text: bool) -> str:
    """Without `with_text`, only the numbers are kept."""
    if not isinstance(task, Generation):
        return json_text({"inputs": len(task.inputs)})
    sizes = {"max_tokens": task.max_tokens or None, "n": task.n}
    if with_text:
        text = json_text(sizes | task.samplers | option_fields(task) | {"stop": task.stop})
        if len(text) <= _MAX_TEXT:
            return text
    return json_text(sizes | {k: v for k, v in task.samplers.items() if isinstance(v, int | float)})


def texts_of(task: Task, result: Finished | None) -> Json:
    response = None
    if result and isinstance(task, Rerank):
        response = json_text([score for (score,) in result.rows])
    elif result and isinstance(task, Generation):
        response = _response(result.choices)
    return {"prompt": _prompt(task)[-_MAX_TEXT:], "response": response}


def start_of(task: Task) -> str:
    """A chat stays readable as one, and ends with a message of the role `cut`."""
    if not (isinstance(task, Generation) and task.messages):
        return _prompt(task)[:_REFUSED_CHARACTERS]
    is_short = len(task.messages) < _REFUSED_CHARACTERS
    if is_short and len(whole := _prompt(task)) <= _REFUSED_CHARACTERS:
        return whole
    kept: list[Json] = []
    for message in task.messages:
        shown = {"role": message["role"], "content": message_text(message)[:_REFUSED_CHARACTERS]}
        while len(json_text([*kept, shown, _CUT])) > _REFUSED_CHARACTERS:
            if not shown["content"]:
                return json_text([*kept, _CUT])
            shown["content"] = shown["content"][:-50]
        kept.append(shown)
    return json_text([*kept, _CUT])


def _prompt(task: Task) -> str:
    if isinstance(task, Rerank):
        return json_text({"query": task.query, "documents": task.inputs})
    if isinstance(task, Embedding):
        return json_text(task.inputs)
    if task.messages is not None:
        return json_text([_without_media(message) for message in task.messages])
    return json_text(task.batch) if task.batch else task.memory + task.prompt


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
