"""Two nodes with one backend of their own, to which members lend real `lend` commands."""

import contextlib
import secrets

from tests.support.engine import Engine
from tests.support.fleet import Admin
from tests.support.lending import CONSENTING, Lender
from tests.support.services import Redis
from tests.support.sharing import serving
from tests.support.waiting import wait_until

TIERS = CONSENTING | {"member": {"lent": True, "daily_tokens": 10**6}}


class Community(contextlib.ExitStack):
    def __init__(self, folder, **config):
        super().__init__()
        self.folder, self.redis = folder, Redis(folder)
        self.callback(self.redis.kill)
        self.own = self.enter_context(Engine())
        shared = {"redis_url": self.redis.start().url, "tiers": TIERS, "preempt_after": 0}
        shared |= {} if "mysql" in config else {"database_path": folder / "shared.db"}
        entry = self.own.entry(name="own", concurrent_gens=8)
        self.nodes = [self.enter_context(serving(entry, **shared | config)) for _ in range(2)]
        self.here, self.there = self.nodes
        self.admin, self._lenders = Admin(self.here), []

    def key(self, **fields):
        named = {"name": secrets.token_hex(3)} | fields
        return self.admin.call("POST", "/tokens", named)["token"]

    def lend(self, key, engine, *flags, until="Lending", **options):
        self._lenders.append(Lender(self.folder, self.here, key, engine, *flags, **options))
        return self._lenders[-1].says(until)

    def configure(self, **keys):
        notice = secrets.token_hex(4)
        for node in self.nodes:
            node.edit_config(notice=notice, **keys)
        wait_until(lambda: all(notice in node.get("/").text for node in self.nodes), interval=0.1)

    def drain_own(self, drained=True):
        self.admin.call("PATCH", "/backends/own", {"drained": drained})

    def lent(self):
        return [it for it in self.admin.call("GET", "/backends")["backends"] if it["is_lent"]]

    def wait_for_state(self, state, timeout=30):
        wait_until(lambda: self.lent()[0]["state"] == state, timeout, self.lent, 0.1)

    def usage(self, key):
        return self.there.get("/api/usage", key=key).json()

    def settle(self):
        """Waits until every row, and so all credit, is in SQL."""
        for node in self.nodes:
            wait_until(lambda at=node: not any((at.data_dir / "journal").glob("*.jsonl")))

    def reset(self):
        while self._lenders:
            self._lenders.pop().close()
        for backend in self.lent():
            self.here.request(
                "DELETE", f"/admin/api/backends/{backend['name']}", key=self.admin.key
            )
        self.own.reset()
        self.drain_own(False)
