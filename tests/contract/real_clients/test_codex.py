"""The real Codex CLI, with a scripted engine in the model's place."""

import json

import pytest

from tests.contract.real_clients.codex import run_codex
from tests.support.dialects import call_piece
from tests.support.engine import faults
from tests.support.sharing import shared_server

pytestmark = [
    pytest.mark.real_clients,
    pytest.mark.xdist_group("real_clients"),
    pytest.mark.timeout(900),  # with an install
]
engine, server = shared_server({"context": 32768, "system_must_be_first": True}, auth_required=True)

PATCH = "*** Begin Patch\n*** Update File: ferry.txt\n@@\n-At noon.\n+At one.\n*** End Patch\n"


@pytest.fixture
def codex(server, tmp_path):
    key = server.add_key()
    (tmp_path / "ferry.txt").write_text("At noon.\n")
    return lambda **options: run_codex(
        server, "Move the ferry to one.", tmp_path, **{"key": key} | options
    )


@pytest.mark.parametrize(
    ("model", "tool", "arguments"),
    [
        ("test-model", "exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}END"}),
        ("gpt-5.5", "apply_patch", {"input": PATCH}),  # under this name it has a custom tool
    ],
    ids=["function", "custom tool"],
)
def test_codex_edits_a_file(codex, engine, tmp_path, model, tool, arguments):
    text = json.dumps(arguments)
    call = call_piece(0, text[:20], tool), call_piece(0, text[20:])
    engine.reply({"reasoning": "One line to change."}, "Editing.", *call, times=1)
    engine.reply("It now", " leaves at one.")

    done = codex(model=model)

    assert (done.returncode, done.stdout.strip()) == (0, "It now leaves at one."), done.stderr
    first, second = (generation.body["messages"] for generation in engine.generations)
    *start, turn, result = second
    assert (tmp_path / "ferry.txt").read_text() == "At one.\n", result
    assert [message["role"] for message in first] == ["system", "user"]
    assert start == first
    assert (turn["reasoning"], turn["content"]) == ("One line to change.", "Editing.")
    assert turn["tool_calls"][0]["function"] == {"name": tool, "arguments": text}
    assert (result["tool_call_id"], "ferry.txt" in result["content"]) == ("call_0", True)


def test_codex_shows_why_its_key_is_refused(codex):
    done = codex(key="wrong")

    assert (done.returncode, "API key" in done.stderr) == (1, True), done.stderr


def test_codex_takes_no_broken_reply_for_a_whole_one(codex, engine):
    engine.reply({"reasoning": "Hm."}, "It now", " leaves")
    engine.fail(faults.ErrorEvent(after=2))

    done = codex()

    assert (done.returncode, "The reply was cut off" in done.stderr) == (1, True), done.stderr
