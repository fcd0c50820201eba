"""Addresses and networks that an admin has blocked, on every node and over restarts."""

import contextlib
import time
from dataclasses import dataclass
from datetime import datetime
from ipaddress import IPv4Network, IPv6Network, ip_network

import sqlalchemy as sa

from llm_server.database.keys import seconds_of
from llm_server.database.tables import blocks
from llm_server.errors import InvalidRequest, NotFound
from llm_server.generation import Json

_block = blocks.c


@dataclass(frozen=True)
class Block:
    network: IPv4Network | IPv6Network
    ends_at: float | None
    created_at: float

    @property
    def is_in_force(self) -> bool:
        return self.ends_at is None or time.time() < self.ends_at

    def describe(self) -> Json:
        network = self.network
        shown = network.network_address if network.num_addresses == 1 else network
        return {"address": str(shown), "ends_at": self.ends_at, "created_at": self.created_at}


def network_of(text: str) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(text.strip(), strict=False)
    except ValueError:
        message = "That is no address or network, such as 203.0.113.7 or 203.0.113.0/24."
        raise InvalidRequest(message, field="address") from None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def new_block(network: IPv4Network | IPv6Network, end: datetime | None) -> Block:
    block = Block(network, seconds_of(end) if end else None, time.time())
    if not block.is_in_force:
        raise InvalidRequest("That block would already have ended.", field="for")
    return block


def load_blocks(connection: sa.Connection) -> list[Block]:
    found = []
    for network, *times in connection.execute(blocks.select().order_by(_block.created_at)):
        with contextlib.suppress(InvalidRequest):  # a row that was made by hand
            found.append(Block(network_of(network), *times))
    return [block for block in found if block.is_in_force]


def add_block(connection: sa.Connection, block: Block) -> None:
    """A block replaces an earlier one of the same network."""
    network = str(block.network)
    connection.execute(
        blocks.delete().where((_block.network == network) | (_block.ends_at < time.time()))
    )
    times = {"ends_at": block.ends_at, "created_at": block.created_at}
    connection.execute(blocks.insert().values(network=network, **times))


def remove_block(connection: sa.Connection, address: str) -> None:
    delete = blocks.delete().where(_block.network == str(network_of(address)))
    if not connection.execute(delete).rowcount:
        raise NotFound("There is no block of just that address or network.")
