"""Invites, tiers, rotation, erasure, blocks, maintenance and usage, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.steps import create_key, follow, press, row_with, wait_logged
from tests.support.clients import begin, generate

pytestmark = pytest.mark.xdist_group("browser-community")


def invite(admin, uses):
    follow(admin, "Invites")
    admin.get_by_label("Tier").select_option("guest")
    admin.get_by_label("Uses").fill(str(uses))
    press(admin, "Create invite")
    return admin.locator("#secret").inner_text()


def test_a_newcomer_joins_with_no_javascript_and_a_reload_spends_nothing(admin, browser, server):
    link = invite(admin, uses=2)
    with browser.new_context(java_script_enabled=False) as context:
        newcomer = context.new_page()
        headers = newcomer.goto(link).headers
        newcomer.reload()
        newcomer.get_by_label("Your name").fill("<b>Ann</b>")
        press(newcomer, "Get my key")
        key = newcomer.locator("#secret").inner_text()
        newcomer.reload()
        expect(newcomer.locator("#secret")).to_have_text(key)
        expect(newcomer.get_by_role("heading", name="Welcome, <b>Ann</b>")).to_be_visible()
        newcomer.get_by_text("has no field for a key").click()
        expect(newcomer.get_by_text(f"{server.url}/key/{key}/api", exact=True)).to_be_visible()

    assert (headers["referrer-policy"], headers["cache-control"]) == ("no-referrer", "no-store")
    assert server.get("/api/usage", key=key).json()["key"]["tier"] == "guest"
    assert key.encode().hex() not in str(server.sql("SELECT * FROM switches"))
    follow(admin, "Done")
    admin.once("dialog", lambda question: question.accept())
    press(row_with(admin, "1 of 2"), "Revoke")
    expect(row_with(admin, "1 of 2")).to_contain_text("revoked")
    for bad, why in ((link, "has been revoked"), (link[:-1], "is unknown")):
        admin.goto(bad)
        expect(admin.get_by_role("alert")).to_contain_text(why)


def test_a_key_is_shown_once_and_a_spent_invite_says_so(admin):
    admin.goto(link := invite(admin, uses=1))
    admin.get_by_label("Your name").fill("Bo")
    admin.get_by_role("button", name="Get my key").dblclick()
    key = admin.locator("#secret").inner_text()
    admin.wait_for_url("/me")

    admin.reload()
    assert key not in admin.content()
    admin.goto(link)
    expect(admin.get_by_role("alert")).to_contain_text("used up")


def test_a_key_gets_a_tier_privacy_and_users(admin, server):
    admin.goto("/admin/keys/new")
    admin.get_by_label("Name", exact=True).fill("bot")
    admin.get_by_label("Tier").select_option("guest")
    admin.get_by_label("User header").fill("X-User")
    admin.get_by_label("Log no text").check()
    press(admin, "Create key")

    key = server.get("/api/usage", key=admin.locator("#secret").inner_text()).json()["key"]
    assert (key["priority"], key["no_log"], key["user_header"]) == (300, True, "X-User")
    follow(admin, "Members")
    expect(row_with(admin, "bot")).to_contain_text("of 5,000")


def test_a_key_is_rotated_and_erased_after_a_question(admin, server):
    old = create_key(admin, "leaked")
    result = generate(server, prompt="private", key=old)
    wait_logged(server, result)
    follow(admin, "Done")

    press(admin, "Erase")
    expect(admin.get_by_role("alert")).to_contain_text("gone for good")
    press(admin, "Erase")
    expect(admin.locator("#news")).to_have_text("Rows erased: 1.")
    assert server.row_of(result)["prompt"] is None

    admin.get_by_role("button", name="Rotate").click()
    expect(admin.get_by_role("alert")).to_contain_text("will stop working")
    press(admin, "Rotate")
    new = admin.locator("#secret").inner_text()
    assert [generate(server, key=it).status for it in (old, new)] == [401, 200]


def test_text_without_a_key_is_erased_by_request_and_by_address(admin, server):
    one, other = (generate(server, prompt="private", ip="10.7.7.7") for _ in range(2))
    wait_logged(server, other)
    admin.goto(f"{server.url}/admin/requests/{wait_logged(server, one)}")

    press(admin, "Erase this request")
    press(admin, "Erase")
    assert [server.row_of(it)["prompt"] for it in (one, other)] == [None, "private"]

    admin.goto(f"{server.url}/admin/requests")
    admin.get_by_label("Its sender's IP").fill("10.7.7.7")
    press(admin, "Erase")
    expect(admin.get_by_role("alert")).to_contain_text("all that came from 10.7.7.7 without a key")
    press(admin, "Erase")
    assert server.row_of(other)["prompt"] is None


def test_an_address_is_blocked_from_live_and_from_a_request(admin, server, hold):
    request_id = wait_logged(server, generate(server, ip="fd00:db8::5"))
    hold(when="slow")
    running = begin(server, "chat", "slow", ip="10.0.113.9")

    follow(admin, "Block 10.0.113.9")
    admin.get_by_label("For", exact=True).fill("12h")
    press(admin, "Block")
    assert "blocked" in running.finish().error
    press(row_with(admin, "10.0.113.9"), "Lift")
    expect(admin.locator("#news")).to_contain_text("Lifted")
    assert generate(server, ip="10.0.113.9").status == 200

    admin.goto(f"/admin/requests/{request_id}")
    follow(admin, "Block fd00:db8::/64")
    press(admin, "Block")
    expect(row_with(admin, "fd00:db8::/64")).to_be_visible()
    assert generate(server, ip="fd00:db8::6").status == 403


def test_a_block_of_the_admins_own_address_asks_first(admin):
    admin.set_extra_http_headers({"X-Forwarded-For": "10.51.100.7"})
    admin.goto("/admin/blocks?address=10.51.100.0/24")

    press(admin, "Block")
    expect(admin.get_by_role("alert")).to_contain_text("your own address")
    press(admin, "Block anyway")

    expect(admin.get_by_text("blocked")).to_be_visible()
    admin.set_extra_http_headers({})
    admin.goto("/admin/blocks")
    expect(row_with(admin, "10.51.100.0/24")).to_be_visible()


def test_maintenance_is_switched_and_shown_to_members(admin, server):
    admin.get_by_label("Message").fill("Back at <five>")
    press(admin, "Begin maintenance")
    expect(admin.locator("#maintenance")).to_contain_text("Back at <five>")
    assert generate(server).status == 503
    assert "In maintenance: Back at &lt;five&gt;" in server.get("/").text

    press(admin, "End maintenance")
    expect(admin.locator("#news")).to_have_text("Maintenance has ended.")
    assert generate(server).status == 200


def test_usage_is_grouped_for_any_dates_and_downloaded(admin, server):
    key = server.add_key(name="=1+1", tier="guest", user_header="X-User")
    wait_logged(server, generate(server, key=key, headers={"X-User": "cleo"}))
    wait_logged(server, generate(server, ip="10.0.2.44", max_tokens=99))
    follow(admin, "Usage")
    totals = admin.get_by_role("region", name="Totals")

    admin.get_by_label("From").fill("2020-01-01")
    with admin.expect_download() as download:
        press(admin, "Download CSV")
    assert ",'=1+1,1," in download.value.path().read_text()
    for by, shown in (("tier", "guest"), ("backend", "backend-1"), ("user", "cleo")):
        admin.get_by_role("combobox").select_option(label=by)
        press(admin, "Show")
        expect(totals).to_contain_text(shown)

    follow(admin, "no key")
    expect(totals.locator("tbody tr").first).to_contain_text("10.0.2.44")
    expect(admin).to_have_url(re.compile("since=2020-01-01"))
    admin.get_by_label("Until").fill("2020-01-31")
    press(admin, "Show")
    expect(totals).to_have_count(0)
