"""The pages say what happened, and name what they act on."""

import contextlib
import re

import pytest
from playwright.sync_api import expect

from tests.browser.steps import follow, press, row_with, wait_logged
from tests.browser.test_status_page import figure, send
from tests.support.clients import begin, generate
from tests.support.engine import faults
from tests.support.lending import MockLender

pytestmark = pytest.mark.xdist_group("browser-explanations")


def card(page, name):
    return page.get_by_role("article").filter(has_text=name)


def test_a_request_tells_its_story_and_history_shows_the_wait(admin, server, engine, hold):
    gate = hold(times=1)
    first = begin(server, "chat")
    gate.wait()
    second = begin(server, "chat", "the story", ip="10.0.113.2")
    expect(row_with(admin, "10.0.113.2")).to_contain_text(re.compile(r"[1-9][\d.]* s"))
    engine.fail(faults.Die(after=2), times=1, when="the story")
    gate.release()
    first.finish()

    admin.goto(f"/admin/requests/{wait_logged(server, second.finish())}")

    story = r"waited .* for a free slot.*ran on backend-1.*The backend failed.*The end"
    expect(admin.locator("#timeline")).to_contain_text(re.compile(story, re.S))
    assert engine.url not in admin.content()
    follow(admin, "History")
    expect(admin.locator("#summary")).to_contain_text("All slots of test-model were taken")
    expect(admin.locator("#events")).to_contain_text("backend-1 failed a request")
    follow(admin, "Week")
    expect(admin.get_by_role("img", name="of its slots in use")).to_be_visible()
    follow(admin, "See those requests.")
    expect(row_with(admin, "the story")).to_contain_text("backend-1")
    follow(admin, "Live")
    expect(card(admin, "backend-1")).to_contain_text(re.compile(r"\d UTC: backend-1 failed"))


def test_disconnect_stays_under_the_pointer_and_names_its_lender(admin, server, cleanup):
    def lend(name):
        key = server.add_key(name=name, lender=True)
        lender = cleanup.enter_context(
            contextlib.closing(MockLender(server, key, {"test-model": 4096}))
        )
        lender.accepted()
        expect(card(admin, f"Lent by {name}")).to_be_visible()
        return lender

    first, _ = lend("ann"), lend("bob")
    button = card(admin, "Lent by bob").get_by_role("button", name="Disconnect")
    button.hover()
    admin.reload()
    place = button.bounding_box()

    first.close()
    lend("cyd")
    expect(card(admin, "Lent by ann").locator(".badge")).not_to_have_text("up")

    assert button.bounding_box() == place
    admin.mouse.down()
    admin.mouse.up()
    expect(admin.get_by_role("alert")).to_contain_text("of bob will be disconnected")
    press(admin, "Disconnect it")
    expect(admin.locator("#news")).to_contain_text("of bob is disconnected")


def test_cards_go_on_changing_while_the_pointer_rests_on_the_list(admin, server, engine, hold):
    engine.reply(length=400, times=1)
    hold(after=100, times=1)
    with begin(server, "chat-stream", max_tokens=400):
        admin.get_by_role("button", name="Cancel").hover()

        speed = card(admin, "backend-1").locator("dt:text-is('Tokens/s') + dd")
        expect(speed).to_have_text("0")


def test_an_old_tab_asks_before_it_brings_maintenance_back(admin, server):
    server.cli("maintenance", "on", "--message", "Soon")
    assert server.stats()["models"]["test-model"]["state"] == "maintenance"
    admin.reload()
    server.cli("maintenance", "off")

    press(admin, "Change the message")

    expect(admin.get_by_role("alert")).to_contain_text("Maintenance has ended")
    assert server.stats()["maintenance"] is None


def test_blocks_ask_about_slips_and_name_the_block_that_remains(admin, server):
    def block(address, span=""):
        admin.goto("/admin/blocks")
        admin.get_by_label("Address").fill(address)
        admin.get_by_label("For", exact=True).fill(span)
        press(admin, "Block")
        return admin.get_by_role("alert")

    block("203.0.113.0/24"), block("203.0.113.7")
    expect(block("203.0.113.7", "1h")).to_contain_text("already blocked for good")
    expect(block("203.0.113.8", "3M")).to_contain_text("minutes or months")
    expect(block("203.0.113.0/2")).to_contain_text("very wide network")
    admin.goto("/admin/blocks")
    press(row_with(admin, "203.0.113.7"), "Lift")
    expect(admin.locator("#news")).to_contain_text("stays blocked by the block of 203.0.113.0/24")

    admin.set_extra_http_headers({"X-Forwarded-For": "203.0.113.9"})
    admin.goto("/")
    expect(admin.get_by_role("alert")).to_contain_text("blocked")
    expect(admin.locator(".card")).to_have_css("border-top-left-radius", "12px")


