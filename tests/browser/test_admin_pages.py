"""The admin pages, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.clients import begin, generate, wait_until

pytestmark = pytest.mark.xdist_group("browser-admin")

MARKUP = "\"'></pre></td><script>window.ran = 1</script><img id=planted>{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def admin_key(server):
    return server.add_key(admin=True)


@pytest.fixture
def admin(page, admin_key):
    page.goto("/admin")
    page.get_by_label("Admin key").fill(admin_key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Live")).to_be_visible()
    return page


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def create_key(page, name, **fields):
    follow(page, "Keys")
    follow(page, "New key")
    for label, value in {"Name": name, **fields}.items():
        page.get_by_label(label, exact=True).fill(value)
    press(page, "Create key")
    return page.locator("#secret").inner_text()


def wait_logged(server, result):
    request_id = result.headers["X-Request-Id"]
    wait_until(lambda: server.sql("SELECT 1 FROM prompts WHERE request_id = ?", [request_id]))
    return request_id


def test_an_admin_makes_a_key_sees_it_used_cancels_its_request_and_revokes_it(admin, server, hold):
    key = create_key(admin, "reader", Uses="5")
    row = admin.get_by_role("row").filter(has_text="reader")
    wait_logged(server, generate(server, key=key))
    admin.reload()
    expect(row).to_have_count(1)
    expect(row).to_contain_text("1 of 5")
    assert key not in admin.content()

    follow(admin, "Live")
    hold(when="slow")
    call = begin(server, "chat", "slow", key=key)
    expect(row).to_contain_text("running")
    press(row, "Cancel")
    assert call.finish().error == "An admin cancelled this request."
    expect(admin.get_by_text("Nothing is waiting or running.")).to_be_visible()

    follow(admin, "Keys")
    admin.once("dialog", lambda question: question.accept())
    press(row, "Revoke")
    expect(row).to_contain_text("revoked")
    assert generate(server, key=key).status == 401

    press(admin, "Sign out")
    expect(admin.get_by_label("Admin key")).to_be_visible()


def test_editing_a_key_changes_only_what_was_typed(admin, server):
    key = create_key(admin, "edited", Uses="5", Models="test-model", Expires="2999-01-02T03:04")
    before = server.get("/api/usage", key=key).json()["key"]
    follow(admin, "Done")
    follow(admin, "edited")

    admin.get_by_label("Uses").clear()
    admin.get_by_label("Priority").fill("7")
    press(admin, "Save")

    expect(admin.get_by_role("heading", name="Keys")).to_be_visible()
    assert before["expires_at"] and before["models"] == ["test-model"]
    after = server.get("/api/usage", key=key).json()["key"]
    assert after == before | {"max_uses": None, "priority": 7}


def test_focus_stays_on_its_request_while_the_list_changes(admin, server, hold):
    gate = hold(when="slow")
    first = begin(server, "chat", "slow", ip="203.0.113.1")
    gate.wait()
    second = begin(server, "chat", "slow", ip="203.0.113.2")
    row = admin.get_by_role("row").filter(has_text="203.0.113.2")
    expect(row).to_contain_text("waiting")
    row.get_by_role("button").focus()

    first.drop()
    expect(row).to_contain_text("running")
    admin.keyboard.press("Enter")

    assert second.finish().error == "An admin cancelled this request."


def test_the_drain_switch_takes_a_backend_out_and_puts_it_back(admin, server):
    switch = admin.get_by_role("switch", name="Drain backend-1")

    switch.click()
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
    for ip in ("198.51.100.1", "198.51.100.2", "198.51.100.1", "198.51.100.1"):
        wait_logged(server, generate(server, ip=ip))
    rows = admin.locator("tbody tr")

    follow(admin, "Requests")
    admin.get_by_label("Address").fill("198.51.100.1")
    admin.get_by_label("Outcome").select_option("served")
    admin.get_by_label("From").fill("2020-01-01T00:00")
    press(admin, "Filter")
    expect(rows).to_have_count(3)

    admin.goto(f"{admin.url}&limit=2")
    follow(admin, "Older")
    expect(rows).to_have_count(1)
    rows.get_by_role("link").first.click()
    expect(admin.locator("#prompt pre")).to_have_text("Hello")


def test_no_page_is_wider_than_a_phone(admin, server):
    key = create_key(admin, "w" * 255)
    request_id = wait_logged(server, generate(server, prompt="w" * 500, key=key))
    admin.set_viewport_size({"width": 360, "height": 700})

    pages = ("", "keys", "keys/new", "usage", "requests", f"requests/{request_id}")
    for path in ("/", *(f"/admin/{page}" for page in pages)):
        assert admin.goto(path).ok
        assert admin.evaluate("document.documentElement.scrollWidth") <= 360, path
