"""Trusted lenders, pauses, a restart of Redis, and the `lend` of the last release."""

import shutil
import subprocess
import sys
import time

import pytest

from tests.support.clients import APIS, STREAMING_APIS, begin, generate, wait_until
from tests.support.community import Community
from tests.support.engine import retrieval, words
from tests.support.fleet import address
from tests.support.processes import ROOT, ProcessTree

pytestmark = pytest.mark.xdist_group("lender_choices")

TOOLS = [{"type": "function", "function": {"name": "run"}}]
CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "run", "arguments": "{}"}}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Community(tmp_path_factory.mktemp("lend")) as community:
        yield community


@pytest.fixture
def site(started):
    yield started
    started.reset()


def test_a_trusted_lender_serves_tools_embeddings_and_rerank_with_no_consent(
    site, engine, make_engine
):
    ann, shy = site.here.add_key("--trusted"), site.key(lent=False, no_log=True)
    site.drain_own()
    site.lend(ann, engine)
    for kind in ("embedding", "rerank"):
        site.lend(ann, make_engine(model=f"a-{kind}", kind=kind))
    engine.reply({"tool_calls": [CALL]})
    texts = [f"text {number}" for number in range(40)]

    called = generate(site.there, "chat", key=shy, tools=TOOLS).body["choices"][0]
    vectors = site.there.post("/v1/embeddings", {"model": "a-embedding", "input": texts}, key=shy)
    ranking = {"model": "a-rerank", "query": "text 1", "documents": texts[:3]}

    assert called["finish_reason"] == "tool_calls"
    assert [it["embedding"] for it in vectors.json()["data"]] == [
        pytest.approx(retrieval.vector(text, "a-embedding")) for text in texts
    ]
    assert len(site.there.post("/v1/rerank", ranking, key=shy).json()["results"]) == 3
    assert "a lender whom the admin trusts" in site.there.get("/").text
    site.here.cli("token", "edit", ann, "--no-trusted")
    wait_until(lambda: generate(site.there, "chat", key=shy, model="test-model").status == 503)


def test_a_game_pauses_the_loan_hands_its_replies_on_and_frees_the_memory(
    site, make_engine, cleanup, tmp_path
):
    engine = make_engine("ollama")
    site.drain_own()
    lender = site.lend(site.key(lender=True), engine, "--pause-while", "C:\\Games\\QUAKE9.exe")
    engine.hold(after=3, when="Hello")
    call = begin(site.there, "kobold-sse", max_tokens=9)
    call.read(3)
    wait_until(lambda: engine.loaded)

    game = ProcessTree(
        [shutil.copy(shutil.which("sleep"), tmp_path / "quake9"), "60"], tmp_path / "game.log"
    )
    cleanup.callback(game.kill)

    lender.says("QUAKE9.exe is running")
    site.wait_for_state("paused")
    assert "paused while its owner needs it" in generate(site.there).shown
    site.drain_own(False)
    assert call.finish().text == words(9)
    lender.says("memory is free")
    assert not engine.loaded
    game.kill()
    lender.says("Lending test-model", times=2)
    site.wait_for_state("up")


@pytest.mark.parametrize(
    ("zone", "said"), [("UTC", "outside your lending hours"), ("LLM-6", "Lending test-model")]
)
def test_hours_go_by_the_lenders_own_clock(site, engine, zone, said):
    hour = time.gmtime().tm_hour + 6
    hours = f"{(hour - 2) % 24}:00-{(hour + 2) % 24:02}:00"

    site.lend(
        site.key(lender=True),
        engine,
        "--hours",
        hours,
        env={"TZ": zone},
        until=said,
        program=[sys.executable, "-m", "llm_server"],
    )

    wait_until(site.lent)
    site.wait_for_state("paused" if zone == "UTC" else "up")


def test_running_and_waiting_replies_go_on_through_a_restart_of_redis(site, engine):
    site.drain_own()
    site.lend(site.key(lender=True), engine, "--slots", 4)
    gate = engine.hold(after=3)
    calls = [
        begin(site.nodes[at % 2], STREAMING_APIS[at % 4], ip=address(at), max_tokens=9)
        for at in range(6)
    ]
    gate.wait(4)
    site.here.wait_queue(queued=2)

    site.redis.kill()
    gate.release()
    engine.wait_running(0)
    site.redis.start()

    assert [(it.shown, it.complete) for it in (call.finish() for call in calls)] == [
        (words(9), True)
    ] * 6
    assert len(engine.generations) == 6


def test_an_alias_beats_the_name_of_a_lender_that_has_left(site, make_engine):
    site.lend(site.key(lender=True, models=["qwen"]), make_engine(model="qwen")).kill()
    site.wait_for_state("down")

    site.there.edit_config(models={"test-model": {"aliases": ["qwen"]}})

    wait_until(lambda: generate(site.there, "chat", model="qwen").status == 200)
    site.there.edit_config(models=None)


def test_the_lend_of_the_last_release_still_works_and_gets_no_tools(site, engine, tmp_path):
    archive = subprocess.run(
        ["git", "archive", "53f3ed5", "llm_server"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("This needs the repository's history.")
    subprocess.run(["tar", "x", "-C", tmp_path], input=archive.stdout, check=True)
    ann, old = site.key(lender=True), {"PYTHONPATH": str(tmp_path)}
    passed = site.here.log().count("has passed a check")

    site.lend(ann, engine, program=[sys.executable, "-P", "-m", "llm_server"], env=old)

    wait_until(lambda: site.here.log().count("has passed a check") > passed)
    assert generate(site.there, "chat", key=ann, tools=TOOLS).status == 200
    assert "tools" in site.own.last.body
    site.drain_own()
    assert {generate(site.there, api).text for api in APIS} == {words(5)}
