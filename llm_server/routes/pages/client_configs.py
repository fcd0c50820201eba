"""Whole configs for coding agents and Open WebUI. The key stays in the variable LLM_SERVER_KEY."""

import json
import shlex
from typing import NamedTuple

_USUAL_CONTEXT = 65_536  # It stands in where the engine does not tell.
_OUTPUT_TOKENS = 8192
_KEY = '"${LLM_SERVER_KEY:-none}"'


class ClientConfig(NamedTuple):
    client: str
    where: str
    text: str
    least_context: int = 0  # with less, the client's own prompt leaves it no room to work


def client_configs(
    base: str, model: str, context: int | None, max_reply: int
) -> list[ClientConfig]:
    context = context or _USUAL_CONTEXT
    output, openai = min(_OUTPUT_TOKENS, max_reply, context // 4), f"{base}/openai/v1"
    claude_code = _command(
        "claude --permission-mode acceptEdits",  # Its default mode needs Anthropic's own models.
        "ANTHROPIC_AUTH_TOKEN",
        ANTHROPIC_BASE_URL=base,
        ANTHROPIC_MODEL=model,  # Without this it ignores the context's size.
        ANTHROPIC_DEFAULT_HAIKU_MODEL=model,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=context,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=output,
    )
    codex = (
        f"model = {json.dumps(model, ensure_ascii=False)}\n"
        f"model_context_window = {context}\n"
        'model_provider = "llm-server"\n\n'
        "[model_providers.llm-server]\n"
        'name = "llm-server"\n'
        f"base_url = {json.dumps(openai)}\n"
        'env_key = "LLM_SERVER_KEY"\n'
        'wire_api = "responses"'
    )
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": openai, "apiKey": "{env:LLM_SERVER_KEY}"},
        "models": {model: {"limit": {"context": context, "output": output}}},
    }
    opencode = {"model": f"llm-server/{model}", "provider": {"llm-server": provider}}
    open_webui = _command(
        "open-webui serve --host 127.0.0.1",
        "OPENAI_API_KEY",
        OPENAI_API_BASE_URL=openai,
        DEFAULT_MODELS=model,
        DEFAULT_MODEL_PARAMS='{"function_calling":"legacy"}',
        ENABLE_FORWARD_USER_INFO_HEADERS="true",
        ENABLE_OLLAMA_API="false",
    )
    return [
        ClientConfig("Claude Code", "Run this in your project.", claude_code, 65_536),
        ClientConfig("Codex", "Add this to ~/.codex/config.toml.", codex, 32_768),
        ClientConfig(
            "opencode",
            "Save this as ~/.config/opencode/opencode.json.",
            json.dumps(opencode, indent=2, ensure_ascii=False),
            32_768,
        ),
        ClientConfig("Open WebUI", "Run this for its first start.", open_webui),
    ]


def _command(program: str, key_variable: str, **variables: object) -> str:
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]
    return " \\\n".join([f"{key_variable}={_KEY}", *lines, program])
