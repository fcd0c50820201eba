"""Which samplers and features each engine takes, as tables for the docs."""

import math

from pydantic import AliasChoices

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
        rows.append([", ".join(f"`{it}`" for it in names), *cells])
    return _table(rows)


def feature_table() -> str:
    rows = [["Feature", "Fields", *(f"`{mode}`" for mode in BACKENDS)]]
    for feature, (what, fields) in FEATURES.items():
        cells = ("yes" if feature in engine.supports else "no" for engine in BACKENDS.values())
        rows.append([what[0].upper() + what[1:], ", ".join(f"`{it}`" for it in fields), *cells])
    return _table(rows)


def _table(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---" * len(rows[0]) + "|\n", *body])


def _cell(rule: Rule | None) -> str:
    if rule is None:
        return "no"
    if rule.low == -math.inf:
        return "yes"
    low, high = (f"{bound:f}".rstrip("0").rstrip(".") for bound in (rule.low, rule.high))
    return f"{low} to {high}" if rule.high < INT32 else f"from {low}"
