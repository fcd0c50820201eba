"""The tables of settings, samplers and features in the docs."""

import math
from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from llm_server.config.reference import SECTIONS, extra_of, meaning_of
from llm_server.config.schema import Settings
from llm_server.features import FEATURES
from llm_server.llm.detection import BACKENDS
from llm_server.sampling import INT32, Rule, Samplers


def sampler_table() -> str:
    rows = [["Field", *(f"`{mode}`" for mode in BACKENDS)]]
    for name, field in Samplers.model_fields.items():
        aliases = field.validation_alias
        names = aliases.choices if isinstance(aliases, AliasChoices) else [name]
        sent_as = "logit_bias" if name == "custom_token_bans" else name
        cells = (_cell(engine.rules.get(sent_as)) for engine in BACKENDS.values())
        rows.append([", ".join(f"`{alias}`" for alias in names), *cells])
    return _table(rows)


def feature_table() -> str:
    rows = [["Feature", "Fields", *(f"`{mode}`" for mode in BACKENDS)]]
    for feature, (what, fields) in FEATURES.items():
        cells = ("yes" if feature in engine.supports else "" for engine in BACKENDS.values())
        rows.append(
            [what[0].upper() + what[1:], ", ".join(f"`{field}`" for field in fields), *cells]
        )
    return _table(rows)


def _table(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---" * len(rows[0]) + "|\n", *body])


def _cell(rule: Rule | None) -> str:
    if rule is None:
        return ""
    if rule.low == -math.inf:
        return "yes"
    low, high = (f"{bound:f}".rstrip("0").rstrip(".") for bound in (rule.low, rule.high))
    return f"{low}…{high}" if rule.high < INT32 else f"≥{low}"


def reference_tables() -> str:
    lines: list[str] = []
    for key, info in Settings.model_fields.items():
        if group := extra_of(info)["group"]:
            lines += _table_head(group)
        lines.append(_row(key, info, meaning_of(key, info)))
    for key, section in SECTIONS.items():
        lines += _table_head(f"Under `{key}`")
        lines += [_row(k, info, info.description) for k, info in section.model_fields.items()]
    return "\n".join(lines).strip() + "\n"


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
