"""Keeps one tunnel's loan in the registry, for as long as it should be there."""

import contextlib
import time
from typing import Protocol

from llm_server.generation import Json
from llm_server.lending.backend import LoanEntry
from llm_server.lending.protocol import LASTING_SECONDS, Loan
from llm_server.lending.registry import LenderRegistry
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.shared_store import MAX_LOANS_PER_KEY


class Host(Protocol):
    def why_barred(self) -> str | None: ...

    def seconds_to_move(self) -> float | None:
        """Once the process is leaving, returns how long it waits for a new tunnel to be opened."""

    def knows_every_model(self) -> bool: ...

    def announce(self) -> None:
        """Have every process read the registry."""


class LoanEnded(Exception):
    """If it has a message, the lender is told not to come back."""


class Listing:
    def __init__(self, key_id: str, tunnel: str, lenders: LenderRegistry, host: Host) -> None:
        self.accepted: list[str] = []
        self.ended_at: float | None = None  # when it was withdrawn, or another tunnel took over
        self._key_id = key_id
        self._tunnel = tunnel
        self._lenders = lenders
        self._host = host
        self._entered: LoanEntry | None = None
        self._renewed_at = 0.0

    @property
    def answer(self) -> Json:
        backend = self._entered and self._lenders.backends.get(self._entered.backend_id)
        credit = self._lenders.credit_of(self._key_id)
        news: Json = {"credit": credit and credit.describe()}
        if backend:
            news |= {"notice": backend.notice, "is_set_aside": bool(backend.fault)}
        return {"accepted": self.accepted} | {name: value for name, value in news.items() if value}

    def keep(self, loan: Loan, renewal_seconds: float) -> None:
        """Raises LoanEnded if the key may not lend this."""
        now, is_new = time.monotonic(), not self._entered or self._entered.loan != loan
        if not self.ended_at and (is_new or now >= self._renewed_at + renewal_seconds):
            self._renewed_at = now
            with contextlib.suppress(QueueUnavailable):
                self._enter(loan)

    def withdraw(self, for_good: bool) -> None:
        """Unless `for_good`, the loan stays listed for a while, so that members hear it is away."""
        if (entry := self._entered) and not self.ended_at:
            with contextlib.suppress(QueueUnavailable):
                text = "" if for_good else entry.model_dump_json()
                self._lenders.store.lend(entry.backend_id, self._tunnel, text, 0, False)
                self._host.announce()
        self.ended_at = self.ended_at or time.monotonic()

    def _enter(self, loan: Loan) -> None:
        entry = LoanEntry(
            key_id=self._key_id, holder=self._lenders.relay.owner, tunnel=self._tunnel, loan=loan
        )
        accepted, text, is_first = self._judged(loan), entry.model_dump_json(), not self._entered
        store = self._lenders.store
        if not store.lend(entry.backend_id, self._tunnel, text, LASTING_SECONDS, is_first):
            if is_first:
                raise LoanEnded(f"One key may lend {MAX_LOANS_PER_KEY} engines at once.")
            self.ended_at = time.monotonic()
            return
        is_news, self._entered = entry != self._entered, entry
        if is_news:
            self._host.announce()
        self.accepted = accepted

    def _judged(self, loan: Loan) -> list[str]:
        if not (key := self._lenders.lending_key(self._key_id)):
            raise LoanEnded("This key may no longer lend.")
        accepted = list(self._lenders.allowed(key, loan))
        if loan.models and not accepted and (key.models or self._host.knows_every_model()):
            if all(its.kind != "chat" for its in loan.models.values()) and not key.trusted:
                raise LoanEnded("Only a trusted key may lend a model that does not chat.")
            if not (may := ", ".join(self._lenders.lendable(key))):
                advice = "Ask the admin to give it --models."
                raise LoanEnded(f"This key names no model to lend. {advice}")
            advice = "--serve-as gives your model another name."
            raise LoanEnded(f"This key may lend only {may}. {advice}")
        return accepted if loan.state == "up" else []
