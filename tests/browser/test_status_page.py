"""The status page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.clients import begin, wait_until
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
