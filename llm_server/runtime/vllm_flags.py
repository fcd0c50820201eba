"""The flags with which a launched vLLM can serve an agent."""

import re

# The first pattern that matches a model's name, or else its `model_type`, gives the parsers for
# its tool calls and its reasoning.
_FAMILIES = (
    (r"deepseek.?r1.*(distill|qwen)", None, "deepseek_r1"),
    (r"qwen3.?coder", "qwen3_coder", None),
    (r"qwen3[._]\d\b|qwen3_5", "qwen3_coder", "qwen3"),
    (r"qwen3.*(instruct|base)", "hermes", None),
    (r"qwen3", "hermes", "qwen3"),
    (r"qwq", "hermes", "deepseek_r1"),
    (r"qwen2|hermes", "hermes", None),
    (r"gpt.?oss", "openai", "openai_gptoss"),
    (r"deepseek.?r1", "deepseek_v3", "deepseek_r1"),
    (r"deepseek.?v4", "deepseek_v4", "deepseek_v4"),
    (r"deepseek.?v3\.?2", "deepseek_v32", "deepseek_v3"),
    (r"deepseek.?v3\.?1", "deepseek_v31", "deepseek_v3"),
    (r"deepseek.?v3", "deepseek_v3", None),
    (r"glm.?(4\.7|5)", "glm47", "glm47"),
    (r"glm.?4\.[56]|glm4_moe", "glm45", "glm45"),
    (r"kimi.?k2.*instruct", "kimi_k2", None),
    (r"kimi.?k2", "kimi_k2", "kimi_k2"),
    (r"minimax.?m2", "minimax_m2", "minimax_m2"),
    (r"magistral|ministral.*reasoning", "mistral", "mistral"),
    (r"mi[sx]tral|ministral|devstral", "mistral", None),
    (r"llama.?4", "llama4_pythonic", None),
    (r"llama.?3\.[123]", "llama3_json", None),
    (r"gemma.?4(?!b)", "gemma4", "gemma4"),
    (r"granite.?4", "granite4", None),
    (r"granite.?3", "granite", None),
    (r"olmo.?3.*think", None, "olmo3"),
    (r"olmo.?3", "olmo3", None),
    (r"seed.?oss", "seed_oss", "seed_oss"),
)


def vllm_flags(model: str, model_type: str) -> dict[str, str | None]:
    # Without `auto`, vLLM exits unless the model's whole context fits in the GPU's memory.
    flags: dict[str, str | None] = {"--max-model-len": "auto"}
    flags |= dict.fromkeys(("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"))
    names = (model.rstrip("/").rpartition("/")[2].lower(), model_type)
    found = (row[1:] for name in names for row in _FAMILIES if re.search(row[0], name))
    tools, reasoning = next(found, (None, None))
    if tools:
        flags |= {"--enable-auto-tool-choice": None, "--tool-call-parser": tools}
    return flags | ({"--reasoning-parser": reasoning} if reasoning else {})
