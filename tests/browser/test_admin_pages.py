"""The admin pages, in Chromium."""

import json
import re
import time

import pytest
from playwright.sync_api import expect

from tests.browser.steps import create_key, follow, press, row_with, sign_in, wait_logged
from tests.support.clients import begin, generate

pytestmark = pytest.mark.xdist_group("browser-admin")

IN_VIEW = "cell => cell.getBoundingClientRect().right <= 360"
MARKUP = "\"'></pre></td><script>window.ran = 1</script><img id=planted>{{ 7 * 7 }}"


def test_an_admin_makes_a_key_sees_it_used_cancels_its_request_and_revokes_it(admin, server, hold):
    key = create_key(admin, "reader", Uses="5")
    row = admin.get_by_role("row").filter(has_text="reader")
    wait_logged(server, generate(server, key=key))
    admin.reload()
    assert key not in admin.content()
    follow(admin, "Members")
    expect(row).to_contain_text("1 of 5")

    follow(admin, "Live")
    hold(when="slow")
    call = begin(server, "chat", "slow", key=key)
    expect(row).to_contain_text("running")
    press(row, "Cancel")
    assert call.finish().error == "An admin cancelled this request."
    expect(admin.get_by_text("Nothing is waiting or running.")).to_be_visible()

    follow(admin, "Members")
    follow(admin, "reader")
    admin.get_by_role("button", name="Revoke").click()
    press(admin, "Revoke")
    expect(row_with(admin, "the first")).to_contain_text("revoked")
    assert generate(server, key=key).status == 401

    press(admin, "Sign out")
    expect(admin.get_by_label("Admin key")).to_be_visible()


def test_editing_a_key_changes_only_what_was_typed(admin, server):
    key = create_key(admin, "edited", Uses="5", Models="test-model", Expires="2999-01-02T03:04")
    before = server.get("/api/usage", key=key).json()["key"]
    follow(admin, "Done")

    admin.get_by_label("Uses").clear()
    admin.get_by_label("Priority").fill("7")
    press(admin, "Save")

    expect(admin.get_by_role("heading", name="Members")).to_be_visible()
    assert before["expires_at"] and before["models"] == ["test-model"]
    after = server.get("/api/usage", key=key).json()["key"]
    assert after == before | {"max_uses": None, "priority": 7, "has_own_priority": True}


def test_focus_stays_on_its_request_while_the_list_changes(admin, server, hold):
    gate = hold(when="slow")
    first = begin(server, "chat", "slow", ip="10.0.113.1")
    gate.wait()
    second = begin(server, "chat", "slow", ip="10.0.113.2")
    row = admin.get_by_role("row").filter(has_text="10.0.113.2")
    expect(row).to_contain_text("waiting")
    row.get_by_role("button").focus()

    first.drop()
    expect(row).to_contain_text("running")
    admin.keyboard.press("Enter")

    assert second.finish().error == "An admin cancelled this request."


def test_the_drain_switch_takes_a_backend_out_and_puts_it_back(admin, server):
    switch = admin.get_by_role("switch", name="Drain backend-1")

    switch.click()
    expect(admin.get_by_role("alert")).to_contain_text("last backend in service for test-model")
    assert generate(server).status == 200
    press(admin, "Drain it")
    expect(switch).to_be_checked()
    assert generate(server).status == 503

    switch.click()
    expect(switch).not_to_be_checked()
    assert generate(server).status == 200


def test_markup_in_prompts_replies_headers_and_names_stays_text(admin, server, engine):
    key = create_key(admin, MARKUP)
    engine.reply(MARKUP, when="planted")
    sent = {"key": key, "headers": {"User-Agent": MARKUP}, "max_tokens": 99}
    ids = [wait_logged(server, generate(server, api, MARKUP, **sent)) for api in ("kobold", "chat")]

    for path in ("keys", "usage", "requests", *(f"requests/{it}" for it in ids)):
        admin.goto(f"/admin/{path}")
        expect(admin.get_by_role("link", name=MARKUP).first).to_be_visible()
        assert admin.locator("#planted, body script").count() == 0, path
        if "/" in path:
            for place in ("#prompt pre", "#response pre", "dt:text-is('user-agent') + dd"):
                expect(admin.locator(place)).to_have_text(MARKUP)


