"""What a person does on the pages."""

from tests.support.clients import wait_until


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def row_with(page, text):
    return page.get_by_role("row").filter(has_text=text)


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def create_key(page, name, **fields):
    follow(page, "Members")
    follow(page, "New member")
    for label, value in {"Name": name, **fields}.items():
        page.get_by_label(label, exact=True).fill(value)
    press(page, "Create key")
    return page.locator("#secret").inner_text()


def wait_logged(server, result):
    request_id = result.headers["X-Request-Id"]
    wait_until(lambda: server.sql("SELECT 1 FROM prompts WHERE request_id = ?", [request_id]))
    return request_id
