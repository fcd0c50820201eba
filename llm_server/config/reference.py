"""Settings as text: the sample config, the reference tables, and what a file was read as."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any, cast

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from llm_server.config.schema import (
    KEPT_AT_RELOAD,
    NEEDS_RESTART,
    BackendSettings,
    ModelSettings,
    MySQLSettings,
    Settings,
    TierSettings,
)
from llm_server.generation import Json

_SECTIONS: dict[str, type[BaseModel]] = {
    "cluster": BackendSettings,
    "models": ModelSettings,
    "tiers": TierSettings,
    "mysql": MySQLSettings,
}
_SAMPLE_HEADER = """\
# Copy this file to config/config.yml and remove the "#" before each key that you want to set.
# The values shown are the defaults, or examples where there is none. Edits apply while the server
# runs. Relative paths start at this file's folder. `llm-server config check` names any mistake.
"""


def sample_config() -> str:
    lines = [_SAMPLE_HEADER]
    for key, info in Settings.model_fields.items():
        if group := _extra(info)["group"]:
            lines.append(f"## --- {group} ---\n")
        lines += _comment(_meaning(key, info))
        for subkey, subinfo in _SECTIONS[key].model_fields.items() if key in _SECTIONS else ():
            lines += _comment(f"{subkey}: {subinfo.description}", indent="  ")
        example = _extra(info)["example"]
        value = yaml.safe_dump({key: info.default if example is None else example}, sort_keys=False)
        lines.append(textwrap.indent(value, "#"))
    return "\n".join(lines)


def reference_tables() -> str:
    lines: list[str] = []
    for key, info in Settings.model_fields.items():
        if group := _extra(info)["group"]:
            lines += _table_head(group)
        lines.append(_row(key, info, _meaning(key, info)))
    for key, section in _SECTIONS.items():
        lines += _table_head(f"Under `{key}`")
        lines += [_row(k, info, info.description) for k, info in section.model_fields.items()]
    return "\n".join(lines).strip() + "\n"


def as_read(settings: Settings) -> str:
    """What was set, so that an admin can see how their file was understood."""
    values = settings.model_dump(mode="json", exclude_unset=True)
    return yaml.safe_dump(_without_secrets(values), sort_keys=False, allow_unicode=True)


def _without_secrets(value: object, key: str = "") -> object:
    if isinstance(value, dict):
        return {name: _without_secrets(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_secrets(inner) for inner in value]
    if isinstance(value, str) and key.endswith(("api_key", "password", "webhook_url")):
        return f"({len(value)} characters)"
    return (
        re.sub(r"\?.+", "?...", re.sub(r"//.*@", "//...@", value))
        if key.endswith("_url") and isinstance(value, str)
        else value
    )


def _extra(info: FieldInfo) -> Json:
    return cast(Json, info.json_schema_extra)


def _meaning(key: str, info: FieldInfo) -> str:
    step = "restart" if key in KEPT_AT_RELOAD else "reload"
    return f"{info.description} Needs a {step}." if key in NEEDS_RESTART else f"{info.description}"


def _comment(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, 100, initial_indent=f"## {indent}", subsequent_indent=f"## {indent * 2}"
    )


def _table_head(title: str) -> Iterator[str]:
    yield from ("", f"### {title}", "", "| Key | Default | Meaning |", "|---|---|---|")


def _row(key: str, info: FieldInfo, meaning: str | None) -> str:
    default: Any = None if info.default_factory else info.default
    if info.is_required():
        shown = "required"
    elif default in (None, "", (), [], {}):
        shown = ""
    else:
        shown = f"`{yaml.safe_dump([default], default_flow_style=True).strip()[1:-1]}`"
    return f"| `{key}` | {shown} | {meaning} |"