def test_requests_are_readable_and_found_as_people_type(admin, server, engine):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"at":1}'}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "seen"},
        {"role": "user", "content": [image, {"type": "text", "text": "a red\nfox"}]},
    ]
    request_id = wait_logged(
        server, generate(server, "chat", messages=messages, key=server.add_key(name="Zoë"))
    )
    wait_logged(server, generate(server, "chat", "fox, red and keyless"))

    for query, wanted, other in (
        ("token=zoe", "a red fox", "keyless"),
        ('words="red fox"', "a red fox", "keyless"),
        ("token=no key", "keyless", "a red fox"),
    ):
        admin.goto(f"/admin/requests?{query}")
        assert (row_with(admin, wanted).count(), row_with(admin, other).count()) == (1, 0)
    admin.goto(f"/admin/requests/{request_id}")
    expect(admin.locator("#prompt")).to_contain_text(
        re.compile(r'look\(\{"at":1\}\).*\[image\]', re.S)
    )


def test_a_download_has_its_period_in_its_name_or_the_form_says_what_is_wrong(admin):
    admin.goto("/admin/usage?since=2030-01-01&until=2030-01-31")
    with admin.expect_download() as download:
        press(admin, "Download CSV")
    assert download.value.suggested_filename == "usage-2030-01-01-to-2030-01-31.csv"

    admin.get_by_label("Until").fill("2029-01-01")
    press(admin, "Download CSV")

    expect(admin.get_by_role("alert")).to_contain_text("“Until” is before the first day")
    expect(admin.get_by_label("Until")).to_have_value("2029-01-01")


def test_try_it_names_the_limit_a_revoked_key_and_a_server_that_hangs(page, server, cleanup):
    tiers = server.config["tiers"]
    server.edit_config(tiers=tiers | {"terse": {"max_new_tokens": 3}})
    server.wait_for_log("Applied the new config")
    page.goto("/")
    page.get_by_label("API key").fill(key := server.add_key(tier="terse"))
    send(page, "Hello")
    expect(page.locator("#progress")).to_contain_text("The server allows you 3 tokens")

    server.cli("token", "revoke", key)
    send(page, "Hello")
    expect(page.locator("#progress")).to_contain_text("has been revoked. Make a new one")

    with server.only_worker(None, server.worker_pids()):
        send(page, "Hello")
        expect(page.locator("#progress")).to_contain_text("has stopped answering")
        press(page, "Stop")
        expect(page.locator("#progress")).to_have_text("Stopped.")


def test_the_picker_says_when_it_moves(page, server, engine, make_engine, cleanup):
    other = make_engine(model="other")
    cleanup.callback(
        server.edit_config, cluster=[engine.entry(concurrent_gens=1)], default_model=None
    )
    server.edit_config(cluster=[engine.entry(concurrent_gens=1), other], default_model="other")
    page.goto("/")
    expect(page.locator("#model")).to_have_value("other")

    other.stop()

    expect(page.locator("#picker-note")).to_contain_text("other is not available to you now")


def test_the_wait_is_this_callers_and_a_guess_is_a_range(page, server, engine, hold, cleanup):
    cleanup.callback(server.edit_config, cluster=[engine.entry(concurrent_gens=1)])
    server.edit_config(cluster=[engine.entry(concurrent_gens=3)], simultaneous_requests_per_ip=9)
    page.goto("/")
    expect(figure(page, "Slots in use").first).to_have_text("0 of 3")
    generate(server, ip="10.0.113.5")
    hold()

    for _ in range(5):
        cleanup.enter_context(begin(server, "chat-stream"))

    expect(figure(page, "In the queue").first).to_have_text(re.compile("[34]"))
    expect(figure(page, "Wait").first).to_have_text(re.compile(r"\d s to \d"))
    newcomer = server.get("/api/stats", ip="10.0.113.6").json()["models"]["test-model"]
    assert newcomer["estimated_wait_sec"] == 0
    cleanup.close()
