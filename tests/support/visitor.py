"""A member at their own page, with a cookie jar but no browser."""

import html
import re

import requests


class Visitor:
    def __init__(self, server, ip="10.9.0.1"):
        self.server, self.http = server, requests.Session()
        self.http.headers["X-Forwarded-For"] = ip

    def get(self, path, **options):
        return self.http.get(self.server.url + path, timeout=30, **options)

    def post(self, path, **form):
        return self.http.post(self.server.url + path, form, timeout=30)

    def with_key(self, key):
        assert self.post("/login", key=key).url.endswith("/me")
        return self

    def send(self, path, **form):
        """Sends one of the page's forms."""
        csrf = re.search(r'name="csrf" value="(\w+)"', self.get("/me").text)[1]
        return self.post(f"/me{path}", csrf=csrf, **form)

    def new_key(self, label=""):
        return secret_in(self.send("/keys", label=label))

    @property
    def is_signed_in(self):
        return self.get("/me").status_code == 200


def secret_in(response):
    return re.search(r'id="secret">([^<]+)', response.text)[1]


def alert_in(response):
    return html.unescape(re.search(r'role="alert">([^<]+)', response.text)[1])
