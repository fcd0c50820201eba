"""`--model` runs vLLM on a GPU, or else `transformers serve`, which does not tell its context."""

import json
import os
import sys
from pathlib import Path

import pytest

from llm_server.runtime.launched_engine import engine_venv
from tests.support.clients import generate, wait_until
from tests.support.engine import words
from tests.support.processes import ROOT


@pytest.fixture
def launch(make_server, tmp_path, monkeypatch):
    """Serves a folder with this `config.json`, through a `transformers` that is the stand-in."""
    if Path(sys.executable).with_name("transformers").exists():
        pytest.skip("The real transformers is installed here, and would be used.")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    venv = engine_venv("cpu")
    options = """'{"flavour": "openai", "model": "'$2'", "port": '$6'}'"""
    programs = {
        tmp_path / "nvidia-smi": "exit 1",
        venv / "installed": "",
        venv / "bin/python": f"""exec '{sys.executable}' "$@" """,
        venv / "bin/transformers": f"cd '{ROOT}' && "
        f"exec '{sys.executable}' -m tests.support.engine {options}",
    }
    gpu = engine_venv("vllm")
    programs |= {gpu / name: programs[venv / name] for name in ("installed", "bin/python")}
    programs[gpu / "bin/vllm"] = f"echo $@ >'{tmp_path}/arguments'; " + programs[
        venv / "bin/transformers"
    ].replace('"openai"', '"vllm"')
    for path, script in programs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def start(model_config, has_gpu=False, flags=(), **config):
        if has_gpu:
            (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0\n")
        (tmp_path / "config.json").write_text(json.dumps(model_config))
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return make_server(args=["--model", tmp_path, *flags], env=env, **config)

    start.arguments = tmp_path / "arguments"
    return start


def context_of(server):
    return server.get("/api/extra/true_max_context_length").json()["value"]


def test_it_is_read_from_the_model_and_the_admins_own_wins(launch):
    server = launch({"text_config": {"max_position_embeddings": 300}})

    result = generate(server, prompt="word " * 2000)

    assert (context_of(server), result.text) == (300, words(5))
    assert result.body["results"][0]["prompt_tokens"] < 300
    server.edit_config(context_size=200)
    wait_until(lambda: context_of(server) == 200)


def test_on_a_gpu_vllm_gets_flags_for_agents_and_the_admins_own_win(launch):
    flags = ["--", "--max_model_len=4096", "--reasoning-parser", "deepseek_r1"]

    server = launch({"model_type": "qwen3"}, has_gpu=True, flags=flags)

    given = launch.arguments.read_text()
    assert "--enable-auto-tool-choice --tool-call-parser hermes --max_model_len=4096" in given
    assert ("auto --" in given, given.count("--reasoning-parser")) == (False, 1)
    assert "Its flags are: --enable-prompt-tokens-details" in server.log()


def test_a_model_that_does_not_say_is_served_with_a_warning(launch):
    server = launch({"model_type": "mamba"})

    assert generate(server).text == words(5)
    assert "is unknown. Set context_size." in server.log()
