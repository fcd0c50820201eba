"""The status page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.clients import begin, generate, wait_until
from tests.support.engine import faults

pytestmark = pytest.mark.xdist_group("browser-status")


def send(page, prompt):
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def figure(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def test_the_try_it_box_shows_its_place_in_the_queue_and_then_streams(page, server, engine, hold):
    engine.reply("Once", " <b>upon</b>", " a time", when="story")
    ahead, halfway = hold(when="ahead"), hold(after=2, when="story")
    page.goto("/")

    with begin(server, prompt="ahead"):
        ahead.wait()
        send(page, "A story, please")
        expect(page.locator("#progress")).to_contain_text("Number 1 in the queue")
        expect(figure(page, "In the queue")).to_have_text("1")
        expect(figure(page, "Slots in use")).to_have_text("1 of 1")

    expect(page.locator("#reply")).to_have_text("Once <b>upon</b>")
    halfway.release()
    expect(page.locator("#reply")).to_have_text("Once <b>upon</b> a time")
    expect(page.locator("#progress")).to_have_text("Done.")
    expect(figure(page, "Slots in use")).to_have_text("0 of 1")


def test_stop_ends_the_generation_and_keeps_its_text(page, engine, hold):
    hold(after=1, when="endless")
    page.goto("/")
    send(page, "endless")
    expect(page.locator("#reply")).to_have_text("w0")

    page.get_by_role("button", name="Stop").click()

    expect(page.locator("#progress")).to_have_text("Stopped.")
    expect(page.locator("#reply")).to_have_text("w0")
    wait_until(lambda: engine.last.outcome == "cancelled")


def test_a_reply_that_breaks_off_says_so(page, engine):
    engine.fail(faults.Die(after=2), when="doomed")
    page.goto("/")

    send(page, "doomed")

    expect(page.locator("#progress")).to_have_class(re.compile("error"))
    expect(page.locator("#reply")).to_contain_text("w0")


def test_the_try_it_box_shows_reasoning_folded(page, engine):
    engine.reply({"reasoning_content": "Let me <b>see</b>."}, "Noon.", when="ferry")
    page.goto("/")

    send(page, "ferry")

    expect(page.locator("#reply")).to_have_text("Noon.")
    expect(page.locator("#thoughts")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.locator("#thoughts")).to_be_visible()
    expect(page.locator("#thoughts")).to_have_text("Let me <b>see</b>.")


def test_the_try_it_box_works_with_streaming_turned_off(page, server, engine, cleanup):
    def set_streaming(enabled):
        server.edit_config(enable_streaming=enabled)
        wait_until(lambda: ("/api/v1/stream" in server.get("/").text) == enabled)

    engine.reply("All", " at once", when="whole")
    set_streaming(False)
    cleanup.callback(set_streaming, True)
    page.goto("/")

    send(page, "whole")

    expect(page.locator("#reply")).to_have_text("All at once")


def test_a_key_shows_its_quota_and_is_used_by_the_try_it_box(page, server, engine):
    engine.reply("Hi", when="greet")
    page.goto("/")
    field, check = page.get_by_label("API key"), page.get_by_role("button", name="Check")
    field.fill("wrong")
    check.click()
    expect(page.locator("#quota-note")).to_contain_text("invalid")

    field.fill(server.add_key(max_uses=1))
    check.click()
    expect(figure(page, "Requests")).to_have_text("1 left of 1")
    send(page, "greet")
    expect(page.locator("#progress")).to_have_text("Done.")
    expect(figure(page, "Requests")).to_have_text("0 left of 1")
    expect(page.locator("#quota-note")).to_contain_text("do not renew")
    send(page, "greet")
    expect(page.locator("#progress")).to_contain_text("This key is spent")


def test_the_copied_url_is_the_browsers_whatever_the_server_was_told(page, server):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_extra_http_headers({"X-Forwarded-Host": "inside.invalid"})
    page.goto("/")

    page.get_by_role("button", name="Copy the URL for OpenAI SDK").press("Enter")

    expect(page.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == f"{server.url}/openai/v1"


def test_the_page_says_when_its_figures_are_out_of_date(page):
    page.goto("/")

    page.context.set_offline(True)
    expect(page.get_by_text("The server is not answering")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_text("The server is not answering")).to_be_hidden()


def test_the_apis_url_opened_in_a_browser_leads_to_connect(page):
    for path in ("/api", "/openai/v1", "/test-model/api", "/api/v1/generate"):
        page.goto(path)
        page.get_by_role("link", name="See how to connect").click()
        expect(page.get_by_role("heading", name="Connect")).to_be_visible()


def test_the_card_follows_the_key_box_and_says_when_a_spent_key_renews(page, server):
    spent, fresh = server.add_key(daily_tokens=0), server.add_key(tier="guest")
    page.goto("/")

    page.get_by_label("API key").fill(spent)
    expect(page.locator("#quota-note")).to_contain_text("spent for today. Its tokens renew on")
    page.get_by_label("API key").fill(fresh)
    expect(figure(page, "Tokens today")).to_have_text("5,000 left of 5,000")
    expect(page.locator("#quota-note")).to_have_text("This key is active.")


def test_a_mistyped_key_sends_nothing_and_gets_the_next_step(page, engine):
    page.goto("/")
    before = len(engine.generations)
    page.get_by_label("API key").fill("sk-llm-mistyped")

    send(page, "unsent")

    expect(page.locator("#progress")).to_contain_text("empty the box to go without a key")
    expect(page.get_by_label("API key")).to_be_focused()
    assert len(engine.generations) == before


def test_a_double_click_sends_once_and_a_capped_reply_says_so(page, engine):
    page.goto("/")
    before = len(engine.generations)
    page.get_by_role("textbox", name="Prompt").fill("on and on")

    page.get_by_role("button", name="Send").dblclick(delay=20)

    expect(page.locator("#progress")).to_contain_text("reached its limit")
    assert len(engine.generations) == before + 1


def test_the_wait_is_from_the_running_replys_progress_and_counts_down(page, server, engine):
    def estimate():
        found = re.search(r"about (\d+) s", page.locator("#progress").inner_text())
        return int(found[1]) if found else 0

    engine.pace(0.1, when="long")
    page.goto("/")

    with begin(server, "chat", "long", max_tokens=300, ip="10.0.113.1"):
        server.wait_queue(processing=1)
        send(page, "next")
        first = wait_until(lambda: (seconds := estimate()) > 5 and seconds)
        wait_until(lambda: 0 < estimate() < first)
        page.get_by_role("button", name="Stop").click()
    server.wait_idle()


def test_an_open_page_follows_the_settings_and_the_models(page, server, engine, make_engine):
    other, options = make_engine(model="org/other:8b"), page.locator("#model option")
    other.reply("Hi")
    page.goto("/")

    server.edit_config(cluster=[engine, other], notice="News", log_retention_days=30)
    expect(options).to_have_text(["test-model", "org/other:8b"])
    expect(page.locator(".notice")).to_have_text("News")
    expect(page.locator("#logging")).to_contain_text("kept for 30 days")
    page.locator("#model").select_option("org/other:8b")
    send(page, "Hello")
    expect(page.locator("#answerer")).to_have_text("Answered by org/other:8b.")
    expect(page.locator("#progress")).to_have_text("Done.")

    server.edit_config(cluster=[engine], auth_required=True)
    expect(page.locator("#access")).to_contain_text("You need a key")
    send(page, "Hello")
    expect(page.locator("#quota-note")).to_contain_text("This server needs a key. Paste yours")
    page.get_by_label("API key").fill(server.add_key())
    send(page, "Hello")
    expect(page.locator("#progress")).to_contain_text("org/other:8b is not available now")

    server.edit_config(auth_required=None)
    expect(page.locator("#access")).to_contain_text("No key is needed")


def test_no_other_model_answers_for_one_that_has_only_just_gone(page):
    with page.expect_response("**/parts/figures"):
        page.goto("/")
    page.locator("#model").evaluate(
        "picker => picker.append(new Option('gone', 'gone', true, true))"
    )

    send(page, "Hello")

    expect(page.locator("#progress")).to_contain_text("Unknown model")


def test_an_engine_that_fails_everything_is_not_shown_as_online(admin, server, engine, cleanup):
    cleanup.callback(engine.recover)
    engine.fail(faults.Status(500))

    wait_until(lambda: generate(server) and not server.stats()["models"]["test-model"]["online"])

    expect(admin.locator(".model .badge")).to_have_text(re.compile("failing|resting"))
    admin.goto("/")
    expect(admin.locator(".model .badge")).to_have_text("failing")


def test_the_connect_card_has_agents_configs_and_warns_of_a_small_context(page, server, engine):
    page.goto("/")

    page.get_by_text("Claude Code, Codex, opencode and Open WebUI").click()

    claude_code = page.locator("#agents section").first
    expect(claude_code.locator("code")).to_contain_text(f"ANTHROPIC_BASE_URL={server.url} ")
    expect(claude_code.locator("code")).to_contain_text(f"ANTHROPIC_MODEL={engine.model} ")
    expect(claude_code.locator("code")).to_contain_text(f"CONTEXT_TOKENS={engine.context} ")
    expect(claude_code).to_contain_text("Claude Code needs a context of 65,536 tokens")
    expect(page.locator("#agents section").last.locator(".banner")).to_have_count(0)
