"""Settings as text: the sample config, and what a file was read as."""

import re
import textwrap
from typing import cast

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
    SignInSettings,
    TierSettings,
)
from llm_server.generation import Json

SECTIONS: dict[str, type[BaseModel]] = {
    "cluster": BackendSettings,
    "models": ModelSettings,
    "tiers": TierSettings,
    "sign_in": SignInSettings,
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
        if group := extra_of(info)["group"]:
            lines.append(f"## --- {group} ---\n")
        lines += _comment(meaning_of(key, info))
        for subkey, subinfo in SECTIONS[key].model_fields.items() if key in SECTIONS else ():
            lines += _comment(f"{subkey}: {subinfo.description}", indent="  ")
        example = extra_of(info)["example"]
        value = yaml.safe_dump({key: info.default if example is None else example}, sort_keys=False)
        lines.append(textwrap.indent(value, "#"))
    return "\n".join(lines)


def as_read(settings: Settings) -> str:
    """Returns what was set, so that an admin can see how their file was understood."""
    values = settings.model_dump(mode="json", exclude_unset=True)
    return yaml.safe_dump(_without_secrets(values), sort_keys=False, allow_unicode=True)


def _without_secrets(value: object, key: str = "") -> object:
    if isinstance(value, dict):
        return {name: _without_secrets(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_secrets(inner) for inner in value]
    if isinstance(value, str) and key.endswith(("api_key", "password", "secret", "webhook_url")):
        return f"({len(value)} characters)"
    if isinstance(value, str) and key.endswith("_url"):
        return re.sub(r"\?.+", "?...", re.sub(r"//.*@", "//...@", value))
    return value


def extra_of(info: FieldInfo) -> Json:
    return cast(Json, info.json_schema_extra)


def meaning_of(key: str, info: FieldInfo) -> str:
    step = "restart" if key in KEPT_AT_RELOAD else "reload"
    return f"{info.description} Needs a {step}." if key in NEEDS_RESTART else f"{info.description}"


def _comment(text: str, indent: str = "") -> list[str]:
    first, rest = f"## {indent}", f"## {indent * 2}"
    return textwrap.wrap(text, 100, initial_indent=first, subsequent_indent=rest)
