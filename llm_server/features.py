"""What a request may need of an engine, beyond writing text.

Each engine declares the features that it supports. A request goes only to a backend that has all
that it needs, and is refused if there is none, so no field can be dropped in silence. Samplers are
no features: presets carry dozens, and an engine leaves out those that it lacks.
"""

from collections.abc import Iterable
from typing import Literal

from llm_server.errors import InvalidRequest

Feature = Literal[
    "tools",
    "forced_tool",
    "images",
    "audio",
    "video",
    "choices",
    "schema",
    "grammar",
    "regex",
    "choice",
    "structured_outputs",
    "allowed_token_ids",
    "beams",
    "logprobs",
    "echo",
    "suffix",
    "prefill",
    "template_options",
    "thinking_budget",
]

# What each feature is called, and the fields that ask for it.
FEATURES: dict[Feature, tuple[str, tuple[str, ...]]] = {
    "tools": ("tool calls", ("tools",)),
    "forced_tool": ("forcing a tool call", ("tool_choice",)),
    "images": ("images", ("image_url", "image")),
    "audio": ("audio", ("input_audio", "audio_url")),
    "video": ("video", ("video_url",)),
    "choices": ("several replies, or token ids", ("n", "prompt")),
    "schema": ("JSON or a schema", ("response_format", "json_schema", "guided_json", "format")),
    "grammar": ("a grammar", ("grammar",)),
    "regex": ("a regular expression", ("guided_regex", "structured_outputs")),
    "choice": ("a choice of answers", ("guided_choice", "structured_outputs")),
    "structured_outputs": ("this form of output", ("structured_outputs", "response_format")),
    "allowed_token_ids": ("a list of allowed tokens", ("allowed_token_ids",)),
    "beams": ("beam search", ("use_beam_search",)),
    "logprobs": ("log probabilities", ("logprobs",)),
    "echo": ("echoing logprobs or token ids", ("echo",)),
    "suffix": ("filling in the middle", ("suffix",)),
    "prefill": ("a prefill, the assistant's last message", ("continue_final_message", "messages")),
    "template_options": ("template options", ("chat_template_kwargs", "add_generation_prompt")),
    "thinking_budget": ("a budget for thinking", ("thinking_token_budget",)),
}


class Unsupported(InvalidRequest):
    """An engine lacks a feature. Another engine of the same model may have it."""

    code = "unsupported_parameter"

    def __init__(self, features: Iterable[Feature], reason: str = "") -> None:
        self.features = sorted(features, key=list(FEATURES).index)
        named = [FEATURES[feature] for feature in self.features]
        listed = " or ".join(f"{what} ({', '.join(fields)})" for what, fields in named)
        message = f"This model does not support {listed}. Leave that out, or use another model."
        super().__init__(f"{message} {reason}".strip(), field=named[0][1][0])
