"""Tools, formats and thinking as the options of a Generation, for dialects with other names."""

from llm_server.errors import InvalidRequest
from llm_server.generation import Json

ANY_JSON: Json = {"response_format": {"type": "json_object"}}

_NEAREST_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # that every engine knows


def tool(name: str, description: str | None, parameters: Json | None) -> Json:
    described = {"description": description} if description else {}
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, **described, "parameters": schema}}


def forced(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def using(tools: list[Json], choice: str | Json | None = None, parallel: bool = True) -> Json:
    """What is the default anyway is left unsaid, since not every engine takes it."""
    if isinstance(choice, dict):
        _check_offered(choice["function"]["name"], tools)
    if not tools:
        return {}
    options: Json = {"tools": tools}
    if choice and choice != "auto":
        options["tool_choice"] = choice
    return options if parallel else options | {"parallel_tool_calls": False}


def _check_offered(name: str, tools: list[Json]) -> None:
    """Some engines would answer in prose, and the client take that for the tool's work."""
    if all(it["function"]["name"] != name for it in tools):
        message = f"The field tool_choice must name a function in tools, not {name[:64]!r}."
        raise InvalidRequest(message, field="tool_choice")


def matching(schema: Json, name: str = "reply") -> Json:
    wrapped = {"name": name, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": wrapped}}


def thinking(is_wanted: bool | None, effort: str | None = None) -> Json:
    if effort == "none":
        is_wanted = False
    options: Json = {}
    if is_wanted is not None:
        options["chat_template_kwargs"] = {"enable_thinking": is_wanted}
    if effort and is_wanted is not False:
        options["reasoning_effort"] = _NEAREST_EFFORTS.get(effort, effort)
    return options
