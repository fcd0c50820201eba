"""Real Claude Code and opencode, with a scripted engine in the model's place."""

import json

import pytest

from tests.contract.real_clients.agents import run_claude_code, run_opencode
from tests.support.dialects import call_piece
from tests.support.sharing import shared_server

pytestmark = [
    pytest.mark.real_clients,
    pytest.mark.xdist_group("real_clients"),
    pytest.mark.timeout(900),  # with an install
]
engine, server = shared_server({"context": 65536}, auth_required=True, fresh_rows=True)

TASK = "Move the ferry to one."


def claude_code_calls(path):
    edit = {"file_path": path, "old_string": "noon", "new_string": "one"}
    return [("Read", {"file_path": path}), ("Edit", edit), ("Bash", {"command": "ls"})]


def opencode_calls(path):
    edit = {"filePath": path, "oldString": "noon", "newString": "one"}
    listing = {"command": "ls", "description": "List the files."}
    return [("read", {"filePath": path}), ("edit", edit), ("bash", listing)]


@pytest.mark.parametrize(
    ("run", "calls"),
    [(run_claude_code, claude_code_calls), (run_opencode, opencode_calls)],
    ids=["Claude Code", "opencode"],
)
def test_an_agent_edits_a_file_with_the_config_on_the_card(server, engine, tmp_path, run, calls):
    file = tmp_path / "ferry.txt"
    file.write_text("At noon.\n")
    steps = calls(str(file))

    def script(body):
        done = sum(message["role"] == "tool" for message in body["messages"])
        if "tools" not in body or done == len(steps):
            return ["It now", " leaves at one."]
        name, arguments = steps[done]
        return [{"reasoning": "Next."}, call_piece(0, json.dumps(arguments), name)]

    engine.reply_with(script)

    done = run(server, TASK, tmp_path, server.add_key())

    assert (done.returncode, "It now leaves at one." in done.stdout) == (0, True), done.stderr
    turns = [it.body for it in engine.generations if "tools" in it.body]
    assert (file.read_text(), len(turns)) == ("At one.\n", 4), turns[-1]["messages"][1:]
    assert "ferry.txt" in str(turns[-1]["messages"][-2:])
    last = server.rows(len(engine.generations))[-1]
    assert last["waived_tokens"] > 0.8 * last["prompt_tokens"], "its history is found repeated"


@pytest.mark.parametrize("run", [run_claude_code, run_opencode], ids=["Claude Code", "opencode"])
def test_an_agent_shows_at_once_that_its_budget_is_spent(server, tmp_path, run):
    done = run(server, TASK, tmp_path, server.add_key(daily_tokens=0))

    assert "has spent its budget" in done.stdout + done.stderr
