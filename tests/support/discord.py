"""A stand-in for Discord's OAuth2 and the two routes that we ask, written from Discord's docs."""

import base64
import secrets
import threading
from urllib.parse import urlencode

from flask import Flask, redirect, request
from werkzeug.serving import make_server

from tests.support.ports import HOST, free_port

CLIENT_ID, CLIENT_SECRET, GUILD = "1234", "a-secret", "5678"


class Discord:
    def __init__(self):
        self.roles = {}  # by the id of each user who is in the guild
        self.visitor = ("", "")  # the id and name of whoever is signed in to Discord
        self.trouble = None  # an answer that replaces all others of the API
        self.lifetime = 604800
        self.grants = {}  # the user of each code and token
        self.issued, self.checks = [], []
        app = Flask(__name__)
        app.before_request(lambda: self.trouble if request.path.startswith("/api/") else None)
        app.get("/oauth2/authorize")(self._authorize)
        app.post("/api/v10/oauth2/token")(self._token)
        app.get("/api/v10/users/@me")(self._user)
        app.get("/api/v10/users/@me/guilds/<guild>/member")(self._member)
        self._server = make_server(HOST, port := free_port(), app, threaded=True)
        self.url = f"http://{HOST}:{port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()

    def settings(self, **keys):
        ours = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "guild": int(GUILD)}
        return {"provider": "discord", "issuer": self.url} | ours | keys

    def withdraw(self, user_id):
        self.grants = {secret: user for secret, user in self.grants.items() if user[0] != user_id}

    def _grant(self, kind, user):
        self.grants[secret := f"{kind}-{secrets.token_hex(12)}"] = user
        self.issued.append(secret)
        return secret

    def _authorize(self):
        asked = request.args
        assert (asked["client_id"], asked["response_type"]) == (CLIENT_ID, "code")
        assert asked["scope"].split() == ["identify", "guilds.members.read"]
        answer = {"code": self._grant("code", self.visitor), "state": asked["state"]}
        return redirect(f"{asked['redirect_uri']}?{urlencode(answer)}")

    def _token(self):
        if request.mimetype != "application/x-www-form-urlencoded":
            return {"error": "invalid_request"}, 400
        login = base64.b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode()
        if request.headers.get("Authorization") != f"Basic {login}":
            return {"error": "invalid_client"}, 401
        kind = {"authorization_code": "code", "refresh_token": "refresh_token"}
        if not (user := self.grants.pop(request.form[kind[request.form["grant_type"]]], None)):
            return {"error": "invalid_grant"}, 400
        tokens = {f"{kind}_token": self._grant(kind, user) for kind in ("access", "refresh")}
        return tokens | {"token_type": "Bearer", "expires_in": self.lifetime}

    def _bearer(self):
        return self.grants.get(request.headers.get("Authorization", "").removeprefix("Bearer "))

    def _user(self):
        if not (user := self._bearer()):
            return {"message": "401: Unauthorized", "code": 0}, 401
        return {"id": user[0], "username": user[1].lower(), "global_name": user[1]}

    def _member(self, guild):
        if not (user := self._bearer()):
            return {"message": "401: Unauthorized", "code": 0}, 401
        self.checks.append(user[0])
        if guild != GUILD or user[0] not in self.roles:
            return {"message": "Unknown Guild", "code": 10004}, 404
        return {"user": {"id": user[0]}, "roles": self.roles[user[0]], "pending": False}
