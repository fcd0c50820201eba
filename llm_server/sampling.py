"""Samplers: every name that clients use for each, and the form of an engine's rules."""

import contextlib
import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import orjson
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, WithJsonSchema

from llm_server.generation import Json

INT32 = 2**31 - 1
INT64 = 2**63 - 1
_MAX_ITEMS = 5000
# Or a long list of wrong items would be answered with as long a list of errors.
FAIL_FAST: Any = Field(fail_fast=True)


def _number(value: object) -> float:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("should be a number")
    if not -(2**64) <= value <= 2**64:  # false for NaN too
        raise ValueError("should be a finite number of ordinary size")
    return value


def _whole(value: object) -> int:
    return min(max(round(_number(value)), -INT64), INT64)


def _few(value: Any) -> Any:
    """This runs before the items are validated, which would hold up every stream."""
    if isinstance(value, list | dict) and len(value) > _MAX_ITEMS:
        raise ValueError(f"should have at most {_MAX_ITEMS} items")
    return value


def _strings(value: object) -> object:
    """SillyTavern sends a list either as it is or as JSON inside a string."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            if len(value) < 100 * _MAX_ITEMS and isinstance(decoded := orjson.loads(value), list):
                return decoded
        return [value] if value else []
    return value


def _token_ids(value: object) -> object:
    if isinstance(value, str):
        return [part for part in _few(value.split(",", _MAX_ITEMS)) if part.strip()]
    return value


def _biases(value: object) -> object:
    """Takes OpenAI's mapping or llama.cpp's pairs, in which `false` bans a token."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        return {str(token): -100 if bias is False else bias for token, bias in value}
    return value


Number = Annotated[float, BeforeValidator(_number)]
Whole = Annotated[int, BeforeValidator(_whole)]
FEW = BeforeValidator(_few)
Wholes = Annotated[list[Whole], FAIL_FAST, FEW]
Strings = Annotated[
    list[str],
    FAIL_FAST,
    BeforeValidator(_strings),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": "string"}}),
]


def named(*names: str) -> Any:
    description = "Also: " + ", ".join(names[1:])
    return Field(None, validation_alias=AliasChoices(*names), description=description)


class Samplers(BaseModel):
    temperature: Number | None = named("temperature", "temp")
    top_p: Number | None = None
    top_k: Whole | None = None
    min_p: Number | None = None
    top_a: Number | None = None
    typical_p: Number | None = named("typical_p", "typical")
    tfs: Number | None = named("tfs", "tfs_z")
    top_n_sigma: Number | None = named("top_n_sigma", "nsigma")
    epsilon_cutoff: Number | None = None
    eta_cutoff: Number | None = None
    repetition_penalty: Number | None = named("repetition_penalty", "rep_pen", "repeat_penalty")
    repetition_range: Whole | None = named(
        "repetition_range", "repetition_penalty_range", "rep_pen_range", "repeat_last_n"
    )
    encoder_repetition_penalty: Number | None = None
    no_repeat_ngram_size: Whole | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    mirostat: Whole | None = named("mirostat", "mirostat_mode")
    mirostat_tau: Number | None = None
    mirostat_eta: Number | None = None
    dynatemp_range: Number | None = None
    dynatemp_exponent: Number | None = None
    xtc_probability: Number | None = None
    xtc_threshold: Number | None = None
    dry_multiplier: Number | None = None
    dry_base: Number | None = None
    dry_allowed_length: Whole | None = None
    dry_penalty_last_n: Whole | None = None
    dry_sequence_breakers: Strings | None = None
    min_keep: Whole | None = None
    penalty_alpha: Number | None = None
    guidance_scale: Number | None = None
    negative_prompt: str | None = None
    num_beams: Whole | None = None
    length_penalty: Number | None = None
    early_stopping: bool | None = None
    do_sample: bool | None = None
    seed: Whole | None = named("seed", "sampler_seed")
    min_tokens: Whole | None = named("min_tokens", "min_length")
    ignore_eos: bool | None = named("ignore_eos", "ban_eos_token", "use_default_badwordsids")
    add_bos_token: bool | None = named("add_bos_token", "add_special_tokens")
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    stop_token_ids: Wholes | None = None
    logit_bias: Annotated[dict[str, Number], BeforeValidator(_biases), FEW] | None = None
    custom_token_bans: Annotated[Wholes, BeforeValidator(_token_ids)] | None = None
    banned_strings: Strings | None = named("banned_strings", "banned_tokens", "bad_words")
    grammar: str | None = named("grammar", "grammar_string", "guided_grammar")

    def chosen(self) -> Json:
        """Returns the samplers that were set, without those whose value means "not set"."""
        given = ((name, getattr(self, name)) for name in self.model_fields_set & SAMPLER_NAMES)
        values = {name: value for name, value in given if value not in (None, "", [], {})}
        if values.get("seed", 0) < 0:
            del values["seed"]
        if values.get("repetition_penalty", 1) <= 0:
            values["repetition_penalty"] = 1.0
        if values.get("do_sample") is False:
            values["temperature"] = 0.0
        if "logit_bias" in values or "custom_token_bans" in values:
            banned = {str(token): -100.0 for token in values.pop("custom_token_bans", ())}
            biases = values.pop("logit_bias", {}) | banned
            if by_id := {t: min(max(b, -100), 100) for t, b in biases.items() if t.isdecimal()}:
                values["logit_bias"] = by_id
        return values


SAMPLER_NAMES = frozenset(Samplers.model_fields)


class Rule(NamedTuple):
    """How an engine takes one sampler: under which name, if not ours, and in what range."""

    low: float = -math.inf
    high: float = math.inf
    name: str = ""


Rules = Mapping[str, Rule]

ANY = Rule()
FRACTION = Rule(0, 1)
COUNT = Rule(0, INT32)

_USUAL_RULES: Rules = {
    **dict.fromkeys(("top_p", "min_p", "top_a", "typical_p", "tfs"), FRACTION),
    **dict.fromkeys(("xtc_probability", "xtc_threshold"), FRACTION),
    **dict.fromkeys(("top_k", "min_keep", "min_tokens", "no_repeat_ngram_size"), COUNT),
    **dict.fromkeys(("dry_allowed_length", "dry_penalty_last_n", "seed"), COUNT),
    **dict.fromkeys(("temperature", "dynatemp_range", "dynatemp_exponent"), Rule(0)),
    **dict.fromkeys(("mirostat_tau", "mirostat_eta", "dry_multiplier"), Rule(0)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), Rule(0)),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), Rule(0.01)),
    **dict.fromkeys(("dry_base", "num_beams"), Rule(1)),
    "mirostat": Rule(0, 2),
}


def usual(*names: str) -> dict[str, Rule]:
    """Returns rules for samplers that an engine takes under our names and in the usual ranges."""
    return {name: _USUAL_RULES.get(name, ANY) for name in names}


def translate(samplers: Json, rules: Rules) -> Json:
    """Returns the samplers that an engine has, under its names and within its ranges."""
    fields = {}
    for name, value in samplers.items():
        if rule := rules.get(name):
            if name == "seed":
                value %= int(rule.high) + 1  # clamping would make all large seeds the same one
            elif isinstance(value, int | float):
                value = min(max(value, rule.low), rule.high)
            fields[rule.name or name] = value
    return fields