def test_the_log_is_filtered_and_paged(admin, server):
    for ip in ("10.51.100.1", "10.51.100.2", "10.51.100.1", "10.51.100.1"):
        wait_logged(server, generate(server, ip=ip))
    rows = admin.locator("tbody tr")

    follow(admin, "Requests")
    admin.get_by_label("Address").fill("10.51.100.1")
    admin.get_by_label("Outcome").select_option("served")
    admin.get_by_label("From").fill("2020-01-01T00:00")
    press(admin, "Filter")
    expect(rows).to_have_count(3)

    admin.goto(f"{admin.url}&limit=2")
    follow(admin, "Older")
    expect(rows).to_have_count(1)
    rows.get_by_role("link").first.click()
    expect(admin.locator("#prompt pre")).to_have_text("Hello")


def test_a_phone_shows_every_column_of_every_page(admin, server):
    key = create_key(admin, "w" * 255)
    request_id = wait_logged(server, generate(server, prompt="w" * 500, key=key))
    admin.set_viewport_size({"width": 360, "height": 700})

    pages = (
        "",
        "keys",
        "keys/new",
        "invites",
        "blocks",
        "usage",
        "requests",
        f"requests/{request_id}",
    )
    for path in ("/", *(f"/admin/{page}" for page in pages)):
        assert admin.goto(path).ok
        assert admin.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert admin.evaluate(f"[...document.querySelectorAll('td')].every({IN_VIEW})"), path


def test_cancel_stays_under_the_pointer_while_a_row_above_ends(admin, server, hold):
    gate, key = hold(when="slow"), server.add_key(name="pointed at")
    first = begin(server, "chat", "slow", ip="10.0.113.1")
    gate.wait()
    second = begin(server, "chat", "slow", ip="10.0.113.2", key=key)
    expect(row_with(admin, "pointed at")).to_be_visible()
    with begin(server, "chat", "slow", ip="10.0.113.3"):
        expect(row_with(admin, "10.0.113.3")).to_be_visible()
        row_with(admin, "pointed at").get_by_role("button").hover()

        first.drop()
        expect(row_with(admin, "10.0.113.1")).to_contain_text("ended")
        admin.mouse.down()
        admin.mouse.up()

        assert second.finish().error == "An admin cancelled this request."
        expect(admin.locator("#news")).to_have_text(re.compile("Cancelled .* of pointed at"))


def test_a_form_opened_before_another_edit_saves_only_its_own_change(admin, server):
    key = server.add_key(name="contested", admin=True, max_uses=5, expires="2999-01-02")
    follow(admin, "Members")
    follow(admin, "contested")
    expect(admin.get_by_label("Uses")).to_have_value("5")
    server.sql(
        "UPDATE token_auth SET admin = 0, max_uses = 9, expires_at = NULL WHERE max_uses = 5"
    )

    admin.get_by_label("Tokens a day").fill("77")
    press(admin, "Save")

    expect(admin.locator("#news")).to_have_text("Saved contested.")
    saved = server.get("/api/usage", key=key).json()["key"]
    fields = ("admin", "max_uses", "expires_at", "daily_tokens")
    assert [saved[name] for name in fields] == [False, 9, None, 77]


def test_unticking_the_only_admin_asks_first(admin):
    follow(admin, "Members")
    follow(admin, "the admin")
    admin.get_by_label("May sign in").uncheck()
    press(admin, "Save")

    expect(admin.get_by_role("alert")).to_contain_text("only admin key")
    follow(admin, "No, go back")
    expect(admin.get_by_label("May sign in")).to_be_checked()


