"""Who sent a request."""

from dataclasses import dataclass

from llm_server.database.keys import KEYLESS_PRIORITY, Key
from llm_server.secrecy import digest


@dataclass(slots=True)
class Caller:
    address: str
    network: str  # what shares one limit: the address, or an IPv6 address's /64
    key: Key | None = None

    @property
    def client(self) -> str:
        return self.key.id if self.key else self.network

    @property
    def priority(self) -> int:
        return self.key.priority if self.key else KEYLESS_PRIORITY

    def scope(self, genkey: str) -> str:
        """Genkeys are guessable and collide, so each caller has its own."""
        return digest(f"{self.address} {self.key and self.key.id} {genkey}")
