import pytest

from llm_server.runtime.vllm_flags import vllm_flags


@pytest.mark.parametrize(
    ("model", "model_type", "tools", "reasoning"),
    [
        ("Qwen/Qwen3-8B", "qwen3", "hermes", "qwen3"),
        ("Qwen/Qwen3-4B-Instruct-2507", "qwen3", "hermes", None),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", "qwen3_moe", "qwen3_coder", None),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "qwen2", None, "deepseek_r1"),
        ("openai/gpt-oss-20b", "", "openai", "openai_gptoss"),
        ("meta-llama/Llama-3.1-8B-Instruct", "llama", "llama3_json", None),
        ("/models/my-tune/", "qwen3", "hermes", "qwen3"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", None, None),
    ],
)
def test_the_parsers_follow_the_models_name_or_else_its_type(model, model_type, tools, reasoning):
    flags = vllm_flags(model, model_type)

    assert (flags.get("--tool-call-parser"), flags.get("--reasoning-parser")) == (tools, reasoning)
    assert ("--enable-auto-tool-choice" in flags, flags["--max-model-len"]) == (bool(tools), "auto")