def test_a_doubtful_key_is_made_only_after_a_warning(admin, server):
    admin.goto("/admin/keys/new")
    typed = {"Name": "The Admin", "Models": "nonesuch", "Expires": "2001-01-01T00:00"}
    for label, value in (typed | {"User header": "not a header"}).items():
        admin.get_by_label(label, exact=True).fill(value)
    press(admin, "Create key")
    expect(admin.get_by_role("alert")).to_contain_text("“User header” should be")

    admin.get_by_label("User header").clear()
    press(admin, "Create key")
    for label in typed:
        expect(admin.get_by_role("alert")).to_contain_text(f"{label}: ")
    assert not server.sql("SELECT 1 FROM token_auth WHERE models = 'nonesuch'")

    press(admin, "Create key anyway")
    expect(admin.locator("#secret")).to_be_visible()
    expect(admin.get_by_role("alert")).to_contain_text("This key is expired")


def test_a_double_click_on_a_slow_link_makes_one_key(admin, server):
    sent = []
    admin.goto("/admin/keys/new")
    admin.get_by_label("Name", exact=True).fill("clicked twice")
    admin.route("**/keys/new", lambda route: sent.append(route))
    box = admin.get_by_role("button", name="Create key").bounding_box()

    admin.mouse.dblclick(box["x"] + 9, box["y"] + 9, delay=50)

    (route,) = sent
    repeated = route.fetch().text()  # as a browser with no JavaScript would send it
    route.continue_()
    assert admin.locator("#secret").inner_text() in repeated
    assert len(server.sql("SELECT 1 FROM token_auth WHERE name = 'clicked twice'")) == 1


def test_requests_are_found_by_name_network_minute_id_and_words(admin, server):
    key = server.add_key(name="Søren")
    wanted = generate(server, "chat", 'Über the "moon"', key=key, ip="10.0.2.130")
    request_id = wait_logged(server, wanted)
    wait_logged(server, generate(server, "chat", "the sun", ip="10.0.2.1"))
    moment = time.time() - 7200
    server.sql("UPDATE prompts SET timestamp = ? WHERE request_id = ?", [moment, request_id])
    minute = time.strftime("%Y-%m-%dT%H:%M", time.gmtime(moment))

    admin.goto("/admin/requests")
    for typed in (
        {"Member or key": "søren"},
        {"Address": "10.0.2.128/25"},
        {"From": minute, "Until": minute},
        {"Request id": request_id},
        {"Words": '"MOON" über', "Address": "10.0.2.0/24"},
    ):
        admin.locator("[role=search] input").evaluate_all("all => all.map(it => it.value = '')")
        for label, value in typed.items():
            admin.get_by_label(label).fill(value)
        with admin.expect_navigation():
            press(admin, "Filter")
        expect(admin.locator("td.preview")).to_have_text(['Über the "moon"'])


def test_a_cut_chat_shows_its_messages_and_says_so(admin, server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a" * 5000}]
    refused = generate(server, "chat", messages=messages, key=server.add_key(max_uses=0))
    request_id = wait_logged(server, refused)
    of_the_first_release = json.dumps(messages, separators=(",", ":"))[:1000]

    for stored, start in ((None, []), (of_the_first_release, ["Be brief."])):
        change = "UPDATE prompts SET prompt = COALESCE(?, prompt) WHERE request_id = ?"
        server.sql(change, [stored, request_id])
        admin.goto(f"/admin/requests/{request_id}")
        expect(admin.locator("#prompt pre")).to_have_text([*start, re.compile("^a+…?$")])
        expect(admin.get_by_text("This chat is cut.")).to_be_visible()


def test_signing_in_leads_to_the_page_that_was_asked_for(page, server, admin_key):
    request_id = wait_logged(server, generate(server))
    page.goto(f"/admin/requests/{request_id}")

    sign_in(page, "mistyped")
    expect(page.get_by_role("alert")).to_be_visible()
    sign_in(page, admin_key)

    expect(page.get_by_role("heading", name=request_id)).to_be_visible()
